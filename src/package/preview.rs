//! The sidecar of a packaged bundle, as `render --bundle` runs it.

use std::path::Path;

use super::{
    bundle::{files, mounts},
    manifests::namespace::SUGGESTED_NAMESPACE_ANNOTATION,
    packaged_sidecar::{BundleContents, PackagedSidecar},
};
use crate::{
    error::{ErrorLocation, InputError, reject},
    object::Json,
    render::Renderer,
    settings::{config_kind::ConfigKind, deployer::Deployer},
};

pub struct BundlePreview {
    pub renderer: Renderer,
    pub config_kind: Option<ConfigKind>,
    deployer: Deployer,
    default_namespace: String,
}

impl BundlePreview {
    /// Reads the first sidecar of the bundle in `directory`.
    pub fn from_directory(directory: &Path) -> Result<Self, InputError> {
        let bundle = files::read_bundle(directory)?;
        let Some(deployment) =
            mounts::find_deployer(&bundle).ok().filter(|entry| mounts::find_sidecar(entry).is_some())
        else {
            reject!("{}: the bundle has no sidecar; run package on it first", directory.display());
        };
        let sidecar = PackagedSidecar::from_deployment(&bundle, deployment).with_location(directory.display())?;
        sidecar.flags.apply.render.check_digest(&sidecar.compute_digest()).with_location(directory.display())?;
        let BundleContents { renderer, deployer, .. } = sidecar.render_contents()?;
        let suggested_namespace = bundle.get_csv().get_annotation(SUGGESTED_NAMESPACE_ANNOTATION);
        Ok(Self {
            renderer,
            config_kind: sidecar.flags.apply.config_kind.clone(),
            deployer,
            default_namespace: suggested_namespace.unwrap_or("default").to_owned(),
        })
    }

    /// Returns the renderer and the deployer of an installation in `namespace`. If `namespace` is empty, the CSV's
    /// suggested namespace is used, or else `default`.
    pub fn into_installation(mut self, namespace: &str) -> (Renderer, Deployer) {
        self.deployer.namespace = if namespace.is_empty() { self.default_namespace } else { namespace.to_owned() };
        // The process environment has only the variables that the kubelet sets to the pod's namespace.
        for value in self.renderer.process_env.values.values_mut() {
            value.clone_from(&self.deployer.namespace);
        }
        (self.renderer, self.deployer)
    }
}
