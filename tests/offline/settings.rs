//! Chart values as settings. `render --bundle` is compared with the real `helm template`.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use toleration_propagator::{
    manifest::parse::{ParseLimits, parse_documents},
    object::pod,
};

use crate::{
    harness::{
        find_test_data_directory, golden::assert_golden_text, program::build_isolated_command, tools::ensure_tool,
    },
    package_fixtures::*,
};

const CHART_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/charts/settings");

const AWKWARD_TEXTS: [&str; 24] = [
    "0123",
    "prod #1",
    "eu: west",
    "true",
    "no",
    "null",
    "1e3",
    "12:30",
    "2027-01-02",
    "",
    " padded ",
    "it's",
    "say \"hi\"",
    "back\\slash",
    "$HOME",
    "${DEPLOYER_NAMESPACE}",
    "${PROPAGATOR_SETTING_0_RAW}",
    "{{ .Values }}",
    "two\nlines",
    "é<&>",
    "- item",
    "[a, b]",
    "a;b",
    "https://example.com:443/a?b=c&d",
];

impl TestDirectory {
    #[track_caller]
    fn package_chart(&self, flags: &str) -> CommandOutput {
        self.run_package(&format!("--chart {CHART_PATH} {flags}"))
    }

    /// Renders the bundle `name`. Each of `values` is supplied where that bundle reads it.
    fn try_render_bundle(&self, name: &str, values: &Value, flags: &str) -> CommandOutput {
        let bundle = self.read_bundle(name);
        let examples: Value = serde_json::from_str(bundle.get_csv().get_annotation("alm-examples").unwrap()).unwrap();
        let mut resource = examples[0].clone();
        resource["spec"] = json!({"values": values});
        let mut documents = vec![];
        if let Some(token) = resource.remove_path(&["spec", "values", "token"]) {
            documents.push(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "agent-settings"}, "stringData": {"token": token}}));
        }
        documents.push(resource);
        self.write_file("config.json", json!({"apiVersion": "v1", "kind": "List", "items": documents}).to_string())
            .run_command(&format!("render --bundle {name} --config config.json -n agents -o json {flags}"))
    }

    #[track_caller]
    fn render_bundle(&self, name: &str, values: &Value) -> BTreeMap<String, Value> {
        index_objects(self.try_render_bundle(name, values, "").assert_exit_code(0).parse_json()["items"].as_items())
    }

    /// Returns `None` if the chart rejects `values`.
    fn run_helm(&self, release_name: &str, chart_path: &str, values: &Value) -> Option<BTreeMap<String, Value>> {
        let output = build_isolated_command(ensure_tool("helm"))
            .args(["template", release_name, chart_path, "--no-hooks", "-n", "agents", "-f"])
            .arg(self.write_file("values.json", values.to_string()).resolve_path("values.json"))
            .run_to_completion();
        let documents = parse_documents(&output.stdout, &mut ParseLimits::with_duplicate_keys_allowed()).unwrap();
        let objects: Vec<Value> = documents.into_iter().map(|document| document.value).collect();
        (output.exit_code == Some(0)).then(|| index_objects(&objects))
    }
}

/// Returns `objects` by `KIND/NAME`, without what packaging changes on purpose.
fn index_objects(objects: &[Value]) -> BTreeMap<String, Value> {
    let mut indexed = BTreeMap::new();
    for mut object in objects.iter().filter(|object| !object.get_name().contains("-scc-")).cloned() {
        object.remove_path(&["metadata", "namespace"]);
        if object.get_metadata("annotations").iter_fields().all(|(key, _)| key.starts_with("toleration-propagator/")) {
            object.remove_path(&["metadata", "annotations"]);
        }
        if pod::get_spec(&object)["tolerations"] == json!([]) {
            pod::get_spec_mut(&mut object).unwrap().remove_path(&["tolerations"]);
        }
        for (key, text) in object.remove_path(&["stringData"]).unwrap_or_default().iter_fields() {
            object.set_path(&["data", key], BASE64.encode(text.as_text()));
        }
        indexed.insert(format!("{}/{}", object.get_kind(), object.get_name()), object);
    }
    indexed
}

fn take_checksum(objects: &mut BTreeMap<String, Value>) -> Option<Value> {
    objects.get_mut("DaemonSet/agent")?.remove_path(&["spec", "template", "metadata", "annotations", "checksum/config"])
}

/// Compares `case_count` random sets of values with Helm. `generate_values` gets a source of strings, one in five of
/// which is awkward. Returns the number of sets that the sidecar accepts.
fn compare_random_values(
    directory: &TestDirectory,
    [release_name, chart_path]: [&str; 2],
    case_count: usize,
    generate_values: impl Fn(&mut fastrand::Rng, &mut dyn FnMut() -> String) -> Vec<(&'static str, Value)>,
) -> usize {
    let seed = std::env::var("PROPAGATOR_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut text_random = random.fork();
    let mut generate_text = || match text_random.usize(..5) {
        0 => text_random.choice(AWKWARD_TEXTS).unwrap().to_owned(),
        _ => format!("text-{}", text_random.u16(..)),
    };
    let mut accepted_count = 0;
    for _ in 0..case_count {
        let mut values = json!({});
        for (path, value) in generate_values(&mut random, &mut generate_text) {
            if random.bool() {
                values.set_path(&path.split('.').collect::<Vec<_>>(), value);
            }
        }
        let output = directory.try_render_bundle("out", &values, "");
        if output.exit_code != Some(0) {
            output.assert_exit_code(2).assert_output_contains("spec.values");
            continue;
        }
        let mut actual = index_objects(output.parse_json()["items"].as_items());
        let mut expected =
            directory.run_helm(release_name, chart_path, &values).unwrap_or_else(|| panic!("Helm rejects {values}"));
        assert_eq!(take_checksum(&mut actual).is_some(), take_checksum(&mut expected).is_some());
        assert_eq!(actual, expected, "seed {seed}, values {values}");
        accepted_count += 1;
    }
    accepted_count
}

#[test]
fn random_values_render_as_with_helm_or_are_rejected() {
    let directory = TestDirectory::new();
    let paths = "cluster region level=debug,info,warn mode token logs hostAccess port workers interval rules tags extraArgs pipeline podLabels resources";
    let flags: String = paths.split(' ').flat_map(|path| [" --setting ", path]).collect();
    directory.package_chart(&format!("--out out {flags}")).assert_exit_code(0);
    directory.run_command("check out").assert_exit_code(0);
    directory.run_package("--bundle out --out again").assert_exit_code(0).assert_output_contains("changed nothing");

    let settings_text = directory.read_bundle("out").get_single_object("ConfigMap")["data"][".settings.json"].clone();
    assert_golden_text("settings.json", settings_text.as_text());

    let accepted_count = compare_random_values(&directory, ["agent", CHART_PATH], 80, |random, generate_text| {
        vec![
            ("cluster", generate_text().into()),
            ("region", generate_text().into()),
            ("token", generate_text().into()),
            ("level", random.choice(["debug", "info", "warn"]).into()),
            ("mode", random.choice(["push", "pull", "other", &generate_text()]).into()),
            ("logs", random.bool().into()),
            ("hostAccess", random.bool().into()),
            ("port", random.u16(..).into()),
            ("workers", random.u8(..5).into()),
            ("interval", random.choice(["5s", "10m", "120s"]).into()),
            ("rules", format!("- a: {}\n  b: 1\n", generate_text()).into()),
            ("tags", json!([generate_text(), generate_text()])),
            ("extraArgs", json!([generate_text()])),
            ("pipeline", json!({"sink": generate_text(), "stages": [{"b10": 1, "b9": [generate_text()]}]})),
            ("podLabels", json!({"team": generate_text()})),
            ("resources", json!({"limits": {"cpu": 2, "memory": "1Gi"}})),
        ]
    });
    assert!(accepted_count >= 50, "only {accepted_count} of 80 sets of values were accepted");

    // These must be accepted, and not merely be equal or rejected.
    for text in ["0123", "prod #1", "eu: west", "${DEPLOYER_NAMESPACE}", "it's \"é\""] {
        let values = json!({"cluster": text, "region": text, "token": text, "logs": false, "extraArgs": [text]});
        let mut actual = directory.render_bundle("out", &values);
        let mut expected = directory.run_helm("agent", CHART_PATH, &values).unwrap();
        assert_ne!(take_checksum(&mut actual), take_checksum(&mut expected));
        assert_eq!(actual, expected);
    }
    directory
        .try_render_bundle("out", &json!({"mode": "pull", "hostAccess": true}), "")
        .assert_exit_code(2)
        .assert_output_contains("spec.values.hostAccess or spec.values.mode")
        .assert_output_contains("pull mode cannot use the host");
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn random_values_of_a_public_chart_render_as_with_helm_or_are_rejected() {
    let chart_path = find_test_data_directory().unwrap().join("charts/csi-driver-nfs").display().to_string();
    let directory = TestDirectory::new();
    let flags = "--setting kubeletDir --setting node.logLevel --setting node.nodeSelector --setting feature.enableFSGroupPolicy \
        --setting controller.runOnControlPlane --setting node.priorityClassName";
    directory.run_package(&format!("--chart {chart_path} --version 1.0.0 --out out {flags}")).assert_exit_code(0);
    let accepted_count =
        compare_random_values(&directory, ["csi-driver-nfs", &chart_path], 20, |random, generate_text| {
            vec![
                ("kubeletDir", format!("/var/{}", generate_text()).into()),
                ("node.logLevel", random.u8(..10).into()),
                ("node.nodeSelector", json!({"pool": generate_text()})),
                ("node.priorityClassName", generate_text().into()),
                ("feature.enableFSGroupPolicy", random.bool().into()),
                ("controller.runOnControlPlane", random.bool().into()),
            ]
        });
    assert!(accepted_count >= 12, "only {accepted_count} of 20 sets of values were accepted");
}

#[test]
fn a_value_cannot_add_structure_or_a_command() {
    let directory = TestDirectory::new();
    directory
        .package_chart(
            "--out out --setting greeting --setting level --setting podLabels --setting volumes --setting interval --setting resources",
        )
        .assert_exit_code(0);
    for (values, message) in [
        (json!({"greeting": "a;reboot"}), "spec.values.greeting must not contain \";\""),
        (json!({"greeting": "$(reboot)"}), "spec.values.greeting must not"),
        (json!({"greeting": "a --debug"}), "spec.values.greeting must not contain \" \""),
        (json!({"greeting": "{admin:true}"}), "spec.values.greeting must not"),
        (json!({"level": "info\n        - --insecure"}), "spec.values.level must be a single line"),
        (json!({"level": {"a": "b"}}), "spec.values.level must have the type string"),
        (json!({"podLabels": {"app": "other"}}), "cannot set the key app"),
        (
            json!({"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}),
            "spec.values.volumes must have no fields other than",
        ),
        (
            json!({"resources": {"limits": {"memory": "2 gigs"}}}),
            "spec.values.resources must have only valid quantities",
        ),
        (json!({"interval": "soon"}), "spec.values.interval must match"),
    ] {
        directory.try_render_bundle("out", &values, "").assert_exit_code(2).assert_output_contains(message);
    }
    let unexposed_values = json!({"tag": "evil", "runAsUser": 0, "hostAccess": true});
    directory.try_render_bundle("out", &unexposed_values, "").assert_output_contains("runAsUser");
    assert_eq!(directory.render_bundle("out", &unexposed_values), directory.render_bundle("out", &json!({})));
}

#[test]
fn package_rejects_a_setting_that_it_cannot_reproduce_or_cover() {
    let directory = TestDirectory::new();
    for (flags, message) in [
        ("--setting tag", "--setting tag: it sets an image"),
        ("--setting runAsUser", "--setting runAsUser: it determines a security context"),
        ("--setting accountName", "--setting accountName: it determines the"),
        (
            "--setting shard",
            "--setting shard: the chart computes spec.template.spec.containers.args of DaemonSet agent",
        ),
        ("--setting bufferSize", "--setting bufferSize: the chart compares it with a threshold"),
        ("--setting certificates", "--setting certificates: with certificates=true, the chart generates a random"),
        ("--setting verbatimText", "--setting verbatimText: ConfigMap verbatim disables substitution"),
        ("--setting unused", "--setting unused: it has no effect"),
        ("--setting pipeline --setting pipeline.batch", "it is inside the setting pipeline"),
        (
            "--setting port=1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16 --setting workers=1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16 \
          --setting bufferSize=1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16",
            "4624 combinations, more than the limit of 4096",
        ),
        ("--setting token --set token=hunter2", "which all installations would share"),
    ] {
        directory.package_chart(&format!("--out out {flags}")).assert_exit_code(2).assert_output_contains(message);
    }
    assert!(!directory.resolve_path("out").exists());
}

#[test]
fn permissions_sccs_and_images_cover_every_variant() {
    let directory = TestDirectory::new();
    directory
        .package_chart(
            "--out out --setting hostAccess --setting logs --setting tag=1.0,2.0 --setting secretType=Opaque,Other",
        )
        .assert_exit_code(0)
        .assert_output_contains("a setting changes the immutable type of Secret agent")
        .assert_output_contains("granted the SCC privileged to the ServiceAccount agent");
    directory.run_command("check out").assert_exit_code(0);
    let bundle = directory.read_bundle("out");
    assert!(bundle.get_single_object("Role").to_string().contains("\"services\""));
    let related_images = &bundle.get_csv()["spec"]["relatedImages"];
    assert_eq!(related_images.find_named_item("agent").unwrap()["image"], "example.com/agent:1.0");
    for image in ["example.com/agent:2.0", "example.com/host-reader:1.0"] {
        assert!(related_images.as_items().iter().any(|entry| entry["image"] == image), "{related_images}");
    }
}

#[test]
fn a_required_setting_is_named_and_a_secret_value_is_read_from_the_secret() {
    let directory = TestDirectory::new();
    directory.package_chart("--out out --required-setting token --required-setting cluster").assert_exit_code(0);
    assert!(!directory.read_bundle("out").find_config_crd().unwrap().to_string().contains("\"token\""));
    directory
        .try_render_bundle("out", &json!({}), "")
        .assert_exit_code(2)
        .assert_output_contains("spec.values.cluster is required")
        .assert_output_contains("the key token of the Secret agent-settings is required");
    let objects = directory.render_bundle("out", &json!({"cluster": "a", "token": "s3cret"}));
    assert_eq!(objects["Secret/agent"]["data"]["token"], BASE64.encode("s3cret"));
}

#[test]
fn settings_are_carried_forward_and_exposing_one_changes_no_object() {
    let directory = TestDirectory::new();
    directory.package_chart("--out v1 --version 1.0.0").assert_exit_code(0);
    directory
        .package_chart("--out v2 --version 2.0.0 --previous v1 --setting cluster --setting level=info,warn")
        .assert_exit_code(0);
    directory
        .package_chart("--out v3 --version 3.0.0 --previous v2 --setting logs --setting level=debug")
        .assert_exit_code(0);
    directory.run_command("check v3 --previous v2").assert_exit_code(0);
    assert_eq!(directory.render_bundle("v3", &json!({})), directory.render_bundle("v1", &json!({})));
    let values = json!({"cluster": "east", "level": "warn"});
    let mut objects = directory.render_bundle("v3", &values);
    assert_eq!(objects, directory.render_bundle("v2", &values));
    assert!(objects["DaemonSet/agent"].to_string().contains("--level=warn"));
    assert_ne!(
        take_checksum(&mut objects),
        take_checksum(&mut directory.render_bundle("v3", &json!({"cluster": "west"})))
    );

    directory.package_chart("--out v4 --version 4.0.0 --previous v3 --drop cluster").assert_exit_code(0);
    assert!(!directory.render_bundle("v4", &values)["ConfigMap/agent"].to_string().contains("east"));
}

#[test]
fn a_variable_that_the_chart_encodes_or_branches_on_is_rejected() {
    let directory = TestDirectory::new();
    for (path, default_text) in [("token", ""), ("logs", "false"), ("cluster", "main"), ("mode", "push")] {
        directory
            .package_chart(&format!("--out out --set logs=true --set {path}=$VALUE --env VALUE={default_text}"))
            .assert_exit_code(2)
            .assert_output_contains("--env VALUE: the chart encodes the value or branches on it")
            .assert_output_contains(&format!("--setting {path}"));
    }
}

#[test]
fn a_new_default_of_a_variable_changes_the_checksum() {
    let directory = TestDirectory::new();
    let checksums = ["hello", "hello", "welcome"].map(|default_text| {
        directory
            .package_chart(&format!("--out out --force --set greeting=$GREETING --env GREETING={default_text}"))
            .assert_exit_code(0);
        take_checksum(&mut directory.render_bundle("out", &json!({}))).unwrap()
    });
    assert!(checksums[0] == checksums[1] && checksums[1] != checksums[2], "{checksums:?}");
}

#[test]
fn a_variable_that_is_not_a_quantity_is_named() {
    let manifest = build_daemon_set_yaml("", "resources: {limits: {memory: $MEMORY}}");
    try_render_manifest(&manifest, "--var MEMORY=2gigs")
        .assert_exit_code(2)
        .assert_output_contains("MEMORY must be a quantity");
    try_render_manifest(&manifest, "--var MEMORY=2Gi").assert_exit_code(0);
}

#[test]
fn a_secret_with_a_copy_of_a_value_can_be_pruned() {
    let directory = TestDirectory::new();
    directory.package_chart("--out out --setting token --setting encodedKey").assert_exit_code(0);
    let secret =
        "{apiVersion: v1, kind: Secret, metadata: {name: agent-settings}, stringData: {token: a, encodedKey: YQ==}}";
    let resource = "{apiVersion: agent.toleration-propagator/v1alpha1, kind: AgentConfig, metadata: {name: default}}";
    let output = directory
        .write_file("config.yaml", format!("---\n{resource}\n---\n{secret}"))
        .run_command("render --bundle out --config config.yaml -o json");
    let objects = output.assert_exit_code(0).parse_json();
    let secrets = objects["items"].as_items().iter().filter(|object| object.get_kind() == "Secret");
    let directives: Vec<_> = secrets.map(|secret| secret.get_annotation("toleration-propagator/keep")).collect();
    assert_eq!(directives, [Some("false"); 2]);
}
