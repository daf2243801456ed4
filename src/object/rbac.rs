//! Evaluates RBAC rules, including those that grant the use of an OpenShift SCC.

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde::Deserialize;
use serde_json::Value;

use super::Json;

pub const SECURITY_API_GROUP: &str = "security.openshift.io";
pub const SCC_RESOURCE: &str = "securitycontextconstraints";
/// The name prefix of the ClusterRole that OpenShift provides for each default SCC.
pub const SCC_ROLE_PREFIX: &str = "system:openshift:scc:";
/// The SCC that every authenticated user may use.
pub const UNIVERSAL_SCC_NAME: &str = "restricted-v2";

/// Parses the `rules` of `source`: a Role, a ClusterRole or a CSV permissions entry. Skips malformed rules.
pub fn parse_rules(source: &Value) -> impl Iterator<Item = PolicyRule> {
    source["rules"].as_items().iter().filter_map(|rule| PolicyRule::deserialize(rule).ok())
}

pub fn iter_strings(list: Option<&Vec<String>>) -> impl Iterator<Item = &str> {
    list.into_iter().flatten().map(String::as_str)
}

/// Whether `rule` allows `verb` on the object `name` or, if `name` is `None`, on every object of `resource`.
pub fn allows_request(rule: &PolicyRule, verb: &str, group: &str, resource: &str, name: Option<&str>) -> bool {
    let matches_value = |list, expected: &str| iter_strings(list).any(|item| item == expected || item == "*");
    let names = rule.resource_names.as_deref().unwrap_or_default();
    matches_value(rule.api_groups.as_ref(), group)
        && matches_value(rule.resources.as_ref(), resource)
        && matches_value(Some(&rule.verbs), verb)
        && (names.is_empty() || names.iter().any(|allowed_name| Some(allowed_name.as_str()) == name))
}

/// Whether `rule` allows the use of the SCC `scc_name` or, if `scc_name` is `None`, of every SCC.
pub fn allows_scc_use(rule: &PolicyRule, scc_name: Option<&str>) -> bool {
    allows_request(rule, "use", SECURITY_API_GROUP, SCC_RESOURCE, scc_name)
}

/// Whether `role_ref` is a ClusterRole that OpenShift provides, and that grants what [`allows_scc_use`] describes.
pub fn is_builtin_scc_role(role_ref: &Value, scc_name: Option<&str>) -> bool {
    let role_name = role_ref["name"].as_text();
    role_ref.get_kind() == "ClusterRole"
        && (role_name == "cluster-admin" || (scc_name.is_some() && role_name.strip_prefix(SCC_ROLE_PREFIX) == scc_name))
}
