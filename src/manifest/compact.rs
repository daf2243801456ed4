//! The compact manifest representation that the sidecar retains in memory. Only one document is parsed at a time.

use serde_json::{Value, json};

use super::{
    Manifest, SourceFile, check_object_count, decode_files, directives::Directives, flatten_lists, hook, parse,
    parse::ParseLimits,
};
use crate::{
    error::{ErrorLocation, InputError},
    object::{Json, JsonText, ObjectId},
};

#[derive(Debug, Clone)]
pub struct CompactManifest {
    /// The source file name and line number.
    pub origin: String,
    /// The object's ID before variable substitution.
    pub id: ObjectId,
    pub directives: Directives,
    pub object: JsonText,
    /// Only the object's `apiVersion`, `kind`, name, namespace, `ownerReferences` and Helm hook annotation.
    pub outline: JsonText,
}

impl CompactManifest {
    pub fn from_manifest(Manifest { origin, object, directives, .. }: Manifest) -> Self {
        let outline = json!({
            "apiVersion": object["apiVersion"],
            "kind": object["kind"],
            "metadata": {
                "name": object.get_metadata("name"),
                "namespace": object.get_metadata("namespace"),
                "ownerReferences": object.get_metadata("ownerReferences"),
                "annotations": {hook::HOOK_ANNOTATION: object.get_annotation(hook::HOOK_ANNOTATION)},
            },
        });
        let id = ObjectId::from_object(&object);
        let outline = JsonText::from_value(&outline);
        Self { origin, id, directives, object: JsonText::from_value(&object), outline }
    }

    pub fn to_manifest(&self) -> Manifest {
        Manifest {
            origin: self.origin.clone(),
            object: self.object.to_value(),
            directives: self.directives.clone(),
            combinations: None,
        }
    }

    /// Returns the `ORIGIN: ID` prefix for error messages about this manifest.
    pub fn format_location(&self) -> String {
        format!("{}: {}", self.origin, self.id)
    }
}

/// The objects of one document. The line number is not known yet, so the caller prepends `FILE:LINE` to each origin
/// and error.
struct ParsedDocument(Result<Vec<CompactManifest>, InputError>);

impl From<Value> for ParsedDocument {
    fn from(document: Value) -> Self {
        let mut objects = Vec::new();
        let build_manifest = |(origin, object)| Manifest::new(origin, object).map(CompactManifest::from_manifest);
        Self(
            flatten_lists(String::new(), document, &mut objects)
                .and_then(|()| objects.into_iter().map(build_manifest).collect()),
        )
    }
}

/// Parses and validates every object in `files`, in input order.
pub fn load_manifests(files: &[SourceFile]) -> Result<Vec<CompactManifest>, InputError> {
    let mut manifests = Vec::new();
    let mut limits = ParseLimits::default();
    for (file, text) in files.iter().zip(decode_files(files)?) {
        for document in parse::parse_documents_as::<ParsedDocument>(&text, &mut limits).with_location(&file.name)? {
            let location = format!("{}:{}", file.name, document.line);
            let document_manifests =
                document.value.0.map_err(|InputError(suffix)| InputError(format!("{location}{suffix}")))?;
            for mut manifest in document_manifests {
                manifest.origin.insert_str(0, &location);
                manifests.push(manifest);
            }
            check_object_count(manifests.len(), &location)?;
        }
    }
    Ok(manifests)
}
