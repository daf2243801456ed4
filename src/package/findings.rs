//! The findings and notes that `check` reports.

use std::fmt;

use clap::ValueEnum;

pub const REPACKAGE_FIX: &str = "run package again";

/// The ID of a `check` rule. Users' scripts depend on the `name` values, so they must never change.
/// docs/check.md describes each ID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum FindingId {
    #[value(name = "no-sidecar")]
    NoSidecar,
    #[value(name = "sidecar")]
    Sidecar,
    #[value(name = "stale-digest")]
    StaleDigest,
    #[value(name = "two-appliers")]
    TwoAppliers,
    #[value(name = "render")]
    Render,
    #[value(name = "rbac")]
    Rbac,
    #[value(name = "cluster-wide-rights")]
    ClusterWidePermissions,
    #[value(name = "cluster-owner")]
    ClusterOwner,
    #[value(name = "sidecar-blocks-pod")]
    SidecarBlocksPod,
    #[value(name = "helm-hook")]
    HelmHook,
    #[value(name = "duplicate-env")]
    DuplicateEnv,
    #[value(name = "namespace")]
    Namespace,
    #[value(name = "crd-in-manifests")]
    CrdInManifests,
    #[value(name = "crd-not-owned")]
    CrdNotOwned,
    #[value(name = "crd-missing")]
    CrdMissing,
    #[value(name = "crd-not-kept")]
    CrdNotRetained,
    #[value(name = "crd-deleted")]
    CrdDeleted,
    #[value(name = "unsafe-skip")]
    UnsafeSkip,
    #[value(name = "platform-crd")]
    PlatformCrd,
    #[value(name = "config-crd")]
    ConfigCrd,
    #[value(name = "config-kind")]
    ConfigKind,
    #[value(name = "config-schema")]
    ConfigSchema,
    #[value(name = "moved-setting")]
    MovedSetting,
    #[value(name = "scc")]
    Scc,
    #[value(name = "shared-secret")]
    SharedSecret,
    #[value(name = "image-not-related")]
    ImageNotRelated,
    #[value(name = "target")]
    Target,
    #[value(name = "unsupported-kind")]
    UnsupportedKind,
    #[value(name = "size")]
    Size,
    #[value(name = "subfolder")]
    Subdirectory,
    #[value(name = "several-documents")]
    SeveralDocuments,
    #[value(name = "immutable-field")]
    ImmutableField,
    #[value(name = "same-version")]
    SameVersion,
    #[value(name = "downgrade")]
    Downgrade,
    #[value(name = "upgrade-edge")]
    UpgradeEdge,
    #[value(name = "channel")]
    Channel,
    #[value(name = "runs-twice")]
    RunsTwice,
    #[value(name = "renamed-deployer")]
    RenamedDeployer,
    #[value(name = "other-package")]
    OtherPackage,
    #[value(name = "record")]
    Record,
    #[value(name = "image-not-pinned")]
    ImageNotPinned,
    #[value(name = "feature-annotation")]
    FeatureAnnotation,
    #[value(name = "bundle-annotation")]
    BundleAnnotation,
    #[value(name = "network-policy")]
    NetworkPolicy,
    #[value(name = "csv-name")]
    CsvName,
    #[value(name = "csv-field")]
    CsvField,
    #[value(name = "bundle-object")]
    BundleObject,
    #[value(name = "yamllint")]
    Yamllint,
}

impl fmt::Display for FindingId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| formatter.write_str(value.get_name()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub id: FindingId,
    pub file: String,
    pub message: String,
    pub fix: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {} [{}]\n  fix: {}", self.file, self.message, self.id, self.fix)
    }
}

#[derive(Debug, Default)]
pub struct Findings {
    pub problems: Vec<Finding>,
    /// Informational messages, which do not cause `check` to fail.
    pub notes: Vec<String>,
}

impl Findings {
    pub fn add_finding(&mut self, id: FindingId, file: &str, message: impl fmt::Display, fix: impl fmt::Display) {
        let finding = Finding { id, file: file.to_owned(), message: message.to_string(), fix: fix.to_string() };
        if !self.problems.contains(&finding) {
            self.problems.push(finding);
        }
    }
}
