//! Warns of the owners that have a better place for a toleration, or that may revert it after the command has exited.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{FORGET_HINT, TolerateOptions, policies::CommandPolicies};
use crate::{
    cluster::api::Api,
    object::{
        ObjectId,
        kinds::Resource,
        owner::{Owner, OwnerReference},
        path::FieldPath,
    },
    reconcile::targets::{find::MatchedObjects, patch::PatchResult, revert_detector::REVERT_DETECTION_TIMEOUT},
    settings::claim::Claim,
    status::{
        query::{CoverageCriteria, DaemonSetSelection, StatusQuery},
        remediation::suggest_fixes,
        source::ObjectSource,
    },
    targets::{
        location::ListSelector,
        managers::is_set_by_source,
        owner::{describe_setting, format_argo_cd_hint},
    },
    text::format_truncated_list,
};

/// Logs the command for each owner's field that `status` would use instead of a change to one of `matches`.
pub async fn suggest_owner_fields(api: &Api, options: &TolerateOptions, matches: &MatchedObjects) {
    let is_custom_resource = |owner: &OwnerReference| Resource::find_builtin(&owner.api_version, &owner.kind).is_none();
    let mut ids = Vec::new();
    for (id, matched) in matches {
        if id.is_kind("apps", "DaemonSet")
            && matched.targets.iter().any(|target| target.location == ListSelector::PodSpec)
            && Claim::from_managed_object(&matched.object).is_none()
            && OwnerReference::list_from_object(&matched.object).iter().any(is_custom_resource)
        {
            ids.push(id.clone());
        }
    }
    if ids.is_empty() || options.request.requested.is_empty() {
        return;
    }
    let criteria =
        CoverageCriteria { requested_tolerations: options.request.requested.clone(), ..CoverageCriteria::default() };
    let source = ObjectSource::Cluster(api);
    let query = StatusQuery { selection: DaemonSetSelection::ByName(ids), namespace: None, criteria };
    let report = match source.build_report(&query).await {
        Ok(report) => report,
        Err(error) => return tracing::debug!("cannot search for the owners' settings: {error}"),
    };
    for fix in suggest_fixes(source, &report).await {
        if let Some(command) = fix.command.as_ref().filter(|_| fix.sets_owner_field) {
            let names: Vec<String> = fix.fixed_daemon_sets.iter().map(ToString::to_string).collect();
            tracing::warn!(
                "the owner of {} has a field for tolerations, and may report an error while the DaemonSet differs from that \
                 field. To set the field instead, run: {}",
                format_truncated_list(&names, 200),
                options.command_printer.format_single_line(command)
            );
        }
    }
}

/// Logs how the owner of each object that has received a toleration could undo the change later.
pub fn warn_about_later_reverts(
    options: &TolerateOptions,
    results: &BTreeMap<ObjectId, PatchResult>,
    policies: &CommandPolicies,
) {
    let mut controllers = BTreeSet::new();
    let mut argo_cd_applications = BTreeSet::new();
    for (id, result) in results.iter().filter(|(id, result)| !result.edit.added.is_empty() && !id.is_job_or_pod()) {
        if !result.is_enforced_by_policy {
            warn_about_patch(id, result, policies.failure_reason());
            continue;
        }
        match Owner::find_owner_or_last_writer(&result.before) {
            Some(Owner::ArgoCdApplication(name)) if has_list_from_source(&result.before, result) => {
                argo_cd_applications.insert(name);
            }
            Some(owner) if !owner.has_source() => {
                controllers.insert(owner.to_string());
            }
            _ => {}
        }
    }
    for name in argo_cd_applications {
        tracing::warn!("{}", format_argo_cd_hint(&name));
    }
    if !controllers.is_empty() && options.verify_period.is_none() {
        tracing::warn!(
            "an owner that recreates a modified object would restart its pods endlessly under the policy, and this command \
             watches for only {REVERT_DETECTION_TIMEOUT:?}. If {} may poll less often, rerun it with --verify-for 2m",
            format_truncated_list(&Vec::from_iter(controllers), 200)
        );
    }
}

fn has_list_from_source(object: &Value, result: &PatchResult) -> bool {
    result
        .edit
        .changed_lists
        .iter()
        .any(|(list, _)| list.get_path_keys().is_none_or(|keys| is_set_by_source(object, &FieldPath::from_keys(&keys))))
}

/// A patch lasts only until the owner's next write of the list.
fn warn_about_patch(id: &ObjectId, result: &PatchResult, policy_failure: Option<&str>) {
    let Some(owner) = Owner::from_object(&result.before) else { return };
    let setting = describe_setting(Some(&owner));
    if owner.has_source() && !has_list_from_source(&result.before, result) {
        return tracing::info!(
            "{id} is managed by {owner}, which does not set this list. The patch persists while the list is not in {setting}"
        );
    }
    let risk = if owner.as_helm_release().is_some() {
        "the next helm upgrade can fail on a conflict, or drop the toleration"
    } else {
        "the owner's next write can drop the toleration, or fail on a conflict"
    };
    let cause = policy_failure.map_or_default(|reason| format!(" ({reason})"));
    tracing::warn!(
        "{id} is managed by {owner}, and no policy enforces the patch{cause}: {risk}; set it in {setting}. {FORGET_HINT}"
    );
}
