//! The client for the API server: connection, requests, watches and errors. Callers decide what to write.

pub mod api;
pub mod connect;
mod credentials;
pub mod discovery;
pub mod error;
pub mod inputs;
pub mod kubeconfig;
pub mod node_pods;
pub mod pages;
mod protobuf;
mod proxy;
pub mod raw_object;
pub mod retry;
mod retry_policy;
mod tls_error;
pub mod watch;

use futures::{StreamExt, stream};

/// Additional requests only queue in the API server: unbounded concurrency was measured to be twice as slow.
pub const MAX_CONCURRENT_REQUESTS: usize = 8;

/// Runs up to [`MAX_CONCURRENT_REQUESTS`] of `requests` concurrently, and returns the results in input order.
pub async fn run_requests_concurrently<T>(requests: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    stream::iter(requests).buffered(MAX_CONCURRENT_REQUESTS).collect().await
}
