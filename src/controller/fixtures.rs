//! Shared fixtures for the unit tests of the controller's state machines.

use std::{rc::Rc, sync::Arc};

use serde_json::Value;

use super::{config::RunMode, context::ControllerContext, reporter::Reporter};
use crate::{
    cluster::{error::Failure, raw_object::RawObject},
    plan::ownership::Ownership,
    settings::{
        claim::{Claim, ProcessOrigin, SidecarIdentity},
        deployer::Deployer,
    },
};

pub const NAMESPACE: &str = "operators";

pub fn build_deployer() -> Deployer {
    Deployer {
        namespace: NAMESPACE.to_owned(),
        name: "operator".to_owned(),
        uid: "deployer-uid".to_owned(),
        created_at: "2026-01-01T00:00:00Z".to_owned(),
        ..Deployer::default()
    }
}

pub fn build_identity() -> SidecarIdentity {
    SidecarIdentity::new(&build_deployer(), &ProcessOrigin::default())
}

pub fn build_ownership() -> Ownership {
    Ownership { identity: build_identity(), ..Ownership::default() }
}

/// Builds the claim of a newer Deployment of the same installation.
pub fn build_newer_claim() -> Claim {
    Claim { uid: "successor-uid".to_owned(), created_at: "2026-02-01T00:00:00Z".to_owned(), ..build_identity().claim }
}

/// Builds the context of a sidecar that has read its inputs.
pub fn build_context() -> ControllerContext {
    let mode = RunMode::Sidecar { watch_timeout_seconds: 60 };
    let mut context = ControllerContext::new(mode, Vec::new(), Reporter::new(mode, Arc::default(), None));
    context.ownership = Some(Rc::new(build_ownership()));
    context
}

pub fn build_rejection() -> Failure {
    Failure { message: "denied by a webhook".to_owned(), is_rejected: true }
}

pub fn to_raw_object(object: &Value) -> RawObject {
    serde_json::from_str(&object.to_string()).unwrap()
}
