//! Selects and writes the policies of one run.

use std::collections::{BTreeMap, BTreeSet};

use super::{ChangeSummary, TolerateError, selection::ResolvedTarget};
use crate::{
    cluster::discovery,
    object::{
        Json, ObjectId,
        selector::{LabelSelector, parse_labels},
    },
    reconcile::targets::{
        find::{MatchedObject, MatchedObjects},
        patch::TargetWriter,
        policy::{describe_policy_changes, list_command_policies},
        policy_set::{DesiredPolicies, DesiredPolicy},
    },
    targets::{
        ObjectSelection, Target,
        admitted::AdmittedEntry,
        policy::{Policy, PolicyRecord},
        policy_set::PolicySet,
        request::TolerationRequest,
    },
};

/// The [`PolicySet`] of one run, and the objects that each of its policies selects.
#[derive(Default)]
pub struct CommandPolicies {
    /// `None` if no policy is written.
    api_version: Option<&'static str>,
    desired: DesiredPolicies,
    written: PolicySet,
    /// For each object, the keys in `desired` of the policies that select the object.
    indices_by_object: BTreeMap<ObjectId, BTreeSet<usize>>,
    changed_targets: Vec<Target>,
    has_changed_policy: bool,
    failure_reason: Option<String>,
}

impl CommandPolicies {
    /// Fails only on a transient error. After any other error, the objects are patched without a policy.
    pub async fn write_policies(
        writer: &TargetWriter<'_>,
        targets: &[ResolvedTarget],
        matches: &MatchedObjects,
        summary: &mut ChangeSummary,
    ) -> Result<Self, TolerateError> {
        let mut desired = build_desired_policies(writer.request, &writer.api.namespace, targets, matches);
        if desired.is_empty() {
            return Ok(Self::default());
        }
        let Some(api_version) = discovery::find_policy_version(writer.api).await? else {
            let failure_reason = Some("the cluster does not serve MutatingAdmissionPolicy".to_owned());
            return Ok(Self { failure_reason, ..Self::default() });
        };
        if writer.request.has_removal() {
            add_narrower_policies(writer, api_version, targets, matches, &mut desired).await?;
        }
        let mut result = writer.ensure_policies(api_version, &desired).await;
        let mut policies = Self { api_version: Some(api_version), written: result.policies, ..Self::default() };

        let mut changed_names = BTreeSet::new();
        for changes in &result.changes {
            if let Some(line) = describe_policy_changes(changes) {
                summary.lines.push(line);
                changed_names.extend(changes.iter().map(|(id, _)| &id.name));
            }
        }
        let mut printed_names = BTreeSet::new();
        for policy in policies.written.iter_policies() {
            if !policy.record.tolerations.is_empty() && printed_names.insert(&policy.name) {
                summary.documents.extend(policy.to_objects(api_version));
            }
        }
        for (index, DesiredPolicy { policy, objects, .. }) in &desired {
            if let Some(error) = result.errors.remove(index) {
                if error.is_transient() {
                    return Err(TolerateError::WritePolicy { name: policy.name.clone(), error });
                }
                if policies.failure_reason.replace(error.to_string()).is_none() {
                    tracing::info!("cannot write an admission policy, so the objects are patched directly: {error}");
                }
            }
            if changed_names.contains(&policy.name)
                && let Some(resolved) = targets.get(*index % targets.len())
            {
                policies.changed_targets.push(resolved.target.clone());
            }
            for matched in objects {
                policies.indices_by_object.entry(ObjectId::from_object(&matched.object)).or_default().insert(*index);
            }
        }
        Ok(Self { desired, has_changed_policy: !changed_names.is_empty(), ..policies })
    }

    /// Excludes `recreated` from the policies that select them, and deletes a policy that has no other object.
    /// Returns a line for each changed policy.
    pub async fn exclude_objects(
        &self,
        writer: &TargetWriter<'_>,
        recreated: &[MatchedObject],
    ) -> Result<Vec<String>, TolerateError> {
        let Some(api_version) = self.api_version else { return Ok(Vec::new()) };
        let mut updates = DesiredPolicies::new();
        for matched in recreated {
            let id = ObjectId::from_object(&matched.object);
            for index in self.indices_by_object.get(&id).into_iter().flatten() {
                if self.written.states.contains_key(index)
                    && let Some(desired) = self.desired.get(index)
                {
                    let update = updates
                        .entry(*index)
                        .or_insert_with(|| DesiredPolicy { is_removal_only: true, ..desired.clone() });
                    update.policy.exclude_object(&id);
                }
            }
        }
        // With `is_removal_only`, this request leaves the tolerations of each policy unchanged.
        let request = writer.request.to_add_only();
        let mut result = writer.with_request(&request, writer.mode).ensure_policies(api_version, &updates).await;
        for (index, update) in updates {
            if let Some(error) = result.errors.remove(&index) {
                return Err(TolerateError::WritePolicy { name: update.policy.name, error });
            }
        }
        Ok(result.changes.iter().filter_map(|changes| describe_policy_changes(changes)).collect())
    }

    pub fn find_covering_policies(&self, id: &ObjectId) -> Vec<Policy> {
        self.indices_by_object.get(id).map_or_default(|indices| self.written.find_covering_policies(id, indices))
    }

    /// Whether a policy adds tolerations, or has been changed or deleted.
    pub fn is_any_policy_used(&self) -> bool {
        self.has_changed_policy || self.written.iter_policies().any(|policy| !policy.record.tolerations.is_empty())
    }

    pub fn has_changed_for_target(&self, target: &Target) -> bool {
        self.changed_targets.contains(target)
    }

    /// The reason why writing a policy failed. `None` if no write failed.
    pub fn failure_reason(&self) -> Option<&str> {
        self.failure_reason.as_deref()
    }
}

/// The key of a target's policy is the target's index in `targets`.
fn build_desired_policies(
    request: &TolerationRequest,
    default_namespace: &str,
    targets: &[ResolvedTarget],
    matches: &MatchedObjects,
) -> DesiredPolicies {
    let mut desired = DesiredPolicies::new();
    for (index, ResolvedTarget { target, requires_match, .. }) in targets.iter().enumerate() {
        let objects: Vec<MatchedObject> =
            matches.values().filter(|matched| matched.targets.contains(target)).cloned().collect();
        if let Some(policy) = Policy::from_target(target, default_namespace, request) {
            // A run that fails because of a misspelled name must create no policy.
            let is_removal_only = objects.is_empty() && (*requires_match || matches.is_empty());
            desired.insert(index, DesiredPolicy { policy, objects, is_removal_only });
        }
    }
    desired
}

/// Adds the policies of previous runs whose objects are all among those of one of `targets`, so that a removal also
/// applies to them. The key of each is that target's index plus a multiple of the number of targets.
async fn add_narrower_policies(
    writer: &TargetWriter<'_>,
    api_version: &str,
    targets: &[ResolvedTarget],
    matches: &MatchedObjects,
    desired: &mut DesiredPolicies,
) -> Result<(), TolerateError> {
    let admitted = matches.values().flat_map(|matched| AdmittedEntry::list_from_object(&matched.object));
    let mut argument_lists: BTreeSet<Vec<String>> =
        admitted.filter(|(_, entry)| entry.deployer.is_none()).map(|(_, entry)| entry.object_arguments).collect();
    // No annotation shows a policy that currently changes no object.
    if targets.iter().any(|resolved| !matches!(resolved.target.selection, ObjectSelection::Name(_))) {
        match list_command_policies(writer.api, api_version).await {
            Ok(policies) => argument_lists
                .extend(policies.iter().filter_map(PolicyRecord::from_policy).map(|record| record.object_arguments)),
            Err(error) if error.is_forbidden() => {}
            Err(error) => return Err(error.into()),
        }
    }
    let default_namespace = &writer.api.namespace;
    let mut names: BTreeSet<String> = desired.values().map(|desired| desired.policy.name.clone()).collect();
    for narrower in argument_lists.iter().filter_map(|arguments| PolicyRecord::parse_target(arguments)) {
        let Some(policy) = Policy::from_target(&narrower, default_namespace, writer.request) else { continue };
        let objects: Vec<MatchedObject> =
            matches.values().filter(|matched| selects_object(&narrower, matched)).cloned().collect();
        let contains_policy = |ResolvedTarget { target, .. }: &ResolvedTarget| {
            let is_named_match = matches!(narrower.selection, ObjectSelection::Name(_))
                && policy.namespace.is_some()
                && objects.iter().any(|matched| matched.targets.contains(target));
            Policy::supports_target(target)
                && target.kind == narrower.kind
                && target
                    .resolve_namespace(default_namespace)
                    .is_none_or(|namespace| policy.namespace.as_deref() == Some(namespace))
                && (is_named_match || [&ObjectSelection::All, &narrower.selection].contains(&&target.selection))
        };
        if let Some(index) = targets.iter().position(contains_policy)
            && names.insert(policy.name.clone())
        {
            desired
                .insert(index + names.len() * targets.len(), DesiredPolicy { policy, objects, is_removal_only: true });
        }
    }
    Ok(())
}

/// `target` must have a namespace.
fn selects_object(target: &Target, MatchedObject { object, .. }: &MatchedObject) -> bool {
    let is_selected = match &target.selection {
        ObjectSelection::Name(name) => object.get_name() == name,
        ObjectSelection::Labels(text) => text
            .parse::<LabelSelector>()
            .is_ok_and(|selector| selector.matches(&parse_labels(object.get_metadata("labels")))),
        ObjectSelection::All => true,
    };
    is_selected
        && object.get_kind() == target.kind
        && target.resolve_namespace("").is_none_or(|namespace| object.get_namespace() == Some(namespace))
}
