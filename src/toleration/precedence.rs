//! Compares tolerations by the taints that they match and by how long they prevent an eviction.
//!
//! The taint eviction controller uses the first entry that matches a taint, so the order of a list matters.

use std::cmp::Reverse;

use super::Toleration;

impl Toleration {
    /// Whether `self` matches every taint that `other` matches. `tolerationSeconds` is not compared.
    pub fn covers_toleration(&self, other: &Self) -> bool {
        let is_equal = |field| self.get_field_text(field) == other.get_field_text(field);
        let covers_field = |field| self.get_field_text(field).is_empty() || is_equal(field);
        covers_field("key")
            && covers_field("effect")
            && (self.get_field_text("operator") == "Exists" || (is_equal("operator") && is_equal("value")))
    }

    /// Whether `self` can match a `NoExecute` taint.
    pub fn can_prevent_eviction(&self) -> bool {
        matches!(self.get_field_text("effect"), "" | "NoExecute")
    }

    /// Whether a pod with `tolerations` tolerates every taint that `self` matches, for at least as long as `self`.
    pub fn is_effective_in(&self, tolerations: &[Self]) -> bool {
        for entry in tolerations {
            if entry.shortens_toleration(self) {
                return false;
            }
            if entry.covers_toleration(self) {
                return true;
            }
        }
        false
    }

    /// Whether some `NoExecute` taint matches both entries, and `self` permits an earlier eviction than `other`.
    pub fn shortens_toleration(&self, other: &Self) -> bool {
        let is_equal = |field| self.get_field_text(field) == other.get_field_text(field);
        let are_both_equal_operators = self.get_field_text("operator").is_empty() && is_equal("operator");
        self.can_prevent_eviction()
            && other.can_prevent_eviction()
            && (self.matches_any_key() || other.matches_any_key() || is_equal("key"))
            && (!are_both_equal_operators || is_equal("value"))
            && self.get_duration_seconds() < other.get_duration_seconds()
    }

    fn get_duration_seconds(&self) -> i64 {
        self.get_seconds().unwrap_or(i64::MAX)
    }
}

/// Sorts `tolerations` by descending duration if an entry shortens a later entry. Any other list is unchanged, because
/// a reordered list restarts the pods.
pub fn order_by_duration(tolerations: &mut [Toleration]) {
    let is_shortened = |(index, entry): (usize, &Toleration)| !entry.is_effective_in(&tolerations[..=index]);
    if tolerations.iter().enumerate().any(is_shortened) {
        tolerations.sort_by_key(|entry| Reverse(entry.get_duration_seconds()));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn list_is_reordered_only_if_a_shorter_entry_takes_precedence() {
        let limited = json!({"key": "m", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 4});
        let equal = json!({"key": "m", "value": "x", "effect": "NoExecute"});
        let other_key = json!({"key": "n", "operator": "Exists"});
        let no_schedule = json!({"key": "m", "operator": "Exists", "effect": "NoSchedule"});
        let wildcard = json!({"operator": "Exists"});
        let cases: [(Value, Value); 5] = [
            (json!([limited, equal]), json!([equal, limited])),
            (json!([limited, other_key, wildcard]), json!([other_key, wildcard, limited])),
            (json!([equal, limited]), json!([equal, limited])),
            (json!([limited, other_key, no_schedule]), json!([limited, other_key, no_schedule])),
            (json!([wildcard, limited, equal]), json!([wildcard, limited, equal])),
        ];
        for (input, expected) in cases {
            let mut tolerations = Toleration::parse_list(&input).unwrap();
            order_by_duration(&mut tolerations);
            assert_eq!(Toleration::to_list(&tolerations), expected);
        }
    }
}
