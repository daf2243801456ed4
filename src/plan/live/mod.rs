//! The subset of a live object's state that the sidecar caches.

pub mod data_keys;
pub mod field_ownership;
pub mod shared_grants;

use std::rc::Rc;

use serde_json::Value;

use self::{
    data_keys::DataKeys,
    field_ownership::{Fingerprint, TakeOver},
    shared_grants::Grant,
};
use crate::{
    object::{
        Json, LiveMetadata,
        availability::Availability,
        keys,
        managed_fields::ManagedFieldsEntry,
        owner::OwnerReference,
        references::{PodSpecReference, list_config_references},
        rollout::RolloutStatus,
    },
    settings::claim::Claim,
};

#[derive(Debug, Clone, Default)]
pub struct LiveObject {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    /// The remaining finalizers if the object has a `deletionTimestamp`, otherwise `None`.
    pub pending_finalizers: Option<Vec<String>>,
    pub is_paused: bool,
    pub has_managed_label: bool,
    pub claim: Option<Rc<Claim>>,
    pub owners: Vec<OwnerReference>,
    pub config_digest: Option<String>,
    /// See [`keys::CONFIG_ANNOTATION`].
    pub config_annotation: Option<String>,
    pub spec_digest: Option<String>,
    pub uses_settings_secret: bool,
    pub content_digest: Option<String>,
    pub template_digest: Option<String>,
    pub config_references: Vec<PodSpecReference>,
    pub fingerprint: Fingerprint,
    /// Read through [`super::ownership::Ownership::get_data_keys`], which accounts for the claim.
    pub(super) data_keys: DataKeys,
    /// The `managedFields` to write before the next apply. See [`field_ownership::build_take_over_entries`].
    pub take_over_entries: Option<Box<Value>>,
    pub foreign_appliers: Vec<String>,
    pub last_editor: Option<String>,
    pub rollout: RolloutStatus,
    pub availability: Availability,
    pub grants: Vec<Grant>,
}

impl LiveObject {
    pub fn from_object(object: &Value, take_over_managers: &[String]) -> Self {
        let get_annotation = |key| object.get_annotation(key).map(str::to_owned);
        let metadata = LiveMetadata::from_object(object);
        let data_keys = DataKeys::from_object(object);
        let managed_fields = ManagedFieldsEntry::list_from_object(object);
        Self {
            pending_finalizers: metadata.is_deleting().then_some(metadata.finalizers),
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            generation: metadata.generation,
            is_paused: is_paused(object),
            has_managed_label: object.get_label(keys::MANAGED_LABEL) == Some("true"),
            claim: object.get_annotation(keys::CLAIM_ANNOTATION).and_then(Claim::parse).map(Rc::new),
            owners: OwnerReference::list_from_object(object),
            config_digest: get_annotation(keys::CONFIG_DIGEST_ANNOTATION),
            config_annotation: get_annotation(keys::CONFIG_ANNOTATION),
            spec_digest: get_annotation(keys::SPEC_DIGEST_ANNOTATION),
            uses_settings_secret: object.get_annotation(keys::SETTINGS_SECRET_ANNOTATION) == Some("true"),
            content_digest: get_annotation(keys::CONTENT_DIGEST_ANNOTATION),
            template_digest: get_annotation(keys::TEMPLATE_DIGEST_ANNOTATION),
            config_references: list_config_references(object),
            fingerprint: Fingerprint::from_object(object, &managed_fields),
            foreign_appliers: field_ownership::list_foreign_appliers(object, &managed_fields),
            last_editor: field_ownership::find_last_editor(&managed_fields),
            take_over_entries: field_ownership::build_take_over_entries(
                object,
                managed_fields,
                TakeOver { managers: take_over_managers, data_keys: &data_keys },
            )
            .map(Box::new),
            rollout: RolloutStatus::from_workload(object),
            availability: Availability::from_workload(object),
            data_keys,
            grants: shared_grants::read_grants(object),
        }
    }

    pub fn is_owned_by(&self, uid: &str) -> bool {
        self.owners.iter().any(|owner| owner.uid == uid)
    }
}

/// Whether [`keys::PAUSED_ANNOTATION`] is `true`. The comparison ignores case, because the value is typed by hand.
pub fn is_paused(object: &Value) -> bool {
    object.get_annotation(keys::PAUSED_ANNOTATION).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// The cached state of an object on the cluster.
#[derive(Debug, Clone, Default)]
pub enum LiveState {
    #[default]
    Unknown,
    /// Not in the list of labelled objects. The object is probably absent, but may exist without the managed label.
    Unlisted,
    Absent,
    Present(Box<LiveObject>),
}

impl LiveState {
    pub fn as_present(&self) -> Option<&LiveObject> {
        if let Self::Present(live) = self { Some(live) } else { None }
    }
}
