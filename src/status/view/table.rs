//! Renders node statuses as a table that fits on one 80-column screen, regardless of the node count.

use std::collections::BTreeMap;

use super::text::{format_reason, format_simulation_header};
use crate::{
    scheduling::NodeState,
    status::{
        node_status::NodeStatus,
        report::{Coverage, StatusReport},
    },
    text::{MAX_LINE_WIDTH, format_truncated_list, wrap_paragraph},
};

/// The character offset of the NODES column.
const NODES_COLUMN_OFFSET: usize = 19;
const MAX_ROWS_PER_STATE: usize = 4;

/// Renders one table for each group of DaemonSets that have identical rows.
pub fn render_tables(report: &StatusReport) -> String {
    let mut tables: Vec<(Vec<&Coverage>, String)> = Vec::new();
    let mut table_indexes = BTreeMap::new();
    for coverage in &report.coverages {
        let table = format_rows(coverage);
        let key = (table.clone(), count_previous_template_nodes(coverage));
        let index = *table_indexes.entry(key).or_insert(tables.len());
        match tables.get_mut(index) {
            Some((coverages, _)) => coverages.push(coverage),
            None => tables.push((vec![coverage], table)),
        }
    }
    let sections: Vec<String> = tables.iter().map(|(coverages, table)| format_heading(coverages) + table).collect();
    format_simulation_header(report) + &sections.join("\n")
}

fn count_previous_template_nodes(coverage: &Coverage) -> usize {
    coverage.node_statuses.iter().filter(|node| node.runs_previous_template).count()
}

fn format_heading(coverages: &[&Coverage]) -> String {
    let names: Vec<String> = coverages.iter().map(|coverage| coverage.daemon_set.format_qualified_name()).collect();
    let Some(coverage) = coverages.first() else { return String::new() };
    let (noun, verb) = if names.len() == 1 { ("DaemonSet", "is") } else { ("DaemonSets", "are each") };
    let ready_count = if coverage.count_nodes(NodeState::Unknown) > 0 {
        "?".to_owned()
    } else {
        coverage.count_nodes(NodeState::Ready).to_string()
    };
    let selected_count = coverage.iter_selected_nodes().count();
    let blocked_note = if coverage.is_blocked_on_all_nodes() { ": blocked on every node that it selects" } else { "" };
    let outdated_note = match count_previous_template_nodes(coverage) {
        0 => String::new(),
        1 => "; 1 runs a ready pod of a previous template".to_owned(),
        count => format!("; {count} run a ready pod of a previous template"),
    };
    let names = names.join(", ");
    wrap_paragraph(
        &format!("{noun} {names} {verb} ready on {ready_count} of {selected_count} nodes{blocked_note}{outdated_note}"),
        "",
        "  ",
    )
}

fn format_rows(coverage: &Coverage) -> String {
    let mut groups: BTreeMap<NodeState, BTreeMap<String, Vec<&NodeStatus>>> = BTreeMap::new();
    for node in coverage.node_statuses.iter().filter(|node| !node.node.is_template || node.is_gap() || node.is_selected)
    {
        groups
            .entry(node.state)
            .or_default()
            .entry(format_reason(node, true).unwrap_or_default())
            .or_default()
            .push(node);
    }
    let mut table = String::from("  STATE     COUNT  NODES\n");
    for (state, nodes_by_reason) in groups {
        let mut rows: Vec<_> = nodes_by_reason.into_iter().collect();
        rows.sort_by_key(|(_, nodes)| (!nodes.iter().any(|node| node.is_required), std::cmp::Reverse(nodes.len())));
        if rows.len() > MAX_ROWS_PER_STATE {
            let remaining_rows: Vec<_> = rows.drain(MAX_ROWS_PER_STATE - 1..).collect();
            let reason = format!("for {} other reasons; -o json lists them", remaining_rows.len());
            rows.push((reason, remaining_rows.into_iter().flat_map(|(_, nodes)| nodes).collect()));
        }
        for (reason, mut nodes) in rows {
            nodes.sort_by_key(|node| !node.is_required);
            let format_name = |node: &&NodeStatus| {
                if node.is_required && state != NodeState::Ready {
                    format!("{} (required)", node.node.name)
                } else {
                    node.node.name.clone()
                }
            };
            let names: Vec<String> = nodes.iter().map(format_name).collect();
            let margin = " ".repeat(NODES_COLUMN_OFFSET);
            table += &wrap_paragraph(
                &format_truncated_list(&names, MAX_LINE_WIDTH - NODES_COLUMN_OFFSET),
                &format!("  {:<9}{:>6}  ", state.as_str(), nodes.len()),
                &margin,
            );
            if !reason.is_empty() {
                table += &wrap_paragraph(&reason, &margin, &margin);
            }
        }
    }
    table
}
