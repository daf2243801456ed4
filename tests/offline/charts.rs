//! `package --chart` and `package --kustomize`, with the real helm and kubectl binaries.

use crate::{
    harness::{program::build_isolated_command, tools::ensure_tool},
    package_fixtures::*,
};

#[test]
fn package_generates_a_complete_bundle_from_a_chart_directory_or_archive() {
    let directory = TestDirectory::with_chart();
    directory
        .write_file("chart/icon.svg", "<svg/>")
        .write_file("chart/Chart.yaml", directory.read_file("chart/Chart.yaml") + "icon: file://icon.svg\n");
    directory
        .run_package("--chart chart --out out")
        .assert_exit_code(0)
        .assert_output_contains("omitted the pre-delete hook Job log-agent-uninstall")
        .assert_output_contains("granted the SCC hostmount-anyuid to the ServiceAccount log-agent")
        .assert_output_contains("Pod Security level privileged");
    assert_eq!(directory.list_finding_ids("out --certified"), ["image-not-pinned"]);
    directory.run_yamllint("out").assert_exit_code(0);

    let bundle = directory.read_bundle("out");
    let (csv, spec) = (bundle.get_csv(), &bundle.get_csv()["spec"]);
    assert_eq!((csv.get_name(), bundle.get_deployment()["name"].as_text()), ("log-agent.v1.0.0", "log-agent-deployer"));
    assert_eq!(spec["description"], "Reads each node's logs, and sends them to a collector.");
    assert_eq!(spec["links"], parse_yaml("[{name: Home, url: 'https://example.com/log-agent'}]"));
    assert_eq!(spec["icon"], parse_yaml("[{base64data: PHN2Zy8+, mediatype: image/svg+xml}]"));
    assert!(spec["installModes"].as_items().contains(&parse_yaml("{type: AllNamespaces, supported: true}")));
    assert!(
        bundle.get_install_spec()["permissions"].is_null()
            && bundle.get_single_object("Role").to_string().contains("daemonsets")
    );
    assert_eq!(spec["customresourcedefinitions"]["owned"][0]["name"], bundle.list_input_crds()[0].get_name());
    assert!(
        !bundle.parse_manifests().iter().any(|object| ["Job", "CustomResourceDefinition"].contains(&object.get_kind()))
    );
    assert_eq!(
        bundle.get_first_container("log-agent")["args"][1],
        "--send-to=log-agent-collector.${DEPLOYER_NAMESPACE}.svc:24224"
    );
    assert_eq!(
        bundle.get_first_container("log-agent-collector")["args"][0],
        "--archiver-image=${RELATED_IMAGE_LOG_ARCHIVER}"
    );

    build_isolated_command(ensure_tool("helm"))
        .args(["package", "chart"])
        .current_dir(directory.resolve_path(""))
        .run_to_completion()
        .assert_exit_code(0);
    directory.run_package("--chart log-agent-1.0.0.tgz --icon chart/icon.svg --out packed").assert_exit_code(0);
    assert_eq!(directory.read_files("packed"), directory.read_files("out"));
    directory.run_package("--bundle out --out again").assert_exit_code(0).assert_output_contains("changed nothing");
}

#[test]
fn values_and_variables_are_passed_to_the_chart_verbatim() {
    let directory = TestDirectory::with_chart();
    let env = "env: [{name: A, value: $HOME}, {name: B, value: 'x $RELATED_IMAGE_OWN'}], name: first, name: main";
    directory
        .write_file("chart/templates/more.yaml", build_daemon_set_yaml("", env))
        .write_file("mine.yaml", "agent: {tag: 2.0.0}");
    let flags = "--values mine.yaml --set level=$LEVEL --env LEVEL=info --env WORD=a$$b --name other --version v2.0.0+Build -- --var P=pa$$word";
    directory.run_package(&format!("--chart chart --out out {flags}")).assert_exit_code(0);
    directory.run_command("check out").assert_exit_code(0);
    let bundle = directory.read_bundle("out");
    assert_eq!(
        (bundle.get_csv().get_name(), bundle.get_csv()["spec"]["version"].as_text()),
        ("other.v2.0.0-build", "2.0.0+Build")
    );
    assert_eq!(bundle.get_first_container("other")["args"][0], "--level=$LEVEL");
    assert_eq!(
        bundle.get_first_container("agent")["env"],
        parse_yaml("[{name: A, value: $$HOME}, {name: B, value: 'x $$RELATED_IMAGE_OWN'}]")
    );
    // The kubelet unescapes `$$` to `$` in `env` and `args`.
    let sidecar = bundle.get_sidecar_container();
    assert_eq!(sidecar["env"].find_named_item("WORD").unwrap()["value"], "a$$$$b");
    assert_eq!(sidecar["env"].find_named_item("RELATED_IMAGE_AGENT").unwrap()["value"], "example.com/log-agent:2.0.0");
    assert!(
        ["--var=P=pa$$$$word", "--var=LEVEL"]
            .iter()
            .all(|argument| sidecar["args"].as_items().contains(&json!(argument)))
    );
    directory
        .run_package("--bundle out --out again -- --var P=pa$$word")
        .assert_exit_code(0)
        .assert_output_contains("changed nothing");
}

#[test]
fn an_undeclared_variable_in_a_set_value_produces_a_note() {
    let value_flags = "--set level=$LEVEL,a=$lower,b=$DEPLOYER_NAMESPACE --set-string c=${OWN} --env OWN=x";
    let output =
        TestDirectory::with_chart().run_package(&format!("--chart chart --out out {value_flags}")).assert_exit_code(0);
    assert_eq!(
        output
            .assert_output_contains("$LEVEL in a --set value is not substituted")
            .get_combined_output()
            .matches("--set value")
            .count(),
        1
    );
}

#[test]
fn a_nondeterministic_chart_is_rejected_with_the_field_path() {
    let directory = TestDirectory::with_chart();
    let build_config_map = |metadata: &str, value: &str| {
        build_object_yaml("v1", "ConfigMap", metadata, &format!("data:\n  id: '{{{{ {value} }}}}'"))
    };
    for value in ["randAlphaNum 16", "now | unixEpoch", "now | date \"2006-01-02T15:04:05\""] {
        directory.write_file("chart/templates/id.yaml", build_config_map("name: id", value));
        directory
            .run_package("--chart chart --out out --allow-secret id")
            .assert_exit_code(2)
            .assert_output_contains("templates/id.yaml: ConfigMap id, at /data/id");
    }
    directory.write_file(
        "chart/templates/id.yaml",
        build_config_map("generateName: id-, annotations: {helm.sh/hook: test}", "randAlphaNum 16"),
    );
    directory
        .run_package("--chart chart --out out")
        .assert_exit_code(0)
        .assert_output_contains("omitted the test hook ConfigMap id");
    directory.run_package("--chart chart --out out").assert_exit_code(0).assert_output_contains("already up to date");
}

#[test]
fn object_names_derived_from_the_release_namespace_are_constant() {
    let directory = TestDirectory::with_chart();
    let templates = [
        build_object_yaml("v1", "Namespace", "name: NS, labels: {pod-security.kubernetes.io/enforce: privileged}", ""),
        build_rbac_yaml("ClusterRole", "name: NS-reader", "rules: []"),
        build_rbac_yaml(
            "ClusterRoleBinding",
            "name: NS",
            "roleRef: {kind: ClusterRole, name: NS-reader}\nsubjects: [{kind: Group, name: 'system:serviceaccounts:NS'}]",
        ),
        build_object_yaml(
            "v1",
            "Secret",
            "name: address",
            "data: {url: {{ printf \"sink.%s.svc\" .Release.Namespace | b64enc }} }",
        ),
    ];
    directory.write_file(
        "chart/templates/more.yaml",
        templates.concat().replace("NS", "{{ .Release.Namespace }}").replace("}}}", "}} }"),
    );
    directory.write_file("chart/templates/agent.yaml", "").run_package("--chart chart --out out").assert_exit_code(0);
    directory.run_command("check out").assert_exit_code(0);
    let bundle = directory.read_bundle("out");
    let binding = bundle.get_manifest("ClusterRoleBinding", "log-agent");
    assert_eq!(binding["roleRef"]["name"], bundle.get_manifest("ClusterRole", "log-agent-reader").get_name());
    assert_eq!(binding["subjects"][0]["name"], "system:serviceaccounts:${DEPLOYER_NAMESPACE}");
    assert_eq!(bundle.get_manifest("Secret", "address")["stringData"]["url"], "sink.${DEPLOYER_NAMESPACE}.svc");
    assert_eq!(bundle.get_csv().get_annotation("operatorframework.io/suggested-namespace"), Some("log-agent"));

    directory.write_file(
        "chart/templates/more.yaml",
        build_object_yaml("v1", "ConfigMap", "name: a", "data:\n  {{ .Release.Namespace }}.conf: x"),
    );
    directory
        .run_package("--chart chart --out other")
        .assert_exit_code(2)
        .assert_output_contains("ConfigMap a: the chart uses the release namespace in a map key");
}

#[test]
fn a_kustomization_namespace_becomes_the_install_namespace() {
    let directory = TestDirectory::new();
    let objects = [
        build_object_yaml("v1", "Namespace", "name: logging, labels: {team: a}", ""),
        build_object_yaml("v1", "ServiceAccount", "name: agent", ""),
        build_rbac_yaml(
            "ClusterRoleBinding",
            "name: 'logging:agent'",
            "roleRef: {kind: ClusterRole, name: view}\nsubjects: [{kind: ServiceAccount, name: agent}]",
        ),
        build_daemon_set_yaml("", "args: [--namespace, logging, --mode=logging]"),
    ];
    directory
        .write_file("k/kustomization.yaml", "namespace: logging\nresources: [all.yaml]")
        .write_file("k/all.yaml", objects.concat());
    directory.run_package("--kustomize k --out out").assert_exit_code(2).assert_output_contains("--name and --version");
    directory
        .run_package(&format!("--kustomize k {NEW_BUNDLE_FLAGS} --out out"))
        .assert_exit_code(0)
        .assert_output_contains("did not replace the string logging in spec.template.spec.containers.args");
    directory.run_command("check out").assert_exit_code(0);
    let bundle = directory.read_bundle("out");
    assert!(
        bundle
            .parse_manifests()
            .iter()
            .all(|object| object.get_namespace().is_none() && object.get_kind() != "Namespace")
    );
    assert_eq!(
        bundle.get_manifest("ClusterRoleBinding", "logging:agent")["subjects"][0]["namespace"],
        "${DEPLOYER_NAMESPACE}"
    );
    assert_eq!(
        bundle.get_first_container("agent")["args"],
        json!(["--namespace", "${DEPLOYER_NAMESPACE}", "--mode=logging"])
    );
    let template =
        parse_yaml(bundle.get_csv().get_annotation("operatorframework.io/suggested-namespace-template").unwrap());
    assert_eq!((template.get_name(), template.get_label("team")), ("logging", Some("a")));
}

#[test]
fn reports_missing_helm_or_invalid_input_and_writes_no_output() {
    let directory = TestDirectory::with_chart();
    directory
        .build_command("package --chart chart --image a --out out")
        .env("PATH", "/nonexistent")
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains("requires helm");
    directory.run_package("--chart no/such --out out").assert_exit_code(2).assert_output_contains("no/such");
    directory
        .run_package("--chart chart --values none.yaml --out out")
        .assert_exit_code(2)
        .assert_output_contains("none.yaml");
    directory.run_package("--chart chart --out chart/out").assert_exit_code(2).assert_output_contains("never changed");
    directory
        .run_package(&format!("--kustomize chart {NEW_BUNDLE_FLAGS} --out out"))
        .assert_exit_code(2)
        .assert_output_contains("no kustomization.yaml");
    directory.write_file("chart/templates/bad.yaml", "{{ required \"set a licence\" .Values.licence }}");
    directory.run_package("--chart chart --out out").assert_exit_code(2).assert_output_contains("set a licence");
    assert!(!directory.resolve_path("out").exists());
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn all_longhorn_images_require_a_digest_and_the_output_passes_yamllint() {
    let directory = TestDirectory::new();
    std::os::unix::fs::symlink(
        crate::harness::find_test_data_directory().unwrap().join("charts/longhorn"),
        directory.resolve_path("chart"),
    )
    .unwrap();
    directory
        .run_package("--chart chart --out out")
        .assert_exit_code(0)
        .assert_output_contains("omitted the pre-delete hook Job longhorn-uninstall");
    // The 14 findings are 2 container images, 11 images in `args` and `env`, and the sidecar image.
    directory
        .run_command("check out --certified")
        .assert_exit_code(1)
        .assert_output_contains("longhornio/csi-attacher:v4.4.2 has no digest")
        .assert_output_contains("14 problems found");
    directory.run_package("--chart chart --out out").assert_exit_code(0).assert_output_contains("already up to date");
    directory.run_yamllint("out").assert_exit_code(0);
}
