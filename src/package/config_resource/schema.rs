//! Generates the CRD of the config resource.
//!
//! OLM v1 rejects an upgrade that changes anything below an `additionalProperties`, even a description. Those parts of
//! the schema are therefore the same for every release, and the names of workloads and containers are listed above them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::{
    object::{Json, ObjectId, pod},
    package::{crds::KEEP_ANNOTATION, packaged_sidecar::INSTALL_NAMESPACE_PLACEHOLDER},
    settings::config_kind::{CONFIG_NAME, CONFIG_VERSION, ConfigKind, TOLERATION_ENUMS},
    values::{
        ChartSettings,
        definition::{SettingDefinition, ValueType},
    },
};

const PRESERVE_UNKNOWN_FIELDS: &str = "x-kubernetes-preserve-unknown-fields";
/// The syntax of a non-negative `resource.Quantity`.
const QUANTITY_PATTERN: &str = r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$";
pub const TOLERATIONS_DESCRIPTION: &str =
    "Tolerations that let the pods run on tainted nodes. They are added to those of the Subscription.";

/// What a config resource can set in one release.
pub struct ConfigurableFields<'a> {
    /// The container names of each workload, by workload name.
    pub workloads: BTreeMap<String, BTreeSet<String>>,
    pub chart_settings: &'a ChartSettings,
}

impl<'a> ConfigurableFields<'a> {
    pub fn new(objects: &[Value], chart_settings: &'a ChartSettings) -> Self {
        let mut workloads: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for object in objects.iter().filter(|object| pod::get_template_path(&ObjectId::from_object(object)).is_some()) {
            let name = object.get_name().replace(INSTALL_NAMESPACE_PLACEHOLDER, "${DEPLOYER_NAMESPACE}");
            let containers = pod::iter_containers(pod::get_spec(object));
            workloads
                .entry(name)
                .or_default()
                .extend(containers.map(|container| container["name"].as_text().to_owned()));
        }
        Self { workloads, chart_settings }
    }
}

/// Iterates over the settings that are fields of `spec.values`.
pub fn iter_resource_settings(chart_settings: &ChartSettings) -> impl Iterator<Item = &SettingDefinition> {
    chart_settings.definitions.iter().filter(|definition| !definition.is_secret)
}

/// Returns the entry of `crd`'s `spec.versions` that the sidecar reads, or `Value::Null`.
pub fn get_version(crd: &Value) -> &Value {
    crd["spec"]["versions"].find_named_item(CONFIG_VERSION).unwrap_or(&Value::Null)
}

pub fn get_schema(crd: &Value) -> &Value {
    &get_version(crd)["schema"]["openAPIV3Schema"]
}

/// `crd` must be the result of [`build_crd`].
pub fn get_schema_mut(crd: &mut Value) -> Option<&mut Value> {
    crd.pointer_mut("/spec/versions/0/schema/openAPIV3Schema")
}

pub fn describe_kind(package_name: &str) -> String {
    format!(
        "The settings and the health of {package_name}. The operator creates and reads only the resource named \
         {CONFIG_NAME} in its own namespace."
    )
}

pub fn build_crd(config_kind: &ConfigKind, package_name: &str, fields: &ConfigurableFields<'_>) -> Value {
    let kind = &config_kind.kind;
    let mut schema = json!({
        "type": "object",
        "description": describe_kind(package_name),
        "x-kubernetes-validations": [{
            "rule": format!("self.metadata.name == '{CONFIG_NAME}'"),
            "message": format!("metadata.name must be {CONFIG_NAME}"),
        }],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {"type": "object", "description": "The settings.", "properties": {
                "tolerations": build_tolerations_schema(),
                "workloads": build_workloads_schema(fields),
                "values": build_values_schema(fields.chart_settings),
            }},
            "status": build_status_schema(),
        },
    });
    if let Some(spec_schema) = schema.get_path_mut(&["properties", "spec"]) {
        preserve_unknown_fields(spec_schema);
    }
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": config_kind.format_crd_name(), "annotations": {KEEP_ANNOTATION: "keep"}},
        "spec": {
            "group": config_kind.group,
            "names": {
                "kind": kind,
                "listKind": format!("{kind}List"),
                "plural": config_kind.to_resource().plural,
                "singular": kind.to_ascii_lowercase(),
            },
            "scope": "Namespaced",
            "versions": [{
                "name": CONFIG_VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    {"name": "Ready", "type": "string", "jsonPath": r#".status.conditions[?(@.type=="Ready")].status"#},
                    {"name": "Pods", "type": "string", "jsonPath": ".status.pods"},
                    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
                ],
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

/// Lets the sidecar see and report a misspelled field. The API server would remove it, and a toleration without its
/// `key` or `value` matches other taints.
fn preserve_unknown_fields(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    if let Some(properties) = keywords.get_mut("properties").and_then(Value::as_object_mut) {
        properties.values_mut().for_each(preserve_unknown_fields);
        keywords.insert(PRESERVE_UNKNOWN_FIELDS.to_owned(), true.into());
    }
    for keyword in ["items", "additionalProperties"] {
        if let Some(child) = keywords.get_mut(keyword) {
            preserve_unknown_fields(child);
        }
    }
}

fn build_field(type_name: &str, description: &str) -> Value {
    json!({"type": type_name, "description": description})
}

fn build_open_object() -> Value {
    json!({"type": "object", PRESERVE_UNKNOWN_FIELDS: true})
}

fn build_tolerations_schema() -> Value {
    let mut schema = json!({"type": "array", "description": TOLERATIONS_DESCRIPTION, "items": {"type": "object", "properties": {
        "key": build_field("string", "The taint's key. An empty key with the operator Exists matches every key."),
        "operator": build_field("string", "Equal, the default, compares the taint's value. Exists matches every value."),
        "value": build_field("string", "The taint's value, for the operator Equal."),
        "effect": build_field("string", "The taint's effect. An empty effect matches every effect."),
        "tolerationSeconds": {
            "type": "integer",
            "format": "int64",
            "description": "The time after which a NoExecute taint evicts the pod. By default, it never does.",
        },
    }}});
    for (field, choices) in TOLERATION_ENUMS {
        schema.set_path(&["items", "properties", field, "enum"], choices);
    }
    schema
}

fn build_workloads_schema(fields: &ConfigurableFields<'_>) -> Value {
    let mut entries = Vec::new();
    for (name, containers) in &fields.workloads {
        entries.push(format!("{name} (containers: {})", Vec::from_iter(containers.clone()).join(", ")));
    }
    let names = if entries.is_empty() { "none".to_owned() } else { entries.join("; ") };
    let build_quantities = |description: &str| {
        json!({"type": "object", "description": description, "additionalProperties": {
            "anyOf": [{"type": "integer"}, {"type": "string"}],
            "pattern": QUANTITY_PATTERN,
            "x-kubernetes-int-or-string": true,
        }})
    };
    let container = json!({"type": "object", "properties": {
        "resources": {"type": "object", "description": "The container's compute resources.", "properties": {
            "requests": build_quantities("The reserved quantity of each resource, such as cpu: 100m."),
            "limits": build_quantities("The maximum quantity of each resource, such as memory: 512Mi."),
        }},
    }});
    let workload = json!({"type": "object", "properties": {
        "nodeSelector": {
            "type": "object",
            "description": "The labels that a node must have to run a pod.",
            "additionalProperties": {"type": "string"},
        },
        "affinity": {"type": "object", "description": "The pods' affinity, as in a pod spec.", "properties": {
            "nodeAffinity": build_open_object(),
            "podAffinity": build_open_object(),
            "podAntiAffinity": build_open_object(),
        }},
        "priorityClassName": build_field("string", "The name of the pods' PriorityClass."),
        "imagePullSecrets": {
            "type": "array",
            "description": "The Secrets with the credentials for pulling the pods' images.",
            "items": {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}},
        },
        "containers": {
            "type": "object",
            "description": "Settings by container name. The description of spec.workloads lists the names.",
            "additionalProperties": container,
        },
    }});
    json!({
        "type": "object",
        "description": format!("Pod settings by workload name. Workloads: {names}."),
        "additionalProperties": workload,
    })
}

/// Every object preserves unknown fields, so that a rollback does not delete the values of a later release.
fn build_values_schema(chart_settings: &ChartSettings) -> Value {
    let mut schema = build_open_object();
    schema.set_path(&["description"], describe_values(chart_settings));
    for definition in iter_resource_settings(chart_settings) {
        let mut path = Vec::new();
        for key in definition.path.to_keys() {
            path.extend(["properties", key]);
            if schema.get_path(&path).is_null() {
                schema.set_path(&path, build_open_object());
            }
        }
        schema.set_path(&path, build_setting_schema(definition));
    }
    schema
}

fn describe_values(chart_settings: &ChartSettings) -> String {
    let mut description = "The chart values that can be set, nested as in values.yaml.".to_owned();
    if let Some(secret_name) = chart_settings.get_secret_name() {
        let mut keys = Vec::new();
        for definition in chart_settings.definitions.iter().filter(|definition| definition.is_secret) {
            keys.push(format!("{}{}", definition.path, if definition.is_required { " (required)" } else { "" }));
        }
        description = format!(
            "{description} These settings are instead read from the keys of the Secret {secret_name}: {}.",
            keys.join(", ")
        );
    }
    description
}

/// The schema has no `default` or `required`, because OLM v1 rejects an upgrade that changes either.
fn build_setting_schema(definition: &SettingDefinition) -> Value {
    let mut schema = build_field(definition.value_type.as_str(), &describe_setting(definition));
    match definition.value_type {
        ValueType::Object => schema.set_path(&[PRESERVE_UNKNOWN_FIELDS], true),
        ValueType::Array => schema.set_path(&["items", PRESERVE_UNKNOWN_FIELDS], true),
        ValueType::String | ValueType::Integer | ValueType::Number | ValueType::Boolean => {}
    }
    if !definition.choices.is_empty() && definition.value_type != ValueType::Boolean {
        schema.set_path(&["enum"], definition.choices.clone());
    }
    schema
}

pub fn describe_setting(definition: &SettingDefinition) -> String {
    let mut sentences = Vec::new();
    let description = definition.description.trim();
    if !description.is_empty() {
        sentences.push(format!("{description}{}", if description.ends_with(['.', '!', '?']) { "" } else { "." }));
    }
    // The `enum` can differ from the choices, because it includes the choices of earlier releases.
    if !definition.choices.is_empty() && definition.value_type != ValueType::Boolean {
        let choices: Vec<String> = definition.choices.iter().map(Value::to_string).collect();
        sentences.push(format!("Choices: {}.", choices.join(", ")));
    }
    sentences.push(match &definition.default_value {
        _ if definition.is_required => "Required.".to_owned(),
        Value::Null => "Optional.".to_owned(),
        default_value => format!("Default: {default_value}."),
    });
    sentences.join(" ")
}

fn build_status_schema() -> Value {
    let generation = json!({
        "type": "integer",
        "format": "int64",
        "description": "The metadata.generation that the operator has processed.",
    });
    json!({"type": "object", "description": "The health, which the operator writes.", "properties": {
        "observedGeneration": generation,
        "conditions": {
            "type": "array",
            "description": "The conditions Ready, Progressing and Degraded.",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["type"],
            "items": {
                "type": "object",
                "required": ["type", "status", "reason", "message", "lastTransitionTime"],
                "properties": {
                    "type": {"type": "string"},
                    "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
                    "reason": {"type": "string"},
                    "message": {"type": "string"},
                    "lastTransitionTime": {"type": "string", "format": "date-time"},
                    "observedGeneration": generation,
                },
            },
        },
        "daemonSets": {"type": "array", "description": "The pod counts of each DaemonSet.", "items": {
            "type": "object",
            "properties": {
                "name": {"type": "string"},
                "desired": build_field("integer", "The number of nodes that should run a pod."),
                "ready": build_field("integer", "The number of nodes with a ready pod."),
                "updated": build_field("integer", "The number of nodes whose pod has the current template."),
            },
        }},
        "pods": build_field("string", "The ready and the desired number of pods, such as 3/5."),
    }})
}
