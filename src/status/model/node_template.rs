//! The node that an empty MachineSet or Karpenter NodePool would create.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    object::{
        Json,
        kinds::Resource,
        selector::{LabelSelector, Labels, Requirement, parse_labels},
    },
    scheduling::{Node, OS_LABEL},
};

const NODE_POOL_LABEL: &str = "karpenter.sh/nodepool";

pub fn list_template_resources() -> [Resource; 2] {
    [("machine.openshift.io/v1beta1", "MachineSet", true), ("karpenter.sh/v1", "NodePool", false)].map(
        |(api_version, kind, is_namespaced)| Resource {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            plural: kind.to_lowercase() + "s",
            is_namespaced,
        },
    )
}

/// Returns `None` if `object` has nodes. `nodes` are all nodes of the cluster.
pub fn build_template_node<'a>(object: &Value, mut nodes: impl Iterator<Item = &'a Node>) -> Option<Node> {
    let name = object.get_name();
    let template = &object["spec"]["template"];
    let labels = if object.get_kind() == "MachineSet" {
        (object["status"]["replicas"].as_u64().unwrap_or_default() == 0).then(|| build_machine_labels(object))?
    } else if nodes.any(|node| node.labels.get(NODE_POOL_LABEL).is_some_and(|pool| pool == name)) {
        return None;
    } else {
        let requirements = Vec::<Requirement>::deserialize(&template["spec"]["requirements"]).unwrap_or_default();
        let mut labels: Labels = requirements.iter().filter_map(Requirement::build_matching_label).collect();
        labels.extend(parse_labels(template.get_metadata("labels")));
        labels.insert(NODE_POOL_LABEL.to_owned(), name.to_owned());
        labels
    };
    let taints = Vec::deserialize(&template["spec"]["taints"]).unwrap_or_default();
    Some(Node::from_template(format!("{}/{name}", object.get_kind()), labels, taints))
}

fn build_machine_labels(machine_set: &Value) -> Labels {
    let template = &machine_set["spec"]["template"];
    // OpenShift writes the architecture into this annotation, for the autoscaler.
    let annotation = machine_set.get_annotation("capacity.cluster-autoscaler.kubernetes.io/labels").unwrap_or_default();
    let mut labels =
        annotation.parse::<LabelSelector>().ok().map_or_default(|selector| selector.build_matching_labels());
    labels.insert("node-role.kubernetes.io/worker".to_owned(), String::new());
    if template.get_label("machine.openshift.io/os-id") == Some("Windows") {
        labels.insert(OS_LABEL.to_owned(), "windows".to_owned());
    }
    labels.extend(parse_labels(template["spec"].get_metadata("labels")));
    labels
}
