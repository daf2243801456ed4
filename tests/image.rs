//! Builds the `scratch` release image, and runs it with an arbitrary UID, as OpenShift does.
//!
//! These tests require buildah, so only `cargo test --test image` runs them.

mod harness;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use harness::{
    Json,
    bundle::Bundle,
    control_plane::{ControlPlane, NO_SCHEDULE_NODE, UNTAINTED_NODE},
    olm::build_subscription_crd,
    program::CommandRunner,
    test_namespace::TestNamespace,
};
use serde_json::json;

const REPOSITORY_PATH: &str = env!("CARGO_MANIFEST_DIR");

/// Builds a command that runs buildah, or a script if `command_line` starts with `.ci/`, with storage in `directory`.
fn build_buildah_command(directory: &Path, command_line: &str) -> Command {
    let storage =
        format!("[storage]\ndriver = 'vfs'\ngraphroot = '{0}/images'\nrunroot = '{0}/run'\n", directory.display());
    fs::write(directory.join("storage.conf"), storage).unwrap();
    let mut arguments = command_line.split_whitespace();
    let mut command = Command::new(if command_line.starts_with(".ci/") {
        Path::new(REPOSITORY_PATH).join(arguments.next().unwrap())
    } else {
        "buildah".into()
    });
    command.args(arguments).env("CONTAINERS_STORAGE_CONF", directory.join("storage.conf"));
    command.env("BUILDAH_ISOLATION", "chroot").stdin(Stdio::null());
    command
}

#[test]
fn each_architecture_gets_the_matching_binary_or_the_build_fails() {
    let temp_directory = tempfile::tempdir().unwrap();
    let (directory, context) = (temp_directory.path(), temp_directory.path().join("context"));
    let architectures = [("amd64", "x86_64"), ("arm64", "aarch64"), ("ppc64le", "powerpc64le"), ("s390x", "s390x")];
    let get_binary_path = |rust_architecture: &str| {
        context.join(format!("target/{rust_architecture}-unknown-linux-gnu/release/toleration-propagator"))
    };
    for (architecture, rust_architecture) in architectures {
        fs::create_dir_all(get_binary_path(rust_architecture).parent().unwrap()).unwrap();
        fs::write(get_binary_path(rust_architecture), architecture).unwrap();
    }
    let files = ["-a", "Containerfile", ".dockerignore", "LICENSE", ".ci"];
    Command::new("cp").args(files).arg(&context).current_dir(REPOSITORY_PATH).run_to_completion().assert_exit_code(0);
    let build_image = |platforms: &str| {
        build_buildah_command(directory, &format!("build --target minimal --manifest all --platform {platforms}"))
            .arg(&context)
            .run_to_completion()
    };
    build_image("linux/amd64,linux/arm64,linux/ppc64le,linux/s390x").assert_exit_code(0);
    for (architecture, _) in architectures {
        build_buildah_command(directory, &format!("from --pull-never --arch {architecture} --name {architecture} all"))
            .run_to_completion()
            .assert_exit_code(0);
        let mount_point = build_buildah_command(directory, &format!("mount {architecture}"))
            .run_to_completion()
            .assert_exit_code(0)
            .stdout;
        assert_eq!(
            fs::read_to_string(Path::new(mount_point.trim()).join("toleration-propagator")).unwrap(),
            architecture
        );
    }
    build_buildah_command(directory, "build").arg(&context).run_to_completion().assert_exit_code(0);
    fs::remove_file(get_binary_path("s390x")).unwrap();
    build_image("linux/arm64").assert_exit_code(0);
    assert_ne!(build_image("linux/s390x").assert_output_contains("s390x/toleration-propagator").exit_code, Some(0));
}

#[test]
fn the_released_image_becomes_ready_as_an_arbitrary_user_with_a_mounted_token() {
    let repository = Path::new(REPOSITORY_PATH);
    let control_plane = ControlPlane::start_with_nodes(&[build_subscription_crd()]);
    let namespace = TestNamespace::new_without_permissions(&control_plane, "operators", "node-agent-deployer");
    let build_command = |command_line: &str| build_buildah_command(&namespace.directory, command_line);
    let architecture = build_command("info --format {{.host.arch}}").run_to_completion().assert_exit_code(0).stdout;
    let mut release_command = build_command(&format!(".ci/release image sidecar {architecture}"));
    harness::program::remove_cargo_variables(&mut release_command).run_to_completion().assert_exit_code(0);
    build_command("from --pull-never --name pod sidecar").run_to_completion().assert_exit_code(0);
    let mount_point = build_command("mount pod").run_to_completion().assert_exit_code(0).stdout;
    let notices = fs::read_to_string(Path::new(mount_point.trim()).join("licenses/NOTICES")).unwrap();
    assert!(notices.contains("==== kube-client v") && notices.contains("Permission is hereby granted"));

    let bundle = Bundle::from_directory(&repository.join("bundle"));
    let (release, _) = namespace.install_bundle(&bundle, "0.1.0", None);
    namespace.configure_release(&release, &json!({"tolerations": [{"key": "keep-out", "operator": "Exists"}]}));
    let service_account_directory = namespace.directory.join("account");
    fs::create_dir(&service_account_directory).unwrap();
    fs::write(service_account_directory.join("token"), &namespace.token).unwrap();
    fs::write(service_account_directory.join("namespace"), &namespace.name).unwrap();
    fs::copy(control_plane.get_file_path("apiserver.crt"), service_account_directory.join("ca.crt")).unwrap();
    fs::set_permissions(control_plane.get_file_path(""), fs::Permissions::from_mode(0o755)).unwrap();

    let port = namespace.get_admin_client().server_url.rsplit(':').next().unwrap();
    let build_pod_command = || {
        let mut pod_command = build_command(&format!(
            "run --user 1000680000:0 --env KUBERNETES_SERVICE_HOST=127.0.0.1 --env KUBERNETES_SERVICE_PORT={port}"
        ));
        pod_command.arg(format!(
            "--volume={}:/var/run/secrets/kubernetes.io/serviceaccount:ro",
            service_account_directory.display()
        ));
        pod_command
    };
    let kubeconfig = json!({"current-context": "other", "contexts": [{"name": "other", "context": {"cluster": "other", "user": "other"}}],
        "clusters": [{"name": "other", "cluster": {"server": namespace.get_admin_client().server_url, "insecure-skip-tls-verify": true}}],
        "users": [{"name": "other", "user": {"token": namespace.get_admin_client().token}}]});
    fs::write(service_account_directory.join("kubeconfig"), kubeconfig.to_string()).unwrap();
    let kubeconfig_flag = "--env=KUBECONFIG=/var/run/secrets/kubernetes.io/serviceaccount/kubeconfig";
    let mut pod_command = build_pod_command();
    // A Subscription can set both variables. Neither may change the identity that the sidecar authenticates as.
    pod_command.args(["--env=KUBE_RS_DEBUG_IMPERSONATE_USER=nobody", kubeconfig_flag]);
    pod_command.arg(format!("--volume={}:/manifests:ro", namespace.directory.join("mount-0.1.0").display()));
    pod_command.args(
        bundle.get_sidecar_container()["env"]
            .as_items()
            .iter()
            .map(|entry| format!("--env={}={}", entry["name"].as_text(), entry["value"].as_text())),
    );
    pod_command
        .args(["pod", "--", "/toleration-propagator"])
        .args(bundle.get_sidecar_container()["args"].as_items().iter().map(Json::as_text));

    let sidecar = pod_command.spawn_sidecar().wait_until_ready();
    namespace.wait_for_pods("node-agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    assert_eq!(sidecar.get_metric("objects_out_of_sync"), 0);
    sidecar.terminate_process();
    assert!(
        control_plane
            .read_audit_log("operators", "node-agent-deployer")
            .iter()
            .any(|request| request["verb"] == "patch")
    );

    // As in kubectl, the other commands prefer KUBECONFIG, and its context defaults to the pod's namespace.
    let run_status = |env: &str| {
        build_pod_command().args([env, "pod", "--", "/toleration-propagator", "status"]).run_to_completion()
    };
    run_status(kubeconfig_flag).assert_exit_code(0).assert_output_contains("operators/node-agent");
    // The warnings about missing permissions name the ServiceAccount of the mounted token.
    run_status("--env=KUBECONFIG=/missing").assert_exit_code(0).assert_output_contains("node-agent-deployer");
}
