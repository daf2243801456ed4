//! Values that another client wrote to a Secret or ConfigMap are retained.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};

use crate::{
    fixtures::*,
    harness::client::{APPLY_PATCH_TYPE, MERGE_PATCH_TYPE},
};

const OBJECT_NAME: &str = "data";
const DATA_KINDS: [&str; 2] = ["Secret", "ConfigMap"];

type DataValues = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq)]
enum WriteMethod {
    ClientSideApply,
    ServerSideApply,
    /// On a Secret, applying `stringData` changes a value without changing the value's field manager.
    ServerSideApplyOfStringData,
    ClientSideApplyOfStringData,
    Edit,
    Patch,
    Replace,
}

const WRITE_METHODS: [WriteMethod; 7] = [
    WriteMethod::ClientSideApply,
    WriteMethod::ServerSideApply,
    WriteMethod::ServerSideApplyOfStringData,
    WriteMethod::ClientSideApplyOfStringData,
    WriteMethod::Edit,
    WriteMethod::Patch,
    WriteMethod::Replace,
];

#[derive(Debug, Clone, Copy)]
enum RestoreMethod {
    Create,
    /// Creates the object and then patches `managedFields`, as Velero does.
    CreateWithManagedFields,
    Apply,
}

const RESTORE_METHODS: [RestoreMethod; 3] =
    [RestoreMethod::Create, RestoreMethod::CreateWithManagedFields, RestoreMethod::Apply];

fn to_values(pairs: &[(&str, &str)]) -> DataValues {
    pairs.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect()
}

fn build_data_object(kind: &str, values: &DataValues) -> Value {
    let mut object = build_object(kind, OBJECT_NAME, json!({}));
    for (key, value) in values {
        object.set_path(&["data", key], if kind == "Secret" { BASE64.encode(value) } else { value.clone() });
    }
    object
}

/// Builds a data object with the annotations that allow the sidecar to prune and replace the object.
fn build_manifest(kind: &str, values: &DataValues) -> Value {
    add_replace_annotation(merge_json(
        build_data_object(kind, values),
        build_annotation_patch("toleration-propagator/keep", "false"),
    ))
}

fn get_values(namespace: &TestNamespace<'_>, kind: &str) -> DataValues {
    let mut values = DataValues::new();
    for (key, value) in namespace.find_object(kind, OBJECT_NAME).unwrap_or_default()["data"].iter_fields() {
        let bytes = if kind == "Secret" { BASE64.decode(value.as_text()).unwrap() } else { value.as_text().into() };
        values.insert(key.clone(), String::from_utf8(bytes).unwrap());
    }
    values
}

fn create_test_namespace() -> TestNamespace<'static> {
    let namespace = TestNamespace::new();
    namespace.grant_kind_permissions("Secret", &[OBJECT_NAME, "data-probe"]);
    namespace.configure_release(&build_first_release(), &json!({}));
    namespace
}

/// Writes `manifests.yaml`. If `values` is `None`, the data object is omitted.
fn write_release(namespace: &TestNamespace<'_>, kind: &str, values: Option<&[(&str, &str)]>) {
    let mut manifests = vec![build_config_map("other")];
    if let Some(values) = values {
        manifests.push(build_manifest(kind, &to_values(values)));
    }
    namespace.write_objects("manifests.yaml", &manifests);
}

/// Writes `values` with kubectl. Retries, because a running sidecar may create or prune the object concurrently.
fn write_as_admin(namespace: &TestNamespace<'_>, kind: &str, write_method: WriteMethod, values: &DataValues) {
    wait_until(&format!("the admin's {write_method:?} succeeds"), || {
        let mut document = build_data_object(kind, values);
        let live = namespace.find_object(kind, OBJECT_NAME);
        if kind == "Secret"
            && matches!(
                write_method,
                WriteMethod::ServerSideApplyOfStringData | WriteMethod::ClientSideApplyOfStringData
            )
        {
            document = build_object(kind, OBJECT_NAME, json!({"stringData": values}));
        }
        let arguments = match (write_method, live) {
            (WriteMethod::ClientSideApply | WriteMethod::ClientSideApplyOfStringData, _) => {
                "apply -f admin.json".to_owned()
            }
            (WriteMethod::ServerSideApply | WriteMethod::ServerSideApplyOfStringData, _) => {
                "apply --server-side --force-conflicts -f admin.json".to_owned()
            }
            (_, None) => "create -f admin.json".to_owned(),
            (WriteMethod::Patch, _) => format!("patch {kind} {OBJECT_NAME} --type=merge --patch-file admin.json"),
            (WriteMethod::Replace, _) => "replace -f admin.json".to_owned(),
            (WriteMethod::Edit, Some(live)) => {
                document = merge_json(merge_json(live, document), json!({"metadata": {"managedFields": null}}));
                format!("edit {kind} {OBJECT_NAME} -o json")
            }
        };
        namespace.write_objects("admin.json", &[document]);
        namespace
            .build_kubectl_command(&arguments)
            .env("KUBE_EDITOR", "/bin/cp admin.json")
            .run_to_completion()
            .exit_code
            == Some(0)
    });
}

fn restore_from_backup(namespace: &TestNamespace<'_>, kind: &str, method: RestoreMethod) {
    let Some(backup) = namespace.find_object(kind, OBJECT_NAME) else { return };
    let strip_patch = json!({"metadata": {"managedFields": null, "uid": null, "resourceVersion": null}});
    let restored = merge_json(backup.clone(), strip_patch);
    namespace.delete_object(kind, OBJECT_NAME);
    let path = namespace.build_object_path(kind, OBJECT_NAME);
    match method {
        RestoreMethod::Create => namespace.create_object(&restored),
        RestoreMethod::CreateWithManagedFields => {
            namespace.create_object(&restored);
            let patch = json!({"metadata": {"managedFields": backup.get_metadata("managedFields")}});
            namespace.get_admin_client().send_json_checked("PATCH", &path, MERGE_PATCH_TYPE, &patch)
        }
        RestoreMethod::Apply => namespace.get_admin_client().send_json_checked(
            "PATCH",
            &format!("{path}?fieldManager=restore"),
            APPLY_PATCH_TYPE,
            &restored,
        ),
    };
}

#[test]
fn values_that_the_admin_applied_before_the_install_are_retained() {
    for kind in DATA_KINDS {
        run_cases_in_parallel(WRITE_METHODS, |write_method| {
            let namespace = create_test_namespace();
            let admin_values = to_values(&[("key", "admin-1"), ("other", "admin-2")]);
            write_as_admin(&namespace, kind, write_method, &admin_values);
            write_release(&namespace, kind, Some(&[("key", "")]));
            namespace
                .run_diff("--take-over kubectl")
                .assert_exit_code(1)
                .assert_output_excludes("-  other")
                .assert_output_excludes("-  key");
            namespace.run_single_pass("--take-over kubectl").assert_exit_code(0);
            assert_eq!(get_values(&namespace, kind), admin_values, "{kind} {write_method:?}");
            namespace.run_diff("--take-over kubectl").assert_exit_code(0);
        });
    }
}

#[test]
fn a_filled_placeholder_and_an_added_key_are_retained_across_restarts_and_releases() {
    for kind in DATA_KINDS {
        run_cases_in_parallel(WRITE_METHODS, |write_method| {
            let namespace = create_test_namespace();
            write_release(&namespace, kind, Some(&[("key", ""), ("shipped", "1")]));
            let sidecar = namespace.start_sidecar("--prune");
            let admin_values = to_values(&[("key", "admin-1"), ("added", "admin-2")]);
            write_as_admin(&namespace, kind, write_method, &admin_values);
            let expected = to_values(&[("key", "admin-1"), ("added", "admin-2"), ("shipped", "1")]);
            wait_for_quiet_period();
            wait_until("the object is in sync", || get_values(&namespace, kind) == expected);
            namespace.assert_no_writes(|| {});
            drop(sidecar);
            namespace.run_single_pass("--prune").assert_exit_code(0);
            assert_eq!(get_values(&namespace, kind), expected, "{kind} {write_method:?}");

            write_release(&namespace, kind, Some(&[]));
            namespace.run_single_pass("--prune").assert_exit_code(0);
            assert_eq!(get_values(&namespace, kind), admin_values, "{kind} {write_method:?}");
        });
    }
}

#[test]
fn after_a_restore_a_removed_key_is_deleted_and_the_admin_key_is_retained() {
    for kind in DATA_KINDS {
        run_cases_in_parallel(RESTORE_METHODS, |method| {
            let namespace = create_test_namespace();
            write_release(&namespace, kind, Some(&[("dropped", "1"), ("shipped", "2")]));
            namespace.run_single_pass("").assert_exit_code(0);
            write_as_admin(&namespace, kind, WriteMethod::Patch, &to_values(&[("added", "admin")]));
            restore_from_backup(&namespace, kind, method);
            write_release(&namespace, kind, Some(&[("shipped", "2")]));
            namespace
                .run_diff("")
                .assert_exit_code(1)
                .assert_output_contains("-  dropped")
                .assert_output_excludes("-  added")
                .assert_output_excludes("key-digests");
            namespace.run_single_pass("").assert_exit_code(0);
            assert_eq!(get_values(&namespace, kind), to_values(&[("added", "admin"), ("shipped", "2")]), "{method:?}");
        });
    }
}

#[test]
fn a_removed_key_with_a_modified_value_is_retained() {
    run_cases_in_parallel([WriteMethod::Patch, WriteMethod::ServerSideApplyOfStringData], |write_method| {
        let namespace = create_test_namespace();
        write_release(&namespace, "Secret", Some(&[("key", "shipped")]));
        namespace.run_single_pass("").assert_exit_code(0);
        write_as_admin(&namespace, "Secret", write_method, &to_values(&[("key", "admin")]));
        write_release(&namespace, "Secret", Some(&[]));
        namespace.run_single_pass("").assert_exit_code(0);
        assert_eq!(get_values(&namespace, "Secret"), to_values(&[("key", "admin")]), "{write_method:?}");
    });
}

#[test]
fn a_placeholder_retains_the_previous_release_value_and_an_empty_variable_clears_the_value() {
    let namespace = create_test_namespace();
    write_release(&namespace, "ConfigMap", Some(&[("literal", "1"), ("variable", "${A}"), ("edited", "${A}")]));
    namespace.run_single_pass("--var A=1").assert_exit_code(0);
    write_as_admin(&namespace, "ConfigMap", WriteMethod::Patch, &to_values(&[("edited", "admin")]));
    write_release(&namespace, "ConfigMap", Some(&[("literal", ""), ("variable", "${A}"), ("edited", "${A}")]));
    namespace.run_single_pass("--var A=").assert_exit_code(0);
    assert_eq!(
        get_values(&namespace, "ConfigMap"),
        to_values(&[("literal", "1"), ("variable", ""), ("edited", "admin")])
    );

    write_release(&namespace, "ConfigMap", Some(&[]));
    namespace.run_single_pass("").assert_exit_code(0);
    assert_eq!(get_values(&namespace, "ConfigMap"), to_values(&[("edited", "admin")]));
}

#[test]
fn a_binary_value_is_retained_under_a_text_placeholder() {
    let namespace = create_test_namespace();
    namespace.create_object(&build_object("ConfigMap", OBJECT_NAME, json!({"binaryData": {"keystore": "AAEC"}})));
    write_release(&namespace, "ConfigMap", Some(&[("keystore", "")]));
    namespace.run_single_pass("").assert_exit_code(0);
    assert_eq!(namespace.get_object("ConfigMap", OBJECT_NAME)["binaryData"], json!({"keystore": "AAEC"}));
}

#[test]
fn an_object_with_a_foreign_key_is_neither_pruned_nor_replaced() {
    run_cases_in_parallel(DATA_KINDS, |kind| {
        let namespace = create_test_namespace();
        write_release(&namespace, kind, Some(&[("shipped", "1")]));
        namespace.run_single_pass("--prune").assert_exit_code(0);
        write_as_admin(&namespace, kind, WriteMethod::ClientSideApply, &to_values(&[("added", "admin")]));
        let uid =
            namespace.merge_patch_object(kind, OBJECT_NAME, json!({"immutable": true})).get_metadata("uid").clone();

        write_release(&namespace, kind, Some(&[("shipped", "2")]));
        namespace.run_single_pass("--prune").assert_exit_code(1).assert_output_contains("did not write its keys added");
        write_release(&namespace, kind, None);
        namespace.run_single_pass("--prune").assert_exit_code(0).assert_output_contains("did not write: added");
        assert_eq!(*namespace.get_object(kind, OBJECT_NAME).get_metadata("uid"), uid);
    });
}

#[test]
fn an_object_is_pruned_once_the_foreign_key_is_removed() {
    let namespace = create_test_namespace();
    write_release(&namespace, "ConfigMap", Some(&[("shipped", "1")]));
    namespace.run_single_pass("--prune").assert_exit_code(0);
    namespace.merge_patch_object("ConfigMap", OBJECT_NAME, json!({"data": {"added": "admin"}}));
    write_release(&namespace, "ConfigMap", None);
    let sidecar = namespace.start_sidecar("--prune");
    sidecar.wait_for_log("did not write: added");
    namespace.merge_patch_object("ConfigMap", OBJECT_NAME, json!({"data": {"added": null}}));
    namespace.wait_for_deletion("ConfigMap", OBJECT_NAME);
}

#[test]
fn the_keys_of_another_installation_are_retained() {
    let namespace = create_test_namespace();
    write_release(&namespace, "ConfigMap", Some(&[("first", "1")]));
    namespace.run_single_pass("").assert_exit_code(0);
    namespace.create_object(&merge_json(build_workload("Deployment", "second"), json!({"spec": {"replicas": 0}})));
    write_release(&namespace, "ConfigMap", Some(&[("second", "2")]));
    for _ in 0..2 {
        namespace
            .build_command("run --once --deployment second --manifests manifests.yaml")
            .run_to_completion()
            .assert_exit_code(0);
        assert_eq!(get_values(&namespace, "ConfigMap"), to_values(&[("first", "1"), ("second", "2")]));
    }
}

/// The state of a random sequence of operations on a Secret and a ConfigMap.
struct RandomScenario {
    test_namespace: TestNamespace<'static>,
    rng: fastrand::Rng,
    sidecar: Option<SidecarProcess>,
    /// The keys and values in the latest release's manifests, by kind.
    manifest_values: BTreeMap<&'static str, DataValues>,
    /// The admin's values, by kind, for keys that have been absent or empty in the manifests since the admin's write.
    expected_values: BTreeMap<&'static str, DataValues>,
    step_log: Vec<String>,
}

impl RandomScenario {
    const DATA_KEYS: [&str; 4] = ["a", "b", "c", "d"];

    fn run_admin_write(&mut self) {
        let kind = self.rng.choice(DATA_KINDS).unwrap();
        let write_method = self.rng.choice(WRITE_METHODS).unwrap();
        let key = self.rng.choice(Self::DATA_KEYS).unwrap();
        // The admin's file contains all of the admin's keys, because apply and replace remove omitted keys.
        let mut values = self.expected_values.get(kind).cloned().unwrap_or_default();
        values.insert(key.to_owned(), format!("admin-{}", self.step_log.len()));
        self.step_log.push(format!("{write_method:?} of {kind} {values:?}"));
        write_as_admin(&self.test_namespace, kind, write_method, &values);
        self.expected_values.insert(kind, values);
        self.forget_overwritten_values();
    }

    fn run_upgrade(&mut self) {
        self.sidecar = None;
        let mut manifests = vec![build_config_map("other")];
        for kind in DATA_KINDS {
            let mut values = DataValues::new();
            for key in Self::DATA_KEYS {
                match self.rng.u8(..5) {
                    0 => values.insert(key.to_owned(), format!("shipped-{}", self.rng.u8(..2))),
                    1 | 2 => values.insert(key.to_owned(), String::new()),
                    _ => None,
                };
            }
            if self.rng.u8(..5) == 0 {
                values.clear();
            } else {
                manifests.push(build_manifest(kind, &values));
            }
            self.manifest_values.insert(kind, values);
        }
        self.step_log.push(format!("release {:?}", self.manifest_values));
        self.test_namespace.write_objects("manifests.yaml", &manifests);
        self.forget_overwritten_values();
        self.restart_sidecar();
    }

    fn restart_sidecar(&mut self) {
        self.sidecar = None;
        if !self.manifest_values.is_empty() {
            let flags = self.rng.choice(["--prune", "--prune --take-over kubectl --take-over kubectl-edit"]).unwrap();
            self.step_log.push(format!("start {flags}"));
            self.sidecar = Some(self.test_namespace.start_sidecar(flags));
        }
    }

    fn run_restore(&mut self) {
        self.sidecar = None;
        let method = self.rng.choice(RESTORE_METHODS).unwrap();
        self.step_log.push(format!("restore by {method:?}"));
        for kind in DATA_KINDS {
            restore_from_backup(&self.test_namespace, kind, method);
        }
    }

    fn forget_overwritten_values(&mut self) {
        for (kind, manifest_values) in &self.manifest_values {
            let expected = self.expected_values.entry(kind).or_default();
            expected.retain(|key, _| manifest_values.get(key).is_none_or(String::is_empty));
        }
    }

    fn assert_no_value_is_lost(&self, seed: u64) {
        for (kind, expected) in &self.expected_values {
            let actual = get_values(&self.test_namespace, kind);
            for (key, value) in expected {
                assert_eq!(actual.get(key), Some(value), "{kind} key {key}, seed {seed}: {:#?}", self.step_log);
            }
        }
    }
}

#[test]
fn no_random_scenario_loses_a_value_that_the_admin_wrote() {
    let first_seed: u64 = std::env::var("PROPAGATOR_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    run_cases_in_parallel(first_seed..first_seed + 4, |seed| {
        let mut scenario = RandomScenario {
            test_namespace: create_test_namespace(),
            rng: fastrand::Rng::with_seed(seed),
            sidecar: None,
            manifest_values: BTreeMap::new(),
            expected_values: BTreeMap::new(),
            step_log: Vec::new(),
        };
        for _ in 0..50 {
            match scenario.rng.u8(..10) {
                0..5 => scenario.run_admin_write(),
                5..8 => scenario.run_upgrade(),
                8 => scenario.restart_sidecar(),
                _ => scenario.run_restore(),
            }
            scenario.assert_no_value_is_lost(seed);
        }
        scenario.restart_sidecar();
        scenario.assert_no_value_is_lost(seed);
    });
}
