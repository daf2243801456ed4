//! Generates a minimal bundle whose CSV contains only a deployer Deployment without containers.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Map, Value, json};

use crate::{
    error::InputError,
    manifest::SourceFile,
    object::{Json, yaml::to_yaml},
    package::{
        bundle::{
            Bundle, BundleFiles, LABEL_PREFIX, MANIFESTS_DIRECTORY, METADATA_PATH, OPENSHIFT_VERSIONS_ANNOTATION,
            mounts,
        },
        check::certified::{FEATURE_PREFIX, REQUIRED_FEATURES},
        manifests::namespace::SUGGESTED_NAMESPACE_ANNOTATION,
        upgrade::release,
    },
};

/// The CSV annotations that describe a single release, and are therefore not inherited from the previous release.
const RELEASE_SPECIFIC_ANNOTATIONS: [&str; 5] = [
    "containerImage",
    "createdAt",
    "features.operators.openshift.io/disconnected",
    "olm.skipRange",
    "olm.substitutesFor",
];

/// The settings of a generated bundle. Unset settings are inherited from `previous_bundle`.
pub struct BundleSkeleton<'a> {
    pub package_name: &'a str,
    pub version: &'a semver::Version,
    /// The parsed `Chart.yaml`, or `Value::Null` if the input is not a chart.
    pub chart_metadata: &'a Value,
    pub icon: Option<Value>,
    pub provider: Option<&'a str>,
    pub channels: &'a [String],
    pub openshift_versions: Option<&'a str>,
    pub deployment_name: Option<&'a str>,
    pub previous_bundle: Option<&'a Bundle>,
    /// Whether every image will be pinned to a digest, which image mirroring requires.
    pub is_pinned: bool,
}

/// Encodes `file` as an entry of the CSV's `spec.icon`, which embeds the image as base64.
pub fn encode_icon(file: &SourceFile) -> Result<Value, InputError> {
    let subtype = match file.name.rsplit('.').next().unwrap_or_default().to_ascii_lowercase().as_str() {
        "png" => "png",
        "gif" => "gif",
        "jpg" | "jpeg" => "jpeg",
        "svg" => "svg+xml",
        _ => return Err(InputError::from_location(&file.name, "the icon must be a .png, .jpg, .gif or .svg file")),
    };
    Ok(json!({"base64data": BASE64.encode(&file.bytes), "mediatype": format!("image/{subtype}")}))
}

pub fn parse_icon_url(url: &str) -> Option<Value> {
    let (media_type, data) = url.strip_prefix("data:")?.split_once(";base64,")?;
    Some(json!({"base64data": data, "mediatype": media_type}))
}

impl BundleSkeleton<'_> {
    pub fn build_bundle(&self) -> Result<Bundle, InputError> {
        let (channels, default_channel) = self.resolve_channels();
        let previous_versions = self
            .previous_bundle
            .and_then(|previous| previous.metadata["annotations"][OPENSHIFT_VERSIONS_ANNOTATION].as_str());
        let required_labels = [
            ("mediatype", "registry+v1"),
            ("manifests", MANIFESTS_DIRECTORY),
            ("metadata", "metadata/"),
            ("package", self.package_name),
            ("channels", channels.as_str()),
        ];
        let mut labels: Map<String, Value> =
            required_labels.into_iter().map(|(key, value)| (format!("{LABEL_PREFIX}{key}.v1"), value.into())).collect();
        if let Some(channel) = default_channel {
            labels.insert(format!("{LABEL_PREFIX}channel.default.v1"), channel.into());
        }
        labels.insert(
            OPENSHIFT_VERSIONS_ANNOTATION.to_owned(),
            self.openshift_versions.or(previous_versions).unwrap_or("v4.17").into(),
        );
        let label_instructions: String =
            labels.iter().map(|(key, value)| format!("LABEL {key}={value}\n")).collect::<Vec<_>>().concat();
        let files = [
            (
                "Dockerfile".to_owned(),
                format!("FROM scratch\n\n{label_instructions}\nCOPY manifests /manifests/\nCOPY metadata /metadata/\n"),
            ),
            (METADATA_PATH.to_owned(), to_yaml(&json!({"annotations": labels}))?),
            (
                format!("{MANIFESTS_DIRECTORY}{}.clusterserviceversion.yaml", self.package_name),
                to_yaml(&self.build_csv()?)?,
            ),
        ];
        Bundle::new(BundleFiles::from(files.map(|(name, text)| (name, text.into_bytes()))))
    }

    /// Returns the comma-separated channel list and the default channel.
    fn resolve_channels(&self) -> (String, Option<&str>) {
        let previous_channels = self.previous_bundle.map_or_default(Bundle::list_channels);
        let previous_default = self.previous_bundle.and_then(Bundle::get_default_channel);
        match self.channels.first() {
            Some(first_channel) => {
                let retained_default =
                    previous_default.filter(|default| self.channels.iter().any(|channel| channel == default));
                (self.channels.join(","), retained_default.or(Some(first_channel.as_str())))
            }
            None if previous_channels.is_empty() => ("stable".to_owned(), Some("stable")),
            None => (previous_channels.join(","), previous_default),
        }
    }

    fn get_previous_csv(&self) -> &Value {
        self.previous_bundle.map_or(&Value::Null, Bundle::get_csv)
    }

    /// Returns the annotations of the previous CSV, except those that are release-specific or derived from the input.
    fn iter_inherited_annotations(&self) -> impl Iterator<Item = (&String, &Value)> {
        let previous_csv = self.get_previous_csv();
        let has_namespace_template =
            previous_csv.get_annotation(&format!("{SUGGESTED_NAMESPACE_ANNOTATION}-template")).is_some();
        previous_csv.get_metadata("annotations").iter_fields().filter(move |(key, value)| {
            let is_derived = (has_namespace_template && key.starts_with(SUGGESTED_NAMESPACE_ANNOTATION))
                || (*key == "description" && **value == previous_csv["spec"]["description"]);
            !is_derived && !RELEASE_SPECIFIC_ANNOTATIONS.contains(&key.as_str())
        })
    }

    /// Returns the keys of the previous CSV's release-specific annotations that are missing or different in `csv`.
    /// Annotations with the value `"false"` are ignored.
    pub fn find_dropped_annotations(&self, csv: &Value) -> impl Iterator<Item = &'static str> {
        RELEASE_SPECIFIC_ANNOTATIONS.into_iter().filter(move |key| {
            self.get_previous_csv()
                .get_annotation(key)
                .is_some_and(|value| value != "false" && csv.get_annotation(key) != Some(value))
        })
    }

    fn build_csv(&self) -> Result<Value, InputError> {
        let chart = self.chart_metadata;
        let maintainers = chart["maintainers"].as_items();
        let provider = self
            .provider
            .or(self.get_previous_csv()["spec"]["provider"]["name"].as_str())
            .or(maintainers.first().and_then(|maintainer| maintainer["name"].as_str()))
            .unwrap_or(self.package_name);
        let description = chart["description"]
            .as_str()
            .map_or_else(|| format!("Installs {}.", self.package_name), |text| text.trim().to_owned());
        let install_modes = ["OwnNamespace", "SingleNamespace", "MultiNamespace", "AllNamespaces"]
            .map(|mode| json!({"type": mode, "supported": mode != "MultiNamespace"}));
        let mut csv = json!({
            "apiVersion": "operators.coreos.com/v1alpha1",
            "kind": "ClusterServiceVersion",
            "metadata": {
                "name": release::format_csv_name(self.package_name, self.version)?,
                "annotations": {"alm-examples": "[]", "capabilities": "Basic Install", "description": description},
            },
            "spec": {
                "displayName": self.package_name,
                "description": description,
                "version": self.version.to_string(),
                "minKubeVersion": "1.30.0",
                "provider": {"name": provider},
                "installModes": install_modes,
                "install": {"strategy": "deployment", "spec": {"deployments": [self.build_deployer()?]}},
            },
        });
        // Only `disconnected` can be derived from the input. The vendor must enable the other features explicitly.
        for feature in REQUIRED_FEATURES {
            let is_supported = feature == "disconnected" && self.is_pinned;
            csv.set_annotation(&format!("{FEATURE_PREFIX}{feature}"), &is_supported.to_string());
        }
        for (key, value) in self.iter_inherited_annotations() {
            csv.set_path(&["metadata", "annotations", key], value.clone());
        }
        let source_links =
            chart["sources"].as_items().iter().filter(|url| **url != chart["home"]).map(|url| ("Source", url));
        let links = [("Home", &chart["home"])]
            .into_iter()
            .chain(source_links)
            .filter(|(_, url)| url.as_text().contains("://"))
            .map(|(name, url)| json!({"name": name, "url": url}));
        // OLM's validator requires both `name` and `email` for each maintainer.
        let valid_maintainers = maintainers
            .iter()
            .filter(|maintainer| maintainer["name"].is_string() && maintainer["email"].as_text().contains('@'))
            .map(|maintainer| json!({"name": maintainer["name"], "email": maintainer["email"]}));
        for (field, items) in [
            ("keywords", chart["keywords"].as_items().to_vec()),
            ("links", links.collect()),
            ("maintainers", valid_maintainers.collect()),
            ("icon", self.icon.iter().cloned().collect()),
        ] {
            if !items.is_empty() {
                csv.set_path(&["spec", field], items);
            }
        }
        Ok(csv)
    }

    /// Builds the deployer's entry in the CSV. Reuses the name and selector from the previous release, so that OLM
    /// updates the existing Deployment.
    fn build_deployer(&self) -> Result<Value, InputError> {
        let previous_deployer = self.previous_bundle.map(mounts::find_deployer).transpose()?.unwrap_or(&Value::Null);
        let default_name = format!("{}-deployer", self.package_name);
        let name = self.deployment_name.or(previous_deployer["name"].as_str()).unwrap_or(&default_name);
        let previous_labels = &previous_deployer["spec"]["selector"]["matchLabels"];
        let labels = if previous_deployer["name"] == name && previous_labels.is_object() {
            previous_labels.clone()
        } else {
            json!({"app.kubernetes.io/name": name})
        };
        Ok(json!({"name": name, "spec": {
            "replicas": 1,
            "strategy": {"type": "Recreate"},
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"serviceAccountName": name, "containers": []}},
        }}))
    }
}
