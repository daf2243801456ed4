//! The `spec` of the config resource.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::config_schema::SPEC_TYPE;
use crate::{
    error::{ErrorLocation, InputError},
    object::{Json, pod},
    toleration::Toleration,
    values::ChartSettings,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ConfigSpec {
    pub tolerations: Vec<Toleration>,
    pub workloads: BTreeMap<String, WorkloadConfig>,
    /// A mapping, or null if the field is absent.
    pub values: Value,
    /// A message for each field that is not in the allowlist.
    unknown_fields: Vec<String>,
}

/// An entry of `spec.workloads`. An empty field has no effect.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct WorkloadConfig {
    pub node_selector: Map<String, Value>,
    pub affinity: Map<String, Value>,
    pub priority_class_name: String,
    pub image_pull_secrets: Vec<String>,
    /// The `resources` of each container, by the container's name.
    pub container_resources: BTreeMap<String, Value>,
}

/// The names by which `spec.workloads` addresses a rendered workload and its containers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkloadNames {
    name: String,
    container_names: Vec<String>,
}

impl WorkloadNames {
    /// Returns `None` if `object` is not a workload.
    pub fn from_object(object: &Value) -> Option<Self> {
        let spec = pod::get_spec(object);
        if spec.is_null() {
            return None;
        }
        let container_names = pod::iter_containers(spec).map(|container| container["name"].as_text().to_owned());
        Some(Self { name: object.get_name().to_owned(), container_names: container_names.collect() })
    }
}

impl ConfigSpec {
    pub fn from_resource(resource: &Value) -> Result<Self, InputError> {
        Self::new(&resource["spec"])
    }

    pub fn new(spec: &Value) -> Result<Self, InputError> {
        if spec.is_null() {
            return Ok(Self::default());
        }
        let mut unknown_fields = Vec::new();
        let spec = SPEC_TYPE.filter_value(spec, "spec", &mut unknown_fields)?;
        let workloads = spec["workloads"].iter_fields();
        Ok(Self {
            tolerations: Toleration::parse_list(&spec["tolerations"]).with_location("spec.tolerations")?,
            workloads: workloads.map(|(name, fields)| (name.clone(), WorkloadConfig::new(fields))).collect(),
            values: spec["values"].clone(),
            unknown_fields,
        })
    }

    /// Returns a message for each field, workload, container and value that has no effect. `workloads` are those of
    /// the rendered manifests.
    pub fn describe_unknown_names(&self, workloads: &[WorkloadNames], chart_settings: &ChartSettings) -> Vec<String> {
        let mut messages = self.unknown_fields.clone();
        let workload_names: BTreeSet<&String> = workloads.iter().map(|workload| &workload.name).collect();
        for (name, config) in &self.workloads {
            let path = format!("spec.workloads.{name}");
            if !workload_names.contains(name) {
                messages.push(describe_unknown_name(&path, "workloads", &workload_names));
                continue;
            }
            let matching_workloads = workloads.iter().filter(|workload| workload.name == *name);
            let container_names: BTreeSet<&String> =
                matching_workloads.flat_map(|workload| &workload.container_names).collect();
            for container in config.container_resources.keys().filter(|name| !container_names.contains(name)) {
                let path = format!("{path}.containers.{container}");
                messages.push(describe_unknown_name(&path, "containers", &container_names));
            }
        }
        let mut setting_paths = BTreeSet::new();
        let mut values = self.values.clone();
        for definition in &chart_settings.definitions {
            let path = definition.path.to_string();
            if !definition.is_secret {
                setting_paths.insert(path);
            } else if values.remove_path(&definition.path.to_keys()).is_some_and(|value| !value.is_null()) {
                messages.push(format!(
                    "spec.values.{path} is not applied: remove it, and set the key {path} of the Secret {}",
                    chart_settings.secret_name
                ));
            }
        }
        let setting_paths: BTreeSet<&String> = setting_paths.iter().collect();
        for path in chart_settings.find_unknown_paths(&values) {
            // The mapping that contained a secret value has been reported with that value.
            if values.get_path(&path.split('.').collect::<Vec<_>>()).as_object().is_some_and(Map::is_empty) {
                continue;
            }
            if setting_paths.contains(&path) {
                messages
                    .push(format!("spec.values.{path} is not applied: write each part of the name as a nested key"));
            } else {
                messages.push(describe_unknown_name(&format!("spec.values.{path}"), "values", &setting_paths));
            }
        }
        messages
    }
}

/// Returns a message for each key of the settings Secret that is not a secret setting.
pub fn describe_unknown_keys(secret_values: &BTreeMap<String, Vec<u8>>, chart_settings: &ChartSettings) -> Vec<String> {
    let definitions = chart_settings.definitions.iter().filter(|definition| definition.is_secret);
    let valid_keys: Vec<String> = definitions.map(|definition| definition.path.to_string()).collect();
    let unknown_keys = secret_values.keys().filter(|key| !valid_keys.contains(key));
    unknown_keys
        .map(|key| format!("the Secret's key {key} is not applied: the valid keys are {}", valid_keys.join(", ")))
        .collect()
}

fn describe_unknown_name(path: &str, category: &str, valid_names: &BTreeSet<&String>) -> String {
    if valid_names.is_empty() {
        return format!("{path} is not applied: this release has no configurable {category}");
    }
    let valid_names: Vec<&str> = valid_names.iter().map(|name| name.as_str()).collect();
    format!("{path} is not applied: the valid {category} are {}", valid_names.join(", "))
}

impl WorkloadConfig {
    /// `fields` must have been filtered by [`SPEC_TYPE`].
    fn new(fields: &Value) -> Self {
        let get_mapping = |name: &str| fields[name].as_object().cloned().unwrap_or_default();
        let secret_names = fields["imagePullSecrets"].as_items().iter().map(|secret| secret["name"].as_text());
        let containers = fields["containers"].iter_fields();
        Self {
            node_selector: get_mapping("nodeSelector"),
            affinity: get_mapping("affinity"),
            priority_class_name: fields["priorityClassName"].as_text().to_owned(),
            image_pull_secrets: secret_names.filter(|name| !name.is_empty()).map(str::to_owned).collect(),
            container_resources: containers.map(|(name, fields)| (name.clone(), fields["resources"].clone())).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn wrong_type_or_unknown_selector_field_is_an_error_that_names_the_field() {
        let build_spec = |fields: Value| json!({"workloads": {"agent": fields}});
        for (spec, expected) in [
            (json!([]), "spec must be a mapping"),
            (json!({"values": "a"}), "spec.values must be a mapping"),
            (json!({"tolerations": [null]}), "spec.tolerations[0] must be a mapping"),
            (json!({"tolerations": [{"kye": "a", "operator": "Exists"}]}), "spec.tolerations[0].kye is an unknown"),
            (build_spec(json!({"nodeSelector": {"gpu": true}})), "agent.nodeSelector.gpu must be a string"),
            (build_spec(json!({"imagePullSecrets": ["a"]})), "agent.imagePullSecrets[0] must be a mapping"),
            (
                build_spec(json!({"affinity": {"nodeAffinity": {"required": {}}}})),
                "nodeAffinity.required is an unknown",
            ),
            (
                build_spec(json!({"containers": {"main": {"resources": {"limits": {"cpu": {}}}}}})),
                "containers.main.resources.limits.cpu must be a quantity",
            ),
        ] {
            let message = ConfigSpec::new(&spec).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn unknown_names_are_reported_with_the_valid_names() {
        let spec = json!({"image": "x", "values": {"token": "a", "level": 1, "color": "red"}, "workloads": {"agnet": {},
            "agent": {"containers": {"mian": {}, "main": {"resources": {"claims": []}}}}}});
        let workload = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"},
            "spec": {"containers": [{"name": "main"}], "initContainers": [{"name": "init"}]}});
        let chart_settings = serde_json::from_value(json!({"secretName": "agent-settings",
            "settings": [{"path": ["token"], "secret": true}, {"path": ["level"]}]}));
        let workloads = Vec::from_iter(WorkloadNames::from_object(&workload));
        let mut messages = ConfigSpec::new(&spec).unwrap().describe_unknown_names(&workloads, &chart_settings.unwrap());
        messages.sort();
        assert_eq!(
            messages,
            [
                "spec.image is not applied: the valid fields are tolerations, workloads, values",
                "spec.values.color is not applied: the valid values are level",
                "spec.values.token is not applied: remove it, and set the key token of the Secret agent-settings",
                "spec.workloads.agent.containers.main.resources.claims is not applied: the valid fields are requests, limits",
                "spec.workloads.agent.containers.mian is not applied: the valid containers are init, main",
                "spec.workloads.agnet is not applied: the valid workloads are agent",
            ]
        );
    }
}
