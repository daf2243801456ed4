//! The admission policies of one writer, which is a sidecar or the `tolerate` command.

use std::collections::{BTreeMap, BTreeSet};

use super::policy::Policy;
use crate::{object::ObjectId, settings::claim::Claim};

/// The state of each policy after its last write, keyed by target index. A target has no state if it supports no
/// policy, or if writing its policy failed.
#[derive(Debug, Default, PartialEq)]
pub struct PolicySet {
    pub states: BTreeMap<usize, PolicyState>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PolicyState {
    /// A policy without tolerations does not exist on the cluster.
    Enforced(Box<Policy>),
    /// A newer deployer has claimed the policy, and therefore also the target's objects.
    Superseded(Box<Claim>),
}

impl PolicyState {
    pub fn as_policy(&self) -> Option<&Policy> {
        match self {
            Self::Enforced(policy) => Some(policy),
            Self::Superseded(_) => None,
        }
    }

    fn as_superseding_claim(&self) -> Option<&Claim> {
        match self {
            Self::Enforced(_) => None,
            Self::Superseded(claim) => Some(claim),
        }
    }
}

impl PolicySet {
    /// The policies of the targets at `target_indices` that do not exclude `id`.
    pub fn find_covering_policies(&self, id: &ObjectId, target_indices: &BTreeSet<usize>) -> Vec<Policy> {
        let policies = target_indices.iter().filter_map(|index| self.states.get(index)?.as_policy());
        policies.filter(|policy| !policy.excludes_object(id)).cloned().collect()
    }

    pub fn find_superseding_claim(&self, target_indices: &BTreeSet<usize>) -> Option<&Claim> {
        target_indices.iter().find_map(|index| self.states.get(index)?.as_superseding_claim())
    }

    pub fn iter_policies(&self) -> impl Iterator<Item = &Policy> {
        self.states.values().filter_map(PolicyState::as_policy)
    }

    pub fn iter_superseding_claims(&self) -> impl Iterator<Item = &Claim> {
        self.states.values().filter_map(PolicyState::as_superseding_claim)
    }
}
