//! The allowlist of the config resource's `spec`. No other field can affect a workload.

use serde_json::{Map, Value};

use crate::{
    error::{InputError, reject},
    object::resources::parse_quantity,
};

type Fields = &'static [(&'static str, FieldType)];

#[derive(Debug, Clone, Copy)]
pub enum FieldType {
    String,
    Integer,
    Quantity,
    List(&'static FieldType),
    Map(&'static FieldType),
    /// An unknown field is reported and omitted, because a rollback leaves a newer release's fields in the resource.
    Object(Fields),
    /// An unknown field is an error, because the object would select other nodes without it.
    Selector(Fields),
    /// A mapping with any content, which the renderer validates.
    Values,
}

const STRINGS: FieldType = FieldType::List(&FieldType::String);
const REQUIREMENTS: FieldType = FieldType::List(&FieldType::Selector(&[
    ("key", FieldType::String),
    ("operator", FieldType::String),
    ("values", STRINGS),
]));
const NODE_TERM: FieldType = FieldType::Selector(&[("matchExpressions", REQUIREMENTS), ("matchFields", REQUIREMENTS)]);
const LABEL_SELECTOR: FieldType =
    FieldType::Selector(&[("matchLabels", FieldType::Map(&FieldType::String)), ("matchExpressions", REQUIREMENTS)]);
const POD_TERM: FieldType = FieldType::Selector(&[
    ("labelSelector", LABEL_SELECTOR),
    ("namespaceSelector", LABEL_SELECTOR),
    ("namespaces", STRINGS),
    ("topologyKey", FieldType::String),
    ("matchLabelKeys", STRINGS),
    ("mismatchLabelKeys", STRINGS),
]);
const REQUIRED_KEY: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED_KEY: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const NODE_AFFINITY: FieldType = FieldType::Selector(&[
    (REQUIRED_KEY, FieldType::Selector(&[("nodeSelectorTerms", FieldType::List(&NODE_TERM))])),
    (
        PREFERRED_KEY,
        FieldType::List(&FieldType::Selector(&[("weight", FieldType::Integer), ("preference", NODE_TERM)])),
    ),
]);
const POD_AFFINITY: FieldType = FieldType::Selector(&[
    (REQUIRED_KEY, FieldType::List(&POD_TERM)),
    (
        PREFERRED_KEY,
        FieldType::List(&FieldType::Selector(&[("weight", FieldType::Integer), ("podAffinityTerm", POD_TERM)])),
    ),
]);
const AFFINITY: FieldType = FieldType::Object(&[
    ("nodeAffinity", NODE_AFFINITY),
    ("podAffinity", POD_AFFINITY),
    ("podAntiAffinity", POD_AFFINITY),
]);
const QUANTITIES: FieldType = FieldType::Map(&FieldType::Quantity);
const CONTAINER: FieldType =
    FieldType::Object(&[("resources", FieldType::Object(&[("requests", QUANTITIES), ("limits", QUANTITIES)]))]);
const WORKLOAD: FieldType = FieldType::Object(&[
    ("nodeSelector", FieldType::Map(&FieldType::String)),
    ("affinity", AFFINITY),
    ("priorityClassName", FieldType::String),
    ("imagePullSecrets", FieldType::List(&FieldType::Object(&[("name", FieldType::String)]))),
    ("containers", FieldType::Map(&CONTAINER)),
]);
const TOLERATION: FieldType = FieldType::Selector(&[
    ("key", FieldType::String),
    ("operator", FieldType::String),
    ("value", FieldType::String),
    ("effect", FieldType::String),
    ("tolerationSeconds", FieldType::Integer),
]);
pub const SPEC_TYPE: FieldType = FieldType::Object(&[
    ("tolerations", FieldType::List(&TOLERATION)),
    ("workloads", FieldType::Map(&WORKLOAD)),
    ("values", FieldType::Values),
]);

impl FieldType {
    /// Returns the allowed part of `value`, without null fields, and adds a message for each omitted field to
    /// `warnings`. `path` is the location of `value`. No message contains a value.
    pub fn filter_value(self, value: &Value, path: &str, warnings: &mut Vec<String>) -> Result<Value, InputError> {
        match (self, value) {
            (Self::Quantity, Value::String(text)) if parse_quantity(text).is_some() => Ok(value.clone()),
            (Self::String, Value::String(_))
            | (Self::Quantity, Value::Number(_))
            | (Self::Values, Value::Object(_)) => Ok(value.clone()),
            (Self::Integer, _) if value.is_i64() => Ok(value.clone()),
            (Self::List(item_type), Value::Array(items)) => {
                let mut filtered = Vec::new();
                for (index, item) in items.iter().enumerate() {
                    filtered.push(item_type.filter_value(item, &format!("{path}[{index}]"), warnings)?);
                }
                Ok(filtered.into())
            }
            (Self::Map(_) | Self::Object(_) | Self::Selector(_), Value::Object(entries)) => {
                let mut filtered = Map::new();
                for (key, entry) in entries.iter().filter(|(_, entry)| !entry.is_null()) {
                    let entry_path = format!("{path}.{key}");
                    if let Some(entry_type) = self.find_entry_type(key) {
                        filtered.insert(key.clone(), entry_type.filter_value(entry, &entry_path, warnings)?);
                    } else if let Self::Object(fields) = self {
                        let names = format_names(fields);
                        warnings.push(format!("{entry_path} is not applied: the valid fields are {names}"));
                    } else if let Self::Selector(fields) = self {
                        reject!("{entry_path} is an unknown field: the valid fields are {}", format_names(fields));
                    }
                }
                Ok(filtered.into())
            }
            _ => reject!("{path} must be {}", self.describe_type()),
        }
    }

    fn find_entry_type(self, key: &str) -> Option<Self> {
        match self {
            Self::Map(entry_type) => Some(*entry_type),
            Self::Object(fields) | Self::Selector(fields) => {
                fields.iter().find(|(name, _)| *name == key).map(|(_, field_type)| *field_type)
            }
            _ => None,
        }
    }

    fn describe_type(self) -> &'static str {
        match self {
            Self::String => "a string",
            Self::Integer => "an integer",
            Self::Quantity => "a quantity, such as 100m or 1Gi",
            Self::List(_) => "a list",
            Self::Map(_) | Self::Object(_) | Self::Selector(_) | Self::Values => "a mapping",
        }
    }
}

fn format_names(fields: Fields) -> String {
    fields.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}
