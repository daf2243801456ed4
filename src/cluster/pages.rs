//! Reads a list one page at a time, for callers that need a few fields of many objects.

use futures::future::{OptionFuture, join};
use http::{
    HeaderValue,
    header::{ACCEPT, ACCEPT_ENCODING},
};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use kube::{
    api::{ListParams, VersionMatch},
    core::request::Request,
};
use prost::Message;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::task::yield_now;

use super::{
    api::Api,
    error::ApiError,
    protobuf::{ListMessage, ListMetadata, decode_list},
    raw_object::RawObject,
    watch::ListScope,
};

/// How often a decoder yields at the start of a page, so that the tasks of the client send the next request.
const REQUEST_POLL_COUNT: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadConsistency {
    Latest,
    /// Read from the API server's watch cache, which its controllers also use.
    Cached,
}

pub struct PagedList<'a> {
    pub api: &'a Api,
    pub scope: &'a ListScope,
    pub page_size: u32,
    pub consistency: ReadConsistency,
    /// False to request uncompressed protobuf. Inside a cluster, gzip costs more time than it saves.
    pub allows_compression: bool,
    /// True to request only the `metadata` of each JSON item.
    pub is_metadata_only: bool,
}

#[derive(Deserialize)]
struct JsonPage<'a> {
    metadata: ListMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl<'a> PagedList<'a> {
    pub fn new(api: &'a Api, scope: &'a ListScope) -> Self {
        Self {
            api,
            scope,
            page_size: scope.get_page_size(),
            consistency: ReadConsistency::Latest,
            allows_compression: true,
            is_metadata_only: false,
        }
    }

    /// Calls `visit` with the JSON text of each item.
    pub async fn visit_json_items(
        &self,
        mut visit: impl FnMut(&str) -> serde_json::Result<()>,
    ) -> Result<(), ApiError> {
        let mut continue_token = None;
        loop {
            let metadata = visit_json_page(&self.fetch_json_page(continue_token).await?, &mut visit)?;
            continue_token = metadata.continue_token.filter(|token| !token.is_empty());
            if continue_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Calls `visit` with each item. Requests protobuf, and also accepts JSON, which a proxy may return.
    pub async fn visit_messages<T: Message + Default + DeserializeOwned>(
        &self,
        mut visit: impl FnMut(T),
    ) -> Result<(), ApiError> {
        let convert_error = |error| ApiError::Unreachable(format!("the list response is not valid protobuf: {error}"));
        let mut next_body = Some(self.fetch_protobuf_page(None).await?);
        while let Some(body) = next_body {
            let ListMessage { metadata, items } = if let Some(list) = decode_list(&body).map_err(convert_error)? {
                list
            } else {
                let metadata = visit_json_page(&body, |json| serde_json::from_str(json).map(&mut visit))?;
                ListMessage { metadata, items: Vec::new() }
            };
            drop(body);
            let continue_token = metadata.continue_token.filter(|token| !token.is_empty());
            let next_page = OptionFuture::from(continue_token.map(|token| self.fetch_protobuf_page(Some(token))));
            // The API server encodes the next page while this process decodes the current one.
            let visit_items = async {
                for (index, item) in items.into_iter().enumerate() {
                    if index < REQUEST_POLL_COUNT {
                        yield_now().await;
                    }
                    visit(T::decode(item)?);
                }
                Ok(())
            };
            let (next_result, result) = join(next_page, visit_items).await;
            result.map_err(convert_error)?;
            next_body = next_result.transpose()?;
        }
        Ok(())
    }

    async fn fetch_json_page(&self, continue_token: Option<String>) -> Result<Bytes, ApiError> {
        let request = self.build_request(continue_token, ReadConsistency::Latest)?;
        Ok(self.api.to_raw_api(self.scope).into_client().request_text(request).await?.into())
    }

    /// Repeats a failed request as JSON, because the `Status` of an error is decoded only from JSON.
    async fn fetch_protobuf_page(&self, continue_token: Option<String>) -> Result<Bytes, ApiError> {
        let mut request = self.build_request(continue_token.clone(), self.consistency)?;
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static("application/vnd.kubernetes.protobuf"));
        if !self.allows_compression {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let response = self.api.to_raw_api(self.scope).into_client().send(request.map(Into::into)).await?;
        let is_success = response.status().is_success();
        let body = response.into_body().collect().await?.to_bytes();
        if is_success { Ok(body) } else { self.fetch_json_page(continue_token).await }
    }

    /// `continue_token` is the `metadata.continue` value of the previous page.
    fn build_request(
        &self,
        continue_token: Option<String>,
        consistency: ReadConsistency,
    ) -> Result<http::Request<Vec<u8>>, ApiError> {
        // resourceVersion "0" also reads from the watch cache, but disables pagination.
        let is_cached = consistency == ReadConsistency::Cached && continue_token.is_none();
        let params = ListParams {
            label_selector: self.scope.label_selector.clone(),
            field_selector: self.scope.field_selector.clone(),
            limit: Some(self.page_size),
            continue_token,
            resource_version: is_cached.then(|| "1".to_owned()),
            version_match: is_cached.then_some(VersionMatch::NotOlderThan),
            ..ListParams::default()
        };
        let path = <RawObject as kube::Resource>::url_path(&self.scope.resource, self.scope.namespace.as_deref());
        let request = Request::new(path);
        let result = if self.is_metadata_only { request.list_metadata(&params) } else { request.list(&params) };
        Ok(result.map_err(kube::Error::BuildRequest)?)
    }
}

fn visit_json_page(
    body: &[u8],
    mut visit: impl FnMut(&str) -> serde_json::Result<()>,
) -> Result<ListMetadata, ApiError> {
    let page: JsonPage<'_> = serde_json::from_slice(body).map_err(kube::Error::SerdeError)?;
    for item in page.items.into_iter().flatten() {
        visit(item.get()).map_err(kube::Error::SerdeError)?;
    }
    Ok(page.metadata)
}
