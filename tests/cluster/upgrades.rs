use std::collections::BTreeMap;

use crate::{fixtures::*, harness::olm::PACKAGE_NAME};

fn build_config() -> Value {
    json!({"tolerations": [build_no_execute_toleration()], "env": [{"name": "LEVEL", "value": "debug"}]})
}

/// An installed operator whose agent runs on the NoExecute node.
struct RunningInstallation {
    test_namespace: TestNamespace<'static>,
    uid_and_generation: (String, i64),
    pod_uids: BTreeMap<String, String>,
}

impl RunningInstallation {
    fn new(release: &Release) -> (Self, SidecarProcess) {
        let namespace = TestNamespace::new();
        namespace.configure_release(release, &build_config());
        namespace.write_objects("manifests.yaml", &[build_daemon_set("agent")]);
        let sidecar =
            namespace.build_sidecar_command(release, "--manifests manifests.yaml").spawn_sidecar().wait_until_ready();
        let pods = namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
        (
            Self {
                uid_and_generation: get_uid_and_generation(&namespace.get_object("DaemonSet", "agent")),
                pod_uids: pods,
                test_namespace: namespace,
            },
            sidecar,
        )
    }

    fn start_sidecar(&self, release: &Release) -> SidecarProcess {
        self.test_namespace
            .build_sidecar_command(release, "--manifests manifests.yaml")
            .spawn_sidecar()
            .wait_until_ready()
    }

    #[track_caller]
    fn assert_no_rollout(&self) {
        wait_for_quiet_period();
        assert_eq!(
            get_uid_and_generation(&self.test_namespace.get_object("DaemonSet", "agent")),
            self.uid_and_generation
        );
        assert_eq!(self.test_namespace.list_running_pods("agent"), self.pod_uids);
    }
}

fn get_claim_holder_name(object: &Value) -> String {
    serde_json::from_str::<Value>(object.get_annotation(CLAIM_ANNOTATION).unwrap()).unwrap()["name"]
        .as_text()
        .to_owned()
}

#[test]
fn an_upgrade_without_config_retains_tolerations() {
    for (old, new) in [
        (build_first_release(), Release::new("deployer", "2.0.0")),
        (build_versioned_release(1), build_versioned_release(2)),
    ] {
        let (installation, _old_sidecar) = RunningInstallation::new(&old);
        let namespace = &installation.test_namespace;
        namespace.begin_upgrade(&old, &new);
        let _gap_sidecar = installation.start_sidecar(&new);
        installation.assert_no_rollout();
        namespace.finish_upgrade(&old, &new, &build_config());
        let _restarted = installation.start_sidecar(&new);
        namespace.wait_for_object("DaemonSet", "agent", "has one owner", |object| {
            get_owner_names(object) == [&new.deployment_name]
        });
        installation.assert_no_rollout();
        namespace.assert_no_forbidden_requests(SERVICE_ACCOUNT);
    }
}

#[test]
fn a_subscription_with_a_stale_status_is_found_by_package_name() {
    let (installation, sidecar) = RunningInstallation::new(&build_first_release());
    drop(sidecar);
    installation.test_namespace.delete_object("DaemonSet", "agent");
    let new = Release::new("deployer", "2.0.0");
    installation.test_namespace.deploy_release(&new, &Value::Null);
    let _sidecar = installation.start_sidecar(&new);
    assert_eq!(
        get_tolerations(&installation.test_namespace.get_object("DaemonSet", "agent")),
        [build_no_execute_toleration()]
    );
}

#[test]
fn the_record_is_the_fallback_for_a_deleted_subscription_across_restarts() {
    let (installation, sidecar) = RunningInstallation::new(&build_first_release());
    let namespace = &installation.test_namespace;
    namespace.delete_object("Subscription", PACKAGE_NAME);
    namespace.deploy_release(&build_first_release(), &Value::Null);
    sidecar.wait_for_log("using the last known config");
    drop(sidecar);
    drop(installation.start_sidecar(&build_first_release()));
    installation.assert_no_rollout();
    namespace
        .build_command("diff --deployment deployer --manifests manifests.yaml")
        .run_to_completion()
        .assert_exit_code(0);

    namespace
        .build_admin_command("status --deployment deployer")
        .run_to_completion()
        .assert_output_contains("tolerations: storage:NoExecute");

    // The fallback also applies if the workload with the config digest has no managed label, or was removed from the
    // manifests.
    namespace.merge_patch_object("DaemonSet", "agent", json!({"metadata": {"labels": {MANAGED_LABEL: null}}}));
    drop(installation.start_sidecar(&build_first_release()));
    installation.assert_no_rollout();
    namespace.write_objects("manifests.yaml", &[build_daemon_set("renamed")]);
    namespace.run_single_pass("").assert_exit_code(0);
    assert_eq!(get_tolerations(&namespace.get_object("DaemonSet", "renamed")), [build_no_execute_toleration()]);
}

#[test]
fn a_paused_workload_verifies_the_record_digest() {
    let (installation, sidecar) = RunningInstallation::new(&build_first_release());
    let namespace = &installation.test_namespace;
    drop(sidecar);
    namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch(PAUSED_ANNOTATION, "true"));
    namespace.delete_object("Subscription", PACKAGE_NAME);
    namespace.deploy_release(&build_first_release(), &Value::Null);
    namespace.write_objects("manifests.yaml", &[build_daemon_set("agent"), build_daemon_set("second")]);
    let _sidecar = installation.start_sidecar(&build_first_release());
    assert_eq!(get_tolerations(&namespace.get_object("DaemonSet", "second")), [build_no_execute_toleration()]);
    namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch(PAUSED_ANNOTATION, Value::Null));
    installation.assert_no_rollout();
}

#[test]
fn an_unreadable_subscription_is_not_treated_as_empty() {
    let old = build_versioned_release(1);
    let new = build_versioned_release(2);
    let (installation, sidecar) = RunningInstallation::new(&old);
    let namespace = &installation.test_namespace;
    drop(sidecar);
    let role = namespace.list_objects("Role").remove(0);
    namespace.json_patch_object(
        "Role",
        role.get_name(),
        json!([{"op": "replace", "path": "/rules/1/verbs", "value": ["get"]}]),
    );
    let service_account_client = namespace.get_admin_client().with_token(&namespace.token);
    wait_until("the list permission is revoked", || {
        service_account_client.send_json("GET", &namespace.build_object_path("Subscription", ""), "", &Value::Null).0
            == 403
    });
    namespace.write_objects(
        "manifests.yaml",
        &[merge_json(build_daemon_set("agent"), json!({"metadata": {"labels": {"version": "2"}}}))],
    );

    namespace.begin_upgrade(&old, &new);
    let sidecar = installation.start_sidecar(&new);
    sidecar.wait_for_log("resources: [subscriptions], verbs: [list]");
    namespace.delete_object("Deployment", &old.deployment_name);
    installation.assert_no_rollout();
    assert_eq!(namespace.get_object("DaemonSet", "agent").get_label("version"), None);

    namespace.merge_patch_object("Role", role.get_name(), json!({"rules": role["rules"]}));
    namespace
        .wait_for_object("DaemonSet", "agent", "has the new content", |object| object.get_label("version").is_some());
    installation.assert_no_rollout();
}

#[test]
fn a_superseded_sidecar_writes_nothing_and_remains_ready() {
    let supersede_actions: [fn(&TestNamespace<'_>); 3] = [
        |namespace| namespace.begin_upgrade(&build_first_release(), &Release::new("deployer", "2.0.0")),
        |namespace| {
            namespace.merge_patch_object(
                "Deployment",
                "deployer",
                json!({"metadata": {"finalizers": ["example.com/hold"]}}),
            );
            namespace.delete_object("Deployment", "deployer");
        },
        |namespace| {
            namespace.delete_object("Deployment", "deployer");
            namespace.deploy_release(&build_first_release(), &json!({}));
        },
    ];
    for supersede in supersede_actions {
        let namespace = TestNamespace::new();
        let sidecar = namespace.install_sidecar(
            &build_config(),
            &[merge_json(build_daemon_set("agent"), build_annotation_patch("toleration-propagator/keep", "true"))],
        );
        supersede(&namespace);
        sidecar.wait_for_log("superseded");
        namespace.assert_no_writes(|| {
            namespace.merge_patch_object("DaemonSet", "agent", build_image_patch("example.com/next:1"));
        });
        assert!(sidecar.is_ready());
    }
}

#[test]
fn an_old_pod_that_restarts_after_the_upgrade_writes_nothing() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&build_config(), &[build_daemon_set("agent")]);
    namespace.begin_upgrade(&build_first_release(), &Release::new("deployer", "2.0.0"));
    namespace.run_single_pass("").assert_exit_code(1).assert_output_contains("superseded");
    namespace
        .build_command("diff --deployment deployer --manifests manifests.yaml")
        .env("OPERATOR_CONDITION_NAME", build_first_release().csv_name)
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("superseded");
    let sidecar = namespace.start_sidecar("");
    assert_eq!((namespace.list_write_requests(), sidecar.get_metric("superseded")), (vec![], 1));

    // After a rollback, the old pod is no longer superseded.
    namespace.configure_release(&build_first_release(), &build_config());
    namespace.wait_for_tolerations("DaemonSet", "agent", &[build_no_execute_toleration()]);
}

#[test]
fn the_newer_deployer_takes_precedence_without_conflicts_and_a_rollback_restores_the_claim() {
    let old = build_versioned_release(1);
    let new = build_versioned_release(2);
    let (installation, _old_sidecar) = RunningInstallation::new(&old);
    let namespace = &installation.test_namespace;
    namespace
        .write_objects("next.yaml", &[merge_json(build_daemon_set("agent"), build_image_patch("example.com/agent:2"))]);
    namespace.begin_upgrade(&old, &new);
    let _new_sidecar =
        namespace.build_sidecar_command(&new, "--manifests next.yaml").spawn_sidecar().wait_until_ready();
    namespace.assert_no_writes(|| {});
    let agent = namespace.get_object("DaemonSet", "agent");
    assert_eq!(
        (get_claim_holder_name(&agent), get_uid_and_generation(&agent).1),
        (new.deployment_name.clone(), installation.uid_and_generation.1 + 1)
    );
    assert_eq!(get_owner_names(&agent), [&old.deployment_name, &new.deployment_name]);

    namespace.delete_object("Deployment", &new.deployment_name);
    let agent = namespace.wait_for_object("DaemonSet", "agent", "is rolled back", |object| {
        get_main_container(object)["image"] == AGENT_IMAGE
    });
    assert_eq!(
        (get_claim_holder_name(&agent), get_uid_and_generation(&agent).0),
        (old.deployment_name, installation.uid_and_generation.0.clone())
    );
}

#[test]
fn a_rejected_renamed_daemon_set_does_not_delete_the_old_daemon_set() {
    let old = build_versioned_release(1);
    let new = build_versioned_release(2);
    let (installation, _old_sidecar) = RunningInstallation::new(&old);
    let namespace = &installation.test_namespace;
    namespace.write_objects("next.yaml", &[merge_json(build_daemon_set("renamed"), build_image_patch(""))]);
    namespace.begin_upgrade(&old, &new);
    let sidecar =
        namespace.build_sidecar_command(&new, "--prune --manifests next.yaml").spawn_sidecar().wait_until_ready();
    namespace.finish_upgrade(&old, &new, &build_config());
    namespace.wait_for_object("DaemonSet", "agent", "has one owner", |object| {
        get_owner_names(object) == [&new.deployment_name]
    });
    installation.assert_no_rollout();

    drop(sidecar);
    namespace.write_objects("next.yaml", &[build_daemon_set("renamed")]);
    namespace
        .build_sidecar_command(&new, "--once --prune --manifests next.yaml")
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_contains("agent pruned");
}

#[test]
fn an_orphan_daemon_set_is_pruned_once_the_replacement_exists_and_the_old_deployer_is_deleted() {
    let old = build_versioned_release(1);
    let new = build_versioned_release(2);
    let (installation, _old_sidecar) = RunningInstallation::new(&old);
    let namespace = &installation.test_namespace;
    namespace.grant_kind_permissions("StatefulSet", &[]);
    namespace.write_objects("next.yaml", &[build_workload("StatefulSet", "agent")]);
    namespace.begin_upgrade(&old, &new);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    proxy.set_fault_rule(|request| {
        if request.method == "PATCH" && request.path.contains("statefulsets") {
            Fault::ErrorStatus(500)
        } else {
            Fault::None
        }
    });
    let command_line =
        format!("run --deployment {} --manifests next.yaml --prune --prune-kind DaemonSet", new.deployment_name);
    let _sidecar = namespace.build_command_for_server(&proxy.url, &command_line).spawn_sidecar().wait_until_ready();
    assert_eq!(
        get_owner_names(&namespace.get_object("DaemonSet", "agent")),
        [&old.deployment_name, &new.deployment_name]
    );
    proxy.clear_fault_rule();
    namespace.wait_for_object("StatefulSet", "agent", "exists", |_| true);
    installation.assert_no_rollout();
    namespace.finish_upgrade(&old, &new, &build_config());
    namespace.wait_for_deletion("DaemonSet", "agent");
}

#[test]
fn a_sidecar_is_not_ready_until_the_deployment_is_observed() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&build_config(), &[build_daemon_set("agent")]);
    let sidecar = namespace.build_command("run --deployment typo --manifests manifests.yaml").spawn_sidecar();
    sidecar.wait_for_log("there is no Deployment typo");
    wait_for_quiet_period();
    assert!(!sidecar.is_ready());
}

#[test]
fn a_newer_claim_from_another_namespace_is_reported_and_takes_precedence() {
    let namespace = TestNamespace::new();
    let driver = namespace.name.as_str();
    namespace.grant_kind_permissions("CSIDriver", &[driver]);
    let claim = json!({"namespace": "elsewhere", "name": "other", "uid": "u", "created": "2999-01-01T00:00:00Z"});
    namespace.create_object(&merge_json(
        build_csi_driver(driver),
        build_annotation_patch(CLAIM_ANNOTATION, claim.to_string()),
    ));
    let _sidecar = namespace.install_sidecar(
        &json!({}),
        &[merge_json(build_csi_driver(driver), json!({"spec": {"podInfoOnMount": true}}))],
    );
    namespace.wait_for_event("is claimed by the newer deployer elsewhere/other");
    assert_eq!(namespace.get_object("CSIDriver", driver)["spec"]["podInfoOnMount"], false);
}
