//! Serializes YAML that kubectl parses to the same value, and that yamllint accepts.

use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::error::{ErrorLocation, InputError};

pub fn to_yaml(value: &Value) -> Result<String, InputError> {
    // Disable line folding, so that a small edit changes only one line of a diff.
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    let text = serde_saphyr::to_string_with_options(&QuotedValue(value), options).with_location("cannot write YAML")?;
    // The serializer indents the empty lines of a block scalar. Trimming is safe: strings with trailing spaces
    // are quoted.
    Ok(text.split_terminator('\n').flat_map(|line| [line.trim_end_matches(' '), "\n"]).collect())
}

pub fn to_yaml_documents<'a>(documents: impl IntoIterator<Item = &'a Value>) -> Result<String, InputError> {
    let texts: Result<Vec<_>, _> = documents.into_iter().map(to_yaml).collect();
    Ok(texts?.join("---\n"))
}

/// Returns the name of the first yamllint whitespace rule that `text` violates.
pub fn find_whitespace_violation(text: &str) -> Option<&'static str> {
    if text.contains('\r') {
        Some("new-lines")
    } else if text.split('\n').any(|line| line.ends_with([' ', '\t'])) {
        Some("trailing-spaces")
    } else if text.starts_with('\n') || text.ends_with("\n\n") || text.contains("\n\n\n\n") {
        Some("empty-lines")
    } else {
        None
    }
}

/// Double-quotes each string that would violate a yamllint whitespace rule as a block scalar.
struct QuotedValue<'a>(&'a Value);

impl Serialize for QuotedValue<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::String(text) if find_whitespace_violation(text).is_some() => {
                serde_saphyr::DoubleQuoted(text).serialize(serializer)
            }
            Value::Array(items) => serializer.collect_seq(items.iter().map(QuotedValue)),
            Value::Object(fields) => {
                serializer.collect_map(fields.iter().map(|(key, field)| (key, QuotedValue(field))))
            }
            scalar => scalar.serialize(serializer),
        }
    }
}
