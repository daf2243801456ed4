//! Limits the lifetime of applied objects to the installation: sets the prune flags, the record and the cluster owner.

use serde_json::{Value, json};

use super::dropped;
use crate::{
    error::{ErrorLocation, InputError},
    flags::ApplyFlags,
    manifest::directives::Lifetime,
    object::{Json, RBAC_GROUP, kinds::Resource},
    package::{
        arguments::parse_user_arguments,
        builder::BundleBuilder,
        bundle,
        bundle::{Bundle, mounts, sources::is_workload},
        findings::{FindingId, Findings, REPACKAGE_FIX},
        kind_hint::KindHint,
        packaged_sidecar,
        packaged_sidecar::{
            ADMISSION_POLICY_ANNOTATION, BundleContents, KINDS_ANNOTATION, PackagedSidecar, PreviousRelease,
            get_foreign_namespace,
        },
        rbac::{kinds::KindResolver, rules},
        upgrade,
    },
    settings::identity::{format_record_name, trim_from_first_version, trim_trailing_version},
};

/// Returns each manifest reduced to its `apiVersion`, `kind`, name, namespace and annotations.
fn build_object_headers(builder: &BundleBuilder<'_>) -> Vec<Value> {
    let build_header = |object: &Value| {
        json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata":
            {"name": object.get_name(), "namespace": get_foreign_namespace(object.get_namespace()), "annotations": object.get_metadata("annotations")}})
    };
    builder.iter_objects().map(build_header).collect()
}

/// Returns the flags of the sidecar in `release`, or `None` if there is no sidecar or its flags are invalid.
fn parse_release_flags(release: &Bundle) -> Option<ApplyFlags> {
    let deployer = bundle::get_deployments(release.get_csv())
        .iter()
        .find(|deployment| mounts::find_sidecar(deployment).is_some())?;
    Some(packaged_sidecar::parse_sidecar_flags(deployer).ok()?.apply)
}

pub fn add_prune_flags(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    for hint in &builder.options.kind_hints {
        store_kind_hint(builder, hint);
    }
    let Some(previous) = &builder.options.previous_bundle else { return Ok(()) };
    let previous_objects = PreviousRelease::from_bundle(previous).with_location("--previous")?.objects;
    let mut entries = dropped::build_inventory(&previous_objects);
    // Inherit the previous release's prune flags, because an upgrade can skip releases.
    if let Some(flags) = parse_release_flags(previous) {
        entries.extend(flags.prune_kind);
        entries.extend(flags.prune_object);
    }
    let stored_hints =
        previous.iter_objects().flat_map(|(_, object)| packaged_sidecar::iter_option_values(object, KINDS_ANNOTATION));
    let hints =
        stored_hints.chain(builder.iter_option_values(KINDS_ANNOTATION)).filter_map(|hint| hint.parse().ok()).collect();
    let objects = previous.iter_objects().map(|(_, object)| object).chain(&previous_objects).collect();
    let resolver = KindResolver { hints, objects, csv: previous.get_csv() };
    for entry in entries.difference(&dropped::build_inventory(&build_object_headers(builder))) {
        // Store a kind hint for a custom kind, because this release may also remove the kind's CRD.
        let resource = resolver.resolve_qualified_kind(&entry.kind)?;
        if Resource::find_builtin_by_name(&entry.kind).is_none() {
            store_kind_hint(builder, &KindHint::from_resource(&resource));
        }
        let flag = dropped::get_prune_flag(entry);
        builder.notes.push(format!("added --{flag} {entry}: it is in a previous release, but not in this release"));
        builder.arguments.add_flag(flag, entry);
    }
    Ok(())
}

fn store_kind_hint(builder: &mut BundleBuilder<'_>, hint: &KindHint) {
    let hints = builder.stored_options.entry(KINDS_ANNOTATION).or_default();
    hints.retain(|stored_hint| stored_hint.split('=').next() != Some(&hint.format_qualified_kind()));
    hints.insert(hint.to_string());
}

fn find_object_requiring_cluster_owner(objects: &[Value]) -> Option<&Value> {
    objects.iter().find(|object| dropped::get_lifetime(object) == Lifetime::ClusterOwner)
}

/// Sets `--record` and `--cluster-owner`. An existing installation must still find both objects under their old names.
pub fn set_record_and_cluster_owner_names(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let previous = builder.options.previous_bundle.as_ref().and_then(parse_release_flags);
    let has_sibling =
        bundle::get_deployments(&builder.csv).iter().any(|deployment| mounts::find_sidecar(deployment).is_some());
    let installation_name = if has_sibling {
        trim_trailing_version(builder.get_deployer_name()).to_owned()
    } else {
        builder.get_package_name()
    };
    let names = DefaultNames {
        current: format_record_name(&installation_name),
        format_2: format_record_name(trim_from_first_version(&installation_name)),
    };
    let (record, previous_record) = previous
        .as_ref()
        .map_or_default(|flags| (flags.record.clone().or(Some(names.format_2.clone())), flags.previous_record.clone()));
    names.set_flags(builder, "record", record.or(Some(names.current.clone())), previous_record)?;

    let requires_cluster_owner = find_object_requiring_cluster_owner(&build_object_headers(builder)).is_some()
        || builder.arguments.get_last_value("prune-object").is_some()
        || builder.iter_option_values(ADMISSION_POLICY_ANNOTATION).next().is_some();
    // Inherit the previous release's cluster owner. Otherwise OLM deletes that ClusterRole during the upgrade, and the
    // garbage collector deletes its dependents.
    let (owner, previous_owner) = previous.map_or_default(|flags| (flags.cluster_owner, flags.previous_cluster_owner));
    names.set_flags(
        builder,
        "cluster-owner",
        owner.or(requires_cluster_owner.then(|| names.current.clone())),
        previous_owner,
    )?;
    for flag in ["cluster-owner", "previous-cluster-owner"] {
        let Some(name) = builder.arguments.get_last_value(flag) else { continue };
        if builder.output.find_object("ClusterRole", &name).is_none() {
            builder.output.upsert_object(
                json!({"apiVersion": format!("{RBAC_GROUP}/v1"), "kind": "ClusterRole", "metadata": {"name": name}, "rules": []}),
            )?;
            builder.notes.push(format!(
                "added the empty ClusterRole {name}: it owns cluster RBAC, SCCs, webhooks and policies, so an uninstall deletes them"
            ));
        }
    }
    Ok(())
}

/// The default name of the record and of the cluster owner.
struct DefaultNames {
    current: String,
    /// The legacy name, which two packages can share: the package name is truncated at its first version-like segment.
    format_2: String,
}

impl DefaultNames {
    /// Sets `--FLAG` and `--previous-FLAG` to `name` and `previous_name`, unless the input or the user sets them.
    fn set_flags(
        &self,
        builder: &mut BundleBuilder<'_>,
        flag: &str,
        name: Option<String>,
        previous_name: Option<String>,
    ) -> Result<(), InputError> {
        if parse_user_arguments(&builder.options.run_flags)?.get_last_value(flag).is_some() {
            return Ok(());
        }
        let previous_flag = format!("previous-{flag}");
        let Some(mut name) = builder.arguments.get_last_value(flag).or(name) else { return Ok(()) };
        let mut previous_name = builder.arguments.get_last_value(&previous_flag).or(previous_name);
        // The sidecar selects its cluster owner together with its record.
        let is_selectable = flag == "record" || builder.arguments.get_last_value("previous-record").is_some();
        if name == self.format_2 && name != self.current && is_selectable {
            builder.notes.push(format!(
                "set --{flag} {}: an existing installation continues to use {name}, unless another package uses that name too",
                self.current
            ));
            previous_name = Some(std::mem::replace(&mut name, self.current.clone()));
        }
        builder.arguments.add_flag(flag, name);
        if is_selectable && let Some(previous_name) = previous_name {
            builder.arguments.add_flag(&previous_flag, previous_name);
        }
        Ok(())
    }
}

pub fn check_ownership(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let bundle = sidecar.bundle;
    let service_account = sidecar.get_service_account();
    let flags = &sidecar.flags.apply;
    for name in flags.cluster_owner.iter().chain(&flags.previous_cluster_owner) {
        if bundle.find_object("ClusterRole", name).is_none() {
            let message = format!("the sidecar has the cluster owner {name}, but the bundle has no such ClusterRole");
            findings.add_finding(FindingId::ClusterOwner, &bundle.csv_file, message, REPACKAGE_FIX);
        }
    }
    match (&flags.cluster_owner, find_object_requiring_cluster_owner(&contents.objects)) {
        (None, Some(object)) => {
            let message = format!(
                "{} would be orphaned by an uninstall: the sidecar has no --cluster-owner",
                upgrade::get_display_id(object)
            );
            findings.add_finding(FindingId::ClusterOwner, &bundle.csv_file, message, REPACKAGE_FIX);
        }
        (None, None) if sidecar.iter_option_values(ADMISSION_POLICY_ANNOTATION).next().is_some() => {
            let message = "the sidecar's admission policies would be orphaned by an uninstall: the sidecar has no --cluster-owner";
            findings.add_finding(FindingId::ClusterOwner, &bundle.csv_file, message, REPACKAGE_FIX);
        }
        _ => {}
    }
    let is_applied = |object: &Value| {
        (object.get_kind(), object.get_name()) == ("ServiceAccount", service_account)
            && get_foreign_namespace(object.get_namespace()).is_none()
    };
    let reason = match service_account {
        "default" => "its ServiceAccount is default",
        _ if contents.objects.iter().any(is_applied) => "its ServiceAccount is in the manifests",
        _ if rules::iter_service_account_entries(bundle.get_csv(), service_account).next().is_none() => {
            "the CSV's permissions do not list its ServiceAccount"
        }
        _ => return,
    };
    findings.notes.push(format!(
        "the Deployment is the only owner of the objects, so deleting or renaming it deletes them: {reason}"
    ));
}

pub fn check_upgrade(
    sidecar: &PackagedSidecar<'_>,
    contents: &BundleContents,
    previous: &PreviousRelease<'_>,
    findings: &mut Findings,
) {
    let flags = &sidecar.flags.apply;
    let file = &sidecar.bundle.csv_file;
    if let Some(previous_flags) = parse_release_flags(previous.bundle) {
        let fix = "package with --previous, and without that flag after --";
        let owner_names = [flags.cluster_owner.as_ref(), flags.previous_cluster_owner.as_ref()];
        let record_names = [flags.record.as_ref(), flags.previous_record.as_ref()];
        for name in previous_flags.cluster_owner.iter().chain(&previous_flags.previous_cluster_owner) {
            if !owner_names.contains(&Some(name)) {
                let message = format!(
                    "the previous release has the cluster owner {name}; without it, the upgrade deletes its dependents"
                );
                findings.add_finding(FindingId::ClusterOwner, file, message, fix);
            }
        }
        for name in previous_flags.record.iter().chain(&previous_flags.previous_record) {
            if !record_names.contains(&Some(name)) {
                let message = format!("the previous release has the record {name}, which this release would not read");
                findings.add_finding(FindingId::Record, file, message, fix);
            }
        }
    }
    let mut prunable_entries = dropped::build_inventory(&contents.objects);
    prunable_entries.extend(flags.prune_kind.iter().chain(&flags.prune_object).cloned());
    for object in upgrade::find_removed_objects(&previous.objects, &contents.objects) {
        let is_retained = dropped::get_lifetime(object) == Lifetime::Retained;
        let is_pruned = !is_retained
            && flags.prune
            && dropped::build_inventory(std::slice::from_ref(object)).is_subset(&prunable_entries);
        let is_relocated_copy = |current: &Value| {
            (current.get_kind(), current.get_name()) == (object.get_kind(), object.get_name())
                && get_foreign_namespace(current.get_namespace()).is_none()
        };
        if let Some(namespace) = get_foreign_namespace(object.get_namespace())
            && !is_pruned
            && is_workload(object)
            && contents.objects.iter().any(is_relocated_copy)
        {
            let message = format!(
                "{} {} would run twice: an upgrade orphans the workload in {namespace}, and creates a copy in the deployer's namespace",
                object.get_kind(),
                object.get_name()
            );
            let fix = format!(
                "keep the workload in {namespace}: package with --previous, and with no --from-namespace or namespace in the \
                 kustomization; or have admins delete the old workload, and pass --ignore {}",
                FindingId::RunsTwice
            );
            findings.add_finding(FindingId::RunsTwice, sidecar.config_map.0, message, fix);
            continue;
        }
        let outcome = match dropped::get_lifetime(object) {
            _ if sidecar.bundle.find_object(object.get_kind(), object.get_name()).is_some() => {
                "OLM now manages it as a bundle object"
            }
            Lifetime::Retained => "it is retained on the cluster until an admin deletes it",
            _ if is_pruned => "it will be pruned once nothing uses it",
            _ => "it is not pruned; package with --previous to prune it",
        };
        findings.notes.push(format!("dropped {}: {outcome}", upgrade::get_display_id(object)));
    }
}
