//! Builds an OLM bundle that runs the sidecar, and checks the result.
//!
//! ```text
//! chart, kustomization, manifests ───┐
//!                                    ├─> BundleBuilder ─> pipeline ─> Bundle ─> PackagedSidecar ─> check
//! a bundle, or a generated skeleton ─┘
//! ```
//!
//! Each layer imports only from itself and from the layers below it:
//!
//! - entry points: [`command`], [`input`], [`probing`], [`pipeline`], [`check`], [`preview`];
//! - feature modules, each with its packaging steps and `check` rules: [`sidecar`], `scc`, [`manifests`],
//!   [`images`], `config_resource`, `crds`, [`upgrade`], [`rbac`], `lint`;
//! - models: [`builder`], [`options`], [`packaged_sidecar`], [`arguments`], [`kind_hint`], [`findings`], [`bundle`].

pub mod arguments;
pub mod builder;
pub mod bundle;
pub mod check;
pub mod command;
mod config_resource;
mod crds;
pub mod findings;
pub mod images;
pub mod input;
pub mod kind_hint;
mod lint;
pub mod manifests;
pub mod options;
pub mod packaged_sidecar;
pub mod pipeline;
pub mod preview;
pub mod probing;
pub mod rbac;
mod scc;
pub mod sidecar;
mod strings;
pub mod upgrade;
