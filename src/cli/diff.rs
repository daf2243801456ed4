//! The `diff` command.

use super::{CommandResult, write_stdout};
use crate::{
    controller::diff::compute_diff,
    flags::{ApplyFlags, GlobalFlags},
};

pub async fn run_diff(flags: &ApplyFlags, global: &GlobalFlags) -> CommandResult {
    let diff = compute_diff(flags, global).await?;
    write_stdout(&diff.text)?;
    Ok(diff.is_in_sync)
}
