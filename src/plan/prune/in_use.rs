//! Determines whether a workload, pod or webhook still depends on an orphan.

use serde_json::{Value, json};

use crate::object::{
    Json, ObjectId, pod,
    references::list_references,
    selector::{contains_labels, parse_labels},
};

/// A live pod template, or a running pod.
#[derive(Debug)]
pub struct PodSpecUser<'a> {
    pub id: ObjectId,
    /// `None` for pods that cannot be listed, which are assumed to use any ServiceAccount.
    pub spec: Option<&'a Value>,
    /// Whether the pod spec belongs to this installation but differs from the current manifests.
    pub is_outdated: bool,
    /// The SCC that admitted the pod, or that the template requires.
    pub scc: Option<&'a str>,
}

/// Returns the first of `users` that depends on `object`. `bindings` contains both desired and orphaned bindings.
pub fn find_dependent<'a>(
    id: &ObjectId,
    object: &Value,
    users: &'a [PodSpecUser<'a>],
    bindings: &[(ObjectId, Value)],
) -> Option<&'a ObjectId> {
    let find_bound_user = |binding_id: &ObjectId, binding: &Value| {
        users.iter().find(|user| user.is_outdated && is_binding_subject(user, binding_id, binding))
    };
    let user = if id.is_scc() {
        users.iter().find(|user| may_need_scc(user, id, object))
    } else if id.is_openshift_rbac() {
        // The subjects of OpenShift RBAC objects are not evaluated, so any workload may depend on such an object.
        users.first()
    } else if id.is_binding() {
        find_bound_user(id, object)
    } else if id.is_role() {
        bindings
            .iter()
            .filter(|(binding_id, binding)| references_role(binding_id, binding, id))
            .find_map(|(binding_id, binding)| find_bound_user(binding_id, binding))
    } else {
        users
            .iter()
            .find(|user| user.id.namespace == id.namespace && user.spec.is_some_and(|spec| references_object(spec, id)))
    };
    user.map(|user| &user.id)
}

pub(super) fn references_role(binding_id: &ObjectId, binding: &Value, role_id: &ObjectId) -> bool {
    let role_ref = &binding["roleRef"];
    role_ref.get_kind() == role_id.kind
        && role_ref["name"] == role_id.name
        && (role_id.namespace.is_none() || role_id.namespace == binding_id.namespace)
}

fn may_need_scc(user: &PodSpecUser<'_>, scc_id: &ObjectId, scc: &Value) -> bool {
    user.spec.is_none() || user.scc == Some(&scc_id.name) || is_scc_subject(user, scc_id, scc)
}

/// Whether the `users` or `groups` of `scc` include the ServiceAccount of `user`.
pub(super) fn is_scc_subject(user: &PodSpecUser<'_>, scc_id: &ObjectId, scc: &Value) -> bool {
    let mut subjects = Vec::new();
    for (field, kind) in [("users", "User"), ("groups", "Group")] {
        subjects.extend(scc[field].as_items().iter().map(|name| json!({"kind": kind, "name": name})));
    }
    is_binding_subject(user, scc_id, &json!({"subjects": subjects}))
}

/// Iterates over the Services that a webhook configuration, an APIService or a CRD's conversion webhook calls.
fn iter_called_services(object: &Value) -> impl Iterator<Item = &Value> {
    let webhooks = object["webhooks"].as_items().iter().chain([&object["spec"]["conversion"]["webhook"]]);
    let services = webhooks.map(|webhook| &webhook["clientConfig"]["service"]).chain([&object["spec"]["service"]]);
    services.filter(|service| service.is_object())
}

pub fn calls_services(id: &ObjectId, object: &Value) -> bool {
    (id.intercepts_requests() || id.is_crd()) && iter_called_services(object).next().is_some()
}

pub fn calls_service(caller: &Value, service: &ObjectId) -> bool {
    iter_called_services(caller).any(|called_service| {
        called_service["name"] == service.name && called_service["namespace"].as_str() == service.namespace.as_deref()
    })
}

pub fn selects_workload((service_id, service): &(ObjectId, Value), id: &ObjectId, workload: &Value) -> bool {
    let selector = parse_labels(&service["spec"]["selector"]);
    let labels = parse_labels(pod::get_template(workload).get_metadata("labels"));
    // A Service without a selector selects no pod.
    service_id.namespace == id.namespace && !selector.is_empty() && contains_labels(&labels, &selector)
}

fn references_object(spec: &Value, id: &ObjectId) -> bool {
    list_references(spec).iter().any(|reference| reference.matches_id(id))
}

pub(super) fn is_binding_subject(user: &PodSpecUser<'_>, binding_id: &ObjectId, binding: &Value) -> bool {
    let namespace = user.id.namespace.as_deref().unwrap_or_default();
    let uses_service_account =
        |name: &str| user.spec.is_none_or(|spec| pod::get_service_account(spec).unwrap_or("default") == name);
    binding["subjects"].as_items().iter().any(|subject| {
        let name = subject["name"].as_text();
        match subject.get_kind() {
            "ServiceAccount" => {
                let subject_namespace = subject["namespace"].as_str().or(binding_id.namespace.as_deref());
                subject_namespace == Some(namespace) && uses_service_account(name)
            }
            "User" => {
                name.strip_prefix(&format!("system:serviceaccount:{namespace}:")).is_some_and(uses_service_account)
            }
            _ => ["system:authenticated", "system:serviceaccounts", &format!("system:serviceaccounts:{namespace}")]
                .contains(&name),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::kinds::Resource;

    fn build_id(kind: &str, name: &str) -> ObjectId {
        Resource::find_builtin_by_name(kind).unwrap().build_id("install", name)
    }

    #[test]
    fn object_referenced_by_pod_spec_is_retained() {
        let build_container_spec = |fields: Value| json!({"initContainers": [fields]});
        for (kind, spec) in [
            ("ConfigMap", json!({"volumes": [{"configMap": {"name": "x"}}]})),
            ("ConfigMap", json!({"volumes": [{"projected": {"sources": [{"configMap": {"name": "x"}}]}}]})),
            ("ConfigMap", build_container_spec(json!({"envFrom": [{"configMapRef": {"name": "x"}}]}))),
            ("ConfigMap", build_container_spec(json!({"env": [{"valueFrom": {"configMapKeyRef": {"name": "x"}}}]}))),
            ("Secret", json!({"volumes": [{"secret": {"secretName": "x"}}]})),
            ("Secret", json!({"volumes": [{"csi": {"nodePublishSecretRef": {"name": "x"}}}]})),
            ("Secret", json!({"imagePullSecrets": [{"name": "x"}]})),
            ("Secret", build_container_spec(json!({"env": [{"valueFrom": {"secretKeyRef": {"name": "x"}}}]}))),
            ("PersistentVolumeClaim", json!({"volumes": [{"persistentVolumeClaim": {"claimName": "x"}}]})),
            ("ServiceAccount", json!({"serviceAccountName": "x"})),
        ] {
            let users = [PodSpecUser { id: build_id("Pod", "p"), spec: Some(&spec), is_outdated: false, scc: None }];
            for other_kind in ["ConfigMap", "Secret", "PersistentVolumeClaim", "ServiceAccount", "Service"] {
                assert_eq!(
                    find_dependent(&build_id(other_kind, "x"), &Value::Null, &users, &[]).is_some(),
                    other_kind == kind,
                    "{spec}"
                );
            }
            assert_eq!(find_dependent(&build_id(kind, "y"), &Value::Null, &users, &[]), None);
        }
    }

    #[test]
    fn binding_and_role_are_retained_only_for_outdated_pod_with_bound_service_account() {
        let spec = json!({"serviceAccountName": "agent"});
        let build_subject =
            |name: &str, namespace: &str| json!({"kind": "ServiceAccount", "name": name, "namespace": namespace});
        for (subject, spec, is_outdated, expected) in [
            (build_subject("agent", "install"), Some(&spec), true, true),
            (build_subject("agent", "install"), Some(&spec), false, false),
            (build_subject("other", "install"), Some(&spec), true, false),
            (build_subject("other", "install"), None, true, true),
            (build_subject("agent", "other"), None, true, false),
            (json!({"kind": "User", "name": "system:serviceaccount:install:agent"}), Some(&spec), true, true),
            (json!({"kind": "Group", "name": "system:serviceaccounts:install"}), Some(&spec), true, true),
        ] {
            let users = [PodSpecUser { id: build_id("Pod", "p"), spec, is_outdated, scc: None }];
            let binding = json!({"roleRef": {"kind": "ClusterRole", "name": "r"}, "subjects": [subject]});
            let bindings = [(build_id("ClusterRoleBinding", "b"), binding.clone())];
            let is_retained = |id: &ObjectId, object| find_dependent(id, object, &users, &bindings).is_some();
            assert_eq!(
                (is_retained(&bindings[0].0, &binding), is_retained(&build_id("ClusterRole", "r"), &Value::Null)),
                (expected, expected),
                "{subject}"
            );
            assert!(!is_retained(&build_id("ClusterRole", "unbound"), &Value::Null));
        }
    }
}
