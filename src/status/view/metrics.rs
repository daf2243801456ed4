//! Exports a report as Prometheus metrics, for `status --listen`.

use std::sync::atomic::{AtomicBool, Ordering};

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{scheduling::NodeState, serve::http::Endpoints, status::report::StatusReport};

const EXPORTED_STATES: [NodeState; 6] = [
    NodeState::Ready,
    NodeState::Pending,
    NodeState::Evicted,
    NodeState::Stranded,
    NodeState::Blocked,
    NodeState::Excluded,
];

type NodeCountFamily = Family<[(&'static str, String); 3], Gauge>;

pub struct CoverageMetrics {
    node_counts: NodeCountFamily,
    accepted_node_counts: NodeCountFamily,
    status_current_gauge: Gauge,
    /// Never reset to false: a Service drops an unready endpoint, so `status_current` could not be scraped.
    is_ready: AtomicBool,
    registry: Registry,
}

impl Default for CoverageMetrics {
    fn default() -> Self {
        let node_counts = NodeCountFamily::default();
        let accepted_node_counts = NodeCountFamily::default();
        let status_current_gauge = Gauge::default();
        let mut registry = Registry::with_prefix("toleration_propagator");
        registry.register("daemonset_nodes", "Number of nodes in each state for a DaemonSet", node_counts.clone());
        registry.register(
            "daemonset_accepted_nodes",
            "Number of nodes in each state for a DaemonSet that are not reported as a problem",
            accepted_node_counts.clone(),
        );
        registry.register(
            "status_current",
            "1 if every watch is healthy; at 0 the node count metrics are absent",
            status_current_gauge.clone(),
        );
        Self { node_counts, accepted_node_counts, status_current_gauge, is_ready: AtomicBool::new(false), registry }
    }
}

impl CoverageMetrics {
    /// Replaces all series with the counts in `report`, or removes them if `report` is `None` because a read failed.
    /// The runtime is single-threaded, so a scrape cannot observe a partial update.
    pub fn update_gauges(&self, report: Option<&StatusReport>) {
        self.node_counts.clear();
        self.accepted_node_counts.clear();
        self.status_current_gauge.set(report.is_some().into());
        self.is_ready.fetch_or(report.is_some(), Ordering::Relaxed);
        for coverage in report.into_iter().flat_map(|report| &report.coverages) {
            let daemon_set = &coverage.daemon_set;
            for state in EXPORTED_STATES {
                let labels = [
                    ("namespace", daemon_set.get_namespace()),
                    ("daemonset", &daemon_set.id.name),
                    ("state", state.as_str()),
                ]
                .map(|(label, value)| (label, value.to_owned()));
                let accepted_count =
                    coverage.node_statuses.iter().filter(|node| node.state == state && !node.is_problem).count();
                for (family, count) in
                    [(&self.node_counts, coverage.count_nodes(state)), (&self.accepted_node_counts, accepted_count)]
                {
                    family.get_or_create(&labels).set(count.try_into().unwrap_or(i64::MAX));
                }
            }
        }
    }
}

impl Endpoints for CoverageMetrics {
    fn check_readiness(&self) -> Result<(), &'static str> {
        if self.is_ready.load(Ordering::Relaxed) { Ok(()) } else { Err("the cluster has not been listed yet") }
    }

    fn registry(&self) -> &Registry {
        &self.registry
    }
}
