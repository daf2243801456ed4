//! Renders a report as JSON, for `status -o json`.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::text::format_reason;
use crate::{
    object::{ObjectId, owner::Owner},
    scheduling::impact::Impact,
    status::{
        evictions::EvictedPod,
        fix::Fix,
        node_status::NodeStatus,
        report::{Coverage, StatusReport},
    },
    text::CommandPrinter,
    toleration::taint::Taint,
};

#[derive(Serialize)]
struct JsonReport<'a> {
    #[serde(rename = "daemonSets")]
    daemon_sets: Vec<JsonDaemonSet<'a>>,
    #[serde(rename = "problems")]
    problems: Vec<String>,
    #[serde(rename = "evictedPods", skip_serializing_if = "Vec::is_empty")]
    evicted_pods: Vec<JsonEvictedPod<'a>>,
}

#[derive(Serialize)]
struct JsonEvictedPod<'a> {
    #[serde(rename = "pod")]
    qualified_name: &'a str,
    #[serde(rename = "node")]
    node_name: &'a str,
    #[serde(rename = "afterSeconds")]
    delay_seconds: Option<i64>,
}

#[derive(Serialize)]
struct JsonDaemonSet<'a> {
    #[serde(rename = "namespace")]
    namespace: &'a str,
    #[serde(rename = "name")]
    name: &'a str,
    #[serde(rename = "owner")]
    owner: Option<Value>,
    #[serde(rename = "fix")]
    fix: Option<String>,
    #[serde(rename = "sourceChange")]
    source_change: Option<Value>,
    #[serde(rename = "impact")]
    impact: Option<Value>,
    #[serde(rename = "nodes", serialize_with = "serialize_nodes")]
    nodes: &'a [NodeStatus],
    #[serde(rename = "nodeTemplates", serialize_with = "serialize_nodes", skip_serializing_if = "<[_]>::is_empty")]
    template_nodes: &'a [NodeStatus],
}

#[derive(Serialize)]
struct JsonNode<'a> {
    #[serde(rename = "name")]
    name: &'a str,
    #[serde(rename = "state")]
    state: &'static str,
    #[serde(rename = "taints")]
    taints: &'a [Taint],
    #[serde(rename = "reason")]
    reason: Option<String>,
}

fn serialize_nodes<S: Serializer>(nodes: &[NodeStatus], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(nodes.iter().map(|status| JsonNode {
        name: &status.node.name,
        state: status.state.as_str(),
        taints: &status.taints,
        reason: format_reason(status, false),
    }))
}

fn convert_owner(owner: &Owner) -> Value {
    json!({"kind": owner.kind(), "name": owner.name()})
}

fn convert_impact(impact: &Impact) -> Value {
    let mut groups: BTreeMap<&str, (usize, Vec<&String>)> = BTreeMap::new();
    for (node_impact, group) in &impact.groups {
        let (node_count, node_names) = groups.entry(node_impact.as_str()).or_default();
        *node_count += group.node_count;
        node_names.extend(&group.node_names);
    }
    groups.into_iter().map(|(name, (count, nodes))| (name, json!({"count": count, "nodes": nodes}))).collect()
}

pub fn render_report<'a>(
    report: &'a StatusReport,
    fixes: &[Fix],
    evicted_pods: &'a [EvictedPod],
    printer: &CommandPrinter,
) -> String {
    let mut fixes_by_id: BTreeMap<&ObjectId, Vec<&Fix>> = BTreeMap::new();
    for fix in fixes {
        for id in &fix.fixed_daemon_sets {
            fixes_by_id.entry(id).or_default().push(fix);
        }
    }
    let build_entry = |Coverage { daemon_set, node_statuses, .. }: &'a Coverage| {
        let (nodes, template_nodes) =
            node_statuses.split_at(node_statuses.partition_point(|status| !status.node.is_template));
        let own_fixes = fixes_by_id.get(&daemon_set.id).map_or(&[][..], Vec::as_slice);
        let source_fix = own_fixes.iter().find(|fix| fix.source_change.is_some());
        let fix = own_fixes.iter().find(|fix| fix.command.is_some()).or(source_fix);
        let source_change = source_fix.and_then(|fix| fix.source_change.as_ref());
        let impact = fix.and_then(|fix| fix.impacts.iter().find(|impact| impact.id == daemon_set.id));
        JsonDaemonSet {
            namespace: daemon_set.get_namespace(),
            name: &daemon_set.id.name,
            owner: daemon_set.owner.as_ref().map(convert_owner),
            source_change: source_change.map(|change| json!({"owner": convert_owner(&change.owner), "format": change.format, "content": change.content})),
            impact: impact.map(convert_impact),
            fix: fix.and_then(|fix| fix.command.as_ref()).map(|command| printer.format_single_line(command)),
            nodes,
            template_nodes,
        }
    };
    let document = JsonReport {
        daemon_sets: report.coverages.iter().map(build_entry).collect(),
        problems: report.list_problem_messages(),
        evicted_pods: evicted_pods
            .iter()
            .map(|pod| JsonEvictedPod {
                qualified_name: &pod.qualified_name,
                node_name: &pod.node_name,
                delay_seconds: pod.delay_seconds,
            })
            .collect(),
    };
    serde_json::to_string_pretty(&document).unwrap_or_default() + "\n"
}
