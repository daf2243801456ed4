//! The output of `check`, its certification and upgrade rules, and the file system guards of `check` and `package`.

use std::{fs, os::unix::fs::symlink};

use clap::ValueEnum;
use toleration_propagator::package::findings::FindingId;

use crate::package_fixtures::*;

const CSV_FILE_NAME_PART: &str = "clusterserviceversion";

/// Returns a directory with a bundle in `out/` that passes `check --certified`.
fn create_certifiable_bundle() -> TestDirectory {
    let directory = TestDirectory::new();
    let digest = format!("sha256:{}", "0".repeat(64));
    directory.write_file(
        "images.lock",
        json!({"images": {"example.com/agent:1": digest, "example.com/sidecar:1": digest}}).to_string(),
    );
    directory.package_manifests(
        &(build_daemon_set_yaml("", "") + &build_rbac_yaml("ClusterRole", "name: reader", "")),
        "--lock images.lock",
    );
    directory
}

#[test]
fn check_certified_runs_the_static_certification_checks() {
    let valid_directory = create_certifiable_bundle();
    valid_directory.run_command("check out --certified").assert_exit_code(0);
    let copy_bundle = || {
        let directory = TestDirectory::new();
        valid_directory
            .read_files("out")
            .iter()
            .for_each(|(name, text)| _ = directory.write_file(&format!("out/{name}"), text));
        directory
    };
    let build_annotation_edit =
        |line: &str| (CSV_FILE_NAME_PART, "    capabilities:", format!("    {line}\n    capabilities:"));
    let build_spec_edit = |line: &str| (CSV_FILE_NAME_PART, "  displayName:", format!("  {line}\n  displayName:"));
    for ((file, from, to), expected_ids) in [
        (build_annotation_edit("containerImage: example.com/agent:1"), &["image-not-pinned", "image-not-related"][..]),
        (build_annotation_edit("features.operators.openshift.io/csi: 'yes'"), &["feature-annotation"]),
        (build_annotation_edit("features.operators.openshift.io/cni: true"), &["feature-annotation"]),
        (build_annotation_edit("categories: Storage, Gadgets"), &["csv-field"]),
        ((CSV_FILE_NAME_PART, "\"AgentConfig\"", "\"Unowned\"".into()), &["csv-field"]),
        ((CSV_FILE_NAME_PART, "Basic Install", "Everything".into()), &["csv-field"]),
        ((CSV_FILE_NAME_PART, "\"1.30.0\"", "v1.30".into()), &["csv-field"]),
        ((CSV_FILE_NAME_PART, "\"1.0.0\"", "0.0.0".into()), &["csv-field"]),
        (build_spec_edit("maintainers: [{name: A}]"), &["csv-field"]),
        (build_spec_edit("icon: [{base64data: '', mediatype: ''}]"), &["csv-field"]),
        (build_spec_edit("replaces: agent.v1.0.0"), &["csv-name"]),
        (
            (CSV_FILE_NAME_PART, "    owned:", "    owned:\n    - {name: as.example.com, kind: A, version: v1}".into()),
            &["crd-missing"],
        ),
        ((CSV_FILE_NAME_PART, "name: agent.v1", "name: Agent.v1".into()), &["csv-name"]),
        (("annotations.yaml", "v4.17", "v4.17-".into()), &["bundle-annotation"]),
        (
            (CSV_FILE_NAME_PART, "- --bundle-role=toleration-propagator-agent", "- --prune".into()),
            &["cluster-wide-rights", "rbac"],
        ),
    ] {
        assert_eq!(
            copy_bundle().replace_in_output_file(file, from, &to).list_finding_ids("out --certified"),
            expected_ids,
            "{to}"
        );
    }
    let build_config_map = |name: &str| build_object_yaml("v1", "ConfigMap", &format!("name: {name}"), "data: {}");
    for (file, text, expected_id) in [
        (
            "policy.yaml",
            build_object_yaml("networking.k8s.io/v1", "NetworkPolicy", "name: a", "spec: {}"),
            "network-policy",
        ),
        ("sub/a.yaml", build_config_map("a"), "subfolder"),
        ("README.md", "# Mine\n".to_owned(), "bundle-object"),
        ("pod.txt", build_object_yaml("v1", "Pod", "name: a", ""), "unsupported-kind"),
        ("two.yaml", build_config_map("a") + &build_config_map("b"), "several-documents"),
        (
            "account.yaml",
            build_object_yaml("v1", "ServiceAccount", "name: agent-deployer", "secrets: []"),
            "bundle-object",
        ),
        (
            "budget.yaml",
            build_object_yaml("policy/v1", "PodDisruptionBudget", "name: a", "spec: {maxUnavailable: 0}"),
            "bundle-object",
        ),
    ] {
        assert_eq!(
            copy_bundle().write_file(&format!("out/manifests/{file}"), text).list_finding_ids("out --certified"),
            [expected_id]
        );
    }
}

#[test]
fn a_finding_has_an_id_that_is_documented_and_can_be_ignored() {
    let directory = create_certifiable_bundle();
    directory.write_file("out/manifests/sub/notes.txt", "");
    let findings = directory.run_command("check out -o json").assert_exit_code(1).parse_json()["findings"].take();
    let [finding] = findings.as_items() else { panic!("{findings}") };
    assert_eq!(
        finding.iter_fields().map(|(key, _)| key.as_str()).collect::<Vec<_>>(),
        ["id", "file", "message", "fix"]
    );
    assert_eq!((finding["id"].as_text(), finding["file"].as_text()), ("subfolder", "manifests/sub"));
    directory.run_command("check out").assert_exit_code(1).assert_output_contains("[subfolder]");
    directory.run_command("check out --ignore subfolder").assert_exit_code(0);
    directory.run_command("check out --ignore subfolders").assert_exit_code(2);
    for id in FindingId::value_variants() {
        assert!(include_str!("../../docs/check.md").contains(&format!("`{id}`")), "{id}");
    }
}

#[test]
fn check_reports_an_upgrade_with_a_missing_edge_or_owner() {
    let directory = create_certifiable_bundle();
    let check_next_release = |flags: &str| {
        directory.run_package(&format!("--manifests next.yaml --out next --force {flags}")).assert_exit_code(0);
        directory.list_finding_ids("next --previous out")
    };
    directory.write_file("next.yaml", build_daemon_set_yaml("", "args: [new]"));
    assert_eq!(check_next_release("--name agent --version 1.1.0 --previous out"), [""; 0]);
    assert_eq!(directory.read_bundle("next").get_csv()["spec"]["replaces"], "agent.v1.0.0");
    assert_eq!(check_next_release("--bundle out --version 1.1.0 --previous out"), [""; 0]);
    assert_eq!(check_next_release("--name agent --version 1.0.0 --previous out"), ["same-version"]);
    assert_eq!(check_next_release("--name agent --version 1.1.0"), ["cluster-owner", "upgrade-edge"]);
    assert_eq!(check_next_release("--name agent --version 1.1.0 --previous out -- --record other"), ["record"]);
    assert_eq!(
        check_next_release("--name agent --version 1.1.0 --previous out --deployment renamed"),
        ["renamed-deployer"]
    );
    assert_eq!(check_next_release("--name other --version 1.1.0 --previous out"), ["other-package"]);
    directory.run_command("check out --previous out").assert_exit_code(0).assert_output_excludes("is the only owner");
    directory.package_manifests(&build_object_yaml("v1", "ServiceAccount", "name: agent-deployer", ""), "");
    directory.run_command("check out").assert_output_contains("the Deployment is the only owner of the objects");
}

#[test]
fn a_renamed_deployer_must_run_before_olm_deletes_the_sole_owner() {
    let directory = create_certifiable_bundle();
    directory.replace_in_output_file(CSV_FILE_NAME_PART, "- --record=toleration-propagator-agent", "- --prune");
    for (strategy, is_safe) in [
        ("{}", true),
        ("{maxUnavailable: 50%}", true),
        ("{maxUnavailable: 1}", false),
        ("{maxUnavailable: 100%}", false),
        ("{maxSurge: 0}", false),
    ] {
        for (name, text) in directory.read_files("out") {
            let renamed = text.replacen("- name: agent-deployer", "- name: renamed", 1);
            directory.write_file(
                &format!("in/{name}"),
                renamed.replace("type: Recreate", &format!("rollingUpdate: {strategy}")),
            );
        }
        directory.run_package("--bundle in --version 2.0.0 --out plain --force").assert_exit_code(0);
        assert_eq!(
            directory.list_finding_ids("plain --previous out --ignore upgrade-edge"),
            if is_safe { &[][..] } else { &["renamed-deployer"] },
            "{strategy}"
        );
        directory.run_package("--bundle in --version 2.0.0 --previous out --out next --force").assert_exit_code(0);
        directory.run_command("check next --previous out").assert_exit_code(0);
        assert_eq!(
            directory.read_bundle("next").get_deployment()["spec"]["strategy"] == parse_yaml("{type: Recreate}"),
            !is_safe
        );
    }
}

#[test]
fn force_overwrites_only_bundle_files() {
    let directory = create_certifiable_bundle();
    let unrelated_files = ["src/main.go", "manifests/README.md", "metadata/notes.txt", "deploy.yaml", ".git/HEAD"];
    for name in unrelated_files {
        directory.write_file(&format!("out/{name}"), "mine\n");
    }
    let previous_config_map_name = directory.read_bundle("out").get_single_object("ConfigMap").get_name().to_owned();
    directory.package_manifests(&build_daemon_set_yaml("", "args: [new]"), "");
    assert_ne!(directory.read_bundle("out").get_single_object("ConfigMap").get_name(), previous_config_map_name);
    assert!(unrelated_files.iter().all(|name| directory.read_file(&format!("out/{name}")) == "mine\n"));

    let original_files = directory.write_file("out/Dockerfile", "FROM golang").read_files("out");
    directory
        .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out out --force"))
        .assert_exit_code(2)
        .assert_output_contains("Dockerfile is not a bundle file");
    assert_eq!(directory.read_files("out"), original_files);
    directory
        .write_file("repo/metadata/annotations.yaml", "annotations: {}")
        .write_file("repo/manifests/deploy.yaml", "mine");
    directory
        .run_package(&format!("--manifests m.yaml {NEW_BUNDLE_FLAGS} --out repo --force"))
        .assert_exit_code(2)
        .assert_output_contains("is not empty and is not a bundle");
    assert_eq!(directory.read_file("repo/manifests/deploy.yaml"), "mine");
}

#[test]
fn an_output_path_that_resolves_to_an_input_is_rejected() {
    let directory = create_certifiable_bundle();
    let original_files = directory
        .write_file("out/manifests/linked.yaml", build_object_yaml("v1", "ConfigMap", "name: a", ""))
        .read_files("out");
    fs::create_dir(directory.resolve_path("linking")).unwrap();
    symlink("../out/manifests/linked.yaml", directory.resolve_path("linking/a.yaml")).unwrap();
    symlink("out", directory.resolve_path("alias")).unwrap();
    for flags in [
        "--bundle out --version 2.0.0 --out nope/../out/sub".to_owned(),
        "--bundle out --version 2.0.0 --out nope/../alias".to_owned(),
        format!("--manifests linking {NEW_BUNDLE_FLAGS} --out out"),
        format!("--manifests linking/a.yaml {NEW_BUNDLE_FLAGS} --out alias"),
    ] {
        directory.run_package(&format!("{flags} --force")).assert_exit_code(2).assert_output_contains("never changed");
    }
    assert_eq!(directory.read_files("out"), original_files);
}

#[test]
fn rejects_oversized_directories_symlink_trees_and_variable_expansions_under_a_1_gib_memory_limit() {
    let directory = create_certifiable_bundle();
    let run_with_memory_limit = |arguments: &str| {
        let mut shell = crate::harness::program::build_isolated_command("/bin/sh");
        shell.args(["-c", "ulimit -v 1048576; exec \"$0\" \"$@\""]).arg(crate::harness::program::get_binary_path());
        shell
            .args(arguments.split_whitespace())
            .current_dir(directory.resolve_path(""))
            .run_to_completion()
            .assert_exit_code(2)
    };
    let build_config_map = |index| {
        build_object_yaml(
            "v1",
            "ConfigMap",
            &format!("name: c{index}"),
            &format!("data: {{a: {}}}", "$V-".repeat(1000)),
        )
    };
    directory.write_file("many.yaml", (0..200).map(build_config_map).collect::<String>());
    let variable_flag = format!("--var V={}", "x".repeat(20_000));
    run_with_memory_limit(&format!("render --manifests many.yaml {variable_flag}")).assert_output_contains("64 MiB");
    run_with_memory_limit(&format!(
        "package --manifests many.yaml {NEW_BUNDLE_FLAGS} --image a --out other -- {variable_flag}"
    ))
    .assert_output_contains("64 MiB");

    for level in 0..24 {
        directory.write_file(&format!("levels/{}/.keep", level + 1), "").write_file("levels/0/.keep", "");
        for name in ["a", "b"] {
            symlink(format!("../{}", level + 1), directory.resolve_path(&format!("levels/{level}/{name}"))).unwrap();
        }
    }
    run_with_memory_limit("render --manifests levels/0").assert_output_contains("symlinks to directories");
    symlink("../levels/0", directory.resolve_path("out/levels")).unwrap();
    run_with_memory_limit("check out").assert_output_contains("symlinks to directories");

    for index in 0..40 {
        fs::File::create(directory.resolve_path(&format!("out/big-{index}"))).unwrap().set_len(60 << 20).unwrap();
    }
    run_with_memory_limit("check out").assert_output_contains("64 MiB");
}

#[test]
fn the_memory_request_scales_with_manifest_size_unless_set_explicitly() {
    let directory = create_certifiable_bundle();
    let read_memory_request = |bundle_name: &str| {
        directory.read_bundle(bundle_name).get_sidecar_container()["resources"]["requests"]["memory"].clone()
    };
    assert_eq!(read_memory_request("out"), "16Mi");
    let large_config_map =
        build_object_yaml("v1", "ConfigMap", "name: large", &format!("data: {{text: {}}}", "x".repeat(300_000)));
    directory.write_file("large.yaml", large_config_map);
    directory.run_package("--bundle out --manifests large.yaml --out grown").assert_exit_code(0);
    assert_eq!(read_memory_request("grown"), "32Mi");

    let mut paths = fs::read_dir(directory.resolve_path("out/manifests")).unwrap().map(|entry| entry.unwrap().path());
    let csv_path = paths.find(|path| path.to_string_lossy().contains("clusterserviceversion")).unwrap();
    fs::write(&csv_path, fs::read_to_string(&csv_path).unwrap().replace("16Mi", "21Mi")).unwrap();
    directory.run_package("--bundle out --manifests large.yaml --out own").assert_exit_code(0);
    assert_eq!(read_memory_request("own"), "21Mi");
}

#[test]
fn sidecar_flags_in_command_are_checked_and_repackaged() {
    let csv_file = "out/manifests/agent.clusterserviceversion.yaml";
    for (prefix, flag_count) in [(&["/toleration-propagator"][..], 3), (&["/program", "--log-format", "json"], 0)] {
        let directory = TestDirectory::new();
        directory.package_manifests(&build_daemon_set_yaml("", ""), "-- --alias a=b");
        let mut csv = parse_yaml(&directory.read_file(csv_file));
        let sidecar =
            &mut csv["spec"]["install"]["spec"]["deployments"][0]["spec"]["template"]["spec"]["containers"][0];
        let mut command: Vec<Value> = prefix.iter().map(|token| json!(token)).collect();
        command.extend_from_slice(sidecar["args"].as_items());
        sidecar["args"] = command.split_off(command.len() - flag_count).into();
        sidecar["command"] = command.into();
        directory.write_file(csv_file, csv.to_string());

        directory.run_command("check out").assert_exit_code(0);
        directory.run_package("--bundle out --out next").assert_exit_code(0);
        assert!(directory.read_bundle("next").get_csv().to_string().contains("--alias=a=b"));
    }
}
