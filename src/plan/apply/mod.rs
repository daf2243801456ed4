//! Selects the next step for one object. Decisions that require an API request are in `reconcile::apply`.

pub mod admission;
pub mod content;
pub mod data_keys;
pub mod exported_fields;
pub mod field_conflicts;
mod quota;
pub mod replace;
pub mod shared_fields;

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use self::content::DesiredContent;
use super::{
    DesiredObject,
    live::{LiveObject, field_ownership::Fingerprint},
    ownership::Ownership,
};
use crate::settings::claim::Claim;

/// The last successful apply: hashes of the request, and the fingerprint of the sidecar's fields in the response.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastApplied {
    #[serde(rename = "content")]
    pub content_hash: u64,
    #[serde(rename = "ownership")]
    pub ownership_hash: u64,
    #[serde(rename = "fingerprint")]
    pub fingerprint: Fingerprint,
}

/// The reason why no further write is sent.
#[derive(Debug, Clone, PartialEq)]
pub enum SyncOutcome {
    InSync,
    Paused,
    /// An input cannot be read, or the installation is being removed.
    Waiting,
    /// The update would lose a pod, or depends on such an update. Contains the reason and the remediation.
    Deferred(String),
    /// The update of a ConfigMap or Secret continues in [`super::ApplyStage::ConfigUpdates`].
    AwaitingDependencies,
    /// The object is being deleted, and still has the listed finalizers.
    Deleting(Vec<String>),
    Superseded(Rc<Claim>),
}

#[derive(Debug, Clone, PartialEq)]
pub enum ApplyStep<'a> {
    Done(SyncOutcome),
    /// Patch only the managed label, claim and ownerReferences.
    PatchOwnership,
    Apply(&'a Rc<DesiredContent>),
}

pub struct ApplyContext<'a> {
    pub desired: &'a DesiredObject,
    pub live: Option<&'a LiveObject>,
    pub last_applied: Option<LastApplied>,
    pub ownership: &'a Ownership,
    /// The last claim that superseded this sidecar. It also applies while the claim's holder replaces the object.
    pub superseding_claim: Option<&'a Rc<Claim>>,
    /// A newer claim whose holder is known to no longer exist.
    pub expired_claim: Option<&'a Claim>,
}

impl<'a> ApplyContext<'a> {
    pub fn select_next_step(&self) -> ApplyStep<'a> {
        let Self { desired, ownership, .. } = *self;
        let claim = self.live.map_or(self.superseding_claim, |live| live.claim.as_ref());
        if let Some(claim) = claim
            && ownership.is_superseded_by(claim, desired)
            && self.expired_claim != Some(claim.as_ref())
        {
            return ApplyStep::Done(SyncOutcome::Superseded(claim.clone()));
        }
        let Some(live) = self.live else {
            return desired.content.as_ref().map_or(ApplyStep::Done(SyncOutcome::Waiting), ApplyStep::Apply);
        };
        if let Some(finalizers) = &live.pending_finalizers {
            return ApplyStep::Done(SyncOutcome::Deleting(finalizers.clone()));
        }
        let is_ownership_current = ownership.is_current(desired, live);
        let finish_or_patch =
            |outcome| if is_ownership_current { ApplyStep::Done(outcome) } else { ApplyStep::PatchOwnership };
        match &desired.content {
            _ if live.is_paused => finish_or_patch(SyncOutcome::Paused),
            None => finish_or_patch(SyncOutcome::Waiting),
            Some(content) if has_already_run(desired, content, live) => finish_or_patch(SyncOutcome::InSync),
            Some(_) if ownership.needs_patch(desired, live) => ApplyStep::PatchOwnership,
            Some(content) if is_ownership_current && self.is_in_sync(content, live) => {
                ApplyStep::Done(SyncOutcome::InSync)
            }
            Some(content) => ApplyStep::Apply(content),
        }
    }

    /// Whether the last successful apply had the same content as `desired`.
    pub fn has_applied_content(&self) -> bool {
        self.last_applied
            .zip(self.desired.content.as_ref())
            .is_some_and(|(last_applied, content)| last_applied.content_hash == content.hash)
    }

    /// Whether the desired content and ownership are unchanged since the last apply, so that any difference is an
    /// external edit.
    pub fn is_drift(&self) -> bool {
        self.has_applied_content()
            && self
                .last_applied
                .is_some_and(|last_applied| last_applied.ownership_hash == self.ownership.compute_hash(self.desired))
    }

    pub fn is_restart_required(&self) -> bool {
        self.last_applied.zip(self.live).is_some_and(|(last_applied, live)| {
            live.rollout.has_pods && last_applied.fingerprint.template_hash != live.fingerprint.template_hash
        })
    }

    fn is_in_sync(&self, content: &DesiredContent, live: &LiveObject) -> bool {
        let manages_replicas = content.sets_replicas && !self.desired.is_autoscaled;
        let matches_live_fingerprint = |LastApplied { fingerprint, .. }| {
            let replicas = if manages_replicas { fingerprint.replicas } else { live.fingerprint.replicas };
            Fingerprint { replicas, ..fingerprint } == live.fingerprint
        };
        self.is_drift()
            && self.last_applied.is_some_and(matches_live_fingerprint)
            && self.desired.manifest_owners.iter().all(|owner| live.is_owned_by(&owner.uid))
    }
}

fn has_already_run(desired: &DesiredObject, content: &DesiredContent, live: &LiveObject) -> bool {
    desired.id.is_job_or_pod() && (!desired.is_replaceable || content.digest == live.content_digest)
}
