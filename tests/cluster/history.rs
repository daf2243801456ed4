//! A seeded random sequence of upgrades, edits, deletions and network faults applied to one installation.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use crate::fixtures::*;

const STEP_COUNT: usize = 70;
const EXPECTED_NODES: [&str; 2] = [NO_EXECUTE_NODE, UNTAINTED_NODE];

struct Installation {
    test_namespace: TestNamespace<'static>,
    other_namespace: TestNamespace<'static>,
    proxy: FaultProxy,
    rng: fastrand::Rng,
    release: Release,
    /// The Subscription's `spec.config`, or null if the Subscription does not exist.
    config: Value,
    /// The numeric name suffixes of the DaemonSet and of its ConfigMap.
    name_suffixes: (usize, usize),
    are_pods_rejected: bool,
    flags: &'static str,
    sidecar: Option<SidecarProcess>,
}

impl Installation {
    fn write_manifests(&self) {
        let agent = format!("agent-{}", self.name_suffixes.0);
        let settings = format!("settings-{}", self.name_suffixes.1);
        let agent = merge_json(
            add_config_map_volume(build_daemon_set(&agent), &settings),
            build_pod_patch(json!({"hostNetwork": self.are_pods_rejected})),
        );
        self.test_namespace.write_objects(
            "manifests.yaml",
            &[agent, build_config_map(&settings), set_namespace(build_daemon_set("far"), &self.other_namespace.name)],
        );
    }

    /// Starts a sidecar. Returns the previous sidecar process, which runs until it is dropped.
    fn start_sidecar(&mut self) -> Option<SidecarProcess> {
        let command_line = format!(
            "run --deployment {} --prune --manifests manifests.yaml {}",
            self.release.deployment_name, self.flags
        );
        let mut command = self.test_namespace.build_command_for_server(&self.proxy.url, &command_line);
        self.sidecar
            .replace(command.env("OPERATOR_CONDITION_NAME", &self.release.csv_name).spawn_sidecar().wait_until_ready())
    }

    fn choose_random_daemon_set(&mut self) -> String {
        let daemon_sets = self.test_namespace.list_objects("DaemonSet");
        daemon_sets[self.rng.usize(..daemon_sets.len())].get_name().to_owned()
    }

    fn edit_subscription(&mut self, step: usize) {
        let mut tolerations = Vec::new();
        for key in ["a", "b", "c"] {
            if self.rng.bool() {
                tolerations.push(build_exists_toleration(key));
            }
        }
        tolerations.push(build_no_execute_toleration());
        self.rng.shuffle(&mut tolerations);
        self.config = json!({"tolerations": tolerations, "env": [{"name": "LEVEL", "value": format!("level-{step}")}]});
        self.test_namespace.configure_release(&self.release, &self.config);
    }

    /// Simulates an upgrade until OLM has written the new Deployment. Returns the previous release.
    fn begin_upgrade(&mut self, step: usize) -> Release {
        let name = if self.rng.bool() {
            build_versioned_release(step).deployment_name
        } else {
            self.release.deployment_name.clone()
        };
        let next_release =
            Release { deployment_name: name, ..build_versioned_release(step).with_service_account(SERVICE_ACCOUNT) };
        self.name_suffixes.0 += usize::from(self.rng.bool());
        self.name_suffixes.1 += usize::from(self.rng.bool());
        self.are_pods_rejected = self.rng.usize(..3) == 0;
        self.write_manifests();
        self.test_namespace.create_csv(&next_release, None);
        if !self.config.is_null() {
            self.test_namespace.set_subscription_status(&self.release.csv_name, &next_release.csv_name);
        }
        self.test_namespace.deploy_release(&next_release, &Value::Null);
        std::mem::replace(&mut self.release, next_release)
    }

    fn finish_upgrade(&self, old: &Release) {
        self.test_namespace.delete_csv(old);
        self.test_namespace.deploy_release(&self.release, &self.config);
    }

    fn fail_one_request(&mut self) {
        let faults = [Fault::DropRequest, Fault::DropResponse, Fault::ResetConnection, Fault::ErrorStatus(500)];
        let fault = faults[self.rng.usize(..faults.len())];
        let failing_index = self.rng.usize(..14);
        let count = AtomicUsize::new(0);
        self.proxy.set_fault_rule(move |_| {
            if count.fetch_add(1, Ordering::SeqCst) == failing_index { fault } else { Fault::None }
        });
    }

    fn run_step(&mut self, step: usize) {
        let action = self.rng.usize(..11);
        let namespace = &self.test_namespace;
        eprintln!("step {step}: action {action}");
        match action {
            0 => self.edit_subscription(step),
            1 | 2 => {
                let old = self.begin_upgrade(step);
                // With `maxUnavailable`, OLM completes the upgrade before the new pod is running.
                let _previous_sidecar = if action == 1 { self.start_sidecar() } else { self.sidecar.take() };
                self.finish_upgrade(&old);
                self.start_sidecar();
            }
            3 if self.config.is_null() => self.edit_subscription(step),
            3 => {
                namespace.delete_subscription(&self.release);
                self.config = Value::Null;
                self.start_sidecar();
            }
            4 => {
                namespace.delete_object("Deployment", &self.release.deployment_name);
                namespace.deploy_release(&self.release, &self.config);
                self.start_sidecar();
            }
            5 => {
                namespace.get_admin_client().send_json(
                    "DELETE",
                    &namespace.build_object_path("ConfigMap", RECORD_NAME),
                    "application/json",
                    &Value::Null,
                );
                if self.sidecar.is_some() && self.rng.bool() {
                    self.sidecar = None;
                }
                self.start_sidecar();
            }
            6 => {
                self.fail_one_request();
                self.start_sidecar();
            }
            7 => {
                namespace.merge_patch_object(
                    "Deployment",
                    &self.release.deployment_name,
                    build_pod_patch(json!({"hostname": format!("pod-{step}")})),
                );
                self.flags = if self.flags.is_empty() { "--alias a=z --alias storage=y" } else { "" };
                let _overlapping_sidecar = self.start_sidecar();
                self.wait_for_coverage();
            }
            8 => {
                let edit = if self.rng.bool() {
                    build_annotation_patch(PAUSED_ANNOTATION, self.rng.bool().then_some("true"))
                } else {
                    build_image_patch("example.com/drift:1")
                };
                let name = self.choose_random_daemon_set();
                let namespace = &self.test_namespace;
                namespace.get_admin_client().send_json(
                    "PATCH",
                    &namespace.build_object_path("DaemonSet", &name),
                    crate::harness::client::MERGE_PATCH_TYPE,
                    &edit,
                );
            }
            _ => self.compare_diff_with_single_pass(step),
        }
    }

    fn compare_diff_with_single_pass(&mut self, step: usize) {
        // The comparison blocks the deletion of existing pods, which would stall the successor's rollout.
        wait_until("no handover is in progress", || {
            let daemon_sets = self.test_namespace.list_objects("DaemonSet");
            daemon_sets.len() <= 1
                || daemon_sets.iter().any(|daemon_set| daemon_set.get_annotation(PAUSED_ANNOTATION).is_some())
                || self.sidecar.as_ref().is_none_or(|sidecar| !sidecar.get_log().contains("handover is in progress"))
        });
        self.sidecar = None;
        if self.rng.bool() {
            let old = self.begin_upgrade(step);
            self.finish_upgrade(&old);
        } else if !self.config.is_null() {
            self.edit_subscription(step);
        }
        self.wait_for_coverage();
        self.test_namespace.assert_diff_matches_single_pass(
            &self.release,
            &format!("--prune {}", self.flags),
            &[&self.test_namespace, &self.other_namespace],
        );
        self.start_sidecar();
    }

    /// Waits until every node that the Subscription's tolerations allow runs an agent pod, in both namespaces.
    fn wait_for_coverage(&self) {
        for namespace in [&self.test_namespace, &self.other_namespace] {
            wait_until("every expected node runs a pod", || {
                let names = namespace.list_objects("DaemonSet").into_iter().map(|object| object.get_name().to_owned());
                names.into_iter().any(|name| namespace.list_running_pods(&name).keys().eq(EXPECTED_NODES))
            });
        }
    }
}

/// Records every DaemonSet watch event in `namespace`, until a DaemonSet has the annotation `end`.
fn spawn_daemon_set_recorder(namespace: &TestNamespace<'_>) -> thread::JoinHandle<Vec<Value>> {
    let events = namespace
        .get_admin_client()
        .watch_objects(&format!("{}?watch=true", namespace.build_object_path("DaemonSet", "")));
    thread::spawn(move || events.take_while(|event| event["object"].get_annotation("end").is_none()).collect())
}

/// Collects the names of ConfigMaps that are missing while a pod references them, until `is_stopped` is set.
fn spawn_missing_config_map_detector(
    namespace: &TestNamespace<'_>,
    is_stopped: Arc<AtomicBool>,
) -> thread::JoinHandle<Vec<String>> {
    let admin = namespace.get_admin_client().clone();
    let pods = namespace.build_object_path("Pod", "");
    let config_maps = namespace.build_object_path("ConfigMap", "");
    thread::spawn(move || {
        let mut missing = Vec::new();
        while !is_stopped.load(Ordering::SeqCst) {
            for pod in admin.list_objects(&pods) {
                let name = pod["spec"]["volumes"][0]["configMap"]["name"].as_text();
                if admin.get_object(&format!("{config_maps}/{name}")).is_none()
                    && admin.get_object(&format!("{pods}/{}", pod.get_name())).is_some()
                {
                    missing.push(name.to_owned());
                }
            }
            thread::sleep(Duration::from_millis(50));
        }
        missing
    })
}

#[test]
fn no_random_scenario_loses_a_pod_or_referenced_object_and_diff_always_matches_run() {
    let seed = std::env::var("PROPAGATOR_TEST_SEED").map_or(20_270_102, |seed| seed.parse().unwrap());
    let namespace = TestNamespace::new();
    let other_namespace = TestNamespace::new();
    namespace.grant_cross_namespace_permissions("DaemonSet", &["far"]);
    namespace.enforce_baseline_pod_security();
    let mut installation = Installation {
        proxy: FaultProxy::start_server(namespace.get_admin_client()),
        test_namespace: namespace,
        other_namespace,
        rng: fastrand::Rng::with_seed(seed),
        release: build_versioned_release(1).with_service_account(SERVICE_ACCOUNT),
        config: Value::Null,
        name_suffixes: (0, 0),
        are_pods_rejected: false,
        flags: "",
        sidecar: None,
    };
    installation.test_namespace.create_csv(&installation.release, None);
    installation.edit_subscription(1);
    installation.write_manifests();
    installation.start_sidecar();
    let is_stopped = Arc::new(AtomicBool::new(false));
    let recorders = [
        spawn_daemon_set_recorder(&installation.test_namespace),
        spawn_daemon_set_recorder(&installation.other_namespace),
    ];
    let missing = spawn_missing_config_map_detector(&installation.test_namespace, is_stopped.clone());
    for step in 2..STEP_COUNT {
        installation.wait_for_coverage();
        installation.run_step(step);
    }

    // With a Subscription, admissible pods and no pause annotation, the cluster converges to the rendered manifests
    // with no orphans.
    installation.edit_subscription(STEP_COUNT);
    installation.sidecar = None;
    installation.are_pods_rejected = false;
    installation.flags = "";
    installation.write_manifests();
    installation
        .test_namespace
        .build_kubectl_command(&format!("annotate daemonsets --all {PAUSED_ANNOTATION}-"))
        .run_to_completion()
        .assert_exit_code(0);
    installation.start_sidecar();
    wait_until("the orphans are pruned", || {
        installation.test_namespace.list_objects("DaemonSet").len() == 1
            && installation.test_namespace.list_objects("ConfigMap").len() == 2
    });
    let name = format!("agent-{}", installation.name_suffixes.0);
    installation.test_namespace.wait_for_tolerations("DaemonSet", &name, installation.config["tolerations"].as_items());
    installation.test_namespace.wait_for_pods(&name, &EXPECTED_NODES);
    installation.test_namespace.merge_patch_object("DaemonSet", &name, build_annotation_patch("end", "now"));
    installation.other_namespace.merge_patch_object("DaemonSet", "far", build_annotation_patch("end", "now"));
    is_stopped.store(true, Ordering::SeqCst);

    assert_eq!(missing.join().unwrap(), [""; 0]);
    for history in recorders.map(|history| history.join().unwrap()) {
        assert!(history.len() > 20);
        let mut admitted = std::collections::BTreeSet::new();
        for (event_type, daemon_set) in history.iter().map(|event| (event["type"].as_text(), &event["object"])) {
            assert!(get_tolerations(daemon_set).contains(&build_no_execute_toleration()), "{daemon_set}");
            admitted.remove(daemon_set.get_name());
            assert!(
                event_type != "DELETED" || !admitted.is_empty(),
                "DaemonSet {} was deleted before a replacement was admitted",
                daemon_set.get_name()
            );
            if event_type != "DELETED" && get_pod_spec(daemon_set)["hostNetwork"] != true {
                admitted.insert(daemon_set.get_name());
            }
        }
    }
}
