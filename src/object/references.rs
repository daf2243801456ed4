//! The objects that a pod spec references by name in the pod's namespace.

use serde_json::Value;

use super::{Json, ObjectId, pod};

const REFERENCEABLE_KINDS: [&str; 4] = ["ConfigMap", "Secret", "PersistentVolumeClaim", "ServiceAccount"];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodSpecReference {
    pub kind: &'static str,
    pub name: String,
    /// Whether the pod cannot start without the object.
    pub is_required: bool,
}

impl PodSpecReference {
    /// The namespace of `id` is not compared.
    pub fn matches_id(&self, id: &ObjectId) -> bool {
        id.is_kind("", self.kind) && id.name == self.name
    }
}

pub fn is_referenceable_by_pod(id: &ObjectId) -> bool {
    id.group.is_empty() && REFERENCEABLE_KINDS.contains(&id.kind.as_str())
}

pub fn list_references(spec: &Value) -> Vec<PodSpecReference> {
    let service_account = pod::get_service_account(spec).unwrap_or("default").to_owned();
    let mut references = vec![PodSpecReference { kind: "ServiceAccount", name: service_account, is_required: true }];
    collect_references(spec, &mut references);
    references
}

/// Matches field names by pattern, because each volume type has its own field for a Secret, such as
/// `nodePublishSecretRef`.
fn collect_references(value: &Value, references: &mut Vec<PodSpecReference>) {
    for item in value.as_items() {
        collect_references(item, references);
    }
    for (key, field) in value.iter_fields() {
        let mut add_reference = |kind, name: &Value, is_required| {
            if let Some(name) = name.as_str() {
                references.push(PodSpecReference { kind, name: name.to_owned(), is_required });
            }
        };
        match key.as_str() {
            // The keys of these maps are chosen by the user.
            "nodeSelector" | "matchLabels" | "labels" | "annotations" | "volumeAttributes" | "options" => continue,
            "claimName" => add_reference("PersistentVolumeClaim", field, true),
            "secretName" => add_reference("Secret", field, value["optional"] != true),
            "imagePullSecrets" => {
                for item in field.as_items() {
                    add_reference("Secret", &item["name"], false);
                }
            }
            _ if key.starts_with("configMap") => add_reference("ConfigMap", &field["name"], field["optional"] != true),
            _ if key.starts_with("secret") || key.contains("Secret") => {
                add_reference("Secret", &field["name"], field["optional"] != true);
            }
            _ => {}
        }
        collect_references(field, references);
    }
}

/// Lists the ConfigMaps and Secrets that `workload` references. Empty unless `workload` has rollouts.
pub fn list_config_references(workload: &Value) -> Vec<PodSpecReference> {
    if !pod::has_rollouts(&ObjectId::from_object(workload)) {
        return Vec::new();
    }
    let mut references = list_references(pod::get_spec(workload));
    references.retain(|reference| matches!(reference.kind, "ConfigMap" | "Secret"));
    references.shrink_to_fit();
    references
}
