//! `cargo demo` runs the sidecar against a local control plane. It needs no cluster and no containers.

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::path::Path;

use harness::{
    Json,
    bundle::read_objects,
    control_plane::{ADMISSION_POLICY_FLAGS, ControlPlane, ControlPlaneOptions},
    kubelet::UNPULLABLE_IMAGE,
    olm::{PACKAGE_NAME, Release, build_subscription_crd},
    owner::{FAST_RECONCILE_INTERVAL, FakeOperator, RevertStrategy},
    program::{self, CommandRunner},
    test_namespace::{SERVICE_ACCOUNT, TestNamespace, parse_documented_cluster_rules, parse_documented_rules},
    tools::ensure_tool,
    wait_until,
};
use serde_json::{Value, json};
use toleration_propagator::text::quote_shell_argument;

const MANIFESTS_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/node-agent/manifests");

fn main() {
    // Selecting this example too enables the same dependency features, so Cargo does not rebuild the dependencies.
    program::set_binary_path(program::build_binary(&["build", "--bins", "--example=demo"]));
    println!("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler on");
    println!("127.0.0.1. They and the sidecar are real. Three parts are simulated: OLM's");
    println!("injection, the kubelet (pods are marked Ready, and nothing runs), and the");
    println!("operator of step 4.");
    let crds = [build_subscription_crd()];
    let control_plane = ControlPlane::start_with_options(&ControlPlaneOptions {
        crds: &crds,
        api_server_flags: &ADMISSION_POLICY_FLAGS,
        ..ControlPlaneOptions::default()
    });
    control_plane.add_node("worker-1", json!({}), json!([]));
    control_plane.add_node("worker-2", json!({}), json!([{"key": "keep-out", "value": "yes", "effect": "NoSchedule"}]));
    let namespace = TestNamespace::new_without_permissions(&control_plane, "demo", SERVICE_ACCOUNT);
    namespace.grant_rules(SERVICE_ACCOUNT, "Role", parse_documented_rules());
    namespace.grant_rules(SERVICE_ACCOUNT, "ClusterRole", parse_documented_cluster_rules());
    let print_status = || {
        println!("\n   $ toleration-propagator status");
        print!(
            "{}",
            textwrap::indent(
                &namespace.build_admin_command("status").run_to_completion().assert_exit_code(0).stdout,
                "   "
            )
        );
    };

    println!("\n1. The operator is installed. Its agent misses the tainted node.");
    let release = Release::new("node-agent-deployer", "0.1.0");
    namespace.configure_release(&release, &json!({}));
    let sidecar =
        namespace.build_sidecar_command(&release, "--manifests").arg(MANIFESTS_PATH).spawn_sidecar().wait_until_ready();
    namespace.wait_for_pods("node-agent", &["worker-1"]);
    print_status();

    println!("\n2. The admin adds that toleration to the Subscription, and OLM injects it into");
    println!("   the deployer. The sidecar adds it to the DaemonSet, and the pod is scheduled.");
    let toleration = json!({"key": "keep-out", "operator": "Equal", "value": "yes", "effect": "NoSchedule"});
    namespace.configure_release(&release, &json!({"tolerations": [toleration]}));
    namespace.wait_for_pods("node-agent", &["worker-1", "worker-2"]);
    print_status();

    println!("\n3. A user removes the toleration from the DaemonSet. The sidecar restores it.");
    namespace.merge_patch_object(
        "DaemonSet",
        "node-agent",
        json!({"spec": {"template": {"spec": {"tolerations": null}}}}),
    );
    sidecar.wait_for_log("repaired");
    assert_eq!(
        namespace.get_object("DaemonSet", "node-agent")["spec"]["template"]["spec"]["tolerations"].as_items(),
        [toleration]
    );
    namespace.wait_for_pods("node-agent", &["worker-1", "worker-2"]);
    print_status();

    let _operator = demonstrate_foreign_daemon_set(&namespace);
    print_status();

    demonstrate_broken_release(&control_plane);

    println!("\nThe sidecar's log:");
    for (_time, line) in sidecar.get_log().lines().filter_map(|line| line.split_once(' ')) {
        println!("  {line}");
    }

    if std::env::args().any(|argument| argument == "--keep") {
        let kubeconfig = control_plane.write_kubeconfig(
            "demo",
            &control_plane.admin_client.server_url,
            &control_plane.admin_client.token,
            &namespace.name,
        );
        let directories = [program::get_binary_path(), &ensure_tool("kubectl")]
            .map(|program| program.parent().unwrap().display().to_string());
        println!("\nThe demo keeps running until Ctrl-C. To run commands against it, paste this into another shell:\n");
        println!(
            "  export KUBECONFIG={} PATH={}:\"$PATH\"",
            quote_shell_argument(&kubeconfig.display().to_string()),
            quote_shell_argument(&directories.join(":"))
        );
        // Simulate OLM: copy each change of the Subscription's `spec.config` to the deployer.
        let mut injected_config = None;
        loop {
            let config = namespace
                .find_object("Subscription", PACKAGE_NAME)
                .map_or_default(|subscription| subscription["spec"]["config"].clone());
            if injected_config.replace(config.clone()).is_some_and(|previous| previous != config) {
                namespace.deploy_release(&release, &config);
            }
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    }
}

fn demonstrate_foreign_daemon_set(namespace: &TestNamespace<'_>) -> FakeOperator {
    let run_tolerate = |flags: &str, expected_exit_code| {
        let arguments = format!("tolerate ds/storage-driver --toleration keep-out=yes:NoSchedule{flags}");
        println!("\n   $ toleration-propagator {arguments}");
        let output = namespace.build_admin_command(&arguments).run_to_completion().assert_exit_code(expected_exit_code);
        let layout = textwrap::Options::new(100).initial_indent("   ").subsequent_indent("     ");
        for line in output.get_combined_output().lines() {
            println!("{}", textwrap::fill(line.trim(), &layout));
        }
    };
    let get_generation =
        || namespace.get_object("DaemonSet", "storage-driver").get_metadata("generation").as_i64().unwrap();

    println!("\n4. Another operator manages its own DaemonSet, and reverts every change to it.");
    println!("   A plain patch is reverted.");
    let labels = json!({"app": "storage-driver"});
    let pod = json!({"containers": [{"name": "driver", "image": "example.com/storage-driver:1"}]});
    let driver = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "storage-driver"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}});
    let operator = FakeOperator::start_reconciler(namespace, &driver, RevertStrategy::Update, FAST_RECONCILE_INTERVAL);
    run_tolerate(" --no-policy --verify-for 3s", 1);

    println!("\n5. With an admission policy, the API server adds the toleration to the operator's writes.");
    let initial_generation = get_generation();
    run_tolerate("", 0);
    operator.wait_for_reconciles(10);
    namespace.wait_for_pods("storage-driver", &["worker-1", "worker-2"]);
    println!(
        "\n   The operator keeps reconciling, and the toleration persists. Rollouts: {}.",
        get_generation() - initial_generation
    );
    operator
}

fn demonstrate_broken_release(control_plane: &ControlPlane) {
    println!("\n6. In another namespace, a release renames the agent's DaemonSet, and its image");
    println!("   cannot be pulled. That costs at most one node its agent, and none unless the");
    println!("   pods have a host port. The sidecar in that namespace logs:\n");
    let namespace = TestNamespace::from_control_plane(control_plane);
    let release = Release::new("node-agent-deployer", "0.1.0");
    namespace.configure_release(&release, &json!({"tolerations": [{"key": "keep-out", "operator": "Exists"}]}));
    let start_sidecar = |manifests: &[Value]| {
        namespace.write_objects("manifests.yaml", manifests);
        namespace
            .build_sidecar_command(&release, "--prune --manifests manifests.yaml")
            .spawn_sidecar()
            .wait_until_ready()
    };
    let mut manifests = read_objects(Path::new(MANIFESTS_PATH));
    drop(start_sidecar(&manifests));
    namespace.wait_for_pods("node-agent", &["worker-1", "worker-2"]);

    let agent = manifests.iter_mut().find(|object| object.get_kind() == "DaemonSet").unwrap();
    agent["metadata"]["name"] = "node-agent-v2".into();
    agent["spec"]["template"]["spec"]["containers"][0]["image"] = UNPULLABLE_IMAGE.into();
    let sidecar = start_sidecar(&manifests);
    wait_until("the sidecar reports the release", || sidecar.get_log().contains("WARN"));
    let layout = textwrap::Options::new(100).initial_indent("   ").subsequent_indent("     ");
    for (_time, line) in
        sidecar.get_log().lines().filter(|line| line.contains("WARN")).filter_map(|line| line.split_once(' '))
    {
        println!("{}", textwrap::fill(line.trim(), &layout));
    }
    let covered_count = namespace.list_running_pods("node-agent").len();
    println!("\n   The previous agent still runs on {covered_count} of 2 nodes.");
    assert_ne!(covered_count, 0);
}
