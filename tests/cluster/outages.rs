use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    thread::sleep,
    time::Duration,
};

use crate::{fixtures::*, harness::olm::build_subscription_crd};

#[test]
fn the_sidecar_converges_despite_every_network_fault() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("ConfigMap", &[]);
    namespace.prepare_installation(
        &json!({"tolerations": [build_no_execute_toleration()]}),
        &[build_daemon_set("agent"), build_config_map("settings")],
    );
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let faults = [
        Fault::DropRequest,
        Fault::DropResponse,
        Fault::ResetConnection,
        Fault::StallConnection,
        Fault::ErrorStatus(410),
        Fault::ErrorStatus(429),
        Fault::ErrorStatus(500),
    ];
    let rng = Mutex::new(fastrand::Rng::with_seed(7));
    proxy.set_fault_rule(move |_| faults.get(rng.lock().unwrap().usize(..21)).copied().unwrap_or(Fault::None));
    let mut sidecar =
        namespace.start_sidecar_via_proxy(&proxy, "--request-timeout 2s --watch-timeout 2s").wait_until_ready();

    for round in 0..4 {
        let tolerations = [build_no_execute_toleration(), build_exists_toleration(&format!("round-{round}"))];
        proxy.close_connections();
        namespace.configure_release(&build_first_release(), &json!({"tolerations": tolerations}));
        namespace.wait_for_tolerations("DaemonSet", "agent", &tolerations);
    }
    // Inject each fault once into every kind of request, independently of the random faults above.
    for fault in faults {
        let faulted_requests = Mutex::new(std::collections::BTreeSet::new());
        proxy.set_fault_rule(move |request| {
            let request_key =
                (request.method.clone(), request.is_watch(), request.path.split('?').next().map(str::to_owned));
            if faulted_requests.lock().unwrap().insert(request_key) { fault } else { Fault::None }
        });
        namespace.wait_for_object("ConfigMap", "settings", "exists", |_| true);
        namespace.delete_object("ConfigMap", "settings");
    }
    namespace.wait_for_object("ConfigMap", "settings", "is recreated", |_| true);
    assert!(sidecar.is_running() && sidecar.is_ready());
}

#[test]
fn a_stalled_connection_times_out_and_missed_changes_are_reconciled() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent"), build_daemon_set("other")]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let _sidecar =
        namespace.start_sidecar_via_proxy(&proxy, "--request-timeout 2s --watch-timeout 2s").wait_until_ready();
    wait_for_quiet_period();
    proxy.stall_connections();
    namespace.delete_object("DaemonSet", "other");
    namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
    for name in ["agent", "other"] {
        namespace.wait_for_tolerations("DaemonSet", name, &[build_no_schedule_toleration()]);
    }
}

#[test]
fn a_deletion_during_an_outage_is_found_by_the_next_list() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let sidecar = namespace.start_sidecar_via_proxy(&proxy, "").wait_until_ready();
    proxy.set_fault_rule(|_| Fault::ErrorStatus(500));
    proxy.close_connections();
    sidecar.wait_for_log("cannot watch daemonsets");
    namespace.delete_object("DaemonSet", "agent");
    assert!(sidecar.is_ready(), "the sidecar must remain Ready during an outage");
    proxy.clear_fault_rule();
    namespace.wait_for_object("DaemonSet", "agent", "is recreated", |_| true);
}

#[test]
fn a_request_that_is_throttled_four_times_succeeds() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[]);
    namespace.create_object(&build_daemon_set("agent"));
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let request_count = AtomicUsize::new(0);
    proxy.set_fault_rule(move |request| {
        let is_throttled = request.path.contains("/daemonsets") && request_count.fetch_add(1, Ordering::SeqCst) < 4;
        if is_throttled { Fault::Throttle } else { Fault::None }
    });
    namespace
        .build_command_for_server(&proxy.url, "tolerate ds/agent --toleration a --no-policy --request-timeout 60s")
        .run_to_completion()
        .assert_exit_code(0);
}

#[test]
fn a_watch_resumes_after_one_error_without_a_list() {
    run_cases_in_parallel([Fault::ResetConnection, Fault::ErrorStatus(500)], |fault| {
        let namespace = TestNamespace::new();
        namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
        let proxy = FaultProxy::start_server(namespace.get_admin_client());
        let list_count = Arc::new(AtomicUsize::new(0));
        let watch_count = Arc::new(AtomicUsize::new(0));
        let lists = list_count.clone();
        let watches = watch_count.clone();
        proxy.set_fault_rule(move |request| {
            if !request.path.contains("/daemonsets?") {
                return Fault::None;
            }
            if !request.is_watch() {
                lists.fetch_add(1, Ordering::SeqCst);
                return Fault::None;
            }
            if watches.fetch_add(1, Ordering::SeqCst) == 0 { fault } else { Fault::None }
        });
        let _sidecar = namespace.start_sidecar_via_proxy(&proxy, "").wait_until_ready();
        wait_until("the watch is restarted", || watch_count.load(Ordering::SeqCst) > 1);
        namespace.delete_object("DaemonSet", "agent");
        namespace.wait_for_object("DaemonSet", "agent", "is recreated", |_| true);
        assert_eq!(list_count.load(Ordering::SeqCst), 1, "{fault:?}");
    });
}

#[test]
fn the_sidecar_recovers_from_an_api_server_restart() {
    let control_plane = ControlPlane::start_without_controllers(&[build_subscription_crd()]);
    let namespace = TestNamespace::from_control_plane(&control_plane);
    let mut sidecar = namespace
        .install_sidecar(&json!({"tolerations": [build_no_execute_toleration()]}), &[build_daemon_set("agent")]);
    let before = get_uid_and_generation(&namespace.get_object("DaemonSet", "agent"));
    control_plane.stop_api_server();
    sidecar.wait_for_log("the API server is unreachable");
    control_plane.start_api_server();

    namespace.configure_release(
        &build_first_release(),
        &json!({"tolerations": [build_no_execute_toleration(), build_no_schedule_toleration()]}),
    );
    let agent = namespace.wait_for_tolerations(
        "DaemonSet",
        "agent",
        &[build_no_execute_toleration(), build_no_schedule_toleration()],
    );
    assert_eq!(get_uid_and_generation(&agent), (before.0, before.1 + 1));
    assert!(sidecar.is_running());
}

#[test]
fn a_target_and_a_managed_object_are_repaired_after_an_etcd_restore() {
    let control_plane = ControlPlane::start_without_controllers(&[build_subscription_crd()]);
    let namespace = TestNamespace::from_control_plane(&control_plane);
    namespace
        .prepare_installation(&json!({"tolerations": [build_no_execute_toleration()]}), &[build_daemon_set("agent")]);
    namespace.create_object(&build_daemon_set("target"));
    std::fs::write(namespace.directory.join("targets.yaml"), "- {kind: DaemonSet, name: target}").unwrap();
    control_plane.back_up_etcd();
    let sidecar = namespace.start_sidecar("--targets targets.yaml");
    namespace.wait_for_tolerations("DaemonSet", "target", &[build_no_execute_toleration()]);

    control_plane.restore_etcd();
    for name in ["agent", "target"] {
        namespace.wait_for_tolerations("DaemonSet", name, &[build_no_execute_toleration()]);
    }
    sidecar.wait_for_out_of_sync_count(0);
}

#[test]
fn an_unavailable_unrelated_api_causes_no_failure() {
    let control_plane = ControlPlane::start_without_controllers(&[build_subscription_crd()]);
    control_plane.admin_client.create_object("", &json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.down.example.com"},
        "spec": {"group": "down.example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
            "insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "absent"}}}));
    let namespace = TestNamespace::from_control_plane(&control_plane);
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    namespace.run_single_pass("").assert_exit_code(0);
    assert!(
        namespace.list_requests().iter().all(|request| request["objectRef"].is_object()),
        "built-in kinds must not cause discovery requests"
    );
}

#[test]
fn fifty_randomly_timed_kills_lose_no_object_or_toleration() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("ConfigMap", &[]);
    let mut rng = fastrand::Rng::with_seed(50);
    let names = ["a", "b", "c"];
    namespace.prepare_installation(
        &json!({"tolerations": [build_no_execute_toleration()]}),
        &[build_daemon_set("agent"), build_config_map("a"), build_config_map("b"), build_config_map("c")],
    );
    namespace.build_kubectl_command("apply -f manifests.yaml").run_to_completion().assert_exit_code(0);
    let list_uids = || {
        namespace
            .list_objects("ConfigMap")
            .iter()
            .chain(&namespace.list_objects("DaemonSet"))
            .filter(|object| object.get_name() != RECORD_NAME)
            .map(|object| get_uid_and_generation(object).0)
            .collect::<Vec<_>>()
    };
    let before = list_uids();
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let (request_sender, request_receiver) = std::sync::mpsc::channel();
    proxy.set_fault_rule(move |_| {
        let _ = request_sender.send(());
        Fault::None
    });

    let mut had_toleration = false;
    for round in 0..50 {
        namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_execute_toleration(), build_exists_toleration(&format!("round-{round}"))]}));
        namespace.merge_patch_object("ConfigMap", names[round % 3], json!({"data": {"key": "drifted"}}));
        while request_receiver.try_recv().is_ok() {}
        // The delay is measured in requests, so that the process is killed during a pass regardless of machine speed.
        let sidecar = namespace.start_sidecar_via_proxy(&proxy, "--prune");
        for _ in 0..rng.usize(1..10) {
            request_receiver.recv().unwrap();
        }
        sleep(Duration::from_micros(rng.u64(..5000)));
        drop(sidecar);
        let has_toleration =
            get_tolerations(&namespace.get_object("DaemonSet", "agent")).contains(&build_no_execute_toleration());
        assert!(has_toleration || !had_toleration, "round {round}");
        had_toleration |= has_toleration;
    }
    namespace.run_single_pass("--prune").assert_exit_code(0);
    assert_eq!(list_uids(), before);
    namespace
        .build_command("diff --prune --deployment deployer --manifests manifests.yaml")
        .run_to_completion()
        .assert_exit_code(0);
}
