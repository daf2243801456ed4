//! `status --listen`, with the manifests and Prometheus rules in the `olm` directory.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use super::*;
use crate::harness::{
    process::{CleanupGuard, find_free_port},
    wait_for_value,
};

/// conda-forge's Prometheus package does not include promtool. Uses promtool from `PATH`, or unpacks Debian's package
/// on first use.
static PROMTOOL_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    const SCRIPT: &str = r#"command -v promtool || {
        [ -x debian/usr/bin/promtool ] || {
            { apt-get download prometheus || { apt-get update && apt-get download prometheus; }; } &&
            dpkg-deb --extract prometheus_*.deb unpacking && mv unpacking debian && rm prometheus_*.deb
        } >&2 && echo "$PWD/debian/usr/bin/promtool"; }"#;
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("promtool");
    fs::create_dir_all(&directory).unwrap();
    let output = Command::new("sh").args(["-c", SCRIPT]).current_dir(directory).run_to_completion();
    assert_eq!(output.exit_code, Some(0), "promtool is missing; put it on PATH.\n{}", output.stderr);
    output.stdout.trim_end().into()
});

fn get_olm_file_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("olm").join(name)
}

/// Applies `status-monitor.yaml`, and returns the Deployment's command, authenticated as the sample's ServiceAccount.
fn install_sample(pool: &NodePool, server: &str) -> Command {
    const SAMPLE_NAME: &str = "daemonset-status";
    pool.build_kubectl_command("apply --warnings-as-errors -f")
        .arg(get_olm_file_path("status-monitor.yaml"))
        .run_to_completion()
        .assert_exit_code(0);
    let build_path = |kind| crate::harness::client::build_api_path(kind, SAMPLE_NAME, SAMPLE_NAME);
    let token = pool
        .get_admin_client()
        .post_json(&format!("{}/token", build_path("ServiceAccount")), &json!({"spec": {}}))["status"]["token"]
        .take();
    wait_until("the sample's permissions take effect", || {
        pool.get_admin_client()
            .with_token(token.as_text())
            .send_json("GET", "/api/v1/nodes", "application/json", &Value::Null)
            .0
            == 200
    });
    let deployment = pool.get_admin_client().get_object(&build_path("Deployment")).unwrap();
    let mut command = build_isolated_command(get_binary_path());
    // Omit `--listen`, because the harness appends that flag with a free loopback port.
    command.args(
        get_main_container(&deployment)["args"]
            .as_items()
            .iter()
            .map(Json::as_text)
            .filter(|argument| !argument.starts_with("--listen")),
    );
    command.env("KUBECONFIG", pool.control_plane.write_kubeconfig(SAMPLE_NAME, server, token.as_text(), SAMPLE_NAME));
    command
}

fn get_listen_address(process: &SidecarProcess) -> String {
    process.get_log().split_once("listening on ").unwrap().1.split_whitespace().next().unwrap().to_owned()
}

#[test]
fn promtool_passes_the_sample_rules() {
    build_isolated_command(&*PROMTOOL_PATH)
        .args(["test", "rules"])
        .arg(get_olm_file_path("prometheus-rules.test.yaml"))
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_contains("SUCCESS");
}

#[test]
fn prometheus_scrapes_both_endpoints_and_alerts_on_a_stranded_pod() {
    let pool = NodePool::new(&[("a", ""), ("b", "")]);
    let sidecar = pool.install_sidecar(&json!({}), &[pool.build_daemon_set("agent", &Value::Null)]);
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    let proxy = FaultProxy::start_server(pool.get_admin_client());
    let monitor = install_sample(&pool, &proxy.url).spawn_sidecar().wait_until_ready();

    // Shorten the alerts' `for` durations, which the promtool test already verifies.
    let rules = fs::read_to_string(get_olm_file_path("prometheus-rules.yaml")).unwrap().replace("for: 5m", "for: 1s");
    fs::write(pool.directory.join("rules.yaml"), rules).unwrap();
    let targets = [get_listen_address(&sidecar), get_listen_address(&monitor)];
    let job = json!({"job_name": "both", "honor_labels": true, "static_configs": [{"targets": targets}]});
    let global = json!({"scrape_interval": "500ms", "evaluation_interval": "500ms"});
    pool.write_objects(
        "prometheus.yaml",
        &[json!({"global": global, "rule_files": ["rules.yaml"], "scrape_configs": [job]})],
    );
    let address = format!("127.0.0.1:{}", find_free_port());
    let directory = pool.directory.display();
    let arguments = [
        format!("--config.file={directory}/prometheus.yaml"),
        format!("--storage.tsdb.path={directory}/tsdb"),
        format!("--web.listen-address={address}"),
    ];
    let _prometheus =
        CleanupGuard::spawn_server(&ensure_tool("prometheus"), &arguments, &pool.directory.join("prometheus.log"));
    let query_value = |query: &str| {
        let url = format!("http://{address}");
        let output = build_isolated_command(&*PROMTOOL_PATH)
            .args(["query", "instant", "-o", "json", &url, query])
            .run_to_completion();
        (output.exit_code == Some(0)).then(|| output.parse_json()[0]["value"][1].as_str().map(str::to_owned)).flatten()
    };
    let label_matchers = format!(r#"namespace="{}",daemonset="agent""#, pool.name);
    let query_node_count = |state: &str| {
        query_value(&format!(r#"toleration_propagator_daemonset_nodes{{{label_matchers},state="{state}"}}"#))
    };
    let is_firing = || {
        query_value(&format!(r#"ALERTS{{alertname="DaemonSetPodsStranded",alertstate="firing",{label_matchers}}}"#))
            .is_some()
    };
    assert_eq!(wait_for_value("the sidecar is scraped", || query_value("toleration_propagator_ready")), "1");
    assert_eq!(wait_for_value("status is scraped", || query_node_count("ready")), "2");
    let rules = fs::read_to_string(get_olm_file_path("prometheus-rules.yaml")).unwrap();
    let names = rules.split(|character: char| !(character.is_ascii_alphanumeric() || "_:".contains(character)));
    for metric in names.filter(|token| token.starts_with("toleration_propagator_")) {
        assert!(query_value(metric).is_some(), "no endpoint exports the metric {metric}");
    }

    let list_requests = || pool.control_plane.read_audit_log("daemonset-status", "daemonset-status");
    let count_list_requests = || list_requests().iter().filter(|request| request["verb"] == "list").count();
    let before = count_list_requests();
    pool.set_taints("b", "node.kubernetes.io/not-ready:NoSchedule");
    wait_until("the pod is stranded", || query_node_count("stranded").is_some_and(|count| count == "1"));
    wait_for_quiet_period();
    wait_for_quiet_period();
    assert!(!is_firing());
    pool.set_taints("b", "late:NoSchedule");
    wait_until("the alert fires", is_firing);
    pool.set_taints("b", "");
    wait_until("the alert is resolved", || !is_firing());
    assert_eq!(count_list_requests(), before);
    assert!(list_requests().iter().all(|request| request["responseStatus"]["code"] != 403));

    let has_series = || monitor.fetch_endpoint("/metrics").1.contains(&label_matchers);
    proxy.set_fault_rule(|_| Fault::ErrorStatus(500));
    proxy.close_connections();
    wait_until("the series are removed while the API server is unavailable", || {
        monitor.get_metric("status_current") == 0 && !has_series()
    });
    proxy.clear_fault_rule();
    wait_until("the series are exported again", || monitor.get_metric("status_current") == 1 && has_series());
    drop(sidecar);
    pool.delete_object("DaemonSet", "agent");
    wait_until("a deleted DaemonSet has no series", || !has_series());
}

#[test]
fn a_problem_is_logged_again_only_when_another_node_is_affected() {
    const LATE_TAINT: &str = "late:NoSchedule";
    let pool = NodePool::new(&[("a", ""), ("b", ""), ("c", "")]);
    pool.create_object(&pool.build_daemon_set("agent", &Value::Null));
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b", "c"]);
    pool.set_taints("a", LATE_TAINT);
    pool.set_taints("b", LATE_TAINT);
    let monitor = pool.build_admin_command("status").spawn_sidecar().wait_until_ready();
    for (node, taint, stranded, expected_log_count) in
        [("b", "", 1, 1), ("c", LATE_TAINT, 2, 2), ("a", "", 1, 2), ("c", "", 0, 2)]
    {
        pool.set_taints(node, taint);
        let expected_suffix = format!(r#"state="stranded"}} {stranded}"#);
        let is_expected_sample = |line: &str| line.contains("_daemonset_nodes{") && line.ends_with(&expected_suffix);
        wait_until("the stranded node count is updated", || {
            monitor.fetch_endpoint("/metrics").1.lines().any(is_expected_sample)
        });
        wait_until("each new problem is logged once", || {
            monitor.get_log().matches("is stranded on").count() == expected_log_count
        });
    }
    monitor.wait_for_log("all problems are resolved");
    assert_eq!(monitor.get_log().matches("is stranded on").count(), 2, "{}", monitor.get_log());
}

#[test]
fn a_node_whose_pod_a_taint_has_evicted_is_a_problem_and_an_older_gap_is_not() {
    let pool = NodePool::new(&[("a", ""), ("b", ""), ("drained", ""), ("always", "gpu:NoExecute")]);
    pool.create_object(&pool.build_daemon_set("agent", &Value::Null));
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b", "drained"]);
    let monitor = pool.build_admin_command("status").spawn_sidecar().wait_until_ready();
    let wait_for_blocked_counts = |node_count: usize, accepted_count: usize| {
        wait_until(&format!("{node_count} nodes are blocked, of which {accepted_count} are accepted"), || {
            let metrics = monitor.fetch_endpoint("/metrics").1;
            [("daemonset_nodes", node_count), ("daemonset_accepted_nodes", accepted_count)].iter().all(
                |(name, count)| {
                    metrics.contains(&format!(
                        r#"{name}{{namespace="{}",daemonset="agent",state="blocked"}} {count}"#,
                        pool.name
                    ))
                },
            )
        });
    };
    wait_for_blocked_counts(1, 1);
    pool.set_taints("drained", "medik8s.io/remediation:NoExecute");
    wait_for_blocked_counts(2, 2);
    pool.set_taints("b", "maintenance:NoExecute");
    wait_for_blocked_counts(3, 2);
    monitor.wait_for_log(&format!("is blocked on {}", pool.get_node_name("b")));
    pool.set_taints("b", "");
    wait_for_blocked_counts(2, 2);
}
