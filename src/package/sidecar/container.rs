//! Builds the sidecar container, and edits the containers, volumes and tolerations of the deployer's pod spec.

use serde_json::{Value, json};

use crate::{
    object::{Json, compute_short_digest, keys, pod},
    package::bundle::{mounts::VOLUME_NAME, sources::TARGETS_KEY},
    toleration::Toleration,
};

pub const MOUNT_PATH: &str = "/manifests";
const DEFAULT_PORT: u16 = 8737;

/// Returns every container in `spec` except the sidecar.
pub fn iter_other_containers(spec: &Value) -> impl Iterator<Item = &Value> {
    pod::iter_containers(spec).filter(|container| container["name"] != keys::PROGRAM_NAME)
}

/// Returns a port that no other container in `spec` declares. With `hostNetwork: true`, all operators on a node share
/// the ports, so the search starts at a port derived from the digest of `package`.
pub fn find_free_port(spec: &Value, package: &str) -> u16 {
    let used_ports: Vec<&Value> = iter_other_containers(spec)
        .flat_map(|container| container["ports"].as_items())
        .map(|port| &port["containerPort"])
        .collect();
    let first_port = if spec["hostNetwork"] == true {
        24_000 + u16::from_str_radix(compute_short_digest(package).get(..3).unwrap_or_default(), 16).unwrap_or_default()
    } else {
        DEFAULT_PORT
    };
    (first_port..u16::MAX).find(|port| !used_ports.iter().any(|used_port| *used_port == port)).unwrap_or(first_port)
}

pub fn runs_as_root(spec: &Value) -> bool {
    spec["securityContext"]["runAsUser"] == 0
}

/// Builds the most restrictive `securityContext` that is compatible with the pod `spec`. `runAsUser` is unset, because
/// the SCC restricted-v2 assigns a UID from the namespace's range.
pub fn build_security_context(spec: &Value) -> Value {
    let mut context =
        json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": true});
    if !runs_as_root(spec) {
        context.set_path(&["runAsNonRoot"], true);
    }
    // The SCCs anyuid, hostnetwork and hostaccess reject every seccomp profile, and an operator container without a
    // profile may depend on one of these SCCs.
    let has_profile = |pod_or_container: &Value| pod_or_container["securityContext"]["seccompProfile"].is_object();
    if !has_profile(spec) && iter_other_containers(spec).all(has_profile) {
        context.set_path(&["seccompProfile", "type"], "RuntimeDefault");
    }
    context
}

/// The sidecar stores two serialized copies of each object, and parses one object at a time. `sizes` contains the
/// JSON size of each object in bytes.
pub fn compute_memory_request_mib(sizes: &[usize]) -> usize {
    let total: usize = sizes.iter().sum();
    let largest = sizes.iter().max().copied().unwrap_or_default();
    (12 + (8 * total + 60 * largest).div_ceil(1 << 20)).next_multiple_of(4)
}

/// Returns the sidecar's `resources`. Preserves `previous` if the user customized it. A request that `package` could
/// have generated is increased to `required_mib`, and never decreased.
pub fn compute_resources(previous: &Value, required_mib: usize) -> Value {
    let build_resources = |mib: usize| json!({"requests": {"cpu": "10m", "memory": format!("{mib}Mi")}});
    let is_smaller_generated_request = (16..required_mib).step_by(4).any(|mib| *previous == build_resources(mib));
    if previous.is_null() || is_smaller_generated_request { build_resources(required_mib) } else { previous.clone() }
}

/// Builds the sidecar as a regular container, because OLM does not inject Subscription config into init containers.
pub fn build_sidecar(image: &str, arguments: &[String], env: &[&Value], port: u16, context: &Value) -> Value {
    let build_probe = |path: &str, period_seconds: u8, failure_threshold: u8| json!({"httpGet": {"path": path, "port": port}, "periodSeconds": period_seconds, "timeoutSeconds": 5, "failureThreshold": failure_threshold});
    let mut container = json!({
        "name": keys::PROGRAM_NAME,
        "image": image,
        "args": arguments,
        "env": env,
        "ports": [{"name": "propagator", "containerPort": port}],
        "readinessProbe": build_probe("/readyz", 2, 3),
        "livenessProbe": build_probe("/healthz", 20, 6),
        "resources": {},
        "securityContext": context,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": VOLUME_NAME, "mountPath": MOUNT_PATH, "readOnly": true}],
    });
    if container["env"].as_items().is_empty() {
        container.remove_path(&["env"]);
    }
    container
}

/// Inserts `sidecar` and its volume into the pod `spec`, replacing existing entries with the same names.
pub fn insert_sidecar(spec: &mut Value, sidecar: Value, config_map: &str) {
    spec.upsert_named_item(&["containers"], sidecar);
    spec.upsert_named_item(&["volumes"], json!({"name": VOLUME_NAME, "configMap": {"name": config_map}}));
}

/// Removes and returns the container `name`. Also removes its volumes, unless another container mounts them.
pub fn remove_container(spec: &mut Value, name: &str) -> Option<Value> {
    let removed = pod::CONTAINER_LIST_FIELDS.iter().find_map(|list| {
        spec.get_mut(list)?.as_array_mut()?.extract_if(.., |container| container["name"] == name).next()
    })?;
    for mount in removed["volumeMounts"].as_items() {
        remove_unused_volume(spec, mount["name"].as_text());
    }
    Some(removed)
}

pub fn remove_unused_volume(spec: &mut Value, name: &str) {
    if !pod::iter_containers(spec).any(|container| container["volumeMounts"].find_named_item(name).is_some())
        && let Some(volumes) = spec.get_mut("volumes").and_then(Value::as_array_mut)
    {
        volumes.retain(|volume| volume["name"] != name);
    }
}

/// Adds `toleration` to `spec` if it is missing. Returns whether `spec` changed.
pub fn ensure_toleration(spec: &mut Value, toleration: &Toleration) -> bool {
    let is_missing = !Toleration::parse_list(&spec["tolerations"])
        .unwrap_or_default()
        .iter()
        .any(|existing| existing.matches_ignoring_seconds(toleration));
    if is_missing {
        spec.push_item(&["tolerations"], toleration.to_value());
    }
    is_missing
}

/// Returns the path of the targets file in the sidecar container.
pub fn get_packaged_targets_path() -> String {
    format!("{MOUNT_PATH}/{TARGETS_KEY}")
}
