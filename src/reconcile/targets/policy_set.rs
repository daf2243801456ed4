//! Writes all admission policies of one writer.

use std::collections::BTreeMap;

use super::{find::MatchedObject, patch::TargetWriter, policy::PolicyChange};
use crate::{
    cluster::error::ApiError,
    targets::{
        policy::Policy,
        policy_set::{PolicySet, PolicyState},
        request::TolerationRequest,
    },
};

/// The desired policy of one target, before it is merged with the live policy.
#[derive(Clone)]
pub struct DesiredPolicy {
    /// The result of [`Policy::from_target`], with an exclusion for each object that its owner recreates.
    pub policy: Policy,
    /// The objects that `policy` selects, or [samples](super::policy::select_sample_objects) of them.
    pub objects: Vec<MatchedObject>,
    /// Whether to apply only the request's removals to `policy`, and add no tolerations.
    pub is_removal_only: bool,
}

/// The desired policies, keyed by target index.
pub type DesiredPolicies = BTreeMap<usize, DesiredPolicy>;

#[derive(Default)]
pub struct PolicySetResult {
    pub policies: PolicySet,
    /// The changes to each policy and its binding.
    pub changes: Vec<Vec<PolicyChange>>,
    /// The write errors, keyed by target index.
    pub errors: BTreeMap<usize, ApiError>,
}

impl TargetWriter<'_> {
    /// Writes each policy in `desired`, and continues after a failure. A policy that several targets share is written
    /// once.
    pub async fn ensure_policies(&self, api_version: &str, desired: &DesiredPolicies) -> PolicySetResult {
        let removal_request = TolerationRequest { requested: Vec::new(), ..self.request.clone() };
        let removal_writer = self.with_request(&removal_request, self.mode);
        let mut result = PolicySetResult::default();
        let mut states_by_name: BTreeMap<&str, PolicyState> = BTreeMap::new();
        for (index, DesiredPolicy { policy, objects, is_removal_only }) in desired {
            if let Some(state) = states_by_name.get(policy.name.as_str()) {
                result.policies.states.insert(*index, state.clone());
                continue;
            }
            let writer = if *is_removal_only { &removal_writer } else { self };
            match writer.ensure_policy(api_version, policy, objects).await {
                Ok((state, changes)) => {
                    states_by_name.insert(&policy.name, state.clone());
                    result.policies.states.insert(*index, state);
                    result.changes.push(changes);
                }
                Err(error) => {
                    result.errors.insert(*index, error);
                }
            }
        }
        result
    }
}
