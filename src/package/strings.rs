//! Traverses and edits the strings in a JSON value, with the field path and label of each string as context.

use std::ops::Range;

use serde_json::Value;

use crate::object::Json;

#[derive(Debug, Clone, Copy)]
pub struct StringContext<'a> {
    /// The map keys from the root to the string, without list indexes.
    pub path: &'a [&'a str],
    /// The `name` of an env entry, the flag that precedes an argument, the `key` of a selector, or otherwise the last
    /// key in `path`.
    pub label: &'a str,
}

impl<'a> StringContext<'a> {
    /// Returns whether the string is an element of a container's `args` or `command`, or the `value` of an env entry.
    pub fn is_argument_or_env(self) -> bool {
        matches!(self.path, [.., "args" | "command"] | [.., "env", "value"])
    }

    /// Returns the last token of `prefix` in lowercase, as in `--token=`, `token: ` or `"token": ["`. Falls back to
    /// `label` if `prefix` contains only separators.
    pub fn get_preceding_token(self, prefix: &'a str) -> String {
        let prefix = prefix.trim_end_matches(|c: char| c.is_whitespace() || "=:\"'[(-".contains(c));
        if prefix.is_empty() {
            return self.label.to_ascii_lowercase();
        }
        let token = prefix.rsplit(|c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c)).next();
        token.unwrap_or_default().to_ascii_lowercase()
    }
}

type StringEditor<'a> = dyn FnMut(StringContext<'_>, &str) -> Option<String> + 'a;

/// Replaces each string in `value` for which `edit` returns a replacement.
pub fn replace_strings(value: &mut Value, edit: &mut StringEditor<'_>) {
    visit_strings(value, &mut Vec::new(), "", edit);
}

fn visit_strings<'a>(value: &'a mut Value, path: &mut Vec<&'a str>, label: &str, edit: &mut StringEditor<'_>) {
    match value {
        Value::String(text) => {
            if let Some(replacement) = edit(StringContext { path, label }, text) {
                *text = replacement;
            }
        }
        Value::Array(items) => {
            let mut preceding_flag: Option<String> = None;
            for item in items {
                let current_flag =
                    item.as_str().filter(|token| token.starts_with('-') && !token.contains('=')).map(str::to_owned);
                visit_strings(item, path, preceding_flag.as_deref().unwrap_or(label), edit);
                preceding_flag = current_flag;
            }
        }
        Value::Object(fields) => {
            let entry_name = fields.get("name").or(fields.get("key")).map(|name| name.as_text().to_owned());
            for (key, field) in fields {
                let field_label = match &entry_name {
                    Some(name) if key == "value" || key == "values" => name,
                    _ => key,
                };
                path.push(key);
                visit_strings(field, path, field_label, edit);
                path.pop();
            }
        }
        _ => {}
    }
}

/// Returns `text` with each byte range in `edits` replaced, or `None` if `edits` is empty. The ranges must be sorted
/// and must not overlap.
pub fn replace_ranges(text: &str, edits: impl IntoIterator<Item = (Range<usize>, String)>) -> Option<String> {
    let mut output = String::new();
    let mut previous_end = None;
    for (range, replacement) in edits {
        output += text.get(previous_end.unwrap_or(0)..range.start)?;
        output += &replacement;
        previous_end = Some(range.end);
    }
    Some(output + text.get(previous_end?..)?)
}
