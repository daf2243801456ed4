//! Heuristics that infer from the input bundle how its `envsubst` script substituted variables.

use serde_json::Value;

use crate::{
    error::{InputError, reject},
    manifest::SourceFile,
    object::Json,
    package::bundle::sources::ManifestFile,
    render::{references, references::TextSegment},
};

/// Returns whether textual substitution of `env_entry` into `files` produces a number, a boolean or a collection, as in
/// an unquoted `replicas: ${N}`.
pub fn is_json_substitution(env_entry: &Value, files: &[ManifestFile]) -> bool {
    let is_unquoted_value = |segments: &[TextSegment<'_>]| match segments {
        [TextSegment::Text(prefix), TextSegment::Reference(reference)] => {
            env_entry["name"] == reference.name && (prefix.ends_with(": ") || prefix.ends_with("- "))
        }
        _ => false,
    };
    serde_json::from_str::<Value>(env_entry["value"].as_text()).is_ok_and(|value| !value.is_string())
        && files.iter().any(|file| references::split_segments(&file.text).windows(2).any(is_unquoted_value))
}

/// Checks the undeclared variable `name`, which the sidecar does not substitute. Fails if `scripts` or a command in
/// `previous_containers` exports the variable. Returns a note if a previous container might have substituted it.
pub fn check_undeclared_variable(
    name: &str,
    previous_containers: &[Value],
    scripts: &[SourceFile],
) -> Result<Option<String>, InputError> {
    let inline_scripts = previous_containers
        .iter()
        .flat_map(|container| container["command"].as_items().iter().chain(container["args"].as_items()))
        .map(|argument| ("the previous container's command", argument.as_text().into()));
    let script_files = scripts.iter().filter_map(|file| Some((file.name.as_str(), file.decode_text().ok()?)));
    if let Some((location, _)) = script_files.chain(inline_scripts).find(|(_, text)| exports_variable(text, name)) {
        reject!(
            "{location} sets the variable {name}, which the manifests reference; add -- --var {name}=VALUE, or replace the references with the value"
        );
    }
    if previous_containers.is_empty() || name.contains(|c: char| c.is_ascii_lowercase()) {
        return Ok(None);
    }
    Ok(Some(format!(
        "${name} is undeclared and is not substituted; if the previous container substituted it, add -- --var {name}=VALUE"
    )))
}

fn exports_variable(script: &str, name: &str) -> bool {
    let exports_all = script.contains("set -a") || script.contains("allexport");
    script.lines().any(|line| {
        let mut tokens = line.split(|c: char| c.is_whitespace() || c == ';');
        let is_exported = exports_all || line.contains("export ") || line.contains("envsubst");
        is_exported && tokens.any(|token| token.split('=').next() == Some(name))
    })
}
