//! Reduces an object to the fields that `status` reads. Every field that is not listed here is dropped, so that the result
//! has no env value, command line or Secret data.

use serde_json::{Map, Value, json};

use crate::{
    object::{Json, keys, owner::is_owner_marker},
    settings::arguments::SidecarArguments,
    status::fix::{
        inputs::OwnerObject,
        owner_setting::{get_node_selector_path, list_candidates},
    },
};

const ANNOTATION_PREFIXES: [&str; 8] = [
    keys::KEY_PREFIX,
    "argocd.argoproj.io/tracking-id",
    "capacity.cluster-autoscaler.kubernetes.io/labels",
    "deprecated.daemonset.template.generation",
    "meta.helm.sh/",
    "openshift.io/node-selector",
    "operatorframework.io/properties",
    "scheduler.alpha.kubernetes.io/",
];

/// `object` must have its `apiVersion` and `kind`.
pub fn sanitize_object(object: &Value) -> Value {
    let mut sanitized = select_fields(object, &build_shape(object.get_kind()));
    sanitized.set_path(&["metadata"], sanitize_metadata(object));
    for field in ["apiVersion", "kind"] {
        sanitized.set_path(&[field], object[field].clone());
    }
    match object.get_kind() {
        "Deployment" => copy_sidecar_fields(object, &mut sanitized),
        // Only whether the Subscription has annotations is reported.
        "Subscription" => {
            for (key, _) in object["spec"]["config"]["annotations"].iter_fields() {
                sanitized.set_path(&["spec", "config", "annotations", key], "");
            }
        }
        _ => {}
    }
    sanitized
}

/// Retains the structure of the owner's `spec`, its lists of tolerations, and the node selectors next to those.
pub fn sanitize_owner(owner: &OwnerObject) -> Value {
    let object = &owner.object;
    let mut sanitized = sanitize_object(object);
    if owner.crd.is_some() {
        sanitized.set_path(&["spec"], remove_scalars(&object["spec"]));
    }
    for field in list_candidates(owner).iter().filter_map(|candidate| candidate.resolve_field(object)) {
        for (list_path, _) in field.toleration_lists {
            for path in [get_node_selector_path(&list_path), list_path] {
                let value = path.get_value(object);
                if !value.is_null()
                    && let Some(target) = path.ensure_value(&mut sanitized)
                {
                    target.clone_from(value);
                }
            }
        }
    }
    sanitized
}

/// Retains only the tolerations of `spec`, also in the metadata that lists the fields of `spec`.
pub fn sanitize_config_resource(resource: &Value) -> Value {
    let select_tolerations = |object: &Value| select_fields(object, &json!({"spec": {"tolerations": true}}));
    let mut resource = resource.clone();
    if let Some(text) = resource.get_annotation(keys::LAST_APPLIED_ANNOTATION) {
        let manifest = select_tolerations(&serde_json::from_str(text).unwrap_or_default());
        resource.set_annotation(keys::LAST_APPLIED_ANNOTATION, &manifest.to_string());
    }
    for entry in resource.get_path_mut(&["metadata", "managedFields"]).map_or_default(Json::as_items_mut) {
        // An empty mapping would mean that the manager owns all of `spec`.
        if let Some(values) = entry.get_path_mut(&["fieldsV1", "f:spec", "f:values"]) {
            *values = json!({});
        }
    }
    let mut sanitized = sanitize_object(&resource);
    json_patch::merge(&mut sanitized, &select_tolerations(&resource));
    sanitized
}

/// Returns the fields to retain outside `metadata`. See [`select_fields`].
fn build_shape(kind: &str) -> Value {
    match kind {
        "Pod" => {
            let state = json!({"waiting": true, "terminated": {"exitCode": true, "reason": true}});
            let container = json!({"name": true, "ready": true, "state": state, "lastState": state});
            json!({"spec": build_pod_spec_shape(), "status": {"phase": true, "reason": true, "message": true,
                "conditions": {"type": true, "status": true, "reason": true, "message": true},
                "containerStatuses": container, "initContainerStatuses": container}})
        }
        "DaemonSet" | "Deployment" => json!({"status": true,
            "spec": {"selector": true, "updateStrategy": true, "template": {"spec": build_pod_spec_shape()}}}),
        "ControllerRevision" => {
            json!({"revision": true, "data": {"spec": {"template": {"spec": {"tolerations": true}}}}})
        }
        "Node" => {
            json!({"spec": {"taints": true}, "status": {"allocatable": true, "conditions": {"type": true, "status": true}}})
        }
        "CSINode" => json!({"spec": {"drivers": {"name": true}}}),
        "Event" => {
            json!({"involvedObject": true, "source": true, "type": true, "reason": true, "message": true, "lastTimestamp": true})
        }
        "Subscription" => json!({"status": {"installedCSV": true, "currentCSV": true},
            "spec": {"name": true, "config": {"tolerations": true, "env": {"name": true}, "envFrom": true,
                "volumes": {"name": true}, "resources": true, "nodeSelector": true, "affinity": true}}}),
        "MachineSet" | "NodePool" => {
            json!({"status": {"replicas": true}, "spec": {"template": {"metadata": {"labels": true},
            "spec": {"metadata": {"labels": true}, "taints": true, "requirements": true}}}})
        }
        "ClusterOperator" => json!({"status": {"relatedObjects": true}}),
        "CustomResourceDefinition" => json!({"spec": {"group": true, "names": true, "scope": true, "versions": true}}),
        _ => json!({}),
    }
}

fn build_pod_spec_shape() -> Value {
    let container =
        json!({"name": true, "resources": true, "ports": true, "restartPolicy": true, "env": {"name": true}});
    json!({"nodeName": true, "nodeSelector": true, "affinity": {"nodeAffinity": true}, "tolerations": true, "os": true,
        "hostNetwork": true, "priority": true, "priorityClassName": true, "preemptionPolicy": true, "overhead": true,
        "resources": true, "serviceAccountName": true, "containers": container, "initContainers": container})
}

/// Copies the fields of `value` that `shape` names. `true` selects a whole value, and a shape applies to each list item.
fn select_fields(value: &Value, shape: &Value) -> Value {
    match value {
        _ if *shape == true => value.clone(),
        Value::Array(items) => items.iter().map(|item| select_fields(item, shape)).collect(),
        Value::Object(fields) => {
            let selected =
                fields.iter().filter_map(|(key, field)| Some((key.clone(), select_fields(field, shape.get(key)?))));
            Value::Object(selected.collect())
        }
        _ => Value::Null,
    }
}

/// Retains the maps and lists of `value`, and the name of each list item.
fn remove_scalars(value: &Value) -> Value {
    let convert_item = |item: &Value| {
        let mut converted = remove_scalars(item);
        if item["name"].is_string() {
            converted.set_path(&["name"], item["name"].clone());
        }
        converted
    };
    match value {
        Value::Array(items) => items.iter().map(convert_item).collect(),
        Value::Object(fields) => {
            let containers = fields.iter().filter(|(_, field)| field.is_object() || field.is_array());
            Value::Object(containers.map(|(key, field)| (key.clone(), remove_scalars(field))).collect())
        }
        _ => Value::Null,
    }
}

fn sanitize_metadata(object: &Value) -> Value {
    let mut shape = json!({"name": true, "namespace": true, "uid": true, "generation": true, "labels": true,
        "creationTimestamp": true, "deletionTimestamp": true, "ownerReferences": true});
    if ["Pod", "Node", "Event", "ControllerRevision", "CustomResourceDefinition"].contains(&object.get_kind()) {
        return select_fields(&object["metadata"], &shape);
    }
    shape.set_path(&["managedFields"], true);
    let mut metadata = select_fields(&object["metadata"], &shape);
    metadata.set_path(&["annotations"], sanitize_annotations(object));
    metadata
}

fn sanitize_annotations(object: &Value) -> Map<String, Value> {
    let mut annotations = Map::new();
    for (key, value) in object.get_metadata("annotations").iter_fields() {
        let sanitized = match key.as_str() {
            keys::CONFIG_ANNOTATION => continue,
            keys::LAST_APPLIED_ANNOTATION => {
                let manifest: Value = serde_json::from_str(value.as_text()).unwrap_or_default();
                json!({"spec": remove_scalars(&manifest["spec"])}).to_string().into()
            }
            _ if ANNOTATION_PREFIXES.iter().any(|prefix| key.starts_with(prefix)) => value.clone(),
            _ if is_owner_marker(key) => "".into(),
            _ => continue,
        };
        annotations.insert(key.clone(), sanitized);
    }
    annotations
}

/// Copies a deployer's package annotation, and its sidecar's arguments without the values of variables.
fn copy_sidecar_fields(deployment: &Value, sanitized: &mut Value) {
    let template = &deployment["spec"]["template"];
    sanitized.set_path(&["spec", "template", "metadata", "annotations"], sanitize_annotations(template));
    let Some(sidecar) = template["spec"]["containers"].find_named_item(keys::PROGRAM_NAME) else { return };
    let mut tokens = Vec::new();
    let mut is_variable_next = false;
    for token in SidecarArguments::from_container(sidecar).unwrap_or_default().as_tokens() {
        let is_variable_flag = ["--var", "--json-var"].contains(&token.split('=').next().unwrap_or_default());
        let segment_count = if is_variable_next {
            1
        } else if is_variable_flag {
            2
        } else {
            usize::MAX
        };
        tokens.push(token.split('=').take(segment_count).collect::<Vec<_>>().join("="));
        is_variable_next = is_variable_flag && !token.contains('=');
    }
    let containers =
        sanitized.get_path_mut(&["spec", "template", "spec", "containers"]).map_or_default(Json::as_items_mut);
    if let Some(container) = containers.iter_mut().find(|container| container["name"] == keys::PROGRAM_NAME) {
        container.set_path(&["args"], tokens);
    }
}
