//! Each failure is reported in the log, the metrics and the exit code, and blocks no other object.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    sync::{Arc, Mutex},
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{fixtures::*, harness::process::CleanupGuard};

#[test]
fn an_object_that_cannot_be_watched_or_repaired_is_out_of_sync() {
    // Cases: revoke all permissions and delete the object; revoke one kind's permissions and delete the object; revoke
    // only `watch`.
    run_cases_in_parallel(
        [(None, true), (Some("daemonsets"), true), (Some("daemonsets"), false)],
        |(resource, is_deleted)| {
            let namespace = TestNamespace::new();
            namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
            let sidecar = namespace.start_sidecar(if is_deleted { "" } else { "--watch-timeout 1s" });
            let role = namespace.list_objects("Role").remove(0);
            let mut rules = role["rules"].clone();
            for rule in rules
                .as_items_mut()
                .iter_mut()
                .filter(|rule| resource.is_none_or(|resource| rule["resources"][0] == resource))
            {
                rule["verbs"] = if is_deleted { json!(["deletecollection"]) } else { json!(["get", "list", "patch"]) };
            }
            namespace.merge_patch_object("Role", role.get_name(), json!({"rules": rules}));
            if is_deleted {
                namespace.wait_for_forbidden_list("DaemonSet");
                namespace.delete_object("DaemonSet", "agent");
            }
            wait_until("objects_out_of_sync is positive", || sidecar.get_metric("objects_out_of_sync") > 0);
            sidecar.wait_for_log("is missing the RBAC rule");
            namespace.merge_patch_object("Role", role.get_name(), json!({"rules": role["rules"]}));
            sidecar.wait_for_out_of_sync_count(0);
            namespace.get_object("DaemonSet", "agent");
        },
    );
}

#[test]
fn an_object_blocked_by_a_finalizer_is_reported_with_the_finalizer_name() {
    run_cases_in_parallel(
        [("DaemonSet", "agent", false), ("ConfigMap", "settings", false), ("ConfigMap", "settings", true)],
        |(kind, name, is_pruned)| {
            let namespace = TestNamespace::new();
            namespace.prepare_installation(&json!({}), &[build_daemon_set("agent"), build_config_map("settings")]);
            namespace.run_single_pass("").assert_exit_code(0);
            namespace.merge_patch_object(kind, name, json!({"metadata": {"finalizers": ["example.com/hold"]}}));
            if is_pruned {
                namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
            } else {
                namespace.delete_object(kind, name);
            }
            let sidecar = namespace.start_sidecar("--prune");
            namespace.wait_for_event("is blocked by the finalizer example.com/hold");
            sidecar.wait_for_out_of_sync_count(1);
            namespace.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("example.com/hold");
            namespace.merge_patch_object(kind, name, json!({"metadata": {"finalizers": null}}));
            sidecar.wait_for_out_of_sync_count(0);
            assert_eq!(namespace.find_object(kind, name).is_none(), is_pruned);
        },
    );
}

#[test]
fn server_warnings_and_rejected_pods_are_reported() {
    run_cases_in_parallel(["DaemonSet", "Deployment", "Job"], |kind| {
        let namespace = TestNamespace::new();
        namespace.grant_kind_permissions(kind, &[]);
        namespace.enforce_baseline_pod_security();
        let sidecar = namespace.install_sidecar(
            &json!({}),
            &[merge_json(build_workload(kind, "agent"), build_pod_patch(json!({"hostNetwork": true})))],
        );
        namespace.wait_for_event("ServerWarning: the API server returned a warning for");
        namespace.wait_for_event(&format!("FailedCreate: the pods of {kind} {}/agent are rejected", namespace.name));
        sidecar.wait_for_out_of_sync_count(1);
        namespace.run_single_pass("").assert_exit_code(1).assert_output_contains("violates PodSecurity");
    });
}

#[test]
fn a_failing_list_request_is_retried_with_increasing_backoff() {
    // Cases: every list request fails after a delay; every list request fails immediately; only the watch is forbidden.
    run_cases_in_parallel(
        [(1100, 500, false), (0, 500, false), (0, 403, true)],
        |(delay_ms, code, fails_only_watches)| {
            let namespace = TestNamespace::new();
            namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
            let proxy = FaultProxy::start_server(namespace.get_admin_client());
            let retry_delays = Arc::new(Mutex::new(Vec::new()));
            let recorded_delays = retry_delays.clone();
            let failed_at = Mutex::new(None::<Instant>);
            proxy.set_fault_rule(move |request| {
                if !request.path.contains("/deployments?") || request.is_watch() != fails_only_watches {
                    return Fault::None;
                }
                if let Some(failure_time) = *failed_at.lock().unwrap() {
                    recorded_delays.lock().unwrap().push(failure_time.elapsed());
                }
                sleep(Duration::from_millis(delay_ms));
                *failed_at.lock().unwrap() = Some(Instant::now());
                Fault::ErrorStatus(code)
            });
            let _sidecar = namespace.start_sidecar_via_proxy(&proxy, "");
            wait_until("the sidecar has sent six requests", || retry_delays.lock().unwrap().len() >= 5);
            assert!(retry_delays.lock().unwrap()[4] >= Duration::from_millis(1600));
        },
    );
}

#[test]
fn stalled_writes_do_not_block_a_new_toleration() {
    // The ConfigMap writes stall on creation, on an update caused by the new toleration, or on a repair.
    run_cases_in_parallel(["created", "changed", "repaired"], |stall_phase| {
        let namespace = TestNamespace::new();
        let data =
            json!({"data": {"key": if stall_phase == "changed" { "${SUBSCRIPTION_TOLERATIONS}" } else { "ours" }}});
        let stalled_objects: Vec<_> =
            (0..24).map(|index| merge_json(build_config_map(&format!("hanging-{index}")), data.clone())).collect();
        namespace.prepare_installation(&json!({}), &[&stalled_objects[..], &[build_daemon_set("agent")]].concat());
        let proxy = FaultProxy::start_server(namespace.get_admin_client());
        let stall_writes = || {
            proxy.set_fault_rule(|request| {
                if request.method == "PATCH" && request.path.contains("hanging") {
                    Fault::StallConnection
                } else {
                    Fault::None
                }
            });
        };
        if stall_phase == "created" {
            stall_writes();
        }
        // The writes stall for longer than the test timeout, so the toleration is applied only if the sidecar does not
        // wait for those writes.
        let sidecar = namespace.start_sidecar_via_proxy(&proxy, "--request-timeout 1h");
        wait_until("the sidecar has started applying", || {
            if stall_phase == "created" {
                namespace.find_object("DaemonSet", "agent").is_some()
            } else {
                sidecar.is_ready()
            }
        });
        stall_writes();
        if stall_phase == "repaired" {
            for object in &stalled_objects {
                namespace.delete_object("ConfigMap", object.get_name());
            }
        }
        namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
        namespace.wait_for_tolerations("DaemonSet", "agent", &[build_no_schedule_toleration()]);
    });
}

#[test]
fn an_unread_log_pipe_does_not_block_the_sidecar() {
    run_cases_in_parallel([("text", false), ("json", false), ("text", true)], |(format, is_pipe_closed)| {
        let namespace = TestNamespace::new();
        // One log line per object exceeds the capacity of the pipe buffer.
        let objects: Vec<_> = (0..300)
            .map(|index| build_config_map(&format!("{}-{index}", "x".repeat(240))))
            .chain([build_daemon_set("agent")])
            .collect();
        namespace.prepare_installation(&json!({}), &objects);
        let mut command = namespace.build_sidecar_command(
            &build_first_release(),
            &format!("--manifests manifests.yaml --listen 127.0.0.1:0 --log-format {format}"),
        );
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut guard = CleanupGuard::watch_process(child.id());
        let mut log = BufReader::new(child.stderr.take().unwrap());
        let mut line = String::new();
        log.read_line(&mut line).unwrap();
        let _unread_pipe = (!is_pipe_closed).then_some(log);
        let port: String = line.split_once("127.0.0.1:").unwrap().1.chars().take_while(char::is_ascii_digit).collect();
        namespace.wait_for_object("DaemonSet", "agent", "exists", |_| true);
        wait_until("the sidecar is Ready", || {
            crate::harness::program::send_http_get(port.parse().unwrap(), "/readyz").0 == 200
        });
        namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
        namespace.wait_for_tolerations("DaemonSet", "agent", &[build_no_schedule_toleration()]);
        guard.cancel_cleanup();
        child.kill().unwrap();
        child.wait().unwrap();
    });
}
