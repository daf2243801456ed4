//! Selects the owner of a DaemonSet, and the field of that owner, from which the DaemonSet's tolerations come.

use std::rc::Rc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    field::{self, FieldCandidate, TolerationsField},
    inputs::{OwnerChain, OwnerObject},
    naming::select_by_name,
    required_tolerations::RequiredTolerations,
};
use crate::{
    object::{
        Json,
        owner::{Owner, OwnerReference},
        path::FieldPath,
    },
    scheduling::{Node, Placement},
    status::model::DaemonSet,
    targets::managers::is_set_by_source,
    text::format_truncated_list,
    toleration::Toleration,
};

/// A field of the top object of `chain`.
#[derive(Debug, Clone)]
pub struct OwnerSetting {
    pub chain: Rc<OwnerChain>,
    pub field: TolerationsField,
    /// The entries that the DaemonSet's other owners contribute.
    pub foreign_tolerations: Vec<Toleration>,
}

impl OwnerSetting {
    /// `chains` are those of the owners of `daemon_set`. The error lists the candidates, and is empty if there are none.
    pub fn select_for_daemon_set(
        daemon_set: &DaemonSet,
        required: &RequiredTolerations,
        chains: &[&Rc<OwnerChain>],
    ) -> Result<Self, String> {
        let mut settings = Vec::new();
        let mut hint = String::new();
        for chain in chains {
            match select_field(chain.get_top_object(), daemon_set, required) {
                Ok(field) => settings.push(Self { chain: Rc::clone(chain), field, foreign_tolerations: Vec::new() }),
                Err(candidates) if hint.is_empty() => hint = describe_candidate_fields(&candidates),
                Err(_) => {}
            }
        }
        if settings.is_empty() {
            return Err(hint);
        }
        let has_all_owners = chains.len() == daemon_set.owner_references.len();
        let is_only_setting = has_all_owners && settings.len() == 1;
        let (mut selecting, others): (Vec<_>, Vec<_>) = settings
            .into_iter()
            .partition(|setting| is_only_setting || required.nodes.iter().all(|node| setting.selects_node(node)));
        if has_all_owners
            && selecting.len() == 1
            && let Some(setting) = selecting.pop()
        {
            let foreign_lists = others.iter().flat_map(|other| &other.field.toleration_lists);
            return Ok(Self {
                foreign_tolerations: foreign_lists.flat_map(|(_, list)| list.clone()).collect(),
                ..setting
            });
        }
        let names: Vec<String> = selecting.iter().chain(&others).map(Self::describe_field).collect();
        Err(format!(
            "It has several owners, and the setting may be one of {}. With --node, status selects the owner of that node.",
            format_truncated_list(&names, 800)
        ))
    }

    pub fn get_owner(&self) -> &OwnerObject {
        self.chain.get_top_object()
    }

    /// Whether a controller or a deployment tool would revert a patch of the field, or conflict with it.
    pub fn is_managed(&self) -> bool {
        let object = &self.get_owner().object;
        let has_tool =
            self.chain.find_top_owner().is_some_and(|owner| owner.has_source() || owner == Owner::AddonManager);
        !self.chain.ancestors.is_empty()
            || OwnerReference::find_controller(object).is_some()
            || (has_tool && self.field.toleration_lists.iter().any(|(path, _)| is_set_by_source(object, path)))
    }

    pub fn describe_field(&self) -> String {
        let OwnerObject { resource, object, .. } = self.get_owner();
        format!("{} of {} {}", self.field.path, resource.kind, object.get_name())
    }

    /// Evaluates the `nodeSelector` next to the field. An owner without one selects every node.
    fn selects_node(&self, node: &Node) -> bool {
        self.field.toleration_lists.iter().any(|(path, _)| {
            let selector = get_node_selector_path(path).get_value(&self.get_owner().object).clone();
            parse_node_selector(&selector).is_none_or(|placement| placement.selects_node(node))
        })
    }
}

pub fn get_node_selector_path(tolerations_path: &FieldPath) -> FieldPath {
    let parent = tolerations_path.0.split_last().map_or_default(|(_, parent)| parent.to_vec());
    FieldPath(parent).with_keys(&["nodeSelector"])
}

/// Accepts a map of labels, a label selector, or the node selector of a node affinity.
fn parse_node_selector(selector: &Value) -> Option<Placement> {
    let build_affinity =
        |required: &Value| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    let spec = if !selector["nodeSelectorTerms"].is_null() {
        json!({"affinity": build_affinity(selector)})
    } else if !selector["matchExpressions"].as_items().is_empty() {
        let term = json!({"matchExpressions": selector["matchExpressions"]});
        json!({"nodeSelector": selector["matchLabels"], "affinity": build_affinity(&json!({"nodeSelectorTerms": [term]}))})
    } else {
        json!({"nodeSelector": selector.get("matchLabels").unwrap_or(selector)})
    };
    Placement::deserialize(spec).ok()
}

pub fn list_candidates(owner: &OwnerObject) -> Vec<FieldCandidate> {
    owner.crd.as_ref().map_or_default(|crd| field::find_candidates(crd, &owner.resource.api_version))
}

/// The error contains the path of each candidate.
fn select_field(
    owner: &OwnerObject,
    daemon_set: &DaemonSet,
    required: &RequiredTolerations,
) -> Result<TolerationsField, Vec<String>> {
    let candidates = list_candidates(owner);
    let paths: Vec<&str> = candidates.iter().map(|candidate| candidate.path.as_str()).collect();
    let product_name = format!("{} {}", owner.resource.kind, owner.object.get_name());
    let index = if paths.len() == 1 { Some(0) } else { select_by_name(&paths, &daemon_set.id.name, &product_name) };
    match index.and_then(|index| candidates.get(index)?.resolve_field(&owner.object)) {
        Some(field) if controls_tolerations(&field, daemon_set, required) => Ok(field),
        _ => Err(paths.into_iter().map(str::to_owned).collect()),
    }
}

/// Returns whether `field` is the source of the tolerations of `daemon_set`.
fn controls_tolerations(field: &TolerationsField, daemon_set: &DaemonSet, required: &RequiredTolerations) -> bool {
    let can_remove_time_limits = match &field.toleration_lists[..] {
        [(_, tolerations)] => tolerations.is_empty() || required.can_remove_time_limits(tolerations),
        _ => required.time_limited_tolerations.is_empty(),
    };
    can_remove_time_limits
        && field.toleration_lists.iter().any(|(_, tolerations)| daemon_set.has_all_tolerations(tolerations))
}

fn describe_candidate_fields(candidate_fields: &[String]) -> String {
    match candidate_fields {
        [] => String::new(),
        [field] => {
            format!("The owner's field {field} does not appear to apply to this DaemonSet, or cannot be set safely.")
        }
        _ => format!("The owner's setting may be one of {}.", format_truncated_list(candidate_fields, 800)),
    }
}
