//! Stored formats and metric names, read from a real control plane. This file must not import the library crate.
//!
//! Namespaces have fixed names, because they are inputs of the pinned digests.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::{Value, json};

use crate::{
    fixtures::{
        add_replace_annotation, build_config_map, build_daemon_set, build_first_release, build_no_schedule_toleration,
        build_object, build_workload,
    },
    harness::{
        golden::{assert_golden_json, assert_golden_text, get_golden_path, normalize_json},
        owner::get_control_plane_with_policies,
        program::{CommandRunner, SidecarProcess},
        test_namespace::{SERVICE_ACCOUNT, TestNamespace},
        wait_for_quiet_period, wait_for_value, wait_until,
    },
};

const RECORD_NAME: &str = "toleration-propagator-agent";
/// Keys whose values vary between runs: UIDs, timestamps, and digests of a UID or of the program's version.
const VOLATILE_KEYS: [&str; 12] = [
    "uid",
    "subscription",
    "created",
    "since",
    "addedAt",
    "againAt",
    "repairedAt",
    "driftedAt",
    "release",
    "ownership",
    "rest",
    "toleration-propagator/config-digest",
];

fn create_test_namespace(namespace: &str) -> TestNamespace<'static> {
    let test_namespace =
        TestNamespace::new_without_permissions(get_control_plane_with_policies(), namespace, SERVICE_ACCOUNT);
    test_namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
    test_namespace
}

fn build_run_command(namespace: &TestNamespace<'_>, flags: &str) -> Command {
    let mut command = namespace.build_admin_command(&format!("run --deployment deployer {flags}"));
    command.env("OPERATOR_CONDITION_NAME", "agent.v1.0.0");
    command
}

/// Returns the labels and annotations of `object` that have the prefix `toleration-propagator/`.
fn extract_metadata(object: &Value) -> Value {
    let filter_keys = |section: &str| {
        let mut fields = object["metadata"][section].as_object().cloned().unwrap_or_default();
        fields.retain(|key, _| key.starts_with("toleration-propagator/"));
        fields
    };
    json!({"labels": filter_keys("labels"), "annotations": filter_keys("annotations")})
}

fn read_record_json(namespace: &TestNamespace<'_>, key: &str) -> Value {
    let record = namespace.find_object("ConfigMap", RECORD_NAME).unwrap_or_default();
    record["data"][key].as_str().map_or(Value::Null, |text| serde_json::from_str(text).unwrap())
}

#[track_caller]
fn assert_stored_json(file_name: &str, actual: &Value) {
    assert_golden_json(file_name, normalize_json(actual, &VOLATILE_KEYS));
}

/// Lists the name and type of each metric, and the name and label names of each series.
fn list_metrics(process: &SidecarProcess) -> String {
    let (_, body) = process.fetch_endpoint("/metrics");
    let format_line = |line: &str| {
        if line.starts_with('#') {
            return line.starts_with("# TYPE").then(|| format!("{line}\n"));
        }
        Some(line.rsplit_once(' ')?.0.split('"').step_by(2).collect::<String>() + "\n")
    };
    body.lines().filter_map(format_line).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn managed_objects_and_metrics_match_the_golden_files() {
    let namespace = create_test_namespace("golden-managed");
    let manifests = [
        build_daemon_set("agent"),
        build_config_map("settings"),
        build_object("Secret", "token", json!({"stringData": {"key": "value"}})),
        build_object("ServiceAccount", "agent", json!({"imagePullSecrets": [{"name": "registry"}]})),
        add_replace_annotation(build_workload("Job", "setup")),
    ];
    namespace.write_objects("manifests.yaml", &manifests);
    let sidecar = build_run_command(&namespace, "--manifests manifests.yaml").spawn_sidecar().wait_until_ready();
    let mut stored = json!({});
    for manifest in &manifests {
        let kind = manifest["kind"].as_str().unwrap();
        let name = manifest["metadata"]["name"].as_str().unwrap();
        stored[kind] = extract_metadata(&namespace.get_object(kind, name));
    }
    let record = namespace.get_object("ConfigMap", RECORD_NAME);
    stored["record"] = extract_metadata(&record);
    // The record's key digests cover the Subscription's UID.
    stored["record"] = normalize_json(&stored["record"], &["toleration-propagator/key-digests"]);
    stored["record"]["data"] = record["data"].clone();
    let inventory = record["data"]["inventory"].as_str().unwrap().lines().filter(|line| !line.starts_with('#'));
    stored["record"]["data"]["inventory"] = inventory.collect();
    assert_stored_json("managed-objects.json", &stored);
    assert_golden_text("run-metrics.txt", &list_metrics(&sidecar));
    assert_golden_text(
        "status-metrics.txt",
        &list_metrics(&namespace.build_admin_command("status").spawn_sidecar().wait_until_ready()),
    );
    namespace.wait_for_event("Applied: ");
}

#[test]
fn rivals_json_matches_the_golden_file_and_foreign_digests_cost_one_repair() {
    const KEY: &str = "ConfigMap/golden-rivals/settings";
    let namespace = create_test_namespace("golden-rivals");
    namespace.write_objects("manifests.yaml", &[build_config_map("settings")]);
    let start_sidecar =
        || build_run_command(&namespace, "--manifests manifests.yaml").spawn_sidecar().wait_until_ready();
    let edit_object = || namespace.merge_patch_object("ConfigMap", "settings", json!({"data": {"key": "edited"}}));
    drop(start_sidecar());

    // Store an entry in the format of release c568e71, with digests that this release cannot reproduce.
    let now = k8s_openapi::jiff::Timestamp::now().as_millisecond();
    let synced =
        json!({"content": u64::MAX, "ownership": 1, "fingerprint": {"template": 2, "replicas": null, "rest": 3}});
    let backoff_state = json!({KEY: {"repairs": 30, "repairedAt": now, "driftedAt": now, "synced": synced}});
    namespace.merge_patch_object("ConfigMap", RECORD_NAME, json!({"data": {"rivals.json": backoff_state.to_string()}}));
    edit_object();
    let _sidecar = start_sidecar();
    wait_until("the digests are replaced", || read_record_json(&namespace, "rivals.json")[KEY]["synced"] != synced);
    assert_eq!(namespace.get_object("ConfigMap", "settings")["data"]["key"], "ours");

    edit_object();
    wait_until("the drift is recorded", || read_record_json(&namespace, "rivals.json")[KEY]["driftedAt"].is_number());
    assert_eq!(namespace.get_object("ConfigMap", "settings")["data"]["key"], "edited");
    assert_stored_json("rivals.json", &read_record_json(&namespace, "rivals.json"));
}

/// Release c568e71 stores the same `targets.json`.
#[test]
fn settings_digest_and_readd_counts_match_the_golden_file() {
    let namespace = create_test_namespace("golden-settings");
    namespace.create_object(&build_config_map("target"));
    fs::copy(get_golden_path("input/targets.yaml"), namespace.directory.join("targets.yaml")).unwrap();
    let _sidecar = build_run_command(&namespace, "--targets targets.yaml").spawn_sidecar().wait_until_ready();
    let wait_for_patch = || {
        namespace
            .wait_for_object("ConfigMap", "target", "is patched", |target| target["data"]["TOLERATIONS"].is_string())
    };
    let patched = extract_metadata(&wait_for_patch());
    for _ in 0..4 {
        wait_for_patch();
        namespace.merge_patch_object("ConfigMap", "target", json!({"data": {"TOLERATIONS": null}}));
    }
    wait_until("givenUp is recorded", || read_record_json(&namespace, "targets.json").to_string().contains("givenUp"));
    assert_stored_json("targets.json", &read_record_json(&namespace, "targets.json"));
    assert_stored_json("added-by-sidecar.json", &patched);
}

#[test]
fn policies_match_the_golden_files() {
    const KEY: &str = "DaemonSet.apps/golden-policy/engine";
    let namespace = create_test_namespace("golden-policy");
    namespace.create_object(&build_daemon_set("engine"));
    // A second DaemonSet is required, because a policy that excludes all selected objects is deleted.
    namespace.create_object(&build_daemon_set("other"));
    fs::write(namespace.directory.join("targets.yaml"), "- {kind: DaemonSet, name: '*'}").unwrap();
    let sidecar = build_run_command(&namespace, "--targets targets.yaml").spawn_sidecar().wait_until_ready();
    let collect_policies = || {
        let mut policies = json!({});
        for plural in ["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"] {
            for policy in namespace
                .get_admin_client()
                .list_objects(&format!("/apis/admissionregistration.k8s.io/v1beta1/{plural}"))
            {
                let name = policy["metadata"]["name"].as_str().unwrap();
                if name.contains(&namespace.name) {
                    policies[plural][name] = extract_metadata(&policy);
                }
            }
        }
        policies
    };
    let target = namespace.wait_for_tolerations("DaemonSet", "engine", &[build_no_schedule_toleration()]);
    assert_stored_json("policy.json", &json!({"policies": collect_policies(), "target": extract_metadata(&target)}));

    let mut reapply_counts = wait_for_value("the target is recorded", || {
        let counts = read_record_json(&namespace, "targets.json");
        (counts[KEY].is_object() && counts.to_string().contains("/other")).then_some(counts)
    });
    drop(sidecar);
    reapply_counts[KEY]["givenUp"] = "recreates".into();
    namespace.merge_patch_object(
        "ConfigMap",
        RECORD_NAME,
        json!({"data": {"targets.json": reapply_counts.to_string()}}),
    );
    let _sidecar = build_run_command(&namespace, "--targets targets.yaml").spawn_sidecar().wait_until_ready();
    let policies = wait_for_value("the policy excludes the target", || {
        let policies = collect_policies();
        policies.to_string().contains("except").then_some(policies)
    });
    assert_stored_json(
        "policy-given-up.json",
        &json!({"policies": policies, "targets.json": read_record_json(&namespace, "targets.json")}),
    );
}

#[test]
fn annotations_of_tolerate_match_the_golden_file() {
    let namespace = create_test_namespace("golden-tolerate");
    let mut engine = build_daemon_set("engine");
    engine["spec"]["template"]["spec"]["tolerations"] = json!([{"key": "existing", "operator": "Exists"}]);
    namespace.get_admin_client().apply_object(&namespace.name, &engine, "owner");
    namespace.create_object(&json!({"apiVersion": "operators.coreos.com/v1alpha1", "kind": "Subscription", "metadata": {"name": "custom"}, "spec": {"sets": [{"zone": "a"}]}}));
    for arguments in [
        "ds/engine --no-policy",
        "subscriptions.operators.coreos.com/custom --field spec.sets[0].tolerations --start-with first",
    ] {
        namespace
            .build_admin_command(&format!("tolerate {arguments} --toleration a=b:NoSchedule --verify-for 1ms"))
            .run_to_completion()
            .assert_exit_code(0);
    }
    let stored = [namespace.get_object("DaemonSet", "engine"), namespace.get_object("Subscription", "custom")];
    assert_stored_json("added-by-tolerate.json", &stored.iter().map(extract_metadata).collect());
}

#[test]
fn shared_grants_match_the_golden_file() {
    let namespaces = [("golden-grants-a", "pods"), ("golden-grants-b", "nodes")].map(|(namespace, resource)| {
        let test_namespace = create_test_namespace(namespace);
        let rules = json!({"rules": [{"apiGroups": [""], "resources": [resource], "verbs": ["get"]}]});
        test_namespace.write_objects("manifests.yaml", &[build_object("ClusterRole", "golden-shared", rules)]);
        build_run_command(&test_namespace, "--once --manifests manifests.yaml").run_to_completion().assert_exit_code(0);
        // The newer Deployment claims the ClusterRole, and `creationTimestamp` has a resolution of one second.
        wait_for_quiet_period();
        test_namespace
    });
    assert_stored_json(
        "shared-grants.json",
        &extract_metadata(&namespaces[0].get_object("ClusterRole", "golden-shared")),
    );
}
