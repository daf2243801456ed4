//! Roles, bindings and SCCs that are in the manifests of more than one installation.
//!
//! Their lists are atomic, so an apply replaces the entries of other installations. The installation that claims such
//! an object therefore applies the union, and stores each installation's entries in [`keys::SHARED_GRANTS_ANNOTATION`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    object::{Json, ObjectId, RBAC_GROUP, keys, owner::OwnerReference},
    settings::claim::{Claim, SidecarIdentity},
};

const LIST_FIELDS: [&str; 4] = ["subjects", "rules", "users", "groups"];

/// The list entries that one installation requires in a role, binding or SCC.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    #[serde(rename = "claim")]
    pub claim: Claim,
    /// The name of the installation's cluster owner, if that ClusterRole owns the object.
    #[serde(rename = "clusterOwner")]
    pub cluster_owner: Option<String>,
    /// The entries, keyed by the name of the list field.
    #[serde(rename = "lists")]
    pub lists: BTreeMap<String, Vec<Value>>,
}

impl Grant {
    pub fn new(object: &Value, claim: &Claim, cluster_owner: Option<String>) -> Self {
        let mut lists = BTreeMap::new();
        for field in LIST_FIELDS {
            // A controller writes the rules of an aggregated ClusterRole.
            if !object[field].as_items().is_empty() && object["aggregationRule"].is_null() {
                lists.insert(field.to_owned(), object[field].as_items().to_vec());
            }
        }
        // Clear the claim fields that differ between the pods of one deployer.
        let claim = Claim { release_digest: String::new(), generation: 0, holder: None, ..claim.clone() };
        Self { claim, cluster_owner, lists }
    }
}

/// Reads the grants of all installations from the live `object`. Empty for a kind that grants no access.
pub fn read_grants(object: &Value) -> Vec<Grant> {
    if !ObjectId::from_object(object).grants_access() {
        return Vec::new();
    }
    let stored_grants =
        object.get_annotation(keys::SHARED_GRANTS_ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
    let mut grants: Vec<Grant> = stored_grants.unwrap_or_default();
    // If the claiming installation has not stored its grant, assume that it requires every entry.
    if let Some(claim) = Claim::from_managed_object(object)
        && !grants.iter().any(|grant| grant.claim.uid == claim.uid)
    {
        let owner =
            OwnerReference::list_from_object(object).into_iter().find(|owner| owner.is_kind(RBAC_GROUP, "ClusterRole"));
        // Claim format 1, which has no `record_name`, had no cluster owner, so its ClusterRole reference is stale.
        let cluster_owner = if claim.record_name.is_empty() { None } else { owner.map(|owner| owner.name) };
        grants.push(Grant::new(object, &claim, cluster_owner));
    }
    grants
}

pub fn find_foreign_grants(grants: &[Grant], identity: &SidecarIdentity) -> Vec<Grant> {
    grants.iter().filter(|grant| !identity.is_same_installation(&grant.claim)).cloned().collect()
}

/// Appends the entries of `foreign_grants` to the lists of `body`.
pub fn merge_grants(body: &mut Value, foreign_grants: &[Grant]) {
    for (field, entries) in foreign_grants.iter().flat_map(|grant| &grant.lists) {
        if !LIST_FIELDS.contains(&field.as_str()) {
            continue;
        }
        for entry in entries {
            if !body[field].as_items().iter().any(|existing| is_same_entry(existing, entry)) {
                body.push_item(&[field], entry.clone());
            }
        }
    }
}

/// Ignores the `apiGroup` of a subject, which the API server defaults from its `kind`.
fn is_same_entry(first: &Value, second: &Value) -> bool {
    let is_subject = first["kind"].is_string();
    first == second || (is_subject && ["kind", "namespace", "name"].iter().all(|field| first[field] == second[field]))
}

pub fn store_grants(object: &mut Value, grants: &[Grant]) {
    object.set_annotation(keys::SHARED_GRANTS_ANNOTATION, &serde_json::to_string(grants).unwrap_or_default());
}
