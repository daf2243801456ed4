//! A renamed or replaced DaemonSet gives up its nodes no faster than a rolling update would.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::{
    fixtures::*,
    harness::{olm::build_subscription_crd, wait_for_value},
};

const NODE_COUNT: usize = 4;

/// The state of the pods after each watch event.
#[derive(Default)]
struct PodHistory {
    /// The node of each Ready pod, by UID.
    ready_pods: BTreeMap<String, String>,
    is_recording: bool,
    max_unavailable_count: usize,
}

impl PodHistory {
    fn count_unavailable_nodes(&self) -> usize {
        NODE_COUNT - self.ready_pods.values().collect::<BTreeSet<_>>().len()
    }

    fn handle_event(&mut self, event: &Value) {
        let pod = &event["object"];
        let uid = pod.get_metadata("uid").as_text().to_owned();
        if event["type"] != "DELETED"
            && pod["status"]["phase"] == "Running"
            && pod.get_metadata("deletionTimestamp").is_null()
        {
            self.ready_pods.insert(uid, pod["spec"]["nodeName"].as_text().to_owned());
        } else {
            self.ready_pods.remove(&uid);
        }
        self.is_recording |= self.count_unavailable_nodes() == 0;
        if self.is_recording {
            self.max_unavailable_count = self.max_unavailable_count.max(self.count_unavailable_nodes());
        }
    }
}

/// A namespace with [`NODE_COUNT`] dedicated nodes.
struct Fixture {
    namespace: TestNamespace<'static>,
    node_names: Vec<String>,
    history: Arc<Mutex<PodHistory>>,
}

impl std::ops::Deref for Fixture {
    type Target = TestNamespace<'static>;

    fn deref(&self) -> &TestNamespace<'static> {
        &self.namespace
    }
}

impl Fixture {
    fn new() -> Self {
        static CONTROL_PLANE: LazyLock<ControlPlane> =
            LazyLock::new(|| ControlPlane::start_with_crds(&[build_subscription_crd()]));
        let namespace = TestNamespace::from_control_plane(&CONTROL_PLANE);
        let node_names: Vec<_> = (0..NODE_COUNT).map(|index| format!("{}.{index}", namespace.name)).collect();
        for name in &node_names {
            CONTROL_PLANE.add_node(name, json!({"pool": namespace.name, "name": name}), json!([]));
        }
        let history = Arc::<Mutex<PodHistory>>::default();
        let path = format!("{}?watch=true", namespace.build_object_path("Pod", ""));
        let (events, shared_history) = (namespace.get_admin_client().watch_objects(&path), history.clone());
        std::thread::spawn(move || events.for_each(|event| shared_history.lock().unwrap().handle_event(&event)));
        Self { namespace, node_names, history }
    }

    fn build_agent(&self, name: &str, image: &str, has_host_port: bool) -> Value {
        let ports = if has_host_port { json!([{"containerPort": 9100, "hostPort": 9100}]) } else { json!([]) };
        let containers = json!([{"name": "main", "image": image, "ports": ports}]);
        let spec = json!({"nodeSelector": {"pool": self.name}, "containers": containers});
        merge_json(build_daemon_set(name), build_pod_patch(spec))
    }

    /// Installs `manifests`, which must include the DaemonSet `agent`, and returns the pods of that DaemonSet.
    fn install_release(&self, manifests: &[Value]) -> BTreeMap<String, String> {
        self.prepare_installation(&json!({}), manifests);
        self.run_single_pass("--prune").assert_exit_code(0);
        self.wait_for_all_pods("agent")
    }

    fn write_release(&self, manifests: &[Value]) {
        self.write_objects("manifests.yaml", manifests);
    }

    #[track_caller]
    fn wait_for_all_pods(&self, daemon_set: &str) -> BTreeMap<String, String> {
        self.wait_for_pods(daemon_set, &self.node_names.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn wait_for_one_unavailable_node(&self) {
        wait_until("a node is unavailable", || self.history.lock().unwrap().count_unavailable_nodes() == 1);
    }

    /// Returns the highest number of nodes that were without a Ready pod at the same time.
    #[track_caller]
    fn get_max_unavailable_count(&self) -> usize {
        wait_for_value("the watch has delivered all events", || {
            let pods = self.list_objects("Pod");
            let mut current = PodHistory::default();
            for pod in pods {
                current.handle_event(&json!({"object": pod}));
            }
            let history = self.history.lock().unwrap();
            (history.ready_pods == current.ready_pods).then_some(history.max_unavailable_count)
        })
    }

    fn taint_last_node(&self) -> &str {
        let node_name = &self.node_names[NODE_COUNT - 1];
        let taint = json!({"key": "dedicated", "effect": "NoSchedule"});
        self.merge_patch_object("Node", node_name, json!({"spec": {"taints": [taint]}}));
        node_name
    }
}

fn set_max_unavailable(daemon_set: Value, limit: &Value) -> Value {
    merge_json(daemon_set, json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": limit}}}}))
}

#[test]
fn a_renamed_daemon_set_takes_over_within_max_unavailable() {
    let cases = [(false, json!(1), 0), (true, json!(1), 1), (true, json!("30%"), 2)];
    run_cases_in_parallel(cases, |(has_host_port, limit, expected_count)| {
        let fixture = Fixture::new();
        fixture.install_release(&[fixture.build_agent("agent", AGENT_IMAGE, has_host_port)]);
        fixture
            .write_release(&[set_max_unavailable(fixture.build_agent("renamed", AGENT_IMAGE, has_host_port), &limit)]);
        fixture
            .run_diff("--prune")
            .assert_output_contains("-  name: agent")
            .assert_output_contains("restarted on 4 nodes");
        fixture.run_single_pass("--prune").assert_exit_code(0).assert_output_contains("agent pruned");
        assert!(fixture.find_object("DaemonSet", "agent").is_none());
        assert_eq!(fixture.list_running_pods("renamed").len(), NODE_COUNT);
        assert!(fixture.get_max_unavailable_count() <= expected_count);
        fixture.assert_no_forbidden_requests(SERVICE_ACCOUNT);
    });
}

#[test]
fn a_renamed_daemon_set_that_cannot_start_is_reported_and_resumes_with_the_next_release() {
    run_cases_in_parallel([(false, "renamed"), (true, "renamed"), (true, "fixed")], |(has_host_port, fixed_name)| {
        let fixture = Fixture::new();
        let service = build_object("Service", "agent", json!({"spec": {"ports": [{"port": 1}]}}));
        fixture.grant_kind_permissions("Service", &[]);
        let pods = fixture.install_release(&[fixture.build_agent("agent", AGENT_IMAGE, has_host_port), service]);
        fixture.write_release(&[fixture.build_agent("renamed", UNPULLABLE_IMAGE, has_host_port)]);
        let sidecar = fixture.start_sidecar("--prune");
        fixture.wait_for_event("its handover is stalled");
        sidecar.wait_for_out_of_sync_count(1);
        let remaining_pods = fixture.list_running_pods("agent");
        assert_eq!(remaining_pods.len(), NODE_COUNT - usize::from(has_host_port));
        assert!(remaining_pods.iter().all(|(node_name, uid)| pods[node_name] == *uid));
        assert!(fixture.find_object("Service", "agent").is_some());
        let status = fixture.build_admin_command("status").run_to_completion().assert_output_excludes("delete pod");
        assert_eq!(status.stdout.contains("is handing over"), has_host_port, "{}", status.stdout);

        drop(sidecar);
        fixture.write_release(&[fixture.build_agent(fixed_name, AGENT_IMAGE, has_host_port)]);
        let sidecar = fixture.start_sidecar("--prune");
        fixture.wait_for_deletion("Service", "agent");
        sidecar.wait_for_out_of_sync_count(0);
        fixture.wait_for_all_pods(fixed_name);
        assert_eq!(fixture.list_objects("DaemonSet").len(), 1);
        assert_eq!(fixture.get_max_unavailable_count(), usize::from(has_host_port));
    });
}

#[test]
fn a_rollback_during_a_handover_restores_the_predecessor_without_restarting_its_pods() {
    let fixture = Fixture::new();
    let manifests = [fixture.build_agent("agent", AGENT_IMAGE, true)];
    fixture.install_release(&manifests);
    let spec = fixture.get_object("DaemonSet", "agent")["spec"].take();
    fixture.write_release(&[fixture.build_agent("renamed", UNPULLABLE_IMAGE, true)]);
    let sidecar = fixture.start_sidecar("--prune");
    fixture.wait_for_one_unavailable_node();
    drop(sidecar);
    let remaining_pods = fixture.list_running_pods("agent");

    fixture.write_release(&manifests);
    fixture.run_single_pass("--prune").assert_exit_code(0).assert_output_contains("renamed pruned");
    assert_eq!(fixture.get_object("DaemonSet", "agent")["spec"], spec);
    let pods = fixture.wait_for_all_pods("agent");
    assert!(remaining_pods.iter().all(|(node_name, uid)| pods[node_name] == *uid));
    assert_eq!(fixture.get_max_unavailable_count(), 1);
}

#[test]
fn the_predecessor_is_retained_until_the_successor_selects_a_node() {
    let fixture = Fixture::new();
    let pods = fixture.install_release(&[fixture.build_agent("agent", AGENT_IMAGE, true)]);
    let selector = build_pod_patch(json!({"nodeSelector": {"storage": "true"}}));
    fixture.write_release(&[merge_json(fixture.build_agent("renamed", AGENT_IMAGE, true), selector)]);
    fixture.run_diff("--prune").assert_exit_code(1).assert_output_excludes("-kind: DaemonSet");
    fixture.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("no Ready node matches");
    assert_eq!(fixture.list_running_pods("agent"), pods);

    fixture.merge_patch_object("Node", &fixture.node_names[0], json!({"metadata": {"labels": {"storage": "true"}}}));
    fixture
        .run_single_pass("--prune")
        .assert_exit_code(0)
        .assert_output_contains(&format!("lost on 3 nodes ({})", fixture.node_names[1..].join(", ")));
    assert!(fixture.find_object("DaemonSet", "agent").is_none());
}

#[test]
fn a_stranded_pod_retains_the_predecessor_until_the_successor_tolerates_the_taint() {
    let fixture = Fixture::new();
    let pods = fixture.install_release(&[fixture.build_agent("agent", AGENT_IMAGE, true)]);
    let node_name = fixture.taint_last_node();
    fixture.write_release(&[fixture.build_agent("renamed", AGENT_IMAGE, true)]);
    fixture.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("add a toleration for dedicated");
    assert_eq!(fixture.list_running_pods("agent"), [(node_name.to_owned(), pods[node_name].clone())].into());

    fixture.configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("dedicated")]}));
    fixture.run_single_pass("--prune").assert_exit_code(0).assert_output_contains("agent pruned");
    fixture.wait_for_all_pods("renamed");
}

#[test]
fn a_dropped_daemon_set_without_a_successor_is_pruned_at_once() {
    let fixture = Fixture::new();
    let unrelated = fixture.build_agent("unrelated", UNPULLABLE_IMAGE, false);
    fixture.install_release(&[fixture.build_agent("agent", AGENT_IMAGE, false), unrelated.clone()]);
    fixture.write_release(&[unrelated]);
    fixture.run_single_pass("--prune").assert_exit_code(0).assert_output_contains("agent pruned");
}

/// Changes the value of the selector's label, so that the running pods do not match the new selector.
fn change_selector(daemon_set: Value) -> Value {
    let labels = json!({"app": "replacement"});
    let patch = json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}});
    add_replace_annotation(merge_json(daemon_set, patch))
}

#[test]
fn a_replaced_daemon_set_takes_over_within_max_unavailable() {
    run_cases_in_parallel([(json!(1), "false", 1), (json!("30%"), "true", 2)], |(limit, keep, expected_count)| {
        let fixture = Fixture::new();
        let keep_patch = build_annotation_patch("toleration-propagator/keep", keep);
        let agent = merge_json(fixture.build_agent("agent", AGENT_IMAGE, true), keep_patch);
        let previous_pods = fixture.install_release(std::slice::from_ref(&agent));
        fixture.write_release(&[set_max_unavailable(change_selector(agent), &limit)]);
        fixture.run_diff("").assert_exit_code(1).assert_output_contains("restarted on 4 nodes");
        fixture.run_single_pass("").assert_exit_code(0).assert_output_excludes("finalizer");
        assert!(fixture.list_running_pods("agent").iter().all(|(node_name, uid)| previous_pods[node_name] != *uid));
        fixture.wait_for_all_pods("agent");
        assert_eq!(fixture.list_objects("Pod").len(), NODE_COUNT);
        assert!(fixture.get_max_unavailable_count() <= expected_count);
        fixture.assert_no_forbidden_requests(SERVICE_ACCOUNT);
    });
}

/// Kills the sidecar between the deletion of the DaemonSet `agent` and the creation of its replacement.
fn interrupt_replacement(fixture: &Fixture) {
    let proxy = FaultProxy::start_server(fixture.get_admin_client());
    let has_deleted = AtomicBool::new(false);
    proxy.set_fault_rule(move |request| {
        if has_deleted.fetch_or(request.method == "DELETE", Ordering::SeqCst) {
            Fault::DropRequest
        } else {
            Fault::None
        }
    });
    let sidecar = fixture.start_sidecar_via_proxy(&proxy, "--prune");
    fixture.wait_for_deletion("DaemonSet", "agent");
    drop(sidecar);
    wait_until("only the deployer owns the pods", || {
        fixture.list_objects("Pod").iter().filter(|pod| get_owner_names(pod) == ["deployer"]).count() == NODE_COUNT
    });
}

#[test]
fn the_pods_of_an_interrupted_replacement_are_handed_over_to_a_renamed_daemon_set() {
    run_cases_in_parallel([false, true], |has_host_port| {
        let fixture = Fixture::new();
        let agent = fixture.build_agent("agent", AGENT_IMAGE, has_host_port);
        fixture.install_release(std::slice::from_ref(&agent));
        fixture.write_release(&[change_selector(agent)]);
        interrupt_replacement(&fixture);

        fixture.write_release(&[fixture.build_agent("renamed", AGENT_IMAGE, has_host_port)]);
        fixture.run_single_pass("--prune").assert_exit_code(0);
        fixture.wait_for_all_pods("renamed");
        wait_until("the previous pods are deleted", || fixture.list_objects("Pod").len() == NODE_COUNT);
        assert!(fixture.get_max_unavailable_count() <= usize::from(has_host_port));
    });
}

#[test]
fn a_stranded_pod_of_an_interrupted_replacement_is_not_covered_by_an_unrelated_daemon_set() {
    let fixture = Fixture::new();
    let agent = fixture.build_agent("agent", AGENT_IMAGE, false);
    let tolerations = build_pod_patch(json!({"tolerations": [{"operator": "Exists"}]}));
    let unrelated = merge_json(fixture.build_agent("unrelated", AGENT_IMAGE, false), tolerations);
    let pods = fixture.install_release(&[agent.clone(), unrelated.clone()]);
    fixture.wait_for_all_pods("unrelated");
    fixture.write_release(&[change_selector(agent), unrelated.clone()]);
    interrupt_replacement(&fixture);
    let node_name = fixture.taint_last_node();
    let list_detached_uids = || {
        let mut current_pods = fixture.list_objects("Pod");
        current_pods
            .retain(|pod| get_owner_names(pod) == ["deployer"] && pod.get_metadata("deletionTimestamp").is_null());
        current_pods.iter().map(|pod| pod.get_metadata("uid").as_text().to_owned()).collect::<Vec<_>>()
    };

    fixture.write_release(&[fixture.build_agent("renamed", AGENT_IMAGE, false), unrelated]);
    fixture.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("add a toleration for dedicated");
    assert_eq!(list_detached_uids(), [pods[node_name].clone()]);

    fixture.configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("dedicated")]}));
    fixture.run_single_pass("--prune").assert_exit_code(0);
    fixture.wait_for_all_pods("renamed");
    assert_eq!(list_detached_uids(), [""; 0]);
}

#[test]
fn the_pods_of_an_interrupted_replacement_without_a_successor_are_pruned_at_once() {
    let fixture = Fixture::new();
    let agent = fixture.build_agent("agent", AGENT_IMAGE, false);
    let unrelated = fixture.build_agent("unrelated", UNPULLABLE_IMAGE, false);
    fixture.install_release(&[agent.clone(), unrelated.clone()]);
    fixture.write_release(&[change_selector(agent), unrelated.clone()]);
    interrupt_replacement(&fixture);

    fixture.write_release(&[unrelated]);
    fixture.run_single_pass("--prune").assert_exit_code(0);
    wait_until("the previous pods are deleted", || {
        fixture.list_objects("Pod").iter().all(|pod| get_owner_names(pod) == ["unrelated"])
    });
}

#[test]
fn an_interrupted_replacement_that_cannot_start_costs_one_node_and_is_reported() {
    let fixture = Fixture::new();
    let agent = add_config_map_volume(fixture.build_agent("agent", AGENT_IMAGE, true), "settings");
    let previous_pods = fixture.install_release(&[agent, build_config_map("settings")]);
    fixture.write_release(&[change_selector(fixture.build_agent("agent", UNPULLABLE_IMAGE, true))]);
    interrupt_replacement(&fixture);

    let sidecar = fixture.start_sidecar("--prune");
    fixture.wait_for_event("was replaced, but its handover is stalled");
    sidecar.wait_for_out_of_sync_count(1);
    let remaining_pods = fixture.list_running_pods("agent");
    assert_eq!(
        remaining_pods.iter().filter(|(node_name, uid)| previous_pods[*node_name] == **uid).count(),
        NODE_COUNT - 1
    );
    assert!(fixture.list_objects("Pod").iter().all(|pod| get_owner_names(pod) == ["agent"]));
    assert!(fixture.find_object("ConfigMap", "settings").is_some());

    drop(sidecar);
    fixture.write_release(&[change_selector(fixture.build_agent("agent", AGENT_IMAGE, true))]);
    fixture.run_single_pass("--prune").assert_exit_code(0);
    fixture.wait_for_all_pods("agent");
    assert_eq!(fixture.get_max_unavailable_count(), 1);
}

#[test]
fn a_replacement_that_would_lose_a_stranded_pod_or_every_pod_is_deferred() {
    let fixture = Fixture::new();
    let agent = fixture.build_agent("agent", AGENT_IMAGE, false);
    fixture.install_release(std::slice::from_ref(&agent));
    let snapshot = fixture.get_rollout_snapshot("agent");
    let selector = build_pod_patch(json!({"nodeSelector": {"storage": "true"}}));
    fixture.write_release(&[change_selector(merge_json(agent.clone(), selector))]);
    fixture.run_single_pass("").assert_exit_code(1).assert_output_contains("no Ready node matches");

    fixture.taint_last_node();
    fixture.write_release(&[change_selector(agent)]);
    fixture.run_single_pass("").assert_exit_code(1).assert_output_contains("add a toleration for dedicated");
    assert_eq!(fixture.get_rollout_snapshot("agent"), snapshot);
}
