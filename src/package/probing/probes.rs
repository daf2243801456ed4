//! The values with which each setting is compared against Helm, and what follows from a difference.

use serde_json::{Value, json};

use super::{
    comparisons::Comparisons,
    samples::{self, SamplePair},
};
use crate::{
    object::{Json, edit_strings},
    values::{
        definition::{SettingDefinition, ValueType},
        restriction::Restriction,
    },
};

/// Each group is probed at once. The characters of a group that fails are probed one by one.
const CHARACTER_GROUPS: [&str; 3] = ["-_./:@=+%", ",;&|<>()$`*?!#~^[]{}", " \"'\\"];

/// The consequence of a probe for which Helm and the template differ.
#[derive(Debug, Clone)]
pub enum Consequence {
    Restrict(Restriction),
    /// The value gets variants of its own.
    AddCase,
    /// The setting is rejected with this reason, unless it is the chart that rejects the value.
    Reject(&'static str),
    /// Narrower probes find the cause.
    Split(Vec<Probe>),
}

#[derive(Debug, Clone)]
pub struct Probe {
    pub value: Value,
    pub consequence: Consequence,
    /// Replaces `consequence` if the chart rejects the value.
    pub error_consequence: Option<Consequence>,
}

impl Probe {
    fn new(value: impl Into<Value>, consequence: Consequence) -> Self {
        Self { value: value.into(), consequence, error_consequence: None }
    }

    fn from_restriction(value: impl Into<Value>, restriction: Restriction) -> Self {
        Self::new(value, Consequence::Restrict(restriction))
    }
}

pub fn list_probes(definition: &SettingDefinition, samples: &SamplePair, comparisons: &Comparisons) -> Vec<Probe> {
    if !definition.choices.is_empty() {
        return definition.choices.iter().map(|choice| Probe::new(choice.clone(), Consequence::AddCase)).collect();
    }
    let mut probes = match definition.value_type {
        ValueType::Integer | ValueType::Number => list_number_probes(definition, &samples[0], comparisons),
        ValueType::Object | ValueType::Array => list_collection_probes(definition, samples),
        ValueType::String => {
            comparisons.equal_texts.iter().map(|text| Probe::new(text.as_str(), Consequence::AddCase)).collect()
        }
        ValueType::Boolean => Vec::new(),
    };
    for example in &definition.examples {
        let reason = "the chart renders an example differently from other values; list the values as PATH=CHOICE,...";
        probes.push(Probe::new(definition.merge_with_default(example), Consequence::Reject(reason)));
    }
    if let Some(sample_text) = samples::find_sample_text(samples) {
        let mut text_probes = list_text_probes(&sample_text, comparisons);
        embed_texts(&mut text_probes, &samples[0], &sample_text);
        probes.extend(text_probes);
    }
    probes
}

/// Replaces the text of each probe with a copy of `sample` that has the text in place of `sample_text`.
fn embed_texts(probes: &mut [Probe], sample: &Value, sample_text: &str) {
    for probe in probes {
        let probe_text = std::mem::replace(&mut probe.value, sample.clone());
        edit_strings(&mut probe.value, &mut |_, text| (text == sample_text).then(|| probe_text.as_text().to_owned()));
        if let Consequence::Split(narrower_probes) = &mut probe.consequence {
            embed_texts(narrower_probes, sample, sample_text);
        }
    }
}

fn list_text_probes(sample: &str, comparisons: &Comparisons) -> Vec<Probe> {
    let enclose = |text: &str| format!("{sample}{text}z");
    let forbid_substring =
        |text: &str| Probe::from_restriction(enclose(text), Restriction::NoSubstring(text.to_owned()));
    let join_probes = |probes: Vec<Probe>| {
        let text: String = probes.iter().map(|probe| probe.value.as_text().trim_prefix(sample)).collect();
        Probe::new(format!("{sample}{text}"), Consequence::Split(probes))
    };
    let mut inner_probes: Vec<Probe> = CHARACTER_GROUPS
        .iter()
        .map(|group| join_probes(group.chars().map(|character| forbid_substring(&character.to_string())).collect()))
        .collect();
    inner_probes.extend([
        forbid_substring(": "),
        forbid_substring(" #"),
        Probe::from_restriction(enclose("{{1}}"), Restriction::NoSubstring("{{".to_owned())),
        Probe::from_restriction(enclose("Z"), Restriction::NoUpperCase),
        Probe::from_restriction(enclose("é"), Restriction::OnlyAscii),
    ]);
    let mut probes = vec![join_probes(inner_probes)];
    // Not joined with others: each changes the style in which `toYaml` writes the whole string.
    probes.extend(["\n", "\r"].map(forbid_substring));
    for text in [" ", "\n "] {
        probes.push(Probe::from_restriction(format!("{text}{sample}"), Restriction::NoPrefix(text.to_owned())));
    }
    probes.push(Probe::from_restriction(enclose("\t\u{a0}\u{1f600}"), Restriction::NoSpecialCharacter));
    probes.push(Probe::from_restriction(format!("@{sample}"), Restriction::NoLeadingIndicator));
    for text in ["0123", "true", "1e3", "null"] {
        probes.push(Probe::from_restriction(text, Restriction::NoAmbiguousScalar));
    }
    probes.push(Probe::from_restriction("", Restriction::NotEmpty));
    probes.push(Probe::from_restriction(
        sample.chars().take(1).collect::<String>(),
        Restriction::MinLength(sample.len()),
    ));
    let pad_sample = |length: usize| {
        let padding = sample.chars().take(1).cycle().take(length.saturating_sub(sample.len()));
        padding.chain(sample.chars()).collect::<String>()
    };
    let length_probes = [(300, 63), (63, 32), (32, sample.len())]
        .map(|(length, limit)| Probe::from_restriction(pad_sample(length), Restriction::MaxLength(limit)));
    probes.push(Probe::new(pad_sample(300), Consequence::Split(length_probes.into())));
    for text in ["\n", " ", ":", "/", "-"].into_iter().chain(comparisons.partial_texts.iter().map(String::as_str)) {
        probes.push(Probe::from_restriction(format!("{sample}{text}"), Restriction::NoSuffix(text.to_owned())));
    }
    for text in &comparisons.partial_texts {
        probes.push(forbid_substring(text));
        probes.push(Probe::from_restriction(format!("{text}{sample}"), Restriction::NoPrefix(text.clone())));
    }
    probes
}

fn list_number_probes(definition: &SettingDefinition, sample: &Value, comparisons: &Comparisons) -> Vec<Probe> {
    let threshold_reason = "the chart compares it with a threshold; list the allowed values as PATH=CHOICE,...";
    let sample = sample.as_f64().unwrap_or_default();
    let constants: Vec<i32> = comparisons.numbers.iter().filter_map(|number| i32::try_from(*number).ok()).collect();
    let neighbors = constants.iter().flat_map(|number| [number.saturating_sub(1), *number, number.saturating_add(1)]);
    let mut probes = Vec::new();
    for number in
        [0, 1, 2, 3, 65_535, 999_999].into_iter().chain(neighbors.filter(|number| (4..999_999).contains(number)))
    {
        let consequence = if number < 3 || constants.contains(&number) {
            Consequence::AddCase
        } else {
            Consequence::Reject(threshold_reason)
        };
        let number_as_float = f64::from(number);
        let limit = if number_as_float < sample {
            Restriction::Minimum(number_as_float + 1.0)
        } else {
            Restriction::Maximum(number_as_float - 1.0)
        };
        probes.push(Probe { error_consequence: Some(Consequence::Restrict(limit)), ..Probe::new(number, consequence) });
    }
    probes.push(Probe::from_restriction(-1, Restriction::Minimum(0.0)));
    // Unless the chart converts it, Helm prints a larger number with an exponent.
    probes.push(Probe::from_restriction(1_048_576, Restriction::Maximum(999_999.0)));
    if definition.value_type == ValueType::Number {
        probes.push(Probe::new(
            2.5,
            Consequence::Reject("the chart does not retain a fraction; pass an integer --setting-example"),
        ));
    }
    probes
}

fn list_collection_probes(definition: &SettingDefinition, [first, second]: &SamplePair) -> Vec<Probe> {
    let derived_reason = "the chart reads individual fields or items of it; expose those values instead";
    let nested_value = json!({"name": "xq7nested", "xq7fields": {"number": 1, "flag": true, "items": ["xq7item"]}});
    let mut probes = Vec::new();
    if definition.value_type.matches_value(&definition.default_value) {
        let value = definition.merge_with_default(&samples::vary_value(&definition.default_value));
        probes.push(Probe::new(value, Consequence::Reject(derived_reason)));
    }
    if first.is_object() {
        if definition.default_value.is_null() {
            probes.push(Probe::from_restriction(json!({}), Restriction::NotEmpty));
        }
        let mut value = first.clone();
        value.set_path(&["xq7key"], "xq7text");
        probes.push(Probe::from_restriction(value.clone(), Restriction::OnlyFields(samples::list_field_names(first))));
        if first.iter_fields().all(|(_, field)| field.is_string()) {
            value.set_path(&["xq7key"], nested_value);
            probes.push(Probe::from_restriction(value, Restriction::OnlyStrings));
        }
        return probes;
    }
    probes.push(Probe {
        error_consequence: Some(Consequence::Restrict(Restriction::NotEmpty)),
        ..Probe::new(json!([]), Consequence::AddCase)
    });
    probes.push(Probe::new([second.as_items(), first.as_items()].concat(), Consequence::Reject(derived_reason)));
    match first.as_items().first() {
        Some(Value::Object(fields)) => {
            let names: Vec<String> = fields.keys().cloned().collect();
            let mut item = fields.clone();
            item.insert("xq7key".to_owned(), nested_value);
            probes.push(Probe::from_restriction(json!([item]), Restriction::OnlyFields(names.clone())));
            let incomplete_item: serde_json::Map<_, _> = fields.clone().into_iter().take(1).collect();
            probes.push(Probe::from_restriction(json!([incomplete_item]), Restriction::RequiredFields(names)));
        }
        _ => probes.push(Probe::from_restriction(json!([nested_value]), Restriction::OnlyStrings)),
    }
    probes
}
