//! `render`: inheritance of Subscription settings, `--toleration`, and variable substitution.

use toleration_propagator::object::pod;

use crate::test_directory::*;

fn build_workload(kind: &str, metadata: &str) -> String {
    format!(
        "apiVersion: apps/v1
kind: {kind}
metadata: {{name: w, {metadata}}}
spec:
  template:
    metadata: {{annotations: {{own: manifest}}}}
    spec:
      nodeSelector: {{os: linux, zone: a}}
      affinity: {{nodeAffinity: {{own: 1}}, podAffinity: {{own: 1}}}}
      volumes: [{{name: taken, emptyDir: {{}}}}]
      initContainers: [{{name: init}}]
      containers:
      - name: main
        env: [{{name: LEVEL, value: own}}, {{name: OWN, value: own}}]
        envFrom: [{{secretRef: {{name: shared}}}}]
        volumeMounts: [{{name: taken, mountPath: /taken}}]
        resources: {{limits: {{cpu: 1}}}}
"
    )
}

const SUBSCRIPTION_YAML: &str = "kind: OperatorGroup
---
kind: Subscription
metadata: {namespace: home}
spec:
  config:
    tolerations: [{key: a, operator: Exists}]
    env:
    - {name: LEVEL, value: admin}
    - {name: TOKEN, valueFrom: {secretKeyRef: {name: s, key: k}}}
    - {name: PROPAGATOR_LOG, value: debug}
    - {name: RELATED_IMAGE_X, value: x}
    envFrom: [{secretRef: {name: shared}}, {configMapRef: {name: extra}}]
    volumes: [{name: ca, configMap: {name: ca}}, {name: taken, secret: {secretName: s}}]
    volumeMounts: [{name: ca, mountPath: /ca}, {name: ca, mountPath: /taken/}, {name: taken, mountPath: /other}]
    annotations: {own: admin, team: storage, toleration-propagator/paused: 'true'}
    resources: {requests: {cpu: 2}}
    nodeSelector: {zone: b}
    affinity: {nodeAffinity: {}, podAntiAffinity: {admin: 1}}
";

const DEPLOYER_YAML: &str = "apiVersion: apps/v1
kind: Deployment
metadata: {name: deployer, namespace: home, uid: u-1, labels: {olm.owner: x.v1}}
spec:
  template:
    spec:
      tolerations: [{key: a, operator: Exists, value: ''}, {key: csv, operator: Exists}]
      containers:
      - name: operator
        resources: {limits: {cpu: 9}}
        env: [{name: HTTPS_PROXY, value: cluster}, {name: PRIVATE, value: deployer}, {name: LEVEL, value: stale}]
";

fn render_with_subscription(manifest: &str, subscription: &str, flags: &str) -> CommandOutput {
    let directory = TestDirectory::new();
    directory.write_file("m.yaml", manifest).write_file("s.yaml", subscription).write_file("d.yaml", DEPLOYER_YAML);
    directory
        .build_command(&format!("render -o json --manifests m.yaml --subscription s.yaml --deployer d.yaml {flags}"))
        .env("PRIVATE", "process")
        .env("ONLY", "process")
        .run_to_completion()
}

fn render_inheriting_object(manifest: &str) -> Value {
    render_with_subscription(manifest, SUBSCRIPTION_YAML, "").assert_exit_code(0).parse_json()["items"][0].take()
}

#[test]
fn a_daemon_set_inherits_all_settings_except_resources_and_placement() {
    let object = render_inheriting_object(&build_workload("DaemonSet", ""));
    let expected = "
      metadata: {annotations: {own: manifest, team: storage}}
      spec:
        nodeSelector: {os: linux, zone: a}
        affinity: {nodeAffinity: {own: 1}, podAffinity: {own: 1}}
        tolerations: [{key: csv, operator: Exists}, {key: a, operator: Exists}]
        volumes: [{name: taken, emptyDir: {}}, {name: ca, configMap: {name: ca}}]
        initContainers: [{name: init}]
        containers:
        - name: main
          env:
          - {name: LEVEL, value: admin}
          - {name: OWN, value: own}
          - {name: HTTPS_PROXY, value: cluster}
          - {name: TOKEN, valueFrom: {secretKeyRef: {name: s, key: k}}}
          envFrom: [{secretRef: {name: shared}}, {configMapRef: {name: extra}}]
          volumeMounts: [{name: taken, mountPath: /taken}, {name: ca, mountPath: /ca}]
          resources: {limits: {cpu: 1}}";
    assert_eq!(*pod::get_template(&object), parse_yaml(expected));
    assert_eq!(object["metadata"], parse_yaml("{name: w, annotations: {own: admin, team: storage}}"));
    render_with_subscription(&build_workload("DaemonSet", ""), SUBSCRIPTION_YAML, "")
        .assert_output_contains("volume taken is skipped")
        .assert_output_contains("mount at /taken is skipped");
}

#[test]
fn a_deployment_or_an_annotated_workload_inherits_resources_and_placement() {
    let annotated_daemon_set =
        build_workload("DaemonSet", "annotations: {toleration-propagator/inherit: 'resources, nodeSelector,affinity'}");
    for manifest in [&build_workload("Deployment", ""), &annotated_daemon_set] {
        let object = render_inheriting_object(manifest);
        let spec = pod::get_spec(&object);
        assert_eq!(spec["nodeSelector"], parse_yaml("{os: linux, zone: b}"));
        assert_eq!(spec["affinity"], parse_yaml("{podAffinity: {own: 1}, podAntiAffinity: {admin: 1}}"));
        assert_eq!(spec["containers"][0]["resources"], parse_yaml("{requests: {cpu: 2}}"));
    }
    assert!(pod::get_spec(&render_inheriting_object(&annotated_daemon_set))["tolerations"].is_null());
    let rendered_with_empty_config = render_with_subscription(
        &build_workload("Deployment", ""),
        "{kind: Subscription, spec: {config: {affinity: {}, resources: {}}}}",
        "",
    )
    .parse_json();
    let spec = pod::get_spec(&rendered_with_empty_config["items"][0]);
    assert_eq!((spec.get("affinity"), &spec["containers"][0]["resources"]), (None, &parse_yaml("{limits: {cpu: 1}}")));
}

#[test]
fn references_to_namespaced_objects_are_inherited_only_in_the_install_namespace() {
    let object = render_inheriting_object(&build_workload("DaemonSet", "namespace: away"));
    let spec = pod::get_spec(&object);
    assert!(
        spec["containers"][0]["env"].find_named_item("TOKEN").is_none()
            && spec["containers"][0]["env"].find_named_item("HTTPS_PROXY").is_some()
    );
    assert_eq!((spec["volumes"].as_items().len(), spec["containers"][0]["envFrom"].as_items().len()), (1, 1));
    assert_eq!(
        pod::get_spec(&render_inheriting_object(&build_workload("DaemonSet", "namespace: $DEPLOYER_NAMESPACE")))["volumes"].as_items().len(),
        2
    );
}

#[test]
fn the_containers_annotation_selects_the_containers_that_inherit_settings() {
    let object =
        render_inheriting_object(&build_workload("DaemonSet", "annotations: {toleration-propagator/containers: init}"));
    let spec = pod::get_spec(&object);
    assert_eq!(
        (spec["initContainers"][0]["env"].as_items().len(), spec["containers"][0]["env"][0]["value"].as_text()),
        (3, "own")
    );
    try_render_manifest(build_workload("DaemonSet", "annotations: {toleration-propagator/containers: mian}"), "")
        .assert_exit_code(2)
        .assert_output_contains("no container \"mian\"");
}

#[test]
fn a_misspelled_workload_kind_produces_a_warning() {
    try_render_manifest(build_workload("Daemonset", ""), "")
        .assert_exit_code(0)
        .assert_output_contains("did you mean a DaemonSet of apps/v1?");
    try_render_manifest(build_workload("DaemonSet", "").replace("apps/v1", "apps.kruise.io/v1"), "")
        .assert_exit_code(0)
        .assert_output_excludes("WARN");
}

#[test]
fn a_subscription_proxy_variable_disables_all_cluster_proxy_variables() {
    let output = render_with_subscription(
        &build_workload("DaemonSet", ""),
        "{kind: Subscription, spec: {config: {env: [{name: NO_PROXY, value: x}]}}}",
        "",
    );
    output.assert_exit_code(0).assert_output_contains("NO_PROXY").assert_output_excludes("HTTPS_PROXY");
}

#[test]
fn adds_toleration_to_every_workload_kind_read_from_stdin() {
    let pod_template = "{spec: {containers: [{name: c}]}}";
    let mut documents =
        vec!["{apiVersion: v1, kind: Pod, metadata: {name: test}, spec: {containers: [{name: c}]}}".to_owned()];
    for (api_version, kind) in [
        ("apps/v1", "DaemonSet"),
        ("apps/v1", "Deployment"),
        ("apps/v1", "StatefulSet"),
        ("apps/v1", "ReplicaSet"),
        ("batch/v1", "Job"),
    ] {
        documents.push(format!(
            "{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: w}}, spec: {{template: {pod_template}}}}}"
        ));
    }
    documents.push(format!("{{apiVersion: batch/v1, kind: CronJob, metadata: {{name: w}}, spec: {{jobTemplate: {{spec: {{template: {pod_template}}}}}}}}}"));
    let directory = TestDirectory::new();
    directory.write_file(
        "chart",
        documents
            .iter()
            .flat_map(|object| ["---\n# Source: chart/templates/w.yaml\n", object, "\n"])
            .collect::<String>(),
    );
    let mut command =
        directory.build_command("render --manifests - --toleration node-maintenancemode=enabled:NoExecute -o json");
    let items = command
        .stdin(std::fs::File::open(directory.resolve_path("chart")).unwrap())
        .run_to_completion()
        .assert_exit_code(0)
        .parse_json()["items"]
        .take();
    let expected = parse_yaml("[{key: node-maintenancemode, operator: Equal, value: enabled, effect: NoExecute}]");
    assert_eq!(items.as_items().iter().filter(|object| pod::get_spec(object)["tolerations"] == expected).count(), 7);
}

#[test]
fn the_toleration_flag_uses_kubectl_taint_syntax() {
    let render_tolerations =
        |flags: &str| render_manifest(build_custom_object("$SUBSCRIPTION_TOLERATIONS"), flags)[0]["spec"].take();
    for (flag_value, expected) in [
        ("a.io/k=v:NoExecute", "{key: a.io/k, operator: Equal, value: v, effect: NoExecute}"),
        ("k=:NoSchedule", "{key: k, operator: Equal, effect: NoSchedule}"),
        ("k=v", "{key: k, operator: Equal, value: v}"),
        ("k:NoSchedule", "{key: k, operator: Exists, effect: NoSchedule}"),
        ("k", "{key: k, operator: Exists}"),
        (":NoExecute", "{operator: Exists, effect: NoExecute}"),
    ] {
        assert_eq!(render_tolerations(&format!("--toleration {flag_value}")), json!([parse_yaml(expected)]));
    }
    for invalid_value in ["", ":", "=v", "k:noschedule", "k=v=w", "k-", "a/b/c", "=:NoExecute"] {
        try_render_manifest(build_custom_object("{}"), &format!("--toleration={invalid_value}")).assert_exit_code(2);
    }
    let keys = render_tolerations("--toleration b --toleration c --alias a=b")
        .as_items()
        .iter()
        .map(|entry| entry["key"].as_text().to_owned())
        .collect::<Vec<_>>();
    assert_eq!(keys, ["b", "a", "c"]);
}

#[test]
fn variable_substitution_depends_on_field_context_and_declaration() {
    let flags = "--var T=a:b --var ODD=${x} --json-var N=3 --json-var L=[1,\"a\"]";
    for (spec, expected) in [
        ("['$T', '${T}x', '$Tx', 'a $T$T', $ODD]", r#"["a:b", "a:bx", "$Tx", "a a:ba:b", "${x}"]"#),
        ("[$N, 'n=$N', '${L}']", r#"[3, "n=3", [1, "a"]]"#),
        (
            "{env: [{value: $N}], args: [$L], labels: {a: $N}}",
            r#"{"env": [{"value": "3"}], "args": ["[1,\"a\"]"], "labels": {"a": "3"}}"#,
        ),
        (
            "['$${T}', 'a $$T', $$UNKNOWN, 'a $$UNKNOWN', $$, '$(T)', '${T:-x}', $lower]",
            r#"["${T}", "a $T", "$UNKNOWN", "a $$UNKNOWN", "$$", "$(T)", "${T:-x}", "$lower"]"#,
        ),
        ("{$T: 'cd $HOME', image: 'x:$$TAG'}", r#"{"$T": "cd $HOME", "image": "x:$TAG"}"#),
    ] {
        assert_eq!(
            render_manifest(build_custom_object(spec), flags)[0]["spec"],
            serde_json::from_str::<Value>(expected).unwrap(),
            "{spec}"
        );
    }
    for (spec, expected_message) in
        [("$UNKNOWN", "not declared"), ("{image: 'x:$TAG'}", "not declared"), ("$RELATED_IMAGE_X", "no value")]
    {
        try_render_manifest(build_custom_object(spec), flags)
            .assert_exit_code(2)
            .assert_output_contains(expected_message)
            .assert_output_excludes("${x}");
    }
    assert_eq!(
        render_manifest("{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {a: $ECRET, b: $N}}", flags)
            [0]["stringData"],
        json!({"a": "$ECRET", "b": "3"})
    );
    let verbatim_manifest = build_custom_object("[$T, $UNKNOWN]")
        .replace("{name: x}", "{name: x, annotations: {toleration-propagator/substitute: 'false'}}");
    assert_eq!(render_manifest(verbatim_manifest, flags)[0]["spec"], json!(["$T", "$UNKNOWN"]));
}

#[test]
fn variable_precedence_is_subscription_then_deployment_then_process() {
    let manifest = build_custom_object(
        "[$LEVEL, $PRIVATE, $ONLY, $RELATED_IMAGE_X, $DEPLOYER_NAME, $DEPLOYER_UID, 'use $HTTPS_PROXY']",
    );
    let output = render_with_subscription(&manifest, SUBSCRIPTION_YAML, "--var LEVEL --var PRIVATE --var ONLY")
        .assert_exit_code(0)
        .assert_output_contains("add --var HTTPS_PROXY");
    assert_eq!(
        output.parse_json()["items"][0]["spec"],
        json!(["admin", "deployer", "process", "x", "deployer", "u-1", "use $HTTPS_PROXY"])
    );

    // During an upgrade, before OLM applies the Subscription config to the Deployment, the Deployment's default value
    // must not replace the Subscription's `valueFrom` reference.
    let value_from_subscription =
        "{kind: Subscription, spec: {config: {env: [{name: PRIVATE, valueFrom: {secretKeyRef: {name: s, key: k}}}]}}}";
    render_with_subscription(&build_custom_object("$PRIVATE"), value_from_subscription, "--var PRIVATE")
        .assert_exit_code(2)
        .assert_output_contains("PRIVATE has no value");
}

#[test]
fn any_text_value_is_substituted_inside_a_string_and_never_expanded_again() {
    let manifest = build_custom_object("{args: ['--password=${PW}', '$PW/${OTHER}']}");
    for value in ["a$b", "${OTHER}", "$OTHER", "$${PW}", "{}", "%24%", "é$"] {
        let objects = render_manifest(&manifest, &format!("--var PW={value} --var OTHER=other"));
        assert_eq!(objects[0]["spec"]["args"], json!([format!("--password={value}"), format!("{value}/other")]));
    }
}
