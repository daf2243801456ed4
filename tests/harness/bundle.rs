//! Installing a packaged bundle as OLM would, and running its sidecar as the kubelet would.

use std::{env, ffi::OsString, fs, path::Path, process::Command};

use serde_json::{Value, json};
use toleration_propagator::{
    manifest::{SourceFile, files, parse_objects},
    settings::config_kind::ConfigKind,
};

use super::{Json, olm::Release, test_namespace::TestNamespace, tools::ensure_tool, wait_until};

pub const EXAMPLE_SOURCE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/node-agent/bundle");

pub const EXAMPLE_CHART_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/node-agent/chart");

/// Returns a `PATH` value with the directories of `programs`, for the `package` command.
pub fn build_search_path(programs: &[&str]) -> OsString {
    env::join_paths(programs.iter().map(|name| ensure_tool(name).parent().unwrap().to_owned())).unwrap()
}

/// Parses all objects in the file or directory `path`.
pub fn read_objects(path: &Path) -> Vec<Value> {
    parse_objects(&files::read_manifest_files(&[path.to_owned()]).unwrap())
        .unwrap()
        .into_iter()
        .map(|(_, object)| object)
        .collect()
}

pub struct Bundle(pub Vec<Value>);

impl Bundle {
    pub fn from_directory(directory: &Path) -> Self {
        Self(read_objects(&directory.join("manifests")))
    }

    pub fn get_single_object(&self, kind: &str) -> &Value {
        let matching_objects: Vec<_> = self.0.iter().filter(|object| object.get_kind() == kind).collect();
        assert_eq!(matching_objects.len(), 1, "expected exactly one {kind} in the bundle");
        matching_objects[0]
    }

    pub fn get_csv(&self) -> &Value {
        self.get_single_object("ClusterServiceVersion")
    }

    /// Returns the CRD of the sidecar's `--config-kind`.
    pub fn find_config_crd(&self) -> Option<&Value> {
        let container = self.get_install_spec()["deployments"].as_items().iter().find_map(find_sidecar_container)?;
        let mut arguments = container["args"].as_items().iter();
        let config_kind = arguments.find_map(|argument| argument.as_text().strip_prefix("--config-kind="))?;
        let crd_name = config_kind.parse::<ConfigKind>().unwrap().format_crd_name();
        self.0.iter().find(|object| object.get_name() == crd_name)
    }

    /// Returns the CRDs other than that of the config resource.
    pub fn list_input_crds(&self) -> Vec<&Value> {
        let config_crd = self.find_config_crd();
        let crds = self.0.iter().filter(|object| object.get_kind() == "CustomResourceDefinition");
        crds.filter(|crd| Some(*crd) != config_crd).collect()
    }

    /// Parses the manifests in the bundle's ConfigMap, without substituting variables.
    pub fn parse_manifests(&self) -> Vec<Value> {
        let files = self.get_single_object("ConfigMap")["data"].iter_fields().filter(|(key, _)| !key.starts_with('.'));
        let files: Vec<_> =
            files.map(|(key, text)| SourceFile { name: key.clone(), bytes: text.as_text().into() }).collect();
        parse_objects(&files).unwrap().into_iter().map(|(_, object)| object).collect()
    }

    #[track_caller]
    pub fn get_manifest(&self, kind: &str, name: &str) -> Value {
        self.parse_manifests()
            .into_iter()
            .find(|object| object.get_kind() == kind && object.get_name() == name)
            .unwrap()
    }

    /// Returns the first container of the manifest named `workload_name`.
    pub fn get_first_container(&self, workload_name: &str) -> Value {
        let matching_objects = self.parse_manifests().into_iter().filter(|object| object.get_name() == workload_name);
        matching_objects
            .map(|object| object["spec"]["template"]["spec"]["containers"][0].clone())
            .find(Value::is_object)
            .unwrap()
    }

    pub fn get_install_spec(&self) -> &Value {
        &self.get_csv()["spec"]["install"]["spec"]
    }

    pub fn get_deployment(&self) -> &Value {
        self.get_install_spec()["deployments"]
            .as_items()
            .iter()
            .find(|entry| find_sidecar_container(entry).is_some())
            .unwrap()
    }

    /// Returns the value of `flag` in the sidecar container's `args`.
    pub fn get_flag_value(&self, flag: &str) -> Option<&str> {
        self.get_sidecar_container()["args"]
            .as_items()
            .iter()
            .find_map(|argument| argument.as_text().strip_prefix(flag)?.strip_prefix('='))
    }

    pub fn get_sidecar_container(&self) -> &Value {
        find_sidecar_container(self.get_deployment()).unwrap()
    }
}

fn find_sidecar_container(deployment: &Value) -> Option<&Value> {
    deployment["spec"]["template"]["spec"]["containers"].find_named_item("toleration-propagator")
}

impl TestNamespace<'_> {
    /// Creates the bundle's CRDs, grants its permissions, and writes its ConfigMap to a directory. Returns the release
    /// for the caller to deploy, and the sidecar command with the generated `args` and `env`.
    /// `deployment_name` overrides the name in the CSV.
    pub fn install_bundle(&self, bundle: &Bundle, version: &str, deployment_name: Option<&str>) -> (Release, Command) {
        for object in bundle
            .0
            .iter()
            .filter(|object| ["CustomResourceDefinition", "Role", "RoleBinding"].contains(&object.get_kind()))
        {
            self.get_admin_client().apply_object(&self.name, object, "olm");
        }
        if let Some(crd) = bundle.find_config_crd() {
            wait_until("the CRD of the config resource is established", || {
                let live_crd = self.get_object(crd.get_kind(), crd.get_name());
                let mut conditions = live_crd["status"]["conditions"].as_items().iter();
                conditions.any(|condition| condition["type"] == "Established" && condition["status"] == "True")
            });
        }
        if let Some(role) = bundle.0.iter().find(|object| object.get_kind() == "Role") {
            // `grant_rules` blocks until the authorizer's cache contains the new binding.
            self.grant_rules(
                bundle.get_deployment()["name"].as_text(),
                "Role",
                role["rules"].as_items().last().into_iter().cloned().collect(),
            );
        }
        for (field_name, kind) in [("permissions", "Role"), ("clusterPermissions", "ClusterRole")] {
            for entry in bundle.get_install_spec()[field_name].as_items() {
                self.grant_rules(entry["serviceAccountName"].as_text(), kind, entry["rules"].as_items().to_vec());
            }
        }
        let mount_directory = self.directory.join(format!("mount-{version}"));
        fs::create_dir(&mount_directory).unwrap();
        for (key, text) in bundle.get_single_object("ConfigMap")["data"].iter_fields() {
            fs::write(mount_directory.join(key), text.as_text()).unwrap();
        }
        let name = bundle.get_deployment()["name"].as_text();
        let release = Release {
            deployment_spec: bundle.get_deployment()["spec"].clone(),
            ..Release::new(deployment_name.unwrap_or(name), version)
        };
        let mut command = self.build_command("");
        command.args(
            bundle.get_sidecar_container()["args"]
                .as_items()
                .iter()
                .map(|argument| argument.as_text().replace("=/manifests", &format!("={}", mount_directory.display()))),
        );
        command.args(["--deployment", &release.deployment_name]).env("OPERATOR_CONDITION_NAME", &release.csv_name);
        for entry in bundle.get_sidecar_container()["env"].as_items() {
            let is_namespace_reference = entry["valueFrom"] == json!({"fieldRef": {"fieldPath": "metadata.namespace"}});
            command.env(
                entry["name"].as_text(),
                if is_namespace_reference { &self.name } else { entry["value"].as_str().unwrap() },
            );
        }
        (release, command)
    }
}
