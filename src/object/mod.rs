//! Kubernetes objects as untyped JSON, with shared accessors and typed views of their common fields.

pub mod availability;
pub mod canonical;
pub mod condition;
mod digest;
pub mod event;
mod id;
mod json;
pub mod keys;
pub mod kinds;
pub mod managed_fields;
mod metadata;
pub mod owner;
pub mod path;
pub mod pod;
pub mod rbac;
pub mod redact;
pub mod references;
pub mod resources;
pub mod rollout;
pub mod selector;
mod text;
pub mod yaml;

pub use self::{
    digest::{compute_hash, compute_sha256, compute_short_digest},
    id::{ObjectId, RBAC_GROUP, parse_api_group},
    json::{Json, edit_strings},
    metadata::{LiveMetadata, parse_timestamp},
    text::JsonText,
};
