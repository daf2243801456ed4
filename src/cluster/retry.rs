//! Retries a write after a `resourceVersion` conflict.

use super::error::{ApiError, MAX_CONFLICTS};

/// The result of one attempt in [`retry_on_conflict`].
pub enum Attempt<T> {
    Done(T),
    /// The object has changed, and the next attempt starts from its new version.
    Retry,
}

/// Repeats `attempt` while it returns [`Attempt::Retry`] or a conflict. `attempt` must read the current object. Fails
/// with [`ApiError::TooManyConflicts`] after [`MAX_CONFLICTS`] attempts.
pub async fn retry_on_conflict<T>(
    mut attempt: impl AsyncFnMut() -> Result<Attempt<T>, ApiError>,
) -> Result<T, ApiError> {
    for _ in 0..MAX_CONFLICTS {
        match attempt().await {
            Ok(Attempt::Done(value)) => return Ok(value),
            Err(error) if !error.is_conflict() => return Err(error),
            Ok(Attempt::Retry) | Err(_) => {}
        }
    }
    Err(ApiError::TooManyConflicts)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn count_attempts(error: ApiError) -> (usize, ApiError) {
        let mut attempt_count = 0;
        let result: Result<(), _> = retry_on_conflict(async || {
            attempt_count += 1;
            Err(error.clone())
        })
        .await;
        (attempt_count, result.unwrap_err())
    }

    #[tokio::test]
    async fn only_conflicts_are_retried() {
        assert!(matches!(count_attempts(ApiError::ObjectChanged).await, (MAX_CONFLICTS, ApiError::TooManyConflicts)));
        assert!(matches!(count_attempts(ApiError::Rejected(String::new())).await, (1, ApiError::Rejected(_))));
        // A nested loop does not multiply the limit.
        assert!(matches!(count_attempts(ApiError::TooManyConflicts).await, (1, ApiError::TooManyConflicts)));
    }
}
