//! The `package` command.

use super::{CommandError, CommandResult, print_lines};
pub use crate::package::command::flags::PackageFlags;
use crate::{
    flags::GlobalFlags,
    package::command::{PackageError, write_package},
};

pub fn run_package(flags: &PackageFlags, global: &GlobalFlags) -> CommandResult {
    let notes = write_package(flags, global.request_timeout).map_err(|error| match error {
        PackageError::InvalidInput(error) => CommandError::InvalidInput(error),
        PackageError::LockWrite(error) => CommandError::Failed(error.0),
    })?;
    print_lines(notes)?;
    Ok(true)
}
