//! Reads the manifest files and the environment that [`RenderFlags`] refer to.

use std::{collections::BTreeMap, env};

use super::{ManifestFiles, RenderFlags};
use crate::{
    error::InputError,
    manifest::{SourceFile, files},
    render::Renderer,
};

pub fn read_process_env() -> BTreeMap<String, String> {
    env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

/// Returns the manifest files and their digest.
pub fn read_manifests(
    flags: &RenderFlags,
    targets: Option<&SourceFile>,
) -> Result<(ManifestFiles, String), InputError> {
    let files = ManifestFiles {
        manifests: files::read_manifest_files(&flags.manifests)?,
        settings: flags.settings.as_deref().map(files::read_file).transpose()?,
    };
    let digest = files.compute_digest(targets);
    flags.check_digest(&digest)?;
    Ok((files, digest))
}

/// Fails if the manifests contain no object.
pub fn load_renderer(flags: &RenderFlags) -> Result<Renderer, InputError> {
    let (files, _) = read_manifests(flags, None)?;
    let renderer = flags.build_renderer(&files, read_process_env())?;
    if !renderer.has_manifests() {
        return Err(build_no_objects_error(flags));
    }
    Ok(renderer)
}

pub fn build_no_objects_error(flags: &RenderFlags) -> InputError {
    let paths: Vec<_> = flags.manifests.iter().map(|path| path.display().to_string()).collect();
    match paths.as_slice() {
        [] => InputError::new("no objects: specify --manifests PATH"),
        [path] if path == "-" => InputError::new("standard input: no objects"),
        _ => InputError::from_location(
            paths.join(", "),
            "no objects; a directory is searched for .yaml, .yml and .json files",
        ),
    }
}
