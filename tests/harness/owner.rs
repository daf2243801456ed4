//! A fake operator that reconciles one workload, and reverts other clients' changes to its tolerations.

use std::{
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use serde_json::{Value, json};
use toleration_propagator::object::pod;

use super::{
    Json,
    client::{APPLY_PATCH_TYPE, ApiClient, MERGE_PATCH_TYPE, build_api_path},
    control_plane::{ADMISSION_POLICY_FLAGS, ControlPlane, ControlPlaneOptions},
    olm,
    test_namespace::TestNamespace,
    wait_until,
};

/// The field manager of [`FakeOperator`].
pub const OPERATOR_FIELD_MANAGER: &str = "operator";
pub const FAST_RECONCILE_INTERVAL: Duration = Duration::from_millis(100);
pub const SLOW_RECONCILE_INTERVAL: Duration = Duration::from_secs(2);

/// The request that [`FakeOperator`] sends if the live tolerations differ from the desired ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RevertStrategy {
    Update,
    ForcedApply,
    UnforcedApply,
    Patch,
    DeleteAndCreate,
}

impl RevertStrategy {
    pub const ALL: [Self; 5] =
        [Self::Update, Self::ForcedApply, Self::UnforcedApply, Self::Patch, Self::DeleteAndCreate];
}

/// Like [`ControlPlane::get_shared_instance`], but with MutatingAdmissionPolicy enabled.
pub fn get_control_plane_with_policies() -> &'static ControlPlane {
    static SHARED_CONTROL_PLANE: LazyLock<ControlPlane> = LazyLock::new(|| {
        let options = ControlPlaneOptions {
            crds: &[olm::build_subscription_crd(), super::installation::build_csv_crd()],
            api_server_flags: &ADMISSION_POLICY_FLAGS,
            ..ControlPlaneOptions::default()
        };
        ControlPlane::start_with_options(&options).with_default_nodes()
    });
    &SHARED_CONTROL_PLANE
}

/// Dropping it stops the reconcile thread.
pub struct FakeOperator {
    state: Arc<OperatorState>,
    worker: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

struct OperatorState {
    admin_client: ApiClient,
    desired_object: Mutex<Value>,
    reconcile_count: AtomicUsize,
    rejection_count: AtomicUsize,
}

impl FakeOperator {
    /// Creates `workload`, and reconciles it once per `interval`.
    pub fn start_reconciler(
        namespace: &TestNamespace<'_>,
        workload: &Value,
        strategy: RevertStrategy,
        interval: Duration,
    ) -> Self {
        let mut desired = workload.clone();
        desired.set_path(&["metadata", "namespace"], namespace.name.as_str());
        let state = Arc::new(OperatorState {
            admin_client: namespace.get_admin_client().clone(),
            desired_object: Mutex::new(desired),
            reconcile_count: AtomicUsize::new(0),
            rejection_count: AtomicUsize::new(0),
        });
        state.reconcile_object(strategy);
        let (stop_sender, stop_receiver) = mpsc::channel();
        let worker_state = state.clone();
        let thread = thread::spawn(move || {
            while stop_receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                worker_state.reconcile_object(strategy);
            }
        });
        Self { state, worker: Some((stop_sender, thread)) }
    }

    /// Simulates a change to the operator's own tolerations setting.
    pub fn set_desired_tolerations(&self, tolerations: Value) {
        pod::get_spec_mut(&mut self.state.desired_object.lock().unwrap())
            .unwrap()
            .set_path(&["tolerations"], tolerations);
    }

    /// Blocks until `count` reconciles have both started and finished after this call.
    #[track_caller]
    pub fn wait_for_reconciles(&self, count: usize) {
        let expected_count = self.state.reconcile_count.load(Ordering::SeqCst) + count + 1;
        wait_until(&format!("reconcile_count reaches {expected_count}"), || {
            self.state.reconcile_count.load(Ordering::SeqCst) >= expected_count
        });
    }

    /// Returns the number of rejected writes, excluding resourceVersion conflicts.
    pub fn get_rejection_count(&self) -> usize {
        self.state.rejection_count.load(Ordering::SeqCst)
    }
}

impl Drop for FakeOperator {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.worker.take() {
            drop(stop_sender);
            let _ = thread.join();
        }
    }
}

impl OperatorState {
    fn reconcile_object(&self, strategy: RevertStrategy) {
        const JSON_CONTENT_TYPE: &str = "application/json";
        let mut desired = self.desired_object.lock().unwrap().clone();
        let [object_path, collection_path] = [desired.get_name(), ""]
            .map(|name| build_api_path(desired.get_kind(), desired.get_namespace().unwrap(), name));
        let send_write = |method, path: &str, query, content_type, body: &Value| {
            let (status_code, response) = self.admin_client.send_json(
                method,
                &format!("{path}?fieldManager={OPERATOR_FIELD_MANAGER}{query}"),
                content_type,
                body,
            );
            if status_code >= 300 && !response["message"].as_text().contains("has been modified") {
                self.rejection_count.fetch_add(1, Ordering::SeqCst);
            }
        };
        match (strategy, self.admin_client.get_object(&object_path)) {
            (_, Some(live)) if pod::get_spec(&live)["tolerations"] == pod::get_spec(&desired)["tolerations"] => {}
            (RevertStrategy::ForcedApply, _) => {
                send_write("PATCH", &object_path, "&force=true", APPLY_PATCH_TYPE, &desired);
            }
            (RevertStrategy::UnforcedApply, _) => send_write("PATCH", &object_path, "", APPLY_PATCH_TYPE, &desired),
            (_, None) => send_write("POST", &collection_path, "", JSON_CONTENT_TYPE, &desired),
            (RevertStrategy::Update, Some(live)) => {
                desired.set_path(&["metadata", "resourceVersion"], live.get_metadata("resourceVersion").clone());
                send_write("PUT", &object_path, "", JSON_CONTENT_TYPE, &desired);
            }
            (RevertStrategy::Patch, _) => {
                let spec = json!({"tolerations": pod::get_spec(&desired)["tolerations"]});
                send_write("PATCH", &object_path, "", MERGE_PATCH_TYPE, &json!({"spec": {"template": {"spec": spec}}}));
            }
            (RevertStrategy::DeleteAndCreate, _) => {
                self.admin_client.delete_object(&object_path);
                send_write("POST", &collection_path, "", JSON_CONTENT_TYPE, &desired);
            }
        }
        self.reconcile_count.fetch_add(1, Ordering::SeqCst);
    }
}
