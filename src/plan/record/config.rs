//! Determines the source of the Subscription's config.

use serde_json::Value;

use super::RecordedConfig;
use crate::{
    object::{Json, keys},
    plan::live::is_paused,
    settings::subscription::SubscriptionConfig,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub enum ConfigSource {
    /// The config is not read yet, is unreadable, or failed digest verification. This differs from an empty config.
    #[default]
    Unknown,
    /// No config exists, and nothing indicates a previous config. Only the Deployment's settings apply.
    Absent,
    Subscription(RecordedConfig),
    Record(RecordedConfig),
    /// Read from the config annotation of format 1 on a workload, and not yet stored in the record.
    Annotation(RecordedConfig),
}

impl ConfigSource {
    pub fn is_known(&self) -> bool {
        *self != Self::Unknown
    }

    pub fn get_recorded_config(&self) -> Option<&RecordedConfig> {
        match self {
            Self::Unknown | Self::Absent => None,
            Self::Subscription(recorded) | Self::Record(recorded) | Self::Annotation(recorded) => Some(recorded),
        }
    }
}

/// The annotations of one workload that identify the config that it was rendered with.
#[derive(Debug, Clone, Default)]
pub struct ConfigReference {
    digest: Option<String>,
    config_annotation: Option<String>,
    is_paused: bool,
}

impl ConfigReference {
    /// Returns `None` if `workload` has neither the config digest annotation nor the config annotation.
    pub fn from_workload(workload: &Value) -> Option<Self> {
        let digest = workload.get_annotation(keys::CONFIG_DIGEST_ANNOTATION).map(str::to_owned);
        let config_annotation = workload.get_annotation(keys::CONFIG_ANNOTATION).map(str::to_owned);
        if digest.is_none() && config_annotation.is_none() {
            return None;
        }
        Some(Self { digest, config_annotation, is_paused: is_paused(workload) })
    }
}

/// Resolves the config to use if the Subscription is missing. `recorded` is the config in the record, `references` come
/// from the managed workloads, and `has_workloads` is whether the manifests contain a workload. The error is the reason
/// why the config is unknown.
pub fn resolve_fallback_config(
    recorded: Option<&str>,
    references: &[ConfigReference],
    has_workloads: bool,
) -> Result<ConfigSource, &'static str> {
    let iter_digests = || references.iter().filter_map(|reference| reference.digest.as_ref());
    if let Some(config) = recorded.and_then(RecordedConfig::parse)
        && iter_digests().any(|digest| *digest == config.compute_digest())
    {
        return Ok(ConfigSource::Record(config));
    }
    // Format 1 did not update the annotation of a paused workload.
    let annotations = references
        .iter()
        .filter(|reference| !reference.is_paused)
        .filter_map(|reference| reference.config_annotation.as_ref());
    let mut annotated =
        annotations.filter_map(|text| Some(RecordedConfig::new("", SubscriptionConfig::from_json(text)?)));
    if let Some(config) = annotated.find(|config| iter_digests().all(|digest| *digest == config.compute_digest())) {
        return Ok(ConfigSource::Annotation(config));
    }
    match (recorded, iter_digests().next()) {
        (Some(_), Some(_)) => Err("the config in the record does not match the config digest on the workloads"),
        (None, Some(_)) => Err("the workloads have a config digest, but the record has no config"),
        (_, None) if !references.is_empty() => {
            Err("the only copy of the config is a workload annotation that is invalid or on a paused workload")
        }
        (Some(_), None) if has_workloads => {
            Err("the config in the record cannot be verified, because no workload has a config digest")
        }
        (_, None) => Ok(ConfigSource::Absent),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fallback_config_requires_matching_workload_digest_and_is_absent_only_without_references() {
        let text = r#"{"tolerations":[{"key":"m"}]}"#;
        let [original, migrated] =
            ["uid", ""].map(|uid| RecordedConfig::new(uid, SubscriptionConfig::from_json(text).unwrap()));
        let forged = RecordedConfig::new("uid", SubscriptionConfig::default());
        let build_reference = |config: &RecordedConfig| ConfigReference {
            digest: Some(config.compute_digest()),
            ..ConfigReference::default()
        };
        let annotated = ConfigReference { config_annotation: Some(text.into()), ..ConfigReference::default() };
        let from_record = ConfigSource::Record(original.clone());
        let from_annotation = ConfigSource::Annotation(migrated.clone());
        for (recorded, references, has_workloads, expected) in [
            (Some(original.text()), vec![build_reference(&original)], true, Some(&from_record)),
            (
                Some(original.text()),
                vec![build_reference(&forged), ConfigReference { is_paused: true, ..build_reference(&original) }],
                true,
                Some(&from_record),
            ),
            (Some(forged.text()), vec![build_reference(&original)], true, None),
            (Some("garbage"), vec![build_reference(&original)], true, None),
            (None, vec![build_reference(&original)], true, None),
            (Some(original.text()), vec![], true, None),
            (Some(original.text()), vec![], false, Some(&ConfigSource::Absent)),
            (None, vec![], true, Some(&ConfigSource::Absent)),
            (None, vec![annotated.clone()], true, Some(&from_annotation)),
            (Some(forged.text()), vec![annotated.clone(), build_reference(&migrated)], true, Some(&from_annotation)),
            (None, vec![annotated.clone(), build_reference(&original)], true, None),
            (None, vec![ConfigReference { is_paused: true, ..annotated }], true, None),
        ] {
            let source = resolve_fallback_config(recorded, &references, has_workloads);
            assert_eq!(source.as_ref().ok(), expected, "{recorded:?} {references:?}");
        }
    }
}
