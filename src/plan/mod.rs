//! Computes the writes to perform. Each safety rule is a pure function; this module sends no API request.
//!
//! | Rule | Function |
//! |---|---|
//! | Which config to use if the Subscription is missing | [`record::config::resolve_fallback_config`] |
//! | Which `spec` an absent config resource gets | [`record::spec::resolve_fallback_spec`] |
//! | The next write to an object | [`apply::ApplyContext::select_next_step`] |
//! | Whether OLM may delete the previous deployer | [`readiness::is_ready`] |
//! | When drift may be repaired | [`record::repair_backoff::RepairBackoff::schedule_repair`] |
//! | Which keys of a Secret or ConfigMap are retained | [`apply::data_keys::retain_live_values`] |
//! | Whether an object may be replaced | [`apply::replace::find_skip_reason`], [`apply::admission::evaluate_admission`] |
//! | Whether an object may be pruned | [`prune::decide_prune`], [`prune::in_use::find_dependent`] |
//! | Whether an uninstall may delete cluster-scoped RBAC objects | [`ownership::cluster_owner::select_label_action`] |

pub mod apply;
pub mod catalog;
pub mod diff;
pub mod health;
pub mod live;
pub mod ownership;
pub mod prune;
pub mod readiness;
pub mod record;
pub mod rendered;

use std::{collections::BTreeSet, rc::Rc};

use self::apply::content::DesiredContent;
use crate::{
    manifest::directives::Lifetime,
    object::{ObjectId, kinds::Resource, owner::OwnerReference, pod},
};

/// The order in which objects are applied. Objects in the same stage are applied concurrently.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApplyStage {
    CrdsAndNamespaces,
    Dependencies,
    /// The API server rejects a binding whose role does not exist yet.
    Bindings,
    /// Updates to a ConfigMap or Secret that a workload with a pending update uses. Whether such an update is deferred
    /// depends on the objects of the previous stages.
    ConfigUpdates,
    Workloads,
    /// Applied last, because a webhook can block other requests until its backend workload is running.
    Webhooks,
}

impl ApplyStage {
    pub fn from_object_id(id: &ObjectId) -> Self {
        if id.is_crd() || id.is_kind("", "Namespace") {
            Self::CrdsAndNamespaces
        } else if id.is_binding() {
            Self::Bindings
        } else if id.intercepts_requests() {
            Self::Webhooks
        } else if pod::get_template_path(id).is_some() {
            Self::Workloads
        } else {
            Self::Dependencies
        }
    }
}

/// The desired state of one object on this cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct DesiredObject {
    pub id: ObjectId,
    pub resource: Resource,
    /// `None` while an input cannot be read. Only the managed label, claim and ownerReferences are then written.
    pub content: Option<Rc<DesiredContent>>,
    pub lifetime: Lifetime,
    pub is_replaceable: bool,
    /// Whether the manifests contain the object's CRD, in which case its kind may not be served immediately.
    pub has_manifest_crd: bool,
    /// Whether an autoscaler in the manifests controls `spec.replicas`.
    pub is_autoscaled: bool,
    pub manifest_owners: Vec<OwnerReference>,
    /// See [`crate::manifest::directives::Directives::placeholder_keys`].
    pub placeholder_keys: BTreeSet<String>,
}

impl DesiredObject {
    /// Creates a desired object of a built-in kind with [`Lifetime::Deployer`].
    pub fn new(resource: Resource, id: ObjectId, content: Option<Rc<DesiredContent>>) -> Self {
        Self {
            id,
            resource,
            content,
            lifetime: Lifetime::Deployer,
            is_replaceable: false,
            has_manifest_crd: false,
            is_autoscaled: false,
            manifest_owners: Vec::new(),
            placeholder_keys: BTreeSet::new(),
        }
    }

    pub fn get_stage(&self) -> ApplyStage {
        ApplyStage::from_object_id(&self.id)
    }

    pub fn is_workload(&self) -> bool {
        pod::get_template_path(&self.id).is_some()
    }
}
