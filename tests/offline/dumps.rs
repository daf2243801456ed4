//! `status -f` on cluster dumps in each supported format. A cluster test compares its output with live `status`.

use toleration_propagator::object::yaml::to_yaml;

use crate::test_directory::*;

pub fn build_node(name: &str, taint_key: Option<&str>) -> Value {
    let taints: Vec<Value> = taint_key.iter().map(|key| json!({"key": key, "effect": "NoSchedule"})).collect();
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"taints": taints}})
}

pub fn build_namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// Returns a DaemonSet, followed by one ready pod for each of `node_names`.
pub fn build_daemon_set_with_pods(
    namespace: &str,
    name: &str,
    tolerations: &Value,
    node_names: &[String],
) -> Vec<Value> {
    let uid = format!("{namespace}-{name}");
    let build_pod = |node_name| {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": format!("{name}-{node_name}"), "namespace": namespace,
            "labels": {"pod-template-generation": "1"}, "ownerReferences": [{"kind": "DaemonSet", "uid": uid, "controller": true}]},
            "spec": {"nodeName": node_name}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}})
    };
    let daemon_set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name, "namespace": namespace, "uid": uid,
        "generation": 1, "annotations": {"deprecated.daemonset.template.generation": "1"}},
        "spec": {"template": {"spec": {"tolerations": tolerations}}},
        "status": {"observedGeneration": 1, "currentNumberScheduled": node_names.len()}});
    [daemon_set].into_iter().chain(node_names.iter().map(build_pod)).collect()
}

pub fn build_small_cluster() -> Vec<Value> {
    let workload_objects = build_daemon_set_with_pods("logs", "agent", &Value::Null, &["a".to_owned()]);
    [vec![build_node("a", None), build_node("b", Some("gpu")), build_namespace("logs")], workload_objects].concat()
}

pub fn build_list(items: &[Value]) -> Value {
    json!({"apiVersion": "v1", "items": items, "kind": "List"})
}

pub fn run_status(content: impl AsRef<[u8]>, flags: &str) -> CommandOutput {
    TestDirectory::new().write_file("dump", content).run_command(&format!("status -f dump {flags}"))
}

#[test]
fn all_dump_formats_produce_the_same_output() {
    let expected = run_status(build_list(&build_small_cluster()).to_string(), "")
        .assert_exit_code(0)
        .assert_output_contains("ready on 1 of 2")
        .assert_output_contains("--toleration gpu:NoSchedule");
    let (yaml_dump, json_dump) =
        (to_yaml(&build_list(&build_small_cluster())).unwrap(), format!("{:#}", build_list(&build_small_cluster())));
    let encode_utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let to_typed_list = |mut item: Value| {
        let (api_version, kind) = (item.remove_path(&["apiVersion"]), item.remove_path(&["kind"]).unwrap());
        json!({"kind": format!("{}List", kind.as_text()), "apiVersion": api_version, "items": [item]}).to_string()
    };
    assert!(yaml_dump.contains("kind: Node\n  metadata:\n"));
    let variants = [
        yaml_dump.clone().into_bytes(),
        format!("\u{feff}{}", yaml_dump.replace('\n', "\r\n")).into_bytes(),
        format!("\u{feff}\n{json_dump}").into_bytes(),
        yaml_dump
            .replace("kind: Node\n  metadata:\n", "kind: Node\n  metadata:\n    labels: {a: 8e95432, b: oN}\n")
            .into_bytes(),
        encode_utf16(&yaml_dump),
        encode_utf16(&json_dump),
        format!("{json_dump}{json_dump}").into_bytes(),
        build_small_cluster()
            .iter()
            .flat_map(|object| format!("---\n# one\n{}---\n", to_yaml(object).unwrap()).into_bytes())
            .collect(),
        build_small_cluster().into_iter().map(to_typed_list).collect::<String>().into_bytes(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(run_status(variant, "").get_combined_output(), expected.get_combined_output(), "variant {index}");
    }
    let directory = TestDirectory::new();
    directory
        .write_file("dumps/all.yaml", &yaml_dump)
        .write_file("dumps/notes.txt", "[")
        .write_file("dumps/._all.yaml", "\0");
    for flags in ["-f dumps", "-f dumps -n logs", "-f dumps ds/agent"] {
        assert_eq!(
            directory.run_command(&format!("status {flags}")).get_combined_output(),
            expected.get_combined_output(),
            "{flags}"
        );
    }
    let stdin_output = directory
        .build_command("status -f -")
        .stdin(std::fs::File::open(directory.resolve_path("dumps/all.yaml")).unwrap())
        .run_to_completion();
    assert_eq!(stdin_output.get_combined_output(), expected.get_combined_output());
}

#[test]
fn a_missing_kind_is_reported_and_not_treated_as_empty() {
    let run_without_kinds = |excluded_kinds: &[&str], flags: &str| {
        let objects: Vec<Value> =
            build_small_cluster().into_iter().filter(|object| !excluded_kinds.contains(&object.get_kind())).collect();
        run_status(build_list(&objects).to_string(), flags)
    };
    run_without_kinds(&["Node"], "").assert_exit_code(2).assert_output_contains("the input files contain no nodes");
    run_without_kinds(&["Node", "DaemonSet"], "")
        .assert_exit_code(2)
        .assert_output_contains("the input files contain no daemonsets and no nodes");
    run_without_kinds(&[], "-n other").assert_exit_code(2).assert_output_contains("no daemonsets in other");
    run_without_kinds(&[], "--node a --csi-driver d").assert_exit_code(2).assert_output_contains("no csinodes");
    run_without_kinds(&["Namespace"], "").assert_exit_code(0).assert_output_contains("no Namespace logs");
    let report = run_without_kinds(&["Pod"], "-o json")
        .assert_exit_code(1)
        .assert_output_contains("no Pods in logs")
        .parse_json();
    assert_eq!(report["daemonSets"][0]["nodes"][0]["state"], "unknown");
    assert_eq!(report["problems"], json!(["the input files contain no pods of logs/agent"]));
    run_without_kinds(&["Pod"], "--taint x:NoExecute --node a")
        .assert_exit_code(1)
        .assert_output_contains("contain no pods");

    let other_workload_objects = build_daemon_set_with_pods("logs", "other", &Value::Null, &["a".to_owned()]);
    run_status(build_list(&[&build_small_cluster()[..], &other_workload_objects[..1]].concat()).to_string(), "")
        .assert_exit_code(1)
        .assert_output_contains("contain no pods of logs/other");
    run_status(build_list(&build_small_cluster()[1..]).to_string(), "")
        .assert_output_contains("no Node a, though pods run there");
    let mut helm_objects = build_small_cluster();
    helm_objects[3].set_annotation("meta.helm.sh/release-name", "logs");
    helm_objects[3].set_path(&["spec", "template", "spec", "tolerations"], json!([{"key": "own"}]));
    normalize_whitespace(run_status(build_list(&helm_objects).to_string(), ""))
        .assert_output_contains("Helm release logs")
        .assert_output_contains("not known")
        .assert_output_excludes("tolerate ");
    helm_objects.push(json!({"apiVersion": "admissionregistration.k8s.io/v1beta1", "kind": "MutatingAdmissionPolicy",
        "metadata": {"name": "any"}}));
    run_status(build_list(&helm_objects).to_string(), "").assert_output_contains("tolerate -n logs ds/agent");
}

#[test]
fn only_relevant_must_gather_files_are_read() {
    let directory = TestDirectory::new();
    let [node_a, node_b, namespace, daemon_set, pod] = &build_small_cluster()[..] else { panic!() };
    let discovery = json!({"apiVersion": "apidiscovery.k8s.io/v2", "kind": "APIGroupDiscoveryList", "items": [{"metadata":
        {"name": "admissionregistration.k8s.io"}, "versions": [{"resources": [{"responseKind": {"kind": "MutatingAdmissionPolicy"}}]}]}]});
    let mut daemon_set = daemon_set.clone();
    daemon_set.set_annotation("meta.helm.sh/release-name", "logs");
    daemon_set.set_path(&["spec", "template", "spec", "tolerations"], json!([{"key": "own"}]));
    for (path, object) in [
        ("cluster-scoped-resources/core/nodes/a", node_a),
        ("cluster-scoped-resources/core/nodes/b", node_b),
        ("namespaces/logs/logs", namespace),
        ("namespaces/logs/apps/daemonsets", &build_list(&[daemon_set])),
        ("namespaces/logs/pods/agent-a/agent-a", pod),
        ("aggregated-discovery-apis", &discovery),
    ] {
        directory.write_file(&format!("gather/image/{path}.yaml"), to_yaml(object).unwrap());
    }
    for path in ["namespaces/logs/core/secrets.yaml", "namespaces/other/core/pods.yaml", "etcd_info/members.json"] {
        directory.write_file(&format!("gather/image/{path}"), "[");
    }
    directory
        .run_command("status -f gather")
        .assert_exit_code(0)
        .assert_output_contains("ready on 1 of 2")
        .assert_output_contains("tolerate -n logs ds/agent");
    directory
        .write_file("gather/more.json", build_node("c", None).to_string())
        .run_command("status -f gather/")
        .assert_output_contains("ready on 1 of 3");
    directory
        .write_file("gather/image/namespaces/logs/core/pods.yaml", "[")
        .run_command("status -f gather")
        .assert_exit_code(2)
        .assert_output_contains("pods.yaml");
}

#[test]
fn an_invalid_dump_is_rejected_with_the_file_name_and_without_the_content() {
    let yaml_dump = to_yaml(&build_list(&build_small_cluster())).unwrap();
    let nested_aliases: String = (1..30)
        .flat_map(|level| [format!("a{level}: &a{level} ["), format!("*a{}, ", level - 1).repeat(9), "]\n".into()])
        .collect();
    let invalid_node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a"}, "spec": {"taints": "hunter2"}});
    for (content, expected_message) in [
        (String::new(), "no Kubernetes object"),
        ("NAME STATUS\nhunter2 Ready\n".to_owned(), "plain text"),
        (yaml_dump.replace("kind: List\n", ""), "truncated"),
        (build_list(&build_small_cluster()).to_string()[..200].to_owned(), "EOF"),
        (yaml_dump.repeat(2), "separate multiple lists"),
        (build_list(&[build_small_cluster(), vec![invalid_node]].concat()).to_string(), "Node a"),
        (format!("a0: &a0 [x]\n{nested_aliases}"), ""),
        ("[".repeat(100_000), ""),
        ("items: [{".repeat(10_000), ""),
    ] {
        run_status(content, "")
            .assert_exit_code(2)
            .assert_output_contains("dump")
            .assert_output_contains(expected_message)
            .assert_output_excludes("hunter2");
    }
    run_status(b"\x1f\x8b\x08\0", "").assert_exit_code(2).assert_output_contains("extract it first");
    TestDirectory::new().run_command("status -f absent").assert_exit_code(2).assert_output_contains("absent");
    TestDirectory::new()
        .run_command("status -f .")
        .assert_exit_code(2)
        .assert_output_contains("no daemonsets and no nodes");
}

#[test]
fn the_overview_of_forty_nodes_and_sixty_daemon_sets_fits_in_24_lines_of_120_columns() {
    let node_names: Vec<String> =
        (0..40).map(|index| format!("ip-10-0-0-{index}.eu-west-1.compute.internal")).collect();
    let mut objects: Vec<Value> = node_names
        .iter()
        .enumerate()
        .map(|(index, name)| build_node(name, (index < 4).then_some("nvidia.com/gpu")))
        .collect();
    for index in 0..60 {
        let namespace = format!("openshift-team-{}", index % 5);
        let (tolerations, nodes) = if index < 10 {
            (Value::Null, &node_names[4..])
        } else {
            (json!([{"operator": "Exists"}]), &node_names[..])
        };
        objects.extend([build_namespace(&namespace)].into_iter().chain(build_daemon_set_with_pods(
            &namespace,
            &format!("node-agent-{index}"),
            &tolerations,
            nodes,
        )));
    }
    let stdout = run_status(build_list(&objects).to_string(), "-A")
        .assert_exit_code(0)
        .assert_output_contains("50 other DaemonSets miss no node")
        .stdout;
    assert!(stdout.lines().count() <= 24 && stdout.lines().all(|line| line.len() <= 120), "{stdout}");
    assert_eq!(
        (stdout.matches("36/40  -      4 blocked: nvidia.com/gpu").count(), stdout.matches(" ds/").count()),
        (10, 10),
        "{stdout}"
    );
    run_status(build_list(&objects).to_string(), "-A --ignore-taint nvidia.com/gpu")
        .assert_output_contains("60 DaemonSets miss no node")
        .assert_output_excludes("ds/");
}

const CONTROL_PLANE_TAINT_KEY: &str = "node-role.kubernetes.io/control-plane";

#[test]
fn an_overview_row_lists_every_taint_and_truncates_only_a_long_message() {
    let mut objects =
        build_daemon_set_with_pods("kube-system", "nvidia-device-plugin-daemonset", &Value::Null, &["a".to_owned()]);
    objects[1]["spec"] = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution":
        {"nodeSelectorTerms": [{"matchFields": [{"values": ["a"]}]}]}}}});
    let message = format!("0/7 nodes are available:\n1 Insufficient cpu{}", ", and more".repeat(100));
    objects[1]["status"] = json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]});
    objects.extend([
        build_node("a", None),
        build_node("b", Some(CONTROL_PLANE_TAINT_KEY)),
        build_node("c", Some("nvidia.com/gpu")),
    ]);
    for team in ["w", "x", "y", "z"] {
        objects.push(build_node(team, Some("tenant")));
        objects.last_mut().unwrap()["spec"]["taints"][0]["value"] = json!(team);
    }
    let stdout = run_status(build_list(&objects).to_string(), "-A").assert_exit_code(1).stdout;
    assert!(stdout.lines().all(|line| line.len() <= 120), "{stdout}");
    let row = stdout.split("\n\n").next().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        row.contains("1 pending (a), 6 blocked: the pod is not scheduled: 0/7 nodes are available: 1 Insufficient cpu")
    );
    let expected_suffix =
        format!("...; {CONTROL_PLANE_TAINT_KEY}:NoSchedule, nvidia.com/gpu:NoSchedule, tenant:NoSchedule");
    assert!(row.ends_with(&expected_suffix) && row.len() < 600, "{stdout}");
}

pub fn normalize_whitespace(output: CommandOutput) -> CommandOutput {
    CommandOutput { stdout: output.stdout.split_whitespace().collect::<Vec<_>>().join(" "), ..output }
}

#[test]
fn suppressed_fixes_are_explained_once() {
    let mut windows_node = build_node("w", Some("sql\nreboot"));
    windows_node["metadata"]["labels"] = json!({"kubernetes.io/os": "windows"});
    let nodes =
        vec![windows_node, build_node("m", Some(CONTROL_PLANE_TAINT_KEY)), build_node("d", Some("kubevirt.io/drain"))];
    let dump = build_list(
        &[build_small_cluster(), nodes, build_daemon_set_with_pods("logs", "other", &Value::Null, &["a".to_owned()])]
            .concat(),
    )
    .to_string();
    let line = format!(
        "Not suggested: sql reboot:NoSchedule (Windows node); {CONTROL_PLANE_TAINT_KEY}:NoSchedule (control plane); \
         kubevirt.io/drain:NoSchedule (node starting, draining, fenced or unhealthy)."
    );
    let run_normalized_status = |flags: &str| normalize_whitespace(run_status(&dump, flags));
    run_normalized_status("")
        .assert_exit_code(0)
        .assert_output_contains(&line)
        .assert_output_contains("--toleration gpu:NoSchedule")
        .assert_output_excludes("--ignore-taint");
    run_normalized_status("--fail-on blocked")
        .assert_exit_code(1)
        .assert_output_contains(&format!("{line} --ignore-taint T accepts such a gap."));
    run_normalized_status("--node d --ignore-taint kubevirt.io/drain")
        .assert_exit_code(1)
        .assert_output_contains("Not suggested: kubevirt.io/drain:NoSchedule (node starting")
        .assert_output_contains("only on a node that is not required");
    run_normalized_status("--node m").assert_exit_code(1).assert_output_excludes("(control plane)");
    run_normalized_status("--ignore-taint kubevirt.io/drain")
        .assert_exit_code(0)
        .assert_output_contains("(control plane).");
    let overview = run_status(&dump, "-A").assert_exit_code(0).stdout.replace("\n#   ", " ");
    assert!(overview.contains(&format!("\n\n# {line}\n# Fixes")), "{overview}");
    assert_eq!(overview.matches("Not suggested").count(), 1);
    run_status(build_list(&build_small_cluster()).to_string(), "--fail-on blocked")
        .assert_exit_code(1)
        .assert_output_excludes("Not suggested");
}

#[test]
fn the_summary_line_counts_ready_pods_of_a_previous_template() {
    let node_names = ["a", "b", "c"].map(str::to_owned);
    let mut objects: Vec<Value> = node_names.iter().map(|name| build_node(name, None)).collect();
    for (name, unready_count) in [("agent", 1), ("other", 2)] {
        let mut workload_objects = build_daemon_set_with_pods("logs", name, &Value::Null, &node_names);
        workload_objects[0].set_annotation("deprecated.daemonset.template.generation", "2");
        for pod in &mut workload_objects[1..=unready_count] {
            pod["status"] = json!({});
        }
        objects.extend(workload_objects);
    }
    normalize_whitespace(run_status(build_list(&objects).to_string(), ""))
        .assert_exit_code(1)
        .assert_output_contains("logs/agent is ready on 0 of 3 nodes; 2 run a ready pod of a previous template")
        .assert_output_contains("logs/other is ready on 0 of 3 nodes; 1 runs a ready pod of a previous template");
    run_status(build_list(&build_small_cluster()).to_string(), "").assert_output_excludes("previous template");
}

#[test]
fn a_namespace_inspect_directory_without_nodes_gets_an_oc_adm_inspect_hint() {
    let directory = TestDirectory::new();
    let [node_a, node_b, namespace, daemon_set, pod] = &build_small_cluster()[..] else { panic!() };
    let write_object = |path: &str, object: &Value| {
        directory.write_file(&format!("inspect/{path}.yaml"), to_yaml(object).unwrap());
    };
    write_object("namespaces/logs/logs", namespace);
    write_object("namespaces/logs/apps/daemonsets", daemon_set);
    write_object("namespaces/logs/core/pods", pod);
    directory
        .run_command("status -f inspect")
        .assert_exit_code(2)
        .assert_output_contains("no nodes; oc adm inspect nodes --dest-dir=DIRECTORY");
    write_object("cluster-scoped-resources/core/nodes/a", node_a);
    write_object("cluster-scoped-resources/core/nodes/b", node_b);
    directory.run_command("status -f inspect").assert_exit_code(0).assert_output_contains("ready on 1 of 2");
    directory.run_command("status -f inspect -n other").assert_exit_code(2).assert_output_excludes("oc adm");
    run_status(build_list(&build_small_cluster()[2..]).to_string(), "")
        .assert_exit_code(2)
        .assert_output_contains("no nodes")
        .assert_output_excludes("oc adm");
}

#[test]
fn a_fix_omits_only_the_taints_of_nodes_on_which_the_pod_would_stay_pending() {
    let build_pod = |spec: Value| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other", "namespace": "other"}, "spec": spec});
    let port = json!([{"name": "main", "ports": [{"containerPort": 80, "hostPort": 80}]}]);
    let mut objects = build_daemon_set_with_pods("logs", "agent", &Value::Null, &["a".to_owned()]);
    objects[1]["spec"] = json!({"nodeName": "a", "nodeSelector": {"role": "worker"}, "containers": port});
    for (name, taint_key) in [("a", None), ("b", Some("gpu")), ("c", Some("special"))] {
        let mut node = build_node(name, taint_key);
        node["metadata"]["labels"] = json!({"role": "worker"});
        node["status"] = json!({"allocatable": {"pods": "1"}});
        objects.push(node);
    }
    let cases = [
        (json!({"role": "infra"}), json!({}), "admission adds the node selector role=worker"),
        (json!({"role": "worker"}), json!({"nodeName": "c", "priority": 2_000_001_000}), "maximum pod count"),
        (json!({"role": "worker"}), json!({"nodeName": "c", "containers": port}), "the host port 80/TCP is in use"),
    ];
    for (labels, other_pod_spec, expected_cause) in cases {
        let mut objects = objects.clone();
        objects[4]["metadata"]["labels"] = labels;
        objects.push(build_pod(other_pod_spec));
        for flags in ["-n logs", "-A"] {
            normalize_whitespace(run_status(build_list(&objects).to_string(), flags))
                .assert_output_contains("--toleration gpu:NoSchedule")
                .assert_output_excludes("--toleration special");
        }
        normalize_whitespace(run_status(build_list(&objects).to_string(), "-n logs"))
            .assert_output_contains("makes logs/agent tolerate special:NoSchedule. Impact: unschedulable on 1 node (c)")
            .assert_output_contains(expected_cause)
            .assert_output_contains("exclude the node with a node affinity");

        // The toleration for node b would now also create the pod on node c.
        objects[4]["spec"] = objects[3]["spec"].clone();
        normalize_whitespace(run_status(build_list(&objects).to_string(), "-n logs"))
            .assert_output_contains("There is no command for logs/agent.")
            .assert_output_excludes("--toleration");
    }
}

#[test]
fn a_fix_omits_the_taints_of_more_nodes_than_an_impact_names() {
    let mut objects = build_small_cluster();
    for index in 0..30 {
        let mut node = build_node(&format!("full-{index}"), Some("gpu"));
        node["status"] = json!({"allocatable": {"pods": "0"}});
        node["spec"]
            .push_item(&["taints"], json!({"key": "tenant", "value": format!("{index}"), "effect": "NoSchedule"}));
        objects.push(node);
    }
    let report = run_status(build_list(&objects).to_string(), "-o json").parse_json();
    assert!(report["daemonSets"][0]["fix"].as_text().ends_with("ds/agent --toleration gpu:NoSchedule"), "{report}");
}

#[test]
fn an_empty_compressed_or_absent_daemon_set_list_of_a_gathered_namespace_is_named() {
    let [node_a, node_b, namespace, daemon_set, pod] = &build_small_cluster()[..] else { panic!() };
    let cases: [(&str, &[u8], i32, &str); 4] = [
        ("daemonsets.yaml", b"", 2, "storage/apps/daemonsets.yaml: the file contains no Kubernetes object"),
        ("daemonsets.yaml", b"\x1f\x8b", 2, "storage/apps/daemonsets.yaml: the file is compressed"),
        ("daemonsets.yaml.gz", b"\x1f\x8b", 1, "storage/apps/daemonsets.yaml.gz is compressed"),
        ("deployments.yaml", b"", 1, "storage/apps/daemonsets.yaml does not exist"),
    ];
    for (file_name, content, expected_exit_code, expected_message) in cases {
        let directory = TestDirectory::new();
        for (path, object) in [
            ("cluster-scoped-resources/core/nodes/a", node_a),
            ("cluster-scoped-resources/core/nodes/b", node_b),
            ("namespaces/logs/logs", namespace),
            ("namespaces/logs/apps/daemonsets", daemon_set),
            ("namespaces/logs/core/pods", pod),
            ("namespaces/storage/storage", &build_namespace("storage")),
        ] {
            directory.write_file(&format!("gather/{path}.yaml"), to_yaml(object).unwrap());
        }
        directory.write_file(&format!("gather/namespaces/storage/apps/{file_name}"), content);
        let run_status =
            |flags: &str| normalize_whitespace(directory.run_command(&format!("status -f gather {flags}")));
        for flags in ["-A", "-A --taint x:PreferNoSchedule --node a"] {
            run_status(flags).assert_exit_code(expected_exit_code).assert_output_contains(expected_message);
        }
        run_status("-n storage").assert_exit_code(2).assert_output_contains(expected_message);
        run_status("-n logs").assert_exit_code(0);
    }
    TestDirectory::new()
        .write_file("dumps/all.json", build_list(&build_small_cluster()).to_string())
        .write_file("dumps/storage.json", "\n")
        .run_command("status -f dumps")
        .assert_exit_code(2)
        .assert_output_contains("storage.json: the file is empty");
}

#[test]
fn a_large_scalar_with_many_aliases_is_rejected() {
    let dump = format!("kind: List\nfirst: &a {}\nrest: [{}]\n", "x".repeat(1 << 20), "*a, ".repeat(500));
    run_status(dump, "").assert_exit_code(2).assert_output_contains("too large");
}

#[test]
fn control_characters_in_a_dump_do_not_reach_the_terminal() {
    let mut objects =
        build_daemon_set_with_pods("logs\u{1b}[1m", "agent\u{1b}[2J\u{9b}", &Value::Null, &["a".to_owned()]);
    objects.extend([build_node("a", None), build_node("b\u{7}", Some("gpu"))]);
    objects[3]["spec"]["taints"][0]["value"] = json!("\u{1b}]0;title");
    for flags in ["", "-A", "-o json", "--node absent"] {
        let output = run_status(build_list(&objects).to_string(), flags).get_combined_output();
        assert!(output.contains("agent"), "{output}");
        assert!(!output.contains(|character: char| character.is_control() && character != '\n'), "{output:?}");
    }
}

#[test]
fn the_warnings_in_an_old_dump_are_relative_to_the_time_of_the_dump() {
    let mut objects = build_small_cluster();
    objects[0]["status"] =
        json!({"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": "2020-01-01T12:00:00Z"}]});
    objects.push(json!({"apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": "deployer", "namespace": "logs", "uid": "deployer"}}));
    for (message, time) in [("recent", "11:50"), ("expired", "10:50")] {
        objects.push(json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": message, "namespace": "logs"},
            "involvedObject": {"uid": "deployer"}, "source": {"component": "toleration-propagator"}, "type": "Warning",
            "message": message, "lastTimestamp": format!("2020-01-01T{time}:00Z")}));
    }
    run_status(build_list(&objects).to_string(), "--deployment deployer")
        .assert_output_contains("warned 10m ago: recent")
        .assert_output_excludes("expired");
}
