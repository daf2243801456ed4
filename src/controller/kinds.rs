//! Tracks the kinds that the API server serves, and schedules discovery for unresolved kinds.

use std::collections::BTreeMap;

use super::{
    context::ControllerContext,
    queue::{Schedule, Task},
    reporter::Topic,
};
use crate::{
    backoff::Backoff, cluster::error::ApiError, manifest::compact::CompactManifest, object::kinds::Resource,
    plan::catalog::KindCatalog, serve::events::EventReason,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum DiscoveryState {
    Pending,
    Failed,
    /// Discovery succeeded, but a kind is still unresolved and may be installed later.
    Completed,
}

#[derive(Debug)]
pub struct KindTracker {
    pub catalog: KindCatalog,
    /// Keyed by the API version of each unresolved kind.
    discovery_states: BTreeMap<String, DiscoveryState>,
}

impl KindTracker {
    pub fn new(manifests: &[CompactManifest]) -> Self {
        Self { catalog: KindCatalog::new(manifests), discovery_states: BTreeMap::new() }
    }

    /// Schedules discovery for `api_versions`, and cancels discovery for every other API version.
    pub fn schedule_discovery(
        &mut self,
        api_versions: impl IntoIterator<Item = String>,
        context: &mut ControllerContext,
    ) {
        let mut previous_states = std::mem::take(&mut self.discovery_states);
        for api_version in api_versions {
            self.discovery_states.entry(api_version).or_insert_with_key(|api_version| {
                previous_states.remove(api_version).unwrap_or_else(|| {
                    context.queue.schedule_task(Task::DiscoverResources(api_version.clone()), Schedule::Immediate);
                    DiscoveryState::Pending
                })
            });
        }
        for api_version in previous_states.into_keys() {
            context.queue.cancel_task(&Task::DiscoverResources(api_version));
        }
    }

    /// Updates the catalog from `result` and schedules the next discovery request. Returns whether the catalog changed.
    pub fn handle_discovery_result(
        &mut self,
        api_version: &str,
        result: Result<Vec<Resource>, ApiError>,
        context: &mut ControllerContext,
    ) -> bool {
        let topic = Topic::Discovery(api_version.to_owned());
        if let Some(state) = self.discovery_states.get_mut(api_version) {
            *state = if result.is_ok() { DiscoveryState::Completed } else { DiscoveryState::Failed };
            context.queue.schedule_retry(Task::DiscoverResources(api_version.to_owned()), Backoff::MAX_TRANSIENT_DELAY);
        }
        match result {
            Ok(resources) => {
                context.reporter.clear_topic(&topic);
                self.catalog.update_resources(api_version, resources)
            }
            Err(error) => {
                context.reporter.report_warning(
                    topic,
                    EventReason::Unreadable,
                    format!("API discovery failed for {api_version}: {error}"),
                );
                false
            }
        }
    }

    pub fn is_discovery_complete(&self) -> bool {
        self.discovery_states.values().all(|state| *state != DiscoveryState::Pending)
    }

    /// Iterates over the API versions whose last discovery request failed.
    pub fn iter_failed_api_versions(&self) -> impl Iterator<Item = &String> {
        self.discovery_states
            .iter()
            .filter(|(_, state)| **state == DiscoveryState::Failed)
            .map(|(api_version, _)| api_version)
    }
}
