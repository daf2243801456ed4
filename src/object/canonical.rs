//! Primitives of the canonical text that the `settings` digest in the record is computed from.
//!
//! The output is a stored format: a change resets the reapply counters of existing installations.

use serde_json::{Map, Value};

/// Quotes `text`, and escapes quotes, backslashes, control characters and whitespace other than U+0020.
pub fn quote_string(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '\0' => quoted.push_str("\\0"),
            '\t' => quoted.push_str("\\t"),
            '\n' => quoted.push_str("\\n"),
            '\r' => quoted.push_str("\\r"),
            '"' | '\\' => quoted.extend(['\\', character]),
            '\u{1}'..='\u{1f}'
            | '\u{7f}'..='\u{a0}'
            | '\u{1680}'
            | '\u{2000}'..='\u{200f}'
            | '\u{2028}'..='\u{202f}'
            | '\u{205f}'
            | '\u{3000}'
            | '\u{feff}' => quoted.push_str(&format!("\\u{{{:x}}}", u32::from(character))),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}

pub fn format_list<T>(items: &[T], format_item: impl Fn(&T) -> String) -> String {
    format!("[{}]", items.iter().map(format_item).collect::<Vec<_>>().join(", "))
}

pub fn format_option<T>(option: Option<T>, format_item: impl Fn(T) -> String) -> String {
    option.map_or_else(|| "None".to_owned(), |item| format!("Some({})", format_item(item)))
}

/// Formats `fields` in insertion order.
pub fn format_map(fields: &Map<String, Value>) -> String {
    let entries: Vec<_> =
        fields.iter().map(|(key, value)| format!("{}: {}", quote_string(key), format_value(value))).collect();
    format!("{{{}}}", entries.join(", "))
}

fn format_value(value: &Value) -> String {
    match value {
        Value::Null => "Null".to_owned(),
        Value::Bool(boolean) => format!("Bool({boolean})"),
        Value::Number(number) => format!("Number({number})"),
        Value::String(text) => format!("String({})", quote_string(text)),
        Value::Array(items) => format!("Array {}", format_list(items, format_value)),
        Value::Object(fields) => format!("Object {}", format_map(fields)),
    }
}
