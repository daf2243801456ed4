//! Propagates an OLM Subscription's settings to the workloads that an operator deploys.
//!
//! # Data flow
//!
//! ```text
//! files ──────────────────> manifest ─┐
//!                                     ├─> render ─> plan ─┐
//! Deployment + Subscription > settings┤                   ├─> reconcile ─> cluster (sends the requests)
//!                                     └─> targets ────────┘       ^
//!                                                  controller (event loop) ─> serve (probes, metrics, Events)
//!
//! nodes + DaemonSets + pods ─> scheduling ─> status            bundle + manifest ─> package
//! ```
//!
//! Objects that this program writes remain untyped JSON, so that unknown fields are preserved. Persistent state is
//! stored in labels and annotations ([`object::keys`]) and in the record ConfigMap ([`plan::record`]).
//!
//! # Layers
//!
//! Each module imports only from the modules below it in this table. `tests/offline/layers.rs` enforces the order.
//! The modules below [`cluster`] send no API requests, and read files only in submodules named `files`.
//!
//! | Module | Responsibility |
//! |---|---|
//! | [`cli`] | Argument parsing and output, with one file per command |
//! | [`controller`] | The event loop of `run` and `diff` |
//! | [`tolerate`] | The `tolerate` command: adds tolerations to third-party objects, or removes them |
//! | [`status`] | The `status` command: the node coverage of each DaemonSet, with suggested fixes |
//! | `package` | Builds and checks OLM bundles; requires the `package` feature |
//! | [`reconcile`] | Executes the decisions of [`plan`] and [`targets`] against the cluster |
//! | [`serve`] | Health probes, metrics and Events |
//! | [`flags`] | The flags that several commands share, which `run` parses and `package` generates |
//! | [`cluster`] | The API client: connection, discovery, requests and watches |
//! | [`plan`] | Apply, ownership and prune decisions, and the record format |
//! | [`scheduling`] | Computes the nodes on which a DaemonSet's pods can run |
//! | [`targets`] | Selects third-party objects, and computes their toleration patches and admission policies |
//! | [`render`] | Variable substitution and settings inheritance |
//! | [`settings`] | The deployer's Deployment, its Subscription config and its claim |
//! | [`values`] | The chart values that customers set, and the manifest variants that they select |
//! | [`manifest`] | Reads, parses and validates manifest files |
//! | [`toleration`] | Toleration and taint syntax, matching and merging |
//! | [`object`] | Accessors and typed views for untyped Kubernetes objects |
//! | [`text`] | Line wrapping and shell command formatting |
//! | [`backoff`] | Retry delays |
//! | [`error`] | The error type for invalid user input |

#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::print_stdout, clippy::print_stderr)
)]

pub mod backoff;
pub mod cli;
pub mod cluster;
pub mod controller;
pub mod error;
pub mod flags;
pub mod manifest;
pub mod object;
#[cfg(feature = "package")]
pub mod package;
pub mod plan;
pub mod reconcile;
pub mod render;
pub mod scheduling;
pub mod serve;
pub mod settings;
pub mod status;
pub mod targets;
pub mod text;
pub mod tolerate;
pub mod toleration;
pub mod values;
