//! The pre-rendered variants of the objects whose structure depends on the settings.
//!
//! A *combination* selects one case of each setting. It is numbered like a mixed-radix integer whose least significant
//! digit is the first setting's case, so combination 0 selects every default.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    error::{ErrorLocation, InputError},
    manifest::Manifest,
    object::ObjectId,
};

pub const MAX_COMBINATIONS: usize = 4096;

/// The number of cases of each setting.
#[derive(Debug, Clone, Default)]
pub struct CombinationSpace(pub Vec<usize>);

impl CombinationSpace {
    pub fn count_combinations(&self) -> usize {
        self.0.iter().fold(1, |product, count| product.saturating_mul(*count))
    }

    fn get_stride(&self, setting_index: usize) -> usize {
        self.0.iter().take(setting_index).fold(1, |product, count| product.saturating_mul((*count).max(1)))
    }

    pub fn get_case_count(&self, setting_index: usize) -> usize {
        self.0.get(setting_index).map_or(1, |count| (*count).max(1))
    }

    pub fn get_case(&self, combination: usize, setting_index: usize) -> usize {
        combination / self.get_stride(setting_index) % self.get_case_count(setting_index)
    }

    /// Returns the combination that differs from `combination` only in that it selects `case` for one setting.
    pub fn with_case(&self, combination: usize, setting_index: usize, case: usize) -> usize {
        let stride = self.get_stride(setting_index);
        combination - self.get_case(combination, setting_index) * stride + case * stride
    }
}

/// A set of combinations, stored as a truth table over only the settings on which membership depends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    #[serde(rename = "settings")]
    pub setting_indexes: Vec<usize>,
    /// One `0` or `1` for each combination of those settings.
    #[serde(rename = "table")]
    table: String,
}

impl Condition {
    pub fn new(space: &CombinationSpace, combinations: &BTreeSet<usize>) -> Self {
        let is_relevant = |setting_index: &usize| {
            combinations.iter().any(|combination| {
                (0..space.get_case_count(*setting_index))
                    .any(|case| !combinations.contains(&space.with_case(*combination, *setting_index, case)))
            })
        };
        let mut condition =
            Self { setting_indexes: (0..space.0.len()).filter(is_relevant).collect(), table: String::new() };
        let row_count = condition.setting_indexes.iter().map(|index| space.get_case_count(*index)).product();
        let rows: BTreeSet<usize> =
            combinations.iter().map(|combination| condition.get_row(space, *combination)).collect();
        condition.table = (0..row_count).map(|row| if rows.contains(&row) { '1' } else { '0' }).collect();
        condition
    }

    fn get_row(&self, space: &CombinationSpace, combination: usize) -> usize {
        self.setting_indexes.iter().fold(0, |row, index| {
            row.saturating_mul(space.get_case_count(*index)).saturating_add(space.get_case(combination, *index))
        })
    }

    pub fn contains(&self, space: &CombinationSpace, combination: usize) -> bool {
        self.table.as_bytes().get(self.get_row(space, combination)) == Some(&b'1')
    }
}

/// A part of an object's JSON text, and the index in [`Variants::conditions`] of the combinations that have the part.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fragment(pub usize, pub String);

/// All variants of one object. The text that variants share is stored once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VariableObject {
    /// The chart's template file, for error messages.
    #[serde(rename = "origin")]
    pub origin: String,
    /// Whether the object exists in every valid combination.
    #[serde(rename = "unconditional")]
    pub is_unconditional: bool,
    #[serde(rename = "fragments")]
    pub fragments: Vec<Fragment>,
}

/// Combinations that the chart rejects.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InvalidCombinations {
    #[serde(rename = "condition")]
    pub condition: Condition,
    #[serde(rename = "message")]
    pub message: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variants {
    #[serde(rename = "conditions")]
    pub conditions: Vec<Condition>,
    #[serde(rename = "objects")]
    pub objects: Vec<VariableObject>,
}

impl VariableObject {
    /// `active_conditions` has one entry for each of [`Variants::conditions`]. An absent object has no text.
    fn join_fragments(&self, active_conditions: &[bool]) -> String {
        let is_active = |fragment: &&Fragment| active_conditions.get(fragment.0) == Some(&true);
        self.fragments.iter().filter(is_active).map(|fragment| fragment.1.as_str()).collect()
    }

    fn parse_manifest(&self, text: &str) -> Result<Manifest, InputError> {
        Manifest::new(self.origin.clone(), serde_json::from_str(text).with_location(&self.origin)?)
    }
}

impl Variants {
    fn evaluate_conditions(&self, space: &CombinationSpace, combination: usize) -> Vec<bool> {
        self.conditions.iter().map(|condition| condition.contains(space, combination)).collect()
    }

    /// Returns the objects of `combination`. If that is unknown, returns the default variant of each unconditional
    /// object, which suffices to identify the object.
    pub fn select_manifests(
        &self,
        space: &CombinationSpace,
        combination: Option<usize>,
    ) -> Result<Vec<Manifest>, InputError> {
        let active_conditions = self.evaluate_conditions(space, combination.unwrap_or(0));
        let mut manifests = Vec::new();
        for object in self.objects.iter().filter(|object| combination.is_some() || object.is_unconditional) {
            let text = object.join_fragments(&active_conditions);
            if !text.is_empty() {
                manifests.push(object.parse_manifest(&text)?);
            }
        }
        Ok(manifests)
    }

    /// Returns the ID of each object that exists only in some combinations.
    pub fn list_conditional_ids(&self, space: &CombinationSpace) -> Vec<ObjectId> {
        let mut ids = Vec::new();
        for object in self.objects.iter().filter(|object| !object.is_unconditional) {
            let text = (0..space.count_combinations())
                .map(|combination| object.join_fragments(&self.evaluate_conditions(space, combination)))
                .find(|text| !text.is_empty());
            if let Some(Ok(variant)) = text.as_deref().map(serde_json::from_str) {
                ids.push(ObjectId::from_object(&variant));
            }
        }
        ids
    }

    /// Returns every distinct variant of every object, with its combinations. An object's default variant is first.
    pub fn expand_manifests(&self, space: &CombinationSpace) -> Result<Vec<Manifest>, InputError> {
        let evaluations: Vec<Vec<bool>> =
            (0..space.count_combinations()).map(|combination| self.evaluate_conditions(space, combination)).collect();
        let mut manifests = Vec::new();
        for object in &self.objects {
            let mut combinations_by_text: BTreeMap<String, BTreeSet<usize>> = BTreeMap::new();
            for (combination, active_conditions) in evaluations.iter().enumerate() {
                combinations_by_text.entry(object.join_fragments(active_conditions)).or_default().insert(combination);
            }
            let mut variants: Vec<_> = combinations_by_text.into_iter().filter(|(text, _)| !text.is_empty()).collect();
            variants.sort_by_key(|(_, combinations)| combinations.first().copied());
            for (text, combinations) in variants {
                manifests.push(Manifest { combinations: Some(combinations), ..object.parse_manifest(&text)? });
            }
        }
        Ok(manifests)
    }
}
