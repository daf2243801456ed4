//! The last `spec` of the config resource, with which an absent resource is created again.

use serde_json::{Value, json};

use crate::{
    object::{Json, compute_sha256},
    values::ChartSettings,
};

/// A `spec` as JSON text. It has no secret values, so its digest needs no salt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RecordedSpec(String);

impl RecordedSpec {
    /// Omits each value that belongs in the settings Secret. Such a value has no effect in `spec`.
    pub fn new(spec: &Value, chart_settings: &ChartSettings) -> Self {
        let mut spec = if spec.is_null() { json!({}) } else { spec.clone() };
        if let Some(values) = spec.get_mut("values") {
            for definition in chart_settings.definitions.iter().filter(|definition| definition.is_secret) {
                values.remove_path(&definition.path.to_keys());
            }
        }
        spec.sort_all_objects();
        Self(spec.to_string())
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn to_value(&self) -> Value {
        serde_json::from_str(&self.0).unwrap_or_default()
    }

    /// Computes the digest that is stored on workloads. See [`super::RecordedConfig::compute_digest`].
    pub fn compute_digest(&self) -> String {
        compute_sha256(&self.0)
    }
}

/// Resolves the `spec` of an absent resource. `recorded` is the text in the record, and `digests` come from the managed
/// workloads. The error is the reason why the `spec` is unknown.
///
/// Every digest must match: after a crash during an update, a workload may have a newer `spec` than the record.
pub fn resolve_fallback_spec(
    recorded: Option<&str>,
    digests: &[String],
    has_targets: bool,
) -> Result<RecordedSpec, &'static str> {
    let recorded = recorded.map(|text| RecordedSpec(text.to_owned()));
    if digests.is_empty() {
        // An empty spec would remove the recorded tolerations from the targets.
        if has_targets && recorded.is_some_and(|spec| !spec.to_value()["tolerations"].as_items().is_empty()) {
            return Err("the spec in the record cannot be verified, because no workload has a spec digest");
        }
        return Ok(RecordedSpec(json!({}).to_string()));
    }
    let Some(spec) = recorded else { return Err("the workloads have a spec digest, but the record has no spec") };
    if digests.iter().all(|digest| *digest == spec.compute_digest()) && spec.to_value().is_object() {
        Ok(spec)
    } else {
        Err("the spec in the record does not match the spec digest on the workloads")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fallback_spec_requires_every_digest_to_match_and_is_empty_only_without_digests() {
        let [old, new] = [r#"{"values":{}}"#, r#"{"tolerations":[{"key":"a"}]}"#];
        for (recorded, applied, has_targets, expected) in [
            (Some(new), vec![new, new], false, Some(new)),
            (Some(old), vec![old, new], false, None),
            (Some(new), vec![old], false, None),
            (Some("{"), vec!["{"], false, None),
            (None, vec![new], false, None),
            (None, vec![], true, Some("{}")),
            (Some(new), vec![], false, Some("{}")),
            (Some(new), vec![], true, None),
        ] {
            let digests: Vec<String> = applied.iter().map(compute_sha256).collect();
            let spec = resolve_fallback_spec(recorded, &digests, has_targets).ok();
            assert_eq!(spec.as_ref().map(RecordedSpec::text), expected, "{recorded:?} {applied:?}");
        }
    }
}
