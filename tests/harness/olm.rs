//! A fake OLM v0 that reproduces OLM's observed writes to the Subscription and the Deployment.

use serde_json::{Value, json};
use toleration_propagator::object::owner::OwnerReference;

use super::{Json, client::MERGE_PATCH_TYPE, control_plane::build_crd, test_namespace::TestNamespace};

pub const PACKAGE_NAME: &str = "agent";

pub fn build_subscription_crd() -> Value {
    build_crd("Subscription", "subscriptions", "operators.coreos.com/v1alpha1", "Namespaced", None)
}

/// One version of the operator.
#[derive(Debug, Clone)]
pub struct Release {
    pub deployment_name: String,
    pub package_name: String,
    pub csv_name: String,
    /// The Deployment spec in the CSV, before the Subscription's config is injected.
    pub deployment_spec: Value,
}

impl Release {
    pub fn new(deployment_name: &str, version: &str) -> Self {
        Self::from_package(PACKAGE_NAME, deployment_name, version)
    }

    pub fn from_package(package_name: &str, deployment_name: &str, version: &str) -> Self {
        let labels = json!({"app": "deployer"});
        let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels},
            "spec": {"containers": [{"name": "toleration-propagator", "image": "example.com/sidecar:1"}]}}});
        Self {
            deployment_name: deployment_name.to_owned(),
            package_name: package_name.to_owned(),
            csv_name: format!("{package_name}.v{version}"),
            deployment_spec: spec,
        }
    }

    pub fn with_service_account(mut self, service_account: &str) -> Self {
        self.deployment_spec["template"]["spec"]["serviceAccountName"] = service_account.into();
        self
    }

    /// Builds the Deployment with `config` injected.
    /// A null `config` gives the Deployment of [`TestNamespace::begin_upgrade`].
    pub fn build_deployment(&self, config: &Value) -> Value {
        let mut spec = self.deployment_spec.clone();
        let properties = json!({"properties": [{"type": "olm.package", "value": {"packageName": self.package_name}}]});
        spec["template"].set_annotation("operatorframework.io/properties", &properties.to_string());
        let pod_spec = &mut spec["template"]["spec"];
        for toleration in config["tolerations"].as_items() {
            if !pod_spec["tolerations"].as_items().contains(toleration) {
                pod_spec.push_item(&["tolerations"], toleration.clone());
            }
        }
        for container in pod_spec["containers"].as_items_mut() {
            container.upsert_named_item(&["env"], json!({"name": "OPERATOR_CONDITION_NAME", "value": self.csv_name}));
            config["env"].as_items().iter().for_each(|entry| container.upsert_named_item(&["env"], entry.clone()));
            if let Some(resources) = config.get("resources") {
                container["resources"] = resources.clone();
            }
        }
        if let Some(selector) = config.get("nodeSelector") {
            pod_spec["nodeSelector"] = selector.clone();
        }
        let labels =
            json!({"olm.owner": self.csv_name, "olm.owner.kind": "ClusterServiceVersion", "olm.managed": "true"});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": self.deployment_name, "labels": labels}, "spec": spec})
    }
}

impl TestNamespace<'_> {
    /// Simulates an initial install or a change to `config`: writes the Subscription, then the Deployment.
    pub fn configure_release(&self, release: &Release, config: &Value) {
        self.apply_subscription(config);
        self.set_subscription_status(&release.csv_name, &release.csv_name);
        self.deploy_release(release, config);
    }

    pub fn apply_subscription(&self, config: &Value) {
        let mut spec = json!({"name": PACKAGE_NAME, "source": "catalog", "sourceNamespace": "olm"});
        if !config.is_null() {
            spec["config"] = config.clone();
        }
        let subscription = json!({"apiVersion": "operators.coreos.com/v1alpha1", "kind": "Subscription", "metadata": {"name": PACKAGE_NAME}, "spec": spec});
        self.get_admin_client().apply_object(&self.name, &subscription, "admin");
    }

    pub fn set_subscription_status(&self, installed_csv: &str, current_csv: &str) {
        let status = json!({"status": {"installedCSV": installed_csv, "currentCSV": current_csv, "lastUpdated": "2027-01-01T00:00:00Z"}});
        // OLM's CRD has a status subresource, but the CRD of `build_subscription_crd` does not.
        let path = self.build_object_path("Subscription", PACKAGE_NAME);
        if self.get_admin_client().send_json("PATCH", &format!("{path}/status"), MERGE_PATCH_TYPE, &status).0 == 404 {
            self.get_admin_client().merge_patch_object(&path, &status);
        }
    }

    /// Creates the Deployment or, like OLM, replaces it with a PUT request.
    pub fn deploy_release(&self, release: &Release, config: &Value) {
        let mut deployment = release.build_deployment(config);
        if let Some(csv) = self.find_object("ClusterServiceVersion", &release.csv_name) {
            deployment.set_path(&["metadata", "ownerReferences"], json!([OwnerReference::from_owner(&csv)]));
        }
        match self.find_object("Deployment", &release.deployment_name) {
            Some(_) => self.get_admin_client().send_json_checked(
                "PUT",
                &self.build_object_path("Deployment", &release.deployment_name),
                "application/json",
                &deployment,
            ),
            None => self.create_object(&deployment),
        };
    }

    /// Runs the first phase of an upgrade: deploys `new_release` without the Subscription's config.
    pub fn begin_upgrade(&self, old_release: &Release, new_release: &Release) {
        self.set_subscription_status(&old_release.csv_name, &new_release.csv_name);
        self.deploy_release(new_release, &Value::Null);
    }

    /// Runs the second phase of an upgrade, which OLM starts when the Deployment of `new_release` is Ready.
    pub fn finish_upgrade(&self, old_release: &Release, new_release: &Release, config: &Value) {
        if old_release.deployment_name != new_release.deployment_name {
            self.delete_object("Deployment", &old_release.deployment_name);
        }
        self.set_subscription_status(&new_release.csv_name, &new_release.csv_name);
        self.deploy_release(new_release, config);
    }
}
