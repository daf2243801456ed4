//! The inputs of `package`: a rendered Helm chart or kustomization, and the skeleton that replaces a missing `--bundle`.

pub mod chart;
pub mod kustomize;
pub mod skeleton;

use std::{io::ErrorKind, process::Command};

use crate::{
    error::{InputError, reject},
    manifest::SourceFile,
};

/// Runs `command` and returns its stdout. `flag` is the `package` flag that requires the program, for error messages.
fn capture_output(command: &mut Command, flag: &str) -> Result<SourceFile, InputError> {
    let program = command.get_program().to_string_lossy().into_owned();
    let command_name = format!("{program} {}", command.get_args().next().unwrap_or_default().display());
    match command.output() {
        Ok(output) if output.status.success() => Ok(SourceFile { name: command_name, bytes: output.stdout }),
        Ok(output) => reject!("{command_name} failed: {}", String::from_utf8_lossy(&output.stderr).trim()),
        Err(error) if error.kind() == ErrorKind::NotFound => reject!("{flag} requires {program}, which is not on PATH"),
        Err(error) => reject!("cannot run {program}: {error}"),
    }
}
