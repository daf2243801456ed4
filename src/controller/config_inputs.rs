//! The observed state of the config resource and the settings Secret.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::Value;

use crate::{
    cluster::watch::WatchEvent,
    object::{Json, ObjectId, kinds::Resource},
    plan::{record::spec::RecordedSpec, rendered::CustomerConfig},
    settings::config_kind::{CONFIG_NAME, ConfigKind},
    values::ChartSettings,
};

/// An object that is watched by name.
#[derive(Debug, Default)]
pub struct WatchedObject {
    /// `None` until the first list has returned, and null if the object does not exist.
    object: Option<Value>,
    /// Set from a failure until both the list and the watch have succeeded.
    watch_error: Option<String>,
}

impl WatchedObject {
    /// `object` is the object that `event` describes. Returns whether anything but its metadata or status has changed.
    pub fn handle_event(&mut self, event: &WatchEvent, object: Option<Value>) -> bool {
        match (event, object) {
            (WatchEvent::Failed(error), _) if !error.is_expired() => {
                self.watch_error.replace(error.to_string()) != self.watch_error
            }
            (WatchEvent::Recovered, _) => self.watch_error.take().is_some(),
            (_, Some(object)) => self.set_object(object),
            (_, None) => false,
        }
    }

    pub fn set_object(&mut self, object: Value) -> bool {
        let has_changed = self.object.as_ref().is_none_or(|previous| {
            previous.is_null() != object.is_null() || ["spec", "data"].iter().any(|key| previous[key] != object[key])
        });
        self.object = Some(object);
        has_changed
    }

    /// The error is the reason why the object is unknown.
    fn get_object(&self) -> Result<&Value, &str> {
        match &self.watch_error {
            Some(error) => Err(error),
            None => self.object.as_ref().ok_or("it has not been listed yet"),
        }
    }

    pub fn get_present_object(&self) -> Option<&Value> {
        self.get_object().ok().filter(|object| object.is_object())
    }

    pub fn is_absent(&self) -> bool {
        self.get_object().is_ok_and(Value::is_null)
    }
}

/// Whether this installation has ever applied a value from the settings Secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SecretUsage {
    Unknown,
    Unused,
    Used,
}

#[derive(Debug)]
pub struct ConfigInputs {
    pub kind: ConfigKind,
    pub resource_type: Resource,
    pub id: ObjectId,
    pub resource: WatchedObject,
    /// The last `spec` that was observed or recovered. It remains set while the resource is absent or unreadable.
    pub last_spec: Option<RecordedSpec>,
    /// The reason why the last attempt to recover `last_spec` failed.
    pub recovery_error: Option<String>,
    pub has_creation_failed: bool,
    pub secret: WatchedObject,
    pub secret_usage: SecretUsage,
}

impl ConfigInputs {
    pub fn new(kind: ConfigKind, namespace: &str) -> Self {
        let resource_type = kind.to_resource();
        Self {
            id: resource_type.build_id(namespace, CONFIG_NAME),
            kind,
            resource_type,
            resource: WatchedObject::default(),
            last_spec: None,
            recovery_error: None,
            has_creation_failed: false,
            secret: WatchedObject::default(),
            secret_usage: SecretUsage::Unknown,
        }
    }

    pub fn needs_recovery(&self) -> bool {
        self.resource.is_absent() && self.last_spec.is_none()
    }

    pub fn is_first_recovery_pending(&self) -> bool {
        self.needs_recovery() && self.recovery_error.is_none()
    }

    /// Returns the input for rendering. The error is the reason why it is unknown, with the remediation.
    pub fn resolve_config(&self, chart_settings: &ChartSettings) -> Result<CustomerConfig, String> {
        let id = &self.id;
        let resource = self.resource.get_object().map_err(|error| format!("{id} cannot be read: {error}"))?;
        let spec = match &self.last_spec {
            _ if resource.is_object() => resource["spec"].clone(),
            Some(last_spec) => last_spec.to_value(),
            None => {
                return Err(format!(
                    "{id} does not exist, and {}; create it again with the apiVersion {} and the intended spec",
                    self.recovery_error.as_deref().unwrap_or("its last spec is unknown"),
                    self.resource_type.api_version
                ));
            }
        };
        let Some(name) = chart_settings.get_secret_name() else {
            return Ok(CustomerConfig::Known { spec, secret_values: BTreeMap::new() });
        };
        let secret = self.secret.get_object().map_err(|error| format!("the Secret {name} cannot be read: {error}"))?;
        match self.secret_usage {
            SecretUsage::Used if secret.is_null() => Err(format!(
                "the Secret {name} does not exist, but values from it were applied; restore it, or create it empty to remove those values"
            )),
            SecretUsage::Unknown if secret.is_null() => Err(format!(
                "the Secret {name} does not exist, and the record or a workload cannot be read to check whether it was used"
            )),
            _ => Ok(CustomerConfig::Known { spec, secret_values: decode_secret_data(secret) }),
        }
    }

    pub fn has_secret_values(&self) -> bool {
        self.secret.get_present_object().is_some_and(|secret| secret["data"].iter_fields().next().is_some())
    }
}

fn decode_secret_data(secret: &Value) -> BTreeMap<String, Vec<u8>> {
    let entries = secret["data"].iter_fields();
    entries.map(|(key, value)| (key.clone(), BASE64.decode(value.as_text()).unwrap_or_default())).collect()
}
