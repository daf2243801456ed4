//! The config resource in `package`, `check` and `render`.

use crate::{harness::bundle::EXAMPLE_SOURCE_PATH, package_fixtures::*};

const CRD_NAME: &str = "agentconfigs.agent.toleration-propagator";
const CRD_FILE: &str = "manifests/agentconfigs.agent.toleration-propagator.customresourcedefinition.yaml";

fn list_examples(directory: &TestDirectory, bundle_name: &str) -> Value {
    serde_json::from_str(directory.read_bundle(bundle_name).get_csv().get_annotation("alm-examples").unwrap()).unwrap()
}

#[test]
fn a_generated_bundle_has_a_config_resource_with_permissions_by_name() {
    let directory = TestDirectory::new();
    directory.package_manifests(&build_daemon_set_yaml("", ""), "");
    let bundle = directory.read_bundle("out");
    assert_eq!(bundle.get_flag_value("--config-kind"), Some("AgentConfig.agent.toleration-propagator"));
    let crd = bundle.find_config_crd().unwrap();
    assert!(crd.to_string().contains("Workloads: agent (containers: main)."), "{crd}");
    let mut rules = bundle.get_single_object("Role")["rules"].as_items().to_vec();
    rules.retain(|rule| rule["apiGroups"][0] == "agent.toleration-propagator" || rule["resources"][0] == "secrets");
    let expected_rules = parse_yaml(
        "
        - {apiGroups: [agent.toleration-propagator], resources: [agentconfigs], resourceNames: [default],
           verbs: [create, get, list, patch, watch]}
        - {apiGroups: [agent.toleration-propagator], resources: [agentconfigs/status], resourceNames: [default],
           verbs: [patch]}",
    );
    assert_eq!(json!(rules), expected_rules);
    let expected_example = json!({"apiVersion": "agent.toleration-propagator/v1alpha1", "kind": "AgentConfig",
        "metadata": {"name": "default"}, "spec": {}});
    assert_eq!(list_examples(&directory, "out"), json!([expected_example]));
    directory.run_package("--bundle out --out again").assert_exit_code(0).assert_output_contains("changed nothing");

    directory.replace_in_output_file(".role.yaml", "agentconfigs/status", "other");
    directory.replace_in_output_file(CRD_NAME, "scope: Namespaced", "scope: Cluster");
    assert_eq!(directory.list_finding_ids("out"), ["config-crd", "rbac"]);
    std::fs::remove_file(directory.resolve_path(&format!("again/{CRD_FILE}"))).unwrap();
    assert_eq!(directory.list_finding_ids("again"), ["config-crd", "crd-missing"]);
}

#[test]
fn an_authors_bundle_gets_a_config_resource_by_flag_and_keeps_it_in_later_releases() {
    let directory = TestDirectory::new();
    directory.write_file("m.yaml", build_daemon_set_yaml("", ""));
    let package_release = |version: &str, output_directory: &str, flags: &str| {
        directory.run_package(&format!(
            "--bundle {EXAMPLE_SOURCE_PATH} --manifests m.yaml --version {version} --out {output_directory} {flags}"
        ))
    };
    let get_config_kind = |name: &str| directory.read_bundle(name).get_flag_value("--config-kind").map(str::to_owned);
    package_release("2.0.0", "without", "").assert_exit_code(0);
    assert_eq!(get_config_kind("without"), None);

    let flags = r#"--config-kind Agent.example.com --annotation alm-examples=[{"kind":"Own"}]"#;
    package_release("1.0.0", "first", flags).assert_exit_code(0);
    let examples = list_examples(&directory, "first");
    assert_eq!(Vec::from_iter(examples.as_items().iter().map(Json::get_kind)), ["Own", "Agent"]);
    package_release("2.0.0", "second", "--previous first").assert_exit_code(0);
    assert_eq!(get_config_kind("second").as_deref(), Some("Agent.example.com"));
    directory.run_command("check second --previous first").assert_exit_code(0);

    package_release("2.0.0", "renamed", "--previous first --config-kind Other.example.com")
        .assert_exit_code(2)
        .assert_output_contains("--previous has Agent.example.com");
    package_release("2.0.0", "renamed", "--config-kind Other.example.com").assert_exit_code(0);
    for name in ["without", "renamed"] {
        assert_eq!(
            directory.list_finding_ids(&format!("{name} --previous first --ignore upgrade-edge")),
            ["config-kind"]
        );
    }
}

#[test]
fn previous_keeps_the_earlier_schema_and_check_finds_a_schema_that_does_not() {
    let directory = TestDirectory::new();
    directory.package_manifests(&build_daemon_set_yaml("", ""), "");
    let mut crd = directory.read_bundle("out").find_config_crd().unwrap().clone();
    let spec_schema = crd.pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/spec").unwrap();
    spec_schema["properties"]["values"]["properties"] = json!({"level": {"type": "string", "enum": ["info"]}});
    directory.write_file(&format!("out/{CRD_FILE}"), crd.to_string());

    let flags = "--manifests m.yaml --name agent --version 2.0.0";
    directory.run_package(&format!("{flags} --out unrelated")).assert_exit_code(0);
    assert_eq!(directory.list_finding_ids("unrelated --previous out --ignore upgrade-edge"), ["config-schema"]);
    directory.run_package(&format!("{flags} --out next --previous out")).assert_exit_code(0);
    directory.run_command("check next --previous out").assert_exit_code(0);
    assert_eq!(list_examples(&directory, "next").as_items().len(), 1);
    directory.run_package("--bundle next --out again").assert_exit_code(0).assert_output_contains("changed nothing");
}

#[test]
fn a_config_kind_that_cannot_be_installed_is_rejected() {
    let spec =
        "spec: {group: example.com, scope: Namespaced, names: {kind: Widget, plural: gadgets}, versions: [{name: v1}]}";
    let crd =
        build_object_yaml("apiextensions.k8s.io/v1", "CustomResourceDefinition", "name: gadgets.example.com", spec);
    let directory = TestDirectory::new();
    directory.write_file("m.yaml", build_daemon_set_yaml("", "") + &crd);
    for (flags, expected_message) in [
        ("--config-kind Widget.example.com", "conflicts with the existing CRD gadgets.example.com"),
        ("--config-kind Gadget.example.com", "conflicts with the existing CRD gadgets.example.com"),
        ("--config-kind Agent.agent.k8s.io", "reserves the group"),
        ("--config-kind Agent.kubernetes.io", "reserves the group"),
        ("--config-kind Agent.config.openshift.io", "belongs to OpenShift"),
        ("--config-kind Agent", "expected KIND.GROUP"),
        ("-- --config-kind Agent.example.com", "move it before --"),
    ] {
        directory
            .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out out {flags}"))
            .assert_exit_code(2)
            .assert_output_contains(expected_message);
    }
}

const CONFIG_YAML: &str = "
apiVersion: v1
kind: List
items:
- apiVersion: agent.toleration-propagator/v1alpha1
  kind: AgentConfig
  metadata: {name: default, namespace: saved, resourceVersion: '7'}
  spec:
    tolerations: [{key: a, operator: Exists}]
    workloads:
      agent: {priorityClassName: high}
      agnet: {}
  status: {pods: 1/1}
";

#[test]
fn render_applies_a_saved_config_with_the_flags_and_env_of_the_bundles_sidecar() {
    let directory = TestDirectory::new();
    let manifest = build_daemon_set_yaml("", "args: ['${LEVEL}', '${DEPLOYER_NAMESPACE}']");
    directory.package_manifests(&manifest, "--env LEVEL=info --deployer-toleration own -- --alias a=b");
    directory.write_file("config.yaml", CONFIG_YAML.replace('\n', "\r\n"));
    directory.write_file("s.yaml", "{kind: Subscription, spec: {config: {env: [{name: LEVEL, value: debug}]}}}");
    let render_pod_spec = |flags: &str| {
        let output = directory.run_command(&format!("render -o json {flags}")).assert_exit_code(0);
        output.parse_json()["items"][0]["spec"]["template"]["spec"].take()
    };
    for (flags, expected_arguments, expected_keys) in [
        ("--bundle out", ["info", "default"], &[][..]),
        ("--bundle out --config config.yaml", ["info", "saved"], &["a", "b"]),
        (
            "--bundle out --config config.yaml -n other --subscription s.yaml --toleration t",
            ["debug", "other"],
            &["t", "a", "b"],
        ),
        ("--manifests m.yaml --var LEVEL=warn --config config.yaml", ["warn", "saved"], &["a"]),
    ] {
        let spec = render_pod_spec(flags);
        assert_eq!(spec["containers"][0]["args"], json!(expected_arguments), "{flags}");
        let keys: Vec<&str> = spec["tolerations"].as_items().iter().map(|entry| entry["key"].as_text()).collect();
        assert_eq!(keys, expected_keys, "{flags}");
        assert_eq!(spec["priorityClassName"] == "high", flags.contains("--config"), "{flags}");
    }
    directory
        .run_command("render --bundle out --config config.yaml")
        .assert_output_contains("spec.workloads.agnet is not applied: the valid workloads are agent");

    for (from, to, expected_message) in [
        ("kind: AgentConfig", "kind: OtherConfig", "expected the kind AgentConfig"),
        ("operator: Exists", "operator: exists", "spec.tolerations[0].operator is \"exists\""),
        (
            "priorityClassName: high",
            "containers: {main: {resources: {limits: {memory: 2 gigs}}}}",
            "limits.memory must be a quantity",
        ),
        ("name: default", "name: mine", "reads only the name default"),
        ("priorityClassName: high", "priorityClassName: 1", "spec.workloads.agent.priorityClassName must be a string"),
    ] {
        directory.write_file("invalid.yaml", CONFIG_YAML.replace(from, to));
        directory
            .run_command("render --bundle out --config invalid.yaml")
            .assert_exit_code(2)
            .assert_output_contains(expected_message);
    }
    directory
        .run_command("render --bundle out --var LEVEL=warn")
        .assert_exit_code(2)
        .assert_output_contains("cannot be used with");
    directory
        .run_command(&format!("render --bundle {EXAMPLE_SOURCE_PATH}"))
        .assert_exit_code(2)
        .assert_output_contains("has no sidecar");
    directory.replace_in_output_file(".configmap.yaml", "name: main", "name: edited");
    directory
        .run_command("render --bundle out")
        .assert_exit_code(2)
        .assert_output_contains("differ from the packaged manifests");
}

#[test]
fn a_secret_setting_is_read_from_one_secret_and_cannot_move_to_the_resource_unnoticed() {
    let directory = TestDirectory::new();
    directory.write_file("chart/Chart.yaml", "{apiVersion: v2, name: agent, version: 1.0.0}");
    directory.write_file("chart/values.yaml", "token: ''");
    let package_release = |kind: &str, field: &str, flags: &str| {
        let body = format!("{field}:\n  token: {{{{ .Values.token | quote }}}}");
        directory.write_file("chart/templates/a.yaml", build_object_yaml("v1", kind, "name: token", &body));
        directory.run_package(&format!("--chart chart --setting token {flags}")).assert_exit_code(0);
    };
    package_release("Secret", "stringData", "--out out");
    let expected_rule = parse_yaml(
        "{apiGroups: [''], resources: [secrets], resourceNames: [agent-settings], verbs: [get, list, watch]}",
    );
    assert!(directory.read_bundle("out").get_single_object("Role")["rules"].as_items().contains(&expected_rule));
    let secret = build_object_yaml("v1", "Secret", "name: agent-settings", "data: {token: YWJj, other: ''}");
    directory.write_file("config.yaml", format!("{CONFIG_YAML}{secret}"));
    directory
        .run_command("render --bundle out --config config.yaml")
        .assert_exit_code(0)
        .assert_output_contains("token: abc")
        .assert_output_contains("the Secret's key other is not applied");

    package_release("ConfigMap", "data", "--out next --version 2.0.0");
    assert_eq!(directory.list_finding_ids("next --previous out --ignore upgrade-edge"), ["moved-setting"]);
}
