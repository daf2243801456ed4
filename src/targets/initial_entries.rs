//! Parses and formats the initial entries of an empty list: `startWith` in a targets file, and `--start-with`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::policy::get_pod_tolerations;
use crate::{
    error::{InputError, reject},
    object::Json,
    text::join_shell_arguments,
    toleration::{Toleration, merge_tolerations},
};

/// The maximum number of suggestions in one message. More would obscure the relevant suggestion.
const MAX_SUGGESTIONS: usize = 8;

/// Parses `text` as `T` or as JSON. The `T` syntax cannot express `tolerationSeconds` or a toleration of all taints.
pub fn parse_initial_entry(text: &str) -> Result<Toleration, InputError> {
    if text.starts_with('{') { read_entry(&serde_json::from_str(text).map_err(InputError::new)?) } else { text.parse() }
}

/// Parses the `startWith` value of a target.
pub fn read_initial_entries(list: &Value) -> Result<Vec<Toleration>, InputError> {
    let Value::Array(items) = list else { reject!("expected a list of tolerations, or [] for no initial entries") };
    Ok(merge_tolerations(items.iter().map(read_entry).collect::<Result<Vec<_>, _>>()?))
}

fn read_entry(item: &Value) -> Result<Toleration, InputError> {
    match (item, serde_json::from_value::<Toleration>(item.clone())) {
        (Value::String(text), _) => text.parse(),
        (_, Ok(toleration)) if toleration.has_toleration_fields() => Ok(toleration),
        _ => reject!("{item} is not a toleration"),
    }
}

/// Returns the `tolerate` flags that initialize a list with `initial_entries`.
pub fn build_initial_entry_flags(initial_entries: &[Toleration]) -> Vec<String> {
    if initial_entries.is_empty() {
        return vec!["--start-empty".to_owned()];
    }
    let mut flags = Vec::new();
    for entry in initial_entries {
        let short_form = entry.to_string();
        let is_lossless = parse_initial_entry(&short_form).as_ref() == Ok(entry);
        flags.push("--start-with".to_owned());
        flags.push(if is_lossless { short_form } else { entry.to_value().to_string() });
    }
    flags
}

/// Explains why an empty list was skipped, and suggests initial entries from the tolerations of `workloads`. If
/// `are_owned`, the target owns `workloads`; otherwise they are in the target's namespace. `uses_targets_file` selects
/// the `startWith` syntax instead of flags.
pub fn format_initial_entry_suggestions(workloads: &[Value], are_owned: bool, uses_targets_file: bool) -> String {
    let format_suggestion = |initial_entries: &[Toleration]| {
        if uses_targets_file {
            return format!("startWith: {}", Toleration::to_list(initial_entries));
        }
        join_shell_arguments(&build_initial_entry_flags(initial_entries))
    };
    let mut workloads_by_suggestion: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for workload in workloads {
        workloads_by_suggestion.entry(format_suggestion(&get_pod_tolerations(workload))).or_default().push(format!(
            "{} {}",
            workload.get_kind(),
            workload.get_name()
        ));
    }
    let mut text = "the list is empty, and setting it often overrides the owner's built-in tolerations.".to_owned();
    for (suggestion, names) in workloads_by_suggestion.iter().take(MAX_SUGGESTIONS) {
        let relation = if are_owned { "its" } else { "the namespace's" };
        let count_suffix = if names.len() > 1 { format!(" (and {} more)", names.len() - 1) } else { String::new() };
        text += &format!(" To retain the tolerations of {relation} {}{count_suffix}, add {suggestion};", names[0]);
    }
    if workloads_by_suggestion.is_empty() {
        let syntax = if uses_targets_file { "startWith: [...]" } else { "--start-with T" };
        text += &format!(" No owned workload was found. To retain them, specify each with {syntax};");
    }
    format!("{text} for no initial entries, add {}", format_suggestion(&[]))
}
