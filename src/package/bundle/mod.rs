//! An in-memory registry+v1 bundle. Unmodified files are preserved byte for byte.
//!
//! [`files`] reads and writes a bundle, [`mounts`] finds the deployer and its mounted manifests, [`sources`] builds the
//! manifests ConfigMap, and [`crd`] defines the typed CRD fields.

pub mod crd;
pub mod files;
pub mod mounts;
pub mod sources;
mod variants;

use std::{collections::BTreeMap, path::Path};

use serde_json::Value;

use crate::{
    error::{InputError, reject},
    manifest,
    manifest::{SourceFile, has_manifest_extension, parse::ParseLimits},
    object::{Json, ObjectId, yaml::to_yaml_documents},
};

pub const MANIFESTS_DIRECTORY: &str = "manifests/";
pub const METADATA_PATH: &str = "metadata/annotations.yaml";
pub const LABEL_PREFIX: &str = "operators.operatorframework.io.bundle.";
pub const OPENSHIFT_VERSIONS_ANNOTATION: &str = "com.redhat.openshift.versions";
const CSV_KIND: &str = "ClusterServiceVersion";

/// File contents, keyed by bundle-relative path.
pub type BundleFiles = BTreeMap<String, Vec<u8>>;

#[derive(Debug, Clone)]
pub struct Bundle {
    pub files: BundleFiles,
    /// The parsed objects of each file in `manifests/`, keyed by bundle-relative path.
    objects: BTreeMap<String, Vec<Value>>,
    pub csv_file: String,
    pub metadata: Value,
}

impl Bundle {
    pub fn new(files: BundleFiles) -> Result<Self, InputError> {
        let Some(bytes) = files.get(METADATA_PATH).cloned() else {
            reject!("not a registry+v1 bundle: {METADATA_PATH} is missing")
        };
        let metadata = SourceFile { name: METADATA_PATH.to_owned(), bytes }.parse_single_document()?;
        let mut objects: BTreeMap<String, Vec<Value>> = BTreeMap::new();
        let mut limits = ParseLimits::default();
        // OLM reads files regardless of their extension, so parse every file. Skip non-manifests, such as a README.
        for (name, bytes) in files.iter().filter(|(name, _)| name.starts_with(MANIFESTS_DIRECTORY)) {
            let file = SourceFile { name: name.clone(), bytes: bytes.clone() };
            let parse_result = manifest::parse_objects_with_limits(&[file], &mut limits);
            let is_manifest = parse_result
                .as_ref()
                .is_ok_and(|parsed_objects| parsed_objects.iter().all(|(_, object)| !object.get_kind().is_empty()));
            if has_manifest_extension(Path::new(name)) || is_manifest {
                objects.insert(name.clone(), parse_result?.into_iter().map(|(_, object)| object).collect());
            }
        }
        let mut bundle = Self { files, objects, csv_file: String::new(), metadata };
        let csv_files: Vec<&str> =
            bundle.iter_objects().filter(|(_, object)| object.get_kind() == CSV_KIND).map(|(file, _)| file).collect();
        bundle.csv_file = match csv_files[..] {
            [file] => file.to_owned(),
            [] => reject!("not a registry+v1 bundle: {MANIFESTS_DIRECTORY} contains no {CSV_KIND}"),
            _ => reject!("expected exactly one {CSV_KIND}, found {}: {}", csv_files.len(), csv_files.join(", ")),
        };
        Ok(bundle)
    }

    pub fn iter_objects(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.objects.iter().flat_map(|(file, objects)| objects.iter().map(move |object| (file.as_str(), object)))
    }

    /// Returns the paths of the files in `manifests/` that contain no objects.
    pub fn iter_non_manifest_files(&self) -> impl Iterator<Item = &String> {
        self.files
            .keys()
            .filter(|name| name.starts_with(MANIFESTS_DIRECTORY) && self.objects.get(*name).is_none_or(Vec::is_empty))
    }

    pub fn get_csv(&self) -> &Value {
        self.objects
            .get(&self.csv_file)
            .into_iter()
            .flatten()
            .find(|object| object.get_kind() == CSV_KIND)
            .unwrap_or(&Value::Null)
    }

    /// Returns the file path and the object that has this `kind` and `name`.
    pub fn find_object(&self, kind: &str, name: &str) -> Option<(&str, &Value)> {
        self.iter_objects().find(|(_, object)| object.get_kind() == kind && object.get_name() == name)
    }

    pub fn find_config_map(&self, name: &str) -> Option<(&str, &Value)> {
        self.find_object("ConfigMap", name)
    }

    pub fn get_package_name(&self) -> Option<&str> {
        self.metadata["annotations"][format!("{LABEL_PREFIX}package.v1")].as_str()
    }

    pub fn list_channels(&self) -> Vec<&str> {
        let channels = self.metadata["annotations"][format!("{LABEL_PREFIX}channels.v1")].as_text();
        channels.split(',').map(str::trim).filter(|name| !name.is_empty()).collect()
    }

    pub fn get_default_channel(&self) -> Option<&str> {
        self.metadata["annotations"][format!("{LABEL_PREFIX}channel.default.v1")]
            .as_str()
            .filter(|name| !name.is_empty())
    }

    /// Replaces the object that has the same kind and name as `object`, or else adds `object` in a new file. Returns
    /// the file's path.
    pub fn upsert_object(&mut self, object: Value) -> Result<String, InputError> {
        let file = if let Some((file, _)) = self.find_object(object.get_kind(), object.get_name()) {
            file.to_owned()
        } else {
            let file_name = format!("{}.{}.yaml", object.get_name(), object.get_kind().to_lowercase());
            format!("{MANIFESTS_DIRECTORY}{}", sanitize_file_name(&file_name))
        };
        self.edit_file(&file, |objects| {
            match objects
                .iter_mut()
                .find(|existing| existing.get_kind() == object.get_kind() && existing.get_name() == object.get_name())
            {
                Some(existing) => *existing = object,
                None => objects.push(object),
            }
        })?;
        Ok(file)
    }

    pub fn remove_object(&mut self, id: &ObjectId) -> Result<(), InputError> {
        let Some(file) = self.find_object(&id.kind, &id.name).map(|(file, _)| file.to_owned()) else { return Ok(()) };
        self.edit_file(&file, |objects| {
            objects.retain(|object| object.get_kind() != id.kind || object.get_name() != id.name);
        })
    }

    pub fn set_csv(&mut self, csv: &Value) -> Result<(), InputError> {
        self.edit_file(&self.csv_file.clone(), |objects| {
            for existing_csv in objects.iter_mut().filter(|object| object.get_kind() == CSV_KIND) {
                existing_csv.clone_from(csv);
            }
        })
    }

    /// Calls `edit` on the objects of `file`. Serializes `file` again if they changed, or removes it if none remain.
    fn edit_file(&mut self, file: &str, edit: impl FnOnce(&mut Vec<Value>)) -> Result<(), InputError> {
        let objects = self.objects.entry(file.to_owned()).or_default();
        let original_objects = objects.clone();
        edit(objects);
        if objects.is_empty() {
            self.files.remove(file);
        } else if *objects != original_objects {
            self.files.insert(file.to_owned(), serialize_objects(file, objects)?.into_bytes());
        }
        Ok(())
    }
}

/// Serializes `objects` as JSON if `file` has the extension `.json`, and as YAML otherwise.
pub fn serialize_objects(file: &str, objects: &[Value]) -> Result<String, InputError> {
    if Path::new(file).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        Ok(objects.iter().flat_map(|object| [format!("{object:#}"), "\n".to_owned()]).collect())
    } else {
        to_yaml_documents(objects)
    }
}

pub const INSTALL_SPEC_PATH: [&str; 3] = ["spec", "install", "spec"];

/// Returns `spec.install.spec.deployments` of `csv`. Each entry has the fields `name` and `spec`.
pub fn get_deployments(csv: &Value) -> &[Value] {
    csv.get_path(&INSTALL_SPEC_PATH)["deployments"].as_items()
}

pub const POD_SPEC_PATH: [&str; 3] = ["spec", "template", "spec"];

pub fn get_deployment_mut(csv: &mut Value, index: usize) -> Option<&mut Value> {
    csv.get_path_mut(&INSTALL_SPEC_PATH)?.get_mut("deployments")?.get_mut(index)
}

pub fn get_pod_spec_mut(csv: &mut Value, index: usize) -> Option<&mut Value> {
    get_deployment_mut(csv, index)?.get_path_mut(&POD_SPEC_PATH)
}

/// Converts `name` to a valid ConfigMap key. Bundle file names must be valid keys too, because OLM unpacks a bundle
/// into a ConfigMap.
pub fn sanitize_file_name(name: &str) -> String {
    name.trim_start_matches('.').replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_")
}
