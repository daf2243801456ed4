//! The old and the new sidecar pod of one Deployment never revert each other's writes.

use std::process::Command;

use toleration_propagator::{manifest, manifest::files};

use crate::fixtures::*;

fn build_pod_command(namespace: &TestNamespace<'_>, flags: &str, image: &str) -> Command {
    let mut command =
        namespace.build_sidecar_command(&build_first_release(), &format!("--manifests manifests.yaml {flags}"));
    command.env("RELATED_IMAGE_AGENT", image);
    command
}

fn prepare_test_namespace() -> TestNamespace<'static> {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(
        &json!({"tolerations": [build_exists_toleration("a")]}),
        &[merge_json(build_daemon_set("agent"), build_image_patch("${RELATED_IMAGE_AGENT}"))],
    );
    namespace
}

#[track_caller]
fn assert_stable_generation(namespace: &TestNamespace<'_>, generation: i64) {
    namespace.assert_no_writes(|| {});
    assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")).1, generation);
}

#[test]
fn any_difference_between_two_sidecar_pods_causes_one_rollout() {
    let differences = [
        ("--alias a=b", AGENT_IMAGE),
        ("", "example.com/agent:2"),
        ("--var RELATED_IMAGE_AGENT=example.com/agent:2", AGENT_IMAGE),
        ("--manifests more.yaml", "example.com/agent:2"),
    ];
    run_cases_in_parallel(differences, |(flags, image)| {
        let namespace = prepare_test_namespace();
        namespace.write_objects("more.yaml", &[build_config_map("more")]);
        let _old_sidecar = build_pod_command(&namespace, "--prune", AGENT_IMAGE).spawn_sidecar().wait_until_ready();
        namespace.merge_patch_object("Deployment", "deployer", build_pod_patch(json!({"hostname": "second"})));
        let _new_sidecar = build_pod_command(&namespace, flags, image).spawn_sidecar().wait_until_ready();
        // A third pod template, whose pod has not started, does not change the precedence of the two running sidecars.
        namespace.merge_patch_object("Deployment", "deployer", build_pod_patch(json!({"hostname": "third"})));
        assert_stable_generation(&namespace, 2);

        namespace.merge_patch_object("Deployment", "deployer", build_pod_patch(json!({"hostname": null})));
        namespace
            .wait_for_object("DaemonSet", "agent", "is rolled back", |object| get_uid_and_generation(object).1 == 3);
        assert_stable_generation(&namespace, 3);
    });
}

#[test]
fn a_restarted_old_pod_remains_superseded_until_the_new_pod_is_deleted() {
    let namespace = prepare_test_namespace();
    let start_sidecar = |name: &str, image| {
        build_pod_command(&namespace, "", image).env("HOSTNAME", name).spawn_sidecar().wait_until_ready()
    };
    for name in ["deployer-a", "deployer-b"] {
        namespace.create_object(&build_workload("Pod", name));
    }
    let _new_sidecar = start_sidecar("deployer-b", "example.com/agent:2");
    let _restarted = start_sidecar("deployer-a", AGENT_IMAGE);
    assert_stable_generation(&namespace, 1);
    namespace.delete_object("Pod", "deployer-b");
    namespace.wait_for_object("DaemonSet", "agent", "has the old pod's image", |object| {
        get_main_container(object)["image"] == AGENT_IMAGE
    });
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
}

#[test]
fn an_old_pod_does_not_recreate_objects_pruned_by_the_new_pod() {
    let namespace = prepare_test_namespace();
    namespace.write_objects("more.yaml", &[build_config_map("dropped")]);
    let _old_sidecar =
        build_pod_command(&namespace, "--manifests more.yaml", AGENT_IMAGE).spawn_sidecar().wait_until_ready();
    namespace.merge_patch_object("Deployment", "deployer", build_pod_patch(json!({"hostname": "second"})));
    let _new_sidecar = build_pod_command(&namespace, "--prune", AGENT_IMAGE).spawn_sidecar().wait_until_ready();
    namespace.wait_for_deletion("ConfigMap", "dropped");
    assert_stable_generation(&namespace, 1);
    assert!(namespace.find_object("ConfigMap", "dropped").is_none());
}

#[test]
fn an_old_pod_does_not_apply_a_changed_value_from() {
    let namespace = prepare_test_namespace();
    let build_config = |key: &str, toleration: &str| {
        let value_from = json!({"configMapKeyRef": {"name": "images", "key": key}});
        json!({"tolerations": [build_exists_toleration(toleration)], "env": [{"name": "RELATED_IMAGE_AGENT", "valueFrom": value_from}]})
    };
    namespace.configure_release(&build_first_release(), &build_config("one", "a"));
    let old_sidecar = build_pod_command(&namespace, "", AGENT_IMAGE).spawn_sidecar().wait_until_ready();
    namespace.configure_release(&build_first_release(), &build_config("two", "b"));
    old_sidecar.wait_for_log("RELATED_IMAGE_AGENT has no value");
    let _new_sidecar = build_pod_command(&namespace, "", "example.com/agent:2").spawn_sidecar().wait_until_ready();
    assert_stable_generation(&namespace, 2);
    assert_eq!(get_tolerations(&namespace.get_object("DaemonSet", "agent")), [build_exists_toleration("b")]);
}

#[test]
fn an_old_pod_detects_changed_manifests_from_the_deployment() {
    let containers = [
        json!({"args": ["run", "--manifests-sha256=next"]}),
        json!({"args": ["run", "--manifests-sha256", "next"]}),
        json!({"command": ["/toleration-propagator", "run", "--manifests-sha256", "next"]}),
        json!({"command": ["/toleration-propagator", "run", "--manifests-sha256"], "args": ["next"]}),
    ];
    run_cases_in_parallel(containers, |container| {
        let namespace = TestNamespace::new();
        let mut release = build_first_release();
        json_patch::merge(&mut release.deployment_spec["template"]["spec"]["containers"][0], &container);
        namespace.configure_release(&release, &json!({}));
        namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
        let digest =
            manifest::compute_digest([&files::read_file(&namespace.directory.join("manifests.yaml")).unwrap()]);
        namespace
            .run_single_pass(&format!("--manifests-sha256 {digest}"))
            .assert_exit_code(1)
            .assert_output_contains("now specifies different manifests");
        assert_eq!(namespace.list_write_requests(), [""; 0]);
    });
}

#[test]
fn an_old_pod_does_not_propagate_tolerations_ignored_by_the_new_arguments() {
    let namespace = TestNamespace::new();
    let old_sidecar = namespace.install_sidecar(&json!({}), &[build_daemon_set("agent")]);
    let mut release = build_first_release();
    release.deployment_spec["template"]["spec"]["tolerations"] = json!([build_exists_toleration("own")]);
    release.deployment_spec["template"]["spec"]["containers"][0]["args"] = json!(["run", "--ignore-toleration=own"]);
    namespace.deploy_release(&release, &json!({}));
    old_sidecar.wait_for_log("now specifies different sidecar arguments");
    let _new_sidecar = namespace.start_sidecar("--ignore-toleration=own");
    assert_stable_generation(&namespace, 1);
}
