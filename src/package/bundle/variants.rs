//! Stores the variants of an object as one sequence of conditional fragments. Thousands of variants of a DaemonSet
//! would exceed a ConfigMap's size limit, but they differ in only a few lines.

use std::collections::{BTreeMap, BTreeSet};

use similar::{Algorithm, DiffTag};

use crate::{
    manifest::Manifest,
    object::ObjectId,
    values::{
        ChartSettings,
        variants::{Condition, Fragment, VariableObject, Variants},
    },
};

/// `manifests` are the variants of all objects, each with its `combinations`.
pub fn merge_variants(manifests: &[Manifest], settings: &ChartSettings) -> Variants {
    let space = settings.to_space();
    let valid_count = settings.iter_valid_combinations().count();
    let mut groups: BTreeMap<ObjectId, Vec<&Manifest>> = BTreeMap::new();
    for manifest in manifests {
        groups.entry(ObjectId::from_object(&manifest.object)).or_default().push(manifest);
    }
    let mut variants = Variants::default();
    let mut condition_indexes: BTreeMap<BTreeSet<usize>, usize> = BTreeMap::new();
    for group in groups.values() {
        let texts: Vec<String> = group.iter().map(|manifest| manifest.object.to_string()).collect();
        let mut fragments: Vec<Fragment> = Vec::new();
        for (token, variant_indexes) in merge_token_sequences(&texts) {
            let members = variant_indexes.iter().filter_map(|index| group.get(*index)?.combinations.as_ref());
            let condition_index =
                *condition_indexes.entry(members.flatten().copied().collect()).or_insert_with_key(|combinations| {
                    variants.conditions.push(Condition::new(&space, combinations));
                    variants.conditions.len() - 1
                });
            match fragments.last_mut() {
                Some(Fragment(index, text)) if *index == condition_index => *text += token,
                _ => fragments.push(Fragment(condition_index, token.to_owned())),
            }
        }
        let combination_count: usize =
            group.iter().filter_map(|manifest| manifest.combinations.as_ref()).map(BTreeSet::len).sum();
        let origin = group.first().map_or_default(|manifest| manifest.origin.clone());
        variants.objects.push(VariableObject { origin, is_unconditional: combination_count == valid_count, fragments });
    }
    variants
}

/// Returns a common supersequence of the tokens of `texts`, with the indexes of the texts that contain each token.
fn merge_token_sequences(texts: &[String]) -> Vec<(&str, Vec<usize>)> {
    let mut merged: Vec<(&str, Vec<usize>)> = Vec::new();
    for (text_index, text) in texts.iter().enumerate() {
        let tokens = split_tokens(text);
        let merged_tokens: Vec<&str> = merged.iter().map(|(token, _)| *token).collect();
        let mut previous = std::mem::take(&mut merged).into_iter();
        for operation in similar::capture_diff_slices(Algorithm::Myers, &merged_tokens, &tokens) {
            let is_shared = operation.tag() == DiffTag::Equal;
            for (token, mut text_indexes) in previous.by_ref().take(operation.old_range().len()) {
                if is_shared {
                    text_indexes.push(text_index);
                }
                merged.push((token, text_indexes));
            }
            if !is_shared {
                let added_tokens = tokens.get(operation.new_range()).unwrap_or_default();
                merged.extend(added_tokens.iter().map(|token| (*token, vec![text_index])));
            }
        }
    }
    merged
}

/// Splits JSON text around its punctuation, and between the lines of a string.
fn split_tokens(text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let mut start = 0;
    for (offset, character) in text.char_indices().skip(1) {
        if ",}]".contains(character) || text[..offset].ends_with(['{', '[']) || text[..offset].ends_with("\\n") {
            tokens.push(&text[start..offset]);
            start = offset;
        }
    }
    tokens.push(&text[start..]);
    tokens
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::values::definition::{Case, SettingDefinition};

    #[test]
    fn merged_variants_yield_each_original_object() {
        let definitions = [2, 3, 4]
            .map(|count| SettingDefinition { cases: vec![Case::Other; count], ..SettingDefinition::default() });
        let settings = ChartSettings { definitions: definitions.into(), ..ChartSettings::default() };
        let space = settings.to_space();
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut objects: Vec<Option<Value>> = Vec::new();
            let mut manifests = Vec::new();
            for combination in 0..space.count_combinations() {
                let lines: Vec<&str> =
                    (0..random.usize(..5)).filter_map(|_| random.choice(["a,", "{b}", "\\n", "é]"])).collect();
                let object = json!({"apiVersion": "v1", "kind": "A", "metadata": {"name": "a"}, "items": lines, "text": lines.join("\n")});
                let object = (random.u8(..5) > 0).then_some(object);
                if let Some(object) = &object {
                    let manifest = Manifest::new("a.yaml".to_owned(), object.clone()).unwrap();
                    manifests.push(Manifest { combinations: Some([combination].into()), ..manifest });
                }
                objects.push(object);
            }
            let variants = merge_variants(&manifests, &settings);
            for (combination, expected) in objects.into_iter().enumerate() {
                let selected = variants.select_manifests(&space, Some(combination)).unwrap().pop();
                assert_eq!(
                    selected.map(|manifest| manifest.object),
                    expected,
                    "seed {seed}, combination {combination}"
                );
            }
        }
    }
}
