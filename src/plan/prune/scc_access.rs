//! Determines whether pods need an orphaned binding or role to be admitted by an OpenShift SCC.
//!
//! Admission checks the SCC only when a pod is created. Without the binding, the running pods are unaffected, but a
//! deleted pod is not replaced and a new node gets no pod.

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::Value;

use super::in_use::{PodSpecUser, is_binding_subject, is_scc_subject, references_role};
use crate::object::{Json, ObjectId, rbac};

/// ClusterRoles of Kubernetes and OpenShift that grant no SCC.
const UNPRIVILEGED_ROLE_NAMES: [&str; 6] =
    ["view", "edit", "admin", "cluster-reader", "cluster-monitoring-view", "extension-apiserver-authentication-reader"];

/// The roles, bindings and SCCs of one installation.
#[derive(Debug, Default)]
pub struct SccAccess {
    pub desired_objects: Vec<(ObjectId, Value)>,
    pub orphans: Vec<(ObjectId, Value)>,
    /// Whether any pod has the annotation `openshift.io/scc`.
    pub is_enforced: bool,
}

/// A binding, with the rules of its role.
struct ResolvedBinding<'a> {
    id: &'a ObjectId,
    object: &'a Value,
    /// `None` if the role is not an object of the installation, or if its rules are aggregated.
    rules: Option<Vec<PolicyRule>>,
}

impl ResolvedBinding<'_> {
    fn applies_to_user(&self, user: &PodSpecUser<'_>) -> bool {
        (self.id.namespace.is_none() || self.id.namespace == user.id.namespace)
            && is_binding_subject(user, self.id, self.object)
    }

    /// `scc_name` is `None` for every SCC.
    fn grants_scc(&self, scc_name: Option<&str>) -> bool {
        rbac::is_builtin_scc_role(&self.object["roleRef"], scc_name)
            || self.rules.iter().flatten().any(|rule| rbac::allows_scc_use(rule, scc_name))
    }

    fn has_unknown_rules(&self) -> bool {
        let role_name = self.object["roleRef"]["name"].as_text();
        self.rules.is_none() && !role_name.starts_with("system:") && !UNPRIVILEGED_ROLE_NAMES.contains(&role_name)
    }

    /// Lists the SCCs that the role grants other than by a wildcard resource. `None` is every SCC.
    fn list_explicit_sccs(&self) -> Vec<Option<&str>> {
        let mut scc_names = Vec::new();
        if let Some(scc_name) = self.object["roleRef"]["name"].as_text().strip_prefix(rbac::SCC_ROLE_PREFIX) {
            scc_names.push(Some(scc_name));
        }
        for rule in self.rules.iter().flatten() {
            let rule_names: Vec<&str> = rbac::iter_strings(rule.resource_names.as_ref()).collect();
            if !rule_names.is_empty() {
                scc_names.extend(rule_names.into_iter().map(Some));
            } else if rbac::iter_strings(rule.resources.as_ref()).any(|resource| resource == rbac::SCC_RESOURCE) {
                scc_names.push(None);
            }
        }
        scc_names.retain(|scc_name| self.grants_scc(*scc_name));
        scc_names
    }
}

impl SccAccess {
    /// Returns the first of `users` that may not be admitted without the orphaned binding or role `orphan_id`.
    pub fn find_dependent<'a>(&self, orphan_id: &ObjectId, users: &'a [PodSpecUser<'_>]) -> Option<&'a ObjectId> {
        let mut affected_bindings = Vec::new();
        for (id, object) in self.iter_objects() {
            if id.is_binding() && (id == orphan_id || references_role(id, object, orphan_id)) {
                affected_bindings.push(self.resolve_binding(id, object));
            }
        }
        // A binding whose role is an orphan does not replace another binding, because that role is pruned too.
        let mut replacements = Vec::new();
        for (id, object) in &self.desired_objects {
            if id.is_binding() && !self.orphans.iter().any(|(role_id, _)| references_role(id, object, role_id)) {
                replacements.push(self.resolve_binding(id, object));
            }
        }
        let is_dependent = |user: &&PodSpecUser<'_>| {
            affected_bindings.iter().any(|binding| self.needs_binding(user, binding, &replacements))
        };
        users.iter().find(is_dependent).map(|user| &user.id)
    }

    fn iter_objects(&self) -> impl Iterator<Item = &(ObjectId, Value)> {
        self.desired_objects.iter().chain(&self.orphans)
    }

    fn resolve_binding<'a>(&self, id: &'a ObjectId, object: &'a Value) -> ResolvedBinding<'a> {
        let role = self.iter_objects().find(|(role_id, _)| references_role(id, object, role_id));
        let rules = match role {
            Some((_, role)) if role["aggregationRule"].is_null() => Some(rbac::parse_rules(role).collect()),
            _ => None,
        };
        ResolvedBinding { id, object, rules }
    }

    fn needs_binding(
        &self,
        user: &PodSpecUser<'_>,
        binding: &ResolvedBinding<'_>,
        replacements: &[ResolvedBinding<'_>],
    ) -> bool {
        let replacements: Vec<_> = replacements.iter().filter(|other| other.applies_to_user(user)).collect();
        let has_same_role = |other: &&ResolvedBinding<'_>| {
            ["kind", "name"].iter().all(|field| other.object["roleRef"][field] == binding.object["roleRef"][field])
        };
        if !binding.applies_to_user(user) || replacements.iter().any(has_same_role) {
            return false;
        }
        let mut granted_sccs = Vec::new();
        for (id, scc) in &self.desired_objects {
            if id.is_scc() && is_scc_subject(user, id, scc) {
                granted_sccs.push(id.name.as_str());
            }
        }
        let is_granted_otherwise = |scc_name: Option<&str>| {
            scc_name.is_some_and(|name| name == rbac::UNIVERSAL_SCC_NAME || granted_sccs.contains(&name))
                || replacements.iter().any(|other| other.grants_scc(scc_name))
        };
        if user.scc.is_some() {
            return (binding.grants_scc(user.scc) || binding.has_unknown_rules()) && !is_granted_otherwise(user.scc);
        }
        let explicit_sccs = binding.list_explicit_sccs();
        if !explicit_sccs.is_empty() {
            return !explicit_sccs.into_iter().all(is_granted_otherwise);
        }
        // A role such as cluster-admin usually has another purpose, so any SCC in the manifests replaces it.
        let has_other_scc = !granted_sccs.is_empty()
            || replacements.iter().any(|other| other.grants_scc(None) || !other.list_explicit_sccs().is_empty());
        self.is_enforced && (binding.grants_scc(None) || binding.has_unknown_rules()) && !has_other_scc
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::object::kinds::Resource;

    const PRIVILEGED_ROLE: &str = "system:openshift:scc:privileged";
    const ANYUID_ROLE: &str = "system:openshift:scc:anyuid";

    fn build_id(kind: &str, name: &str) -> ObjectId {
        Resource::find_builtin_by_name(kind).unwrap().build_id("install", name)
    }

    fn build_binding(name: &str, role_name: &str) -> (ObjectId, Value) {
        let subject = json!({"kind": "ServiceAccount", "name": "agent"});
        let binding = json!({"roleRef": {"kind": "ClusterRole", "name": role_name}, "subjects": [subject]});
        (build_id("RoleBinding", name), binding)
    }

    fn build_role(name: &str, resource: &str, resource_names: &[&str]) -> (ObjectId, Value) {
        let rule =
            json!({"apiGroups": ["*"], "resources": [resource], "resourceNames": resource_names, "verbs": ["*"]});
        (build_id("ClusterRole", name), json!({"rules": [rule]}))
    }

    fn is_retained(access: &SccAccess, orphan_id: &ObjectId, scc: Option<&str>) -> bool {
        let spec = json!({"serviceAccountName": "agent"});
        let users = [PodSpecUser { id: build_id("Pod", "agent"), spec: Some(&spec), is_outdated: false, scc }];
        access.find_dependent(orphan_id, &users).is_some()
    }

    #[test]
    fn binding_is_retained_unless_the_pod_annotation_or_another_binding_makes_it_unnecessary() {
        for (dropped_role, desired_role, scc, is_enforced, expected) in [
            (PRIVILEGED_ROLE, "view", None, false, true),
            (PRIVILEGED_ROLE, "view", Some("privileged"), true, true),
            (PRIVILEGED_ROLE, "view", Some("restricted-v2"), true, false),
            (PRIVILEGED_ROLE, ANYUID_ROLE, None, true, true),
            (PRIVILEGED_ROLE, ANYUID_ROLE, Some("privileged"), true, true),
            (PRIVILEGED_ROLE, ANYUID_ROLE, Some("anyuid"), true, false),
            (PRIVILEGED_ROLE, PRIVILEGED_ROLE, None, true, false),
            (PRIVILEGED_ROLE, "named-scc", Some("privileged"), true, false),
            (PRIVILEGED_ROLE, "external", Some("privileged"), true, true),
            ("named-scc", "view", None, false, true),
            ("named-scc", PRIVILEGED_ROLE, None, false, false),
            ("every-scc", "view", None, false, true),
            ("pods", "view", Some("privileged"), true, false),
            ("system:auth-delegator", "view", Some("privileged"), true, false),
            ("wildcard", "view", None, false, false),
            ("wildcard", "view", Some("privileged"), true, true),
            ("cluster-admin", "view", None, false, false),
            ("cluster-admin", "view", None, true, true),
            ("cluster-admin", ANYUID_ROLE, None, true, false),
            ("external", "view", None, false, false),
            ("external", "view", Some("privileged"), true, true),
            ("external", "view", Some("restricted-v2"), true, false),
            ("external", "external", Some("privileged"), true, false),
        ] {
            let access = SccAccess {
                desired_objects: vec![
                    build_binding("desired", desired_role),
                    build_role("named-scc", rbac::SCC_RESOURCE, &["privileged"]),
                    build_role("every-scc", rbac::SCC_RESOURCE, &[]),
                    build_role("wildcard", "*", &[]),
                    build_role("pods", "pods", &[]),
                ],
                orphans: vec![build_binding("dropped", dropped_role)],
                is_enforced,
            };
            assert_eq!(
                is_retained(&access, &access.orphans[0].0, scc),
                expected,
                "{dropped_role} {desired_role} {scc:?} {is_enforced}"
            );
        }
    }

    #[test]
    fn role_is_retained_if_a_desired_binding_grants_its_scc() {
        let access = SccAccess {
            desired_objects: vec![build_binding("desired", "dropped")],
            orphans: vec![build_role("dropped", rbac::SCC_RESOURCE, &["privileged"])],
            is_enforced: true,
        };
        assert!(is_retained(&access, &access.orphans[0].0, Some("privileged")));
        assert!(!is_retained(&access, &access.orphans[0].0, Some("anyuid")));
    }
}
