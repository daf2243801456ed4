//! The requests that add tolerations to targets, by patch or by admission policy.

pub mod evaluation;
pub mod find;
pub mod patch;
pub mod policy;
pub mod policy_set;
mod requests;
pub mod revert_detector;
pub mod uninstalled;
