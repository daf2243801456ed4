//! The packaging steps, in the order in which they run.

use std::collections::BTreeSet;

use super::{
    builder::BundleBuilder, bundle::Bundle, config_resource, crds, images, lint, manifests, options::PackageOptions,
    rbac, scc, sidecar, upgrade,
};
use crate::error::InputError;

type PackagingStep = fn(&mut BundleBuilder<'_>) -> Result<(), InputError>;

/// The steps first transform the manifests, then add their dependencies (SCCs, images, RBAC), and then add the sidecar.
const PACKAGING_STEPS: &[PackagingStep] = &[
    upgrade::release::set_release_metadata,
    upgrade::release::ensure_safe_rename,
    manifests::hooks::omit_hooks,
    manifests::duplicate_env::remove_overridden_entries,
    sidecar::deployer::replace_containers,
    sidecar::deployer::prepare_pod,
    manifests::variables::remove_templated_owner_references,
    manifests::variables::escape_foreign_variables,
    manifests::namespace::relocate_objects,
    manifests::variables::declare_variables,
    config_resource::set_config_kind,
    crds::package_crds,
    manifests::secrets::reject_shared_secrets,
    upgrade::report_immutable_settings,
    scc::grant_sccs,
    scc::report_selinux_warnings,
    images::add_related_images,
    upgrade::lifetime::add_prune_flags,
    sidecar::targets::allow_admission_policies,
    upgrade::lifetime::set_record_and_cluster_owner_names,
    rbac::set_bundle_role,
    images::pin::pin_images,
    sidecar::deployer::add_sidecar,
    scc::report_pod_security_levels,
    finalize_bundle,
    config_resource::add_config_resource,
    lint::normalize_whitespace,
];

/// Returns the output bundle, and a note for each change to `input`.
pub fn package_bundle(input: &Bundle, options: &PackageOptions<'_>) -> Result<(Bundle, Vec<String>), InputError> {
    let mut builder = BundleBuilder::new(input, options)?;
    for step in PACKAGING_STEPS {
        step(&mut builder)?;
    }
    // A step reports each variant of an object.
    let mut distinct_notes = BTreeSet::new();
    builder.notes.retain(|note| distinct_notes.insert(note.clone()));
    Ok((builder.output, builder.notes))
}

/// Renders the output as `check` does, and adds the RBAC rules and related images that depend on the rendered objects.
fn finalize_bundle(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let sidecar = builder.to_packaged_sidecar()?;
    let contents = sidecar.render_contents()?;
    let missing_rules = rbac::find_missing_rules(&sidecar, &contents)?;
    let unlisted_images = images::find_unlisted_images(&sidecar, &contents);
    for image in unlisted_images {
        images::ensure_related_image(builder, &image, images::get_short_name(&image));
    }
    rbac::grant_permissions(builder, missing_rules)?;
    builder.assemble_csv()
}
