//! The controller's event loop. Each iteration handles a watch event, a task result or a timer, and then starts the
//! tasks that are runnable. `run --once` exits when the loop first becomes idle. `diff` does the same with dry runs.
//!
//! The controller's [`Phase`] is derived from the state of the Deployment and the Subscription:
//!
//! | Phase | Entered when | Exited when | Writes |
//! |---|---|---|---|
//! | `Reading` | The process starts, the Deployment changes, or the Subscription is missing and no config is loaded | The Subscription read, and any config recovery, has finished | Blocked |
//! | `Active` | The Subscription read, and any config recovery, has succeeded or failed | Another phase is entered | Start once every list and discovery request has returned |
//! | `WatchFailed` | The watch on the Deployment fails | The Deployment is listed again | Blocked, because a successor would not be detected |
//! | `Superseded` | The Deployment is missing, terminating or recreated, or belongs to another release | The Deployment matches this sidecar again, as after a rollback | Cancelled and requeued |
//!
//! Each managed object has a [`managed_object::SyncState`]:
//!
//! | State | Trigger | Next state |
//! |---|---|---|
//! | any | The desired content, owners or config change | `Pending`, queued in the object's stage |
//! | any | An apply succeeds, or the live object needs no write | `Completed` |
//! | any | An update would lose a pod | `Completed` with a `Deferred` outcome, retried by [`deferral`] |
//! | any | An apply fails | `Failed`, retried in the background |
//! | `Pending` | At startup, the live object has drifted from the recorded `last_applied` | `Drifted` |
//! | `Completed` | Another client edits or deletes an object that was in sync | `Drifted`, queued with the repair backoff |
//! | `Completed` | A pause ends, or a newer claim is added or removed | `Pending`, queued immediately |
//! | `Failed` | The object is deleted or loses this sidecar's claim | `Pending`, queued immediately |
//!
//! A pass ends when only background tasks are queued or running. Orphans, the objects that were removed from the
//! manifests, are then adopted and pruned, and the sidecar can become Ready. Readiness is never revoked. The status
//! of the config resource is written between passes.

pub mod config;
mod config_inputs;
mod config_resource;
mod config_status;
mod context;
mod deferral;
pub mod diff;
#[cfg(test)]
mod fixtures;
mod handover;
mod inputs;
mod kinds;
pub mod managed_object;
mod objects;
pub mod orphans;
mod out_of_sync;
mod pass;
mod planning;
pub mod prepare;
mod queue;
mod record_selection;
pub mod repair_limiter;
mod reporter;
mod stale_events;
mod status_limiter;
mod targets;
mod tasks;
pub mod watches;

use std::{collections::BTreeSet, rc::Rc, sync::Arc};

use futures::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

pub use self::pass::PassSummary;
use self::{
    config::{RunConfig, RunMode},
    config_inputs::ConfigInputs,
    context::ControllerContext,
    handover::HandoverTracker,
    inputs::{ControllerInputs, Phase},
    kinds::KindTracker,
    objects::ObjectTracker,
    orphans::OrphanTracker,
    pass::PassProgress,
    queue::Task,
    record_selection::RecordSelection,
    reporter::{Reporter, Topic},
    status_limiter::StatusLimiter,
    targets::TargetTracker,
    tasks::TaskResult,
    watches::WatchRegistry,
};
use crate::{
    cluster::api::Api,
    plan::rendered::RenderedManifests,
    reconcile::WriteContext,
    serve::{
        events::{EventPublisher, EventReason},
        health::Health,
    },
};

/// A part of the plan that must be recomputed before the next task starts. Steps run in declaration order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PlanningStep {
    Rendering,
    Ownership,
    Resolution,
    Record,
    Watches,
}

struct Controller {
    config: RunConfig,
    api: Api,
    watch_registry: WatchRegistry,
    inputs: ControllerInputs,
    /// `None` without `--config-kind`.
    config_inputs: Option<ConfigInputs>,
    status_limiter: StatusLimiter,
    record_selection: RecordSelection,
    kind_tracker: KindTracker,
    rendered_manifests: RenderedManifests,
    pending_steps: BTreeSet<PlanningStep>,
    object_tracker: ObjectTracker,
    target_tracker: TargetTracker,
    orphan_tracker: OrphanTracker,
    replacement_handovers: HandoverTracker,
    context: ControllerContext,
    /// Shared with the running tasks. `None` until the inputs have been read.
    write_context: Option<Rc<WriteContext>>,
    running_tasks: FuturesUnordered<LocalBoxFuture<'static, (Task, TaskResult)>>,
    progress: PassProgress,
}

/// Runs the event loop. Returns only if `config.mode` is a single-pass mode.
pub async fn run_controller(api: Api, config: RunConfig, health: Arc<Health>) -> PassSummary {
    let mut controller = Controller::new(api, config, health);
    controller.report_incomplete_manifests();
    // Start the list requests first, so that they run concurrently with `identify_pod`.
    controller.update_plan(false);
    controller.identify_pod().await;
    loop {
        if controller.dispatch_tasks() && controller.config.mode.is_single_pass() {
            controller.sync_final_status().await;
            return controller.into_summary().await;
        }
        let deadline = controller.context.queue.get_next_deadline();
        tokio::select! {
            // Poll watch events first, so that a successor or a pause is detected before the next write.
            biased;
            (scope, event) = controller.watch_registry.watches.receive_event() => controller.handle_watch_event(&scope, &event),
            Some((task, result)) = controller.running_tasks.next() => controller.handle_task_result(&task, result),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => controller.context.queue.fire_timers(),
        }
    }
}

impl Controller {
    fn new(api: Api, config: RunConfig, health: Arc<Health>) -> Self {
        let event_publisher = (config.mode != RunMode::Diff).then(|| EventPublisher::spawn_worker(api.clone()));
        let reporter = Reporter::new(config.mode, health, event_publisher);
        Self {
            watch_registry: WatchRegistry::new(&api, config.mode),
            inputs: ControllerInputs::new(config.cluster_owner.clone()),
            config_inputs: config.config_kind.clone().map(|kind| ConfigInputs::new(kind, &api.namespace)),
            status_limiter: StatusLimiter::default(),
            record_selection: RecordSelection::default(),
            kind_tracker: KindTracker::new(&config.renderer.manifests),
            // Resolve only kinds and names, so that lists and discovery run concurrently with the Deployment's list.
            rendered_manifests: RenderedManifests::from_outlines(
                &config.renderer,
                &api.namespace,
                &config.deployment_name,
            ),
            pending_steps: [PlanningStep::Resolution].into(),
            object_tracker: ObjectTracker::default(),
            target_tracker: TargetTracker::new(&config.targets, &api.namespace),
            orphan_tracker: OrphanTracker::new(config.prune_entries.clone()),
            replacement_handovers: HandoverTracker::default(),
            context: ControllerContext::new(config.mode, config.take_over_managers.clone(), reporter),
            write_context: None,
            running_tasks: FuturesUnordered::new(),
            progress: PassProgress::default(),
            config,
            api,
        }
    }

    /// Starts every runnable task. Returns whether the pass has ended or the phase prevents it from continuing.
    fn dispatch_tasks(&mut self) -> bool {
        let phase = self.inputs.get_phase();
        if let Phase::Superseded(reason) = &phase {
            self.handle_superseded(reason);
            self.publish_gauges(&phase);
            return true;
        }
        self.context.reporter.clear_topic(&Topic::Superseded);
        loop {
            self.update_plan(phase == Phase::Active);
            let may_write = phase == Phase::Active && self.is_initial_sync_complete() && self.pending_steps.is_empty();
            while let Some(task) = self.context.queue.start_next_task(may_write) {
                self.start_task(task);
            }
            if may_write && !self.pending_steps.is_empty() {
                continue;
            }
            if !(may_write && self.context.queue.is_idle()) {
                self.publish_gauges_throttled(&phase);
                return phase == Phase::WatchFailed;
            }
            if !self.schedule_final_tasks() {
                self.end_pass();
                return !self.object_tracker.is_replacing()
                    && !self.orphan_tracker.handovers.is_waiting()
                    && !self.replacement_handovers.is_waiting();
            }
        }
    }

    fn report_incomplete_manifests(&mut self) {
        let message_suffix = if self.config.is_prune_enabled { ", so pruning is suspended" } else { "" };
        for name in &self.config.empty_manifest_files {
            self.context
                .reporter
                .emit_event(EventReason::NotPruned, format!("the manifest input {name} is empty{message_suffix}"));
        }
        if self.config.is_prune_enabled && !self.config.renderer.has_manifests() {
            tracing::info!("there are no manifests{message_suffix}");
        }
    }

    fn is_initial_sync_complete(&self) -> bool {
        self.watch_registry.watches.has_all_list_results()
            && self.kind_tracker.is_discovery_complete()
            && !self.config_inputs.as_ref().is_some_and(ConfigInputs::is_first_recovery_pending)
    }

    fn handle_superseded(&mut self, reason: &str) {
        self.running_tasks.clear();
        self.context.queue.requeue_running_tasks();
        let message = match self.inputs.identity() {
            Some(_) => format!("this sidecar is superseded and writes nothing: {reason}"),
            None => format!(
                "there is no Deployment {} in {}, so this sidecar writes nothing; check --deployment",
                self.config.deployment_name, self.api.namespace
            ),
        };
        self.context.reporter.report_warning(Topic::Superseded, EventReason::Superseded, message);
        // With a mistyped --deployment, reporting Ready would make OLM delete the only owner of the managed objects.
        self.progress.is_ready |= self.inputs.identity().is_some();
    }
}
