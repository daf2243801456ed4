//! Selects the object in which to change a DaemonSet's tolerations: the top of its owner chain, so that nothing reverts
//! the change.

use std::rc::Rc;

use super::{
    inputs::{FixInputs, Lookup},
    owner_setting::OwnerSetting,
    required_tolerations::RequiredTolerations,
    source_change::{SourceLocation, SourceObject, SourceSetting},
};
use crate::{
    object::{Json, ObjectId, keys, owner::Owner, parse_api_group, path::FieldPath},
    settings::{claim::Claim, toleration_source::TolerationSource},
    status::model::{DaemonSet, POD_TOLERATIONS_PATH},
    targets::{
        managers::{is_patched, is_set_by_source},
        retention::format_deployer_name,
    },
    toleration::Toleration,
};

#[derive(Debug, Clone)]
pub enum FixStrategy {
    Sidecar(TolerationSource),
    OwnerField(Box<OwnerSetting>),
    DirectPatch,
    /// Use a MutatingAdmissionPolicy. `hint` describes the owner's fields that might set the tolerations.
    AdmissionPolicy {
        hint: String,
    },
    /// Edit the source of Helm or a GitOps tool. `reason` is why there is no command, and is `None` if there is one.
    Source {
        setting: Box<SourceSetting>,
        reason: Option<String>,
        foreign_tolerations: Vec<Toleration>,
    },
    /// Edit the settings of another owner.
    Manual {
        reason: String,
        hint: String,
    },
    /// No fix is possible, for the given reason.
    Unavailable(String),
}

/// Identifies a setting that several DaemonSets can share.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum SettingKey {
    /// Contains the deployer's name.
    Sidecar(String),
    /// Contains the owner's UID and the field's path.
    OwnerField(String, String),
    Source(Owner, SourceLocation),
}

/// One way to fix a DaemonSet.
pub struct FixPlan {
    pub strategy: FixStrategy,
    /// `None` if the change concerns this DaemonSet only.
    pub setting_key: Option<SettingKey>,
    /// The DaemonSets that the change may roll out.
    pub affected_daemon_sets: Vec<Rc<DaemonSet>>,
}

impl FixStrategy {
    /// Whether the change sets an empty list, which many owners use instead of their default tolerations.
    pub fn initializes_list(&self) -> bool {
        match self {
            Self::OwnerField(setting) => setting.field.has_empty_list(),
            Self::Source { setting, .. } => setting.tolerations.is_empty(),
            _ => false,
        }
    }

    /// Returns the entries that a DaemonSet has from other owners than the one that is changed.
    pub fn get_foreign_tolerations(&self) -> &[Toleration] {
        match self {
            Self::OwnerField(setting) => &setting.foreign_tolerations,
            Self::Source { foreign_tolerations, .. } => foreign_tolerations,
            _ => &[],
        }
    }

    /// Whether `sibling`, another DaemonSet of the same owner, may take its tolerations from the changed list.
    pub fn may_govern(&self, sibling: &DaemonSet) -> bool {
        // An owner that makes a DaemonSet tolerate every taint by default does not let a setting narrow that.
        let is_wildcard = |entry: &Toleration| entry.matches_any_key() && entry.get_seconds().is_none();
        match self {
            _ if self.initializes_list() => !sibling.template.tolerations.iter().any(is_wildcard),
            Self::OwnerField(setting) => {
                setting.field.toleration_lists.iter().any(|(_, list)| sibling.has_all_tolerations(list))
            }
            _ => true,
        }
    }
}

impl From<FixStrategy> for FixPlan {
    fn from(strategy: FixStrategy) -> Self {
        Self { strategy, setting_key: None, affected_daemon_sets: Vec::new() }
    }
}

impl FixPlan {
    fn from_source(
        setting: SourceSetting,
        reason: Option<String>,
        affected: &[Rc<DaemonSet>],
        foreign: &[Toleration],
    ) -> Self {
        let setting_key =
            setting.is_shared().then(|| SettingKey::Source(setting.tool.clone(), setting.location.clone()));
        let strategy =
            FixStrategy::Source { setting: Box::new(setting), reason, foreign_tolerations: foreign.to_vec() };
        Self { strategy, setting_key, affected_daemon_sets: affected.to_vec() }
    }
}

/// Returns the first applicable command: for the sidecar, for a field of the owner, a patch, or a policy. If the owner
/// chain ends in Helm or Git, also returns the change of that source.
pub fn select_plans(daemon_set: &DaemonSet, required: &RequiredTolerations, inputs: &FixInputs) -> Vec<FixPlan> {
    if let Some(plans) = plan_sidecar_fix(daemon_set, required, inputs) {
        return plans;
    }
    let Some(owner) = &daemon_set.owner else { return vec![FixStrategy::DirectPatch.into()] };
    let setting = OwnerSetting::select_for_daemon_set(daemon_set, required, &inputs.list_chains(daemon_set));
    let hint = match &setting {
        Ok(setting) => format!("The owner's setting appears to be {}.", setting.describe_field()),
        Err(hint) => hint.clone(),
    };
    let command = match &setting {
        Ok(setting) if !setting.is_managed() => {
            let uid = setting.get_owner().object.get_metadata("uid").as_text().to_owned();
            Ok(FixPlan {
                strategy: FixStrategy::OwnerField(Box::new(setting.clone())),
                setting_key: Some(SettingKey::OwnerField(uid, setting.field.path.clone())),
                affected_daemon_sets: setting.chain.daemon_sets.clone(),
            })
        }
        _ if owner.has_source() && !daemon_set.is_list_set_by_source => Ok(FixStrategy::DirectPatch.into()),
        _ => check_policy(daemon_set, required, inputs)
            .map(|()| FixStrategy::AdmissionPolicy { hint: hint.clone() }.into()),
    };
    let reason = command.as_ref().err().cloned();
    let source = match owner {
        Owner::Object(_) => plan_owner_source_change(daemon_set, setting.ok().as_ref(), reason, inputs),
        _ if owner.has_source() => Some(plan_own_source_change(daemon_set, owner, reason, inputs)),
        _ => None,
    };
    match (command, source) {
        (Err(reason), None) => vec![FixStrategy::Manual { reason, hint }.into()],
        (command, source) => command.into_iter().chain(source).collect(),
    }
}

/// Returns the reason why a policy is no fix for `daemon_set`.
fn check_policy(daemon_set: &DaemonSet, required: &RequiredTolerations, inputs: &FixInputs) -> Result<(), String> {
    let has_platform_owner = daemon_set
        .owner_references
        .iter()
        .any(|owner| parse_api_group(&owner.api_version).ends_with("operator.openshift.io"));
    Err(match &inputs.policy_support {
        _ if !required.time_limited_tolerations.is_empty() => "a policy cannot remove a time limit".to_owned(),
        _ if has_platform_owner || inputs.cluster_operator_namespaces.contains(daemon_set.get_namespace()) => {
            "a policy would leave OpenShift's cluster operator Progressing".to_owned()
        }
        Ok(true) => return Ok(()),
        Ok(false) => {
            "the cluster does not serve MutatingAdmissionPolicy, which OpenShift does from 4.23 and 5.0".to_owned()
        }
        Err(error) => format!("support for MutatingAdmissionPolicy is not known ({error})"),
    })
}

/// Plans the change for a DaemonSet that `tool` writes directly.
fn plan_own_source_change(daemon_set: &DaemonSet, tool: &Owner, reason: Option<String>, inputs: &FixInputs) -> FixPlan {
    let locate_setting = |daemon_set: &DaemonSet| {
        let list = Some((FieldPath::from_keys(&POD_TOLERATIONS_PATH), &daemon_set.template.tolerations[..]));
        let object = SourceObject { tool: tool.clone(), api_version: "apps/v1", id: daemon_set.id.clone(), list };
        SourceSetting::from_object(object, daemon_set, &inputs.releases)
    };
    let mut setting = locate_setting(daemon_set);
    let release = tool.as_helm_release().and_then(|release| inputs.releases.get(release));
    let mut siblings = release.filter(|_| setting.is_shared()).map_or_default(|release| release.daemon_sets.clone());
    siblings.retain(|sibling| match locate_setting(sibling).location {
        SourceLocation::Unknown(_) => true,
        location => location == setting.location,
    });
    for affected in [daemon_set].into_iter().chain(siblings.iter().map(Rc::as_ref)) {
        if affected.is_helm_list_patched {
            setting.retain_patched_entries(&affected.template.tolerations);
        }
    }
    FixPlan::from_source(setting, reason, &siblings, &[])
}

/// Plans the change for the top object of the owner chain. Returns `None` if that object has no source.
fn plan_owner_source_change(
    daemon_set: &DaemonSet,
    setting: Option<&OwnerSetting>,
    reason: Option<String>,
    inputs: &FixInputs,
) -> Option<FixPlan> {
    let chains = inputs.list_chains(daemon_set);
    let chain = setting.map(|setting| &setting.chain).or(chains.first().copied().filter(|_| chains.len() == 1))?;
    let tool = chain.find_top_owner().filter(Owner::has_source)?;
    let list = match setting.map(|setting| &setting.field.toleration_lists[..]) {
        Some([(path, tolerations)]) => Some((path.clone(), &tolerations[..])),
        _ => None,
    };
    let object = &chain.get_top_object().object;
    let patched_list = list.as_ref().filter(|(path, _)| is_patched(object, path)).map(|(_, entries)| *entries);
    let object = SourceObject { tool, api_version: object.get_api_version(), id: ObjectId::from_object(object), list };
    let mut siblings = chain.daemon_sets.clone();
    siblings.retain(|sibling| object.list.as_ref().is_some_and(|(_, entries)| sibling.has_all_tolerations(entries)));
    let mut source = SourceSetting::from_object(object, daemon_set, &inputs.releases);
    if let Some(entries) = patched_list {
        source.retain_patched_entries(entries);
    }
    Some(FixPlan::from_source(source, reason, &siblings, setting.map_or(&[], |setting| &setting.foreign_tolerations)))
}

/// Returns `None` if no sidecar determines the tolerations of `daemon_set`.
fn plan_sidecar_fix(
    daemon_set: &DaemonSet,
    required: &RequiredTolerations,
    inputs: &FixInputs,
) -> Option<Vec<FixPlan>> {
    let claim = inputs.find_sidecar_claim(daemon_set)?;
    let sidecar = inputs.get_sidecar(&claim)?;
    let strategy = select_sidecar_strategy(daemon_set, required, &claim, &sidecar.toleration_source)?;
    let FixStrategy::Sidecar(source) = &strategy else { return Some(vec![strategy.into()]) };
    // The config resource's `tolerationSeconds` overrides that of the same toleration in the Subscription.
    if sidecar.objects.subscription.is_some()
        && let Some(config) = &sidecar.objects.config_resource
        && let Ok(tolerations) = Toleration::parse_list(&config["spec"]["tolerations"])
        && let Some(toleration) = tolerations.iter().find(|entry| required.time_limited_tolerations.contains(entry))
    {
        let id = ObjectId::from_object(config);
        let reason = format!("Remove tolerationSeconds from {toleration} in spec.tolerations of {id}.");
        return Some(vec![FixStrategy::Unavailable(reason).into()]);
    }
    let deployer_name = format_deployer_name(&claim);
    let mut affected_daemon_sets = match &sidecar.daemon_sets {
        Ok(daemon_sets) => daemon_sets.clone(),
        Err(error) => {
            let reason = format!("The DaemonSets of {deployer_name} cannot be read: {error}");
            return Some(vec![FixStrategy::Unavailable(reason).into()]);
        }
    };
    affected_daemon_sets.extend(inputs.list_chains(daemon_set).into_iter().flat_map(|chain| chain.daemon_sets.clone()));
    let mut plans = Vec::new();
    if let Some((_, keys)) = source.get_location()
        && let Some(object) = sidecar.objects.get_source_object()
        && let Some(tool) = Owner::from_object(object).filter(Owner::has_source)
    {
        let path = FieldPath::from_keys(keys);
        let id = ObjectId::from_object(object);
        let reason = is_set_by_source(object, &path).then(|| format!("that source sets the tolerations of {id}"));
        let has_command = reason.is_none();
        let is_list_patched = is_patched(object, &path);
        let object =
            SourceObject { tool, api_version: object.get_api_version(), id, list: Some((path, &source.tolerations)) };
        let mut setting = SourceSetting::from_object(object, daemon_set, &inputs.releases);
        if is_list_patched {
            setting.retain_patched_entries(&source.tolerations);
        }
        // The sidecar adds the list to each DaemonSet's own tolerations, so none of those belongs in the list.
        let own_tolerations: Vec<Toleration> =
            affected_daemon_sets.iter().flat_map(|affected| affected.template.tolerations.clone()).collect();
        plans.push(FixPlan::from_source(setting, reason, &affected_daemon_sets, &own_tolerations));
        if !has_command {
            return Some(plans);
        }
    }
    plans.push(FixPlan { strategy, setting_key: Some(SettingKey::Sidecar(deployer_name)), affected_daemon_sets });
    Some(plans)
}

/// Returns `None` if `daemon_set` is a target that the sidecar cannot fix, so that its owner is considered instead.
fn select_sidecar_strategy(
    daemon_set: &DaemonSet,
    required: &RequiredTolerations,
    claim: &Claim,
    source: &Lookup<Option<TolerationSource>>,
) -> Option<FixStrategy> {
    let id = &daemon_set.id;
    let is_managed = daemon_set.claim.is_some();
    // An inherited toleration replaces a manifest toleration that differs only in `tolerationSeconds`. Otherwise it
    // is appended, so it cannot override a time limit that matches every key.
    let can_remove_time_limits = |source: &TolerationSource| {
        required
            .time_limited_tolerations
            .iter()
            .all(|toleration| source.tolerations.contains(toleration) || (is_managed && !toleration.matches_any_key()))
    };
    match source {
        Ok(Some(_)) if is_managed && !daemon_set.inherits_tolerations => Some(FixStrategy::Unavailable(format!(
            "{id} does not inherit tolerations: its author would have to change its inherit annotation."
        ))),
        Ok(Some(source)) if can_remove_time_limits(source) => Some(FixStrategy::Sidecar(source.clone())),
        Ok(Some(_)) if is_managed => Some(FixStrategy::Unavailable(format!(
            "{id} has a time limit on every taint, in its manifest or its deployer: its author would have to change that."
        ))),
        Ok(_) if !is_managed => None,
        _ => Some(FixStrategy::Unavailable(describe_missing_source(claim, source.as_ref().err()))),
    }
}

/// Explains why no patch is suggested for the deployer of `claim`: the read failed with `error` or, if `error` is
/// `None`, the deployer was deleted.
pub fn describe_missing_source(claim: &Claim, error: Option<&String>) -> String {
    let deployer = format!("{}/{}", claim.namespace, claim.name);
    match error {
        Some(error) => {
            format!(
                "Add the tolerations to the Subscription or config resource of {deployer}, which cannot be read: {error}"
            )
        }
        None => format!(
            "The deployer {deployer} no longer exists. Remove the label {} from its orphaned objects, then run tolerate.",
            keys::MANAGED_LABEL
        ),
    }
}
