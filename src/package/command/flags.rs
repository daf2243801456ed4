//! The flags of `package`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};

use crate::{
    error::{InputError, reject},
    flags::parse_object_name,
    package::{
        check::certified::is_openshift_range, kind_hint::KindHint, probing::requests::SettingFlags, upgrade::release,
    },
    render::variables::VariableDeclaration,
    settings::config_kind::ConfigKind,
    toleration::Toleration,
};

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("start").args(["bundle", "chart", "kustomize", "manifests"]).multiple(true).required(true))]
pub struct PackageFlags {
    /// The sidecar's image
    #[arg(long = "image", value_name = "REF", value_parser = parse_image_reference)]
    pub image: String,
    /// The output directory for the new bundle
    #[arg(long = "out", value_name = "DIR")]
    pub out: PathBuf,
    /// Overwrite the files of an existing bundle in --out
    #[arg(long = "force")]
    pub force: bool,
    /// The previous release's bundle; used to set spec.replaces and to prune objects that this release removes
    #[arg(long = "previous", value_name = "DIR")]
    pub previous: Option<PathBuf>,
    #[command(flatten)]
    pub input: InputFlags,
    #[command(flatten)]
    pub helm: HelmFlags,
    #[command(flatten)]
    pub settings: SettingFlags,
    #[command(flatten)]
    pub csv: CsvFlags,
    #[command(flatten)]
    pub images: ImageFlags,
    #[command(flatten)]
    pub deployer: DeployerFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The input")]
pub struct InputFlags {
    /// A Helm chart, rendered with the helm on PATH
    #[arg(id = "chart", long = "chart", value_name = "DIR|TGZ", conflicts_with_all = ["kustomize", "manifests"])]
    pub chart: Option<PathBuf>,
    /// A kustomize directory, built with the kubectl on PATH
    #[arg(id = "kustomize", long = "kustomize", value_name = "DIR", conflicts_with = "manifests")]
    pub kustomize: Option<PathBuf>,
    /// The manifests to apply [default: the ConfigMap that the deployer of --bundle mounts] (repeatable)
    #[arg(id = "manifests", long = "manifests", value_name = "PATH")]
    pub manifests: Vec<PathBuf>,
    /// The input registry+v1 bundle, which is not modified [default: generate a new bundle]
    #[arg(id = "bundle", long = "bundle", value_name = "DIR")]
    pub bundle: Option<PathBuf>,
    /// The input namespace to replace with the deployer's namespace [default: the kustomization's namespace, or the input's only namespace]
    #[arg(long = "from-namespace", value_name = "NAME", value_parser = parse_dns_label)]
    pub from_namespace: Option<String>,
    /// Include this Helm install or upgrade hook as an ordinary object (repeatable)
    #[arg(long = "keep-hook", value_name = "NAME")]
    pub keep_hook: Vec<String>,
    /// Include this Secret even though it contains a private key or password (repeatable)
    #[arg(long = "allow-secret", value_name = "NAME", value_parser = parse_object_name)]
    pub allow_secret: Vec<String>,
    /// Include this CRD even though OpenShift installs it (repeatable)
    #[arg(long = "keep-crd", value_name = "NAME", value_parser = parse_object_name)]
    pub keep_crd: Vec<String>,
    /// Declare a variable that a Subscription's env can override (repeatable)
    #[arg(long = "env", value_name = "NAME=DEFAULT", value_parser = parse_variable)]
    pub env: Vec<(String, String)>,
    /// A custom kind's plural and scope (namespaced or cluster), if the bundle does not define them (repeatable)
    #[arg(long = "kind", value_name = "KIND.GROUP=PLURAL:SCOPE")]
    pub kind: Vec<KindHint>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Passed on to helm template (each repeatable)")]
#[group(requires = "chart")]
pub struct HelmFlags {
    /// A Helm values file
    #[arg(short = 'f', long = "values", value_name = "FILE")]
    pub values: Vec<PathBuf>,
    /// Set a chart value
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Set a chart value as a string
    #[arg(long = "set-string", value_name = "KEY=VALUE")]
    pub set_string: Vec<String>,
    /// An API version for the chart's .Capabilities.APIVersions, such as security.openshift.io/v1
    #[arg(long = "api-versions", value_name = "GROUP/VERSION")]
    pub api_versions: Vec<String>,
    /// The Kubernetes version for the chart's .Capabilities.KubeVersion
    #[arg(long = "kube-version", value_name = "VERSION")]
    pub kube_version: Vec<String>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The CSV")]
pub struct CsvFlags {
    /// The package name and Helm release name [default: from --previous, else the chart's name]
    #[arg(long = "name", value_name = "NAME", value_parser = parse_dns_label, conflicts_with = "bundle")]
    pub name: Option<String>,
    /// The release version [default: the bundle's version, else the chart's version]
    #[arg(long = "version", value_name = "VERSION", value_parser = release::parse_version)]
    pub version: Option<semver::Version>,
    /// The vendor's name [default: from --previous, else the chart's first maintainer]
    #[arg(long = "provider", value_name = "NAME", conflicts_with = "bundle")]
    pub provider: Option<String>,
    /// A PNG, JPEG, GIF or SVG file [default: from --previous, else the chart's icon unless it is a remote URL]
    #[arg(long = "icon", value_name = "FILE", conflicts_with = "bundle")]
    pub icon: Option<PathBuf>,
    /// A comma-separated list of channels [default: from --previous, else stable]
    #[arg(long = "channel", value_name = "NAME", value_delimiter = ',', value_parser = parse_channel, conflicts_with = "bundle")]
    pub channel: Vec<String>,
    /// The supported OpenShift versions: v4.17 (4.17 and later) or v4.17-v4.20 [default: from --previous, else v4.17]
    #[arg(long = "openshift-versions", value_name = "RANGE", value_parser = parse_openshift_range, conflicts_with = "bundle")]
    pub openshift_versions: Option<String>,
    /// An annotation of the CSV (repeatable)
    #[arg(long = "annotation", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    pub annotation: Vec<(String, String)>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Images")]
pub struct ImageFlags {
    /// Add an image that is not detected in the manifests to relatedImages (repeatable)
    #[arg(long = "related-image", value_name = "NAME=REF", value_parser = parse_related_image)]
    pub related_image: Vec<(String, String)>,
    /// Exclude this text in an argument, env value or ConfigMap from image detection (repeatable)
    #[arg(long = "not-image", value_name = "TEXT", value_parser = parse_image_reference)]
    pub not_image: Vec<String>,
    /// Resolve tags to digests at their registries, using the podman or docker credentials
    #[arg(long = "pin")]
    pub pin: bool,
    /// Read image digests from this lock file; --pin adds missing digests
    #[arg(long = "lock", value_name = "FILE")]
    pub lock: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The deployer")]
pub struct DeployerFlags {
    /// The name of the CSV's Deployment to use as the deployer or, without --bundle, to generate [default: NAME-deployer]
    #[arg(long = "deployment", value_name = "NAME", value_parser = parse_object_name)]
    pub deployment: Option<String>,
    /// Remove this container, which previously applied the manifests (repeatable)
    #[arg(long = "replace-container", value_name = "NAME")]
    pub replace_container: Vec<String>,
    /// Keep containers that mount the manifests but do not apply them
    #[arg(long = "keep-container")]
    pub keep_container: bool,
    /// A toleration for the deployer only, which is not propagated (repeatable)
    #[arg(long = "deployer-toleration", value_name = "T")]
    pub deployer_toleration: Vec<Toleration>,
    /// Allow the sidecar to enforce its targets' tolerations with admission policies; equivalent to cluster-admin permissions
    #[arg(long = "admission-policy")]
    pub admission_policy: bool,
    /// The kind of the custom resource in which users configure the operator [default: from --previous or --bundle; without --bundle, derived from the package name]
    #[arg(long = "config-kind", value_name = "KIND.GROUP")]
    pub config_kind: Option<ConfigKind>,
    /// Flags for the sidecar's run command; the --targets file is copied into the bundle
    #[arg(last = true, value_name = "RUN-FLAGS")]
    pub for_sidecar: Vec<String>,
}

fn parse_image_reference(text: &str) -> Result<String, InputError> {
    if text.is_empty()
        || !text.chars().all(|character| character.is_ascii_alphanumeric() || "._-/:@[]".contains(character))
    {
        reject!("not an image reference");
    }
    Ok(text.to_owned())
}

pub(super) fn parse_dns_label(text: &str) -> Result<String, InputError> {
    if text.contains('.') || !release::is_csv_name(text) {
        reject!("{text:?} is not a DNS label; use at most 63 lower-case letters, digits and '-'");
    }
    Ok(text.to_owned())
}

fn parse_channel(text: &str) -> Result<String, InputError> {
    if !release::is_csv_name(&text.to_ascii_lowercase()) {
        reject!("expected only letters, digits, '-' and '.'");
    }
    Ok(text.to_owned())
}

fn parse_openshift_range(text: &str) -> Result<String, InputError> {
    if !is_openshift_range(text) {
        reject!("expected a range such as v4.17, =v4.17 or v4.17-v4.20");
    }
    Ok(text.to_owned())
}

fn parse_key_value(text: &str) -> Result<(String, String), InputError> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => reject!("expected a name, '=' and a value"),
    }
}

fn parse_variable(text: &str) -> Result<(String, String), InputError> {
    text.parse::<VariableDeclaration>().and_then(|_| parse_key_value(text))
}

fn parse_related_image(text: &str) -> Result<(String, String), InputError> {
    let (name, reference) = parse_key_value(text)?;
    Ok((name, parse_image_reference(&reference)?))
}
