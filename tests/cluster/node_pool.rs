//! A test namespace with its own nodes, for tests that change taints or labels.

use std::{collections::BTreeMap, sync::LazyLock};

use crate::{
    fixtures::*,
    harness::{
        control_plane::{ADMISSION_POLICY_FLAGS, ControlPlaneOptions},
        olm::build_subscription_crd,
        program::{build_isolated_command, get_binary_path},
        tools::ensure_tool,
    },
    status::owners::build_owner_crds,
};

pub const EVICTION_CONTROLLER: &str = "taint-eviction-controller";

/// A namespace with dedicated nodes, on a control plane with taint eviction, admission policies and toleration
/// whitelists enabled.
pub struct NodePool(pub TestNamespace<'static>);

impl std::ops::Deref for NodePool {
    type Target = TestNamespace<'static>;

    fn deref(&self) -> &TestNamespace<'static> {
        &self.0
    }
}

impl NodePool {
    /// `nodes` contains each node's name and its space-separated taints, in `kubectl taint` syntax.
    pub fn new(nodes: &[(&str, &str)]) -> Self {
        static SHARED_CONTROL_PLANE: LazyLock<ControlPlane> = LazyLock::new(|| {
            let flags =
                [&ADMISSION_POLICY_FLAGS[..], &["--enable-admission-plugins=PodTolerationRestriction"]].concat();
            let crds = [&[build_subscription_crd()][..], &build_owner_crds()].concat();
            ControlPlane::start_with_options(&ControlPlaneOptions {
                crds: &crds,
                api_server_flags: &flags,
                extra_controllers: &[EVICTION_CONTROLLER],
            })
        });
        Self::from_control_plane(&SHARED_CONTROL_PLANE, nodes)
    }

    /// Like [`Self::new`], on a control plane that does not serve MutatingAdmissionPolicy.
    pub fn without_policies(nodes: &[(&str, &str)]) -> Self {
        static SHARED_CONTROL_PLANE: LazyLock<ControlPlane> = LazyLock::new(|| {
            ControlPlane::start_with_crds(&[&[build_subscription_crd()][..], &build_owner_crds()].concat())
        });
        Self::from_control_plane(&SHARED_CONTROL_PLANE, nodes)
    }

    fn from_control_plane(control_plane: &'static ControlPlane, nodes: &[(&str, &str)]) -> Self {
        let pool = Self(TestNamespace::from_control_plane(control_plane));
        for (name, taints) in nodes {
            pool.control_plane.add_node(
                &pool.get_node_name(name),
                json!({"pool": pool.name, "name": name}),
                parse_taints(taints),
            );
        }
        pool
    }

    pub fn get_node_name(&self, name: &str) -> String {
        format!("{}.{name}", self.name)
    }

    pub fn set_taints(&self, node: &str, taints: &str) {
        self.merge_patch_object("Node", &self.get_node_name(node), json!({"spec": {"taints": parse_taints(taints)}}));
    }

    pub fn forbid_host_namespaces(&self) {
        let baseline = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
        self.merge_patch_object("Namespace", &self.name, baseline);
        let host_pid_pod = merge_json(build_workload("Pod", "probe"), json!({"spec": {"hostPID": true}}));
        wait_until("Pod Security is enforced", || {
            self.get_admin_client()
                .send_json(
                    "POST",
                    &format!("{}?dryRun=All", self.build_object_path("Pod", "")),
                    "application/json",
                    &host_pid_pod,
                )
                .0
                == 403
        });
    }

    /// Builds a DaemonSet whose `nodeSelector` matches the nodes of this pool.
    pub fn build_daemon_set(&self, name: &str, tolerations: &Value) -> Value {
        merge_json(
            build_daemon_set(name),
            build_pod_patch(json!({"nodeSelector": {"pool": self.name}, "tolerations": tolerations})),
        )
    }

    #[track_caller]
    pub fn wait_for_pods_on_pool_nodes(&self, daemon_set: &str, nodes: &[&str]) -> BTreeMap<String, String> {
        let nodes: Vec<String> = nodes.iter().map(|node| self.get_node_name(node)).collect();
        self.wait_for_pods(daemon_set, &nodes.iter().map(String::as_str).collect::<Vec<_>>())
    }
}

pub fn parse_taints(taints: &str) -> Value {
    let parse_taint = |token: &str| {
        let (key_value, effect) = token.split_once(':').unwrap();
        let (key, value) = key_value.split_once('=').unwrap_or((key_value, ""));
        json!({"key": key, "value": value, "effect": effect})
    };
    taints.split_whitespace().map(parse_taint).collect()
}

#[track_caller]
pub fn run_shell_script(namespace: &TestNamespace<'_>, script: &str) {
    let path =
        std::env::join_paths([ensure_tool("kubectl").parent().unwrap(), get_binary_path().parent().unwrap()]).unwrap();
    namespace
        .with_admin_kubeconfig(build_isolated_command("/bin/sh"))
        .env("PATH", path)
        .args(["-ec", script])
        .run_to_completion()
        .assert_exit_code(0);
}
