//! Substitutes variables in a parsed object, so that a text value cannot change the object's structure.

use std::collections::{BTreeSet, HashMap};

use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};
use serde_json::Value;

use super::{
    references,
    references::{TextSegment, VariableReference},
    variables::{VariableBinding, Variables},
};
use crate::{
    error::{ErrorLocation, InputError, reject},
    object::{
        Json, ObjectId, pod,
        resources::{is_quantity_path, parse_quantity},
    },
    values::slot::Expander,
};

/// The references that were not substituted.
#[derive(Debug, Default)]
pub struct UnresolvedNames {
    pub undeclared: BTreeSet<String>,
    /// A reference that is a field's entire value is unresolved, so the object's final structure is unknown.
    pub has_pending_structure: bool,
}

/// The remaining bytes that substitution may add to the manifests. A frequently referenced variable can make the output
/// far larger than the input.
#[derive(Debug)]
pub struct SizeBudget(usize);

impl Default for SizeBudget {
    fn default() -> Self {
        Self(64 << 20)
    }
}

impl SizeBudget {
    fn consume_bytes(&mut self, binding: &VariableBinding) -> Result<(), InputError> {
        fn estimate_size(value: &Value) -> usize {
            let field_sizes = value.iter_fields().map(|(key, field)| key.len() + estimate_size(field));
            size_of::<Value>()
                + value.as_text().len()
                + field_sizes.chain(value.as_items().iter().map(estimate_size)).sum::<usize>()
        }
        let size = match binding {
            VariableBinding::Text(text) => text.len(),
            VariableBinding::Json(value) => estimate_size(value),
            VariableBinding::Pending => 0,
        };
        let Some(remaining_bytes) = self.0.checked_sub(size) else {
            reject!("variables add more than the limit of 64 MiB in total")
        };
        self.0 = remaining_bytes;
        Ok(())
    }
}

/// The properties of a string field's path that affect substitution.
#[derive(Clone, Copy)]
struct FieldContext {
    is_text_only: bool,
    is_image: bool,
    is_secret_data: bool,
    is_quantity: bool,
}

impl FieldContext {
    fn from_path(path: &[&str], id: &ObjectId) -> Self {
        let is_data = matches!(path, ["data" | "stringData" | "binaryData", _]);
        let is_secret_data = is_data && id.is_secret();
        let is_text_only = is_secret_data
            || (is_data && id.is_kind("", "ConfigMap"))
            || matches!(
                path,
                [.., "env", "value"] | [.., "command" | "args"] | [.., "labels" | "matchLabels" | "annotations", _]
            );
        Self {
            is_text_only,
            is_image: !is_secret_data && path.last() == Some(&"image"),
            is_secret_data,
            is_quantity: pod::get_template_path(id).is_some() && is_quantity_path(path),
        }
    }

    /// Whether an undeclared `name` is an error in this field. In other fields, `name` may be a shell script variable.
    fn rejects_undeclared(self, name: &str, is_whole_value: bool) -> bool {
        let is_uppercase = name.contains(|character: char| character.is_ascii_uppercase())
            && !name.contains(|character: char| character.is_ascii_lowercase());
        is_uppercase && (self.is_image || (is_whole_value && !self.is_secret_data))
    }
}

/// Whether an undeclared `name` is an error at `path`. `is_whole_value` is true if the reference is the entire string.
#[cfg(feature = "package")]
pub fn is_rejected_if_undeclared(name: &str, is_whole_value: bool, path: &[&str], id: &ObjectId) -> bool {
    FieldContext::from_path(path, id).rejects_undeclared(name, is_whole_value)
}

pub fn substitute_variables(
    object: &mut Value,
    variables: &Variables<'_>,
    size_budget: &mut SizeBudget,
) -> Result<UnresolvedNames, InputError> {
    let id = ObjectId::from_object(object);
    let mut unresolved = UnresolvedNames::default();
    let expand_text = &mut |path: &[&str], text: &str| {
        expand_string(text, FieldContext::from_path(path, &id), variables, &mut unresolved, size_budget)
            .with_location(path.join("."))
    };
    Expander { values: variables.values, expand_text }.expand_object(object)?;
    Ok(unresolved)
}

/// Replaces the slots of `template` with `values`, and leaves every other variable unchanged.
pub fn expand_slots(template: &mut Value, values: &[Value]) -> Result<(), InputError> {
    let expand_text = &mut |_: &[&str], text: &str| {
        let mut expanded = String::new();
        for source_text in references::split_segments(text).into_iter().map(TextSegment::get_source_text) {
            match source_text.strip_circumfix("${", '}').and_then(|name| VariableBinding::from_slot(name, values)) {
                Some(VariableBinding::Json(value)) => return Ok(value),
                Some(VariableBinding::Text(value)) => expanded += &value,
                Some(VariableBinding::Pending) | None => expanded += source_text,
            }
        }
        Ok(expanded.into())
    };
    Expander { values, expand_text }.expand_object(template)
}

fn expand_string(
    text: &str,
    field: FieldContext,
    variables: &Variables<'_>,
    unresolved: &mut UnresolvedNames,
    size_budget: &mut SizeBudget,
) -> Result<Value, InputError> {
    let segments = references::split_segments(text);
    let is_whole_value = segments.len() == 1;
    let mut expanded = String::new();
    let mut resolve_binding = |name| {
        variables
            .resolve_variable(name)?
            .map(|binding| size_budget.consume_bytes(&binding).map(|()| binding))
            .transpose()
    };
    for segment in segments {
        match segment {
            TextSegment::Text(text) => expanded.push_str(text),
            TextSegment::Reference(VariableReference { name, source_text, is_escaped: true }) => {
                let needs_escape = variables.declared.contains(name) || field.rejects_undeclared(name, is_whole_value);
                expanded.push_str(&source_text[usize::from(needs_escape)..]);
            }
            TextSegment::Reference(VariableReference { name, source_text, .. }) => match resolve_binding(name)? {
                Some(VariableBinding::Json(value)) if is_whole_value && !field.is_text_only => return Ok(value),
                Some(VariableBinding::Json(value)) => expanded.push_str(&value.to_string()),
                // The API server's error would name neither the field nor the variable.
                Some(VariableBinding::Text(value))
                    if is_whole_value && field.is_quantity && !value.is_empty() && parse_quantity(&value).is_none() =>
                {
                    reject!("the variable {name} must be a quantity, such as 100m or 1Gi")
                }
                Some(VariableBinding::Text(value)) if is_whole_value => return Ok(value.into()),
                Some(VariableBinding::Text(value)) => expanded.push_str(&interpolate_value(name, &value)?),
                Some(VariableBinding::Pending) => {
                    unresolved.has_pending_structure |= is_whole_value && !field.is_text_only && !field.is_image;
                    expanded.push_str(source_text);
                }
                None if field.rejects_undeclared(name, is_whole_value) => {
                    reject!(
                        "the variable {name} is not declared; add --var {name}, or write ${source_text} for the literal text"
                    )
                }
                None => {
                    unresolved.undeclared.insert(name.to_owned());
                    expanded.push_str(source_text);
                }
            },
        }
    }
    Ok(expanded.into())
}

/// The characters that `envsubst` rejects in a value, and the escape character itself.
const ENVSUBST_RESERVED: &AsciiSet = &AsciiSet::EMPTY.add(b'$').add(b'{').add(b'}').add(b'%');

/// Expands one reference, so that `value` is never scanned for other references. `value` passes through `envsubst`
/// percent-encoded. The library's error is discarded, because the error message would expose `value`.
fn interpolate_value(name: &str, value: &str) -> Result<String, InputError> {
    let variables = HashMap::from([(name.to_owned(), utf8_percent_encode(value, ENVSUBST_RESERVED).to_string())]);
    let Ok(encoded) = envsubst::substitute(format!("${{{name}}}"), &variables) else {
        reject!("cannot substitute the variable {name}")
    };
    Ok(percent_decode_str(&encoded).decode_utf8_lossy().into_owned())
}
