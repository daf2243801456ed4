//! A fake kubelet that marks bound pods Ready and deletes terminating pods. It runs no containers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    Json,
    client::{ApiClient, MERGE_PATCH_TYPE, build_api_path},
};

/// A pod with this image stays Pending on its node.
pub const UNPULLABLE_IMAGE: &str = "example.com/unpullable:1";

pub struct FakeKubelet(Arc<AtomicBool>);

impl FakeKubelet {
    pub fn start_pod_watch(admin_client: &ApiClient) -> Self {
        let stop_flag = Arc::new(AtomicBool::new(false));
        let (admin_client, worker_stop_flag) = (admin_client.clone(), stop_flag.clone());
        thread::spawn(move || {
            while !worker_stop_flag.load(Ordering::Relaxed) {
                admin_client
                    .watch_objects("/api/v1/pods?watch=true")
                    .filter(|event| event["type"] != "DELETED")
                    .for_each(|event| reconcile_pod(&admin_client, &event["object"]));
                thread::sleep(Duration::from_millis(100));
            }
        });
        Self(stop_flag)
    }
}

impl Drop for FakeKubelet {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn reconcile_pod(admin_client: &ApiClient, pod: &Value) {
    let path = build_api_path("Pod", pod.get_namespace().unwrap_or_default(), pod.get_name());
    if !pod.get_metadata("deletionTimestamp").is_null() {
        admin_client.send_json(
            "DELETE",
            &path,
            "application/json",
            &json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.get_metadata("uid")}}),
        );
    } else if pod["spec"]["nodeName"].is_string()
        && pod["status"]["phase"] == "Pending"
        && can_start_pod(admin_client, pod)
    {
        let status = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        admin_client.send_json("PATCH", &format!("{path}/status"), MERGE_PATCH_TYPE, &status);
    }
}

fn can_start_pod(admin_client: &ApiClient, pod: &Value) -> bool {
    let is_missing = |source: &Value| {
        let reference = &source["configMapRef"];
        let path = build_api_path("ConfigMap", pod.get_namespace().unwrap_or_default(), reference["name"].as_text());
        reference.is_object()
            && reference["optional"] != true
            && admin_client.send_json("GET", &path, "", &Value::Null).0 == 404
    };
    let containers = pod["spec"]["containers"].as_items();
    containers.iter().all(|container| {
        container["image"] != UNPULLABLE_IMAGE && !container["envFrom"].as_items().iter().any(is_missing)
    })
}
