//! Verifies that substituting an `--env` variable after Helm gives the same result as passing its value to Helm.

use std::rc::Rc;

use serde_json::Value;

use super::{
    comparisons::TemplateActions,
    helm::{HelmRunner, Overrides},
};
use crate::{
    error::{InputError, reject},
    object::{Json, edit_strings},
    package::bundle::sources::RenderedObject,
    render::references::{self, TextSegment},
    values::definition::ValuePath,
};

pub struct EnvVariable<'a> {
    pub name: &'a str,
    pub default_text: &'a str,
    /// The variable is declared with `--json-var`.
    pub is_json: bool,
}

/// Returns the chart values that reference the variable `name`. A list counts as one value.
pub fn find_referencing_values<'a>(chart_values: &'a Value, name: &str) -> Vec<(ValuePath, &'a Value)> {
    let mut found = Vec::new();
    let mut stack = vec![(Vec::new(), chart_values)];
    while let Some((keys, value)) = stack.pop() {
        if !value.is_object() && references::iter_variable_names(&value.to_string()).any(|other| other == name) {
            found.push((ValuePath::from_keys(&keys), value));
        }
        stack.extend(value.iter_fields().map(|(key, field)| ([keys.as_slice(), &[key.as_str()]].concat(), field)));
    }
    found
}

/// `base_overrides` has the samples of the required settings.
pub fn check_variable(
    helm: &mut HelmRunner<'_>,
    variable: &EnvVariable<'_>,
    chart_values: &Value,
    actions: &TemplateActions<'_>,
    base_overrides: &Overrides,
) -> Result<(), InputError> {
    let EnvVariable { name, default_text, is_json } = variable;
    let referencing_values = find_referencing_values(chart_values, name);
    let Some((first_path, _)) = referencing_values.first() else { return Ok(()) };
    // Like `helm --set`, read `true` and `false` as booleans.
    let default_value = serde_json::from_str(default_text).ok().filter(|value: &Value| *is_json || value.is_boolean());
    let mut probes = vec![default_value.unwrap_or((*default_text).into())];
    if *is_json {
        probes.extend([0, 1, 41_903].into_iter().filter(|_| default_text.parse::<i64>().is_ok()).map(Value::from));
    } else {
        probes.extend(["xq7probe", "123", ""].map(Value::from));
        for (path, _) in &referencing_values {
            probes.extend(actions.find_comparisons(path)?.equal_texts.into_iter().map(Value::from));
        }
    }
    let base_objects = helm.render(base_overrides)?.map_err(InputError)?;
    let mut override_sets = Vec::new();
    for probe in &probes {
        let mut overrides = base_overrides.clone();
        for (path, value) in &referencing_values {
            let is_whole_value = references::split_segments(value.as_text()).len() == 1;
            overrides.insert(
                path.clone(),
                if is_whole_value { probe.clone() } else { substitute_variable(value, name, probe) },
            );
        }
        override_sets.push(overrides);
    }
    // A value that the chart rejects has no result from which the sidecar's could differ.
    for (probe, objects) in probes.iter().zip(helm.render_all(&override_sets)?) {
        if let Ok(objects) = objects
            && let Some(location) = find_difference(&base_objects, &objects, name, probe)
        {
            reject!(
                "--env {name}: the chart encodes the value or branches on it, so {location} would differ from Helm's for the value \
                 {probe}; remove ${name} and --env {name}, and pass --setting {first_path}"
            );
        }
    }
    Ok(())
}

fn format_scalar(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn substitute_variable(template: &Value, name: &str, value: &Value) -> Value {
    let mut result = template.clone();
    let replacement = format_scalar(value);
    edit_strings(&mut result, &mut |_, text| {
        let expand_segment = |segment| match segment {
            TextSegment::Reference(reference) if reference.name == name && !reference.is_escaped => {
                replacement.as_str()
            }
            _ => segment.get_source_text(),
        };
        text.contains('$').then(|| references::split_segments(text).into_iter().map(expand_segment).collect())
    });
    result
}

fn find_difference(
    templates: &[Rc<RenderedObject>],
    objects: &[Rc<RenderedObject>],
    name: &str,
    value: &Value,
) -> Option<String> {
    if templates.len() != objects.len() {
        return Some("the list of objects".to_owned());
    }
    for (template, rendered) in templates.iter().zip(objects) {
        let substituted = substitute_variable(&template.object, name, value);
        if !is_equivalent(&substituted, &rendered.object) {
            return Some(format!("{} {}", template.object.get_kind(), template.object.get_name()));
        }
    }
    None
}

/// Ignores the type of a scalar, which Helm infers from unquoted text and the sidecar from the variable's declaration.
fn is_equivalent(substituted: &Value, rendered: &Value) -> bool {
    match (substituted, rendered) {
        (Value::Array(items), Value::Array(others)) => {
            items.len() == others.len() && items.iter().zip(others).all(|(item, other)| is_equivalent(item, other))
        }
        (Value::Object(fields), Value::Object(others)) => {
            fields.len() == others.len()
                && fields.iter().all(|(key, field)| others.get(key).is_some_and(|other| is_equivalent(field, other)))
        }
        (Value::String(text), _) if !rendered.is_string() => {
            *text == format_scalar(rendered) || serde_json::from_str(text).is_ok_and(|value: Value| value == *rendered)
        }
        _ => substituted == rendered,
    }
}
