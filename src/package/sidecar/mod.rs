//! The steps that add the sidecar container, its manifests and its targets to the deployer's pod, and their `check` rules.

pub mod container;
pub mod deployer;
pub mod targets;
