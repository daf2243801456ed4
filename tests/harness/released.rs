//! The binaries of earlier releases, built from this repository's history.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use super::{
    program::{CommandRunner, remove_cargo_variables},
    tools::get_cache_directory,
};

/// The commit that defines each stored format.
pub const FORMAT_1_COMMIT: &str = "8197d68";
pub const FORMAT_2_COMMIT: &str = "c568e71";

/// Builds `commit` on first use, which takes a few minutes.
pub fn get_released_binary(commit: &str) -> PathBuf {
    let directory = get_cache_directory().join("releases");
    fs::create_dir_all(&directory).unwrap();
    let lock = File::create(directory.join("lock")).unwrap();
    lock.lock().unwrap();
    let binary = directory.join(commit);
    if !binary.exists() {
        let source = tempfile::tempdir().unwrap();
        let archive = source.path().join("source.tar");
        let mut git = Command::new("git");
        git.args(["-C", env!("CARGO_MANIFEST_DIR"), "archive", commit, "--output"])
            .arg(&archive)
            .run_to_completion()
            .assert_exit_code(0);
        // Cargo compares modification times, and both releases share one target directory.
        Command::new("tar")
            .args(["--extract", "--touch", "--file"])
            .arg(&archive)
            .current_dir(&source)
            .run_to_completion()
            .assert_exit_code(0);
        let target_directory = directory.join("target");
        remove_cargo_variables(&mut Command::new(env!("CARGO")))
            .args(["build", "--locked"])
            .env("CARGO_TARGET_DIR", &target_directory)
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .current_dir(&source)
            .run_to_completion()
            .assert_exit_code(0);
        fs::rename(target_directory.join("debug/toleration-propagator"), &binary).unwrap();
    }
    binary
}

/// Returns a copy of `command` that runs `program`.
pub fn replace_program(command: &Command, program: PathBuf) -> Command {
    let mut replaced = super::program::build_isolated_command(program);
    replaced.args(command.get_args()).envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    if let Some(directory) = command.get_current_dir() {
        replaced.current_dir(directory);
    }
    replaced
}
