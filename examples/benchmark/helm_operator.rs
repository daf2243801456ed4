//! Compares a packaged sidecar with operator-sdk's Helm operator on one chart: the time from process start to the
//! DaemonSet's creation, the time from a value change to the DaemonSet's update, and the peak memory.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    benchmark_cluster::{BenchmarkCluster, build_service_account_command, find_binary_path, read_memory_mib},
    harness::{
        Json,
        bundle::{Bundle, read_objects},
        control_plane::build_crd,
        installation::build_csv_crd,
        olm::Release,
        program::{CommandRunner, SidecarProcess},
        test_namespace::TestNamespace,
        wait_until,
    },
    settings::{CHART_NAME, build_chart_values, build_config_resource, find_chart_directory, get_config_kind},
    status::{add_ready_pod, format_node_name},
    table::{Measurement, ResultTable, compute_baseline, compute_median},
};

const ROUND_COUNT: usize = 11;
const CHANGES_PER_ROUND: usize = 3;
const NODE_COUNT: usize = 3;
const MAX_RATIO: f64 = 0.1;
/// Each value change increments it. It is above the chart's default, so that a DaemonSet with the default never matches.
const INITIAL_LOG_LEVEL: usize = 6;
const DAEMON_SET_NAME: &str = "csi-nfs-node";

const HELM_GROUP: &str = "charts.example.com";
const HELM_VERSION: &str = "v1alpha1";
const HELM_KIND: &str = "NfsRelease";
const HELM_PLURAL: &str = "nfsreleases";

enum Operator {
    Propagator { bundle: Bundle },
    Helm { binary: PathBuf, chart_directory: PathBuf },
}

#[derive(Default)]
struct OperatorSamples {
    start_millis: Vec<f64>,
    change_millis: Vec<f64>,
    peak_memory_mib: Vec<f64>,
}

impl Operator {
    /// Creates everything that exists before the operator's pod starts, except the custom resource. Returns the
    /// operator's command, whose listeners use ephemeral loopback ports, and the sidecar's OLM release.
    fn install_operator(&self, namespace: &TestNamespace<'_>, service_account: &str) -> (Command, Option<Release>) {
        match self {
            Self::Propagator { bundle } => {
                let (release, mut command) = namespace.install_bundle(bundle, "1.0.0", None);
                namespace.create_csv(&release, bundle.get_flag_value("--cluster-owner"));
                namespace.configure_release(&release, &Value::Null);
                command.arg("--listen=127.0.0.1:0").env("HOSTNAME", create_deployer_pod(namespace, &release));
                (command, Some(release))
            }
            Self::Helm { binary, chart_directory } => {
                let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]});
                namespace.grant_rules(service_account, "ClusterRole", vec![rule]);
                let watch =
                    json!({"group": HELM_GROUP, "version": HELM_VERSION, "kind": HELM_KIND, "chart": chart_directory});
                namespace.write_objects("watches.yaml", &[json!([watch])]);
                let mut command = build_service_account_command(namespace, binary);
                command.args(["run", "--metrics-bind-address=127.0.0.1:0", "--health-probe-bind-address=127.0.0.1:0"]);
                (command, None)
            }
        }
    }

    fn build_custom_resource(&self, log_level: usize) -> Value {
        match self {
            Self::Propagator { .. } => build_config_resource(log_level),
            // The resource's name is the Helm release name, for which `package` uses the chart's name.
            Self::Helm { .. } => json!({"apiVersion": format!("{HELM_GROUP}/{HELM_VERSION}"), "kind": HELM_KIND,
                "metadata": {"name": CHART_NAME}, "spec": build_chart_values(log_level)}),
        }
    }

    fn get_resource_plural(&self) -> String {
        match self {
            Self::Propagator { .. } => get_config_kind().to_resource().plural,
            Self::Helm { .. } => HELM_PLURAL.to_owned(),
        }
    }

    /// Installs the chart in a new namespace, changes a value `CHANGES_PER_ROUND` times, and deletes `chart_objects`.
    fn measure_round(&self, cluster: &BenchmarkCluster<'_>, chart_objects: &[Value], samples: &mut OperatorSamples) {
        let service_account = format!("{CHART_NAME}-deployer");
        let namespace_name = format!("operator-{:08x}", fastrand::u32(..));
        let namespace =
            &TestNamespace::new_without_permissions(cluster.namespace.control_plane, &namespace_name, &service_account);
        let client = namespace.get_admin_client();
        let (mut command, release) = self.install_operator(namespace, &service_account);
        let resource = self.build_custom_resource(INITIAL_LOG_LEVEL);
        let collection_path =
            format!("/apis/{}/namespaces/{namespace_name}/{}", resource.get_api_version(), self.get_resource_plural());
        let resource_path = format!("{collection_path}/{}", resource.get_name());
        client.post_json(&collection_path, &resource);
        // Lets the API server finish the asynchronous work of the preceding writes before the measurement starts.
        sleep(Duration::from_millis(200));

        let (start_millis, process) =
            measure_until_log_level(namespace, INITIAL_LOG_LEVEL, || SidecarProcess::spawn_command(&mut command));
        samples.start_millis.push(start_millis);
        complete_rollout(namespace, &process);
        for log_level in (INITIAL_LOG_LEVEL + 1..).take(CHANGES_PER_ROUND) {
            let patch = self.build_custom_resource(log_level);
            let (change_millis, _) =
                measure_until_log_level(namespace, log_level, || client.merge_patch_object(&resource_path, &patch));
            samples.change_millis.push(change_millis);
            complete_rollout(namespace, &process);
        }
        samples.peak_memory_mib.push(read_memory_mib(process.get_pid(), "VmHWM").unwrap());
        drop(process);

        // No garbage collector runs. Each deletion also asserts that the operator has created the object.
        client.merge_patch_object(&resource_path, &json!({"metadata": {"finalizers": null}}));
        client.delete_object(&resource_path);
        for object in chart_objects {
            namespace.delete_object(object.get_kind(), object.get_name());
        }
        delete_daemon_set_pods(namespace);
        if let Some(release) = release {
            namespace.delete_csv(&release);
        }
    }
}

/// Creates the pod that the sidecar reads at startup, and returns its name.
fn create_deployer_pod(namespace: &TestNamespace<'_>, release: &Release) -> String {
    let name = format!("{}-0", release.deployment_name);
    let deployment = release.build_deployment(&Value::Null);
    namespace.create_object(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": deployment["spec"]["template"]["spec"]}));
    name
}

/// Returns the milliseconds from the call of `trigger` until a watch delivers the DaemonSet with `log_level`, and the
/// result of `trigger`.
fn measure_until_log_level<T>(
    namespace: &TestNamespace<'_>,
    log_level: usize,
    trigger: impl FnOnce() -> T,
) -> (f64, T) {
    let client = namespace.get_admin_client();
    let path = namespace.build_object_path("DaemonSet", "");
    let mut events = client.watch_objects(&format!("{path}?watch=true&timeoutSeconds=90"));
    // The watch occupies the pooled connection. This request opens another, so that `trigger` needs no TLS handshake.
    if namespace.find_object("DaemonSet", DAEMON_SET_NAME).is_some() {
        events.next();
    }
    let expected_argument = Value::from(format!("--v={log_level}"));
    let has_log_level = |event: Value| {
        let container = event["object"]["spec"]["template"]["spec"]["containers"].find_named_item("nfs");
        container.is_some_and(|container| container["args"].as_items().contains(&expected_argument))
    };
    let start = Instant::now();
    let result = trigger();
    assert!(events.any(has_log_level), "the watch ended before the DaemonSet had the argument {expected_argument}");
    (start.elapsed().as_secs_f64() * 1000.0, result)
}

/// Writes the pods and the status of a completed rollout, because no controller runs. Without them, the sidecar would
/// skip the impact evaluation of the next update. Returns when `process` is idle.
fn complete_rollout(namespace: &TestNamespace<'_>, process: &SidecarProcess) {
    let daemon_set = namespace.get_object("DaemonSet", DAEMON_SET_NAME);
    delete_daemon_set_pods(namespace);
    for node_index in 0..NODE_COUNT {
        add_ready_pod(namespace, &daemon_set, node_index);
    }
    let status = json!({"observedGeneration": daemon_set.get_metadata("generation"),
        "desiredNumberScheduled": NODE_COUNT, "currentNumberScheduled": NODE_COUNT,
        "updatedNumberScheduled": NODE_COUNT, "numberReady": NODE_COUNT, "numberAvailable": NODE_COUNT});
    let status_path = format!("{}/status", namespace.build_object_path("DaemonSet", DAEMON_SET_NAME));
    namespace.get_admin_client().merge_patch_object(&status_path, &json!({"status": status}));
    wait_until_idle(namespace, process);
}

fn delete_daemon_set_pods(namespace: &TestNamespace<'_>) {
    let path = format!("{}?labelSelector=app%3D{DAEMON_SET_NAME}", namespace.build_object_path("Pod", ""));
    let options = json!({"gracePeriodSeconds": 0});
    namespace.get_admin_client().send_json_checked("DELETE", &path, "application/json", &options);
}

/// Waits until `process` uses no CPU time and sends no request for 500 ms. The Helm operator reconciles again after its
/// own writes, and the next measurement must not include that time.
fn wait_until_idle(namespace: &TestNamespace<'_>, process: &SidecarProcess) {
    let audit_log_path = namespace.control_plane.get_file_path("audit.log");
    let read_counters = || (read_cpu_ticks(process.get_pid()), fs::metadata(&audit_log_path).unwrap().len());
    wait_until("the operator is idle", || {
        let previous_counters = read_counters();
        sleep(Duration::from_millis(500));
        read_counters() == previous_counters
    });
}

/// Returns the sum of `utime` and `stime`, which are the 12th and 13th fields after `comm` in `/proc/PID/stat`.
fn read_cpu_ticks(pid: u32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

/// Runs `operators` in a shuffled order in each round. The first round is discarded: it fills the page cache, and
/// makes the API server build the OpenAPI document that Helm requests.
fn measure_operators(
    cluster: &BenchmarkCluster<'_>,
    operators: &[Operator],
    chart_objects: &[Value],
) -> [OperatorSamples; 2] {
    for operator in operators {
        operator.measure_round(cluster, chart_objects, &mut OperatorSamples::default());
    }
    let mut results: [OperatorSamples; 2] = Default::default();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..ROUND_COUNT {
        let mut runs: Vec<_> = operators.iter().zip(&mut results).collect();
        random.shuffle(&mut runs);
        for (operator, samples) in runs {
            operator.measure_round(cluster, chart_objects, samples);
        }
    }
    results
}

fn read_chart_objects(cluster: &BenchmarkCluster<'_>, chart_directory: &Path) -> Vec<Value> {
    let output = cluster.build_helm_template_command(chart_directory).run_to_completion().assert_exit_code(0);
    let path = cluster.namespace.directory.join("chart-objects.yaml");
    fs::write(&path, output.stdout).unwrap();
    read_objects(&path)
}

pub fn benchmark_helm_operator(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let Some(chart_directory) = find_chart_directory() else { return };
    let control_plane = cluster.namespace.control_plane;
    for node_index in 0..NODE_COUNT {
        control_plane.add_node(&format_node_name(node_index), json!({"kubernetes.io/os": "linux"}), json!([]));
    }
    // As in the CRD that operator-sdk generates, the schema preserves unknown fields and there is a status subresource.
    let mut helm_crd = build_crd(HELM_KIND, HELM_PLURAL, &format!("{HELM_GROUP}/{HELM_VERSION}"), "Namespaced", None);
    helm_crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
    cluster.build_package_command(&chart_directory, "bundle").run_to_completion().assert_exit_code(0);
    let bundle = Bundle::from_directory(&cluster.namespace.directory.join("bundle"));
    control_plane.install_crds(&[build_csv_crd(), helm_crd, bundle.find_config_crd().unwrap().clone()]);

    let chart_objects = read_chart_objects(cluster, &chart_directory);
    let mut operators = vec![Operator::Propagator { bundle }];
    if let Some(binary) = find_binary_path("PROPAGATOR_BENCH_HELM_OPERATOR") {
        operators.push(Operator::Helm { binary, chart_directory });
    }
    let [propagator, helm] = measure_operators(cluster, &operators, &chart_objects);

    let mut add_row = |title: &str, samples: &[f64], helm_samples: &[f64], to_measurement: fn(f64) -> Measurement| {
        table.add_comparison(
            &format!("{title}, {CHART_NAME}"),
            to_measurement(compute_median(samples)),
            compute_baseline("helm-operator", helm_samples, to_measurement),
            Some(MAX_RATIO),
        );
    };
    add_row("Start to DaemonSet", &propagator.start_millis, &helm.start_millis, Measurement::from_millis);
    add_row("Value change to DaemonSet", &propagator.change_millis, &helm.change_millis, Measurement::from_millis);
    add_row("Peak memory", &propagator.peak_memory_mib, &helm.peak_memory_mib, Measurement::from_mebibytes);
}
