//! Computes the settings that workloads inherit from the deployer's Deployment and its Subscription.

mod api_types;
pub mod arguments;
pub mod claim;
pub mod config_kind;
mod config_schema;
pub mod config_spec;
pub mod deployer;
pub mod env;
pub mod files;
pub mod identity;
pub mod saved_config;
pub mod subscription;
pub mod toleration_source;

use std::collections::BTreeMap;

use serde_json::Value;

use self::{
    config_spec::{ConfigSpec, WorkloadConfig},
    deployer::Deployer,
    subscription::SubscriptionConfig,
};
use crate::{
    manifest::directives::{SETTINGS_BY_NAME, Setting},
    object::Json,
    toleration,
    toleration::{Alias, Toleration},
    values::SuppliedValues,
};

pub const PROXY_VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];
pub const RELATED_IMAGE_PREFIX: &str = "RELATED_IMAGE_";

/// The values of `--alias` and `--ignore-toleration`, which adjust the inherited tolerations.
#[derive(Debug, Clone, Default)]
pub struct TolerationRules {
    pub aliases: Vec<Alias>,
    pub ignored: Vec<Toleration>,
}

#[derive(Debug, Clone, Default)]
pub struct InheritedSettings {
    pub tolerations: Vec<Toleration>,
    pub env: Vec<Value>,
    /// The Subscription's `spec.config`, or its copy in the record. Empty if neither exists.
    pub config: SubscriptionConfig,
    /// The config resource's `spec.workloads`.
    pub workloads: BTreeMap<String, WorkloadConfig>,
    /// The customer's chart values. `None` while they are unknown.
    pub values: Option<SuppliedValues>,
}

impl InheritedSettings {
    pub fn new(deployer: &Deployer, config: Option<SubscriptionConfig>, rules: &TolerationRules) -> Self {
        let config = config.unwrap_or_default();
        let subscription_tolerations = &config.tolerations;
        // During most upgrades OLM briefly writes the Deployment without the Subscription's config.
        // Reading the Subscription's entries only from the Subscription keeps the merged list stable meanwhile.
        let deployer_tolerations = deployer.tolerations.iter().filter(|entry| {
            !subscription_tolerations.contains(entry)
                && !rules.ignored.iter().any(|ignored| ignored.matches_ignoring_seconds(entry))
        });
        let tolerations =
            toleration::expand_aliases(deployer_tolerations.chain(subscription_tolerations).cloned(), &rules.aliases);
        Self {
            tolerations,
            env: collect_inherited_env(deployer, &config.env),
            config,
            workloads: BTreeMap::new(),
            values: Some(SuppliedValues::default()),
        }
    }

    /// Adds the config resource's `spec`, and the decoded `data` of the settings Secret.
    pub fn with_config_spec(
        self,
        spec: &ConfigSpec,
        secret_values: BTreeMap<String, Vec<u8>>,
        rules: &TolerationRules,
    ) -> Self {
        let added_tolerations = toleration::expand_aliases(spec.tolerations.iter().cloned(), &rules.aliases);
        Self {
            tolerations: toleration::merge_tolerations(self.tolerations.into_iter().chain(added_tolerations)),
            workloads: spec.workloads.clone(),
            values: Some(SuppliedValues { resource_values: spec.values.clone(), secret_values }),
            ..self
        }
    }

    /// Returns summary lines for the inherited settings. Env entries are listed by name, without their values.
    pub fn format_summary(&self) -> Vec<String> {
        let tolerations: Vec<String> = self.tolerations.iter().map(Toleration::to_string).collect();
        let env: Vec<&str> = self.env.iter().map(|entry| entry["name"].as_text()).collect();
        let config = &self.config;
        let is_set = |setting: Setting| match setting {
            Setting::Tolerations | Setting::Env => false,
            Setting::EnvFrom => !config.env_from.is_empty(),
            Setting::Volumes => !config.volumes.is_empty(),
            Setting::Annotations => !config.annotations.is_empty(),
            Setting::Resources => !config.resources.is_empty(),
            Setting::NodeSelector => !config.node_selector.is_empty(),
            Setting::Affinity => config.affinity.is_some(),
        };
        let other_settings = SETTINGS_BY_NAME.iter().filter(|(_, setting)| is_set(*setting)).map(|(name, _)| *name);
        let mut lines = vec![format!(
            "tolerations: {}",
            if tolerations.is_empty() { "none".to_owned() } else { tolerations.join(", ") }
        )];
        for (label, names) in [("env", env), ("also set", other_settings.collect())] {
            if !names.is_empty() {
                lines.push(format!("{label}: {}", names.join(", ")));
            }
        }
        lines
    }
}

fn collect_inherited_env(deployer: &Deployer, subscription_env: &[Value]) -> Vec<Value> {
    let mut env = Vec::new();
    // As in OLM, any proxy variable in the Subscription disables all three cluster-wide proxy variables.
    let sets_proxy = subscription_env.iter().any(|entry| PROXY_VARIABLES.contains(&entry["name"].as_text()));
    if !sets_proxy {
        env.extend(PROXY_VARIABLES.iter().filter_map(|name| deployer.find_env_entry(name)).cloned());
    }
    for entry in subscription_env {
        let name = entry["name"].as_text();
        if !name.starts_with("PROPAGATOR_") && !name.starts_with(RELATED_IMAGE_PREFIX) {
            env.push(entry.clone());
        }
    }
    env
}
