//! The fields that this module reads from a Deployment, a pod spec and a Subscription.
//!
//! A field that can be absent is an `Option`, because a hand-written file may also set it to null.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use crate::error::InputError;

/// Returns `T::default()` if `value` is null.
pub fn deserialize_or_default<'a, T: Deserialize<'a> + Default>(value: &'a Value) -> Result<T, InputError> {
    Option::<T>::deserialize(value).map(Option::unwrap_or_default).map_err(InputError::new)
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub struct DeploymentMetadata {
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub uid: Option<String>,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<IgnoredAny>,
    pub generation: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a mapping")]
pub struct PodSpec {
    pub containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a container")]
pub struct Container {
    pub name: Option<String>,
    /// Untyped, because the entries are copied to workloads.
    pub env: Option<Vec<Value>>,
    pub env_from: Option<Vec<IgnoredAny>>,
}

/// Deserialized only for the sidecar container.
#[derive(Default, Deserialize)]
pub struct ContainerCommand {
    pub command: Option<Vec<String>>,
    pub args: Option<Vec<String>>,
}

/// The JSON in the annotation `operatorframework.io/properties`.
#[derive(Deserialize)]
pub struct BundleProperties {
    pub properties: Vec<BundleProperty>,
}

#[derive(Deserialize)]
#[serde(tag = "type")]
pub enum BundleProperty {
    #[serde(rename = "olm.package")]
    Package { value: PackageProperty },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PackageProperty {
    pub package_name: String,
}

/// The fields that identify what a Subscription installed.
#[derive(Default, Deserialize)]
pub struct Subscription {
    pub spec: Option<SubscriptionSpec>,
    pub status: Option<SubscriptionStatus>,
}

#[derive(Deserialize)]
pub struct SubscriptionSpec {
    #[serde(rename = "name")]
    pub package: Option<String>,
}

#[derive(Deserialize)]
pub struct SubscriptionStatus {
    #[serde(rename = "installedCSV")]
    pub installed_csv: Option<String>,
    #[serde(rename = "currentCSV")]
    pub current_csv: Option<String>,
}
