//! The retry policy for the HTTP status codes 429, 503 and 504.

use std::time::Duration;

use http::{Request, Response, header::RETRY_AFTER};
use kube::client::{
    Body,
    retry::{InvalidBackoff, RetryPolicy},
};
use tokio::time::Sleep;
use tower::{BoxError, retry::Policy};

/// The same limit as in client-go. Requests for a new CRD also return 429 with `Retry-After` until its watch cache is
/// initialized.
const MAX_RETRIES_WITH_RETRY_AFTER: u32 = 10;
/// A lower limit, so that a request to an unavailable aggregated API fails fast.
const MAX_RETRIES_WITHOUT_RETRY_AFTER: u32 = 3;

/// kube's policy, with a retry limit that depends on the `Retry-After` header.
#[derive(Clone)]
pub struct RequestRetryPolicy {
    with_retry_after: RetryPolicy,
    without_retry_after: RetryPolicy,
}

impl RequestRetryPolicy {
    pub fn new() -> Result<Self, InvalidBackoff> {
        let build_policy =
            |max_retries| RetryPolicy::new(Duration::from_millis(100), Duration::from_secs(1), max_retries, true);
        Ok(Self {
            with_retry_after: build_policy(MAX_RETRIES_WITH_RETRY_AFTER)?,
            without_retry_after: build_policy(MAX_RETRIES_WITHOUT_RETRY_AFTER)?,
        })
    }
}

impl Policy<Request<Body>, Response<Body>, BoxError> for RequestRetryPolicy {
    type Future = Sleep;

    fn retry(&mut self, request: &mut Request<Body>, result: &mut Result<Response<Body>, BoxError>) -> Option<Sleep> {
        if result.as_ref().is_ok_and(|response| response.headers().contains_key(RETRY_AFTER)) {
            self.with_retry_after.retry(request, result)
        } else {
            self.without_retry_after.retry(request, result)
        }
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<Body>, _>::clone_request(&mut self.with_retry_after, request)
    }
}
