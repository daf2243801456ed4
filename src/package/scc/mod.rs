//! Grants each workload the least privileged OpenShift SecurityContextConstraints (SCC) that admits its pods.

pub mod constraints;
pub mod grants;
pub mod pod_security;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use self::{
    constraints::{admits_pod, find_least_privileged_scc, get_effective_setting, is_host_process},
    grants::{SccGrants, may_grant_scc},
};
use super::{
    builder::BundleBuilder,
    bundle::{Bundle, sources, sources::is_workload},
    findings::{FindingId, Findings, REPACKAGE_FIX},
    packaged_sidecar::{BundleContents, PackagedSidecar, get_foreign_namespace},
    rbac::{rules, subject::ServiceAccountRef},
};
use crate::{
    error::InputError,
    manifest::Manifest,
    object::{Json, ObjectId, RBAC_GROUP, pod, rbac::SCC_ROLE_PREFIX},
    values::ChartSettings,
};

/// The ConfigMap key of the generated RoleBindings and ServiceAccounts.
const SCC_MANIFEST_KEY: &str = "security-context-constraints.yaml";

fn get_service_account(workload: &Value) -> ServiceAccountRef<'_> {
    ServiceAccountRef {
        namespace: get_foreign_namespace(workload.get_namespace()),
        name: pod::get_service_account(pod::get_spec(workload)).unwrap_or("default"),
    }
}

/// Returns the least privileged SCC that admits the pods of `workload`, unless an SCC in `grants` already admits them.
fn find_missing_scc(workload: &Value, grants: &SccGrants<'_>) -> Option<&'static Value> {
    let template = pod::get_template(workload);
    if !template.is_object() {
        return None;
    }
    let is_admitted = grants.iter_usable_sccs(get_service_account(workload)).any(|scc| admits_pod(scc, template));
    if is_admitted { None } else { find_least_privileged_scc(template) }
}

/// Returns each workload variant that lacks an SCC in any combination of the settings, with that SCC. `objects` pairs
/// each manifest with the object to evaluate.
fn find_missing_sccs<'a>(
    objects: &[(&Manifest, &'a Value)],
    bundle: &Bundle,
    csv: &Value,
    settings: &ChartSettings,
) -> Vec<(&'a Value, &'static Value)> {
    let grant_objects: Vec<_> = objects.iter().filter(|(_, object)| may_grant_scc(object)).collect();
    // Most combinations have the same roles, bindings and SCCs.
    let mut combinations_by_grants: BTreeMap<Vec<bool>, BTreeSet<usize>> = BTreeMap::new();
    for combination in settings.iter_valid_combinations() {
        let presence = grant_objects.iter().map(|(manifest, _)| manifest.is_in_combination(combination)).collect();
        combinations_by_grants.entry(presence).or_default().insert(combination);
    }
    let mut missing_sccs: Vec<(&Value, &Value)> = Vec::new();
    for (presence, combinations) in combinations_by_grants {
        let present_objects =
            grant_objects.iter().zip(presence).filter(|(_, is_present)| *is_present).map(|((_, object), _)| *object);
        let grants = SccGrants::new(csv, present_objects.chain(bundle.iter_objects().map(|(_, object)| object)));
        for (manifest, workload) in objects {
            let is_same_workload = |other: &Value| {
                ObjectId::from_object(other) == ObjectId::from_object(workload)
                    && get_service_account(other).name == get_service_account(workload).name
            };
            if manifest.combinations.as_ref().is_none_or(|own| !own.is_disjoint(&combinations))
                && let Some(scc) = find_missing_scc(workload, &grants)
                && !missing_sccs
                    .iter()
                    .any(|(other, other_scc)| std::ptr::eq(*other_scc, scc) && is_same_workload(other))
            {
                missing_sccs.push((workload, scc));
            }
        }
    }
    missing_sccs
}

pub fn grant_sccs(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let objects: Vec<_> = builder.iter_manifests().map(|manifest| (manifest, &manifest.object)).collect();
    let missing_sccs = find_missing_sccs(&objects, &builder.output, &builder.csv, &builder.chart_settings);
    let missing_sccs: Vec<(Value, &Value)> =
        missing_sccs.into_iter().map(|(workload, scc)| (workload.clone(), scc)).collect();
    for (workload, scc) in missing_sccs {
        let service_account = get_service_account(&workload);
        // Never grant an SCC to a shared ServiceAccount: any pod in the namespace can use `default`, and the deployer's
        // pod must not gain privileges.
        let is_shared = service_account.name == "default"
            || (service_account.namespace.is_none()
                && pod::get_service_account(&builder.pod_spec) == Some(service_account.name));
        let service_account = if is_shared {
            create_dedicated_service_account(builder, &workload)?
        } else {
            service_account.name.to_owned()
        };
        let binding = json!({
            "apiVersion": format!("{RBAC_GROUP}/v1"),
            "kind": "RoleBinding",
            "metadata": build_metadata(&workload, &format!("{service_account}-scc-{}", scc.get_name())),
            "roleRef": {"apiGroup": RBAC_GROUP, "kind": "ClusterRole", "name": format!("{SCC_ROLE_PREFIX}{}", scc.get_name())},
            "subjects": [{"kind": "ServiceAccount", "name": service_account, "namespace": workload.get_namespace().unwrap_or("${DEPLOYER_NAMESPACE}")}],
        });
        sources::add_object(&mut builder.manifest_files, SCC_MANIFEST_KEY, binding)?;
        let user_note = if scc["runAsUser"]["type"] == "MustRunAsRange" {
            ", whose pods run with a UID that OpenShift assigns"
        } else {
            ""
        };
        builder.notes.push(format!(
            "granted the SCC {} to the ServiceAccount {service_account}, for {}{user_note}",
            scc.get_name(),
            ObjectId::from_object(&workload)
        ));
    }
    Ok(())
}

#[allow(clippy::unnecessary_wraps, reason = "the signature must match PackagingStep")]
pub fn report_pod_security_levels(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let mut levels = BTreeMap::from([(None, pod_security::compute_level(&builder.pod_spec))]);
    for workload in builder.iter_objects().filter(|object| is_workload(object)) {
        let level = pod_security::compute_level(pod::get_spec(workload));
        let highest_level =
            levels.entry(get_foreign_namespace(workload.get_namespace()).map(str::to_owned)).or_insert(level);
        *highest_level = level.max(*highest_level);
    }
    for (namespace, level) in levels {
        let location = match namespace {
            Some(name) => format!("the namespace {name}"),
            None => "the deployer's namespace".to_owned(),
        };
        builder.notes.push(format!("{location} needs the Pod Security level {level}"));
    }
    Ok(())
}

#[allow(clippy::unnecessary_wraps, reason = "the signature must match PackagingStep")]
pub fn report_selinux_warnings(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let mut warnings = Vec::new();
    for workload in builder.iter_objects() {
        let spec = pod::get_spec(workload);
        let container_names: Vec<&str> = pod::iter_containers(spec)
            .filter(|container| has_confined_host_path_write(spec, container))
            .map(|container| container["name"].as_text())
            .collect();
        if !container_names.is_empty() {
            warnings.push(format!(
                "SELinux may deny writes to a hostPath in {} ({}): not privileged, and no seLinuxOptions",
                ObjectId::from_object(workload),
                container_names.join(", ")
            ));
        }
    }
    builder.notes.extend(warnings);
    Ok(())
}

fn has_confined_host_path_write(spec: &Value, container: &Value) -> bool {
    let is_writable_host_path = |mount: &Value| {
        mount["readOnly"] != true
            && spec["volumes"]
                .find_named_item(mount["name"].as_text())
                .is_some_and(|volume| volume["hostPath"].is_object())
    };
    let is_windows = spec["os"]["name"] == "windows"
        || spec["nodeSelector"]["kubernetes.io/os"] == "windows"
        || is_host_process(spec, container);
    !is_windows
        && container["securityContext"]["privileged"] != true
        && get_effective_setting(spec, container, "seLinuxOptions").is_null()
        && container["volumeMounts"].as_items().iter().any(is_writable_host_path)
}

fn build_metadata(workload: &Value, name: &str) -> Value {
    let mut metadata = json!({"name": name});
    if let Some(namespace) = workload.get_namespace() {
        metadata.set_path(&["namespace"], namespace);
    }
    metadata
}

/// Creates a ServiceAccount for `workload` with the permissions that the input grants to the shared ServiceAccount.
/// Returns the name of the new ServiceAccount.
fn create_dedicated_service_account(builder: &mut BundleBuilder<'_>, workload: &Value) -> Result<String, InputError> {
    let shared = get_service_account(workload);
    let id = ObjectId::from_object(workload);
    let name = format!("{}-{}", id.name, id.kind.to_lowercase());
    let mut service_account = json!({"apiVersion": "v1", "kind": "ServiceAccount"});
    let add_subject = |binding: &mut Value| {
        let subjects = binding["subjects"].as_items();
        if let Some(mut subject) = subjects.iter().find(|subject| shared.is_subject(subject, binding)).cloned() {
            subject.set_path(&["name"], name.as_str());
            if !subjects.contains(&subject) {
                binding.push_item(&["subjects"], subject);
            }
        }
    };
    for object in builder.iter_objects_mut() {
        add_subject(object);
        if object.get_kind() == "ServiceAccount"
            && (get_foreign_namespace(object.get_namespace()), object.get_name()) == (shared.namespace, shared.name)
        {
            service_account = object.clone();
        } else if ObjectId::from_object(object) == id
            && get_service_account(object).name == shared.name
            && let Some(spec) = pod::get_spec_mut(object)
        {
            spec.remove_path(&["serviceAccount"]);
            spec.set_path(&["serviceAccountName"], name.as_str());
        }
    }
    let bundle_role = builder.arguments.get_last_value("bundle-role");
    let bindings: Vec<Value> = builder
        .output
        .iter_objects()
        .map(|(_, object)| object)
        .filter(|object| object["subjects"].is_array() && bundle_role.as_deref() != Some(object.get_name()))
        .cloned()
        .collect();
    for mut binding in bindings {
        add_subject(&mut binding);
        builder.output.upsert_object(binding)?;
    }
    let is_in_csv =
        |csv: &Value| shared.namespace.is_none() && rules::iter_service_account_entries(csv, &name).next().is_some();
    if shared.namespace.is_none() && !is_in_csv(&builder.csv) {
        let entries: Vec<_> = rules::iter_service_account_entries(&builder.csv, shared.name)
            .map(|(scope, entry)| (scope, entry["rules"].as_items().to_vec()))
            .collect();
        for (scope, rules) in entries {
            rules::add_rules(&mut builder.csv, &name, scope, rules);
        }
    }
    // OLM creates the ServiceAccounts that are listed in the CSV's permissions.
    if !is_in_csv(&builder.csv) {
        service_account.set_path(&["metadata"], build_metadata(workload, &name));
        sources::add_object(&mut builder.manifest_files, SCC_MANIFEST_KEY, service_account)?;
    }
    builder.notes.push(format!("assigned the ServiceAccount {name} to {id}, with the permissions of {}", shared.name));
    Ok(name)
}

pub fn check_scc_grants(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let objects: Vec<_> = contents.manifests.iter().zip(&contents.objects).collect();
    for (workload, scc) in
        find_missing_sccs(&objects, sidecar.bundle, sidecar.bundle.get_csv(), &contents.renderer.chart_settings)
    {
        let message = format!(
            "OpenShift would reject the pods of {} {}: they need the SCC {}, which the ServiceAccount {} may not use",
            workload.get_kind(),
            workload.get_name(),
            scc.get_name(),
            get_service_account(workload).name
        );
        findings.add_finding(FindingId::Scc, sidecar.config_map.0, message, REPACKAGE_FIX);
    }
}
