//! Computes the nodes that a DaemonSet's pods can run on, following the rules of the DaemonSet controller, the
//! scheduler and the taint eviction controller. This module performs no I/O.
//!
//! [`NodeEvaluator`] takes a [`DaemonSetTemplate`], its [`Namespace`], a [`Node`] and the [`Pod`]s on that node, and
//! returns a [`NodeState`] with its [`GapCause`]. [`impact`] computes the effect of a change to the template.

mod daemon_set;
mod demand;
pub mod impact;
mod interner;
mod namespace;
mod node;
mod node_state;
mod placement;
mod pod;
mod pod_message;

pub use self::{
    daemon_set::{DaemonSetTemplate, UpdateStrategy},
    demand::{PodDemand, RemainingCapacity, SchedulingFailure},
    interner::Interner,
    namespace::Namespace,
    node::{ARCHITECTURE_LABEL, Node, NodeMessage, OS_LABEL},
    node_state::{GapCause, NodeEvaluation, NodeEvaluator, NodeState},
    placement::Placement,
    pod::{Pod, PodPhase, StartupState},
    pod_message::{PodMessage, Revision, RunningPod},
};
