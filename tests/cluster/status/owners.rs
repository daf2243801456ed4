//! Custom resources that own DaemonSets, and a simulated operator for those resources.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use super::*;
use crate::harness::{
    control_plane::build_crd,
    owner::{FAST_RECONCILE_INTERVAL, FakeOperator, RevertStrategy},
};

pub const OWNER_API_VERSION: &str = "example.com/v1";

/// `Single` has one tolerations field, `Double` has two, and `Opaque` has none in its schema.
pub fn build_owner_crds() -> Vec<Value> {
    let string_schema = json!({"type": "string"});
    let toleration_properties = json!({"key": string_schema, "operator": string_schema, "value": string_schema, "effect": string_schema, "tolerationSeconds": {"type": "integer"}});
    let build_object_schema = |properties: Value| json!({"type": "object", "properties": properties});
    let placement_schema = build_object_schema(
        json!({"tolerations": {"type": "array", "items": build_object_schema(toleration_properties)},
            "nodeSelector": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}, "token": string_schema}),
    );
    let build_root_schema = |spec: Value| Some(build_object_schema(json!({"spec": build_object_schema(spec)})));
    vec![
        build_crd(
            "Single",
            "singles",
            OWNER_API_VERSION,
            "Namespaced",
            build_root_schema(json!({"placement": placement_schema})),
        ),
        build_crd(
            "Double",
            "doubles",
            OWNER_API_VERSION,
            "Namespaced",
            build_root_schema(json!({"agent": placement_schema, "web": placement_schema})),
        ),
        build_crd("Opaque", "opaques", OWNER_API_VERSION, "Namespaced", None),
    ]
}

pub fn build_collection_path(namespace: &TestNamespace<'_>, kind: &str) -> String {
    format!("/apis/{OWNER_API_VERSION}/namespaces/{}/{}s", namespace.name, kind.to_lowercase())
}

pub fn create_owner(namespace: &TestNamespace<'_>, kind: &str, spec: &Value) -> Value {
    namespace.get_admin_client().post_json(
        &build_collection_path(namespace, kind),
        &json!({"apiVersion": OWNER_API_VERSION, "kind": kind, "metadata": {"name": "main"}, "spec": spec}),
    )
}

pub fn set_controller_owner(daemon_set: Value, owner: &Value) -> Value {
    merge_json(
        daemon_set,
        json!({"metadata": {"ownerReferences": [merge_json(build_owner_reference(owner), json!({"controller": true}))]}}),
    )
}

/// Calls `step` in a loop on a background thread while `action` runs.
pub fn run_with_background_loop(step: impl Fn() + Sync, action: impl FnOnce()) {
    struct StopGuard<'a>(&'a AtomicBool);
    impl Drop for StopGuard<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    let is_stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_stopped.load(Ordering::SeqCst) {
                step();
                thread::sleep(FAST_RECONCILE_INTERVAL);
            }
        });
        let _stop = StopGuard(&is_stopped);
        action();
    });
}

/// Runs `action` with an operator that, like OpenShift's DNS operator, replaces each DaemonSet's `defaults` with the
/// tolerations of a `Single` resource. A DaemonSet that tolerates every taint retains its default.
pub fn run_with_replacing_operator(pool: &NodePool, spec: &Value, defaults: &[(&str, Value)], action: impl FnOnce()) {
    let resource = create_owner(pool, "Single", spec);
    let start_operator = |(name, tolerations): &(&str, Value)| {
        FakeOperator::start_reconciler(
            pool,
            &set_controller_owner(pool.build_daemon_set(name, tolerations), &resource),
            RevertStrategy::Update,
            FAST_RECONCILE_INTERVAL,
        )
    };
    let owners: Vec<FakeOperator> = defaults.iter().map(start_operator).collect();
    let reconcile = || {
        let setting = &pool
            .get_admin_client()
            .get_object(&format!("{}/main", build_collection_path(pool, "Single")))
            .unwrap()["spec"]["placement"]["tolerations"];
        for (owner, (_, tolerations)) in owners.iter().zip(defaults) {
            let uses_default = setting.as_items().is_empty() || *tolerations == json!([{"operator": "Exists"}]);
            owner.set_desired_tolerations(if uses_default { tolerations } else { setting }.clone());
        }
    };
    run_with_background_loop(reconcile, action);
}
