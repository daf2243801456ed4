//! Finds the key in a Helm release's values that sets the tolerations of one of its objects.
//!
//! A release stores its values, its rendered manifest, and the templates of its top chart. Of the values, only the paths
//! of keys and lists of tolerations leave this module.

mod release;
mod template;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::naming::select_by_name;
use crate::{object::ObjectId, status::model::DaemonSet, text::format_truncated_list, toleration::Toleration};

/// `status --save` stores this type.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReleaseValues {
    /// The names of the release and its chart.
    product_name: String,
    /// Keyed by `KIND/NAME`.
    objects: BTreeMap<String, ObjectKeys>,
}

/// The keys that may set the tolerations of one object.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectKeys {
    keys: Vec<ValuesKey>,
    /// Whether the object's template refers to each of `keys`, and to no other tolerations.
    are_referenced: bool,
    /// Whether the object's chart has no other workload, to which a key could apply instead.
    is_only_workload: bool,
    /// Whether the object's template renders several objects of its kind, which may each have their own key.
    is_repeated: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ValuesKey {
    pub path: Vec<String>,
    /// `None` if the value is not a list of tolerations, or is inside a list, which a values file can only replace whole.
    pub tolerations: Option<Vec<Toleration>>,
}

#[derive(Debug, PartialEq)]
pub enum KeySelection<'a> {
    Key(&'a ValuesKey),
    /// Contains the path of each key.
    Candidates(Vec<String>),
    /// The object's template refers to no tolerations in the values.
    NoSetting,
}

impl ValuesKey {
    pub fn format_path(&self) -> String {
        self.path.join(".")
    }

    fn is_global(&self) -> bool {
        self.path.iter().any(|key| key == "global")
    }
}

impl ReleaseValues {
    /// Selects the key for `id`, which is `daemon_set` or an object from which that takes its tolerations. A key is selected
    /// only if `daemon_set` has all of its entries.
    pub fn select_key(&self, id: &ObjectId, daemon_set: &DaemonSet) -> KeySelection<'_> {
        let Some(object) = self.objects.get(&format_object_name(id)) else {
            return KeySelection::Candidates(Vec::new());
        };
        if object.are_referenced && object.keys.is_empty() {
            return KeySelection::NoSetting;
        }
        let is_consistent =
            |key: &&ValuesKey| key.tolerations.as_ref().is_some_and(|list| daemon_set.has_all_tolerations(list));
        let consistent: Vec<&ValuesKey> = object.keys.iter().filter(is_consistent).collect();
        let find_only_key = |predicate: fn(&ValuesKey) -> bool| {
            let mut keys = consistent.iter().copied().filter(|key| predicate(key));
            keys.next().filter(|_| keys.next().is_none())
        };
        let paths: Vec<String> = object.keys.iter().map(ValuesKey::format_path).collect();
        let named_index =
            select_by_name(&Vec::from_iter(paths.iter().map(String::as_str)), &daemon_set.id.name, &self.product_name);
        let named_key = named_index.and_then(|index| object.keys.get(index)).filter(is_consistent);
        let has_entries = |key: &ValuesKey| key.tolerations.as_ref().is_some_and(|list| !list.is_empty());
        let key = if !object.are_referenced && object.is_repeated {
            None
        } else if !object.are_referenced {
            // Without the template, any other key may be for another workload.
            let is_only_key = object.is_only_workload && object.keys.iter().filter(|key| !key.is_global()).count() == 1;
            named_key.or_else(|| find_only_key(|key| !key.is_global()).filter(|_| is_only_key))
        } else if consistent.iter().any(|key| has_entries(key)) {
            // A list that is in use may take precedence over an empty one, or be replaced by it. A global list would also
            // change the other workloads, which is needless if the template has another key.
            let key = find_only_key(has_entries).or(named_key.filter(|key| has_entries(key)));
            key.filter(|key| !key.is_global() || object.keys.len() == 1)
        } else {
            find_only_key(|_| true).or_else(|| find_only_key(|key| !key.is_global())).or(named_key)
        };
        key.map_or(KeySelection::Candidates(paths), KeySelection::Key)
    }

    /// Describes what the user should know before setting `key`, which was selected for `id`.
    pub fn describe_key(&self, id: &ObjectId, key: &ValuesKey) -> Vec<String> {
        let own_name = format_object_name(id);
        let mut notes = Vec::new();
        let mut other_names = Vec::new();
        for (name, object) in &self.objects {
            if *name == own_name && !object.are_referenced {
                notes.push("The key is inferred from its name, not from the chart's template.".to_owned());
            } else if *name != own_name && object.are_referenced && object.keys.contains(key) {
                other_names.push(name.clone());
            }
        }
        if !other_names.is_empty() {
            notes.push(format!("The key is also read by {}.", format_truncated_list(&other_names, 200)));
        }
        notes
    }

    /// Lists the path of every key that may set tolerations in `id`.
    pub fn list_candidates(&self, id: &ObjectId) -> Vec<String> {
        let object = self.objects.get(&format_object_name(id));
        object.map_or_default(|object| object.keys.iter().map(ValuesKey::format_path).collect())
    }
}

fn format_object_name(id: &ObjectId) -> String {
    format!("{}/{}", id.kind, id.name)
}
