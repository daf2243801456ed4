//! A temporary working directory for commands, and helpers that run `render`.

use std::{fs, path::PathBuf, process::Command};

pub use serde_json::{Value, json};

pub use crate::harness::{
    Json, parse_yaml,
    program::{CommandOutput, CommandRunner},
};

pub struct TestDirectory(tempfile::TempDir);

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.0.path().join(relative_path)
    }

    pub fn write_file(&self, relative_path: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.resolve_path(relative_path).parent().unwrap()).unwrap();
        fs::write(self.resolve_path(relative_path), content).unwrap();
        self
    }

    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = crate::harness::program::build_propagator_command(arguments);
        command.current_dir(self.0.path());
        command
    }

    pub fn run_command(&self, arguments: &str) -> CommandOutput {
        self.build_command(arguments).run_to_completion()
    }
}

pub fn try_render_manifest(manifest: impl AsRef<[u8]>, flags: &str) -> CommandOutput {
    TestDirectory::new()
        .write_file("m.yaml", manifest)
        .run_command(&format!("render -o json --manifests m.yaml {flags}"))
}

#[track_caller]
pub fn render_manifest(manifest: impl AsRef<[u8]>, flags: &str) -> Value {
    try_render_manifest(manifest, flags).assert_exit_code(0).parse_json()["items"].take()
}

/// Returns the YAML of a custom resource of kind `Thing`. `spec` is inserted verbatim as the value of its `spec` field.
pub fn build_custom_object(spec: &str) -> String {
    format!("apiVersion: example.com/v1\nkind: Thing\nmetadata: {{name: x}}\nspec: {spec}\n")
}
