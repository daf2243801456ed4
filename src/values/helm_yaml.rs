//! Formats values as Helm's `toYaml` does. The sidecar's own YAML serializer selects other styles and another key order.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::Value;

use crate::object::Json;

const KEYWORDS: &str = "y Y yes Yes YES on On ON n N no No NO off Off OFF true True TRUE false False FALSE \
    ~ null Null NULL .nan .NaN .NAN .inf .Inf .INF +.inf +.Inf +.INF -.inf -.Inf -.INF";

/// The forms of an integer, a sexagesimal number and a timestamp in YAML 1.1, without underscores.
static NUMERIC_SCALAR: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let integer = r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO][0-7]+|0[bB][01]+)";
    let sexagesimal = r"[-+]?\d+(:[0-5]?\d)+(\.\d*)?";
    let time = r"\d\d?:\d\d?:\d\d?(\.\d+)?";
    let timestamp = format!(r"\d{{4}}-(0?[1-9]|1[012])-(0?[1-9]|[12]\d|3[01])( {time}|[Tt]{time}(Z|[-+]\d\d:\d\d))?");
    Regex::new(&format!("^({integer}|{sexagesimal}|{timestamp})$")).ok()
});

/// Whether YAML reads the unquoted `text` as a number, a boolean, a timestamp or null.
pub fn is_ambiguous(text: &str) -> bool {
    if KEYWORDS.split(' ').any(|keyword| keyword == text) {
        return true;
    }
    if !text.starts_with(|character: char| character.is_ascii_digit() || "+-.".contains(character)) {
        return false;
    }
    let digits = text.replace('_', "");
    digits.parse().is_ok_and(f64::is_finite) || NUMERIC_SCALAR.as_ref().is_some_and(|regex| regex.is_match(&digits))
}

/// Whether the unquoted `text` would start a collection, a comment or another YAML construct.
pub fn has_leading_indicator(text: &str) -> bool {
    text.starts_with(|character| "#,[]{}&*!|>'\"%@`".contains(character))
        || ["---", "...", "- ", "? "].iter().any(|prefix| text.starts_with(prefix))
        || ["-", "?"].contains(&text)
}

fn needs_quotes(text: &str) -> bool {
    has_leading_indicator(text)
        || text.contains(": ")
        || text.contains(" #")
        || text.starts_with(' ')
        || text.ends_with([':', ' '])
}

/// Whether `text` has a character that `toYaml` or `quote` escapes although it is not a quote, a backslash or a line
/// break.
pub fn has_special_character(text: &str) -> bool {
    text.contains(|character| character == '\t' || character > '\u{ffff}' || is_invisible(character))
}

/// Whether `character` is a non-ASCII space, a format character or a private-use character.
pub fn is_invisible(character: char) -> bool {
    matches!(
        character,
        '\u{a0}' | '\u{ad}' | '\u{1680}' | '\u{2000}'..='\u{200f}' | '\u{2028}'..='\u{202f}' | '\u{205f}'..='\u{206f}'
            | '\u{3000}' | '\u{e000}'..='\u{f8ff}' | '\u{feff}' | '\u{fff0}'..='\u{ffff}'
    )
}

/// Unlike `toYaml`, this function does not fold a long line, and quotes a multi-line string.
pub fn format_scalar(text: &str) -> String {
    if text.is_empty() || is_ambiguous(text) || text.contains(['\n', '\r']) || has_special_character(text) {
        Value::from(text).to_string()
    } else if needs_quotes(text) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        text.to_owned()
    }
}

/// Formats `value` in block style. Each line but the first starts with `indentation` spaces.
pub fn format_block(value: &Value, indentation: usize) -> String {
    let separator = format!("\n{:indentation$}", "");
    let mut entries: Vec<String> =
        value.as_items().iter().map(|item| format!("- {}", format_block(item, indentation + 2))).collect();
    let mut fields: Vec<_> = value.iter_fields().collect();
    fields.sort_by_cached_key(|(key, _)| build_sort_key(key));
    for (key, field) in fields {
        let text = match field {
            Value::Array(items) if !items.is_empty() => format!("{separator}{}", format_block(field, indentation)),
            Value::Object(inner) if !inner.is_empty() => {
                format!("{separator}  {}", format_block(field, indentation + 2))
            }
            _ => format!(" {}", format_block(field, indentation)),
        };
        entries.push(format!("{}:{text}", format_scalar(key)));
    }
    match value {
        Value::String(text) => format_scalar(text),
        _ if entries.is_empty() => value.to_string(),
        _ => entries.join(&separator),
    }
}

/// `toYaml` sorts punctuation before numbers and numbers before letters, and compares numbers by value.
fn build_sort_key(key: &str) -> Vec<(u8, u64)> {
    let mut parts: Vec<(u8, u64)> = Vec::new();
    for character in key.chars() {
        match (character.to_digit(10), parts.last_mut()) {
            (Some(digit), Some((1, number))) => *number = number.saturating_mul(10).saturating_add(digit.into()),
            (Some(digit), _) => parts.push((1, digit.into())),
            (None, _) => parts.push((if character.is_alphabetic() { 2 } else { 0 }, character.into())),
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The expected styles are those of Helm 4.2.
    #[test]
    fn scalars_are_quoted_as_by_helm() {
        for text in [
            "0123",
            "089",
            "1_0",
            "1:30",
            "2001-01-02",
            "2001-1-2 3:4:5",
            "y",
            "~",
            "",
            "1e3",
            ".5",
            "+1",
            "0x1F",
            "0o7",
            ".inf",
        ] {
            assert_eq!(format_scalar(text), format!("\"{text}\""));
        }
        for text in ["a b ", "a #b", "a:", "- a", "-", "@a", "[a", "*a", "---a"] {
            assert_eq!(format_scalar(text), format!("'{text}'"));
        }
        for text in
            ["12:99", "a#b", "a:b", "-a", "?a", ":a", "é<&", "a\"b", "a'b", "a,b", "a[", "=", "<<", "1.2.3", "10s"]
        {
            assert_eq!(format_scalar(text), text);
        }
    }

    #[test]
    fn block_has_sorted_keys_and_unindented_lists() {
        let value = json!({"b10": [{"y": 1, "x": []}], "b9": {"on": true}, "B": {}});
        assert_eq!(format_block(&value, 2), "B: {}\n  b9:\n    \"on\": true\n  b10:\n  - x: []\n    \"y\": 1");
    }
}
