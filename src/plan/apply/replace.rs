//! Rules for deleting and recreating an object when an immutable field changes.

use serde_json::Value;

use super::content::DesiredContent;
use crate::{
    object::{Json, ObjectId, keys},
    plan::DesiredObject,
};

/// Returns the reason why `desired` must not be replaced, or `None` if it may be replaced after a successful dry run.
pub fn find_skip_reason(desired: &DesiredObject, is_drift: bool) -> Option<String> {
    if is_drift {
        Some(
            "the object was recreated externally, and drift never causes a replacement; delete it to restore the manifest's version"
                .to_owned(),
        )
    } else if desired.id.has_dependent_data() {
        Some(format!("a {} is never replaced, so the object is unchanged", desired.id.kind))
    } else if desired.is_replaceable {
        None
    } else {
        Some(format!(
            "the object is unchanged; to delete and recreate it, annotate its manifest {}replace: \"true\"",
            keys::KEY_PREFIX
        ))
    }
}

/// Returns the path of an immutable field whose change the API server ignored instead of rejecting.
pub fn find_ignored_change(id: &ObjectId, applied: &DesiredContent, stored: &Value) -> Option<&'static str> {
    let is_headless =
        |service: &Value| service["spec"]["clusterIP"] == "None" || service["spec"]["clusterIPs"][0] == "None";
    (id.is_kind("", "Service") && is_headless(stored) && !is_headless(&applied.to_value())).then_some("spec.clusterIP")
}

/// Builds `replacement` under a probe name. If a dry-run create of the probe succeeds, the manifest is valid and only
/// the in-place update is not.
pub fn build_probe(id: &ObjectId, mut replacement: Value, live: &Value) -> (ObjectId, Value) {
    let name = format_probe_name(id);
    replacement.set_path(&["metadata", "name"], name.as_str());
    if id.is_kind("", "Service") {
        remove_allocated_fields(&mut replacement, &live["spec"]);
    }
    (ObjectId { name, ..id.clone() }, replacement)
}

/// Removes the IP addresses and node ports that are allocated in `live_spec`. They become available to the replacement,
/// but not to a probe.
fn remove_allocated_fields(service: &mut Value, live_spec: &Value) {
    for field in ["clusterIP", "clusterIPs", "healthCheckNodePort"] {
        if service["spec"][field] == live_spec[field] && live_spec["clusterIP"] != "None" {
            service.remove_path(&["spec", field]);
        }
    }
    for port in service.get_path_mut(&["spec", "ports"]).into_iter().flat_map(Json::as_items_mut) {
        if live_spec["ports"].as_items().iter().any(|live_port| live_port["nodePort"] == port["nodePort"]) {
            port.remove_path(&["nodePort"]);
        }
    }
}

pub fn format_probe_name(id: &ObjectId) -> String {
    const PROBE_SUFFIX: &str = "-probe";
    // A CronJob name is limited to 52 characters, to allow for the suffix of its Jobs. A name longer than 63
    // characters implies a kind whose limit is 253.
    let max_length = match id.name.len() {
        _ if id.is_kind("batch", "CronJob") => 52,
        0..=63 => 63,
        _ => 253,
    };
    let prefix: String = id.name.chars().take(max_length - PROBE_SUFFIX.len()).collect();
    format!("{}{PROBE_SUFFIX}", prefix.trim_end_matches(['-', '.']))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::kinds::Resource;

    #[test]
    fn replacement_requires_annotation_and_excludes_stateful_kinds_and_drift() {
        for (kind, is_replaceable, is_drift, is_skipped) in [
            ("DaemonSet", true, false, false),
            ("DaemonSet", false, false, true),
            ("DaemonSet", true, true, true),
            ("PersistentVolumeClaim", true, false, true),
            ("Namespace", true, false, true),
            ("CustomResourceDefinition", true, false, true),
        ] {
            let resource = Resource::find_builtin_by_name(kind).unwrap();
            let desired = DesiredObject {
                is_replaceable,
                ..DesiredObject::new(resource.clone(), resource.build_id("install", "x"), None)
            };
            assert_eq!(
                find_skip_reason(&desired, is_drift).is_some(),
                is_skipped,
                "{kind} {is_replaceable} {is_drift}"
            );
        }
    }
}
