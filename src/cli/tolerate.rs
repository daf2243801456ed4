//! The flags and the output of `tolerate`.

use std::{path::PathBuf, time::Duration};

use clap::{ArgGroup, Args};

use super::{
    CommandError, CommandResult, invocation::build_command_printer, print_lines, status::WaitFlags, write_stdout,
};
use crate::{
    cluster::{api::WriteMode, connect::connect_to_cluster},
    error::{InputError, reject},
    flags,
    flags::GlobalFlags,
    object::yaml::to_yaml_documents,
    scheduling::impact::WriteRule,
    targets::initial_entries,
    tolerate::{
        EntryList, SelectionArguments, TargetSelection, TolerateError, TolerateOptions, TolerateOutput,
        TolerationArgument, WaitOptions, build_toleration_request, tolerate_objects,
    },
    toleration::{Alias, Toleration, merge_tolerations},
};

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("subject").args(["objects", "list"]))]
#[command(group = ArgGroup::new("setting").args(["field", "env", "key"]))]
pub struct TolerateFlags {
    /// The objects to change: KIND/NAME…, KIND NAME…, or KIND with -l or --all
    #[arg(id = "objects", value_name = "KIND/NAME", required_unless_present_any = ["targets", "list"])]
    objects: Vec<String>,
    /// Select the objects of KIND that match this label selector
    #[arg(id = "selector", short = 'l', long = "selector", value_parser = flags::parse_selector, requires = "objects", value_name = "SELECTOR")]
    selector: Option<String>,
    /// Select every object of KIND
    #[arg(long = "all", requires = "objects", conflicts_with = "selector")]
    all: bool,
    /// Select objects in all namespaces
    #[arg(short = 'A', long = "all-namespaces", requires = "subject")]
    all_namespaces: bool,
    /// A toleration to add or, with a trailing -, to remove (repeatable)
    #[arg(long = "toleration", value_name = "T", required_unless_present = "list")]
    toleration: Vec<TolerationArgument>,
    /// List every toleration that tolerate has added, in all namespaces or that of -n, each with its removal command
    #[arg(id = "list", long = "list", conflicts_with_all = ["objects", "toleration", "targets", "dry_run", "wait", "forget"])]
    list: bool,
    /// With a removal (--toleration T-): remove T from the policy and the tracking annotations, but not from the object
    #[arg(long = "forget")]
    forget: bool,
    /// With a removal (--toleration T-): also remove T if the deployer NAMESPACE/NAME added it to a former target (repeatable)
    #[arg(long = "left-by", value_name = "NAMESPACE/NAME")]
    left_by: Vec<String>,
    /// Treat keys A and B as aliases, so a toleration for either is added for both; or control-plane (repeatable)
    #[arg(long = "alias", value_name = "A=B")]
    alias: Vec<Alias>,
    /// The field that contains the toleration list, such as spec.placement.all.tolerations; [*] and * match all items
    /// and keys, and ? matches only if present
    #[arg(id = "field", long = "field", value_name = "PATH", requires = "objects")]
    field: Option<String>,
    /// The environment variable that contains the toleration list as YAML
    #[arg(id = "env", long = "env", value_name = "NAME", requires = "objects")]
    env: Option<String>,
    /// The container for --env [default: the containers that define the variable, else the first container]
    #[arg(long = "container", value_name = "NAME", requires = "env")]
    container: Option<String>,
    /// The ConfigMap key that contains the toleration list as YAML
    #[arg(id = "key", long = "key", value_name = "KEY", requires = "objects")]
    key: Option<String>,
    /// Initialize an absent or empty list with this toleration, given as T or as JSON (repeatable)
    #[arg(id = "start_with", long = "start-with", value_name = "T", value_parser = initial_entries::parse_initial_entry, requires = "setting")]
    start_with: Vec<Toleration>,
    /// Initialize an absent or empty list with no entries; the owner may then drop its built-in tolerations
    #[arg(long = "start-empty", requires = "setting", conflicts_with = "start_with")]
    start_empty: bool,
    /// Write the change even if a node would lose its pod, or a new pod would stay Pending
    #[arg(long = "force")]
    force: bool,
    /// Patch the objects without writing an admission policy
    #[arg(long = "no-policy")]
    no_policy: bool,
    /// How long to poll for an owner that reverts the change [default: 3s]
    #[arg(long = "verify-for", value_name = "DURATION", value_parser = flags::parse_duration, conflicts_with = "dry_run")]
    verify_for: Option<Duration>,
    /// A targets file that lists the objects to change
    #[arg(id = "targets", long = "targets", value_name = "FILE")]
    targets: Option<PathBuf>,
    /// Validate the change on the API server without persisting it, and print its impact on each node
    #[arg(id = "dry_run", long = "dry-run", value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "server", value_parser = ["server", "client"], conflicts_with = "wait")]
    dry_run: Option<String>,
    /// With --dry-run, print the policies and the patches
    #[arg(short = 'o', long = "output", value_name = "FORMAT", value_parser = ["yaml"], requires = "dry_run")]
    output: Option<String>,
    #[command(flatten)]
    wait: WaitFlags,
}

impl TolerateFlags {
    fn to_options(&self, global: &GlobalFlags) -> Result<TolerateOptions, InputError> {
        let request = build_toleration_request(&self.toleration, &self.alias, self.forget, &self.left_by)?;
        let has_initial_entries = self.start_empty || !self.start_with.is_empty();
        let selection = TargetSelection::from_arguments(SelectionArguments {
            objects: self.objects.clone(),
            selector: self.selector.clone(),
            all: self.all,
            all_namespaces: self.all_namespaces,
            field: self.field.clone(),
            env: self.env.clone(),
            container: self.container.clone(),
            key: self.key.clone(),
            start_with: has_initial_entries.then(|| merge_tolerations(self.start_with.clone())),
            targets: self.targets.clone(),
        })?;
        if self.wait.requires_nodes() && !self.wait.wait {
            reject!("--node and --node-selector require --wait");
        }
        Ok(TolerateOptions {
            request,
            selection,
            mode: if self.dry_run.is_some() { WriteMode::DryRun } else { WriteMode::Write },
            write_rule: if self.force { WriteRule::Forced } else { WriteRule::Command },
            writes_policies: !self.no_policy,
            verify_period: self.verify_for,
            wait: self.wait.wait.then(|| WaitOptions { criteria: self.wait.to_criteria(), timeout: self.wait.timeout }),
            suggests_sidecar_fixes: self.output.is_none(),
            command_printer: build_command_printer(global),
        })
    }
}

impl From<TolerateError> for CommandError {
    fn from(error: TolerateError) -> Self {
        match error {
            TolerateError::InvalidInput(error) => Self::InvalidInput(error),
            other => Self::Failed(other.to_string()),
        }
    }
}

pub async fn run_tolerate(flags: &TolerateFlags, global: &GlobalFlags) -> CommandResult {
    if flags.list {
        return list_entries(flags, global).await;
    }
    let options = flags.to_options(global)?;
    let api = connect_to_cluster(&global.to_connection_options())?;
    let handle_output = |output| print_output(output, flags).map_err(|error| TolerateError::Output(error.to_string()));
    Ok(Box::pin(tolerate_objects(&api, &options, &handle_output)).await?)
}

async fn list_entries(flags: &TolerateFlags, global: &GlobalFlags) -> CommandResult {
    let api = connect_to_cluster(&global.to_connection_options())?;
    let namespace = global.namespace.as_deref().filter(|_| !flags.all_namespaces);
    let list = EntryList::read_entries(&api, namespace).await?;
    write_stdout(list.format_script(&build_command_printer(global), flags.force))?;
    list.describe_failures().map_or(Ok(true), |message| Err(CommandError::Failed(message)))
}

fn print_output(output: TolerateOutput, flags: &TolerateFlags) -> Result<(), CommandError> {
    let suffix = if flags.dry_run.is_some() { " (dry run)" } else { "" };
    match output {
        TolerateOutput::Text(text) => write_stdout(text),
        TolerateOutput::Changes(summary) if flags.output.is_some() => {
            for line in summary.lines {
                tracing::info!("{line}{suffix}");
            }
            for line in summary.impact_lines {
                tracing::info!("{line}");
            }
            write_stdout(to_yaml_documents(&summary.documents)?)
        }
        TolerateOutput::Changes(summary) => {
            print_lines(summary.lines.into_iter().map(|line| line + suffix).chain(summary.impact_lines))
        }
    }
}
