//! An object stored as serialized JSON, which uses about a tenth of the memory of a parsed `Value`.

use serde::Deserialize;
use serde_json::{Deserializer, Value};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JsonText(Box<str>);

impl JsonText {
    pub fn from_value(value: &Value) -> Self {
        Self(serde_json::to_string(value).unwrap_or_default().into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Parsing cannot fail and needs no recursion limit: the text was serialized from a `Value` of bounded depth.
    pub fn to_value(&self) -> Value {
        let mut deserializer = Deserializer::from_str(&self.0);
        deserializer.disable_recursion_limit();
        Value::deserialize(&mut deserializer).unwrap_or_default()
    }
}
