//! `status --save`: collects the objects from which `status -f` computes the same answer.
//!
//! The objects of the reported namespaces are saved whether or not a DaemonSet has a gap, so that `-f` can also evaluate
//! other nodes and taints.

mod sanitize;

use std::collections::BTreeSet;

use k8s_openapi::api::{apps::v1 as apps, core::v1 as core, storage::v1::CSINode};
use serde_json::{Value, json};

use self::sanitize::{sanitize_config_resource, sanitize_object, sanitize_owner};
use super::{
    fix::inputs::{FixInputs, SidecarObjects},
    fix_inputs::read_fix_inputs,
    model::{DaemonSet, node_template::list_template_resources},
    query::{DaemonSetSelection, StatusQuery},
    report::StatusReport,
    source::{ObjectSource, SourceError, capture::Capture, lookup::get_cluster_operator_resource},
};
use crate::{
    cluster::{api::Api, error::ApiError, pages::PagedList, watch::ListScope},
    object::{Json, ObjectId, keys, kinds::Resource},
};

/// Returns a `List` as JSON text, with one object per line.
pub async fn build_dump(api: &Api, report: &StatusReport) -> Result<String, SourceError> {
    let source = ObjectSource::Cluster(api);
    let query = StatusQuery { selection: DaemonSetSelection::All, ..report.query.clone() };
    let mut daemon_sets = source.list_daemon_sets(&query).await?;
    daemon_sets.extend(report.coverages.iter().map(|coverage| coverage.daemon_set.clone()));
    let daemon_sets: Vec<&DaemonSet> = daemon_sets.iter().map(AsRef::as_ref).collect();
    let inputs = read_fix_inputs(source, report, &daemon_sets).await;
    let capture = Capture {
        time: source.get_capture_time(None),
        namespace: query.namespace.clone(),
        serves_policies: source.serves_policies().await.ok(),
        ..Capture::default()
    };
    let mut writer = DumpWriter { api, text: String::new(), capture, saved_ids: BTreeSet::new() };
    writer.add_fix_inputs(&inputs);
    if let DaemonSetSelection::ByDeployer(deployer) = &report.query.selection
        && let Some((.., objects)) = source.read_toleration_source(&deployer.namespace, &deployer.name).await?
    {
        writer.add_deployer_objects(&objects);
    }

    let mut namespaces = BTreeSet::from([query.namespace.as_deref()]);
    if query.namespace.is_some() {
        let sibling_lists = inputs.chains.values().map(|chain| &chain.daemon_sets);
        let siblings = sibling_lists.chain(inputs.sidecars.values().flat_map(|sidecar| &sidecar.daemon_sets)).flatten();
        namespaces
            .extend(siblings.map(AsRef::as_ref).chain(daemon_sets).map(|daemon_set| Some(daemon_set.get_namespace())));
    }
    writer.add_list(ListScope::new(Resource::from_type::<core::Node>(), None)).await?;
    writer.add_optional_list(ListScope::new(Resource::from_type::<CSINode>(), None)).await?;
    let has_all_pods = writer.add_optional_list(ListScope::new(Resource::from_type::<core::Pod>(), None)).await?;
    for namespace in namespaces {
        writer.add_namespace(namespace, has_all_pods).await?;
    }
    for resource in list_template_resources().into_iter().chain([get_cluster_operator_resource()]) {
        for object in source.list_optional_objects(resource).await {
            writer.add_object(&sanitize_object(&object));
        }
    }
    Ok(writer.into_text())
}

struct DumpWriter<'a> {
    api: &'a Api,
    text: String,
    capture: Capture,
    /// The objects that [`Self::add_object`] has added.
    saved_ids: BTreeSet<ObjectId>,
}

impl DumpWriter<'_> {
    fn add_object(&mut self, object: &Value) {
        if self.saved_ids.insert(ObjectId::from_object(object)) {
            self.text += &format!("{object},\n");
        }
    }

    fn add_fix_inputs(&mut self, inputs: &FixInputs) {
        for chain in inputs.chains.values() {
            for owner in [&chain.owner].into_iter().chain(&chain.ancestors) {
                self.add_object(&sanitize_owner(owner));
                if let Some(crd) = &owner.crd {
                    self.add_object(&sanitize_object(crd));
                }
            }
        }
        for (name, sidecar) in &inputs.sidecars {
            if matches!(sidecar.toleration_source, Ok(None)) {
                self.capture.deleted_deployers.push(name.clone());
            }
            self.add_deployer_objects(&sidecar.objects);
        }
        for (release, inputs) in &inputs.releases {
            self.capture.releases.push((release.namespace.clone(), release.name.clone(), inputs.values.clone()));
        }
    }

    fn add_deployer_objects(&mut self, objects: &SidecarObjects) {
        for object in objects.deployment.iter().chain(&objects.subscription) {
            self.add_object(&sanitize_object(object));
        }
        if let Some(object) = &objects.config_resource {
            self.add_object(&sanitize_config_resource(object));
        }
        if let Some(deployer) = &objects.deployment {
            self.capture.lists.push(("Subscription".to_owned(), deployer.get_namespace().map(str::to_owned)));
        }
    }

    /// `namespace` is `None` for all namespaces.
    async fn add_namespace(&mut self, namespace: Option<&str>, has_all_pods: bool) -> Result<(), SourceError> {
        self.add_list(ListScope::new(Resource::from_type::<apps::DaemonSet>(), namespace)).await?;
        if !has_all_pods {
            self.add_list(ListScope::new(Resource::from_type::<core::Pod>(), namespace)).await?;
        }
        self.add_optional_list(ListScope::new(Resource::from_type::<apps::ControllerRevision>(), namespace)).await?;
        for selector in
            ["involvedObject.kind=DaemonSet".to_owned(), format!("type=Warning,source={}", keys::PROGRAM_NAME)]
        {
            let scope = ListScope::new(Resource::from_type::<core::Event>(), namespace);
            self.add_optional_list(ListScope { field_selector: Some(selector), ..scope }).await?;
        }
        let resource = Resource::from_type::<core::Namespace>();
        match namespace {
            None => {
                self.add_optional_list(ListScope::new(resource, None)).await?;
            }
            Some(name) => {
                if let Ok(Some(object)) =
                    self.api.to_object_api(&resource, &resource.build_id("", name)).get_object().await
                {
                    self.add_object(&sanitize_object(&object));
                }
            }
        }
        Ok(())
    }

    async fn add_list(&mut self, scope: ListScope) -> Result<(), SourceError> {
        let add_item = |json: &str| {
            let mut object: Value = serde_json::from_str(json)?;
            object.set_path(&["apiVersion"], scope.resource.api_version.as_str());
            object.set_path(&["kind"], scope.resource.kind.as_str());
            self.text += &format!("{},\n", sanitize_object(&object));
            Ok(())
        };
        PagedList::new(self.api, &scope)
            .visit_json_items(add_item)
            .await
            .map_err(|error| SourceError::from_list_error(&scope, error))?;
        self.capture.lists.push((scope.resource.kind, scope.namespace));
        Ok(())
    }

    /// Returns false, with a warning, if the list is forbidden.
    async fn add_optional_list(&mut self, scope: ListScope) -> Result<bool, SourceError> {
        match self.add_list(scope).await {
            Err(error) if error.as_api_error().is_some_and(ApiError::is_forbidden) => {
                tracing::warn!("the saved file is incomplete: {error}");
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    fn into_text(mut self) -> String {
        let resource = Capture::get_resource();
        let mut capture =
            json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": "capture"}});
        json_patch::merge(&mut capture, &json!(self.capture));
        self.text.insert_str(0, "{\"apiVersion\":\"v1\",\"kind\":\"List\",\"items\":[\n");
        self.text + &format!("{capture}]}}\n")
    }
}
