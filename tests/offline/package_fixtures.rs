//! Fixtures for `package` and `check`: manifest builders, and `TestDirectory` methods that create and read bundles.

use std::{fs, path::Path};

use toleration_propagator::package::bundle::files;

use crate::harness::{
    bundle::{Bundle, EXAMPLE_CHART_PATH, build_search_path},
    program::build_isolated_command,
    tools::ensure_tool,
};
pub use crate::test_directory::*;

/// The `package` flags that a new bundle requires if no chart supplies its name and version.
pub const NEW_BUNDLE_FLAGS: &str = "--name agent --version 1.0.0";

/// Returns a DaemonSet with `pod_fields` in its pod spec and `container_fields` in its only container.
/// Both are YAML flow mapping entries.
pub fn build_daemon_set_yaml(pod_fields: &str, container_fields: &str) -> String {
    format!(
        "---\n{{apiVersion: apps/v1, kind: DaemonSet, metadata: {{name: agent}}, spec: {{template: {{spec: \
         {{containers: [{{name: main, image: 'example.com/agent:1', {container_fields}}}], {pod_fields}}}}}}}}}\n"
    )
}

pub fn build_object_yaml(api_version: &str, kind: &str, metadata: &str, body: &str) -> String {
    format!("---\napiVersion: {api_version}\nkind: {kind}\nmetadata: {{{metadata}}}\n{body}\n")
}

pub fn build_rbac_yaml(kind: &str, metadata: &str, body: &str) -> String {
    build_object_yaml("rbac.authorization.k8s.io/v1", kind, metadata, body)
}

impl TestDirectory {
    /// Creates a directory that contains a copy of the example chart in `chart/`.
    pub fn with_chart() -> Self {
        let directory = Self::new();
        build_isolated_command("/bin/cp")
            .args(["-r", EXAMPLE_CHART_PATH])
            .arg(directory.resolve_path("chart"))
            .run_to_completion()
            .assert_exit_code(0);
        directory
    }

    pub fn run_package(&self, flags: &str) -> CommandOutput {
        let mut command = self.build_command(&format!("package --image example.com/sidecar:1 {flags}"));
        command
            .env("PATH", build_search_path(&["helm", "kubectl"]))
            .env("HOME", self.resolve_path(""))
            .run_to_completion()
    }

    /// Packages `manifests` into `out/`, and asserts that the bundle passes `check`.
    #[track_caller]
    pub fn package_manifests(&self, manifests: &str, flags: &str) -> CommandOutput {
        let output = self
            .write_file("m.yaml", manifests)
            .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out out --force {flags}"))
            .assert_exit_code(0);
        self.run_command("check out").assert_exit_code(0);
        output
    }

    pub fn read_bundle(&self, relative_path: &str) -> Bundle {
        Bundle::from_directory(&self.resolve_path(relative_path))
    }

    pub fn read_files(&self, relative_path: &str) -> Vec<(String, String)> {
        read_directory_files(&self.resolve_path(relative_path))
    }

    /// Replaces the first occurrence of `from` with `to` in the first file of `out/` whose path contains `name_part`.
    #[track_caller]
    pub fn replace_in_output_file(&self, name_part: &str, from: &str, to: &str) -> &Self {
        let (name, text) = self.read_files("out").into_iter().find(|(name, _)| name.contains(name_part)).unwrap();
        assert!(text.contains(from), "no {from:?} in {text}");
        self.write_file(&format!("out/{name}"), text.replacen(from, to, 1))
    }

    pub fn read_file(&self, relative_path: &str) -> String {
        fs::read_to_string(self.resolve_path(relative_path)).unwrap()
    }

    /// Runs `check` with `flags`, and returns the sorted, deduplicated finding ids.
    #[track_caller]
    pub fn list_finding_ids(&self, flags: &str) -> Vec<String> {
        let output = self.run_command(&format!("check -o json {flags}"));
        let mut ids: Vec<String> = output.parse_json()["findings"]
            .as_items()
            .iter()
            .map(|finding| finding["id"].as_text().to_owned())
            .collect();
        output.assert_exit_code((!ids.is_empty()).into());
        ids.sort();
        ids.dedup();
        ids
    }

    /// Runs yamllint on `relative_path` with the certification pipeline's configuration.
    pub fn run_yamllint(&self, relative_path: &str) -> CommandOutput {
        let config = "{extends: default, rules: {line-length: {max: 180, level: warning}, indentation: {indent-sequences: whatever}}}";
        build_isolated_command(ensure_tool("yamllint"))
            .args(["--no-warnings", "-d", config])
            .arg(self.resolve_path(relative_path))
            .run_to_completion()
    }
}

pub fn read_directory_files(path: &Path) -> Vec<(String, String)> {
    files::read_bundle(path)
        .unwrap()
        .files
        .into_iter()
        .map(|(name, bytes)| (name, String::from_utf8(bytes).unwrap()))
        .collect()
}
