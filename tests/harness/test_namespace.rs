//! One test's namespace, directory and service account.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Value, json};

use super::{
    Json,
    client::{self, ApiClient, JSON_PATCH_TYPE},
    control_plane::ControlPlane,
    olm::Release,
    parse_yaml,
    program::{build_isolated_command, build_propagator_command},
    tools::ensure_tool,
    wait_for_value, wait_until,
};

pub const SERVICE_ACCOUNT: &str = "deployer";
const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";

pub struct TestNamespace<'a> {
    pub control_plane: &'a ControlPlane,
    pub name: String,
    pub directory: PathBuf,
    pub token: String,
}

/// Parses the rules of the Role in `docs/rbac.md`. By default, tests run with only the documented permissions.
pub fn parse_documented_rules() -> Vec<Value> {
    parse_rules_in_code_block(0)
}

/// Parses the rules of the ClusterRole in `docs/rbac.md`.
pub fn parse_documented_cluster_rules() -> Vec<Value> {
    parse_rules_in_code_block(1)
}

fn parse_rules_in_code_block(index: usize) -> Vec<Value> {
    let block = include_str!("../../docs/rbac.md").split("```").nth(2 * index + 1).unwrap();
    parse_yaml(block.trim_start_matches("yaml"))["rules"].as_items().to_vec()
}

impl TestNamespace<'static> {
    pub fn new() -> Self {
        TestNamespace::from_control_plane(ControlPlane::get_shared_instance())
    }
}

impl<'a> TestNamespace<'a> {
    pub fn from_control_plane(control_plane: &'a ControlPlane) -> Self {
        static NAMESPACE_COUNT: AtomicUsize = AtomicUsize::new(0);
        let test_namespace = Self::new_without_permissions(
            control_plane,
            &format!("site-{}", NAMESPACE_COUNT.fetch_add(1, Ordering::Relaxed)),
            SERVICE_ACCOUNT,
        );
        test_namespace.grant_rules(SERVICE_ACCOUNT, "Role", parse_documented_rules());
        test_namespace.grant_rules(SERVICE_ACCOUNT, "ClusterRole", parse_documented_cluster_rules());
        test_namespace
    }

    pub fn new_without_permissions(control_plane: &'a ControlPlane, namespace: &str, service_account: &str) -> Self {
        control_plane
            .admin_client
            .create_object("", &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}));
        control_plane.admin_client.create_object(
            namespace,
            &json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": service_account}}),
        );
        let response = control_plane.admin_client.post_json(
            &format!("{}/token", client::build_api_path("ServiceAccount", namespace, service_account)),
            &json!({"spec": {}}),
        );
        let directory = control_plane.get_file_path(namespace);
        fs::create_dir(&directory).unwrap();
        Self {
            control_plane,
            name: namespace.to_owned(),
            directory,
            token: response["status"]["token"].as_text().to_owned(),
        }
    }

    /// Binds `service_account` to a new Role or ClusterRole, and waits until the last rule takes effect.
    pub fn grant_rules(&self, service_account: &str, kind: &str, rules: Vec<Value>) {
        let Some(last_rule) = rules.last().cloned() else { return };
        let name = format!("{}-{:x}", self.name, fastrand::u32(..));
        let api_version = format!("{RBAC_API_GROUP}/v1");
        self.create_object(
            &json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "rules": rules}),
        );
        self.create_object(
            &json!({"apiVersion": api_version, "kind": format!("{kind}Binding"), "metadata": {"name": name},
            "roleRef": {"apiGroup": RBAC_API_GROUP, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": service_account, "namespace": self.name}]}),
        );
        let review = json!({"spec": {"user": format!("system:serviceaccount:{}:{service_account}", self.name), "resourceAttributes": {
            "namespace": if kind == "Role" { &self.name } else { "" }, "group": last_rule["apiGroups"][0],
            "resource": last_rule["resources"][0], "verb": last_rule["verbs"][0], "name": last_rule["resourceNames"][0]}}});
        wait_until("the SubjectAccessReview is allowed", || {
            self.get_admin_client().post_json("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)["status"]["allowed"]
                == true
        });
    }

    /// Grants the documented rule for an additional `kind`. Pass `names` for a Secret or a cluster-scoped kind.
    pub fn grant_kind_permissions(&self, kind: &str, names: &[&str]) {
        let resource = client::resolve_resource(kind);
        let mut rule = parse_documented_rules().pop().unwrap();
        (rule["apiGroups"], rule["resources"], rule["resourceNames"]) =
            (json!([resource.get_group()]), json!([resource.plural]), json!(names));
        if resource.is_namespaced {
            return self.grant_rules(SERVICE_ACCOUNT, "Role", vec![rule]);
        }
        let watch_rule =
            json!({"apiGroups": rule["apiGroups"], "resources": rule["resources"], "verbs": ["list", "watch"]});
        self.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![watch_rule, rule]);
    }

    /// Grants the documented rules for the workloads `names` in another namespace.
    pub fn grant_cross_namespace_permissions(&self, kind: &str, names: &[&str]) {
        let (resource, probe_names) =
            (client::resolve_resource(kind), names.iter().map(|name| format!("{name}-probe")));
        let build_rule = |names: Value, verbs: Value| json!({"apiGroups": [resource.get_group()], "resources": [resource.plural], "resourceNames": names, "verbs": verbs});
        self.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![
            json!({"apiGroups": [""], "resources": ["events"], "verbs": ["list"]}),
            json!({"apiGroups": [""], "resources": ["pods"], "resourceNames": probe_names.collect::<Vec<_>>(), "verbs": ["create", "patch"]}),
            build_rule(json!([]), json!(["list", "watch"])),
            build_rule(json!(names), json!(["get", "create", "patch", "delete"])),
        ]);
    }

    pub fn get_admin_client(&self) -> &ApiClient {
        &self.control_plane.admin_client
    }

    pub fn build_object_path(&self, kind: &str, name: &str) -> String {
        client::build_api_path(kind, &self.name, name)
    }

    #[track_caller]
    pub fn find_object(&self, kind: &str, name: &str) -> Option<Value> {
        self.get_admin_client().get_object(&self.build_object_path(kind, name))
    }

    #[track_caller]
    pub fn get_object(&self, kind: &str, name: &str) -> Value {
        self.find_object(kind, name).unwrap_or_else(|| panic!("{kind} {name} not found"))
    }

    #[track_caller]
    pub fn wait_for_object(
        &self,
        kind: &str,
        name: &str,
        description: &str,
        condition: impl Fn(&Value) -> bool,
    ) -> Value {
        wait_for_value(&format!("{kind} {name} {description}"), || self.find_object(kind, name).filter(&condition))
    }

    pub fn list_objects(&self, kind: &str) -> Vec<Value> {
        let mut items = self.get_admin_client().list_objects(&self.build_object_path(kind, ""));
        for item in &mut items {
            (item["apiVersion"], item["kind"]) = (client::resolve_resource(kind).api_version.into(), kind.into());
        }
        items
    }

    #[track_caller]
    pub fn create_object(&self, object: &Value) -> Value {
        self.get_admin_client().create_object(&self.name, object)
    }

    #[track_caller]
    pub fn merge_patch_object(&self, kind: &str, name: &str, patch: Value) -> Value {
        self.get_admin_client().merge_patch_object(&self.build_object_path(kind, name), &patch)
    }

    #[track_caller]
    pub fn json_patch_object(&self, kind: &str, name: &str, operations: Value) -> Value {
        self.get_admin_client().send_json_checked(
            "PATCH",
            &self.build_object_path(kind, name),
            JSON_PATCH_TYPE,
            &operations,
        )
    }

    #[track_caller]
    pub fn delete_object(&self, kind: &str, name: &str) {
        self.get_admin_client().delete_object(&self.build_object_path(kind, name));
    }

    /// Maps node names to the UIDs of the Running, non-terminating pods of `daemon_set`.
    pub fn list_running_pods(&self, daemon_set: &str) -> BTreeMap<String, String> {
        let is_running = |pod: &Value| {
            pod.get_metadata("ownerReferences").find_named_item(daemon_set).is_some()
                && pod.get_metadata("deletionTimestamp").is_null()
                && pod["status"]["phase"] == "Running"
        };
        let pods = self.list_objects("Pod").into_iter().filter(is_running);
        pods.map(|pod| (pod["spec"]["nodeName"].as_text().to_owned(), pod.get_metadata("uid").as_text().to_owned()))
            .collect()
    }

    /// Waits until the rollout of `daemon_set` is complete and its pods run on exactly `nodes`.
    #[track_caller]
    pub fn wait_for_pods(&self, daemon_set: &str, nodes: &[&str]) -> BTreeMap<String, String> {
        wait_for_value(&format!("{daemon_set} runs on {nodes:?}"), || {
            let object = self.find_object("DaemonSet", daemon_set)?;
            let status = &object["status"];
            let is_rolled_out = status["observedGeneration"] == *object.get_metadata("generation")
                && status["updatedNumberScheduled"] == nodes.len()
                && status["numberReady"] == nodes.len();
            Some(self.list_running_pods(daemon_set)).filter(|pods| {
                is_rolled_out && pods.len() == nodes.len() && nodes.iter().all(|node| pods.contains_key(*node))
            })
        })
    }

    /// Writes `objects` to the file `name` in `self.directory`, the working directory of commands.
    pub fn write_objects(&self, name: &str, objects: &[Value]) {
        let text: Vec<String> = objects.iter().map(Value::to_string).collect();
        fs::write(self.directory.join(name), text.join("\n")).unwrap();
    }

    /// Builds a command that runs the binary with the service account's token.
    pub fn build_command(&self, command_line: &str) -> Command {
        self.build_command_for_server(&self.get_admin_client().server_url, command_line)
    }

    pub fn build_command_for_server(&self, server_url: &str, command_line: &str) -> Command {
        self.with_kubeconfig(build_propagator_command(command_line), server_url, &self.token)
    }

    pub fn build_admin_command(&self, command_line: &str) -> Command {
        self.with_admin_kubeconfig(build_propagator_command(command_line))
    }

    pub fn build_kubectl_command(&self, command_line: &str) -> Command {
        let mut kubectl = build_isolated_command(ensure_tool("kubectl"));
        kubectl.args(command_line.split_whitespace());
        self.with_admin_kubeconfig(kubectl)
    }

    pub fn with_admin_kubeconfig(&self, command: Command) -> Command {
        self.with_kubeconfig(command, &self.get_admin_client().server_url, &self.get_admin_client().token)
    }

    fn with_kubeconfig(&self, mut command: Command, server_url: &str, token: &str) -> Command {
        let kubeconfig =
            self.control_plane.write_kubeconfig(&format!("{:x}", fastrand::u64(..)), server_url, token, &self.name);
        command.env("KUBECONFIG", kubeconfig).env("HOME", &self.directory).current_dir(&self.directory);
        command
    }

    /// Builds the `run` command with the Deployment name and environment of a pod of `release`.
    pub fn build_sidecar_command(&self, release: &Release, flags: &str) -> Command {
        let mut command = self.build_command(&format!("run --deployment {} {flags}", release.deployment_name));
        command.env("OPERATOR_CONDITION_NAME", &release.csv_name);
        command
    }

    pub fn list_requests(&self) -> Vec<Value> {
        self.control_plane.read_audit_log(&self.name, SERVICE_ACCOUNT)
    }

    /// Returns the service account's write requests, excluding dry runs, as `verb resource/name code`.
    pub fn list_write_requests(&self) -> Vec<String> {
        let is_write = |entry: &Value| {
            !["get", "list", "watch"].contains(&entry["verb"].as_text())
                && !entry["requestURI"].as_text().contains("dryRun")
        };
        let format_request = |entry: Value| {
            let object = &entry["objectRef"];
            format!(
                "{} {}/{} {}",
                entry["verb"].as_text(),
                object["resource"].as_text(),
                object["name"].as_text(),
                entry["responseStatus"]["code"]
            )
        };
        self.list_requests().into_iter().filter(is_write).map(format_request).collect()
    }

    /// Returns the sidecar's Events as `Reason: message`.
    pub fn list_events(&self) -> Vec<String> {
        let sidecar_events = self
            .list_objects("Event")
            .into_iter()
            .filter(|event| event["source"]["component"] == "toleration-propagator");
        sidecar_events.map(|event| format!("{}: {}", event["reason"].as_text(), event["message"].as_text())).collect()
    }

    #[track_caller]
    pub fn wait_for_event(&self, text: &str) {
        wait_until(&format!("an Event contains {text:?}"), || {
            self.list_events().iter().any(|event| event.contains(text))
        });
    }
}
