//! Parses the objects in one file of `kubectl get -o json` or `-o yaml` output.
//!
//! A dump can be far larger than the size limit for a manifest, so only one object at a time is fully deserialized.

use std::{fmt, ops::Range, rc::Rc};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use crate::{
    error::{InputError, reject},
    object::parse_api_group,
};

#[derive(Debug, Clone)]
pub struct DumpObject {
    pub group: String,
    pub kind: String,
    /// Empty if the object has no `metadata.namespace`.
    pub namespace: String,
    pub name: String,
    /// The whole file as JSON, shared by all of its objects. `byte_range` locates this object in the text.
    source_text: Rc<String>,
    byte_range: Range<usize>,
}

impl DumpObject {
    pub fn as_json(&self) -> &str {
        self.source_text.get(self.byte_range.clone()).unwrap_or_default()
    }
}

#[derive(Debug, Default)]
pub struct DumpContents {
    pub objects: Vec<DumpObject>,
    /// The item kind of each list, such as `Pod` for a `PodList`. Distinguishes an empty list from a missing list.
    pub listed_kinds: Vec<String>,
    /// True if at least one document has a `kind`.
    pub has_kubernetes_objects: bool,
    /// True if the file contains only whitespace.
    pub is_empty: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a Kubernetes object")]
struct DumpObjectHeader<'a> {
    api_version: String,
    kind: String,
    metadata: DumpObjectMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DumpObjectMetadata {
    name: String,
    namespace: String,
}

impl DumpContents {
    pub fn parse(text: String) -> Result<Self, InputError> {
        let mut contents = Self { is_empty: text.trim_start().is_empty(), ..Self::default() };
        let text = Rc::new(if text.trim_start().starts_with('{') { text } else { convert_yaml_to_json(&text)? });
        let mut start_offset = 0;
        let mut documents = serde_json::Deserializer::from_str(&text).into_iter::<DumpObjectHeader<'_>>();
        while let Some(result) = documents.next() {
            let mut header = result.map_err(redact_parse_error)?;
            let byte_range = start_offset..documents.byte_offset();
            start_offset = byte_range.end;
            contents.has_kubernetes_objects |= !header.kind.is_empty();
            let items = header.items.take();
            let item_kind = if header.metadata.name.is_empty() { header.kind.strip_suffix("List") } else { None };
            let Some(item_kind) = item_kind else {
                // kubectl writes a list's kind after its items.
                if header.kind.is_empty() && items.is_some() && !header.api_version.is_empty() {
                    reject!("a list has no kind; check whether the file is truncated");
                }
                contents.add_object(header, &text, byte_range);
                continue;
            };
            contents.listed_kinds.push(item_kind.to_owned());
            for raw in items.into_iter().flatten().map(RawValue::get) {
                let mut item: DumpObjectHeader<'_> = serde_json::from_str(raw).map_err(redact_parse_error)?;
                // In a raw API response, only the list has `apiVersion` and `kind`, not its items.
                if item.kind.is_empty() {
                    item.api_version.clone_from(&header.api_version);
                    item_kind.clone_into(&mut item.kind);
                }
                let offset = raw.as_ptr().addr() - text.as_ptr().addr();
                contents.add_object(item, &text, offset..offset + raw.len());
            }
        }
        Ok(contents)
    }

    fn add_object(&mut self, header: DumpObjectHeader<'_>, text: &Rc<String>, byte_range: Range<usize>) {
        let DumpObjectHeader { api_version, kind, metadata: DumpObjectMetadata { name, namespace }, .. } = header;
        self.objects.push(DumpObject {
            group: parse_api_group(&api_version).to_owned(),
            kind,
            namespace,
            name,
            source_text: text.clone(),
            byte_range,
        });
    }
}

/// Replaces the message of a type error, because serde would include the value, which may come from a Secret.
#[allow(clippy::needless_pass_by_value, reason = "the function is passed to map_err")]
pub fn redact_parse_error(error: serde_json::Error) -> InputError {
    if error.is_data() {
        InputError::new("a field's type does not match the Kubernetes schema")
    } else {
        InputError::new(error)
    }
}

fn convert_yaml_to_json(yaml: &str) -> Result<String, InputError> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // kubectl does not quote strings such as the commit hash 8e95432, and writes booleans only as true and false.
        non_finite_float_policy: serde_saphyr::options::NonFiniteFloatPolicy::AsString,
        strict_booleans: true,
        budget: serde_saphyr::budget! {
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            // Limits the expansion of aliases, which kubectl never writes. An escape can be shorter than its character.
            max_total_scalar_bytes: yaml.len().saturating_mul(2).saturating_add(1 << 20),
        },
    };
    let documents: Vec<TranscodedJson> =
        serde_saphyr::from_str_multiple_with_options(yaml, options).map_err(|error| {
            let has_several_lists = yaml.matches("\nitems:").count() > yaml.matches("\n---").count() + 1;
            let hint = if has_several_lists { "; separate multiple lists with a line of ---" } else { "" };
            InputError(error.render_with_formatter(&serde_saphyr::UserMessageFormatter) + hint)
        })?;
    Ok(documents.into_iter().map(|document| document.0).reduce(|json, next| json + &next).unwrap_or_default())
}

/// A YAML mapping as JSON text.
struct TranscodedJson(String);

impl<'de> Deserialize<'de> for TranscodedJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Transcoder)
    }
}

struct Transcoder;

impl<'de> Visitor<'de> for Transcoder {
    type Value = TranscodedJson;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output of kubectl get with -o yaml or -o json")
    }

    fn visit_str<E: serde::de::Error>(self, _: &str) -> Result<TranscodedJson, E> {
        Err(E::custom("the file is plain text; save the output of kubectl get with -o yaml or -o json"))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<TranscodedJson, A::Error> {
        let mut json = String::from("{");
        while let Some(key) = access.next_key::<Value>()? {
            if json.len() > 1 {
                json.push(',');
            }
            json += &format!("{}:", Value::from(key.as_str().unwrap_or_default()));
            if key != "items" {
                json += &access.next_value::<Value>()?.to_string();
                continue;
            }
            json.push('[');
            for (index, item) in access.next_value::<Option<Vec<Self::Value>>>()?.into_iter().flatten().enumerate() {
                if index > 0 {
                    json.push(',');
                }
                json += &item.0;
            }
            json.push(']');
        }
        Ok(TranscodedJson(json + "}"))
    }
}
