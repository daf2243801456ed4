//! Determines which keys of a live Secret or ConfigMap this installation wrote.
//!
//! `managedFields` is not sufficient: a restore assigns every key to one field manager, a server-side apply of
//! `stringData` changes a value without changing its manager, and all installations share one manager name. Each
//! apply therefore stores a digest of every value that it writes in [`keys::KEY_DIGESTS_ANNOTATION`].

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::field_ownership;
use crate::{
    object::{Json, ObjectId, compute_short_digest, keys, managed_fields::ManagedFieldsEntry},
    settings::claim::Claim,
};

/// The map fields of a Secret or ConfigMap. A key is in at most one of them.
pub const DATA_FIELDS: [&str; 2] = ["data", "binaryData"];

/// The keys of a live Secret or ConfigMap, grouped by writer. Empty for any other kind.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DataKeys {
    /// The digest of each key whose current value was written by the installation that claims the object.
    pub written: BTreeMap<String, String>,
    pub foreign: BTreeSet<String>,
}

impl DataKeys {
    pub fn from_object(object: &Value) -> Self {
        let mut data_keys = Self::default();
        if !ObjectId::from_object(object).has_data_keys() {
            return data_keys;
        }
        let claim = object.get_annotation(keys::CLAIM_ANNOTATION).and_then(Claim::parse);
        let stored_digests: BTreeSet<&str> =
            object.get_annotation(keys::KEY_DIGESTS_ANNOTATION).unwrap_or("").split(',').collect();
        let managed_fields = ManagedFieldsEntry::list_from_object(object);
        for (field, key, value) in iter_entries(object) {
            let digest = compute_digest(object, key, value);
            let is_written = match &claim {
                None => false,
                // Claim formats 1 and 2 stored no digests.
                Some(claim) if claim.is_older_format() => {
                    field_ownership::is_key_applied_by_sidecar(&managed_fields, field, key)
                }
                Some(_) => stored_digests.contains(digest.as_str()),
            };
            if is_written {
                data_keys.written.insert(key.clone(), digest);
            } else {
                data_keys.foreign.insert(key.clone());
            }
        }
        data_keys
    }

    /// Returns a copy with every key in `foreign`, for an installation that does not claim the object.
    pub fn to_all_foreign(&self) -> Self {
        Self { written: BTreeMap::new(), foreign: self.written.keys().chain(&self.foreign).cloned().collect() }
    }

    /// Returns the value of [`keys::KEY_DIGESTS_ANNOTATION`] for a write that changes no key.
    pub fn to_annotation(&self) -> String {
        join_digests(self.written.values().cloned().collect())
    }
}

/// Iterates over the data of `object` as `(map field, key, value)`.
pub(in crate::plan) fn iter_entries(object: &Value) -> impl Iterator<Item = (&'static str, &String, &Value)> {
    DATA_FIELDS.into_iter().flat_map(|field| object[field].iter_fields().map(move |(key, value)| (field, key, value)))
}

/// The object's name is included so that a table of precomputed digests does not reveal a Secret's value.
pub(in crate::plan) fn compute_digest(object: &Value, key: &str, value: &Value) -> String {
    compute_short_digest(format!("{}\n{key}\n{}", object.get_name(), value.as_text()))
}

pub(in crate::plan) fn join_digests(digests: BTreeSet<String>) -> String {
    Vec::from_iter(digests).join(",")
}
