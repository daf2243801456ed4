//! Variable declarations, and the resolution of their values.

use std::{collections::BTreeMap, str::FromStr};

use serde_json::Value;

use super::references;
use crate::{
    error::{InputError, reject},
    object::redact::Redactor,
    settings::{InheritedSettings, RELATED_IMAGE_PREFIX, deployer::Deployer, env::Environment},
    toleration::Toleration,
    values::slot::{EMPTY_VARIABLE, Encoding, SLOT_PREFIX, Slot},
};

const TOLERATIONS_VARIABLE: &str = "SUBSCRIPTION_TOLERATIONS";
const DEPLOYER_VARIABLES: [&str; 3] = ["DEPLOYER_NAMESPACE", "DEPLOYER_NAME", "DEPLOYER_UID"];

/// `NAME` or `NAME=VALUE`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VariableDeclaration {
    pub name: String,
    pub value: Option<String>,
}

impl FromStr for VariableDeclaration {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.to_owned())));
        if !references::is_variable_name(name) {
            reject!("{name:?} is not a variable name: use letters, digits and '_', and do not start with a digit");
        }
        if name == TOLERATIONS_VARIABLE {
            reject!("{TOLERATIONS_VARIABLE} is built in and cannot be declared: it contains the inherited tolerations");
        }
        Ok(Self { name: name.to_owned(), value })
    }
}

/// The variables declared with `--var` and `--json-var`.
#[derive(Debug, Clone, Default)]
pub struct DeclaredVariables(BTreeMap<String, (VariableType, Option<String>)>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum VariableType {
    Text,
    Json,
}

impl DeclaredVariables {
    pub fn new(
        text_declarations: &[VariableDeclaration],
        json_declarations: &[VariableDeclaration],
    ) -> Result<Self, InputError> {
        let mut declared = BTreeMap::new();
        for (variable_type, declarations) in
            [(VariableType::Text, text_declarations), (VariableType::Json, json_declarations)]
        {
            for VariableDeclaration { name, value } in declarations {
                if let (VariableType::Json, Some(value)) = (variable_type, value) {
                    parse_json(name, value)?;
                }
                if declared
                    .insert(name.clone(), (variable_type, value.clone()))
                    .is_some_and(|(previous_type, _)| previous_type != variable_type)
                {
                    reject!("{name} is declared by both --var and --json-var");
                }
            }
        }
        Ok(Self(declared))
    }

    /// Input of the claim's `release` digest: `[name, type, value]` for each variable, sorted by name.
    pub fn to_canonical_json(&self) -> Value {
        let encode_variable = |(name, (variable_type, value)): (&String, &(VariableType, Option<String>))| {
            let variable_type = match variable_type {
                VariableType::Text => "text",
                VariableType::Json => "json",
            };
            serde_json::json!([name, variable_type, value])
        };
        self.0.iter().map(encode_variable).collect()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
            || name == TOLERATIONS_VARIABLE
            || DEPLOYER_VARIABLES.contains(&name)
            || name.starts_with(RELATED_IMAGE_PREFIX)
            || name.starts_with(SLOT_PREFIX)
    }

    pub fn is_from_environment(&self, name: &str) -> bool {
        self.0.get(name).map_or(name.starts_with(RELATED_IMAGE_PREFIX), |(_, value)| value.is_none())
    }

    /// Iterates over the variables declared without `=VALUE`, whose values are read from the environment.
    pub fn iter_environment_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, (_, value))| value.is_none()).map(|(name, _)| name.as_str())
    }
}

/// The resolved value of a variable.
#[derive(Debug, Clone, PartialEq)]
pub enum VariableBinding {
    Text(String),
    Json(Value),
    /// The variable is declared, but its value is not known yet. The reference is not substituted.
    Pending,
}

impl VariableBinding {
    /// Returns the binding of a slot, or `None` if `name` is not a slot. `values` has the value of each setting.
    pub fn from_slot(name: &str, values: &[Value]) -> Option<Self> {
        if name == EMPTY_VARIABLE {
            return Some(Self::Text(String::new()));
        }
        let slot = Slot::from_variable_name(name)?;
        Some(match values.get(slot.setting_index) {
            None | Some(Value::Null) => Self::Pending,
            Some(value) if slot.encoding == Encoding::Number => Self::Json(value.clone()),
            Some(value) => Self::Text(slot.encoding.encode_text(value)),
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VariableMode {
    /// A missing value is an error.
    Final,
    /// A missing value is [`VariableBinding::Pending`], as when the manifests are validated without a cluster.
    Provisional,
    /// Like `Provisional`, and every declared variable is pending.
    Baseline,
}

pub struct Variables<'a> {
    pub declared: &'a DeclaredVariables,
    pub deployer: &'a Deployer,
    pub settings: &'a InheritedSettings,
    pub environment: Environment<'a>,
    /// The value of each setting.
    pub values: &'a [Value],
    pub mode: VariableMode,
}

impl Variables<'_> {
    /// Returns `None` if `name` is not declared.
    pub fn resolve_variable(&self, name: &str) -> Result<Option<VariableBinding>, InputError> {
        if name == TOLERATIONS_VARIABLE {
            return Ok(Some(VariableBinding::Json(Toleration::to_list(&self.settings.tolerations))));
        }
        match VariableBinding::from_slot(name, self.values) {
            Some(VariableBinding::Pending) if self.mode == VariableMode::Final => {
                reject!("the variable {name} has no value; pass the --settings file of the same bundle")
            }
            Some(binding) => return Ok(Some(binding)),
            None if self.mode == VariableMode::Baseline && self.declared.0.contains_key(name) => {
                return Ok(Some(VariableBinding::Pending));
            }
            None => {}
        }
        let deployer = self.deployer;
        let is_non_empty = |text: &&str| !text.is_empty();
        let (variable_type, text, hint) = if let Some((variable_type, flag_value)) = self.declared.0.get(name) {
            (*variable_type, flag_value.as_deref().or_else(|| self.environment.get(name)), MISSING_VALUE_HINT)
        } else if name.starts_with(RELATED_IMAGE_PREFIX) {
            (VariableType::Text, self.environment.get(name).filter(is_non_empty), MISSING_VALUE_HINT)
        } else {
            let values = [&deployer.namespace, &deployer.name, &deployer.uid];
            let Some((_, value)) =
                DEPLOYER_VARIABLES.iter().zip(values).find(|(builtin_name, _)| **builtin_name == name)
            else {
                return Ok(None);
            };
            (
                VariableType::Text,
                Some(value.as_str()).filter(is_non_empty),
                "specify a --deployer that has the field, or --var NAME=VALUE",
            )
        };
        Ok(Some(match (variable_type, text) {
            (_, None) if self.mode != VariableMode::Final => VariableBinding::Pending,
            (_, None) => reject!("the variable {name} has no value; {hint}"),
            (VariableType::Text, Some(text)) => VariableBinding::Text(text.to_owned()),
            (VariableType::Json, Some(text)) => VariableBinding::Json(parse_json(name, text)?),
        }))
    }

    /// Returns a redactor for the env values that substitution may have copied into any field.
    pub fn build_redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        self.settings.config.redact_env(&mut redactor);
        for name in self.declared.iter_environment_names() {
            if let Some(value) = self.environment.get(name)
                && value != self.deployer.namespace
            {
                redactor.add_value(value);
            }
        }
        redactor
    }
}

const MISSING_VALUE_HINT: &str = "set it in the env of the Subscription, the Deployment or this process";

fn parse_json(name: &str, text: &str) -> Result<Value, InputError> {
    serde_json::from_str(text).map_err(|error| InputError(format!("the value of {name} is not JSON: {error}")))
}
