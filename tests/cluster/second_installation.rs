//! A second installation of the same manifests revokes no permission from the first installation's agent.

use crate::fixtures::*;

const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";
const SCC_KIND: &str = "SecurityContextConstraints";

/// Two namespaces, and the name of the cluster-scoped objects that both install.
struct InstallationPair {
    test_namespaces: [TestNamespace<'static>; 2],
    shared_name: String,
}

impl InstallationPair {
    fn new() -> Self {
        let namespaces = [TestNamespace::new(), TestNamespace::new()];
        let name = namespaces[0].name.clone();
        for namespace in &namespaces {
            for kind in ["ClusterRole", "ClusterRoleBinding", SCC_KIND] {
                namespace.grant_kind_permissions(kind, &[&name, &format!("{name}-probe"), &format!("{name}-owner")]);
            }
            let verbs = ["escalate", "bind"];
            namespace.grant_rules(
                SERVICE_ACCOUNT,
                "ClusterRole",
                vec![json!({"apiGroups": [RBAC_API_GROUP], "resources": ["clusterroles"], "verbs": verbs})],
            );
            namespace.grant_rules(SERVICE_ACCOUNT, "Role", vec![json!({"apiGroups": ["operators.coreos.com"], "resources": ["clusterserviceversions"], "verbs": ["get"]})]);
        }
        Self { test_namespaces: namespaces, shared_name: name }
    }

    /// Builds manifests that grant the agent the `get` permission on `resource`.
    fn build_manifests(&self, resource: &str) -> Vec<Value> {
        let subject = json!({"kind": "ServiceAccount", "name": "agent", "namespace": "${DEPLOYER_NAMESPACE}"});
        let role_ref = json!({"apiGroup": RBAC_API_GROUP, "kind": "ClusterRole", "name": self.shared_name});
        vec![
            build_config_map("settings"),
            build_object(
                "ClusterRole",
                &self.shared_name,
                json!({"rules": [{"apiGroups": [""], "resources": [resource], "verbs": ["get"]}]}),
            ),
            add_replace_annotation(build_object(
                "ClusterRoleBinding",
                &self.shared_name,
                json!({"roleRef": role_ref, "subjects": [subject]}),
            )),
            build_object(
                SCC_KIND,
                &self.shared_name,
                json!({"users": ["system:serviceaccount:${DEPLOYER_NAMESPACE}:agent"]}),
            ),
        ]
    }

    /// Prepares installation `index`, and returns the flags for its sidecar.
    fn install_release(&self, index: usize, resource: &str, has_cluster_owner: bool) -> String {
        let owner = has_cluster_owner.then(|| format!("{}-owner", self.shared_name));
        if index > 0 {
            // The newer Deployment takes precedence, and `creationTimestamp` has a resolution of one second.
            wait_for_quiet_period();
        }
        self.test_namespaces[index]
            .create_csv(&build_first_release().with_service_account(SERVICE_ACCOUNT), owner.as_deref());
        self.test_namespaces[index].prepare_installation(&json!({}), &self.build_manifests(resource));
        owner.map_or("--prune".to_owned(), |owner| format!("--prune --cluster-owner {owner}"))
    }

    /// Returns whether the agent of installation `index` may get `resource`, and whether the SCC lists the agent in
    /// `users`.
    fn get_permissions(&self, index: usize, resource: &str) -> [bool; 2] {
        let namespace = &self.test_namespaces[index];
        let user = format!("system:serviceaccount:{}:agent", namespace.name);
        let review = json!({"spec": {"user": user, "resourceAttributes": {"resource": resource, "verb": "get"}}});
        let response =
            namespace.get_admin_client().post_json("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review);
        let scc = namespace.find_object(SCC_KIND, &self.shared_name).unwrap_or_default();
        [response["status"]["allowed"] == true, scc["users"].as_items().contains(&json!(user))]
    }

    #[track_caller]
    fn wait_for_permissions(&self, index: usize, resource: &str, is_expected: bool) {
        wait_until(&format!("the permission checks of agent {index} return {is_expected}"), || {
            self.get_permissions(index, resource) == [is_expected; 2]
        });
    }
}

#[test]
fn the_first_agent_retains_permissions_when_the_second_installation_applies_replaces_or_prunes() {
    let installations = InstallationPair::new();
    let [first_namespace, second_namespace] = &installations.test_namespaces;
    let _first_sidecar = first_namespace.start_sidecar(&installations.install_release(0, "nodes", false));
    installations.wait_for_permissions(0, "nodes", true);

    let flags = installations.install_release(1, "pods", false);
    second_namespace
        .run_diff(&flags)
        .assert_exit_code(1)
        .assert_output_excludes(&format!("-  namespace: {}", first_namespace.name));
    // With the variable `UNSET` undefined, the second sidecar writes only its claim.
    second_namespace
        .write_objects("unset.yaml", &[merge_json(build_config_map("unset"), json!({"data": {"key": "${UNSET}"}}))]);
    drop(second_namespace.start_sidecar(&format!("{flags} --manifests unset.yaml --var UNSET")));
    let second_sidecar = second_namespace.start_sidecar(&flags);
    installations.wait_for_permissions(1, "pods", true);
    second_sidecar.wait_for_log("also retains the permissions of the deployer");
    second_namespace.assert_no_writes(|| {});
    assert_eq!(installations.get_permissions(0, "nodes"), [true; 2]);
    drop(second_sidecar);

    let mut manifests = installations.build_manifests("pods");
    manifests[2]["roleRef"]["name"] = "view".into();
    second_namespace.write_objects("manifests.yaml", &manifests);
    second_namespace.run_single_pass(&flags).assert_exit_code(1).assert_output_contains("also uses it");
    second_namespace.write_objects("manifests.yaml", &[build_config_map("settings")]);
    second_namespace.run_single_pass(&flags).assert_exit_code(0);
    assert_eq!(installations.get_permissions(0, "nodes"), [true; 2]);
}

#[test]
fn the_second_installation_neither_prunes_nor_owns_objects_required_by_the_first() {
    run_cases_in_parallel([true, false], |first_has_cluster_owner| {
        let installations = InstallationPair::new();
        let [first_namespace, second_namespace] = &installations.test_namespaces;
        first_namespace
            .run_single_pass(&installations.install_release(0, "nodes", first_has_cluster_owner))
            .assert_exit_code(0);
        let flags = installations.install_release(1, "pods", true);
        second_namespace.run_single_pass(&flags).assert_exit_code(0);
        second_namespace.write_objects("manifests.yaml", &[build_config_map("settings")]);
        second_namespace.run_single_pass(&flags).assert_exit_code(0);
        let binding = first_namespace.get_object("ClusterRoleBinding", &installations.shared_name);
        assert_eq!(get_owner_names(&binding).len(), usize::from(first_has_cluster_owner));
        installations.wait_for_permissions(0, "nodes", true);
    });
}

#[test]
fn an_uninstall_removes_only_the_permissions_of_the_uninstalled_installation() {
    run_cases_in_parallel([(0, 1), (1, 0)], |(uninstalled, remaining)| {
        let installations = InstallationPair::new();
        let resources = ["nodes", "pods"];
        let sidecars = [0, 1].map(|index| {
            installations.test_namespaces[index].start_sidecar(&installations.install_release(
                index,
                resources[index],
                true,
            ))
        });
        for index in [0, 1] {
            installations.wait_for_permissions(index, resources[index], true);
        }
        sidecars[remaining].wait_for_log("also uses the cluster owner");

        installations.test_namespaces[uninstalled].delete_csv(&build_first_release());
        installations.wait_for_permissions(uninstalled, resources[uninstalled], false);
        sidecars[remaining].wait_for_out_of_sync_count(0);
        assert_eq!(installations.get_permissions(remaining, resources[remaining]), [true; 2]);
        wait_until("the uninstalled installation's rules are removed", || {
            !installations.get_permissions(remaining, resources[uninstalled])[0]
        });
    });
}
