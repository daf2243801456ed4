//! Compares `status` with the behavior of the real controllers on seeded random clusters.

use std::{collections::BTreeSet, fs};

use fastrand::Rng;

use super::{
    owners::{OWNER_API_VERSION, build_collection_path, build_owner_crds, set_controller_owner},
    *,
};
use crate::harness::wait_for_value;

const SECRET_TEXT: &str = "hunter2";

fn choose_item<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

const TAINT_KEYS: [&str; 6] = [
    "a",
    "b",
    "c",
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/not-ready",
];
const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

fn generate_pod_spec(rng: &mut Rng) -> Value {
    let mut spec = json!({"hostNetwork": rng.bool()});
    for _ in 0..rng.usize(..5) {
        let key = choose_item(rng, &["a", "b", "c", "a", "b", ""]);
        let effect = choose_item(rng, &["NoSchedule", "NoExecute", ""]);
        let matcher = if key.is_empty() || rng.bool() {
            json!({"operator": "Exists"})
        } else {
            json!({"value": choose_item(rng, &["", "1"])})
        };
        spec.push_item(&["tolerations"], merge_json(json!({"key": key, "effect": effect}), matcher));
    }
    if rng.usize(..4) == 0 {
        spec["nodeSelector"] = json!({"zone": choose_item(rng, &["1", "2"])});
    }
    for _ in 0..rng.usize(..3) {
        let operator = choose_item(rng, &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
        let rule = json!({"key": choose_item(rng, &["zone", "size"]), "operator": operator, "values": if operator.contains("Exist") { json!([]) } else { json!(["2"]) }});
        let name_requirement =
            json!({"key": "metadata.name", "operator": choose_item(rng, &["In", "NotIn"]), "values": ["node-1"]});
        let terms = [
            json!({"matchExpressions": [rule]}),
            json!({"matchExpressions": [rule]}),
            json!({"matchExpressions": [rule], "matchFields": [name_requirement]}),
            json!({}),
        ];
        spec.push_item(
            &["affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms"],
            choose_item(rng, &terms),
        );
    }
    spec
}

fn add_random_nodes(control_plane: &ControlPlane, rng: &mut Rng, count: usize) {
    for node in 0..count {
        let labels = merge_json(
            json!({}),
            json!({"zone": choose_item(rng, &[Some("1"), Some("2"), None]), "size": choose_item(rng, &[Some("1"), Some("3"), Some("x"), None])}),
        );
        let mut keys = Vec::new();
        for key in TAINT_KEYS {
            if rng.usize(..4) == 0 {
                keys.push(key);
            }
        }
        let taints = keys
            .iter()
            .map(|key| json!({"key": key, "value": choose_item(rng, &["", "1"]), "effect": choose_item(rng, &TAINT_EFFECTS)}));
        control_plane.add_node(&format!("node-{node}"), labels, taints.collect());
    }
}

#[test]
fn node_states_match_the_daemon_set_controller() {
    let control_plane = ControlPlane::start_with_crds(&[]);
    let namespace = TestNamespace::from_control_plane(&control_plane);
    let mut rng = Rng::with_seed(191);
    add_random_nodes(&control_plane, &mut rng, 24);
    let names: Vec<String> = (0..24)
        .map(|index| {
            namespace
                .create_object(&merge_json(
                    build_daemon_set(&format!("set-{index}")),
                    build_pod_patch(generate_pod_spec(&mut rng)),
                ))
                .get_name()
                .to_owned()
        })
        .collect();

    // The DaemonSet controller sets node affinity on each pod that it creates, whether or not the scheduler can bind
    // the pod.
    let get_owner_and_node = |pod: &Value| {
        let terms = pod["spec"].get_path(&[
            "affinity",
            "nodeAffinity",
            "requiredDuringSchedulingIgnoredDuringExecution",
            "nodeSelectorTerms",
        ]);
        (get_owner_names(pod)[0].to_owned(), terms[0]["matchFields"][0]["values"][0].as_text().to_owned())
    };
    let expected: BTreeSet<_> = wait_for_value("the DaemonSet controller has created every pod", || {
        let daemon_sets = namespace.list_objects("DaemonSet");
        let total: u64 =
            daemon_sets.iter().map(|daemon_set| daemon_set["status"]["desiredNumberScheduled"].as_u64().unwrap()).sum();
        let pods: BTreeSet<_> = namespace.list_objects("Pod").iter().map(get_owner_and_node).collect();
        (daemon_sets.iter().all(|daemon_set| daemon_set["status"]["observedGeneration"] == 1)
            && pods.len() as u64 == total)
            .then_some(pods)
    });
    let report = namespace.build_admin_command("status -o json").run_to_completion().parse_json();
    let mut state_counts = BTreeMap::<String, usize>::new();
    for name in names {
        for (node, state) in get_node_states(&report, &name) {
            assert_eq!(
                ["ready", "pending"].contains(&state.as_str()),
                expected.contains(&(name.clone(), node.clone())),
                "{name} on {node} is {state}"
            );
            *state_counts.entry(state).or_default() += 1;
        }
    }
    assert!(expected.len() > 50 && state_counts["blocked"] > 50 && state_counts["excluded"] > 50, "{state_counts:?}");
}

/// Returns the UID of each running pod, keyed by DaemonSet name and node name.
fn get_running_pod_uids(namespace: &TestNamespace<'_>) -> BTreeMap<(String, String), String> {
    let is_running =
        |pod: &Value| pod.get_metadata("deletionTimestamp").is_null() && pod["status"]["phase"] == "Running";
    let to_map_entry = |pod: Value| {
        (
            (get_owner_names(&pod)[0].to_owned(), pod["spec"]["nodeName"].as_text().to_owned()),
            pod.get_metadata("uid").as_text().to_owned(),
        )
    };
    namespace.list_objects("Pod").into_iter().filter(is_running).map(to_map_entry).collect()
}

fn find_nodes_in_states(report: &Value, expected: &[&str]) -> BTreeSet<(String, String)> {
    let names = report["daemonSets"].as_items().iter().map(|daemon_set| daemon_set["name"].as_text());
    let node_states =
        names.flat_map(|name| get_node_states(report, name).into_iter().map(move |(node, state)| (name, node, state)));
    node_states
        .filter(|(.., state)| expected.contains(&state.as_str()))
        .map(|(name, node, _)| (name.to_owned(), node))
        .collect()
}

fn wait_for_stable_status(namespace: &TestNamespace<'_>) -> Value {
    wait_for_value("no node is pending", || {
        let report = namespace.build_admin_command("status -o json").run_to_completion().parse_json();
        find_nodes_in_states(&report, &["pending", "evicted"]).is_empty().then_some(report)
    })
}

/// Adds tolerations only for keys that a simulated taint sets, so that no `tolerationSeconds` timer starts before the
/// simulation.
fn add_timed_tolerations(spec: &mut Value, rng: &mut Rng) {
    for _ in 0..rng.usize(..5) {
        let entry = json!({"key": choose_item(rng, &["x", "y"]), "operator": "Exists", "effect": "NoExecute"});
        let timed = json!({"tolerationSeconds": choose_item(rng, &[Some(1), Some(0), None])});
        spec.push_item(&["tolerations"], merge_json(entry, timed));
    }
}

#[test]
fn a_taint_simulation_predicts_controller_behavior_and_dumps_match_the_live_report() {
    let control_plane = ControlPlane::start_with_options(&ControlPlaneOptions {
        extra_controllers: &[EVICTION_CONTROLLER],
        ..ControlPlaneOptions::default()
    });
    let mut totals = BTreeMap::<&str, usize>::new();
    for seed in [1, 2, 3] {
        let namespace = TestNamespace::from_control_plane(&control_plane);
        let mut rng = Rng::with_seed(seed);
        add_random_nodes(&control_plane, &mut rng, 9);
        for index in 0..10 {
            let mut spec = generate_pod_spec(&mut rng);
            add_timed_tolerations(&mut spec, &mut rng);
            let rollout = json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 100}}}});
            namespace.create_object(&merge_json(
                merge_json(build_daemon_set(&format!("set-{index}")), build_pod_patch(spec)),
                rollout,
            ));
        }
        wait_for_stable_status(&namespace);
        // Apply the non-evicting taints first, so that the second simulation includes stranded pods.
        for (keys, effects) in [
            (&["a", "b", "c", "z"][..], &["NoSchedule", "NoSchedule", "NoSchedule", "PreferNoSchedule"][..]),
            (&["x", "y", "x", "a"], &["NoExecute"]),
        ] {
            let generate_taint = |rng: &mut Rng| {
                format!("{}={}:{}", choose_item(rng, keys), choose_item(rng, &["", "1"]), choose_item(rng, effects))
            };
            let mut new_taints = vec![generate_taint(&mut rng), generate_taint(&mut rng)];
            new_taints.dedup_by_key(|taint| taint.as_bytes()[0]);
            let selector = choose_item(&mut rng, &["zone", "zone!=1", "size!=3", "!size"]);
            let simulation_flags = format!("--node-selector {selector} --taint {}", new_taints.join(" --taint "));
            let prediction =
                namespace.build_admin_command(&format!("status -o json {simulation_flags}")).run_to_completion();
            if keys.contains(&"x") {
                assert_dumps_match_live_report(&namespace, &["", &simulation_flags], seed == 1);
            }
            let report = prediction.parse_json();
            let before = get_running_pod_uids(&namespace);
            let [evicted, stranded, ready] =
                ["evicted", "stranded", "ready"].map(|state| find_nodes_in_states(&report, &[state]));
            assert!(prediction.exit_code == Some(1) || (evicted.is_empty() && stranded.is_empty()));

            namespace
                .build_kubectl_command(&format!("taint nodes -l {selector} --overwrite {}", new_taints.join(" ")))
                .run_to_completion()
                .assert_exit_code(0);
            let find_deleted_pods = || {
                let current_pods = get_running_pod_uids(&namespace);
                before
                    .iter()
                    .filter(|(pod_key, uid)| current_pods.get(pod_key) != Some(uid))
                    .map(|(pod_key, _)| pod_key.clone())
                    .collect()
            };
            wait_until("the pods are evicted", || evicted.is_subset(&find_deleted_pods()));
            wait_for_quiet_period();
            assert_eq!(find_deleted_pods(), evicted, "seed {seed}: {simulation_flags}");
            for (state, pod_keys) in [("evicted", &evicted), ("stranded", &stranded), ("ready", &ready)] {
                *totals.entry(state).or_default() += pod_keys.len();
            }
            if keys.contains(&"x") {
                // Skip DaemonSets with `tolerationSeconds`: a rollout never completes while a pod is repeatedly
                // evicted.
                let can_roll_out = |(name, _): &&(String, String)| {
                    !report["daemonSets"].find_named_item(name).unwrap()["nodes"]
                        .to_string()
                        .contains("tolerationSeconds")
                };
                namespace.build_kubectl_command("rollout restart daemonset").run_to_completion().assert_exit_code(0);
                wait_until("only the ready nodes run pods after the rollout", || {
                    let current_pods = get_running_pod_uids(&namespace);
                    current_pods.keys().filter(can_roll_out).eq(ready.iter().filter(can_roll_out))
                        && ready.iter().filter(can_roll_out).all(|pod_key| current_pods[pod_key] != before[pod_key])
                });
            }
        }
        namespace
            .build_kubectl_command("delete daemonsets,nodes --all --wait=false")
            .run_to_completion()
            .assert_exit_code(0);
    }
    assert!(totals.values().all(|count| *count >= 15), "{totals:?}");
}

fn assert_dumps_match_live_report(namespace: &TestNamespace<'_>, variants: &[&str], with_must_gather: bool) {
    let mut dumps = vec!["-f all.json", "-f nodes.yaml -f rest.yaml"];
    for (file, command_line) in [
        ("all.json", "get nodes,namespaces,daemonsets,pods -o json"),
        ("nodes.yaml", "get nodes,namespaces -o yaml"),
        ("rest.yaml", "get daemonsets,pods -o yaml"),
    ] {
        fs::write(
            namespace.directory.join(file),
            namespace.build_kubectl_command(command_line).run_to_completion().assert_exit_code(0).stdout,
        )
        .unwrap();
    }
    if with_must_gather {
        let nodes =
            namespace.list_objects("Node").iter().map(|node| format!("node/{}", node.get_name())).collect::<Vec<_>>();
        // `oc adm inspect` exits with code 1, because no kubelet serves the pod logs.
        let mut oc = namespace.with_admin_kubeconfig(build_isolated_command(ensure_tool("oc")));
        oc.args(["adm", "inspect", "--dest-dir=must-gather/image", &format!("ns/{}", namespace.name)])
            .args(nodes)
            .run_to_completion();
        dumps.push("-f must-gather");
    }
    namespace.build_admin_command("status --save saved.json").run_to_completion();
    dumps.push("-f saved.json");
    for flags in variants.iter().flat_map(|flags| [format!("{flags} -o json"), (*flags).to_owned()]) {
        let live_output = namespace.build_admin_command(&format!("status {flags}")).run_to_completion();
        for dump in &dumps {
            let mut command = crate::harness::program::build_propagator_command(&format!("status {flags} {dump}"));
            let dump_output = command.current_dir(&namespace.directory).run_to_completion();
            assert_eq!(
                (dump_output.exit_code, &dump_output.stdout, dump_output.stderr.as_str()),
                (live_output.exit_code, &live_output.stdout, ""),
                "{dump} {flags}"
            );
        }
    }
}

/// Gives `daemon_set` no owner, a tool, or a custom resource that a tool may manage.
fn add_random_owner(namespace: &TestNamespace<'_>, rng: &mut Rng, daemon_set: Value) -> Value {
    let markers = [
        json!({}),
        build_annotation_patch("argocd.argoproj.io/tracking-id", "app:apps/DaemonSet:a/b"),
        build_annotation_patch("meta.helm.sh/release-name", "logs"),
        json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "cluster"}}}),
    ];
    let marker = choose_item(rng, &markers);
    if rng.bool() {
        return merge_json(daemon_set, marker);
    }
    let tolerations = if rng.bool() { json!(get_tolerations(&daemon_set)) } else { Value::Null };
    let owner = json!({"apiVersion": OWNER_API_VERSION, "kind": "Single", "metadata": {"name": daemon_set.get_name()},
        "spec": {"placement": {"token": SECRET_TEXT}}});
    let owner = merge_json(merge_json(owner, marker), json!({"spec": {"placement": {"tolerations": tolerations}}}));
    let path = format!(
        "{}?fieldManager={}",
        build_collection_path(namespace, "Single"),
        choose_item(rng, &["tool", "kubectl"])
    );
    set_controller_owner(daemon_set, &namespace.get_admin_client().post_json(&path, &owner))
}

#[test]
fn a_saved_file_gives_the_live_report_and_has_no_env_value() {
    let control_plane = ControlPlane::start_with_crds(&build_owner_crds());
    let mut fix_counts = BTreeMap::<&str, usize>::new();
    for seed in [1, 2, 3] {
        let namespace = TestNamespace::from_control_plane(&control_plane);
        let mut rng = Rng::with_seed(seed);
        add_random_nodes(&control_plane, &mut rng, 9);
        for index in 0..10 {
            let mut spec = generate_pod_spec(&mut rng);
            let env = json!([{"name": "TOKEN", "value": SECRET_TEXT}]);
            spec["containers"] = json!([{"name": "main", "image": AGENT_IMAGE, "env": env, "args": [SECRET_TEXT]}]);
            let daemon_set = merge_json(build_daemon_set(&format!("set-{index}")), build_pod_patch(spec));
            let mut daemon_set = add_random_owner(&namespace, &mut rng, daemon_set);
            let manifest = daemon_set.to_string();
            daemon_set.set_annotation("kubectl.kubernetes.io/last-applied-configuration", &manifest);
            namespace.create_object(&daemon_set);
        }
        wait_for_stable_status(&namespace);
        namespace.merge_patch_object("Node", "node-0", json!({"spec": {"taints": parse_taints("late:NoSchedule")}}));
        wait_for_stable_status(&namespace);
        for scope_flag in ["", "-A"] {
            namespace.build_admin_command(&format!("status {scope_flag} --save saved.json")).run_to_completion();
            let text = fs::read_to_string(namespace.directory.join("saved.json")).unwrap();
            assert!(!text.contains(SECRET_TEXT), "{text}");
            for flags in ["", "-o json", "--node node-2 -o json", "--taint x:NoExecute --node-selector zone"] {
                let [live, saved] = ["", "-f saved.json"].map(|file_flags| {
                    namespace
                        .build_admin_command(&format!("status {scope_flag} {flags} {file_flags}"))
                        .run_to_completion()
                });
                assert_eq!(
                    (saved.exit_code, saved.get_combined_output()),
                    (live.exit_code, live.get_combined_output()),
                    "seed {seed}"
                );
                for text in ["--field", "kustomize-patch", "There is no command", " ds/"] {
                    *fix_counts.entry(text).or_default() += live.stdout.matches(text).count();
                }
            }
        }
        namespace
            .build_kubectl_command("delete daemonsets,nodes --all --wait=false")
            .run_to_completion()
            .assert_exit_code(0);
        wait_until("the pods are deleted", || namespace.list_objects("Pod").is_empty());
    }
    assert!(fix_counts.values().all(|count| *count > 0), "{fix_counts:?}");
}
