//! Object builders, accessors and `TestNamespace` helpers shared by the cluster tests.

use std::collections::{BTreeMap, BTreeSet};

pub use serde_json::{Value, json};
use toleration_propagator::{
    object::{ObjectId, redact::Redactor},
    plan::diff,
};

pub use crate::harness::{
    Json,
    control_plane::{ControlPlane, NO_EXECUTE_NODE, NO_SCHEDULE_NODE, UNTAINTED_NODE},
    kubelet::UNPULLABLE_IMAGE,
    olm::Release,
    program::{CommandRunner, SidecarProcess},
    proxy::{Fault, FaultProxy},
    test_namespace::{SERVICE_ACCOUNT, TestNamespace},
    wait_for_quiet_period, wait_until,
};

pub const PAUSED_ANNOTATION: &str = "toleration-propagator/paused";
pub const CLAIM_ANNOTATION: &str = "toleration-propagator/claim";
pub const MANAGED_LABEL: &str = "toleration-propagator/managed";
pub const RECORD_NAME: &str = "toleration-propagator-agent";
pub const CONFIG_DIGEST_ANNOTATION: &str = "toleration-propagator/config-digest";
pub const NO_OBJECTS: [Value; 0] = [];
pub const AGENT_IMAGE: &str = "example.com/agent:1";

pub fn build_no_schedule_toleration() -> Value {
    json!({"key": "keep-out", "operator": "Equal", "value": "yes", "effect": "NoSchedule"})
}

pub fn build_no_execute_toleration() -> Value {
    json!({"key": "storage", "operator": "Exists", "effect": "NoExecute"})
}

pub fn build_exists_toleration(key: &str) -> Value {
    json!({"key": key, "operator": "Exists"})
}

pub fn build_workload(kind: &str, name: &str) -> Value {
    let labels = json!({"app": name});
    let mut template =
        json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": AGENT_IMAGE}]}});
    if kind.ends_with("Job") {
        template["spec"]["restartPolicy"] = "Never".into();
    }
    let (api_version, spec) = match kind {
        "Pod" => ("v1", template["spec"].take()),
        "Job" => ("batch/v1", json!({"template": template})),
        "CronJob" => ("batch/v1", json!({"schedule": "0 0 1 1 *", "jobTemplate": {"spec": {"template": template}}})),
        _ => ("apps/v1", json!({"selector": {"matchLabels": labels}, "template": template})),
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn build_daemon_set(name: &str) -> Value {
    build_workload("DaemonSet", name)
}

pub fn build_config_map(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"key": "ours"}})
}

pub fn build_csi_driver(name: &str) -> Value {
    json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": name}, "spec": {"attachRequired": false}})
}

/// Returns `object` with the JSON merge patch `patch` applied.
pub fn merge_json(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &{ patch });
    object
}

pub fn build_annotation_patch(key: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"annotations": {key: value.into()}}})
}

pub fn add_replace_annotation(object: Value) -> Value {
    merge_json(object, build_annotation_patch("toleration-propagator/replace", "true"))
}

/// Builds a merge patch that applies `patch` to a workload's pod spec.
pub fn build_pod_patch(patch: Value) -> Value {
    let mut workload_patch = Value::Null;
    workload_patch.set_path(&["spec", "template", "spec"], patch);
    workload_patch
}

pub fn build_image_patch(image: &str) -> Value {
    build_pod_patch(json!({"containers": [{"name": "main", "image": image}]}))
}

pub fn get_pod_spec(workload: &Value) -> &Value {
    toleration_propagator::object::pod::get_spec(workload)
}

pub fn get_tolerations(workload: &Value) -> &[Value] {
    get_pod_spec(workload)["tolerations"].as_items()
}

pub fn get_main_container(workload: &Value) -> &Value {
    &get_pod_spec(workload)["containers"][0]
}

pub fn get_owner_names(object: &Value) -> Vec<&str> {
    object.get_metadata("ownerReferences").as_items().iter().map(|owner| owner["name"].as_text()).collect()
}

pub fn build_owner_reference(object: &Value) -> Value {
    json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "name": object.get_name(), "uid": object.get_metadata("uid")})
}

/// Returns the UID, which changes on recreation, and the generation, which changes on a rollout.
pub fn get_uid_and_generation(object: &Value) -> (String, i64) {
    (object.get_metadata("uid").as_text().to_owned(), object.get_metadata("generation").as_i64().unwrap_or_default())
}

/// Returns `workload` with a pod volume that references the ConfigMap `config_map`.
pub fn add_config_map_volume(workload: Value, config_map: &str) -> Value {
    merge_json(workload, build_pod_patch(json!({"volumes": [{"name": "settings", "configMap": {"name": config_map}}]})))
}

pub fn set_namespace(object: Value, namespace: &str) -> Value {
    merge_json(object, json!({"metadata": {"namespace": namespace}}))
}

pub fn build_object(kind: &str, name: &str, fields: Value) -> Value {
    let api_version = crate::harness::client::resolve_resource(kind).api_version;
    merge_json(json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}), fields)
}

/// Zero-pads `major` in the Deployment name, which is the tie-breaker when two `creationTimestamp` values are in the
/// same second.
pub fn build_versioned_release(major: usize) -> Release {
    Release::new(&format!("deployer-{major:03}.0.0"), &format!("{major}.0.0"))
}

pub fn build_first_release() -> Release {
    Release::new("deployer", "1.0.0")
}

impl SidecarProcess {
    #[track_caller]
    pub fn wait_for_out_of_sync_count(&self, count: i64) {
        wait_until(&format!("{count} objects are out of sync"), || self.get_metric("objects_out_of_sync") == count);
    }
}

/// Runs `test` on all `cases` concurrently, because each case spends most of its time waiting.
pub fn run_cases_in_parallel<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}

impl TestNamespace<'_> {
    /// Installs [`build_first_release`] with the Subscription config `config`, and writes `manifests` to
    /// `manifests.yaml`.
    pub fn prepare_installation(&self, config: &Value, manifests: &[Value]) {
        self.configure_release(&build_first_release(), config);
        self.write_objects("manifests.yaml", manifests);
    }

    pub fn start_sidecar(&self, flags: &str) -> SidecarProcess {
        self.build_sidecar_command(&build_first_release(), &format!("--manifests manifests.yaml {flags}"))
            .spawn_sidecar()
            .wait_until_ready()
    }

    pub fn start_sidecar_via_proxy(&self, proxy: &FaultProxy, flags: &str) -> SidecarProcess {
        self.build_command_for_server(
            &proxy.url,
            &format!("run --deployment deployer --manifests manifests.yaml {flags}"),
        )
        .spawn_sidecar()
    }

    pub fn install_sidecar(&self, config: &Value, manifests: &[Value]) -> SidecarProcess {
        self.prepare_installation(config, manifests);
        self.start_sidecar("")
    }

    pub fn run_single_pass(&self, flags: &str) -> crate::harness::program::CommandOutput {
        self.build_sidecar_command(&build_first_release(), &format!("--once --manifests manifests.yaml {flags}"))
            .run_to_completion()
    }

    #[track_caller]
    pub fn wait_for_tolerations(&self, kind: &str, name: &str, expected: &[Value]) -> Value {
        self.wait_for_object(kind, name, &format!("tolerates {}", json!(expected)), |object| {
            get_tolerations(object) == expected
        })
    }

    pub fn run_diff(&self, flags: &str) -> crate::harness::program::CommandOutput {
        self.build_command(&format!("diff --deployment deployer --manifests manifests.yaml {flags}"))
            .run_to_completion()
    }

    /// Asserts that the output of `diff` equals the changes that `run --once` then makes in `namespaces`.
    #[track_caller]
    pub fn assert_diff_matches_single_pass(
        &self,
        release: &Release,
        flags: &str,
        namespaces: &[&TestNamespace<'_>],
    ) -> crate::harness::program::CommandOutput {
        let list_in_namespaces = |kind| namespaces.iter().flat_map(move |namespace| namespace.list_objects(kind));
        let take_snapshot = || -> BTreeMap<_, _> {
            list_in_namespaces("ConfigMap")
                .chain(list_in_namespaces("DaemonSet"))
                .map(|object| (ObjectId::from_object(&object), object))
                .collect()
        };
        let owner_exists = |owner: &Value| {
            self.find_object(owner.get_kind(), owner["name"].as_text())
                .is_some_and(|object| *object.get_metadata("uid") == owner["uid"])
        };
        wait_until("the garbage collector has removed all dangling owner references", || {
            let objects = take_snapshot().into_values().chain(self.list_objects("Deployment"));
            objects.into_iter().all(|object| object.get_metadata("ownerReferences").as_items().iter().all(owner_exists))
        });
        // Add a finalizer to each pod, so that both commands observe the same in-use objects regardless of rollout
        // speed.
        let pods: Vec<_> =
            self.list_objects("Pod").iter().map(|pod| self.build_object_path("Pod", pod.get_name())).collect();
        let set_pod_finalizers = |finalizers: Value| {
            for pod in &pods {
                self.get_admin_client().send_json(
                    "PATCH",
                    pod,
                    crate::harness::client::MERGE_PATCH_TYPE,
                    &json!({"metadata": {"finalizers": finalizers}}),
                );
            }
        };
        set_pod_finalizers(json!(["example.com/hold"]));
        let mut before = take_snapshot();
        let run_command = |command: &str| {
            self.build_command(&format!(
                "{command} --deployment {} --manifests manifests.yaml {flags}",
                release.deployment_name
            ))
            .run_to_completion()
        };
        let diff_output = run_command("diff");
        let run_output = run_command("run --once");
        let mut after = take_snapshot();
        set_pod_finalizers(Value::Null);
        let ids: BTreeSet<ObjectId> = before.keys().chain(after.keys()).cloned().collect();
        let applied_diff: String = ids
            .iter()
            .map(|id| diff::format_unified_diff(id, before.remove(id), after.remove(id), &Redactor::default()).unwrap())
            .collect();
        assert!(
            diff_output.stdout == applied_diff,
            "diff showed:\n{}\nrun --once wrote:\n{applied_diff}\n{}",
            diff_output.get_combined_output(),
            run_output.get_combined_output()
        );
        diff_output
    }

    /// Waits until the API server returns 403 Forbidden when the ServiceAccount lists `kind`.
    pub fn wait_for_forbidden_list(&self, kind: &str) {
        let service_account = self.get_admin_client().with_token(&self.token);
        wait_until("the list permission is revoked", || {
            service_account.send_json("GET", &self.build_object_path(kind, ""), "", &Value::Null).0 == 403
        });
    }

    /// Deletes the Subscription and, as OLM does, removes the Subscription's config from the Deployment.
    pub fn delete_subscription(&self, release: &Release) {
        self.delete_object("Subscription", crate::harness::olm::PACKAGE_NAME);
        self.deploy_release(release, &Value::Null);
    }

    /// Enforces the baseline Pod Security level, and waits until the API server rejects a `hostNetwork` pod.
    pub fn enforce_baseline_pod_security(&self) {
        self.merge_patch_object(
            "Namespace",
            &self.name,
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}),
        );
        let pod = merge_json(build_workload("Pod", "probe"), json!({"spec": {"hostNetwork": true}}));
        let dry_run = format!("{}?dryRun=All", self.build_object_path("Pod", ""));
        wait_until("Pod Security is enforced", || {
            self.get_admin_client().send_json("POST", &dry_run, "application/json", &pod).0 == 403
        });
    }

    /// Returns the DaemonSet's UID, generation and running pods, which change on a rollout or recreation.
    pub fn get_rollout_snapshot(&self, daemon_set: &str) -> ((String, i64), BTreeMap<String, String>) {
        (get_uid_and_generation(&self.get_object("DaemonSet", daemon_set)), self.list_running_pods(daemon_set))
    }

    #[track_caller]
    pub fn wait_for_deletion(&self, kind: &str, name: &str) {
        wait_until(&format!("{kind} {name} is deleted"), || self.find_object(kind, name).is_none());
    }

    /// Returns the sidecar's write requests during `action` and the following quiet period, excluding writes to the
    /// record and to Events.
    pub fn collect_writes_during(&self, action: impl FnOnce()) -> Vec<String> {
        let list_writes = || {
            self.list_write_requests()
                .into_iter()
                .filter(|write| !write.contains(" events/") && !write.contains("configmaps/toleration-propagator-"))
                .collect::<Vec<_>>()
        };
        let before = list_writes().len();
        action();
        wait_for_quiet_period();
        list_writes().split_off(before)
    }

    #[track_caller]
    pub fn assert_no_writes(&self, action: impl FnOnce()) {
        wait_for_quiet_period();
        assert_eq!(self.collect_writes_during(action), [""; 0]);
    }

    #[track_caller]
    pub fn assert_no_forbidden_requests(&self, service_account: &str) {
        let requests = self.control_plane.read_audit_log(&self.name, service_account);
        assert_ne!(requests, NO_OBJECTS);
        let forbidden: Vec<_> = requests
            .iter()
            .filter(|entry| entry["annotations"]["authorization.k8s.io/decision"] == "forbid")
            .map(|entry| &entry["responseStatus"]["message"])
            .collect();
        assert!(forbidden.is_empty(), "{forbidden:#?}");
    }
}
