use tokio::time::advance;

use super::*;
use crate::{controller::fixtures::build_deployer, settings::subscription::SubscriptionConfig};

fn update_deployer(inputs: &mut ControllerInputs, deployer: Option<Deployer>) -> bool {
    inputs.update_deployer(deployer, &ProcessOrigin::default())
}

fn build_reading_inputs() -> ControllerInputs {
    let mut inputs = ControllerInputs::new(None);
    update_deployer(&mut inputs, Some(build_deployer()));
    inputs
}

fn build_subscription(config: SubscriptionConfig) -> SubscriptionLookup {
    SubscriptionLookup::Found {
        name: "operator".to_owned(),
        uid: "uid".to_owned(),
        config: Box::new(config),
        list_presence: crate::settings::toleration_source::ListPresence::Present,
    }
}

fn build_active_inputs() -> ControllerInputs {
    let mut inputs = build_reading_inputs();
    inputs.update_subscription(Ok(build_subscription(SubscriptionConfig::default())));
    inputs
}

#[test]
fn phase_is_reading_until_the_deployment_and_the_subscription_are_read() {
    assert_eq!(ControllerInputs::new(None).get_phase(), Phase::Reading);
    assert_eq!(build_reading_inputs().get_phase(), Phase::Reading);
    assert_eq!(build_active_inputs().get_phase(), Phase::Active);
}

#[test]
fn only_a_changed_deployment_returns_the_phase_to_reading() {
    let mut inputs = build_active_inputs();
    assert!(!update_deployer(&mut inputs, Some(build_deployer())));
    assert_eq!(inputs.get_phase(), Phase::Active);
    assert!(update_deployer(&mut inputs, Some(Deployer { generation: 2, ..build_deployer() })));
    assert_eq!(inputs.get_phase(), Phase::Reading);
}

#[test]
fn unreadable_subscription_enters_the_active_phase_with_an_unknown_config() {
    let mut inputs = build_active_inputs();
    inputs.update_subscription(Err(&ApiError::Unreachable("connection refused".to_owned())));
    assert_eq!(inputs.get_phase(), Phase::Active);
    assert_eq!(*inputs.get_config_source(), ConfigSource::Unknown);
}

#[test]
fn missing_subscription_keeps_the_reading_phase_until_config_recovery_ends() {
    let mut inputs = build_reading_inputs();
    inputs.update_subscription(Ok(SubscriptionLookup::Missing));
    assert!(inputs.needs_config_recovery());
    assert_eq!(inputs.get_phase(), Phase::Reading);
    inputs.set_recovered_config(ConfigSource::Unknown);
    assert_eq!(inputs.get_phase(), Phase::Active);
}

#[test]
fn watch_failure_lasts_until_the_deployment_is_listed_again() {
    let mut inputs = build_active_inputs();
    inputs.mark_deployer_watch_failed();
    assert_eq!(inputs.get_phase(), Phase::WatchFailed);
    update_deployer(&mut inputs, Some(build_deployer()));
    assert_eq!(inputs.get_phase(), Phase::Active);
}

#[test]
fn deleted_or_replaced_deployment_supersedes_the_sidecar() {
    let deleting = Deployer { is_deleting: true, ..build_deployer() };
    let recreated = Deployer { uid: "other-uid".to_owned(), ..build_deployer() };
    for deployer in [None, Some(deleting), Some(recreated)] {
        let mut inputs = build_active_inputs();
        update_deployer(&mut inputs, deployer.clone());
        assert!(matches!(inputs.get_phase(), Phase::Superseded(_)), "{deployer:?}");
    }
}

#[test]
fn rollback_ends_the_superseded_phase() {
    let mut inputs = build_active_inputs();
    update_deployer(&mut inputs, Some(Deployer { csv: Some("operator.v2".to_owned()), ..build_deployer() }));
    assert!(matches!(inputs.get_phase(), Phase::Superseded(_)));
    update_deployer(&mut inputs, Some(build_deployer()));
    assert_eq!(inputs.get_phase(), Phase::Reading);
}

#[tokio::test(start_paused = true)]
async fn subscription_edit_waits_for_olm_until_the_timeout() {
    let mut inputs = build_active_inputs();
    let previous_config = inputs.get_config_for_record();
    let entry = serde_json::json!({"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "value"}}});
    let edited = build_subscription(SubscriptionConfig { env: vec![entry], ..SubscriptionConfig::default() });
    assert_eq!(inputs.update_subscription(Ok(edited.clone())), Some(Instant::now() + OLM_PROPAGATION_TIMEOUT));
    assert_eq!(inputs.get_config_for_record(), previous_config);
    advance(OLM_PROPAGATION_TIMEOUT).await;
    assert_eq!(inputs.update_subscription(Ok(edited)), None);
    assert_ne!(inputs.get_config_for_record(), previous_config);
}
