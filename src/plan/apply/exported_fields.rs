//! Strips the fields that the API server and built-in controllers set, and that `kubectl get` includes in an export.
//! Applying such a field would be rejected, or would conflict with the controller that maintains it.

use serde_json::Value;

use crate::object::{Json, ObjectId, keys};

const SERVER_METADATA_FIELDS: [&str; 8] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

/// Key prefixes of annotations that only controllers and tools write.
const SERVER_ANNOTATION_PREFIXES: [&str; 9] = [
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    keys::LAST_APPLIED_ANNOTATION,
    "batch.kubernetes.io/job-tracking",
    "pv.kubernetes.io/b",
    "openshift.io/internal-registry-pull-secret-ref",
    "service.alpha.openshift.io/serving-cert-signed-by",
    "service.beta.openshift.io/serving-cert-signed-by",
    "security.openshift.io/validated-scc-subject-type",
];

/// Key prefixes of annotations that a manifest may set intentionally. They are removed only from an exported object.
const EXPORTED_ANNOTATION_PREFIXES: [&str; 6] = [
    "openshift.io/sa.scc.",
    "openshift.io/scc",
    "security.openshift.io/MinimallySufficientPodSecurityStandard",
    "volume.kubernetes.io/",
    "volume.beta.kubernetes.io/storage-provisioner",
    "kubernetes.io/service-account.uid",
];

pub fn strip_server_fields(object: &mut Value) {
    let is_exported =
        ["uid", "resourceVersion", "creationTimestamp"].iter().any(|field| !object.get_metadata(field).is_null());
    if object.get_annotation("pv.kubernetes.io/bound-by-controller").is_some() {
        object.remove_path(&["spec", "volumeName"]);
        object.remove_path(&["spec", "claimRef"]);
    }
    if is_exported {
        remove_annotations(object, &EXPORTED_ANNOTATION_PREFIXES);
        strip_assigned_fields(object);
    }
    remove_annotations(object, &SERVER_ANNOTATION_PREFIXES);
    for field in SERVER_METADATA_FIELDS {
        object.remove_path(&["metadata", field]);
    }
}

fn remove_annotations(object: &mut Value, prefixes: &[&str]) {
    if let Some(annotations) = object.get_path_mut(&["metadata", "annotations"]).and_then(Value::as_object_mut) {
        annotations.retain(|key, _| !prefixes.iter().any(|prefix| key.starts_with(prefix)));
    }
}

fn remove_items(object: &mut Value, path: &[&str], is_generated: impl Fn(&Value) -> bool) {
    if let Some(items) = object.get_path_mut(path).and_then(Value::as_array_mut)
        && items.iter().any(&is_generated)
    {
        items.retain(|item| !is_generated(item));
        if items.is_empty() {
            object.remove_path(path);
        }
    }
}

fn strip_assigned_fields(object: &mut Value) {
    object.remove_path(&["status"]);
    remove_items(object, &["metadata", "finalizers"], |name| name.as_text().starts_with("kubernetes.io/"));
    let id = ObjectId::from_object(object);
    let name_contains = |substring: &'static str| move |item: &Value| item["name"].as_text().contains(substring);
    match (id.group.as_str(), id.kind.as_str()) {
        ("", "Service") if object["spec"]["clusterIP"] != "None" => {
            for field in ["clusterIP", "clusterIPs", "healthCheckNodePort"] {
                object.remove_path(&["spec", field]);
            }
        }
        ("", "ServiceAccount") => {
            remove_items(object, &["secrets"], name_contains("-token-"));
            remove_items(object, &["secrets"], name_contains("-dockercfg-"));
            remove_items(object, &["imagePullSecrets"], name_contains("-dockercfg-"));
        }
        ("", "Secret") if object["type"] == "kubernetes.io/service-account-token" => {
            object.remove_path(&["data"]);
        }
        ("", "Pod") => {
            object.remove_path(&["spec", "nodeName"]);
        }
        ("batch", "Job") if object["spec"]["manualSelector"] != true => {
            object.remove_path(&["spec", "selector"]);
            for label in ["controller-uid", "batch.kubernetes.io/controller-uid"] {
                object.remove_path(&["metadata", "labels", label]);
                object.remove_path(&["spec", "template", "metadata", "labels", label]);
            }
        }
        _ => {}
    }
}
