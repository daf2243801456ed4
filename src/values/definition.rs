//! The definition of one setting: a chart value that the vendor exposes to customers.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::restriction::Restriction;
use crate::{
    error::{InputError, reject},
    object::Json,
};

/// The keys from the root of `values.yaml` to a value. As in `helm --set`, the text form separates the keys with `.`,
/// and escapes a dot in a key as `\.`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ValuePath(Vec<String>);

impl ValuePath {
    pub fn from_keys(keys: &[&str]) -> Self {
        Self(keys.iter().map(|key| (*key).to_owned()).collect())
    }

    pub fn to_keys(&self) -> Vec<&str> {
        self.0.iter().map(String::as_str).collect()
    }

    pub fn get_last_key(&self) -> &str {
        self.0.last().map_or("", String::as_str)
    }

    /// Whether `other` is this path, or a path inside this path's value.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }
}

impl FromStr for ValuePath {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let keys: Vec<String> = text.replace("\\.", "\0").split('.').map(|key| key.replace('\0', ".")).collect();
        let is_key_character = |character: char| character.is_ascii_alphanumeric() || "-_./".contains(character);
        if keys.iter().any(|key| key.is_empty() || !key.chars().all(is_key_character)) {
            reject!("{text:?} is not a path of map keys, such as agent.logLevel; a path cannot have a list index");
        }
        Ok(Self(keys))
    }
}

impl fmt::Display for ValuePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|key| key.replace('.', "\\.")).collect::<Vec<_>>().join("."))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ValueType {
    #[default]
    #[serde(rename = "string")]
    String,
    #[serde(rename = "integer")]
    Integer,
    #[serde(rename = "number")]
    Number,
    #[serde(rename = "boolean")]
    Boolean,
    #[serde(rename = "object")]
    Object,
    #[serde(rename = "array")]
    Array,
}

impl ValueType {
    /// Returns the name of the type in an OpenAPI schema.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::String => "string",
            Self::Integer => "integer",
            Self::Number => "number",
            Self::Boolean => "boolean",
            Self::Object => "object",
            Self::Array => "array",
        }
    }

    /// Returns `None` for null.
    pub fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Null => None,
            Value::Bool(_) => Some(Self::Boolean),
            Value::Number(number) if number.is_f64() => Some(Self::Number),
            Value::Number(_) => Some(Self::Integer),
            Value::String(_) => Some(Self::String),
            Value::Array(_) => Some(Self::Array),
            Value::Object(_) => Some(Self::Object),
        }
    }

    pub fn matches_value(self, value: &Value) -> bool {
        Self::from_value(value) == Some(self) || (self == Self::Number && value.is_number())
    }

    /// Returns `text` itself for a string, and otherwise parses it as JSON. `None` if the result has another type.
    pub fn parse_value(self, text: &str) -> Option<Value> {
        if self == Self::String {
            return Some(text.into());
        }
        serde_json::from_str(text).ok().filter(|value| self.matches_value(value))
    }
}

/// The values of a setting for which the chart renders one structure.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Case {
    /// Every value that has no case of its own, and that the restrictions allow. Slots are replaced with the value.
    #[serde(rename = "other")]
    Other,
    /// Null is an unset value.
    #[serde(rename = "equal")]
    Equal(Value),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SettingDefinition {
    #[serde(rename = "path")]
    pub path: ValuePath,
    #[serde(rename = "type")]
    pub value_type: ValueType,
    /// From the chart's schema, or from the comment above the value in `values.yaml`. May be empty.
    #[serde(rename = "description", skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// Null if the chart has no default.
    #[serde(rename = "default", skip_serializing_if = "Value::is_null")]
    pub default_value: Value,
    /// The only valid values, unless the list is empty.
    #[serde(rename = "choices", skip_serializing_if = "Vec::is_empty")]
    pub choices: Vec<Value>,
    /// The values of `--setting-example`.
    #[serde(rename = "examples", skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<Value>,
    #[serde(rename = "required")]
    pub is_required: bool,
    /// The chart writes the value to a Secret, so it is read from the settings Secret and not from the config resource.
    #[serde(rename = "secret")]
    pub is_secret: bool,
    /// The first case is that of the default value.
    #[serde(rename = "cases")]
    pub cases: Vec<Case>,
    #[serde(rename = "restrictions", skip_serializing_if = "Vec::is_empty")]
    pub restrictions: Vec<Restriction>,
}

impl SettingDefinition {
    /// Returns the value that the chart's templates would see if the customer sets `supplied`. Null selects the default.
    pub fn merge_with_default(&self, supplied: &Value) -> Value {
        let mut value = self.default_value.clone();
        merge_values(&mut value, supplied);
        value
    }

    /// Returns the index of the case of `value`. An error is the predicate of a sentence about the value, and never
    /// contains the value.
    pub fn select_case(&self, value: &Value) -> Result<usize, InputError> {
        if self.is_required && (value.is_null() || value == "") {
            reject!("is required, but is not set");
        }
        if let Some(index) = self.cases.iter().position(|case| matches!(case, Case::Equal(known) if known == value)) {
            return Ok(index);
        }
        let other_index = self.cases.iter().position(|case| *case == Case::Other);
        if let Some(index) = other_index
            && *value == self.default_value
        {
            return Ok(index);
        }
        if !self.value_type.matches_value(value) {
            let hint = if self.value_type == ValueType::String { "; put it in quotes" } else { "" };
            reject!("must have the type {}{hint}", self.value_type.as_str());
        }
        let Some(index) = other_index.filter(|_| self.choices.is_empty() || self.choices.contains(value)) else {
            reject!("must be one of {}", self.choices.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
        };
        if has_control_character(value) {
            reject!("must not contain a control character");
        }
        match self.restrictions.iter().find(|restriction| !restriction.allows_value(value)) {
            Some(restriction) => reject!("{restriction}"),
            None => Ok(index),
        }
    }
}

/// Merges maps recursively, as Helm merges a user's values with the chart's.
fn merge_values(base: &mut Value, overlay: &Value) {
    match (base, overlay) {
        (_, Value::Null) => {}
        (Value::Object(base_fields), Value::Object(fields)) => {
            for (key, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
                merge_values(base_fields.entry(key).or_insert(Value::Null), field);
            }
        }
        // Helm reads every number as a float, and prints `1.0` as `1`.
        (base, Value::Number(number)) if let Ok(integer) = number.to_string().trim_suffix(".0").parse::<i64>() => {
            *base = integer.into();
        }
        (base, _) => base.clone_from(overlay),
    }
}

fn has_control_character(value: &Value) -> bool {
    value.as_text().contains(|character: char| character.is_control() && !"\t\n\r".contains(character))
        || value.as_items().iter().chain(value.iter_fields().map(|(_, field)| field)).any(has_control_character)
}
