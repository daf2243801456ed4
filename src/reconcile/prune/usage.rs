//! Reads the running workloads and pods to determine which orphans are still in use.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::PruneRequest;
use crate::{
    cluster::{error::ApiError, run_requests_concurrently, watch::ListScope},
    object::{Json, ObjectId, kinds::Resource, pod, references, rollout, rollout::RolloutStatus},
    plan::{
        apply::admission::AdmissionResult,
        prune::{Orphan, in_use, in_use::PodSpecUser, scc_access::SccAccess},
    },
    reconcile::{WriteContext, impact::admission},
    scheduling::impact::Impact,
};

const POD_SCC_ANNOTATION: &str = "openshift.io/scc";
const REQUIRED_SCC_ANNOTATION: &str = "openshift.io/required-scc";

/// Whether a workload belongs to this installation, and whether it matches the current manifests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum WorkloadState {
    Foreign,
    Current,
    /// The pod template is current, but some pods are not.
    RollingOut,
    /// The workload is paused, or is no longer in the manifests.
    Outdated,
    /// The workload is deleted, but its pods may still be terminating.
    Pruned,
}

#[derive(Default)]
pub struct UsageSnapshot {
    install_namespace: String,
    workloads: BTreeMap<ObjectId, (Value, WorkloadState)>,
    pods: Vec<Value>,
    bindings: Vec<(ObjectId, Value)>,
    scc_access: SccAccess,
    /// The orphaned webhook configurations, APIServices and CRDs that call a Service.
    service_callers: Vec<(ObjectId, Value)>,
    /// The Services that `service_callers` may call.
    services: Vec<(ObjectId, Value)>,
    /// The desired workloads whose pods are not known to be admitted. Evaluated only if a workload is prunable.
    unadmitted_workloads: Vec<(ObjectId, AdmissionResult)>,
}

impl UsageSnapshot {
    /// `retained` are the orphans of this installation that are not pruned regardless of their usage.
    pub async fn read_snapshot(
        context: &WriteContext,
        request: &PruneRequest,
        prunable: &[Orphan],
        retained: Vec<Orphan>,
    ) -> Result<Self, ApiError> {
        let mut usage = Self { install_namespace: context.api.namespace.clone(), ..Self::default() };
        for Orphan { desired, object, .. } in prunable.iter().chain(&retained) {
            if in_use::calls_services(&desired.id, object) {
                usage.service_callers.push((desired.id.clone(), object.clone()));
            } else if desired.id.is_kind("", "Service") {
                usage.services.push((desired.id.clone(), object.clone()));
            } else if desired.id.grants_access() {
                usage.scc_access.orphans.push((desired.id.clone(), object.clone()));
            }
        }
        usage.services.extend(list_desired_contents(request, |id| id.is_kind("", "Service")));
        let may_be_used = |Orphan { desired, .. }: &Orphan| {
            desired.is_workload() || desired.id.grants_access() || references::is_referenceable_by_pod(&desired.id)
        };
        if !prunable.iter().any(may_be_used) {
            return Ok(usage);
        }
        usage.read_workloads(context, request).await?;
        for object in &request.pruned_workloads {
            usage.workloads.entry(ObjectId::from_object(object)).or_insert((object.clone(), WorkloadState::Pruned));
        }
        for Orphan { desired, object, .. } in prunable.iter().cloned().chain(retained) {
            if desired.is_workload() {
                usage.workloads.insert(desired.id, (object, WorkloadState::Outdated));
            } else if desired.id.is_binding() {
                usage.bindings.push((desired.id, object));
            }
        }
        usage.bindings.extend(list_desired_contents(request, ObjectId::is_binding));
        // Pods are listed after the templates are read. In the reverse order, a pod that is created from a template
        // that changes between the two requests would be missed.
        let pod_groups = admission::list_active_pods(&context.impact_reader, Some(&usage.install_namespace)).await?;
        usage.pods = pod_groups.into_iter().flatten().map(|group| group.first_pod).collect();
        usage.scc_access.desired_objects = list_desired_contents(request, ObjectId::grants_access);
        usage.scc_access.is_enforced = usage.pods.iter().any(|pod| pod.get_annotation(POD_SCC_ANNOTATION).is_some());
        let replaced_workloads: Vec<&Value> =
            prunable.iter().filter(|orphan| orphan.desired.is_workload()).map(|orphan| &orphan.object).collect();
        if !replaced_workloads.is_empty() {
            usage.unadmitted_workloads = usage.find_unadmitted_workloads(context, request, &replaced_workloads).await?;
        }
        Ok(usage)
    }

    /// In the install namespace, reads every workload of a kind that the manifests contain. In other namespaces, reads
    /// only the desired workloads.
    async fn read_workloads(&mut self, context: &WriteContext, request: &PruneRequest) -> Result<(), ApiError> {
        let iter_desired_workloads = || request.desired_objects.iter().filter(|(desired, _)| desired.is_workload());
        let mut listed_resources: BTreeSet<&Resource> = BTreeSet::new();
        let mut objects = Vec::new();
        for (desired, _) in iter_desired_workloads() {
            if desired.id.namespace.as_ref() != Some(&self.install_namespace) {
                objects.extend(context.api.to_object_api(&desired.resource, &desired.id).get_object().await?);
            } else if listed_resources.insert(&desired.resource) {
                let scope = ListScope::new(desired.resource.clone(), Some(&self.install_namespace));
                objects.extend(context.api.list_objects(&scope).await?);
            }
        }
        // A Deployment stores its previous templates as ReplicaSets with zero replicas.
        objects.retain(|object| !(object.get_kind() == "ReplicaSet" && object["spec"]["replicas"] == 0));
        for object in objects {
            self.workloads.insert(ObjectId::from_object(&object), (object, WorkloadState::Foreign));
        }
        for (id, object) in &request.simulated_workloads {
            self.workloads.insert(id.clone(), (object.clone(), WorkloadState::Foreign));
        }
        for (desired, is_paused) in iter_desired_workloads() {
            if let Some((object, state)) = self.workloads.get_mut(&desired.id) {
                *state = match (is_paused, RolloutStatus::from_workload(object).is_complete) {
                    (true, _) => WorkloadState::Outdated,
                    (false, true) => WorkloadState::Current,
                    (false, false) => WorkloadState::RollingOut,
                };
            }
        }
        Ok(())
    }

    async fn find_unadmitted_workloads(
        &self,
        context: &WriteContext,
        request: &PruneRequest,
        replaced_workloads: &[&Value],
    ) -> Result<Vec<(ObjectId, AdmissionResult)>, ApiError> {
        let check_admission = async |id: &ObjectId| match self.workloads.get(id) {
            Some((workload, _))
                if RolloutStatus::from_workload(workload).is_admitted || workload["spec"]["replicas"] == 0 =>
            {
                Ok(AdmissionResult::Admitted)
            }
            Some((workload, _)) => {
                admission::check_pod_admission(&context.impact_reader, id, workload, replaced_workloads).await
            }
            None => Ok(AdmissionResult::Unverified("the workload does not exist".to_owned())),
        };
        let ids: Vec<&ObjectId> = request
            .desired_objects
            .iter()
            .filter(|(desired, _)| desired.is_workload())
            .map(|(desired, _)| &desired.id)
            .collect();
        let mut unadmitted = Vec::new();
        let results = run_requests_concurrently(ids.iter().map(|id| check_admission(id))).await;
        for (id, result) in ids.into_iter().zip(results) {
            let admission = result?;
            if admission != AdmissionResult::Admitted {
                unadmitted.push((id.clone(), admission));
            }
        }
        Ok(unadmitted)
    }

    pub fn list_rejected_workloads(&self) -> Vec<(ObjectId, String)> {
        let mut rejected = Vec::new();
        for (id, admission) in &self.unadmitted_workloads {
            if let AdmissionResult::Rejected(reason) = admission {
                rejected.push((id.clone(), reason.clone()));
            }
        }
        rejected
    }

    pub fn get_workload(&self, id: &ObjectId) -> Option<&Value> {
        self.workloads.get(id).map(|(workload, _)| workload)
    }

    /// Evaluates the deletion of the workload `id`, which hands over no nodes. The release has requested the loss of its
    /// pods, so the only blocking condition is a desired workload whose pods are not admitted.
    pub fn evaluate_removal(&self, id: &ObjectId) -> Impact {
        let failure = self.unadmitted_workloads.iter().find_map(|(_, admission)| admission.to_startup_failure());
        Impact::new(id.clone(), failure)
    }

    pub fn mark_pruned(&mut self, id: &ObjectId) {
        self.service_callers.retain(|(caller, _)| caller != id);
        if let Some((_, state)) = self.workloads.get_mut(id) {
            *state = WorkloadState::Pruned;
        }
    }

    /// Returns the condition that prevents the deletion of the orphan, or `None` if the orphan is unused.
    pub fn find_retention_reason(&self, Orphan { desired, object, .. }: &Orphan) -> Option<String> {
        let id = &desired.id;
        // While the previous workloads must continue to run, their Services and other dependencies are retained too.
        // Roles and bindings are retained only by the narrower rule in `in_use::find_dependent`.
        if !id.is_role()
            && !id.is_binding()
            && let Some((workload_id, admission)) = self.unadmitted_workloads.first()
        {
            return Some(match admission {
                AdmissionResult::Unverified(reason) => {
                    format!("no pod of {workload_id} is known to be admitted ({reason})")
                }
                _ => format!("the pods of {workload_id} are rejected"),
            });
        }
        if let Some(caller) = self.find_service_caller(id, object) {
            return Some(format!("{caller} calls it"));
        }
        let users = self.list_pod_spec_users(id);
        if let Some(user) = in_use::find_dependent(id, object, &users, &self.bindings) {
            return Some(format!("{user} uses it"));
        }
        let scc_users = self.list_scc_users();
        let user = self.scc_access.find_dependent(id, &scc_users)?;
        Some(format!("{user} may need the SCC that it grants, and no binding in the manifests grants that SCC"))
    }

    /// Returns a caller that depends on the Service or backend workload `id`. A webhook without its Service or pods
    /// fails every request that it intercepts.
    fn find_service_caller(&self, id: &ObjectId, object: &Value) -> Option<&ObjectId> {
        let has_current_backend = |service: &(ObjectId, Value)| {
            self.workloads.iter().any(|(workload_id, (workload, state))| {
                matches!(state, WorkloadState::Current | WorkloadState::RollingOut)
                    && in_use::selects_workload(service, workload_id, workload)
            })
        };
        let depends_on_orphan = |service: &&(ObjectId, Value)| {
            service.0 == *id || (in_use::selects_workload(service, id, object) && !has_current_backend(service))
        };
        let mut services = self.services.iter().filter(depends_on_orphan);
        services.find_map(|(service, _)| {
            self.service_callers
                .iter()
                .find(|(_, caller)| in_use::calls_service(caller, service))
                .map(|(caller, _)| caller)
        })
    }

    fn list_pod_spec_users(&self, orphan_id: &ObjectId) -> Vec<PodSpecUser<'_>> {
        let mut users = Vec::new();
        for (id, (workload, state)) in
            self.workloads.iter().filter(|(_, (workload, _))| !rollout::has_terminated(workload))
        {
            if *state != WorkloadState::Pruned {
                users.push(PodSpecUser {
                    id: id.clone(),
                    spec: Some(pod::get_spec(workload)),
                    is_outdated: *state == WorkloadState::Outdated,
                    scc: pod::get_template(workload).get_annotation(REQUIRED_SCC_ANNOTATION),
                });
            }
            // Pods in other namespaces cannot be listed, so their accounts and SCCs are unknown.
            let depends_on_pods =
                *state == WorkloadState::RollingOut || (orphan_id.is_scc() && *state != WorkloadState::Pruned);
            if depends_on_pods && id.namespace.as_ref() != Some(&self.install_namespace) {
                users.push(PodSpecUser { id: id.clone(), spec: None, is_outdated: true, scc: None });
            }
        }
        let iter_outdated_workloads = || {
            self.workloads
                .values()
                .filter(|(_, state)| ![WorkloadState::Foreign, WorkloadState::Current].contains(state))
        };
        users.extend(self.pods.iter().map(|pod| PodSpecUser {
            id: ObjectId::from_object(pod),
            spec: Some(&pod["spec"]),
            // A terminating pod is excluded from its controller's status, but still requires its permissions to shut
            // down.
            is_outdated: !pod.get_metadata("deletionTimestamp").is_null()
                || iter_outdated_workloads().any(|(workload, _)| rollout::belongs_to_workload(pod, workload)),
            scc: pod.get_annotation(POD_SCC_ANNOTATION),
        }));
        users
    }

    /// Lists the pods that an SCC admitted, and each template of this installation whose SCC no such pod shows.
    fn list_scc_users(&self) -> Vec<PodSpecUser<'_>> {
        let admitted_pods: Vec<&Value> =
            self.pods.iter().filter(|pod| pod.get_annotation(POD_SCC_ANNOTATION).is_some()).collect();
        let mut users = Vec::new();
        for (id, (workload, state)) in &self.workloads {
            let scc = pod::get_template(workload).get_annotation(REQUIRED_SCC_ANNOTATION);
            let has_admitted_pod = admitted_pods.iter().any(|pod| rollout::belongs_to_workload(pod, workload));
            if !matches!(state, WorkloadState::Foreign | WorkloadState::Pruned)
                && !rollout::has_terminated(workload)
                && (scc.is_some() || !has_admitted_pod)
            {
                users.push(PodSpecUser {
                    id: id.clone(),
                    spec: Some(pod::get_spec(workload)),
                    is_outdated: false,
                    scc,
                });
            }
        }
        users.extend(admitted_pods.into_iter().map(|pod| PodSpecUser {
            id: ObjectId::from_object(pod),
            spec: Some(&pod["spec"]),
            is_outdated: false,
            scc: pod.get_annotation(POD_SCC_ANNOTATION),
        }));
        users
    }
}

/// Returns the content of each desired object whose ID satisfies `predicate`.
fn list_desired_contents(request: &PruneRequest, predicate: impl Fn(&ObjectId) -> bool) -> Vec<(ObjectId, Value)> {
    let mut contents = Vec::new();
    for (desired, _) in &request.desired_objects {
        if predicate(&desired.id)
            && let Some(content) = &desired.content
        {
            contents.push((desired.id.clone(), content.to_value()));
        }
    }
    contents
}
