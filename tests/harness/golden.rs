//! Comparison with the files in `tests/golden`, which pin public and stored spellings.
//!
//! A difference breaks users' scripts or clusters. After an intended addition, `UPDATE_GOLDEN=1` rewrites the files.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

pub fn get_golden_path(file_name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(file_name)
}

#[track_caller]
pub fn assert_golden_text(file_name: &str, actual: &str) {
    let path = get_golden_path(file_name);
    if env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&path, actual).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap();
    let diff = similar::TextDiff::from_lines(expected.as_str(), actual);
    assert!(expected == actual, "output differs from tests/golden/{file_name}:\n{}", diff.unified_diff());
}

/// Ignores the order of keys.
#[track_caller]
pub fn assert_golden_json(file_name: &str, mut actual: Value) {
    actual.sort_all_objects();
    assert_golden_text(file_name, &format!("{actual:#}\n"));
}

/// Parses strings that contain JSON, and replaces each non-null value of `volatile_keys` with the name of its type.
pub fn normalize_json(value: &Value, volatile_keys: &[&str]) -> Value {
    let normalize_field = |(key, field): (&String, &Value)| {
        let normalized = match (volatile_keys.contains(&key.as_str()), field) {
            (true, Value::String(_)) => "<string>".into(),
            (true, Value::Number(_)) => "<number>".into(),
            (true, Value::Array(_)) => "<array>".into(),
            _ => normalize_json(field, volatile_keys),
        };
        (key.clone(), normalized)
    };
    match value {
        Value::Object(fields) => Value::Object(fields.iter().map(normalize_field).collect()),
        Value::Array(items) => items.iter().map(|item| normalize_json(item, volatile_keys)).collect(),
        Value::String(text) if text.starts_with(['{', '[']) => {
            serde_json::from_str(text).map_or_else(|_| value.clone(), |parsed| normalize_json(&parsed, volatile_keys))
        }
        _ => value.clone(),
    }
}
