//! Sets a pod template's checksum annotations, so that the pods restart when their rendered configuration changes.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Value, json};

use crate::object::{Json, ObjectId, compute_sha256, pod, references::list_config_references};

/// The digest of the data of each ConfigMap and Secret.
#[derive(Debug, Default)]
pub struct DataDigests(BTreeMap<ObjectId, String>);

impl DataDigests {
    pub fn add_object(&mut self, object: &Value) {
        let mut entries = BTreeMap::new();
        for (key, value) in object["data"].iter_fields().chain(object["binaryData"].iter_fields()) {
            entries.insert(key, value.as_text().to_owned());
        }
        for (key, value) in object["stringData"].iter_fields() {
            entries.insert(key, BASE64.encode(value.as_text()));
        }
        self.0.insert(ObjectId::from_object(object), compute_sha256(json!(entries).to_string()));
    }

    /// Combines the digests of the objects that `workload` references. If it references none, the workload presumably
    /// reads its configuration through the API, so all digests are combined.
    fn compute_checksum(&self, workload: &Value) -> String {
        let references = list_config_references(workload);
        let is_referenced = |id: &ObjectId| references.iter().any(|reference| reference.matches_id(id));
        let has_reference = self.0.keys().any(is_referenced);
        let digests = self.0.iter().filter(|(id, _)| is_referenced(id) || !has_reference);
        compute_sha256(digests.map(|(_, digest)| digest.as_str()).collect::<String>())
    }
}

#[derive(Debug, Default)]
pub struct ChecksumInputs {
    pub current: DataDigests,
    /// The data as rendered with the default of each setting, and with no value for any declared variable.
    pub baseline: DataDigests,
}

impl ChecksumInputs {
    /// The manifest's own value is the chart's checksum of the baseline data. It is retained while the data is the
    /// same, so that a release that only exposes a setting restarts no pod.
    pub fn set_checksums(&self, workload: &mut Value, annotation_keys: &[String]) {
        let checksum = self.current.compute_checksum(workload);
        let is_baseline = checksum == self.baseline.compute_checksum(workload);
        let Some(template_path) = pod::get_template_path(&ObjectId::from_object(workload)) else { return };
        let Some(template) = workload.get_path_mut(template_path) else { return };
        for key in annotation_keys {
            if template.get_annotation(key).is_some_and(|value| value.is_empty() || !is_baseline) {
                template.set_annotation(key, &checksum);
            }
        }
    }
}
