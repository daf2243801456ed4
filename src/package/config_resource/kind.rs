//! Selects and validates the kind of the config resource.

use serde_json::Value;

use crate::{
    error::{ErrorLocation, InputError, reject},
    object::{Json, ObjectId, keys},
    package::{
        builder::BundleBuilder,
        bundle::{Bundle, get_deployments, mounts},
        crds,
        crds::platform,
    },
    settings::config_kind::ConfigKind,
};

const KIND_SUFFIX: &str = "Config";
/// [`ConfigKind`] limits a kind to 59 characters.
const MAX_KIND_STEM_LENGTH: usize = 59 - KIND_SUFFIX.len();
const MAX_DNS_LABEL_LENGTH: usize = 63;
/// The CRD's file name adds 30 characters, and is a ConfigMap key, which has at most 253 characters.
const MAX_CRD_NAME_LENGTH: usize = 223;

/// Returns the `--config-kind` of the sidecar in `deployment`, which is an entry of a CSV's `deployments`.
pub fn read_config_kind(deployment: &Value) -> Result<Option<ConfigKind>, InputError> {
    ConfigKind::from_arguments(&mounts::parse_sidecar_arguments(deployment)?)
}

/// Returns the deployer in `previous` that `deployment` of `csv` replaces. A bundle can have several deployers.
pub fn find_predecessor<'a>(previous: &'a Bundle, csv: &Value, deployment: &Value) -> &'a Value {
    let previous_deployments = get_deployments(previous.get_csv());
    let is_removed_deployer = |candidate: &&Value| {
        mounts::find_sidecar(candidate).is_some()
            && !get_deployments(csv).iter().any(|current| current["name"] == candidate["name"])
    };
    previous_deployments
        .iter()
        .find(|candidate| candidate["name"] == deployment["name"] && mounts::find_sidecar(candidate).is_some())
        .or_else(|| previous_deployments.iter().find(is_removed_deployer))
        .unwrap_or(&Value::Null)
}

/// Adds `--config-kind` to the sidecar's arguments, if the bundle has a config resource.
pub fn set_config_kind(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let options = builder.options;
    let input_kind = read_config_kind(builder.original_deployer)?;
    let previous_kind = match &options.previous_bundle {
        Some(previous) => read_config_kind(find_predecessor(previous, &builder.csv, builder.original_deployer))
            .with_location("--previous")?,
        None => None,
    };
    let config_kind = match options.config_kind.as_ref().or(input_kind.as_ref()).or(previous_kind.as_ref()) {
        Some(config_kind) => config_kind.clone(),
        None if options.is_generated => build_default_kind(&builder.get_package_name())?,
        None => return Ok(()),
    };
    let mut existing_objects: Vec<&Value> = builder.iter_objects().collect();
    let earlier_bundles: [(_, Option<&Bundle>, _); 2] = [
        ("--bundle", Some(&builder.output), input_kind),
        ("--previous", options.previous_bundle.as_ref(), previous_kind),
    ];
    for (flag, bundle, earlier_kind) in earlier_bundles {
        match earlier_kind {
            Some(earlier_kind) if earlier_kind != config_kind => reject!(
                "the config kind is {config_kind}, but {flag} has {earlier_kind}; keep that kind, because the sidecar \
                 would no longer read the settings in your users' resources"
            ),
            Some(_) => {}
            None => existing_objects.extend(bundle.into_iter().flat_map(crds::iter_bundle_crds).map(|(_, crd)| crd)),
        }
    }
    validate_kind(&config_kind, &existing_objects)
        .map_err(|error| InputError(format!("the config kind {config_kind}: {error}; pass another --config-kind")))?;
    builder.arguments.add_flag("config-kind", config_kind);
    Ok(())
}

/// Returns `LogAgentConfig.log-agent.toleration-propagator` for the package `log-agent`.
fn build_default_kind(package_name: &str) -> Result<ConfigKind, InputError> {
    let mut label =
        package_name.to_ascii_lowercase().replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    label.truncate(MAX_DNS_LABEL_LENGTH);
    let label = label.trim_matches('-');
    // A kind must start with a letter.
    let mut stem = if label.starts_with(|first: char| first.is_ascii_digit()) { "Operator" } else { "" }.to_owned();
    for word in label.split('-') {
        let mut characters = word.chars();
        stem.extend(characters.next().map(|first| first.to_ascii_uppercase()));
        stem.extend(characters);
    }
    stem.truncate(MAX_KIND_STEM_LENGTH);
    format!("{stem}{KIND_SUFFIX}.{label}.{}", keys::PROGRAM_NAME)
        .parse()
        .map_err(|_| InputError(format!("cannot derive a config kind from {package_name:?}; pass --config-kind")))
}

fn validate_kind(config_kind: &ConfigKind, existing_objects: &[&Value]) -> Result<(), InputError> {
    let ConfigKind { kind, group } = config_kind;
    let crd_name = config_kind.format_crd_name();
    if [".k8s.io", ".kubernetes.io"].iter().any(|suffix| format!(".{group}").ends_with(suffix)) {
        reject!("the API server reserves the group {group} for APIs that the Kubernetes project approved");
    }
    if platform::has_platform_crds(group) {
        reject!("the group {group} belongs to OpenShift");
    }
    if crd_name.len() > MAX_CRD_NAME_LENGTH {
        reject!("the name of its CRD is longer than {MAX_CRD_NAME_LENGTH} characters");
    }
    for object in existing_objects {
        let id = ObjectId::from_object(object);
        let spec = &object["spec"];
        let defines_kind = spec["group"] == *group && spec["names"]["kind"].as_text().eq_ignore_ascii_case(kind);
        if id.is_crd() && (id.name == crd_name || defines_kind) {
            reject!("it conflicts with the existing CRD {}", id.name);
        }
        if id.is_kind(group, kind) {
            reject!("the manifests contain an object of that kind, {}", id.name);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_package_name_has_a_valid_default_kind() {
        let long_name = "a".repeat(62) + "-b";
        let long_kind = format!("A{}Config.{}", "a".repeat(52), "a".repeat(62));
        for (package_name, expected) in [
            ("log-agent", "LogAgentConfig.log-agent"),
            ("3scale", "Operator3scaleConfig.3scale"),
            ("My.agent--2", "MyAgent2Config.my-agent--2"),
            (&long_name, &long_kind),
        ] {
            let config_kind = build_default_kind(package_name).unwrap();
            assert_eq!(config_kind.to_string(), format!("{expected}.toleration-propagator"));
            validate_kind(&config_kind, &[]).unwrap();
        }
        assert!(build_default_kind("-").is_err());
    }
}
