//! The `tolerate` command: adds or removes tolerations in objects that another controller or tool manages.
//!
//! [`tolerate_objects`] finds the objects, evaluates the impact on each, writes the admission policies, patches each
//! object once, and then verifies that no owner reverts the change. Failures of single objects are logged, and do not
//! end the run. The exception is a blocked object in a run that uses a policy: such a run writes nothing.

mod impact;
mod list;
mod owner_warnings;
mod policies;
mod request;
mod retention;
mod run;
mod selection;
mod verify;

use std::time::Duration;

use serde_json::Value;

pub use self::{
    list::EntryList,
    request::{TolerationArgument, build_toleration_request},
    run::tolerate_objects,
    selection::{SelectionArguments, TargetSelection},
};
use crate::{
    cluster::{api::WriteMode, error::ApiError},
    error::InputError,
    scheduling::impact::WriteRule,
    status::{query::CoverageCriteria, source::SourceError},
    targets::request::TolerationRequest,
    text::CommandPrinter,
};

/// Appended to each suggestion to move a toleration to the owner's settings. Without `--forget`, a later removal could
/// delete the owner's entry.
const FORGET_HINT: &str = "Then rerun this command with --forget and a trailing - on the toleration";

pub struct TolerateOptions {
    pub request: TolerationRequest,
    pub selection: TargetSelection,
    pub mode: WriteMode,
    /// [`WriteRule::Forced`] with `--force`.
    pub write_rule: WriteRule,
    /// False with `--no-policy`.
    pub writes_policies: bool,
    /// How long to poll for reverts. With `None`, a default applies if a toleration was added.
    pub verify_period: Option<Duration>,
    pub wait: Option<WaitOptions>,
    /// Whether to suggest a fix for each matched object that a sidecar manages.
    pub suggests_sidecar_fixes: bool,
    pub command_printer: CommandPrinter,
}

pub struct WaitOptions {
    pub criteria: CoverageCriteria,
    pub timeout: Duration,
}

/// The changes that were written, or that a dry run would write.
#[derive(Default)]
pub struct ChangeSummary {
    /// One output line for each object and each changed policy.
    pub lines: Vec<String>,
    /// In a dry run, one output line for each group of nodes with the same impact.
    pub impact_lines: Vec<String>,
    /// The policies, their bindings and the patches.
    pub documents: Vec<Value>,
}

pub enum TolerateOutput {
    Changes(ChangeSummary),
    /// A suggested fix, or the coverage report of `--wait`.
    Text(String),
}

/// Called with each output as soon as it is available, because verification can take minutes.
pub type OutputHandler<'a> = &'a dyn Fn(TolerateOutput) -> Result<(), TolerateError>;

#[derive(Debug, thiserror::Error)]
pub enum TolerateError {
    /// An argument or input file is invalid, and nothing was written.
    #[error(transparent)]
    InvalidInput(#[from] InputError),
    #[error("the cluster does not serve the kind {0}")]
    UnknownKind(String),
    #[error("cannot write the policy {name}: {error}")]
    WritePolicy { name: String, error: ApiError },
    #[error("{0}")]
    Request(ApiError),
    #[error(transparent)]
    Wait(#[from] SourceError),
    /// The [`OutputHandler`] failed.
    #[error("{0}")]
    Output(String),
}

impl From<ApiError> for TolerateError {
    fn from(error: ApiError) -> Self {
        Self::Request(error)
    }
}
