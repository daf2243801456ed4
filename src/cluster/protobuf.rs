//! Splits a list response in the API server's protobuf encoding into its items.
//!
//! The API server takes four times as long to encode pods as JSON, which would dominate `status -A` on a large cluster.
//! The field numbers are those of `generated.proto` in `k8s.io/apimachinery` and `k8s.io/api`, and are stable.

use prost::{DecodeError, Message, bytes::Bytes};
use serde::Deserialize;

const MAGIC_PREFIX: &[u8] = b"k8s\0";

/// `runtime.Unknown`, which wraps every response.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    raw: Bytes,
}

#[derive(Message)]
pub struct ListMessage {
    #[prost(message, required, tag = "1")]
    pub metadata: ListMetadata,
    /// Slices of the response body, so that only one item at a time is decoded.
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub items: Vec<Bytes>,
}

#[derive(Message, Deserialize)]
pub struct ListMetadata {
    #[prost(string, optional, tag = "3")]
    #[serde(rename = "continue")]
    pub continue_token: Option<String>,
}

/// Returns `None` if `body` is not protobuf.
pub fn decode_list(body: &Bytes) -> Result<Option<ListMessage>, DecodeError> {
    let Some(message) = body.strip_prefix(MAGIC_PREFIX) else { return Ok(None) };
    let envelope = Envelope::decode(body.slice_ref(message))?;
    ListMessage::decode(envelope.raw).map(Some)
}
