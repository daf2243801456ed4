//! The controller's task queue.
//!
//! Each [`Schedule`] class has a separate concurrency limit, so stalled writes in one class do not block another class.
//! A task never runs concurrently with itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::{backoff::Backoff, cluster::MAX_CONCURRENT_REQUESTS, object::ObjectId, plan::ApplyStage};

/// The time without a successful task after which a stage stops blocking later stages.
const STAGE_TIMEOUT: Duration = Duration::from_secs(2);

/// A unit of work. Tasks with the same schedule start in declaration order, so read-only tasks are declared first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    ReadSubscription,
    RecoverConfig,
    RecoverSpec,
    DiscoverResources(String),
    SaveBackoffState,
    /// Queues every deferred update in its stage.
    RetryDeferredUpdates,
    ReadObject(ObjectId),
    /// Reads a workload's Events to determine why pods are missing.
    ReadEvents(ObjectId),
    /// Reads whether a replaced DaemonSet has completed its handover.
    CheckReplacement(ObjectId),
    CreateConfigResource,
    ApplyObject(ObjectId),
    /// Updates the admission policies of the targets.
    SyncPolicies,
    PatchTarget(ObjectId),
    VerifyTargets,
    SetBundleOwnership,
    PruneOrphans,
    SyncConfigStatus,
}

impl Task {
    const MIN: Self = Self::ReadSubscription;

    /// Whether the task reads controller inputs. Such tasks run while writes are disabled, with no concurrency limit.
    fn reads_inputs(&self) -> bool {
        matches!(self, Self::ReadSubscription | Self::RecoverConfig | Self::RecoverSpec | Self::DiscoverResources(_))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Schedule {
    Immediate,
    /// Starts after all previous stages have finished or timed out.
    InStage(ApplyStage),
    /// The task's stage has timed out. The task no longer blocks later stages, but still blocks the end of the pass.
    Overdue,
    /// The task's timer has fired. The task does not block the end of the pass.
    Background,
    At(Instant),
}

impl Schedule {
    pub fn from_delay(delay: Duration) -> Self {
        Self::At(Instant::now() + delay)
    }
}

#[derive(Debug, Default)]
pub struct TaskQueue {
    pending_tasks: BTreeMap<Task, Schedule>,
    /// The entries of `pending_tasks`, sorted by start order.
    start_order: BTreeSet<(Schedule, Task)>,
    running_tasks: BTreeMap<Task, Schedule>,
    retry_backoffs: BTreeMap<Task, Backoff>,
    /// The time at which the running stage becomes overdue.
    stage_deadline: Option<Instant>,
    /// Disables the stage timeout: a single pass would not retry a task that failed because it started too early.
    is_single_pass: bool,
}

impl TaskQueue {
    pub fn new(is_single_pass: bool) -> Self {
        Self { is_single_pass, ..Self::default() }
    }

    /// Queues `task` with `schedule`, replacing any previous schedule of `task`.
    pub fn schedule_task(&mut self, task: Task, schedule: Schedule) {
        self.unschedule_task(&task);
        self.start_order.insert((schedule, task.clone()));
        self.pending_tasks.insert(task, schedule);
    }

    /// Queues `task` with exponential backoff up to `max_delay`, unless `task` is already queued.
    pub fn schedule_retry(&mut self, task: Task, max_delay: Duration) {
        if !self.is_pending(&task) {
            let delay = self.retry_backoffs.entry(task.clone()).or_default().compute_next_delay(max_delay);
            self.schedule_task(task, Schedule::from_delay(delay));
        }
    }

    /// Resets the backoff of `task`, so that the next [`Self::schedule_retry`] uses the initial delay.
    pub fn reset_backoff(&mut self, task: &Task) {
        self.retry_backoffs.remove(task);
    }

    pub fn cancel_task(&mut self, task: &Task) {
        self.unschedule_task(task);
        self.retry_backoffs.remove(task);
    }

    fn unschedule_task(&mut self, task: &Task) {
        if let Some((task, schedule)) = self.pending_tasks.remove_entry(task) {
            self.start_order.remove(&(schedule, task));
        }
    }

    pub fn is_pending(&self, task: &Task) -> bool {
        self.pending_tasks.contains_key(task)
    }

    pub fn get_schedule(&self, task: &Task) -> Option<Schedule> {
        self.pending_tasks.get(task).copied()
    }

    pub fn is_running(&self, task: &Task) -> bool {
        self.running_tasks.contains_key(task)
    }

    /// Whether no task is running or runnable, ignoring background tasks and timers.
    pub fn is_idle(&self) -> bool {
        self.running_tasks
            .values()
            .chain(self.start_order.first().map(|(schedule, _)| schedule))
            .all(|schedule| *schedule >= Schedule::Background)
    }

    fn iter_from(&self, schedule: Schedule) -> impl Iterator<Item = &(Schedule, Task)> {
        self.start_order.range((schedule, Task::MIN)..)
    }

    fn iter_timers(&self) -> impl Iterator<Item = (Instant, &Task)> {
        self.iter_from(Schedule::Background).filter_map(|(schedule, task)| {
            if let Schedule::At(deadline) = schedule { Some((*deadline, task)) } else { None }
        })
    }

    fn get_running_stage(&self) -> Option<Schedule> {
        self.running_tasks.values().filter(|schedule| matches!(schedule, Schedule::InStage(_))).min().copied()
    }

    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.iter_timers().next().map(|(deadline, _)| deadline).into_iter().chain(self.stage_deadline).min()
    }

    pub fn fire_timers(&mut self) {
        let now = Instant::now();
        let due_tasks: Vec<Task> =
            self.iter_timers().take_while(|(deadline, _)| *deadline <= now).map(|(_, task)| task.clone()).collect();
        for task in due_tasks {
            self.schedule_task(task, Schedule::Background);
        }
        if let Some(stage) = self.stage_deadline.take_if(|deadline| *deadline <= now).and(self.get_running_stage()) {
            for schedule in self.running_tasks.values_mut() {
                if *schedule == stage {
                    *schedule = Schedule::Overdue;
                }
            }
            let remaining_tasks: Vec<_> =
                self.iter_from(stage).take_while(|(schedule, _)| *schedule == stage).cloned().collect();
            for (_, task) in remaining_tasks {
                self.schedule_task(task, Schedule::Overdue);
            }
        }
    }

    pub fn start_next_task(&mut self, may_write: bool) -> Option<Task> {
        let queued_stage =
            self.iter_from(Schedule::InStage(ApplyStage::CrdsAndNamespaces)).next().map(|(schedule, _)| *schedule);
        let stage = queued_stage
            .into_iter()
            .chain(self.get_running_stage())
            .min()
            .filter(|schedule| *schedule < Schedule::Overdue);
        let (schedule, task) = [Some(Schedule::Immediate), stage, Some(Schedule::Overdue), Some(Schedule::Background)]
            .into_iter()
            .flatten()
            .find_map(|class| {
                let concurrency_limit =
                    if class == Schedule::Background { MAX_CONCURRENT_REQUESTS / 2 } else { MAX_CONCURRENT_REQUESTS };
                let running_count = self.running_tasks.values().filter(|schedule| **schedule == class).count();
                let has_capacity = may_write && running_count < concurrency_limit;
                self.iter_from(class)
                    .take_while(|(schedule, task)| *schedule == class && (has_capacity || task.reads_inputs()))
                    .find(|(_, task)| !self.is_running(task))
            })?
            .clone();
        if matches!(schedule, Schedule::InStage(_)) && !self.is_single_pass {
            self.stage_deadline.get_or_insert_with(|| Instant::now() + STAGE_TIMEOUT);
        }
        self.unschedule_task(&task);
        self.running_tasks.insert(task.clone(), schedule);
        Some(task)
    }

    pub fn finish_task(&mut self, task: &Task, has_succeeded: bool) {
        let was_staged = matches!(self.running_tasks.remove(task), Some(Schedule::InStage(_)));
        if was_staged && has_succeeded && !self.is_single_pass {
            self.stage_deadline = self.get_running_stage().map(|_| Instant::now() + STAGE_TIMEOUT);
        }
    }

    /// Moves every running task back to the queue. The caller must have dropped the futures of the running tasks.
    pub fn requeue_running_tasks(&mut self) {
        for (task, schedule) in std::mem::take(&mut self.running_tasks) {
            self.schedule_task(task, schedule);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep_until;

    use super::*;

    fn build_apply_task(name: &str) -> Task {
        Task::ApplyObject(ObjectId {
            group: String::new(),
            kind: "ConfigMap".into(),
            namespace: None,
            name: name.into(),
        })
    }

    async fn wait_for_next_timer(queue: &mut TaskQueue) -> Duration {
        let start = Instant::now();
        sleep_until(queue.get_next_deadline().unwrap()).await;
        queue.fire_timers();
        start.elapsed()
    }

    #[test]
    fn stage_waits_for_previous_stage_but_repair_starts_immediately() {
        let mut queue = TaskQueue::default();
        queue.schedule_task(build_apply_task("workload"), Schedule::InStage(ApplyStage::Workloads));
        queue.schedule_task(build_apply_task("namespace"), Schedule::InStage(ApplyStage::CrdsAndNamespaces));
        assert_eq!(queue.start_next_task(true), Some(build_apply_task("namespace")));
        assert_eq!(queue.start_next_task(true), None);
        queue.schedule_task(build_apply_task("drifted"), Schedule::Immediate);
        assert_eq!(queue.start_next_task(true), Some(build_apply_task("drifted")));
        queue.finish_task(&build_apply_task("namespace"), true);
        assert_eq!(queue.start_next_task(true), Some(build_apply_task("workload")));
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_stage_blocks_next_stage_only_until_stage_timeout() {
        let mut queue = TaskQueue::default();
        for index in 0..24 {
            let task = build_apply_task(&format!("hanging-{index}"));
            queue.schedule_task(task, Schedule::InStage(ApplyStage::Dependencies));
        }
        queue.schedule_task(build_apply_task("workload"), Schedule::InStage(ApplyStage::Workloads));
        assert_eq!(std::iter::from_fn(|| queue.start_next_task(true)).count(), MAX_CONCURRENT_REQUESTS);
        assert_eq!(wait_for_next_timer(&mut queue).await, STAGE_TIMEOUT);
        assert_eq!(queue.start_next_task(true), Some(build_apply_task("workload")));
        queue.finish_task(&build_apply_task("workload"), true);
        assert!(!queue.is_idle());
    }

    #[tokio::test(start_paused = true)]
    async fn retries_back_off_and_block_neither_repairs_nor_pass_completion() {
        let mut queue = TaskQueue::default();
        for expected_millis in [100, 200, 400, 800, 1600, 3200, 5000, 5000] {
            queue.finish_task(&build_apply_task("failing"), false);
            queue.schedule_retry(build_apply_task("failing"), Backoff::MAX_TRANSIENT_DELAY);
            assert_eq!(wait_for_next_timer(&mut queue).await.as_millis(), expected_millis);
            assert_eq!(queue.start_next_task(true), Some(build_apply_task("failing")));
        }
        for index in 0..20 {
            queue.schedule_retry(build_apply_task(&format!("hanging-{index}")), Backoff::MAX_TRANSIENT_DELAY);
        }
        wait_for_next_timer(&mut queue).await;
        while queue.start_next_task(true).is_some() {}
        assert!(queue.is_idle());
        queue.schedule_task(build_apply_task("drifted"), Schedule::Immediate);
        assert_eq!(queue.start_next_task(true), Some(build_apply_task("drifted")));
    }

    #[test]
    fn only_read_tasks_start_while_writes_are_disabled() {
        let mut queue = TaskQueue::default();
        queue.schedule_task(build_apply_task("drifted"), Schedule::Immediate);
        queue.schedule_task(Task::ReadSubscription, Schedule::Immediate);
        assert_eq!(queue.start_next_task(false), Some(Task::ReadSubscription));
        assert_eq!(queue.start_next_task(false), None);
    }
}
