//! Determines which SCCs a ServiceAccount may use, from the RBAC objects and SCCs in the input.

use serde_json::Value;

use super::constraints::DEFAULT_SCCS;
use crate::{
    object::{
        Json, ObjectId, RBAC_GROUP,
        rbac::{self, SECURITY_API_GROUP, UNIVERSAL_SCC_NAME},
    },
    package::{
        packaged_sidecar::{BundleContents, PackagedSidecar, get_foreign_namespace},
        rbac::{rules, subject::ServiceAccountRef},
    },
};

pub struct SccGrants<'a> {
    csv: &'a Value,
    /// The SCCs, roles and bindings of the manifests and of the bundle.
    objects: Vec<&'a Value>,
}

pub fn may_grant_scc(object: &Value) -> bool {
    [RBAC_GROUP, SECURITY_API_GROUP].contains(&&*ObjectId::from_object(object).group)
}

impl<'a> SccGrants<'a> {
    pub fn new(csv: &'a Value, objects: impl Iterator<Item = &'a Value>) -> Self {
        Self { csv, objects: objects.filter(|object| may_grant_scc(object)).collect() }
    }

    /// Returns the SCCs that `service_account` may use, among OpenShift's default SCCs and the SCCs in the input.
    pub fn iter_usable_sccs(&self, service_account: ServiceAccountRef<'_>) -> impl Iterator<Item = &'a Value> {
        let applies_to_service_account = |binding: &&Value| {
            let is_subject = |subject: &Value| {
                service_account.is_subject(subject, binding)
                    || service_account.matches_user_or_group(subject["name"].as_text())
            };
            (binding.get_kind() == "ClusterRoleBinding"
                || get_foreign_namespace(binding.get_namespace()) == service_account.namespace)
                && binding["subjects"].as_items().iter().any(is_subject)
        };
        let role_refs: Vec<&Value> = self
            .objects
            .iter()
            .copied()
            .filter(applies_to_service_account)
            .map(|binding| &binding["roleRef"])
            .collect();
        let is_bound = |role: &&Value| {
            role_refs
                .iter()
                .any(|role_ref| role_ref.get_kind() == role.get_kind() && role_ref["name"] == role.get_name())
                && (role.get_kind() == "ClusterRole"
                    || get_foreign_namespace(role.get_namespace()) == service_account.namespace)
        };
        let mut rules: Vec<_> = self.objects.iter().copied().filter(is_bound).flat_map(rbac::parse_rules).collect();
        if service_account.namespace.is_none() {
            for (_, entry) in rules::iter_service_account_entries(self.csv, service_account.name) {
                rules.extend(rbac::parse_rules(entry));
            }
        }
        let custom_sccs =
            self.objects.iter().copied().filter(|object| object.get_kind() == "SecurityContextConstraints");
        DEFAULT_SCCS.iter().chain(custom_sccs).filter(move |scc| {
            scc.get_name() == UNIVERSAL_SCC_NAME
                || rules.iter().any(|rule| rbac::allows_scc_use(rule, Some(scc.get_name())))
                || role_refs.iter().any(|role_ref| rbac::is_builtin_scc_role(role_ref, Some(scc.get_name())))
                || scc["users"]
                    .as_items()
                    .iter()
                    .chain(scc["groups"].as_items())
                    .any(|name| service_account.matches_user_or_group(name.as_text()))
        })
    }
}

/// Collects the SCC grants in the bundle of `sidecar` and in its rendered manifests.
pub fn collect_scc_grants<'a>(sidecar: &PackagedSidecar<'a>, contents: &'a BundleContents) -> SccGrants<'a> {
    let bundle_objects = sidecar.bundle.iter_objects().map(|(_, object)| object);
    SccGrants::new(sidecar.bundle.get_csv(), contents.objects.iter().chain(bundle_objects))
}
