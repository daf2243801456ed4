//! The flags that several commands share. `package` generates the flags of `run`, and `check` parses them.

pub mod files;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
    time::Duration,
};

use clap::{Args, Parser, ValueEnum, builder::NonEmptyStringValueParser};

use crate::{
    cluster::kubeconfig::ConnectionOptions,
    error::{InputError, reject},
    manifest,
    manifest::{SourceFile, compact},
    plan::record::inventory::InventoryEntry,
    render::{
        Renderer,
        variables::{DeclaredVariables, VariableDeclaration},
    },
    settings::{TolerationRules, arguments::SidecarArguments, config_kind::ConfigKind, env::ProcessEnv},
    targets::ObjectSelection,
    toleration::{Alias, Toleration},
    values::ChartSettings,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[value(name = "text")]
    Text,
    #[value(name = "json")]
    Json,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalFlags {
    /// The kubeconfig file [default: KUBECONFIG, else ~/.kube/config, else the pod's ServiceAccount]
    #[arg(long = "kubeconfig", global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long = "context", global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace [default: the namespace of the pod or of the kubeconfig context]
    #[arg(short = 'n', long = "namespace", global = true, value_name = "NAME", value_parser = parse_object_name)]
    pub namespace: Option<String>,
    /// The user or ServiceAccount to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    pub impersonate: Option<String>,
    /// A group to impersonate (repeatable)
    #[arg(long = "as-group", global = true, value_name = "GROUP")]
    pub impersonate_groups: Vec<String>,
    /// The timeout of each API request
    #[arg(long = "request-timeout", global = true, value_name = "DURATION", default_value = "20s", value_parser = parse_duration)]
    pub request_timeout: Duration,
    /// The format of the log on stderr; PROPAGATOR_LOG sets the log level
    #[arg(long = "log-format", global = true, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

impl GlobalFlags {
    pub fn to_connection_options(&self) -> ConnectionOptions {
        ConnectionOptions {
            kubeconfig: self.kubeconfig.clone(),
            context: self.context.clone(),
            namespace: self.namespace.clone(),
            impersonate: self.impersonate.clone(),
            impersonate_groups: self.impersonate_groups.clone(),
            request_timeout: self.request_timeout,
            prefers_in_cluster_config: false,
        }
    }
}

#[derive(Debug, Args)]
pub struct RenderFlags {
    /// A manifest directory, a manifest file, or - for standard input (repeatable)
    #[arg(long = "manifests", value_name = "PATH")]
    pub manifests: Vec<PathBuf>,
    /// Reject the manifests unless they have this SHA-256 digest
    #[arg(long = "manifests-sha256", value_name = "HEX")]
    pub manifests_sha256: Option<String>,
    /// The settings file that package generates for a chart's --setting values
    #[arg(long = "settings", value_name = "FILE")]
    pub settings: Option<PathBuf>,
    /// Declare a text variable; without =VALUE, the value is read from the environment (repeatable)
    #[arg(long = "var", value_name = "NAME[=VALUE]")]
    pub var: Vec<VariableDeclaration>,
    /// Declare a JSON variable, for numbers, lists and mappings (repeatable)
    #[arg(long = "json-var", value_name = "NAME[=VALUE]")]
    pub json_var: Vec<VariableDeclaration>,
    /// Treat taint keys A and B as equivalent; control-plane pairs the two control plane keys (repeatable)
    #[arg(long = "alias", value_name = "A=B")]
    pub alias: Vec<Alias>,
    /// A toleration of the deployer that workloads do not inherit (repeatable)
    #[arg(long = "ignore-toleration", value_name = "T")]
    pub ignore_toleration: Vec<Toleration>,
}

/// The contents of the files that [`RenderFlags`] name.
#[derive(Debug, Default)]
pub struct ManifestFiles {
    pub manifests: Vec<SourceFile>,
    pub settings: Option<SourceFile>,
}

impl ManifestFiles {
    /// The digest includes `targets`, which is in the same ConfigMap.
    pub fn compute_digest(&self, targets: Option<&SourceFile>) -> String {
        manifest::compute_digest(self.manifests.iter().chain(&self.settings).chain(targets))
    }
}

impl RenderFlags {
    pub fn check_digest(&self, actual: &str) -> Result<(), InputError> {
        match &self.manifests_sha256 {
            Some(expected) if !expected.eq_ignore_ascii_case(actual) => {
                reject!(
                    "the manifests differ from the packaged manifests: their digest is {actual}, but --manifests-sha256 is {expected}"
                )
            }
            _ => Ok(()),
        }
    }

    pub fn build_declared_variables(&self) -> Result<DeclaredVariables, InputError> {
        DeclaredVariables::new(&self.var, &self.json_var)
    }

    pub fn build_toleration_rules(&self) -> TolerationRules {
        TolerationRules { aliases: self.alias.clone(), ignored: self.ignore_toleration.clone() }
    }

    pub fn build_renderer(
        &self,
        files: &ManifestFiles,
        process_env: BTreeMap<String, String>,
    ) -> Result<Renderer, InputError> {
        let process_env = ProcessEnv { values: process_env, pod_containers: None };
        Ok(Renderer {
            declared_variables: self.build_declared_variables()?,
            manifests: compact::load_manifests(&files.manifests)?,
            rules: self.build_toleration_rules(),
            process_env,
            chart_settings: files.settings.as_ref().map(ChartSettings::from_file).transpose()?.unwrap_or_default(),
        })
    }
}

#[derive(Debug, Args)]
pub struct ApplyFlags {
    /// The deployer: the Deployment whose settings are inherited
    #[arg(long = "deployment", value_name = "NAME", value_parser = parse_object_name)]
    pub deployment: String,
    #[command(flatten)]
    pub render: RenderFlags,
    /// Read the customer's settings from the custom resource of this kind named default, and write its status
    #[arg(long = "config-kind", value_name = "KIND.GROUP")]
    pub config_kind: Option<ConfigKind>,
    /// Also maintain the tolerations in the objects that this file lists
    #[arg(long = "targets", value_name = "FILE")]
    pub targets: Option<PathBuf>,
    /// Take ownership of the fields of this field manager, such as a previous deployer (repeatable)
    #[arg(long = "take-over", value_name = "MANAGER", value_parser = NonEmptyStringValueParser::new())]
    pub take_over: Vec<String>,
    /// Delete objects that this installation owns and that are no longer in the manifests
    #[arg(id = "prune", long = "prune")]
    pub prune: bool,
    /// Also prune objects of this kind, even if the record does not list the kind (repeatable)
    #[arg(long = "prune-kind", value_name = "KIND.GROUP", requires = "prune", value_parser = |text: &str| parse_inventory_entry(text, false))]
    pub prune_kind: Vec<InventoryEntry>,
    /// Also consider this Secret, or this object outside the namespace, for pruning (repeatable)
    #[arg(long = "prune-object", value_name = "KIND.GROUP/[NAMESPACE/]NAME", requires = "prune", value_parser = |text: &str| parse_inventory_entry(text, true))]
    pub prune_object: Vec<InventoryEntry>,
    /// The ConfigMap that stores the record [default: toleration-propagator-PACKAGE, or -DEPLOYMENT]
    #[arg(long = "record", value_name = "NAME", value_parser = parse_object_name)]
    pub record: Option<String>,
    /// The record's name in a previous release; remains in use unless another package shares that record
    #[arg(id = "previous_record", long = "previous-record", value_name = "NAME", value_parser = parse_object_name)]
    pub previous_record: Option<String>,
    /// The bundle's empty ClusterRole; an uninstall deletes the cluster RBAC, SCCs, webhooks and policies it owns
    #[arg(id = "cluster_owner", long = "cluster-owner", value_name = "NAME", value_parser = parse_object_name)]
    pub cluster_owner: Option<String>,
    /// The cluster owner of a previous release; used while --previous-record is in use
    #[arg(long = "previous-cluster-owner", value_name = "NAME", value_parser = parse_object_name, requires_all = ["cluster_owner", "previous_record"])]
    pub previous_cluster_owner: Option<String>,
    /// The name of the bundle's Role and RoleBinding, which OLM v0 would otherwise orphan at uninstall
    #[arg(long = "bundle-role", value_name = "NAME", value_parser = parse_object_name)]
    pub bundle_role: Option<String>,
}

#[derive(Debug, Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub apply: ApplyFlags,
    /// Exit after one reconciliation pass
    #[arg(long = "once")]
    pub once: bool,
    /// Serve /healthz, /readyz and /metrics on IP:PORT, or on :PORT for all addresses
    #[arg(long = "listen", value_name = "ADDR")]
    pub listen: Option<ListenAddress>,
    /// Restart each watch at this interval; a watch with no response for 5s longer has timed out
    #[arg(long = "watch-timeout", value_name = "DURATION", default_value = "60s", value_parser = parse_watch_timeout)]
    pub watch_timeout: u32,
}

/// The flags in [`SidecarArguments`].
#[derive(Debug, Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
pub struct SidecarCommandLine {
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    global: GlobalFlags,
}

pub fn convert_clap_error(error: &clap::Error) -> InputError {
    let text = error.to_string();
    let lines: Vec<&str> = text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    InputError::from_location("the sidecar's arguments", lines.join(" ").trim_start_matches("error: "))
}

pub fn parse_sidecar_arguments(arguments: &SidecarArguments) -> Result<RunFlags, InputError> {
    SidecarCommandLine::try_parse_from(arguments.iter_expanded_tokens())
        .map(|command_line| command_line.run)
        .map_err(|error| convert_clap_error(&error))
}

/// Returns the aliases and ignored tolerations in a sidecar's `arguments`, or empty rules if parsing fails.
pub fn parse_toleration_rules(arguments: &SidecarArguments) -> TolerationRules {
    parse_sidecar_arguments(arguments).map_or_default(|flags| flags.apply.render.build_toleration_rules())
}

/// `IP:PORT`, or `:PORT` for all addresses of whichever IP family the pod has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListenAddress(pub Vec<SocketAddr>);

impl ListenAddress {
    pub fn get_port(&self) -> u16 {
        self.0.first().map_or(0, SocketAddr::port)
    }
}

impl FromStr for ListenAddress {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let addresses = match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
            Some(("", Ok(port))) => {
                vec![(IpAddr::from(Ipv6Addr::UNSPECIFIED), port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
            }
            Some(("localhost", Ok(port))) => vec![(Ipv4Addr::LOCALHOST, port).into()],
            _ => vec![text.parse().map_err(|_| InputError::new("expected IP:PORT, or :PORT for all addresses"))?],
        };
        Ok(Self(addresses))
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, InputError> {
    const MAX_DURATION: Duration = Duration::from_hours(24 * 365);
    if let Ok(parsed) = text.parse::<kube::core::Duration>()
        && !parsed.is_negative()
    {
        let duration = Duration::from(parsed);
        if !duration.is_zero() && duration <= MAX_DURATION {
            return Ok(duration);
        }
    }
    reject!("expected a duration such as 30s, 5m or 1h30m")
}

/// Returns the timeout in seconds. The `kube` client accepts at most 294 seconds.
fn parse_watch_timeout(text: &str) -> Result<u32, InputError> {
    u32::try_from(parse_duration(text)?.as_secs())
        .ok()
        .filter(|seconds| (1..=290).contains(seconds))
        .ok_or_else(|| InputError::new("the watch timeout must be from 1s to 290s"))
}

pub fn parse_object_name(text: &str) -> Result<String, InputError> {
    ObjectSelection::from_name(text).map(|_| text.to_owned())
}

fn parse_inventory_entry(text: &str, expects_name: bool) -> Result<InventoryEntry, InputError> {
    match text.parse::<InventoryEntry>() {
        Ok(entry) if entry.name.is_some() == expects_name => Ok(entry),
        _ if expects_name => reject!("expected KIND.GROUP/NAME or KIND.GROUP/NAMESPACE/NAME"),
        _ => reject!("expected KIND.GROUP"),
    }
}

pub fn parse_selector(text: &str) -> Result<String, InputError> {
    ObjectSelection::from_selector(text).map(|_| text.to_owned())
}
