//! Helm hooks: objects that Helm creates at a lifecycle event of a release, and does not manage as part of the release.

use serde_json::Value;

use super::compact::CompactManifest;
use crate::{
    error::{InputError, reject},
    object::Json,
};

pub const HOOK_ANNOTATION: &str = "helm.sh/hook";

/// The comma-separated lifecycle events in an object's `helm.sh/hook` annotation.
#[derive(Debug, Clone, Copy)]
pub struct Hook<'a>(pub &'a str);

impl<'a> Hook<'a> {
    /// Returns `None` for Helm 2's `crd-install` hook, because those CRDs are part of the release.
    pub fn from_object(object: &'a Value) -> Option<Self> {
        object
            .get_annotation(HOOK_ANNOTATION)
            .map(str::trim)
            .filter(|events| !["", "crd-install"].contains(events))
            .map(Self)
    }

    /// Returns false for test, rollback and delete hooks.
    pub fn runs_at_install_or_upgrade(self) -> bool {
        let events = ["pre-install", "post-install", "pre-upgrade", "post-upgrade"];
        self.0
            .split(',')
            .any(|event| events.iter().any(|install_event| event.trim().eq_ignore_ascii_case(install_event)))
    }
}

pub fn reject_inapplicable_hooks(manifests: &[CompactManifest]) -> Result<(), InputError> {
    for manifest in manifests {
        if let Some(Hook(events)) =
            Hook::from_object(&manifest.outline.to_value()).filter(|hook| !hook.runs_at_install_or_upgrade())
        {
            reject!(
                "{}: the object is a Helm {events} hook, and applying it would run it now; \
                 remove it, or render the chart with helm template --no-hooks",
                manifest.format_location()
            );
        }
    }
    Ok(())
}
