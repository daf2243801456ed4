//! The command-line interface. Each command has a module that parses its flags and prints its output.

#[cfg(feature = "package")]
mod check;
mod diff;
mod invocation;
mod logging;
#[cfg(feature = "package")]
mod package;
mod render;
mod run;
mod status;
mod tolerate;

use std::{
    io::{self, Write},
    process::ExitCode,
    sync::Arc,
};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag::register_conditional_shutdown,
};

use crate::{
    cluster::error::ApiError,
    error::InputError,
    flags::{ApplyFlags, GlobalFlags, RunFlags},
};

/// Propagates an OLM Subscription's tolerations to an operator's DaemonSets, and repairs drift.
#[derive(Debug, Parser)]
#[command(
    version,
    args_override_self = true,
    after_help = "A toleration T is key=value:Effect, key=:Effect or key=value; or, for any value,\n\
                  key:Effect, key or :Effect.\n\n\
                  Exit codes: 0 success; 1 the command failed or found a problem; 2 invalid arguments\n\
                  or input files, and nothing was written."
)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: GlobalFlags,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the sidecar: render and apply the manifests, then watch the objects and repair drift
    #[command(name = "run")]
    Run(RunFlags),
    /// Print the rendered manifests without connecting to a cluster
    #[command(name = "render")]
    Render(render::RenderCommandFlags),
    /// Show the changes that the run command would make on the cluster
    #[command(name = "diff")]
    Diff(ApplyFlags),
    /// Add tolerations to objects that an operator, Helm or another tool manages
    #[command(name = "tolerate")]
    Tolerate(tolerate::TolerateFlags),
    /// Show which nodes each DaemonSet can run on, and the reason for every other node
    #[command(name = "status")]
    Status(status::StatusFlags),
    /// Build an OLM bundle that includes the sidecar, from a Helm chart, a kustomize directory or manifests
    #[cfg(feature = "package")]
    #[command(name = "package")]
    Package(Box<package::PackageFlags>),
    /// Check a packaged bundle for installation, upgrade and certification problems
    #[cfg(feature = "package")]
    #[command(name = "check")]
    Check(check::CheckFlags),
    /// Print a shell's completion script
    #[cfg(feature = "package")]
    #[command(name = "completions")]
    Completions {
        #[arg(value_name = "SHELL")]
        shell: clap_complete::Shell,
    },
}

/// The error that aborted a command. The variant determines the exit code.
#[derive(Debug, thiserror::Error)]
enum CommandError {
    /// An argument or input file is invalid, and nothing was written.
    #[error(transparent)]
    InvalidInput(#[from] InputError),
    #[error("{0}")]
    Failed(String),
}

impl From<ApiError> for CommandError {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.to_string())
    }
}

/// `Ok(false)` means that the command completed with a negative result, such as a diff or a finding: exit code 1.
type CommandResult = Result<bool, CommandError>;

pub fn main() -> ExitCode {
    let arguments = CommandLine::command().bin_name(invocation::get_program_tokens().join(" ")).get_matches();
    let CommandLine { command, global } =
        CommandLine::from_arg_matches(&arguments).unwrap_or_else(|error| error.exit());
    let is_sidecar = matches!(&command, Command::Run(flags) if !flags.once);
    let _log_guard = logging::init_logging(global.log_format, matches!(command, Command::Run(_)), is_sidecar);
    register_signal_handlers(is_sidecar);
    let result = match command {
        Command::Run(flags) => run_async_command(run::run_controller(&flags, &global)),
        Command::Render(flags) => render::run_render(&flags, &global),
        Command::Diff(flags) => run_async_command(diff::run_diff(&flags, &global)),
        Command::Tolerate(flags) => run_async_command(tolerate::run_tolerate(&flags, &global)),
        Command::Status(flags) => run_async_command(status::run_status(&flags, &global)),
        #[cfg(feature = "package")]
        Command::Package(flags) => package::run_package(&flags, &global),
        #[cfg(feature = "package")]
        Command::Check(flags) => check::run_check(&flags),
        #[cfg(feature = "package")]
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), crate::object::keys::PROGRAM_NAME, &mut script);
            write_stdout(script).map(|()| true)
        }
    };
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(if matches!(error, CommandError::InvalidInput(_)) { 2 } else { 1 })
        }
    }
}

/// Exits on SIGINT and SIGTERM, which PID 1 of a container would otherwise ignore. Every API write is atomic, so no
/// cleanup is required. SIGTERM gives exit code 0 only if `is_sidecar` is true.
fn register_signal_handlers(is_sidecar: bool) {
    for signal in [SIGINT, SIGTERM] {
        let exit_code = if is_sidecar && signal == SIGTERM { 0 } else { 128 + signal };
        if let Err(error) = register_conditional_shutdown(signal, exit_code, Arc::new(true.into())) {
            tracing::warn!("cannot register a handler for signal {signal}: {error}");
        }
    }
}

/// Runs `command` on a single-threaded runtime, because the work is I/O-bound and the pod has 0.1 CPU.
fn run_async_command(command: impl Future<Output = CommandResult>) -> CommandResult {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| CommandError::Failed(error.to_string()))?;
    let result = runtime.block_on(Box::pin(command));
    // A blocked DNS lookup must not delay the exit.
    runtime.shutdown_background();
    result
}

/// Ignores `BrokenPipe`, which occurs when a consumer such as `head` closes the pipe.
fn write_stdout(output: impl AsRef<[u8]>) -> Result<(), CommandError> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(output.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(CommandError::Failed(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<(), CommandError> {
    write_stdout(lines.into_iter().map(|line| line + "\n").collect::<String>())
}
