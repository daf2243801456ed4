//! Reads the inputs of an [`Impact`] from the cluster. Every write to a pod template is evaluated here.
//!
//! A missing permission skips only the check that needs it. Any other failed read fails the evaluation.

pub mod admission;

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as core;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{
    cluster::{
        api::Api,
        error::ApiError,
        node_pods,
        pages::{PagedList, ReadConsistency},
        watch::ListScope,
    },
    object::{
        Json, ObjectId,
        kinds::Resource,
        pod,
        redact::Redactor,
        references::{PodSpecReference, list_references},
        rollout::{self, RolloutStatus},
        selector::parse_labels,
    },
    plan::apply::admission::PodDryRun,
    scheduling::{
        DaemonSetTemplate, Interner, Node, NodeMessage, Pod, PodMessage, StartupState,
        impact::{
            AdmittedPod, DaemonSetChange, Impact, ImpactEvaluator, PodData, StartupFailure, WriteRule,
            handover::{Handover, HandoverData, HandoverEvaluator},
        },
    },
    settings::toleration_source::TolerationSource,
    toleration::Toleration,
};

/// Smaller than the default page size, because one page determines the peak memory of an evaluation.
const PAGE_SIZE: u32 = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadAccess {
    /// `tolerate`, with the user's permissions.
    Command,
    Sidecar,
    /// A sidecar with the permissions that `package` grants: no Secrets, and no pods or ConfigMaps outside the install
    /// namespace. Such reads are not attempted.
    PackagedSidecar,
}

pub struct ImpactReader {
    api: Api,
    access: ReadAccess,
    redactor: Redactor,
    /// In a dry run, the names of the objects in the manifests. A real run creates these objects before their
    /// dependents.
    simulated_names: BTreeSet<String>,
    /// Held during an evaluation, so that one page is in memory at a time. For [`ReadAccess::Command`], contains the
    /// nodes after the first evaluation.
    node_cache: Mutex<Option<Vec<Node>>>,
}

impl ImpactReader {
    pub fn new(api: Api, access: ReadAccess, redactor: Redactor, simulated_names: BTreeSet<String>) -> Self {
        Self { api, access, redactor, simulated_names, node_cache: Mutex::default() }
    }

    pub fn is_packaged_sidecar(&self) -> bool {
        self.access == ReadAccess::PackagedSidecar
    }

    /// Whether a dry run failed only because of a missing dependency that a real run creates first.
    pub fn is_simulated_dependency_error(&self, error: &ApiError) -> bool {
        self.simulated_names.iter().any(|name| error.is_missing_dependency(name))
    }

    /// Evaluates the update of the live workload `before` to `after`. Every pod must be protected by
    /// `requested_tolerations` afterwards.
    pub async fn evaluate_update(
        &self,
        before: &Value,
        after: &Value,
        requested_tolerations: &[Toleration],
    ) -> Result<Impact, ApiError> {
        self.evaluate_update_with_probe(before, after, requested_tolerations, before.get_name()).await
    }

    /// Like [`Self::evaluate_update`], but derives the name of the dry-run pod from `probe_prefix`.
    pub async fn evaluate_update_with_probe(
        &self,
        before: &Value,
        after: &Value,
        requested_tolerations: &[Toleration],
        probe_prefix: &str,
    ) -> Result<Impact, ApiError> {
        let id = ObjectId::from_object(before);
        let is_template_changed = pod::get_template(before) != pod::get_template(after);
        let is_daemon_set = id.is_kind("apps", "DaemonSet");
        let has_pods = RolloutStatus::from_workload(before).has_pods;
        let may_affect_nodes = is_template_changed
            || (rollout::updates_on_delete(before)
                && !(rollout::updates_on_delete(after) && requested_tolerations.is_empty()))
            || requested_tolerations.iter().any(|entry| !entry.is_effective_in(&read_tolerations(after)));
        // A DaemonSet that its controller has never observed has no pods, like a new DaemonSet.
        let evaluates_nodes = is_daemon_set && may_affect_nodes && !before["status"]["observedGeneration"].is_null();

        let mut skipped_checks = Vec::new();
        let mut admitted_pod = AdmittedPod::from_spec(pod::get_spec(after));
        let mut startup_failure = None;
        let starts_rollout = rollout::updates_on_delete(before) && !rollout::updates_on_delete(after);
        if (is_template_changed || starts_rollout) && (has_pods || evaluates_nodes) {
            let probe_id = ObjectId { name: probe_prefix.to_owned(), ..id.clone() };
            let dry_run = admission::dry_run_pod(self, &probe_id, after).await;
            match &dry_run {
                PodDryRun::Created(pod) if !pod.is_null() => admitted_pod = AdmittedPod::from_spec(&pod["spec"]),
                PodDryRun::Forbidden(reason) => {
                    skipped_checks.push(format!("updates are not checked for rejected pods: {reason}"));
                }
                _ => {}
            }
            startup_failure = self.find_startup_failure(before, after, dry_run, &mut skipped_checks).await?;
        }
        let mut impact = Impact::new(id.clone(), startup_failure.clone());
        if evaluates_nodes {
            let parse_template = |daemon_set| {
                DaemonSetTemplate::from_daemon_set(daemon_set)
                    .map_err(|error| ApiError::Rejected(format!("the pod template is invalid: {error}")))
            };
            let change = DaemonSetChange {
                id: &id,
                uid: before.get_metadata("uid").as_text(),
                before: &parse_template(before)?,
                after: &parse_template(after)?,
                is_template_changed,
                requested_tolerations,
                admitted_pod,
                startup_failure,
                pod_data: PodData::Complete,
            };
            impact = self.evaluate_change(before, change, &mut skipped_checks).await?;
        }
        if !has_pods {
            impact.startup_failure = None;
        }
        impact.skipped_checks = skipped_checks;
        Ok(impact)
    }

    async fn find_startup_failure(
        &self,
        before: &Value,
        after: &Value,
        dry_run: PodDryRun,
        skipped_checks: &mut Vec<String>,
    ) -> Result<Option<StartupFailure>, ApiError> {
        let id = ObjectId::from_object(before);
        // Admission rejects a pod whose ServiceAccount is missing, so a completed dry run has checked that reference.
        let is_service_account_checked = !matches!(dry_run, PodDryRun::Forbidden(_));
        if let Some(reason) = admission::find_update_rejection(self, &id, after, dry_run).await? {
            return Ok(Some(StartupFailure::Rejected(reason)));
        }
        let previous_references = list_references(pod::get_spec(before));
        let added_references: BTreeSet<PodSpecReference> = list_references(pod::get_spec(after))
            .into_iter()
            .filter(|reference| reference.is_required && !previous_references.contains(reference))
            .collect();
        let namespace = id.namespace.as_deref().unwrap_or_default();
        for PodSpecReference { kind, name, .. } in added_references {
            let is_checked = match kind {
                "ConfigMap" => self.can_read_namespace(Some(namespace)),
                "Secret" => self.access != ReadAccess::PackagedSidecar,
                "ServiceAccount" => !is_service_account_checked && self.access != ReadAccess::PackagedSidecar,
                _ => false,
            };
            if is_checked
                && !self.simulated_names.contains(&name)
                && let Some(resource) = Resource::find_builtin("v1", kind)
            {
                let referenced_id = resource.build_id(namespace, &name);
                let result = self.api.to_object_api(&resource, &referenced_id).get_object().await;
                let check = format!("updates are not checked for a missing {kind}");
                if skip_if_forbidden(result, &check, skipped_checks)? == Some(None) {
                    return Ok(Some(StartupFailure::MissingReference(referenced_id)));
                }
            }
        }
        Ok(None)
    }

    /// Whether to attempt a read of pods or ConfigMaps in `namespace`. `None` is all namespaces.
    pub fn can_read_namespace(&self, namespace: Option<&str>) -> bool {
        self.access != ReadAccess::PackagedSidecar || namespace == Some(&self.api.namespace)
    }

    /// Reads the pods and nodes of a large DaemonSet from the API server's watch cache, as its controller does. If the
    /// cache lags, the effect is that of a taint that is added during the rollout, which no read can prevent.
    async fn evaluate_change(
        &self,
        daemon_set: &Value,
        change: DaemonSetChange<'_>,
        skipped_checks: &mut Vec<String>,
    ) -> Result<Impact, ApiError> {
        let node_count = daemon_set["status"]["desiredNumberScheduled"].as_u64().unwrap_or_default();
        // The resourceVersion of an idle watch cache may be too old to continue from, so a failed read is repeated.
        if node_count > PAGE_SIZE.into()
            && let Ok(impact) =
                self.evaluate_nodes(daemon_set, change.clone(), ReadConsistency::Cached, skipped_checks).await
        {
            return Ok(impact);
        }
        self.evaluate_nodes(daemon_set, change, ReadConsistency::Latest, skipped_checks).await
    }

    async fn evaluate_nodes(
        &self,
        daemon_set: &Value,
        change: DaemonSetChange<'_>,
        consistency: ReadConsistency,
        skipped_checks: &mut Vec<String>,
    ) -> Result<Impact, ApiError> {
        let mut evaluator = ImpactEvaluator::new(change);
        let mut node_cache = self.node_cache.lock().await;
        let has_pod_data = self.can_read_namespace(daemon_set.get_namespace()) && {
            let result = self
                .visit_daemon_set_pods(daemon_set, consistency, &mut |pod, _| evaluator.add_daemon_set_pod(pod))
                .await;
            skip_if_forbidden(result, "stranded pods are estimated from the DaemonSet's status", skipped_checks)?
                .is_some()
        };
        if !has_pod_data {
            evaluator.set_pod_data(PodData::from_status(daemon_set));
        }
        let mut node_count = 0;
        let mut add_node = |node: &Node| {
            node_count += 1;
            evaluator.add_node(node);
        };
        let result = self.visit_nodes(&mut node_cache, consistency, &mut add_node).await;
        skip_if_forbidden(result, "updates are not checked for nodes that would lose their pod", skipped_checks)?;
        if self.can_read_namespace(None) {
            let node_names = evaluator.iter_undecided_nodes().map(str::to_owned).collect();
            let scope = ListScope::new(Resource::from_type::<core::Pod>(), None);
            let list = PagedList { consistency, ..self.build_list(&scope) };
            let result =
                node_pods::visit_node_pods(list, &node_names, node_count, &mut |pod| evaluator.add_running_pod(&pod))
                    .await;
            skip_if_forbidden(result, "updates are not checked against the other pods on a node", skipped_checks)?;
        }
        Ok(evaluator.into_impact())
    }

    /// Adds the pods of `daemon_sets` and the nodes to `evaluator`.
    pub async fn evaluate_handover(
        &self,
        daemon_sets: &[&Value],
        mut evaluator: HandoverEvaluator<'_>,
        skipped_checks: &mut Vec<String>,
    ) -> Result<Handover, ApiError> {
        let mut node_cache = self.node_cache.lock().await;
        for daemon_set in daemon_sets {
            let has_pod_data = self.can_read_namespace(daemon_set.get_namespace()) && {
                let result = self
                    .visit_daemon_set_pods(daemon_set, ReadConsistency::Latest, &mut |pod, state| {
                        evaluator.add_pod(pod, state);
                    })
                    .await;
                skip_if_forbidden(result, "a handover is estimated from the DaemonSets' status", skipped_checks)?
                    .is_some()
            };
            if !has_pod_data {
                evaluator.set_data(HandoverData::NodesOnly);
                break;
            }
        }
        let result =
            self.visit_nodes(&mut node_cache, ReadConsistency::Latest, &mut |node| evaluator.add_node(node)).await;
        if skip_if_forbidden(result, "a handover releases no node and is not checked for lost pods", skipped_checks)?
            .is_none()
        {
            evaluator.set_data(HandoverData::StatusOnly);
        }
        Ok(evaluator.into_handover())
    }

    async fn visit_daemon_set_pods(
        &self,
        daemon_set: &Value,
        consistency: ReadConsistency,
        visit: &mut dyn FnMut(Pod, StartupState),
    ) -> Result<(), ApiError> {
        let mut interner = Interner::default();
        let visit_message = |message: PodMessage| {
            let startup_state = message.get_startup_state();
            if let Some(pod) = message.into_pod(&mut interner)
                && *daemon_set.get_metadata("uid") == *pod.owner_uid
            {
                visit(pod, startup_state);
            }
        };
        let scope = build_pod_scope(daemon_set);
        PagedList { consistency, ..self.build_list(&scope) }.visit_messages(visit_message).await
    }

    async fn visit_nodes(
        &self,
        node_cache: &mut Option<Vec<Node>>,
        consistency: ReadConsistency,
        visit: &mut dyn FnMut(&Node),
    ) -> Result<(), ApiError> {
        if let Some(nodes) = node_cache {
            nodes.iter().for_each(visit);
            return Ok(());
        }
        let mut nodes = (self.access == ReadAccess::Command).then(Vec::new);
        let visit_message = |message: NodeMessage| {
            let node = Node::from(message);
            visit(&node);
            if let Some(nodes) = &mut nodes {
                nodes.push(node);
            }
        };
        let scope = ListScope::new(Resource::from_type::<core::Node>(), None);
        PagedList { consistency, ..self.build_list(&scope) }.visit_messages(visit_message).await?;
        *node_cache = nodes;
        Ok(())
    }

    pub fn build_list<'a>(&'a self, scope: &'a ListScope) -> PagedList<'a> {
        PagedList {
            page_size: PAGE_SIZE,
            allows_compression: self.access == ReadAccess::Command,
            ..PagedList::new(&self.api, scope)
        }
    }
}

/// Selects a superset of the pods of `workload`, because `matchExpressions` are not included.
pub fn build_pod_scope(workload: &Value) -> ListScope {
    let labels = parse_labels(&workload["spec"]["selector"]["matchLabels"]);
    let requirements: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    ListScope::new(Resource::from_type::<core::Pod>(), workload.get_namespace())
        .with_label_selector(&requirements.join(","))
}

/// Describes why `rule` blocks a write, with the command that adds the missing tolerations to `source`.
pub fn describe_deferral(source: Option<&TolerationSource>, impact: &Impact, rule: WriteRule) -> String {
    let reasons = impact.describe_blocking_reasons(rule);
    let taints = impact.list_blocking_taints(rule);
    let tolerations = taints.iter().map(|taint| taint.to_toleration());
    match source.and_then(|source| source.format_append_command(tolerations)) {
        Some(command) if !taints.is_empty() => format!("{reasons}. To add the tolerations, run: {command}"),
        _ => reasons,
    }
}

pub fn read_tolerations(workload: &Value) -> Vec<Toleration> {
    Toleration::parse_list(&pod::get_spec(workload)["tolerations"]).unwrap_or_default()
}

/// Returns `None` for 403 Forbidden, and adds `consequence` with the missing permission to `skipped_checks`.
fn skip_if_forbidden<T>(
    result: Result<T, ApiError>,
    consequence: &str,
    skipped_checks: &mut Vec<String>,
) -> Result<Option<T>, ApiError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_forbidden() => {
            skipped_checks.push(format!("{consequence}: {error}"));
            Ok(None)
        }
        Err(error) => Err(ApiError::CheckUnavailable(format!("the impact is unknown: {error}"))),
    }
}
