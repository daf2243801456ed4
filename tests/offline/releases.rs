//! `--previous`: the metadata that a release inherits, and the upgrade edge from the previous release.

use crate::package_fixtures::*;

#[test]
fn a_generated_bundle_retains_the_metadata_of_the_previous_release() {
    let directory = TestDirectory::with_chart();
    let flags = "--name other --channel fast,beta --openshift-versions v4.18-v4.20 --provider Acme --icon icon.svg \
        --annotation features.operators.openshift.io/fips-compliant=true --annotation createdAt=today";
    directory
        .write_file("icon.svg", "<svg/>")
        .run_package(&format!("--chart chart --out out {flags}"))
        .assert_exit_code(0);
    directory.replace_in_output_file("annotations.yaml", "default.v1: fast", "default.v1: beta");
    let package_next_release = |flags: &str| {
        directory
            .run_package(&format!("--chart chart --version 1.1.0 --previous out --out next --force {flags}"))
            .assert_exit_code(0)
    };
    package_next_release("").assert_output_contains("did not copy the release-specific annotation createdAt");
    assert_eq!(
        directory.read_file("next/metadata/annotations.yaml"),
        directory.read_file("out/metadata/annotations.yaml")
    );
    let bundle = directory.read_bundle("next");
    let csv = bundle.get_csv();
    assert_eq!((csv.get_name(), csv["spec"]["provider"]["name"].as_text()), ("other.v1.1.0", "Acme"));
    assert_eq!(csv["spec"]["icon"][0]["base64data"], "PHN2Zy8+");
    assert_eq!(csv.get_annotation("features.operators.openshift.io/fips-compliant"), Some("true"));
    assert_eq!(csv.get_annotation("createdAt"), None);

    package_next_release("--channel new,beta --openshift-versions v4.19 --provider Other");
    let metadata = directory.read_file("next/metadata/annotations.yaml");
    assert!(["new,beta", "default.v1: beta", "v4.19"].iter().all(|part| metadata.contains(part)), "{metadata}");
    assert_eq!(directory.read_bundle("next").get_csv()["spec"]["provider"]["name"], "Other");
}

#[test]
fn check_reports_a_release_that_is_unreachable_from_the_previous_release() {
    let directory = TestDirectory::new();
    directory.package_manifests(&build_daemon_set_yaml("", ""), "--channel stable,fast");
    let check_next_release = |flags: &str| {
        directory
            .run_package(&format!("--manifests m.yaml --name agent --out next --force {flags}"))
            .assert_exit_code(0);
        directory.list_finding_ids("next --previous out")
    };
    assert_eq!(check_next_release("--previous out --version 1.1.0 --channel beta"), ["channel"]);
    assert_eq!(check_next_release("--previous out --version 1.1.0 --channel fast"), [""; 0]);
    directory.run_command("check next --previous out").assert_output_contains("is in stable, and this release is not");
    assert_eq!(check_next_release("--previous out --version 1.1.0 --channel fast,stable,new"), [""; 0]);
    assert_eq!(check_next_release("--previous out --version 0.9.0"), ["downgrade"]);
    assert_eq!(check_next_release("--previous out --version 1.0.0-rc.1"), ["downgrade"]);
    assert_eq!(check_next_release("--channel stable,fast --version 1.1.0"), ["upgrade-edge"]);
    directory.run_command("check next --previous out").assert_output_contains("file-based catalog");

    let csv_path = "next/manifests/agent.clusterserviceversion.yaml";
    let csv = parse_yaml(&directory.read_file(csv_path));
    let has_upgrade_edge = |path: &[&str], value: Value| {
        let mut csv = csv.clone();
        csv.set_path(path, value);
        directory.write_file(csv_path, csv.to_string()).list_finding_ids("next --previous out").is_empty()
    };
    assert!(has_upgrade_edge(&["spec", "skips"], json!(["agent.v1.0.0"])));
    assert!(!has_upgrade_edge(&["spec", "replaces"], json!("agent.v0.9.0")));
    for (range, includes_previous_version) in [
        (">=1.0.0 <1.1.0", true),
        ("< 1.1.0", true),
        ("<0.5.0 || >=1.0.0-0", true),
        (">=1.0.x <1.1.0", true),
        (">1.0.0 <1.1.0", false),
        ("<1.1.0 !1.0.0", false),
        ("0.x", false),
        ("", false),
    ] {
        assert_eq!(
            has_upgrade_edge(&["metadata", "annotations", "olm.skipRange"], json!(range)),
            includes_previous_version,
            "{range}"
        );
    }
}

/// Returns the Namespace `net` and a DaemonSet in that namespace.
fn build_namespace_with_daemon_set() -> String {
    build_object_yaml("v1", "Namespace", "name: net", "")
        + &build_daemon_set_yaml("hostNetwork: true", "").replace("name: agent", "name: agent, namespace: net")
}

#[test]
fn a_single_input_namespace_becomes_the_install_namespace() {
    let directory = TestDirectory::new();
    directory
        .write_file("k/kustomization.yaml", "resources: [all.yaml]")
        .write_file("k/all.yaml", build_namespace_with_daemon_set());
    directory
        .run_package(&format!("--kustomize k {NEW_BUNDLE_FLAGS} --out out"))
        .assert_exit_code(0)
        .assert_output_contains("from net to the install namespace")
        .assert_output_excludes("level restricted");
    assert_eq!(directory.read_bundle("out").get_manifest("DaemonSet", "agent").get_namespace(), None);
    directory.run_package("--kustomize k --version 1.1.0 --previous out --out next").assert_exit_code(0);
    assert_eq!(directory.read_bundle("next").parse_manifests(), directory.read_bundle("out").parse_manifests());

    for extra_manifest in
        [build_object_yaml("v1", "Namespace", "name: other", ""), build_object_yaml("v1", "ConfigMap", "name: a", "")]
    {
        directory
            .package_manifests(&(build_namespace_with_daemon_set() + &extra_manifest), "")
            .assert_output_contains("--from-namespace net")
            .assert_output_contains("the namespace net needs the Pod Security level privileged");
    }
    directory.write_file("m.yaml", build_namespace_with_daemon_set());
    for flags in ["--bundle out", "--previous out"] {
        directory
            .run_package(&format!("--manifests m.yaml --version 1.1.0 --out next --force {flags}"))
            .assert_exit_code(0)
            .assert_output_contains("--from-namespace net");
        assert_eq!(directory.read_bundle("next").get_manifest("DaemonSet", "agent").get_namespace(), Some("net"));
    }
}

#[test]
fn a_workload_moved_to_the_install_namespace_is_pruned_or_reported_by_check() {
    let directory = TestDirectory::new();
    directory.package_manifests(
        &(build_namespace_with_daemon_set() + &build_object_yaml("v1", "ConfigMap", "name: a", "")),
        "",
    );
    let package_next_release = |flags: &str| {
        directory
            .run_package(&format!("--manifests m.yaml --version 1.1.0 --out next --force {flags}"))
            .assert_exit_code(0)
    };
    package_next_release("--previous out");
    assert_eq!(directory.list_finding_ids("next --previous out"), [""; 0]);

    package_next_release("--previous out --from-namespace net")
        .assert_output_contains("--prune-object DaemonSet.apps/net/agent")
        .assert_output_contains("resourceNames: [agent], verbs: [delete, get, list, patch]");
    assert_eq!(directory.list_finding_ids("next --previous out"), [""; 0]);

    directory
        .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --from-namespace net --out next --force"))
        .assert_exit_code(0);
    assert!(directory.list_finding_ids("next --previous out").iter().any(|id| id == "runs-twice"));
}

#[test]
fn an_empty_manifest_file_is_rejected() {
    let directory = TestDirectory::new();
    directory.write_file("manifests/agent.yaml", build_daemon_set_yaml("", "")).write_file("manifests/rbac.yaml", "");
    directory
        .run_package(&format!("--manifests manifests {NEW_BUNDLE_FLAGS} --out out"))
        .assert_exit_code(2)
        .assert_output_contains("rbac.yaml: the file is empty");
}

#[test]
fn omits_cluster_owner_for_a_default_scc() {
    let directory = TestDirectory::new();
    let scc = build_object_yaml("security.openshift.io/v1", "SecurityContextConstraints", "name: nonroot-v2", "");
    directory.package_manifests(&(build_daemon_set_yaml("", "") + &scc), "");
    assert_eq!(directory.read_bundle("out").get_flag_value("--cluster-owner"), None);
}

#[test]
fn adds_cluster_owner_for_a_custom_scc_or_an_admission_policy() {
    let scc = build_object_yaml("security.openshift.io/v1", "SecurityContextConstraints", "name: agent", "");
    let policy = build_object_yaml("admissionregistration.k8s.io/v1", "MutatingAdmissionPolicy", "name: agent", "");
    for (extra_manifest, flags) in [(scc, ""), (policy, ""), (String::new(), "--admission-policy -- --targets t.yaml")]
    {
        let directory = TestDirectory::new();
        directory.write_file("t.yaml", "- {kind: DaemonSet, name: other}");
        directory.package_manifests(&(build_daemon_set_yaml("", "") + &extra_manifest), flags);
        assert_eq!(
            directory.read_bundle("out").get_flag_value("--cluster-owner"),
            Some("toleration-propagator-agent"),
            "{flags}"
        );
    }
}

#[test]
fn a_package_name_with_a_version_suffix_is_not_truncated_and_retains_the_format_2_names() {
    let directory = TestDirectory::new();
    directory.write_file("m.yaml", build_daemon_set_yaml("", "") + &build_rbac_yaml("ClusterRole", "name: agent", ""));
    let package_and_get_names = |major_version: u32, flags: &str| {
        let arguments =
            format!("--manifests m.yaml --name engine-v2 --version {major_version}.0.0 --out v{major_version} {flags}");
        directory.run_package(&arguments).assert_exit_code(0);
        let bundle = directory.read_bundle(&format!("v{major_version}"));
        ["--record", "--cluster-owner", "--previous-record", "--previous-cluster-owner"].map(|flag| {
            bundle.get_flag_value(flag).unwrap_or_default().trim_prefix("toleration-propagator-").to_owned()
        })
    };
    assert_eq!(package_and_get_names(9, ""), ["engine-v2", "engine-v2", "", ""]);
    let format_2_flags = "-- --record toleration-propagator-engine --cluster-owner toleration-propagator-engine";
    assert_eq!(package_and_get_names(1, format_2_flags), ["engine", "engine", "", ""]);
    for major_version in [2, 3] {
        let previous_flag = format!("--previous v{}", major_version - 1);
        assert_eq!(
            package_and_get_names(major_version, &previous_flag),
            ["engine-v2", "engine-v2", "engine", "engine"]
        );
        assert_eq!(directory.list_finding_ids(&format!("v{major_version} {previous_flag}")), [""; 0]);
    }
    assert_eq!(directory.list_finding_ids("v9 --previous v3"), ["cluster-owner", "record", "upgrade-edge"]);
}
