//! The packaging steps that transform the input manifests, and the corresponding `check` rules. They cover Helm hooks,
//! duplicate env entries, the install namespace, variables and Secrets.

pub mod duplicate_env;
pub mod envsubst_script;
pub mod hooks;
pub mod namespace;
pub mod namespace_references;
pub mod secrets;
pub mod variables;
