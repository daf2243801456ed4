//! Heuristics that detect namespace references in strings. A name such as `logging` can also be a label value, a
//! directory or a component of an image name.

use std::{collections::BTreeSet, ops::Range};

use serde_json::Value;

use crate::{
    object::Json,
    package::{strings, strings::StringContext},
};

/// The release namespace passed to `helm template`. The value is unique, so every occurrence is a namespace reference.
/// It is also constant, so the checksums that a chart computes over its rendered templates are reproducible.
pub const NAMESPACE_PLACEHOLDER: &str = "xq7namespace";
const NAMESPACE_VARIABLE: &str = "${DEPLOYER_NAMESPACE}";

pub struct NamespaceReferences<'a> {
    pub namespace: &'a str,
    /// The names of all input objects.
    object_names: BTreeSet<String>,
    /// The names of the input's Services.
    service_names: BTreeSet<String>,
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

impl<'a> NamespaceReferences<'a> {
    pub fn new<'o>(namespace: &'a str, objects: impl Iterator<Item = &'o Value>) -> Self {
        let mut object_names = BTreeSet::new();
        let mut service_names = BTreeSet::new();
        for object in objects {
            object_names.insert(object.get_name().to_owned());
            if object.get_kind() == "Service" {
                service_names.insert(object.get_name().to_owned());
            }
        }
        Self { namespace, object_names, service_names }
    }

    fn find_occurrences(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let ranges = text.match_indices(self.namespace).map(|(offset, matched)| offset..offset + matched.len());
        ranges.filter(|range| {
            self.namespace == NAMESPACE_PLACEHOLDER
                || !(text[..range.start].ends_with(is_name_character)
                    || text[range.end..].starts_with(is_name_character))
        })
    }

    pub fn has_occurrence(&self, text: &str) -> bool {
        self.find_occurrences(text).next().is_some()
    }

    /// Returns `text` with each namespace reference replaced by `${DEPLOYER_NAMESPACE}`, or `None` if `text` contains
    /// no reference.
    pub fn replace_references(&self, context: StringContext<'_>, text: &str) -> Option<String> {
        let reference_ranges = self
            .find_occurrences(text)
            .filter(|range| self.is_namespace_reference(context, &text[..range.start], &text[range.end..]));
        strings::replace_ranges(text, reference_ranges.map(|range| (range, NAMESPACE_VARIABLE.to_owned())))
    }

    /// Returns whether the occurrence of `self.namespace` between `prefix` and `suffix` refers to the namespace.
    fn is_namespace_reference(&self, context: StringContext<'_>, prefix: &str, suffix: &str) -> bool {
        let markers = ["system:serviceaccount:", "system:serviceaccounts:", "/namespaces/", "/ns/"];
        if self.namespace == NAMESPACE_PLACEHOLDER {
            true
        } else if context.path.last() == Some(&"image") {
            false
        } else if markers.iter().any(|marker| prefix.ends_with(marker)) {
            true
        } else if let Some(host) = prefix.strip_suffix('.') {
            self.is_in_dns_name(host, suffix)
        } else if prefix.ends_with('/') {
            false
        } else if let Some(remainder) = suffix.strip_prefix('/') {
            // Match `NAMESPACE/NAME`. A tag or another path component after `NAME` indicates an image or a file path.
            let name = remainder.split(|c: char| !is_name_character(c) && !".:/@".contains(c)).next();
            self.object_names.contains(name.unwrap_or_default())
        } else if let Some(domain) = suffix.strip_prefix('.').filter(|domain| domain.starts_with(is_name_character)) {
            domain.starts_with("svc.")
        } else {
            // An argument that equals a hyphenated name such as `metallb-system` is very likely the namespace.
            let is_distinctive = self.namespace.contains('-') && !self.object_names.contains(self.namespace);
            let is_whole_value = suffix.is_empty() && (prefix.is_empty() || prefix.ends_with('='));
            is_namespace_key(&context.get_preceding_token(prefix))
                || (is_distinctive && is_whole_value && context.is_argument_or_env())
        }
    }

    /// Matches `HOST.NAMESPACE.svc` and `HOST.NAMESPACE.pod.`. Matches `SERVICE.NAMESPACE` only as a network address,
    /// and not as a dotted configuration key.
    fn is_in_dns_name(&self, host: &str, suffix: &str) -> bool {
        let (prefix, service_name) = host.split_at(host.trim_end_matches(is_name_character).len());
        let has_port = suffix.strip_prefix(':').is_some_and(|port| port.starts_with(|c: char| c.is_ascii_digit()));
        let is_address = has_port || suffix.is_empty() || (prefix.ends_with("//") && !suffix.starts_with('.'));
        [".svc", ".pod."].iter().any(|zone| suffix.starts_with(zone))
            || (is_address && self.service_names.contains(service_name))
    }
}

/// Returns whether the flag or configuration key `key` takes a Kubernetes namespace. Keys that contain `metric` are
/// excluded, because a Prometheus namespace is a metric name prefix.
fn is_namespace_key(key: &str) -> bool {
    let suffixes = ["namespace", "namespaces", "namespace_name", "namespace-name", "-ns", "_ns", "/metadata.name"];
    !key.contains("metric")
        && (["-n", "ns", "matchnames"].contains(&key) || suffixes.iter().any(|suffix| key.ends_with(suffix)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_namespace_references_are_replaced_with_the_variable() {
        let objects = [json!({"kind": "Service", "metadata": {"name": "sink"}})];
        let references = NamespaceReferences::new("logging", objects.iter());
        // Each `@` marks an occurrence of `logging` that must be replaced with the variable.
        for (label, text) in [
            ("args", "--leader-election-namespace=@"),
            ("--namespace", "@"),
            ("WATCH_NAMESPACE", "@"),
            ("command", "kubectl get pods -n @ -l app=logging"),
            ("args", "--to=https://sink.@.svc.cluster.local:443/logging"),
            ("args", "http://sink.@/ sink.@:24224"),
            ("args", "--config=@/sink"),
            ("name", "system:serviceaccount:@:logging"),
            ("config", "logging:\n  namespaces:\n  - @\n  sink.logging = on\n  dir: /var/logging"),
            ("kubernetes.io/metadata.name", "@"),
            ("args", "--mode=logging --metrics-namespace=logging --namespace=logging-2"),
            ("args", "logging/sink:1.0 logging.example.com other.logging"),
        ] {
            let input = text.replace('@', "logging");
            let output =
                references.replace_references(StringContext { path: &["args"], label }, &input).unwrap_or(input);
            assert_eq!(output, text.replace('@', NAMESPACE_VARIABLE));
        }
    }
}
