use std::{fs, process::Command, sync::Once};

use crate::{
    fixtures::*,
    harness::{
        bundle::{Bundle, build_search_path},
        control_plane::build_crd,
        program::build_propagator_command,
    },
};

const KIND: &str = "AgentConfig";
const FLAG: &str = "--config-kind AgentConfig.config.example.com";
const SPEC_KEY: &str = "config-spec.json";

/// The CRD accepts any field, so that the sidecar's own validation is tested.
fn create_test_namespace() -> TestNamespace<'static> {
    static CRD_INSTALLATION: Once = Once::new();
    let namespace = TestNamespace::new();
    CRD_INSTALLATION.call_once(|| {
        let mut crd = build_crd(KIND, "agentconfigs", "config.example.com/v1alpha1", "Namespaced", None);
        crd["spec"]["versions"][0]["subresources"] = json!({"status": {}});
        namespace.control_plane.install_crds(&[crd]);
    });
    namespace
}

fn grant_config_permissions(namespace: &TestNamespace<'_>) {
    let build_rule = |resource: &str, verbs: &[&str]| json!({"apiGroups": ["config.example.com"], "resources": [resource], "resourceNames": ["default"], "verbs": verbs});
    let rules = vec![
        build_rule("agentconfigs/status", &["patch"]),
        build_rule("agentconfigs", &["get", "list", "watch", "create", "patch"]),
    ];
    namespace.grant_rules(SERVICE_ACCOUNT, "Role", rules);
}

fn patch_spec(namespace: &TestNamespace<'_>, spec: &Value) {
    namespace.merge_patch_object(KIND, "default", json!({"spec": spec}));
}

fn patch_workload_config(namespace: &TestNamespace<'_>, fields: &Value) {
    patch_spec(namespace, &json!({"workloads": {"agent": fields}}));
}

fn find_condition<'a>(resource: &'a Value, condition_type: &str) -> &'a Value {
    let mut conditions = resource["status"]["conditions"].as_items().iter();
    conditions.find(|condition| condition["type"] == condition_type).unwrap_or(&Value::Null)
}

#[track_caller]
fn wait_for_condition(namespace: &TestNamespace<'_>, condition_type: &str, status: &str, text: &str) -> Value {
    wait_for_kind_condition(namespace, KIND, condition_type, status, text)
}

/// Waits until the condition of the current generation has `status`, and `text` in its reason or message.
#[track_caller]
fn wait_for_kind_condition(
    namespace: &TestNamespace<'_>,
    kind: &str,
    condition_type: &str,
    status: &str,
    text: &str,
) -> Value {
    namespace.wait_for_object(kind, "default", &format!("has {condition_type}={status} with {text:?}"), |resource| {
        let condition = find_condition(resource, condition_type);
        condition["observedGeneration"] == *resource.get_metadata("generation")
            && condition["status"] == status
            && format!("{}: {}", condition["reason"].as_text(), condition["message"].as_text()).contains(text)
    })
}

#[track_caller]
fn run_kubectl_wait(namespace: &TestNamespace<'_>) {
    let command_line = "wait --for=condition=Ready --timeout=90s agentconfigs.config.example.com/default";
    namespace.build_kubectl_command(command_line).run_to_completion().assert_exit_code(0);
}

fn count_config_writes(namespace: &TestNamespace<'_>) -> usize {
    namespace.list_write_requests().iter().filter(|write| write.contains("agentconfigs/")).count()
}

#[test]
fn spec_configures_the_pods_and_the_conditions_report_their_health() {
    let namespace = create_test_namespace();
    grant_config_permissions(&namespace);
    drop(namespace.install_sidecar(&Value::Null, &[build_daemon_set("agent")]));
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    let snapshot = namespace.get_rollout_snapshot("agent");
    let sidecar = namespace.start_sidecar(FLAG);
    let resource = wait_for_condition(&namespace, "Ready", "True", "");
    assert_eq!(resource["spec"], json!({}));
    assert!(get_owner_names(&resource).is_empty() && resource.get_label(MANAGED_LABEL).is_none());
    assert_eq!(namespace.get_rollout_snapshot("agent"), snapshot);

    let workloads = json!({"agnet": {}, "agent": {"containers": {"main": {"image": UNPULLABLE_IMAGE}}}});
    patch_spec(&namespace, &json!({"tolerations": [build_no_schedule_toleration()], "workloads": workloads}));
    run_kubectl_wait(&namespace);
    let resource = namespace.get_object(KIND, "default");
    assert_eq!(resource["status"]["daemonSets"], json!([{"name": "agent", "desired": 2, "ready": 2, "updated": 2}]));
    assert_eq!(resource["status"]["pods"], "2/2");
    assert_eq!(find_condition(&resource, "Progressing")["status"], "False");
    wait_for_condition(&namespace, "Degraded", "True", "agnet is not applied: the valid workloads are agent");
    wait_for_condition(&namespace, "Degraded", "True", "containers.main.image is not applied");

    let write_count = count_config_writes(&namespace);
    drop(sidecar);
    let sidecar = namespace.start_sidecar(FLAG);
    namespace.assert_no_writes(|| {});
    assert_eq!(count_config_writes(&namespace), write_count);

    let snapshot = namespace.get_rollout_snapshot("agent");
    patch_workload_config(
        &namespace,
        &json!({"containers": {"main": {"resources": {"requests": {"memory": "2 gigs"}}}}}),
    );
    wait_for_condition(&namespace, "Ready", "False", "main.resources.requests.memory must be a quantity");
    sidecar.wait_for_out_of_sync_count(1);
    patch_workload_config(&namespace, &json!({"containers": null, "priorityClassName": "missing-class"}));
    wait_for_condition(&namespace, "Degraded", "True", "missing-class");
    wait_for_condition(&namespace, "Ready", "False", "OutOfSync: the update of DaemonSet");
    assert_eq!(namespace.get_rollout_snapshot("agent"), snapshot);
    assert!(sidecar.is_ready());

    let node_names = json!({"key": "metadata.name", "operator": "In", "values": [NO_SCHEDULE_NODE]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchFields": [node_names]}]}}});
    patch_workload_config(&namespace, &json!({"priorityClassName": null, "affinity": affinity}));
    namespace.wait_for_pods("agent", &[NO_SCHEDULE_NODE]);
    sidecar.wait_for_log("PodImpact");
    patch_workload_config(&namespace, &json!({"nodeSelector": {"misspelled": ""}}));
    wait_for_condition(&namespace, "Ready", "False", "NoMatchingNodes: DaemonSet");
    patch_spec(&namespace, &json!({"tolerations": null, "workloads": null}));
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    wait_for_condition(&namespace, "Degraded", "False", "");
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
}

#[test]
fn absent_resource_is_created_only_with_the_spec_that_the_workloads_verify() {
    let namespace = create_test_namespace();
    grant_config_permissions(&namespace);
    namespace.prepare_installation(&Value::Null, &[build_daemon_set("agent")]);
    let sidecar = namespace.start_sidecar(FLAG);
    wait_for_condition(&namespace, "Ready", "True", "");
    patch_spec(&namespace, &json!({"tolerations": [build_no_schedule_toleration()]}));
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    let snapshot = namespace.get_rollout_snapshot("agent");
    // A workload whose update is deferred must also verify the last spec.
    patch_workload_config(&namespace, &json!({"priorityClassName": "missing-class"}));
    let spec = wait_for_condition(&namespace, "Ready", "False", "missing-class")["spec"].take();
    namespace.delete_object(KIND, "default");
    assert_eq!(wait_for_condition(&namespace, "Ready", "False", "missing-class")["spec"], spec);

    drop(sidecar);
    namespace.delete_object(KIND, "default");
    namespace.run_diff(FLAG).assert_exit_code(1).assert_output_contains("+++ rendered/AgentConfig/");
    assert_eq!(namespace.find_object(KIND, "default"), None);
    namespace.run_single_pass(FLAG).assert_exit_code(1).assert_output_contains("/default created");
    assert_eq!(wait_for_condition(&namespace, "Ready", "False", "missing-class")["spec"], spec);

    namespace.delete_object(KIND, "default");
    for recorded_spec in [json!("{}"), Value::Null] {
        namespace.merge_patch_object("ConfigMap", RECORD_NAME, json!({"data": {SPEC_KEY: recorded_spec}}));
        namespace.run_single_pass(FLAG).assert_exit_code(1).assert_output_contains("create it again");
        assert_eq!(namespace.find_object(KIND, "default"), None);
    }
    let sidecar = namespace.start_sidecar(FLAG);
    sidecar.wait_for_out_of_sync_count(1);
    let spec = json!({"spec": {"tolerations": [build_no_schedule_toleration()]}});
    namespace.create_object(&build_object(KIND, "default", spec));
    run_kubectl_wait(&namespace);
    assert_eq!(namespace.get_rollout_snapshot("agent"), snapshot);

    namespace.delete_object("Deployment", "deployer");
    sidecar.wait_for_log("superseded");
    namespace.wait_for_deletion("ConfigMap", RECORD_NAME);
    assert!(namespace.find_object(KIND, "default").is_some());
    namespace.assert_no_writes(|| namespace.delete_object(KIND, "default"));
}

#[test]
fn unreadable_resource_applies_nothing_and_only_the_newest_sidecar_writes_the_status() {
    let namespace = create_test_namespace();
    let [old, new] = [1, 2].map(build_versioned_release);
    let start_sidecar = |release: &Release, manifests: &[Value]| {
        namespace.write_objects("manifests.yaml", manifests);
        let flags = format!("--manifests manifests.yaml {FLAG}");
        namespace.build_sidecar_command(release, &flags).spawn_sidecar().wait_until_ready()
    };
    namespace.configure_release(&old, &Value::Null);
    namespace.create_object(&build_config_map("settings"));
    let config_map = merge_json(build_config_map("settings"), json!({"data": {"key": "updated"}}));
    let old_sidecar = start_sidecar(&old, &[build_daemon_set("agent"), config_map]);
    old_sidecar.wait_for_log("default cannot be read");
    let command_line = format!(
        "diff --deployment {} --manifests manifests.yaml --config-kind Unserved.config.example.com",
        old.deployment_name
    );
    let output = namespace.build_admin_command(&command_line).run_to_completion().assert_exit_code(1);
    output.assert_output_contains("does not serve this kind").assert_output_excludes("+++");
    let config_map = namespace.get_object("ConfigMap", "settings");
    assert_eq!(get_owner_names(&config_map), [&old.deployment_name]);
    assert_eq!(config_map["data"]["key"], "ours");
    assert_eq!(namespace.find_object("DaemonSet", "agent"), None);
    grant_config_permissions(&namespace);
    wait_for_condition(&namespace, "Ready", "True", "");

    let status_path = format!("{}/status", namespace.build_object_path(KIND, "default"));
    namespace.get_admin_client().merge_patch_object(&status_path, &json!({"status": {"pods": "9/9"}}));
    namespace.wait_for_object(KIND, "default", "has its status again", |resource| resource["status"]["pods"] == "1/1");

    namespace.begin_upgrade(&old, &new);
    let unpullable = merge_json(build_daemon_set("second"), build_image_patch(UNPULLABLE_IMAGE));
    let container = json!({"name": "main", "image": AGENT_IMAGE, "resources": {"requests": {"memory": "1Pi"}}});
    let oversized = merge_json(build_daemon_set("large"), build_pod_patch(json!({"containers": [container]})));
    let _new_sidecar = start_sidecar(&new, &[build_daemon_set("agent"), unpullable, oversized]);
    wait_for_condition(&namespace, "Degraded", "True", ": Unschedulable: ");
    wait_for_condition(&namespace, "Progressing", "True", "the kubelet has not started the pod");
    let pod_name = namespace.list_objects("Pod").iter().map(|pod| pod.get_name().to_owned()).max().unwrap();
    let container = json!({"name": "main", "state": {"waiting": {"reason": "ImagePullBackOff"}}});
    let pod_status_path = format!("{}/status", namespace.build_object_path("Pod", &pod_name));
    namespace
        .get_admin_client()
        .merge_patch_object(&pod_status_path, &json!({"status": {"containerStatuses": [container]}}));
    let expected = format!("pod {pod_name} on node {UNTAINTED_NODE}: container main: ImagePullBackOff");
    let resource = wait_for_condition(&namespace, "Degraded", "True", &expected);
    // The old sidecar would write a status that omits the second DaemonSet.
    patch_spec(&namespace, &json!({"values": {}}));
    let updated = wait_for_condition(&namespace, "Ready", "False", &expected);
    wait_for_quiet_period();
    assert_eq!(namespace.get_object(KIND, "default"), updated);
    let get_transition_time = |resource| &find_condition(resource, "Ready")["lastTransitionTime"];
    assert_eq!(get_transition_time(&updated), get_transition_time(&resource));
}

const CHART_TEMPLATE: &str = r#"
{{- if .Values.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata:
      labels: {app: agent}
      annotations:
        checksum/secret: {{ include (print $.Template.BasePath "/secret.yaml") . | sha256sum }}
    spec:
      containers:
      - name: main
        image: example.com/agent:1
        envFrom: [{secretRef: {name: credentials}}]
        args:
        - {{ .Values.site | quote }}
{{- end }}
"#;

/// Packages a chart whose only workload is conditional, with a required setting and a secret setting.
fn package_chart(namespace: &TestNamespace<'_>) -> Bundle {
    let secret_template = "apiVersion: v1\nkind: Secret\nmetadata: {name: credentials}\ndata:\n  TOKEN: {{ .Values.token | b64enc | quote }}";
    fs::create_dir_all(namespace.directory.join("chart/templates")).unwrap();
    for (name, text) in [
        ("Chart.yaml", "{apiVersion: v2, name: agent, version: 1.0.0}"),
        ("values.yaml", "{enabled: true, site: example, token: ''}"),
        ("templates/agent.yaml", CHART_TEMPLATE),
        ("templates/secret.yaml", secret_template),
    ] {
        fs::write(namespace.directory.join("chart").join(name), text).unwrap();
    }
    build_propagator_command(
        "package --chart chart --image example.com/sidecar:1 --version 1.0.0 --out bundle --deployment deployer \
         --config-kind ChartConfig.config.example.com --setting enabled --setting token --required-setting site",
    )
    .env("PATH", build_search_path(&["helm"]))
    .current_dir(&namespace.directory)
    .run_to_completion()
    .assert_exit_code(0);
    Bundle::from_directory(&namespace.directory.join("bundle"))
}

/// Builds a `diff` command with the arguments and the environment of `sidecar_command`.
fn build_diff_command(namespace: &TestNamespace<'_>, sidecar_command: &Command) -> Command {
    let mut command = namespace.build_command("diff");
    command.args(
        sidecar_command.get_args().skip(1).filter(|argument| !argument.to_string_lossy().starts_with("--listen")),
    );
    command.envs(sidecar_command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

#[test]
fn packaged_sidecar_applies_secret_values_without_exposing_them_or_losing_them() {
    const CHART_KIND: &str = "ChartConfig";
    let namespace =
        TestNamespace::new_without_permissions(ControlPlane::get_shared_instance(), "chart-config", "deployer");
    let bundle = package_chart(&namespace);
    let (release, mut command) = namespace.install_bundle(&bundle, "1.0.0", None);
    let mut diff_command = build_diff_command(&namespace, &command);
    namespace.create_csv(&release, bundle.get_flag_value("--cluster-owner"));
    namespace.configure_release(&release, &Value::Null);
    let wait_for_chart_condition =
        |condition_type, status, text| wait_for_kind_condition(&namespace, CHART_KIND, condition_type, status, text);
    let set_site =
        |site: Value| namespace.merge_patch_object(CHART_KIND, "default", json!({"spec": {"values": {"site": site}}}));
    let sidecar = command.spawn_sidecar().wait_until_ready();
    wait_for_chart_condition("Ready", "False", "InvalidConfig: nothing is applied: spec.values.site is required");
    set_site("eu".into());
    wait_for_chart_condition("Ready", "True", "");

    let patch_spec = |spec: Value| namespace.merge_patch_object(CHART_KIND, "default", json!({"spec": spec}));
    patch_spec(json!({"tolerations": [{"kye": "storage", "operator": "Exists"}]}));
    wait_for_chart_condition("Ready", "False", "spec.tolerations[0].kye is an unknown field");
    patch_spec(json!({"tolerations": null, "workloads": {"agent": {"image": "example.com/other:1"}}}));
    wait_for_chart_condition("Degraded", "True", "spec.workloads.agent.image is not applied");
    patch_spec(json!({"workloads": null}));

    let data = json!({"stringData": {"token": "first-token", "tokne": "first-token"}});
    namespace.create_object(&build_object("Secret", "agent-settings", data));
    wait_for_chart_condition("Degraded", "True", "key tokne is not applied");
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    let applied_data = namespace.get_object("Secret", "credentials")["data"].take();
    assert!(get_owner_names(&namespace.get_object("Secret", "credentials")).contains(&"deployer"));
    assert_eq!(applied_data, json!({"TOKEN": "Zmlyc3QtdG9rZW4="}));
    let snapshot = namespace.get_rollout_snapshot("agent");
    set_site(Value::Null);
    assert_eq!(wait_for_chart_condition("Ready", "False", "spec.values.site is required")["status"]["pods"], "1/1");
    set_site("eu".into());
    let resource = wait_for_chart_condition("Ready", "True", "");
    let mut output = format!("{resource}{:?}{}", namespace.list_events(), sidecar.get_log());
    output += &namespace.get_object("ConfigMap", RECORD_NAME).to_string();
    drop(sidecar);
    namespace.merge_patch_object("Secret", "agent-settings", json!({"stringData": {"token": "second-token"}}));
    output += &diff_command.run_to_completion().assert_output_contains("checksum/secret").get_combined_output();
    let daemon_set = namespace.get_object("DaemonSet", "agent");
    let checksum = daemon_set["spec"]["template"].get_annotation("checksum/secret").unwrap();
    for text in ["first-token", "second-token", "Zmlyc3QtdG9rZW4", checksum] {
        assert!(!output.contains(text), "{text} is in {output}");
    }

    // Later releases read these names.
    for key in ["toleration-propagator/spec-digest", "toleration-propagator/uses-settings-secret"] {
        assert!(daemon_set.get_annotation(key).is_some(), "{key} is not in {daemon_set}");
    }
    assert!(namespace.get_object("ConfigMap", RECORD_NAME)["data"]["uses-settings-secret"].is_string());

    // Only the annotations of the conditional DaemonSet show that a spec and a secret value were applied.
    for (kind, name) in [("Secret", "agent-settings"), (CHART_KIND, "default"), ("ConfigMap", RECORD_NAME)] {
        namespace.delete_object(kind, name);
    }
    let sidecar = command.spawn_sidecar().wait_until_ready();
    sidecar.wait_for_log("create it again");
    namespace.create_object(&build_object(CHART_KIND, "default", json!({"spec": resource["spec"]})));
    wait_for_chart_condition("Ready", "False", "agent-settings does not exist, but values from it were applied");
    assert_eq!(namespace.get_object("Secret", "credentials")["data"], applied_data);
    assert_eq!(namespace.get_rollout_snapshot("agent"), snapshot);
    namespace.create_object(&build_object("Secret", "agent-settings", json!({})));
    wait_for_chart_condition("Ready", "True", "");
    assert_eq!(namespace.get_object("Secret", "credentials")["data"]["TOKEN"].as_text(), "");
    namespace.assert_no_forbidden_requests("deployer");
}
