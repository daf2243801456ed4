//! The observed state of this installation, and the [`Phase`] that determines whether the controller may write.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    cluster::{error::ApiError, inputs::SubscriptionLookup},
    object::owner::OwnerReference,
    plan::{
        ownership::ClusterOwner,
        record::{InstallationRecord, RecordedConfig, config::ConfigSource},
    },
    settings::{
        claim::{ProcessOrigin, SidecarIdentity},
        deployer::Deployer,
    },
};

/// The timeout for OLM to propagate a Subscription edit to the Deployment. Propagation usually takes 40 ms.
const OLM_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Phase {
    Reading,
    WatchFailed,
    Superseded(String),
    Active,
}

#[derive(Debug, Default, PartialEq)]
pub enum ReadState<T> {
    #[default]
    Pending,
    /// The read failed with a retryable error.
    TransientFailure,
    /// The read failed with a non-retryable error, such as 403 Forbidden.
    PermanentFailure,
    Loaded(T),
}

impl<T> ReadState<T> {
    pub fn from_error(error: &ApiError) -> Self {
        if error.is_transient() { Self::TransientFailure } else { Self::PermanentFailure }
    }

    /// Records `error`, unless a value is already loaded: the last loaded value remains valid while reads fail.
    pub fn record_failure(&mut self, error: &ApiError) {
        if self.get_value().is_none() {
            *self = Self::from_error(error);
        }
    }

    pub fn get_value(&self) -> Option<&T> {
        if let Self::Loaded(value) = self { Some(value) } else { None }
    }
}

#[derive(Debug, Default)]
pub struct ControllerInputs {
    deployer_watch: ReadState<()>,
    deployer: Option<Deployer>,
    identity: Option<SidecarIdentity>,
    subscription: ReadState<SubscriptionLookup>,
    /// The effective config, from the Subscription or a fallback source. `None` until the first lookup completes.
    config_source: Option<ConfigSource>,
    /// The time at which a Subscription edit takes effect even if OLM has not propagated it to the Deployment.
    propagation_deadline: Option<Instant>,
    /// An owner reference to the ServiceAccount. The loaded value is `None` if OLM did not create the ServiceAccount.
    pub service_account: ReadState<Option<OwnerReference>>,
    pub cluster_owner: ClusterOwner,
    pub record: ReadState<Option<InstallationRecord>>,
}

impl ControllerInputs {
    pub fn new(cluster_owner: Option<String>) -> Self {
        Self { cluster_owner: cluster_owner.map_or(ClusterOwner::None, ClusterOwner::Missing), ..Self::default() }
    }

    /// Returns whether `deployer` exists and has changed, in which case the Subscription must be read again.
    pub fn update_deployer(&mut self, deployer: Option<Deployer>, origin: &ProcessOrigin) -> bool {
        self.deployer_watch = ReadState::Loaded(());
        if self.deployer == deployer {
            return false;
        }
        if let Some(deployer) = &deployer {
            self.identity.get_or_insert_with(|| SidecarIdentity::new(deployer, origin)).update_from_deployer(deployer);
        }
        self.deployer = deployer;
        self.subscription = ReadState::Pending;
        self.deployer.is_some()
    }

    pub fn mark_deployer_watch_failed(&mut self) {
        self.deployer_watch = ReadState::TransientFailure;
    }

    /// Stores `result`. If OLM has not yet propagated a config edit, returns the time to read the Subscription again.
    pub fn update_subscription(&mut self, result: Result<SubscriptionLookup, &ApiError>) -> Option<Instant> {
        if let (Ok(SubscriptionLookup::Found { uid, config, .. }), Some(deployer)) = (&result, &self.deployer) {
            let previous = self.config_source.as_ref().and_then(ConfigSource::get_recorded_config);
            let is_pending = previous.is_some_and(|previous| config.is_pending_in_olm(&previous.config, deployer));
            let deadline = self.propagation_deadline.unwrap_or_else(|| Instant::now() + OLM_PROPAGATION_TIMEOUT);
            self.propagation_deadline = (is_pending && Instant::now() < deadline).then_some(deadline);
            if self.propagation_deadline.is_none() {
                self.config_source = Some(ConfigSource::Subscription(RecordedConfig::new(uid, (**config).clone())));
            }
        } else if result.is_ok() {
            self.propagation_deadline = None;
        }
        let deadline = if result.is_ok() { self.propagation_deadline } else { None };
        self.subscription = result.map_or_else(ReadState::from_error, ReadState::Loaded);
        deadline
    }

    pub fn get_subscription(&self) -> Option<&SubscriptionLookup> {
        self.subscription.get_value()
    }

    fn is_subscription_absent(&self) -> bool {
        matches!(self.get_subscription(), Some(SubscriptionLookup::Missing | SubscriptionLookup::Unserved))
    }

    /// Whether the Subscription is absent and the config is unknown, so that it must be recovered from the record.
    pub fn needs_config_recovery(&self) -> bool {
        self.is_subscription_absent() && !self.config_source.as_ref().is_some_and(ConfigSource::is_known)
    }

    pub fn set_recovered_config(&mut self, source: ConfigSource) {
        self.config_source = Some(source);
    }

    /// Switches the config source from the format 1 annotations to the record, after which the annotations can be
    /// removed. Returns whether the source changed.
    pub fn mark_record_written(&mut self) -> bool {
        let Some(ConfigSource::Annotation(config)) = &self.config_source else { return false };
        self.config_source = Some(ConfigSource::Record(config.clone()));
        true
    }

    pub fn get_config_source(&self) -> &ConfigSource {
        match self.get_subscription() {
            None => &ConfigSource::Unknown,
            Some(SubscriptionLookup::WithoutOlm) => &ConfigSource::Absent,
            Some(_) => self.config_source.as_ref().unwrap_or(&ConfigSource::Unknown),
        }
    }

    /// Returns the config to store in the record. If no config is known, returns the record's existing config, because
    /// a workload's digest may still verify it.
    pub fn get_config_for_record(&self) -> Option<String> {
        let known_config = self
            .config_source
            .as_ref()
            .and_then(ConfigSource::get_recorded_config)
            .map(|config| config.text().to_owned());
        known_config.or_else(|| self.record.get_value()?.as_ref()?.config.clone())
    }

    /// Whether this deployer should have a Subscription and none was found. A stored config proves that the
    /// Subscription API was served previously.
    pub fn is_expected_subscription_missing(&self) -> bool {
        self.get_subscription() == Some(&SubscriptionLookup::Missing)
            || (self.is_subscription_absent() && *self.get_config_source() != ConfigSource::Absent)
    }

    pub fn deployer(&self) -> Option<&Deployer> {
        self.deployer.as_ref()
    }

    pub fn identity(&self) -> Option<&SidecarIdentity> {
        self.identity.as_ref()
    }

    pub fn get_phase(&self) -> Phase {
        match self.deployer_watch {
            ReadState::Pending => return Phase::Reading,
            ReadState::TransientFailure | ReadState::PermanentFailure => return Phase::WatchFailed,
            ReadState::Loaded(()) => {}
        }
        match self
            .identity
            .as_ref()
            .unwrap_or(&SidecarIdentity::default())
            .find_superseded_reason(self.deployer.as_ref())
        {
            Some(reason) => Phase::Superseded(reason),
            None if self.subscription == ReadState::Pending
                || (self.is_subscription_absent() && self.config_source.is_none()) =>
            {
                Phase::Reading
            }
            None => Phase::Active,
        }
    }
}

#[cfg(test)]
mod tests;
