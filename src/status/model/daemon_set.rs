//! The DaemonSet fields that `status` reads: the pod template, the rollout status, and the owner and claims.

use serde_json::Value;

use crate::{
    manifest::directives::{Directives, Setting},
    object::{
        Json, ObjectId,
        kinds::Resource,
        owner::{Owner, OwnerReference},
        path::FieldPath,
        pod,
        rollout::{RolloutStatus, updates_on_delete},
        selector::{Labels, parse_labels},
    },
    plan::{live::is_paused, record::config::ConfigReference},
    scheduling::{
        DaemonSetTemplate,
        impact::{AdmittedPod, PodData, handover::list_released_nodes},
    },
    settings::claim::Claim,
    targets::{
        added::{self, AddedEntry, AddedTolerations, COMMAND_WRITER},
        edit::contains_ignoring_seconds,
        managers::{is_patched, is_set_by_source},
    },
    toleration::Toleration,
};

pub const POD_TOLERATIONS_PATH: [&str; 4] = ["spec", "template", "spec", "tolerations"];

#[derive(Debug)]
pub struct DaemonSet {
    pub id: ObjectId,
    pub uid: String,
    pub labels: Labels,
    pub match_labels: Labels,
    pub template: DaemonSetTemplate,
    /// A pod of `template`, without the changes of admission.
    pub template_pod: AdmittedPod,
    pub rollout: RolloutStatus,
    /// Used if the pods cannot be read.
    pub fallback_pod_data: PodData,
    pub updates_on_delete: bool,
    /// Whether a sidecar has set `OnDelete` to hand over the DaemonSet's nodes to a successor.
    pub is_handing_over: bool,
    pub owner: Option<Owner>,
    /// The controller or, if there is none, every ownerReference.
    pub owner_references: Vec<OwnerReference>,
    /// See [`is_set_by_source`].
    pub is_list_set_by_source: bool,
    /// See [`is_patched`]. False unless Helm owns the DaemonSet.
    pub is_helm_list_patched: bool,
    pub is_paused: bool,
    pub inherits_tolerations: bool,
    /// The DaemonSet's reference to the config in its sidecar's record.
    pub config_reference: Option<ConfigReference>,
    /// The claim of the deployer whose manifests define this DaemonSet.
    pub claim: Option<Claim>,
    /// The deployers that have added tolerations to this DaemonSet as a target.
    pub targeting_deployers: Vec<Claim>,
    /// Whether the owner has removed an entry that a deployer added, and no sidecar has added the entry again.
    pub has_reverted_entry: bool,
}

impl DaemonSet {
    pub fn from_object(resource: &Resource, mut object: Value) -> serde_json::Result<Self> {
        // The API server omits `apiVersion` and `kind` from the items of a list.
        object.set_path(&["apiVersion"], resource.api_version.as_str());
        object.set_path(&["kind"], resource.kind.as_str());
        let object = &object;
        let id = ObjectId::from_object(object).with_default_namespace(true, "default");
        let claim = Claim::from_managed_object(object);
        // Use the claim: the ownerReferences of a managed object may contain only the deployer's ServiceAccount.
        let owner = match &claim {
            Some(claim) => Some(Owner::Object(OwnerReference::new("apps/v1", "Deployment", &claim.name, &claim.uid))),
            None => Owner::from_object(object),
        };
        let template = DaemonSetTemplate::from_daemon_set(object)?;
        let is_reverted = |entry: &AddedEntry| {
            entry.writers.iter().any(|writer| writer != COMMAND_WRITER)
                && entry.list_name == POD_TOLERATIONS_PATH.join(".")
                && !contains_ignoring_seconds(&template.tolerations, &entry.toleration)
        };
        Ok(Self {
            owner_references: OwnerReference::find_controller(object)
                .map_or_else(|| OwnerReference::list_from_object(object), |controller| vec![controller]),
            is_list_set_by_source: owner.as_ref().is_some_and(Owner::has_source)
                && is_set_by_source(object, &FieldPath::from_keys(&POD_TOLERATIONS_PATH)),
            is_helm_list_patched: owner.as_ref().and_then(Owner::as_helm_release).is_some()
                && is_patched(object, &FieldPath::from_keys(&POD_TOLERATIONS_PATH)),
            has_reverted_entry: AddedTolerations::from_object(object).entries.iter().any(is_reverted),
            uid: object.get_metadata("uid").as_text().to_owned(),
            labels: parse_labels(object.get_metadata("labels")),
            match_labels: parse_labels(object.get_path(&["spec", "selector", "matchLabels"])),
            updates_on_delete: updates_on_delete(object),
            is_handing_over: claim.is_some() && updates_on_delete(object) && !list_released_nodes(object).is_empty(),
            is_paused: is_paused(object),
            config_reference: ConfigReference::from_workload(object),
            inherits_tolerations: Directives::from_live_object(object).inherits_setting(Setting::Tolerations, &id),
            targeting_deployers: added::list_deployers(object),
            id,
            template,
            template_pod: AdmittedPod::from_spec(pod::get_spec(object)),
            fallback_pod_data: PodData::from_status(object),
            rollout: RolloutStatus::from_workload(object),
            owner,
            claim,
        })
    }

    pub fn get_namespace(&self) -> &str {
        self.id.namespace.as_deref().unwrap_or_default()
    }

    pub fn format_qualified_name(&self) -> String {
        format!("{}/{}", self.get_namespace(), self.id.name)
    }

    pub fn has_toleration(&self, toleration: &Toleration) -> bool {
        contains_ignoring_seconds(&self.template.tolerations, toleration)
    }

    /// Whether the DaemonSet has every one of `entries`, which indicates that its owner copies the list with those entries.
    pub fn has_all_tolerations(&self, entries: &[Toleration]) -> bool {
        entries.iter().all(|entry| self.has_toleration(entry))
    }
}
