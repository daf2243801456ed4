//! Compares the binary's public identifiers with golden files. This file must not import from the library crate.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    process::{Command, Output},
};

use serde_json::{Value, json};

use crate::harness::{
    golden::{assert_golden_json, assert_golden_text, get_golden_path, normalize_json},
    program::get_binary_path,
};

/// Runs the binary with `arguments` in `tests/golden/input`.
fn run_binary(arguments: &str) -> Output {
    let mut command = Command::new(get_binary_path());
    command.env_clear().env("KUBECONFIG", "/nonexistent").current_dir(get_golden_path("input"));
    command.args(arguments.split_whitespace()).output().unwrap()
}

#[track_caller]
fn read_stdout(arguments: &str) -> String {
    let output = run_binary(arguments);
    assert!(!output.stdout.is_empty(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the flags and positional arguments of `command`, each with its value name and possible values.
fn list_arguments(command: &str) -> Vec<String> {
    let help = read_stdout(&format!("{command} -h"));
    let mut arguments: Vec<String> = Vec::new();
    for line in help.lines().filter(|line| line.starts_with("  ")) {
        let trimmed_line = line.trim_start();
        if line.len() - trimmed_line.len() <= 6 && trimmed_line.starts_with(['-', '<', '[']) {
            arguments.push(trimmed_line.split("  ").next().unwrap().to_owned());
        }
        if let Some((_, values)) = trimmed_line.split_once("[possible values: ") {
            arguments.last_mut().unwrap().push_str(&format!(" [{values}"));
        }
    }
    arguments.sort();
    arguments
}

#[test]
fn commands_and_flags_match_the_golden_file() {
    let help = read_stdout("-h");
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = lines.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let arguments: BTreeMap<_, _> = commands.chain([""]).map(|name| (name, list_arguments(name))).collect();
    assert_golden_json("flags.json", json!(arguments));
}

#[test]
fn check_ids_match_the_golden_file() {
    let script = read_stdout("completions bash");
    let line = script.lines().skip_while(|line| line.trim() != "--ignore)").nth(1).unwrap();
    let mut ids: Vec<_> = line.split('"').nth(1).unwrap().split(' ').collect();
    ids.sort_unstable();
    assert_golden_text("check-ids.txt", &(ids.join("\n") + "\n"));
}

#[test]
fn targets_file_keys_match_the_golden_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("targets.yaml");
    fs::write(&path, "- {unknown: x}").unwrap();
    let output = run_binary(&format!("tolerate --toleration a --targets {}", path.display()));
    // serde lists the accepted keys in backticks. `startWith` is parsed separately, and pinned by input/targets.yaml.
    let stderr = String::from_utf8(output.stderr).unwrap();
    let mut keys: Vec<_> = stderr.split('`').skip(1).step_by(2).filter(|key| *key != "unknown").collect();
    keys.sort_unstable();
    assert_golden_text("targets-keys.txt", &(keys.join("\n") + "\n"));
}

#[test]
fn status_json_matches_the_golden_file() {
    let status = serde_json::from_str(&read_stdout("status -f status.yaml -n logs -o json")).unwrap();
    assert_golden_json("status.json", normalize_json(&status, &["reason", "fix", "problems"]));
}

fn read_yaml(path: &Path) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

#[test]
fn bundle_annotations_and_check_json_match_the_golden_files() {
    let directory = tempfile::tempdir().unwrap();
    let bundle = directory.path().join("bundle");
    let output = run_binary(&format!(
        "package --image example.com/sidecar:1 --manifests package.yaml --name agent --version 1.0.0 \
         --kind Thing.example.com=things:namespaced --allow-secret token --not-image example.com/text:1 \
         --keep-crd widgets.example.com --admission-policy --out {} -- --targets package-targets.yaml",
        bundle.display()
    ));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut annotations = json!({"metadata": read_yaml(&bundle.join("metadata/annotations.yaml"))});
    for entry in fs::read_dir(bundle.join("manifests")).unwrap() {
        let object = read_yaml(&entry.unwrap().path());
        let metadata = &object["metadata"];
        let key = format!("{}/{}", object["kind"].as_str().unwrap(), metadata["name"].as_str().unwrap());
        annotations[key] = json!({"labels": metadata["labels"], "annotations": metadata["annotations"]});
    }
    assert_golden_json("bundle.json", normalize_json(&annotations, &["createdAt", "description"]));

    let mut report: Value =
        serde_json::from_str(&read_stdout(&format!("check --certified -o json {}", bundle.display()))).unwrap();
    report["findings"].as_array_mut().unwrap().truncate(1);
    assert_golden_json("check.json", normalize_json(&report, &["id", "file", "message", "fix", "notes"]));
}
