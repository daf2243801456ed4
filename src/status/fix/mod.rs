//! Builds the fixes for a DaemonSet's coverage gaps. [`required_tolerations`] computes the tolerations to add,
//! and [`strategy`] selects the object to change.
//!
//! A [`proposal`] becomes a fix only if its impact has no lost or unschedulable node.

pub mod field;
pub mod helm_values;
pub mod inputs;
mod naming;
pub mod notes;
pub mod owner_setting;
pub mod proposal;
pub mod required_tolerations;
pub mod source_change;
pub mod strategy;

use self::{
    owner_setting::OwnerSetting,
    proposal::{FixImpact, FixProposal},
    required_tolerations::RequiredTolerations,
    source_change::{SourceChange, SourceSetting},
    strategy::FixStrategy,
};
use super::model::{DaemonSet, POD_TOLERATIONS_PATH};
use crate::{
    object::{Json, ObjectId, owner::Owner, path::FieldPath},
    scheduling::impact::Impact,
    settings::toleration_source::TolerationSource,
    targets::{initial_entries, owner::format_argo_cd_hint},
    text::{ShellCommand, format_truncated_list},
    toleration::{
        Toleration,
        patch::{ListLocation, TolerationChange, apply_changes, build_patch_command},
    },
};

#[derive(Debug, Clone, Default)]
pub struct Fix {
    /// The DaemonSets whose gaps the command closes.
    pub fixed_daemon_sets: Vec<ObjectId>,
    pub description: String,
    /// A shorter replacement for `description`, used in the overview.
    pub summary: Option<String>,
    pub command: Option<ShellCommand>,
    /// The tolerations that the user must set manually in the owner's settings.
    pub manual_tolerations: Vec<Toleration>,
    pub source_change: Option<SourceChange>,
    /// Whether another fix has a command for the same DaemonSets.
    pub is_alternative: bool,
    pub sets_owner_field: bool,
    /// The impact on each DaemonSet that the fix rolls out.
    pub impacts: Vec<Impact>,
}

impl Fix {
    pub fn from_note(description: String) -> Self {
        Self { description, ..Self::default() }
    }

    fn from_command(description: impl Into<String>, command: ShellCommand) -> Self {
        Self { description: description.into(), command: Some(command), ..Self::default() }
    }

    /// Returns `None` if `proposal` adds no toleration.
    pub fn from_proposal(proposal: &FixProposal<'_>, impacts: Vec<FixImpact>) -> Option<Self> {
        let FixProposal { strategy, selected_coverages, required, .. } = proposal;
        if required.desired_tolerations.is_empty() {
            return None;
        }
        let daemon_set = &selected_coverages.first()?.daemon_set;
        let fix = match strategy {
            FixStrategy::Unavailable(reason) => Self::from_note(reason.clone()),
            FixStrategy::Manual { reason, hint } => Self::build_manual_fix(daemon_set, reason, hint, required),
            FixStrategy::Source { setting, reason, .. } => {
                Self::from_source_setting(proposal, setting, reason.as_deref())
            }
            FixStrategy::Sidecar(source) => Self::from_toleration_source(source, required),
            FixStrategy::OwnerField(setting) => {
                Self { sets_owner_field: true, ..Self::from_owner_field(proposal, setting) }
            }
            FixStrategy::AdmissionPolicy { hint } => Self::build_policy_fix(daemon_set, hint, required),
            FixStrategy::DirectPatch if required.time_limited_tolerations.is_empty() => Self::from_command(
                format!("{}:", describe_action(required)),
                build_tolerate_command(daemon_set, required),
            ),
            FixStrategy::DirectPatch => {
                let location = ListLocation {
                    kind: "daemonset".to_owned(),
                    namespace: daemon_set.id.namespace.as_deref(),
                    name: &daemon_set.id.name,
                    path: FieldPath::from_keys(&POD_TOLERATIONS_PATH),
                    current_tolerations: &daemon_set.template.tolerations,
                };
                Self::from_command(
                    format!("{}:", describe_action(required)),
                    build_patch_command(location, &required.compute_changes(&daemon_set.template.tolerations)),
                )
            }
        };
        Some(Self {
            fixed_daemon_sets: selected_coverages.iter().map(|coverage| coverage.daemon_set.id.clone()).collect(),
            impacts: impacts.into_iter().map(|evaluated| evaluated.impact).collect(),
            ..fix
        })
    }

    pub fn from_toleration_source(source: &TolerationSource, required: &RequiredTolerations) -> Self {
        let TolerationSource { namespace, name, .. } = source;
        let display_name = source.get_display_kind();
        let changes = required.compute_changes(&source.tolerations);
        let Some(command) = source.build_patch_command(&changes) else {
            return Self::from_note(format!(
                "OLM v1 would revert a patch of the deployer {namespace}/{name}, and this release of the operator has \
                 no config resource in which to add {}. Ask its vendor for a release that is packaged with \
                 --config-kind.",
                required.format_tolerations()
            ));
        };
        if changes.is_empty() {
            return Self::from_note(format!(
                "The {display_name} {name} already has these tolerations. If they are not propagated, check the \
                 sidecar's Warning Events and log."
            ));
        }
        let description = if required.time_limited_tolerations.is_empty() {
            format!("Add the missing tolerations to the {display_name}, omitting any that are not needed:")
        } else {
            format!("{}, in the {display_name}:", describe_action(required))
        };
        Self::from_command(description, command)
    }

    fn from_owner_field(proposal: &FixProposal<'_>, setting: &OwnerSetting) -> Self {
        let (owner, field, required) = (setting.get_owner(), &setting.field, &proposal.required);
        let kind = format!("{}.{}", owner.resource.plural, owner.resource.get_group());
        let name = owner.object.get_name();
        let namespace = owner.object.get_namespace();
        let owner_label = format!("{} {name}", owner.resource.kind);
        let mut description = format!("{}, in the setting of the owner, {owner_label}.", describe_action(required));
        let mut flags = vec!["--field".to_owned(), field.path.clone()];
        if let Some(initial_tolerations) = &proposal.list_initial_entries() {
            let mut changes = required.compute_changes(initial_tolerations);
            changes.retain(|change| !matches!(change, TolerationChange::Append(_)));
            let initial_tolerations = apply_changes(initial_tolerations, changes);
            let forbidden_toleration = initial_tolerations.iter().find(|toleration| {
                !proposal.iter_affected_coverages().all(|coverage| coverage.allows_toleration(toleration))
            });
            if let Some(toleration) = forbidden_toleration {
                return Self::from_note(format!(
                    "There is no command for {owner_label}: its setting would have to start with {toleration}, which a \
                     tolerationsWhitelist forbids for one of its DaemonSets."
                ));
            }
            description += " The field is empty and may override the owner's defaults, so it is initialized with the \
                            DaemonSets' current tolerations.";
            flags.extend(initial_entries::build_initial_entry_flags(&initial_tolerations));
        } else if let [(path, current_tolerations)] = &field.toleration_lists[..]
            && !required.time_limited_tolerations.is_empty()
        {
            let location = ListLocation { kind, namespace, name, path: path.clone(), current_tolerations };
            let changes = required.compute_changes(current_tolerations);
            return Self::from_command(description, build_patch_command(location, &changes));
        }
        flags.extend(build_toleration_flags(required));
        let objects = vec![format!("{kind}/{name}")];
        Self::from_command(
            description,
            ShellCommand::Tolerate { namespace: namespace.map(str::to_owned), objects, flags },
        )
    }

    fn build_policy_fix(daemon_set: &DaemonSet, hint: &str, required: &RequiredTolerations) -> Self {
        let mut description = format!(
            "Add the missing tolerations, omitting any that are not needed. A policy then enforces them against the owner, \
             {}, which requires cluster-admin permissions. {hint}",
            format_owner(daemon_set)
        );
        let mut summary = None;
        if let Some(Owner::ArgoCdApplication(name)) = &daemon_set.owner {
            let argo_cd_hint = format!("First, {}", format_argo_cd_hint(name));
            description += &argo_cd_hint;
            summary = Some(argo_cd_hint);
        }
        Self { summary, ..Self::from_command(description.trim_end(), build_tolerate_command(daemon_set, required)) }
    }

    /// `reason` is why there is no command.
    fn from_source_setting(proposal: &FixProposal<'_>, setting: &SourceSetting, reason: Option<&str>) -> Self {
        let names: Vec<String> =
            proposal.selected_coverages.iter().map(|coverage| coverage.daemon_set.format_qualified_name()).collect();
        let names = format_truncated_list(&names, 200);
        let current = proposal.list_initial_entries().unwrap_or_else(|| setting.tolerations.clone());
        let source_change = setting.build_change(&apply_changes(&current, proposal.required.compute_changes(&current)));
        let instruction = format!("{}{}", setting.describe_change(), if source_change.is_some() { ":" } else { "." });
        let description = match reason {
            Some(reason) => format!(
                "There is no command for {names}: {} would revert a patch or conflict with it, and {reason}. Instead, {instruction}",
                setting.tool
            ),
            None => format!("To fix {names} at the source, instead of by the command below, {instruction}"),
        };
        let summary = match reason {
            Some(_) => format!("{names}: {instruction}"),
            None => format!("{names}: instead of its command below, you can {}", setting.describe_change()),
        };
        Self { description, summary: Some(summary), source_change, is_alternative: reason.is_none(), ..Self::default() }
    }

    fn build_manual_fix(daemon_set: &DaemonSet, reason: &str, hint: &str, required: &RequiredTolerations) -> Self {
        let id = &daemon_set.id;
        let owner = format_owner(daemon_set);
        let (name, tolerations) = (daemon_set.format_qualified_name(), required.format_tolerations());
        let instruction = match hint {
            "" => "No setting of the owner was found. If it has one, put this list there:".to_owned(),
            _ => format!("{hint} Put this list in the owner's settings:"),
        };
        let summary = match hint {
            "" => format!("{name}: needs {tolerations}, but no setting of {owner} was found, and {reason}."),
            _ => format!("{name}: add {tolerations} in {owner}. {hint}"),
        };
        Self {
            description: format!("{id} is owned by {owner}, which may revert a patch, and {reason}. {instruction}"),
            summary: Some(summary),
            manual_tolerations: apply_changes(
                &daemon_set.template.tolerations,
                required.compute_changes(&daemon_set.template.tolerations),
            ),
            ..Self::default()
        }
    }
}

fn build_tolerate_command(daemon_set: &DaemonSet, required: &RequiredTolerations) -> ShellCommand {
    let namespace = daemon_set.id.namespace.clone();
    let objects = vec![format!("ds/{}", daemon_set.id.name)];
    ShellCommand::Tolerate { namespace, objects, flags: build_toleration_flags(required) }
}

fn build_toleration_flags(required: &RequiredTolerations) -> Vec<String> {
    required
        .desired_tolerations
        .iter()
        .flat_map(|toleration| ["--toleration".to_owned(), toleration.to_string()])
        .collect()
}

fn describe_action(required: &RequiredTolerations) -> &'static str {
    if required.time_limited_tolerations.is_empty() {
        "Add the missing tolerations, omitting any that are not needed"
    } else {
        "Tolerate the taints without a time limit, unless the eviction is intended"
    }
}

fn format_owner(daemon_set: &DaemonSet) -> String {
    daemon_set.owner.as_ref().map_or_default(ToString::to_string)
}
