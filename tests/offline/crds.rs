//! Which CRDs `package` includes in a bundle, and their protection from deletion on uninstall and upgrade.

use std::fs;

use crate::{harness::find_test_data_directory, package_fixtures::*};

const CRD_KIND: &str = "CustomResourceDefinition";
const KEEP_ANNOTATION_LINE: &str = "helm.sh/resource-policy: keep";
const WIDGET_CRD_NAME: &str = "widgets.example.com";
const SERVICE_MONITOR_CRD_NAME: &str = "servicemonitors.monitoring.coreos.com";
const NO_ITEMS: [&str; 0] = [];

/// Returns a namespaced CRD. `extra_spec` contains additional `spec` fields as YAML flow mapping entries.
fn build_crd(name: &str, kind: &str, extra_spec: &str) -> String {
    let (plural, group) = name.split_once('.').unwrap();
    let spec = format!(
        "spec: {{group: {group}, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, \
         versions: [{{name: v1, served: true, storage: true}}], {extra_spec}}}"
    );
    build_object_yaml("apiextensions.k8s.io/v1", CRD_KIND, &format!("name: {name}"), &spec)
}

/// Returns the sorted names of the CRDs in `bundle_name`. Asserts that each has the keep annotation, and that the CSV
/// lists exactly these CRDs as owned. The result omits the CRD of the config resource.
#[track_caller]
fn get_crd_names(directory: &TestDirectory, bundle_name: &str) -> Vec<String> {
    let bundle = directory.read_bundle(bundle_name);
    let mut names = Vec::new();
    for crd in bundle.0.iter().filter(|object| object.get_kind() == CRD_KIND) {
        assert_eq!(crd.get_annotation("helm.sh/resource-policy"), Some("keep"), "{}", crd.get_name());
        names.push(crd.get_name().to_owned());
    }
    let owned_crds = bundle.get_csv()["spec"]["customresourcedefinitions"]["owned"].as_items();
    let mut owned_names: Vec<&str> = owned_crds.iter().map(|entry| entry["name"].as_text()).collect();
    names.sort();
    owned_names.sort_unstable();
    owned_names.dedup();
    assert_eq!(owned_names, names);
    names.retain(|name| bundle.find_config_crd().is_none_or(|crd| crd.get_name() != name));
    names
}

#[track_caller]
fn assert_idempotent(directory: &TestDirectory, bundle_name: &str, flags: &str) {
    directory
        .run_package(&format!("--bundle {bundle_name} --out again --force {flags}"))
        .assert_exit_code(0)
        .assert_output_contains("changed nothing");
}

/// Writes release 1.0.0 to `out`, with one CRD that has no keep annotation.
fn create_unannotated_release(name: &str, kind: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.package_manifests(&build_daemon_set_yaml("", ""), "");
    directory.write_file("out/manifests/crd.yaml", build_crd(name, kind, ""));
    let config_entry = directory.read_bundle("out").get_csv()["spec"]["customresourcedefinitions"]["owned"][0].clone();
    let owned_crds = json!([{"name": name, "kind": kind, "version": "v1"}, config_entry]);
    set_csv_field(&directory, "out", &["spec", "customresourcedefinitions", "owned"], owned_crds);
    directory
}

fn set_csv_field(directory: &TestDirectory, bundle_name: &str, path: &[&str], value: Value) {
    let file = format!("{bundle_name}/manifests/agent.clusterserviceversion.yaml");
    let mut csv = parse_yaml(&directory.read_file(&file));
    csv.set_path(path, value);
    directory.write_file(&file, csv.to_string());
}

/// Packages a DaemonSet and `manifests` into the directory named `version`.
fn package_release(directory: &TestDirectory, version: &str, manifests: &str, flags: &str) -> CommandOutput {
    directory.write_file("m.yaml", build_daemon_set_yaml("", "") + manifests);
    directory
        .run_package(&format!("--manifests m.yaml --name agent --version {version} --out {version} --force {flags}"))
}

#[test]
fn every_crd_in_the_bundle_gets_the_keep_annotation() {
    let directory = create_unannotated_release(WIDGET_CRD_NAME, "Widget");
    assert_eq!(directory.list_finding_ids("out"), ["crd-not-kept"]);
    let gadget_crd = build_crd("gadgets.example.com", "Gadget", "")
        .replace("metadata: {", "metadata: {annotations: {helm.sh/resource-policy: delete}, ");
    directory.write_file("m.yaml", build_daemon_set_yaml("", "") + &gadget_crd);
    directory
        .run_package("--bundle out --manifests m.yaml --out next")
        .assert_exit_code(0)
        .assert_output_contains(KEEP_ANNOTATION_LINE);
    assert_eq!(get_crd_names(&directory, "next"), ["gadgets.example.com", WIDGET_CRD_NAME]);
    assert_eq!(directory.list_finding_ids("next"), NO_ITEMS);
    assert_idempotent(&directory, "next", "");
    assert_idempotent(&directory, "next", "--manifests m.yaml");
}

#[test]
fn a_dropped_unannotated_crd_is_retained_for_one_release() {
    let directory = create_unannotated_release(WIDGET_CRD_NAME, "Widget");
    package_release(&directory, "1.1.0", "", "").assert_exit_code(0);
    assert_eq!(directory.list_finding_ids("1.1.0 --previous out"), ["crd-deleted", "upgrade-edge"]);

    package_release(&directory, "1.1.0", "", "--previous out")
        .assert_exit_code(0)
        .assert_output_contains("retained the CRD widgets.example.com");
    assert_eq!(get_crd_names(&directory, "1.1.0"), [WIDGET_CRD_NAME]);
    assert_eq!(directory.list_finding_ids("1.1.0 --previous out"), NO_ITEMS);
    for flags in ["", "--previous out", "--previous 1.1.0", "--manifests m.yaml"] {
        assert_idempotent(&directory, "1.1.0", flags);
    }

    package_release(&directory, "1.2.0", "", "--previous 1.1.0").assert_exit_code(0);
    directory.run_package("--bundle 1.1.0 --previous 1.1.0 --version 1.2.0 --out from-bundle").assert_exit_code(0);
    for bundle_name in ["1.2.0", "from-bundle"] {
        assert_eq!(get_crd_names(&directory, bundle_name), NO_ITEMS);
        assert_eq!(directory.list_finding_ids(&format!("{bundle_name} --previous 1.1.0")), NO_ITEMS);
    }
}

#[test]
fn an_unannotated_crd_that_moves_to_the_sidecar_is_retained_without_conflicting_fields() {
    let directory = create_unannotated_release(WIDGET_CRD_NAME, "Widget");
    let conversion = "conversion: {webhook: {clientConfig: {service: {name: s, namespace: '${DEPLOYER_NAMESPACE}'}}}}";
    let annotations = "metadata: {annotations: {fixed: text, inject-ca-from: '${DEPLOYER_NAMESPACE}/ca'}, ";
    let crd = build_crd(WIDGET_CRD_NAME, "Widget", conversion).replace("metadata: {", annotations);
    package_release(&directory, "1.1.0", &crd.replace("name: v1", "name: v2"), "--previous out").assert_exit_code(0);
    assert_eq!(get_crd_names(&directory, "1.1.0"), [WIDGET_CRD_NAME]);
    let bundle = directory.read_bundle("1.1.0");
    let retained_crd = bundle.list_input_crds()[0];
    assert_eq!(retained_crd["spec"]["versions"], bundle.get_manifest(CRD_KIND, WIDGET_CRD_NAME)["spec"]["versions"]);
    assert_eq!(retained_crd.get_annotation("fixed"), Some("text"));
    assert!(!retained_crd.to_string().contains('$'), "{retained_crd}");
    assert_eq!(directory.list_finding_ids("1.1.0 --previous out"), NO_ITEMS);
    assert_idempotent(&directory, "1.1.0", "");

    package_release(&directory, "1.2.0", &crd, "--previous 1.1.0").assert_exit_code(0);
    assert_eq!(get_crd_names(&directory, "1.2.0"), NO_ITEMS);

    let variable_in_schema = crd.replace("served: true", "served: true, deprecationWarning: '${DEPLOYER_NAMESPACE}'");
    package_release(&directory, "1.1.0", &variable_in_schema, "--previous out")
        .assert_exit_code(2)
        .assert_output_contains("has a variable");
}

#[test]
fn check_reports_an_upgrade_edge_that_skips_the_annotating_release() {
    let directory = create_unannotated_release(WIDGET_CRD_NAME, "Widget");
    package_release(&directory, "1.1.0", "", "--previous out --annotation olm.skipRange=<1.1.0").assert_exit_code(0);
    assert_eq!(directory.list_finding_ids("1.1.0 --previous out"), NO_ITEMS);
    let skip_range = &["metadata", "annotations", "olm.skipRange"][..];
    for (path, value, is_unsafe) in [
        (skip_range, json!("<1.2.0"), true),
        (skip_range, json!(">=0.5.0 <0.6.0 || 1.1.0"), true),
        (skip_range, json!("> 1.0.0 <1.2.0"), true),
        (skip_range, json!(">0.9.x <1.2.0"), true),
        (skip_range, json!(">1.1.0-rc.1 <1.2.0"), true),
        (skip_range, json!(">=1.1.0 <1.2.0"), false),
        (skip_range, json!(">=1.1.x <1.2.0"), false),
        (skip_range, json!(">18446744073709551615.0.0 || nonsense"), false),
        (&["spec", "skips"], json!(["agent.v1.0.0"]), true),
        (&["spec", "skips"], json!(["agent.v1.1.0"]), true),
        (&["spec", "skips"], json!(["no-version"]), true),
        (&["spec", "skips"], json!(["agent.v1.1.1"]), false),
        (&["spec", "replaces"], json!("agent.v1.0.0"), true),
    ] {
        package_release(&directory, "1.2.0", "", "--previous 1.1.0").assert_exit_code(0);
        set_csv_field(&directory, "1.2.0", path, value.clone());
        let ids = directory.list_finding_ids("1.2.0 --previous 1.1.0");
        assert_eq!(ids.iter().any(|id| id == "unsafe-skip"), is_unsafe, "{path:?}: {value}");
    }
    package_release(&directory, "1.2.0", "", "--annotation olm.skipRange=<1.2.0").assert_exit_code(0);
    assert_eq!(directory.list_finding_ids("1.2.0 --previous 1.1.0"), ["unsafe-skip"]);
}

#[test]
fn a_skip_is_unsafe_in_any_later_release_that_omits_the_crd() {
    let directory = create_unannotated_release(WIDGET_CRD_NAME, "Widget");
    let crd = build_crd(WIDGET_CRD_NAME, "Widget", "");
    package_release(&directory, "1.1.0", &crd, "--previous out").assert_exit_code(0);
    package_release(&directory, "1.2.0", &crd, "--previous 1.1.0 --annotation olm.skipRange=<1.2.0")
        .assert_exit_code(0);
    assert_eq!(directory.list_finding_ids("1.2.0 --previous 1.1.0"), NO_ITEMS);
    package_release(&directory, "1.3.0", "", "--previous 1.2.0").assert_exit_code(0).assert_output_excludes("warning");
    package_release(&directory, "1.4.0", "", "--previous 1.3.0 --annotation olm.skipRange=<1.4.0")
        .assert_exit_code(0)
        .assert_output_contains("warning: olm.skipRange");
    assert_eq!(directory.list_finding_ids("1.4.0"), ["unsafe-skip"]);
}

#[test]
fn platform_crds_are_excluded_and_project_crds_are_retained() {
    let platform_names = [
        SERVICE_MONITOR_CRD_NAME,
        "volumesnapshots.snapshot.storage.k8s.io",
        "subscriptions.operators.coreos.com",
        "ingresscontrollers.operator.openshift.io",
        "network-attachment-definitions.k8s.cni.cncf.io",
    ];
    let project_names = [
        "certmanagers.operator.openshift.io",
        "localvolumes.local.storage.openshift.io",
        "nodefeatures.nfd.k8s-sigs.io",
        "scrapeconfigs.monitoring.coreos.com",
        "secretproviderclasses.secrets-store.csi.x-k8s.io",
    ];
    let mut manifests = build_daemon_set_yaml("", "");
    for (index, name) in platform_names.iter().chain(&project_names).enumerate() {
        manifests += &build_crd(name, &format!("Kind{index}"), "");
    }
    // Only the excluded CRD defines the plural and scope of `Kind1`.
    manifests += &build_object_yaml("snapshot.storage.k8s.io/v1", "Kind1", "name: example", "");
    manifests += &build_crd("routes.route.openshift.io", "Route", "conversion: {webhook: '${DEPLOYER_NAMESPACE}'}");
    let directory = TestDirectory::new();
    let output = directory.package_manifests(&manifests, "").get_combined_output();
    for name in platform_names {
        assert!(output.contains(&format!("omitted the platform CRD {name}")), "{output}");
    }
    assert_eq!(get_crd_names(&directory, "out"), project_names);
    let bundle = directory.read_bundle("out");
    assert!(bundle.parse_manifests().iter().all(|object| object.get_kind() != CRD_KIND));
    assert!(bundle.get_single_object("Role").to_string().contains("volumesnapshots"));
    assert_idempotent(&directory, "out", "");
}

#[test]
fn a_platform_crd_in_the_input_bundle_is_reported_and_excluded() {
    let directory = create_unannotated_release(SERVICE_MONITOR_CRD_NAME, "ServiceMonitor");
    let examples = json!([{"apiVersion": "monitoring.coreos.com/v1", "kind": "ServiceMonitor"}]).to_string();
    set_csv_field(&directory, "out", &["metadata", "annotations", "alm-examples"], examples.into());
    assert_eq!(directory.list_finding_ids("out"), ["crd-not-kept", "platform-crd"]);
    directory.run_package("--bundle out --out next").assert_exit_code(0);
    assert_eq!(get_crd_names(&directory, "next"), NO_ITEMS);
    assert!(
        !directory.read_bundle("next").get_csv().get_annotation("alm-examples").unwrap().contains("ServiceMonitor")
    );
    assert_eq!(directory.list_finding_ids("next"), NO_ITEMS);
}

#[test]
fn keep_crd_includes_a_platform_crd_and_persists_across_repackaging() {
    let directory = TestDirectory::new();
    let keep_flag = format!("--keep-crd {SERVICE_MONITOR_CRD_NAME}");
    package_release(&directory, "1.0.0", "", &keep_flag)
        .assert_exit_code(2)
        .assert_output_contains("the input has no CRD");
    assert!(!fs::exists(directory.resolve_path("1.0.0")).unwrap());
    directory.package_manifests(
        &(build_daemon_set_yaml("", "") + &build_crd(SERVICE_MONITOR_CRD_NAME, "ServiceMonitor", "")),
        &keep_flag,
    );
    assert_eq!(get_crd_names(&directory, "out"), [SERVICE_MONITOR_CRD_NAME]);
    assert_idempotent(&directory, "out", "");

    let conversion_crd =
        build_crd(SERVICE_MONITOR_CRD_NAME, "ServiceMonitor", "conversion: {webhook: '${DEPLOYER_NAMESPACE}'}");
    directory.package_manifests(&(build_daemon_set_yaml("", "") + &conversion_crd), &keep_flag);
    directory.replace_in_output_file("configmap", "toleration-propagator/kept-crds", "unrelated");
    assert_eq!(directory.list_finding_ids("out"), ["platform-crd"]);
}

#[test]
fn a_previously_unannotated_platform_crd_is_retained_for_one_release() {
    let directory = create_unannotated_release(SERVICE_MONITOR_CRD_NAME, "ServiceMonitor");
    let crd = build_crd(SERVICE_MONITOR_CRD_NAME, "ServiceMonitor", "");
    package_release(&directory, "1.1.0", &crd, "--previous out")
        .assert_exit_code(0)
        .assert_output_contains("retained the CRD")
        .assert_output_excludes("omitted the platform CRD");
    assert_eq!(get_crd_names(&directory, "1.1.0"), [SERVICE_MONITOR_CRD_NAME]);
    assert_eq!(directory.list_finding_ids("1.1.0 --previous out"), NO_ITEMS);
    assert_idempotent(&directory, "1.1.0", "");
    package_release(&directory, "1.2.0", &crd, "--previous 1.1.0").assert_exit_code(0);
    assert_eq!(get_crd_names(&directory, "1.2.0"), NO_ITEMS);
    assert_eq!(directory.list_finding_ids("1.2.0 --previous 1.1.0"), NO_ITEMS);
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_snapshot_crds_of_csi_driver_nfs_are_excluded() {
    let directory = TestDirectory::new();
    std::os::unix::fs::symlink(
        find_test_data_directory().unwrap().join("charts/csi-driver-nfs"),
        directory.resolve_path("chart"),
    )
    .unwrap();
    directory
        .run_package("--chart chart --set externalSnapshotter.enabled=true,volumeSnapshotClass.create=true --out out")
        .assert_exit_code(0)
        .assert_output_contains("omitted the platform CRD volumesnapshotclasses.snapshot.storage.k8s.io");
    assert_eq!(get_crd_names(&directory, "out"), NO_ITEMS);
    assert_eq!(directory.list_finding_ids("out"), NO_ITEMS);
    assert_idempotent(&directory, "out", "");
}

#[test]
fn a_target_of_an_excluded_kind_is_not_validated_against_other_crds_in_the_group() {
    let directory = TestDirectory::new();
    let manifests = build_crd("prometheuses.monitoring.coreos.com", "Prometheus", "")
        + &build_crd("scrapeconfigs.monitoring.coreos.com", "ScrapeConfig", "");
    let target = "{apiVersion: monitoring.coreos.com/v1, kind: Prometheus, name: main, field: spec.tolerations}";
    directory.write_file("targets.yaml", format!("- {target}"));
    directory.package_manifests(&(build_daemon_set_yaml("", "") + &manifests), "-- --targets targets.yaml");
}

#[test]
fn an_unsafe_skip_names_every_affected_crd() {
    let directory = create_unannotated_release(WIDGET_CRD_NAME, "Widget");
    directory.write_file("out/manifests/gadget.yaml", build_crd("gadgets.example.com", "Gadget", ""));
    package_release(&directory, "1.1.0", "", "--previous out").assert_exit_code(0);
    directory.write_file("1.1.0/manifests/part.yaml", build_crd("parts.example.com", "Part", ""));
    package_release(&directory, "1.2.0", "", "--previous 1.1.0").assert_exit_code(0);
    package_release(&directory, "1.3.0", "", "--previous 1.2.0 --annotation olm.skipRange=<1.3.0").assert_exit_code(0);
    directory
        .run_command("check 1.3.0")
        .assert_exit_code(1)
        .assert_output_contains("the CRDs gadgets.example.com, widgets.example.com,")
        .assert_output_contains("the CRD parts.example.com,");
}

#[test]
fn a_malformed_crd_is_reported_with_its_cause() {
    let directory = create_unannotated_release(WIDGET_CRD_NAME, "Widget");
    directory.replace_in_output_file("crd.yaml", "served: true", "served: [true]");
    let expected = "the spec of the CRD widgets.example.com: invalid type: sequence, expected a boolean";
    directory.run_command("check out").assert_exit_code(1).assert_output_contains(expected);
    directory.run_package("--bundle out --out next").assert_exit_code(2).assert_output_contains(expected);
}
