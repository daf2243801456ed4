use serde_json::{Value, json};

use super::*;
use crate::object::Json;

const NODE_NAMES: [&str; 4] = ["a", "b", "c", "d"];

fn build_daemon_set(name: &str, available_count: usize) -> Value {
    let container = json!({"name": "main", "ports": [{"containerPort": 80, "hostPort": 80}]});
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name, "uid": name, "generation": 1},
        "spec": {"template": {"spec": {"containers": [container]}}},
        "status": {"observedGeneration": 1, "desiredNumberScheduled": 4, "currentNumberScheduled": 4,
            "numberAvailable": available_count}})
}

fn build_predecessor(released_nodes: &[&str]) -> Value {
    let names = released_nodes.iter().map(ToString::to_string).collect();
    release_nodes(&build_daemon_set("old", 4 - released_nodes.len()), &names)
}

/// `states` has one character per node: `R`eady, `U`nschedulable, `C`rashed, `S`tarted, `W`aiting, or `-` for no pod.
fn add_pods(evaluator: &mut HandoverEvaluator<'_>, owner_uid: &str, states: &str) {
    for (node_name, state) in NODE_NAMES.into_iter().zip(states.chars()) {
        let (phase, startup_state) = match state {
            'R' => (PodPhase::Ready, StartupState::Running),
            'U' => (PodPhase::Unscheduled("no port".into()), StartupState::Unschedulable),
            'C' => (PodPhase::NotReady("exit code 1".into()), StartupState::Crashed),
            'S' => (PodPhase::NotReady("not ready".into()), StartupState::Running),
            'W' => (PodPhase::NotReady("ErrImagePull".into()), StartupState::Waiting),
            _ => continue,
        };
        let pod = Pod {
            name: "pod".into(),
            owner_uid: owner_uid.into(),
            node_name: node_name.into(),
            revision_hash: None,
            template_generation: None,
            tolerations: Rc::new([]),
            phase,
        };
        evaluator.add_pod(pod, startup_state);
    }
}

/// `pod_states` has the states of the predecessor's and the successor's pods, or is `None` if pods cannot be read.
fn evaluate_handover(old: &Value, new: &Value, pod_states: Option<[&str; 2]>, is_stalled: bool) -> Handover {
    let [predecessors, successors] = [old, new].map(|object| [HandoverMember::from_daemon_set(object).unwrap()]);
    let mut evaluator = HandoverEvaluator::new(HandoverInput {
        predecessors: &predecessors,
        successors: &successors,
        rule: WriteRule::Sidecar { owns_removed_tolerations: true },
        data: if pod_states.is_some() { HandoverData::NodesAndPods } else { HandoverData::NodesOnly },
        triggers: ReleaseTriggers { is_stalled, is_quota_full: false },
        is_prediction: false,
    });
    for (owner_uid, states) in ["old", "new"].into_iter().zip(pod_states.into_iter().flatten()) {
        add_pods(&mut evaluator, owner_uid, states);
    }
    for name in NODE_NAMES {
        evaluator.add_node(&Node { name: name.to_owned(), is_available: true, ..Node::default() });
    }
    evaluator.into_handover()
}

fn format_step(handover: &Handover) -> String {
    match handover.state {
        HandoverState::Complete => "delete".to_owned(),
        _ => handover.nodes_to_release.iter().map(String::as_str).collect(),
    }
}

#[test]
fn a_node_is_released_only_within_the_budget_and_if_that_can_help() {
    let cases: [(&[&str], [&str; 2], bool, &str); 12] = [
        (&[], ["RRRR", "RRRR"], false, "delete"),
        (&[], ["RRRR", "WWWW"], true, ""),
        (&[], ["RRRR", "----"], true, ""),
        (&[], ["RRRR", "SSSS"], false, ""),
        (&[], ["RRRR", "SSSS"], true, "a"),
        (&[], ["RRRR", "RCCC"], false, "b"),
        (&["a"], ["RRRR", "UUUU"], false, ""),
        (&["a"], ["-RRR", "WUUU"], true, ""),
        (&["a"], ["-RRR", "RUUU"], false, "b"),
        (&[], ["RRCR", "UUUU"], false, "c"),
        (&[], ["CCCC", "UUUU"], false, "a"),
        (&NODE_NAMES, ["----", "WWWW"], true, ""),
    ];
    for (released_nodes, pod_states, is_stalled, expected) in cases {
        let old = build_predecessor(released_nodes);
        let handover = evaluate_handover(&old, &build_daemon_set("new", 0), Some(pod_states), is_stalled);
        assert_eq!(format_step(&handover), expected, "{released_nodes:?} {pod_states:?}");
    }
}

#[test]
fn the_budget_is_the_max_unavailable_of_the_successor() {
    for (limit, expected) in [(json!(0), "a"), (json!(3), "abc"), (json!("30%"), "ab"), (json!("0%"), "a")] {
        let mut new = build_daemon_set("new", 0);
        new.set_path(&["spec", "updateStrategy", "rollingUpdate", "maxUnavailable"], limit);
        let handover = evaluate_handover(&build_predecessor(&[]), &new, Some(["RRRR", "UUUU"]), false);
        assert_eq!(format_step(&handover), expected);
    }
}

#[test]
fn a_pod_covers_its_node_only_after_min_ready_seconds() {
    for (available_count, expected) in [(0, ""), (1, "b")] {
        let mut new = build_daemon_set("new", available_count);
        new.set_path(&["spec", "minReadySeconds"], 10);
        let handover = evaluate_handover(&build_predecessor(&["a"]), &new, Some(["-RRR", "RUUU"]), false);
        assert_eq!(format_step(&handover), expected);
    }
}

#[test]
fn without_pod_data_the_status_bounds_the_unavailable_nodes() {
    let cases: [(&[&str], usize, &str); 5] =
        [(&[], 0, "a"), (&["a"], 0, ""), (&["a"], 1, "b"), (&NODE_NAMES, 3, ""), (&NODE_NAMES, 4, "delete")];
    for (released_nodes, available_count, expected) in cases {
        let new = build_daemon_set("new", available_count);
        let handover = evaluate_handover(&build_predecessor(released_nodes), &new, None, true);
        assert_eq!(format_step(&handover), expected, "{released_nodes:?} {available_count}");
    }
}

#[test]
fn a_release_extends_every_term_of_the_node_affinity() {
    let build_term =
        |name: &str| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
    let mut old = build_daemon_set("old", 2);
    old["spec"]["template"]["spec"]["affinity"] = json!({"nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [build_term("a"), build_term("b"), {}]}}});
    let released = HandoverMember::from_daemon_set(&release_nodes(&old, &["b".to_owned()].into())).unwrap();
    let is_selected =
        |name: &str| released.template.placement.selects_node(&Node { name: name.to_owned(), ..Node::default() });
    assert_eq!(NODE_NAMES.map(is_selected), [true, false, false, false]);
}
