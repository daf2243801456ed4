//! Decides whether a write to a workload may proceed.

use super::{
    Impact, LossCause, NodeImpact,
    handover::{Handover, HandoverState},
};
use crate::{
    object::ObjectId,
    scheduling::{Pod, PodPhase},
};

/// Proof that a write to one workload was evaluated. Only this module constructs a permit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WritePermit(ObjectId);

/// Selects the impacts that block a write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteRule {
    /// `tolerate`, and the fixes that `status` prints: every lost or unschedulable node blocks the write.
    Command,
    /// `tolerate --force`: nothing blocks the write.
    Forced,
    /// Only a loss that nobody requested blocks the write. `owns_removed_tolerations` is false if another client may
    /// have added a toleration that the write removes.
    Sidecar { owns_removed_tolerations: bool },
}

impl WriteRule {
    pub fn blocks_impact(self, impact: &NodeImpact) -> bool {
        match (self, impact) {
            (Self::Forced, _)
            | (Self::Sidecar { .. }, NodeImpact::Lost(LossCause::SelectorNarrowed))
            | (_, NodeImpact::Unprotected(_) | NodeImpact::Restarted | NodeImpact::Gained) => false,
            (Self::Sidecar { owns_removed_tolerations }, _) if impact.is_toleration_removal() => {
                !owns_removed_tolerations
            }
            (_, NodeImpact::Lost(_)) => impact.is_problem(),
            (_, NodeImpact::Unschedulable(_)) => self == Self::Command,
        }
    }
}

impl Impact {
    /// Returns `None` if `rule` blocks the write. [`Self::describe_blocking_reasons`] gives the reasons.
    pub fn approve_write(&self, rule: WriteRule) -> Option<WritePermit> {
        let is_blocked = (self.startup_failure.is_some() && rule != WriteRule::Forced)
            || self.groups.keys().any(|impact| rule.blocks_impact(impact));
        if is_blocked { None } else { Some(WritePermit(self.id.clone())) }
    }

    /// Like [`Self::approve_write`], but also blocks a replacement that would delete all `pod_count` pods of the
    /// DaemonSet and start none.
    pub fn approve_replacement(&self, rule: WriteRule, pod_count: usize) -> Option<WritePermit> {
        let is_loss = |impact: &NodeImpact| matches!(impact, NodeImpact::Lost(_)) && impact.is_problem();
        let losses = self.groups.iter().filter(|(impact, _)| is_loss(impact));
        let loses_all_pods = losses.map(|(_, group)| group.node_count).sum::<usize>() >= pod_count.max(1)
            && !self.groups.contains_key(&NodeImpact::Gained)
            && !self.groups.contains_key(&NodeImpact::Restarted);
        if loses_all_pods { None } else { self.approve_write(rule) }
    }
}

impl Handover {
    /// Permits the predecessor `id` to release [`Self::nodes_to_release`].
    pub fn approve_release(&self, id: &ObjectId) -> Option<WritePermit> {
        (self.has_predecessor(id) && !self.nodes_to_release.is_empty()).then(|| WritePermit(id.clone()))
    }

    pub fn approve_deletion(&self, id: &ObjectId) -> Option<WritePermit> {
        (self.has_predecessor(id) && self.state == HandoverState::Complete).then(|| WritePermit(id.clone()))
    }

    /// Permits the deletion of the detached `pod` of a predecessor. An unscheduled pod serves no node.
    pub fn approve_pod_deletion(&self, id: &ObjectId, pod: &Pod) -> Option<WritePermit> {
        let is_released = self.state == HandoverState::Complete || self.nodes_to_release.contains(&*pod.node_name);
        (is_released || matches!(pod.phase, PodPhase::Unscheduled(_))).then(|| WritePermit(id.clone()))
    }

    fn has_predecessor(&self, id: &ObjectId) -> bool {
        self.impacts.iter().any(|impact| impact.id == *id)
    }
}

impl WritePermit {
    /// Permits a write that restores a template that was already applied, which is a drift repair. Each digest
    /// identifies a template.
    pub fn from_applied_template<T: PartialEq + Copy>(
        id: &ObjectId,
        applied: Option<T>,
        desired: Option<T>,
    ) -> Option<Self> {
        (applied.is_some() && applied == desired).then(|| Self(id.clone()))
    }

    pub fn covers_object(&self, id: &ObjectId) -> bool {
        self.0 == *id
    }
}
