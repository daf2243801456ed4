//! The record: the ConfigMap that stores the state that must persist across pod restarts.

pub mod config;
pub mod inventory;
pub mod repair_backoff;
pub mod spec;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{inventory::InventoryEntry, repair_backoff::RepairBackoff};
use crate::{
    object::{Json, ObjectId, compute_sha256, keys},
    settings::subscription::SubscriptionConfig,
    targets::reapply_counter::ReapplyCounter,
};

const INVENTORY_KEY: &str = "inventory";
const SPEC_KEY: &str = "config-spec.json";
const SETTINGS_SECRET_KEY: &str = "uses-settings-secret";
const REPAIR_BACKOFFS_KEY: &str = "rivals.json";
const REAPPLY_COUNTERS_KEY: &str = "targets.json";

/// A Subscription's config, and the exact text in which it is recorded.
#[derive(Debug, Clone, PartialEq)]
pub struct RecordedConfig {
    pub config: SubscriptionConfig,
    text: String,
}

#[derive(Serialize, Deserialize)]
struct StoredConfig<C> {
    /// The Subscription's UID. It salts the digest, which would otherwise allow brute-forcing a password in the config.
    #[serde(rename = "subscription")]
    subscription: String,
    #[serde(rename = "config")]
    config: C,
}

impl RecordedConfig {
    pub fn new(subscription_uid: &str, config: SubscriptionConfig) -> Self {
        let text = json!(StoredConfig { subscription: subscription_uid.to_owned(), config: &config }).to_string();
        Self { config, text }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let stored: StoredConfig<Value> = serde_json::from_str(text).ok()?;
        Some(Self { config: SubscriptionConfig::new(&stored.config).ok()?, text: text.to_owned() })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Computes the digest that is stored on workloads. A user who can edit only the record cannot forge a config that
    /// matches the digest.
    pub fn compute_digest(&self) -> String {
        compute_sha256(&self.text)
    }
}

/// The parsed record. Entries that cannot be parsed are ignored, because the ConfigMap may have been edited.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct InstallationRecord {
    /// The input of [`RecordedConfig::parse`]. It is trusted only if a workload has the matching digest.
    pub config: Option<String>,
    /// The text of a [`spec::RecordedSpec`]. It is trusted only if the workloads have the matching digest.
    pub spec: Option<String>,
    /// See [`keys::SETTINGS_SECRET_ANNOTATION`].
    pub uses_settings_secret: bool,
    pub inventory: BTreeSet<InventoryEntry>,
    /// Keyed by [`format_record_key`].
    pub repair_backoffs: BTreeMap<String, RepairBackoff>,
    /// The counters of targets, keyed by [`format_record_key`].
    pub reapply_counters: BTreeMap<String, ReapplyCounter>,
}

pub fn format_record_key(id: &ObjectId) -> String {
    format!("{}/{}/{}", id.format_qualified_kind(), id.namespace.as_deref().unwrap_or_default(), id.name)
}

impl InstallationRecord {
    pub fn from_config_map(config_map: &Value) -> Self {
        let data = &config_map["data"];
        Self {
            config: data[keys::RECORDED_CONFIG_KEY].as_str().map(str::to_owned),
            spec: data[SPEC_KEY].as_str().map(str::to_owned),
            uses_settings_secret: data[SETTINGS_SECRET_KEY] == "true",
            inventory: data[INVENTORY_KEY].as_text().lines().filter_map(|line| line.trim().parse().ok()).collect(),
            repair_backoffs: serde_json::from_str(data[REPAIR_BACKOFFS_KEY].as_text()).unwrap_or_default(),
            reapply_counters: serde_json::from_str(data[REAPPLY_COUNTERS_KEY].as_text()).unwrap_or_default(),
        }
    }

    /// Removes the hashes of applied content, with which a reader of the record could test guesses of a secret value.
    pub fn remove_content_hashes(&mut self) {
        for backoff in self.repair_backoffs.values_mut() {
            backoff.last_applied = None;
        }
    }

    pub fn to_config_map(&self, name: &str) -> Value {
        let inventory: String = self.inventory.iter().map(|entry| entry.to_string() + "\n").collect();
        let mut config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name},
            "data": {INVENTORY_KEY: format!("# Where this installation has put objects.\n{inventory}")}});
        if let Some(config) = &self.config {
            config_map.set_path(&["data", keys::RECORDED_CONFIG_KEY], config.as_str());
        }
        if let Some(spec) = &self.spec {
            config_map.set_path(&["data", SPEC_KEY], spec.as_str());
        }
        if self.uses_settings_secret {
            config_map.set_path(&["data", SETTINGS_SECRET_KEY], "true");
        }
        if !self.reapply_counters.is_empty() {
            config_map.set_path(&["data", REAPPLY_COUNTERS_KEY], json!(self.reapply_counters).to_string());
        }
        if !self.repair_backoffs.is_empty() {
            config_map.set_path(&["data", REPAIR_BACKOFFS_KEY], json!(self.repair_backoffs).to_string());
        }
        config_map
    }
}
