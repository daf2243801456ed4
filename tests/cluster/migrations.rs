//! Installations created by the binaries of previous releases upgrade without a pod restart.
//!
//! These tests build those binaries from the git history, so they run only with `--ignored`, as in `.ci/run`.

use std::{fs, process::Command};

use crate::{
    fixtures::*,
    harness::{
        bundle::Bundle,
        control_plane::{ADMISSION_POLICY_FLAGS, ControlPlaneOptions},
        installation::build_csv_crd,
        olm::build_subscription_crd,
        program::build_propagator_command,
        released::{FORMAT_1_COMMIT, FORMAT_2_COMMIT, get_released_binary, replace_program},
    },
};

const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";

fn build_config() -> Value {
    json!({"tolerations": [build_no_execute_toleration()]})
}

fn use_released_binary(command: &Command, commit: &str) -> Command {
    replace_program(command, get_released_binary(commit))
}

fn build_binding(name: &str) -> Value {
    let subject = json!({"kind": "ServiceAccount", "name": "default", "namespace": "${DEPLOYER_NAMESPACE}"});
    let role_ref = json!({"apiGroup": RBAC_API_GROUP, "kind": "ClusterRole", "name": "view"});
    build_object("ClusterRoleBinding", name, json!({"roleRef": role_ref, "subjects": [subject]}))
}

fn list_records(namespace: &TestNamespace<'_>) -> Vec<(String, String)> {
    let records = namespace
        .list_objects("ConfigMap")
        .into_iter()
        .filter(|object| object.get_name().starts_with("toleration-propagator-"));
    records.map(|record| (record.get_name().to_owned(), get_uid_and_generation(&record).0)).collect()
}

/// Returns the UIDs of the admission policies and bindings for `namespace`.
fn list_policy_uids(namespace: &TestNamespace<'_>) -> Vec<String> {
    let mut uids = Vec::new();
    for plural in ["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"] {
        let policies =
            namespace.get_admin_client().list_objects(&format!("/apis/admissionregistration.k8s.io/v1beta1/{plural}"));
        let namespace_policies =
            policies.iter().filter(|object| object.get_name().contains(&format!("-{}-", namespace.name)));
        uids.extend(namespace_policies.map(|policy| get_uid_and_generation(policy).0));
    }
    uids
}

#[test]
#[ignore = "builds previous releases from the git history"]
fn upgrading_a_packaged_format_2_installation_retains_pods_record_owners_and_policies() {
    let crds = [build_subscription_crd(), build_csv_crd()];
    let options = ControlPlaneOptions {
        crds: &crds,
        api_server_flags: &ADMISSION_POLICY_FLAGS,
        ..ControlPlaneOptions::default()
    };
    let control_plane = ControlPlane::start_with_options(&options).with_default_nodes();
    run_cases_in_parallel(["agent", "ibm-v7000-csi"], |package| {
        let service_account = format!("{package}-deployer");
        let namespace = TestNamespace::new_without_permissions(&control_plane, package, &service_account);
        namespace.create_object(&build_daemon_set("target"));
        fs::write(namespace.directory.join("targets.yaml"), "- {kind: DaemonSet, name: target}").unwrap();
        let install_version = |version: &str, commit: Option<&str>, flags: &str| {
            let mut command = build_propagator_command(&format!(
                "package --manifests manifests.yaml --name {package} --version {version} --out {version} \
                 --image example.com/sidecar:{version} --admission-policy {flags} -- --targets targets.yaml"
            ));
            command.current_dir(&namespace.directory);
            if let Some(commit) = commit {
                command = use_released_binary(&command, commit);
            }
            command.run_to_completion().assert_exit_code(0);
            let bundle = Bundle::from_directory(&namespace.directory.join(version));
            let (release, mut sidecar) = namespace.install_bundle(&bundle, version, None);
            let release = Release {
                deployment_spec: release.deployment_spec,
                ..Release::from_package(package, &service_account, version)
            };
            sidecar.env("OPERATOR_CONDITION_NAME", &release.csv_name);
            namespace.create_csv(
                &release,
                ["--cluster-owner", "--previous-cluster-owner"].iter().filter_map(|flag| bundle.get_flag_value(flag)),
            );
            (release, sidecar)
        };
        let settings = merge_json(build_config_map("settings"), json!({"data": {"dropped": "1"}}));
        namespace.write_objects(
            "manifests.yaml",
            &[build_daemon_set("agent"), build_binding(package), settings, build_config_map("dropped")],
        );
        let (old, command) = install_version("1.0.0", Some(FORMAT_2_COMMIT), "");
        namespace.configure_release(&old, &build_config());
        let old_sidecar = use_released_binary(&command, FORMAT_2_COMMIT).spawn_sidecar().wait_until_ready();
        for name in ["agent", "target"] {
            namespace.wait_for_pods(name, &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
        }
        namespace.merge_patch_object("ConfigMap", "settings", json!({"data": {"added": "admin"}}));
        let take_snapshot = || {
            let owners = [("DaemonSet", "agent"), ("ClusterRoleBinding", package)]
                .map(|(kind, name)| namespace.get_object(kind, name).get_metadata("ownerReferences").clone());
            (
                ["agent", "target"].map(|name| namespace.get_rollout_snapshot(name)),
                owners,
                list_records(&namespace),
                list_policy_uids(&namespace),
            )
        };
        let before = take_snapshot();
        assert_eq!((before.2.len(), before.3.len()), (1, 2));

        namespace.write_objects(
            "manifests.yaml",
            &[build_daemon_set("agent"), build_binding(package), build_config_map("settings")],
        );
        let (new, mut command) = install_version("2.0.0", None, "--previous 1.0.0");
        namespace.begin_upgrade(&old, &new);
        // After the Subscription is deleted, only the record contains the config.
        namespace.delete_subscription(&new);
        let new_sidecar = command.spawn_sidecar().wait_until_ready();
        drop(old_sidecar);
        namespace.delete_csv(&old);
        namespace.wait_for_deletion("ConfigMap", "dropped");
        new_sidecar.wait_for_out_of_sync_count(0);
        wait_for_quiet_period();
        assert_eq!(take_snapshot(), before);
        assert_eq!(namespace.get_object("ConfigMap", "settings")["data"], json!({"key": "ours", "added": "admin"}));
        namespace.assert_no_forbidden_requests(&service_account);

        // The new sidecar recognizes the toleration that the previous release added to the target.
        namespace.configure_release(&new, &json!({"tolerations": [build_no_schedule_toleration()]}));
        namespace.wait_for_tolerations("DaemonSet", "target", &[build_no_schedule_toleration()]);
        assert_eq!(list_policy_uids(&namespace), before.3);

        let cluster_owner = before.1[1][0]["name"].as_text();
        namespace.wait_for_object("ClusterRole", cluster_owner, "has the CSV's labels", |object| {
            object.get_label("olm.owner.kind").is_some()
        });
        namespace.delete_csv(&new);
        namespace.wait_for_deletion("ClusterRoleBinding", package);
        wait_until("the policy is deleted", || list_policy_uids(&namespace).is_empty());
    });
}

#[test]
#[ignore = "builds previous releases from the git history"]
fn upgrading_an_installation_with_default_names_retains_pods_record_and_target_entries() {
    for commit in [FORMAT_1_COMMIT, FORMAT_2_COMMIT] {
        let cases =
            ["agent", "ibm-v7000-csi"].map(|package| ["v0", "v1", "none"].map(|olm_version| (package, olm_version)));
        run_cases_in_parallel(cases.concat(), |(package, olm_version)| {
            let namespace = TestNamespace::new();
            namespace.create_object(&build_daemon_set("target"));
            fs::write(namespace.directory.join("targets.yaml"), "- {kind: DaemonSet, name: target}").unwrap();
            let [old, new] = ["1.0.0", "2.0.0"]
                .map(|version| Release::from_package(package, &format!("{package}-{version}"), version));
            let deploy_release = |release: &Release, config: &Value| {
                if olm_version == "v0" {
                    namespace.configure_release(release, config);
                    return;
                }
                let mut deployment = release.build_deployment(config);
                deployment["spec"]["template"]["metadata"]["annotations"] = Value::Null;
                deployment["metadata"]["labels"] = if olm_version == "v1" {
                    json!({"olm.operatorframework.io/owner-name": "extension"})
                } else {
                    json!({})
                };
                namespace.get_admin_client().apply_object(&namespace.name, &deployment, "olm");
            };
            let build_command = |release: &Release| {
                namespace.build_command(&format!(
                    "run --deployment {} --prune --manifests manifests.yaml --targets targets.yaml",
                    release.deployment_name
                ))
            };
            namespace.write_objects("manifests.yaml", &[build_daemon_set("agent"), build_config_map("dropped")]);
            deploy_release(&old, &build_config());
            let old_sidecar = use_released_binary(&build_command(&old), commit).spawn_sidecar().wait_until_ready();
            let pods =
                ["agent", "target"].map(|name| namespace.wait_for_pods(name, &[UNTAINTED_NODE, NO_EXECUTE_NODE]));
            let records = list_records(&namespace);

            namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
            deploy_release(&new, &build_config());
            let new_sidecar = build_command(&new).spawn_sidecar().wait_until_ready();
            namespace.assert_no_writes(|| {});
            drop(old_sidecar);
            namespace.delete_object("Deployment", &old.deployment_name);
            namespace.wait_for_deletion("ConfigMap", "dropped");
            new_sidecar.wait_for_out_of_sync_count(0);
            assert_eq!(
                ["agent", "target"].map(|name| namespace.list_running_pods(name)),
                pods,
                "{commit} {package} {olm_version}"
            );
            assert_eq!(list_records(&namespace).len(), 1);
            assert!(commit == FORMAT_1_COMMIT || list_records(&namespace) == records, "{package} {olm_version}");

            deploy_release(&new, &json!({"tolerations": [build_no_schedule_toleration()]}));
            namespace.wait_for_tolerations("DaemonSet", "target", &[build_no_schedule_toleration()]);
        });
    }
}

/// The package `PREFIX-engine` or `PREFIX-engine-v2`, with a DaemonSet and a ClusterRoleBinding of the same name.
struct SimilarPackage<'a> {
    test_namespace: &'a TestNamespace<'static>,
    name: String,
    /// The name that format 2 assigned to the record and the cluster owner of both packages.
    shared_name: String,
}

impl SimilarPackage<'_> {
    fn get_release(&self, major: usize) -> Release {
        Release::from_package(&self.name, &self.name, &format!("{major}.0.0")).with_service_account(&self.name)
    }

    fn get_unique_name(&self) -> String {
        format!("toleration-propagator-{}", self.name)
    }

    /// As in a packaged bundle, the ServiceAccount has no `get` permission on the other package's ClusterRoleBinding.
    fn grant_permissions(&self) {
        let build_rule = |resource: &str, names: Value, verbs: Value| json!({"apiGroups": [RBAC_API_GROUP], "resources": [resource], "resourceNames": names, "verbs": verbs});
        let mut rules = crate::harness::test_namespace::parse_documented_rules();
        rules.push(
            json!({"apiGroups": ["operators.coreos.com"], "resources": ["clusterserviceversions"], "verbs": ["get"]}),
        );
        self.test_namespace.grant_rules(&self.name, "Role", rules);
        let cluster_rules = vec![
            build_rule("clusterroles", json!([]), json!(["get", "list", "watch", "patch", "bind"])),
            build_rule("clusterrolebindings", json!([]), json!(["list", "watch"])),
            build_rule("clusterrolebindings", json!([self.name]), json!(["get", "create", "patch", "delete"])),
        ];
        self.test_namespace.grant_rules(&self.name, "ClusterRole", cluster_rules);
    }

    /// Installs version `major`. Version 1 runs the released binary that writes format 2.
    fn install_release(&self, major: usize) -> SidecarProcess {
        let Self { test_namespace: namespace, name, shared_name } = self;
        let release = self.get_release(major);
        let unique_name = self.get_unique_name();
        namespace.get_admin_client().apply_object(
            &namespace.name,
            &build_object("ServiceAccount", name, json!({})),
            "olm",
        );
        namespace.write_objects(&format!("{name}.yaml"), &[build_daemon_set(name), build_binding(name)]);
        let mut flags = format!("--record {shared_name} --cluster-owner {shared_name}");
        let mut cluster_owners = vec![shared_name.as_str()];
        if major > 1 && unique_name != *shared_name {
            flags = format!(
                "--record {unique_name} --cluster-owner {unique_name} --previous-record {shared_name} --previous-cluster-owner {shared_name}"
            );
            cluster_owners.push(&unique_name);
        }
        namespace.create_csv(&release, cluster_owners);
        if major == 1 {
            self.grant_permissions();
        }
        let spec = json!({"spec": {"name": name, "config": build_config()}});
        namespace.get_admin_client().apply_object(&namespace.name, &build_object("Subscription", name, spec), "admin");
        namespace.deploy_release(&release, &build_config());
        let mut command =
            namespace.build_admin_command(&format!("run --deployment {name} --prune --manifests {name}.yaml {flags}"));
        command.arg(format!("--as=system:serviceaccount:{}:{name}", namespace.name));
        if major == 1 {
            return use_released_binary(&command, FORMAT_2_COMMIT).spawn_sidecar().wait_until_ready();
        }
        let sidecar = command.spawn_sidecar().wait_until_ready();
        namespace.delete_csv(&self.get_release(major - 1));
        sidecar
    }

    fn wait_for_unique_names(&self) {
        let Self { test_namespace: namespace, name, .. } = self;
        let unique_name = self.get_unique_name();
        namespace.wait_for_object("ClusterRoleBinding", name, "has its own cluster owner", |object| {
            get_owner_names(object) == [&unique_name]
        });
        for (kind, object_name) in [("DaemonSet", name), ("ConfigMap", &unique_name)] {
            namespace.wait_for_object(kind, object_name, "has only its own owners", |object| {
                get_owner_names(object) == [name, name]
            });
        }
        namespace.wait_for_object("ConfigMap", &unique_name, "has this package's entries", |record| {
            record["data"]["inventory"].as_text().contains(&format!("/{name}\n"))
                && record["data"]["subscription-config.json"]
                    .as_text()
                    .contains(&get_uid_and_generation(&namespace.get_object("Subscription", name)).0)
        });
        namespace.wait_for_object("ClusterRole", &unique_name, "has the CSV's labels", |role| {
            role.get_label("olm.owner") == Some(&self.get_release(2).csv_name)
                && role.get_label("olm.owner.kind").is_some()
        });
    }
}

#[test]
#[ignore = "builds previous releases from the git history"]
fn two_packages_that_shared_a_record_and_a_cluster_owner_are_separated_in_any_order() {
    let orders = [[0, 1], [1, 0]];
    run_cases_in_parallel(
        orders.map(|install| orders.map(|upgrade| (install, upgrade))).concat(),
        |(install_order, upgrade_order)| {
            let namespace = TestNamespace::new();
            let packages = ["engine", "engine-v2"].map(|suffix| SimilarPackage {
                test_namespace: &namespace,
                name: format!("{}-{suffix}", namespace.name),
                shared_name: format!("toleration-propagator-{}-engine", namespace.name),
            });
            let mut sidecars = [None, None];
            for index in install_order {
                sidecars[index] = Some(packages[index].install_release(1));
                namespace.wait_for_pods(&packages[index].name, &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
                wait_for_quiet_period();
            }
            let take_snapshot = |package: &SimilarPackage<'_>| {
                (
                    namespace.get_rollout_snapshot(&package.name),
                    get_uid_and_generation(&namespace.get_object("ClusterRoleBinding", &package.name)),
                )
            };
            let before = packages.each_ref().map(take_snapshot);
            let shared_record_uid =
                get_uid_and_generation(&namespace.get_object("ConfigMap", &packages[0].shared_name)).0;
            for index in upgrade_order {
                sidecars[index] = Some(packages[index].install_release(2));
                wait_for_quiet_period();
            }
            for (package, sidecar) in packages.iter().zip(sidecars.iter().flatten()) {
                package.wait_for_unique_names();
                sidecar.wait_for_out_of_sync_count(0);
            }
            assert_eq!(packages.each_ref().map(take_snapshot), before);
            assert_eq!(
                *namespace.get_object("ConfigMap", &packages[0].shared_name).get_metadata("uid"),
                shared_record_uid
            );

            let [uninstalled, remaining] = install_order;
            namespace.delete_csv(&packages[uninstalled].get_release(2));
            for kind in ["DaemonSet", "ClusterRoleBinding"] {
                namespace.wait_for_deletion(kind, &packages[uninstalled].name);
            }
            wait_for_quiet_period();
            assert_eq!(take_snapshot(&packages[remaining]), before[remaining]);
        },
    );
}
