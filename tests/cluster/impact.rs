//! The sidecar evaluates the impact of each update, and defers an update that would lose a pod by accident.

use crate::{
    fixtures::*,
    node_pool::{NodePool, run_shell_script},
};

const GPU_TAINT: &str = "gpu=yes:NoSchedule";

fn build_config(keys: &[&str]) -> Value {
    json!({"tolerations": keys.iter().map(|key| build_exists_toleration(key)).collect::<Vec<_>>()})
}

impl NodePool {
    fn build_agent(&self) -> Value {
        self.build_daemon_set("agent", &Value::Null)
    }

    fn revoke_cluster_permissions(&self) {
        for binding in self.list_objects("ClusterRoleBinding") {
            if binding["subjects"][0]["namespace"] == self.name {
                self.delete_object("ClusterRoleBinding", binding.get_name());
            }
        }
        self.wait_for_forbidden_list("Node");
    }

    fn count_node_lists(&self) -> usize {
        self.list_requests().iter().filter(|request| request["objectRef"]["resource"] == "nodes").count()
    }

    /// Runs the last command that `sidecar` has logged, and propagates the Subscription's config as OLM does. Returns the
    /// command.
    fn run_logged_patch(&self, sidecar: &SidecarProcess) -> String {
        let log = sidecar.get_log();
        let (_, command) = log.rsplit_once("run: ").unwrap();
        let line = command.lines().next().unwrap();
        let command = &line[..=line.rfind('\'').unwrap()];
        run_shell_script(self, command);
        self.deploy_release(&build_first_release(), &self.get_object("Subscription", "agent")["spec"]["config"]);
        command.to_owned()
    }
}

#[test]
fn update_that_would_lose_a_stranded_pod_is_deferred_until_each_remediation() {
    run_cases_in_parallel(["logged patch", "pod deletion", "taint removal"], |remediation| {
        let pool = NodePool::new(&[("a", ""), ("b", "")]);
        let sidecar = pool.install_sidecar(&build_config(&["first"]), &[pool.build_agent()]);
        pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
        pool.set_taints("b", GPU_TAINT);
        let before = pool.get_rollout_snapshot("agent");

        pool.configure_release(&build_first_release(), &build_config(&["first", "second"]));
        sidecar.wait_for_out_of_sync_count(1);
        let node = pool.get_node_name("b");
        pool.wait_for_event(&format!("is deferred: lost on 1 node ({node}): the pod is stranded by {GPU_TAINT}"));
        pool.run_diff("").assert_exit_code(1).assert_output_contains("would be deferred");
        assert_eq!(pool.get_rollout_snapshot("agent"), before);

        match remediation {
            "logged patch" => {
                pool.run_logged_patch(&sidecar);
            }
            "taint removal" => pool.set_taints("b", ""),
            _ => {
                let pod = pool.list_objects("Pod").into_iter().find(|pod| pod["spec"]["nodeName"] == node).unwrap();
                sidecar.wait_for_log(&format!("delete the pod {}", pod.get_name()));
                pool.delete_object("Pod", pod.get_name());
            }
        }
        sidecar.wait_for_out_of_sync_count(0);
        pool.wait_for_pods_on_pool_nodes("agent", if remediation == "pod deletion" { &["a"] } else { &["a", "b"] });
        let agent = pool.get_object("DaemonSet", "agent");
        assert!(get_tolerations(&agent).contains(&build_exists_toleration("second")));
        assert_eq!(get_uid_and_generation(&agent).1, before.0.1 + 1, "{remediation}");
    });
}

#[test]
fn first_adoption_that_would_remove_a_foreign_toleration_is_deferred_with_the_subscription_patch() {
    // The sidecar takes over the fields of the second manager, which must not make the toleration its own.
    run_cases_in_parallel(
        [("kubectl-patch", Value::Null), ("kubectl-client-side-apply", json!({"env": []}))],
        |(manager, config)| {
            let pool = NodePool::new(&[("a", ""), ("b", "storage=only:NoExecute")]);
            let patched = pool.build_daemon_set("agent", &json!([build_no_execute_toleration()]));
            let path = format!("{}?fieldManager={manager}", pool.build_object_path("DaemonSet", ""));
            pool.get_admin_client().post_json(&path, &patched);
            let pods = pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);

            pool.prepare_installation(&config, &[pool.build_agent()]);
            pool.run_single_pass("").assert_exit_code(1).assert_output_contains("agent deferred");
            let sidecar = pool.start_sidecar("");
            sidecar.wait_for_log("does not tolerate storage=only:NoExecute");
            assert_eq!(sidecar.get_metric("objects_out_of_sync"), 1);
            assert_eq!(get_owner_names(&pool.get_object("DaemonSet", "agent")), ["deployer"]);
            assert_eq!(pool.list_running_pods("agent"), pods);

            let command = pool.run_logged_patch(&sidecar);
            sidecar.wait_for_out_of_sync_count(0);
            pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
            // The outdated command fails, instead of replacing the list that now exists.
            run_shell_script(&pool, &format!("if {command}; then exit 1; fi"));
        },
    );
}

#[test]
fn requested_loss_is_written_with_a_warning_that_names_the_nodes() {
    let pool = NodePool::new(&[("a", ""), ("b", GPU_TAINT), ("c", "")]);
    let sidecar = pool.install_sidecar(&build_config(&["gpu"]), &[pool.build_agent()]);
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b", "c"]);

    pool.configure_release(&build_first_release(), &build_config(&["other"]));
    let node = pool.get_node_name("b");
    pool.wait_for_event(&format!("lost on 1 node ({node}): the new template does not tolerate {GPU_TAINT}"));
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "c"]);
    assert_eq!(sidecar.get_metric("objects_out_of_sync"), 0);
    drop(sidecar);

    let narrowed = merge_json(pool.build_agent(), build_pod_patch(json!({"nodeSelector": {"name": "a"}})));
    pool.write_objects("manifests.yaml", &[narrowed]);
    let loss = format!("lost on 1 node ({}): the new template does not select the node", pool.get_node_name("c"));
    pool.run_diff("")
        .assert_exit_code(1)
        .assert_output_contains(&loss)
        .assert_output_contains(&format!("restarted on 1 node ({})", pool.get_node_name("a")));
    pool.run_single_pass("").assert_exit_code(0).assert_output_contains(&loss);
    pool.wait_for_pods_on_pool_nodes("agent", &["a"]);
}

#[test]
fn reference_to_a_missing_config_map_defers_the_update_until_the_config_map_exists() {
    let pool = NodePool::new(&[("a", ""), ("b", "")]);
    let sidecar = pool.install_sidecar(&Value::Null, &[pool.build_agent()]);
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    let set_env_source = |reference: Value| {
        pool.configure_release(&build_first_release(), &json!({"envFrom": [{"configMapRef": reference}]}));
    };
    let wait_for_env_source = |reference: Value| {
        pool.wait_for_object("DaemonSet", "agent", "has the envFrom entry", |agent| {
            get_main_container(agent)["envFrom"][0]["configMapRef"] == reference
        });
        pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    };
    set_env_source(json!({"name": "setings", "optional": true}));
    wait_for_env_source(json!({"name": "setings", "optional": true}));
    let before = pool.get_rollout_snapshot("agent");

    set_env_source(json!({"name": "setings"}));
    sidecar.wait_for_log(&format!("ConfigMap {}/setings does not exist", pool.name));
    sidecar.wait_for_out_of_sync_count(1);
    assert_eq!(pool.get_rollout_snapshot("agent"), before);

    pool.create_object(&build_config_map("setings"));
    wait_for_env_source(json!({"name": "setings"}));
    sidecar.wait_for_out_of_sync_count(0);
}

#[test]
fn config_maps_of_a_deferred_workload_are_updated_only_with_it_and_before_it() {
    let pool = NodePool::new(&[("a", ""), ("b", "")]);
    let build_release = |version: &str| {
        let set_version = |name| merge_json(build_config_map(name), json!({"data": {"key": version}}));
        let volumes = ["used", "constant"].map(|name| json!({"name": name, "configMap": {"name": name}}));
        let agent = merge_json(pool.build_agent(), build_pod_patch(json!({"volumes": volumes})));
        let agent = merge_json(agent, build_image_patch(&format!("example.com/agent:{version}")));
        [agent, set_version("used"), set_version("unused"), build_config_map("constant")]
    };
    let get_version = |name| pool.get_object("ConfigMap", name)["data"]["key"].clone();
    drop(pool.install_sidecar(&Value::Null, &build_release("1")));
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    pool.set_taints("b", GPU_TAINT);

    pool.write_objects("manifests.yaml", &build_release("2"));
    pool.assert_diff_matches_single_pass(&build_first_release(), "", &[&pool]).assert_exit_code(1);
    let sidecar = pool.start_sidecar("");
    sidecar.wait_for_out_of_sync_count(2);
    assert_eq!([get_version("used"), get_version("unused")], ["1", "2"]);

    pool.set_taints("b", "");
    sidecar.wait_for_out_of_sync_count(0);
    assert_eq!(get_version("used"), "2");
    let log = sidecar.get_log();
    let [config_offset, agent_offset] = [("ConfigMap", "used"), ("DaemonSet", "agent")]
        .map(|(kind, name)| log.find(&format!("configured {kind} {}/{name}", pool.name)).unwrap());
    assert!(config_offset < agent_offset, "{log}");
}

#[test]
fn unavailable_node_and_transient_taint_do_not_defer_an_update() {
    run_cases_in_parallel(
        [(GPU_TAINT, "False"), ("ToBeDeletedByClusterAutoscaler=1:NoSchedule", "True")],
        |(taint, readiness)| {
            let pool = NodePool::new(&[("a", ""), ("b", "")]);
            let _sidecar = pool.install_sidecar(&Value::Null, &[pool.build_agent()]);
            pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
            pool.set_taints("b", taint);
            pool.get_admin_client().merge_patch_object(
                &format!("{}/status", pool.build_object_path("Node", &pool.get_node_name("b"))),
                &json!({"status": {"conditions": [{"type": "Ready", "status": readiness}]}}),
            );
            pool.configure_release(&build_first_release(), &build_config(&["new"]));
            pool.wait_for_tolerations("DaemonSet", "agent", &[build_exists_toleration("new")]);
        },
    );
}

#[test]
fn subscription_edit_is_one_rollout_and_creation_and_repair_read_no_nodes() {
    let pool = NodePool::new(&[("a", ""), ("b", GPU_TAINT)]);
    let sidecar = pool.install_sidecar(&Value::Null, &[pool.build_agent()]);
    pool.wait_for_pods_on_pool_nodes("agent", &["a"]);
    assert_eq!(pool.count_node_lists(), 0);

    pool.configure_release(&build_first_release(), &build_config(&["gpu"]));
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    assert_eq!(pool.get_rollout_snapshot("agent").0.1, 2);
    assert!(!sidecar.get_log().contains("WARN"), "{}", sidecar.get_log());
    let list_count = pool.count_node_lists();
    assert_ne!(list_count, 0);

    // A repair is not deferred even by a stranded pod, also after a restart of the sidecar.
    pool.set_taints("a", "other=yes:NoSchedule");
    let tolerations = [build_exists_toleration("gpu")];
    pool.merge_patch_object("DaemonSet", "agent", build_pod_patch(json!({"tolerations": [{"operator": "Exists"}]})));
    pool.wait_for_tolerations("DaemonSet", "agent", &tolerations);
    drop(sidecar);
    pool.merge_patch_object("DaemonSet", "agent", build_pod_patch(json!({"tolerations": [{"operator": "Exists"}]})));
    pool.run_single_pass("").assert_exit_code(0);
    assert_eq!(get_tolerations(&pool.get_object("DaemonSet", "agent")), tolerations);
    assert_eq!(pool.count_node_lists(), list_count);
}

#[test]
fn unschedulable_node_is_named_in_a_warning_and_a_pod_that_no_longer_fits_defers_the_update() {
    let pool = NodePool::new(&[("a", ""), ("b", GPU_TAINT)]);
    let build_container = |cpu: &str| {
        json!({"name": "main", "image": AGENT_IMAGE, "ports": [{"containerPort": 80, "hostPort": 9100}],
            "resources": {"requests": {"cpu": cpu}}})
    };
    let build_agent =
        |cpu| merge_json(pool.build_agent(), build_pod_patch(json!({"containers": [build_container(cpu)]})));
    let exporter = json!({"spec": {"nodeName": pool.get_node_name("b"), "containers": [build_container("1")]}});
    pool.create_object(&merge_json(build_workload("Pod", "exporter"), exporter));
    pool.prepare_installation(&Value::Null, &[build_agent("1")]);
    pool.run_single_pass("").assert_exit_code(0);
    let pods = pool.wait_for_pods_on_pool_nodes("agent", &["a"]);

    pool.write_objects("manifests.yaml", &[build_agent("2000")]);
    pool.run_single_pass("").assert_exit_code(1).assert_output_contains("the node has insufficient cpu");
    assert_eq!(pool.list_running_pods("agent"), pods);

    pool.prepare_installation(&build_config(&["gpu"]), &[build_agent("1")]);
    let warning = format!("unschedulable on 1 node ({}): the host port 9100/TCP is in use", pool.get_node_name("b"));
    pool.run_single_pass("").assert_exit_code(0).assert_output_contains(&warning);
}

#[test]
fn on_delete_strategy_is_reported_as_unprotected_and_switching_from_it_is_evaluated() {
    let pool = NodePool::new(&[("a", ""), ("b", "")]);
    let set_strategy = |name: &str| merge_json(pool.build_agent(), json!({"spec": {"updateStrategy": {"type": name}}}));
    pool.prepare_installation(&Value::Null, &[set_strategy("OnDelete")]);
    pool.run_single_pass("").assert_exit_code(0);
    pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    pool.set_taints("b", GPU_TAINT);

    pool.configure_release(&build_first_release(), &json!({"tolerations": [build_no_execute_toleration()]}));
    pool.run_single_pass("").assert_exit_code(0).assert_output_contains("unprotected on 2 nodes");

    pool.write_objects("manifests.yaml", &[set_strategy("RollingUpdate")]);
    pool.run_single_pass("").assert_exit_code(1).assert_output_contains("the pod is stranded");
}

#[test]
fn unlimited_subscription_toleration_takes_precedence_over_a_limited_one_of_the_deployer() {
    let pool = NodePool::new(&[("a", "")]);
    let mut release = build_first_release();
    let limited = json!({"key": "m", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0});
    release.deployment_spec["template"]["spec"]["tolerations"] = json!([limited]);
    let unlimited = json!({"key": "m", "operator": "Equal", "value": "x", "effect": "NoExecute"});
    pool.configure_release(&release, &json!({"tolerations": [unlimited]}));
    pool.write_objects("manifests.yaml", &[pool.build_agent()]);
    pool.run_single_pass("").assert_exit_code(0);
    let pods = pool.wait_for_pods_on_pool_nodes("agent", &["a"]);

    // The deletion of this pod shows that the eviction controller has processed the taint.
    let control_pod = json!({"spec": {"nodeName": pool.get_node_name("a"), "tolerations": [limited, unlimited]}});
    pool.create_object(&merge_json(build_workload("Pod", "control"), control_pod));
    pool.set_taints("a", "m=x:NoExecute");
    pool.wait_for_deletion("Pod", "control");
    wait_for_quiet_period();
    assert_eq!(pool.list_running_pods("agent"), pods);
}

#[test]
fn missing_permission_skips_only_its_check_with_one_warning() {
    let pool = NodePool::new(&[("a", "")]);
    pool.revoke_cluster_permissions();
    let sidecar = pool.install_sidecar(&Value::Null, &[pool.build_agent()]);
    for key in ["first", "second"] {
        pool.wait_for_pods_on_pool_nodes("agent", &["a"]);
        pool.configure_release(&build_first_release(), &build_config(&[key]));
        pool.wait_for_tolerations("DaemonSet", "agent", &[build_exists_toleration(key)]);
    }
    pool.wait_for_pods_on_pool_nodes("agent", &["a"]);
    pool.configure_release(&build_first_release(), &json!({"envFrom": [{"configMapRef": {"name": "absent"}}]}));
    sidecar.wait_for_log("is deferred");
    assert_eq!(sidecar.get_log().matches("resources: [nodes], verbs: [list]").count(), 1);
}

#[test]
fn failed_node_list_blocks_the_update_until_the_list_succeeds() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&Value::Null, &[build_daemon_set("agent")]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    let sidecar = namespace.start_sidecar_via_proxy(&proxy, "").wait_until_ready();
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    proxy.set_fault_rule(|request| if request.path.contains("/nodes") { Fault::ErrorStatus(500) } else { Fault::None });
    namespace.configure_release(&build_first_release(), &build_config(&["keep-out"]));
    sidecar.wait_for_log("the impact is unknown");
    assert_eq!(namespace.get_rollout_snapshot("agent").0.1, 1);
    proxy.clear_fault_rule();
    namespace.wait_for_pods("agent", &[NO_SCHEDULE_NODE, UNTAINTED_NODE]);
}

#[test]
fn stranded_pod_defers_the_update_even_if_pods_cannot_be_listed() {
    let pool = NodePool::new(&[("a", ""), ("b", ""), ("blocked", "infra=yes:NoSchedule")]);
    let installation = NodePool::new(&[]);
    installation.revoke_cluster_permissions();
    let node_rule = json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]});
    installation.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![node_rule]);
    installation.grant_cross_namespace_permissions("DaemonSet", &["agent"]);
    let run_with_toleration = |key| {
        installation.prepare_installation(&build_config(&[key]), &[set_namespace(pool.build_agent(), &pool.name)]);
        installation.run_single_pass("")
    };
    for key in ["first", "second"] {
        run_with_toleration(key).assert_exit_code(0);
        pool.wait_for_pods_on_pool_nodes("agent", &["a", "b"]);
    }
    pool.set_taints("b", GPU_TAINT);
    let before = pool.get_rollout_snapshot("agent");
    run_with_toleration("third").assert_exit_code(1).assert_output_contains(&format!("may be under {GPU_TAINT}"));
    assert_eq!(pool.get_rollout_snapshot("agent"), before);

    // A rename retains the stranded pod too.
    installation.grant_cross_namespace_permissions("DaemonSet", &["renamed"]);
    installation
        .write_objects("manifests.yaml", &[set_namespace(pool.build_daemon_set("renamed", &Value::Null), &pool.name)]);
    installation.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("may be under");
    let node = pool.get_node_name("b");
    assert_eq!(pool.list_running_pods("agent").get(&node), before.1.get(&node));
}
