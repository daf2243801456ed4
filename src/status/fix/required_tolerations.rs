//! Computes the tolerations that close a DaemonSet's coverage gaps, and the taints to exclude from suggestions.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use crate::{
    scheduling::{Node, NodeState},
    status::{node_status::NodeStatus, query::CoverageCriteria, report::Coverage},
    toleration::{
        Toleration,
        patch::TolerationChange,
        taint::{EvictionTime, Taint},
    },
};

/// If a taint key has more values than this, a single `Exists` toleration is suggested instead of one per value.
const MAX_VALUES_PER_KEY: usize = 3;

#[derive(Debug, Clone, Default)]
pub struct RequiredTolerations {
    pub desired_tolerations: Vec<Toleration>,
    /// The existing tolerations whose `tolerationSeconds` cause an eviction. `desired_tolerations` contains their
    /// replacements.
    pub time_limited_tolerations: Vec<Toleration>,
    /// The taints for which the namespace's `tolerationsWhitelist` allows no toleration.
    pub forbidden_taints: BTreeSet<Taint>,
    /// The nodes that need `desired_tolerations`.
    pub nodes: Vec<Rc<Node>>,
}

/// The reason that no toleration is suggested for a taint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SuppressionReason {
    ReservedNode,
    WindowsNode,
    ControlPlaneNode,
    StartupTaint,
    TransientTaint,
}

impl RequiredTolerations {
    /// Computes the tolerations that close the gaps of `selected_coverages`. The DaemonSets of `sibling_coverages`
    /// share the same setting and are rolled out too, so the result also covers their stranded pods, but not their
    /// other gaps. A node that has one of `omitted_taints` is skipped, and no toleration matches such a taint.
    pub fn from_coverages(
        selected_coverages: &[&Coverage],
        sibling_coverages: &[&Coverage],
        omitted_taints: &[Taint],
        criteria: &CoverageCriteria,
    ) -> Self {
        if !criteria.requested_tolerations.is_empty() {
            return Self::from_request(selected_coverages, &criteria.requested_tolerations);
        }
        let affected_coverages = [selected_coverages, sibling_coverages].concat();
        let is_allowed = |toleration: &Toleration| {
            affected_coverages.iter().all(|coverage| coverage.allows_toleration(toleration))
                && !omitted_taints.iter().any(|taint| toleration.tolerates_taint(taint))
        };
        let find_allowed_toleration =
            |taint: &Taint| [taint.to_toleration(), taint.to_exact_toleration()].into_iter().find(is_allowed);
        let mut required = Self::default();
        let mut untolerated_taints = BTreeSet::new();
        for (index, coverage) in affected_coverages.iter().enumerate() {
            let is_sibling = index >= selected_coverages.len();
            let is_control_plane_only = selects_only_control_plane(coverage);
            // The pod does not tolerate these taints permanently, so any matching toleration has `tolerationSeconds`.
            let find_time_limited =
                |taint: &Taint| taint.find_toleration(&coverage.daemon_set.template.pod_tolerations);
            let build_unbounded = |taint: &Taint| {
                find_time_limited(taint)
                    .filter(|toleration| !toleration.matches_any_key())
                    .map(Toleration::to_unbounded)
            };
            let is_forbidden = |taint: &&Taint| match build_unbounded(taint) {
                Some(toleration) => !is_allowed(&toleration),
                None => find_allowed_toleration(taint).is_none(),
            };
            for status in &coverage.node_statuses {
                if is_sibling && status.state != NodeState::Stranded {
                    continue;
                }
                let taints = find_taints_to_tolerate(coverage, status, is_control_plane_only, criteria);
                let forbidden_taints: Vec<Taint> = taints.iter().copied().filter(is_forbidden).cloned().collect();
                if !forbidden_taints.is_empty() {
                    required.forbidden_taints.extend(forbidden_taints);
                    continue;
                }
                if !taints.is_empty() {
                    required.nodes.push(status.node.clone());
                }
                for taint in taints {
                    if let Some(toleration) = find_time_limited(taint)
                        && !required.time_limited_tolerations.contains(toleration)
                    {
                        required.time_limited_tolerations.push(toleration.clone());
                    }
                    if let Some(toleration) = build_unbounded(taint) {
                        if !required.desired_tolerations.contains(&toleration) {
                            required.desired_tolerations.push(toleration);
                        }
                    } else {
                        untolerated_taints.insert(taint);
                    }
                }
            }
        }
        let mut taints_by_key: BTreeMap<(&str, &str), Vec<&Taint>> = BTreeMap::new();
        for taint in untolerated_taints {
            taints_by_key.entry((&taint.key, &taint.effect)).or_default().push(taint);
        }
        for ((key, effect), taints) in taints_by_key {
            let exists_toleration =
                Taint { key: key.to_owned(), value: String::new(), effect: effect.to_owned() }.to_toleration();
            if (taints.len() > MAX_VALUES_PER_KEY || taints.iter().any(|taint| taint.value.is_empty()))
                && is_allowed(&exists_toleration)
            {
                required.desired_tolerations.push(exists_toleration);
            } else {
                required.desired_tolerations.extend(taints.into_iter().filter_map(find_allowed_toleration));
            }
        }
        required
    }

    fn from_request(coverages: &[&Coverage], requested: &[Toleration]) -> Self {
        let mut required = Self { desired_tolerations: requested.to_vec(), ..Self::default() };
        required.desired_tolerations.retain(|entry| {
            !coverages.iter().all(|coverage| entry.is_effective_in(&coverage.daemon_set.template.tolerations))
        });
        for status in coverages.iter().flat_map(|coverage| &coverage.node_statuses) {
            if status.taints.iter().any(|taint| taint.find_toleration(requested).is_some()) {
                required.nodes.push(status.node.clone());
            }
        }
        required
    }

    pub fn format_tolerations(&self) -> String {
        self.desired_tolerations.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }

    /// Returns whether [`Self::compute_changes`] for `current_tolerations` removes every time limit.
    pub fn can_remove_time_limits(&self, current_tolerations: &[Toleration]) -> bool {
        self.time_limited_tolerations.iter().all(|toleration| current_tolerations.contains(toleration))
    }

    /// Computes the changes that add `desired_tolerations` to `current_tolerations`.
    ///
    /// Kubernetes uses the first toleration that matches a taint, so `tolerationSeconds` is removed in place. If the
    /// time-limited toleration matches every key, the new tolerations are prepended instead: removing that limit
    /// would also tolerate every fencing taint permanently.
    pub fn compute_changes(&self, current_tolerations: &[Toleration]) -> Vec<TolerationChange> {
        let mut changes = Vec::new();
        for (index, current) in current_tolerations.iter().enumerate() {
            if self.desired_tolerations.iter().any(|desired| desired.has_longer_duration(current)) {
                changes.push(TolerationChange::RemoveTimeLimit(index));
            }
        }
        let wildcard_limit_index = current_tolerations
            .iter()
            .position(|toleration| toleration.matches_any_key() && toleration.get_seconds().is_some());
        let effective_tolerations = &current_tolerations[..wildcard_limit_index.unwrap_or(current_tolerations.len())];
        for desired in &self.desired_tolerations {
            if effective_tolerations.iter().any(|current| current.matches_ignoring_seconds(desired)) {
                continue;
            }
            if wildcard_limit_index.is_some() {
                changes.push(TolerationChange::Prepend(desired.clone()));
            } else {
                changes.push(TolerationChange::Append(desired.clone()));
            }
        }
        changes
    }
}

/// Returns the taints that cause a gap in `coverage` but for which no toleration is suggested, each with the reason.
pub fn find_suppressed_taints<'a>(
    coverage: &'a Coverage,
    criteria: &CoverageCriteria,
) -> Vec<(SuppressionReason, &'a NodeStatus, &'a Taint)> {
    let is_control_plane_only = selects_only_control_plane(coverage);
    let desired_tolerations = RequiredTolerations::from_coverages(&[coverage], &[], &[], criteria).desired_tolerations;
    let mut suppressed_taints = Vec::new();
    for status in coverage.node_statuses.iter().filter(|status| is_in_scope(status, criteria)) {
        let node_reason = get_suppression_reason(coverage, status, is_control_plane_only);
        for taint in &status.taints {
            let is_ignored = !status.is_required && criteria.ignores_taint(taint);
            // A toleration for the same taint may already be suggested because of another node.
            if is_ignored || taint.find_toleration(&desired_tolerations).is_some() {
                continue;
            }
            if taint.is_startup() && status.has_overdue_startup_taint && node_reason.is_none() {
                suppressed_taints.push((SuppressionReason::StartupTaint, status, taint));
            } else if taint.is_transient() {
                suppressed_taints.push((SuppressionReason::TransientTaint, status, taint));
            } else if let Some(reason) = node_reason {
                suppressed_taints.push((reason, status, taint));
            }
        }
    }
    suppressed_taints
}

fn selects_only_control_plane(coverage: &Coverage) -> bool {
    coverage.iter_selected_nodes().all(|node| node.node.is_control_plane())
}

fn get_suppression_reason(
    coverage: &Coverage,
    status: &NodeStatus,
    is_control_plane_only: bool,
) -> Option<SuppressionReason> {
    if status.node.excludes_daemon_sets() && status.state == NodeState::Blocked {
        return Some(SuppressionReason::ReservedNode);
    }
    if status.node.is_windows() && !coverage.daemon_set.template.targets_windows {
        return Some(SuppressionReason::WindowsNode);
    }
    let allows_control_plane = status.is_required
        || is_control_plane_only
        || status.state != NodeState::Blocked
        || was_covered(coverage, status);
    (!allows_control_plane && status.taints.iter().any(Taint::is_control_plane))
        .then_some(SuppressionReason::ControlPlaneNode)
}

/// Whether the DaemonSet's previous revision tolerated the taints that block its current revision.
fn was_covered(coverage: &Coverage, status: &NodeStatus) -> bool {
    status.taints.iter().all(|taint| taint.find_toleration(&coverage.previous_tolerations).is_some())
}

/// With `--node` or `--node-selector`, fixes are for those nodes only. With `--taint`, they are not for a node that
/// another taint blocks anyway.
fn is_in_scope(status: &NodeStatus, criteria: &CoverageCriteria) -> bool {
    let is_blocked_anyway = status.state == NodeState::Blocked
        && status.taints.iter().any(|taint| !criteria.simulated_taints.contains(taint));
    (!criteria.has_node_selection() || criteria.selects_node(&status.node))
        && (criteria.simulated_taints.is_empty() || !is_blocked_anyway)
}

/// Returns the taints on the node of `status` that need a toleration. The result is empty if the node is ignored or
/// has a [`SuppressionReason`], because tolerating its other taints would not make it schedulable.
fn find_taints_to_tolerate<'a>(
    coverage: &Coverage,
    status: &'a NodeStatus,
    is_control_plane_only: bool,
    criteria: &CoverageCriteria,
) -> Vec<&'a Taint> {
    if status.taints.is_empty()
        || status.is_ignored
        || !is_in_scope(status, criteria)
        || get_suppression_reason(coverage, status, is_control_plane_only).is_some()
    {
        return Vec::new();
    }
    // The taint keeps every other DaemonSet off the node too, and only the one that removes it may tolerate it.
    let tolerates_startup = status.is_required || was_covered(coverage, status);
    let needs_toleration = |taint: &&Taint| {
        taint.blocks_scheduling()
            && (!taint.is_transient() || (tolerates_startup && taint.is_startup()))
            && taint.get_eviction_time(&coverage.daemon_set.template.pod_tolerations) != EvictionTime::Never
            && (status.is_required || !criteria.ignores_taint(taint))
    };
    status.node.taints.iter().filter(needs_toleration).collect()
}
