//! Formats RBAC rules, and computes the rules that are missing.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::{Value, json};

use super::required::{RbacScope, RequiredPermission};
use crate::{
    object::{Json, rbac::allows_request},
    package::bundle::INSTALL_SPEC_PATH,
};

impl RbacScope {
    pub const ALL: [Self; 2] = [Self::Cluster, Self::Namespace];

    pub fn get_csv_field_name(self) -> &'static str {
        match self {
            Self::Cluster => "clusterPermissions",
            Self::Namespace => "permissions",
        }
    }
}

/// The entries of a CSV's `clusterPermissions` and `permissions` for `service_account`.
pub fn iter_service_account_entries<'a>(
    csv: &'a Value,
    service_account: &str,
) -> impl Iterator<Item = (RbacScope, &'a Value)> {
    iter_permission_entries(csv).filter(move |(_, entry)| entry["serviceAccountName"] == service_account)
}

pub fn iter_permission_entries(csv: &Value) -> impl Iterator<Item = (RbacScope, &Value)> {
    RbacScope::ALL.into_iter().flat_map(|scope| {
        csv.get_path(&INSTALL_SPEC_PATH)[scope.get_csv_field_name()].as_items().iter().map(move |entry| (scope, entry))
    })
}

fn grants_permission(rule: &PolicyRule, permission: &RequiredPermission) -> bool {
    allows_request(rule, permission.verb, &permission.group, &permission.resource, permission.name.as_deref())
}

fn has_broader_permission(
    permission: &RequiredPermission,
    required_permissions: &BTreeSet<RequiredPermission>,
) -> bool {
    let broader = [(RbacScope::Cluster, None), (RbacScope::Cluster, permission.name.clone()), (permission.scope, None)];
    broader
        .into_iter()
        .map(|(scope, name)| RequiredPermission { scope, name, ..permission.clone() })
        .any(|broader| broader != *permission && required_permissions.contains(&broader))
}

/// Returns rules for the `required_permissions` that `granted_rules` do not cover. The returned rules do not overlap.
pub fn compute_missing_rules(
    granted_rules: &[(RbacScope, PolicyRule)],
    required_permissions: &BTreeSet<RequiredPermission>,
) -> Vec<(RbacScope, PolicyRule)> {
    let is_granted = |permission: &RequiredPermission| {
        granted_rules.iter().any(|(scope, rule)| *scope <= permission.scope && grants_permission(rule, permission))
    };
    let mut verbs: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for permission in required_permissions
        .iter()
        .filter(|permission| !has_broader_permission(permission, required_permissions) && !is_granted(permission))
    {
        verbs
            .entry((permission.scope, &permission.group, &permission.resource, permission.name.as_ref()))
            .or_default()
            .push(permission.verb.to_owned());
    }
    let mut names: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for ((scope, group, resource, name), verbs) in verbs {
        names.entry((scope, group, resource, name.is_some(), verbs)).or_default().extend(name.cloned());
    }
    let rules = names.into_iter().map(|((scope, group, resource, is_restricted_by_name, verbs), names)| {
        let rule = PolicyRule {
            api_groups: Some(vec![group.clone()]),
            resources: Some(vec![resource.clone()]),
            resource_names: is_restricted_by_name.then_some(names),
            verbs,
            non_resource_urls: None,
        };
        (scope, rule)
    });
    rules.collect()
}

/// Appends `rules` to the CSV's entry for `service_account`. Creates a missing entry even if `rules` is empty.
pub fn add_rules(csv: &mut Value, service_account: &str, scope: RbacScope, rules: impl IntoIterator<Item = Value>) {
    let Some(entries) = csv.ensure_list(&[&INSTALL_SPEC_PATH[..], &[scope.get_csv_field_name()]].concat()) else {
        return;
    };
    match entries.iter_mut().find(|entry| entry["serviceAccountName"] == service_account) {
        Some(entry) => {
            for rule in rules {
                entry.push_item(&["rules"], rule);
            }
        }
        None => entries.push(json!({"serviceAccountName": service_account, "rules": Value::from_iter(rules)})),
    }
}

/// Serializes `rule` in the conventional field order: `apiGroups`, `resources`, `resourceNames`, `verbs`.
pub fn serialize_rule(rule: &PolicyRule) -> Value {
    let mut value = json!({"apiGroups": rule.api_groups, "resources": rule.resources, "resourceNames": rule.resource_names, "verbs": rule.verbs});
    if rule.resource_names.is_none() {
        value.remove_path(&["resourceNames"]);
    }
    value
}

/// Formats `rule` as a YAML flow mapping that can be pasted into the CSV.
pub fn format_rule(rule: &PolicyRule) -> String {
    let format_list = |values: &Value| {
        values
            .as_items()
            .iter()
            .map(|value| if value == "" { "\"\"" } else { value.as_text() })
            .collect::<Vec<_>>()
            .join(", ")
    };
    let fields: Vec<String> = serialize_rule(rule)
        .iter_fields()
        .map(|(field, values)| format!("{field}: [{}]", format_list(values)))
        .collect();
    format!("{{{}}}", fields.join(", "))
}
