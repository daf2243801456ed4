//! Compares the impact that `diff` predicts with the behavior of the real DaemonSet controller, scheduler and taint
//! eviction controller, node by node, on seeded random clusters.
//!
//! `PROPAGATOR_TEST_CASES` sets the number of cases, and `PROPAGATOR_TEST_SEED` the seed of the first case. Each further
//! case uses the next seed.

mod eviction;
mod generator;
mod rollout;
mod test_cluster;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use self::{
    generator::{Case, PRIORITY_CLASSES},
    test_cluster::TestCluster,
};
use crate::{fixtures::*, harness::control_plane::ControlPlaneOptions};

const DEFAULT_CASE_COUNT: u64 = 40;
const WORKER_COUNT: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Impact {
    Gained,
    Restarted,
    Lost,
    Unschedulable,
    Unprotected,
    Unaffected,
}

/// The impact by node name.
type NodeImpacts = BTreeMap<String, Impact>;

const REPORTED_IMPACTS: [(&str, Impact); 5] = [
    ("gained", Impact::Gained),
    ("restarted", Impact::Restarted),
    ("lost", Impact::Lost),
    ("unschedulable", Impact::Unschedulable),
    ("unprotected", Impact::Unprotected),
];

fn read_number_variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be an integer")))
}

fn start_control_plane() -> ControlPlane {
    let control_plane = ControlPlane::start_with_options(&ControlPlaneOptions {
        api_server_flags: &["--enable-admission-plugins=PodNodeSelector", "--enable-priority-and-fairness=false"],
        extra_controllers: &["taint-eviction-controller"],
        ..ControlPlaneOptions::default()
    });
    for (name, value, preemption_policy) in PRIORITY_CLASSES {
        let priority_class = json!({"metadata": {"name": name}, "value": value, "preemptionPolicy": preemption_policy});
        control_plane.admin_client.post_json("/apis/scheduling.k8s.io/v1/priorityclasses", &priority_class);
        let pod = merge_json(build_workload("Pod", "probe"), json!({"spec": {"priorityClassName": name}}));
        wait_until("admission resolves the PriorityClass", || {
            let path = "/api/v1/namespaces/default/pods?dryRun=All";
            control_plane.admin_client.send_json("POST", path, "application/json", &pod).0 == 201
        });
    }
    control_plane
}

/// Parses the lines such as `DaemonSet NAMESPACE/agent: lost on 2 nodes (a, b): CAUSE` in the `log` of `diff`.
fn parse_prediction(case: &Case, log: &str) -> NodeImpacts {
    let mut impacts: NodeImpacts = case.nodes.iter().map(|node| (node.name.clone(), Impact::Unaffected)).collect();
    for line in log.lines() {
        for (spelling, impact) in REPORTED_IMPACTS {
            let Some((_, group)) = line.split_once(&format!("agent: {spelling} on ")) else { continue };
            for node_name in group.split(['(', ')']).nth(1).unwrap().split(", ") {
                let previous_impact = impacts.insert(node_name.to_owned(), impact);
                assert_eq!(previous_impact, Some(Impact::Unaffected), "{node_name} is unknown or repeated:\n{log}");
            }
        }
    }
    impacts
}

/// Returns the observed impacts, or a description of their difference from the prediction.
fn run_case(control_plane: &ControlPlane, case: &Case) -> Result<NodeImpacts, String> {
    let cluster = TestCluster::create_objects(control_plane, case);
    let pods_before = cluster.list_agent_pods();
    let log = cluster.run_diff();
    let predicted = parse_prediction(case, &log);

    let mut observed = rollout::observe_update(&cluster, &pods_before, &predicted);
    for node_name in eviction::find_unprotected_nodes(&cluster, &predicted) {
        if observed[&node_name] != Impact::Lost {
            observed.insert(node_name, Impact::Unprotected);
        }
    }
    cluster.delete_objects();

    // By design, a NotReady node is never reported as unschedulable or unprotected.
    for node in case.nodes.iter().filter(|node| !node.is_ready) {
        if matches!(observed[&node.name], Impact::Unschedulable | Impact::Unprotected) {
            observed.insert(node.name.clone(), Impact::Unaffected);
        }
    }
    if observed == predicted {
        Ok(observed)
    } else {
        Err(format!("predicted: {predicted:?}\nobserved:  {observed:?}\n{log}pods before: {pods_before:?}"))
    }
}

#[test]
fn predicted_impact_equals_the_behavior_of_the_controllers() {
    let first_seed = read_number_variable("PROPAGATOR_TEST_SEED");
    let case_count = read_number_variable("PROPAGATOR_TEST_CASES").unwrap_or(DEFAULT_CASE_COUNT);
    let control_plane = start_control_plane();
    let next_index = AtomicU64::new(0);
    let node_counts = Mutex::new(BTreeMap::<Impact, usize>::new());
    let failed_seeds = Mutex::new(Vec::new());

    run_cases_in_parallel(0..WORKER_COUNT, |_| {
        while let index = next_index.fetch_add(1, Ordering::Relaxed)
            && index < case_count
        {
            let seed = first_seed.unwrap_or(0).wrapping_add(index);
            let case = Case::from_seed(seed);
            let result = catch_unwind(AssertUnwindSafe(|| run_case(&control_plane, &case)));
            match result.unwrap_or_else(|_| Err("the case panicked".to_owned())) {
                Ok(impacts) => {
                    for impact in impacts.into_values() {
                        *node_counts.lock().unwrap().entry(impact).or_default() += 1;
                    }
                }
                Err(description) => {
                    eprintln!("--- seed {seed}\n{description}\n{case}");
                    failed_seeds.lock().unwrap().push(seed);
                }
            }
        }
    });

    let node_counts = node_counts.into_inner().unwrap();
    eprintln!("{case_count} cases; nodes by impact in the cases that passed: {node_counts:?}");
    assert_eq!(failed_seeds.into_inner().unwrap(), [0; 0], "the cases with these seeds failed");
    if first_seed.is_none() && case_count >= DEFAULT_CASE_COUNT {
        assert_eq!(node_counts.len(), REPORTED_IMPACTS.len() + 1, "an impact does not occur: {node_counts:?}");
    }
}
