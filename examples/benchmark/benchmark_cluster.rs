//! The control plane, the inputs and the measurement functions that all benchmark sections share.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use toleration_propagator::object::yaml::to_yaml;

use crate::harness::{
    Json,
    bundle::read_objects,
    client::build_api_path,
    control_plane::{ControlPlane, ControlPlaneOptions, build_crd},
    find_test_data_directory,
    olm::{Release, build_subscription_crd},
    program::build_isolated_command,
    test_namespace::{SERVICE_ACCOUNT, TestNamespace},
};

pub const MAX_CONCURRENT_REQUESTS: usize = 8;
const RECORD_NAME: &str = "toleration-propagator-agent";

pub struct BenchmarkCluster<'a> {
    pub namespace: TestNamespace<'a>,
    pub release: Release,
    pub subscription_config: Value,
    /// The real six-object bundle, or the example agent if `PROPAGATOR_TEST_DATA` is not set.
    pub bundle: BenchmarkInput,
    pub olm_deployer_binary: Option<PathBuf>,
    /// A binary built with the `package` feature. The image's binary has no `package` or `check` command.
    pub packager_binary: Option<PathBuf>,
}

pub struct BenchmarkInput {
    pub name: String,
    pub directory: PathBuf,
    pub objects: Vec<Value>,
}

impl<'a> BenchmarkCluster<'a> {
    /// Starts etcd and the API server only, because controllers would cause most of the load on a small machine.
    pub fn start_control_plane(api_server_flags: &[&str]) -> ControlPlane {
        let scc_crd = build_crd(
            "SecurityContextConstraints",
            "securitycontextconstraints",
            "security.openshift.io/v1",
            "Cluster",
            None,
        );
        ControlPlane::start_api_server_with_options(&ControlPlaneOptions {
            crds: &[build_subscription_crd(), scc_crd],
            api_server_flags,
            ..ControlPlaneOptions::default()
        })
    }

    pub fn new(control_plane: &'a ControlPlane, packager_binary: Option<PathBuf>) -> Self {
        let namespace = TestNamespace::new_without_permissions(control_plane, "bench", SERVICE_ACCOUNT);
        let release = Release::new("deployer", "1.0.0");
        namespace.grant_rules(
            SERVICE_ACCOUNT,
            "ClusterRole",
            vec![json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]})],
        );
        // olm-deployer makes the ClusterRole with these labels the owner of cluster-scoped objects.
        let labels = json!({"olm.owner": release.csv_name, "olm.owner.kind": "ClusterServiceVersion"});
        namespace.create_object(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole",
            "metadata": {"name": "olm", "labels": labels}}));
        let subscription_config = json!({"tolerations": [{"key": "keep-out", "operator": "Exists"}],
            "env": [{"name": "LEVEL", "value": "info"}]});
        namespace.configure_release(&release, &subscription_config);
        let (name, directory) = match find_test_data_directory() {
            Some(test_data) => ("secret-operator-26.7.0", test_data.join("bundles/secret-operator-26.7.0/manifests")),
            None => ("the example agent", Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/node-agent/manifests")),
        };
        // The API server delays create requests for a CRD that was established less than five seconds ago.
        thread::sleep(Duration::from_secs(5));
        let bundle = BenchmarkInput { name: name.to_owned(), objects: read_objects(&directory), directory };
        let olm_deployer_binary = find_binary_path("PROPAGATOR_BENCH_OLM_DEPLOYER");
        Self { namespace, release, subscription_config, bundle, olm_deployer_binary, packager_binary }
    }

    /// Writes one YAML file per object to a new directory.
    pub fn write_input(&self, name: &str, objects: Vec<Value>) -> BenchmarkInput {
        let directory = self.namespace.directory.join(name.replace(' ', "-"));
        fs::create_dir_all(&directory).unwrap();
        for object in &objects {
            fs::write(directory.join(format!("{}.yaml", object.get_name())), to_yaml(object).unwrap()).unwrap();
        }
        BenchmarkInput { name: name.to_owned(), directory, objects }
    }

    /// Writes `count` copies of the bundle's DaemonSet.
    pub fn write_daemon_set_input(&self, count: usize) -> BenchmarkInput {
        let template = self.bundle.objects.iter().find(|object| object.get_kind() == "DaemonSet").unwrap();
        let daemon_sets = (0..count).map(|index| clone_with_name(template, &format!("agent-{index}"))).collect();
        self.write_input(&format!("{count} DaemonSets"), daemon_sets)
    }

    /// Deletes `objects` and the sidecar's record, so that the next start is a first installation.
    pub fn delete_objects(&self, objects: &[Value]) {
        if self.namespace.find_object("ConfigMap", RECORD_NAME).is_some() {
            self.namespace.delete_object("ConfigMap", RECORD_NAME);
        }
        run_in_parallel(objects, |object| {
            let path = build_api_path(object.get_kind(), &self.namespace.name, object.get_name());
            self.namespace.get_admin_client().delete_object(&path);
        });
        thread::sleep(Duration::from_millis(100));
    }

    /// Returns the ServiceAccount's requests from the audit log, and truncates the log.
    pub fn take_requests(&self) -> Vec<Value> {
        let requests = self.namespace.list_requests();
        fs::write(self.namespace.control_plane.get_file_path("audit.log"), "").unwrap();
        requests
    }
}

/// Builds a command that runs `program` in the directory of `namespace`, with its service account's kubeconfig.
pub fn build_service_account_command(namespace: &TestNamespace<'_>, program: &Path) -> Command {
    let mut command = build_isolated_command(program);
    command.envs(namespace.build_command("").get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(&namespace.directory);
    command
}

/// Returns the absolute path in the environment variable `variable_name`, or `None` if the variable is not set.
pub fn find_binary_path(variable_name: &str) -> Option<PathBuf> {
    std::env::var_os(variable_name).map(|path| std::path::absolute(path).unwrap())
}

pub fn clone_with_name(template: &Value, name: &str) -> Value {
    let mut object = template.clone();
    object.set_path(&["metadata", "name"], name);
    object
}

pub fn run_in_parallel<T: Sync>(items: &[T], process_item: impl Fn(&T) + Sync) {
    let next_index = AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..MAX_CONCURRENT_REQUESTS.min(items.len()) {
            scope.spawn(|| {
                while let Some(item) = items.get(next_index.fetch_add(1, Ordering::Relaxed)) {
                    process_item(item);
                }
            });
        }
    });
}

pub fn measure_millis(operation: impl FnOnce()) -> f64 {
    let start = Instant::now();
    operation();
    start.elapsed().as_secs_f64() * 1000.0
}

/// Returns the milliseconds from `start` to `end`, which is an RFC 3339 timestamp.
pub fn compute_elapsed_millis(start: Timestamp, end: &str) -> f64 {
    end.parse::<Timestamp>().unwrap().duration_since(start).as_secs_f64() * 1000.0
}

/// Reads `field` (`VmHWM` or `VmRSS`) from `/proc/PID/status`. Returns `None` if the process has exited.
pub fn read_memory_mib(pid: u32, field: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
}
