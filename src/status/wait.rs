//! `--wait` for `status` and `tolerate`. Every step has a timeout, in case the API server stops responding.

use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::{
    output::{ReportDetails, ReportFormat, render_report},
    query::StatusQuery,
    report::StatusReport,
    source::{ObjectSource, SourceError, watch::ClusterWatch},
};
use crate::{
    cluster::{api::Api, error::ApiError},
    text::CommandPrinter,
};

/// The minimum interval between two evaluations while the cluster keeps changing.
const WAIT_EVALUATION_INTERVAL: Duration = Duration::from_millis(100);
const PROGRESS_LOG_INTERVAL: Duration = Duration::from_secs(2);
/// The timeout of each of the two steps that follow the wait: reading Events, and reading owners.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(5);

/// The time at which a `--timeout` expires.
#[derive(Debug, Clone, Copy)]
pub struct Deadline {
    timeout: Duration,
    expires_at: Instant,
}

impl Deadline {
    pub fn from_timeout(timeout: Duration) -> Self {
        Self { timeout, expires_at: Instant::now() + timeout }
    }

    /// Cancels `request` when the deadline expires.
    pub async fn limit_request<T>(self, request: impl Future<Output = T>) -> Result<T, SourceError> {
        timeout_at(self.expires_at, request).await.map_err(|_| SourceError::Timeout(self.timeout))
    }
}

/// Returns the first healthy report, or the latest report when `deadline` expires.
pub async fn wait_for_coverage(api: &Api, query: StatusQuery, deadline: Deadline) -> Result<StatusReport, SourceError> {
    let mut watch = ClusterWatch::new(api, query);
    let mut report = watch_until_healthy(&mut watch, deadline).await?;
    report.attach_pods(watch.into_items());
    if timeout(EXPLANATION_TIMEOUT, ObjectSource::Cluster(api).add_causes(&mut report)).await.is_err() {
        tracing::warn!("cannot read the causes of pending pods: {}", SourceError::Timeout(EXPLANATION_TIMEOUT));
    }
    Ok(report)
}

/// Formats the result of [`wait_for_coverage`]. Omits the fixes if the API server has stopped responding.
pub async fn format_wait_report(
    api: &Api,
    report: &StatusReport,
    format: ReportFormat,
    printer: &CommandPrinter,
) -> String {
    let request = ReportDetails::fetch_for_report(ObjectSource::Cluster(api), report, format);
    let details = timeout(EXPLANATION_TIMEOUT, request).await.unwrap_or_else(|_| {
        tracing::warn!("cannot suggest fixes: {}", SourceError::Timeout(EXPLANATION_TIMEOUT));
        ReportDetails::default()
    });
    render_report(report, &details, format, printer)
}

async fn watch_until_healthy(watch: &mut ClusterWatch, deadline: Deadline) -> Result<StatusReport, SourceError> {
    deadline.limit_request(watch.wait_for_change()).await?;
    let mut logged_problems = String::new();
    let mut next_log_time = Instant::now();
    loop {
        let result = watch.build_report();
        let problems = match &result {
            Ok(report) if !report.is_healthy() => report.list_problem_messages().join("; "),
            Err(error) if error.as_api_error().is_some_and(ApiError::is_transient) => error.to_string(),
            _ => return result,
        };
        if problems != logged_problems && Instant::now() >= next_log_time {
            tracing::info!("waiting: {problems}");
            logged_problems.clone_from(&problems);
            next_log_time = Instant::now() + PROGRESS_LOG_INTERVAL;
        }
        if Instant::now() >= deadline.expires_at
            || deadline.limit_request(watch.debounce_changes(WAIT_EVALUATION_INTERVAL)).await.is_err()
        {
            tracing::error!("timed out after {:?}: {problems}", deadline.timeout);
            return result;
        }
    }
}
