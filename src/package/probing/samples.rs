//! Generates the valid values with which a setting's effect is found.

use serde_json::{Value, json};

use crate::{
    object::{Json, edit_strings},
    values::definition::{SettingDefinition, ValuePath, ValueType},
};

/// Two different values of a setting. The renderings with them differ exactly where the chart writes the value.
pub type SamplePair = [Value; 2];

/// Returns two strings that occur in no chart, and that are valid DNS labels.
fn build_markers(setting_index: usize) -> [String; 2] {
    [format!("xq7a{setting_index}v"), format!("zk9b{setting_index}w")]
}

/// Returns a valid value for the Kubernetes field that `path` conventionally sets, with `text` in it.
fn build_conventional_value(path: &ValuePath, text: &str) -> Option<Value> {
    let key = path.get_last_key().to_ascii_lowercase();
    let has_suffix = |suffixes: &str| suffixes.split(' ').any(|suffix| key.ends_with(suffix));
    let expression = json!({"key": text, "operator": "Exists"});
    Some(match () {
        () if has_suffix("resources") => {
            let quantities =
                json!({"cpu": format!("{}m", compute_number(text)), "memory": format!("{}Mi", compute_number(text))});
            json!({"limits": quantities, "requests": quantities})
        }
        () if has_suffix("tolerations") => json!([{"key": text, "operator": "Exists", "effect": "NoSchedule"}]),
        () if has_suffix("affinity") => json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution":
            {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}}}),
        () if has_suffix("nodeselector annotations labels") => json!({text: text}),
        () if has_suffix("env envs envvars") => json!([{"name": format!("{text}_NAME"), "value": text}]),
        () if has_suffix("pullsecrets") => json!([{"name": text}]),
        () if has_suffix("volumes") => json!([{"name": text, "secret": {"secretName": text}}]),
        () if has_suffix("volumemounts") => json!([{"name": text, "mountPath": format!("/{text}")}]),
        () if has_suffix("args") => json!([text]),
        () => return None,
    })
}

/// Derives a valid port number from a marker.
fn compute_number(marker: &str) -> u32 {
    let setting_index: u32 =
        marker.get(4..marker.len().saturating_sub(1)).and_then(|text| text.parse().ok()).unwrap_or(0);
    setting_index.saturating_mul(7).saturating_add(if marker.starts_with('x') { 41_903 } else { 27_311 })
}

/// Returns the type of a value that has neither a default nor an example.
pub fn find_conventional_type(path: &ValuePath) -> Option<ValueType> {
    match path.get_last_key() {
        "enabled" | "enable" | "create" => Some(ValueType::Boolean),
        _ => ValueType::from_value(&build_conventional_value(path, "")?),
    }
}

/// Returns the pairs to try, in order. A chart that validates its input rejects the first ones.
pub fn list_sample_pairs(definition: &SettingDefinition, setting_index: usize) -> Vec<SamplePair> {
    let markers = build_markers(setting_index);
    let from_markers = |build_value: &dyn Fn(&str) -> Value| markers.each_ref().map(|marker| build_value(marker));
    let mut pairs =
        vec![from_markers(&|marker| build_conventional_value(&definition.path, marker).unwrap_or_default())];
    match definition.value_type {
        ValueType::String => pairs.push(from_markers(&|marker| marker.into())),
        ValueType::Integer | ValueType::Number => pairs.push(from_markers(&|marker| compute_number(marker).into())),
        ValueType::Object => pairs.push(from_markers(&|marker| json!({marker: marker}))),
        ValueType::Array => {
            pairs.push(from_markers(&|marker| json!([marker])));
            pairs.push(from_markers(&|marker| json!([{"name": marker}])));
        }
        ValueType::Boolean => {}
    }
    let known_values: Vec<&Value> = definition.examples.iter().chain([&definition.default_value]).collect();
    for (index, value) in known_values.iter().enumerate() {
        pairs.push(from_markers(&|marker| replace_digits(value, compute_number(marker))));
        for other_value in known_values.iter().skip(index + 1) {
            pairs.push([(*value).clone(), (*other_value).clone()]);
        }
        pairs.push([vary_value(value), (*value).clone()]);
    }
    if !definition.choices.is_empty() {
        let choices = definition.choices.iter().filter(|choice| **choice != definition.default_value);
        pairs = Vec::from_iter(choices.cloned().collect::<Vec<_>>().first_chunk().cloned());
    }
    let mut valid_pairs = Vec::new();
    for pair in pairs.into_iter().filter(|pair| pair.iter().all(|value| definition.value_type.matches_value(value))) {
        let pair = pair.map(|value| definition.merge_with_default(&value));
        let is_allowed = |value| definition.restrictions.iter().all(|restriction| restriction.allows_value(value));
        if pair[0] != pair[1]
            && pair[0] != definition.default_value
            && pair.iter().all(is_allowed)
            && !valid_pairs.contains(&pair)
        {
            valid_pairs.push(pair);
        }
    }
    valid_pairs
}

/// Replaces the last number in a string, which retains the format of a quantity, a duration or an address.
fn replace_digits(value: &Value, number: u32) -> Value {
    let text = value.as_text();
    let is_digit = |character: char| character.is_ascii_digit();
    let Some((prefix, suffix)) = text.rsplit_once(is_digit) else { return Value::Null };
    format!("{}{number}{suffix}", prefix.trim_end_matches(is_digit)).into()
}

/// Increments every number in `value`, and repeats the last character of every string.
pub fn vary_value(value: &Value) -> Value {
    match value {
        Value::String(text) => text.chars().chain(text.chars().next_back()).collect::<String>().into(),
        Value::Number(number) => number.as_i64().map_or(Value::Null, |integer| integer.saturating_add(1).into()),
        Value::Array(items) => items.iter().map(vary_value).collect(),
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), vary_value(field))).collect(),
        other => other.clone(),
    }
}

/// Returns the string in the first sample that a probe replaces: the last one that the second sample does not contain.
pub fn find_sample_text([first, second]: &SamplePair) -> Option<String> {
    let second_json = second.to_string();
    let mut sample_text = None;
    edit_strings(&mut first.clone(), &mut |_, text| {
        if first.is_string() || !second_json.contains(&Value::from(text).to_string()) {
            sample_text = Some(text.to_owned());
        }
        None
    });
    sample_text
}

pub fn list_field_names(value: &Value) -> Vec<String> {
    value.iter_fields().map(|(key, _)| key.clone()).collect()
}
