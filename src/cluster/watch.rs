//! A dynamic set of watches, each of which restarts after any error.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use super::{api::Api, error::ApiError, raw_object::RawObject};
use crate::{
    backoff::Backoff,
    object::{ObjectId, keys, kinds::Resource},
};

/// The maximum time that a [`WatchStart::Deferred`] watch waits for the first reconcile pass.
const DEFERRAL_TIMEOUT: Duration = Duration::from_secs(1);

/// A watch with no error for this interval has recovered, because the API server rejects an invalid watch immediately.
const WATCH_RECOVERY_INTERVAL: Duration = Duration::from_secs(1);

/// A second error within this time of a resume, with no event in between, means that the resume failed.
const RESUME_FAILURE_WINDOW: Duration = Duration::from_mins(1);

/// Which objects a list or a watch covers.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListScope {
    pub resource: Resource,
    /// `None` for a cluster-scoped kind, or for all namespaces.
    pub namespace: Option<String>,
    pub label_selector: Option<String>,
    pub field_selector: Option<String>,
}

impl ListScope {
    pub fn new(resource: Resource, namespace: Option<&str>) -> Self {
        let namespace = if resource.is_namespaced { namespace.map(str::to_owned) } else { None };
        Self { resource, namespace, label_selector: None, field_selector: None }
    }

    pub fn with_label_selector(self, selector: &str) -> Self {
        Self { label_selector: Some(selector.to_owned()), ..self }
    }

    pub fn with_name(self, name: &str) -> Self {
        Self { field_selector: Some(format!("metadata.name={name}")), ..self }
    }

    /// Returns the watch scope of the managed object `id`. A Secret is selected by name, so that RBAC can restrict the
    /// sidecar to the Secrets that it manages.
    pub fn from_managed_object(resource: &Resource, id: &ObjectId) -> Self {
        let scope = Self::new(resource.clone(), id.namespace.as_deref());
        if id.is_secret() { scope.with_name(&id.name) } else { scope.with_label_selector(keys::MANAGED_SELECTOR) }
    }

    pub fn get_page_size(&self) -> u32 {
        match self.resource.kind.as_str() {
            // The page size determines the peak memory usage of a restarted sidecar.
            _ if self.label_selector.as_deref() == Some(keys::MANAGED_SELECTOR) => 100,
            // With a page size of 500, listing ten times as many pods took fifteen times as long.
            "Pod" => 2500,
            _ => 500,
        }
    }

    pub fn get_object_id(&self, object: &RawObject) -> ObjectId {
        self.resource.build_id(object.namespace(), object.name())
    }
}

impl fmt::Display for ListScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.resource.plural)?;
        for selector in self.field_selector.iter().chain(&self.label_selector) {
            write!(f, " with {selector}")?;
        }
        if let Some(namespace) = &self.namespace {
            write!(f, " in {namespace}")?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub enum WatchEvent {
    Present(RawObject),
    /// The object was deleted, or no longer matches the selector. The payload has its previous labels and annotations.
    Removed(RawObject),
    /// A list completed with these ids. Objects deleted before the list get no [`Self::Removed`] event.
    Listed(BTreeSet<ObjectId>),
    Failed(ApiError),
    /// After a failure, both the list and the following watch succeeded.
    Recovered,
}

struct WatchTask {
    task: JoinHandle<()>,
    has_list_result: bool,
}

impl Drop for WatchTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// When the watch of a scope starts, after the initial list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WatchStart {
    Never,
    Immediate,
    /// After [`WatchSet::start_deferred_watches`], so that the first applies can reuse the list's connection.
    /// No event is missed: the watch starts at the list's resourceVersion.
    Deferred,
    /// Like [`Self::Immediate`], but [`WatchSet::has_all_list_results`] ignores the scope.
    InBackground,
}

pub struct WatchSet {
    api: Api,
    renewal_seconds: u32,
    tasks: BTreeMap<Arc<ListScope>, WatchTask>,
    sender: mpsc::Sender<(Arc<ListScope>, WatchEvent)>,
    receiver: mpsc::Receiver<(Arc<ListScope>, WatchEvent)>,
    deferred_start_signal: watch::Sender<bool>,
}

impl WatchSet {
    /// The API server closes each watch after `renewal_seconds`. The client restarts a watch that is idle for 5 s
    /// longer.
    pub fn new(api: Api, renewal_seconds: u32) -> Self {
        let (sender, receiver) = mpsc::channel(32);
        Self {
            api,
            renewal_seconds,
            tasks: BTreeMap::new(),
            sender,
            receiver,
            deferred_start_signal: watch::Sender::new(false),
        }
    }

    /// Starts a watch for each new scope in `desired`, and stops the watch of every scope that is not in `desired`.
    pub fn set_scopes(&mut self, desired: BTreeMap<ListScope, WatchStart>) {
        self.tasks.retain(|scope, _| desired.contains_key(scope));
        for (scope, start_mode) in desired {
            self.tasks.entry(Arc::new(scope)).or_insert_with_key(|scope| {
                let worker = WatchWorker {
                    api: self.api.clone(),
                    scope: scope.clone(),
                    start_mode,
                    renewal_seconds: self.renewal_seconds,
                    sender: self.sender.clone(),
                    deferred_start_signal: self.deferred_start_signal.subscribe(),
                    backoff: None,
                };
                WatchTask {
                    task: tokio::spawn(worker.run_watch_loop()),
                    has_list_result: start_mode == WatchStart::InBackground,
                }
            });
        }
    }

    /// Stops the watch of `scope`, so that the next [`Self::set_scopes`] lists it again.
    pub fn remove_scope(&mut self, scope: &ListScope) {
        self.tasks.remove(scope);
    }

    pub fn start_deferred_watches(&self) {
        self.deferred_start_signal.send_replace(true);
    }

    /// Whether at least one list request has completed or failed for every scope.
    pub fn has_all_list_results(&self) -> bool {
        self.tasks.values().all(|task| task.has_list_result)
    }

    pub async fn receive_event(&mut self) -> (Arc<ListScope>, WatchEvent) {
        loop {
            // The channel cannot close, because `self.sender` is still alive.
            let Some((scope, event)) = self.receiver.recv().await else { return std::future::pending().await };
            if let Some(task) = self.tasks.get_mut(&scope) {
                task.has_list_result |= matches!(event, WatchEvent::Listed(_) | WatchEvent::Failed(_));
                return (scope, event);
            }
        }
    }
}

struct WatchWorker {
    api: Api,
    scope: Arc<ListScope>,
    start_mode: WatchStart,
    renewal_seconds: u32,
    sender: mpsc::Sender<(Arc<ListScope>, WatchEvent)>,
    deferred_start_signal: watch::Receiver<bool>,
    /// `Some` from a failure until [`WatchEvent::Recovered`].
    backoff: Option<Backoff>,
}

impl WatchWorker {
    /// Consumers rely on a complete list after each [`WatchEvent::Failed`].
    async fn run_watch_loop(mut self) {
        while let Err(error) = self.list_and_watch().await {
            self.send_event(WatchEvent::Failed(error)).await;
            sleep(self.backoff.get_or_insert_default().compute_jittered_delay(Backoff::MAX_TRANSIENT_DELAY)).await;
        }
    }

    async fn list_and_watch(&mut self) -> Result<(), ApiError> {
        let scope = self.scope.clone();
        let config = watcher::Config {
            label_selector: scope.label_selector.clone(),
            field_selector: scope.field_selector.clone(),
            timeout: Some(self.renewal_seconds),
            page_size: Some(scope.get_page_size()),
            ..watcher::Config::default()
        };
        let mut events = pin!(watcher::watcher(self.api.to_raw_api(&scope), config));
        let mut listed_ids = BTreeSet::new();
        let mut is_watching = false;
        let mut resumed_at: Option<Instant> = None;
        loop {
            let next_event = if is_watching && self.backoff.is_some() {
                let Ok(next_event) = timeout(WATCH_RECOVERY_INTERVAL, events.next()).await else {
                    self.report_recovery().await;
                    continue;
                };
                next_event
            } else {
                events.next().await
            };
            let event = match next_event {
                None => break,
                Some(Ok(event)) => event,
                Some(Err(error)) if self.can_resume(&error, resumed_at) => {
                    tracing::debug!("resuming the watch of {scope}: {}", ApiError::from(error));
                    sleep(Backoff::default().compute_jittered_delay(Backoff::MAX_TRANSIENT_DELAY)).await;
                    resumed_at = Some(Instant::now());
                    // On the next poll, the watcher continues from its last resourceVersion.
                    continue;
                }
                Some(Err(error)) => return Err(error.into()),
            };
            resumed_at = None;
            if is_watching {
                self.report_recovery().await;
            }
            match event {
                Event::Init => listed_ids.clear(),
                Event::InitApply(object) => {
                    listed_ids.insert(scope.get_object_id(&object));
                    self.send_event(WatchEvent::Present(object)).await;
                }
                Event::InitDone => {
                    self.send_event(WatchEvent::Listed(std::mem::take(&mut listed_ids))).await;
                    is_watching = true;
                    match self.start_mode {
                        WatchStart::Never => {
                            self.report_recovery().await;
                            break;
                        }
                        WatchStart::Immediate | WatchStart::InBackground => {}
                        WatchStart::Deferred => {
                            let start_signal = self.deferred_start_signal.wait_for(|is_started| *is_started);
                            let _ = timeout(DEFERRAL_TIMEOUT, start_signal).await;
                        }
                    }
                }
                Event::Apply(object) => self.send_event(WatchEvent::Present(object)).await,
                Event::Delete(object) => self.send_event(WatchEvent::Removed(object)).await,
            }
        }
        Ok(())
    }

    /// Whether to resume the watch after `error`, without a relist or a [`WatchEvent::Failed`].
    ///
    /// After an etcd restore, a watch from a previous resourceVersion silently misses events. A restore stops the API
    /// server, so the watch is resumed only once, within 150 ms, and never after a connection failure.
    fn can_resume(&self, error: &watcher::Error, resumed_at: Option<Instant>) -> bool {
        use watcher::Error::{WatchError, WatchFailed, WatchStartFailed};
        let is_resumable_error = match error {
            WatchFailed(kube::Error::ReadEvents(_)) => true,
            // A load balancer responds with 502, 503 or 504 while the API server is down.
            WatchStartFailed(kube::Error::Api(status)) | WatchError(status) => matches!(status.code, 429 | 500),
            _ => false,
        };
        // One object is cheap to list, and writes must stop as soon as the deployer's Deployment cannot be watched.
        let is_single_object =
            self.scope.field_selector.as_ref().is_some_and(|selector| selector.starts_with("metadata.name="));
        let is_failing =
            self.backoff.is_some() || resumed_at.is_some_and(|time| time.elapsed() < RESUME_FAILURE_WINDOW);
        is_resumable_error && !is_single_object && !is_failing
    }

    async fn report_recovery(&mut self) {
        if self.backoff.take().is_some() {
            self.send_event(WatchEvent::Recovered).await;
        }
    }

    async fn send_event(&self, event: WatchEvent) {
        // The send cannot fail: dropping the `WatchSet`, which owns the receiver, aborts this task.
        let _ = self.sender.send((self.scope.clone(), event)).await;
    }
}
