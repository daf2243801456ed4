//! Starting and stopping the control plane.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::{LazyLock, Mutex},
};

use serde_json::{Value, json};

use super::{
    Json,
    client::ApiClient,
    installation,
    kubelet::FakeKubelet,
    olm,
    process::{CleanupGuard, TempDirectory, find_free_port},
    tools::ensure_tool,
    wait_for_value, wait_until,
};

const AUDIT_POLICY: &str = r#"{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]}"#;

/// Has no taints. Tests that use [`ControlPlane::get_shared_instance`] must not add nodes to its three default nodes.
pub const UNTAINTED_NODE: &str = "plain";
/// Tainted `keep-out=yes:NoSchedule`.
pub const NO_SCHEDULE_NODE: &str = "fenced";
/// Tainted `storage=only:NoExecute`.
pub const NO_EXECUTE_NODE: &str = "evicting";

/// The kube-apiserver flags that enable MutatingAdmissionPolicy.
pub const ADMISSION_POLICY_FLAGS: [&str; 2] =
    ["--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true"];

/// Additions to the default control plane configuration.
#[derive(Default)]
pub struct ControlPlaneOptions<'a> {
    pub crds: &'a [Value],
    /// Appended to the default flags, so they take precedence.
    pub api_server_flags: &'a [&'a str],
    pub extra_controllers: &'a [&'a str],
}

pub struct ControlPlane {
    pub admin_client: ApiClient,
    kubelet: Option<FakeKubelet>,
    controllers: Vec<CleanupGuard>,
    api_server: Mutex<Option<CleanupGuard>>,
    api_server_arguments: Vec<String>,
    etcd: Mutex<Option<CleanupGuard>>,
    etcd_arguments: Vec<String>,
    temp_directory: TempDirectory,
}

impl ControlPlane {
    /// Returns the process-wide control plane, for tests that are isolated in their own namespace.
    pub fn get_shared_instance() -> &'static Self {
        static SHARED_CONTROL_PLANE: LazyLock<ControlPlane> = LazyLock::new(|| {
            let crds = [
                olm::build_subscription_crd(),
                installation::build_csv_crd(),
                build_ceph_cluster_crd(),
                build_scc_crd(),
            ];
            ControlPlane::start_with_options(&ControlPlaneOptions {
                crds: &crds,
                extra_controllers: &["resourcequota"],
                ..ControlPlaneOptions::default()
            })
            .with_default_nodes()
        });
        &SHARED_CONTROL_PLANE
    }

    pub fn start_with_nodes(crds: &[Value]) -> Self {
        Self::start_with_crds(crds).with_default_nodes()
    }

    /// Adds [`UNTAINTED_NODE`], [`NO_SCHEDULE_NODE`] and [`NO_EXECUTE_NODE`].
    pub fn with_default_nodes(self) -> Self {
        self.add_node(UNTAINTED_NODE, json!({}), json!([]));
        self.add_node(
            NO_SCHEDULE_NODE,
            json!({}),
            json!([{"key": "keep-out", "value": "yes", "effect": "NoSchedule"}]),
        );
        self.add_node(NO_EXECUTE_NODE, json!({}), json!([{"key": "storage", "value": "only", "effect": "NoExecute"}]));
        self
    }

    pub fn start_with_crds(crds: &[Value]) -> Self {
        Self::start_with_options(&ControlPlaneOptions { crds, ..ControlPlaneOptions::default() })
    }

    /// Installs `options.crds` before starting the controllers: the garbage collector discovers new CRDs with a delay.
    pub fn start_with_options(options: &ControlPlaneOptions<'_>) -> Self {
        let mut control_plane = Self::start_api_server_with_options(options);
        let kubeconfig = control_plane.write_kubeconfig(
            "admin",
            &control_plane.admin_client.server_url,
            &control_plane.admin_client.token,
            "default",
        );
        let common_flags =
            ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500"].map(String::from);
        let default_controllers =
            "--controllers=daemonset,deployment,replicaset,job,garbagecollector,clusterrole-aggregation";
        let controllers = [&[default_controllers], options.extra_controllers].concat().join(",");
        for (program, extra_flag) in [("kube-controller-manager", Some(controllers)), ("kube-scheduler", None)] {
            let mut arguments = common_flags.to_vec();
            arguments.extend(extra_flag.into_iter().chain([format!("--kubeconfig={}", kubeconfig.display())]));
            control_plane.controllers.push(CleanupGuard::spawn_server(
                &ensure_tool(program),
                &arguments,
                &control_plane.get_file_path(&format!("{program}.log")),
            ));
        }
        control_plane.kubelet = Some(FakeKubelet::start_pod_watch(&control_plane.admin_client));
        control_plane
    }

    pub fn start_without_controllers(crds: &[Value]) -> Self {
        Self::start_api_server_with_options(&ControlPlaneOptions { crds, ..ControlPlaneOptions::default() })
    }

    pub fn start_api_server_with_options(options: &ControlPlaneOptions<'_>) -> Self {
        let temp_directory = TempDirectory::new();
        let directory = temp_directory.path.display();
        let [client_url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", find_free_port()));
        let etcd_arguments = [
            format!("--data-dir={directory}/etcd"),
            format!("--listen-client-urls={client_url}"),
            format!("--advertise-client-urls={client_url}"),
            format!("--listen-peer-urls={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster=default={peer_url}"),
            "--unsafe-no-fsync".to_owned(),
        ];
        let etcd =
            CleanupGuard::spawn_server(&ensure_tool("etcd"), &etcd_arguments, &temp_directory.path.join("etcd.log"));

        let (port, token) = (find_free_port(), format!("{:032x}", fastrand::u128(..)));
        fs::write(temp_directory.path.join("tokens.csv"), format!("{token},admin,admin,system:masters\n")).unwrap();
        fs::write(temp_directory.path.join("audit.yaml"), AUDIT_POLICY).unwrap();
        let default_flags = "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
            --authorization-mode=RBAC --allow-privileged --service-cluster-ip-range=10.96.0.0/16 \
            --service-account-issuer=https://kubernetes.default.svc \
            --disable-admission-plugins=ServiceAccount,TaintNodesByCondition \
            --enable-admission-plugins=OwnerReferencesPermissionEnforcement --audit-log-maxsize=2000";
        let mut arguments: Vec<String> = default_flags.split_whitespace().map(String::from).collect();
        arguments.extend([
            format!("--secure-port={port}"),
            format!("--etcd-servers={client_url}"),
            format!("--cert-dir={directory}"),
            format!("--token-auth-file={directory}/tokens.csv"),
            format!("--audit-policy-file={directory}/audit.yaml"),
            format!("--audit-log-path={directory}/audit.log"),
            // kube-apiserver generates its serving key before it reads these files, so reuse that key.
            format!("--service-account-key-file={directory}/apiserver.key"),
            format!("--service-account-signing-key-file={directory}/apiserver.key"),
        ]);
        arguments.extend(options.api_server_flags.iter().map(ToString::to_string));
        let api_server = CleanupGuard::spawn_server(
            &ensure_tool("kube-apiserver"),
            &arguments,
            &temp_directory.path.join("kube-apiserver.log"),
        );
        let ca_pem = wait_for_value("the API server has generated its certificate", || {
            temp_directory
                .path
                .join("apiserver.key")
                .exists()
                .then(|| fs::read(temp_directory.path.join("apiserver.crt")).unwrap())
        });
        let control_plane = Self {
            admin_client: ApiClient::new(&format!("https://127.0.0.1:{port}"), &ca_pem, &token),
            kubelet: None,
            controllers: Vec::new(),
            api_server: Mutex::new(Some(api_server)),
            api_server_arguments: arguments,
            etcd: Mutex::new(Some(etcd)),
            etcd_arguments: etcd_arguments.to_vec(),
            temp_directory,
        };
        control_plane.wait_until_ready();
        control_plane.install_crds(options.crds);
        control_plane
    }

    fn wait_until_ready(&self) {
        wait_until("the API server is ready", || {
            self.admin_client.send_json("GET", "/readyz", "text/plain", &Value::Null).0 == 200
        });
    }

    pub fn stop_api_server(&self) {
        self.api_server.lock().unwrap().take();
    }

    pub fn start_api_server(&self) {
        let log = self.get_file_path("kube-apiserver.log");
        *self.api_server.lock().unwrap() =
            Some(CleanupGuard::spawn_server(&ensure_tool("kube-apiserver"), &self.api_server_arguments, &log));
        self.wait_until_ready();
    }

    pub fn back_up_etcd(&self) {
        self.copy_etcd_data("etcd", "etcd-backup");
    }

    /// Restores the snapshot of [`Self::back_up_etcd`], including its resourceVersions.
    pub fn restore_etcd(&self) {
        self.copy_etcd_data("etcd-backup", "etcd");
    }

    fn copy_etcd_data(&self, source: &str, destination: &str) {
        self.stop_api_server();
        self.etcd.lock().unwrap().take();
        let _ = fs::remove_dir_all(self.get_file_path(destination));
        assert!(
            Command::new("cp")
                .arg("-a")
                .args([self.get_file_path(source), self.get_file_path(destination)])
                .status()
                .unwrap()
                .success()
        );
        *self.etcd.lock().unwrap() = Some(CleanupGuard::spawn_server(
            &ensure_tool("etcd"),
            &self.etcd_arguments,
            &self.get_file_path("etcd.log"),
        ));
        self.start_api_server();
    }

    pub fn install_crds(&self, crds: &[Value]) {
        for crd in crds {
            self.admin_client.apply_object("", crd, "admin");
        }
        for spec in crds.iter().map(|crd| &crd["spec"]) {
            let version = format!("/apis/{}/{}", spec["group"].as_text(), spec["versions"][0]["name"].as_text());
            let plural = spec["names"]["plural"].as_text();
            wait_until("the CRD is served", || {
                self.admin_client
                    .get_object(&version)
                    .is_some_and(|resource_list| resource_list["resources"].find_named_item(plural).is_some())
                    && self
                        .admin_client
                        .send_json("GET", &format!("{version}/{plural}"), "application/json", &Value::Null)
                        .0
                        == 200
            });
        }
    }

    pub fn add_node(&self, name: &str, labels: Value, taints: Value) {
        let capacity = json!({"cpu": "1000", "memory": "1000Gi", "pods": "10000"});
        self.admin_client.create_object(
            "",
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
            "spec": {"taints": taints},
            "status": {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]}}),
        );
    }

    pub fn get_file_path(&self, name: &str) -> PathBuf {
        self.temp_directory.path.join(name)
    }

    pub fn write_kubeconfig(&self, name: &str, server_url: &str, token: &str, namespace: &str) -> PathBuf {
        let server_url = super::proxy::add_token_to_proxy_url(server_url, token);
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": server_url, "certificate-authority": self.get_file_path("apiserver.crt")}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}]});
        let file = self.get_file_path(&format!("{name}.kubeconfig"));
        fs::write(&file, config.to_string()).unwrap();
        file
    }

    /// Returns the audit events of `service_account`. A watch is listed once, at its `ResponseStarted` stage.
    pub fn read_audit_log(&self, namespace: &str, service_account: &str) -> Vec<Value> {
        let user = format!("\"system:serviceaccount:{namespace}:{service_account}\"");
        let log = fs::read_to_string(self.get_file_path("audit.log")).unwrap_or_default();
        let entries =
            log.lines().filter(|line| line.contains(&user)).filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.filter(|entry| entry["verb"] != "watch" || entry["stage"] == "ResponseStarted").collect()
    }
}

/// Builds a CRD. If `schema` is `None`, the CRD preserves unknown fields.
pub fn build_crd(kind: &str, plural: &str, api_version: &str, scope: &str, schema: Option<Value>) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = schema.unwrap_or(json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}]}})
}

pub fn build_scc_crd() -> Value {
    build_crd("SecurityContextConstraints", "securitycontextconstraints", "security.openshift.io/v1", "Cluster", None)
}

/// The schema has only `spec.placement`, so the API server prunes a misspelled field, as it does with Rook's CRD.
fn build_ceph_cluster_crd() -> Value {
    let placement = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema =
        json!({"type": "object", "properties": {"spec": {"type": "object", "properties": {"placement": placement}}}});
    build_crd("CephCluster", "cephclusters", "ceph.rook.io/v1", "Namespaced", Some(schema))
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        // Print the log before `temp_directory` is deleted: it is the only diagnostic for a startup failure.
        if std::thread::panicking()
            && self.admin_client.send_json("GET", "/readyz", "text/plain", &Value::Null).0 != 200
        {
            let log = fs::read_to_string(self.get_file_path("kube-apiserver.log")).unwrap_or_default();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "--- last 10 lines of kube-apiserver.log\n{}",
                lines[lines.len().saturating_sub(10)..].join("\n")
            );
        }
    }
}
