//! The sidecar's RBAC: which permissions a bundle requires, which are missing, and the rules that grant them.

pub mod kinds;
pub mod required;
pub mod rules;
pub mod subject;

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::{Value, json};

use self::required::RbacScope;
use super::{
    builder::BundleBuilder,
    findings::{FindingId, Findings, REPACKAGE_FIX},
    packaged_sidecar::{BundleContents, PackagedSidecar},
    rbac::subject::ServiceAccountRef,
};
use crate::{
    error::InputError,
    object::{Json, RBAC_GROUP, pod, rbac::parse_rules},
};

fn supports_all_namespaces(csv: &Value) -> bool {
    csv["spec"]["installModes"]
        .as_items()
        .iter()
        .any(|mode| mode["type"] == "AllNamespaces" && mode["supported"] == true)
}

/// In AllNamespaces mode OLM makes `permissions` cluster-wide. A Role in the bundle remains namespaced, so this step
/// sets `--bundle-role` for a CSV that supports AllNamespaces.
#[allow(clippy::unnecessary_wraps, reason = "the signature must match PackagingStep")]
pub fn set_bundle_role(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    if supports_all_namespaces(&builder.csv) && builder.arguments.get_last_value("bundle-role").is_none() {
        builder.arguments.add_flag("bundle-role", builder.arguments.get_last_value("record").unwrap_or_default());
    }
    Ok(())
}

pub fn find_missing_rules(
    sidecar: &PackagedSidecar<'_>,
    contents: &BundleContents,
) -> Result<Vec<(RbacScope, PolicyRule)>, InputError> {
    let bundle = sidecar.bundle;
    let service_account = ServiceAccountRef { namespace: None, name: sidecar.get_service_account() };
    let is_bound = |name: &&str| {
        bundle.find_object("RoleBinding", name).is_some_and(|(_, binding)| {
            binding["roleRef"]["name"] == *name
                && binding["subjects"].as_items().iter().any(|subject| service_account.is_subject(subject, binding))
        })
    };
    let role =
        sidecar.flags.apply.bundle_role.as_deref().filter(is_bound).and_then(|name| bundle.find_object("Role", name));
    let rule_sources = rules::iter_service_account_entries(bundle.get_csv(), service_account.name)
        .chain(role.map(|(_, role)| (RbacScope::Namespace, role)));
    let granted_rules: Vec<_> =
        rule_sources.flat_map(|(scope, source)| parse_rules(source).map(move |rule| (scope, rule))).collect();
    Ok(rules::compute_missing_rules(&granted_rules, &required::compute_required_permissions(sidecar, contents)?))
}

fn format_rule_location(scope: RbacScope, role: Option<&str>) -> String {
    match (scope, role) {
        (RbacScope::Namespace, Some(name)) => format!("the Role {name}"),
        _ => scope.get_csv_field_name().to_owned(),
    }
}

pub fn grant_permissions(
    builder: &mut BundleBuilder<'_>,
    rules: Vec<(RbacScope, PolicyRule)>,
) -> Result<(), InputError> {
    let service_account = pod::get_service_account(&builder.pod_spec).unwrap_or("default").to_owned();
    let role_name = builder.arguments.get_last_value("bundle-role");
    let build_object =
        |kind: &str| json!({"apiVersion": format!("{RBAC_GROUP}/v1"), "kind": kind, "metadata": {"name": role_name}});
    let mut role = role_name.as_ref().map(|name| match builder.output.find_object("Role", name) {
        Some((_, existing_role)) => existing_role.clone(),
        None => build_object("Role"),
    });
    for (scope, rule) in rules {
        let location = format_rule_location(scope, role_name.as_deref());
        builder.notes.push(format!("added to {location}: {}", rules::format_rule(&rule)));
        match &mut role {
            Some(role) if scope == RbacScope::Namespace => role.push_item(&["rules"], rules::serialize_rule(&rule)),
            _ => rules::add_rules(&mut builder.csv, &service_account, scope, [rules::serialize_rule(&rule)]),
        }
    }
    if let Some(role) = role {
        let mut binding = build_object("RoleBinding");
        binding.set_path(&["roleRef"], json!({"apiGroup": RBAC_GROUP, "kind": "Role", "name": role_name}));
        binding.set_path(&["subjects"], json!([{"kind": "ServiceAccount", "name": service_account}]));
        builder.output.upsert_object(role)?;
        builder.output.upsert_object(binding)?;
        // OLM creates only the ServiceAccounts that are listed in the CSV's permissions.
        if rules::iter_service_account_entries(&builder.csv, &service_account).next().is_none() {
            rules::add_rules(&mut builder.csv, &service_account, RbacScope::Namespace, []);
        }
    }
    if builder.get_previous_sidecar().is_object() {
        let hint = "package the original bundle to include only the required rules";
        builder.notes.push(format!("retained the RBAC rules of the previous package run; {hint}"));
    }
    Ok(())
}

pub fn check_permissions(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let bundle = sidecar.bundle;
    let role = sidecar.flags.apply.bundle_role.as_deref();
    match find_missing_rules(sidecar, contents) {
        Ok(rules) => {
            for (scope, rule) in rules {
                let message = format!(
                    "missing RBAC: ServiceAccount {} requires {}",
                    sidecar.get_service_account(),
                    rules::format_rule(&rule)
                );
                findings.add_finding(
                    FindingId::Rbac,
                    &bundle.csv_file,
                    message,
                    format!("add that rule to {}, or {REPACKAGE_FIX}", format_rule_location(scope, role)),
                );
            }
        }
        Err(error) => findings.add_finding(
            FindingId::Rbac,
            sidecar.config_map.0,
            format!("cannot determine the sidecar's required permissions: {error}"),
            REPACKAGE_FIX,
        ),
    }
    if !supports_all_namespaces(bundle.get_csv()) {
        findings.notes.push(
            "AllNamespaces is not among the install modes, and by default OLM v1 supports no other mode".to_owned(),
        );
    } else if role.is_none() {
        let message = "in AllNamespaces mode, OLM makes the sidecar's namespaced permissions cluster-wide";
        findings.add_finding(
            FindingId::ClusterWidePermissions,
            &bundle.csv_file,
            message,
            "run package again, on the unpackaged bundle",
        );
    }
}
