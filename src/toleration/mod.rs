//! Toleration equality, list merging, aliases and taint matching.

pub mod patch;
pub mod precedence;
mod syntax;
pub mod taint;

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    error::{InputError, reject},
    object::Json,
};

const SECONDS_KEY: &str = "tolerationSeconds";

/// One entry of a `tolerations` list. Unknown operators and fields are preserved.
///
/// Equality is semantic: a missing `operator` equals `Equal`, and an empty field equals an absent field.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Toleration(Map<String, Value>);

impl Toleration {
    /// Reads a `tolerations` field. Null is the empty list.
    pub fn parse_list(field: &Value) -> Result<Vec<Self>, InputError> {
        let entries: Option<Vec<Self>> = match field {
            Value::Null => Some(Vec::new()),
            Value::Array(items) => items.iter().map(|item| item.as_object().cloned().map(Self)).collect(),
            _ => None,
        };
        entries.ok_or_else(|| InputError::new("not a list of tolerations"))
    }

    pub fn to_list(tolerations: &[Self]) -> Value {
        tolerations.iter().map(Self::to_value).collect()
    }

    pub fn to_value(&self) -> Value {
        Value::Object(self.0.clone())
    }

    /// Input of the stored `settings` digest. The literal is a stored format, not the name of this type.
    pub fn to_canonical_text(&self) -> String {
        format!("Toleration({})", crate::object::canonical::format_map(&self.0))
    }

    /// Whether the entry is empty, or has a `key`, `operator` or `effect` field.
    pub fn has_toleration_fields(&self) -> bool {
        self.0.is_empty() || ["key", "operator", "effect"].iter().any(|field| self.0.contains_key(*field))
    }

    /// Whether `self` and `other` are equal in every field except `tolerationSeconds`.
    pub fn matches_ignoring_seconds(&self, other: &Self) -> bool {
        let mut names = self.0.keys().chain(other.0.keys());
        names.all(|name| name == SECONDS_KEY || self.get_field(name) == other.get_field(name))
    }

    /// Whether `self` selects `other` for removal. As in `kubectl taint`, `key` and `key:Effect` match any value.
    pub fn matches_for_removal(&self, other: &Self) -> bool {
        let effect_matches =
            self.get_field_text("effect").is_empty() || self.get_field_text("effect") == other.get_field_text("effect");
        self.matches_ignoring_seconds(other)
            || (self.get_field_text("operator") == "Exists"
                && self.get_field_text("key") == other.get_field_text("key")
                && effect_matches)
    }

    /// Returns `tolerationSeconds`, the eviction delay under a matching NoExecute taint. `None` means no eviction.
    pub fn get_seconds(&self) -> Option<i64> {
        self.get_field(SECONDS_KEY)?.as_i64()
    }

    /// Whether `self` differs from `other` only in having a longer or unlimited `tolerationSeconds`.
    pub fn has_longer_duration(&self, other: &Self) -> bool {
        self.matches_ignoring_seconds(other)
            && other
                .get_seconds()
                .is_some_and(|other_seconds| self.get_seconds().is_none_or(|seconds| seconds > other_seconds))
    }

    fn get_field(&self, name: &str) -> Option<&Value> {
        let value = self.0.get(name)?;
        let is_absent = value.is_null() || value == "" || (name == "operator" && value == "Equal");
        (!is_absent).then_some(value)
    }

    fn get_field_text(&self, name: &str) -> &str {
        self.get_field(name).map_or("", Json::as_text)
    }
}

impl PartialEq for Toleration {
    fn eq(&self, other: &Self) -> bool {
        self.matches_ignoring_seconds(other) && self.get_field(SECONDS_KEY) == other.get_field(SECONDS_KEY)
    }
}

/// Deduplicates `tolerations`, preserving their order. If two entries differ only in `tolerationSeconds`, the
/// later entry replaces the earlier entry at its index.
pub fn merge_tolerations(tolerations: impl IntoIterator<Item = Toleration>) -> Vec<Toleration> {
    let mut merged: Vec<Toleration> = Vec::new();
    for toleration in tolerations {
        match merged.iter_mut().find(|existing| existing.matches_ignoring_seconds(&toleration)) {
            Some(existing) if *existing == toleration => {}
            Some(existing) => *existing = toleration,
            None => merged.push(toleration),
        }
    }
    merged
}

/// Two taint keys that are treated as equivalent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Alias(String, String);

impl FromStr for Alias {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let [master, control_plane] = taint::CONTROL_PLANE_KEYS;
        let (first_key, second_key) = match text.split_once('=') {
            Some(pair) => pair,
            None if text == "control-plane" => (master, control_plane),
            None => reject!("expected KEY=OTHER-KEY, or control-plane"),
        };
        syntax::check_key(first_key)?;
        syntax::check_key(second_key)?;
        Ok(Self(first_key.to_owned(), second_key.to_owned()))
    }
}

impl Alias {
    /// Input of the claim's `release` digest.
    pub fn to_canonical_json(&self) -> Value {
        serde_json::json!([self.0, self.1])
    }

    fn map_toleration(&self, toleration: &Toleration) -> Option<Toleration> {
        let key = match toleration.get_field_text("key") {
            key if key == self.0 => &self.1,
            key if key == self.1 => &self.0,
            _ => return None,
        };
        let mut aliased = toleration.clone();
        aliased.0.insert("key".to_owned(), key.as_str().into());
        Some(aliased)
    }
}

/// Merges `tolerations`, and inserts the aliased copies of each entry directly after the entry.
pub fn expand_aliases(tolerations: impl IntoIterator<Item = Toleration>, aliases: &[Alias]) -> Vec<Toleration> {
    let explicit_entries = merge_tolerations(tolerations);
    let mut expanded = Vec::new();
    for entry in &explicit_entries {
        expanded.push(entry.clone());
        for aliased in aliases.iter().filter_map(|alias| alias.map_toleration(entry)) {
            // An aliased copy never overrides the `tolerationSeconds` of an explicit entry.
            let explicit = explicit_entries.iter().find(|explicit| explicit.matches_ignoring_seconds(&aliased));
            expanded.push(explicit.cloned().unwrap_or(aliased));
        }
    }
    merge_tolerations(expanded)
}
