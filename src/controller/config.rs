//! The validated configuration of the `run` and `diff` commands.

use std::collections::BTreeSet;

use crate::{
    cluster::api::WriteMode,
    plan::record::inventory::InventoryEntry,
    render::Renderer,
    settings::{claim::ProcessOrigin, config_kind::ConfigKind},
    targets::Target,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunMode {
    Sidecar { watch_timeout_seconds: u32 },
    Once,
    Diff,
}

impl RunMode {
    pub fn is_single_pass(self) -> bool {
        !matches!(self, Self::Sidecar { .. })
    }

    pub fn get_write_mode(self) -> WriteMode {
        if self == Self::Diff { WriteMode::DryRun } else { WriteMode::Write }
    }
}

/// The command-line flags, with every input file read and validated.
#[derive(Debug)]
pub struct RunConfig {
    pub mode: RunMode,
    pub deployment_name: String,
    pub renderer: Renderer,
    pub config_kind: Option<ConfigKind>,
    pub targets: Vec<Target>,
    pub process_origin: ProcessOrigin,
    pub take_over_managers: Vec<String>,
    pub is_prune_enabled: bool,
    /// The names of the manifest files and directories that are empty.
    pub empty_manifest_files: Vec<String>,
    /// The inventory entries specified with `--prune-kind` and `--prune-object`.
    pub prune_entries: BTreeSet<InventoryEntry>,
    pub cluster_owner: Option<String>,
    pub previous_cluster_owner: Option<String>,
    pub bundle_role: Option<String>,
}

impl RunConfig {
    /// Returns the reason to suspend pruning if the manifests may be incomplete, in which case an object that is
    /// missing from the manifests must not be deleted.
    pub fn find_prune_suspension(&self) -> Option<String> {
        if let Some(name) = self.empty_manifest_files.first() {
            Some(format!("the manifest input {name} is empty; restore its content or remove it"))
        } else if !self.renderer.has_manifests() {
            Some("there are no manifests; delete the object manually if it is obsolete".to_owned())
        } else {
            None
        }
    }
}
