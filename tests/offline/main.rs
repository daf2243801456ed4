//! Tests that need no cluster: end-to-end tests of the built binary, and property tests of the pure modules.

#[path = "../harness/mod.rs"]
mod harness;

mod charts;
mod check;
mod config_resource;
mod crds;
mod dumps;
mod golden;
mod image_digests;
mod layers;
mod manifest_parser;
mod package;
mod package_fixtures;
mod properties;
mod releases;
mod render;
mod security;
mod settings;
mod status;
mod test_directory;
mod transforms;
