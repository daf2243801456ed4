//! Groups the templates of all combinations into the variants of each object.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use serde_json::Value;

use super::{prober::CombinationResult, sites::SiteEncodings};
use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId, keys},
    package::{bundle::sources::RenderedObject, crds::KEEP_ANNOTATION},
    values::{
        slot::{EMPTY_VARIABLE, SLOT_PREFIX},
        variants::{CombinationSpace, Condition, InvalidCombinations},
    },
};

/// Returns the distinct variants of each object, in Helm's order. An object that is the same in all valid combinations
/// has one variant without `combinations`.
pub fn collect_variants(
    results: &[CombinationResult],
    encodings: &SiteEncodings,
) -> Result<Vec<RenderedObject>, InputError> {
    let mut groups: Vec<Vec<RenderedObject>> = Vec::new();
    let mut group_indexes: BTreeMap<ObjectId, usize> = BTreeMap::new();
    let mut indexes_by_text: HashMap<String, [usize; 2]> = HashMap::new();
    let mut indexes_by_address = HashMap::new();
    for (combination, result) in results.iter().enumerate() {
        for template in result.iter().flatten() {
            let [group_index, variant_index] = *indexes_by_address.entry(Rc::as_ptr(template)).or_insert_with(|| {
                let object = encodings.apply_encodings(&template.rendered.object);
                *indexes_by_text.entry(object.to_string()).or_insert_with(|| {
                    let group_index = *group_indexes.entry(ObjectId::from_object(&object)).or_insert(groups.len());
                    groups.resize_with(groups.len().max(group_index + 1), Vec::new);
                    groups[group_index].push(RenderedObject::new(template.rendered.file.clone(), object));
                    [group_index, groups[group_index].len() - 1]
                })
            });
            let variants = &mut groups[group_index];
            if variants
                .iter()
                .any(|variant| variant.combinations.as_ref().is_some_and(|set| set.last() == Some(&combination)))
            {
                reject!(
                    "{}: the chart renders {} twice for some values of the settings",
                    template.rendered.file,
                    ObjectId::from_object(&template.rendered.object)
                );
            }
            variants[variant_index].combinations.get_or_insert_default().insert(combination);
        }
    }
    let valid_count = results.iter().filter(|result| result.is_ok()).count();
    for variants in &mut groups {
        allow_secret_deletion(variants);
        match variants.as_mut_slice() {
            // OLM installs a CRD before any value is known.
            [only] if ObjectId::from_object(&only.object).is_crd() => only.combinations = None,
            [first, ..] if ObjectId::from_object(&first.object).is_crd() => {
                reject!(
                    "{}: the CRD {} depends on the settings, but OLM installs one version of it",
                    first.file,
                    first.object.get_name()
                )
            }
            [only] if only.combinations.as_ref().is_some_and(|set| set.len() == valid_count) => {
                only.combinations = None;
            }
            _ => mark_cleared_keys(variants),
        }
    }
    Ok(groups.into_iter().flatten().collect())
}

/// Lets the sidecar prune a Secret that contains a copy of a customer's value, and lets an uninstall delete it. A Secret
/// is otherwise retained, and with it a credential that the customer has removed.
fn allow_secret_deletion(variants: &mut [RenderedObject]) {
    let has_slot = |variant: &RenderedObject| {
        ObjectId::from_object(&variant.object).is_secret()
            && ["data", "stringData"].iter().any(|field| variant.object[field].to_string().contains(SLOT_PREFIX))
    };
    if !variants.iter().any(has_slot) {
        return;
    }
    let directive = format!("{}keep", keys::KEY_PREFIX);
    for RenderedObject { object, .. } in variants {
        if object.get_annotation(&directive).or(object.get_annotation(KEEP_ANNOTATION)).is_none() {
            object.set_annotation(&directive, "false");
        }
    }
}

/// Replaces the empty value of a data key that another variant sets. The sidecar would treat a literal empty value as
/// a placeholder, and retain the value that the customer has removed.
fn mark_cleared_keys(variants: &mut [RenderedObject]) {
    for field in ["data", "stringData"] {
        let entries = variants.iter().flat_map(|variant| variant.object[field].iter_fields());
        let set_keys: BTreeSet<String> =
            entries.filter(|(_, value)| !value.as_text().is_empty()).map(|(key, _)| key.clone()).collect();
        for RenderedObject { object, .. } in
            variants.iter_mut().filter(|variant| ObjectId::from_object(&variant.object).has_data_keys())
        {
            for (key, value) in object.get_mut(field).and_then(Value::as_object_mut).into_iter().flatten() {
                if value.as_text().is_empty() && set_keys.contains(key) {
                    *value = format!("${{{EMPTY_VARIABLE}}}").into();
                }
            }
        }
    }
}

pub fn collect_invalid_combinations(
    results: &[CombinationResult],
    space: &CombinationSpace,
) -> Vec<InvalidCombinations> {
    let mut combinations_by_message: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    for (combination, result) in results.iter().enumerate() {
        if let Err(message) = result {
            combinations_by_message.entry(message).or_default().insert(combination);
        }
    }
    let build_entry = |(message, combinations): (&str, BTreeSet<usize>)| InvalidCombinations {
        condition: Condition::new(space, &combinations),
        message: message.to_owned(),
    };
    combinations_by_message.into_iter().map(build_entry).collect()
}
