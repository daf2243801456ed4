//! The loop of `status --listen`, which exports node coverage as Prometheus metrics.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    pod_history::PodHistory, query::StatusQuery, report::Problem, source::watch::ClusterWatch,
    view::metrics::CoverageMetrics,
};
use crate::cluster::{api::Api, error::ApiError};

/// The minimum interval between two evaluations while the cluster keeps changing.
const METRICS_UPDATE_INTERVAL: Duration = Duration::from_secs(1);
/// The maximum interval between two evaluations, because a startup taint becomes a problem without any change.
const MAX_IDLE_INTERVAL: Duration = Duration::from_mins(5);

/// Updates `metrics` whenever the watched objects change, and logs each new problem.
pub async fn monitor_coverage(api: &Api, query: StatusQuery, metrics: Arc<CoverageMetrics>) -> ! {
    let mut watch = ClusterWatch::new(api, query);
    let mut previous_problems = Vec::new();
    let mut pod_history = PodHistory::default();
    watch.wait_for_change().await;
    loop {
        let mut result = watch.build_report();
        if let Ok(report) = &mut result {
            pod_history.mark_lost_pods(report);
        }
        // An expired watch (410 Gone) relists immediately. Clearing the gauges would reset an alert's `for` duration.
        if !result.as_ref().is_err_and(|error| error.as_api_error().is_some_and(ApiError::is_expired)) {
            metrics.update_gauges(result.as_ref().ok());
            let problems = match result {
                Ok(report) => report.list_problems(),
                Err(error) => vec![Problem::from_message(error.to_string())],
            };
            for problem in &problems {
                if !previous_problems.iter().any(|previous| problem.is_subsumed_by(previous)) {
                    tracing::warn!("{}", problem.message);
                }
            }
            if problems.is_empty() && !previous_problems.is_empty() {
                tracing::info!("all problems are resolved");
            }
            previous_problems = problems;
        }
        let _ = timeout(MAX_IDLE_INTERVAL, watch.debounce_changes(METRICS_UPDATE_INTERVAL)).await;
    }
}
