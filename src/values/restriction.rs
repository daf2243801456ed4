//! The limits within which `package` has verified that a setting renders as it does with Helm.

use std::fmt;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::helm_yaml;
use crate::object::{Json, resources::parse_quantity};

/// A restriction on text also applies to each string inside a map or list.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Restriction {
    NotEmpty,
    NoSubstring(String),
    NoPrefix(String),
    NoSuffix(String),
    NoUpperCase,
    OnlyAscii,
    /// See [`helm_yaml::has_special_character`].
    NoSpecialCharacter,
    /// See [`helm_yaml::has_leading_indicator`].
    NoLeadingIndicator,
    /// See [`helm_yaml::is_ambiguous`].
    NoAmbiguousScalar,
    MinLength(usize),
    MaxLength(usize),
    Pattern(String),
    NotPattern(String),
    Minimum(f64),
    Maximum(f64),
    /// Each string is a Kubernetes quantity. The `claims` of a container's `resources` are exempt.
    Quantity,
    /// The entries of a map, or the items of a list, are strings.
    OnlyStrings,
    /// A map, or each item of a list, has no other fields.
    OnlyFields(Vec<String>),
    /// Each item of a list has these fields.
    RequiredFields(Vec<String>),
}

impl Restriction {
    pub fn allows_value(&self, value: &Value) -> bool {
        let mut children = value.as_items().iter().chain(value.iter_fields().map(|(_, field)| field));
        match (self, value) {
            (Self::NotEmpty, Value::Array(items)) if items.is_empty() => false,
            (Self::NotEmpty, Value::Object(fields)) if fields.is_empty() => false,
            (Self::Minimum(minimum), _) => value.as_f64().is_none_or(|number| number >= *minimum),
            (Self::Maximum(maximum), _) => value.as_f64().is_none_or(|number| number <= *maximum),
            (Self::Quantity, Value::Array(_)) => true,
            (Self::OnlyStrings, _) => children.all(Value::is_string),
            (Self::OnlyFields(names), Value::Object(fields)) => fields.keys().all(|key| names.contains(key)),
            (Self::OnlyFields(_), _) => children.all(|item| item.is_object() && self.allows_value(item)),
            (Self::RequiredFields(names), _) => children.all(|item| names.iter().all(|name| !item[name].is_null())),
            (_, Value::String(text)) => self.allows_text(text),
            // An empty map inside a value, such as `emptyDir: {}`, is copied unchanged.
            (Self::NotEmpty, _) => children.all(|child| child != ""),
            _ => children.all(|child| self.allows_value(child)),
        }
    }

    fn allows_text(&self, text: &str) -> bool {
        match self {
            Self::NotEmpty => !text.is_empty(),
            Self::NoSubstring(substring) => !text.contains(substring),
            Self::NoPrefix(prefix) => !text.starts_with(prefix),
            Self::NoSuffix(suffix) => !text.ends_with(suffix),
            Self::NoUpperCase => !text.contains(char::is_uppercase),
            Self::OnlyAscii => text.is_ascii(),
            Self::NoSpecialCharacter => !helm_yaml::has_special_character(text),
            Self::NoLeadingIndicator => !helm_yaml::has_leading_indicator(text),
            Self::NoAmbiguousScalar => !helm_yaml::is_ambiguous(text),
            Self::Quantity => parse_quantity(text).is_some(),
            Self::MinLength(length) => text.is_empty() || text.len() >= *length,
            Self::MaxLength(length) => text.len() <= *length,
            Self::Pattern(pattern) => Regex::new(pattern).is_ok_and(|regex| regex.is_match(text)),
            Self::NotPattern(pattern) => Regex::new(pattern).is_ok_and(|regex| !regex.is_match(text)),
            Self::Minimum(_) | Self::Maximum(_) | Self::OnlyStrings | Self::OnlyFields(_) | Self::RequiredFields(_) => {
                true
            }
        }
    }
}

/// Formats the predicate of a sentence whose subject is the value.
impl fmt::Display for Restriction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotEmpty => write!(f, "must not be empty"),
            Self::NoSubstring(text) if text == "\n" => write!(f, "must be a single line"),
            Self::NoSubstring(text) => write!(f, "must not contain {text:?}"),
            Self::NoPrefix(text) => write!(f, "must not start with {text:?}"),
            Self::NoSuffix(text) if text == "\n" => write!(f, "must not end with a newline"),
            Self::NoSuffix(text) => write!(f, "must not end with {text:?}"),
            Self::NoUpperCase => write!(f, "must not contain upper-case letters"),
            Self::OnlyAscii => write!(f, "must contain only ASCII characters"),
            Self::NoSpecialCharacter => write!(f, "must not contain a tab, an emoji or an invisible character"),
            Self::NoLeadingIndicator => {
                write!(f, "must not start with a YAML indicator, such as a quote, a bracket, * or @")
            }
            Self::NoAmbiguousScalar => write!(f, "must not be text that YAML reads as a number, boolean, date or null"),
            Self::MinLength(length) => write!(f, "must have at least {length} characters"),
            Self::MaxLength(length) => write!(f, "must have at most {length} bytes"),
            Self::Pattern(pattern) => write!(f, "must match the regular expression {pattern}"),
            Self::NotPattern(pattern) => write!(f, "must not match the regular expression {pattern}"),
            Self::Minimum(minimum) => write!(f, "must be at least {minimum}"),
            Self::Maximum(maximum) => write!(f, "must be at most {maximum}"),
            Self::Quantity => write!(f, "must have only valid quantities, such as 100m or 1Gi"),
            Self::OnlyStrings => write!(f, "must contain only strings"),
            Self::OnlyFields(names) => write!(f, "must have no fields other than {}", names.join(", ")),
            Self::RequiredFields(names) => write!(f, "must have the fields {} in each item", names.join(", ")),
        }
    }
}
