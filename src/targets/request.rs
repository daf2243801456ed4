//! The tolerations that one writer adds to its targets, and those that it removes.

use serde_json::Value;

use super::{
    added::{AddedTolerations, COMMAND_WRITER},
    retention::format_deployer_name,
};
use crate::{
    settings::{
        InheritedSettings,
        claim::{Claim, ClaimPrecedence, SidecarIdentity},
    },
    toleration::Toleration,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NamedRemoval {
    /// As in `kubectl taint`, an entry without a value matches any value.
    pub entries: Vec<Toleration>,
    /// Whether to remove only the tracking annotations, and not change the list (`--forget`).
    pub is_untrack_only: bool,
    /// The deployers, as `NAMESPACE/NAME`, whose entries are removed too.
    pub deployer_names: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Removal {
    Named(NamedRemoval),
    /// Removes every entry that this writer previously added and no longer requests.
    Unrequested,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TolerationRequest {
    /// `None` for the `tolerate` command.
    pub deployer: Option<SidecarIdentity>,
    pub requested: Vec<Toleration>,
    pub removal: Removal,
}

impl TolerationRequest {
    /// Removes nothing while the Subscription is missing, because its tolerations are then unknown.
    pub fn from_sidecar(
        identity: &SidecarIdentity,
        settings: &InheritedSettings,
        is_subscription_missing: bool,
    ) -> Self {
        let removal =
            if is_subscription_missing { Removal::Named(NamedRemoval::default()) } else { Removal::Unrequested };
        Self { deployer: Some(identity.clone()), requested: settings.tolerations.clone(), removal }
    }

    pub fn to_add_only(&self) -> Self {
        Self { removal: Removal::Named(NamedRemoval::default()), ..self.clone() }
    }

    pub fn has_removal(&self) -> bool {
        self.removal != Removal::Named(NamedRemoval::default())
    }

    pub fn get_writer(&self) -> &str {
        self.deployer.as_ref().map_or(COMMAND_WRITER, |identity| &identity.claim.lineage)
    }

    /// The writer that formats 1 and 2 stored for this deployer, if it differs from [`Self::get_writer`].
    pub fn get_previous_writer(&self) -> Option<&str> {
        Some(self.deployer.as_ref()?.previous_lineage.as_str()).filter(|previous| *previous != self.get_writer())
    }

    pub fn is_untrack_only(&self) -> bool {
        matches!(&self.removal, Removal::Named(removal) if removal.is_untrack_only)
    }

    /// Whether this request may remove the entries that `writer` has added. `deployer` is the claim of `writer`.
    pub fn can_remove_for_writer(&self, writer: &str, deployer: Option<&Claim>) -> bool {
        if self.is_own_writer(writer, deployer) {
            return true;
        }
        match (&self.removal, deployer) {
            (Removal::Named(removal), Some(claim)) => removal.deployer_names.contains(&format_deployer_name(claim)),
            _ => false,
        }
    }

    /// Whether `writer` is this request's writer, or the lineage of a previous release of this installation.
    pub fn is_own_writer(&self, writer: &str, deployer: Option<&Claim>) -> bool {
        writer == self.get_writer()
            || self
                .deployer
                .as_ref()
                .zip(deployer)
                .is_some_and(|(identity, claim)| identity.is_same_installation(claim))
    }

    /// Whether this writer no longer requests `toleration`, which it added. `is_shared` is true if another writer also
    /// requests `toleration`.
    pub fn should_release(&self, toleration: &Toleration, is_shared: bool) -> bool {
        match &self.removal {
            Removal::Named(removal) => {
                removal.entries.iter().any(|pattern| pattern.matches_for_removal(toleration))
                    && !self.requested.contains(toleration)
            }
            // The only writer of an entry may change its `tolerationSeconds`. A shared entry is unchanged.
            Removal::Unrequested if !is_shared => !self.requested.contains(toleration),
            Removal::Unrequested => {
                !self.requested.iter().any(|requested| requested.matches_ignoring_seconds(toleration))
            }
        }
    }

    /// Returns the `T` for a `--toleration T-` argument that matches `entry`, an entry that this request removes.
    ///
    /// The `T` syntax has no `tolerationSeconds`, which a removal ignores. The syntax also has no operator such as
    /// `Gt`, so for an `entry` with such an operator the result is the matching argument of this request.
    pub fn format_removal_argument(&self, entry: &Toleration) -> String {
        if let Some(argument) = entry.to_argument() {
            return argument;
        }
        let named_entry = match &self.removal {
            Removal::Named(removal) => removal.entries.iter().find(|pattern| pattern.matches_for_removal(entry)),
            Removal::Unrequested => None,
        };
        named_entry.unwrap_or(entry).to_string()
    }

    /// The claim of a successor that has taken over this writer's entries in `object`.
    pub fn find_superseding_claim(&self, object: &Value) -> Option<Claim> {
        let identity = self.deployer.as_ref()?;
        AddedTolerations::from_object(object)
            .deployers
            .remove(self.get_writer())
            .filter(|claim| identity.compare_claim(claim) == ClaimPrecedence::Newer)
    }
}
