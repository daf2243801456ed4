//! Checks that OLM's update graph has an edge from the previous release to this release.

use std::cmp::Ordering;

use semver::{Prerelease, Version};
use serde_json::Value;

use crate::{
    object::Json,
    package::{
        bundle::{Bundle, METADATA_PATH},
        findings::{FindingId, Findings},
    },
};

pub fn check_update_graph(bundle: &Bundle, previous: &Bundle, findings: &mut Findings) {
    let csv = bundle.get_csv();
    let previous_csv = previous.get_csv();
    let file = &bundle.csv_file;
    let name = previous_csv.get_name();
    let channels = bundle.list_channels();
    let (shared_channels, removed_channels): (Vec<_>, Vec<_>) =
        previous.list_channels().into_iter().partition(|channel| channels.contains(channel));
    if !removed_channels.is_empty() {
        let removed_channels = removed_channels.join(",");
        let message = format!(
            "{name} is in {removed_channels}, and this release is not: subscribers of those channels receive no upgrade"
        );
        // Only a note if a channel is shared: vendors often have a channel per minor version and a long-lived channel.
        if shared_channels.is_empty() {
            let fix = format!(
                "add {removed_channels} to --channel, or to the channels of --bundle; if this is intended, pass --ignore {}",
                FindingId::Channel
            );
            findings.add_finding(FindingId::Channel, METADATA_PATH, message, fix);
        } else {
            findings.notes.push(message);
        }
    }
    let version = parse_csv_version(csv);
    let previous_version = parse_csv_version(previous_csv);
    // `release::check_version` reports an unchanged version and a different package name.
    let is_same = csv.get_name() == name || (version.is_some() && version == previous_version);
    if let (Some(version), Some(previous_version)) = (&version, &previous_version)
        && version.cmp_precedence(previous_version).is_lt()
    {
        let message =
            format!("the version {version} is lower than {previous_version}, the version of the previous release");
        findings.add_finding(FindingId::Downgrade, file, message, "package with a higher --version");
    } else if !is_same && bundle.get_package_name() == previous.get_package_name() && !has_edge(csv, previous_csv) {
        let message =
            format!("no replaces, skips or olm.skipRange of the CSV covers {name}: OLM will not upgrade from it");
        let fix = format!(
            "package with --previous and --version; if a semver-mode or file-based catalog defines the edge, pass --ignore {}",
            FindingId::UpgradeEdge
        );
        findings.add_finding(FindingId::UpgradeEdge, file, message, fix);
    }
}

pub fn parse_csv_version(csv: &Value) -> Option<Version> {
    csv["spec"]["version"].as_text().parse().ok()
}

fn has_edge(csv: &Value, previous_csv: &Value) -> bool {
    let spec = &csv["spec"];
    spec["skips"].as_items().iter().chain([&spec["replaces"]]).any(|name| name == previous_csv.get_name())
        || csv
            .get_annotation("olm.skipRange")
            .zip(parse_csv_version(previous_csv))
            .is_some_and(|(range, previous_version)| contains_version(range, &previous_version))
}

/// Describes each of the CSV's `replaces`, `skips` and `olm.skipRange` that lets an upgrade skip `required`.
/// A CSV name without a version is included, because the name can refer to any release.
pub fn find_edges_skipping(csv: &Value, required: &Version) -> Vec<String> {
    let compare_name = |name: &str| parse_name_version(name).map(|version| version.cmp_precedence(required));
    let mut edges = Vec::new();
    let replaces = csv["spec"]["replaces"].as_text();
    if !replaces.is_empty() && compare_name(replaces).is_none_or(Ordering::is_lt) {
        edges.push(format!("replaces {replaces}"));
    }
    // OLM v0 does not upgrade to a release that is listed in `skips`, so `required` must not be listed.
    for name in csv["spec"]["skips"].as_items().iter().map(Json::as_text) {
        if compare_name(name).is_none_or(Ordering::is_le) {
            edges.push(format!("skips {name}"));
        }
    }
    if let Some(range) = csv.get_annotation("olm.skipRange")
        && covers_version_below(range, required)
    {
        edges.push(format!("olm.skipRange {range:?}"));
    }
    edges
}

/// The version at the end of a CSV's name, as in `agent.v1.2.3` or `agent-1.2.3`.
fn parse_name_version(name: &str) -> Option<Version> {
    name.match_indices(['.', '-']).find_map(|(index, _)| name.get(index + 1..)?.trim_prefix('v').parse().ok())
}

/// Whether `range` contains a version below `limit`. The minimum of `range` is 0.0.0, a bound, or the successor of a
/// bound, so only these candidates are tested.
fn covers_version_below(range: &str, limit: &Version) -> bool {
    let mut candidates = vec![Version::new(0, 0, 0)];
    for bound in range.split([' ', '|', '<', '>', '=', '!']) {
        let Ok(version) = bound.parse().or_else(|_| Version::parse(&expand_wildcard(bound))) else { continue };
        let Version { major, minor, patch, .. } = version;
        if let Ok(pre) = Prerelease::new(&format!("{}.0", version.pre)) {
            candidates.push(Version { pre, ..version.clone() });
        }
        candidates.push(Version::new(major, minor, patch.saturating_add(1)));
        candidates.push(Version::new(major, minor.saturating_add(1), 0));
        candidates.push(Version::new(major.saturating_add(1), 0, 0));
        candidates.push(version);
    }
    candidates.iter().any(|version| version.cmp_precedence(limit).is_lt() && contains_version(range, version))
}

/// Expands `1.x` to `1.0.0`, and `1.2.x` to `1.2.0`.
fn expand_wildcard(bound: &str) -> String {
    let numbers: Vec<&str> = bound.trim_end_matches(".x").split('.').chain(["0", "0"]).take(3).collect();
    numbers.join(".")
}

/// OLM's range syntax differs from Cargo's: a space means "and", a version without an operator matches exactly, and
/// pre-release versions are not excluded.
fn contains_version(range: &str, version: &Version) -> bool {
    range.split("||").any(|conjunction| {
        let mut rest = conjunction.trim();
        loop {
            let (operator, tail) =
                rest.split_at(rest.find(|character| !"<>=!".contains(character)).unwrap_or(rest.len()));
            let tail = tail.trim_start();
            let (bound, tail) = tail.split_once(' ').unwrap_or((tail, ""));
            let is_satisfied = compare_to_bound(version, bound).is_some_and(|order| match operator {
                "<" => order.is_lt(),
                "<=" => order.is_le(),
                ">" => order.is_gt(),
                ">=" => order.is_ge(),
                "" | "=" | "==" => order.is_eq(),
                "!" | "!=" => order.is_ne(),
                _ => false,
            });
            rest = tail.trim_start();
            if !is_satisfied || rest.is_empty() {
                return is_satisfied;
            }
        }
    })
}

/// `bound` is a semantic version, or a wildcard version such as `1.2.x`.
fn compare_to_bound(version: &Version, bound: &str) -> Option<Ordering> {
    if let Ok(bound) = bound.parse() {
        return Some(version.cmp_precedence(&bound));
    }
    let components = bound.strip_suffix(".x")?.trim_end_matches(".x").split('.');
    let numbers: Vec<u64> = components.map(|number| number.parse().ok()).collect::<Option<_>>()?;
    Some([version.major, version.minor].get(..numbers.len())?.cmp(numbers.as_slice()))
}
