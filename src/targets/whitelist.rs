//! A namespace's toleration whitelist. A workload whose pod template has a non-whitelisted toleration cannot create
//! pods.

use serde_json::Value;

use crate::{object::Json, toleration::Toleration};

pub const WHITELIST_ANNOTATION: &str = "scheduler.alpha.kubernetes.io/tolerationsWhitelist";

/// An empty whitelist allows every toleration.
#[derive(Debug, Clone, Default)]
pub struct Whitelist(Vec<Value>);

impl Whitelist {
    pub fn from_namespace(namespace: &Value) -> Self {
        Self(
            namespace
                .get_annotation(WHITELIST_ANNOTATION)
                .and_then(|text| serde_json::from_str(text).ok())
                .unwrap_or_default(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn allows_toleration(&self, toleration: &Toleration) -> bool {
        let entry = toleration.to_value();
        self.is_empty() || self.0.iter().any(|allowed| is_superset(allowed, &entry))
    }
}

/// Whether `allowed` tolerates every taint that `entry` tolerates, by the rule of the PodTolerationRestriction
/// admission plugin. The plugin treats an absent operator as `Equal` in `allowed`, but not in `entry`.
pub fn is_superset(allowed: &Value, entry: &Value) -> bool {
    let is_field_equal = |field: &str| allowed[field].as_text() == entry[field].as_text();
    let max_seconds = allowed["tolerationSeconds"].as_i64();
    let seconds = entry["tolerationSeconds"].as_i64();
    if ["key", "operator", "value", "effect"].into_iter().all(is_field_equal) && max_seconds == seconds {
        return true;
    }
    let allows_any_value = allowed["operator"] == "Exists";
    let has_equal_value = ["", "Equal"].contains(&allowed["operator"].as_text())
        && entry["operator"] == "Equal"
        && is_field_equal("value");
    (is_field_equal("key") || (allowed["key"].as_text().is_empty() && allows_any_value))
        && (is_field_equal("effect") || allowed["effect"].as_text().is_empty())
        && (allowed["effect"] != "NoExecute"
            || max_seconds.is_none_or(|max_seconds| seconds.is_some_and(|seconds| seconds <= max_seconds)))
        && (allows_any_value || has_equal_value)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn toleration_is_allowed_only_if_a_whitelist_entry_is_a_superset() {
        let list = json!([{"key": "a", "operator": "Exists"}, {"key": "b", "value": "1", "effect": "NoSchedule"},
            {"key": "c", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}]);
        let whitelist =
            Whitelist::from_namespace(&json!({"metadata": {"annotations": {WHITELIST_ANNOTATION: list.to_string()}}}));
        let is_allowed = |text: &str| whitelist.allows_toleration(&text.parse().unwrap());
        assert!(["a", "a=1:NoExecute", "b=1:NoSchedule"].into_iter().all(is_allowed));
        assert!(
            !["b=1", "b=2:NoSchedule", "b:NoSchedule", "c:NoExecute", "d", ":NoSchedule"].into_iter().any(is_allowed)
        );
    }
}
