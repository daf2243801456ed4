//! The annotations of a Namespace that restrict where its pods run.

use serde_json::Value;

use crate::{
    object::{Json, selector::LabelSelector},
    targets::whitelist::Whitelist,
};

/// In order of precedence: OpenShift reads its own annotation only if the upstream annotation is absent.
const NODE_SELECTOR_ANNOTATIONS: [&str; 2] =
    ["scheduler.alpha.kubernetes.io/node-selector", "openshift.io/node-selector"];

#[derive(Debug)]
pub struct Namespace {
    pub name: String,
    /// The key of the node selector annotation, and its parsed value.
    pub node_selector: Option<(&'static str, LabelSelector)>,
    pub whitelist: Whitelist,
}

impl Namespace {
    pub fn from_object(object: &Value) -> Self {
        let annotation = NODE_SELECTOR_ANNOTATIONS.into_iter().find_map(|key| Some((key, object.get_annotation(key)?)));
        Self {
            name: object.get_name().to_owned(),
            // The DaemonSet controller ignores an invalid selector. An empty selector matches every node.
            node_selector: annotation.and_then(|(key, text)| Some((key, text.parse().ok()?))),
            whitelist: Whitelist::from_namespace(object),
        }
    }
}
