//! API requests (get, list, create, patch, delete) on untyped objects.

use std::cell::RefCell;

use http::{Request, header::WARNING};
use kube::{
    Client,
    api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy},
    client::Body,
    core::{Status, request},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{error::ApiError, raw_object::RawObject, watch::ListScope};
use crate::{
    object::{Json, ObjectId, keys, kinds::Resource, pod},
    scheduling::impact::WritePermit,
};

/// A resourceVersion that no object has. A server-side apply with this value creates an absent object, and fails with
/// 409 Conflict for an existing object, so an unread object is never overwritten.
pub const CREATE_ONLY_RESOURCE_VERSION: &str = "1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    Write,
    DryRun,
}

/// What a deletion does to the dependents of the object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Propagation {
    /// The garbage collector deletes each dependent that has no other owner.
    Background,
    Orphan,
}

#[derive(Clone)]
pub struct Api {
    client: Client,
    /// The default namespace, from `--namespace`, the kubeconfig or the pod's ServiceAccount.
    pub namespace: String,
}

impl Api {
    pub(super) fn new(client: Client, namespace: String) -> Self {
        Self { client, namespace }
    }

    pub fn to_raw_api(&self, scope: &ListScope) -> kube::Api<RawObject> {
        match &scope.namespace {
            Some(namespace) => kube::Api::namespaced_with(self.client.clone(), namespace, &scope.resource),
            None => kube::Api::all_with(self.client.clone(), &scope.resource),
        }
    }

    pub fn to_object_api<'a>(&'a self, resource: &Resource, id: &ObjectId) -> ObjectApi<'a> {
        // A ClusterRole's name can contain a space or a question mark.
        const PERCENT_ENCODE_SET: &percent_encoding::AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');
        let name = utf8_percent_encode(&id.name, PERCENT_ENCODE_SET).to_string();
        ObjectApi {
            api: self,
            collection: build_collection_request(resource, id.namespace.as_deref()),
            id: id.clone(),
            name,
            warnings: RefCell::default(),
        }
    }

    pub async fn list_objects(&self, scope: &ListScope) -> Result<Vec<Value>, ApiError> {
        self.list_matching_objects(scope, &|_| true).await
    }

    /// Parses only the objects that match `predicate`, because a parsed object uses ten times as much memory as its
    /// JSON.
    pub async fn list_matching_objects(
        &self,
        scope: &ListScope,
        predicate: &dyn Fn(&RawObject) -> bool,
    ) -> Result<Vec<Value>, ApiError> {
        let mut params = ListParams {
            label_selector: scope.label_selector.clone(),
            field_selector: scope.field_selector.clone(),
            limit: Some(scope.get_page_size()),
            ..ListParams::default()
        };
        let api = self.to_raw_api(scope);
        let mut objects = Vec::new();
        loop {
            let page = api.list(&params).await?;
            for raw_object in page.items.iter().filter(|raw_object| predicate(raw_object)) {
                objects.push(raw_object.to_value(&scope.resource).ok_or_else(|| {
                    ApiError::from_rejection("cannot parse a listed object: its JSON is nested too deeply")
                })?);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }

    pub async fn create_object(&self, resource: &Resource, object: &Value) -> Result<Value, ApiError> {
        let params = PostParams { dry_run: false, field_manager: Some(keys::PROGRAM_NAME.to_owned()) };
        self.send_request(
            build_collection_request(resource, object.get_namespace()).create(&params, object.to_string().into_bytes()),
        )
        .await
    }

    /// Sends a GET request for `path`. Returns `None` for 404 Not Found.
    pub async fn get_path(&self, path: &str) -> Result<Option<Value>, ApiError> {
        ignore_not_found(
            self.send_request(Request::get(path).body(Vec::new()).map_err(request::Error::BuildRequest)).await,
        )
    }

    async fn send_request(&self, request: Result<Request<Vec<u8>>, request::Error>) -> Result<Value, ApiError> {
        Ok(self.send_request_with_warnings(request).await?.0)
    }

    /// Returns the response body and the warnings. Avoids `Client::request`, which discards the `Warning` headers.
    async fn send_request_with_warnings(
        &self,
        request: Result<Request<Vec<u8>>, request::Error>,
    ) -> Result<(Value, Vec<String>), ApiError> {
        let (head, body) =
            self.client.send(request.map_err(kube::Error::BuildRequest)?.map(Body::from)).await?.into_parts();
        let bytes = body.collect_bytes().await?;
        if !head.status.is_success() {
            let build_text_status = |_| Status::failure(String::from_utf8_lossy(&bytes).trim(), "");
            let status = serde_json::from_slice::<Status>(&bytes).unwrap_or_else(build_text_status);
            return Err(ApiError::Response(status.with_code(head.status.as_u16()).boxed()));
        }
        // Each header has the form `299 - "text"`, where the text is quoted like a JSON string.
        let quoted_warnings =
            head.headers.get_all(WARNING).iter().filter_map(|value| value.as_bytes().strip_prefix(b"299 - "));
        let warnings = quoted_warnings.filter_map(|quoted| serde_json::from_slice(quoted).ok()).collect();
        Ok((serde_json::from_slice(&bytes).map_err(kube::Error::SerdeError)?, warnings))
    }
}

fn build_collection_request(resource: &Resource, namespace: Option<&str>) -> request::Request {
    request::Request::new(<RawObject as kube::Resource>::url_path(resource, namespace))
}

fn ignore_not_found(result: Result<Value, ApiError>) -> Result<Option<Value>, ApiError> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// The requests for one object. Each write includes a resourceVersion, so a write that races with a pause annotation, a
/// newer claim or any other edit fails with 409 Conflict.
///
/// A write that can change the spec of an existing workload, or that deletes a workload, is sent only with a
/// [`WritePermit`] for that workload. No other request needs a permit.
pub struct ObjectApi<'a> {
    api: &'a Api,
    collection: request::Request,
    id: ObjectId,
    /// Percent-encoded.
    name: String,
    warnings: RefCell<Vec<String>>,
}

impl ObjectApi<'_> {
    pub async fn get_object(&self) -> Result<Option<Value>, ApiError> {
        ignore_not_found(self.api.send_request(self.collection.get(&self.name, &GetParams::default())).await)
    }

    pub async fn apply_object(
        &self,
        mut body: Value,
        resource_version: &str,
        mode: WriteMode,
        permit: Option<&WritePermit>,
    ) -> Result<Value, ApiError> {
        if pod::has_rollouts(&self.id) && resource_version != CREATE_ONLY_RESOURCE_VERSION {
            self.check_permit(mode, permit)?;
        }
        body.set_path(&["metadata", "resourceVersion"], resource_version);
        self.send_patch(Patch::Apply(body), mode).await
    }

    pub async fn dry_run_apply(&self, body: Value, resource_version: &str) -> Result<Value, ApiError> {
        self.apply_object(body, resource_version, WriteMode::DryRun, None).await
    }

    /// Sends the `metadata` field of `patch` as a merge patch.
    pub async fn patch_metadata(&self, mut patch: Value, mode: WriteMode) -> Result<Value, ApiError> {
        self.send_patch(Patch::Merge(json!({"metadata": patch.remove_path(&["metadata"])})), mode).await
    }

    /// Sends `status` as a merge patch to the status subresource.
    pub async fn patch_status(&self, status: Value, resource_version: &str) -> Result<Value, ApiError> {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": resource_version}, "status": status}));
        let params = PatchParams::apply(keys::PROGRAM_NAME);
        self.api.send_request(self.collection.patch_subresource("status", &self.name, &params, &patch)).await
    }

    /// Sends only the difference between `before` and `after`, so that other fields retain their field managers.
    pub async fn send_json_patch(
        &self,
        before: &Value,
        after: &Value,
        mode: WriteMode,
        permit: Option<&WritePermit>,
    ) -> Result<Value, ApiError> {
        if pod::has_rollouts(&self.id) && before["spec"] != after["spec"] {
            self.check_permit(mode, permit)?;
        }
        let mut operations = json_patch::diff(before, after);
        let resource_version = before.get_metadata("resourceVersion");
        let precondition = json!({"op": "replace", "path": "/metadata/resourceVersion", "value": resource_version});
        operations.0.push(serde_json::from_value(precondition).map_err(kube::Error::SerdeError)?);
        self.send_patch(Patch::Json(operations), mode).await
    }

    pub async fn delete_object(
        &self,
        uid: &str,
        resource_version: &str,
        mode: WriteMode,
        permit: Option<&WritePermit>,
    ) -> Result<(), ApiError> {
        // The default propagation policy of a Job would orphan its pods.
        self.delete_with_propagation(uid, resource_version, mode, permit, Propagation::Background).await
    }

    pub async fn delete_with_propagation(
        &self,
        uid: &str,
        resource_version: &str,
        mode: WriteMode,
        permit: Option<&WritePermit>,
        propagation: Propagation,
    ) -> Result<(), ApiError> {
        if pod::get_template_path(&self.id).is_some() {
            self.check_permit(mode, permit)?;
        }
        let params = DeleteParams {
            preconditions: Some(Preconditions {
                uid: Some(uid.to_owned()),
                resource_version: Some(resource_version.to_owned()),
            }),
            propagation_policy: Some(match propagation {
                Propagation::Background => PropagationPolicy::Background,
                Propagation::Orphan => PropagationPolicy::Orphan,
            }),
            dry_run: mode == WriteMode::DryRun,
            ..DeleteParams::default()
        };
        ignore_not_found(self.api.send_request(self.collection.delete(&self.name, &params)).await).map(drop)
    }

    fn check_permit(&self, mode: WriteMode, permit: Option<&WritePermit>) -> Result<(), ApiError> {
        if mode == WriteMode::DryRun || permit.is_some_and(|permit| permit.covers_object(&self.id)) {
            return Ok(());
        }
        Err(ApiError::from_rejection("internal error: the impact of this write was not evaluated, so it is not sent"))
    }

    async fn send_patch(&self, patch: Patch<Value>, mode: WriteMode) -> Result<Value, ApiError> {
        let force = matches!(patch, Patch::Apply(_));
        let params =
            PatchParams { dry_run: mode == WriteMode::DryRun, force, ..PatchParams::apply(keys::PROGRAM_NAME) };
        let request = self.collection.patch(&self.name, &params, &patch);
        drop(patch);
        let (response, warnings) = self.api.send_request_with_warnings(request).await?;
        self.warnings.borrow_mut().extend(warnings);
        Ok(response)
    }

    /// Returns and clears the `Warning` headers of previous write responses, such as for a deprecated field.
    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take()
    }
}
