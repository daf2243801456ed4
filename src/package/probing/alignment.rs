//! Derives a template from two renderings that differ only in the values of the settings.

use serde_json::{Map, Value, json};

use super::samples::SamplePair;
use crate::{
    object::Json,
    values::slot::{self, Encoding, Slot},
};

/// The index and the samples of each setting whose value can differ.
pub type Samples<'a> = [(usize, &'a SamplePair)];

/// Returns the template that yields `first` with the first samples and `second` with the second samples. The error is
/// the path of a field whose difference is not the insertion of a value.
pub fn align_values(first: &Value, second: &Value, samples: &Samples<'_>) -> Result<Value, Vec<String>> {
    match (first, second) {
        _ if first == second => Ok(first.clone()),
        (Value::String(first), Value::String(second)) => {
            align_text(first, second, samples).map(Value::from).ok_or(Vec::new())
        }
        (Value::Array(first), Value::Array(second)) => align_items(first, second, samples),
        (Value::Object(first), Value::Object(second)) => align_fields(first.clone(), second.clone(), samples),
        _ => {
            let found = samples.iter().find(|(_, pair)| first.is_number() && pair[0] == *first && pair[1] == *second);
            found.map(|(index, _)| format_slot(*index, Encoding::Number).into()).ok_or(Vec::new())
        }
    }
}

fn format_slot(setting_index: usize, encoding: Encoding) -> String {
    Slot { setting_index, encoding }.to_reference()
}

fn align_text(mut first: &str, mut second: &str, samples: &Samples<'_>) -> Option<String> {
    let mut candidates = Vec::new();
    for (index, pair) in samples.iter().filter(|(_, pair)| !pair[1].is_null()) {
        for encoding in Encoding::list_text_encodings(&pair[0]) {
            candidates.push((format_slot(*index, encoding), pair.each_ref().map(|value| encoding.encode_text(value))));
        }
    }
    let mut template = String::new();
    loop {
        // Where one sample is a prefix of the other, a constant that equals the longer one matches in both texts.
        let found = candidates.iter().find(|(_, [first_text, second_text])| {
            let is_constant = first.starts_with(second_text) && second.starts_with(first_text);
            first.starts_with(first_text) && second.starts_with(second_text) && !is_constant
        });
        if let Some((reference, [first_text, second_text])) = found {
            // After a dollar sign, the reference would be an escaped one.
            if template.ends_with('$') {
                return None;
            }
            template += reference;
            first = first.strip_prefix(first_text)?;
            second = second.strip_prefix(second_text)?;
        } else if let Some(character) = first.chars().next() {
            template.push(character);
            first = first.strip_prefix(character)?;
            second = second.strip_prefix(character)?;
        } else {
            return second.is_empty().then_some(template);
        }
    }
}

fn align_items(mut first: &[Value], mut second: &[Value], samples: &Samples<'_>) -> Result<Value, Vec<String>> {
    let mut items = Vec::new();
    loop {
        let splice = samples.iter().filter(|(_, pair)| pair[0].is_array()).find_map(|(index, pair)| {
            Some((index, first.strip_prefix(pair[0].as_items())?, second.strip_prefix(pair[1].as_items())?))
        });
        match (splice, first, second) {
            (Some((index, first_rest, second_rest)), ..) => {
                items.push(format_slot(*index, Encoding::Splice).into());
                first = first_rest;
                second = second_rest;
            }
            (None, [first_item, first_rest @ ..], [second_item, second_rest @ ..]) => {
                items.push(align_values(first_item, second_item, samples)?);
                first = first_rest;
                second = second_rest;
            }
            (None, [], []) => return Ok(items.into()),
            _ => return Err(Vec::new()),
        }
    }
}

fn align_fields(
    mut first: Map<String, Value>,
    mut second: Map<String, Value>,
    samples: &Samples<'_>,
) -> Result<Value, Vec<String>> {
    let contains_entries = |fields: &Map<String, Value>, sample: &Value| {
        sample.iter_fields().all(|(key, field)| fields.get(key) == Some(field))
    };
    let mut splices = Vec::new();
    for (index, [first_sample, second_sample]) in samples.iter().filter(|(_, pair)| pair[0].is_object()) {
        if contains_entries(&first, first_sample) && contains_entries(&second, second_sample) {
            first.retain(|key, _| first_sample.get(key).is_none());
            second.retain(|key, _| second_sample.get(key).is_none());
            splices.push(format_slot(*index, Encoding::Splice));
        }
    }
    if second.keys().any(|key| !first.contains_key(key)) {
        return Err(Vec::new());
    }
    let mut fields = Map::new();
    for (key, first_field) in first {
        let result = match second.get(&key) {
            None => align_optional_field(&first_field, Encoding::Optional, samples),
            Some(Value::Null) if !first_field.is_null() => {
                align_optional_field(&first_field, Encoding::Nullable, samples)
            }
            Some(second_field) => align_values(&first_field, second_field, samples),
        };
        let field = result.map_err(|path| [vec![key.clone()], path].concat())?;
        fields.insert(key, field);
    }
    fields.extend(splices.into_iter().map(|reference| (reference, "".into())));
    Ok(fields.into())
}

/// Returns the template of a field that only the first rendering has. A collection remains one, so that the packaging
/// steps can add to it.
fn align_optional_field(field: &Value, encoding: Encoding, samples: &Samples<'_>) -> Result<Value, Vec<String>> {
    let (index, _) = samples.iter().find(|(_, pair)| pair[0] == *field && slot::is_empty(&pair[1])).ok_or(Vec::new())?;
    let reference = format_slot(*index, encoding);
    Ok(match field {
        Value::Array(_) => json!([reference]),
        Value::Object(_) => json!({reference: ""}),
        _ => reference.into(),
    })
}
