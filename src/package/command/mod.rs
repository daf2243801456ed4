//! The `package` command: reads the inputs in [`flags`], runs the pipeline, and writes the bundle and lock file.

pub mod flags;
mod inputs;
mod lock;

use std::{
    cell::RefCell,
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use self::{
    flags::PackageFlags,
    inputs::{create_bundle, read_manifests},
    lock::{read_lock, resolve_digests},
};
use super::{
    arguments::parse_user_arguments,
    bundle::files,
    input::chart::Chart,
    options::{DigestResolver, PackageOptions},
    pipeline,
    sidecar::container,
};
use crate::{error::InputError, manifest};

#[derive(Debug, thiserror::Error)]
pub enum PackageError {
    /// The input is invalid, and no file was written.
    #[error(transparent)]
    InvalidInput(#[from] InputError),
    /// The bundle was written, but the lock file was not.
    #[error(transparent)]
    LockWrite(InputError),
}

/// Writes the bundle and returns a note for each change. `registry_timeout` applies to each digest request.
pub fn write_package(flags: &PackageFlags, registry_timeout: Duration) -> Result<Vec<String>, PackageError> {
    let PackageFlags { input, images, deployer, .. } = flags;
    let user_arguments = parse_user_arguments(&deployer.for_sidecar)?;
    let targets_path = user_arguments
        .get_last_value("targets")
        .filter(|path| *path != container::get_packaged_targets_path())
        .map(PathBuf::from);
    let optional_inputs =
        [&input.bundle, &input.chart, &input.kustomize, &flags.previous, &flags.csv.icon, &targets_path];
    let inputs: Vec<&Path> = optional_inputs
        .into_iter()
        .flatten()
        .chain(&input.manifests)
        .chain(&flags.helm.values)
        .map(PathBuf::as_path)
        .collect();

    let previous = flags.previous.as_deref().map(files::read_bundle).transpose()?;
    let chart = input.chart.as_deref().map(Chart::open).transpose()?;
    let mut notes = Vec::new();
    let input_bundle = match &input.bundle {
        Some(directory) => files::read_bundle(directory)?,
        None => create_bundle(flags, chart.as_ref(), previous.as_ref(), &mut notes)?,
    };
    let manifest_input = read_manifests(flags, chart.as_ref(), &input_bundle, previous.as_ref())?;
    notes.extend(manifest_input.notes);
    let original_lock = read_lock(flags, &inputs)?;
    let lock = RefCell::new(original_lock.clone());
    let resolver = |requested_images: &BTreeSet<String>| {
        resolve_digests(requested_images, &mut lock.borrow_mut(), flags, registry_timeout)
    };
    let options = PackageOptions {
        sidecar_image: flags.image.clone(),
        deployment_name: deployer.deployment.clone(),
        manifests: manifest_input.source,
        chart_settings: manifest_input.chart_settings,
        targets_file: targets_path.as_deref().map(manifest::files::read_file).transpose()?,
        version: flags.csv.version.clone(),
        annotations: flags.csv.annotation.clone(),
        is_generated: input.bundle.is_none(),
        source_namespace: input.from_namespace.clone().or(manifest_input.namespace),
        retained_hooks: input.keep_hook.clone(),
        allowed_secrets: input.allow_secret.clone(),
        retained_crds: input.keep_crd.clone(),
        env: input.env.clone(),
        chart_value_overrides: flags.helm.set.iter().chain(&flags.helm.set_string).cloned().collect(),
        related_images: images.related_image.clone(),
        excluded_references: images.not_image.clone(),
        digest_resolver: (images.pin || images.lock.is_some()).then_some::<&DigestResolver<'_>>(&resolver),
        replaced_containers: deployer.replace_container.clone(),
        should_retain_containers: deployer.keep_container,
        deployer_tolerations: deployer.deployer_toleration.clone(),
        allows_admission_policy: deployer.admission_policy,
        config_kind: deployer.config_kind.clone(),
        kind_hints: input.kind.clone(),
        run_flags: deployer.for_sidecar.clone(),
        previous_bundle: previous,
    };
    let (output, step_notes) = pipeline::package_bundle(&input_bundle, &options)?;
    let was_written = files::write_bundle(&output.files, &flags.out, &inputs, flags.force)?;
    if output.files == input_bundle.files {
        notes.push("changed nothing: the bundle is already packaged with these options".to_owned());
    } else {
        notes.extend(step_notes);
    }
    if let Some(path) = &images.lock
        && (*lock.borrow() != original_lock || !path.exists())
    {
        files::replace_file(path, &lock.borrow().to_yaml()?).map_err(PackageError::LockWrite)?;
        notes.push(format!("wrote {}", path.display()));
    }
    notes.push(format!("{} {}", if was_written { "wrote" } else { "already up to date:" }, flags.out.display()));
    Ok(notes)
}
