//! Lists the pods that the taints of `--taint` would evict, apart from those of the reported DaemonSets.

use std::collections::BTreeSet;

use super::{query::DaemonSetSelection, report::StatusReport, source::ObjectSource};
use crate::{
    object::pod::TEMPLATE_GENERATION_LABEL,
    scheduling::{Interner, PodMessage},
    toleration::taint::{EvictionTime, Taint},
};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictedPod {
    pub qualified_name: String,
    pub node_name: String,
    /// The pod's `tolerationSeconds`. `None` if the eviction is immediate.
    pub delay_seconds: Option<i64>,
}

/// Logs a warning if the pods cannot be read.
pub async fn list_evicted_pods(source: ObjectSource<'_>, report: &StatusReport) -> Vec<EvictedPod> {
    let criteria = &report.query.criteria;
    let taints: Vec<&Taint> = criteria.simulated_taints.iter().filter(|taint| taint.evicts_pods()).collect();
    if taints.is_empty() {
        return Vec::new();
    }
    let node_names: BTreeSet<String> =
        report.nodes.iter().filter(|node| criteria.selects_node(node)).map(|node| node.name.clone()).collect();
    let reported_uids: BTreeSet<&str> =
        report.coverages.iter().map(|coverage| coverage.daemon_set.uid.as_str()).collect();
    let mut interner = Interner::default();
    let mut pods = Vec::new();
    let mut add_pod = |message: PodMessage| {
        if message.is_mirror_pod() || message.get_daemon_set_uid().is_some_and(|uid| reported_uids.contains(uid)) {
            return;
        }
        let qualified_name = message.format_qualified_name();
        let pod = message.into_pod_with_owner("".into(), &mut interner);
        let delay_seconds = match taints.iter().map(|taint| taint.get_eviction_time(&pod.tolerations)).min() {
            Some(EvictionTime::Immediate) => None,
            Some(EvictionTime::AfterSeconds(seconds)) => Some(seconds),
            Some(EvictionTime::Never) | None => return,
        };
        if pod.is_active_on_node() && node_names.contains(&*pod.node_name) {
            pods.push(EvictedPod { qualified_name, node_name: pod.node_name.to_string(), delay_seconds });
        }
    };
    let reports_all = report.query.namespace.is_none() && matches!(report.query.selection, DaemonSetSelection::All);
    let selector = reports_all.then(|| format!("!{TEMPLATE_GENERATION_LABEL}"));
    if let Err(error) = source.visit_node_pods(report, &node_names, selector.as_deref(), &mut add_pod).await {
        tracing::warn!("cannot list the other pods that the taint would evict: {error}");
    }
    pods.sort();
    pods
}
