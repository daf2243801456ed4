//! Moves CRDs from the manifests into the bundle, so that OLM installs them first and validates their upgrades.

pub mod platform;
pub mod retained;

use serde_json::{Value, json};

use super::{
    builder::BundleBuilder,
    bundle::{Bundle, MANIFESTS_DIRECTORY, crd::CrdSpec, sources},
    findings::{FindingId, Findings, REPACKAGE_FIX},
    packaged_sidecar::{BundleContents, PackagedSidecar},
};
use crate::{
    error::InputError,
    manifest::Manifest,
    object::{Json, ObjectId},
    render::variables::DeclaredVariables,
};

pub const OWNED_CRDS_PATH: [&str; 3] = ["spec", "customresourcedefinitions", "owned"];

/// With the value `keep`, OLM v1's default applier (Helm) neither owns nor deletes the object.
pub const KEEP_ANNOTATION: &str = "helm.sh/resource-policy";

/// Selects the CRDs that the bundle includes, lists them as `owned` in the CSV, and adds [`KEEP_ANNOTATION`] to each.
pub fn package_crds(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let keep_crd_names = platform::store_retained_names(builder)?;
    let retained = retained::extract_retained_crds(builder, &keep_crd_names)?;
    let omitted_names = platform::omit_crds(builder, &keep_crd_names)?;
    move_crds_into_bundle(builder)?;
    // Every `package` run adds the retained CRDs again, so their `owned` entries must be last for a stable order.
    add_owned_entries(builder)?;
    retained::retain_crds(builder, retained)?;
    platform::report_omitted_crds(builder, &omitted_names);
    add_owned_entries(builder)?;
    add_keep_annotations(builder)
}

pub fn has_keep_annotation(crd: &Value) -> bool {
    crd.get_annotation(KEEP_ANNOTATION) == Some("keep")
}

fn add_keep_annotations(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let unannotated_crds: Vec<Value> = iter_bundle_crds(&builder.output)
        .filter(|(_, crd)| !has_keep_annotation(crd))
        .map(|(_, crd)| crd.clone())
        .collect();
    if !unannotated_crds.is_empty() {
        builder.notes.push(format!(
            "added {KEEP_ANNOTATION}: keep to {} CRDs, so that an uninstall does not delete custom resources",
            unannotated_crds.len()
        ));
    }
    for mut crd in unannotated_crds {
        crd.set_annotation(KEEP_ANNOTATION, "keep");
        builder.output.upsert_object(crd)?;
    }
    Ok(())
}

pub fn has_variable(value: &Value, declared_variables: &DeclaredVariables) -> bool {
    sources::collect_variable_names([value]).iter().any(|name| declared_variables.contains(name))
}

/// A CRD with a variable, such as the namespace of a conversion webhook, remains in the manifests because OLM does not
/// substitute variables. OLM and the sidecar must not both write a CRD: every upgrade would break the conversion
/// webhook until the sidecar reapplied the CRD.
fn should_move_into_bundle(manifest: &Manifest, declared_variables: &DeclaredVariables) -> bool {
    ObjectId::from_object(&manifest.object).is_crd()
        && (manifest.directives.is_verbatim || !has_variable(&manifest.object, declared_variables))
}

fn move_crds_into_bundle(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let declared_variables = builder.get_declared_variables()?;
    let moved_crds = builder.extract_objects(|manifest| should_move_into_bundle(manifest, &declared_variables));
    if !moved_crds.is_empty() {
        builder.notes.push(format!("moved {} CRDs into the bundle", moved_crds.len()));
    }
    for mut crd in moved_crds {
        crd.remove_path(&["status"]);
        crd.remove_path(&["metadata", "creationTimestamp"]);
        if let Some(entries) = builder.csv.get_path_mut(&OWNED_CRDS_PATH).and_then(Value::as_array_mut) {
            entries.retain(|entry| entry["name"] != crd.get_name() || matches_crd(entry, &crd));
        }
        builder.output.upsert_object(crd)?;
    }
    let sidecar_crd_ids: Vec<ObjectId> =
        builder.iter_objects().map(ObjectId::from_object).filter(ObjectId::is_crd).collect();
    for id in sidecar_crd_ids {
        remove_crd_from_bundle(builder, &id)?;
        builder.notes.push(format!(
            "the sidecar applies the CRD {}: OLM cannot substitute its namespace or other variables",
            id.name
        ));
    }
    Ok(())
}

/// Removes the CRD `id` and its `owned` entries.
pub fn remove_crd_from_bundle(builder: &mut BundleBuilder<'_>, id: &ObjectId) -> Result<(), InputError> {
    if let Some(entries) = builder.csv.get_path_mut(&OWNED_CRDS_PATH).and_then(Value::as_array_mut) {
        entries.retain(|entry| entry["name"] != id.name);
    }
    builder.output.remove_object(id)
}

fn add_owned_entries(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    for (_, crd) in find_unowned_crds(&builder.output, &builder.csv) {
        for entry in build_owned_entries(crd)? {
            builder.csv.push_item(&OWNED_CRDS_PATH, entry);
        }
    }
    Ok(())
}

pub fn find_crd<'a>(bundle: &'a Bundle, name: &str) -> Option<&'a Value> {
    bundle.find_object("CustomResourceDefinition", name).map(|(_, crd)| crd)
}

pub fn iter_bundle_crds(bundle: &Bundle) -> impl Iterator<Item = (&str, &Value)> {
    bundle.iter_objects().filter(|(_, object)| ObjectId::from_object(object).is_crd())
}

/// Whether the `owned` entry names a served version of `crd`. False if `crd` is malformed.
fn matches_crd(entry: &Value, crd: &Value) -> bool {
    if entry["name"] != crd.get_name() {
        return false;
    }
    let Ok(spec) = CrdSpec::from_crd(crd) else { return false };
    let mut versions = spec.iter_served_versions().map(|version| &version.name).chain(&spec.version);
    entry["kind"] == spec.names.kind && versions.any(|version| entry["version"] == *version)
}

fn find_unowned_crds<'a>(bundle: &'a Bundle, csv: &Value) -> Vec<(&'a str, &'a Value)> {
    iter_bundle_crds(bundle)
        .filter(|(_, crd)| !csv.get_path(&OWNED_CRDS_PATH).as_items().iter().any(|entry| matches_crd(entry, crd)))
        .collect()
}

fn build_owned_entries(crd: &Value) -> Result<Vec<Value>, InputError> {
    let spec = CrdSpec::from_crd(crd)?;
    let kind = &spec.names.kind;
    let entries = spec.iter_served_versions().map(|version| {
        let description = version.get_schema()["description"].as_str().unwrap_or(kind);
        json!({"name": crd.get_name(), "version": version.name, "kind": kind, "displayName": kind, "description": description})
    });
    Ok(entries.collect())
}

pub fn check_keep_annotations(bundle: &Bundle, findings: &mut Findings) {
    for (file, crd) in iter_bundle_crds(bundle).filter(|(_, crd)| !has_keep_annotation(crd)) {
        let message = format!(
            "the CRD {} has no {KEEP_ANNOTATION}: keep, so an uninstall under OLM v1 deletes its custom resources",
            crd.get_name()
        );
        findings.add_finding(FindingId::CrdNotRetained, file, message, REPACKAGE_FIX);
    }
}

pub fn check_owned_entries(bundle: &Bundle, findings: &mut Findings) {
    for (file, crd) in find_unowned_crds(bundle, bundle.get_csv()) {
        if let Err(error) = CrdSpec::from_crd(crd) {
            findings.add_finding(FindingId::CrdNotOwned, file, error, "correct the CRD, and run package again");
            continue;
        }
        findings.add_finding(
            FindingId::CrdNotOwned,
            file,
            format!("the CRD {} is not listed in the CSV's spec.customresourcedefinitions.owned", crd.get_name()),
            REPACKAGE_FIX,
        );
    }
    for entry in bundle.get_csv().get_path(&OWNED_CRDS_PATH).as_items() {
        if !iter_bundle_crds(bundle).any(|(_, crd)| matches_crd(entry, crd)) {
            let [name, version, kind] = ["name", "version", "kind"].map(|field| entry[field].as_text());
            let message =
                format!("the CSV owns {kind} {version} of {name}, which no CRD in {MANIFESTS_DIRECTORY} serves");
            findings.add_finding(FindingId::CrdMissing, &bundle.csv_file, message, "add the CRD, or remove the entry");
        }
    }
}

pub fn check_manifest_crds(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let renderer = &contents.renderer;
    for manifest in
        contents.manifests.iter().filter(|manifest| should_move_into_bundle(manifest, &renderer.declared_variables))
    {
        let message =
            format!("the CRD {} is in the sidecar's manifests, so OLM does not manage it", manifest.object.get_name());
        findings.add_finding(FindingId::CrdInManifests, sidecar.config_map.0, message, REPACKAGE_FIX);
    }
}
