//! Slots: the variables in a packaged chart's manifests that are replaced with the value of a setting.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Map, Value};

use super::helm_yaml;
use crate::{
    error::{InputError, reject},
    object::{Json, keys},
};

pub const SLOT_PREFIX: &str = "PROPAGATOR_SETTING_";

/// The variable whose value is the empty string. Unlike a literal empty value in a Secret or ConfigMap, it clears the
/// value that the sidecar wrote for another variant.
pub const EMPTY_VARIABLE: &str = "PROPAGATOR_SETTING_EMPTY";

/// How a chart writes a value. The text encodings are declared in order of preference.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    Raw,
    Yaml,
    /// The text between the quotes that `quote` adds.
    Quoted,
    /// The result of `toJson`, without the quotes of a string.
    Json,
    /// As at the end of a YAML block scalar, which has exactly one trailing newline.
    TrimmedNewlines,
    Trimmed,
    LowerCase,
    UpperCase,
    /// Lines as with `nindent`: each but the first starts with this many spaces.
    Indented(usize),
    /// The items of a list, as with `join ","`.
    CommaSeparated,
    SpaceSeparated,
    /// A map or list as with `toYaml | nindent`, with this indentation.
    YamlBlock(usize),
    Base64,
    /// A number that is the whole value of a field.
    Number,
    /// The entries of a map or the items of a list, inserted into the collection that contains the slot.
    Splice,
    /// A splice, or a scalar that is the whole value of a field. The field is omitted if it would be empty.
    Optional,
    /// Like `Optional`, but the field is null if it would be empty.
    Nullable,
}

const MAX_INDENTATION: usize = 24;

const ENCODING_NAMES: [(Encoding, &str); 15] = [
    (Encoding::Raw, "RAW"),
    (Encoding::Yaml, "YAML"),
    (Encoding::Quoted, "QUOTED"),
    (Encoding::Json, "JSON"),
    (Encoding::TrimmedNewlines, "CHOMPED"),
    (Encoding::Trimmed, "TRIMMED"),
    (Encoding::LowerCase, "LOWER"),
    (Encoding::UpperCase, "UPPER"),
    (Encoding::CommaSeparated, "COMMAS"),
    (Encoding::SpaceSeparated, "SPACES"),
    (Encoding::Base64, "BASE64"),
    (Encoding::Number, "NUMBER"),
    (Encoding::Splice, "SPLICE"),
    (Encoding::Optional, "OPTIONAL"),
    (Encoding::Nullable, "NULLABLE"),
];
const INDENTED_NAME: &str = "INDENTED";
const BLOCK_NAME: &str = "BLOCK";

impl Encoding {
    /// Returns the encodings with which a value of the same type as `value` can be a part of a string.
    pub fn list_text_encodings(value: &Value) -> Vec<Self> {
        if !value.is_array() && !value.is_object() {
            let encodings = ENCODING_NAMES.iter().map(|(encoding, _)| *encoding);
            let encodings = encodings.filter(|encoding| *encoding < Self::CommaSeparated || *encoding == Self::Base64);
            return encodings.chain((1..=MAX_INDENTATION).map(Self::Indented)).collect();
        }
        let mut encodings: Vec<Self> = (0..=MAX_INDENTATION).map(Self::YamlBlock).chain([Self::Json]).collect();
        if value.is_array() {
            encodings.extend([Self::CommaSeparated, Self::SpaceSeparated]);
        }
        encodings
    }

    pub fn is_text(self) -> bool {
        self < Self::Number
    }

    pub fn encode_text(self, value: &Value) -> String {
        let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let join_items =
            |separator: &str| value.as_items().iter().map(format_value).collect::<Vec<_>>().join(separator);
        let text = format_value(value);
        match self {
            Self::Yaml if value.is_string() => helm_yaml::format_scalar(&text),
            Self::Quoted => format_json(value, helm_yaml::is_invisible),
            Self::Json => format_json(value, |character| "<>&\u{2028}\u{2029}".contains(character)),
            Self::TrimmedNewlines => text.trim_end_matches('\n').to_owned(),
            Self::Trimmed => text.trim().to_owned(),
            Self::LowerCase => text.to_lowercase(),
            Self::UpperCase => text.to_uppercase(),
            Self::Indented(indentation) => text.replace('\n', &format!("\n{:indentation$}", "")),
            Self::CommaSeparated => join_items(","),
            Self::SpaceSeparated => join_items(" "),
            Self::YamlBlock(indentation) => helm_yaml::format_block(value, indentation),
            Self::Base64 => BASE64.encode(text),
            Self::Raw | Self::Yaml | Self::Number | Self::Splice | Self::Optional | Self::Nullable => text,
        }
    }
}

/// Whether a template's `if` treats `value` as false.
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => value.is_null() || value == "" || value == 0 || value == false,
    }
}

/// Formats `value` with sorted keys, and a string without its quotes. Writes each character that matches `needs_escape`
/// as `\uXXXX`.
fn format_json(value: &Value, needs_escape: fn(char) -> bool) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    let json = sorted.to_string();
    let mut escaped = String::new();
    for character in json.strip_circumfix('"', '"').unwrap_or(&json).chars() {
        if needs_escape(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    /// The index of the setting in [`super::ChartSettings::definitions`].
    pub setting_index: usize,
    pub encoding: Encoding,
}

impl Slot {
    pub fn from_variable_name(name: &str) -> Option<Self> {
        let (index, encoding_name) = name.strip_prefix(SLOT_PREFIX)?.split_once('_')?;
        let parse_indentation =
            |prefix: &str| encoding_name.strip_prefix(prefix)?.parse().ok().filter(|count| *count <= MAX_INDENTATION);
        let encoding = match (parse_indentation(INDENTED_NAME), parse_indentation(BLOCK_NAME)) {
            (Some(indentation), _) => Encoding::Indented(indentation),
            (_, Some(indentation)) => Encoding::YamlBlock(indentation),
            _ => ENCODING_NAMES.iter().find(|(_, name)| *name == encoding_name)?.0,
        };
        Some(Self { setting_index: index.parse().ok()?, encoding })
    }

    /// Returns `None` unless all of `text` is one reference to a slot.
    pub fn from_reference(text: &str) -> Option<Self> {
        Self::from_variable_name(text.strip_circumfix("${", '}')?)
    }

    pub fn to_reference(self) -> String {
        let name = match self.encoding {
            Encoding::Indented(indentation) => format!("{INDENTED_NAME}{indentation}"),
            Encoding::YamlBlock(indentation) => format!("{BLOCK_NAME}{indentation}"),
            _ => ENCODING_NAMES
                .iter()
                .filter(|(encoding, _)| *encoding == self.encoding)
                .map(|(_, name)| *name)
                .collect(),
        };
        format!("${{{SLOT_PREFIX}{}_{name}}}", self.setting_index)
    }
}

/// Returns the setting's index if `text` is a list item, a map key or a field value that marks a splice.
fn parse_splice(text: &str) -> Option<usize> {
    Slot::from_reference(text).filter(|slot| slot.encoding >= Encoding::Splice).map(|slot| slot.setting_index)
}

/// Returns the encoding if `field` is, or directly contains, an optional or nullable slot.
fn find_optional_encoding(field: &Value) -> Option<Encoding> {
    let values = field.as_items().iter().chain([field]).map(Json::as_text);
    let slots = values.chain(field.iter_fields().map(|(key, _)| key.as_str())).filter_map(Slot::from_reference);
    slots.map(|slot| slot.encoding).find(|encoding| *encoding >= Encoding::Optional)
}

/// Returns the replacement for a string, given the string's key path without list indexes.
pub type TextExpander<'a> = dyn FnMut(&[&str], &str) -> Result<Value, InputError> + 'a;

/// Expands the splices and the strings of a manifest in one traversal, so that inserted values are never expanded.
pub struct Expander<'a> {
    /// The value of each setting.
    pub values: &'a [Value],
    pub expand_text: &'a mut TextExpander<'a>,
}

impl Expander<'_> {
    pub fn expand_object(&mut self, object: &mut Value) -> Result<(), InputError> {
        self.expand_value(object, &mut Vec::new())
    }

    fn expand_value(&mut self, value: &mut Value, path: &mut Vec<String>) -> Result<(), InputError> {
        match value {
            Value::String(text) if let Some(index) = parse_splice(text) => {
                *value = self.values.get(index).cloned().unwrap_or_default();
            }
            Value::String(text) if text.contains('$') => {
                *value = (self.expand_text)(&path.iter().map(String::as_str).collect::<Vec<_>>(), text)?;
            }
            Value::Array(items) => {
                for mut item in std::mem::take(items) {
                    if let Some(index) = parse_splice(item.as_text()) {
                        items.extend_from_slice(self.values.get(index).map_or(&[], Json::as_items));
                    } else {
                        self.expand_value(&mut item, path)?;
                        items.push(item);
                    }
                }
            }
            Value::Object(fields) => {
                let mut omitted_keys = Vec::new();
                for (key, field) in fields.iter_mut() {
                    let encoding = find_optional_encoding(field);
                    path.push(key.clone());
                    self.expand_value(field, path)?;
                    path.pop();
                    match encoding.filter(|_| is_empty(field)) {
                        Some(Encoding::Optional) => omitted_keys.push(key.clone()),
                        Some(_) => *field = Value::Null,
                        None => {}
                    }
                }
                for key in omitted_keys {
                    fields.shift_remove(&key);
                }
                self.splice_entries(fields, path)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn splice_entries(&self, fields: &mut Map<String, Value>, path: &[String]) -> Result<(), InputError> {
        let indexes: Vec<usize> = fields.keys().filter_map(|key| parse_splice(key)).collect();
        if !indexes.is_empty() {
            fields.retain(|key, _| parse_splice(key).is_none());
        }
        for (key, field) in indexes.iter().filter_map(|index| self.values.get(*index)).flat_map(Json::iter_fields) {
            if key.starts_with(keys::KEY_PREFIX) || fields.get(key).is_some_and(|existing| existing != field) {
                reject!("{}: spec.values cannot set the key {key}, which the operator sets; remove it", path.join("."));
            }
            fields.insert(key.clone(), field.clone());
        }
        Ok(())
    }
}
