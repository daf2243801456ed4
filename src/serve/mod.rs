//! The process's observability interfaces: health probes, metrics and Events.

pub mod events;
pub mod health;
pub mod http;
