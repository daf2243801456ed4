//! Retry delays.

use std::time::Duration;

/// Exponential backoff: the delay doubles with each consecutive failure.
#[derive(Debug, Default)]
pub struct Backoff {
    failure_count: u32,
}

impl Backoff {
    /// The maximum delay after a failed read, during an outage, or for a kind that is not served yet.
    pub const MAX_TRANSIENT_DELAY: Duration = Duration::from_secs(5);
    /// The maximum delay after the API server rejects a request.
    pub const MAX_REJECTION_DELAY: Duration = Duration::from_mins(1);
    /// The maximum delay between two evaluations of a deferred update.
    pub const MAX_DEFERRAL_DELAY: Duration = Duration::from_secs(30);

    pub fn compute_next_delay(&mut self, max_delay: Duration) -> Duration {
        let initial_delay = max_delay / 50;
        self.failure_count = self.failure_count.saturating_add(1);
        initial_delay.saturating_mul(2_u32.saturating_pow(self.failure_count - 1)).min(max_delay)
    }

    /// Adds up to 50% random jitter to the next delay, so that sidecars that failed together spread their retries.
    pub fn compute_jittered_delay(&mut self, max_base_delay: Duration) -> Duration {
        self.compute_next_delay(max_base_delay).mul_f64(1.0 + fastrand::f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jitter_varies_the_delay_by_at_most_half() {
        let compute_delay = |_| Backoff::default().compute_jittered_delay(Duration::from_secs(50));
        let delays: Vec<Duration> = (0..100).map(compute_delay).collect();
        assert!(delays.iter().all(|delay| (1000..=1500).contains(&delay.as_millis())));
        assert!(delays.iter().any(|delay| *delay != delays[0]));
    }

    #[test]
    fn retry_delay_never_exceeds_maximum() {
        let mut backoff = Backoff::default();
        let max_delay = (0..100).map(|_| backoff.compute_next_delay(Backoff::MAX_TRANSIENT_DELAY)).max();
        assert_eq!(max_delay, Some(Backoff::MAX_TRANSIENT_DELAY));
    }
}
