//! Normalizes a rendered object so that a server-side apply has the effect that the manifest specifies.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::Value;

use super::{data_keys, exported_fields, shared_fields};
use crate::object::{
    Json, JsonText, ObjectId, compute_hash, compute_short_digest, keys, pod,
    references::{PodSpecReference, list_config_references},
};

/// The body of an apply, without the sidecar's managed label, claim and ownerReferences.
#[derive(Debug, PartialEq)]
pub struct DesiredContent {
    pub hash: u64,
    json: JsonText,
    /// Set only for a replaceable Job or Pod. See [`keys::CONTENT_DIGEST_ANNOTATION`].
    pub digest: Option<String>,
    /// See [`keys::TEMPLATE_DIGEST_ANNOTATION`].
    pub template_digest: Option<String>,
    pub config_references: Vec<PodSpecReference>,
    pub sets_replicas: bool,
    pub has_placeholder: bool,
}

impl DesiredContent {
    pub fn new(object: Value, is_replaceable: bool) -> Self {
        let object = normalize_object(object, is_replaceable);
        let json = JsonText::from_value(&object);
        Self {
            hash: compute_hash(json.as_str()),
            json,
            digest: object.get_annotation(keys::CONTENT_DIGEST_ANNOTATION).map(str::to_owned),
            template_digest: object.get_annotation(keys::TEMPLATE_DIGEST_ANNOTATION).map(str::to_owned),
            config_references: list_config_references(&object),
            sets_replicas: !object["spec"]["replicas"].is_null(),
            has_placeholder: shared_fields::has_placeholder(&object) || data_keys::has_empty_value(&object),
        }
    }

    pub fn to_value(&self) -> Value {
        self.json.to_value()
    }
}

fn normalize_object(mut object: Value, is_replaceable: bool) -> Value {
    let id = ObjectId::from_object(&object);
    // The request URL contains the namespace, and a cluster-scoped object must not have one.
    object.remove_path(&["metadata", "namespace"]);
    exported_fields::strip_server_fields(&mut object);
    shared_fields::remove_known_placeholders(&mut object);
    if let Some(spec) = pod::get_spec_mut(&mut object) {
        // The API server copies `serviceAccountName` into the deprecated `serviceAccount`. Unless the sidecar owns both
        // fields, a later manifest without `serviceAccountName` would retain the previous ServiceAccount.
        if let Some(service_account) = spec["serviceAccountName"].as_str()
            && spec.get("serviceAccount").is_none()
        {
            spec.set_path(&["serviceAccount"], service_account.to_owned());
        }
    }
    if pod::has_rollouts(&id) {
        let spec = &object["spec"];
        let digest = compute_short_digest(format!("{}{}", spec["template"], spec["updateStrategy"]));
        object.set_annotation(keys::TEMPLATE_DIGEST_ANNOTATION, &digest);
    }
    if id.is_secret() {
        encode_string_data(&mut object);
    }
    if id.is_kind("batch", "Job") {
        // A finished Job must not be deleted: the sidecar would create and run it again after its next restart.
        object.remove_path(&["spec", "ttlSecondsAfterFinished"]);
    }
    if id.is_job_or_pod() && is_replaceable {
        // Admission plugins mutate a Pod, so applying even an unchanged manifest would be rejected and cause a
        // replacement. The digest is compared instead.
        let digest = compute_short_digest(object.to_string());
        object.set_annotation(keys::CONTENT_DIGEST_ANNOTATION, &digest);
    }
    object
}

/// Converts `stringData` to `data`, as the API server does. The sidecar would otherwise own a field that is not
/// stored, and detect no drift.
fn encode_string_data(secret: &mut Value) {
    if secret["stringData"].is_object()
        && secret["stringData"].iter_fields().all(|(_, value)| value.is_string() || value.is_null())
    {
        for (key, value) in secret.remove_path(&["stringData"]).unwrap_or_default().iter_fields() {
            secret.set_path(&["data", key], BASE64.encode(value.as_text()));
        }
    }
}
