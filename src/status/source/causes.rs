//! Reads the Events and pods that explain why a DaemonSet's pod is missing or unscheduled.

use std::{collections::BTreeMap, rc::Rc};

use k8s_openapi::api::core::v1 as core;

use super::ObjectSource;
use crate::{
    cluster::{run_requests_concurrently, watch::ListScope},
    object::{event::Event, kinds::Resource, rollout::find_create_failure},
    scheduling::{GapCause, RunningPod},
    status::{
        diagnosis::{SchedulingDiagnosis, diagnose_rejection},
        model::DaemonSet,
        report::{Coverage, StatusReport},
    },
};

impl ObjectSource<'_> {
    /// A failed read leaves the less specific cause, with a warning.
    pub async fn add_causes(self, report: &mut StatusReport) {
        self.add_rejection_causes(report).await;
        self.add_scheduling_diagnoses(report).await;
    }

    /// Replaces each [`GapCause::MissingPod`] with the message of the DaemonSet's latest `FailedCreate` Event, if any.
    pub async fn add_rejection_causes(self, report: &mut StatusReport) {
        let mut by_namespace: BTreeMap<String, Vec<&mut Coverage>> = BTreeMap::new();
        for coverage in
            report.coverages.iter_mut().filter(|coverage| coverage.has_cause(|cause| *cause == GapCause::MissingPod))
        {
            by_namespace.entry(coverage.daemon_set.get_namespace().to_owned()).or_default().push(coverage);
        }
        let results = run_requests_concurrently(by_namespace.keys().map(|namespace| {
            let field_selector = Some("involvedObject.kind=DaemonSet".to_owned());
            self.list_objects(ListScope {
                field_selector,
                ..ListScope::new(Resource::from_type::<core::Event>(), Some(namespace))
            })
        }))
        .await;
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            tracing::warn!("cannot check for rejected pods: {error}");
        }
        for (coverages, events) in by_namespace.into_values().zip(results) {
            let events = Event::parse_list(&events.unwrap_or_default());
            for coverage in coverages {
                let Some(message) = find_latest_rejection(&events, &coverage.daemon_set) else { continue };
                let diagnosis = diagnose_rejection(&message).map(Rc::from);
                for status in &mut coverage.node_statuses {
                    if status.cause == GapCause::MissingPod {
                        status.cause = GapCause::PodRejected(message.clone());
                        status.diagnosis.clone_from(&diagnosis);
                    }
                }
            }
        }
    }

    async fn add_scheduling_diagnoses(self, report: &mut StatusReport) {
        let is_unscheduled = |cause: &GapCause| matches!(cause, GapCause::PodUnscheduled(_));
        let coverages: Vec<_> =
            report.coverages.iter().enumerate().filter(|(_, coverage)| coverage.has_cause(is_unscheduled)).collect();
        let admitted_pods =
            run_requests_concurrently(coverages.iter().map(|(_, coverage)| self.read_admitted_pod(coverage))).await;
        let mut diagnoses_by_node: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for ((coverage_index, coverage), admitted_pod) in coverages.into_iter().zip(admitted_pods) {
            let Ok(admitted_pod) = admitted_pod else { continue };
            for (status_index, status) in coverage.node_statuses.iter().enumerate() {
                if is_unscheduled(&status.cause) {
                    let diagnosis = SchedulingDiagnosis::new(&admitted_pod, &status.node);
                    diagnoses_by_node.entry(status.node.name.clone()).or_default().push((
                        coverage_index,
                        status_index,
                        diagnosis,
                    ));
                }
            }
        }
        let node_names = diagnoses_by_node.keys().cloned().collect();
        let mut add_pod = |pod: RunningPod| {
            for (.., diagnosis) in diagnoses_by_node.get_mut(&pod.spec.node_name).into_iter().flatten() {
                diagnosis.add_running_pod(&pod);
            }
        };
        let result = self.visit_node_pods(report, &node_names, None, &mut add_pod).await;
        if let Err(error) = &result {
            tracing::warn!("cannot check what the other pods on a node use: {error}");
        }
        for (coverage_index, status_index, diagnosis) in diagnoses_by_node.into_values().flatten() {
            if let Some(coverage) = report.coverages.get_mut(coverage_index)
                && let Some(status) = coverage.node_statuses.get_mut(status_index)
            {
                status.diagnosis = diagnosis.into_text(result.is_ok()).map(Rc::from);
            }
        }
    }
}

fn find_latest_rejection(events: &[Event], daemon_set: &DaemonSet) -> Option<Rc<str>> {
    let daemon_set_events = events.iter().filter(|event| event.involved_object.uid == daemon_set.uid);
    let message = find_create_failure(daemon_set_events)?.trim_start_matches("(combined from similar events): ");
    Some(
        message
            .split_once(" is forbidden: ")
            .map_or(message.trim_start_matches("Error creating: "), |(_, reason)| reason)
            .into(),
    )
}
