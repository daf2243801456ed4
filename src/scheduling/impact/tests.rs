//! Single-node cases of the evaluator. `tests/cluster/differential/` compares it with the real controllers.

use serde_json::{Value, json};

use super::*;
use crate::{
    scheduling::{DaemonSetTemplate, Interner, Node, PodMessage, RunningPod},
    toleration::Toleration,
};

/// Each `Value` is a merge patch of the default object.
struct Scenario {
    /// Patches the DaemonSet's `spec`.
    before: Value,
    /// Patches the result of `before`.
    after: Value,
    node: Value,
    /// Patches a Ready pod of the previous template. `None` if the node has no pod of the DaemonSet.
    pod: Option<Value>,
    other_pod_spec: Option<Value>,
    startup_failure: Option<StartupFailure>,
    pod_data: PodData,
}

impl Default for Scenario {
    /// An image update that restarts the pod.
    fn default() -> Self {
        Self {
            before: json!({}),
            after: build_template(&json!({"containers": [{"image": "new"}]})),
            node: json!({}),
            pod: Some(json!({})),
            other_pod_spec: None,
            startup_failure: None,
            pod_data: PodData::Complete,
        }
    }
}

fn merge_json(mut object: Value, patch: &Value) -> Value {
    json_patch::merge(&mut object, patch);
    object
}

fn build_template(pod_spec: &Value) -> Value {
    json!({"template": {"spec": pod_spec}})
}

fn build_cpu_spec(cpu: &str) -> Value {
    json!({"containers": [{"resources": {"requests": {"cpu": cpu}}}]})
}

fn build_surge_spec(pod_spec: &Value) -> Value {
    merge_json(build_template(pod_spec), &json!({"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}))
}

fn build_on_delete_spec(pod_spec: &Value) -> Value {
    merge_json(build_template(pod_spec), &json!({"updateStrategy": {"type": "OnDelete"}}))
}

fn build_tainted_node() -> Value {
    json!({"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}})
}

fn build_tolerating_template() -> Value {
    build_template(&json!({"tolerations": [{"key": "a", "operator": "Exists"}]}))
}

fn build_pending_pod() -> Value {
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node"]}]});
    let node_affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    json!({"spec": {"nodeName": null, "affinity": {"nodeAffinity": node_affinity}}, "status": null})
}

fn evaluate_scenario(scenario: Scenario) -> Impact {
    let before = json!({"apiVersion": "apps/v1", "kind": "DaemonSet",
        "metadata": {"name": "agent", "annotations": {"deprecated.daemonset.template.generation": "2"}},
        "spec": merge_json(build_template(&json!({"containers": [{"image": "old"}]})), &scenario.before)});
    let after = merge_json(before.clone(), &json!({"spec": scenario.after}));
    let node = json!({"metadata": {"name": "node"}, "status": {"allocatable": {"cpu": "1", "pods": "9"}}});
    let node: Node = serde_json::from_value(merge_json(node, &scenario.node)).unwrap();
    let bind_pod = |spec: &Value| merge_json(spec.clone(), &json!({"nodeName": "node"}));
    let pod = scenario.pod.map(|patch| {
        let owner = json!({"kind": "DaemonSet", "uid": "uid", "controller": true});
        let pod = json!({"metadata": {"name": "pod", "ownerReferences": [owner], "labels": {"pod-template-generation": "2"}},
            "spec": bind_pod(&before["spec"]["template"]["spec"]),
            "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        merge_json(pod, &patch)
    });
    let other_pod = scenario.other_pod_spec.map(|spec| json!({"spec": bind_pod(&spec)}));
    let running_pods: Vec<RunningPod> =
        pod.iter().chain(&other_pod).map(|pod| serde_json::from_value(pod.clone()).unwrap()).collect();
    let pod = pod.and_then(|pod| serde_json::from_value::<PodMessage>(pod).unwrap().into_pod(&mut Interner::default()));

    let [before_template, after_template] =
        [&before, &after].map(|daemon_set| DaemonSetTemplate::from_daemon_set(daemon_set).unwrap());
    let mut added_tolerations: Vec<Toleration> = after_template.tolerations.clone();
    added_tolerations.retain(|entry| !before_template.tolerations.contains(entry));
    let change = DaemonSetChange {
        id: &ObjectId::from_object(&before),
        uid: "uid",
        before: &before_template,
        after: &after_template,
        is_template_changed: before["spec"]["template"] != after["spec"]["template"],
        requested_tolerations: &added_tolerations,
        admitted_pod: AdmittedPod::from_spec(&after["spec"]["template"]["spec"]),
        startup_failure: scenario.startup_failure,
        pod_data: scenario.pod_data,
    };
    evaluate_impact(change, [Box::new(node)], pod, &running_pods)
}

/// Each case has a description, a scenario and the expected spelling of the impact, which is empty for no impact.
#[track_caller]
fn assert_impacts(cases: impl IntoIterator<Item = (&'static str, Scenario, &'static str)>) {
    for (description, scenario, expected) in cases {
        let actual: String = evaluate_scenario(scenario).groups.keys().map(NodeImpact::as_str).collect();
        assert_eq!(actual, expected, "{description}");
    }
}

#[test]
fn surge_pod_competes_only_with_a_ready_old_pod_that_it_cannot_preempt() {
    let port_spec = json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": 80}]}]});
    let build_scenario = || Scenario {
        before: build_surge_spec(&port_spec),
        after: build_template(&json!({"hostname": "new"})),
        ..Scenario::default()
    };
    let unready_pod = Some(json!({"status": {"conditions": []}}));
    let outdated_pod = json!({"metadata": {"labels": {"pod-template-generation": "1"}}, "spec": {"containers": []}});
    let missing_reference = StartupFailure::MissingReference(ObjectId::from_object(&json!({})));
    let rejection = StartupFailure::Rejected(String::new());
    let pod_data = PodData::Unreadable { scheduled_count: 1, misscheduled_count: 0 };
    assert_impacts([
        ("the old pod has the port", build_scenario(), "unschedulable"),
        ("the old pod cannot be read", Scenario { pod: None, pod_data, ..build_scenario() }, "unschedulable"),
        ("the old pod is unready", Scenario { pod: unready_pod.clone(), ..build_scenario() }, "restarted"),
        ("an outdated pod has no port", Scenario { pod: Some(outdated_pod), ..build_scenario() }, "restarted"),
        (
            "a higher priority",
            Scenario { after: build_template(&json!({"priority": 1})), ..build_scenario() },
            "restarted",
        ),
        (
            "the successor of an unready pod cannot start",
            Scenario { pod: unready_pod.clone(), startup_failure: Some(missing_reference), ..build_scenario() },
            "lost",
        ),
        (
            "the successor of an unready pod is rejected",
            Scenario { pod: unready_pod, startup_failure: Some(rejection), ..build_scenario() },
            "",
        ),
    ]);
}

#[test]
fn replacement_must_fit_on_the_node() {
    let build_scenario = || Scenario {
        before: build_template(&build_cpu_spec("600m")),
        after: build_template(&json!({"hostname": "new"})),
        ..Scenario::default()
    };
    let outdated_pod =
        json!({"metadata": {"labels": {"pod-template-generation": "1"}}, "spec": build_cpu_spec("100m")});
    assert_impacts([
        ("an equal request", build_scenario(), "restarted"),
        (
            "an outdated pod releases less than the previous template requests",
            Scenario { pod: Some(outdated_pod), other_pod_spec: Some(build_cpu_spec("600m")), ..build_scenario() },
            "lost",
        ),
        (
            "the node's capacity has decreased",
            Scenario { node: json!({"status": {"allocatable": {"cpu": "500m"}}}), ..build_scenario() },
            "lost",
        ),
    ]);
}

#[test]
fn new_pod_is_gained_only_if_it_is_created_and_fits() {
    let build_scenario = || Scenario {
        before: build_template(&build_cpu_spec("600m")),
        after: build_tolerating_template(),
        node: build_tainted_node(),
        pod: None,
        ..Scenario::default()
    };
    let build_full_scenario = || Scenario { other_pod_spec: Some(build_cpu_spec("600m")), ..build_scenario() };
    let missing_reference = Some(StartupFailure::MissingReference(ObjectId::from_object(&json!({}))));
    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    let outdated_pod =
        merge_json(build_pending_pod(), &json!({"metadata": {"labels": {"pod-template-generation": "1"}}}));
    let before = build_on_delete_spec(&json!({}));
    assert_impacts([
        ("an empty node", build_scenario(), "gained"),
        ("a full node", build_full_scenario(), "unschedulable"),
        (
            "a full NotReady node",
            Scenario { node: merge_json(build_tainted_node(), &not_ready), ..build_full_scenario() },
            "",
        ),
        ("a missing ConfigMap", Scenario { startup_failure: missing_reference.clone(), ..build_scenario() }, ""),
        (
            "a missing ConfigMap on a full node",
            Scenario { startup_failure: missing_reference, ..build_full_scenario() },
            "unschedulable",
        ),
        (
            "OnDelete retains a Pending pod",
            Scenario { before: before.clone(), pod: Some(build_pending_pod()), ..build_scenario() },
            "",
        ),
        (
            "the end of OnDelete replaces an outdated Pending pod",
            Scenario { before, after: json!({"updateStrategy": null}), pod: Some(outdated_pod), ..Scenario::default() },
            "gained",
        ),
    ]);
}

#[test]
fn pod_is_unprotected_only_if_a_tolerated_taint_evicts_it() {
    let build_scenario = |effect: &str| Scenario {
        before: build_on_delete_spec(&json!({"tolerations": [{"key": "a", "operator": "Exists", "effect": effect}]})),
        after: build_tolerating_template(),
        ..Scenario::default()
    };
    let limited = json!({"key": "a", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 4});
    let after = build_template(&json!({"tolerations": [limited, {"key": "a", "value": "x"}]}));
    assert_impacts([
        ("the pod tolerates only NoSchedule", build_scenario("NoSchedule"), "unprotected"),
        ("the pod tolerates NoExecute", build_scenario("NoExecute"), ""),
        ("an earlier entry has a time limit", Scenario { after, ..Scenario::default() }, "unprotected"),
    ]);
}

#[test]
fn stranded_pod_is_inferred_from_the_status_counts() {
    let build_scenario = |scheduled_count, misscheduled_count| Scenario {
        node: build_tainted_node(),
        pod: None,
        pod_data: PodData::Unreadable { scheduled_count, misscheduled_count },
        ..Scenario::default()
    };
    assert_impacts([
        ("the node has no pod", build_scenario(0, 0), ""),
        ("the status counts the pod as misscheduled", build_scenario(0, 1), "lost"),
        ("the status precedes the taint", build_scenario(1, 0), "lost"),
    ]);
}
