//! The header of `status --deployment`: a deployer's settings, and its sidecar's recent Warning Events.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1 as core;
use serde_json::json;

use super::{report::StatusReport, source::ObjectSource};
use crate::{
    cluster::{inputs::SubscriptionLookup, watch::ListScope},
    flags::parse_toleration_rules,
    object::{event::Event, keys, kinds::Resource, parse_timestamp},
    settings::{InheritedSettings, config_kind::CONFIG_NAME, config_spec::ConfigSpec, deployer::Deployer},
    text::wrap_paragraph,
};

const MAX_WARNINGS: usize = 5;
const MAX_WARNING_AGE_SECONDS: i64 = 3600;

/// Formats the settings that DaemonSets inherit from `deployer`, and the recent Warning Events of its sidecar.
pub async fn describe_deployer(source: ObjectSource<'_>, deployer: &Deployer, report: &StatusReport) -> String {
    let format_item = |text: &str| wrap_paragraph(text, "  ", "    ");
    let mut text = wrap_paragraph(&format!("Deployer {}/{}", deployer.namespace, deployer.name), "", "  ");
    match source.find_subscription(deployer).await {
        Ok(subscription) => {
            let mut recorded_config = None;
            if matches!(subscription, SubscriptionLookup::Missing | SubscriptionLookup::Unserved) {
                match source.read_recorded_config(deployer, report).await {
                    Ok(config) => recorded_config = config,
                    Err(error) => {
                        let message = format!("settings: unknown; no Subscription was found, and {error}");
                        return text + &format_item(&message);
                    }
                }
            }
            let config_resource = source.read_config_resource(deployer).await;
            let deployer_origin =
                if matches!(config_resource, Ok(None)) { "from the Deployment alone" } else { "from the Deployment" };
            let (origin, config) = match subscription {
                SubscriptionLookup::Found { name, config, .. } => (format!("from Subscription {name}"), Some(*config)),
                SubscriptionLookup::Missing | SubscriptionLookup::Unserved if recorded_config.is_some() => {
                    ("from the record of a deleted Subscription".to_owned(), recorded_config)
                }
                SubscriptionLookup::Missing => (format!("{deployer_origin}; no Subscription was found"), None),
                SubscriptionLookup::Unserved | SubscriptionLookup::WithoutOlm => (deployer_origin.to_owned(), None),
            };
            text += &format_item(&format!("settings: {origin}"));
            let rules = parse_toleration_rules(&deployer.sidecar_arguments);
            let mut settings = InheritedSettings::new(deployer, config, &rules);
            match config_resource {
                Ok(None) => {}
                Ok(Some((config_kind, object))) => {
                    text += &format_item(&format!("config resource: {}/{CONFIG_NAME}", config_kind.format_crd_name()));
                    // A saved file has only the tolerations.
                    let spec = ConfigSpec::new(&json!({"tolerations": object["spec"]["tolerations"]}));
                    settings = settings.with_config_spec(&spec.unwrap_or_default(), BTreeMap::new(), &rules);
                }
                Err(error) => {
                    text +=
                        &format_item(&format!("config resource: unknown, so its tolerations are not listed; {error}"));
                }
            }
            for line in settings.format_summary() {
                text += &format_item(&line);
            }
        }
        Err(error) => text += &format_item(&format!("settings: unknown; {error}")),
    }
    let field_selector = format!("involvedObject.uid={},type=Warning,source={}", deployer.uid, keys::PROGRAM_NAME);
    let scope = ListScope {
        field_selector: Some(field_selector),
        ..ListScope::new(Resource::from_type::<core::Event>(), Some(&deployer.namespace))
    };
    match source.list_objects(scope).await {
        Ok(events) => {
            let now = source.get_capture_time(Some(&deployer.namespace));
            for warning in format_recent_warnings(&Event::parse_list(&events), deployer, now) {
                // A wrapped command could not be pasted.
                text += &match warning.split_once(" run: ") {
                    Some((message, command)) => format!(
                        "{}    {}\n",
                        format_item(&format!("{message} run:")),
                        command.replace(char::is_control, " ")
                    ),
                    None => format_item(&warning),
                };
            }
        }
        Err(error) => text += &format_item(&format!("warnings: unknown; {error}")),
    }
    text
}

/// Formats the distinct recent warnings of the sidecar of `deployer`, newest first.
fn format_recent_warnings(events: &[Event], deployer: &Deployer, now: i64) -> Vec<String> {
    let mut warnings = Vec::new();
    for event in events {
        if event.involved_object.uid == deployer.uid
            && event.event_type == "Warning"
            && event.source.component == keys::PROGRAM_NAME
            && let Some(timestamp) = event.last_timestamp.as_deref().and_then(parse_timestamp)
        {
            warnings.push((now.saturating_sub(timestamp), &event.message));
        }
    }
    warnings.sort_unstable();
    let mut unique_messages = BTreeSet::new();
    warnings
        .retain(|(age_seconds, message)| *age_seconds < MAX_WARNING_AGE_SECONDS && unique_messages.insert(*message));
    warnings
        .into_iter()
        .take(MAX_WARNINGS)
        .map(|(age_seconds, message)| format!("warned {}m ago: {message}", age_seconds.max(0) / 60))
        .collect()
}
