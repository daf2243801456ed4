//! Chart values that customers set after the install, and their effect on the manifests. No Helm is needed at run time.

pub mod definition;
mod helm_yaml;
pub mod restriction;
pub mod slot;
pub mod variants;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::{
    definition::SettingDefinition,
    variants::{CombinationSpace, InvalidCombinations, MAX_COMBINATIONS, Variants},
};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::SourceFile,
    object::Json,
};

/// The content of the `--settings` file, which `package` generates.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChartSettings {
    /// `PACKAGE-settings`.
    #[serde(rename = "secretName")]
    pub secret_name: String,
    #[serde(rename = "settings")]
    pub definitions: Vec<SettingDefinition>,
    #[serde(rename = "invalid", skip_serializing_if = "Vec::is_empty")]
    pub invalid_combinations: Vec<InvalidCombinations>,
    #[serde(rename = "variants")]
    pub variants: Variants,
}

/// The validated value of each setting, and the combination that the values select.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ResolvedValues {
    /// `None` if there are no settings.
    pub combination: Option<usize>,
    pub values: Vec<Value>,
}

/// The values that the customer has set. They are validated when the manifests are rendered.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SuppliedValues {
    /// The config resource's `spec.values`.
    pub resource_values: Value,
    /// The decoded `data` of the settings Secret.
    pub secret_values: BTreeMap<String, Vec<u8>>,
}

impl ChartSettings {
    pub fn from_file(file: &SourceFile) -> Result<Self, InputError> {
        let settings: Self = serde_json::from_slice(&file.bytes).with_location(&file.name)?;
        if settings.to_space().count_combinations() > MAX_COMBINATIONS {
            reject!("{}: more than the limit of {MAX_COMBINATIONS} combinations", file.name);
        }
        Ok(settings)
    }

    pub fn to_space(&self) -> CombinationSpace {
        CombinationSpace(self.definitions.iter().map(|definition| definition.cases.len().max(1)).collect())
    }

    pub fn iter_valid_combinations(&self) -> impl Iterator<Item = usize> {
        let space = self.to_space();
        (0..space.count_combinations()).filter(move |combination| {
            !self.invalid_combinations.iter().any(|invalid| invalid.condition.contains(&space, *combination))
        })
    }

    /// Returns the default of each setting, which is null for a required setting.
    pub fn to_default_values(&self) -> Vec<Value> {
        self.definitions.iter().map(|definition| definition.default_value.clone()).collect()
    }

    /// Validates `supplied`. The error names every invalid or missing value.
    pub fn resolve_values(&self, supplied: &SuppliedValues) -> Result<ResolvedValues, InputError> {
        let space = self.to_space();
        let mut combination = 0;
        let mut values = Vec::new();
        let mut problems = Vec::new();
        for (index, definition) in self.definitions.iter().enumerate() {
            let result = read_supplied_value(definition, supplied).and_then(|value| {
                let value = definition.merge_with_default(&value);
                Ok((definition.select_case(&value)?, value))
            });
            match result {
                Ok((case, value)) => {
                    combination = space.with_case(combination, index, case);
                    values.push(value);
                }
                Err(problem) => problems.push(format!("{} {problem}", self.describe_source(definition))),
            }
        }
        if !problems.is_empty() {
            reject!("{}", problems.join("; "));
        }
        if let Some(InvalidCombinations { condition, message }) =
            self.invalid_combinations.iter().find(|invalid| invalid.condition.contains(&space, combination))
        {
            let definitions = condition.setting_indexes.iter().filter_map(|index| self.definitions.get(*index));
            let sources: Vec<String> = definitions.map(|definition| self.describe_source(definition)).collect();
            reject!("change {}, because the current combination is invalid: {message}", sources.join(" or "));
        }
        Ok(ResolvedValues { combination: Some(combination), values })
    }

    /// Returns the field of each setting that `resource_values` sets to something other than its default.
    pub fn list_changed_paths(&self, resource_values: &Value) -> Vec<String> {
        let is_changed = |definition: &&SettingDefinition| {
            let value = definition.merge_with_default(resource_values.get_path(&definition.path.to_keys()));
            !definition.is_secret && value != definition.default_value
        };
        self.definitions.iter().filter(is_changed).map(|definition| self.describe_source(definition)).collect()
    }

    fn describe_source(&self, definition: &SettingDefinition) -> String {
        if definition.is_secret {
            format!("the key {} of the Secret {}", definition.path, self.secret_name)
        } else {
            format!("spec.values.{}", definition.path)
        }
    }

    /// Returns the name of the Secret in the deployer's namespace, or `None` if no setting is read from it.
    pub fn get_secret_name(&self) -> Option<&str> {
        self.definitions.iter().any(|definition| definition.is_secret).then_some(&self.secret_name)
    }

    /// Returns the path of each field in `resource_values` that is not a setting, or whose setting is read from the
    /// Secret. Such a field has no effect.
    pub fn find_unknown_paths(&self, resource_values: &Value) -> Vec<String> {
        let known_paths: Vec<Vec<&str>> = self
            .definitions
            .iter()
            .filter(|definition| !definition.is_secret)
            .map(|definition| definition.path.to_keys())
            .collect();
        let mut unknown_paths = Vec::new();
        let mut stack = vec![(Vec::new(), resource_values)];
        while let Some((parent_keys, parent)) = stack.pop() {
            for (key, value) in parent.iter_fields() {
                let keys = [parent_keys.as_slice(), &[key.as_str()]].concat();
                if value.is_null() || known_paths.contains(&keys) {
                    continue;
                }
                if value.is_object() && known_paths.iter().any(|path| path.starts_with(&keys)) {
                    stack.push((keys, value));
                } else {
                    unknown_paths.push(keys.join("."));
                }
            }
        }
        unknown_paths.sort();
        unknown_paths
    }
}

/// Returns null if the customer has not set the value.
fn read_supplied_value(definition: &SettingDefinition, supplied: &SuppliedValues) -> Result<Value, InputError> {
    if !definition.is_secret {
        return Ok(supplied.resource_values.get_path(&definition.path.to_keys()).clone());
    }
    let Some(bytes) = supplied.secret_values.get(&definition.path.to_string()) else { return Ok(Value::Null) };
    let Ok(text) = str::from_utf8(bytes) else { reject!("must be UTF-8 text") };
    let value_type = definition.value_type;
    value_type.parse_value(text).ok_or_else(|| InputError(format!("must be JSON of the type {}", value_type.as_str())))
}
