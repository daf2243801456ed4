//! Transfers the pods of a replaced DaemonSet to its replacement, whose controller then runs a rolling update on them.
//!
//! 1. [`PodTransfer::retain_pods`] labels the pods and adds the deployer's owners, so that they outlive the DaemonSet.
//! 2. The DaemonSet is deleted.
//! 3. [`PodTransfer::relabel_pods`] makes the pods match the replacement's selector.
//! 4. The replacement is created.
//! 5. [`PodTransfer::assign_pods`] makes the replacement their only owner.
//!
//! Each step is idempotent, and the label identifies the pods after a restart.

use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cluster::{error::ApiError, run_requests_concurrently, watch::ListScope},
    object::{Json, keys, kinds::Resource, owner::OwnerReference, pod},
    plan::{
        DesiredObject,
        prune::successors::{build_release_annotations, compute_replaced_label},
    },
    reconcile::{WriteContext, impact::build_pod_scope},
};

#[derive(Deserialize)]
struct PartialPod {
    metadata: PodMetadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodMetadata {
    name: String,
    uid: String,
    deletion_timestamp: Option<String>,
    #[serde(default)]
    owner_references: Vec<OwnerReference>,
}

pub struct PodTransfer<'a> {
    pub context: &'a WriteContext,
    pub desired: &'a DesiredObject,
}

impl PodTransfer<'_> {
    pub fn can_read_pods(&self) -> bool {
        self.context.impact_reader.can_read_namespace(self.desired.id.namespace.as_deref())
    }

    /// Empty if an uninstall does not delete the DaemonSet. Only orphan propagation then retains the pods.
    pub fn list_interim_owners(&self) -> Vec<OwnerReference> {
        self.context.ownership.get_desired_owners(self.desired)
    }

    /// Returns whether the live `daemon_set` has a pod.
    pub async fn retain_pods(&self, daemon_set: &Value) -> Result<bool, ApiError> {
        let uid = daemon_set.get_metadata("uid").as_text();
        let mut pods = self.list_pods(&build_pod_scope(daemon_set)).await?;
        pods.retain(|pod| pod.owner_references.iter().any(|owner| owner.uid == uid));
        let annotations = build_release_annotations(daemon_set);
        let build_patch = |pod: &PodMetadata| {
            let mut owners = self.list_interim_owners();
            owners.retain(|owner| pod.owner_references.iter().all(|existing| existing.uid != owner.uid));
            owners.extend(pod.owner_references.iter().cloned());
            let labels = json!({keys::REPLACED_LABEL: compute_replaced_label(&self.desired.id)});
            json!({"labels": labels, "annotations": annotations, "ownerReferences": owners})
        };
        self.patch_pods(&pods, build_patch).await?;
        Ok(!pods.is_empty())
    }

    /// Must be called only while no DaemonSet of that name creates pods.
    pub async fn relabel_pods(&self, replacement: &Value) -> Result<(), ApiError> {
        let selector = &replacement["spec"]["selector"];
        let label_keys = selector["matchLabels"].iter_fields().map(|(key, _)| key.as_str());
        let expression_keys = selector["matchExpressions"].as_items().iter().map(|entry| entry["key"].as_text());
        // The controller treats a pod as updated if this label equals the template generation, which starts again at 1.
        let mut labels = json!({pod::TEMPLATE_GENERATION_LABEL: null});
        // The template's labels match the selector. A key that the template lacks is null, which removes the label.
        for key in label_keys.chain(expression_keys) {
            labels.set_path(&[key], pod::get_template(replacement).get_metadata("labels")[key].clone());
        }
        let patch = json!({"labels": labels, "ownerReferences": self.list_interim_owners()});
        self.patch_pods(&self.list_retained_pods().await?, |_| patch.clone()).await
    }

    /// Without this step, the interim owners would keep the pods running after the DaemonSet `uid` is pruned. Returns
    /// whether a retained pod still exists.
    pub async fn assign_pods(&self, uid: &str) -> Result<bool, ApiError> {
        let DesiredObject { id, resource, .. } = self.desired;
        let owner = OwnerReference::new(&resource.api_version, &id.kind, &id.name, uid);
        let patch = json!({"ownerReferences": [OwnerReference { controller: Some(true), ..owner }]});
        let mut pods = self.list_retained_pods().await?;
        let has_pods = !pods.is_empty();
        pods.retain(|pod| !matches!(&pod.owner_references[..], [owner] if owner.uid == uid));
        self.patch_pods(&pods, |_| patch.clone()).await?;
        Ok(has_pods)
    }

    pub async fn has_retained_pods(&self) -> Result<bool, ApiError> {
        Ok(!self.list_retained_pods().await?.is_empty())
    }

    /// Empty if pods may not be listed, because [`Self::retain_pods`] then fails.
    async fn list_retained_pods(&self) -> Result<Vec<PodMetadata>, ApiError> {
        if !self.can_read_pods() {
            return Ok(Vec::new());
        }
        let scope = ListScope::new(Resource::from_type::<Pod>(), self.desired.id.namespace.as_deref())
            .with_label_selector(&format!("{}={}", keys::REPLACED_LABEL, compute_replaced_label(&self.desired.id)));
        match self.list_pods(&scope).await {
            Err(error) if error.is_forbidden() => Ok(Vec::new()),
            result => result,
        }
    }

    /// Omits terminating pods.
    async fn list_pods(&self, scope: &ListScope) -> Result<Vec<PodMetadata>, ApiError> {
        let mut pods = Vec::new();
        let add_pod = |json: &str| serde_json::from_str(json).map(|pod: PartialPod| pods.push(pod.metadata));
        self.context.impact_reader.build_list(scope).visit_json_items(add_pod).await?;
        pods.retain(|pod| pod.deletion_timestamp.is_none());
        Ok(pods)
    }

    /// The precondition is the UID and not the resourceVersion, which every status update changes.
    async fn patch_pods(
        &self,
        pods: &[PodMetadata],
        build_metadata: impl Fn(&PodMetadata) -> Value,
    ) -> Result<(), ApiError> {
        let resource = Resource::from_type::<Pod>();
        let patch_pod = async |pod: &PodMetadata| {
            let id = resource.build_id(self.desired.id.namespace.as_deref().unwrap_or_default(), &pod.name);
            let mut patch = json!({"metadata": build_metadata(pod)});
            patch.set_path(&["metadata", "uid"], pod.uid.as_str());
            match self.context.api.to_object_api(&resource, &id).patch_metadata(patch, self.context.mode).await {
                Err(error) if !error.is_not_found() => Err(error),
                _ => Ok(()),
            }
        };
        run_requests_concurrently(pods.iter().map(&patch_pod)).await.into_iter().collect()
    }
}
