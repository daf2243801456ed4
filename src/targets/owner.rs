//! The messages for a target whose owner reverts the added tolerations, or may do so.

use serde_json::Value;

use crate::object::owner::Owner;

/// An `action` for [`format_revert_message`].
pub const RECREATES_MESSAGE: &str =
    "deletes and recreates the object on any change, so no policy can enforce the tolerations";

/// Formats a message that the owner of `object` performs `action`, with the setting in which tolerations would persist.
pub fn format_revert_message(object: &Value, action: &str) -> String {
    let owner = Owner::find_owner_or_last_writer(object);
    let setting = describe_setting(owner.as_ref());
    let owner_description = owner.map_or_else(|| "its owner".to_owned(), |owner| format!("its owner, {owner},"));
    format!("{owner_description} {action}; set the tolerations in {setting} instead")
}

pub fn describe_setting(owner: Option<&Owner>) -> String {
    match owner {
        Some(Owner::HelmRelease(_) | Owner::FluxHelmRelease(..)) => "the release's values".to_owned(),
        Some(Owner::ArgoCdApplication(_)) => "the application's source".to_owned(),
        Some(Owner::FluxKustomization(_)) => "the Kustomization's source".to_owned(),
        Some(owner @ Owner::Object(_)) => format!("the setting of {owner} (a field, env or key)"),
        Some(Owner::AddonManager | Owner::FieldManager(_)) | None => {
            "the owner's own setting (a field, env or key)".to_owned()
        }
    }
}

/// Under a policy, Argo CD reports a difference if the source has a toleration list.
pub fn format_argo_cd_hint(application_name: &str) -> String {
    format!(
        "to keep the Argo CD application {application_name} Synced under the policy, give it the annotation \
         argocd.argoproj.io/compare-options=ServerSideDiff=true"
    )
}
