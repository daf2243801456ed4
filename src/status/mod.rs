//! The `status` command: reports each DaemonSet's node coverage, the cause of each gap, and a command to fix it.
//!
//! ```text
//! command ─> query ─> source (cluster or files) ─> model ─> report ─> remediation ─> evaluation ─> fix
//!                                                             ^  │                                  │
//!                                                   scheduling   └──> output <─ view <──────────────┘
//! ```
//!
//! [`source`] performs all I/O. Every mode builds the same [`report::StatusReport`]: `--taint` modifies the input
//! nodes, and [`wait`] and `--listen` rebuild the report after each watch event.

pub mod command;
mod deployer_summary;
mod diagnosis;
mod evaluation;
mod evictions;
pub mod fix;
mod fix_inputs;
pub mod model;
mod monitor;
pub mod node_status;
pub mod output;
mod pod_history;
pub mod query;
pub mod remediation;
pub mod report;
mod save;
pub mod source;
pub mod view;
pub mod wait;
