//! The reasons for retaining an entry whose removal was requested.

use super::{added::AddedTolerations, admitted::AdmittedEntry};
use crate::{settings::claim::Claim, toleration::Toleration};

#[derive(Debug, Clone, PartialEq)]
pub enum EntryRetention {
    /// The object's owner set the entry.
    ByOwner,
    /// The entry was added to an unnamed list item, which may since have been replaced or moved.
    Moved,
    /// The entry is an initial entry, which replaces the owner's built-in tolerations.
    AsInitialEntry,
    /// The named deployers request the entry. Each name comes from [`format_deployer_name`].
    ByDeployers(Vec<String>),
    /// A policy would add the entry again during admission of the removal request.
    ByPolicy(Box<AdmittedEntry>),
}

impl EntryRetention {
    /// Derives the retention reason for `toleration` in the list `list_name` from the annotations `added` and
    /// `admitted`.
    pub fn from_records(
        toleration: &Toleration,
        list_name: &str,
        added: &AddedTolerations,
        admitted: &[(String, AdmittedEntry)],
    ) -> Self {
        let entries =
            added.entries.iter().filter(|entry| entry.list_name == list_name && entry.toleration == *toleration);
        let patch_claims = entries.flat_map(|entry| &entry.writers).filter_map(|writer| added.deployers.get(writer));
        let admitted = admitted.iter().filter(|(_, admitted)| admitted.toleration == *toleration);
        let claims = patch_claims.chain(admitted.filter_map(|(_, admitted)| admitted.deployer.as_ref()));
        let mut deployers: Vec<String> = claims.map(format_deployer_name).collect();
        deployers.sort();
        deployers.dedup();
        if !deployers.is_empty() {
            Self::ByDeployers(deployers)
        } else if added.initial_entries.get(list_name).is_some_and(|initial| initial.contains(toleration)) {
            Self::AsInitialEntry
        } else {
            Self::ByOwner
        }
    }
}

pub fn format_deployer_name(claim: &Claim) -> String {
    format!("{}/{}", claim.namespace, claim.name)
}
