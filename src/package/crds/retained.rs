//! Upgrades from a release whose CRDs have no keep annotation.
//!
//! OLM v1 deletes a CRD that an upgrade drops, unless the live CRD has the annotation. Every installation must
//! therefore upgrade to a release that annotates the CRD before it upgrades to a release that omits the CRD.

use std::collections::{BTreeMap, BTreeSet};

use semver::Version;
use serde_json::Value;

use super::KEEP_ANNOTATION;
use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId},
    package::{
        builder::BundleBuilder,
        bundle::Bundle,
        crds,
        findings::{FindingId, Findings},
        upgrade::graph,
    },
    render::variables::DeclaredVariables,
};

/// CSV annotation: the CRDs that are in this bundle only to receive the keep annotation, comma-separated.
const RETAINED_CRDS_ANNOTATION: &str = "toleration-propagator/retained-crds";

/// CSV annotation: `NAME=VERSION` for each CRD that was shipped without the keep annotation before `VERSION`,
/// separated by commas. Every later release inherits this annotation.
const ANNOTATED_SINCE_ANNOTATION: &str = "toleration-propagator/crds-annotated-since";

pub fn is_retained(csv: &Value, crd_name: &str) -> bool {
    csv.get_annotation(RETAINED_CRDS_ANNOTATION).is_some_and(|list| list.split(',').any(|name| name == crd_name))
}

/// Merges [`ANNOTATED_SINCE_ANNOTATION`] of `csv` and of `previous`, using the higher version for each CRD.
fn get_annotated_since(csv: &Value, previous: Option<&Bundle>) -> BTreeMap<String, Version> {
    let mut versions = BTreeMap::new();
    for csv in [Some(csv), previous.map(Bundle::get_csv)].into_iter().flatten() {
        for entry in csv.get_annotation(ANNOTATED_SINCE_ANNOTATION).unwrap_or_default().split(',') {
            if let Some((name, version)) = entry.split_once('=')
                && let Ok(version) = Version::parse(version)
                && versions.get(name).is_none_or(|stored_version| *stored_version < version)
            {
                versions.insert(name.to_owned(), version);
            }
        }
    }
    versions
}

/// Removes the CRDs that a previous `package` run retained, except `keep_crd_names`, so that they are not treated as
/// input. Returns the removed CRDs that this release must also retain.
pub fn extract_retained_crds(
    builder: &mut BundleBuilder<'_>,
    keep_crd_names: &BTreeSet<String>,
) -> Result<Vec<Value>, InputError> {
    let mut retained = Vec::new();
    for (_, crd) in crds::iter_bundle_crds(&builder.output) {
        if is_retained(&builder.csv, crd.get_name()) && !keep_crd_names.contains(crd.get_name()) {
            retained.push(crd.clone());
        }
    }
    for crd in &retained {
        crds::remove_crd_from_bundle(builder, &ObjectId::from_object(crd))?;
    }
    if let Some(previous) = &builder.options.previous_bundle
        && previous.get_csv().get_name() != builder.csv.get_name()
    {
        let is_annotated =
            |crd: &mut Value| crds::find_crd(previous, crd.get_name()).is_some_and(crds::has_keep_annotation);
        for crd in retained.extract_if(.., is_annotated) {
            builder.notes.push(format!("stopped retaining the CRD {}: --previous annotated it", crd.get_name()));
        }
    }
    Ok(retained)
}

/// Adds `candidates` and the unannotated CRDs of `--previous` to the bundle, unless already present. Updates
/// [`ANNOTATED_SINCE_ANNOTATION`] and [`RETAINED_CRDS_ANNOTATION`].
pub fn retain_crds(builder: &mut BundleBuilder<'_>, mut candidates: Vec<Value>) -> Result<(), InputError> {
    let previous = builder.options.previous_bundle.as_ref();
    let mut annotated_since = get_annotated_since(&builder.csv, previous);
    for (_, crd) in previous.into_iter().flat_map(crds::iter_bundle_crds) {
        if crds::has_keep_annotation(crd) {
            continue;
        }
        let Some(version) = graph::parse_csv_version(&builder.csv) else {
            reject!(
                "the CSV's spec.version {} is not a semantic version; pass --version",
                builder.csv["spec"]["version"]
            );
        };
        annotated_since.insert(crd.get_name().to_owned(), version);
        candidates.push(crd.clone());
    }

    let declared_variables = builder.get_declared_variables()?;
    let mut retained_names = BTreeSet::new();
    for candidate in candidates {
        let name = candidate.get_name().to_owned();
        if crds::find_crd(&builder.output, &name).is_some() {
            continue;
        }
        let crd = match builder
            .iter_objects()
            .find(|object| ObjectId::from_object(object).is_crd() && object.get_name() == name)
        {
            Some(manifest) => copy_without_variables(manifest, &declared_variables)?,
            None => candidate,
        };
        builder.output.upsert_object(crd)?;
        builder.notes.push(format!(
            "retained the CRD {name} in the bundle for this release, which later releases must not skip: \
             the previous release has no {KEEP_ANNOTATION}: keep on it, so OLM v1 would delete its custom resources"
        ));
        retained_names.insert(name);
    }
    let entries: Vec<String> = annotated_since.iter().map(|(name, version)| format!("{name}={version}")).collect();
    set_list_annotation(&mut builder.csv, ANNOTATED_SINCE_ANNOTATION, &entries);
    set_list_annotation(&mut builder.csv, RETAINED_CRDS_ANNOTATION, &Vec::from_iter(retained_names));
    for (message, fix) in find_unsafe_skips(&builder.output, &builder.csv, &annotated_since) {
        builder.notes.push(format!("warning: {message}; {fix}"));
    }
    Ok(())
}

fn set_list_annotation(csv: &mut Value, key: &str, items: &[String]) {
    if items.is_empty() {
        csv.remove_path(&["metadata", "annotations", key]);
    } else {
        csv.set_annotation(key, &items.join(","));
    }
}

/// Builds the bundle's copy of a CRD that the sidecar also applies. The copy omits every field whose value would differ
/// from the sidecar's value, because OLM v1 and the sidecar would overwrite that field in a loop.
fn copy_without_variables(manifest: &Value, declared_variables: &DeclaredVariables) -> Result<Value, InputError> {
    let mut crd = manifest.clone();
    for path in [&["status"][..], &["metadata", "creationTimestamp"], &["spec", "conversion"]] {
        crd.remove_path(path);
    }
    for field in ["annotations", "labels"] {
        if let Some(entries) = crd.get_path_mut(&["metadata", field]).and_then(Value::as_object_mut) {
            entries.retain(|_, value| !crds::has_variable(value, declared_variables));
        }
    }
    if crds::has_variable(&crd, declared_variables) {
        reject!(
            "the CRD {} must remain in the bundle for this release to receive {KEEP_ANNOTATION}: keep, but it has a variable \
             outside spec.conversion, labels and annotations; add that variable in a later release",
            crd.get_name()
        );
    }
    Ok(crd)
}

/// Returns a message and a fix for each edge in `csv` that bypasses the annotation of a CRD that `bundle` omits.
fn find_unsafe_skips(
    bundle: &Bundle,
    csv: &Value,
    annotated_since: &BTreeMap<String, Version>,
) -> Vec<(String, String)> {
    let mut omitted_by_version: BTreeMap<&Version, Vec<&str>> = BTreeMap::new();
    for (name, version) in annotated_since {
        if crds::find_crd(bundle, name).is_none() {
            omitted_by_version.entry(version).or_default().push(name);
        }
    }
    let Some(latest_version) = omitted_by_version.keys().next_back() else { return Vec::new() };
    let fix = format!("restrict replaces and olm.skipRange to >={latest_version}, and skips to >{latest_version}");
    let mut skips = Vec::new();
    for (version, names) in &omitted_by_version {
        let (noun, deleted_objects) = match names.len() {
            1 => ("CRD", "that CRD and its"),
            _ => ("CRDs", "those CRDs and their"),
        };
        for edge in graph::find_edges_skipping(csv, version) {
            let message = format!(
                "{edge} lets an upgrade skip {version}, which added {KEEP_ANNOTATION}: keep to the {noun} {}, \
                 so OLM v1 would delete {deleted_objects} custom resources",
                names.join(", ")
            );
            skips.push((message, fix.clone()));
        }
    }
    skips
}

pub fn check_upgrade(bundle: &Bundle, previous: Option<&Bundle>, findings: &mut Findings) {
    for (_, crd) in previous.into_iter().flat_map(crds::iter_bundle_crds) {
        if !crds::has_keep_annotation(crd) && crds::find_crd(bundle, crd.get_name()).is_none() {
            let message = format!(
                "the previous release has the CRD {} without {KEEP_ANNOTATION}: keep, and this bundle omits it, \
                 so OLM v1 would delete it and its custom resources",
                crd.get_name()
            );
            let fix = "package with --previous, which retains it for one release";
            findings.add_finding(FindingId::CrdDeleted, &bundle.csv_file, message, fix);
        }
    }
    for (message, fix) in find_unsafe_skips(bundle, bundle.get_csv(), &get_annotated_since(bundle.get_csv(), previous))
    {
        findings.add_finding(FindingId::UnsafeSkip, &bundle.csv_file, message, fix);
    }
}
