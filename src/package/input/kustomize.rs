//! Builds a kustomization with the `kubectl` on `PATH`.

use std::{path::Path, process::Command};

use super::capture_output;
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest,
    package::bundle::sources::{RenderedObject, RenderedObjects},
};

/// Runs `kubectl kustomize` on `directory`. Returns the objects and the `namespace` field of the kustomization file.
pub fn build_kustomization(directory: &Path) -> Result<(RenderedObjects, Option<String>), InputError> {
    let candidate_paths = ["kustomization.yaml", "kustomization.yml", "Kustomization"].map(|name| directory.join(name));
    let Some(kustomization_path) = candidate_paths.iter().find(|path| path.is_file()) else {
        reject!("{}: the directory contains no kustomization.yaml", directory.display());
    };
    let kustomization = manifest::files::read_file(kustomization_path)?.parse_single_document()?;
    // Pass an absolute path: kubectl parses some relative paths as a flag or as a repository URL.
    let absolute_path = std::path::absolute(directory).with_location(directory.display())?;
    let output = capture_output(Command::new("kubectl").arg("kustomize").arg(absolute_path), "--kustomize")?;
    let objects = manifest::parse_objects(&[output])?
        .into_iter()
        .map(|(_, object)| RenderedObject::new("kustomized.yaml".to_owned(), object));
    let namespace = kustomization["namespace"].as_str().filter(|name| !name.is_empty()).map(str::to_owned);
    Ok((objects.collect(), namespace))
}
