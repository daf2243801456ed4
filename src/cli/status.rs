//! The `status` command.

use std::{path::PathBuf, time::Duration};

use clap::{ArgGroup, Args, ValueEnum};

use super::{CommandError, CommandResult, invocation::build_command_printer, write_stdout};
use crate::{
    cluster::connect::connect_to_cluster,
    error::{ErrorLocation, InputError, reject},
    flags,
    flags::{GlobalFlags, ListenAddress},
    object::{kinds::Resource, selector::LabelSelector},
    status::{
        command::{DaemonSetFilter, StatusCommand},
        output::ReportFormat,
        query::CoverageCriteria,
        source::{ObjectSource, SourceError, files::Dump},
    },
    toleration::{Toleration, taint::Taint},
};

#[derive(Debug, Args)]
pub struct StatusFlags {
    /// The DaemonSets to report on [default: all in the namespace]
    #[arg(id = "names", value_name = "daemonset/NAME", group = "daemon-set-selection")]
    names: Vec<String>,
    /// Select the DaemonSets that match this label selector
    #[arg(short = 'l', long = "selector", group = "daemon-set-selection", value_name = "SELECTOR")]
    selector: Option<LabelSelector>,
    /// Select the DaemonSets that this deployer manages or has added tolerations to
    #[arg(id = "deployment", long = "deployment", value_name = "NAME", group = "daemon-set-selection", value_parser = flags::parse_object_name)]
    deployment: Option<String>,
    /// Report on all namespaces, with one line for each DaemonSet that does not cover every node
    #[arg(short = 'A', long = "all-namespaces", conflicts_with_all = ["names", "deployment"])]
    all_namespaces: bool,
    /// Read objects from kubectl get -o yaml or -o json output, a must-gather directory, or - for stdin, instead of a
    /// cluster (repeatable)
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with_all = ["wait", "listen"])]
    filename: Vec<PathBuf>,
    /// Also write the objects that -f needs for the same answer to this file, without env values or Secret data
    #[arg(long = "save", value_name = "FILE", conflicts_with_all = ["filename", "wait", "listen"])]
    save: Option<PathBuf>,
    /// Simulate this taint on the nodes of --node or --node-selector, without changing them (repeatable)
    #[arg(long = "taint", value_name = "T", requires = "required-nodes", conflicts_with_all = ["wait", "listen", "csi_driver"])]
    taint: Vec<Taint>,
    /// Also exit with code 1 if a node is in this state
    #[arg(long = "fail-on", value_name = "STATE")]
    fail_on: Option<FailOn>,
    /// Report no problem and suggest no fix for nodes that this taint blocks (repeatable)
    #[arg(long = "ignore-taint", value_name = "T")]
    ignore_taint: Vec<Toleration>,
    #[command(flatten)]
    wait: WaitFlags,
    /// Watch continuously, and serve /metrics on IP:PORT, or on :PORT for all addresses
    #[arg(id = "listen", long = "listen", value_name = "ADDR", conflicts_with_all = ["wait", "output", "csi_driver"])]
    listen: Option<ListenAddress>,
    /// The output format: a table, or the status of every node as JSON
    #[arg(id = "output", short = 'o', long = "output", value_name = "FORMAT", default_value = "table")]
    output: StatusOutputFormat,
}

#[derive(Debug, Clone, Args)]
#[command(group = ArgGroup::new("required-nodes").multiple(true))]
pub struct WaitFlags {
    /// Require a ready pod on this node (repeatable)
    #[arg(long = "node", value_name = "NAME", group = "required-nodes", value_parser = flags::parse_object_name)]
    node: Vec<String>,
    /// Require a ready pod on the nodes that match this label selector
    #[arg(long = "node-selector", value_name = "SELECTOR", group = "required-nodes")]
    node_selector: Option<LabelSelector>,
    /// Also require this CSI driver in each required node's CSINode
    #[arg(id = "csi_driver", long = "csi-driver", value_name = "NAME", requires = "required-nodes")]
    csi_driver: Option<String>,
    /// Wait until no node is in state pending or stranded, and every required node has a ready pod
    #[arg(id = "wait", long = "wait")]
    pub wait: bool,
    /// The timeout for --wait
    #[arg(long = "timeout", value_name = "DURATION", default_value = "5m", requires = "wait", value_parser = flags::parse_duration)]
    pub timeout: Duration,
}

impl WaitFlags {
    pub fn requires_nodes(&self) -> bool {
        !self.node.is_empty() || self.node_selector.is_some()
    }

    pub fn to_criteria(&self) -> CoverageCriteria {
        CoverageCriteria {
            node_names: self.node.clone(),
            node_selector: self.node_selector.clone(),
            csi_driver: self.csi_driver.clone(),
            expects_daemon_sets: self.wait || self.requires_nodes(),
            ..CoverageCriteria::default()
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum StatusOutputFormat {
    #[value(name = "table")]
    Table,
    #[value(name = "json")]
    Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum FailOn {
    #[value(name = "blocked")]
    Blocked,
}

impl From<SourceError> for CommandError {
    fn from(error: SourceError) -> Self {
        match error {
            SourceError::Input(error) => Self::InvalidInput(error),
            other => Self::Failed(other.to_string()),
        }
    }
}

pub async fn run_status(flags: &StatusFlags, global: &GlobalFlags) -> CommandResult {
    let mut command = flags.to_command(global)?;
    let output = if flags.filename.is_empty() {
        let api = connect_to_cluster(&global.to_connection_options())?;
        if !flags.all_namespaces {
            command.namespace = Some(api.namespace.clone());
        }
        match &flags.listen {
            Some(address) => match command.serve_metrics(&api, address).await? {},
            None if flags.wait.wait => command.wait_and_report(&api, flags.wait.timeout).await?,
            None if let Some(path) = &flags.save => {
                let (output, dump) = command.report_and_save(&api).await?;
                std::fs::write(path, dump).with_location(format_args!("cannot write {}", path.display()))?;
                output
            }
            None => command.report_once(ObjectSource::Cluster(&api)).await?,
        }
    } else {
        let dump = Dump::from_paths(&flags.filename)?;
        if !flags.all_namespaces && command.namespace.is_none() {
            command.namespace = dump.capture.as_ref().and_then(|capture| capture.namespace.clone());
        }
        command.report_once(ObjectSource::Files(&dump)).await?
    };
    write_stdout(output.text)?;
    Ok(output.is_healthy)
}

impl StatusFlags {
    fn to_command(&self, global: &GlobalFlags) -> Result<StatusCommand, InputError> {
        let names = parse_daemon_set_names(&self.names)?;
        let filter = match (&self.deployment, &self.selector) {
            (Some(name), _) => DaemonSetFilter::Deployment(name.clone()),
            (None, Some(selector)) => DaemonSetFilter::Labels(selector.clone()),
            (None, None) if names.is_empty() => DaemonSetFilter::All,
            (None, None) => DaemonSetFilter::Names(names),
        };
        let criteria = CoverageCriteria {
            simulated_taints: self.taint.clone(),
            fails_on_blocked: self.fail_on == Some(FailOn::Blocked),
            ignored_taints: self.ignore_taint.clone(),
            expects_daemon_sets: self.wait.wait || (self.wait.requires_nodes() && self.taint.is_empty()),
            ..self.wait.to_criteria()
        };
        let format = match self.output {
            StatusOutputFormat::Json => ReportFormat::Json,
            StatusOutputFormat::Table if self.all_namespaces => ReportFormat::Overview,
            StatusOutputFormat::Table => ReportFormat::Tables,
        };
        // Input files have no current namespace, so without -n all namespaces in the files are reported.
        let namespace = if self.all_namespaces { None } else { global.namespace.clone() };
        Ok(StatusCommand { filter, namespace, criteria, format, printer: build_command_printer(global) })
    }
}

/// Accepts `daemonset/NAME`, `ds NAME` and `NAME`.
fn parse_daemon_set_names(arguments: &[String]) -> Result<Vec<String>, InputError> {
    let is_daemon_set_kind =
        |kind: &str| Resource::find_builtin_by_name(kind).is_some_and(|resource| resource.kind == "DaemonSet");
    let names = match arguments {
        [kind, names @ ..] if is_daemon_set_kind(kind) => names,
        names => names,
    };
    let parse_name = |argument: &String| match argument.split_once('/') {
        Some((kind, _)) if !is_daemon_set_kind(kind) => {
            reject!("{argument}: status supports only DaemonSets; use daemonset/NAME")
        }
        Some((_, name)) => flags::parse_object_name(name),
        None => flags::parse_object_name(argument),
    };
    names.iter().map(parse_name).collect()
}
