//! `package --pin` and `package --lock`, against a real registry on loopback.

use crate::{
    harness::{bundle::build_search_path, registry::TestRegistry},
    package_fixtures::*,
};

#[test]
fn tags_are_pinned_to_manifest_list_digests_and_the_lock_file_reproduces_the_bundle_offline() {
    let (directory, registry) = (TestDirectory::with_chart(), TestRegistry::start_server());
    let host = registry.host.clone();
    let mut expected_images: Vec<String> = ["log-agent", "log-archiver", "log-collector", "sidecar"]
        .map(|name| format!("{host}/{name}@{}", registry.push_image(name, "1.0.0")))
        .into();
    let build_package_command = |flags: &str| {
        let mut command = directory.build_command(&format!(
            "package --chart chart --set registry={host} --image {host}/sidecar:1.0.0 {flags}"
        ));
        command.env("PATH", build_search_path(&["helm"])).env("HOME", directory.resolve_path("home"));
        command
    };

    build_package_command("--pin --out out")
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains(&format!("log in to {host}"));
    directory.write_file("podman.json", registry.build_auth_file());
    let missing_tag_output = build_package_command("--pin --lock images.lock --set agent.tag=9 --out out")
        .env("REGISTRY_AUTH_FILE", "podman.json")
        .run_to_completion();
    missing_tag_output
        .assert_exit_code(2)
        .assert_output_contains(&format!("cannot pin {host}/log-agent:9: not found"))
        .assert_output_excludes("cannot pin sidecar");
    assert!(!directory.resolve_path("out").exists() && !directory.resolve_path("images.lock").exists());

    directory.write_file("home/.docker/config.json", registry.build_auth_file());
    let annotation_flag = format!("--annotation containerImage={host}/log-agent:1.0.0");
    let output = build_package_command(&format!("--pin --lock images.lock {annotation_flag} --out out"))
        .run_to_completion()
        .assert_exit_code(0)
        .assert_output_excludes("open-sesame");
    assert!(output.stderr.contains("pinned 4 of 4"), "{}", output.stderr);
    directory.run_command("check out --certified").assert_exit_code(0);
    let csv = directory.read_bundle("out").get_csv().clone();
    let mut related_images: Vec<&str> =
        csv["spec"]["relatedImages"].as_items().iter().map(|entry| entry["image"].as_text()).collect();
    related_images.sort_unstable();
    assert_eq!(related_images, expected_images);
    assert_eq!(csv.get_annotation("containerImage"), Some(expected_images.swap_remove(0).as_str()));

    drop(registry);
    for flags in ["--lock images.lock --out offline", "--lock images.lock --pin --out offline --force"] {
        build_package_command(&format!("{flags} {annotation_flag}")).run_to_completion().assert_exit_code(0);
        assert_eq!(directory.read_files("offline"), directory.read_files("out"));
    }
    build_package_command("--lock images.lock --set agent.tag=2 --out other")
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains("log-agent:2; add --pin");
    build_package_command("--pin --out other")
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains("cannot pin")
        .assert_output_contains("refused");
    build_package_command("--pin --lock chart/values.yaml --out other")
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains("not a lock file");
    build_package_command("--pin --lock other/images.lock --out other")
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains("overlaps");
}
