//! Tests of the node states, fix commands and metrics of `status`.

mod causes;
mod config_resource;
mod fixes;
mod helm;
mod impact;
mod monitoring;
mod node_states;
mod owner_chains;
pub mod owners;
mod random;
mod signals;
mod timeouts;
mod undo;

use std::collections::BTreeMap;

use crate::{
    fixtures::*,
    harness::{
        control_plane::ControlPlaneOptions,
        olm::build_subscription_crd,
        program::{CommandOutput, build_isolated_command, get_binary_path},
        tools::ensure_tool,
    },
    node_pool::*,
};

impl NodePool {
    /// Returns the entry for `node` in the output of `status -o json`.
    fn get_node_status(&self, daemon_set: &str, node: &str) -> Value {
        let report =
            self.build_admin_command(&format!("status -o json ds/{daemon_set}")).run_to_completion().parse_json();
        report["daemonSets"][0]["nodes"].find_named_item(&self.get_node_name(node)).unwrap().clone()
    }
}

/// Returns the entry of `status -o json` for `daemon_set`, after asserting that a saved file gives the same fix.
#[track_caller]
fn get_fix_entry(namespace: &TestNamespace<'_>, daemon_set: &str, flags: &str) -> Value {
    let [live, saved] = ["--save", "-f"].map(|file_flag| {
        let command_line = format!("status ds/{daemon_set} -o json {flags} {file_flag} {daemon_set}.json");
        let mut entry =
            namespace.build_admin_command(&command_line).run_to_completion().parse_json()["daemonSets"][0].take();
        // Other tests add nodes to the same control plane.
        entry.remove_path(&["nodes"]).unwrap();
        entry
    });
    assert_eq!(saved, live);
    live
}

fn count_revisions(namespace: &TestNamespace<'_>, daemon_set: &str) -> usize {
    namespace
        .list_objects("ControllerRevision")
        .iter()
        .filter(|revision| get_owner_names(revision) == [daemon_set])
        .count()
}

fn get_node_states(report: &Value, daemon_set: &str) -> BTreeMap<String, String> {
    let nodes = report["daemonSets"].find_named_item(daemon_set).unwrap()["nodes"].as_items();
    nodes.iter().map(|node| (node["name"].as_text().to_owned(), node["state"].as_text().to_owned())).collect()
}

/// Runs the command in the last paragraph of `output`, after asserting that the lines fit in 80 columns.
#[track_caller]
fn run_printed_fix(namespace: &TestNamespace<'_>, output: &CommandOutput) {
    let is_unbreakable = |line: &str| line.trim_start().starts_with("--start-with '{");
    assert!(output.stdout.lines().all(|line| line.len() <= 80 || is_unbreakable(line)), "{}", output.stdout);
    run_shell_script(namespace, output.stdout.rsplit("\n\n").next().unwrap());
}

/// Returns `output` with the stdout lines joined, so that a search can match a line-wrapped phrase.
fn join_stdout_lines(output: CommandOutput) -> CommandOutput {
    CommandOutput { stdout: output.stdout.split_whitespace().collect::<Vec<_>>().join(" "), ..output }
}
