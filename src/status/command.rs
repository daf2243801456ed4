//! The three modes of `status`: one report, `--wait` and `--listen`.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::api::apps::v1::DaemonSet;

use super::{
    monitor::monitor_coverage,
    output::{ReportDetails, ReportFormat, render_report},
    query::{CoverageCriteria, DaemonSetSelection, StatusQuery},
    report::StatusReport,
    save::build_dump,
    source::{ObjectSource, SourceError},
    view::metrics::CoverageMetrics,
    wait::{Deadline, format_wait_report, wait_for_coverage},
};
use crate::{
    cluster::api::Api,
    flags::ListenAddress,
    object::{ObjectId, kinds::Resource, selector::LabelSelector},
    serve::http::start_http_server,
    text::CommandPrinter,
};

pub struct StatusCommand {
    pub filter: DaemonSetFilter,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
    pub criteria: CoverageCriteria,
    pub format: ReportFormat,
    pub printer: CommandPrinter,
}

/// The DaemonSet selection from the command line, before it is resolved against an [`ObjectSource`].
pub enum DaemonSetFilter {
    All,
    Labels(LabelSelector),
    Names(Vec<String>),
    /// The name of a deployer.
    Deployment(String),
}

pub struct StatusOutput {
    pub text: String,
    pub is_healthy: bool,
}

impl StatusCommand {
    pub async fn report_once(&self, source: ObjectSource<'_>) -> Result<StatusOutput, SourceError> {
        let report = source.build_report(&self.resolve_query(source).await?).await?;
        Ok(self.explain_report(source, report).await)
    }

    /// Like [`Self::report_once`], but also returns the content of the file for `--save`.
    pub async fn report_and_save(&self, api: &Api) -> Result<(StatusOutput, String), SourceError> {
        let source = ObjectSource::Cluster(api);
        let report = source.build_report(&self.resolve_query(source).await?).await?;
        let dump = build_dump(api, &report).await?;
        Ok((self.explain_report(source, report).await, dump))
    }

    async fn explain_report(&self, source: ObjectSource<'_>, mut report: StatusReport) -> StatusOutput {
        source.add_causes(&mut report).await;
        let format = self.select_format(&report);
        let details = ReportDetails::fetch_for_report(source, &report, format).await;
        report.release_pods();
        let text = render_report(&report, &details, format, &self.printer);
        StatusOutput { text, is_healthy: report.is_healthy() }
    }

    pub async fn wait_and_report(&self, api: &Api, timeout: Duration) -> Result<StatusOutput, SourceError> {
        let deadline = Deadline::from_timeout(timeout);
        let query = deadline.limit_request(self.resolve_query(ObjectSource::Cluster(api))).await??;
        let report = wait_for_coverage(api, query, deadline).await?;
        let text = format_wait_report(api, &report, self.select_format(&report), &self.printer).await;
        Ok(StatusOutput { text, is_healthy: report.is_healthy() })
    }

    /// Serves `/metrics` on `address` until a signal ends the process.
    pub async fn serve_metrics(&self, api: &Api, address: &ListenAddress) -> Result<Infallible, SourceError> {
        let query = self.resolve_query(ObjectSource::Cluster(api)).await?;
        let metrics = Arc::new(CoverageMetrics::default());
        start_http_server(address, metrics.clone()).await?;
        monitor_coverage(api, query, metrics).await
    }

    /// Selects the overview if the input files span several namespaces, as `--all-namespaces` does.
    fn select_format(&self, report: &StatusReport) -> ReportFormat {
        let mut namespaces = report.coverages.iter().map(|coverage| coverage.daemon_set.get_namespace());
        let spans_namespaces =
            namespaces.next().is_some_and(|first_namespace| namespaces.any(|namespace| namespace != first_namespace));
        if self.format == ReportFormat::Tables && report.query.is_cluster_wide() && spans_namespaces {
            return ReportFormat::Overview;
        }
        self.format
    }

    async fn resolve_query(&self, source: ObjectSource<'_>) -> Result<StatusQuery, SourceError> {
        let selection = match &self.filter {
            DaemonSetFilter::All => DaemonSetSelection::All,
            DaemonSetFilter::Labels(selector) => DaemonSetSelection::ByLabels(selector.clone()),
            DaemonSetFilter::Names(names) => DaemonSetSelection::ByName(self.resolve_names(source, names).await?),
            DaemonSetFilter::Deployment(name) => {
                let Some(deployer) = source.get_deployer(self.namespace.as_deref(), name).await? else {
                    let namespace = self.namespace.as_deref().unwrap_or_default();
                    return Err(SourceError::NotFound(format!("Deployment {name} not found in namespace {namespace}")));
                };
                DaemonSetSelection::ByDeployer(Box::new(deployer))
            }
        };
        Ok(self.build_query(selection))
    }

    /// Resolves `names` to IDs. If `self.namespace` is `None` (only with `-f`), a name matches in every namespace.
    async fn resolve_names(&self, source: ObjectSource<'_>, names: &[String]) -> Result<Vec<ObjectId>, SourceError> {
        if let Some(namespace) = &self.namespace {
            let resource = Resource::from_type::<DaemonSet>();
            return Ok(names.iter().map(|name| resource.build_id(namespace, name)).collect());
        }
        let daemon_sets = source.list_daemon_sets(&self.build_query(DaemonSetSelection::All)).await?;
        let mut ids: Vec<ObjectId> = daemon_sets.iter().map(|daemon_set| daemon_set.id.clone()).collect();
        ids.retain(|id| names.contains(&id.name));
        if let Some(name) = names.iter().find(|name| !ids.iter().any(|id| id.name == **name)) {
            return Err(SourceError::NotFound(format!("the input files contain no DaemonSet {name}")));
        }
        Ok(ids)
    }

    fn build_query(&self, selection: DaemonSetSelection) -> StatusQuery {
        StatusQuery { selection, namespace: self.namespace.clone(), criteria: self.criteria.clone() }
    }
}
