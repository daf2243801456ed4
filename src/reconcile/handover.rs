//! Executes one step of a [`Handover`].

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    ChangeType, Transition, WriteContext,
    apply::owns_tolerations,
    impact::{admission, describe_deferral},
};
use crate::{
    cluster::{
        api::WriteMode,
        error::ApiError,
        retry::{Attempt, retry_on_conflict},
    },
    object::{Json, ObjectId},
    plan::{
        DesiredObject,
        apply::admission::{AdmissionResult, PodDryRun},
        prune::Orphan,
    },
    scheduling::impact::{
        Impact, WritePermit, WriteRule,
        handover::{
            Handover, HandoverData, HandoverEvaluator, HandoverInput, HandoverMember, HandoverState, ReleaseTriggers,
            list_released_nodes, release_nodes,
        },
    },
    scheduling::{Pod, StartupState},
};

/// The state of a handover that is not complete.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HandoverStatus {
    /// The handover makes progress whenever `pending_count` reaches a new minimum.
    InProgress { pending_count: usize, detail: String },
    /// The handover continues only after a change by the user. Contains the reason and the remediation.
    Blocked(String),
}

pub struct HandoverStep {
    /// For each predecessor, the permit to delete it, or the reason why it is retained.
    pub outcomes: Vec<Result<(Option<WritePermit>, Impact), HandoverStatus>>,
    pub changes: Vec<(ObjectId, ChangeType, Transition)>,
    /// A message for each check that was skipped because a permission is missing.
    pub skipped_checks: Vec<String>,
}

/// The DaemonSets or detached pods that give up their nodes.
pub enum Predecessors<'a> {
    DaemonSets(&'a [&'a Value]),
    /// `daemon_set` is reconstructed from one of `pods`, and has their `owner_uid`.
    DetachedPods {
        id: &'a ObjectId,
        daemon_set: &'a Value,
        pods: Vec<(Pod, StartupState)>,
    },
}

pub struct HandoverEvaluation {
    pub handover: Handover,
    /// `None` if the handover is complete.
    pub status: Option<HandoverStatus>,
    /// A message for each check that was skipped because a permission is missing.
    pub skipped_checks: Vec<String>,
}

/// Releases the next nodes of `predecessors`. The caller deletes a predecessor once it receives a permit.
pub async fn advance_handover(
    context: &WriteContext,
    predecessors: &[Orphan],
    successors: &[&Value],
    is_stalled: bool,
) -> Result<HandoverStep, ApiError> {
    let objects: Vec<&Value> = predecessors.iter().map(|orphan| &orphan.object).collect();
    let HandoverEvaluation { handover, status, skipped_checks } =
        evaluate_handover(context, Predecessors::DaemonSets(&objects), successors, is_stalled).await?;
    let mut step = HandoverStep { outcomes: Vec::new(), changes: Vec::new(), skipped_checks };
    for (predecessor, impact) in predecessors.iter().zip(&handover.impacts) {
        let id = &predecessor.desired.id;
        if let Some(permit) = handover.approve_release(id) {
            step.changes.extend(send_release(context, predecessor, &handover.nodes_to_release, &permit).await?);
        }
        step.outcomes.push(match &status {
            Some(status) => Err(status.clone()),
            None => Ok((handover.approve_deletion(id), impact.clone())),
        });
    }
    Ok(step)
}

pub async fn evaluate_handover(
    context: &WriteContext,
    predecessors: Predecessors<'_>,
    successors: &[&Value],
    is_stalled: bool,
) -> Result<HandoverEvaluation, ApiError> {
    let (objects, members, daemon_sets, detached_pods) = match predecessors {
        Predecessors::DaemonSets(objects) => {
            (objects.to_vec(), parse_members(objects)?, [objects, successors].concat(), Vec::new())
        }
        Predecessors::DetachedPods { id, daemon_set, pods } => {
            let members = parse_members(&[daemon_set])?.into_iter().map(|member| member.into_detached(id.clone()));
            (vec![daemon_set], members.collect(), successors.to_vec(), pods)
        }
    };
    let successor_members = parse_members(successors)?;
    let is_prediction = context.mode == WriteMode::DryRun
        && successor_members.iter().any(|member| !member.rollout.is_generation_observed);
    let mut triggers = ReleaseTriggers { is_stalled, is_quota_full: false };
    let mut rejection = None;
    for (successor, member) in successors.iter().zip(&successor_members) {
        if member.rollout.has_missing_pods {
            match check_missing_pods(context, successor, &objects).await? {
                Ok(is_quota_full) => triggers.is_quota_full |= is_quota_full,
                Err(reason) => rejection = Some(format!("the pods of {} are not admitted: {reason}", member.id)),
            }
        }
    }
    let rule = WriteRule::Sidecar { owns_removed_tolerations: objects.iter().copied().all(owns_tolerations) };
    let mut evaluator = HandoverEvaluator::new(HandoverInput {
        predecessors: &members,
        successors: &successor_members,
        rule,
        data: HandoverData::NodesAndPods,
        triggers,
        is_prediction,
    });
    for (pod, startup_state) in detached_pods {
        evaluator.add_pod(pod, startup_state);
    }
    let mut skipped_checks = Vec::new();
    let mut handover = context.impact_reader.evaluate_handover(&daemon_sets, evaluator, &mut skipped_checks).await?;
    if rejection.is_some() {
        handover.nodes_to_release.clear();
    }
    let status = match &handover.state {
        HandoverState::Complete => None,
        HandoverState::InProgress { pending_count, detail } => Some(HandoverStatus::InProgress {
            pending_count: *pending_count,
            detail: rejection.unwrap_or_else(|| detail.clone()),
        }),
        HandoverState::NoEligibleNode => Some(HandoverStatus::Blocked(describe_missing_nodes(successors))),
        HandoverState::WouldLosePod => {
            let blocking = handover.impacts.iter().find(|impact| impact.approve_write(rule).is_none());
            let source = context.toleration_source.as_ref();
            Some(HandoverStatus::Blocked(blocking.map_or_default(|impact| describe_deferral(source, impact, rule))))
        }
    };
    Ok(HandoverEvaluation { handover, status, skipped_checks })
}

/// Returns `None` once the DaemonSet `desired` has replaced the pods that it took over, and one of its pods is available.
pub async fn read_replacement_status(context: &WriteContext, desired: &DesiredObject) -> Option<HandoverStatus> {
    let daemon_set = match context.api.to_object_api(&desired.resource, &desired.id).get_object().await {
        Ok(daemon_set) => daemon_set?,
        Err(error) => return Some(HandoverStatus::InProgress { pending_count: 0, detail: error.to_string() }),
    };
    let (pending_count, detail) = HandoverMember::from_daemon_set(&daemon_set).ok()?.find_pending_rollout()?;
    Some(HandoverStatus::InProgress { pending_count, detail })
}

fn parse_members(daemon_sets: &[&Value]) -> Result<Vec<HandoverMember>, ApiError> {
    let members: Result<_, _> = daemon_sets.iter().copied().map(HandoverMember::from_daemon_set).collect();
    members.map_err(|error| ApiError::Rejected(format!("the pod template is invalid: {error}")))
}

fn describe_missing_nodes(successors: &[&Value]) -> String {
    let ids: Vec<String> = successors.iter().map(|successor| ObjectId::from_object(successor).to_string()).collect();
    format!("no Ready node matches the node selector and tolerations of {}", ids.join(" or "))
}

/// Returns whether the missing pods of `successor` wait for the quota that `predecessors` use, or else the reason why
/// the pods are rejected.
async fn check_missing_pods(
    context: &WriteContext,
    successor: &Value,
    predecessors: &[&Value],
) -> Result<Result<bool, String>, ApiError> {
    let (reader, id) = (&context.impact_reader, ObjectId::from_object(successor));
    Ok(match admission::dry_run_pod(reader, &id, successor).await {
        PodDryRun::Created(_) | PodDryRun::Forbidden(_) => Ok(false),
        PodDryRun::Denied(reason) | PodDryRun::RequestFailed(reason) => Err(reason),
        PodDryRun::QuotaExceeded(_) => {
            match admission::check_pod_admission(reader, &id, successor, predecessors).await? {
                AdmissionResult::Admitted => Ok(true),
                AdmissionResult::Rejected(reason) | AdmissionResult::Unverified(reason) => Err(reason),
            }
        }
    })
}

/// Returns a change only for the first release of `predecessor`, so that a large cluster gets no Event per node.
async fn send_release(
    context: &WriteContext,
    predecessor: &Orphan,
    node_names: &BTreeSet<String>,
    permit: &WritePermit,
) -> Result<Option<(ObjectId, ChangeType, Transition)>, ApiError> {
    let id = &predecessor.desired.id;
    let object_api = context.api.to_object_api(&predecessor.desired.resource, id);
    let mut before = predecessor.object.clone();
    let after = retry_on_conflict(async || {
        let after = release_nodes(&before, node_names);
        if after == before {
            return Ok(Attempt::Done(None));
        }
        match object_api.send_json_patch(&before, &after, context.mode, Some(permit)).await {
            Err(error) if error.is_conflict() => {}
            result => return result.map(|after| Attempt::Done(Some(after))),
        }
        // Only a status update leaves the evaluation valid.
        let is_unchanged = |current: &Value| {
            ["uid", "generation", "annotations"].iter().all(|key| current.get_metadata(key) == before.get_metadata(key))
        };
        before = object_api.get_object().await?.filter(is_unchanged).ok_or(ApiError::CheckUnavailable(
            "the DaemonSet was modified during the evaluation of its handover".to_owned(),
        ))?;
        Ok(Attempt::Retry)
    })
    .await?;
    if after.is_some() && context.mode == WriteMode::Write {
        let names: Vec<&str> = node_names.iter().map(String::as_str).collect();
        tracing::info!("{id} releases nodes to its successor: {}", names.join(", "));
    }
    let is_reported = after.is_some() && (context.mode == WriteMode::DryRun || list_released_nodes(&before).is_empty());
    Ok(is_reported.then(|| (id.clone(), ChangeType::Configured, Transition { before: Some(before), after })))
}
