//! The static checks of Red Hat's operator certification: the checks in operator-pipelines and in preflight,
//! including the OLM validators that preflight runs.

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::Value;

use crate::{
    object::{Json, pod, rbac},
    package::{
        bundle,
        bundle::{
            Bundle, LABEL_PREFIX, MANIFESTS_DIRECTORY, METADATA_PATH, OPENSHIFT_VERSIONS_ANNOTATION, POD_SPEC_PATH,
        },
        findings::{FindingId, Findings},
        upgrade::release,
    },
};

pub const FEATURE_PREFIX: &str = "features.operators.openshift.io/";
pub const REQUIRED_FEATURES: [&str; 7] = [
    "disconnected",
    "fips-compliant",
    "proxy-aware",
    "tls-profiles",
    "token-auth-aws",
    "token-auth-azure",
    "token-auth-gcp",
];
const OPTIONAL_FEATURES: [&str; 3] = ["cnf", "cni", "csi"];

const CAPABILITY_LEVELS: &str = "Basic Install, Seamless Upgrades, Full Lifecycle, Deep Insights, Auto Pilot";
const VALID_CATEGORIES: &str = "AI/Machine Learning, Application Runtime, Big Data, Cloud Provider, Database, Developer Tools, \
    Integration & Delivery, Logging & Tracing, Modernization & Migration, Monitoring, Networking, Observability, \
    OpenShift Optional, Security, Storage, Streaming & Messaging";
const ICON_MEDIA_TYPES: &str = "image/gif, image/jpeg, image/png, image/svg+xml";
const PROTECTED_SCCS: &str =
    "anyuid, hostaccess, hostmount-anyuid, hostnetwork, node-exporter, nonroot, privileged, restricted";
const REMOVED_APIS: &str =
    "apiextensions.k8s.io/v1beta1, policy/v1beta1, rbac.authorization.k8s.io/v1beta1, scheduling.k8s.io/v1beta1";

fn contains_item(list: &str, text: &str) -> bool {
    list.split(", ").any(|item| item == text)
}

pub fn check_features(bundle: &Bundle, findings: &mut Findings) {
    for feature in REQUIRED_FEATURES.iter().chain(&OPTIONAL_FEATURES) {
        let key = format!("{FEATURE_PREFIX}{feature}");
        let message = match &bundle.get_csv().get_metadata("annotations")[&key] {
            value if value == "true" || value == "false" => continue,
            Value::Null if OPTIONAL_FEATURES.contains(feature) => continue,
            Value::Null => format!("the required annotation {key} is missing"),
            value => format!("the annotation {key} is {value}"),
        };
        findings.add_finding(
            FindingId::FeatureAnnotation,
            &bundle.csv_file,
            message,
            "set it to \"true\" or \"false\", in quotes",
        );
    }
}

/// Whether `text` is an OpenShift version range, such as `v4.17`, `=v4.17` or `v4.17-v4.20`.
pub fn is_openshift_range(text: &str) -> bool {
    let is_version = |version: &str| {
        let parts: Vec<&str> = version.trim().trim_start_matches('v').split('.').collect();
        parts.len() <= 3 && parts.iter().all(|part| part.parse::<u32>().is_ok())
    };
    match text.strip_prefix('=') {
        Some(version) => is_version(version),
        None => text.splitn(2, '-').all(is_version),
    }
}

pub fn check_metadata(bundle: &Bundle, findings: &mut Findings) {
    let annotations = &bundle.metadata["annotations"];
    let mut require_annotation = |key: &str, is_valid: &dyn Fn(&str) -> bool, example: &str| {
        let value = annotations[key].as_text();
        if value.is_empty() || !is_valid(value) {
            let problem = if value.is_empty() { "missing".to_owned() } else { format!("{value:?}") };
            let message = format!("the required annotation {key} is {problem}");
            findings.add_finding(FindingId::BundleAnnotation, METADATA_PATH, message, format!("set it to {example}"));
        }
    };
    require_annotation(OPENSHIFT_VERSIONS_ANNOTATION, &is_openshift_range, "the supported range, such as v4.18-v4.22");
    require_annotation(&format!("{LABEL_PREFIX}package.v1"), &|_| true, "the operator's name");
    require_annotation(&format!("{LABEL_PREFIX}channels.v1"), &|_| true, "the bundle's channels, such as stable");
    for (key, expected) in [("mediatype", "registry+v1"), ("manifests", MANIFESTS_DIRECTORY), ("metadata", "metadata/")]
    {
        require_annotation(
            &format!("{LABEL_PREFIX}{key}.v1"),
            &|value| value.trim_end_matches('/') == expected.trim_end_matches('/'),
            expected,
        );
    }
}

pub fn check_names(bundle: &Bundle, findings: &mut Findings) {
    let csv = bundle.get_csv();
    let file = &bundle.csv_file;
    let replaces = csv["spec"]["replaces"].as_str().filter(|name| !name.is_empty());
    for name in replaces.into_iter().chain([csv.get_name()]).filter(|name| !release::is_csv_name(name)) {
        let fix = "use at most 63 lower-case letters, digits, '-' and '.'";
        findings.add_finding(FindingId::CsvName, file, format!("{name:?} is not a valid CSV name"), fix);
    }
    if let Some(package) = bundle.get_package_name()
        && csv.get_name().split_once('.').is_none_or(|(prefix, _)| prefix != package)
    {
        // Only a note: the rule applies to a package's first release, which cannot be identified from the bundle.
        findings.notes.push(format!(
            "the CSV {} is not named after the package {package}, which certification rejects in a first release",
            csv.get_name()
        ));
    }
    if replaces == Some(csv.get_name()) {
        findings.add_finding(
            FindingId::CsvName,
            file,
            "the CSV replaces itself",
            "set spec.replaces to the CSV name of the previous release",
        );
    }
    if !["yaml", "yml"].iter().any(|extension| file.ends_with(&format!(".clusterserviceversion.{extension}"))) {
        findings.add_finding(
            FindingId::CsvName,
            file,
            "certification would not find the CSV",
            "rename the file to end in .clusterserviceversion.yaml",
        );
    }
}

pub fn check_fields(bundle: &Bundle, findings: &mut Findings) {
    let csv = bundle.get_csv();
    let spec = &csv["spec"];
    let has_field = |item: &Value, field: &str| !item[field].as_text().trim().is_empty();
    let is_semver = |value: &Value| semver::Version::parse(value.as_text()).is_ok();
    let all_items = |field: &str, predicate: &dyn Fn(&Value) -> bool| spec[field].as_items().iter().all(predicate);
    let iter_supported_modes = || spec["installModes"].as_items().iter().filter(|mode| mode["supported"] == true);
    let has_conversion_webhook =
        !all_items("webhookdefinitions", &|webhook| webhook["conversionCRDs"].as_items().is_empty());
    let categories = csv.get_annotation("categories").into_iter().flat_map(|list| list.split(','));
    for (is_valid, field, expected) in [
        (has_field(spec, "displayName"), "spec.displayName", "a human-readable name".to_owned()),
        (has_field(&spec["install"], "strategy"), "spec.install.strategy", "deployment".to_owned()),
        (has_field(&spec["provider"], "name"), "spec.provider.name", "the vendor's name".to_owned()),
        (is_semver(&spec["version"]) && spec["version"] != "0.0.0", "spec.version", "a version above 0.0.0".to_owned()),
        (
            !has_field(spec, "minKubeVersion") || is_semver(&spec["minKubeVersion"]),
            "spec.minKubeVersion",
            "a version such as 1.30.0".to_owned(),
        ),
        (
            iter_supported_modes().next().is_some(),
            "spec.installModes",
            "a list with at least one supported mode".to_owned(),
        ),
        (
            !has_conversion_webhook || iter_supported_modes().all(|mode| mode["type"] == "AllNamespaces"),
            "spec.installModes",
            "AllNamespaces only, which the CSV's conversion webhook requires".to_owned(),
        ),
        (
            all_items("maintainers", &|maintainer| {
                has_field(maintainer, "name") && maintainer["email"].as_text().contains('@')
            }),
            "spec.maintainers",
            "entries that each have a name and an email address".to_owned(),
        ),
        (
            all_items("links", &|link| {
                has_field(link, "name")
                    && (link["url"].as_text().contains(':') || link["url"].as_text().starts_with('/'))
            }),
            "spec.links",
            "entries that each have a name and an absolute URL".to_owned(),
        ),
        (
            spec["icon"].as_items().len() <= 1
                && all_items("icon", &|icon| {
                    has_field(icon, "base64data") && contains_item(ICON_MEDIA_TYPES, icon["mediatype"].as_text())
                }),
            "spec.icon",
            format!("one entry, with base64data and a mediatype among {ICON_MEDIA_TYPES}"),
        ),
        (
            csv.get_annotation("capabilities").is_none_or(|level| contains_item(CAPABILITY_LEVELS, level)),
            "the annotation capabilities",
            format!("one of {CAPABILITY_LEVELS}"),
        ),
        (
            categories.into_iter().all(|category| contains_item(VALID_CATEGORIES, category.trim())),
            "the annotation categories",
            format!("a comma-separated subset of {VALID_CATEGORIES}"),
        ),
        (
            has_valid_examples(csv),
            "the annotation alm-examples",
            "a JSON list of objects of kinds that the CSV owns".to_owned(),
        ),
    ] {
        if !is_valid {
            findings.add_finding(
                FindingId::CsvField,
                &bundle.csv_file,
                format!("OLM's validator rejects {field}"),
                format!("set it to {expected}"),
            );
        }
    }
}

fn has_valid_examples(csv: &Value) -> bool {
    let Some(text) = csv.get_annotation("alm-examples").filter(|text| !text.is_empty()) else { return true };
    let owned_entries = ["customresourcedefinitions", "apiservicedefinitions"]
        .iter()
        .flat_map(|list| csv["spec"][list]["owned"].as_items());
    let is_owned = |example: &Value| {
        owned_entries.clone().any(|entry| {
            let group = entry["group"].as_str().or(entry["name"].as_text().split_once('.').map(|(_, group)| group));
            entry["kind"] == example.get_kind()
                && example.get_api_version() == format!("{}/{}", group.unwrap_or_default(), entry["version"].as_text())
        })
    };
    serde_json::from_str::<Vec<Value>>(text).is_ok_and(|examples| examples.iter().all(is_owned))
}

pub fn check_objects(bundle: &Bundle, findings: &mut Findings) {
    let service_accounts: Vec<&str> = bundle::get_deployments(bundle.get_csv())
        .iter()
        .filter_map(|entry| pod::get_service_account(entry.get_path(&POD_SPEC_PATH)))
        .collect();
    for file in bundle.iter_non_manifest_files().filter(|file| !file.contains("/.")) {
        findings.add_finding(
            FindingId::BundleObject,
            file,
            "OLM's validator rejects a file that is not a Kubernetes object",
            "move the file out of the bundle",
        );
    }
    for (file, object) in bundle.iter_objects() {
        let spec = &object["spec"];
        let (problem, fix) = match object.get_kind() {
            "NetworkPolicy" => {
                let fix = "move the NetworkPolicy to the sidecar's manifests, and run package again";
                findings.add_finding(
                    FindingId::NetworkPolicy,
                    file,
                    "certification rejects a bundle that contains a NetworkPolicy",
                    fix,
                );
                continue;
            }
            _ if contains_item(REMOVED_APIS, object.get_api_version()) => {
                ("its apiVersion is no longer served", "use v1")
            }
            "ServiceAccount" if service_accounts.contains(&object.get_name()) => {
                ("a Deployment in the CSV uses this ServiceAccount", "remove the ServiceAccount: OLM creates it")
            }
            "PriorityClass" if object["globalDefault"] == true => ("globalDefault is true", "remove globalDefault"),
            "PodDisruptionBudget"
                if spec["maxUnavailable"] == 0 || spec["maxUnavailable"] == "0%" || spec["minAvailable"] == "100%" =>
            {
                ("it allows no eviction, which blocks node drains", "allow one pod to be unavailable")
            }
            _ if rbac::parse_rules(object).any(|rule| can_modify_default_scc(&rule)) => {
                ("a rule allows modifying one of OpenShift's default SCCs", "grant only the verb use")
            }
            _ => continue,
        };
        findings.add_finding(
            FindingId::BundleObject,
            file,
            format!("OLM's validator rejects {} {}: {problem}", object.get_kind(), object.get_name()),
            fix,
        );
    }
}

fn can_modify_default_scc(rule: &PolicyRule) -> bool {
    let contains_any = |list, candidates: &str| rbac::iter_strings(list).any(|item| contains_item(candidates, item));
    contains_any(rule.resources.as_ref(), "securitycontextconstraints")
        && contains_any(Some(&rule.verbs), "*, delete, update, patch")
        && contains_any(rule.resource_names.as_ref(), PROTECTED_SCCS)
}
