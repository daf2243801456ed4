//! The `check` command.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde_json::{Value, json};

use super::{CommandResult, print_lines};
use crate::package::{
    check::check_directory,
    findings::{Finding, FindingId, Findings},
};

#[derive(Debug, Clone, Copy, ValueEnum)]
enum CheckOutputFormat {
    #[value(name = "text")]
    Text,
    #[value(name = "json")]
    Json,
}

#[derive(Debug, Args)]
pub struct CheckFlags {
    /// The directory of the packaged bundle
    #[arg(value_name = "DIR")]
    bundle: PathBuf,
    /// Also run the static checks of Red Hat's certification
    #[arg(long = "certified")]
    certified: bool,
    /// The bundle directory of the previous release, to check for upgrade problems
    #[arg(long = "previous", value_name = "DIR")]
    previous: Option<PathBuf>,
    /// Ignore the findings with this check id (repeatable)
    #[arg(long = "ignore", value_name = "ID", hide_possible_values = true)]
    ignore: Vec<FindingId>,
    /// The output format
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "text")]
    output: CheckOutputFormat,
}

pub fn run_check(flags: &CheckFlags) -> CommandResult {
    let Findings { problems, notes } =
        check_directory(&flags.bundle, flags.previous.as_deref(), flags.certified, &flags.ignore)?;
    match flags.output {
        CheckOutputFormat::Json => {
            let findings: Vec<_> = problems.iter().map(convert_finding_to_json).collect();
            print_lines([format!("{:#}", json!({"findings": findings, "notes": notes}))])?;
        }
        CheckOutputFormat::Text => {
            let summary = match problems.len() {
                0 => "no problems found".to_owned(),
                1 => "1 problem found".to_owned(),
                count => format!("{count} problems found"),
            };
            let notes = notes.iter().map(|note| format!("note: {note}"));
            print_lines(problems.iter().map(ToString::to_string).chain(notes).chain([summary]))?;
        }
    }
    Ok(problems.is_empty())
}

fn convert_finding_to_json(finding: &Finding) -> Value {
    let Finding { id, file, message, fix } = finding;
    json!({"id": id.to_string(), "file": file, "message": message, "fix": fix})
}
