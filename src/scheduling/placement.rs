//! The nodes that a pod spec selects by `nodeName`, `nodeSelector` and required node affinity.

use serde::Deserialize;

use super::Node;
use crate::object::selector::{Labels, Operator, Requirement, contains_labels, list_missing_labels};

/// The fields of a pod spec that select nodes. Taints are evaluated separately.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    node_name: Option<String>,
    node_selector: Option<Labels>,
    affinity: Option<Affinity>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

#[derive(Debug, Clone, Deserialize)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Option<Vec<NodeSelectorTerm>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Option<Vec<Requirement>>,
    match_fields: Option<Vec<Requirement>>,
}

impl Placement {
    pub fn selects_node(&self, node: &Node) -> bool {
        self.node_name.as_ref().is_none_or(|name| name.is_empty() || *name == node.name)
            && self.node_selector.as_ref().is_none_or(|required| contains_labels(&node.labels, required))
            && self.get_required_terms().is_none_or(|terms| terms.iter().any(|term| term.matches_node(node)))
    }

    /// Lists the requirements that `node` does not meet, in the syntax of a label selector. Of the affinity's terms, uses
    /// the one with the fewest such requirements.
    pub fn list_unmet_requirements(&self, node: &Node) -> Vec<String> {
        let mut requirements =
            self.node_selector.as_ref().map_or_default(|required| list_missing_labels(&node.labels, required));
        if let Some(name) = self.node_name.as_ref().filter(|name| !name.is_empty() && **name != node.name) {
            requirements.push(format!("metadata.name={name}"));
        }
        let terms = self.get_required_terms().unwrap_or_default();
        if !terms.iter().any(|term| term.matches_node(node)) {
            let unmet = terms.iter().map(|term| term.list_unmet_requirements(node)).filter(|unmet| !unmet.is_empty());
            requirements.extend(unmet.min_by_key(Vec::len).unwrap_or_default());
        }
        requirements
    }

    /// Whether the node selector, or an `In` requirement of the affinity, lists `value` for the node label `key`.
    pub fn selects_label_value(&self, key: &str, value: &str) -> bool {
        if self.node_selector.as_ref().and_then(|labels| labels.get(key)).is_some_and(|required| required == value) {
            return true;
        }
        let terms = self.get_required_terms().unwrap_or_default();
        terms.iter().flat_map(|term| term.match_expressions.iter().flatten()).any(|requirement| {
            requirement.key == key && requirement.operator == Operator::In && requirement.matches_value(Some(value))
        })
    }

    /// Returns `None` if there is no required node affinity.
    fn get_required_terms(&self) -> Option<&[NodeSelectorTerm]> {
        let selector = self.affinity.as_ref()?.node_affinity.as_ref()?.required.as_ref()?;
        Some(selector.node_selector_terms.as_deref().unwrap_or_default())
    }
}

impl NodeSelectorTerm {
    fn list_unmet_requirements(&self, node: &Node) -> Vec<String> {
        let expressions =
            self.match_expressions.iter().flatten().filter(|requirement| !requirement.matches(&node.labels));
        let fields =
            self.match_fields.iter().flatten().filter(|requirement| !requirement.matches_value(Some(&node.name)));
        expressions.chain(fields).map(ToString::to_string).collect()
    }

    /// An empty term matches no node. The only field that `matchFields` supports is `metadata.name`.
    fn matches_node(&self, node: &Node) -> bool {
        let expressions = self.match_expressions.as_deref().unwrap_or_default();
        let fields = self.match_fields.as_deref().unwrap_or_default();
        !(expressions.is_empty() && fields.is_empty())
            && expressions.iter().all(|requirement| requirement.matches(&node.labels))
            && fields.iter().all(|requirement| requirement.matches_value(Some(&node.name)))
    }
}
