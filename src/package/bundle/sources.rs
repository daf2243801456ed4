//! Loads the input manifests, and stores them in a single immutable, cluster-independent ConfigMap for the bundle.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::{mounts::is_manifest_file_name, sanitize_file_name, serialize_objects, variants};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest,
    manifest::{Manifest, SourceFile, hook::Hook, parse::ParseLimits},
    object::{Json, ObjectId, compute_short_digest, pod},
    render::references,
    values::ChartSettings,
};

/// The ConfigMap key of the targets file. The leading dot prevents the sidecar from loading the file as a manifest.
pub const TARGETS_KEY: &str = ".targets.yaml";
/// The ConfigMap key of the `--settings` file.
pub const SETTINGS_KEY: &str = ".settings.json";

#[derive(Debug, Default)]
pub enum ManifestSource {
    /// The manifests are in the ConfigMap that the input bundle's deployer mounts.
    #[default]
    Mounted,
    /// The files passed with `--manifests`, and the non-manifest files in the same directories.
    Files {
        manifests: Vec<SourceFile>,
        non_manifest_files: Vec<SourceFile>,
    },
    Chart(RenderedObjects),
    Kustomization(RenderedObjects),
}

/// An object in the output of `helm` or `kubectl kustomize`.
#[derive(Debug)]
pub struct RenderedObject {
    pub file: String,
    pub object: Value,
    /// See [`Manifest::combinations`].
    pub combinations: Option<BTreeSet<usize>>,
}

impl RenderedObject {
    pub fn new(file: String, object: Value) -> Self {
        Self { file, object, combinations: None }
    }
}

pub type RenderedObjects = Vec<RenderedObject>;

impl ManifestSource {
    pub fn is_chart(&self) -> bool {
        matches!(self, Self::Chart(_))
    }

    /// Returns whether Helm or kustomize rendered the manifests. Such manifests were not written for the sidecar's
    /// variable substitution.
    pub fn is_rendered(&self) -> bool {
        matches!(self, Self::Chart(_) | Self::Kustomization(_))
    }
}

/// A file in the manifests ConfigMap. `text`, including comments, is preserved unless an object in `manifests` changes.
#[derive(Debug, Default)]
pub struct ManifestFile {
    pub key: String,
    pub text: String,
    pub manifests: Vec<Manifest>,
    original_objects: Vec<Value>,
}

pub fn load_manifest_files(files: &[SourceFile]) -> Result<Vec<ManifestFile>, InputError> {
    let mut manifest_files: Vec<ManifestFile> = Vec::new();
    let mut used_keys = BTreeSet::new();
    let mut limits = ParseLimits::default();
    for file in files {
        // An accidentally truncated file would be omitted from the bundle, and the sidecar would prune its objects.
        if file.is_blank() {
            reject!("{}: the file is empty; restore its content, or delete it", file.name);
        }
        let objects = manifest::parse_objects_with_limits(std::slice::from_ref(file), &mut limits)?;
        let original_objects = objects.iter().map(|(_, object)| object.clone()).collect();
        let manifests = objects.into_iter().map(build_manifest).collect::<Result<_, _>>()?;
        manifest_files.push(ManifestFile {
            key: allocate_key(&file.name, &mut used_keys),
            text: file.decode_text()?.replace("\r\n", "\n"),
            manifests,
            original_objects,
        });
    }
    manifest_files.sort_by(|left, right| left.key.cmp(&right.key));
    Ok(manifest_files)
}

/// Returns a [`ManifestFile`] for each distinct source file name in `objects`.
pub fn group_objects_by_file(objects: &RenderedObjects) -> Result<Vec<ManifestFile>, InputError> {
    let mut manifests_by_file: BTreeMap<&str, Vec<Manifest>> = BTreeMap::new();
    for RenderedObject { file, object, combinations } in objects {
        let manifest = build_manifest((file.clone(), object.clone()))?;
        manifests_by_file.entry(file).or_default().push(Manifest { combinations: combinations.clone(), ..manifest });
    }
    let mut used_keys = BTreeSet::new();
    let files = manifests_by_file.into_iter().map(|(file, manifests)| ManifestFile {
        key: allocate_key(file, &mut used_keys),
        manifests,
        ..ManifestFile::default()
    });
    Ok(files.collect())
}

fn build_manifest((origin, mut object): (String, Value)) -> Result<Manifest, InputError> {
    // A Helm hook can use `generateName`. Convert the prefix to a fixed `name`, so that notes and `--keep-hook` can
    // refer to the hook.
    if Hook::from_object(&object).is_some() && object.get_name().is_empty() {
        let prefix = object.remove_path(&["metadata", "generateName"]).unwrap_or_default();
        object.set_path(&["metadata", "name"], prefix.as_text().trim_end_matches('-'));
    }
    Manifest::new(origin, object)
}

/// Appends `object` to the file `key`, unless that file already contains an equal object. Creates a missing file.
pub fn add_object(files: &mut Vec<ManifestFile>, key: &str, object: Value) -> Result<(), InputError> {
    let manifest = Manifest::new(key.to_owned(), object)?;
    match files.iter_mut().find(|file| file.key == key) {
        Some(file) if file.manifests.iter().any(|existing| existing.object == manifest.object) => {}
        Some(file) => file.manifests.push(manifest),
        None => files.push(ManifestFile { key: key.to_owned(), manifests: vec![manifest], ..ManifestFile::default() }),
    }
    Ok(())
}

/// Moves the variants of `settings` into `files`, each into the file that it was packaged from.
pub fn unpack_variants(files: &mut Vec<ManifestFile>, settings: &mut ChartSettings) -> Result<(), InputError> {
    for manifest in std::mem::take(&mut settings.variants).expand_manifests(&settings.to_space())? {
        match files.iter_mut().find(|file| file.key == manifest.origin) {
            Some(file) => file.manifests.push(manifest),
            None => files.push(ManifestFile {
                key: manifest.origin.clone(),
                manifests: vec![manifest],
                ..ManifestFile::default()
            }),
        }
    }
    Ok(())
}

/// Derives a unique ConfigMap key from the file name in `path`, and adds the key to `used_keys`. The directory is
/// discarded, because a ConfigMap key cannot contain `/`.
fn allocate_key(path: &str, used_keys: &mut BTreeSet<String>) -> String {
    let mut name = sanitize_file_name(path.rsplit('/').next().unwrap_or(path));
    if !is_manifest_file_name(&name) {
        name += ".yaml";
    }
    let mut key = name.clone();
    let mut counter = 1;
    while !used_keys.insert(key.clone()) {
        counter += 1;
        key = format!("{counter}-{name}");
    }
    key
}

/// Returns the objects in `files` that have variable substitution enabled.
pub fn iter_templated_objects_mut(files: &mut [ManifestFile]) -> impl Iterator<Item = &mut Value> {
    files
        .iter_mut()
        .flat_map(|file| &mut file.manifests)
        .filter(|manifest| !manifest.directives.is_verbatim)
        .map(|manifest| &mut manifest.object)
}

pub fn collect_variable_names<'a>(objects: impl IntoIterator<Item = &'a Value>) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let mut stack: Vec<&Value> = objects.into_iter().collect();
    while let Some(value) = stack.pop() {
        names.extend(references::iter_variable_names(value.as_text()).map(str::to_owned));
        stack.extend(value.as_items().iter().chain(value.iter_fields().map(|(_, field)| field)));
    }
    names
}

/// Returns the manifests ConfigMap and the digest of its files.
///
/// The ConfigMap's name ends with a content hash. OLM updates a ConfigMap before the Deployment, so with a constant
/// name the previous release's pod would apply the new manifests.
pub fn build_config_map(
    manifest_files: &[ManifestFile],
    settings: &ChartSettings,
    targets_file: Option<&SourceFile>,
    name_prefix: &str,
) -> Result<(Value, String), InputError> {
    let mut entries = Vec::new();
    let mut variant_manifests = Vec::new();
    for file in manifest_files {
        let mut objects = Vec::new();
        for manifest in &file.manifests {
            match manifest.combinations {
                None => objects.push(manifest.object.clone()),
                Some(_) => variant_manifests.push(Manifest { origin: file.key.clone(), ..manifest.clone() }),
            }
        }
        if objects.is_empty() {
            continue;
        }
        let text =
            if objects == file.original_objects { file.text.clone() } else { serialize_objects(&file.key, &objects)? };
        entries.push((file.key.clone(), text));
    }
    if !settings.definitions.is_empty() {
        let settings =
            ChartSettings { variants: variants::merge_variants(&variant_manifests, settings), ..settings.clone() };
        entries.push((
            SETTINGS_KEY.to_owned(),
            serde_json::to_string_pretty(&settings).with_location(SETTINGS_KEY)? + "\n",
        ));
    }
    if let Some(targets_file) = targets_file {
        entries.push((TARGETS_KEY.to_owned(), targets_file.decode_text()?.replace("\r\n", "\n")));
    }
    if entries.is_empty() {
        reject!(
            "no manifests were found, excluding CRDs and Helm hooks; pass --chart, --kustomize or --manifests with an input that contains other objects"
        );
    }
    let files: Vec<SourceFile> =
        entries.iter().map(|(key, text)| SourceFile { name: key.clone(), bytes: text.clone().into_bytes() }).collect();
    let digest = manifest::compute_digest(&files);
    let data: Map<String, Value> = entries.into_iter().map(|(key, text)| (key, text.into())).collect();
    // The hash includes the keys, because a key of an immutable ConfigMap cannot be renamed.
    let name = format!("{name_prefix}-manifests-{}", compute_short_digest(Value::Object(data.clone()).to_string()));
    let config_map =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "immutable": true, "data": data});
    Ok((config_map, digest))
}

pub fn is_workload(object: &Value) -> bool {
    pod::get_template_path(&ObjectId::from_object(object)).is_some()
}
