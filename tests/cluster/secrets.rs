use crate::fixtures::*;

/// The Secret's value, its base64, and the Subscription's two values.
const PASSWORDS: [&str; 4] = ["s3cret-in-data", "czNjcmV0LWluLWRhdGE=", "first-pw-in-env", "second-pw-in-env"];

fn build_secret(name: &str, value: impl Into<Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"password": value.into()}})
}

fn build_config(password: &str) -> Value {
    json!({"env": [{"name": "PASSWORD", "value": password}]})
}

#[test]
fn no_password_appears_in_a_log_event_metric_diff_or_error() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("Secret", &["plain", "echoed", "numeric", "docker"]);
    for kind in ["Job", "Pod", "ConfigMap"] {
        namespace.grant_kind_permissions(kind, &[]);
    }
    namespace.install_webhook(&build_secret("probe", "x"), |object| {
        if object.get_name() == "echoed" { Err(format!("not this one: {}", object["data"])) } else { Ok(json!([])) }
    });
    let config_map =
        merge_json(build_config_map("carrier"), json!({"data": {"url": "postgres://user:${PASSWORD}@db"}}));
    namespace.prepare_installation(
        &build_config(PASSWORDS[2]),
        &[
            build_secret("plain", "earlier"),
            build_daemon_set("agent"),
            build_workload("Job", "job"),
            build_workload("Pod", "pod"),
            config_map.clone(),
        ],
    );
    namespace.write_objects("exported.yaml", &[build_secret("plain", PASSWORDS[0])]);
    namespace.run_single_pass("--var PASSWORD").assert_exit_code(0);
    namespace.build_kubectl_command("apply -f exported.yaml").run_to_completion().assert_exit_code(0);

    namespace.configure_release(&build_first_release(), &build_config(PASSWORDS[3]));
    let invalid_patch = build_pod_patch(json!({"hostname": "${PASSWORD}!", "priority": 1}));
    namespace.write_objects(
        "manifests.yaml",
        &[
            build_secret("plain", format!("{}-2", PASSWORDS[0])),
            build_secret("echoed", PASSWORDS[0]),
            build_secret("numeric", 86_753_091),
            merge_json(
                build_secret("docker", "x"),
                json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": PASSWORDS[0]}}),
            ),
            build_daemon_set("agent"),
            merge_json(build_daemon_set("misused"), invalid_patch),
            add_replace_annotation(merge_json(build_workload("Job", "job"), build_image_patch(""))),
            add_replace_annotation(merge_json(build_workload("Pod", "pod"), json!({"spec": {"hostname": "-"}}))),
            config_map,
        ],
    );
    let diff = namespace
        .build_command("diff --var PASSWORD --deployment deployer --manifests manifests.yaml")
        .env("PROPAGATOR_LOG", "trace")
        .run_to_completion();
    let diff = diff
        .assert_exit_code(1)
        .assert_output_contains("*** (before)")
        .assert_output_contains("*** (after)")
        .assert_output_contains("not this one");
    let sidecar = namespace
        .build_sidecar_command(&build_first_release(), "--var PASSWORD --manifests manifests.yaml")
        .env("PROPAGATOR_LOG", "trace")
        .spawn_sidecar()
        .wait_until_ready();
    for name in ["echoed", "numeric", "docker", "misused", "job", "pod"] {
        namespace.wait_for_event(&format!("/{name} was rejected"));
    }
    let status = namespace
        .build_admin_command("status --deployment deployer")
        .run_to_completion()
        .assert_output_contains("env: PASSWORD");

    for output in [
        diff.get_combined_output(),
        sidecar.get_log(),
        namespace.list_events().join("\n"),
        sidecar.fetch_endpoint("/metrics").1,
        status.get_combined_output(),
    ] {
        for password in PASSWORDS.into_iter().chain(["86753091"]) {
            assert!(!output.contains(password), "{password} in:\n{output}");
        }
    }
}
