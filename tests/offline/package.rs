//! `package` and `check` on an existing bundle, including migration from a deployer script.

use std::{fs, path::Path};

use toleration_propagator::object::compute_sha256;

use crate::{harness::bundle::Bundle, package_fixtures::*};

const CSV_YAML: &str = "apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata: {name: x.v1}
spec:
  version: 1.0.0
  install:
    strategy: deployment
    spec:
      clusterPermissions:
      - serviceAccountName: deployer
        rules: [{apiGroups: [example.com], resources: [policies], verbs: [get]}]
      deployments:
      - name: webhook
        spec: {template: {spec: {containers: [{name: webhook, image: 'example.com/webhook:1'}]}}}
      - name: deployer
        spec:
          template:
            spec:
              serviceAccountName: deployer
              containers:
              - name: script
                image: example.com/tools:1
                env: [{name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}, {name: UNUSED, value: x}]
                volumeMounts: [{name: files, mountPath: /files}, {name: settings, mountPath: /settings}]
              volumes: [{name: files, configMap: {name: files}}, {name: settings, configMap: {name: settings}}]
  displayName: Last
";

const DAEMON_SET_YAML: &str = "apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
  namespace: $NAMESPACE
  labels: {app: nginx}
  ownerReferences: [{kind: Deployment, name: deployer, uid: $OWNER_UID}]
spec:
  selector: {matchLabels: {app: nginx}}
  template:
    metadata: {annotations: {image: 'example.com/agent:1', copy: 'example.com/agent:1'}}
    spec: {containers: [{name: agent, image: 'example.com/agent:1'}, {name: nginx, image: nginx}]}
";

const OTHER_OBJECTS_YAML: &str = "# stays as written
{apiVersion: example.com/v1, kind: Policy, metadata: {name: policy}}
---
{apiVersion: v1, kind: Secret, metadata: {name: token}}
---
{apiVersion: v1, kind: Service, metadata: {name: agent}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: agent}, roleRef: {kind: ClusterRole, name: view}}
";

const PACKAGE_COMMAND: &str = "package --bundle in --image example.com/sidecar:1";

/// Writes a bundle to `in/` with two Deployments, two ConfigMaps, a deployer script, images referenced by tag, and no
/// CSV annotations.
fn create_script_bundle() -> TestDirectory {
    let build_config_map = |name: &str, data: Value| {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}).to_string()
    };
    let directory = TestDirectory::new();
    directory
        .write_file("in/manifests/x.csv.yml", CSV_YAML)
        .write_file(
            "in/manifests/files.yml",
            build_config_map(
                "files",
                json!({"agent.yml": DAEMON_SET_YAML, "others.yaml": OTHER_OBJECTS_YAML, "deploy.sh": "true"}),
            ),
        )
        .write_file("in/manifests/settings.yaml", build_config_map("settings", json!({"config.yaml": "level: 1"})))
        .write_file(
            "in/metadata/annotations.yaml",
            "annotations: {operators.operatorframework.io.bundle.package.v1: x}",
        );
    directory
}

fn create_packaged_bundle() -> TestDirectory {
    let directory = create_script_bundle();
    directory
        .run_command(&format!(
            "{PACKAGE_COMMAND} --out out --replace-container script --deployer-toleration :NoSchedule -- --alias control-plane"
        ))
        .assert_exit_code(0);
    directory
}

#[test]
fn adds_sidecar_to_script_based_bundle_and_retains_other_content() {
    let directory = create_packaged_bundle();
    directory.run_command("check out").assert_exit_code(0);
    assert_eq!(
        read_directory_files(&directory.resolve_path("in")),
        read_directory_files(&create_script_bundle().resolve_path("in"))
    );
    let bundle = Bundle::from_directory(&directory.resolve_path("out"));
    let csv = bundle.get_single_object("ClusterServiceVersion");
    assert_eq!(
        csv["spec"].iter_fields().map(|(key, _)| key.as_str()).collect::<Vec<_>>(),
        ["version", "install", "displayName", "relatedImages"]
    );
    assert_eq!(
        bundle.get_install_spec()["deployments"][0],
        parse_yaml(CSV_YAML)["spec"]["install"]["spec"]["deployments"][0]
    );
    assert_eq!(
        bundle.get_deployment()["spec"]["template"]["spec"]["tolerations"],
        parse_yaml("[{operator: Exists, effect: NoSchedule}]")
    );
    for argument in [
        "--deployment=deployer",
        "--var=NAMESPACE",
        "--alias=control-plane",
        "--ignore-toleration=:NoSchedule",
        "--prune",
    ] {
        assert!(bundle.get_sidecar_container()["args"].as_items().contains(&argument.into()), "{argument}");
    }
    let env = "[{name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}},
        {name: RELATED_IMAGE_AGENT, value: 'example.com/agent:1'}, {name: RELATED_IMAGE_NGINX, value: nginx}]";
    assert_eq!(bundle.get_sidecar_container()["env"], parse_yaml(env));

    let config_maps: Vec<_> = bundle.0.iter().filter(|object| object.get_kind() == "ConfigMap").collect();
    assert_eq!(
        (config_maps.len(), config_maps[0].get_name(), &config_maps[1]["immutable"]),
        (2, "settings", &json!(true))
    );
    assert_eq!(config_maps[1]["data"]["others.yaml"], OTHER_OBJECTS_YAML);
    let agent = parse_yaml(config_maps[1]["data"]["agent.yml"].as_text());
    assert_eq!((agent.get_label("app"), agent.get_metadata("ownerReferences")), (Some("nginx"), &Value::Null));
    assert_eq!(agent["spec"]["template"].get_annotation("copy"), Some("${RELATED_IMAGE_AGENT}"));
    assert_eq!(
        agent["spec"]["template"]["spec"]["containers"][1],
        parse_yaml("{name: nginx, image: '${RELATED_IMAGE_NGINX}'}")
    );
}

#[test]
fn packaging_is_deterministic_and_idempotent() {
    let directory = create_packaged_bundle();
    assert_eq!(
        read_directory_files(&directory.resolve_path("out")),
        read_directory_files(&create_packaged_bundle().resolve_path("out"))
    );
    for flags in ["", "--replace-container script --deployer-toleration :NoSchedule -- --alias control-plane"] {
        directory
            .run_command(&format!("package --bundle out --image example.com/sidecar:1 --out again {flags}"))
            .assert_exit_code(0)
            .assert_output_contains("changed nothing");
        assert_eq!(
            read_directory_files(&directory.resolve_path("again")),
            read_directory_files(&directory.resolve_path("out"))
        );
    }
}

#[test]
fn repackaging_removes_stale_manifests_and_images() {
    let directory = create_packaged_bundle();
    directory.write_file("next/agent.yaml", DAEMON_SET_YAML.replace("agent:1", "agent:2"));
    directory
        .run_command("package --bundle out --image example.com/sidecar:2 --manifests next --out next-out")
        .assert_exit_code(0);
    directory.run_command("check next-out").assert_exit_code(0);
    let bundle_text = format!("{:?}", read_directory_files(&directory.resolve_path("next-out")));
    assert!(
        !["agent:1", "sidecar:1", "AGENT_2", "stays as written"]
            .iter()
            .any(|stale_text| bundle_text.contains(stale_text)),
        "{bundle_text}"
    );
}

#[test]
fn each_generated_rule_is_minimal_and_is_reported_when_removed() {
    let directory = create_packaged_bundle();
    let csv = Bundle::from_directory(&directory.resolve_path("out")).get_single_object("ClusterServiceVersion").clone();
    let mut generated_rule_count = 0;
    for (permissions_key, input_rule_count) in [("permissions", 0), ("clusterPermissions", 1)] {
        for (index, rule) in csv["spec"]["install"]["spec"][permissions_key][0]["rules"]
            .as_items()
            .iter()
            .enumerate()
            .skip(input_rule_count)
        {
            let is_list_or_watch_only = rule["verbs"].as_items().iter().all(|verb| verb == "list" || verb == "watch");
            let requires_resource_names = rule["resources"][0] == "secrets"
                || (permissions_key == "clusterPermissions" && !is_list_or_watch_only);
            assert!(
                !rule.to_string().contains('*') && (rule["resourceNames"].is_array() || !requires_resource_names),
                "{rule}"
            );
            let mut csv_without_rule = csv.clone();
            csv_without_rule["spec"]["install"]["spec"][permissions_key][0]["rules"]
                .as_array_mut()
                .unwrap()
                .remove(index);
            let output = directory
                .write_file("out/manifests/x.csv.yml", csv_without_rule.to_string())
                .run_command("check out")
                .assert_exit_code(1)
                .assert_output_contains("1 problem found");
            output
                .assert_output_contains(&format!("resources: [{}]", rule["resources"][0].as_text()))
                .assert_output_contains(rule["verbs"][0].as_text())
                .assert_output_contains(permissions_key);
            generated_rule_count += 1;
        }
    }
    assert_eq!(generated_rule_count, 20);
}

#[test]
fn an_existing_apply_script_requires_replace_container_or_keep_container() {
    let directory = create_script_bundle();
    directory
        .run_command(&format!("{PACKAGE_COMMAND} --out out"))
        .assert_exit_code(2)
        .assert_output_contains("--replace-container script");
    directory.run_command(&format!("{PACKAGE_COMMAND} --out out --keep-container")).assert_exit_code(0);
    directory.run_command("check out").assert_exit_code(0).assert_output_contains("was retained by --keep-container");
    directory
        .run_command("package --bundle out --image example.com/sidecar:1 --out out")
        .assert_exit_code(0)
        .assert_output_contains("changed nothing");
    directory.replace_in_output_file("configmap", "kept-containers: script", "kept-containers: other");
    directory.run_command("check out").assert_exit_code(1).assert_output_contains("conflicting appliers");
}

#[test]
fn variables_of_a_replaced_script_are_declared_or_reported() {
    let directory = create_script_bundle();
    let arguments = format!("{PACKAGE_COMMAND} --out out --force --replace-container script --manifests m");
    let daemon_set = DAEMON_SET_YAML.replace(
        "spec: {containers",
        "spec: {priority: $UNUSED, hostname: 'on-$HOST', subdomain: 'in-$OTHER', containers",
    );
    directory
        .write_file("m/agent.yaml", format!("---\n{daemon_set}---\n{}", build_custom_object("{}")))
        .write_file("m/deploy.sh", "HOST=$(hostname)\nexport HOST\n");
    directory.write_file("in/manifests/x.csv.yml", CSV_YAML.replace("value: x", "value: '5'"));
    directory.run_command(&arguments).assert_exit_code(2).assert_output_contains("deploy.sh sets the variable HOST");
    directory
        .run_command(&format!("{arguments} -- --var HOST=a"))
        .assert_exit_code(2)
        .assert_output_contains("m/agent.yaml:15: Thing x");
    directory
        .write_file("m/agent.yaml", daemon_set)
        .run_command(&format!("{arguments} -- --var HOST=a"))
        .assert_exit_code(0)
        .assert_output_contains("--json-var UNUSED")
        .assert_output_contains("$OTHER is undeclared and is not substituted");
    for kind in ["Secret", "ClusterRole"] {
        directory
            .run_command(&format!("{arguments} -- --var HOST=a --prune-kind {kind}"))
            .assert_exit_code(2)
            .assert_output_contains(kind);
    }
}

#[test]
fn a_custom_kind_requires_an_explicit_plural() {
    let directory = create_script_bundle();
    let arguments = format!("{PACKAGE_COMMAND} --out out --replace-container script --manifests m.yaml");
    directory
        .write_file("m.yaml", build_custom_object("{}"))
        .run_command(&arguments)
        .assert_exit_code(2)
        .assert_output_contains("--kind Thing.example.com=PLURAL:namespaced");
    directory
        .run_command(&format!("{arguments} --kind Thing.example.com=stuff:namespaced"))
        .assert_exit_code(0)
        .assert_output_contains("added to permissions: {apiGroups: [example.com], resources: [stuff]");
    directory.run_command("check out").assert_exit_code(0);
}

#[test]
fn a_failed_run_leaves_no_output_and_overwrites_nothing() {
    let directory = create_packaged_bundle();
    let arguments = format!("{PACKAGE_COMMAND} --replace-container script");
    directory
        .write_file("bad.yaml", build_custom_object("$UNDECLARED"))
        .run_command(&format!("{arguments} --manifests bad.yaml --out new"))
        .assert_exit_code(2)
        .assert_output_contains("bad.yaml");
    directory
        .run_command(&format!("{arguments} --out new -- --nonsense"))
        .assert_exit_code(2)
        .assert_output_contains("--nonsense");
    directory.run_command(&format!("{arguments} --out new -- --once")).assert_exit_code(2);
    directory
        .run_command(&format!("{arguments} --out in --force"))
        .assert_exit_code(2)
        .assert_output_contains("never changed");
    directory.run_command(&format!("{arguments} --out in/sub")).assert_exit_code(2);
    directory.run_command(&format!("{arguments} --out out")).assert_exit_code(2).assert_output_contains("--force");
    directory
        .write_file("notes/todo", "mine")
        .run_command(&format!("{arguments} --out notes --force"))
        .assert_exit_code(2);
    let mut entries: Vec<_> =
        fs::read_dir(directory.resolve_path("")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    entries.sort();
    assert_eq!(entries, ["bad.yaml", "in", "notes", "out"]);
    directory.run_command(&format!("{arguments} --out out --force")).assert_exit_code(0);
}

#[test]
fn check_reports_each_finding_with_a_file_and_a_fix() {
    type BundleMutation<'a> = &'a dyn Fn(&TestDirectory);
    let generate_hex_data =
        |byte_count: usize| (0..byte_count / 64).map(|index| compute_sha256(index.to_string())).collect::<String>();
    let build_large_config_map = |name: &str, byte_count| {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"a": generate_hex_data(byte_count)}})
            .to_string()
    };
    let cases: [(BundleMutation<'_>, &str); 6] = [
        (&|directory| _ = directory.replace_in_output_file("configmap", "app: nginx", "app: edited"), "stale digest"),
        (
            &|directory| _ = directory.replace_in_output_file("configmap", "app: nginx", "app: $UNDECLARED"),
            "do not render",
        ),
        (
            &|directory| _ = directory.replace_in_output_file("csv", "name: RELATED_IMAGE_AGENT", "name: OTHER"),
            "RELATED_IMAGE_AGENT has no value",
        ),
        (
            &|directory| _ = directory.write_file("out/manifests/ds.yaml", DAEMON_SET_YAML),
            "manifests/ds.yaml: OLM rejects",
        ),
        (
            &|directory| _ = directory.write_file("out/manifests/big.yaml", build_large_config_map("big", 1_100_000)),
            "manifests/big.yaml: the ConfigMap contains",
        ),
        (
            &|directory| {
                _ = directory
                    .write_file("out/manifests/a.yaml", build_large_config_map("a", 800_000))
                    .write_file("out/manifests/b.yaml", build_large_config_map("b", 800_000));
            },
            "after OLM's gzip and base64 encoding",
        ),
    ];
    for (mutate_bundle, expected_message) in cases {
        let directory = create_packaged_bundle();
        mutate_bundle(&directory);
        directory
            .run_command("check out")
            .assert_exit_code(1)
            .assert_output_contains(expected_message)
            .assert_output_contains("fix: ");
    }
    create_script_bundle().run_command("check in").assert_exit_code(1).assert_output_contains("run package");
    create_script_bundle().run_command("check nowhere").assert_exit_code(2);
    let output = create_packaged_bundle()
        .run_command("check out --certified")
        .assert_exit_code(1)
        .assert_output_contains("example.com/agent:1 has no digest")
        .assert_output_contains("example.com/webhook:1 is not in relatedImages");
    output
        .assert_output_contains("features.operators.openshift.io/token-auth-gcp")
        .assert_output_contains("metadata/annotations.yaml: the required annotation com.redhat.openshift.versions");
}

#[test]
fn the_documented_script_migration_produces_an_upgrade() {
    let script = include_str!("../../docs/migrating.md").split("```").nth(1).unwrap().replace("\\\n", "");
    let substitutions = [
        ("old-bundle", "in"),
        ("\"$IMAGE\"", "example.com/sidecar:1"),
        ("\"$VERSION\"", "1.1.0"),
        ("deployer", "script"),
    ];
    let script = substitutions.iter().fold(script, |text, (from, to)| text.replace(from, to));
    let directory = create_script_bundle();
    for line in script.lines().filter_map(|line| line.strip_prefix("toleration-propagator ")) {
        directory.run_command(line).assert_exit_code(0);
    }
    assert_eq!(directory.read_bundle("new-bundle").get_csv()["spec"]["replaces"], "x.v1");
}

#[test]
fn comparison_with_the_previous_release_reports_immutable_changes_and_removed_objects() {
    let directory = create_packaged_bundle();
    let changed_selector_yaml = DAEMON_SET_YAML.replace("matchLabels: {app: nginx}", "matchLabels: {app: next}");
    let arguments =
        format!("{PACKAGE_COMMAND} --replace-container script --manifests m.yaml --version 2.0.0 --out next --force");
    for previous in ["in", "out"] {
        directory
            .write_file("m.yaml", &changed_selector_yaml)
            .run_command(&format!("{arguments} --previous {previous}"))
            .assert_exit_code(0)
            .assert_output_contains("--prune-kind Service:")
            .assert_output_contains("resources: [services], verbs: [delete, get, list, patch]")
            .assert_output_contains("--prune-object ClusterRoleBinding.rbac.authorization.k8s.io/agent:");
        let output = directory
            .run_command(&format!("check next --previous {previous}"))
            .assert_exit_code(1)
            .assert_output_contains("DaemonSet agent")
            .assert_output_contains("spec.selector");
        output
            .assert_output_contains("dropped Service agent: it will be pruned")
            .assert_output_contains("dropped Secret token: it is retained");
    }
    // Users can skip a release, so later bundles must retain the prune flags and the cluster owner ClusterRole.
    directory
        .run_command(&format!(
            "{PACKAGE_COMMAND} --replace-container script --manifests m.yaml --out later --previous next"
        ))
        .assert_exit_code(0)
        .assert_output_contains("--prune-kind Service:")
        .assert_output_contains(
            "resources: [clusterrolebindings], resourceNames: [agent], verbs: [delete, get, list, patch]",
        )
        .assert_output_contains("added the empty ClusterRole toleration-propagator-x");
    directory
        .write_file(
            "m.yaml",
            changed_selector_yaml
                .replace("  labels:", "  annotations: {toleration-propagator/replace: 'true'}\n  labels:"),
        )
        .run_command(&arguments)
        .assert_exit_code(0);
    directory
        .run_command("check next --previous out --ignore cluster-owner --ignore upgrade-edge")
        .assert_exit_code(0)
        .assert_output_contains("will be replaced")
        .assert_output_contains("it is not pruned");
}

#[test]
fn the_example_bundle_is_up_to_date() {
    let (directory, repository_root) = (TestDirectory::new(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let arguments = "package --bundle examples/node-agent/bundle --manifests examples/node-agent/manifests --image example.com/toleration-propagator:0.3.0 --out";
    directory
        .build_command(arguments)
        .arg(directory.resolve_path("out"))
        .current_dir(repository_root)
        .run_to_completion()
        .assert_exit_code(0);
    assert!(
        read_directory_files(&directory.resolve_path("out")) == read_directory_files(&repository_root.join("bundle")),
        "run: cargo run -- {arguments} bundle --force"
    );
    directory.run_command("check out").assert_exit_code(0);
}

#[test]
fn completions_include_subcommands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        TestDirectory::new()
            .run_command(&format!("completions {shell}"))
            .assert_exit_code(0)
            .assert_output_contains("tolerate")
            .assert_output_contains("manifests-sha256");
    }
}
