//! Runs one dry-run pass and formats the result as a unified diff.

use std::sync::Arc;

use super::{config::RunMode, prepare::prepare_run, run_controller};
use crate::{
    error::InputError,
    flags::{ApplyFlags, GlobalFlags},
    object::{Json, keys},
    plan::diff,
    reconcile::Transition,
    settings::subscription::SubscriptionConfig,
};

pub struct ClusterDiff {
    /// The unified diff, with the env values of the current and the previous Subscription config redacted.
    pub text: String,
    /// The pass succeeded, and would change nothing.
    pub is_in_sync: bool,
}

pub async fn compute_diff(flags: &ApplyFlags, global_flags: &GlobalFlags) -> Result<ClusterDiff, InputError> {
    let (api, run_config) = prepare_run(flags, global_flags, RunMode::Diff)?;
    let mut summary = Box::pin(run_controller(api, run_config, Arc::default())).await;
    if let Some(error) = summary.render_error {
        return Err(error);
    }
    for live_object in summary.transitions.values().filter_map(|transition| transition.before.as_ref()) {
        let annotation = live_object.get_annotation(keys::CONFIG_ANNOTATION);
        if let Some(previous_config) = annotation.and_then(SubscriptionConfig::from_json) {
            previous_config.redact_env(&mut summary.redactor);
        }
    }
    let mut output = String::new();
    for (id, Transition { before, after }) in summary.transitions {
        output += &diff::format_unified_diff(&id, before, after, &summary.redactor)?;
    }
    Ok(ClusterDiff { is_in_sync: output.is_empty() && summary.has_succeeded, text: output })
}
