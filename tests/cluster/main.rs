//! Tests of the built binary against a real control plane. Each test is named after the behavior that it verifies.

#[path = "../harness/mod.rs"]
mod harness;

mod access;
mod adoption;
mod applying;
mod charts;
mod config_resource;
mod conflicting_managers;
mod coverage;
mod data_keys;
mod diff;
mod differential;
mod drift;
mod fixtures;
mod golden;
mod handover;
mod history;
mod identity;
mod impact;
mod in_use;
mod inheriting;
mod lifetime;
mod migrations;
mod node_pool;
mod outages;
mod overlapping;
mod packaged;
mod real_bundles;
mod record;
mod replacing;
mod second_installation;
mod secrets;
mod shared_fields;
mod status;
mod targets;
mod truthfulness;
mod upgrades;
