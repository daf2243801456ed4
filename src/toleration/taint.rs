//! Taints, and the scheduler's rule for matching tolerations to taints.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{SECONDS_KEY, Toleration};
use crate::error::{InputError, reject};

pub const CONTROL_PLANE_KEYS: [&str; 2] = ["node-role.kubernetes.io/master", "node-role.kubernetes.io/control-plane"];

/// Key prefixes of taints that a controller sets temporarily during node startup, drain, fencing or a node condition.
const TRANSIENT_PREFIXES: [&str; 13] = [
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "node.cluster.x-k8s.io/",
    "ToBeDeletedByClusterAutoscaler",
    "DeletionCandidateOfClusterAutoscaler",
    "status-taint.cluster-autoscaler.kubernetes.io/",
    "karpenter.sh/disrupt",
    "karpenter.sh/unregistered",
    "aws-node-termination-handler/",
    "cloud.google.com/impending-node-termination",
    "medik8s.io/",
    "weave.works/kured",
    "UpdateInProgress",
];

/// Key suffixes of the transient taints that network plugins, storage drivers and others set under their own domain.
const TRANSIENT_SUFFIXES: [&str; 5] = ["drain", "draining", "remediation", "fencing", "network-unavailable"];

/// The transient taints that a new node has until an agent on it, usually a DaemonSet's pod, removes them.
const STARTUP_PREFIXES: [&str; 3] = [
    "readiness.k8s.io/",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
];
const STARTUP_SUFFIXES: [&str; 3] = ["not-ready", "uninitialized", "startup-taint"];

/// When a taint evicts a pod. An earlier eviction sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionTime {
    Immediate,
    AfterSeconds(i64),
    Never,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Taint {
    #[serde(rename = "key")]
    pub key: String,
    #[serde(rename = "value")]
    pub value: String,
    #[serde(rename = "effect")]
    pub effect: String,
}

impl Taint {
    pub fn blocks_scheduling(&self) -> bool {
        self.effect == "NoSchedule" || self.evicts_pods()
    }

    pub fn evicts_pods(&self) -> bool {
        self.effect == "NoExecute"
    }

    /// Returns the first matching toleration. The eviction controller uses the first match, even if a later match has
    /// a longer `tolerationSeconds`.
    pub fn find_toleration<'a>(&self, tolerations: &'a [Toleration]) -> Option<&'a Toleration> {
        tolerations.iter().find(|toleration| toleration.tolerates_taint(self))
    }

    pub fn get_eviction_time(&self, tolerations: &[Toleration]) -> EvictionTime {
        self.find_toleration(tolerations).map_or(EvictionTime::Immediate, |entry| {
            entry.get_seconds().map_or(EvictionTime::Never, EvictionTime::AfterSeconds)
        })
    }

    /// Windows taints have no standard key. `os=Windows` and `node.kubernetes.io/os=windows` are the most common.
    pub fn is_windows_taint(&self) -> bool {
        let name = self.key.rsplit('/').next().unwrap_or_default();
        name.eq_ignore_ascii_case("windows") || self.value.eq_ignore_ascii_case("windows")
    }

    pub fn is_transient(&self) -> bool {
        self.is_startup() || self.matches_key(&TRANSIENT_PREFIXES, &TRANSIENT_SUFFIXES)
    }

    /// Kubernetes' own `not-ready` is excluded, because it marks a node condition.
    pub fn is_startup(&self) -> bool {
        !self.key.starts_with("node.kubernetes.io/") && self.matches_key(&STARTUP_PREFIXES, &STARTUP_SUFFIXES)
    }

    fn matches_key(&self, prefixes: &[&str], suffixes: &[&str]) -> bool {
        let name = self.key.split_once('/').map_or("", |(_, name)| name);
        let has_match = prefixes.iter().any(|prefix| self.key.starts_with(prefix))
            || suffixes.iter().any(|suffix| name.ends_with(suffix));
        has_match && !self.is_windows_taint()
    }

    pub fn is_control_plane(&self) -> bool {
        CONTROL_PLANE_KEYS.contains(&self.key.as_str())
    }

    /// Returns the conventional toleration for this taint: operator `Exists` if `value` is empty, otherwise `Equal`.
    pub fn to_toleration(&self) -> Toleration {
        let value = if self.value.is_empty() { None } else { Some(self.value.as_str()) };
        Toleration::from_parts(&self.key, value, &self.effect)
    }

    /// Returns a toleration with operator `Equal`, even if `value` is empty.
    pub fn to_exact_toleration(&self) -> Toleration {
        Toleration::from_parts(&self.key, Some(&self.value), &self.effect)
    }
}

impl FromStr for Taint {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let toleration: Toleration = text.parse()?;
        let [key, value, effect] = ["key", "value", "effect"].map(|field| toleration.get_field_text(field).to_owned());
        if key.is_empty() || effect.is_empty() {
            reject!("expected a taint as key=value:Effect or key:Effect");
        }
        Ok(Self { key, value, effect })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_toleration().fmt(f)
    }
}

impl Toleration {
    pub fn matches_any_key(&self) -> bool {
        self.get_field_text("key").is_empty()
    }

    pub fn to_unbounded(&self) -> Self {
        let mut entry = self.clone();
        entry.0.shift_remove(SECONDS_KEY);
        entry
    }

    pub fn tolerates_taint(&self, taint: &Taint) -> bool {
        let matches_field =
            |field, actual: &str| self.get_field_text(field).is_empty() || self.get_field_text(field) == actual;
        let parse_operands = || taint.value.parse::<i64>().ok().zip(self.get_field_text("value").parse::<i64>().ok());
        matches_field("effect", &taint.effect)
            && matches_field("key", &taint.key)
            && match self.get_field_text("operator") {
                "" => self.get_field_text("value") == taint.value,
                "Exists" => true,
                "Lt" => parse_operands().is_some_and(|(taint_value, bound)| taint_value < bound),
                "Gt" => parse_operands().is_some_and(|(taint_value, bound)| taint_value > bound),
                _ => false,
            }
    }
}
