//! A lazily parsed object from a list or a watch. Only the name, namespace and `resourceVersion` are parsed eagerly.
//!
//! Most watch events result from this sidecar's own writes, and `status` reads only a few fields of each pod.

use std::{borrow::Cow, fmt, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::{Value, value::RawValue};

use crate::object::{Json, kinds::Resource};

#[derive(Clone)]
pub struct RawObject {
    /// Only `name`, `namespace` and `resource_version` are set.
    meta: Box<ObjectMeta>,
    json: Arc<RawValue>,
}

impl RawObject {
    pub fn name(&self) -> &str {
        self.meta.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.meta.namespace.as_deref().unwrap_or_default()
    }

    pub fn get_resource_version(&self) -> &str {
        self.meta.resource_version.as_deref().unwrap_or_default()
    }

    /// Whether the raw JSON contains `text`. Callers use this as a filter to avoid parsing irrelevant objects.
    pub fn contains_text(&self, text: &str) -> bool {
        self.json.get().contains(text)
    }

    pub fn json(&self) -> &str {
        self.json.get()
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.json.get()).ok()
    }

    pub fn to_value(&self, resource: &Resource) -> Option<Value> {
        let mut object: Value = self.parse()?;
        // List items of a built-in kind have no `apiVersion` and `kind`.
        object.set_path(&["apiVersion"], resource.api_version.as_str());
        object.set_path(&["kind"], resource.kind.as_str());
        Some(object)
    }
}

impl fmt::Debug for RawObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct RawObjectHeader {
            metadata: RawObjectMetadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct RawObjectMetadata {
            name: Option<String>,
            namespace: Option<String>,
            resource_version: Option<String>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let RawObjectHeader { metadata: RawObjectMetadata { name, namespace, resource_version } } =
            serde_json::from_str(json.get()).map_err(D::Error::custom)?;
        Ok(Self {
            meta: Box::new(ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() }),
            json: json.into(),
        })
    }
}

impl kube::Resource for RawObject {
    type DynamicType = Resource;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(resource: &Resource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &Resource) -> Cow<'_, str> {
        resource.get_group().into()
    }

    fn version(resource: &Resource) -> Cow<'_, str> {
        resource.api_version.rsplit('/').next().unwrap_or_default().into()
    }

    fn plural(resource: &Resource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
