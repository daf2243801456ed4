//! Finds the deployer Deployment in a CSV, and the manifests that the deployer mounts.

use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::Value;

use super::{Bundle, POD_SPEC_PATH};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::{SourceFile, has_manifest_extension},
    object::{Json, keys, pod},
    package::bundle,
    settings::arguments::SidecarArguments,
};

pub const VOLUME_NAME: &str = "toleration-propagator-manifests";

/// A ConfigMap volume of a Deployment that contains manifests.
#[derive(Debug, Clone)]
pub struct ManifestMount {
    pub volume_name: String,
    pub config_map_name: String,
    /// The name and `mountPath` of each container that mounts the volume.
    pub container_paths: Vec<(String, String)>,
    /// All mounted files, sorted by name. `None` if the ConfigMap is not in the bundle.
    pub files: Option<Vec<SourceFile>>,
}

impl ManifestMount {
    pub fn get_mount_path(&self, container_name: &str) -> Option<&str> {
        self.container_paths.iter().find(|(name, _)| name == container_name).map(|(_, path)| path.as_str())
    }

    pub fn is_mounted_by_sidecar(&self) -> bool {
        self.get_mount_path(keys::PROGRAM_NAME).is_some()
    }

    pub fn iter_other_containers(&self) -> impl Iterator<Item = &str> {
        self.container_paths.iter().map(|(name, _)| name.as_str()).filter(|name| *name != keys::PROGRAM_NAME)
    }
}

/// Returns whether `run` loads a mounted file with the relative path `name` as a manifest.
pub fn is_manifest_file_name(name: &str) -> bool {
    has_manifest_extension(Path::new(name)) && !name.split('/').any(|component| component.starts_with('.'))
}

pub fn find_manifest_mounts(bundle: &Bundle, deployment: &Value) -> Result<Vec<ManifestMount>, InputError> {
    let pod_spec = deployment.get_path(&POD_SPEC_PATH);
    let mut mounts = Vec::new();
    for volume in pod_spec["volumes"].as_items() {
        let volume_name = volume["name"].as_text();
        let mut container_paths = Vec::new();
        for container in pod::iter_containers(pod_spec) {
            if let Some(volume_mount) = container["volumeMounts"].find_named_item(volume_name) {
                let mount_path = volume_mount["mountPath"].as_text();
                container_paths.push((container["name"].as_text().to_owned(), mount_path.to_owned()));
            }
        }
        if container_paths.is_empty() {
            continue;
        }
        let config_map_sources =
            volume["projected"]["sources"].as_items().iter().chain([volume]).map(|source| &source["configMap"]);
        for source in config_map_sources.filter(|source| source.is_object()) {
            let config_map_name = source["name"].as_text();
            let files = bundle
                .find_config_map(config_map_name)
                .map(|(file, config_map)| extract_files(config_map, &source["items"]).with_location(file))
                .transpose()?;
            let mount = ManifestMount {
                volume_name: volume_name.to_owned(),
                config_map_name: config_map_name.to_owned(),
                container_paths: container_paths.clone(),
                files,
            };
            if contains_manifests(&mount) {
                mounts.push(mount);
            }
        }
    }
    Ok(mounts)
}

/// Detects manifests by substring search instead of parsing, so that an invalid manifest is reported and not skipped.
/// If the ConfigMap is not in the bundle, searches the volume name, ConfigMap name and mount paths for `manifest`.
fn contains_manifests(mount: &ManifestMount) -> bool {
    let is_likely_manifest = |file: &SourceFile| {
        is_manifest_file_name(&file.name)
            && file
                .decode_text()
                .is_ok_and(|text| ["apiVersion", "kind", "metadata"].iter().all(|field| text.contains(field)))
    };
    match &mount.files {
        Some(files) => mount.volume_name == VOLUME_NAME || files.iter().any(is_likely_manifest),
        None => [&mount.volume_name, &mount.config_map_name]
            .into_iter()
            .chain(mount.container_paths.iter().map(|(_, path)| path))
            .any(|name| name.contains("manifest")),
    }
}

fn extract_files(config_map: &Value, items: &Value) -> Result<Vec<SourceFile>, InputError> {
    let mut files = Vec::new();
    for field in ["data", "binaryData"] {
        for (key, content) in config_map[field].iter_fields() {
            let Some(text) = content.as_str() else {
                reject!("{field}.{key} must be a string; use a YAML block scalar (|)")
            };
            let bytes = if field == "data" { text.into() } else { BASE64.decode(text).with_location(key)? };
            let file_name = match items.as_array() {
                Some(items) => items.iter().find(|item| item["key"] == *key).map(|item| item["path"].as_text()),
                None => Some(key.as_str()),
            };
            if let Some(file_name) = file_name {
                files.push(SourceFile { name: file_name.to_owned(), bytes });
            }
        }
    }
    files.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(files)
}

/// Returns the index of the deployer in the CSV's `deployments`. `requested_name` is the value of `--deployment`.
pub fn find_deployer_index(bundle: &Bundle, requested_name: Option<&str>) -> Result<usize, InputError> {
    let deployments = bundle::get_deployments(bundle.get_csv());
    let mut candidates: Vec<usize> = (0..deployments.len()).collect();
    if let Some(requested_name) = requested_name {
        candidates.retain(|index| deployments[*index]["name"] == requested_name);
    } else if let Some(index) = deployments.iter().position(|deployment| find_sidecar(deployment).is_some()) {
        candidates = vec![index];
    } else if deployments.len() > 1 {
        let mounts = deployments
            .iter()
            .map(|deployment| find_manifest_mounts(bundle, deployment))
            .collect::<Result<Vec<_>, _>>()?;
        candidates.retain(|index| !mounts[*index].is_empty());
    }
    let names: Vec<&str> = deployments.iter().map(|deployment| deployment["name"].as_text()).collect();
    match candidates[..] {
        [index] => Ok(index),
        _ if deployments.is_empty() => reject!("{}: the CSV has no Deployment to add the sidecar to", bundle.csv_file),
        _ => reject!(
            "{}: cannot determine which Deployment is the deployer; pass --deployment with one of {}",
            bundle.csv_file,
            names.join(", ")
        ),
    }
}

/// Auto-detects the deployer of a bundle to which `--deployment` does not apply, such as the previous release.
pub fn find_deployer(bundle: &Bundle) -> Result<&Value, InputError> {
    Ok(bundle::get_deployments(bundle.get_csv()).get(find_deployer_index(bundle, None)?).unwrap_or(&Value::Null))
}

pub fn find_sidecar(deployment: &Value) -> Option<&Value> {
    deployment.get_path(&POD_SPEC_PATH)["containers"].find_named_item(keys::PROGRAM_NAME)
}

/// Returns the files that the sidecar mounts. If the sidecar uses none of `mounts`, returns the files of all `mounts`.
pub fn collect_mounted_files(mounts: &[ManifestMount]) -> Result<Vec<SourceFile>, InputError> {
    let has_sidecar_mount = mounts.iter().any(ManifestMount::is_mounted_by_sidecar);
    let mut files = Vec::new();
    for mount in mounts.iter().filter(|mount| mount.is_mounted_by_sidecar() == has_sidecar_mount) {
        let Some(mounted_files) = &mount.files else {
            reject!("the deployer mounts the ConfigMap {}, which is not in the bundle", mount.config_map_name)
        };
        files.extend(mounted_files.iter().cloned());
    }
    Ok(files)
}

/// Returns the arguments of the sidecar container, or no arguments if `deployment` has no sidecar.
pub fn parse_sidecar_arguments(deployment: &Value) -> Result<SidecarArguments, InputError> {
    SidecarArguments::from_container(find_sidecar(deployment).unwrap_or(&Value::Null))
}
