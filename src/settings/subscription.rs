//! Finds the deployer's OLM Subscription, and parses its `spec.config`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    RELATED_IMAGE_PREFIX,
    api_types::{Subscription, deserialize_or_default},
    deployer::Deployer,
    env::{is_deployed_as, is_literal},
};
use crate::{
    error::{ErrorLocation, InputError, reject},
    object::{Json, kinds::Resource, redact::Redactor},
    toleration::Toleration,
};

pub fn get_resource() -> Resource {
    build_olm_resource("Subscription", "subscriptions")
}

pub fn get_csv_resource() -> Resource {
    build_olm_resource("ClusterServiceVersion", "clusterserviceversions")
}

fn build_olm_resource(kind: &str, plural: &str) -> Resource {
    let api_version = "operators.coreos.com/v1alpha1".to_owned();
    Resource { api_version, kind: kind.to_owned(), plural: plural.to_owned(), is_namespaced: true }
}

/// Returns the Subscription that installed `deployer`.
///
/// OLM matches only `installedCSV`, which is stale during an upgrade, so `currentCSV` is matched too.
pub fn find_subscription<'a>(subscriptions: &'a [Value], deployer: &Deployer) -> Option<&'a Value> {
    let find_by_field = |get_field: fn(Subscription) -> Option<String>, expected: Option<&str>| {
        let expected = expected?;
        subscriptions
            .iter()
            .find(|object| deserialize_or_default(object).ok().and_then(get_field).as_deref() == Some(expected))
    };
    find_by_field(|subscription| subscription.status?.installed_csv, deployer.csv.as_deref())
        .or_else(|| find_by_field(|subscription| subscription.status?.current_csv, deployer.csv.as_deref()))
        .or_else(|| find_by_field(|subscription| subscription.spec?.package, deployer.package.as_deref()))
}

/// A Subscription's `spec.config`. Values that are copied to workloads are untyped, to preserve unknown fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SubscriptionConfig {
    #[serde(rename = "tolerations")]
    pub tolerations: Vec<Toleration>,
    #[serde(rename = "env")]
    pub env: Vec<Value>,
    #[serde(rename = "envFrom")]
    pub env_from: Vec<Value>,
    #[serde(rename = "volumes")]
    pub volumes: Vec<Value>,
    #[serde(rename = "volumeMounts")]
    pub volume_mounts: Vec<Value>,
    #[serde(rename = "annotations")]
    pub annotations: Map<String, Value>,
    #[serde(rename = "resources")]
    pub resources: Map<String, Value>,
    #[serde(rename = "nodeSelector")]
    pub node_selector: Map<String, Value>,
    /// Unlike `None`, an empty map removes the manifest's `affinity`.
    #[serde(rename = "affinity")]
    pub affinity: Option<Map<String, Value>>,
}

impl SubscriptionConfig {
    pub fn from_subscription(subscription: &Value) -> Result<Self, InputError> {
        Self::new(subscription.get_path(&["spec", "config"])).with_location("spec.config")
    }

    /// Parses `fields` without serde, whose error messages would expose sensitive values.
    pub fn new(fields: &Value) -> Result<Self, InputError> {
        if !(fields.is_null() || fields.is_object()) {
            reject!("must be a mapping");
        }
        let parse_list = |name: &str| match &fields[name] {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) if items.iter().all(Value::is_object) => Ok(items.clone()),
            _ => Err(InputError(format!("{name} must be a list of mappings"))),
        };
        let parse_mapping = |name: &str| match &fields[name] {
            Value::Null => Ok(None),
            Value::Object(entries) => Ok(Some(entries.clone())),
            _ => Err(InputError(format!("{name} must be a mapping"))),
        };
        Ok(Self {
            tolerations: Toleration::parse_list(&fields["tolerations"]).with_location("tolerations")?,
            env: parse_list("env")?,
            env_from: parse_list("envFrom")?,
            volumes: parse_list("volumes")?,
            volume_mounts: parse_list("volumeMounts")?,
            annotations: parse_mapping("annotations")?.unwrap_or_default(),
            resources: parse_mapping("resources")?.unwrap_or_default(),
            node_selector: parse_mapping("nodeSelector")?.unwrap_or_default(),
            affinity: parse_mapping("affinity")?,
        })
    }

    pub fn from_json(text: &str) -> Option<Self> {
        Self::new(&serde_json::from_str(text).ok()?).ok()
    }

    /// Adds the `env` values to `redactor`, except `RELATED_IMAGE_*`: images are public, and a diff must show them.
    pub fn redact_env(&self, redactor: &mut Redactor) {
        for entry in self.env.iter().filter(|entry| !entry["name"].as_text().starts_with(RELATED_IMAGE_PREFIX)) {
            redactor.add_value(entry["value"].as_text());
        }
    }

    /// Whether OLM has not yet applied the change from `previous` to `self` to the Deployment, and the delay affects
    /// rendering. Until OLM does, a removed entry appears to be the deployer's own, and one edit causes two rollouts.
    pub fn is_pending_in_olm(&self, previous: &Self, deployer: &Deployer) -> bool {
        let is_deployed = |entry: &Value| deployer.iter_env().any(|deployed| is_deployed_as(entry, deployed));
        let is_set = |name: &Value| self.env.iter().any(|entry| entry["name"] == *name);
        previous
            .tolerations
            .iter()
            .any(|entry| !self.tolerations.contains(entry) && deployer.tolerations.contains(entry))
            || previous.env.iter().any(|entry| !is_set(&entry["name"]) && is_deployed(entry))
            || self.env.iter().any(|entry| !is_literal(entry) && !previous.env.contains(entry) && !is_deployed(entry))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn config_edit_is_pending_only_if_deployment_conflicts() {
        let toleration_a = json!({"key": "a"});
        let toleration_b = json!({"key": "b"});
        let proxy = json!({"name": "P", "value": "1"});
        let secret = json!({"name": "S", "valueFrom": {"x": "y"}});
        let previous = SubscriptionConfig::new(&json!({"tolerations": [toleration_a], "env": [proxy]})).unwrap();
        let build_deployer = |spec: &Value| {
            let spec = json!({"tolerations": spec["tolerations"], "containers": [{"env": spec["env"]}]});
            Deployer::from_deployment(
                &json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"template": {"spec": spec}}}),
            )
            .unwrap()
        };
        for (edited, is_pending) in [
            (json!({"tolerations": [toleration_a, toleration_b], "env": [proxy]}), false),
            (json!({"tolerations": [toleration_a], "env": [{"name": "P", "value": "2"}]}), false),
            (json!({"tolerations": [toleration_b], "env": [proxy]}), true),
            (json!({"tolerations": [toleration_a]}), true),
            (json!({"tolerations": [toleration_a], "env": [proxy, secret]}), true),
        ] {
            let config = SubscriptionConfig::new(&edited).unwrap();
            assert_eq!(config.is_pending_in_olm(&previous, &build_deployer(&json!(previous))), is_pending, "{edited}");
            assert!(!config.is_pending_in_olm(&previous, &build_deployer(&edited)), "{edited}");
        }
    }
}
