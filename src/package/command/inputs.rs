//! Builds the initial bundle, and reads or renders the manifests.

use std::ffi::OsString;

use serde_json::Value;

use super::flags::{HelmFlags, PackageFlags, parse_dns_label};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest,
    object::Json,
    package::{
        arguments::parse_user_arguments,
        bundle::{
            Bundle, get_deployments, mounts,
            sources::{ManifestSource, SETTINGS_KEY},
        },
        input::{
            chart::{Chart, Release},
            kustomize, skeleton,
            skeleton::BundleSkeleton,
        },
        probing::{self, ProbedChart, env_guard::EnvVariable, requests},
        upgrade::release,
    },
    values::ChartSettings,
};

pub fn create_bundle(
    flags: &PackageFlags,
    chart: Option<&Chart>,
    previous: Option<&Bundle>,
    notes: &mut Vec<String>,
) -> Result<Bundle, InputError> {
    let csv = &flags.csv;
    let metadata = chart.map(Chart::read_metadata).transpose()?.unwrap_or(Value::Null);
    let get_chart_field = |field: &str| {
        metadata[field]
            .as_str()
            .ok_or_else(|| InputError::new("without a chart or --bundle, pass --name and --version"))
    };
    let add_flag_hint =
        |flag: &str, error: InputError| InputError(format!("the chart's {flag} {error}; pass --{flag}"));
    let name = match csv.name.as_deref().or_else(|| previous?.get_package_name()) {
        Some(name) => name.to_owned(),
        None => parse_dns_label(get_chart_field("name")?).map_err(|error| add_flag_hint("name", error))?,
    };
    let version = match &csv.version {
        Some(version) => version.clone(),
        None => release::parse_version(get_chart_field("version")?).map_err(|error| add_flag_hint("version", error))?,
    };
    let icon_url = metadata["icon"].as_text();
    let icon = match &csv.icon {
        Some(path) => Some(skeleton::encode_icon(&manifest::files::read_file(path)?)?),
        None => previous
            .and_then(|previous| previous.get_csv()["spec"]["icon"].as_items().first().cloned())
            .or_else(|| skeleton::parse_icon_url(icon_url))
            .or_else(|| skeleton::encode_icon(&chart?.read_file(icon_url.trim_start_matches("file://"))?).ok()),
    };
    if icon.is_none() && !icon_url.is_empty() {
        notes.push(format!("omitted the icon, which is not in the chart; download {icon_url} and pass it as --icon"));
    }
    let skeleton = BundleSkeleton {
        package_name: &name,
        version: &version,
        chart_metadata: &metadata,
        icon,
        provider: csv.provider.as_deref(),
        channels: &csv.channel,
        openshift_versions: csv.openshift_versions.as_deref(),
        deployment_name: flags.deployer.deployment.as_deref(),
        previous_bundle: previous,
        is_pinned: flags.images.pin || flags.images.lock.is_some(),
    };
    let bundle = skeleton.build_bundle()?;
    for key in skeleton.find_dropped_annotations(bundle.get_csv()) {
        if !csv.annotation.iter().any(|(specified_key, _)| specified_key == key) {
            notes.push(format!(
                "did not copy the release-specific annotation {key} from --previous; set it with --annotation"
            ));
        }
    }
    Ok(bundle)
}

#[derive(Default)]
pub struct ManifestInput {
    pub source: ManifestSource,
    /// The namespace that a kustomization declares.
    pub namespace: Option<String>,
    pub chart_settings: ChartSettings,
    pub notes: Vec<String>,
}

pub fn read_manifests(
    flags: &PackageFlags,
    chart: Option<&Chart>,
    bundle: &Bundle,
    previous: Option<&Bundle>,
) -> Result<ManifestInput, InputError> {
    let input = &flags.input;
    if let Some(chart) = chart {
        return render_chart(flags, chart, bundle, previous);
    }
    if let Some(directory) = &input.kustomize {
        let (objects, namespace) = kustomize::build_kustomization(directory)?;
        return Ok(ManifestInput {
            source: ManifestSource::Kustomization(objects),
            namespace,
            ..ManifestInput::default()
        });
    }
    if input.manifests.is_empty() {
        let chart_settings = read_chart_settings(bundle, flags.deployer.deployment.as_deref())?;
        return Ok(ManifestInput { chart_settings, ..ManifestInput::default() });
    }
    let manifests = manifest::files::read_manifest_files(&input.manifests)?;
    let non_manifest_files = manifest::files::read_skipped_files(&input.manifests)?;
    Ok(ManifestInput { source: ManifestSource::Files { manifests, non_manifest_files }, ..ManifestInput::default() })
}

fn render_chart(
    flags: &PackageFlags,
    chart: &Chart,
    bundle: &Bundle,
    previous: Option<&Bundle>,
) -> Result<ManifestInput, InputError> {
    let Some(name) = bundle.get_package_name() else {
        reject!("the bundle has no package name, which is required as the Helm release name")
    };
    let mut carried_settings = read_chart_settings(bundle, flags.deployer.deployment.as_deref())?;
    if let Some(previous) = previous
        && carried_settings.definitions.is_empty()
    {
        carried_settings = read_chart_settings(previous, None).with_location("--previous")?;
    }
    let requests = requests::merge_requests(&flags.settings, &carried_settings.definitions)?;
    let user_arguments = parse_user_arguments(&flags.deployer.for_sidecar)?;
    let mut variables = Vec::new();
    for (name, default_text) in &flags.input.env {
        let is_json = user_arguments.as_tokens().contains(&format!("--json-var={name}"));
        variables.push(EnvVariable { name, default_text, is_json });
    }
    let release =
        Release { chart, name, helm_flags: build_helm_arguments(&flags.helm)?, retained_hooks: &flags.input.keep_hook };
    let ProbedChart { objects, settings, notes } = probing::probe_chart(&release, &requests, &variables)?;
    Ok(ManifestInput { source: ManifestSource::Chart(objects), namespace: None, chart_settings: settings, notes })
}

/// Returns the settings that the sidecar of `bundle` mounts, or no settings if it mounts none.
fn read_chart_settings(bundle: &Bundle, deployment_name: Option<&str>) -> Result<ChartSettings, InputError> {
    let deployer = mounts::find_deployer_index(bundle, deployment_name)
        .ok()
        .and_then(|index| get_deployments(bundle.get_csv()).get(index));
    let manifest_mounts = mounts::find_manifest_mounts(bundle, deployer.unwrap_or(&Value::Null))?;
    let mut files = manifest_mounts.iter().flat_map(|mount| mount.files.iter().flatten());
    files.find(|file| file.name == SETTINGS_KEY).map_or(Ok(ChartSettings::default()), ChartSettings::from_file)
}

fn build_helm_arguments(helm: &HelmFlags) -> Result<Vec<OsString>, InputError> {
    let mut arguments = Vec::new();
    for path in &helm.values {
        if !path.is_file() {
            reject!("--values {}: not a file; the chart is rendered twice, so a pipe is not supported", path.display());
        }
        arguments.extend(["--values".into(), path.into()]);
    }
    let string_flags = [
        ("set", &helm.set),
        ("set-string", &helm.set_string),
        ("api-versions", &helm.api_versions),
        ("kube-version", &helm.kube_version),
    ];
    for (flag, values) in string_flags {
        for value in values {
            arguments.push(format!("--{flag}={value}").into());
        }
    }
    Ok(arguments)
}
