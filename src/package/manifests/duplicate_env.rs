//! Handles duplicate `env` names in a container. Helm installs such a workload, but server-side apply, which the
//! sidecar uses, rejects it.

use crate::{
    error::InputError,
    object::{Json, ObjectId, pod},
    package::{
        builder::BundleBuilder,
        findings::{FindingId, Findings},
        packaged_sidecar::{BundleContents, PackagedSidecar},
    },
};

/// Removes the `env` entries that [`pod::remove_overridden_env`] selects.
#[allow(clippy::unnecessary_wraps, reason = "the signature must match `PackagingStep`")]
pub fn remove_overridden_entries(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let mut notes = Vec::new();
    for workload in builder.iter_objects_mut() {
        let id = ObjectId::from_object(workload);
        for name in pod::remove_overridden_env(workload) {
            notes.push(format!("removed the overridden duplicate of the env entry {name} in {id}"));
        }
    }
    builder.notes.extend(notes);
    Ok(())
}

pub fn check_duplicate_entries(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    for workload in &contents.objects {
        for container in pod::iter_containers(pod::get_spec(workload)) {
            if let Some(index) = pod::find_overridden_env_index(container) {
                let message = format!(
                    "the API server would reject {} {}: a container has duplicate env entries named {}",
                    workload.get_kind(),
                    workload.get_name(),
                    container["env"][index]["name"].as_text()
                );
                let fix = "remove the duplicate entry, and run package again";
                findings.add_finding(FindingId::DuplicateEnv, sidecar.config_map.0, message, fix);
            }
        }
    }
}
