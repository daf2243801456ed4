//! Builds the sidecar's arguments in canonical form: `--name=value`, in a fixed order and without duplicates, so that
//! packaging is idempotent.

use clap::{ArgAction, CommandFactory, parser::ValueSource};

use crate::{
    error::{InputError, reject},
    flags::{SidecarCommandLine, convert_clap_error},
    settings::arguments::{SidecarArguments, escape_dollar_signs},
};

/// The flags whose values `package` generates.
const GENERATED_FLAGS: [&str; 4] = ["deployment", "manifests", "manifests-sha256", "settings"];
const UNSUPPORTED_FLAGS: [&str; 4] = ["once", "kubeconfig", "context", "namespace"];

/// Validates `run_flags`, the arguments after `--`, and returns them in canonical form.
pub fn parse_user_arguments(run_flags: &[String]) -> Result<SidecarArguments, InputError> {
    let escaped_tokens = run_flags.iter().map(|token| escape_dollar_signs(token)).collect();
    let tokens = canonicalize_arguments(&SidecarArguments::new(escaped_tokens))?;
    for name in tokens.iter().map(|token| get_flag_name(token)) {
        if name == "config-kind" {
            reject!("--config-kind is a flag of package, which also generates the CRD; move it before --");
        }
        if GENERATED_FLAGS.contains(&name) || UNSUPPORTED_FLAGS.contains(&name) {
            reject!(
                "--{name} is not allowed after --: the packaged sidecar runs continuously, and its cluster, Deployment and manifests are configured automatically"
            );
        }
    }
    Ok(SidecarArguments::new(tokens))
}

/// Returns `existing` without the [`GENERATED_FLAGS`], followed by `run_flags`.
pub fn merge_arguments(existing: &SidecarArguments, run_flags: &[String]) -> Result<SidecarArguments, InputError> {
    let user_arguments = parse_user_arguments(run_flags)?;
    let mut tokens = canonicalize_arguments(existing)?;
    tokens.retain(|token| !GENERATED_FLAGS.contains(&get_flag_name(token)));
    tokens.extend_from_slice(user_arguments.as_tokens());
    Ok(SidecarArguments::new(tokens))
}

/// Returns the `args` of the sidecar container in the Deployment `deployment_name`.
pub fn build_container_args(arguments: &SidecarArguments, deployment_name: &str) -> Result<Vec<String>, InputError> {
    let mut arguments = arguments.clone();
    arguments.add_flag("deployment", deployment_name);
    let mut tokens = canonicalize_arguments(&arguments)?;
    tokens.insert(0, "run".to_owned());
    Ok(tokens)
}

fn get_flag_name(token: &str) -> &str {
    token.trim_start_matches('-').split('=').next().unwrap_or_default()
}

/// Returns `arguments` in canonical form. Always adds `--prune`, because the manifests are the complete desired state
/// of a packaged operator.
fn canonicalize_arguments(arguments: &SidecarArguments) -> Result<Vec<String>, InputError> {
    let command = SidecarCommandLine::command().mut_args(|argument| argument.required(false));
    let input_tokens = arguments.as_tokens().iter().map(String::as_str);
    let matches = command
        .clone()
        .try_get_matches_from(["--prune"].into_iter().chain(input_tokens))
        .map_err(|error| convert_clap_error(&error))?;
    let mut tokens: Vec<String> = Vec::new();
    for argument in command.get_arguments() {
        let argument_id = argument.get_id().as_str();
        if matches.value_source(argument_id) != Some(ValueSource::CommandLine) {
            continue;
        }
        let flag_name = argument.get_long().unwrap_or_default();
        // Variable declarations are deduplicated by variable name, so a redeclaration overwrites the first declaration.
        let get_deduplication_key = |token: &str| {
            if flag_name.ends_with("var") { token.splitn(3, '=').take(2).collect() } else { token.to_owned() }
        };
        for value in matches.get_raw(argument_id).into_iter().flatten() {
            let token = match argument.get_action() {
                ArgAction::SetTrue => format!("--{flag_name}"),
                _ => format!("--{flag_name}={}", value.to_string_lossy()),
            };
            let key = get_deduplication_key(&token);
            match tokens.iter_mut().find(|existing| get_deduplication_key(existing) == key) {
                Some(existing) => *existing = token,
                None => tokens.push(token),
            }
        }
    }
    Ok(tokens)
}
