//! The complete output of `status`: a view of the report, followed by the fixes.

use super::{
    deployer_summary::describe_deployer,
    evictions::{EvictedPod, list_evicted_pods},
    fix::Fix,
    query::DaemonSetSelection,
    remediation::suggest_fixes,
    report::StatusReport,
    source::ObjectSource,
    view::{fixes, json, overview, table, text::format_evicted_pods},
};
use crate::text::{CommandPrinter, WIDE_LINE_WIDTH, escape_control_characters, wrap_paragraph, wrap_to_width};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReportFormat {
    /// One table for each DaemonSet, and an explanation of each fix.
    Tables,
    /// One line for each DaemonSet with a coverage gap, and the fixes as a shell script.
    Overview,
    Json,
}

/// The parts of the output that require additional reads from the [`ObjectSource`].
#[derive(Debug, Default)]
pub struct ReportDetails {
    fixes: Vec<Fix>,
    evicted_pods: Vec<EvictedPod>,
    deployer_summary: String,
}

impl ReportDetails {
    pub async fn fetch_for_report(source: ObjectSource<'_>, report: &StatusReport, format: ReportFormat) -> Self {
        let deployer_summary = match &report.query.selection {
            DaemonSetSelection::ByDeployer(deployer) if format != ReportFormat::Json => {
                describe_deployer(source, deployer, report).await
            }
            _ => String::new(),
        };
        Self {
            fixes: suggest_fixes(source, report).await,
            evicted_pods: list_evicted_pods(source, report).await,
            deployer_summary,
        }
    }
}

pub fn render_report(
    report: &StatusReport,
    details: &ReportDetails,
    format: ReportFormat,
    printer: &CommandPrinter,
) -> String {
    if format == ReportFormat::Json {
        return escape_control_characters(json::render_report(report, &details.fixes, &details.evicted_pods, printer));
    }
    let mut sections = vec![details.deployer_summary.clone()];
    if report.coverages.is_empty() && report.missing_object_messages.is_empty() {
        let namespace = report.query.namespace.as_deref().unwrap_or("any namespace");
        sections.push(format!("No DaemonSet found in {namespace}.\n"));
    }
    let format_missing_object = |message| wrap_paragraph(&format!("Missing: {message}"), "", "  ");
    let missing_objects: String = report.missing_object_messages.iter().map(format_missing_object).collect();
    let evicted_pods = format_evicted_pods(&details.evicted_pods);
    let suppressed_taints = fixes::format_suppressed_taints(report);
    if format == ReportFormat::Overview {
        let comment = suppressed_taints.map_or_default(|line| wrap_to_width(&line, WIDE_LINE_WIDTH, "# ", "#   "));
        let script = comment + &fixes::format_fix_summary(&details.fixes, printer);
        sections.extend([overview::render_overview(report), evicted_pods, missing_objects, script]);
    } else {
        sections.extend([table::render_tables(report), evicted_pods, missing_objects]);
        if let Some(line) = suppressed_taints {
            sections.push(wrap_paragraph(&line, "", "  "));
        }
        sections.extend(fixes::format_detailed_fixes(&details.fixes, printer));
    }
    sections.retain(|section| !section.is_empty());
    escape_control_characters(sections.join("\n"))
}
