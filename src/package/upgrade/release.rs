//! Sets a release's CSV name, version and `spec.replaces`, and checks them against the previous release.

use serde_json::Value;

use crate::{
    error::{ErrorLocation, InputError, reject},
    object::{Json, pod},
    package::{
        builder::BundleBuilder,
        bundle,
        bundle::{Bundle, MANIFESTS_DIRECTORY, POD_SPEC_PATH, mounts},
        findings::{FindingId, Findings},
        packaged_sidecar,
        packaged_sidecar::{PackagedSidecar, PreviousRelease},
    },
};

/// Whether `name` is a DNS subdomain of at most 63 characters. The limit applies because OLM uses the name in labels.
pub fn is_csv_name(name: &str) -> bool {
    let is_label = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part
                .chars()
                .all(|character| character.is_ascii_lowercase() || character.is_ascii_digit() || character == '-')
    };
    name.len() <= 63 && name.split('.').all(is_label)
}

pub fn format_csv_name(package: &str, version: &semver::Version) -> Result<String, InputError> {
    let name = format!("{package}.v{version}").to_ascii_lowercase().replace('+', "-");
    if !is_csv_name(&name) {
        reject!("{name} is not a valid CSV name (at most 63 characters); pass a shorter --name or --version");
    }
    Ok(name)
}

/// Parses `text` as a semantic version. Strips a `v` prefix, which charts often use and OLM rejects.
pub fn parse_version(text: &str) -> Result<semver::Version, InputError> {
    let parsed = semver::Version::parse(text.strip_prefix('v').unwrap_or(text));
    parsed.map_err(|_| InputError(format!("{text:?} is not a version such as 1.2.3")))
}

pub fn set_release_metadata(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let options = builder.options;
    if let Some(version) = &options.version {
        let name = format_csv_name(&builder.get_package_name(), version)?;
        builder.csv.set_path(&["metadata", "name"], name);
        builder.csv.set_path(&["spec", "version"], version.to_string());
    }
    if builder.csv["spec"]["version"] == "0.0.0" {
        builder
            .notes
            .push("OLM installs the version 0.0.0, but its validator treats 0.0.0 as unset; pass --version".to_owned());
    }
    for (key, value) in &options.annotations {
        builder.csv.set_annotation(key, value);
    }
    let Some(previous) = options.previous_bundle.as_ref().map(Bundle::get_csv) else { return Ok(()) };
    // Preserve an existing `spec.replaces`, unless `--version` is set.
    let should_set_replaces = options.version.is_some() || builder.csv["spec"]["replaces"].as_text().is_empty();
    if previous.get_name() == builder.csv.get_name() {
        builder
            .notes
            .push("the previous release has the same version, so OLM will not upgrade; pass --version".to_owned());
    } else if should_set_replaces {
        builder.csv.set_path(&["spec", "replaces"], previous.get_name());
        builder.notes.push(format!("the CSV replaces {}", previous.get_name()));
    }
    Ok(())
}

pub fn check_version(bundle: &Bundle, previous: &Bundle, findings: &mut Findings) {
    let csv = bundle.get_csv();
    let previous_csv = previous.get_csv();
    let is_same = |path: &[&str]| csv.get_path(path).is_string() && csv.get_path(path) == previous_csv.get_path(path);
    let is_changed =
        !bundle.iter_objects().map(|(_, object)| object).eq(previous.iter_objects().map(|(_, object)| object));
    if is_changed && (is_same(&["metadata", "name"]) || is_same(&["spec", "version"])) {
        let message = format!(
            "{MANIFESTS_DIRECTORY} differs from that of {}, under the same version: OLM will not upgrade to it",
            previous_csv.get_name()
        );
        findings.add_finding(FindingId::SameVersion, &bundle.csv_file, message, "package with a higher --version");
    }
    if let (Some(package), Some(previous_package)) = (bundle.get_package_name(), previous.get_package_name())
        && package != previous_package
    {
        let message = format!(
            "the package is {package}, but the previous release's package is {previous_package}: OLM upgrades only within one package"
        );
        findings.add_finding(
            FindingId::OtherPackage,
            bundle::METADATA_PATH,
            message,
            format!("keep the name {previous_package}"),
        );
    }
}

/// OLM v0 deletes the old Deployment when the new Deployment is Available, which is possible with no running pod. If
/// the old Deployment is the only owner of the objects, as in releases without a record, the new sidecar must
/// start before that deletion.
fn is_unsafe_rename(deployer: &Value, previous_deployer: &Value) -> bool {
    let has_record =
        packaged_sidecar::parse_sidecar_flags(previous_deployer).is_ok_and(|flags| flags.apply.record.is_some());
    let has_second_owner = has_record
        && pod::get_service_account(previous_deployer.get_path(&POD_SPEC_PATH)).is_some_and(|name| name != "default");
    deployer["name"] != previous_deployer["name"] && !has_second_owner && is_available_without_pod(&deployer["spec"])
}

/// Whether the Deployment controller reports a Deployment with this `spec` as Available while no pod is ready.
fn is_available_without_pod(spec: &Value) -> bool {
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let get_pod_hundredths = |field: &str| {
        let value = &spec["strategy"]["rollingUpdate"][field];
        let parse_percent = || value.as_text().trim_end_matches('%').parse().unwrap_or(25);
        value.as_u64().map_or_else(|| replicas.saturating_mul(parse_percent()), |count| count.saturating_mul(100))
    };
    let max_unavailable =
        (get_pod_hundredths("maxUnavailable") / 100).max((get_pod_hundredths("maxSurge") == 0).into());
    spec["strategy"]["type"] != "Recreate" && max_unavailable >= replicas
}

pub fn ensure_safe_rename(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    let Some(previous) = &builder.options.previous_bundle else { return Ok(()) };
    if is_unsafe_rename(builder.original_deployer, mounts::find_deployer(previous).with_location("--previous")?) {
        builder.set_recreate_strategy("OLM must not delete the old deployer before the renamed deployer runs");
    }
    Ok(())
}

/// The Deployment and its ServiceAccount own the applied objects. If an upgrade renames both, the garbage collector
/// can delete the objects before the new sidecar starts.
pub fn check_deployer_rename(sidecar: &PackagedSidecar<'_>, previous: &PreviousRelease<'_>, findings: &mut Findings) {
    let name = previous.deployer["name"].as_text();
    let service_account = pod::get_service_account(previous.deployer.get_path(&POD_SPEC_PATH));
    let file = &sidecar.bundle.csv_file;
    if sidecar.deployment["name"] != name
        && service_account.is_none_or(|service_account| service_account != sidecar.get_service_account())
    {
        let message = format!(
            "the upgrade renames both the deployer {name} and its ServiceAccount, which can delete their dependents"
        );
        findings.add_finding(FindingId::RenamedDeployer, file, message, "keep one of the two names in this release");
    }
    if is_unsafe_rename(sidecar.deployment, previous.deployer) {
        let message =
            format!("the renamed deployer is Available with no pod, so OLM can delete {name} and its dependents");
        findings.add_finding(
            FindingId::RenamedDeployer,
            file,
            message,
            "package with --previous, which sets the deployer's strategy to Recreate",
        );
    }
}
