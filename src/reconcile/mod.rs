//! One module per operation. Each executes a decision of `plan` or `targets`, and returns the outcome as data.

pub mod apply;
pub mod bundle_objects;
mod cluster_owner_users;
pub mod config_resource;
pub mod handover;
pub mod impact;
pub mod prune;
pub mod record;
pub mod targets;

use std::{cell::RefCell, fmt, rc::Rc};

use serde_json::Value;

use self::impact::ImpactReader;
use crate::{
    cluster::api::{Api, WriteMode},
    object::redact::Redactor,
    plan::ownership::Ownership,
    settings::{claim::Claim, toleration_source::TolerationSource},
};

/// The state that all writes of one sidecar share.
pub struct WriteContext {
    pub api: Api,
    pub mode: WriteMode,
    pub ownership: Rc<Ownership>,
    pub take_over_managers: Vec<String>,
    pub redactor: Redactor,
    pub impact_reader: ImpactReader,
    /// `None` while the Subscription is unknown or missing.
    pub toleration_source: Option<TolerationSource>,
    /// The claim of a newer pod of this Deployment. That pod may have pruned an object that is now absent.
    pub newer_pod_claim: RefCell<Option<Rc<Claim>>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeType {
    Created,
    Configured,
    Repaired,
    Replaced,
    /// Only the managed label, claim or ownerReferences changed.
    Claimed,
    /// This installation's ownerReferences were removed from another installation's object.
    Released,
    Pruned,
}

impl fmt::Display for ChangeType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Created => "created",
            Self::Configured => "configured",
            Self::Repaired => "repaired",
            Self::Replaced => "replaced",
            Self::Claimed => "claimed",
            Self::Released => "released",
            Self::Pruned => "pruned",
        })
    }
}

/// The states of one object before and after a dry run. `None` is an absent object.
#[derive(Debug, Clone, Default)]
pub struct Transition {
    pub before: Option<Value>,
    pub after: Option<Value>,
}
