//! The `check` rules for the config resource.

use super::{
    compatibility,
    kind::{find_predecessor, read_config_kind},
    schema::{get_schema, get_version, iter_resource_settings},
};
use crate::{
    object::Json,
    package::{
        findings::{FindingId, Findings, REPACKAGE_FIX},
        packaged_sidecar::{BundleContents, PackagedSidecar, PreviousRelease},
    },
    settings::config_kind::CONFIG_VERSION,
    values::ChartSettings,
};

const CRD_KIND: &str = "CustomResourceDefinition";

pub fn check_config_crd(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let bundle = sidecar.bundle;
    let chart_settings = &contents.renderer.chart_settings;
    let Some(config_kind) = &sidecar.flags.apply.config_kind else {
        if !chart_settings.definitions.is_empty() {
            let message = "the sidecar has settings but no --config-kind, so users cannot set them";
            findings.add_finding(FindingId::ConfigCrd, &bundle.csv_file, message, "package with --config-kind");
        }
        return;
    };
    let crd_name = config_kind.format_crd_name();
    let Some((file, crd)) = bundle.find_object(CRD_KIND, &crd_name) else {
        let message = format!("the sidecar has --config-kind {config_kind}, but the bundle has no CRD {crd_name}");
        findings.add_finding(FindingId::ConfigCrd, &bundle.csv_file, message, REPACKAGE_FIX);
        return;
    };
    let version = get_version(crd);
    let mut requirements = vec![
        (crd["spec"]["names"]["kind"] == config_kind.kind, format!("the kind {}", config_kind.kind)),
        (crd["spec"]["scope"] == "Namespaced", "the scope Namespaced".to_owned()),
        (version["served"] == true, format!("the served version {CONFIG_VERSION}")),
        (version["subresources"]["status"].is_object(), "the status subresource".to_owned()),
    ];
    let values_schema = get_schema(crd).get_path(&["properties", "spec", "properties", "values"]);
    for definition in iter_resource_settings(chart_settings) {
        let schema =
            definition.path.to_keys().into_iter().fold(values_schema, |parent, key| &parent["properties"][key]);
        let type_name = definition.value_type.as_str();
        requirements.push((schema["type"] == type_name, format!("the {type_name} spec.values.{}", definition.path)));
    }
    for (_, requirement) in requirements.iter().filter(|(is_met, _)| !is_met) {
        let message = format!("the CRD {crd_name} of the config resource lacks {requirement}");
        findings.add_finding(FindingId::ConfigCrd, file, message, REPACKAGE_FIX);
    }
}

pub fn check_upgrade(
    sidecar: &PackagedSidecar<'_>,
    contents: &BundleContents,
    previous: &PreviousRelease<'_>,
    findings: &mut Findings,
) {
    let predecessor = find_predecessor(previous.bundle, sidecar.bundle.get_csv(), sidecar.deployment);
    let Ok(Some(previous_kind)) = read_config_kind(predecessor) else { return };
    let config_kind = sidecar.flags.apply.config_kind.as_ref();
    if config_kind != Some(&previous_kind) {
        let change =
            config_kind.map_or_else(|| "dropped".to_owned(), |config_kind| format!("renamed to {config_kind}"));
        let message = format!("the config kind {previous_kind} is {change}, so the upgrade discards users' settings");
        let fix = "package with --previous, which keeps the kind";
        findings.add_finding(FindingId::ConfigKind, &sidecar.bundle.csv_file, message, fix);
        return;
    }
    let crd_name = previous_kind.format_crd_name();
    if let Some((file, crd)) = sidecar.bundle.find_object(CRD_KIND, &crd_name)
        && let Some((_, previous_crd)) = previous.bundle.find_object(CRD_KIND, &crd_name)
    {
        for change in compatibility::find_unsafe_changes(get_schema(crd), get_schema(previous_crd)) {
            let message = format!("the CRD {crd_name} {change}, so OLM v1 rejects the upgrade");
            let fix = "package with --previous, which keeps every earlier field, type and choice";
            findings.add_finding(FindingId::ConfigSchema, file, message, fix);
        }
    }
    // `PreviousRelease::from_bundle` has already reported any error in the previous release.
    if let Ok(previous_sidecar) = PackagedSidecar::from_deployment(previous.bundle, predecessor)
        && let Ok(previous_contents) = previous_sidecar.render_contents()
    {
        let previous_settings = &previous_contents.renderer.chart_settings;
        check_setting_changes(&contents.renderer.chart_settings, previous_settings, sidecar.config_map.0, findings);
    }
}

pub(super) fn check_setting_changes(
    current: &ChartSettings,
    previous: &ChartSettings,
    file: &str,
    findings: &mut Findings,
) {
    let describe_location = |is_secret| if is_secret { "the settings Secret" } else { "the config resource" };
    for definition in &current.definitions {
        let path = &definition.path;
        let previous_definition = previous.definitions.iter().find(|candidate| candidate.path == *path);
        if previous_definition.is_some_and(|earlier| earlier.is_secret != definition.is_secret) {
            let message = format!(
                "the setting {path} moves from {} to {}, so the upgrade discards users' values",
                describe_location(!definition.is_secret),
                describe_location(definition.is_secret)
            );
            let fix = "undo the change in the chart, or tell users to copy the value before they upgrade";
            findings.add_finding(FindingId::MovedSetting, file, message, fix);
        }
        if definition.is_required && !previous_definition.is_some_and(|earlier| earlier.is_required) {
            findings
                .notes
                .push(format!("the setting {path} is now required: the upgrade applies nothing until it is set"));
        }
    }
}
