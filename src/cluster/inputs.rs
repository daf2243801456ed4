//! Fetches the deployer's Deployment, Subscription and CSV, and checks whether claims are still active.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use serde_json::Value;

use super::{api::Api, discovery, error::ApiError, watch::ListScope};
use crate::{
    object::{Json, LiveMetadata, kinds::Resource},
    settings::{
        claim,
        claim::{Claim, ClaimSource, SidecarIdentity},
        deployer::Deployer,
        subscription,
        subscription::SubscriptionConfig,
        toleration_source::{ListPresence, TolerationSource},
    },
};

#[derive(Debug, Clone, PartialEq)]
pub enum SubscriptionLookup {
    Found {
        name: String,
        uid: String,
        config: Box<SubscriptionConfig>,
        list_presence: ListPresence,
    },
    Missing,
    /// The Deployment has OLM's owner label, but the cluster does not serve the Subscription kind.
    Unserved,
    WithoutOlm,
}

impl SubscriptionLookup {
    pub fn to_toleration_source(&self, deployer: &Deployer) -> TolerationSource {
        match self {
            Self::Found { name, config, list_presence, .. } => {
                TolerationSource::new(deployer, Some((name, &config.tolerations, *list_presence)))
            }
            Self::Missing | Self::Unserved | Self::WithoutOlm => TolerationSource::new(deployer, None),
        }
    }

    /// Finds the Subscription in `subscriptions` that installed `deployer`.
    pub fn from_subscriptions(subscriptions: &[Value], deployer: &Deployer) -> Result<Self, ApiError> {
        let Some(object) = subscription::find_subscription(subscriptions, deployer) else { return Ok(Self::Missing) };
        let config = Box::new(
            SubscriptionConfig::from_subscription(object).map_err(|error| ApiError::from_rejection(&error.0))?,
        );
        Ok(Self::Found {
            name: object.get_name().to_owned(),
            uid: LiveMetadata::from_object(object).uid,
            config,
            list_presence: ListPresence::from_subscription(object),
        })
    }
}

pub fn get_deployment_resource() -> Resource {
    Resource::from_type::<Deployment>()
}

pub fn parse_deployer(deployment: &Value) -> Result<Deployer, ApiError> {
    Deployer::from_deployment(deployment).map_err(|error| ApiError::from_rejection(&error.0))
}

pub async fn fetch_deployer(api: &Api, namespace: &str, name: &str) -> Result<Option<Deployer>, ApiError> {
    let resource = get_deployment_resource();
    api.to_object_api(&resource, &resource.build_id(namespace, name))
        .get_object()
        .await?
        .as_ref()
        .map(parse_deployer)
        .transpose()
}

pub async fn fetch_subscription(api: &Api, deployer: &Deployer) -> Result<SubscriptionLookup, ApiError> {
    if deployer.csv.is_none() {
        return Ok(SubscriptionLookup::WithoutOlm);
    }
    let resource = subscription::get_resource();
    let subscriptions = match api.list_objects(&ListScope::new(resource.clone(), Some(&deployer.namespace))).await {
        Ok(subscriptions) => subscriptions,
        Err(error) if error.is_not_found() => return Ok(SubscriptionLookup::Unserved),
        // The API server authorizes a request before routing it, so an unserved kind also returns 403 Forbidden.
        Err(error) if error.is_forbidden() => {
            let is_served = discovery::list_resources(api, &resource.api_version).await?.contains(&resource);
            return if is_served { Err(error) } else { Ok(SubscriptionLookup::Unserved) };
        }
        Err(error) => return Err(error),
    };
    SubscriptionLookup::from_subscriptions(&subscriptions, deployer)
}

/// Returns the resource and name of the Deployment or Pod whose existence keeps another sidecar's `claim` active.
pub fn resolve_claim_source<'a>(identity: &SidecarIdentity, claim: &'a Claim) -> Option<(Resource, &'a str)> {
    Some(match identity.get_claim_source(claim)? {
        ClaimSource::Deployment(name) => (get_deployment_resource(), name),
        ClaimSource::Pod(name) => (Resource::from_type::<Pod>(), name),
    })
}

/// Whether `claim` has expired because its Deployment or Pod no longer exists, for example after a rollback.
pub async fn is_claim_expired(api: &Api, identity: &SidecarIdentity, claim: &Claim) -> Result<bool, ApiError> {
    let Some((resource, name)) = resolve_claim_source(identity, claim) else { return Ok(false) };
    let object = api.to_object_api(&resource, &resource.build_id(&claim.namespace, name)).get_object().await?;
    Ok(!object.is_some_and(|source| claim::is_claim_active(&source, claim)))
}

pub async fn is_superseded(api: &Api, identity: &SidecarIdentity) -> Result<bool, ApiError> {
    Ok(identity
        .find_superseded_reason(fetch_deployer(api, &identity.claim.namespace, &identity.claim.name).await?.as_ref())
        .is_some())
}

/// Whether the CSV `name` exists in `namespace` and is not being deleted.
pub async fn has_csv(api: &Api, namespace: &str, name: &str) -> Result<bool, ApiError> {
    let resource = subscription::get_csv_resource();
    let object = api.to_object_api(&resource, &resource.build_id(namespace, name)).get_object().await?;
    Ok(object.is_some_and(|csv| !LiveMetadata::from_object(&csv).is_deleting()))
}
