//! Installations with similar names do not share records or owners.

use crate::fixtures::*;

/// Creates the deployer and writes the DaemonSet manifest, both named `package`.
fn install_package(namespace: &TestNamespace<'_>, package: &str, is_olm_v0: bool) -> Release {
    let release = Release::from_package(package, package, "1.0.0");
    let mut deployment = release.build_deployment(&Value::Null);
    if !is_olm_v0 {
        deployment["metadata"]["labels"] = json!({"olm.operatorframework.io/owner-name": package});
        deployment["spec"]["template"]["metadata"]["annotations"] = Value::Null;
    }
    namespace.create_object(&deployment);
    namespace.write_objects(&format!("{package}.yaml"), &[build_daemon_set(package)]);
    release
}

#[test]
fn packages_whose_names_differ_by_a_version_like_token_are_separate_installations() {
    for is_olm_v0 in [true, false] {
        run_cases_in_parallel(
            [["engine", "engine-v2"], ["engine-v2", "engine"], ["ibm-v7000-csi", "ibm-v9000-csi"]],
            |packages| {
                let namespace = TestNamespace::new();
                let sidecars = packages.map(|package| {
                    let release = install_package(&namespace, package, is_olm_v0);
                    namespace
                        .build_sidecar_command(&release, &format!("--prune --manifests {package}.yaml"))
                        .spawn_sidecar()
                        .wait_until_ready()
                });
                let before = get_uid_and_generation(&namespace.get_object("DaemonSet", packages[0]));
                namespace.assert_no_writes(|| {});
                let records = namespace.list_objects("ConfigMap");
                assert_eq!(records.iter().map(|record| get_owner_names(record).len()).collect::<Vec<_>>(), [1, 1]);
                for (package, sidecar) in packages.iter().zip(&sidecars) {
                    assert_eq!(get_owner_names(&namespace.get_object("DaemonSet", package)), [*package]);
                    sidecar.wait_for_out_of_sync_count(0);
                }

                // OLM v1 deletes the previous deployer Deployment before creating the renamed Deployment.
                namespace
                    .build_kubectl_command(&format!("delete deployment {} --cascade=orphan", packages[0]))
                    .run_to_completion()
                    .assert_exit_code(0);
                namespace
                    .build_command(&format!("run --once --prune --deployment {0} --manifests {0}.yaml", packages[1]))
                    .run_to_completion()
                    .assert_exit_code(0);
                assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", packages[0])), before);
            },
        );
    }
}

#[test]
fn two_deployers_of_one_cluster_extension_are_separate_installations() {
    let namespace = TestNamespace::new();
    for name in ["controller", "node"] {
        let labels = json!({"olm.operatorframework.io/owner-name": "agent"});
        namespace
            .create_object(&merge_json(build_workload("Deployment", name), json!({"metadata": {"labels": labels}})));
        namespace.write_objects("manifests.yaml", &[build_daemon_set(name)]);
        namespace
            .build_command(&format!("run --once --prune --deployment {name} --manifests manifests.yaml"))
            .run_to_completion()
            .assert_exit_code(0);
    }
    assert_eq!(get_owner_names(&namespace.get_object("DaemonSet", "controller")), ["controller"]);
    assert_eq!(namespace.list_objects("ConfigMap").len(), 2);
}
