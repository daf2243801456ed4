//! Renders the cluster-wide overview: one row for each DaemonSet with a coverage gap, and a count of the others.

use std::collections::BTreeMap;

use super::text::{deduplicate_taints, format_reason, format_simulation_header, format_taint};
use crate::{
    scheduling::{GapCause, NodeState},
    status::{
        node_status::NodeStatus,
        report::{Coverage, StatusReport},
    },
    text::{WIDE_LINE_WIDTH, format_truncated_list, wrap_to_width},
};

/// A longer name overflows the column in its own row, and does not widen the other rows.
const MAX_NAME_COLUMN_WIDTH: usize = 44;
const MAX_OWNER_COLUMN_WIDTH: usize = 32;
/// More nodes in one state are only counted.
const MAX_NAMED_NODES: usize = 3;

pub fn render_overview(report: &StatusReport) -> String {
    let has_problem = |coverage: &Coverage| coverage.node_statuses.iter().any(|node| node.is_problem);
    let mut coverages_with_gaps: Vec<&Coverage> = report
        .coverages
        .iter()
        .filter(|coverage| coverage.selects_no_node() || coverage.node_statuses.iter().any(is_uncovered_or_failing))
        .collect();
    coverages_with_gaps.sort_by_key(|coverage| !has_problem(coverage));
    let format_row = |coverage: &&Coverage| {
        let ready = if coverage.count_nodes(NodeState::Unknown) > 0 {
            "?".to_owned()
        } else {
            coverage.count_nodes(NodeState::Ready).to_string()
        };
        [
            coverage.daemon_set.format_qualified_name(),
            format!("{ready}/{}", coverage.iter_selected_nodes().count()),
            coverage.daemon_set.owner.as_ref().map_or_else(|| "-".to_owned(), ToString::to_string),
            format_gaps(coverage),
        ]
    };
    let mut rows: Vec<[String; 4]> = Vec::new();
    if !coverages_with_gaps.is_empty() {
        rows.push(["DAEMONSET", "READY", "OWNER", "MISSES"].map(str::to_owned));
    }
    rows.extend(coverages_with_gaps.iter().map(format_row));
    let get_column_width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or_default();
    let name_width = get_column_width(0).min(MAX_NAME_COLUMN_WIDTH);
    let ready_width = get_column_width(1);
    let owner_width = get_column_width(2).min(MAX_OWNER_COLUMN_WIDTH);
    let mut text = format_simulation_header(report);
    for [name, ready, owner, gaps] in &rows {
        let columns = format!("{name:<name_width$}  {ready:>ready_width$}  {owner:<owner_width$}");
        let line = format!("{columns}  {gaps}");
        if line.len() <= WIDE_LINE_WIDTH {
            text += &(line.replace(char::is_control, " ") + "\n");
        } else {
            text += &wrap_to_width(columns.trim_end(), WIDE_LINE_WIDTH, "", "    ");
            text += &wrap_to_width(gaps, WIDE_LINE_WIDTH, "    ", "    ");
        }
    }
    let qualifier = if coverages_with_gaps.is_empty() { "" } else { " other" };
    let ignored_note = if report.query.criteria.ignored_taints.is_empty() { "" } else { ", except ignored taints" };
    match report.coverages.len() - coverages_with_gaps.len() {
        0 => text,
        1 => text + &format!("1{qualifier} DaemonSet misses no node{ignored_note}.\n"),
        count => text + &format!("{count}{qualifier} DaemonSets miss no node{ignored_note}.\n"),
    }
}

fn is_uncovered_or_failing(node: &NodeStatus) -> bool {
    node.is_gap() || node.is_problem
}

/// Formats the nodes in each state, the highest-priority reason other than a taint, and all taints, untruncated.
fn format_gaps(coverage: &Coverage) -> String {
    if coverage.selects_no_node() {
        // The shortest reason is that of the node that lacks the fewest labels.
        let reasons = coverage.node_statuses.iter().filter_map(|node| format_reason(node, true));
        return format!("selects no node, {}", reasons.min_by_key(String::len).unwrap_or_default());
    }
    let mut nodes_by_state: BTreeMap<NodeState, Vec<&NodeStatus>> = BTreeMap::new();
    for node in coverage.node_statuses.iter().filter(|node| is_uncovered_or_failing(node)) {
        nodes_by_state.entry(node.state).or_default().push(node);
    }
    let mut counts = Vec::new();
    for (state, nodes) in &nodes_by_state {
        let [existing_names, template_names]: [Vec<&str>; 2] = [false, true].map(|is_template| {
            nodes
                .iter()
                .filter(|status| status.node.is_template == is_template)
                .map(|status| status.node.name.as_str())
                .collect()
        });
        match existing_names.len() {
            0 => {}
            count @ ..=MAX_NAMED_NODES => {
                counts.push(format!("{count} {} ({})", state.as_str(), existing_names.join(", ")));
            }
            count => counts.push(format!("{count} {}", state.as_str())),
        }
        if !template_names.is_empty() {
            counts.push(format!(
                "{} on future nodes ({})",
                state.as_str(),
                format_truncated_list(&template_names, 100)
            ));
        }
    }
    let iter_nodes = || nodes_by_state.values().flatten();
    let mut reasons = Vec::new();
    // An outdated pod is only the effect of a rollout that is stalled on another node.
    let untainted_nodes = iter_nodes().filter(|node| node.taints.is_empty());
    let causing_node = untainted_nodes.min_by_key(|node| matches!(node.cause, GapCause::OutdatedPod(_)));
    if let Some(message) = causing_node.and_then(|node| format_reason(node, true)) {
        reasons.push(message);
    }
    let is_overdue = iter_nodes().any(|node| node.has_overdue_startup_taint);
    let taints: Vec<String> = deduplicate_taints(iter_nodes().flat_map(|node| &node.taints))
        .iter()
        .map(|taint| format_taint(taint, is_overdue))
        .collect();
    if !taints.is_empty() {
        reasons.push(taints.join(", "));
    }
    format!("{}: {}", counts.join(", "), reasons.join("; "))
}
