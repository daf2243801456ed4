//! A fix is made at the top of the owner chain. The imitation owners behave like the real operators that each test names.

use super::{
    owners::{
        OWNER_API_VERSION, build_collection_path, create_owner, run_with_background_loop, run_with_replacing_operator,
        set_controller_owner,
    },
    *,
};
use crate::harness::{
    client::{APPLY_PATCH_TYPE, MERGE_PATCH_TYPE},
    owner::{FAST_RECONCILE_INTERVAL, FakeOperator, RevertStrategy},
    parse_yaml,
};

const NODES: [(&str, &str); 3] = [("plain", ""), ("storage", "storage:NoSchedule"), ("pci", "pci:NoSchedule")];

fn build_storage_toleration() -> Value {
    json!({"key": "storage", "operator": "Exists", "effect": "NoSchedule"})
}

/// OpenShift's DNS operator.
#[test]
fn an_empty_field_does_not_start_with_the_tolerations_of_a_sibling() {
    let pool = NodePool::without_policies(&NODES);
    let defaults = [("dns", json!([build_exists_toleration("own")])), ("resolver", json!([{"operator": "Exists"}]))];
    run_with_replacing_operator(&pool, &json!({}), &defaults, || {
        pool.wait_for_pods_on_pool_nodes("dns", &["plain"]);
        let entry = get_fix_entry(&pool, "dns", "--ignore-taint pci");
        let [plain, storage] =
            ["plain", "storage"].map(|node| json!({"count": 1, "nodes": [pool.get_node_name(node)]}));
        assert_eq!(
            (&entry["impact"], &entry["sourceChange"]),
            (&json!({"gained": storage, "restarted": plain}), &Value::Null)
        );
        run_shell_script(&pool, entry["fix"].as_text());
        pool.wait_for_pods_on_pool_nodes("dns", &["plain", "storage"]);
        assert_eq!(
            get_tolerations(&pool.get_object("DaemonSet", "dns")),
            [build_exists_toleration("own"), build_storage_toleration()]
        );
        assert_eq!([count_revisions(&pool, "dns"), count_revisions(&pool, "resolver")], [2, 1]);
    });
}

/// OpenShift's Local Storage operator, whose DaemonSet has the tolerations of all of its owners.
#[test]
fn of_several_owners_the_one_that_selects_the_node_is_changed() {
    let pool = NodePool::without_policies(&NODES);
    let collection_path = build_collection_path(&pool, "Single");
    let build_terms = |node| json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "name", "operator": "In", "values": [node]}]}]});
    let mut daemon_set = pool.build_daemon_set("disks", &json!([build_exists_toleration("third")]));
    for (name, placement) in [
        ("first", json!({"nodeSelector": {"name": "plain"}})),
        ("second", json!({"nodeSelector": build_terms("storage")})),
        ("third", json!({"nodeSelector": build_terms("pci"), "tolerations": [build_exists_toleration("third")]})),
    ] {
        let owner = json!({"apiVersion": OWNER_API_VERSION, "kind": "Single", "metadata": {"name": name}, "spec": {"placement": placement}});
        daemon_set.push_item(
            &["metadata", "ownerReferences"],
            build_owner_reference(&pool.get_admin_client().post_json(&collection_path, &owner)),
        );
    }
    let operator = FakeOperator::start_reconciler(&pool, &daemon_set, RevertStrategy::Update, FAST_RECONCILE_INTERVAL);
    let reconcile = || {
        let owners = pool.get_admin_client().list_objects(&collection_path);
        operator.set_desired_tolerations(
            owners.iter().flat_map(|owner| owner["spec"]["placement"]["tolerations"].as_items().to_vec()).collect(),
        );
    };
    run_with_background_loop(reconcile, || {
        pool.wait_for_pods_on_pool_nodes("disks", &["plain"]);
        join_stdout_lines(pool.build_admin_command("status").run_to_completion())
            .assert_output_contains("several owners")
            .assert_output_contains("spec.placement.tolerations of Single second")
            .assert_output_excludes("tolerate ");
        run_shell_script(
            &pool,
            get_fix_entry(&pool, "disks", &format!("--node {}", pool.get_node_name("storage")))["fix"].as_text(),
        );
        pool.wait_for_pods_on_pool_nodes("disks", &["plain", "storage"]);
        let second = pool.get_admin_client().get_object(&format!("{collection_path}/second")).unwrap();
        assert_eq!(second["spec"]["placement"]["tolerations"], json!([build_storage_toleration()]));
    });
}

/// MetalLB's operator.
#[test]
fn of_several_fields_the_one_with_the_name_of_the_daemon_set_is_changed() {
    let pool = NodePool::without_policies(&NODES);
    let owner = create_owner(&pool, "Double", &json!({}));
    for name in ["agent", "other"] {
        pool.create_object(&set_controller_owner(pool.build_daemon_set(name, &Value::Null), &owner));
        pool.wait_for_pods_on_pool_nodes(name, &["plain"]);
    }
    assert!(
        get_fix_entry(&pool, "agent", "")["fix"].as_text().contains("--field spec.agent.tolerations --start-empty")
    );
    assert_eq!(get_fix_entry(&pool, "other", "")["fix"], Value::Null);
}

/// A resource of OpenShift's DNS operator under Argo CD, or NVIDIA's ClusterPolicy under Helm.
#[test]
fn a_field_that_a_gitops_tool_manages_gets_a_patch_for_git_and_no_field_command() {
    run_cases_in_parallel([(false, true), (true, true), (false, false)], |(has_policies, is_field_in_git)| {
        let pool = if has_policies { NodePool::new(&NODES) } else { NodePool::without_policies(&NODES) };
        let own = json!([build_exists_toleration("own")]);
        run_with_replacing_operator(&pool, &json!({}), &[("dns", own.clone())], || {
            let path = format!("{}/main", build_collection_path(&pool, "Single"));
            let sync_application = |manifest: &Value| {
                let url = format!("{path}?force=true&fieldManager=argocd-controller");
                pool.get_admin_client().send_json_checked("PATCH", &url, APPLY_PATCH_TYPE, manifest);
            };
            let mut manifest =
                json!({"apiVersion": OWNER_API_VERSION, "kind": "Single", "metadata": {"name": "main"}, "spec": {}});
            manifest.set_annotation("argocd.argoproj.io/tracking-id", "dns:example.com/Single:a/main");
            if is_field_in_git {
                manifest.set_path(&["spec", "placement", "tolerations"], own.clone());
            }
            sync_application(&manifest);
            pool.wait_for_pods_on_pool_nodes("dns", &["plain"]);

            let entry = get_fix_entry(&pool, "dns", "--ignore-taint pci");
            assert_eq!(entry["fix"].as_text().contains("--field"), !is_field_in_git, "{entry}");
            assert_eq!(entry["fix"].is_string(), has_policies || !is_field_in_git, "{entry}");
            let change = &entry["sourceChange"];
            assert_eq!(
                (&change["owner"], change["format"].as_text()),
                (&json!({"kind": "Argo CD application", "name": "dns"}), "kustomize-patch")
            );
            sync_application(&merge_json(manifest, parse_yaml(change["content"].as_text())));
            pool.wait_for_pods_on_pool_nodes("dns", &["plain", "storage"]);
            assert_eq!(
                get_tolerations(&pool.get_object("DaemonSet", "dns")),
                [own[0].clone(), build_storage_toleration()]
            );
        });
    });
}

#[test]
fn a_subscription_whose_tolerations_are_in_git_gets_a_patch_for_git_and_no_command() {
    let pool = NodePool::without_policies(&NODES);
    let config =
        json!({"tolerations": [build_exists_toleration("pci")], "env": [{"name": "TOKEN", "value": "hunter2"}]});
    let _sidecar =
        pool.install_sidecar(&config, &[pool.build_daemon_set("agent", &json!([build_exists_toleration("own")]))]);
    pool.wait_for_pods_on_pool_nodes("agent", &["plain", "pci"]);
    assert!(get_fix_entry(&pool, "agent", "")["fix"].as_text().starts_with("kubectl patch subscriptions"));
    assert!(!std::fs::read_to_string(pool.directory.join("agent.json")).unwrap().contains("hunter2"));

    let manifest =
        build_object("Subscription", "agent", json!({"spec": {"config": {"tolerations": config["tolerations"]}}}));
    let manifest =
        merge_json(manifest, json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "operators"}}}));
    pool.get_admin_client().apply_object(&pool.name, &manifest, "kustomize-controller");
    let entry = get_fix_entry(&pool, "agent", "");
    assert_eq!(entry["fix"], Value::Null);
    let patch = parse_yaml(entry["sourceChange"]["content"].as_text());
    assert_eq!(
        patch["spec"],
        json!({"config": {"tolerations": [build_exists_toleration("pci"), build_storage_toleration()]}})
    );
}

#[test]
fn a_tool_or_a_field_manager_is_the_owner_and_gets_a_patch_only_if_that_persists() {
    let pool = NodePool::without_policies(&NODES);
    let own = json!([build_exists_toleration("own")]);
    let flux = json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}}});
    let argo_cd = json!({"metadata": {"labels": {"app.kubernetes.io/instance": "logs"}}});
    let add_on = json!({"metadata": {"labels": {"addonmanager.kubernetes.io/mode": "Reconcile"}}});
    let marker = build_annotation_patch("operator-sdk/primary-resource", "a/b");
    let cases = [
        ("eks", true, &own, json!({}), Some("field manager eks"), false),
        ("kustomize-controller", true, &own, flux.clone(), Some("Flux Kustomization apps"), false),
        ("kustomize-controller", true, &Value::Null, flux, Some("Flux Kustomization apps"), true),
        ("argocd-controller", false, &own, argo_cd, Some("Argo CD application logs"), false),
        ("kubectl-client-side-apply", false, &own, add_on, Some("add-on manager kube-addon-manager"), false),
        ("operator", false, &own, json!({}), Some("field manager operator"), false),
        ("operator", false, &Value::Null, marker, Some("field manager operator"), false),
        ("script", false, &Value::Null, json!({}), None, true),
        ("kubectl", true, &own, json!({}), None, true),
    ];
    for (index, (manager, is_apply, tolerations, metadata, expected_owner, has_command)) in
        cases.into_iter().enumerate()
    {
        let name = format!("agent-{index}");
        let daemon_set = merge_json(pool.build_daemon_set(&name, tolerations), metadata);
        if is_apply {
            pool.get_admin_client().apply_object(&pool.name, &daemon_set, manager);
        } else {
            pool.get_admin_client()
                .post_json(&format!("{}?fieldManager={manager}", pool.build_object_path("DaemonSet", "")), &daemon_set);
        }
        pool.wait_for_pods_on_pool_nodes(&name, &["plain"]);
        let entry = get_fix_entry(&pool, &name, "");
        let owner =
            entry["owner"].as_object().map(|owner| format!("{} {}", owner["kind"].as_text(), owner["name"].as_text()));
        assert_eq!((owner.as_deref(), entry["fix"].is_string()), (expected_owner, has_command), "{name}");
    }
    join_stdout_lines(pool.build_admin_command("status ds/agent-0").run_to_completion())
        .assert_output_contains("from 4.23 and 5.0");
}

#[test]
fn a_policy_for_argo_cd_comes_with_the_setting_that_keeps_the_application_synced() {
    let pool = NodePool::new(&NODES);
    let tracking = build_annotation_patch("argocd.argoproj.io/tracking-id", "logs:apps/DaemonSet:a/agent");
    let daemon_set = merge_json(pool.build_daemon_set("agent", &json!([build_exists_toleration("own")])), tracking);
    pool.get_admin_client().apply_object(&pool.name, &daemon_set, "argocd-controller");
    pool.wait_for_pods_on_pool_nodes("agent", &["plain"]);
    for command_line in ["status", "tolerate ds/agent --toleration storage --verify-for 1ms"] {
        pool.build_admin_command(command_line)
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains("argocd.argoproj.io/compare-options=ServerSideDiff=true");
    }
}

#[test]
fn tolerate_names_the_field_of_the_owner_first_and_warns_of_an_owner_that_polls() {
    let pool = NodePool::new(&NODES);
    run_with_replacing_operator(&pool, &json!({}), &[("dns", json!([build_exists_toleration("own")]))], || {
        pool.wait_for_pods_on_pool_nodes("dns", &["plain"]);
        let output = pool
            .build_admin_command("tolerate ds/dns --toleration storage:NoSchedule")
            .run_to_completion()
            .assert_exit_code(0)
            .assert_output_contains("If Single main may poll less often, rerun it with --verify-for");
        let expected_suffix = "singles.example.com/main --field spec.placement.tolerations --start-with own --toleration storage:NoSchedule";
        assert!(output.stderr.lines().next().unwrap().ends_with(expected_suffix), "{}", output.stderr);
    });
}

#[test]
fn tolerate_detects_a_revert_by_an_owner_that_no_metadata_shows() {
    let pool = NodePool::without_policies(&NODES);
    pool.create_object(&pool.build_daemon_set("agent", &Value::Null));
    let revert = || {
        let path = pool.build_object_path("DaemonSet", "agent");
        pool.get_admin_client().send_json(
            "PATCH",
            &path,
            MERGE_PATCH_TYPE,
            &build_pod_patch(json!({"tolerations": null})),
        );
    };
    run_with_background_loop(revert, || {
        pool.build_admin_command("tolerate ds/agent --toleration storage")
            .run_to_completion()
            .assert_exit_code(1)
            .assert_output_contains("has reverted the change");
    });
}

#[test]
fn after_the_sidecar_has_stopped_patching_a_target_the_fix_is_the_field_of_the_owner() {
    let pool = NodePool::without_policies(&NODES);
    let owner = create_owner(&pool, "Single", &json!({}));
    let daemon_set =
        set_controller_owner(pool.build_daemon_set("agent", &json!([build_exists_toleration("own")])), &owner);
    let _operator = FakeOperator::start_reconciler(&pool, &daemon_set, RevertStrategy::Patch, FAST_RECONCILE_INTERVAL);
    pool.write_objects("targets.yaml", &[json!([{"kind": "DaemonSet", "name": "agent"}])]);
    pool.configure_release(&build_first_release(), &json!({"tolerations": [build_exists_toleration("unused")]}));
    let sidecar =
        pool.build_sidecar_command(&build_first_release(), "--targets targets.yaml").spawn_sidecar().wait_until_ready();
    sidecar.wait_for_log("set the tolerations in the setting of Single main");
    pool.build_admin_command("status --wait --timeout 90s").run_to_completion().assert_exit_code(0);
    assert!(get_fix_entry(&pool, "agent", "")["fix"].as_text().contains("--field spec.placement.tolerations"));
}
