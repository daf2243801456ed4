//! Reconstructs the flags, mounted files and environment of the sidecar in a packaged bundle. Both `package` and
//! `check` validate a bundle through this model.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};

use super::bundle::{Bundle, POD_SPEC_PATH, mounts, mounts::ManifestMount, sources};
use crate::{
    error::{InputError, reject},
    flags,
    flags::{ManifestFiles, RunFlags},
    manifest::{Manifest, SourceFile, compact},
    object::{Json, keys, pod},
    render::{Renderer, references, references::TextSegment, variables::DeclaredVariables},
    settings::{deployer::Deployer, env::ProcessEnv},
    targets,
    targets::Target,
};

/// A placeholder for the install namespace, which is unknown at packaging time. The dot prevents a collision with a
/// valid namespace name.
pub const INSTALL_NAMESPACE_PLACEHOLDER: &str = "install.namespace";

// Annotations on the manifests ConfigMap. Each stores the values of a `package` flag as a comma-separated list.
pub const RETAINED_CONTAINERS_ANNOTATION: &str = "toleration-propagator/kept-containers";
pub const KINDS_ANNOTATION: &str = "toleration-propagator/kinds";
pub const ALLOWED_SECRETS_ANNOTATION: &str = "toleration-propagator/allowed-secrets";
pub const RETAINED_CRDS_ANNOTATION: &str = "toleration-propagator/kept-crds";
pub const EXCLUDED_REFERENCES_ANNOTATION: &str = "toleration-propagator/not-images";
pub const ADMISSION_POLICY_ANNOTATION: &str = "toleration-propagator/admission-policy";
pub const OPTION_ANNOTATIONS: [&str; 6] = [
    RETAINED_CONTAINERS_ANNOTATION,
    KINDS_ANNOTATION,
    ALLOWED_SECRETS_ANNOTATION,
    RETAINED_CRDS_ANNOTATION,
    EXCLUDED_REFERENCES_ANNOTATION,
    ADMISSION_POLICY_ANNOTATION,
];

/// Returns `namespace` unless it is the install namespace. Both [`INSTALL_NAMESPACE_PLACEHOLDER`] and a value that
/// consists of a single variable reference are treated as the install namespace.
pub fn get_foreign_namespace(namespace: Option<&str>) -> Option<&str> {
    namespace.filter(|name| {
        *name != INSTALL_NAMESPACE_PLACEHOLDER
            && !matches!(references::split_segments(name)[..], [TextSegment::Reference(_)])
    })
}

pub struct PackagedSidecar<'a> {
    pub bundle: &'a Bundle,
    pub deployment: &'a Value,
    pub flags: RunFlags,
    pub mounts: Vec<ManifestMount>,
    /// The bundle-relative file path and the object of the manifests ConfigMap.
    pub config_map: (&'a str, &'a Value),
    /// The source location of each manifest, for error messages. If empty, errors refer to the ConfigMap's keys.
    pub manifest_origins: Vec<String>,
    manifest_files: ManifestFiles,
    targets_file: Option<SourceFile>,
}

/// The manifests and targets of a bundle, rendered without access to a cluster.
pub struct BundleContents {
    pub renderer: Renderer,
    /// The manifests before variable substitution, with every variant of an object that depends on the settings.
    pub manifests: Vec<Manifest>,
    pub deployer: Deployer,
    pub objects: Vec<Value>,
    pub targets: Vec<Target>,
}

impl<'a> PackagedSidecar<'a> {
    pub fn from_deployment(bundle: &'a Bundle, deployment: &'a Value) -> Result<Self, InputError> {
        let flags = parse_sidecar_flags(deployment)?;
        let mounts = mounts::find_manifest_mounts(bundle, deployment)?;
        let Some(sidecar_mount) = mounts.iter().find(|mount| mount.is_mounted_by_sidecar()) else {
            reject!("the sidecar does not mount a ConfigMap that contains manifests")
        };
        let config_map_name = &sidecar_mount.config_map_name;
        let (Some(config_map), Some(files)) = (bundle.find_config_map(config_map_name), &sidecar_mount.files) else {
            reject!("the sidecar mounts the ConfigMap {config_map_name}, which is not in the bundle");
        };
        let mount_path = Path::new(sidecar_mount.get_mount_path(keys::PROGRAM_NAME).unwrap_or_default());
        let find_file = |path: &Path| files.iter().find(|file| mount_path.join(&file.name) == path).cloned();
        let mut manifest_files = Vec::new();
        for path in &flags.apply.render.manifests {
            match find_file(path) {
                Some(file) => manifest_files.push(file),
                None if path == mount_path => {
                    manifest_files
                        .extend(files.iter().filter(|file| mounts::is_manifest_file_name(&file.name)).cloned());
                }
                None => reject!("the sidecar's --manifests path {} is not mounted", path.display()),
            }
        }
        let find_flag_file = |flag: &str, path: Option<&Path>| {
            let Some(path) = path else { return Ok(None) };
            let error = InputError(format!("the sidecar's --{flag} path {} is not mounted", path.display()));
            find_file(path).map(Some).ok_or(error)
        };
        let targets_file = find_flag_file("targets", flags.apply.targets.as_deref())?;
        let settings = find_flag_file("settings", flags.apply.render.settings.as_deref())?;
        Ok(Self {
            bundle,
            deployment,
            flags,
            mounts,
            config_map,
            manifest_origins: Vec::new(),
            manifest_files: ManifestFiles { manifests: manifest_files, settings },
            targets_file,
        })
    }

    pub fn compute_digest(&self) -> String {
        self.manifest_files.compute_digest(self.targets_file.as_ref())
    }

    pub fn get_service_account(&self) -> &'a str {
        pod::get_service_account(self.deployment.get_path(&POD_SPEC_PATH)).unwrap_or("default")
    }

    pub fn iter_option_values(&self, annotation: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        iter_option_values(self.config_map.1, annotation)
    }

    pub fn render_contents(&self) -> Result<BundleContents, InputError> {
        let (deployer, process_env) = build_deployer(self.deployment)?;
        let mut renderer = self.flags.apply.render.build_renderer(&self.manifest_files, process_env)?;
        for (manifest, origin) in renderer.manifests.iter_mut().zip(&self.manifest_origins) {
            manifest.origin.clone_from(origin);
        }
        let (manifests, objects) = renderer.render_all_variants(&deployer)?;
        let targets = self.targets_file.as_ref().map(targets::load_targets).transpose()?.unwrap_or_default();
        if objects.is_empty() && targets.is_empty() {
            reject!("the sidecar's ConfigMap contains no objects and no targets");
        }
        Ok(BundleContents { renderer, manifests, deployer, objects, targets })
    }
}

pub fn parse_sidecar_flags(deployment: &Value) -> Result<RunFlags, InputError> {
    flags::parse_sidecar_arguments(&mounts::parse_sidecar_arguments(deployment)?)
}

pub fn iter_option_values<'a>(config_map: &'a Value, annotation: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    config_map.get_annotation(annotation).into_iter().flat_map(|value| value.split(','))
}

/// Converts `csv_deployment`, an entry of the CSV's `deployments`, to the Deployment that OLM creates. Also returns the
/// environment variables that the kubelet sets from the `fieldRef` `metadata.namespace`.
fn build_deployer(csv_deployment: &Value) -> Result<(Deployer, BTreeMap<String, String>), InputError> {
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": csv_deployment["spec"],
        "metadata": {"name": csv_deployment["name"], "namespace": INSTALL_NAMESPACE_PLACEHOLDER, "uid": "uid"}});
    let deployer = Deployer::from_deployment(&deployment)?;
    let process_env = deployer
        .iter_env()
        .filter(|entry| entry["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.namespace")
        .map(|entry| (entry["name"].as_text().to_owned(), INSTALL_NAMESPACE_PLACEHOLDER.to_owned()))
        .collect();
    Ok((deployer, process_env))
}

/// A previous release, which applies its manifests with either this sidecar or another container, such as a script.
pub struct PreviousRelease<'a> {
    pub bundle: &'a Bundle,
    pub deployer: &'a Value,
    /// The rendered objects that `deployer` applies.
    pub objects: Vec<Value>,
}

impl<'a> PreviousRelease<'a> {
    pub fn from_bundle(bundle: &'a Bundle) -> Result<Self, InputError> {
        let deployer = mounts::find_deployer(bundle)?;
        Ok(Self { bundle, deployer, objects: render_applied_objects(bundle, deployer)? })
    }
}

fn render_applied_objects(bundle: &Bundle, deployment: &Value) -> Result<Vec<Value>, InputError> {
    if mounts::find_sidecar(deployment).is_some() {
        return Ok(PackagedSidecar::from_deployment(bundle, deployment)?.render_contents()?.objects);
    }
    let manifest_mounts = mounts::find_manifest_mounts(bundle, deployment)?;
    let mut files = mounts::collect_mounted_files(&manifest_mounts).map_err(|error| {
        InputError(format!(
            "{error}; package the previous release with --manifests first, and pass the output to --previous"
        ))
    })?;
    files.retain(|file| mounts::is_manifest_file_name(&file.name));
    if files.is_empty() {
        reject!("the deployer of the previous release mounts no manifests");
    }
    let (deployer, process_env) = build_deployer(deployment)?;
    let manifests = compact::load_manifests(&files)?;
    let unrendered_objects: Vec<Value> = manifests.iter().map(|manifest| manifest.object.to_value()).collect();
    // A script substitutes every variable that the manifests reference, so treat all of those variables as declared.
    let declarations: Vec<_> = sources::collect_variable_names(&unrendered_objects)
        .iter()
        .filter(|name| !DeclaredVariables::default().contains(name))
        .filter_map(|name| name.parse().ok())
        .collect();
    let renderer = Renderer {
        manifests,
        declared_variables: DeclaredVariables::new(&declarations, &[])?,
        process_env: ProcessEnv { values: process_env, pod_containers: None },
        ..Renderer::default()
    };
    Ok(renderer.render_all_variants(&deployer)?.1)
}
