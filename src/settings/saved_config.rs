//! The config resource and the settings Secret in a file, for rendering without a cluster.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::Value;

use super::{
    config_kind::{CONFIG_NAME, CONFIG_VERSION, ConfigKind, TOLERATION_ENUMS},
    config_spec::ConfigSpec,
};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::{self, SourceFile},
    object::{Json, ObjectId},
    toleration::Toleration,
    values::ChartSettings,
};

#[derive(Debug, Default)]
pub struct SavedConfig {
    pub namespace: Option<String>,
    pub spec: ConfigSpec,
    pub secret_values: BTreeMap<String, Vec<u8>>,
}

impl SavedConfig {
    /// Rejects every object that the sidecar would not read. If `config_kind` is `None`, any kind is accepted.
    pub fn from_file(
        file: SourceFile,
        config_kind: Option<&ConfigKind>,
        chart_settings: &ChartSettings,
    ) -> Result<Self, InputError> {
        let file_name = file.name.clone();
        let (secrets, resources): (Vec<_>, Vec<_>) = manifest::parse_objects(&[file])?
            .into_iter()
            .partition(|(_, object)| ObjectId::from_object(object).is_secret());
        for (origin, resource) in &resources {
            validate_resource(resource, config_kind).with_location(origin)?;
        }
        let [(origin, resource)] = &resources[..] else {
            reject!("{file_name}: expected one config resource, found {}", resources.len());
        };
        let mut config = Self {
            namespace: resource.get_namespace().map(str::to_owned),
            spec: ConfigSpec::from_resource(resource).with_location(origin)?,
            secret_values: BTreeMap::new(),
        };
        validate_tolerations(&config.spec).with_location(origin)?;
        match &secrets[..] {
            [] => {}
            [(origin, secret)] => {
                validate_secret(secret, config.namespace.as_deref(), chart_settings).with_location(origin)?;
                config.secret_values = decode_secret(secret).with_location(origin)?;
            }
            _ => reject!("{file_name}: expected at most one Secret, found {}", secrets.len()),
        }
        Ok(config)
    }
}

fn validate_resource(resource: &Value, config_kind: Option<&ConfigKind>) -> Result<(), InputError> {
    let (api_version, kind) = (resource.get_api_version(), resource.get_kind());
    if let Some(expected) = config_kind.map(ConfigKind::to_resource) {
        if api_version != expected.api_version || kind != expected.kind {
            reject!(
                "expected the kind {} of {}, found {kind:?} of {api_version:?}",
                expected.kind,
                expected.api_version
            );
        }
    } else if kind.is_empty() || !api_version.ends_with(&format!("/{CONFIG_VERSION}")) {
        reject!("expected a config resource of the version {CONFIG_VERSION}, found {kind:?} of {api_version:?}");
    }
    if resource.get_name() != CONFIG_NAME {
        reject!("the {kind} is named {:?}, but the sidecar reads only the name {CONFIG_NAME}", resource.get_name());
    }
    Ok(())
}

/// On a cluster, the CRD's schema rejects these values before the sidecar reads them.
fn validate_tolerations(spec: &ConfigSpec) -> Result<(), InputError> {
    for (index, toleration) in spec.tolerations.iter().map(Toleration::to_value).enumerate() {
        for (field, choices) in TOLERATION_ENUMS {
            if !choices.contains(&toleration[field].as_text()) {
                reject!("spec.tolerations[{index}].{field} is {}; expected one of {choices:?}", toleration[field]);
            }
        }
    }
    Ok(())
}

fn validate_secret(secret: &Value, namespace: Option<&str>, chart_settings: &ChartSettings) -> Result<(), InputError> {
    let Some(expected_name) = chart_settings.get_secret_name() else {
        reject!("this release reads no setting from a Secret; remove the Secret");
    };
    if secret.get_name() != expected_name {
        reject!("the Secret is named {:?}, but the sidecar reads only the name {expected_name}", secret.get_name());
    }
    if let (Some(actual), Some(expected)) = (secret.get_namespace(), namespace)
        && actual != expected
    {
        reject!("the Secret is in the namespace {actual}, but the config resource is in {expected}");
    }
    Ok(())
}

/// As in the API server, `stringData` overrides `data`. No error contains a value.
fn decode_secret(secret: &Value) -> Result<BTreeMap<String, Vec<u8>>, InputError> {
    let mut values = BTreeMap::new();
    for field in ["data", "stringData"] {
        if !secret[field].is_null() && !secret[field].is_object() {
            reject!("{field} must be a mapping");
        }
        for (key, value) in secret[field].iter_fields() {
            if !value.is_string() && !value.is_null() {
                reject!("{field}.{key} must be a string; put it in quotes");
            }
            let bytes = if field == "data" {
                let encoded = value.as_text().replace(['\r', '\n'], "");
                BASE64.decode(encoded).map_err(|_| InputError(format!("data.{key} is not base64")))?
            } else {
                value.as_text().into()
            };
            values.insert(key.clone(), bytes);
        }
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_config(secret_fields: &str) -> Result<SavedConfig, InputError> {
        let text = format!(
            "{{apiVersion: example.com/v1alpha1, kind: Agent, metadata: {{name: default, namespace: a}}}}\n---\n\
             {{apiVersion: v1, kind: Secret, {secret_fields}}}"
        );
        let settings = json!({"secretName": "s", "settings": [{"path": ["token"], "secret": true}]});
        let file = SourceFile { name: "f".to_owned(), bytes: text.into_bytes() };
        SavedConfig::from_file(file, None, &serde_json::from_value(settings).unwrap())
    }

    #[test]
    fn string_data_overrides_data() {
        let config = parse_config("metadata: {name: s}, data: {a: eA==, token: eA==}, stringData: {token: z}").unwrap();
        assert_eq!(config.secret_values, [("a".to_owned(), b"x".to_vec()), ("token".to_owned(), b"z".to_vec())].into());
    }

    #[test]
    fn secret_that_the_sidecar_would_not_read_is_rejected() {
        for (fields, expected) in [
            ("metadata: {name: other}", "reads only the name s"),
            ("metadata: {name: s, namespace: b}", "is in the namespace b"),
            ("metadata: {name: s}, data: {token: plain-text}", "data.token is not base64"),
            ("metadata: {name: s}, stringData: {token: 1}", "stringData.token must be a string"),
        ] {
            let error = parse_config(fields).unwrap_err();
            assert!(error.0.contains(expected), "{error}");
        }
    }
}
