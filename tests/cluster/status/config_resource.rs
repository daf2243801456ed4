//! The fixes for an operator that has a config resource.

use std::fs;

use toleration_propagator::object::keys;

use super::*;
use crate::harness::{bundle::Bundle, program::build_propagator_command};

const CONFIG_KIND: &str = "FixConfig.status.example.com";
const CONFIG_CRD_NAME: &str = "fixconfigs.status.example.com";

fn apply_config(namespace: &TestNamespace<'_>, name: &str, spec: &Value) -> CommandOutput {
    let config = json!({"apiVersion": "status.example.com/v1alpha1", "kind": "FixConfig", "metadata": {"name": name}, "spec": spec});
    namespace.write_objects("config.yaml", &[config]);
    namespace.build_kubectl_command("apply -f config.yaml").run_to_completion()
}

#[test]
fn under_olm_v1_the_fix_patches_the_config_resource_of_a_generated_bundle() {
    let namespace =
        TestNamespace::new_without_permissions(ControlPlane::get_shared_instance(), "config-fix", "deployer");
    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
    build_propagator_command(&format!(
        "package --manifests manifests.yaml --name agent --version 1.0.0 --image example.com/sidecar:1 --out bundle \
         --deployment deployer --config-kind {CONFIG_KIND}"
    ))
    .current_dir(&namespace.directory)
    .run_to_completion()
    .assert_exit_code(0);
    let (release, mut command) =
        namespace.install_bundle(&Bundle::from_directory(&namespace.directory.join("bundle")), "1.0.0", None);
    namespace.create_object(&json!({"apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": "deployer", "labels": {keys::OLM_V1_OWNER_LABEL: "agent"}},
        "spec": merge_json(release.deployment_spec, json!({"replicas": 0}))}));
    let _sidecar = command.env_remove("OPERATOR_CONDITION_NAME").spawn_sidecar().wait_until_ready();
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);

    let run_command = |command_line: &str| namespace.build_admin_command(command_line).run_to_completion();
    let expected_command = format!("kubectl patch {CONFIG_CRD_NAME}");
    let output = run_command(&format!("status ds/agent --node {NO_SCHEDULE_NODE}"));
    run_printed_fix(&namespace, &output.assert_output_contains(&expected_command));
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);

    apply_config(&namespace, "other", &json!({})).assert_output_contains("metadata.name must be default");
    let resources = json!({"containers": {"main": {"resources": {"limits": {"memory": "2 gigs"}}}}});
    apply_config(&namespace, "default", &json!({"workloads": {"agent": resources}}))
        .assert_output_contains("limits.memory");
    let values = json!({"values": {"private-key": [{"name": "private-value"}]}});
    apply_config(&namespace, "default", &values).assert_exit_code(0);
    let entry = get_fix_entry(&namespace, "agent", &format!("--node {NO_EXECUTE_NODE}"));
    assert!(entry["fix"].as_text().contains(&expected_command), "{entry}");
    let saved_text = fs::read_to_string(namespace.directory.join("agent.json")).unwrap();
    // An Event names the path of the unknown value.
    let saved_text = saved_text.replace("spec.values.private-key is not applied", "");
    assert!(!saved_text.contains("private-"), "{saved_text}");
    for file_flag in ["", "-f agent.json"] {
        run_command(&format!("status --deployment deployer {file_flag}"))
            .assert_output_contains("tolerations: keep-out");
    }

    let output = run_command("tolerate ds/agent --toleration :NoExecute").assert_exit_code(1);
    run_printed_fix(&namespace, &output.assert_output_contains(&expected_command));
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE, NO_EXECUTE_NODE]);
    wait_until("kubectl get shows Ready and the pod counts", || {
        let output =
            namespace.build_kubectl_command(&format!("get {CONFIG_CRD_NAME} --no-headers")).run_to_completion();
        output.stdout.split_whitespace().take(3).eq(["default", "True", "3/3"])
    });
    namespace.assert_no_forbidden_requests("deployer");
}
