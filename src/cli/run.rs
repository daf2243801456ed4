//! The `run` command.

use std::sync::Arc;

use super::{CommandResult, print_lines};
use crate::{
    controller,
    controller::{config::RunMode, prepare::prepare_run},
    flags::{GlobalFlags, RunFlags},
    serve::{health::Health, http},
};

pub async fn run_controller(flags: &RunFlags, global: &GlobalFlags) -> CommandResult {
    let mode = if flags.once { RunMode::Once } else { RunMode::Sidecar { watch_timeout_seconds: flags.watch_timeout } };
    let (api, run_config) = prepare_run(&flags.apply, global, mode)?;
    let health = Arc::new(Health::default());
    if let Some(address) = &flags.listen {
        http::start_http_server(address, health.clone()).await?;
    }
    let summary = Box::pin(controller::run_controller(api, run_config, health)).await;
    print_lines(summary.lines)?;
    Ok(summary.has_succeeded)
}
