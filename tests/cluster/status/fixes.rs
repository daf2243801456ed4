//! Runs each kind of fix command exactly as `status` prints it.

use std::{collections::BTreeSet, thread};

use toleration_propagator::object::keys;

use super::{
    owners::{OWNER_API_VERSION, create_owner, run_with_replacing_operator, set_controller_owner},
    *,
};
use crate::harness::owner::{FAST_RECONCILE_INTERVAL, FakeOperator, RevertStrategy};

fn build_timed_toleration(key: &str, seconds: i64) -> Value {
    json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds})
}

/// Runs the printed fix and waits for pods on the `expected` nodes. Also asserts that no DaemonSet revision removes a
/// toleration key of the previous revision.
#[track_caller]
fn run_fix_and_assert_coverage(pool: &NodePool, output: &CommandOutput, expected: &[(&str, &[&str])]) {
    run_printed_fix(pool, output);
    for (name, nodes) in expected {
        pool.wait_for_pods_on_pool_nodes(name, nodes);
        let mut revisions = pool.list_objects("ControllerRevision");
        revisions.retain(|revision| get_owner_names(revision) == [*name]);
        revisions.sort_by_key(|revision| revision["revision"].as_i64());
        let get_keys = |revision: &Value| {
            let tolerations = revision.get_path(&["data", "spec", "template", "spec", "tolerations"]).as_items();
            tolerations.iter().map(|entry| entry["key"].as_text().to_owned()).collect::<BTreeSet<_>>()
        };
        assert!(
            revisions.len() > 1 && revisions.windows(2).all(|pair| get_keys(&pair[0]).is_subset(&get_keys(&pair[1])))
        );
    }
}

/// Waits for pods on `nodes`, then taints the node `late` and asserts that its state is `stranded`.
fn taint_node_and_assert_stranded(pool: &NodePool, name: &str, nodes: &[&str]) {
    pool.wait_for_pods_on_pool_nodes(name, nodes);
    pool.set_taints("late", "late:NoSchedule");
    assert_eq!(pool.get_node_status(name, "late")["state"], "stranded");
}

#[test]
fn the_printed_patch_unblocks_the_nodes_and_retains_existing_tolerations() {
    for existing_tolerations in [vec![], vec![build_exists_toleration("already")]] {
        let namespace = TestNamespace::new();
        let _sidecar =
            namespace.install_sidecar(&json!({"tolerations": existing_tolerations}), &[build_daemon_set("agent")]);
        namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
        let report = namespace
            .build_admin_command("status -o json daemonset/agent")
            .run_to_completion()
            .assert_exit_code(0)
            .parse_json();
        assert_eq!(
            report["daemonSets"][0]["nodes"].find_named_item(NO_SCHEDULE_NODE).unwrap(),
            &json!({"name": NO_SCHEDULE_NODE, "state": "blocked", "taints": [{"key": "keep-out", "value": "yes", "effect": "NoSchedule"}],
                "reason": "by taint keep-out=yes:NoSchedule"})
        );
        assert_eq!(report["daemonSets"][0]["owner"], json!({"kind": "Deployment", "name": "deployer"}));
        run_printed_fix(
            &namespace,
            &namespace
                .build_admin_command(&format!(
                    "status --deployment deployer --node {NO_SCHEDULE_NODE} --node {NO_EXECUTE_NODE}"
                ))
                .run_to_completion()
                .assert_exit_code(1)
                .assert_output_contains("by taint keep-out=yes:NoSchedule"),
        );

        let config = namespace.get_object("Subscription", "agent")["spec"]["config"].clone();
        assert!(config["tolerations"].as_items().starts_with(&existing_tolerations));
        namespace.deploy_release(&build_first_release(), &config);
        namespace
            .build_admin_command(&format!(
                "status --deployment deployer --wait --timeout 90s --node {NO_SCHEDULE_NODE} --node {NO_EXECUTE_NODE}"
            ))
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains("ready on 3 of 3");
    }
}

#[test]
fn without_a_subscription_the_fix_patches_the_deployer_or_runs_tolerate() {
    let namespace = TestNamespace::new();
    namespace.create_object(&merge_json(
        build_workload("Deployment", "deployer"),
        build_pod_patch(json!({"tolerations": [build_exists_toleration("already")]})),
    ));
    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
    namespace.create_object(&build_daemon_set("foreign"));
    let _sidecar = namespace
        .build_command("run --deployment deployer --manifests manifests.yaml")
        .spawn_sidecar()
        .wait_until_ready();
    for (name, expected_command) in
        [("agent", "kubectl patch deployment"), ("foreign", "toleration-propagator tolerate")]
    {
        run_printed_fix(
            &namespace,
            &namespace
                .build_admin_command(&format!("status ds/{name}"))
                .run_to_completion()
                .assert_output_contains(expected_command),
        );
        namespace.wait_for_pods(name, &[UNTAINTED_NODE, NO_SCHEDULE_NODE, NO_EXECUTE_NODE]);
    }
    assert_eq!(get_tolerations(&namespace.get_object("DaemonSet", "agent"))[0], build_exists_toleration("already"));

    namespace.merge_patch_object(
        "Deployment",
        "deployer",
        json!({"metadata": {"labels": {keys::OLM_V1_OWNER_LABEL: "agent"}}}),
    );
    let output = namespace
        .build_admin_command(&format!("status ds/agent --taint new:NoSchedule --node {UNTAINTED_NODE}"))
        .run_to_completion();
    join_stdout_lines(output)
        .assert_output_contains("no config resource in which to add new:NoSchedule")
        .assert_output_excludes("deploymentConfig")
        .assert_output_excludes("kubectl");
}

#[test]
fn a_setting_that_replaces_owner_defaults_starts_with_the_tolerations_of_the_fixed_daemon_sets() {
    let pool = NodePool::new(&[
        ("late", ""),
        ("dns", "dns:NoExecute"),
        ("infra", "infra:NoSchedule"),
        ("gpu", "gpu=a:NoSchedule"),
    ]);
    let defaults = [
        ("dns", json!([build_exists_toleration("dns")])),
        ("resolver", json!([build_exists_toleration("infra"), build_timed_toleration("dns", 300)])),
    ];
    run_with_replacing_operator(&pool, &json!({}), &defaults, || {
        pool.wait_for_pods_on_pool_nodes("resolver", &["late", "dns", "infra"]);
        taint_node_and_assert_stranded(&pool, "dns", &["late", "dns"]);
        join_stdout_lines(pool.build_admin_command("status ds/dns --ignore-taint infra").run_to_completion())
            .assert_output_contains(&format!("Impact on {}/resolver: lost on 1 node", pool.name))
            .assert_output_contains("may replace the default tolerations")
            .assert_output_excludes("--field");
        let output = pool.build_admin_command("status --ignore-taint infra").run_to_completion().assert_exit_code(1);
        let output = output
            .assert_output_contains("--field spec.placement.tolerations")
            .assert_output_contains("--start-with infra");
        let all_nodes: &[&str] = &["late", "dns", "infra", "gpu"];
        run_fix_and_assert_coverage(&pool, &output, &[("dns", all_nodes), ("resolver", all_nodes)]);
        pool.build_admin_command("status").run_to_completion().assert_exit_code(0);

        pool.control_plane.add_node(
            &pool.get_node_name("new"),
            json!({"pool": pool.name}),
            parse_taints("new:NoSchedule"),
        );
        let daemon_set_report = pool
            .build_admin_command("status -o json")
            .run_to_completion()
            .assert_exit_code(0)
            .parse_json()["daemonSets"][0]
            .take();
        assert_eq!(daemon_set_report["owner"], json!({"kind": "Single", "name": "main"}));
        assert!(!daemon_set_report["fix"].as_text().contains("--start"));
        run_shell_script(&pool, daemon_set_report["fix"].as_text());
        pool.wait_for_pods_on_pool_nodes("dns", &[all_nodes, &["new"]].concat());
    });
}

#[test]
fn an_owner_without_an_unambiguous_field_gets_a_policy_fix_that_retains_the_stranded_pod() {
    let pool = NodePool::new(&[("late", ""), ("gpu", "gpu:NoSchedule")]);
    let build_plain_daemon_set = |name| pool.build_daemon_set(name, &json!([build_exists_toleration("own")]));
    let unrelated_spec = json!({"placement": {"tolerations": [build_exists_toleration("for-another-workload")]}});
    let cases = [
        (
            set_controller_owner(build_plain_daemon_set("double"), &create_owner(&pool, "Double", &json!({}))),
            "one of spec.agent.tolerations, spec.web.tolerations",
        ),
        (
            set_controller_owner(build_plain_daemon_set("single"), &create_owner(&pool, "Single", &unrelated_spec)),
            "does not appear to apply",
        ),
        (
            set_controller_owner(build_plain_daemon_set("opaque"), &create_owner(&pool, "Opaque", &json!({}))),
            "Opaque main",
        ),
        (
            merge_json(build_plain_daemon_set("helm"), build_annotation_patch("meta.helm.sh/release-name", "logs")),
            "Helm release logs",
        ),
        (
            merge_json(
                build_plain_daemon_set("argo"),
                build_annotation_patch("argocd.argoproj.io/tracking-id", "app:apps/DaemonSet:a/b"),
            ),
            "application app",
        ),
    ];
    let _owners = cases.each_ref().map(|(daemon_set, _)| {
        FakeOperator::start_reconciler(&pool, daemon_set, RevertStrategy::Update, FAST_RECONCILE_INTERVAL)
    });
    for (daemon_set, _) in &cases {
        pool.wait_for_pods_on_pool_nodes(daemon_set.get_name(), &["late"]);
    }
    pool.set_taints("late", "late:NoSchedule");
    thread::scope(|scope| {
        for (daemon_set, expected_text) in &cases {
            scope.spawn(|| {
                let run_status = || {
                    pool.build_admin_command(&format!("status ds/{}", daemon_set.get_name()))
                        .run_to_completion()
                        .assert_exit_code(1)
                };
                join_stdout_lines(run_status())
                    .assert_output_contains("stranded")
                    .assert_output_contains(expected_text)
                    .assert_output_excludes("--field");
                run_fix_and_assert_coverage(&pool, &run_status(), &[(daemon_set.get_name(), &["late", "gpu"])]);
            });
        }
    });
    pool.build_admin_command("status --fail-on blocked").run_to_completion().assert_exit_code(0);
}

#[test]
fn without_admission_policies_status_prints_the_list_and_no_command_for_an_owned_daemon_set() {
    let namespace = TestNamespace::new();
    let expected =
        merge_json(build_daemon_set("agent"), build_pod_patch(json!({"tolerations": [build_no_execute_toleration()]})));
    let expected = set_controller_owner(expected, &namespace.create_object(&build_config_map("settings")));
    let owner = FakeOperator::start_reconciler(&namespace, &expected, RevertStrategy::Update, FAST_RECONCILE_INTERVAL);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
    let pod = namespace.list_objects("Pod").remove(0);
    let metadata = json!({"name": "stranded", "labels": pod.get_metadata("labels"), "ownerReferences": pod.get_metadata("ownerReferences")});
    namespace.create_object(&merge_json(
        build_workload("Pod", "x"),
        json!({"metadata": metadata, "spec": {"nodeName": NO_SCHEDULE_NODE}}),
    ));

    let daemon_set_report = namespace
        .build_admin_command("status -o json")
        .run_to_completion()
        .assert_exit_code(1)
        .parse_json()["daemonSets"][0]
        .take();
    assert_eq!(
        (&daemon_set_report["fix"], &daemon_set_report["nodes"].find_named_item(NO_SCHEDULE_NODE).unwrap()["state"]),
        (&Value::Null, &json!("stranded"))
    );
    assert_eq!(daemon_set_report["impact"], Value::Null);
    join_stdout_lines(namespace.build_admin_command("status -A").run_to_completion())
        .assert_output_contains("no setting of ConfigMap settings");
    let output = namespace
        .build_admin_command("status")
        .run_to_completion()
        .assert_output_contains("ConfigMap settings")
        .assert_output_excludes("tolerate ")
        .assert_output_excludes("kubectl");
    let tolerations = crate::harness::parse_yaml(output.stdout.rsplit("\n\n").next().unwrap());
    assert_eq!(tolerations, json!([build_no_execute_toleration(), build_no_schedule_toleration()]));
    owner.set_desired_tolerations(tolerations);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE, NO_EXECUTE_NODE]);
}

#[test]
fn the_fix_for_a_direct_or_indirect_sidecar_target_patches_the_subscription() {
    let pool = NodePool::new(&[("late", ""), ("first", "first:NoSchedule")]);
    pool.grant_rules(
        SERVICE_ACCOUNT,
        "Role",
        vec![
            json!({"apiGroups": ["example.com"], "resources": ["singles"], "verbs": ["get", "list", "watch", "patch"]}),
        ],
    );
    pool.create_object(&pool.build_daemon_set("direct", &Value::Null));
    run_with_replacing_operator(&pool, &json!({}), &[("indirect", json!([build_exists_toleration("own")]))], || {
        let setting = json!({"apiVersion": OWNER_API_VERSION, "kind": "Single", "name": "main", "field": "spec.placement.tolerations", "startWith": ["own"]});
        pool.write_objects("targets.yaml", &[json!([{"kind": "DaemonSet", "name": "direct"}, setting])]);
        pool.configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("first")]}));
        let _sidecar = pool
            .build_sidecar_command(&build_first_release(), "--targets targets.yaml")
            .spawn_sidecar()
            .wait_until_ready();
        pool.wait_for_pods_on_pool_nodes("direct", &["late", "first"]);
        taint_node_and_assert_stranded(&pool, "indirect", &["late", "first"]);
        pool.build_admin_command("status ds/direct")
            .run_to_completion()
            .assert_output_contains("kubectl patch subscriptions");
        run_printed_fix(
            &pool,
            &pool
                .build_admin_command("status ds/indirect")
                .run_to_completion()
                .assert_output_contains("kubectl patch subscriptions"),
        );
        pool.deploy_release(&build_first_release(), &pool.get_object("Subscription", "agent")["spec"]["config"]);
        pool.build_admin_command("status --wait --timeout 90s --fail-on blocked")
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains("ready on 2 of 2");
    });
}

#[test]
fn toleration_seconds_for_a_present_taint_is_a_problem_and_the_fix_stops_evictions() {
    let pool = NodePool::new(&[("a", "maintenance:NoExecute")]);
    let timed_toleration = build_timed_toleration("maintenance", 2);
    pool.create_object(&pool.build_daemon_set(
        "named",
        &json!([build_exists_toleration("other"), timed_toleration, build_exists_toleration("maintenance")]),
    ));
    pool.create_object(&pool.build_daemon_set("broad", &json!([build_timed_toleration("", 2)])));
    pool.create_object(
        &pool.build_daemon_set("fine", &json!([build_exists_toleration("maintenance"), timed_toleration])),
    );
    let _sidecar = pool.install_sidecar(&json!({}), &[pool.build_daemon_set("managed", &json!([timed_toleration]))]);
    run_with_replacing_operator(
        &pool,
        &json!({"placement": {"tolerations": [timed_toleration]}}),
        &[("owned", json!([timed_toleration]))],
        || {
            let names = ["named", "broad", "managed", "owned"];
            pool.wait_for_pods_on_pool_nodes("fine", &["a"]);
            pool.build_admin_command("status ds/fine").run_to_completion().assert_exit_code(0);
            for name in names {
                let run_status =
                    || pool.build_admin_command(&format!("status ds/{name}")).run_to_completion().assert_exit_code(1);
                join_stdout_lines(run_status())
                    .assert_output_contains("evicted")
                    .assert_output_contains("tolerationSeconds of 2");
                run_printed_fix(&pool, &run_status());
            }
            pool.deploy_release(&build_first_release(), &pool.get_object("Subscription", "agent")["spec"]["config"]);
            pool.build_admin_command("status --wait --timeout 90s").run_to_completion().assert_exit_code(0);
            let pods = names.map(|name| pool.wait_for_pods_on_pool_nodes(name, &["a"]));
            wait_for_quiet_period();
            wait_for_quiet_period();
            assert_eq!(names.map(|name| pool.list_running_pods(name)), pods);
            assert_eq!(get_tolerations(&pool.get_object("DaemonSet", "broad"))[1]["tolerationSeconds"], 2);
        },
    );
}

#[test]
fn fencing_drain_startup_other_os_and_non_whitelisted_taints_are_never_suggested() {
    let pool = NodePool::new(&[
        ("plain", ""),
        ("fenced", "medik8s.io/remediation=self-node-remediation:NoExecute"),
        ("draining", "kubevirt.io/drain=draining:NoSchedule"),
        ("starting", "node.cilium.io/agent-not-ready=true:NoSchedule"),
        ("windows", "os=Windows:NoSchedule team:NoSchedule"),
        ("labelled", "sql:NoSchedule"),
        ("master", "node-role.kubernetes.io/master:NoSchedule etcd:NoSchedule"),
        ("gpu", "gpu:NoSchedule"),
        ("secret", "secret:NoSchedule beside:NoSchedule"),
    ]);
    pool.merge_patch_object(
        "Node",
        &pool.get_node_name("labelled"),
        json!({"metadata": {"labels": {"kubernetes.io/os": "windows"}}}),
    );
    let get_fix = |flags: &str| {
        pool.build_admin_command(&format!("status -o json {flags}")).run_to_completion().parse_json()["daemonSets"][0]["fix"].take()
    };
    let get_suggested_tolerations =
        |flags: &str| get_fix(flags).as_text().split(" --toleration ").skip(1).collect::<Vec<_>>().join(" ");
    pool.create_object(&pool.build_daemon_set("agent", &Value::Null));
    pool.create_object(&merge_json(
        pool.build_daemon_set("for-windows", &Value::Null),
        build_pod_patch(json!({"nodeSelector": {"kubernetes.io/os": "windows"}})),
    ));
    pool.wait_for_pods_on_pool_nodes("agent", &["plain"]);
    assert_eq!(get_suggested_tolerations("ds/agent"), "beside:NoSchedule gpu:NoSchedule secret:NoSchedule");
    assert_eq!(get_suggested_tolerations("ds/for-windows"), "sql:NoSchedule");
    let required = ["fenced", "draining", "gpu", "windows"].map(|node| format!("--node {}", pool.get_node_name(node)));
    assert_eq!(get_suggested_tolerations(&format!("ds/agent {}", required.join(" "))), "gpu:NoSchedule");

    let conditions = ["not-ready", "unreachable", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"];
    let mut whitelist = conditions.map(|name| build_exists_toleration(&format!("node.kubernetes.io/{name}"))).to_vec();
    whitelist.extend([json!({"key": "gpu", "effect": "NoSchedule"}), build_exists_toleration("beside")]);
    let key = "scheduler.alpha.kubernetes.io/tolerationsWhitelist";
    pool.merge_patch_object("Namespace", &pool.name, build_annotation_patch(key, json!(whitelist).to_string()));
    assert_eq!(get_suggested_tolerations("ds/agent"), "gpu=:NoSchedule");
    join_stdout_lines(pool.build_admin_command("status ds/agent").run_to_completion())
        .assert_output_contains("cannot tolerate secret:NoSchedule");
    run_fix_and_assert_coverage(
        &pool,
        &pool.build_admin_command("status ds/agent").run_to_completion(),
        &[("agent", &["plain", "gpu"])],
    );
}

#[test]
fn a_blocked_control_plane_daemon_set_is_a_problem_with_a_fix() {
    let pool = NodePool::new(&[("worker", ""), ("master", "node-role.kubernetes.io/control-plane:NoSchedule")]);
    pool.create_object(&merge_json(
        pool.build_daemon_set("agent", &Value::Null),
        build_pod_patch(json!({"nodeSelector": {"name": "master"}})),
    ));
    pool.build_admin_command("status --ignore-taint node-role.kubernetes.io/control-plane")
        .run_to_completion()
        .assert_exit_code(0);
    let output = pool
        .build_admin_command("status")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("ready on 0 of 1");
    wait_until("the DaemonSet has a ControllerRevision", || !pool.list_objects("ControllerRevision").is_empty());
    run_fix_and_assert_coverage(&pool, &output, &[("agent", &["master"])]);
}

#[test]
fn no_fix_is_printed_if_the_rollout_would_delete_a_stranded_pod_of_any_affected_daemon_set() {
    let pool = NodePool::new(&[("late", ""), ("plain", ""), ("gpu", "gpu:NoSchedule")]);
    let manifests = [
        pool.build_daemon_set(
            "agent",
            &json!([build_exists_toleration("kubevirt.io/drain"), build_exists_toleration("late")]),
        ),
        pool.build_daemon_set("sibling", &Value::Null),
    ];
    let _sidecar = pool.install_sidecar(&json!({}), &manifests);
    pool.wait_for_pods_on_pool_nodes("agent", &["late", "plain"]);
    taint_node_and_assert_stranded(&pool, "sibling", &["late", "plain"]);
    let get_fix = |flags: &str| {
        pool.build_admin_command(&format!("status -o json ds/agent {flags}")).run_to_completion().parse_json()["daemonSets"][0]["fix"].take()
    };
    assert!(get_fix("").as_text().contains(r#""key":"late""#));

    assert_eq!(get_fix("--ignore-taint late"), Value::Null);
    join_stdout_lines(pool.build_admin_command("status ds/agent --ignore-taint late").run_to_completion())
        .assert_output_contains(&format!("Impact on {}/sibling: lost on 1 node", pool.name))
        .assert_output_contains("delete the pod sibling-")
        .assert_output_contains("--ignore-taint does not accept that loss");
    for transient_taint in ["kubevirt.io/drain:NoSchedule", "node.kubernetes.io/unreachable:NoSchedule"] {
        pool.set_taints("late", transient_taint);
        assert!(get_fix("").is_string());
    }
}

#[test]
fn no_fix_is_printed_if_the_rollout_could_not_replace_the_pods() {
    let pool = NodePool::new(&[("a", ""), ("b", "b:NoSchedule"), ("gpu", "gpu:NoSchedule")]);
    pool.create_object(&merge_json(
        pool.build_daemon_set("agent", &Value::Null),
        build_pod_patch(json!({"hostPID": true})),
    ));
    pool.wait_for_pods_on_pool_nodes("agent", &["a"]);
    pool.build_admin_command("status").run_to_completion().assert_output_contains("tolerate ");
    pool.forbid_host_namespaces();
    pool.set_taints("b", "");
    wait_until("the pod for node b is rejected", || {
        pool.get_node_status("agent", "b")["reason"].as_text().starts_with("rejected")
    });
    join_stdout_lines(pool.build_admin_command("status").run_to_completion())
        .assert_output_contains("Fix that first")
        .assert_output_excludes("tolerate ");
}
