//! Reads, parses and validates manifest files.

pub mod compact;
pub mod directives;
pub mod files;
pub mod hook;
pub mod parse;

use std::{borrow::Cow, collections::BTreeSet, path::Path};

use serde_json::Value;

use self::{directives::Directives, parse::ParseLimits};
use crate::{
    error::{ErrorLocation, InputError, reject},
    object::{Json, ObjectId, compute_sha256},
};

const MAX_OBJECTS: usize = 10_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl SourceFile {
    /// Decodes the file as UTF-8, or in the encoding that its byte order mark specifies.
    pub fn decode_text(&self) -> Result<Cow<'_, str>, InputError> {
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&self.bytes);
        if is_malformed || text.contains('\0') {
            let line = text.split(['\u{fffd}', '\0']).next().unwrap_or_default().split('\n').count();
            reject!("{}:{line}: not {} text; save the file as UTF-8", self.name, encoding.name());
        }
        Ok(text)
    }

    /// Whether the file contains only whitespace, as after a failed redirect or a truncated copy.
    pub fn is_blank(&self) -> bool {
        self.decode_text().is_ok_and(|text| text.trim().is_empty())
    }

    pub fn parse_single_document(&self) -> Result<Value, InputError> {
        parse::parse_single_document(&self.decode_text()?).with_location(&self.name)
    }
}

pub fn has_manifest_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["yaml", "yml", "json"].iter().any(|expected| extension.eq_ignore_ascii_case(expected))
    })
}

/// The value of `--manifests-sha256`: the digest of the files' digests, one per line.
///
/// A digest of the concatenated files would not detect a moved boundary between two files.
pub fn compute_digest<'a>(files: impl IntoIterator<Item = &'a SourceFile>) -> String {
    compute_sha256(files.into_iter().map(|file| compute_sha256(&file.bytes) + "\n").collect::<String>())
}

/// One object before rendering.
#[derive(Debug, Clone)]
pub struct Manifest {
    /// The source file name and line number.
    pub origin: String,
    pub object: Value,
    pub directives: Directives,
    /// The combinations of a chart's settings for which this variant of the object is applied. `None` is all of them.
    pub combinations: Option<BTreeSet<usize>>,
}

impl Manifest {
    pub fn new(origin: String, object: Value) -> Result<Self, InputError> {
        validate_structure(&object).with_location(&origin)?;
        let directives =
            Directives::from_manifest(&object).with_location(ObjectId::from_object(&object)).with_location(&origin)?;
        Ok(Self { origin, object, directives, combinations: None })
    }

    pub fn is_in_combination(&self, combination: usize) -> bool {
        self.combinations.as_ref().is_none_or(|combinations| combinations.contains(&combination))
    }

    /// Returns the `ORIGIN: ID` prefix for error messages about this manifest.
    pub fn format_location(&self) -> String {
        format!("{}: {}", self.origin, ObjectId::from_object(&self.object))
    }
}

/// Returns every object in `files` with its origin, without validation. Lists are flattened into their items.
pub fn parse_objects(files: &[SourceFile]) -> Result<Vec<(String, Value)>, InputError> {
    parse_objects_with_limits(files, &mut ParseLimits::default())
}

pub fn parse_objects_with_limits(
    files: &[SourceFile],
    limits: &mut ParseLimits,
) -> Result<Vec<(String, Value)>, InputError> {
    let mut objects = Vec::new();
    for (file, text) in files.iter().zip(decode_files(files)?) {
        for document in parse::parse_documents(&text, limits).with_location(&file.name)? {
            flatten_lists(format!("{}:{}", file.name, document.line), document.value, &mut objects)?;
        }
    }
    Ok(objects)
}

/// Decodes `files`, and rejects most input that exceeds [`MAX_OBJECTS`] before it is parsed.
fn decode_files(files: &[SourceFile]) -> Result<Vec<Cow<'_, str>>, InputError> {
    let texts = files.iter().map(SourceFile::decode_text).collect::<Result<Vec<_>, _>>()?;
    let mut min_object_count = 0;
    for (file, text) in files.iter().zip(&texts) {
        min_object_count += text.split("\n---").map(estimate_min_object_count).sum::<usize>();
        check_object_count(min_object_count, &file.name)?;
    }
    Ok(texts)
}

/// Counts the unindented `kind:` lines in `document`, or the unindented items of a List in kubectl's output format.
fn estimate_min_object_count(document: &str) -> usize {
    let is_list = document.lines().any(|line| line.trim_end() == "kind: List");
    document.matches(if is_list { "\n- " } else { "\nkind:" }).count()
}

fn check_object_count(count: usize, location: &str) -> Result<(), InputError> {
    if count > MAX_OBJECTS {
        reject!("{location}: more than the limit of 10,000 objects");
    }
    Ok(())
}

fn flatten_lists(origin: String, mut value: Value, objects: &mut Vec<(String, Value)>) -> Result<(), InputError> {
    let item_kind = value.get_kind().strip_suffix("List").filter(|kind| kind.is_empty() || value["items"].is_array());
    let Some(item_kind) = item_kind.map(str::to_owned) else {
        check_object_count(objects.len() + 1, &origin)?;
        objects.push((origin, value));
        return Ok(());
    };
    let items = match value.remove_path(&["items"]) {
        Some(Value::Array(items)) => items,
        None | Some(Value::Null) => Vec::new(),
        Some(_) => reject!("{origin}: the items of a List must be a list"),
    };
    for (index, mut item) in items.into_iter().enumerate() {
        // The API server omits `apiVersion` and `kind` from the items of a typed list, such as a ConfigMapList.
        if !item_kind.is_empty() && item.get_kind().is_empty() && item.get_api_version().is_empty() {
            item.set_path(&["apiVersion"], value.get_api_version());
            item.set_path(&["kind"], item_kind.as_str());
        }
        flatten_lists(format!("{origin}, item {}", index + 1), item, objects)?;
    }
    Ok(())
}

fn validate_structure(object: &Value) -> Result<(), InputError> {
    if !object.is_object() {
        reject!("not a Kubernetes object: expected a mapping with apiVersion, kind and metadata.name");
    }
    if object.get_api_version().starts_with("kustomize.config.k8s.io/") {
        reject!("this is input for kustomize; pipe the output of `kubectl kustomize` into --manifests - instead");
    }
    for path in [&["apiVersion"][..], &["kind"], &["metadata", "name"], &["metadata", "namespace"]] {
        let field = path.join(".");
        match object.get_path(path) {
            Value::String(text) if !text.is_empty() => {}
            Value::String(_) | Value::Null if field == "metadata.namespace" => {}
            Value::String(_) | Value::Null => reject!("{field} is missing"),
            _ => reject!("{field} must be a string; put it in quotes"),
        }
    }
    for field in ["labels", "annotations"] {
        if !(object.get_metadata(field).is_null() || object.get_metadata(field).is_object()) {
            reject!("metadata.{field} must be a mapping");
        }
    }
    if !(object.get_metadata("ownerReferences").is_null() || object.get_metadata("ownerReferences").is_array()) {
        reject!("metadata.ownerReferences must be a list");
    }
    Ok(())
}
