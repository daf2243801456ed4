//! The options of a `package` run, with the contents of all input files already loaded.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    bundle::{Bundle, sources::ManifestSource},
    kind_hint::KindHint,
};
use crate::{
    error::InputError, manifest::SourceFile, settings::config_kind::ConfigKind, toleration::Toleration,
    values::ChartSettings,
};

/// Resolves a set of image references to a map from reference to digest.
pub type DigestResolver<'a> = dyn Fn(&BTreeSet<String>) -> Result<BTreeMap<String, String>, InputError> + 'a;

pub struct PackageOptions<'a> {
    pub sidecar_image: String,
    pub deployment_name: Option<String>,
    pub manifests: ManifestSource,
    /// Has variants only if `manifests` is [`ManifestSource::Mounted`]. A chart's variants are in `manifests`.
    pub chart_settings: ChartSettings,
    pub targets_file: Option<SourceFile>,
    pub version: Option<semver::Version>,
    pub annotations: Vec<(String, String)>,
    /// Whether the input bundle is a generated skeleton, as opposed to a bundle passed with `--bundle`.
    pub is_generated: bool,
    pub source_namespace: Option<String>,
    pub retained_hooks: Vec<String>,
    pub allowed_secrets: Vec<String>,
    pub retained_crds: Vec<String>,
    pub env: Vec<(String, String)>,
    /// The values of `--set` and `--set-string`.
    pub chart_value_overrides: Vec<String>,
    pub related_images: Vec<(String, String)>,
    pub excluded_references: Vec<String>,
    /// `None` disables pinning image tags to digests.
    pub digest_resolver: Option<&'a DigestResolver<'a>>,
    pub replaced_containers: Vec<String>,
    pub should_retain_containers: bool,
    pub deployer_tolerations: Vec<Toleration>,
    pub allows_admission_policy: bool,
    pub config_kind: Option<ConfigKind>,
    pub kind_hints: Vec<KindHint>,
    pub run_flags: Vec<String>,
    pub previous_bundle: Option<Bundle>,
}
