//! The objects that determine where a DaemonSet's tolerations are set.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use serde_json::Value;

use super::helm_values::ReleaseValues;
use crate::{
    object::{
        kinds::Resource,
        owner::{HelmRelease, Owner},
    },
    settings::{claim::Claim, toleration_source::TolerationSource},
    status::model::DaemonSet,
    targets::{
        added::{self, AddedTolerations, COMMAND_WRITER},
        retention::format_deployer_name,
    },
};

/// The result of reading an object. The error is the message of the failed read.
pub type Lookup<T> = Result<T, String>;

#[derive(Debug, Clone)]
pub struct OwnerObject {
    pub resource: Resource,
    pub object: Value,
    pub crd: Option<Rc<Value>>,
}

/// An object that owns DaemonSets, and what owns that object in turn.
#[derive(Debug)]
pub struct OwnerChain {
    pub owner: OwnerObject,
    /// The controller of `owner`, the controller of that controller, and so on.
    pub ancestors: Vec<OwnerObject>,
    /// All DaemonSets of `owner`.
    pub daemon_sets: Vec<Rc<DaemonSet>>,
}

impl OwnerChain {
    pub fn get_top_object(&self) -> &OwnerObject {
        self.ancestors.last().unwrap_or(&self.owner)
    }

    /// Returns the tool or field manager that writes the top object.
    pub fn find_top_owner(&self) -> Option<Owner> {
        Owner::from_object(&self.get_top_object().object).filter(|owner| owner.as_reference().is_none())
    }
}

/// The objects from which a sidecar inherits tolerations, as far as they exist and can be read.
#[derive(Default)]
pub struct SidecarObjects {
    pub deployment: Option<Value>,
    pub subscription: Option<Value>,
    pub config_resource: Option<Value>,
}

impl SidecarObjects {
    /// Returns the object that is the [`TolerationSource`].
    pub fn get_source_object(&self) -> Option<&Value> {
        self.subscription.as_ref().or(self.config_resource.as_ref()).or(self.deployment.as_ref())
    }
}

pub struct SidecarInputs {
    /// `None` if the deployer was deleted.
    pub toleration_source: Lookup<Option<TolerationSource>>,
    pub objects: SidecarObjects,
    /// The DaemonSets that a change of the toleration source rolls out.
    pub daemon_sets: Lookup<Vec<Rc<DaemonSet>>>,
}

pub struct ReleaseInputs {
    pub values: Lookup<ReleaseValues>,
    /// The DaemonSets that the release owns directly.
    pub daemon_sets: Vec<Rc<DaemonSet>>,
}

pub struct FixInputs {
    /// Keyed by the owner's UID. An owner that could not be read has no entry.
    pub chains: BTreeMap<String, Rc<OwnerChain>>,
    /// Keyed by [`format_deployer_name`].
    pub sidecars: BTreeMap<String, SidecarInputs>,
    pub releases: BTreeMap<HelmRelease, ReleaseInputs>,
    pub policy_support: Lookup<bool>,
    /// The namespaces of OpenShift's cluster operators and their operands.
    pub cluster_operator_namespaces: BTreeSet<String>,
}

impl FixInputs {
    pub fn list_chains(&self, daemon_set: &DaemonSet) -> Vec<&Rc<OwnerChain>> {
        daemon_set.owner_references.iter().filter_map(|reference| self.chains.get(&reference.uid)).collect()
    }

    /// Returns the claim of the deployer whose Subscription determines the tolerations of `daemon_set`, either directly
    /// or through a field of its owner. A sidecar that has stopped patching a target does not count.
    pub fn find_sidecar_claim(&self, daemon_set: &DaemonSet) -> Option<Claim> {
        let targeting_claim = daemon_set.targeting_deployers.first().filter(|_| !daemon_set.has_reverted_entry);
        if let Some(claim) = daemon_set.claim.as_ref().or(targeting_claim) {
            return Some(claim.clone());
        }
        let propagates_entries = |chain: &&Rc<OwnerChain>| {
            AddedTolerations::from_object(&chain.owner.object).entries.iter().any(|entry| {
                entry.writers.iter().any(|writer| writer != COMMAND_WRITER)
                    && daemon_set.has_toleration(&entry.toleration)
            })
        };
        let chain = self.list_chains(daemon_set).into_iter().find(propagates_entries)?;
        added::list_deployers(&chain.owner.object).into_iter().next()
    }

    pub fn get_sidecar(&self, claim: &Claim) -> Option<&SidecarInputs> {
        self.sidecars.get(&format_deployer_name(claim))
    }
}
