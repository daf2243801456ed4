//! Computes the inventory entries and `run` flags that the sidecar requires to prune objects of previous releases.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    manifest::directives::{Directives, Lifetime},
    object::pod,
    package::{packaged_sidecar::INSTALL_NAMESPACE_PLACEHOLDER, upgrade},
    plan::record::inventory::InventoryEntry,
};

pub fn get_lifetime(object: &Value) -> Lifetime {
    Directives::from_manifest(object)
        .unwrap_or_default()
        .get_lifetime(&upgrade::resolve_object_id(object), INSTALL_NAMESPACE_PLACEHOLDER)
}

/// Returns the entries that the sidecar records in its inventory for `objects`.
pub fn build_inventory(objects: &[Value]) -> BTreeSet<InventoryEntry> {
    let mut inventory = BTreeSet::new();
    for object in objects {
        let id = upgrade::resolve_object_id(object);
        let mut entry = InventoryEntry::from_object_id(&id, INSTALL_NAMESPACE_PLACEHOLDER);
        if entry
            .namespace
            .as_ref()
            .is_some_and(|namespace| namespace.contains('$') || namespace.contains(INSTALL_NAMESPACE_PLACEHOLDER))
        {
            entry.namespace = Some(InventoryEntry::WILDCARD_NAMESPACE.to_owned());
        }
        // Include retained workloads: their config-digest annotation may be required to verify the record.
        if get_lifetime(object) != Lifetime::Retained || pod::get_template_path(&id).is_some() {
            inventory.insert(entry);
        }
    }
    inventory
}

/// Returns the name of the `run` flag that selects `entry` for pruning.
pub fn get_prune_flag(entry: &InventoryEntry) -> &'static str {
    if entry.name.is_some() { "prune-object" } else { "prune-kind" }
}
