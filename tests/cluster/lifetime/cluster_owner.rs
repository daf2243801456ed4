//! The lifetime of the objects that are owned through `--cluster-owner`.

use super::*;

const SCC_KIND: &str = "SecurityContextConstraints";

/// The objects of a packaged bundle: cluster RBAC, a webhook configuration, and objects retained on uninstall.
struct PackagedObjects {
    name: String,
    other_namespace: TestNamespace<'static>,
}

impl PackagedObjects {
    fn new() -> Self {
        let other_namespace = TestNamespace::new();
        Self { name: other_namespace.name.clone(), other_namespace }
    }

    fn build_privileged_objects(&self) -> Vec<Value> {
        let name = self.name.as_str();
        let binding = json!({"roleRef": {"apiGroup": RBAC_API_GROUP, "kind": "ClusterRole", "name": name}, "subjects": [{"kind": "User", "name": name}]});
        vec![
            build_object(
                "ClusterRole",
                name,
                json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["delete"]}]}),
            ),
            build_object("ClusterRoleBinding", name, binding.clone()),
            set_namespace(build_object("RoleBinding", name, binding), name),
            build_object("ValidatingWebhookConfiguration", name, json!({})),
            build_object(SCC_KIND, name, json!({"allowPrivilegedContainer": true, "users": [name]})),
        ]
    }

    fn build_retained_objects(&self) -> Vec<Value> {
        let retained_webhook = build_object(
            "MutatingWebhookConfiguration",
            &self.name,
            build_annotation_patch("toleration-propagator/keep", "true"),
        );
        vec![retained_webhook, build_csi_driver(&self.name)]
    }

    fn get_cluster_owner_name(&self) -> String {
        format!("{}-owner", self.name)
    }

    fn install_release(&self, namespace: &TestNamespace<'_>, major: usize) {
        let name = self.name.as_str();
        let owner = self.get_cluster_owner_name();
        for kind in [
            "ClusterRole",
            "ClusterRoleBinding",
            "ValidatingWebhookConfiguration",
            "MutatingWebhookConfiguration",
            "CSIDriver",
            SCC_KIND,
        ] {
            namespace.grant_kind_permissions(kind, &[name]);
        }
        namespace.grant_cross_namespace_permissions("RoleBinding", &[name]);
        let build_rule = |names: Value, verbs: Value| json!({"apiGroups": [RBAC_API_GROUP], "resources": ["clusterroles"], "resourceNames": names, "verbs": verbs});
        namespace.grant_rules(
            SERVICE_ACCOUNT,
            "ClusterRole",
            vec![
                build_rule(json!([name]), json!(["escalate", "bind"])),
                build_rule(json!([owner]), json!(["get", "watch", "patch"])),
            ],
        );
        namespace.grant_rules(SERVICE_ACCOUNT, "Role", vec![json!({"apiGroups": ["operators.coreos.com"], "resources": ["clusterserviceversions"], "verbs": ["get"]})]);
        namespace.create_csv(&build_release(major), Some(owner.as_str()));
        namespace.configure_release(&build_release(major), &build_config());
        namespace.write_objects(
            "manifests.yaml",
            &[self.build_privileged_objects(), self.build_retained_objects()].concat(),
        );
    }

    fn start_sidecar(&self, namespace: &TestNamespace<'_>, major: usize) -> SidecarProcess {
        start_pruning_sidecar(
            namespace,
            &build_release(major),
            &format!("--cluster-owner {}", self.get_cluster_owner_name()),
        )
    }

    fn get_uids(&self, objects: &[Value]) -> Vec<Option<String>> {
        objects
            .iter()
            .map(|object| {
                Some(get_uid_and_generation(&self.other_namespace.find_object(object.get_kind(), object.get_name())?).0)
            })
            .collect()
    }

    #[track_caller]
    fn wait_for_csv_ownership(&self, namespace: &TestNamespace<'_>, major: usize) {
        namespace.wait_for_object(
            "ClusterRole",
            &self.get_cluster_owner_name(),
            "has the CSV's owner labels",
            |object| {
                object.get_label("olm.owner") == Some(&build_release(major).csv_name)
                    && object.get_label("olm.owner.namespace") == Some(&namespace.name)
            },
        );
    }

    #[track_caller]
    fn assert_clean_uninstall(&self, namespace: &TestNamespace<'_>, major: usize) {
        self.wait_for_csv_ownership(namespace, major);
        namespace.delete_csv(&build_release(major));
        for object in &self.build_privileged_objects() {
            self.other_namespace.wait_for_deletion(object.get_kind(), object.get_name());
        }
        wait_for_quiet_period();
        assert!(self.get_uids(&self.build_privileged_objects()).iter().all(Option::is_none));
        assert!(self.get_uids(&self.build_retained_objects()).iter().all(Option::is_some));
    }
}

#[test]
fn cluster_rbac_and_webhooks_persist_across_upgrades_and_are_deleted_on_uninstall() {
    let namespace = TestNamespace::new();
    let packaged = PackagedObjects::new();
    packaged.install_release(&namespace, 1);
    let _first_sidecar = packaged.start_sidecar(&namespace, 1);
    packaged.wait_for_csv_ownership(&namespace, 1);
    let before = packaged.get_uids(&packaged.build_privileged_objects());

    // The old sidecar keeps running, and restarts, after OLM resets the owner labels and before the old CSV is deleted.
    namespace.create_csv(&build_release(2), Some(packaged.get_cluster_owner_name().as_str()));
    namespace.begin_upgrade(&build_release(1), &build_release(2));
    let _restarted = packaged.start_sidecar(&namespace, 1);
    wait_for_quiet_period();
    let _second_sidecar = packaged.start_sidecar(&namespace, 2);
    namespace.delete_csv(&build_release(1));
    packaged.wait_for_csv_ownership(&namespace, 2);

    // An aborted upgrade: the new CSV is deleted, and the previous CSV remains.
    namespace.create_csv(&build_release(3), Some(packaged.get_cluster_owner_name().as_str()));
    namespace.begin_upgrade(&build_release(2), &build_release(3));
    let _third_sidecar = packaged.start_sidecar(&namespace, 3);
    namespace.delete_csv(&build_release(3));
    packaged.wait_for_csv_ownership(&namespace, 2);
    assert_eq!(packaged.get_uids(&packaged.build_privileged_objects()), before);
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
    packaged.assert_clean_uninstall(&namespace, 2);
}

#[test]
fn uninstalling_one_of_two_installations_deletes_no_shared_object() {
    run_cases_in_parallel([0, 1], |uninstalled_index| {
        let namespaces = [TestNamespace::new(), TestNamespace::new()];
        let packaged = PackagedObjects::new();
        let sidecars = namespaces.each_ref().map(|namespace| {
            packaged.install_release(namespace, 1);
            packaged.start_sidecar(namespace, 1)
        });
        let before = packaged.get_uids(&packaged.build_privileged_objects());
        sidecars[1]
            .wait_for_log("also uses the cluster owner, so cluster RBAC and webhooks will remain after uninstall");
        namespaces[uninstalled_index].delete_csv(&build_release(1));
        packaged.wait_for_csv_ownership(&namespaces[1 - uninstalled_index], 1);
        assert_eq!(packaged.get_uids(&packaged.build_privileged_objects()), before);
        packaged.assert_clean_uninstall(&namespaces[1 - uninstalled_index], 1);
    });
}

#[test]
fn cluster_rbac_removed_from_a_release_is_pruned() {
    let namespace = TestNamespace::new();
    let packaged = PackagedObjects::new();
    packaged.install_release(&namespace, 1);
    drop(packaged.start_sidecar(&namespace, 1));
    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
    let _sidecar = packaged.start_sidecar(&namespace, 1);
    for object in &packaged.build_privileged_objects() {
        packaged.other_namespace.wait_for_deletion(object.get_kind(), object.get_name());
    }
    assert!(packaged.get_uids(&packaged.build_retained_objects()).iter().all(Option::is_some));
    namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
}

#[test]
fn an_orphan_scc_is_retained_while_in_use_by_a_workload() {
    run_cases_in_parallel([true, false], |is_granted_by_users| {
        let namespace = TestNamespace::new();
        let packaged = PackagedObjects::new();
        packaged.install_release(&namespace, 1);
        let mut agent = build_daemon_set("agent");
        let mut scc = build_object(SCC_KIND, &packaged.name, json!({}));
        if is_granted_by_users {
            scc["users"] = json!([format!("system:serviceaccount:{}:default", namespace.name)]);
        } else {
            // OpenShift's SCC admission plugin sets the annotation `openshift.io/scc` on each pod.
            agent["spec"]["template"].set_annotation("openshift.io/scc", &packaged.name);
        }
        namespace.write_objects("manifests.yaml", &[agent.clone(), scc]);
        drop(packaged.start_sidecar(&namespace, 1));
        namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_EXECUTE_NODE]);

        namespace.write_objects("manifests.yaml", &[agent]);
        packaged.start_sidecar(&namespace, 1).wait_for_log("uses it");
        assert!(namespace.find_object(SCC_KIND, &packaged.name).is_some());

        namespace.write_objects(
            "manifests.yaml",
            &[merge_json(build_daemon_set("agent"), build_pod_patch(json!({"serviceAccountName": "other"})))],
        );
        let _sidecar = packaged.start_sidecar(&namespace, 1);
        namespace.wait_for_deletion(SCC_KIND, &packaged.name);
    });
}

#[test]
fn a_running_sidecar_does_not_recreate_objects_deleted_by_an_uninstall() {
    let namespace = TestNamespace::new();
    let packaged = PackagedObjects::new();
    packaged.install_release(&namespace, 1);
    let sidecar = packaged.start_sidecar(&namespace, 1);
    packaged.wait_for_csv_ownership(&namespace, 1);
    let finalizer_patch = json!({"metadata": {"finalizers": ["operators.coreos.com/csv-cleanup"]}});
    namespace.merge_patch_object("ClusterServiceVersion", &build_release(1).csv_name, finalizer_patch);
    namespace.delete_object("ClusterServiceVersion", &build_release(1).csv_name);
    // The sidecar observes the deletion of the cluster owner well before the deletion of the owned objects.
    namespace
        .build_kubectl_command(&format!("delete clusterrole {} --cascade=orphan", packaged.get_cluster_owner_name()))
        .run_to_completion()
        .assert_exit_code(0);
    sidecar.wait_for_log("does not exist; unless an uninstall is in progress");
    wait_for_quiet_period();
    for object in &packaged.build_privileged_objects() {
        packaged.other_namespace.delete_object(object.get_kind(), object.get_name());
    }
    wait_for_quiet_period();
    assert!(packaged.get_uids(&packaged.build_privileged_objects()).iter().all(Option::is_none));
}
