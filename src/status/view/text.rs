//! Text formatting functions that the views share.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    scheduling::{GapCause, NodeState},
    status::{
        evictions::EvictedPod,
        node_status::NodeStatus,
        report::{SIMULATED_NODE_NAME, StatusReport},
    },
    text::{format_truncated_list, wrap_paragraph},
    toleration::taint::Taint,
};

/// The number of characters that fit on six lines of a table.
const MAX_MESSAGE_CHARS: usize = 330;
const MAX_LISTED_VALUES: usize = 3;

/// Truncates a `message` from the scheduler, the kubelet or an admission plugin to `MAX_MESSAGE_CHARS`.
fn truncate_message(message: &str) -> String {
    let text = strip_unusable_sccs(message);
    if text.chars().count() <= MAX_MESSAGE_CHARS {
        return text;
    }
    text.chars().take(MAX_MESSAGE_CHARS - 3).chain("...".chars()).collect()
}

/// Returns the distinct `taints`. Omits the value where it may differ per node: for a transient taint, or for a key
/// and effect with more than `MAX_LISTED_VALUES` values.
pub fn deduplicate_taints<'a>(taints: impl Iterator<Item = &'a Taint>) -> BTreeSet<Taint> {
    let mut by_key: BTreeMap<_, BTreeSet<&Taint>> = BTreeMap::new();
    for taint in taints {
        by_key.entry((&taint.key, &taint.effect)).or_default().insert(taint);
    }
    let mut unique_taints = BTreeSet::new();
    for group in by_key.values() {
        for &taint in group {
            let shows_value = group.len() <= MAX_LISTED_VALUES && !taint.is_transient();
            let value = if shows_value { taint.value.clone() } else { String::new() };
            unique_taints.insert(Taint { value, ..taint.clone() });
        }
    }
    unique_taints
}

/// Formats the header of a report that simulates `--taint`. Returns an empty string for any other report.
pub fn format_simulation_header(report: &StatusReport) -> String {
    let taints: Vec<String> = report.query.criteria.simulated_taints.iter().map(ToString::to_string).collect();
    if taints.is_empty() || report.selected_nodes.is_empty() {
        return String::new();
    }
    let subject = match &report.query.criteria.node_selector {
        Some(selector) if report.selected_nodes.iter().any(|name| name == SIMULATED_NODE_NAME) => {
            format!("No node matches {selector}. If a new node with only those labels")
        }
        _ => format!("If {}", format_truncated_list(&report.selected_nodes, 40)),
    };
    wrap_paragraph(&format!("{subject} had {}:", taints.join(" and ")), "", "  ")
}

/// `is_overdue` is [`NodeStatus::has_overdue_startup_taint`].
pub fn format_taint(taint: &Taint, is_overdue: bool) -> String {
    if is_overdue && taint.is_startup() {
        return format!("{}:{} (startup taint, for over an hour)", taint.key, taint.effect);
    }
    // Omit a transient taint's value: an autoscaler sets it to a timestamp, which would produce one row per node.
    if taint.is_transient() { format!("{}:{} (transient)", taint.key, taint.effect) } else { taint.to_string() }
}

/// Formats the reason for the state of `node`, or returns `None` if the state is `Ready`. With `is_truncated`, a long
/// message from the cluster is truncated.
pub fn format_reason(node: &NodeStatus, is_truncated: bool) -> Option<String> {
    let mut reason = format_cause(node)?;
    if is_truncated && node.taints.is_empty() {
        reason = truncate_message(&reason);
    }
    Some(match (&node.diagnosis, &node.cause) {
        (None, _) => reason,
        // The scheduler's message describes every node of the cluster.
        (Some(diagnosis), GapCause::PodUnscheduled(_)) => format!("the pod is not scheduled: {diagnosis}"),
        (Some(diagnosis), GapCause::Placement) => format!("{reason}: {diagnosis}"),
        (Some(diagnosis), _) => format!("{reason}; {diagnosis}"),
    })
}

fn format_cause(node: &NodeStatus) -> Option<String> {
    let format_taints = || {
        let mut names: Vec<String> =
            node.taints.iter().map(|taint| format_taint(taint, node.has_overdue_startup_taint)).collect();
        names.sort();
        let plural = if names.len() == 1 { "" } else { "s" };
        format!("by taint{plural} {}{}", names.join(", "), if node.is_ignored { " (ignored)" } else { "" })
    };
    Some(match (&node.cause, node.state) {
        (GapCause::None, NodeState::Ready) if node.node.is_template => "a new node would get a pod".to_owned(),
        (GapCause::None, NodeState::Ready) => return None,
        (GapCause::None, _) => "schedulable, but the input files have no pods".to_owned(),
        (GapCause::Placement, _) => "by its node selector or affinity".to_owned(),
        (GapCause::NamespaceSelector(annotation), _) => format!("by its namespace's {annotation}"),
        (GapCause::Taints, NodeState::Stranded) => {
            format!("{}; a pod still runs there, and the next rollout will lose it", format_taints())
        }
        (GapCause::Taints, _) => format_taints(),
        (GapCause::TolerationTimeLimit(seconds), _) => {
            format!("{}, after its tolerationSeconds of {seconds}", format_taints())
        }
        (GapCause::OutdatedPod(_), _) => "the pod uses a previous template".to_owned(),
        (GapCause::PodUnscheduled(cause) | GapCause::PodNotReady(cause), _) => cause.to_string(),
        (GapCause::MissingPod, _) => "the controller has not created a pod".to_owned(),
        (GapCause::PodRejected(message), _) => format!("rejected: {message}"),
    })
}

/// Removes from an OpenShift rejection `reason` the SCCs that the ServiceAccount is not permitted to use. OpenShift
/// lists all of them, which obscures the relevant errors.
fn strip_unusable_sccs(reason: &str) -> String {
    let is_unusable = |entry: &&str| entry.ends_with("Forbidden: not usable by user or serviceaccount");
    let Some((prefix, list)) = reason.split_once("security context constraint: [") else { return reason.to_owned() };
    let relevant_entries: Vec<&str> =
        list.trim_end_matches(']').split(", ").filter(|entry| !is_unusable(entry)).collect();
    format!("{prefix}security context constraint: {}", relevant_entries.join(", "))
}

/// Formats the pods that `--taint` would evict, apart from those of the reported DaemonSets.
pub fn format_evicted_pods(pods: &[EvictedPod]) -> String {
    let format_pod = |pod: &EvictedPod| match pod.delay_seconds {
        Some(seconds) => format!("{} (after {seconds} s)", pod.qualified_name),
        None => pod.qualified_name.clone(),
    };
    let names: Vec<String> = pods.iter().map(format_pod).collect();
    match names.len() {
        0 => String::new(),
        count => {
            let noun = if count == 1 { "pod" } else { "pods" };
            wrap_paragraph(
                &format!("Also evicted, {count} other {noun}: {}", format_truncated_list(&names, 600)),
                "",
                "  ",
            )
        }
    }
}
