//! A real control plane on loopback, shared by the tests, the demo and the benchmark.
//!
//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler are real. [`kubelet`] and [`olm`]
//! are fakes.

#![allow(dead_code, unused_imports, reason = "each crate uses only a subset of the harness")]
#![allow(clippy::needless_pass_by_value, reason = "callers pass temporary json! values")]

pub mod bundle;
pub mod client;
pub mod control_plane;
pub mod golden;
pub mod http;
pub mod installation;
pub mod kubelet;
pub mod olm;
pub mod owner;
pub mod process;
pub mod program;
pub mod proxy;
pub mod registry;
pub mod released;
pub mod test_namespace;
pub mod tools;
pub mod webhook;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::Value;
pub use toleration_propagator::object::Json;

/// The timeout of [`wait_for_value`]. It is long because only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start_time = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start_time.elapsed() < WAIT_TIMEOUT, "timed out after {WAIT_TIMEOUT:?} waiting until {description}");
        sleep((start_time.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Sleeps for a fixed duration. Use it only before asserting that an event did not occur.
pub fn wait_for_quiet_period() {
    sleep(Duration::from_millis(1500));
}

pub fn parse_yaml(text: &str) -> Value {
    toleration_propagator::manifest::parse::parse_single_document(text).unwrap()
}

/// Returns `PROPAGATOR_TEST_DATA`, the directory of third-party bundles, manifests and CRDs outside this repository.
pub fn find_test_data_directory() -> Option<std::path::PathBuf> {
    let directory = std::env::var_os("PROPAGATOR_TEST_DATA").filter(|path| !path.is_empty());
    directory.map(|directory| std::path::absolute(directory).unwrap())
}
