//! Selects, from several settings, the one that is named after a DaemonSet.

use std::collections::BTreeSet;

/// The words that say nothing about which workload a setting applies to.
const GENERIC_WORDS: [&str; 9] =
    ["spec", "toleration", "tolerations", "placement", "scheduling", "config", "pod", "template", "extra"];
const KIND_WORDS: [&str; 5] = ["daemon", "set", "sets", "daemonset", "daemonsets"];

/// Returns the index of the only one of `paths` whose words are all in `name` or, failing that, in the word DaemonSet. Of
/// several such paths, the one with the most words is selected. The words of `product_name` alone are not a match,
/// because all workloads of a product have them.
pub fn select_by_name(paths: &[&str], name: &str, product_name: &str) -> Option<usize> {
    let product_words = split_words(product_name);
    let mut word_sets: Vec<BTreeSet<String>> = paths.iter().map(|path| split_words(path)).collect();
    let common_words = word_sets.iter().cloned().reduce(|left, right| &left & &right).filter(|_| paths.len() > 1);
    for words in &mut word_sets {
        words.retain(|word| {
            !GENERIC_WORDS.contains(&word.as_str())
                && !common_words.as_ref().is_some_and(|common| common.contains(word))
        });
    }
    let kind_words = BTreeSet::from(KIND_WORDS.map(str::to_owned));
    for name_words in [&split_words(name) - &kind_words, &split_words(name) | &kind_words] {
        let mut matches = Vec::new();
        for (index, words) in word_sets.iter().enumerate() {
            if words.is_subset(&name_words) && !words.is_subset(&product_words) {
                matches.push((words.len(), index));
            }
        }
        matches.sort_unstable();
        match matches[..] {
            [] => {}
            [.., (second_count, _), (word_count, _)] if second_count == word_count => return None,
            [.., (_, index)] => return Some(index),
        }
    }
    None
}

/// Splits `text` at punctuation and at camel case boundaries.
fn split_words(text: &str) -> BTreeSet<String> {
    let mut spaced = String::new();
    for character in text.chars() {
        if character.is_uppercase() && spaced.ends_with(|previous: char| !previous.is_uppercase()) {
            spaced.push(' ');
        }
        spaced.push(character);
    }
    spaced
        .split(|character: char| !character.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_is_named_after_the_daemon_set_is_selected() {
        let cases: [(&[&str], &str, Option<usize>); 7] = [
            (&["spec.controllerTolerations", "spec.speakerTolerations"], "speaker", Some(1)),
            (&["spec.controllerTolerations", "spec.speakerTolerations"], "frr-k8s", None),
            (&["node.tolerations", "nodeWindows.tolerations"], "disk-node-windows", Some(1)),
            (&["node.tolerations", "worker.tolerations"], "node-discovery-worker", None),
            (&["disk.tolerations", "tolerations"], "disk-agent", None),
            (&["spec.daemonsets.tolerations", "spec.operator.tolerations"], "driver", Some(0)),
            (&["spec.daemonsets.tolerations", "spec.driver.tolerations"], "disk-driver-daemonset", Some(1)),
        ];
        for (paths, name, expected) in cases {
            assert_eq!(select_by_name(paths, name, "disk"), expected, "{name}");
        }
    }
}
