//! Formats the fixes that follow a table or an overview.

use std::collections::BTreeMap;

use super::text::deduplicate_taints;
use crate::{
    status::{
        fix::{
            Fix,
            required_tolerations::{SuppressionReason, find_suppressed_taints},
        },
        report::StatusReport,
    },
    text::{
        CommandPrinter, MAX_LINE_WIDTH, ShellCommand, WIDE_LINE_WIDTH, format_truncated_list, wrap_paragraph,
        wrap_to_width,
    },
    toleration::patch::format_json_entry,
};

/// Formats one line that lists the taints for which no toleration is suggested, or returns `None` if there are none.
/// Control characters are replaced, so the line is safe in a shell comment.
pub fn format_suppressed_taints(report: &StatusReport) -> Option<String> {
    let criteria = &report.query.criteria;
    let mut taints_by_reason: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut can_be_accepted = false;
    let mut is_required = false;
    for (reason, status, taint) in
        report.coverages.iter().flat_map(|coverage| find_suppressed_taints(coverage, criteria))
    {
        taints_by_reason.entry(reason).or_default().push(taint);
        can_be_accepted |= criteria.fails_on_blocked && !status.is_required;
        is_required |= status.is_required;
    }
    let mut parts = Vec::new();
    for (reason, taints) in taints_by_reason {
        let names: Vec<String> = deduplicate_taints(taints.into_iter()).iter().map(ToString::to_string).collect();
        let reason = match reason {
            SuppressionReason::ReservedNode => "node runs no DaemonSets",
            SuppressionReason::StartupTaint => {
                "startup taint, set over an hour ago; run status for the DaemonSet that removes it, with --node"
            }
            SuppressionReason::WindowsNode => "Windows node",
            SuppressionReason::ControlPlaneNode => "control plane",
            SuppressionReason::TransientTaint => "node starting, draining, fenced or unhealthy",
        };
        parts.push(format!("{} ({reason})", format_truncated_list(&names, 2 * MAX_LINE_WIDTH)));
    }
    let hint = match (can_be_accepted, is_required) {
        (true, false) => " --ignore-taint T accepts such a gap.",
        (_, true) => " --ignore-taint T accepts such a gap, but only on a node that is not required.",
        (false, false) => "",
    };
    if parts.is_empty() {
        return None;
    }
    Some(format!("Not suggested: {}.{hint}", parts.join("; ")).replace(char::is_control, " "))
}

pub fn format_detailed_fixes(fixes: &[Fix], printer: &CommandPrinter) -> Vec<String> {
    let format_section = |fix: &Fix| {
        let command = fix.command.as_ref().map(|command| printer.format_multiline(command));
        let manual_list: String =
            fix.manual_tolerations.iter().map(|entry| format_json_entry(&entry.to_value(), "- ") + "\n").collect();
        let body = command.or_else(|| Some(fix.source_change.as_ref()?.content.clone())).unwrap_or(manual_list);
        format!("{}{}{body}", wrap_paragraph(&fix.description, "", ""), if body.is_empty() { "" } else { "\n" })
    };
    merge_fixes(fixes, |fix| &fix.description).iter().map(format_section).collect()
}

/// Formats `fixes` as a shell script: each command without its description, and all other text as comments.
pub fn format_fix_summary(fixes: &[Fix], printer: &CommandPrinter) -> String {
    if fixes.is_empty() {
        return String::new();
    }
    let mut text = "# Fixes, which restart the pods that they affect; omit any that are not needed. With -n, status explains each.\n".to_owned();
    for fix in merge_fixes(fixes, |fix| fix.summary.as_deref().unwrap_or_default()) {
        if let Some(summary) = &fix.summary {
            text += &wrap_to_width(summary, WIDE_LINE_WIDTH, "# ", "#   ");
        } else if fix.command.is_none() {
            text += &wrap_to_width(&fix.description, WIDE_LINE_WIDTH, "# ", "#   ");
        }
        if let Some(change) = fix.source_change.as_ref().filter(|_| !fix.is_alternative) {
            text += &textwrap::indent(&change.content, "#   ");
        }
        if let Some(command) = &fix.command {
            // Comment out a command that deletes pods, because the administrator must choose when to run it.
            let prefix = if fix.fixed_daemon_sets.is_empty() { "#   " } else { "" };
            text += &textwrap::indent(&printer.format_multiline(command), prefix);
        }
    }
    text
}

/// Merges the `tolerate` commands that differ only in their objects and have the same `get_text`, and sorts the fixes that
/// have a command last.
fn merge_fixes(fixes: &[Fix], get_text: fn(&Fix) -> &str) -> Vec<Fix> {
    let mut merged: Vec<Fix> = Vec::new();
    let mut indexes = BTreeMap::new();
    for fix in fixes {
        if let Some(ShellCommand::Tolerate { namespace, objects, flags }) = &fix.command
            && let index = *indexes.entry((get_text(fix), namespace, flags)).or_insert(merged.len())
            && let Some(Fix { command: Some(ShellCommand::Tolerate { objects: merged_objects, .. }), .. }) =
                merged.get_mut(index)
        {
            merged_objects.extend_from_slice(objects);
        } else {
            merged.push(fix.clone());
        }
    }
    merged.sort_by_key(|fix| (fix.command.is_some(), !fix.fixed_daemon_sets.is_empty()));
    merged
}
