//! Resolves image digests from `--lock` and, with `--pin`, from registries.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use super::flags::PackageFlags;
use crate::{
    error::{InputError, reject},
    manifest,
    package::{
        bundle::files,
        images::{lock::ImageLock, registry},
    },
};

pub fn read_lock(flags: &PackageFlags, inputs: &[&Path]) -> Result<ImageLock, InputError> {
    let Some(path) = &flags.images.lock else { return Ok(ImageLock::default()) };
    // The lock file is allowed in a chart or kustomize directory. In a manifests directory it would be read as a manifest.
    let is_rendered =
        |input: &&Path| [&flags.input.chart, &flags.input.kustomize].into_iter().flatten().any(|path| path == input);
    let forbidden_paths: Vec<&Path> =
        inputs.iter().copied().filter(|input| !is_rendered(input)).chain([flags.out.as_path()]).collect();
    files::reject_overlap(path, "--lock", &forbidden_paths)?;
    match (path.exists(), flags.images.pin) {
        (true, _) => ImageLock::parse(&manifest::files::read_file(path)?),
        (false, true) => Ok(ImageLock::default()),
        (false, false) => reject!("{}: no such file; add --pin to create it", path.display()),
    }
}

pub fn resolve_digests(
    requested_images: &BTreeSet<String>,
    lock: &mut ImageLock,
    flags: &PackageFlags,
    registry_timeout: Duration,
) -> Result<BTreeMap<String, String>, InputError> {
    let unresolved_images: Vec<&String> =
        requested_images.iter().filter(|image| !lock.0.contains_key(*image)).collect();
    match unresolved_images.first() {
        Some(_) if flags.images.pin => lock.0.extend(registry::fetch_digests(&unresolved_images, registry_timeout)?),
        Some(image) => reject!("the lock file has no digest for {image}; add --pin to query the registry"),
        None => {}
    }
    Ok(requested_images.iter().filter_map(|image| Some((image.clone(), lock.0.get(image)?.clone()))).collect())
}
