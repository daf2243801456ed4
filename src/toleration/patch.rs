//! Changes to a list of tolerations, and the `kubectl patch` command that applies them.

use serde_json::{Value, json};

use super::Toleration;
use crate::{
    object::{
        Json,
        path::{FieldPath, PathSegment},
    },
    text::{MAX_LINE_WIDTH, ShellCommand},
};

/// A change to a list of tolerations. An index refers to the original list, before any change is applied.
#[derive(Debug, Clone, PartialEq)]
pub enum TolerationChange {
    RemoveTimeLimit(usize),
    Prepend(Toleration),
    Append(Toleration),
}

pub fn apply_changes(current_tolerations: &[Toleration], changes: Vec<TolerationChange>) -> Vec<Toleration> {
    let mut prepended = Vec::new();
    let mut tolerations = current_tolerations.to_vec();
    for change in changes {
        match change {
            TolerationChange::RemoveTimeLimit(index) => {
                if let Some(toleration) = tolerations.get_mut(index) {
                    *toleration = toleration.to_unbounded();
                }
            }
            TolerationChange::Prepend(toleration) => prepended.push(toleration),
            TolerationChange::Append(toleration) => tolerations.push(toleration),
        }
    }
    [prepended, tolerations].concat()
}

/// The location and current value of a list of tolerations in an object.
pub struct ListLocation<'a> {
    pub kind: String,
    pub namespace: Option<&'a str>,
    pub name: &'a str,
    pub path: FieldPath,
    pub current_tolerations: &'a [Toleration],
}

/// Builds the command that applies `changes` at `location`. A non-empty list is changed with a JSON patch, which
/// preserves the existing entries even after a concurrent update. An empty list is set with a merge patch.
pub fn build_patch_command(location: ListLocation<'_>, changes: &[TolerationChange]) -> ShellCommand {
    let format_segment = |segment: &PathSegment| match segment {
        PathSegment::Key(key) => format!("/{}", key.replace('~', "~0").replace('/', "~1")),
        PathSegment::Index(index) => format!("/{index}"),
    };
    let pointer: String = location.path.0.iter().map(format_segment).collect();
    let format_toleration = |toleration: &Toleration| format_json_entry(&toleration.to_value(), "    ");
    let format_operation = |operation: &str, subpath: &str, toleration: Option<&Toleration>| {
        let value = toleration.map_or_default(|toleration| format!(",\"value\":\n{}", format_toleration(toleration)));
        format!("  {{\"op\":\"{operation}\",\"path\":{}{value}}}", json!(format!("{pointer}/{subpath}")))
    };
    let format_change = |change: &TolerationChange| match change {
        TolerationChange::RemoveTimeLimit(index) => vec![
            format_operation("test", &index.to_string(), location.current_tolerations.get(*index)),
            format_operation("remove", &format!("{index}/tolerationSeconds"), None),
        ],
        TolerationChange::Prepend(toleration) => vec![format_operation("add", "0", Some(toleration))],
        TolerationChange::Append(toleration) => vec![format_operation("add", "-", Some(toleration))],
    };
    let (patch_type, patch) = if location.current_tolerations.is_empty() {
        let keys = location.path.get_leading_keys();
        let prefix: String = keys.iter().flat_map(|key| ["{\"", key, "\":"]).collect();
        let tolerations = apply_changes(&[], changes.to_vec());
        let entries: Vec<String> = tolerations.iter().map(format_toleration).collect();
        ("merge", format!("\n  {prefix}[\n{}\n  ]{}", entries.join(",\n"), "}".repeat(keys.len())))
    } else {
        ("json", format!("[\n{}]", changes.iter().flat_map(format_change).collect::<Vec<_>>().join(",\n")))
    };
    ShellCommand::Patch {
        namespace: location.namespace.map(str::to_owned),
        kind: location.kind,
        name: location.name.to_owned(),
        patch_type,
        patch,
    }
}

/// Formats the flat JSON object `entry` on one line, or with one field per line if it would exceed `MAX_LINE_WIDTH`.
pub fn format_json_entry(entry: &Value, indent: &str) -> String {
    let line = format!("{indent}{entry}");
    if line.len() + 3 <= MAX_LINE_WIDTH {
        return line;
    }
    let fields: Vec<String> = entry.iter_fields().map(|(key, value)| format!("{}:{value}", json!(key))).collect();
    format!("{indent}{{{}}}", fields.join(&format!(",\n{} ", " ".repeat(indent.len()))))
}
