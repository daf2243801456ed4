//! The record ConfigMap, and the verification of its config against the digest annotation of the workloads.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{fixtures::*, harness::client::APPLY_PATCH_TYPE};

const CONFIG_KEY: &str = "subscription-config.json";
const LEGACY_CONFIG_ANNOTATION: &str = "toleration-propagator/subscription-config";
const SECRET_TOKEN: &str = "t0ken-in-the-config";

fn build_config() -> Value {
    json!({"tolerations": [build_no_execute_toleration()], "env": [{"name": "TOKEN", "value": SECRET_TOKEN}]})
}

/// Installs an agent that tolerates the NoExecute taint, then stops the sidecar and deletes the Subscription.
fn install_and_delete_subscription() -> TestNamespace<'static> {
    let namespace = TestNamespace::new();
    drop(namespace.install_sidecar(&build_config(), &[build_daemon_set("agent")]));
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
    namespace.delete_subscription(&build_first_release());
    namespace
}

#[test]
fn a_workload_in_another_namespace_verifies_the_record_digest() {
    run_cases_in_parallel(
        [("DaemonSet", "agent"), ("Deployment", "agent"), ("DaemonSet", "renamed")],
        |(kind, next_name)| {
            let namespace = TestNamespace::new();
            let other_namespace = TestNamespace::new();
            namespace.grant_cross_namespace_permissions(kind, &["agent", "renamed"]);
            drop(namespace.install_sidecar(
                &build_config(),
                &[set_namespace(build_workload(kind, "agent"), &other_namespace.name)],
            ));
            namespace.delete_subscription(&build_first_release());
            namespace.write_objects(
                "manifests.yaml",
                &[set_namespace(build_workload(kind, next_name), &other_namespace.name)],
            );
            let sidecar = namespace.start_sidecar("");
            sidecar.wait_for_log("using the last known config");
            for name in ["agent", next_name] {
                let object = other_namespace.get_object(kind, name);
                assert_eq!(
                    (get_tolerations(&object), get_uid_and_generation(&object).1),
                    (&[build_no_execute_toleration()][..], 1)
                );
            }
            namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
        },
    );
}

#[test]
fn a_renamed_daemon_set_is_created_only_after_the_record_is_readable() {
    let cases = [
        ("daemonsets?", Fault::ErrorStatus(500)),
        ("configmaps", Fault::ErrorStatus(500)),
        ("daemonsets", Fault::ResetConnection),
        ("", Fault::DropRequest),
    ];
    run_cases_in_parallel(cases, |(path_fragment, fault)| {
        let namespace = install_and_delete_subscription();
        namespace.write_objects("manifests.yaml", &[build_daemon_set("renamed")]);
        let history = namespace
            .get_admin_client()
            .watch_objects(&format!("{}?watch=true", namespace.build_object_path("DaemonSet", "")));
        let proxy = FaultProxy::start_server(namespace.get_admin_client());
        let failure_count = AtomicUsize::new(0);
        proxy.set_fault_rule(move |request| {
            let should_fail = request.method == "GET"
                && request.path.contains(path_fragment)
                && failure_count.fetch_add(1, Ordering::SeqCst) < 4;
            if should_fail { fault } else { Fault::None }
        });
        let _sidecar = namespace.start_sidecar_via_proxy(&proxy, "--prune");
        namespace.wait_for_deletion("DaemonSet", "agent");
        let created =
            history.map(|event| event["object"].clone()).find(|object| object.get_name() == "renamed").unwrap();
        assert_eq!(get_tolerations(&created), [build_no_execute_toleration()]);
    });
}

#[test]
fn a_workload_contains_no_uninherited_config() {
    let configs = [
        build_config(),
        json!({"annotations": {"password": SECRET_TOKEN}}),
        json!({"volumes": [{"name": "v", "secret": {"secretName": SECRET_TOKEN}}]}),
    ];
    run_cases_in_parallel(configs, |config| {
        let namespace = TestNamespace::new();
        namespace.prepare_installation(
            &config,
            &[merge_json(
                build_daemon_set("agent"),
                build_annotation_patch("toleration-propagator/inherit", "tolerations"),
            )],
        );
        namespace.run_diff("").assert_exit_code(1).assert_output_excludes(SECRET_TOKEN);
        namespace.run_single_pass("").assert_exit_code(0);
        assert!(!namespace.get_object("DaemonSet", "agent").to_string().contains(SECRET_TOKEN));
        assert!(namespace.get_object("ConfigMap", RECORD_NAME)["data"][CONFIG_KEY].as_text().contains(SECRET_TOKEN));
    });
}

#[test]
fn an_edited_record_changes_no_pod() {
    let forged = json!({"subscription": "", "config": {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}});
    let edits = [
        json!({CONFIG_KEY: forged.to_string()}),
        json!({CONFIG_KEY: null}),
        json!({CONFIG_KEY: "{", "rivals.json": "["}),
    ];
    run_cases_in_parallel(edits, |edit| {
        let namespace = install_and_delete_subscription();
        let before = namespace.get_rollout_snapshot("agent");
        let original_data = namespace.get_object("ConfigMap", RECORD_NAME)["data"].clone();
        // A running sidecar restores the record's config.
        let sidecar = namespace.start_sidecar("--prune");
        namespace.merge_patch_object("ConfigMap", RECORD_NAME, json!({"data": edit}));
        namespace.wait_for_object("ConfigMap", RECORD_NAME, "has the original config", |object| {
            object["data"][CONFIG_KEY] == original_data[CONFIG_KEY]
        });
        drop(sidecar);

        namespace.merge_patch_object("ConfigMap", RECORD_NAME, json!({"data": edit}));
        namespace.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("nothing is applied");
        let sidecar = namespace.start_sidecar("--prune");
        sidecar.wait_for_out_of_sync_count(1);
        assert_eq!(namespace.get_rollout_snapshot("agent"), before);

        namespace.configure_release(&build_first_release(), &build_config());
        sidecar.wait_for_out_of_sync_count(0);
        assert_eq!(namespace.get_rollout_snapshot("agent"), before);
    });
}

#[test]
fn an_edited_inventory_deletes_no_unclaimed_object_and_adds_no_config_reference() {
    let namespace = install_and_delete_subscription();
    let other_namespace = TestNamespace::new();
    namespace.grant_cross_namespace_permissions("DaemonSet", &["agent", "renamed"]);
    let forged = json!({"subscription": "", "config": {"env": [{"name": "LD_PRELOAD", "value": "x"}]}}).to_string();
    let mut workload = namespace.get_object("DaemonSet", "agent");
    workload.set_annotation(CONFIG_DIGEST_ANNOTATION, &toleration_propagator::object::compute_sha256(&forged));
    let metadata_patch = json!({"metadata": {"labels": workload.get_metadata("labels"), "annotations": workload.get_metadata("annotations")}});
    other_namespace.get_admin_client().apply_object(
        &other_namespace.name,
        &merge_json(build_daemon_set("agent"), metadata_patch),
        "toleration-propagator",
    );
    namespace.create_object(&build_config_map("bystander"));
    other_namespace.create_object(&build_daemon_set("renamed"));
    let prefix = format!("DaemonSet.apps/{}", other_namespace.name);
    let inventory = format!("ConfigMap/bystander\nConfigMap\n{prefix}/agent\n{prefix}/renamed\n../../x");
    namespace.merge_patch_object(
        "ConfigMap",
        RECORD_NAME,
        json!({"data": {CONFIG_KEY: forged, "inventory": inventory}}),
    );
    namespace.write_objects("manifests.yaml", &[build_daemon_set("renamed")]);
    namespace.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("nothing is applied");
    assert!(namespace.find_object("DaemonSet", "renamed").is_none());

    namespace.configure_release(&build_first_release(), &build_config());
    namespace
        .run_single_pass("--prune")
        .assert_exit_code(0)
        .assert_output_contains(&format!("{}/agent pruned", namespace.name));
    assert!(
        namespace.find_object("ConfigMap", "bystander").is_some()
            && other_namespace.find_object("DaemonSet", "renamed").is_some()
    );
}

#[test]
fn a_deleted_record_is_recreated_with_the_owners_of_the_managed_objects() {
    let namespace = install_and_delete_subscription();
    let _sidecar = namespace.start_sidecar("");
    let before = namespace.get_object("ConfigMap", RECORD_NAME);
    namespace.delete_object("ConfigMap", RECORD_NAME);
    let after = namespace.wait_for_object("ConfigMap", RECORD_NAME, "is recreated", |object| {
        get_uid_and_generation(object) != get_uid_and_generation(&before)
    });
    assert_eq!(
        (&after["data"], get_owner_names(&after)),
        (&before["data"], get_owner_names(&namespace.get_object("DaemonSet", "agent")))
    );
}

/// Applies `manifest` in format 1: one owner reference, a claim with fewer fields, and the config in a workload
/// annotation.
fn apply_as_format_1(namespace: &TestNamespace<'_>, manifest: Value) {
    let deployer = namespace.get_object("Deployment", "deployer");
    let claim = json!({"namespace": namespace.name, "name": "deployer", "uid": deployer.get_metadata("uid"), "created": deployer.get_metadata("creationTimestamp"),
        "lineage": format!("{}/agent", namespace.name), "release": "0123456789ab", "generation": 1});
    let mut metadata_patch = json!({"metadata": {"labels": {MANAGED_LABEL: "true"}, "annotations": {CLAIM_ANNOTATION: claim.to_string()}, "ownerReferences": [build_owner_reference(&deployer)]}});
    if manifest.get_kind() == "DaemonSet" {
        metadata_patch.set_annotation(LEGACY_CONFIG_ANNOTATION, &build_config().to_string());
        let container = json!({"name": "main", "image": AGENT_IMAGE, "env": build_config()["env"]});
        metadata_patch = merge_json(
            metadata_patch,
            build_pod_patch(json!({"tolerations": [build_no_execute_toleration()], "containers": [container]})),
        );
    }
    let path = format!(
        "{}?force=true&fieldManager=toleration-propagator",
        namespace.build_object_path(manifest.get_kind(), manifest.get_name())
    );
    namespace.get_admin_client().send_json_checked(
        "PATCH",
        &path,
        APPLY_PATCH_TYPE,
        &merge_json(manifest, metadata_patch),
    );
}

#[test]
fn format_1_is_taken_over_without_a_rollout_or_a_lost_toleration() {
    run_cases_in_parallel(
        [("deployer", false), ("deployer-2", false), ("deployer", true)],
        |(deployment, is_record_rejected)| {
            let namespace = TestNamespace::new();
            namespace.prepare_installation(&build_config(), &[build_daemon_set("agent")]);
            apply_as_format_1(&namespace, build_daemon_set("agent"));
            apply_as_format_1(&namespace, build_config_map("dropped"));
            namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
            let before = namespace.get_rollout_snapshot("agent");
            namespace.delete_subscription(&build_first_release());
            let new = Release::new(deployment, "2.0.0");
            namespace.deploy_release(&new, &Value::Null);
            let command_line =
                format!("run --deployment {deployment} --manifests manifests.yaml --prune --prune-kind ConfigMap");
            let proxy = FaultProxy::start_server(namespace.get_admin_client());
            if is_record_rejected {
                proxy.set_fault_rule(|request| {
                    if request.method == "PATCH" && request.path.contains(RECORD_NAME) {
                        Fault::ErrorStatus(403)
                    } else {
                        Fault::None
                    }
                });
                drop(namespace.build_command_for_server(&proxy.url, &command_line).spawn_sidecar().wait_until_ready());
                assert!(
                    namespace.get_object("DaemonSet", "agent").get_annotation(LEGACY_CONFIG_ANNOTATION).is_some(),
                    "the annotation must be retained while it is the only copy of the config"
                );
            }
            for _ in 0..2 {
                let _sidecar = namespace.build_command(&command_line).spawn_sidecar().wait_until_ready();
                namespace.wait_for_object(
                    "DaemonSet",
                    "agent",
                    "no longer has the legacy config annotation",
                    |object| object.get_annotation(LEGACY_CONFIG_ANNOTATION).is_none(),
                );
                namespace
                    .build_kubectl_command("delete deployment -l olm.owner=agent.v1.0.0")
                    .run_to_completion()
                    .assert_exit_code(0);
                namespace.wait_for_deletion("ConfigMap", "dropped");
                assert_eq!(namespace.get_rollout_snapshot("agent"), before);
            }
        },
    );
}

#[test]
fn a_format_1_annotation_on_a_paused_workload_is_ignored_until_unpaused() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&build_config(), &[build_daemon_set("agent"), build_daemon_set("second")]);
    apply_as_format_1(&namespace, build_daemon_set("agent"));
    namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch(PAUSED_ANNOTATION, "true"));
    namespace.delete_subscription(&build_first_release());
    let _sidecar = namespace.start_sidecar("");
    assert!(namespace.find_object("DaemonSet", "second").is_none());
    namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch(PAUSED_ANNOTATION, Value::Null));
    namespace.wait_for_tolerations("DaemonSet", "second", &[build_no_execute_toleration()]);
    assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).1, 1);
}
