//! Detects how the user invoked this program, so that suggested commands use the same name and connection flags.

use std::{env, ffi::OsStr, path::Path};

use crate::{flags::GlobalFlags, object::keys, text::CommandPrinter};

pub fn build_command_printer(global: &GlobalFlags) -> CommandPrinter {
    let kubeconfig = global.kubeconfig.iter().map(|path| format!("--kubeconfig={}", path.display()));
    let context = global.context.iter().map(|context| format!("--context={context}"));
    let user = global.impersonate.iter().map(|user| format!("--as={user}"));
    let groups = global.impersonate_groups.iter().map(|group| format!("--as-group={group}"));
    CommandPrinter {
        program_tokens: get_program_tokens(),
        kubectl_command: detect_kubectl_command(),
        cluster_flags: kubeconfig.chain(context).chain(user).chain(groups).collect(),
    }
}

/// Returns `kubectl` or `oc`, whichever the user appears to use.
fn detect_kubectl_command() -> &'static str {
    let is_on_path = |name| {
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|directory| directory.join(name).is_file())
    };
    // oc also runs kubectl plugins. oc execs the plugin, so only the shell variable `_` still contains the path of oc.
    let is_oc = get_executable_name().starts_with("oc-")
        || env::var_os("_").is_some_and(|command| get_file_name(&command) == "oc")
        || (is_on_path("oc") && !is_on_path("kubectl"));
    if is_oc { "oc" } else { "kubectl" }
}

/// Returns the command-line tokens that precede the subcommand, such as `kubectl toleration-propagator`.
pub fn get_program_tokens() -> Vec<String> {
    let is_plugin = ["kubectl-", "oc-"].iter().any(|prefix| get_executable_name().starts_with(prefix));
    let mut tokens = Vec::new();
    if is_plugin {
        tokens.push(detect_kubectl_command().to_owned());
    }
    tokens.push(keys::PROGRAM_NAME.to_owned());
    tokens
}

fn get_executable_name() -> String {
    get_file_name(&env::args_os().next().unwrap_or_default())
}

fn get_file_name(path: &OsStr) -> String {
    Path::new(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}
