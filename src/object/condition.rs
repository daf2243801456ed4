//! An entry of `status.conditions`.

use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    r#type: String,
    status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn is_true(&self, condition_type: &str) -> bool {
        self.r#type == condition_type && self.status == "True"
    }
}

/// Whether the API server serves the kind that `crd` defines.
pub fn is_crd_established(crd: &Value) -> bool {
    let conditions = Vec::<Condition>::deserialize(&crd["status"]["conditions"]).unwrap_or_default();
    conditions.iter().any(|condition| condition.is_true("Established"))
}
