mod admission;
mod deferral;
mod examples;
mod exclusions;
mod impact;
mod property;
mod removal;
mod settings;
mod sidecar;

use std::{fs, thread};

use crate::{
    fixtures::*,
    harness::{
        control_plane::{ADMISSION_POLICY_FLAGS, ControlPlaneOptions},
        olm::PACKAGE_NAME,
        owner::{
            FAST_RECONCILE_INTERVAL, FakeOperator, OPERATOR_FIELD_MANAGER, RevertStrategy, SLOW_RECONCILE_INTERVAL,
            get_control_plane_with_policies,
        },
        parse_yaml,
        program::CommandOutput,
    },
};

const NO_SCHEDULE_TOLERATION: &str = "keep-out=yes:NoSchedule";
const ADDED_ANNOTATION: &str = "toleration-propagator/added";

fn build_foreign_daemon_set(name: &str) -> Value {
    merge_json(
        merge_json(
            build_daemon_set(name),
            build_pod_patch(json!({"tolerations": [build_exists_toleration("owners")]})),
        ),
        json!({"metadata": {"labels": {"component": "engine"}}}),
    )
}

/// Builds a DaemonSet owned by the ConfigMap `settings`, and creates that ConfigMap if it does not exist.
fn prepare_owned_daemon_set(test_namespace: &TestNamespace<'_>, name: &str) -> Value {
    let settings = test_namespace
        .find_object("ConfigMap", "settings")
        .unwrap_or_else(|| test_namespace.create_object(&build_config_map("settings")));
    merge_json(
        build_foreign_daemon_set(name),
        json!({"metadata": {"ownerReferences": [build_owner_reference(&settings)]}}),
    )
}

/// Runs `test` concurrently for each `RevertStrategy` and reconcile interval of an operator that manages the DaemonSet
/// `engine`.
fn run_with_each_owner(
    control_plane: &'static ControlPlane,
    test: impl Fn(&TestNamespace<'_>, &FakeOperator, RevertStrategy) + Sync,
) {
    thread::scope(|scope| {
        for (strategy, interval) in RevertStrategy::ALL
            .into_iter()
            .flat_map(|strategy| [(strategy, FAST_RECONCILE_INTERVAL), (strategy, SLOW_RECONCILE_INTERVAL)])
        {
            let test = &test;
            let thread = thread::Builder::new().name(format!("{strategy:?} every {interval:?}"));
            let run_test = move || {
                let test_namespace = TestNamespace::from_control_plane(control_plane);
                test(
                    &test_namespace,
                    &FakeOperator::start_reconciler(
                        &test_namespace,
                        &prepare_owned_daemon_set(&test_namespace, "engine"),
                        strategy,
                        interval,
                    ),
                    strategy,
                );
            };
            thread.spawn_scoped(scope, run_test).unwrap();
        }
    });
}

/// Lists the admission policies and bindings for `test_namespace`.
fn list_policies(test_namespace: &TestNamespace<'_>) -> Vec<Value> {
    let list_resource = |plural| {
        test_namespace.get_admin_client().list_objects(&format!("/apis/admissionregistration.k8s.io/v1beta1/{plural}"))
    };
    let policies = ["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"].into_iter().flat_map(list_resource);
    policies
        .filter(|object| object.get_name().starts_with(&format!("toleration-propagator-{}-", test_namespace.name)))
        .collect()
}

fn get_toleration_managers(workload: &Value) -> Vec<&str> {
    let manages_tolerations = |entry: &&Value| entry["fieldsV1"].to_string().contains("f:tolerations");
    workload
        .get_metadata("managedFields")
        .as_items()
        .iter()
        .filter(manages_tolerations)
        .map(|entry| entry["manager"].as_text())
        .collect()
}

fn build_ceph_cluster() -> Value {
    json!({"apiVersion": "ceph.rook.io/v1", "kind": "CephCluster", "metadata": {"name": "rook-ceph"},
        "spec": {"placement": {"all": {"tolerations": [build_exists_toleration("owners")]}}}})
}

fn start_sidecar_with_targets(
    test_namespace: &TestNamespace<'_>,
    release: &Release,
    targets: &str,
    flags: &str,
) -> SidecarProcess {
    fs::write(test_namespace.directory.join("targets.yaml"), targets).unwrap();
    test_namespace
        .build_sidecar_command(release, &format!("--targets targets.yaml {flags}"))
        .spawn_sidecar()
        .wait_until_ready()
}

#[test]
fn a_target_created_later_gets_the_tolerations_and_only_added_entries_are_removed() {
    let test_namespace = TestNamespace::new();
    test_namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("owners"), build_exists_toleration("shared"), build_no_schedule_toleration()]}));
    let _sidecar = start_sidecar_with_targets(
        &test_namespace,
        &build_first_release(),
        "- {kind: DaemonSet, selector: component=engine}",
        "",
    );
    test_namespace.create_object(&build_foreign_daemon_set("late"));
    test_namespace.wait_for_tolerations(
        "DaemonSet",
        "late",
        &[build_exists_toleration("owners"), build_exists_toleration("shared"), build_no_schedule_toleration()],
    );
    test_namespace.merge_patch_object(
        "DaemonSet",
        "late",
        build_pod_patch(json!({"tolerations": [build_exists_toleration("owners")]})),
    );
    test_namespace.wait_for_tolerations(
        "DaemonSet",
        "late",
        &[build_exists_toleration("owners"), build_exists_toleration("shared"), build_no_schedule_toleration()],
    );
    test_namespace.build_command("tolerate ds late --toleration shared").run_to_completion().assert_exit_code(0);
    test_namespace
        .build_admin_command("status --deployment deployer")
        .run_to_completion()
        .assert_output_contains("/late");

    test_namespace.configure_release(&build_first_release(), &json!({}));
    test_namespace.wait_for_tolerations(
        "DaemonSet",
        "late",
        &[build_exists_toleration("owners"), build_exists_toleration("shared")],
    );
    // Until the rollout ends, the pod on the tainted node is stranded, which `tolerate` would refuse to lose.
    test_namespace.wait_for_pods("late", &[UNTAINTED_NODE]);
    test_namespace
        .build_command("tolerate daemonsets.apps/late --toleration shared- --toleration owners-")
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("removed shared")
        .assert_output_contains("retains owners");
    for removal_argument in ["k-", "k:NoSchedule-"] {
        test_namespace
            .build_command("tolerate ds/late --toleration k=v:NoSchedule")
            .run_to_completion()
            .assert_exit_code(0);
        test_namespace
            .build_command(&format!("tolerate ds/late --toleration {removal_argument}"))
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains("removed k=v:NoSchedule");
    }
    assert_eq!(get_tolerations(&test_namespace.get_object("DaemonSet", "late")), [build_exists_toleration("owners")]);
}

#[test]
fn a_new_deployer_inherits_the_entries_and_a_missing_subscription_removes_none() {
    let test_namespace = TestNamespace::new();
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    let mut old = Release::new("deployer-1.0.0", "1.0.0");
    let new = Release::new("deployer-2.0.0", "2.0.0");
    old.deployment_spec["template"]["spec"]["tolerations"] = json!([build_exists_toleration("old-csv")]);
    let targets = "- {kind: DaemonSet, name: engine}";
    let config = json!({"tolerations": [build_no_execute_toleration()]});
    test_namespace.configure_release(&old, &config);
    let _old_sidecar = start_sidecar_with_targets(&test_namespace, &old, targets, "");
    test_namespace.begin_upgrade(&old, &new);
    let sidecar = start_sidecar_with_targets(&test_namespace, &new, targets, "");
    test_namespace.assert_no_writes(|| {});
    assert_eq!(
        get_tolerations(&test_namespace.get_object("DaemonSet", "engine")),
        [build_exists_toleration("owners"), build_no_execute_toleration()]
    );

    test_namespace.finish_upgrade(&old, &new, &config);
    drop(sidecar);
    test_namespace.delete_object("Subscription", PACKAGE_NAME);
    test_namespace.deploy_release(&new, &Value::Null);
    let _restarted = start_sidecar_with_targets(&test_namespace, &new, targets, "");
    assert_eq!(
        get_tolerations(&test_namespace.get_object("DaemonSet", "engine")),
        [build_exists_toleration("owners"), build_no_execute_toleration()]
    );
}

#[test]
fn eight_concurrent_runs_lose_no_entry() {
    let test_namespace = TestNamespace::new();
    test_namespace.create_object(&build_foreign_daemon_set("engine"));
    let children: Vec<_> = (0..8)
        .map(|index| {
            test_namespace
                .build_command(&format!("tolerate ds/engine --toleration key-{index}"))
                .stdout(std::process::Stdio::null())
                .stderr(std::process::Stdio::null())
                .spawn()
                .unwrap()
        })
        .collect();
    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
    let engine = test_namespace.get_object("DaemonSet", "engine");
    assert!(
        (0..8).all(|index| get_tolerations(&engine).contains(&build_exists_toleration(&format!("key-{index}"))))
            && get_tolerations(&engine).len() == 9
    );
    assert_eq!(parse_yaml(engine.get_annotation(ADDED_ANNOTATION).unwrap())["entries"].as_items().len(), 8);
}

#[test]
fn an_edit_by_the_owner_between_read_and_write_is_not_lost() {
    let test_namespace = TestNamespace::new();
    test_namespace.create_object(&build_daemon_set("engine"));
    let proxy = FaultProxy::start_server(test_namespace.get_admin_client());
    let admin = test_namespace.get_admin_client().clone();
    let path = test_namespace.build_object_path("DaemonSet", "engine");
    let once = std::sync::Once::new();
    proxy.set_fault_rule(move |request| {
        if request.method == "PATCH" {
            once.call_once(|| {
                admin.merge_patch_object(
                    &path,
                    &build_pod_patch(json!({"tolerations": [build_exists_toleration("owners")]})),
                );
            });
        }
        Fault::None
    });
    test_namespace
        .build_command_for_server(&proxy.url, "tolerate ds/engine --toleration ours")
        .run_to_completion()
        .assert_exit_code(0);
    assert_eq!(
        get_tolerations(&test_namespace.get_object("DaemonSet", "engine")),
        [build_exists_toleration("owners"), build_exists_toleration("ours")]
    );
}

#[test]
fn unmodifiable_targets_are_reported_and_skipped_while_other_targets_are_patched() {
    let test_namespace = TestNamespace::new();
    test_namespace.prepare_installation(&json!({}), &[build_daemon_set("managed")]);
    test_namespace.run_single_pass("").assert_exit_code(0);
    let env = json!([{"name": "INDIRECT", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}, {"name": "PROSE", "value": "hush-hush"}]);
    let engine = merge_json(
        build_foreign_daemon_set("engine"),
        build_pod_patch(json!({"containers": [{"name": "main", "image": AGENT_IMAGE, "env": env}]})),
    );
    let cluster = [engine, build_workload("Job", "job"), build_ceph_cluster()]
        .map(|object| test_namespace.create_object(&object))[2]
        .clone();
    let tolerate = |command_line: &str| {
        test_namespace.build_admin_command(&format!("tolerate {command_line} --toleration new")).run_to_completion()
    };

    tolerate("ds/engine --dry-run").assert_exit_code(0).assert_output_contains("added new (dry run)");
    tolerate("ds/engine --env INDIRECT").assert_exit_code(1).assert_output_contains("valueFrom");
    tolerate("ds/engine --env PROSE")
        .assert_exit_code(1)
        .assert_output_contains("not a list of tolerations")
        .assert_output_excludes("hush-hush");
    tolerate("cephcluster/rook-ceph --field spec.placment.tolerations --start-empty")
        .assert_exit_code(1)
        .assert_output_contains("the API server drops this field");
    tolerate("deploy/deployer").assert_exit_code(1).assert_output_contains("the Deployment is a deployer");
    wait_until("the deployer has a ReplicaSet", || !test_namespace.list_objects("ReplicaSet").is_empty());
    tolerate("rs --all").assert_exit_code(1).assert_output_contains("the owning Deployment would replace");
    tolerate("ds/managed")
        .assert_exit_code(1)
        .assert_output_contains("a sidecar manages the object")
        .assert_output_contains("kubectl patch subscriptions");
    tolerate("ds -l component=none").assert_exit_code(1).assert_output_contains("matches component=none");
    tolerate("cm/anything").assert_exit_code(2).assert_output_contains("has no pod spec");
    assert_eq!(test_namespace.get_object("CephCluster", "rook-ceph"), cluster);
    assert_eq!(get_tolerations(&test_namespace.get_object("DaemonSet", "engine")), [build_exists_toleration("owners")]);

    tolerate("job/job ds/absent ds/engine")
        .assert_exit_code(1)
        .assert_output_contains("of a Job")
        .assert_output_contains("absent");
    assert_eq!(
        get_tolerations(&test_namespace.get_object("DaemonSet", "engine")),
        [build_exists_toleration("owners"), build_exists_toleration("new")]
    );
}
