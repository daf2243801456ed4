//! Decodes each listed object into the subset of fields that `status` reads.

mod daemon_set;
pub mod node_template;

use std::rc::Rc;

use serde::Deserialize;

pub use self::daemon_set::{DaemonSet, POD_TOLERATIONS_PATH};
use crate::{
    object::kinds::Resource,
    scheduling::{Interner, Namespace, Node, Pod, PodMessage, Revision},
};

#[derive(Debug)]
pub enum ListItem {
    DaemonSet(Rc<DaemonSet>),
    Node(Rc<Node>),
    Namespace(Rc<Namespace>),
    Pod(Pod),
    Revision(Revision),
    CsiNode { name: String, drivers: Vec<String> },
}

#[derive(Deserialize)]
struct CsiNode {
    metadata: NamedItem,
    spec: Option<CsiNodeSpec>,
}

#[derive(Deserialize)]
struct CsiNodeSpec {
    drivers: Option<Vec<NamedItem>>,
}

#[derive(Deserialize)]
struct NamedItem {
    name: String,
}

impl ListItem {
    /// Returns `None` for an object that does not affect the report, such as a Deployment's pod.
    pub fn parse(resource: &Resource, json: &str, interner: &mut Interner) -> serde_json::Result<Option<Self>> {
        Ok(match resource.kind.as_str() {
            "Pod" => serde_json::from_str::<PodMessage>(json)?.into_pod(interner).map(Self::Pod),
            "ControllerRevision" => Revision::parse(json)?.map(Self::Revision),
            "Node" => Some(Self::Node(Rc::new(serde_json::from_str(json)?))),
            "Namespace" => Some(Self::Namespace(Rc::new(Namespace::from_object(&serde_json::from_str(json)?)))),
            "DaemonSet" => {
                Some(Self::DaemonSet(Rc::new(DaemonSet::from_object(resource, serde_json::from_str(json)?)?)))
            }
            _ => {
                let CsiNode { metadata, spec } = serde_json::from_str(json)?;
                let drivers = spec.and_then(|spec| spec.drivers).into_iter().flatten().map(|driver| driver.name);
                Some(Self::CsiNode { name: metadata.name, drivers: drivers.collect() })
            }
        })
    }

    pub fn as_daemon_set(&self) -> Option<&Rc<DaemonSet>> {
        if let Self::DaemonSet(daemon_set) = self { Some(daemon_set) } else { None }
    }

    pub fn as_node(&self) -> Option<&Node> {
        if let Self::Node(node) = self { Some(node) } else { None }
    }

    /// Returns whether the update from `previous` to `self` can be skipped. Most such updates are node heartbeats.
    pub fn is_equivalent_to(&self, previous: &Self) -> bool {
        match (self, previous) {
            (Self::Node(current), Self::Node(previous)) => current == previous,
            (Self::Pod(current), Self::Pod(previous)) => current == previous,
            _ => false,
        }
    }
}
