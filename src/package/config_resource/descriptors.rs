//! The CSV's `owned` entry and example for the config resource, from which OpenShift's console builds its form.

use serde_json::{Value, json};

use super::schema::{
    ConfigurableFields, TOLERATIONS_DESCRIPTION, describe_kind, describe_setting, iter_resource_settings,
};
use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId},
    package::crds::OWNED_CRDS_PATH,
    settings::config_kind::{CONFIG_NAME, CONFIG_VERSION, ConfigKind},
    values::{
        ChartSettings,
        definition::{SettingDefinition, ValueType},
    },
};

const EXAMPLES_ANNOTATION: &str = "alm-examples";
const WIDGET_PREFIX: &str = "urn:alm:descriptor:com.tectonic.ui:";

/// The entry is always last, so that its index does not depend on whether the input had the entry.
pub fn set_owned_entry(csv: &mut Value, config_kind: &ConfigKind, package_name: &str, fields: &ConfigurableFields<'_>) {
    let crd_name = config_kind.format_crd_name();
    let Some(entries) = csv.ensure_list(&OWNED_CRDS_PATH) else { return };
    entries.retain(|entry| entry["name"] != crd_name);
    entries.push(json!({
        "name": crd_name,
        "version": CONFIG_VERSION,
        "kind": config_kind.kind,
        "displayName": format!("{package_name} configuration"),
        "description": describe_kind(package_name),
        "specDescriptors": build_spec_descriptors(fields),
        "statusDescriptors": [
            {
                "path": "conditions",
                "displayName": "Conditions",
                "description": "Whether every object is in sync and every workload is available.",
                "x-descriptors": ["urn:alm:descriptor:io.kubernetes.conditions"],
            },
            {
                "path": "pods",
                "displayName": "Pods",
                "description": "The ready and the desired number of pods.",
                "x-descriptors": ["urn:alm:descriptor:text"],
            },
        ],
    }));
}

fn build_spec_descriptors(fields: &ConfigurableFields<'_>) -> Vec<Value> {
    let mut descriptors = Vec::new();
    let mut add_descriptor = |keys: &[&str], display_name: &str, description: &str, widgets: &[String]| {
        // A descriptor's path has no escape syntax, and OLM substitutes no variables.
        if keys.iter().any(|key| key.contains(['.', '/', '$'])) {
            return;
        }
        let mut descriptor = json!({"path": keys.join("."), "displayName": display_name, "description": description});
        for widget in widgets {
            descriptor.push_item(&["x-descriptors"], json!(format!("{WIDGET_PREFIX}{widget}")));
        }
        descriptors.push(descriptor);
    };
    for definition in iter_resource_settings(fields.chart_settings) {
        let keys = [vec!["values"], definition.path.to_keys()].concat();
        add_descriptor(&keys, &definition.path.to_string(), &describe_setting(definition), &select_widgets(definition));
    }
    add_descriptor(&["tolerations"], "Tolerations", TOLERATIONS_DESCRIPTION, &[]);
    for (workload, containers) in &fields.workloads {
        for container in containers {
            add_descriptor(
                &["workloads", workload, "containers", container, "resources"],
                &format!("Resources of {workload}/{container}"),
                &format!("The compute resources of the container {container} in the workload {workload}."),
                &["resourceRequirements".to_owned()],
            );
        }
    }
    descriptors
}

/// Without a widget, the console derives the form field from the CRD's schema.
fn select_widgets(definition: &SettingDefinition) -> Vec<String> {
    let has_choices = !definition.choices.is_empty();
    let widget = match definition.value_type {
        ValueType::Boolean => "booleanSwitch",
        // The `select` widget writes strings only.
        ValueType::String if has_choices => {
            return definition.choices.iter().map(|choice| format!("select:{}", choice.as_text())).collect();
        }
        ValueType::String => "text",
        ValueType::Integer | ValueType::Number if !has_choices => "number",
        ValueType::Object if definition.path.get_last_key() == "resources" => "resourceRequirements",
        ValueType::Integer | ValueType::Number | ValueType::Object | ValueType::Array => return Vec::new(),
    };
    vec![widget.to_owned()]
}

/// Adds or replaces the example of `config_kind`. The example has no optional setting, because a resource that is
/// created from it would override the default of every later release.
pub fn set_example(
    csv: &mut Value,
    config_kind: &ConfigKind,
    chart_settings: &ChartSettings,
) -> Result<(), InputError> {
    let mut example = json!({
        "apiVersion": config_kind.to_resource().api_version,
        "kind": config_kind.kind,
        "metadata": {"name": CONFIG_NAME},
        "spec": {},
    });
    for definition in iter_resource_settings(chart_settings).filter(|definition| definition.is_required) {
        if let Some(value) = definition.examples.first() {
            example.set_path(&[vec!["spec", "values"], definition.path.to_keys()].concat(), value.clone());
        }
    }
    let text = csv.get_annotation(EXAMPLES_ANNOTATION).filter(|text| !text.trim().is_empty()).unwrap_or("[]");
    let Ok(mut examples) = serde_json::from_str::<Vec<Value>>(text) else {
        reject!(
            "the CSV's annotation {EXAMPLES_ANNOTATION} is not a JSON list, so the config resource cannot be added to it"
        );
    };
    examples.retain(|existing| !ObjectId::from_object(existing).is_kind(&config_kind.group, &config_kind.kind));
    examples.push(example);
    csv.set_annotation(EXAMPLES_ANNOTATION, &format!("{:#}", Value::Array(examples)));
    Ok(())
}
