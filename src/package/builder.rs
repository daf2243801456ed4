//! The mutable state that the steps of the packaging pipeline share.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    arguments, bundle,
    bundle::{
        Bundle, POD_SPEC_PATH, mounts,
        mounts::ManifestMount,
        sources,
        sources::{ManifestFile, ManifestSource, SETTINGS_KEY, TARGETS_KEY},
    },
    options::PackageOptions,
    packaged_sidecar,
    packaged_sidecar::{OPTION_ANNOTATIONS, PackagedSidecar},
};
use crate::{
    error::{ErrorLocation, InputError, reject},
    flags,
    manifest::{Manifest, SourceFile},
    object::{Json, keys},
    render::variables::DeclaredVariables,
    settings::arguments::SidecarArguments,
    values::ChartSettings,
};

pub struct BundleBuilder<'a> {
    pub options: &'a PackageOptions<'a>,
    /// The unmodified entry of the deployer Deployment in the input CSV.
    pub original_deployer: &'a Value,
    /// The index of the deployer in the CSV's `deployments`.
    pub deployer_index: usize,
    pub mounts: Vec<ManifestMount>,
    /// The output bundle. Contains the input CSV until [`Self::assemble_csv`] is called.
    pub output: Bundle,
    /// The output CSV, without the deployer's pod spec, which is stored in `pod_spec`.
    pub csv: Value,
    pub pod_spec: Value,
    pub manifest_files: Vec<ManifestFile>,
    /// The variants are in `manifest_files`.
    pub chart_settings: ChartSettings,
    pub targets_file: Option<SourceFile>,
    /// The input files that are not manifests, such as the script that previously applied the manifests.
    pub non_manifest_files: Vec<SourceFile>,
    /// The containers that mount the manifests in the input bundle.
    pub previous_containers: Vec<Value>,
    pub sidecar_image: String,
    /// The arguments of the sidecar container.
    pub arguments: SidecarArguments,
    /// The `env` entries of the sidecar container, by name.
    pub env: BTreeMap<String, Value>,
    /// The option values from this and previous runs of `package`, keyed by the annotation that stores each option.
    pub stored_options: BTreeMap<&'static str, BTreeSet<String>>,
    pub notes: Vec<String>,
}

impl<'a> BundleBuilder<'a> {
    pub fn new(input: &'a Bundle, options: &'a PackageOptions<'a>) -> Result<Self, InputError> {
        let deployer_index = mounts::find_deployer_index(input, options.deployment_name.as_deref())?;
        let original_deployer = bundle::get_deployments(input.get_csv()).get(deployer_index).unwrap_or(&Value::Null);
        let mut csv = input.get_csv().clone();
        let mut pod_spec = match bundle::get_pod_spec_mut(&mut csv, deployer_index) {
            Some(pod_spec) if pod_spec.is_object() => pod_spec.take(),
            _ => reject!("{}: the Deployment {} has no pod spec", input.csv_file, original_deployer["name"]),
        };
        // Reset an existing sidecar container to its name, which preserves its index in `containers`.
        if mounts::find_sidecar(original_deployer).is_some() {
            pod_spec.upsert_named_item(&["containers"], json!({"name": keys::PROGRAM_NAME}));
        }
        let mounts = mounts::find_manifest_mounts(input, original_deployer)?;
        let (mut manifest_files, mut non_manifest_files) = load_input_files(&options.manifests, &mounts)?;
        non_manifest_files.retain(|file| file.name != TARGETS_KEY && file.name != SETTINGS_KEY);
        let mut chart_settings = options.chart_settings.clone();
        sources::unpack_variants(&mut manifest_files, &mut chart_settings)?;
        let notes =
            non_manifest_files.iter().map(|file| format!("omitted the file {}: not a manifest", file.name)).collect();

        let sidecar_mount = mounts.iter().find(|mount| mount.is_mounted_by_sidecar());
        let previous_targets_file =
            sidecar_mount.and_then(|mount| mount.files.as_ref()?.iter().find(|file| file.name == TARGETS_KEY));
        let targets_file = options.targets_file.as_ref().or(previous_targets_file).cloned();
        let previous_config_map = sidecar_mount
            .and_then(|mount| input.find_config_map(&mount.config_map_name))
            .map_or(&Value::Null, |(_, config_map)| config_map);
        let stored_options = OPTION_ANNOTATIONS.map(|annotation| {
            let values = packaged_sidecar::iter_option_values(previous_config_map, annotation);
            (annotation, values.map(str::to_owned).collect())
        });
        let previous_arguments = mounts::parse_sidecar_arguments(original_deployer)?;
        Ok(Self {
            options,
            original_deployer,
            deployer_index,
            mounts,
            output: input.clone(),
            csv,
            pod_spec,
            manifest_files,
            chart_settings,
            targets_file,
            non_manifest_files,
            previous_containers: Vec::new(),
            sidecar_image: options.sidecar_image.clone(),
            arguments: arguments::merge_arguments(&previous_arguments, &options.run_flags)?,
            env: BTreeMap::new(),
            stored_options: stored_options.into(),
            notes,
        })
    }

    pub fn get_deployer_name(&self) -> &'a str {
        self.original_deployer["name"].as_text()
    }

    pub fn get_package_name(&self) -> String {
        self.output.get_package_name().unwrap_or(self.get_deployer_name()).to_owned()
    }

    /// Returns the sidecar container in the input bundle, or `Value::Null` if the input has no sidecar.
    pub fn get_previous_sidecar(&self) -> &'a Value {
        mounts::find_sidecar(self.original_deployer).unwrap_or(&Value::Null)
    }

    pub fn get_original_pod_spec(&self) -> &'a Value {
        self.original_deployer.get_path(&POD_SPEC_PATH)
    }

    pub fn iter_option_values(&self, annotation: &str) -> impl Iterator<Item = &str> {
        self.stored_options.get(annotation).into_iter().flatten().map(String::as_str)
    }

    pub fn get_declared_variables(&self) -> Result<DeclaredVariables, InputError> {
        let tokens = arguments::build_container_args(&self.arguments, self.get_deployer_name())?;
        flags::parse_sidecar_arguments(&SidecarArguments::new(tokens))?.apply.render.build_declared_variables()
    }

    pub fn iter_manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.manifest_files.iter().flat_map(|file| &file.manifests)
    }

    pub fn iter_objects(&self) -> impl Iterator<Item = &Value> {
        self.iter_manifests().map(|manifest| &manifest.object)
    }

    pub fn iter_objects_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.manifest_files.iter_mut().flat_map(|file| &mut file.manifests).map(|manifest| &mut manifest.object)
    }

    /// Removes the manifests that match `predicate` from `manifest_files`, and returns their objects.
    pub fn extract_objects(&mut self, predicate: impl Fn(&Manifest) -> bool) -> Vec<Value> {
        self.manifest_files
            .iter_mut()
            .flat_map(|file| file.manifests.extract_if(.., |manifest| predicate(manifest)))
            .map(|manifest| manifest.object)
            .collect()
    }

    /// Sets the deployer's `spec.strategy` to `Recreate`. Adds a note with `reason` if the strategy changes.
    pub fn set_recreate_strategy(&mut self, reason: &str) {
        if let Some(deployer) = bundle::get_deployment_mut(&mut self.csv, self.deployer_index)
            && deployer["spec"]["strategy"]["type"] != "Recreate"
        {
            deployer.set_path(&["spec", "strategy"], json!({"type": "Recreate"}));
            self.notes.push(format!("set the deployer's strategy to Recreate: {reason}"));
        }
    }

    /// Parses `output` as `check` does, except that error locations refer to the input files.
    pub fn to_packaged_sidecar(&self) -> Result<PackagedSidecar<'_>, InputError> {
        let deployment =
            bundle::get_deployments(self.output.get_csv()).get(self.deployer_index).unwrap_or(&Value::Null);
        let mut sidecar =
            PackagedSidecar::from_deployment(&self.output, deployment).with_location(&self.output.csv_file)?;
        let constant_manifests = self.iter_manifests().filter(|manifest| manifest.combinations.is_none());
        sidecar.manifest_origins = constant_manifests.map(|manifest| manifest.origin.clone()).collect();
        Ok(sidecar)
    }

    /// Copies `pod_spec` into `csv`, and `csv` into `output`.
    pub fn assemble_csv(&mut self) -> Result<(), InputError> {
        if let Some(pod_spec) = bundle::get_pod_spec_mut(&mut self.csv, self.deployer_index) {
            pod_spec.clone_from(&self.pod_spec);
        }
        self.output.set_csv(&self.csv)
    }
}

/// Returns the manifest files and the non-manifest files of `source`.
fn load_input_files(
    source: &ManifestSource,
    mounts: &[ManifestMount],
) -> Result<(Vec<ManifestFile>, Vec<SourceFile>), InputError> {
    match source {
        ManifestSource::Files { manifests, non_manifest_files } => {
            Ok((sources::load_manifest_files(manifests)?, non_manifest_files.clone()))
        }
        ManifestSource::Chart(objects) | ManifestSource::Kustomization(objects) => {
            Ok((sources::group_objects_by_file(objects)?, Vec::new()))
        }
        ManifestSource::Mounted => {
            let mounted_files = mounts::collect_mounted_files(mounts)
                .map_err(|error| InputError(format!("{error}; pass --manifests PATH")))?;
            let (manifest_files, non_manifest_files): (Vec<_>, Vec<_>) =
                mounted_files.into_iter().partition(|file| mounts::is_manifest_file_name(&file.name));
            Ok((sources::load_manifest_files(&manifest_files)?, non_manifest_files))
        }
    }
}
