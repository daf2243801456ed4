//! Explains why an entry could not be removed, with the command that removes it.

use serde_json::Value;

use super::TolerateOptions;
use crate::{
    cluster::api::Api,
    object::{Json, ObjectId, kinds::Resource, owner::OwnerReference},
    reconcile::targets::find::MatchedObject,
    scheduling::impact::WriteRule,
    status::{fix::inputs::OwnerObject, source::ObjectSource},
    targets::{
        added::{AddedEntry, AddedTolerations, COMMAND_WRITER},
        admitted::AdmittedEntry,
        retention::{EntryRetention, format_deployer_name},
    },
    text::ShellCommand,
    toleration::Toleration,
};

/// A suggested command is always at the end of the text, so that it is easy to copy.
pub async fn describe_retention(
    api: &Api,
    options: &TolerateOptions,
    matched: &MatchedObject,
    entry: &Toleration,
    retention: &EntryRetention,
) -> String {
    match retention {
        EntryRetention::ByOwner => match find_patched_owner(api, &matched.object, entry).await {
            Some(OwnerObject { resource, object, .. }) => format!(
                "this entry comes from the owner, {}, to which tolerate has added it. To remove it there, run: {}",
                ObjectId::from_object(&object),
                format_removal_command(options, entry, build_object_arguments(&resource, &object))
            ),
            None => "the owner set this entry; remove it from the owner's settings".to_owned(),
        },
        EntryRetention::Moved => "the owner may have set this entry; if not, remove it manually".to_owned(),
        EntryRetention::AsInitialEntry => {
            "this initial entry of the list is removed together with the last added entry".to_owned()
        }
        EntryRetention::ByDeployers(names) => format!(
            "the deployer {} added this entry, and removes it when the deployer no longer has the toleration. If the \
             object is no longer its target, run: {}",
            names.join(" and the deployer "),
            format_removal_command(options, entry, build_target_arguments(options, matched, names))
        ),
        EntryRetention::ByPolicy(admitted) => format_policy_remediation(options, admitted),
    }
}

/// Returns the owner of `object` to whose setting `tolerate` has added `entry`.
async fn find_patched_owner(api: &Api, object: &Value, entry: &Toleration) -> Option<OwnerObject> {
    let is_same_entry =
        |added: &AddedEntry| added.writers.contains(COMMAND_WRITER) && added.toleration.matches_ignoring_seconds(entry);
    for reference in OwnerReference::list_from_object(object) {
        let owner = ObjectSource::Cluster(api).get_owner(&reference, object.get_namespace().unwrap_or_default()).await;
        if let Ok(Some(owner)) = owner
            && AddedTolerations::from_object(&owner.object).entries.iter().any(is_same_entry)
        {
            return Some(owner);
        }
    }
    None
}

/// Returns `KIND/NAME` and the namespace flag.
pub fn build_object_arguments(resource: &Resource, object: &Value) -> Vec<String> {
    let kind = format!("{}.{}", resource.plural, resource.get_group());
    let mut arguments = vec![format!("{}/{}", kind.trim_end_matches('.'), object.get_name())];
    arguments.extend(object.get_namespace().map(|namespace| format!("--namespace={namespace}")));
    arguments
}

fn format_policy_remediation(options: &TolerateOptions, admitted: &AdmittedEntry) -> String {
    let AdmittedEntry { toleration, policy, object_arguments, deployer } = admitted;
    if let Some(claim) = deployer {
        let command = ShellCommand::Delete {
            namespace: None,
            kind: "mutatingadmissionpolicybinding,mutatingadmissionpolicy".to_owned(),
            names: vec![policy.clone()],
        };
        return format!(
            "the policy {policy} of the deployer {} adds {toleration} again. If that deployer was deleted or has \
             no targets, delete the policy, and then retry the removal: {}",
            format_deployer_name(claim),
            options.command_printer.format_single_line(&command)
        );
    }
    let prerequisite = if options.writes_policies { "" } else { "omit --no-policy, and " };
    format!(
        "the policy {policy} adds {toleration} again; {prerequisite}remove it from all of that policy's objects: {}",
        format_removal_command(options, toleration, object_arguments.clone())
    )
}

/// The arguments that select the list in `matched`, and the entries that `deployer_names` have added to it.
fn build_target_arguments(
    options: &TolerateOptions,
    matched: &MatchedObject,
    deployer_names: &[String],
) -> Vec<String> {
    let mut arguments =
        options.selection.add_location_arguments(build_object_arguments(&matched.resource, &matched.object));
    arguments.extend(deployer_names.iter().map(|name| format!("--left-by={name}")));
    arguments
}

/// `objects` must include the namespace flag.
fn format_removal_command(options: &TolerateOptions, entry: &Toleration, objects: Vec<String>) -> String {
    let mut flags = vec![format!("--toleration={}-", options.request.format_removal_argument(entry))];
    if options.write_rule == WriteRule::Forced {
        flags.push("--force".to_owned());
    }
    options.command_printer.format_single_line(&ShellCommand::Tolerate { namespace: None, objects, flags })
}
