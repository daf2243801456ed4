use serde_json::{Value, json};

use super::{
    compatibility::{find_unsafe_changes, merge_earlier_schema},
    descriptors, rules,
    schema::{ConfigurableFields, build_crd, get_schema},
};
use crate::{
    object::Json,
    package::findings::{FindingId, Findings},
    settings::config_kind::ConfigKind,
    values::ChartSettings,
};

fn build_config_kind() -> ConfigKind {
    "AgentConfig.example.com".parse().unwrap()
}

fn build_settings(definitions: &Value) -> ChartSettings {
    serde_json::from_value(json!({"secretName": "agent-settings", "settings": definitions})).unwrap()
}

fn build_schema(workload_name: &str, definitions: &Value) -> Value {
    let workload = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": workload_name},
        "spec": {"template": {"spec": {"containers": [{"name": workload_name}]}}}});
    let settings = build_settings(definitions);
    get_schema(&build_crd(&build_config_kind(), "agent", &ConfigurableFields::new(&[workload], &settings))).clone()
}

fn get_values_schema(schema: &Value) -> &Value {
    &schema["properties"]["spec"]["properties"]["values"]
}

#[test]
fn a_new_setting_choice_workload_default_or_description_is_a_safe_change() {
    let earlier = build_schema("old", &json!([{"path": ["log", "level"], "choices": ["info"], "default": "info"}]));
    let definitions = json!([
        {"path": ["log", "level"], "choices": ["warn", "info"], "default": "warn", "description": "The level"},
        {"path": ["log", "tags"], "type": "array", "required": true},
        {"path": ["token"], "secret": true},
    ]);
    assert_eq!(find_unsafe_changes(&build_schema("new", &definitions), &earlier), [""; 0]);
}

#[test]
fn merging_an_earlier_schema_reverts_each_unsafe_change_and_is_idempotent() {
    let earlier_definitions = json!([
        {"path": ["level"], "choices": ["info", "debug"]},
        {"path": ["site"]},
        {"path": ["mode"], "choices": ["a"]},
        {"path": ["removed", "port"], "type": "integer"},
    ]);
    let mut earlier = build_schema("agent", &earlier_definitions);
    let workload_path = ["properties", "spec", "properties", "workloads", "additionalProperties", "description"];
    earlier.set_path(&workload_path, "From an earlier packager.");
    let definitions = json!([{"path": ["level"], "choices": ["warn", "info"]}, {"path": ["site"], "choices": ["eu"]}, {"path": ["mode"]}]);
    let generated = build_schema("agent", &definitions);
    let expected_changes = [
        "changes the additionalProperties of spec.workloads",
        "removes the choice \"debug\" of spec.values.level",
        "adds an enum to spec.values.site",
        "removes the choice \"a\" of spec.values.mode",
        "removes spec.values.removed",
    ];
    assert_eq!(find_unsafe_changes(&generated, &earlier), expected_changes);

    let mut merged = generated.clone();
    let warnings = merge_earlier_schema(&mut merged, &earlier).unwrap();
    assert!(matches!(&warnings[..], [warning] if warning.contains("spec.values.mode")), "{warnings:?}");
    assert_eq!(find_unsafe_changes(&merged, &earlier), [""; 0]);
    assert_eq!(get_values_schema(&merged)["properties"]["level"]["enum"], json!(["info", "debug", "warn"]));
    let mut merged_again = generated;
    merge_earlier_schema(&mut merged_again, &merged).unwrap();
    assert_eq!(merged_again, merged);

    let mut retyped = build_schema("agent", &json!([{"path": ["removed", "port"], "type": "string"}]));
    let error = merge_earlier_schema(&mut retyped, &merged).unwrap_err();
    assert!(error.0.starts_with("spec.values.removed.port has the type \"integer\""), "{error}");
}

#[test]
fn defaults_and_secret_settings_appear_only_in_descriptions() {
    let definitions = json!([
        {"path": ["log", "level"], "choices": ["info", "debug"], "default": "info", "description": "The level"},
        {"path": ["log", "enabled"], "type": "boolean", "default": true, "examples": [false]},
        {"path": ["port"], "type": "integer", "required": true, "examples": [80, 443]},
        {"path": ["token"], "secret": true, "required": true, "examples": ["abc"]},
    ]);
    let schema = build_schema("agent", &definitions);
    let values_schema = get_values_schema(&schema);
    let expected_properties = json!({
        "log": {"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {
            "level": {"type": "string", "enum": ["info", "debug"],
                "description": r#"The level. Choices: "info", "debug". Default: "info"."#},
            "enabled": {"type": "boolean", "description": "Default: true."},
        }},
        "port": {"type": "integer", "description": "Required."},
    });
    assert_eq!(values_schema["properties"], expected_properties);
    assert!(values_schema["description"].as_text().ends_with("the Secret agent-settings: token (required)."));

    let settings = build_settings(&definitions);
    let mut csv = json!({});
    descriptors::set_example(&mut csv, &build_config_kind(), &settings).unwrap();
    let examples: Value = serde_json::from_str(csv.get_annotation("alm-examples").unwrap()).unwrap();
    assert_eq!(examples[0]["spec"], json!({"values": {"port": 80}}));
    descriptors::set_owned_entry(&mut csv, &build_config_kind(), "agent", &ConfigurableFields::new(&[], &settings));
    let mut widgets = Vec::new();
    for descriptor in csv["spec"]["customresourcedefinitions"]["owned"][0]["specDescriptors"].as_items() {
        for widget in descriptor["x-descriptors"].as_items() {
            widgets.push(widget.as_text().replace("urn:alm:descriptor:com.tectonic.ui", descriptor["path"].as_text()));
        }
    }
    let expected_widgets = [
        "values.log.level:select:info",
        "values.log.level:select:debug",
        "values.log.enabled:booleanSwitch",
        "values.port:number",
    ];
    assert_eq!(widgets, expected_widgets);
}

#[test]
fn a_setting_that_moves_to_or_from_the_secret_is_a_finding() {
    let previous = build_settings(&json!([{"path": ["a"]}, {"path": ["b"], "secret": true}, {"path": ["c"]}]));
    let current = build_settings(&json!([{"path": ["a"], "secret": true}, {"path": ["b"]}, {"path": ["c"]}]));
    let mut findings = Findings::default();
    rules::check_setting_changes(&current, &previous, "file", &mut findings);
    let ids: Vec<FindingId> = findings.problems.iter().map(|finding| finding.id).collect();
    assert_eq!(ids, [FindingId::MovedSetting; 2]);
}
