//! Redaction of Secret data and env values. Only this module defines which fields are sensitive.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::Value;

use super::{Json, ObjectId, keys};

pub const MASK: &str = "***";

/// Shorter values (`1`, `true`) are redacted only as whole tokens, so that messages remain readable.
const MIN_SUBSTRING_MATCH_LENGTH: usize = 6;

/// Annotations that contain a copy of the Subscription's env, or of the whole object.
const SENSITIVE_ANNOTATIONS: [&str; 2] = [keys::CONFIG_ANNOTATION, keys::LAST_APPLIED_ANNOTATION];

/// A set of sensitive values to redact from any text.
#[derive(Debug, Clone, Default)]
pub struct Redactor(BTreeSet<String>);

impl Redactor {
    /// Registers `value` for redaction, both verbatim and JSON-escaped.
    pub fn add_value(&mut self, value: &str) {
        if !value.trim().is_empty() {
            let quoted = Value::from(value).to_string();
            self.0.insert(quoted[1..quoted.len() - 1].to_owned());
            self.0.insert(value.to_owned());
        }
    }

    pub fn add_sensitive_fields(&mut self, object: &Value) {
        mask_fields(&mut object.clone(), &mut |value| {
            self.add_value(value);
            if object.get_kind() == "Secret" {
                self.add_value(&BASE64.encode(value));
                self.add_value(&String::from_utf8(BASE64.decode(value).unwrap_or_default()).unwrap_or_default());
            }
            String::new()
        });
    }

    pub fn redact_text(&self, text: &str) -> String {
        // Redact the longest value first: redacting a substring first would expose the rest of the longer value.
        let mut matching_values: Vec<&String> = self.0.iter().filter(|value| text.contains(*value)).collect();
        matching_values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        matching_values.into_iter().fold(text.to_owned(), |text, value| redact_value(&text, value))
    }
}

fn redact_value(text: &str, value: &str) -> String {
    let mut redacted = String::new();
    let mut copied_length = 0;
    for (start, _) in text.match_indices(value) {
        let end = start + value.len();
        let is_inside_token =
            text[..start].ends_with(char::is_alphanumeric) || text[end..].starts_with(char::is_alphanumeric);
        if value.len() >= MIN_SUBSTRING_MATCH_LENGTH || !is_inside_token {
            redacted.push_str(&text[copied_length..start]);
            redacted.push_str(MASK);
            copied_length = end;
        }
    }
    redacted + &text[copied_length..]
}

/// Replaces the value of each sensitive field of `object`, identified by its path, with the result of `mask`.
pub fn mask_fields(object: &mut Value, mask: &mut dyn FnMut(&str) -> String) {
    fn visit_value<'a>(
        value: &'a mut Value,
        path: &mut Vec<&'a str>,
        is_secret: bool,
        mask: &mut dyn FnMut(&str) -> String,
    ) {
        match value {
            Value::Null => {}
            Value::Array(items) => {
                for item in items {
                    visit_value(item, path, is_secret, mask);
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    path.push(key);
                    visit_value(field, path, is_secret, mask);
                    path.pop();
                }
            }
            // Mask every scalar type: an unquoted PIN is a number, which the API server echoes in its rejection.
            scalar => {
                let is_sensitive = match path.as_slice() {
                    ["data" | "stringData", ..] if is_secret => true,
                    ["metadata", "annotations", key] => SENSITIVE_ANNOTATIONS.contains(key),
                    ["data", keys::RECORDED_CONFIG_KEY] | [.., "env", "value"] => true,
                    _ => false,
                };
                if is_sensitive {
                    *scalar = mask(&scalar.as_str().map_or_else(|| scalar.to_string(), str::to_owned)).into();
                }
            }
        }
    }
    let is_secret = ObjectId::from_object(object).is_secret();
    visit_value(object, &mut Vec::new(), is_secret, mask);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secret_data_is_redacted_as_plaintext_base64_and_number() {
        let mut redactor = Redactor::default();
        redactor.add_sensitive_fields(&json!({"apiVersion": "v1", "kind": "Secret",
            "data": {"a": "aHVudGVyMjI="}, "stringData": {"b": "say \"open\"", "pin": 4711}}));
        let redacted = redactor.redact_text(r#"hunter22 aHVudGVyMjI= "say \"open\"" c2F5ICJvcGVuIg== Value:4711"#);
        assert_eq!(redacted, r#"*** *** "***" *** Value:***"#);
    }

    #[test]
    fn short_value_is_redacted_only_as_whole_token() {
        let mut redactor = Redactor::default();
        redactor.add_value("on");
        assert_eq!(redactor.redact_text("only \"on\" counts"), "only \"***\" counts");
    }
}
