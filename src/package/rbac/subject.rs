//! A ServiceAccount as the subject of a binding or an SCC.

use serde_json::Value;

use crate::{object::Json, package::packaged_sidecar::get_foreign_namespace};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServiceAccountRef<'a> {
    /// `None` for the deployer's namespace.
    pub namespace: Option<&'a str>,
    pub name: &'a str,
}

impl ServiceAccountRef<'_> {
    /// Whether `subject` refers to this ServiceAccount. The subject's namespace defaults to the namespace of `binding`.
    pub fn is_subject(self, subject: &Value, binding: &Value) -> bool {
        let namespace =
            subject["namespace"].as_str().filter(|namespace| !namespace.is_empty()).or(binding.get_namespace());
        subject.get_kind() == "ServiceAccount"
            && subject["name"] == self.name
            && get_foreign_namespace(namespace) == self.namespace
    }

    pub fn matches_user_or_group(self, name: &str) -> bool {
        let matches_namespace = |namespace| get_foreign_namespace(Some(namespace)) == self.namespace;
        match name.split(':').collect::<Vec<_>>()[..] {
            ["system", "authenticated" | "serviceaccounts"] => true,
            ["system", "serviceaccounts", namespace] => matches_namespace(namespace),
            ["system", "serviceaccount", namespace, service_account] => {
                matches_namespace(namespace) && service_account == self.name
            }
            _ => false,
        }
    }
}
