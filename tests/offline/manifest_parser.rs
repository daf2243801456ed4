//! Manifest parsing through `render`: encodings, YAML scalars, directories, syntax errors and size limits.

use std::os::unix::fs::symlink;

use crate::{
    harness::{
        program::{build_isolated_command, get_binary_path},
        tools::ensure_tool,
    },
    test_directory::*,
};

const SCRIPT_CONFIG_MAP_YAML: &str = "apiVersion: v1
kind: ConfigMap
metadata:
  name: café
data:
  run.sh: |
    echo \"$HOME ${1:-x} $$ 🙂\"
    exit 0
";

#[test]
fn all_encodings_line_endings_and_file_formats_render_identically() {
    let expected = render_manifest(SCRIPT_CONFIG_MAP_YAML, "");
    let encode_utf16 = |text: &str, to_bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect::<Vec<u8>>()
    };
    let json_text = format!("{:#}", expected[0]).replace("  ", "\t").replace('🙂', r"\ud83d\ude42");
    for content in [
        format!("\u{feff}{SCRIPT_CONFIG_MAP_YAML}").into_bytes(),
        SCRIPT_CONFIG_MAP_YAML.replace('\n', "\r\n").into_bytes(),
        encode_utf16(&SCRIPT_CONFIG_MAP_YAML.replace('\n', "\r\n"), u16::to_le_bytes),
        encode_utf16(SCRIPT_CONFIG_MAP_YAML, u16::to_be_bytes),
        format!("# licence\n---\n---\n{SCRIPT_CONFIG_MAP_YAML}---\n# nothing\n").into_bytes(),
        encode_utf16(&json_text, u16::to_le_bytes),
        json!({"apiVersion": "v1", "kind": "List", "items": expected}).to_string().into_bytes(),
        json_text.into_bytes(),
    ] {
        assert_eq!(render_manifest(&content, ""), expected, "{}", String::from_utf8_lossy(&content));
    }
}

#[test]
fn scalars_anchors_and_keys_are_parsed_as_in_kubectl() {
    let scalars = "0644, 0400, 0o17, 0x1F, 0b11, 1_000, +1, -0, 1.0, 1e3, 1.5, .5, 1.10, 08, 09.5, 007, yes, No, ON, off, y, N, true, ~, null, Null, \
        2027-01-02, 12:30:45, 1.2.3, '0644', \"yes\", !!str 1, 1e, 0x,  =, 100m, 1Gi, 9007199254740993, nULL, inf, nan, infinity";
    let manifest = build_custom_object(&format!(
        "\n  list: [{scalars}]\n  base: &base {{a: 1, b: 2}}\n  merged: {{<<: *base, b: 3}}\n  keys: {{8080: a, on: b, 1.5: c}}\n  empty:"
    ));
    let directory = TestDirectory::new();
    directory.write_file("m.yaml", &manifest);
    let parse_with_kubectl = |file| {
        build_isolated_command(ensure_tool("kubectl"))
            .args(["patch", "--local", "--type=merge", "-p", "{}", "-o", "json", "-f"])
            .arg(directory.resolve_path(file))
            .run_to_completion()
            .assert_exit_code(0)
            .parse_json()
    };
    let expected = parse_with_kubectl("m.yaml");
    let rendered = &render_manifest(&manifest, "")[0];
    for (scalar, (actual_value, expected_value)) in
        scalars.split(", ").zip(rendered["spec"]["list"].as_items().iter().zip(expected["spec"]["list"].as_items()))
    {
        assert_eq!(actual_value, expected_value, "{scalar}");
    }
    assert_eq!(*rendered, expected);

    // Round trip: kubectl must parse each string in the YAML output of `render` as the same string.
    let strings: Vec<&str> = scalars
        .split(", ")
        .chain([
            "1__0", "1_", "1_0.5", "0X1F", "0O17", "yEs", "123e4567", ".inf", "", " a", "a: b", "a #b", "- a", "a\n",
            "\n a\n\n", "a \nb", "\ta", "<<", "\u{85}", "a\r\nb",
        ])
        .collect();
    let string_map: serde_json::Map<_, _> = strings.iter().map(|text| ((*text).to_owned(), json!(text))).collect();
    let object = json!({"apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"name": "x"}, "spec": {"list": strings, "keyed": string_map}});
    directory.write_file(
        "out.yaml",
        directory
            .write_file("m.json", object.to_string())
            .run_command("render --manifests m.json")
            .assert_exit_code(0)
            .stdout,
    );
    assert_eq!(parse_with_kubectl("out.yaml"), object);
}

#[test]
fn a_directory_with_config_map_mount_symlinks_yields_each_manifest_once() {
    let directory = TestDirectory::new();
    let build_named_object = |name: &str| build_custom_object("{}").replace("name: x", &format!("name: {name}"));
    directory
        .write_file("m/..2027/b.YAML", build_named_object("b"))
        .write_file("m/a/z.yml", build_named_object("a"))
        .write_file("m/c.json", build_named_object("c"))
        .write_file("m/deploy.sh", "{");
    for (link, target) in [("m/..data", "..2027"), ("m/b.YAML", "..data/b.YAML"), ("m/.#lock.yaml", "nowhere")] {
        symlink(target, directory.resolve_path(link)).unwrap();
    }
    let items = directory.run_command("render -o json --manifests m").assert_exit_code(0).parse_json()["items"].take();
    assert_eq!(items.as_items().iter().map(Json::get_name).collect::<Vec<_>>(), ["a", "b", "c"]);
}

#[test]
fn an_invalid_file_is_reported_with_location_and_cause() {
    let build_annotated_object = |annotation: &str| {
        build_custom_object("{}")
            .replace("{name: x}", &format!("{{name: x, annotations: {{toleration-propagator/{annotation}}}}}"))
    };
    for (text, expected_message) in [
        (build_custom_object("[1, 2"), "line"),
        (build_custom_object("\n  a: 1\n  a: 2"), "line 6"),
        ("{\"kind\": \"A\",\n \"kind\": \"B\"}".into(), "duplicate key \"kind\" at line 2"),
        ("{\"kind\": \"A\",\n \"a\" 1}".into(), "line 2"),
        (build_custom_object("{{ .Values.x }}"), "template"),
        ("kind: A\nmetadata: {name: x}".into(), "m.yaml:1: apiVersion is missing"),
        (build_custom_object("{}") + "---\napiVersion: v1\nkind: A\n", "m.yaml:6: metadata.name is missing"),
        (build_custom_object("{}").replace("name: x", "name: 5"), "put it in quotes"),
        (build_custom_object("{}").replace("name: x", "name: ../x"), "'/'"),
        ("{apiVersion: kustomize.config.k8s.io/v1beta1, kind: Kustomization}".into(), "kubectl kustomize"),
        (build_custom_object("{}").replace("kind: ", "kind:\u{a0}"), "line 2 has a no-break space"),
        ("just prose".into(), "not a Kubernetes object"),
        (
            build_custom_object("{}") + "---\n" + &build_custom_object("{}").replace("/v1", "/v2"),
            "duplicate object; the first is at m.yaml:1",
        ),
        (build_annotated_object("inhert: none"), "inhert: unknown"),
        (build_annotated_object("inherit: 'env, taints'"), "unknown setting \"taints\""),
        (build_annotated_object("replace: 'yes'"), "neither"),
        (build_annotated_object("keep: true"), "quotes"),
        (build_annotated_object("paused: 'true'"), "live object"),
        (
            "{apiVersion: batch/v1, kind: CronJob, metadata: {name: x}, spec: {template: {}}}".into(),
            "spec.jobTemplate.spec.template.spec: no pod spec",
        ),
        (
            "{apiVersion: v1, kind: Pod, metadata: {name: x}, spec: {containers: [{}], tolerations: {key: a}}}".into(),
            "not a list of tolerations",
        ),
        ("# only a comment".into(), "no objects"),
    ] {
        assert_eq!(
            try_render_manifest(text, "")
                .assert_exit_code(2)
                .assert_output_contains("m.yaml")
                .assert_output_contains(expected_message)
                .stdout,
            ""
        );
    }
    try_render_manifest(b"kind: A\nname: caf\xe9", "")
        .assert_exit_code(2)
        .assert_output_contains("m.yaml:2: not UTF-8");
    try_render_manifest("kind: Secret\nstringData:\n  password: hunter2: x", "")
        .assert_exit_code(2)
        .assert_output_excludes("hunter2");
}

#[test]
fn rejects_input_that_exceeds_parse_limits_under_a_1_gib_memory_limit() {
    let nested_aliases: String = (1..30)
        .flat_map(|index| [format!("\n  a{index}: &a{index} ["), format!("*a{}, ", index - 1).repeat(9), "]".into()])
        .collect();
    let build_json_stream = |count: usize| {
        (0..count)
            .map(|index| {
                json!({"apiVersion": "v1", "kind": "A", "metadata": {"name": format!("n{index}")}}).to_string()
            })
            .collect::<String>()
    };
    let build_yaml_list = |count: usize| {
        let items = (0..count).map(|index| format!("- {{apiVersion: v1, kind: A, metadata: {{name: n{index}}}}}"));
        format!("kind: List\nitems:\n{}", items.collect::<Vec<_>>().join("\n"))
    };
    let build_nested_arrays = |depth: usize| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    for (text, expected_message) in [
        ("#".repeat((64 << 20) + 1), "64 MiB"),
        ((build_custom_object("{}") + "---\n").repeat(10_001), "10,000 objects"),
        (build_json_stream(10_001), "10,000 objects"),
        (build_yaml_list(10_001), "m.yaml: more than the limit of 10,000 objects"),
        (build_custom_object(&build_nested_arrays(129)), "128 levels"),
        (build_custom_object(&build_nested_arrays(100_000)), "128 levels"),
        (format!("{{\"a\": {}}}", build_nested_arrays(100_000)), "128 levels"),
        (build_custom_object(&format!("\n  a0: &a0 [x]{nested_aliases}")), "aliases"),
        (build_custom_object(&format!("\n  a: &a {}\n  b: [{}]", "x".repeat(1 << 20), "*a, ".repeat(5000))), "aliases"),
        (format!("{{\"a\": [{}1]}}", "1,".repeat(20 << 20)), "the limit of 400 MiB"),
    ] {
        let directory = TestDirectory::new();
        let mut limited_command = build_isolated_command("/bin/sh");
        limited_command
            .args(["-c", "ulimit -v 1048576; exec \"$0\" render --manifests \"$1\""])
            .arg(get_binary_path())
            .arg(directory.write_file("m.yaml", text).resolve_path("m.yaml"));
        limited_command
            .run_to_completion()
            .assert_exit_code(2)
            .assert_output_contains("m.yaml")
            .assert_output_contains(expected_message);
    }
    assert_eq!(render_manifest(build_json_stream(10_000), "").as_items().len(), 10_000);
    assert_eq!(render_manifest(build_yaml_list(10_000), "").as_items().len(), 10_000);
    render_manifest(build_custom_object(&build_nested_arrays(100)), "");
}
