//! Other people's bundles and manifests. These tests need `PROPAGATOR_TEST_DATA`, and are ignored without it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    fixtures::*,
    harness::{
        bundle::{Bundle, read_objects},
        find_test_data_directory,
        program::build_propagator_command,
    },
};

const RELEASE_VERSIONS: [&str; 5] = ["24.7.0", "24.11.1", "25.7.0", "25.11.0", "26.7.0"];
const OLD_DAEMON_SET_NAME: &str = "secret-operator-daemonset";
const NEW_DAEMON_SET_NAME: &str = "secret-operator-csi-node-driver";
const PACKAGE_FLAGS: &str = "--image example.com/sidecar:1 --replace-container secret-operator-deployer";

fn get_release_directory(data: &Path, version: &str) -> PathBuf {
    data.join(format!("bundles/secret-operator-{version}"))
}

fn start_control_plane(data: &Path) -> ControlPlane {
    let mut crds = read_objects(&data.join("crds"));
    crds.retain(|crd| ["Subscription", "SecurityContextConstraints"].contains(&crd["spec"]["names"]["kind"].as_text()));
    crds.extend(read_objects(&get_release_directory(data, "25.7.0").join("bundle/manifests/SecretClass.yml")));
    ControlPlane::start_with_nodes(&crds)
}

/// The variables that the bundle's own script set, with a ClusterRole that stands for OLM's.
fn create_script_variables(site: &TestNamespace<'_>, release: &Release) -> Vec<(&'static str, String)> {
    let role = site.get_admin_client().apply_object("", &json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": release.csv_name}}), "olm");
    vec![
        ("NAMESPACE", site.name.clone()),
        ("SECRET_OPERATOR_CLUSTERROLE_NAME", role.get_name().to_owned()),
        ("SECRET_OPERATOR_CLUSTERROLE_UID", get_uid_and_generation(&role).0),
        (
            "SECRET_OPERATOR_DEPLOYER_DEPLOYMENT_UID",
            get_uid_and_generation(&site.get_object("Deployment", &release.deployment_name)).0,
        ),
    ]
}

fn add_script_variables(
    mut command: Command,
    site: &TestNamespace<'_>,
    release: &Release,
    manifests: &Path,
) -> Command {
    for (name, value) in create_script_variables(site, release) {
        command.args(["--var", name]).env(name, value);
    }
    command.arg("--manifests").arg(manifests);
    command
}

fn build_package_command(data: &Path, version: &str, manifests: &Path, out: &Path) -> Command {
    let mut command = build_propagator_command(&format!("package {PACKAGE_FLAGS}"));
    command
        .arg("--bundle")
        .arg(get_release_directory(data, version).join("bundle"))
        .arg("--manifests")
        .arg(manifests)
        .arg("--out")
        .arg(out);
    command
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn unmodified_certified_manifests_schedule_a_pod_on_the_tainted_node() {
    let data = find_test_data_directory().unwrap();
    let plane = start_control_plane(&data);
    for (version, name) in [("24.11.1", OLD_DAEMON_SET_NAME), ("26.7.0", NEW_DAEMON_SET_NAME)] {
        let site = TestNamespace::from_control_plane(&plane);
        let release = Release::new("secret-operator-deployer", version);
        site.configure_release(&release, &json!({"tolerations": [build_no_schedule_toleration()]}));
        let manifests = get_release_directory(&data, version).join("manifests");
        let sidecar = add_script_variables(
            site.build_admin_command("run --deployment secret-operator-deployer"),
            &site,
            &release,
            &manifests,
        )
        .spawn_sidecar()
        .wait_until_ready();
        assert_eq!(sidecar.get_metric("objects_out_of_sync"), 0);
        site.wait_for_pods(name, &[UNTAINTED_NODE, NO_SCHEDULE_NODE]);
        assert_eq!(sidecar.get_metric("repairs_total"), 0);
        add_script_variables(
            site.build_admin_command("diff --deployment secret-operator-deployer"),
            &site,
            &release,
            &manifests,
        )
        .run_to_completion()
        .assert_exit_code(0);
        drop(sidecar);
        site.delete_object("CSIDriver", "secrets.stackable.tech");
    }
}

/// Installs `from`, by kubectl or by the sidecar, and begins the upgrade to `to` as `package` writes it.
fn install_and_begin_upgrade<'a>(
    plane: &'a ControlPlane,
    data: &Path,
    [from, to]: [&str; 2],
    by_kubectl: bool,
    manifests: &Path,
) -> (TestNamespace<'a>, [Release; 2], Command) {
    let site = TestNamespace::new_without_permissions(
        plane,
        &format!("from-{}-{by_kubectl}", from.replace('.', "-")),
        "secret-operator-deployer",
    );
    let old_manifests = get_release_directory(data, from).join("manifests");
    build_package_command(data, from, &old_manifests, &site.directory.join("old"))
        .run_to_completion()
        .assert_exit_code(0);
    build_package_command(data, to, manifests, &site.directory.join("new"))
        .arg("--previous")
        .arg(site.directory.join("old"))
        .run_to_completion()
        .assert_exit_code(0);
    let (old, mut pod) = site.install_bundle(&Bundle::from_directory(&site.directory.join("old")), from, None);
    site.configure_release(&old, &json!({"tolerations": [build_no_execute_toleration()]}));
    if by_kubectl {
        let render = site.build_admin_command("render --toleration storage:NoExecute");
        fs::write(
            site.directory.join("rendered.yaml"),
            add_script_variables(render, &site, &old, &old_manifests).run_to_completion().assert_exit_code(0).stdout,
        )
        .unwrap();
        // kubectl drops the SCC's nulls, which its schema requires, so that one object is refused.
        site.build_kubectl_command("apply -f rendered.yaml")
            .run_to_completion()
            .assert_output_contains(&format!("{OLD_DAEMON_SET_NAME} created"));
    } else {
        pod.args(["--once", "--listen=127.0.0.1:0"]).run_to_completion().assert_exit_code(0);
    }
    site.wait_for_pods(OLD_DAEMON_SET_NAME, &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
    let (new, pod) = site.install_bundle(&Bundle::from_directory(&site.directory.join("new")), to, None);
    site.begin_upgrade(&old, &new);
    (site, [old, new], pod)
}

fn delete_cluster_scoped_objects(site: &TestNamespace<'_>) {
    site.build_kubectl_command("delete csidriver,storageclass,secretclass,securitycontextconstraints --all")
        .run_to_completion()
        .assert_exit_code(0);
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_published_selector_change_is_rejected_without_the_replace_annotation() {
    let data = find_test_data_directory().unwrap();
    let plane = start_control_plane(&data);
    for by_kubectl in [false, true] {
        let manifests = get_release_directory(&data, "24.11.1").join("manifests");
        let (site, [old, new], mut pod) =
            install_and_begin_upgrade(&plane, &data, ["24.7.0", "24.11.1"], by_kubectl, &manifests);
        let kept = || {
            [("DaemonSet", OLD_DAEMON_SET_NAME), ("CSIDriver", "secrets.stackable.tech")]
                .map(|(kind, name)| get_uid_and_generation(&site.get_object(kind, name)))
        };
        let (before, pods) = (kept(), site.list_running_pods(OLD_DAEMON_SET_NAME));
        let sidecar = pod.spawn_sidecar().wait_until_ready();
        sidecar.wait_for_log("spec.selector: Invalid value: field is immutable");
        site.finish_upgrade(&old, &new, &json!({"tolerations": [build_no_execute_toleration()]}));
        site.build_kubectl_command(&format!("delete clusterrole {} --ignore-not-found", old.csv_name))
            .run_to_completion()
            .assert_exit_code(0);
        wait_for_quiet_period();
        assert_eq!((kept(), site.list_running_pods(OLD_DAEMON_SET_NAME)), (before.clone(), pods));
        drop(sidecar);
        build_propagator_command("check new --previous old")
            .current_dir(&site.directory)
            .run_to_completion()
            .assert_exit_code(1)
            .assert_output_contains("spec.selector")
            .assert_output_contains(OLD_DAEMON_SET_NAME);

        let annotated: Vec<_> = read_objects(&manifests)
            .into_iter()
            .map(|object| if object.get_kind() == "DaemonSet" { add_replace_annotation(object) } else { object })
            .collect();
        site.write_objects("annotated.yaml", &annotated);
        build_package_command(&data, "24.11.1", &site.directory.join("annotated.yaml"), &site.directory.join("fixed"))
            .run_to_completion()
            .assert_exit_code(0);
        build_propagator_command("check fixed --previous old")
            .current_dir(&site.directory)
            .run_to_completion()
            .assert_exit_code(0);
        let (fixed, mut pod) =
            site.install_bundle(&Bundle::from_directory(&site.directory.join("fixed")), "24.11.2", None);
        site.begin_upgrade(&new, &fixed);
        let sidecar = pod.spawn_sidecar().wait_until_ready();
        site.wait_for_pods(OLD_DAEMON_SET_NAME, &[UNTAINTED_NODE, NO_EXECUTE_NODE]);
        assert!(kept()[0].0 != before[0].0 && kept()[1] == before[1]);
        site.assert_no_forbidden_requests("secret-operator-deployer");
        drop(sidecar);
        delete_cluster_scoped_objects(&site);
    }
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn the_published_rename_creates_the_new_daemon_set_before_deleting_the_old_daemon_set() {
    let data = find_test_data_directory().unwrap();
    let plane = start_control_plane(&data);
    for by_kubectl in [false, true] {
        let (site, [old, new], mut pod) = install_and_begin_upgrade(
            &plane,
            &data,
            ["25.7.0", "25.11.0"],
            by_kubectl,
            &get_release_directory(&data, "25.11.0").join("manifests"),
        );
        let driver = get_uid_and_generation(&site.get_object("CSIDriver", "secrets.stackable.tech")).0;
        let sidecar = pod.spawn_sidecar().wait_until_ready();
        assert_eq!(sidecar.get_metric("objects_out_of_sync"), 0);
        assert_eq!(
            get_tolerations(&site.get_object("DaemonSet", NEW_DAEMON_SET_NAME)),
            [build_no_execute_toleration()]
        );
        site.get_object("DaemonSet", OLD_DAEMON_SET_NAME);
        site.finish_upgrade(&old, &new, &json!({"tolerations": [build_no_execute_toleration()]}));
        if by_kubectl {
            wait_for_quiet_period();
            assert!(
                site.find_object("DaemonSet", OLD_DAEMON_SET_NAME).is_some(),
                "what no sidecar applied is never pruned"
            );
        } else {
            site.wait_for_deletion("DaemonSet", OLD_DAEMON_SET_NAME);
        }
        assert_eq!(get_uid_and_generation(&site.get_object("CSIDriver", "secrets.stackable.tech")).0, driver);
        site.assert_no_forbidden_requests("secret-operator-deployer");
        drop(sidecar);
        delete_cluster_scoped_objects(&site);
    }
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn every_packaged_release_passes_check_and_olm_crd_validation() {
    let data = find_test_data_directory().unwrap();
    let plane = ControlPlane::start_without_controllers(&read_objects(&data.join("crds")));
    let site = TestNamespace::from_control_plane(&plane);
    let run = |line: &str| build_propagator_command(line).current_dir(&site.directory).run_to_completion();
    let is_valid = |object: &Value| {
        let path = format!("{}?dryRun=All&fieldValidation=Strict", site.build_object_path(object.get_kind(), ""));
        let (code, answer) = site.get_admin_client().send_json(
            "POST",
            &path,
            "application/json",
            &merge_json(object.clone(), json!({"metadata": {"namespace": null}})),
        );
        assert_eq!(code, 201, "{} {}", object.get_name(), answer["message"]);
    };
    for version in RELEASE_VERSIONS {
        let source = get_release_directory(&data, version);
        build_package_command(&data, version, &source.join("manifests"), &site.directory.join(version))
            .run_to_completion()
            .assert_exit_code(0);

        // The bundle as it was published, with the manifests in the ConfigMap that the CSV mounts.
        let whole = site.directory.join("whole");
        let _ = fs::remove_dir_all(&whole);
        let mut config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "secret-operator-deployer-manifests"}, "data": {"deploy.sh": "kubectl apply"}});
        for part in ["manifests", "metadata"] {
            fs::create_dir_all(whole.join(part)).unwrap();
            for file in fs::read_dir(source.join("bundle").join(part)).unwrap().flatten() {
                fs::write(whole.join(part).join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
            }
        }
        for file in fs::read_dir(source.join("manifests")).unwrap().flatten() {
            config_map["data"][file.file_name().to_str().unwrap()] = fs::read_to_string(file.path()).unwrap().into();
        }
        site.write_objects("whole/manifests/configmap.yaml", &[config_map]);
        run("package --bundle whole --image example.com/sidecar:1 --out refused")
            .assert_exit_code(2)
            .assert_output_contains("two appliers");
        run(&format!("package --bundle whole {PACKAGE_FLAGS} --out {version}"))
            .assert_exit_code(0)
            .assert_output_contains("dropped deploy.sh")
            .assert_output_contains("already up to date");

        run(&format!("package --bundle {version} --image example.com/sidecar:1 --out {version}"))
            .assert_exit_code(0)
            .assert_output_contains("changed nothing");
        run(&format!("check {version}")).assert_exit_code(0);
        run(&format!("check {version} --certified"))
            .assert_exit_code(1)
            .assert_output_contains("example.com/sidecar:1 has no digest")
            .assert_output_contains("1 problem found");
        Bundle::from_directory(&site.directory.join(version)).0.iter().for_each(is_valid);
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let shipped =
        ["bundle/manifests", "olm/install.yaml", "olm/tolerate-job.yaml"].map(|path| read_objects(&root.join(path)));
    shipped.iter().flatten().for_each(is_valid);
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs PROPAGATOR_TEST_DATA")]
fn rendered_public_manifests_match_kubectl_output_plus_the_tolerations() {
    let data = find_test_data_directory().unwrap();
    let site = TestNamespace::new();
    let files: Vec<_> = fs::read_dir(data.join("manifests"))
        .unwrap()
        .flatten()
        .map(|file| file.path())
        .filter(|path| path.extension().unwrap() == "yaml")
        .collect();
    assert!(!files.is_empty(), "the test data has no manifests");
    let read_by_kubectl = |file: &Path| -> Vec<Value> {
        let shown = site
            .build_kubectl_command("patch --local --type=merge -p {} -o json -f")
            .arg(file)
            .run_to_completion()
            .assert_exit_code(0)
            .stdout;
        serde_json::Deserializer::from_str(&shown).into_iter().map(Result::unwrap).collect()
    };
    for file in files {
        let mut expected = read_by_kubectl(&file);
        for spec in expected.iter_mut().filter_map(toleration_propagator::object::pod::get_spec_mut) {
            spec.push_item(&["tolerations"], build_no_schedule_toleration());
        }
        let render = |format| {
            build_propagator_command(&format!("render --toleration keep-out=yes:NoSchedule -o {format} --manifests"))
                .arg(&file)
                .run_to_completion()
                .assert_exit_code(0)
        };
        assert!(render("json").parse_json()["items"].as_items() == expected, "{}", file.display());
        fs::write(site.directory.join("rendered.yaml"), render("yaml").stdout).unwrap();
        assert!(read_by_kubectl(&site.directory.join("rendered.yaml")) == expected, "{} as YAML", file.display());
    }
}
