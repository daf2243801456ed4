use crate::fixtures::*;

#[test]
fn added_changed_and_removed_deployer_tolerations_propagate_to_the_daemon_set() {
    let namespace = TestNamespace::new();
    namespace.create_object(&merge_json(build_workload("Deployment", "deployer"), json!({"spec": {"replicas": 0}})));
    namespace.write_objects(
        "manifests.yaml",
        &[merge_json(
            build_daemon_set("agent"),
            build_pod_patch(json!({"tolerations": [build_exists_toleration("own")]})),
        )],
    );
    let _sidecar = namespace
        .build_command("run --deployment deployer --manifests manifests.yaml")
        .spawn_sidecar()
        .wait_until_ready();
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);

    for (inherited, nodes) in [
        (vec![build_no_schedule_toleration()], vec![UNTAINTED_NODE, NO_SCHEDULE_NODE]),
        (vec![build_no_execute_toleration()], vec![UNTAINTED_NODE, NO_EXECUTE_NODE]),
        (vec![], vec![UNTAINTED_NODE]),
    ] {
        namespace.merge_patch_object("Deployment", "deployer", build_pod_patch(json!({"tolerations": inherited})));
        namespace.wait_for_tolerations(
            "DaemonSet",
            "agent",
            &[vec![build_exists_toleration("own")], inherited].concat(),
        );
        namespace.wait_for_pods("agent", &nodes);
    }
    assert!(!namespace.list_requests().iter().any(|request| request["objectRef"]["resource"] == "subscriptions"));
}

#[test]
fn all_seven_workload_kinds_inherit_aliases_and_omit_ignored_tolerations() {
    let namespace = TestNamespace::new();
    let kinds = ["DaemonSet", "Deployment", "StatefulSet", "ReplicaSet", "Job", "CronJob", "Pod"];
    for kind in kinds {
        namespace.grant_kind_permissions(kind, &[]);
    }
    let mut manifests = kinds.map(|kind| build_workload(kind, &kind.to_lowercase())).to_vec();
    manifests
        .push(merge_json(build_daemon_set("aloof"), build_annotation_patch("toleration-propagator/inherit", "none")));
    let mut release = build_first_release();
    release.deployment_spec["template"]["spec"]["tolerations"] =
        json!([build_exists_toleration("only-mine"), build_exists_toleration("from-csv")]);
    namespace.configure_release(&release, &json!({"tolerations": [build_exists_toleration("old")]}));
    namespace.write_objects("manifests.yaml", &manifests);

    namespace.run_single_pass("--alias old=new --ignore-toleration only-mine").assert_exit_code(0);
    for kind in kinds {
        // Compare only the first three tolerations, because admission appends default tolerations to a Pod.
        assert_eq!(
            get_tolerations(&namespace.get_object(kind, &kind.to_lowercase()))[..3],
            [build_exists_toleration("from-csv"), build_exists_toleration("old"), build_exists_toleration("new")],
            "{kind}"
        );
    }
    assert_eq!(get_tolerations(&namespace.get_object("DaemonSet", "aloof")), NO_OBJECTS);
}

#[test]
fn one_edit_of_tolerations_and_env_causes_one_rollout() {
    let namespace = TestNamespace::new();
    let _sidecar = namespace.install_sidecar(
        &json!({"tolerations": [build_exists_toleration("a")], "env": [{"name": "LEVEL", "value": "1"}]}),
        &[build_daemon_set("agent")],
    );
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    let (uid, generation) = get_uid_and_generation(&namespace.get_object("DaemonSet", "agent"));

    let env = json!([{"name": "LEVEL", "value": "2"}]);
    let writes = namespace.collect_writes_during(|| {
        namespace.configure_release(
            &build_first_release(),
            &json!({"tolerations": [build_no_schedule_toleration()], "env": env}),
        );
        namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    });
    let agent = namespace.get_object("DaemonSet", "agent");
    assert_eq!(
        (get_tolerations(&agent), &get_main_container(&agent)["env"]),
        (&[build_no_schedule_toleration()][..], &env)
    );
    assert_eq!(get_uid_and_generation(&agent), (uid, generation + 1));
    assert_eq!(writes.iter().filter(|write| write.ends_with("200")).count(), 1, "{writes:?}");
}

#[test]
fn operator_resources_and_node_selector_do_not_affect_the_daemon_set() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("Deployment", &[]);
    let _sidecar =
        namespace.install_sidecar(&json!({}), &[build_daemon_set("agent"), build_workload("Deployment", "controller")]);
    let before = get_uid_and_generation(&namespace.get_object("DaemonSet", "agent"));

    namespace.configure_release(
        &build_first_release(),
        &json!({"resources": {"limits": {"memory": "32Mi"}}, "nodeSelector": {"infra": "yes"}}),
    );
    let controller =
        namespace.wait_for_object("Deployment", "controller", "has the Subscription's nodeSelector", |object| {
            get_pod_spec(object)["nodeSelector"]["infra"] == "yes"
        });
    assert_eq!(get_main_container(&controller)["resources"]["limits"]["memory"], "32Mi");
    wait_for_quiet_period();
    assert_eq!(get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")), before);
}

#[test]
fn a_subscription_image_override_persists_through_an_upgrade() {
    let namespace = TestNamespace::new();
    let [old, new] = ["1.0.0", "2.0.0"].map(|version| {
        let mut release = Release::new("deployer", version);
        release.deployment_spec["template"]["spec"]["containers"][0]["env"] =
            json!([{"name": "RELATED_IMAGE_AGENT", "value": AGENT_IMAGE}]);
        release
    });
    namespace.write_objects(
        "manifests.yaml",
        &[merge_json(build_daemon_set("agent"), build_image_patch("${RELATED_IMAGE_AGENT}"))],
    );
    namespace
        .configure_release(&old, &json!({"env": [{"name": "RELATED_IMAGE_AGENT", "value": "example.com/hotfix:1"}]}));
    namespace.run_single_pass("").assert_exit_code(0);
    namespace.begin_upgrade(&old, &new);
    namespace
        .build_sidecar_command(&new, "--once --manifests manifests.yaml")
        .env("RELATED_IMAGE_AGENT", AGENT_IMAGE)
        .run_to_completion()
        .assert_exit_code(0);

    let agent = namespace.get_object("DaemonSet", "agent");
    assert_eq!(
        (get_main_container(&agent)["image"].as_text(), get_uid_and_generation(&agent).1),
        ("example.com/hotfix:1", 1)
    );
    assert!(get_main_container(&agent)["env"].is_null());
}

#[test]
fn an_unset_variable_blocks_all_applies_until_set() {
    let namespace = TestNamespace::new();
    namespace.create_object(&build_daemon_set("agent"));
    namespace.prepare_installation(
        &json!({}),
        &[
            merge_json(build_daemon_set("agent"), build_image_patch("example.com/agent:${TAG}")),
            build_daemon_set("other"),
        ],
    );
    let sidecar = namespace.start_sidecar("--var TAG");
    sidecar.wait_for_log("the variable TAG has no value");
    let agent = namespace.get_object("DaemonSet", "agent");
    assert_eq!(
        (get_owner_names(&agent), get_main_container(&agent)["image"].as_text()),
        (vec!["deployer"], AGENT_IMAGE)
    );
    assert!(namespace.find_object("DaemonSet", "other").is_none());

    namespace.configure_release(&build_first_release(), &json!({"env": [{"name": "TAG", "value": "2"}]}));
    namespace.wait_for_object("DaemonSet", "agent", "has the image tag 2", |object| {
        get_main_container(object)["image"] == "example.com/agent:2"
    });
}

#[test]
fn a_cluster_that_serves_no_subscriptions_inherits_from_the_deployment() {
    let control_plane = ControlPlane::start_without_controllers(&[]);
    let namespace = TestNamespace::new_without_permissions(&control_plane, "plain", SERVICE_ACCOUNT);
    let rules = crate::harness::test_namespace::parse_documented_rules()
        .into_iter()
        .filter(|rule| rule["resources"][0] != "subscriptions");
    namespace.grant_rules(SERVICE_ACCOUNT, "Role", rules.collect());
    namespace.deploy_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()], "env": [{"name": "NO_PROXY", "value": ".svc"}, {"name": "MINE", "value": "x"}]}));
    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);

    namespace.run_single_pass("").assert_exit_code(0).assert_output_excludes("WARN");
    let agent = namespace.get_object("DaemonSet", "agent");
    assert_eq!(
        (get_tolerations(&agent), &get_main_container(&agent)["env"]),
        (&[build_no_schedule_toleration()][..], &json!([{"name": "NO_PROXY", "value": ".svc"}]))
    );
}

#[test]
fn a_subscription_edit_propagates_without_a_deployment_update() {
    let env = json!([{"name": "LEVEL", "value": "2"}]);
    // Cases: the CSV already has the toleration; OLM has not updated the Deployment; the Subscription is recreated.
    let edits = [
        (json!({"tolerations": [build_no_execute_toleration()]}), false),
        (json!({"tolerations": [build_no_execute_toleration()], "env": env}), false),
        (json!({"tolerations": [build_no_execute_toleration()]}), true),
    ];
    run_cases_in_parallel(edits, |(config, is_recreated)| {
        let namespace = TestNamespace::new();
        let mut release = build_first_release();
        release.deployment_spec["template"]["spec"]["tolerations"] = json!([build_no_execute_toleration()]);
        namespace.configure_release(&release, &json!({}));
        namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
        let _sidecar = namespace.start_sidecar("--ignore-toleration storage:NoExecute");
        if is_recreated {
            namespace.delete_object("Subscription", crate::harness::olm::PACKAGE_NAME);
        }
        namespace.apply_subscription(&config);
        let agent = namespace.wait_for_tolerations("DaemonSet", "agent", &[build_no_execute_toleration()]);
        assert_eq!((&get_main_container(&agent)["env"], get_uid_and_generation(&agent).1), (&config["env"], 2));
        namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
    });
}

#[test]
fn a_removal_from_the_subscription_causes_one_rollout_whether_olm_is_slow_or_inactive() {
    run_cases_in_parallel([true, false], |olm_updates_deployment| {
        let namespace = TestNamespace::new();
        let build_config = |key: &str| json!({"tolerations": [build_exists_toleration(key)], "env": [{"name": "LEVEL", "value": key}]});
        let _sidecar = namespace.install_sidecar(&build_config("a"), &[build_daemon_set("agent")]);
        namespace.apply_subscription(&build_config("b"));
        if olm_updates_deployment {
            wait_for_quiet_period();
            namespace.deploy_release(&build_first_release(), &build_config("b"));
        }
        // A toleration that is still on the Deployment may come from the CSV, so the sidecar retains the toleration.
        let expected = if olm_updates_deployment {
            vec![build_exists_toleration("b")]
        } else {
            vec![build_exists_toleration("a"), build_exists_toleration("b")]
        };
        assert_eq!(get_uid_and_generation(&namespace.wait_for_tolerations("DaemonSet", "agent", &expected)).1, 2);
    });
}

#[test]
fn applying_resumes_once_an_invalid_subscription_edit_is_reverted() {
    let invalid_configs = [
        json!({"tolerations": [{"key": "a", "effect": "Noschedule"}]}),
        json!({"tolerations": [{"key": "a", "operator": "Exists", "value": "b"}]}),
        json!({"env": "LEVEL=2"}),
    ];
    run_cases_in_parallel(invalid_configs, |invalid_config| {
        let namespace = TestNamespace::new();
        let config = json!({"tolerations": [build_no_execute_toleration()]});
        drop(namespace.install_sidecar(&config, &[build_daemon_set("agent")]));
        // The API server would also reject the invalid config on the Deployment, so the Deployment is unchanged.
        namespace.apply_subscription(&merge_json(config.clone(), invalid_config));
        namespace.write_objects(
            "manifests.yaml",
            &[merge_json(build_daemon_set("agent"), build_image_patch("example.com/agent:2"))],
        );
        let sidecar = namespace.start_sidecar("");
        sidecar.wait_for_out_of_sync_count(1);
        namespace.apply_subscription(&config);
        sidecar.wait_for_out_of_sync_count(0);
        let agent = namespace.get_object("DaemonSet", "agent");
        assert_eq!(
            (get_tolerations(&agent), get_main_container(&agent)["image"].as_text()),
            (&[build_no_execute_toleration()][..], "example.com/agent:2")
        );
    });
}

#[test]
fn an_inherited_toleration_never_reduces_the_toleration_seconds_of_a_daemon_set() {
    let build_timed_toleration =
        |seconds: Option<i64>| merge_json(build_no_execute_toleration(), json!({"tolerationSeconds": seconds}));
    run_cases_in_parallel(
        [
            (None, Some(3), None),
            (Some(600), Some(3), Some(600)),
            (Some(3), Some(600), Some(600)),
            (Some(3), None, None),
        ],
        |(own_seconds, inherited, expected)| {
            let namespace = TestNamespace::new();
            namespace.grant_kind_permissions("Deployment", &[]);
            let manifests = ["DaemonSet", "Deployment"].map(|kind| {
                merge_json(
                    build_workload(kind, "agent"),
                    build_pod_patch(json!({"tolerations": [build_timed_toleration(own_seconds)]})),
                )
            });
            namespace.prepare_installation(&json!({"tolerations": [build_timed_toleration(inherited)]}), &manifests);
            namespace.run_single_pass("").assert_exit_code(0);
            assert_eq!(
                get_tolerations(&namespace.get_object("DaemonSet", "agent")),
                [build_timed_toleration(expected)]
            );
            assert_eq!(
                get_tolerations(&namespace.get_object("Deployment", "agent")),
                [build_timed_toleration(inherited)]
            );
        },
    );
}

#[test]
fn variable_expansion_matches_the_kubelet() {
    let namespace = TestNamespace::new();
    let mut release = build_first_release();
    let build_env_var = |name: &str, value: &str| json!({"name": name, "value": value});
    release.deployment_spec["template"]["spec"]["containers"][0]["env"] = json!([
        build_env_var("DOMAIN", "example.com"),
        {"name": "HERE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        build_env_var("URL", "https://api.$(DOMAIN)"),
        build_env_var("SERVICE", "db.$(HERE).svc"),
    ]);
    namespace.configure_release(
        &release,
        &json!({"env": [build_env_var("DOMAIN", "example.org"), build_env_var("PASSWORD", "pa$$word-$(URL)")]}),
    );
    let data = json!({"data": {"key": null, "url": "${URL}", "service": "${SERVICE}", "password": "${PASSWORD}"}});
    namespace.write_objects("manifests.yaml", &[merge_json(build_config_map("settings"), data)]);
    namespace.run_single_pass("--var URL --var SERVICE --var PASSWORD").assert_exit_code(0);
    let expected = json!({"url": "https://api.example.org", "service": format!("db.{}.svc", namespace.name), "password": "pa$word-https://api.example.org"});
    assert_eq!(namespace.get_object("ConfigMap", "settings")["data"], expected);
}
