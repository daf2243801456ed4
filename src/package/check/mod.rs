//! Runs every `check` rule on a packaged bundle. This module defines the rules for OLM and for Red Hat's
//! certification. Every other rule is defined in the module of the packaging step that satisfies the rule.

pub mod certified;
mod olm;

use std::{collections::BTreeSet, path::Path};

use super::{
    bundle,
    bundle::{Bundle, files, mounts},
    config_resource, crds,
    crds::{platform, retained},
    findings::{FindingId, Findings, REPACKAGE_FIX},
    images, lint,
    manifests::{duplicate_env, hooks, namespace, secrets, variables},
    packaged_sidecar::{BundleContents, PackagedSidecar, PreviousRelease},
    rbac, scc,
    sidecar::{deployer, targets},
    upgrade,
    upgrade::{graph, lifetime, release},
};
use crate::{
    error::{ErrorLocation, InputError},
    object::keys,
};

type BundleRule = fn(&Bundle, &mut Findings);
type SidecarRule = fn(&PackagedSidecar<'_>, &BundleContents, &mut Findings);

const BUNDLE_RULES: [BundleRule; 5] =
    [olm::check_kinds, olm::check_layout, olm::check_size, crds::check_owned_entries, crds::check_keep_annotations];

const SIDECAR_RULES: &[SidecarRule] = &[
    deployer::check_deployer_conflicts,
    variables::check_variables,
    hooks::check_helm_hooks,
    duplicate_env::check_duplicate_entries,
    namespace::check_namespaces,
    crds::check_manifest_crds,
    platform::check_platform_crds,
    config_resource::rules::check_config_crd,
    secrets::check_shared_secrets,
    scc::check_scc_grants,
    images::check_related_images,
    lifetime::check_ownership,
    targets::check_targets,
    rbac::check_permissions,
];

const CERTIFICATION_RULES: [BundleRule; 6] = [
    certified::check_features,
    certified::check_metadata,
    certified::check_names,
    certified::check_fields,
    certified::check_objects,
    lint::check_whitespace,
];

/// Checks the bundle in `directory`. Findings whose id is in `ignored_ids` are removed, and counted in a note.
pub fn check_directory(
    directory: &Path,
    previous_directory: Option<&Path>,
    certified: bool,
    ignored_ids: &[FindingId],
) -> Result<Findings, InputError> {
    let bundle = files::read_bundle(directory)?;
    let previous = previous_directory.map(files::read_bundle).transpose()?;
    let previous = previous.as_ref().map(PreviousRelease::from_bundle).transpose().with_location("--previous")?;
    let mut findings = check_bundle(&bundle, previous.as_ref(), certified);
    let ignored_count = findings.problems.extract_if(.., |finding| ignored_ids.contains(&finding.id)).count();
    if ignored_count > 0 {
        findings.notes.push(format!("ignored {ignored_count} of the findings because of --ignore"));
    }
    Ok(findings)
}

fn check_bundle(bundle: &Bundle, previous: Option<&PreviousRelease<'_>>, certified: bool) -> Findings {
    let mut findings = Findings::default();
    for rule in BUNDLE_RULES {
        rule(bundle, &mut findings);
    }
    let deployers: Vec<_> = bundle::get_deployments(bundle.get_csv())
        .iter()
        .filter(|entry| mounts::find_sidecar(entry).is_some())
        .collect();
    if deployers.is_empty() {
        let message = format!("no Deployment has a container named {}", keys::PROGRAM_NAME);
        findings.add_finding(FindingId::NoSidecar, &bundle.csv_file, message, "run package on this bundle");
    }
    let mut unlisted_images = BTreeSet::new();
    for deployment in deployers {
        let sidecar = match PackagedSidecar::from_deployment(bundle, deployment) {
            Ok(sidecar) => sidecar,
            Err(error) => {
                findings.add_finding(FindingId::Sidecar, &bundle.csv_file, error, REPACKAGE_FIX);
                continue;
            }
        };
        if let Some(contents) = check_sidecar(&sidecar, previous, &mut findings)
            && certified
        {
            unlisted_images.extend(images::find_unlisted_images(&sidecar, &contents));
        }
    }
    if let Some(previous) = previous {
        release::check_version(bundle, previous.bundle, &mut findings);
        graph::check_update_graph(bundle, previous.bundle, &mut findings);
    }
    retained::check_upgrade(bundle, previous.map(|release| release.bundle), &mut findings);
    if certified {
        images::check_certified_images(bundle, unlisted_images, &mut findings);
        for rule in CERTIFICATION_RULES {
            rule(bundle, &mut findings);
        }
    }
    findings
}

fn check_sidecar(
    sidecar: &PackagedSidecar<'_>,
    previous: Option<&PreviousRelease<'_>>,
    findings: &mut Findings,
) -> Option<BundleContents> {
    deployer::check_sidecar_config(sidecar, findings);
    let contents = match sidecar.render_contents() {
        Ok(contents) => contents,
        Err(error) => {
            let message = format!("the manifests do not render: {error}");
            let fix = "fix the manifest, and run package again";
            findings.add_finding(FindingId::Render, sidecar.config_map.0, message, fix);
            return None;
        }
    };
    for rule in SIDECAR_RULES {
        rule(sidecar, &contents, findings);
    }
    if let Some(previous) = previous {
        release::check_deployer_rename(sidecar, previous, findings);
        upgrade::check_immutable_fields(sidecar, &contents, previous, findings);
        config_resource::rules::check_upgrade(sidecar, &contents, previous, findings);
        lifetime::check_upgrade(sidecar, &contents, previous, findings);
    }
    Some(contents)
}
