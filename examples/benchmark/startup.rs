//! Measures the time from process start to the response to the last apply request, and the peak memory.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use crate::{
    benchmark_cluster::{
        BenchmarkCluster, BenchmarkInput, build_service_account_command, clone_with_name, compute_elapsed_millis,
        read_memory_mib, run_in_parallel,
    },
    harness::{
        Json,
        client::{APPLY_PATCH_TYPE, build_api_path},
        control_plane::build_crd,
        program::{CommandRunner, get_binary_path},
        tools::ensure_tool,
    },
    table::{Measurement, ResultTable, compute_baseline, compute_median},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Implementation {
    Propagator,
    OlmDeployer,
    ShellScript,
    DirectApply,
}

#[derive(Default)]
struct StartupSamples {
    applied_millis: Vec<f64>,
    ready_millis: Vec<f64>,
    peak_memory_mib: Vec<f64>,
    request_count: usize,
}

impl BenchmarkCluster<'_> {
    /// Runs `implementations` in a shuffled order in each round, so that load from other processes and the API
    /// server's garbage collection affect all implementations equally.
    fn measure_implementations<const N: usize>(
        &self,
        input: &BenchmarkInput,
        implementations: [Implementation; N],
        round_count: usize,
    ) -> [StartupSamples; N] {
        let mut results = implementations.map(|_| StartupSamples::default());
        let mut random = fastrand::Rng::with_seed(1);
        for round_index in 0..round_count {
            let mut runs: Vec<_> = implementations.into_iter().zip(&mut results).collect();
            random.shuffle(&mut runs);
            for (implementation, samples) in runs {
                let is_skipped = match implementation {
                    Implementation::OlmDeployer => self.olm_deployer_binary.is_none(),
                    Implementation::ShellScript => round_index >= 3,
                    Implementation::Propagator | Implementation::DirectApply => false,
                };
                if !is_skipped {
                    self.measure_startup(implementation, input, samples);
                }
            }
        }
        results
    }

    fn measure_startup(&self, implementation: Implementation, input: &BenchmarkInput, samples: &mut StartupSamples) {
        self.take_requests();
        let start = match implementation {
            Implementation::DirectApply => self.send_apply_requests(input),
            Implementation::ShellScript => self.run_apply_script(input),
            Implementation::Propagator => {
                let mut command =
                    self.namespace.build_sidecar_command(&self.release, "--prune --listen=127.0.0.1:0 --manifests");
                let (start, ready_line) = run_until_log_marker(command.arg(&input.directory), " ready ", 1, samples);
                samples.ready_millis.push(compute_elapsed_millis(start, ready_line.split(' ').next().unwrap()));
                start
            }
            Implementation::OlmDeployer => {
                let mut command =
                    build_service_account_command(&self.namespace, self.olm_deployer_binary.as_ref().unwrap());
                command.args(["run", "--keep-alive", "--namespace", &self.namespace.name]);
                command.args(["--csv", &self.release.csv_name, "--dir"]).arg(&input.directory);
                run_until_log_marker(&mut command, " applied ", input.objects.len(), samples).0
            }
        };
        let requests = self.take_requests();
        let mut apply_millis = Vec::new();
        for request in &requests {
            if ["patch", "create"].contains(&request["verb"].as_text()) && request["objectRef"]["resource"] != "events"
            {
                apply_millis.push(compute_elapsed_millis(start, request["stageTimestamp"].as_text()));
            }
        }
        let record_count = usize::from(implementation == Implementation::Propagator);
        assert_eq!(apply_millis.len(), input.objects.len() + record_count, "expected one write request per object");
        samples.applied_millis.push(apply_millis.into_iter().fold(0.0, f64::max));
        samples.request_count = requests.len();
        self.delete_objects(&input.objects);
    }

    /// Applies `input` over open connections, with no process start and no parsing. This measures the API server
    /// alone, which is the lower bound for every implementation. Returns the start time.
    fn send_apply_requests(&self, input: &BenchmarkInput) -> Timestamp {
        let client = self.namespace.get_admin_client().with_token(&self.namespace.token);
        let mut requests = Vec::new();
        for object in &input.objects {
            let path = build_api_path(object.get_kind(), &self.namespace.name, object.get_name());
            requests.push((path + "?force=true&fieldManager=bare", object.to_string()));
        }
        // Open the pool's connections before the measurement starts.
        run_in_parallel(&[(); 32], |()| {
            self.namespace.get_admin_client().get_object("/version");
        });
        let start = Timestamp::now();
        run_in_parallel(&requests, |(path, body)| {
            let mut response = client.send_request("PATCH", path, APPLY_PATCH_TYPE, body.as_bytes()).unwrap();
            assert!(response.status().is_success() && response.body_mut().read_to_vec().is_ok());
        });
        sleep(Duration::from_millis(20));
        start
    }

    fn run_apply_script(&self, input: &BenchmarkInput) -> Timestamp {
        let mut shell = build_service_account_command(&self.namespace, Path::new("/bin/sh"));
        shell.args(["-c", r#"for file in "$1"/*; do envsubst <"$file" | "$0" apply -f - || exit; done"#]);
        shell.arg(ensure_tool("kubectl")).arg(&input.directory).env("PATH", std::env::var_os("PATH").unwrap());
        let start = Timestamp::now();
        shell.run_to_completion().assert_exit_code(0);
        start
    }
}

/// Runs `command` until it has logged `marker_count` lines that contain `marker`, then samples its peak memory.
/// Returns the start time and the last matching line. The log goes to a pipe, so waiting uses no CPU.
fn run_until_log_marker(
    command: &mut Command,
    marker: &str,
    marker_count: usize,
    samples: &mut StartupSamples,
) -> (Timestamp, String) {
    let (reader, writer) = std::io::pipe().unwrap();
    command.stdout(writer.try_clone().unwrap()).stderr(writer);
    let start = Timestamp::now();
    let mut child = command.spawn().unwrap();
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut lines = BufReader::new(reader).lines().map(Result::unwrap).filter(|line| line.contains(marker));
    let line = lines.nth(marker_count - 1).expect("the process exited before it logged the marker");
    sleep(Duration::from_millis(300));
    samples.peak_memory_mib.push(read_memory_mib(child.id(), "VmHWM").unwrap());
    child.kill().unwrap();
    child.wait().unwrap();
    (start, line)
}

fn add_startup_row(
    table: &mut ResultTable,
    input: &BenchmarkInput,
    propagator: &StartupSamples,
    (baseline_name, baseline): (&str, &StartupSamples),
    max_ratio: Option<f64>,
) {
    table.add_comparison(
        &format!("Start to Ready, {}", input.name),
        Measurement::from_millis(compute_median(&propagator.ready_millis)),
        compute_baseline(baseline_name, &baseline.applied_millis, Measurement::from_millis),
        max_ratio,
    );
}

fn add_memory_row(
    table: &mut ResultTable,
    input_description: &str,
    propagator: &StartupSamples,
    (baseline_name, baseline): (&str, &StartupSamples),
    max_ratio: f64,
) {
    table.add_comparison(
        &format!("Peak memory, {input_description}"),
        Measurement::from_mebibytes(compute_median(&propagator.peak_memory_mib)),
        compute_baseline(baseline_name, &baseline.peak_memory_mib, Measurement::from_mebibytes),
        Some(max_ratio),
    );
}

fn read_file_size(path: &Path) -> Measurement {
    let byte_count = u32::try_from(fs::metadata(path).unwrap().len()).unwrap();
    Measurement::from_mebibytes(f64::from(byte_count) / f64::from(1 << 20))
}

pub fn benchmark_startup(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let implementations = [
        Implementation::Propagator,
        Implementation::OlmDeployer,
        Implementation::ShellScript,
        Implementation::DirectApply,
    ];
    for (input, max_deployer_ratio, max_direct_ratio, max_memory_ratio) in
        [(&cluster.bundle, Some(0.35), None, 0.5), (&cluster.write_daemon_set_input(100), None, Some(1.25), 0.6)]
    {
        let [propagator, deployer, script, direct] = cluster.measure_implementations(input, implementations, 31);
        add_startup_row(table, input, &propagator, ("olm-deployer", &deployer), max_deployer_ratio);
        add_startup_row(table, input, &propagator, ("envsubst and kubectl", &script), None);
        add_startup_row(table, input, &propagator, ("direct applies", &direct), max_direct_ratio);
        add_memory_row(table, &input.name, &propagator, ("olm-deployer", &deployer), max_memory_ratio);
    }
    table.add_comparison(
        "Stripped binary",
        read_file_size(get_binary_path()),
        cluster.olm_deployer_binary.as_deref().map(|path| ("olm-deployer", read_file_size(path))),
        Some(0.5),
    );
}

pub fn benchmark_scale(cluster: &BenchmarkCluster<'_>, table: &mut ResultTable) {
    let input = cluster.write_daemon_set_input(1000);
    let implementations = [Implementation::Propagator, Implementation::OlmDeployer, Implementation::DirectApply];
    let [propagator, deployer, direct] = cluster.measure_implementations(&input, implementations, 5);
    add_startup_row(table, &input, &propagator, ("olm-deployer", &deployer), None);
    add_startup_row(table, &input, &propagator, ("direct applies", &direct), None);
    add_memory_row(table, &input.name, &propagator, ("olm-deployer", &deployer), 1.5);

    let [before] = cluster.measure_implementations(&cluster.bundle, [Implementation::Propagator], 5);
    create_unrelated_objects(cluster);
    let [after] = cluster.measure_implementations(&cluster.bundle, [Implementation::Propagator], 5);
    table.add_comparison(
        "Requests at start, with 200 more API groups",
        Measurement::from_count(after.request_count),
        Some(("without", Measurement::from_count(before.request_count))),
        Some(1.0),
    );
    add_memory_row(table, "with 5000 unrelated objects", &after, ("without", &before), 1.05);
}

/// Creates 5,000 objects of kinds that the sidecar watches, and 200 API groups.
fn create_unrelated_objects(cluster: &BenchmarkCluster<'_>) {
    let kinds = ["DaemonSet", "Deployment", "StorageClass"];
    let templates = cluster.bundle.objects.iter().filter(|object| kinds.contains(&object.get_kind()));
    let mut objects = Vec::new();
    for (index, template) in templates.cycle().take(5000).enumerate() {
        objects.push(clone_with_name(template, &format!("unrelated-{index}")));
    }
    run_in_parallel(&objects, |object| {
        cluster.namespace.create_object(object);
    });
    let mut crds = Vec::new();
    for index in 0..200 {
        let api_version = format!("g{index}.example.com/v1");
        crds.push(build_crd("Thing", "things", &api_version, "Cluster", Some(json!({"type": "object"}))));
    }
    cluster.namespace.control_plane.install_crds(&crds);
}
