//! Reads the deployer and its Subscription from files, for rendering without a cluster.

use std::path::Path;

use serde_json::Value;

use super::{deployer::Deployer, subscription::SubscriptionConfig};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest,
    manifest::files,
    object::Json,
    toleration::Toleration,
};

/// Appends `extra_tolerations` to the Subscription's tolerations. The deployer's namespace is `namespace` if set,
/// otherwise the namespace of the Deployment, otherwise the namespace of the Subscription.
pub fn read_settings(
    deployer_path: Option<&Path>,
    subscription_path: Option<&Path>,
    extra_tolerations: &[Toleration],
    namespace: Option<&str>,
) -> Result<(Deployer, SubscriptionConfig), InputError> {
    let mut deployer = Deployer::default();
    if let Some(path) = deployer_path {
        deployer = Deployer::from_deployment(&read_single_object(path, "Deployment")?).with_location(path.display())?;
    }
    let mut config = SubscriptionConfig::default();
    if let Some(path) = subscription_path {
        let subscription = read_single_object(path, "Subscription")?;
        config = SubscriptionConfig::from_subscription(&subscription).with_location(path.display())?;
        if deployer.namespace.is_empty() {
            subscription.get_namespace().unwrap_or_default().clone_into(&mut deployer.namespace);
        }
    }
    config.tolerations.extend_from_slice(extra_tolerations);
    if let Some(namespace) = namespace {
        namespace.clone_into(&mut deployer.namespace);
    }
    Ok((deployer, config))
}

/// Returns the only object of `kind` in `path`. Other kinds, such as an OperatorGroup, are ignored.
fn read_single_object(path: &Path, kind: &str) -> Result<Value, InputError> {
    let objects = manifest::parse_objects(&[files::read_file(path)?])?;
    let mut candidates = objects.into_iter().map(|(_, object)| object).filter(|object| object.get_kind() == kind);
    match (candidates.next(), candidates.next()) {
        (Some(object), None) => Ok(object),
        (None, _) => reject!("{}: the file contains no {kind}", path.display()),
        _ => reject!("{}: the file contains more than one {kind}", path.display()),
    }
}
