//! Explains the causes of a gap that adding tolerations does not fix.

use super::{Fix, required_tolerations::RequiredTolerations};
use crate::{
    object::keys,
    scheduling::GapCause,
    status::report::Coverage,
    text::{ShellCommand, format_truncated_list},
};

const MAX_LISTED_PODS: usize = 10;

/// Builds a note for each cause of a gap that adding tolerations does not fix: the paused annotation, a
/// `tolerationsWhitelist`, or the `OnDelete` update strategy.
pub fn build_notes(coverage: &Coverage, required: &RequiredTolerations) -> Vec<Fix> {
    let daemon_set = &coverage.daemon_set;
    let id = &daemon_set.id;
    let mut notes = Vec::new();
    if daemon_set.is_paused && daemon_set.claim.is_some() {
        notes.push(Fix::from_note(format!(
            "{id} is paused: it is not updated until its annotation {} is removed.",
            keys::PAUSED_ANNOTATION
        )));
    }
    if !required.forbidden_taints.is_empty() {
        let taints: Vec<String> = required.forbidden_taints.iter().map(ToString::to_string).collect();
        let taints = format_truncated_list(&taints, 60);
        notes.push(Fix::from_note(format!(
            "{id} cannot tolerate {taints}: its namespace's tolerationsWhitelist forbids that."
        )));
    }
    let mut outdated_pods = Vec::new();
    for status in &coverage.node_statuses {
        if let GapCause::OutdatedPod(name) = &status.cause {
            outdated_pods.push(name.to_string());
        }
    }
    if daemon_set.is_handing_over {
        notes.push(Fix::from_note(format!(
            "{id} is handing over its nodes to a renamed DaemonSet, so do not delete its pods. If the handover is \
             stalled, fix the cause in the deployer's Deferred Event, or roll back the release."
        )));
        return notes;
    }
    // With the `OnDelete` update strategy, the pods of a previous template are replaced only when they are deleted.
    if !daemon_set.updates_on_delete || outdated_pods.is_empty() {
        return notes;
    }
    if let Some(owner) = daemon_set.owner.as_ref().filter(|owner| daemon_set.claim.is_none() && !owner.has_source()) {
        // An operator may have to drain a node before it replaces the pod, as NVIDIA's does for its driver.
        notes.push(Fix::from_note(format!("{id} updates only on delete. Let its owner, {owner}, replace the pods.")));
    } else {
        let pod_description = match outdated_pods.len() {
            pod_count if pod_count > MAX_LISTED_PODS => format!("the first {MAX_LISTED_PODS} of {pod_count} pods"),
            _ => "these pods".to_owned(),
        };
        outdated_pods.truncate(MAX_LISTED_PODS);
        let instruction = format!("When downtime is acceptable, delete {pod_description}:");
        let command =
            ShellCommand::Delete { namespace: id.namespace.clone(), kind: "pod".to_owned(), names: outdated_pods };
        notes.push(Fix {
            summary: Some(format!("{} updates only on delete. {instruction}", daemon_set.format_qualified_name())),
            ..Fix::from_command(format!("{id} updates only on delete. {instruction}"), command)
        });
    }
    notes
}
