//! The sidecar's readiness and metrics.

use std::sync::atomic::{AtomicBool, Ordering};

use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};

use super::http::Endpoints;

#[derive(Debug)]
pub struct Health {
    is_ready: AtomicBool,
    ready_gauge: Gauge,
    pub superseded_gauge: Gauge,
    pub pass_count: Counter,
    pub repair_count: Counter,
    pub rejection_count: Counter,
    pub out_of_sync_count: Gauge,
    pub paused_count: Gauge,
    pub last_success_timestamp: Gauge,
    registry: Registry,
}

impl Default for Health {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("toleration_propagator");
        let mut register_gauge = |name, help| {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            gauge
        };
        let ready_gauge = register_gauge("ready", "1 once the first pass has ended and every object is claimed");
        let superseded_gauge =
            register_gauge("superseded", "1 while this sidecar writes nothing because it has a successor");
        let out_of_sync_count =
            register_gauge("objects_out_of_sync", "Number of objects and targets that are not confirmed to be in sync");
        let paused_count =
            register_gauge("objects_paused", "Number of objects that are not updated because they are paused");
        let last_success_timestamp = register_gauge(
            "last_success_timestamp_seconds",
            "Unix time of the last pass that ended with every object in sync",
        );
        let mut register_counter = |name, help| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        };
        let pass_count = register_counter("passes", "Number of completed reconciliation passes");
        let repair_count = register_counter("repairs", "Number of repairs of drifted objects");
        let rejection_count = register_counter("refusals", "Number of writes that the API server rejected");
        Self {
            is_ready: false.into(),
            ready_gauge,
            superseded_gauge,
            pass_count,
            repair_count,
            rejection_count,
            out_of_sync_count,
            paused_count,
            last_success_timestamp,
            registry,
        }
    }
}

impl Health {
    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Relaxed);
        self.ready_gauge.set(is_ready.into());
    }
}

impl Endpoints for Health {
    fn check_readiness(&self) -> Result<(), &'static str> {
        if self.is_ready.load(Ordering::Relaxed) { Ok(()) } else { Err("not every object is claimed yet") }
    }

    fn registry(&self) -> &Registry {
        &self.registry
    }
}
