//! Selects the names of the record and the cluster owner for an installation that may predate the current names.
//!
//! Format 2 derived both names from the package name up to its first version-like segment, so `engine-v2` used the
//! names of `engine`. Such an installation keeps the previous names until it detects that another package uses them.

use serde_json::Value;

use super::{Controller, PlanningStep, inputs::ReadState};
use crate::{
    cluster::error::ApiError,
    plan::{
        ownership::ClusterOwner,
        record::{InstallationRecord, inventory::InventoryEntry},
    },
    reconcile::record,
    settings::claim::{Claim, SidecarIdentity},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NameVersion {
    /// The names specified with `--previous-record` and `--previous-cluster-owner`.
    Previous,
    Current,
}

#[derive(Debug, Default)]
pub struct RecordSelection {
    /// `None` until both records have been read.
    selected_version: Option<NameVersion>,
    /// The record ConfigMap, or null if it is absent. Like `previous_record`, set only while `selected_version` is `None`.
    current_record: ReadState<Value>,
    previous_record: ReadState<Value>,
}

impl RecordSelection {
    pub fn get_selected_version(&self, identity: &SidecarIdentity) -> Option<NameVersion> {
        if identity.previous_record_name.is_none() { Some(NameVersion::Current) } else { self.selected_version }
    }

    fn get_read_state_mut(&mut self, name_version: NameVersion) -> &mut ReadState<Value> {
        match name_version {
            NameVersion::Previous => &mut self.previous_record,
            NameVersion::Current => &mut self.current_record,
        }
    }

    /// Returns `None` until both reads have finished. A forbidden record is treated as absent, because an RBAC rule
    /// with `resourceNames` may cover only one of the two records.
    fn select_name_version(&self, identity: &SidecarIdentity) -> Option<NameVersion> {
        if [&self.current_record, &self.previous_record]
            .iter()
            .any(|state| matches!(state, ReadState::Pending | ReadState::TransientFailure))
        {
            return None;
        }
        let has_current = self.current_record.get_value().is_some_and(Value::is_object);
        let has_previous = self
            .previous_record
            .get_value()
            .is_some_and(|record| record.is_object() && !is_foreign_record(record, identity));
        Some(if has_previous && !has_current { NameVersion::Previous } else { NameVersion::Current })
    }
}

/// Whether another installation claims `record`.
pub fn is_foreign_record(record: &Value, identity: &SidecarIdentity) -> bool {
    Claim::from_managed_object(record).is_some_and(|claim| !identity.is_same_installation(&claim))
}

impl Controller {
    pub(super) fn get_selected_name_version(&self) -> Option<NameVersion> {
        self.record_selection.get_selected_version(self.inputs.identity()?)
    }

    pub(super) fn get_record_name(&self, name_version: NameVersion) -> Option<&str> {
        let identity = self.inputs.identity()?;
        match name_version {
            NameVersion::Previous => identity.previous_record_name.as_deref(),
            NameVersion::Current => Some(&identity.claim.record_name),
        }
    }

    pub(super) fn get_selected_record_name(&self) -> Option<&str> {
        self.get_record_name(self.get_selected_name_version()?)
    }

    /// Returns the names of the selected cluster owner and of the bundle's unused cluster owner.
    pub(super) fn get_cluster_owner_names(&self) -> (Option<&String>, Option<&String>) {
        let current = self.config.cluster_owner.as_ref();
        match self.config.previous_cluster_owner.as_ref() {
            Some(previous) if self.get_selected_name_version() == Some(NameVersion::Previous) => {
                (Some(previous), current)
            }
            previous => (current, previous),
        }
    }

    /// Handles a read of the record for `name_version`. `result` contains null if the record is absent.
    pub(super) fn handle_record_read(&mut self, name_version: NameVersion, result: Result<Value, &ApiError>) {
        let Some(identity) = self.inputs.identity() else { return };
        match (self.record_selection.get_selected_version(identity), result) {
            (Some(selected), _) if selected != name_version => {}
            (Some(NameVersion::Previous), Ok(object)) if is_foreign_record(&object, identity) => {
                self.switch_to_current_names();
            }
            (Some(_), Ok(object)) => self.handle_record_update(&object),
            (Some(_), Err(error)) => self.inputs.record.record_failure(error),
            (None, result) => {
                *self.record_selection.get_read_state_mut(name_version) =
                    result.map_or_else(ReadState::from_error, ReadState::Loaded);
                match self.record_selection.select_name_version(identity) {
                    Some(selected) => self.initialize_name_version(selected),
                    None => self.inputs.record = ReadState::TransientFailure,
                }
            }
        }
    }

    fn initialize_name_version(&mut self, name_version: NameVersion) {
        let mut selection = std::mem::take(&mut self.record_selection);
        self.set_selected_name_version(name_version);
        if name_version == NameVersion::Current
            && let Some(previous) = selection.previous_record.get_value()
            && previous.is_object()
        {
            self.orphan_tracker.load_shared_inventory(&InstallationRecord::from_config_map(previous).inventory);
            self.schedule_previous_record_search();
        }
        if let Some(object) = selection.get_read_state_mut(name_version).get_value() {
            self.handle_record_update(object);
        } else {
            self.inputs.record = ReadState::PermanentFailure;
            self.schedule_config_recovery();
        }
    }

    /// Switches to the current names. The new record is written from in-memory state, which preserves this
    /// installation's inventory entries.
    pub(super) fn switch_to_current_names(&mut self) {
        let previous = self.get_record_name(NameVersion::Previous);
        let current = self.get_record_name(NameVersion::Current);
        tracing::info!(
            "another package also uses the name {}, so this installation switches to {}",
            previous.unwrap_or_default(),
            current.unwrap_or_default()
        );
        self.set_selected_name_version(NameVersion::Current);
        self.inputs.record = ReadState::Pending;
        self.schedule_previous_record_search();
    }

    fn set_selected_name_version(&mut self, name_version: NameVersion) {
        self.record_selection.selected_version = Some(name_version);
        let (owner_name, _) = self.get_cluster_owner_names();
        if let Some(name) = owner_name.filter(|name| self.inputs.cluster_owner.get_name() != Some(name)) {
            self.inputs.cluster_owner = ClusterOwner::Missing(name.clone());
        }
        self.pending_steps.extend([PlanningStep::Ownership, PlanningStep::Record, PlanningStep::Watches]);
    }

    /// Treats the previous record as an orphan. The record is pruned if only this installation uses it, and is otherwise
    /// released to the other installation.
    fn schedule_previous_record_search(&mut self) {
        let name = self.get_record_name(NameVersion::Previous).map(str::to_owned);
        self.orphan_tracker.schedule_entry_search(InventoryEntry {
            kind: record::get_record_resource().kind,
            namespace: None,
            name,
        });
    }
}
