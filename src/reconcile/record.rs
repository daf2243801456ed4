//! Reads the record, and the workload annotations that verify its config.

use std::{collections::BTreeSet, rc::Rc};

use futures::future::join;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use super::prune::search;
use crate::{
    cluster::{api::Api, error::ApiError, run_requests_concurrently},
    flags,
    object::{Json, ObjectId, keys, kinds::Resource},
    plan::{
        DesiredObject,
        record::{
            InstallationRecord, config,
            config::{ConfigReference, ConfigSource},
            inventory::InventoryEntry,
            spec::{RecordedSpec, resolve_fallback_spec},
        },
    },
    settings::{
        claim::{Claim, SidecarIdentity},
        deployer::Deployer,
        subscription::SubscriptionConfig,
    },
};

pub fn get_record_resource() -> Resource {
    Resource::from_type::<ConfigMap>()
}

async fn read_record(api: &Api, namespace: &str, name: &str) -> RecordResult {
    let resource = get_record_resource();
    let config_map = api.to_object_api(&resource, &resource.build_id(namespace, name)).get_object().await?;
    Ok(config_map.as_ref().map(InstallationRecord::from_config_map))
}

/// Reads the config that the sidecar of `deployer` uses if its Subscription is missing. For commands other than `run`.
pub async fn read_recorded_config(
    api: &Api,
    deployer: &Deployer,
    references: &[ConfigReference],
) -> Result<Option<SubscriptionConfig>, String> {
    let flags = flags::parse_sidecar_arguments(&deployer.sidecar_arguments).ok().map(|flags| flags.apply);
    let (name, previous_name) = deployer.resolve_record_names(
        flags.as_ref().and_then(|flags| flags.record.as_deref()),
        flags.as_ref().and_then(|flags| flags.previous_record.as_deref()),
    );
    let mut result = read_record(api, &deployer.namespace, &name).await;
    if let (Ok(None), Some(previous_name)) = (&result, previous_name) {
        result = read_record(api, &deployer.namespace, &previous_name).await;
    }
    let record = result.map_err(|error| format!("the record ConfigMap cannot be read: {error}"))?;
    let source = config::resolve_fallback_config(record.and_then(|record| record.config).as_deref(), references, true)?;
    Ok(source.get_recorded_config().map(|recorded| recorded.config.clone()))
}

/// The inputs for reading the record and the workloads that verify it.
pub struct RecoveryRequest {
    pub api: Api,
    pub identity: SidecarIdentity,
    pub record_name: String,
    /// The workloads in the manifests.
    pub workloads: Vec<Rc<DesiredObject>>,
    /// Trusted inventory entries that may contain other workloads of this installation.
    pub extra_entries: BTreeSet<InventoryEntry>,
}

type RecordResult = Result<Option<InstallationRecord>, ApiError>;

/// Recovers the config to use if the Subscription is missing. The inner error is the reason why the config is unknown.
pub async fn recover_config(request: &RecoveryRequest) -> Result<Result<ConfigSource, &'static str>, ApiError> {
    let (record, references) = read_references(request, &ConfigReference::from_workload).await?;
    let recorded = record.as_ref().ok().and_then(|record| record.as_ref()?.config.as_deref());
    let source = config::resolve_fallback_config(recorded, &references, !request.workloads.is_empty());
    match (source, record) {
        (Ok(source @ ConfigSource::Annotation(_)), _) => Ok(Ok(source)),
        (source, record) => record.map(|_| source),
    }
}

/// Recovers the `spec` of an absent config resource. The inner error is the reason why the `spec` is unknown.
pub async fn recover_spec(
    request: &RecoveryRequest,
    has_targets: bool,
) -> Result<Result<RecordedSpec, &'static str>, ApiError> {
    let read_digest = |workload: &Value| {
        // An installation in another namespace has its own config resource.
        if Claim::from_managed_object(workload).is_some_and(|claim| claim.namespace != request.api.namespace) {
            return None;
        }
        workload.get_annotation(keys::SPEC_DIGEST_ANNOTATION).map(str::to_owned)
    };
    let (record, digests) = read_references(request, &read_digest).await?;
    Ok(resolve_fallback_spec(record?.and_then(|record| record.spec).as_deref(), &digests, has_targets))
}

/// Reads the record, and the result of `read_reference` for each workload that has a reference to it.
async fn read_references<T>(
    request: &RecoveryRequest,
    read_reference: &dyn Fn(&Value) -> Option<T>,
) -> Result<(RecordResult, Vec<T>), ApiError> {
    let RecoveryRequest { api, identity, record_name, workloads, .. } = request;
    let requests =
        workloads.iter().map(async |workload| api.to_object_api(&workload.resource, &workload.id).get_object().await);
    let (record, responses) =
        join(read_record(api, &identity.claim.namespace, record_name), run_requests_concurrently(requests)).await;
    let mut references = Vec::new();
    for response in responses {
        references.extend(response?.as_ref().and_then(read_reference));
    }
    if references.is_empty() {
        let recorded = record.iter().flatten().flat_map(|record| &record.inventory);
        references = find_orphan_references(request, recorded, read_reference).await?;
    }
    Ok((record, references))
}

/// Reads the references of orphaned workloads, such as a DaemonSet that had another name in the previous release.
async fn find_orphan_references<'a, T>(
    RecoveryRequest { api, identity, workloads, extra_entries, .. }: &'a RecoveryRequest,
    recorded: impl Iterator<Item = &'a InventoryEntry>,
    read_reference: &dyn Fn(&Value) -> Option<T>,
) -> Result<Vec<T>, ApiError> {
    let current_entries: Vec<_> = workloads
        .iter()
        .map(|workload| InventoryEntry::from_object_id(&workload.id, &identity.claim.namespace))
        .collect();
    // An edited record could name a namespace in which its editor has created a workload with a forged digest.
    let is_trusted = |entry: &&InventoryEntry| {
        entry.namespace.is_none()
            || current_entries.iter().chain(extra_entries).any(|trusted| trusted.namespace == entry.namespace)
    };
    let mut entries: BTreeSet<_> =
        recorded.filter(is_trusted).chain(extra_entries).cloned().chain(current_entries.clone()).collect();
    entries.retain(InventoryEntry::is_workload);
    let desired_ids: BTreeSet<ObjectId> = workloads.iter().map(|workload| workload.id.clone()).collect();
    let mut references = Vec::new();
    for (_, result) in search::find_orphans(api, &entries, &desired_ids).await {
        for orphan in result? {
            if orphan.live.claim.as_ref().is_some_and(|claim| identity.is_same_installation(claim))
                && let Some(reference) = read_reference(&orphan.object)
            {
                references.push(reference);
            }
        }
    }
    Ok(references)
}
