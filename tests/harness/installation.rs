//! A fake of the OLM v0 logic that determines which objects an upgrade or an uninstall deletes.

use serde_json::{Value, json};
use toleration_propagator::object::owner::OwnerReference;

use super::{Json, client::build_api_path, control_plane::build_crd, olm::Release, test_namespace::TestNamespace};

const CSV_KIND: &str = "ClusterServiceVersion";

pub fn build_csv_crd() -> Value {
    build_crd(CSV_KIND, "clusterserviceversions", "operators.coreos.com/v1alpha1", "Namespaced", None)
}

impl TestNamespace<'_> {
    /// Runs the steps of an InstallPlan in OLM's order:
    /// 1. Creates the CSV.
    /// 2. Creates the bundle's ClusterRoles `cluster_owners`, or resets their labels if they exist.
    /// 3. Adds the CSV to the service account's `ownerReferences`.
    /// 4. Creates the ClusterRole that OLM generates.
    pub fn create_csv<'a>(&self, release: &Release, cluster_owners: impl IntoIterator<Item = &'a str>) {
        let cluster_owners = Vec::from_iter(cluster_owners);
        let csv = self.create_object(
            &json!({"apiVersion": "operators.coreos.com/v1alpha1", "kind": CSV_KIND, "metadata": {"name": release.csv_name}}),
        );
        let build_role = |name: &str, labels: Value, rules: Value| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": name, "labels": labels}, "rules": rules});
        for name in &cluster_owners {
            if self.find_object("ClusterRole", name).is_some() {
                let replacement =
                    build_role(name, json!({"olm.managed": "true", "olm.owner": release.csv_name}), json!([]));
                self.get_admin_client().send_json_checked(
                    "PUT",
                    &self.build_object_path("ClusterRole", name),
                    "application/json",
                    &replacement,
                );
            } else {
                self.create_object(&build_role(name, json!({"olm.managed": "true"}), json!([])));
            }
        }
        let service_account = release.deployment_spec["template"]["spec"]["serviceAccountName"].as_text();
        // The garbage collector may concurrently remove a previous CSV's reference, so do not replace the list.
        let owner_patch = json!({"metadata": {"ownerReferences": [OwnerReference::from_owner(&csv)]}});
        self.get_admin_client().send_json_checked(
            "PATCH",
            &self.build_object_path("ServiceAccount", service_account),
            "application/strategic-merge-patch+json",
            &owner_patch,
        );
        if !cluster_owners.is_empty() {
            let labels =
                json!({"olm.owner": release.csv_name, "olm.owner.kind": CSV_KIND, "olm.owner.namespace": self.name});
            let rule = json!({"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["clusterroles"], "resourceNames": cluster_owners, "verbs": ["get"]});
            self.create_object(&build_role(&format!("{}-{}", self.name, release.csv_name), labels, json!([rule])));
        }
    }

    /// Deletes the CSV and, like OLM's finalizer, the cluster-scoped objects with its `olm.owner` labels.
    /// The garbage collector deletes the CSV's dependents.
    pub fn delete_csv(&self, release: &Release) {
        let set_finalizers = |names: Value| {
            self.merge_patch_object(CSV_KIND, &release.csv_name, json!({"metadata": {"finalizers": names}}))
        };
        set_finalizers(json!(["operators.coreos.com/csv-cleanup"]));
        self.delete_object(CSV_KIND, &release.csv_name);
        let selector =
            format!("olm.owner%3D{},olm.owner.kind%3D{CSV_KIND},olm.owner.namespace%3D{}", release.csv_name, self.name);
        for kind in
            ["ClusterRoleBinding", "ClusterRole", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"]
        {
            self.get_admin_client()
                .delete_object(&format!("{}?labelSelector={selector}", build_api_path(kind, "", "")));
        }
        set_finalizers(Value::Null);
    }
}
