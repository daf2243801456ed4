use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::{scope, sleep},
    time::Duration,
};

use crate::{fixtures::*, harness::client::MERGE_PATCH_TYPE};

#[test]
fn a_conflicting_manager_is_reported_and_triggers_repair_backoff() {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("ConfigMap", &[]);
    let sidecar = namespace.install_sidecar(
        &json!({}),
        &[build_config_map("contested"), build_config_map("other"), build_daemon_set("agent")],
    );
    let overwrite_value = |name, manager| {
        let path = format!("{}?fieldManager={manager}", namespace.build_object_path("ConfigMap", name));
        namespace.get_admin_client().send_json_checked(
            "PATCH",
            &path,
            MERGE_PATCH_TYPE,
            &json!({"data": {"key": "theirs"}}),
        );
    };
    let wait_for_repair =
        |name| namespace.wait_for_object("ConfigMap", name, "is repaired", |object| object["data"]["key"] == "ours");
    let count_backoffs = || sidecar.get_log().matches("the next repair is in").count();

    let is_done = AtomicBool::new(false);
    scope(|scope| {
        scope.spawn(|| {
            for _ in (0..1800).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                overwrite_value("contested", "rival-controller");
                sleep(Duration::from_millis(50));
            }
        });
        sidecar.wait_for_log("by the field manager rival-controller; the next repair is in 4s");
        overwrite_value("other", "admin");
        wait_for_repair("other");
        namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
        namespace.wait_for_tolerations("DaemonSet", "agent", &[build_no_schedule_toleration()]);
        is_done.store(true, Ordering::Relaxed);
    });
    assert!(!sidecar.get_log().contains("other is repeatedly changed"));
    namespace.wait_for_event("Contested");
    wait_for_repair("contested");
    // The API server writes the audit entry after the repair is visible.
    wait_until("each backoff was followed by exactly one repair", || {
        let writes = namespace.list_write_requests();
        writes.iter().filter(|write| *write == "patch configmaps/contested 200").count() == 10 + count_backoffs()
    });
}

#[test]
fn a_mutating_webhook_that_adds_a_toleration_causes_no_loop() {
    let namespace = TestNamespace::new();
    namespace.install_webhook(&build_daemon_set("probe"), |object| {
        let mut tolerations = get_tolerations(object).to_vec();
        tolerations.retain(|entry| *entry != build_exists_toleration("injected"));
        tolerations.push(build_exists_toleration("injected"));
        Ok(json!([{"op": "add", "path": "/spec/template/spec/tolerations", "value": tolerations}]))
    });
    let sidecar = namespace
        .install_sidecar(&json!({"tolerations": [build_no_schedule_toleration()]}), &[build_daemon_set("agent")]);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
    namespace.assert_no_writes(|| {
        namespace.merge_patch_object("DaemonSet", "agent", build_annotation_patch("unrelated", "edit"));
    });
    assert_eq!(
        get_tolerations(&namespace.get_object("DaemonSet", "agent")),
        [build_no_schedule_toleration(), build_exists_toleration("injected")]
    );
    assert_eq!(sidecar.get_metric("repairs_total"), 0);
}

#[test]
fn repairs_are_counted_per_object_at_any_conflict_rate_and_across_restarts() {
    type ConflictingWrite = fn(&TestNamespace<'_>);
    let conflicting_writes: [(ConflictingWrite, &str); 3] = [
        (
            |namespace| {
                namespace.get_admin_client().send_json_checked(
                    "PATCH",
                    &format!("{}?fieldManager=slow", namespace.build_object_path("DaemonSet", "agent")),
                    MERGE_PATCH_TYPE,
                    &build_image_patch("example.com/rival:1"),
                );
            },
            "changed by the field manager slow",
        ),
        (|namespace| namespace.delete_object("DaemonSet", "agent"), "deleted"),
        (
            |namespace| {
                namespace.get_admin_client().send_json_checked(
                    "PUT",
                    &namespace.build_object_path("DaemonSet", "agent"),
                    "application/json",
                    &merge_json(build_daemon_set("agent"), build_image_patch("example.com/rival:1")),
                );
            },
            "",
        ),
    ];
    run_cases_in_parallel(conflicting_writes, |(write_conflict, expected_cause)| {
        let namespace = TestNamespace::new();
        let mut sidecar = namespace.install_sidecar(&json!({}), &[build_daemon_set("agent")]);
        let wait_for_recorded_count = |count: usize| {
            namespace.wait_for_object("ConfigMap", RECORD_NAME, "contains the repair count", |object| {
                object["data"]["rivals.json"].as_text().contains(&format!("\"repairs\":{count},"))
            });
        };
        for count in 1..=12 {
            write_conflict(&namespace);
            namespace.wait_for_object("DaemonSet", "agent", "is repaired", |object| {
                get_main_container(object)["image"] == AGENT_IMAGE
            });
            if count == 3 {
                sidecar.wait_for_log(&format!("agent is repeatedly {expected_cause}"));
            }
            if count % 5 == 0 {
                wait_for_recorded_count(count);
                assert!(!sidecar.get_log().contains("the next repair"));
                drop(sidecar);
                sidecar = namespace.start_sidecar("");
            }
        }
        sidecar.wait_for_log("the next repair is in 2s");
    });
}

#[test]
fn a_restart_does_not_shorten_the_repair_backoff() {
    let namespace = TestNamespace::new();
    let sidecar = namespace.install_sidecar(&json!({}), &[build_daemon_set("agent")]);
    namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
    wait_until("the repair backoff is recorded", || {
        namespace.merge_patch_object("DaemonSet", "agent", build_image_patch("example.com/rival:1"));
        let record = namespace.get_object("ConfigMap", RECORD_NAME);
        ["driftedAt", "synced"].iter().all(|field| record["data"]["rivals.json"].as_text().contains(field))
    });
    drop(sidecar);
    // Raise the repair count in the record to simulate several hours of conflicts.
    let backoff_json = namespace.get_object("ConfigMap", RECORD_NAME)["data"]["rivals.json"]
        .as_text()
        .replace("\"repairs\":1", "\"repairs\":3");
    namespace.merge_patch_object("ConfigMap", RECORD_NAME, json!({"data": {"rivals.json": backoff_json}}));
    namespace.merge_patch_object("DaemonSet", "agent", build_image_patch("example.com/rival:1"));
    let sidecar = namespace.start_sidecar("");
    sidecar.wait_for_out_of_sync_count(1);
    namespace.assert_no_writes(|| {});
    assert_eq!(get_main_container(&namespace.get_object("DaemonSet", "agent"))["image"], "example.com/rival:1");

    namespace.configure_release(&build_first_release(), &json!({"tolerations": [build_no_schedule_toleration()]}));
    assert_eq!(
        get_main_container(&namespace.wait_for_tolerations("DaemonSet", "agent", &[build_no_schedule_toleration()]))["image"],
        AGENT_IMAGE
    );
}
