//! Accessors for the pod template and pod spec of a workload.

use serde_json::Value;

use super::{Json, ObjectId};

/// Returns the path to the pod's `metadata` and `spec` in a workload, or `None` if `id` is not a workload.
pub fn get_template_path(id: &ObjectId) -> Option<&'static [&'static str]> {
    match (id.group.as_str(), id.kind.as_str()) {
        ("apps", "DaemonSet" | "Deployment" | "StatefulSet" | "ReplicaSet") | ("batch", "Job") => {
            Some(&["spec", "template"])
        }
        ("batch", "CronJob") => Some(&["spec", "jobTemplate", "spec", "template"]),
        ("", "Pod") => Some(&[]),
        _ => None,
    }
}

pub fn get_template(workload: &Value) -> &Value {
    get_template_path(&ObjectId::from_object(workload)).map_or(&Value::Null, |path| workload.get_path(path))
}

pub fn get_spec(workload: &Value) -> &Value {
    &get_template(workload)["spec"]
}

pub fn get_spec_mut(workload: &mut Value) -> Option<&mut Value> {
    let path = get_template_path(&ObjectId::from_object(workload))?;
    workload.get_path_mut(path)?.get_mut("spec")
}

/// Returns the `serviceAccountName` of the pod `spec`, or else the deprecated `serviceAccount`.
pub fn get_service_account(spec: &Value) -> Option<&str> {
    [&spec["serviceAccountName"], &spec["serviceAccount"]].into_iter().map(Json::as_text).find(|name| !name.is_empty())
}

/// The label with the template generation of a DaemonSet's pod. No other pod has this label.
pub const TEMPLATE_GENERATION_LABEL: &str = "pod-template-generation";
/// The label with the hash of the ControllerRevision from which a pod was created.
pub const REVISION_HASH_LABEL: &str = "controller-revision-hash";

pub const CONTAINER_LIST_FIELDS: [&str; 2] = ["containers", "initContainers"];

/// Iterates over the containers of the pod `spec`, and then its init containers.
pub fn iter_containers(spec: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LIST_FIELDS.iter().flat_map(|list| spec[list].as_items())
}

/// Whether the controller of `id` replaces running pods when the pod template changes.
pub fn has_rollouts(id: &ObjectId) -> bool {
    id.group == "apps" && get_template_path(id).is_some()
}

/// Returns the index of the first `env` entry in `container` that a later entry with the same name overrides.
pub fn find_overridden_env_index(container: &Value) -> Option<usize> {
    let env = container["env"].as_items();
    let is_overridden = |index: &usize| env[index + 1..].iter().any(|entry| entry["name"] == env[*index]["name"]);
    (0..env.len()).filter(|index| env[*index].is_object()).find(is_overridden)
}

/// Removes overridden `env` entries and returns their names. The kubelet uses the last entry with a given name, but
/// server-side apply rejects duplicates. An overridden entry is retained if any value references `$(NAME)`, because
/// removing the entry could change that value.
pub fn remove_overridden_env(workload: &mut Value) -> Vec<String> {
    let mut removed_names = Vec::new();
    let Some(spec) = get_spec_mut(workload) else { return removed_names };
    for list in CONTAINER_LIST_FIELDS {
        for container in spec.get_mut(list).into_iter().flat_map(Json::as_items_mut) {
            while let Some(index) = find_overridden_env_index(container)
                && let Some(env) = container["env"].as_array_mut()
            {
                let name = env[index]["name"].as_text().to_owned();
                if env.iter().any(|entry| entry["value"].as_text().contains(&format!("$({name})"))) {
                    break;
                }
                env.remove(index);
                removed_names.push(name);
            }
        }
    }
    removed_names
}
