//! The fields of a CRD that `package` and `check` read.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    error::{ErrorLocation, InputError},
    object::Json,
};

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "a mapping")]
pub struct CrdSpec {
    pub group: String,
    pub names: CrdNames,
    /// This field exists only in `apiextensions.k8s.io/v1beta1`.
    pub version: Option<String>,
    versions: Option<Vec<CrdVersion>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "a mapping with the kind")]
pub struct CrdNames {
    pub kind: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "a version with a name")]
pub struct CrdVersion {
    pub name: String,
    served: Option<bool>,
    schema: Option<CrdValidation>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "a mapping with openAPIV3Schema")]
struct CrdValidation {
    #[serde(rename = "openAPIV3Schema")]
    open_api_schema: Value,
}

impl CrdSpec {
    pub fn from_crd(crd: &Value) -> Result<Self, InputError> {
        let spec = Option::<Self>::deserialize(&crd["spec"]);
        spec.map(Option::unwrap_or_default).with_location(format!("the spec of the CRD {}", crd.get_name()))
    }

    pub fn iter_served_versions(&self) -> impl Iterator<Item = &CrdVersion> {
        self.versions.iter().flatten().filter(|version| version.served != Some(false))
    }
}

impl CrdVersion {
    /// Returns `schema.openAPIV3Schema`, or `Value::Null` if the version has no schema.
    pub fn get_schema(&self) -> &Value {
        self.schema.as_ref().map_or(&Value::Null, |schema| &schema.open_api_schema)
    }
}
