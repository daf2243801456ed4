//! A DaemonSet's pod. A large cluster has tens of thousands, so values that pods have in common are shared.

use std::rc::Rc;

use crate::toleration::Toleration;

#[derive(Debug, Clone, PartialEq)]
pub struct Pod {
    pub name: Box<str>,
    /// The UID of the owning DaemonSet.
    pub owner_uid: Rc<str>,
    /// `spec.nodeName` or, for an unscheduled pod, the node name in the pod's node affinity.
    pub node_name: Rc<str>,
    pub revision_hash: Option<Rc<str>>,
    pub template_generation: Option<Rc<str>>,
    pub tolerations: Rc<[Toleration]>,
    pub phase: PodPhase,
}

/// The readiness of a pod. Each string is a human-readable reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PodPhase {
    Ready,
    NotReady(Rc<str>),
    Unscheduled(Rc<str>),
    Terminated(Rc<str>),
}

/// How far the startup of a pod has progressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartupState {
    /// The scheduler has rejected the pod's node.
    Unschedulable,
    /// No container has started, for example because its image cannot be pulled.
    Waiting,
    /// A container that is not ready has exited with an error.
    Crashed,
    Running,
}

impl Pod {
    pub fn is_active_on_node(&self) -> bool {
        matches!(self.phase, PodPhase::Ready | PodPhase::NotReady(_))
    }
}
