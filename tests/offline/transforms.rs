//! The transforms that `package` applies to every input, and the `check` findings for untransformed manifests.

use crate::package_fixtures::*;

/// Writes `manifests` directly into a packaged bundle's ConfigMap, without the transforms of `package`. Returns the
/// finding ids of `check`, except `stale-digest`, `rbac` and `cluster-owner`.
fn check_unpackaged_manifests(manifests: &str) -> Vec<String> {
    let directory = TestDirectory::new();
    directory.package_manifests(&build_daemon_set_yaml("", ""), "");
    let mut config_map = directory.read_bundle("out").get_single_object("ConfigMap").clone();
    config_map["data"]["m.yaml"] = manifests.into();
    directory.write_file(&format!("out/manifests/{}.configmap.yaml", config_map.get_name()), config_map.to_string());
    directory.list_finding_ids("out --ignore stale-digest --ignore rbac --ignore cluster-owner")
}

fn build_hook_job(name: &str, events: &str) -> String {
    let annotations = format!("annotations: {{helm.sh/hook: '{events}', helm.sh/hook-weight: '1'}}");
    build_object_yaml(
        "batch/v1",
        "Job",
        &format!("name: {name}, {annotations}"),
        "spec: {template: {spec: {containers: [{name: a}]}}}",
    )
}

#[test]
fn hooks_are_excluded_and_only_install_and_upgrade_hooks_can_be_retained() {
    let directory = TestDirectory::new();
    let retained_config_map =
        build_object_yaml("v1", "ConfigMap", "name: state, annotations: {helm.sh/resource-policy: keep}", "");
    let manifests = [
        retained_config_map,
        build_hook_job("migrate", "pre-install, pre-upgrade"),
        build_hook_job("seed", "post-install"),
        build_hook_job("wipe", "pre-delete"),
    ]
    .concat();
    directory
        .package_manifests(&manifests, "--keep-hook migrate")
        .assert_output_contains("--keep-hook seed to retain it")
        .assert_output_contains("omitted the pre-delete hook Job wipe");
    let bundle = directory.read_bundle("out");
    assert_eq!(bundle.parse_manifests().iter().map(Json::get_name).collect::<Vec<_>>(), ["state", "migrate"]);
    assert_eq!(
        *bundle.get_manifest("Job", "migrate").get_metadata("annotations"),
        parse_yaml("{toleration-propagator/replace: 'true'}")
    );
    assert_eq!(bundle.get_manifest("ConfigMap", "state").get_annotation("toleration-propagator/keep"), Some("true"));
    for (name, expected_message) in [("wipe", "only install and upgrade hooks"), ("typo", "no hook of that name")] {
        directory
            .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out other --keep-hook {name}"))
            .assert_exit_code(2)
            .assert_output_contains(expected_message);
    }
    assert_eq!(check_unpackaged_manifests(&manifests), ["helm-hook"]);
}

#[test]
fn run_and_diff_reject_delete_rollback_and_test_hooks() {
    let directory = TestDirectory::new();
    for command in ["run", "diff"] {
        let arguments = format!("{command} --deployment d --manifests m.yaml");
        for events in ["pre-delete", "post-delete", "pre-rollback,post-rollback", "test", "test-success"] {
            directory
                .write_file("m.yaml", build_hook_job("job", events))
                .run_command(&arguments)
                .assert_exit_code(2)
                .assert_output_contains(&format!("Job job: the object is a Helm {events} hook"));
        }
        directory
            .write_file("m.yaml", build_hook_job("job", "post-install"))
            .run_command(&arguments)
            .assert_output_excludes("hook");
    }
}

#[test]
fn a_reference_to_an_undefined_namespace_is_rewritten_or_reported() {
    let directory = TestDirectory::new();
    let build_namespaced_daemon_set = |namespace: &str| {
        build_daemon_set_yaml("", "").replace("name: agent", &format!("name: agent, namespace: {namespace}"))
    };
    let service = build_object_yaml("v1", "Service", "name: sink", "");
    let webhook = "webhooks: [{clientConfig: {service: {name: sink, namespace: logging}}}]";
    for manifests in [
        build_namespaced_daemon_set("logging"),
        service.clone()
            + &build_object_yaml(
                "admissionregistration.k8s.io/v1",
                "ValidatingWebhookConfiguration",
                "name: w",
                webhook,
            ),
        service + &build_daemon_set_yaml("", "args: [--to=sink.logging.svc]"),
    ] {
        directory
            .write_file("m.yaml", &manifests)
            .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out out --force"))
            .assert_exit_code(0)
            .assert_output_contains("--from-namespace logging");
        assert_eq!(directory.list_finding_ids("out"), ["namespace"]);
        directory.run_package("--bundle out --out moved --force --from-namespace logging").assert_exit_code(0);
        directory.run_command("check moved").assert_exit_code(0);
        assert!(!json!(directory.read_bundle("moved").parse_manifests()).to_string().contains("logging"));
    }
    directory.package_manifests(&build_namespaced_daemon_set("kube-system"), "");
    directory.package_manifests(
        &(build_namespaced_daemon_set("logging") + &build_object_yaml("v1", "Namespace", "name: logging", "")),
        "",
    );
}

#[test]
fn crds_without_a_namespace_reference_move_into_the_bundle() {
    let build_crd = |plural: &str, extra_spec: &str| {
        let versions = "[{name: v1, served: true}, {name: v2, served: true}, {name: v0, served: false}]";
        let spec = format!(
            "spec: {{group: example.com, scope: Cluster, names: {{kind: K{plural}, plural: {plural}}}, versions: {versions}, {extra_spec}}}"
        );
        build_object_yaml(
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
            &format!("name: {plural}.example.com"),
            &spec,
        )
    };
    let conversion_crd =
        build_crd("bs", "conversion: {webhook: {clientConfig: {service: {name: s, namespace: logging}}}}");
    let known_kinds = [
        ("security.openshift.io/v1", "SecurityContextConstraints"),
        ("route.openshift.io/v1", "Route"),
        ("monitoring.coreos.com/v1", "ServiceMonitor"),
        ("example.com/v1", "Kas"),
    ];
    let directory = TestDirectory::new();
    let manifests = build_crd("as", "")
        + &conversion_crd
        + &known_kinds.map(|(api_version, kind)| build_object_yaml(api_version, kind, "name: x", "")).concat();
    directory
        .package_manifests(&manifests, "--from-namespace logging")
        .assert_output_contains("the sidecar applies the CRD bs.example.com");
    let bundle = directory.read_bundle("out");
    assert_eq!(Vec::from_iter(bundle.list_input_crds().into_iter().map(Json::get_name)), ["as.example.com"]);
    let owned_crds = bundle.get_csv()["spec"]["customresourcedefinitions"]["owned"].as_items();
    assert_eq!(owned_crds.iter().map(|entry| entry["version"].as_text()).collect::<Vec<_>>(), ["v1", "v2", "v1alpha1"]);
    assert!(
        bundle.get_manifest("CustomResourceDefinition", "bs.example.com").to_string().contains("${DEPLOYER_NAMESPACE}")
    );

    let literal_namespace_directory = TestDirectory::new();
    literal_namespace_directory
        .write_file("m.yaml", conversion_crd + &build_object_yaml("v1", "Service", "name: s", ""));
    literal_namespace_directory
        .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out out"))
        .assert_exit_code(0);
    assert_eq!(literal_namespace_directory.list_finding_ids("out"), ["namespace"]);
    assert_eq!(check_unpackaged_manifests(&build_crd("as", "")), ["crd-in-manifests"]);
    assert_eq!(
        directory.write_file("out/manifests/moved.yaml", build_crd("cs", "")).list_finding_ids("out"),
        ["crd-not-kept", "crd-not-owned"]
    );
    directory.run_package("--bundle out --out again").assert_exit_code(0);
    directory.run_command("check again").assert_exit_code(0);
}

#[test]
fn grants_scc_only_if_the_input_grants_no_sufficient_scc() {
    let host_network_daemon_set = build_daemon_set_yaml("serviceAccountName: own, hostNetwork: true", "");
    let build_role_binding = |kind: &str, role_name: &str| {
        build_rbac_yaml(
            "RoleBinding",
            "name: given",
            &format!("roleRef: {{kind: {kind}, name: '{role_name}'}}\nsubjects: [{{kind: ServiceAccount, name: own}}]"),
        )
    };
    let build_scc_role = |scc: &str| {
        let rule = format!(
            "{{apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{scc}], verbs: [use]}}"
        );
        build_rbac_yaml("Role", "name: user", &format!("rules: [{rule}]")) + &build_role_binding("Role", "user")
    };
    let build_custom_scc =
        |body: &str| build_object_yaml("security.openshift.io/v1", "SecurityContextConstraints", "name: own", body);
    let directory = TestDirectory::new();
    for (existing_grant, is_sufficient) in [
        (String::new(), false),
        (build_role_binding("ClusterRole", "system:openshift:scc:anyuid"), false),
        (build_role_binding("ClusterRole", "system:openshift:scc:hostaccess"), true),
        (build_scc_role("privileged"), true),
        (build_scc_role("own") + &build_custom_scc("allowHostNetwork: false"), false),
        (build_scc_role("own") + &build_custom_scc("allowHostNetwork: true"), true),
        (build_custom_scc("allowHostNetwork: true\nusers: ['system:serviceaccount:${DEPLOYER_NAMESPACE}:own']"), true),
    ] {
        directory.package_manifests(&(host_network_daemon_set.clone() + &existing_grant), "");
        let added_binding = directory
            .read_bundle("out")
            .parse_manifests()
            .into_iter()
            .find(|object| object.get_name().starts_with("own-scc-"));
        let bound_role = added_binding.map(|binding| binding["roleRef"]["name"].clone());
        assert_eq!(
            bound_role,
            (!is_sufficient).then(|| "system:openshift:scc:hostnetwork-v2".into()),
            "{existing_grant}"
        );
    }
    assert_eq!(check_unpackaged_manifests(&host_network_daemon_set), ["scc"]);
}

#[test]
fn a_shared_service_account_is_replaced_before_the_scc_grant_and_permissions_are_retained() {
    let directory = TestDirectory::new();
    for (pod_fields, shared_service_account) in [("", "default"), ("serviceAccount: agent-deployer", "agent-deployer")]
    {
        let subject = format!(
            "subjects: [{{kind: ServiceAccount, name: {shared_service_account}, namespace: $DEPLOYER_NAMESPACE}}]"
        );
        let reader_binding = build_rbac_yaml(
            "ClusterRoleBinding",
            "name: reader",
            &format!("roleRef: {{kind: ClusterRole, name: view}}\n{subject}"),
        );
        directory.package_manifests(
            &(build_daemon_set_yaml(pod_fields, "securityContext: {privileged: true}") + &reader_binding),
            "",
        );
        let bundle = directory.read_bundle("out");
        let list_subject_names = |kind, name| {
            bundle.get_manifest(kind, name)["subjects"]
                .as_items()
                .iter()
                .map(|subject| subject["name"].clone())
                .collect::<Vec<_>>()
        };
        let dedicated_service_account = bundle.get_manifest("ServiceAccount", "agent-daemonset").get_name().to_owned();
        assert_eq!(
            bundle.get_manifest("DaemonSet", "agent")["spec"]["template"]["spec"]["serviceAccountName"],
            dedicated_service_account
        );
        assert_eq!(
            list_subject_names("RoleBinding", "agent-daemonset-scc-privileged"),
            [dedicated_service_account.as_str()]
        );
        assert_eq!(
            list_subject_names("ClusterRoleBinding", "reader"),
            [shared_service_account, &dedicated_service_account]
        );
    }
}

#[test]
fn the_sidecar_never_prevents_the_operator_pod_from_starting() {
    let profile = "seccompProfile: {type: RuntimeDefault}";
    for (pod_fields, security_context_fields, has_profile, is_non_root) in [
        ("hostNetwork: false", "", false, true),
        ("hostNetwork: true", "allowPrivilegeEscalation: true", false, true),
        ("securityContext: {runAsUser: 0}", "", false, false),
        ("hostNetwork: false", profile, true, true),
    ] {
        let directory = TestDirectory::new();
        let source_path = std::path::Path::new(crate::harness::bundle::EXAMPLE_SOURCE_PATH);
        let operator_pod_spec = format!(
            "{pod_fields}\n              containers: [{{name: operator, image: 'a/b:1', securityContext: {{{security_context_fields}}}}}]"
        );
        for (name, text) in read_directory_files(source_path) {
            directory.write_file(
                &format!("in/{name}"),
                text.replace("containers: []", &operator_pod_spec).replace("Recreate", "RollingUpdate"),
            );
        }
        directory
            .write_file("m.yaml", build_daemon_set_yaml("", ""))
            .run_package("--bundle in --manifests m.yaml --out out")
            .assert_exit_code(0);
        directory.run_command("check out").assert_exit_code(0);
        let bundle = directory.read_bundle("out");
        let security_context = &bundle.get_sidecar_container()["securityContext"];
        assert_eq!(
            (security_context["seccompProfile"].is_object(), security_context["runAsNonRoot"] == true),
            (has_profile, is_non_root),
            "{pod_fields}"
        );
        assert_eq!(
            bundle.get_deployment()["spec"]["strategy"]["type"] == "Recreate",
            pod_fields == "hostNetwork: true"
        );
        if pod_fields != "hostNetwork: false" {
            let restrictive_field = if is_non_root { profile } else { "runAsNonRoot: true" };
            directory.replace_in_output_file(
                "clusterserviceversion",
                "readOnlyRootFilesystem: true",
                restrictive_field,
            );
            assert_eq!(directory.list_finding_ids("out"), ["sidecar-blocks-pod"]);
        }
    }
}

#[test]
fn images_in_arguments_env_and_config_maps_are_added_to_related_images() {
    let container_fields = "args: [--helper, 'other/helper:v1', 'only/looks:1.0'], env: [{name: PAUSE_IMAGE, value: 'pause:3'}, {name: X, value: $RELATED_IMAGE_GIVEN}]";
    let manifests = build_daemon_set_yaml("", container_fields)
        + &build_object_yaml("v1", "ConfigMap", "name: c", "data: {pod: 'image: example.com/tool:stable'}");
    let directory = TestDirectory::new();
    directory.package_manifests(&manifests, "--related-image given=example.com/given:1 --related-image unseen=example.com/unseen:1 --not-image only/looks:1.0");
    let bundle = directory.read_bundle("out");
    let mut related_image_names: Vec<&str> =
        bundle.get_csv()["spec"]["relatedImages"].as_items().iter().map(|entry| entry["name"].as_text()).collect();
    related_image_names.sort_unstable();
    assert_eq!(related_image_names, ["given", "helper", "main", "pause", "toleration-propagator", "tool", "unseen"]);
    assert_eq!(
        bundle.get_first_container("agent")["args"],
        json!(["--helper", "${RELATED_IMAGE_HELPER}", "only/looks:1.0"])
    );
    assert_eq!(bundle.get_manifest("ConfigMap", "c")["data"]["pod"], "image: ${RELATED_IMAGE_TOOL}");
    directory.run_package("--bundle out --out again").assert_exit_code(0).assert_output_contains("changed nothing");
    assert_eq!(
        check_unpackaged_manifests(&build_daemon_set_yaml("", "args: ['other/helper:v1']")),
        ["image-not-related"]
    );
}

#[test]
fn a_shared_password_or_key_requires_allow_secret_and_is_never_printed() {
    let directory = TestDirectory::new();
    let password_secret = build_object_yaml("v1", "Secret", "name: login", "stringData: {password: hunter2}");
    let private_key_secret =
        build_object_yaml("v1", "Secret", "name: login", "data: {pem: LS0tLS1CRUdJTiBQUklWQVRFIEtFWS0tLS0t}");
    for manifests in [&password_secret, &private_key_secret] {
        directory
            .write_file("m.yaml", manifests)
            .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out no"))
            .assert_exit_code(2)
            .assert_output_contains("--allow-secret login")
            .assert_output_excludes("hunter2");
        directory.package_manifests(manifests, "--allow-secret login");
        directory.run_package("--bundle out --out out").assert_exit_code(0).assert_output_contains("changed nothing");
        assert_eq!(check_unpackaged_manifests(manifests), ["shared-secret"]);
    }
}

#[test]
fn the_output_passes_yamllint_and_preserves_values() {
    let strings =
        ["ends in a space \nnext", "a\n\nb\n", "a\n\n\n\n\nb", "tab\t\n", "a\r\nb", "  indented\nb\n\n\n", "\nlate"];
    let directory = TestDirectory::new();
    directory.package_manifests(&build_daemon_set_yaml("", ""), "");
    let mut csv = directory.read_bundle("out").get_csv().clone();
    csv["spec"]["keywords"] = json!(strings);
    let config_map = build_object_yaml("v1", "ConfigMap", "name: plain", "data: \r\n  # kept\r\n  a: b\n\n\n\n");
    directory
        .write_file("out/manifests/agent.clusterserviceversion.yaml", csv.to_string())
        .write_file("out/manifests/plain.yaml", config_map);
    assert_eq!(directory.list_finding_ids("out --certified --ignore image-not-pinned"), ["yamllint"]);
    directory.write_file(
        "m.yaml",
        build_object_yaml("v1", "ConfigMap", "name: c", "data:  \n  a: |\n    b \n\n\n\n\n    c"),
    );
    directory.run_package("--bundle out --manifests m.yaml --out next").assert_exit_code(0);
    directory.run_yamllint("next").assert_exit_code(0);
    assert_eq!(directory.list_finding_ids("next --certified"), ["image-not-pinned"]);
    assert_eq!(directory.read_bundle("next").get_csv()["spec"]["keywords"], json!(strings));
    assert!(directory.read_file("next/manifests/plain.yaml").contains("# kept"));
}

#[test]
fn a_duplicate_env_name_retains_the_last_value() {
    let directory = TestDirectory::new();
    let build_with_duplicate_env = |last_value: &str| {
        build_daemon_set_yaml(
            "",
            &format!("env: [{{name: A, value: a}}, {{name: B}}, {{name: A, value: '{last_value}'}}]"),
        )
    };
    directory.package_manifests(&build_with_duplicate_env("b"), "");
    assert_eq!(
        directory.read_bundle("out").get_first_container("agent")["env"],
        parse_yaml("[{name: B}, {name: A, value: b}]")
    );
    directory
        .write_file("m.yaml", build_with_duplicate_env("$(A):b"))
        .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out out --force"))
        .assert_exit_code(0);
    assert_eq!(directory.list_finding_ids("out"), ["duplicate-env"]);
}

#[test]
fn wildcard_targets_add_cluster_permissions_and_policy_permissions_are_opt_in() {
    let directory = TestDirectory::new();
    let read_cluster_rules =
        || directory.read_bundle("out").get_install_spec()["clusterPermissions"][0]["rules"].to_string();
    directory
        .write_file("t.yaml", "- {kind: DaemonSet, name: '*', namespace: '*'}")
        .package_manifests(&build_daemon_set_yaml("", ""), "-- --targets t.yaml");
    let expected = r#"[{"apiGroups":[""],"resources":["events"],"verbs":["list"]},{"apiGroups":[""],"resources":["namespaces"],"verbs":["get"]},{"apiGroups":[""],"resources":["nodes"],"verbs":["list"]},{"apiGroups":[""],"resources":["pods"],"resourceNames":["toleration-propagator-probe"],"verbs":["create","patch"]},{"apiGroups":["apps"],"resources":["daemonsets"],"verbs":["get","list","patch","watch"]}]"#;
    assert_eq!(read_cluster_rules(), expected);

    directory
        .package_manifests(&build_daemon_set_yaml("", ""), "--admission-policy -- --targets t.yaml")
        .assert_output_contains("cluster-admin permissions");
    assert!(
        read_cluster_rules()
            .contains(r#"["mutatingadmissionpolicybindings"],"verbs":["create","delete","get","list","patch"]"#)
    );
    assert_eq!(
        directory
            .replace_in_output_file("clusterserviceversion", "- mutatingadmissionpolicies", "- others")
            .list_finding_ids("out"),
        ["rbac"]
    );
    directory
        .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out other --admission-policy"))
        .assert_exit_code(2)
        .assert_output_contains("no target");
}

#[test]
fn check_reports_a_target_that_does_not_match_the_bundle_crds() {
    let properties = "tolerations: {type: array}, mode: {type: string}, free: {type: object, x-kubernetes-preserve-unknown-fields: true}, \
        zones: {type: array, items: {type: object, properties: {tolerations: {type: array}}}}, \
        pools: {type: object, additionalProperties: {type: array}}";
    let schema =
        format!("{{openAPIV3Schema: {{properties: {{spec: {{type: object, properties: {{{properties}}}}}}}}}}}");
    let spec = format!(
        "spec: {{group: example.com, scope: Namespaced, names: {{kind: Agent, plural: agents}}, versions: [{{name: v1, schema: {schema}}}]}}"
    );
    let directory = TestDirectory::new();
    directory.write_file(
        "m.yaml",
        build_object_yaml("apiextensions.k8s.io/v1", "CustomResourceDefinition", "name: agents.example.com", &spec),
    );
    for (version, kind, field, is_valid) in [
        ("v1", "Agent", "spec.tolerations", true),
        ("v1", "Agent", "spec.zones?[*].tolerations", true),
        ("v1", "Agent", "spec.pools.*", true),
        ("v1", "Agent", "spec.free.any.tolerations", true),
        ("v2", "Agent", "spec.tolerations", false),
        ("v1", "Agnet", "spec.tolerations", false),
        ("v1", "Agent", "spec.toleration", false),
        ("v1", "Agent", "spec.mode", false),
        ("v1", "Agent", "spec.zones.tolerations", false),
    ] {
        directory.write_file(
            "t.yaml",
            format!("- {{apiVersion: example.com/{version}, kind: {kind}, name: a, field: '{field}'}}"),
        );
        let flags = "--kind Agnet.example.com=agnets:namespaced --out out --force -- --targets t.yaml";
        directory.run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} {flags}")).assert_exit_code(0);
        assert_eq!(
            directory.list_finding_ids("out"),
            if is_valid { &[][..] } else { &["target"] },
            "{version} {kind} {field}"
        );
    }
}
