//! The `check` rules for bundle contents that OLM rejects or ignores: unsupported kinds, file layout and size.

use std::collections::BTreeMap;

use crate::{
    object::Json,
    package::{
        bundle::{Bundle, MANIFESTS_DIRECTORY},
        findings::{FindingId, Findings},
    },
};

const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;

/// The kinds that OLM installs from a bundle.
const SUPPORTED_KINDS: &str = "ClusterServiceVersion CustomResourceDefinition ClusterRole ClusterRoleBinding ConfigMap \
    ConsoleCLIDownload ConsoleLink ConsolePlugin ConsoleQuickStart ConsoleYAMLSample NetworkPolicy PodDisruptionBudget \
    PodMonitor PriorityClass PrometheusRule Role RoleBinding Secret Service ServiceAccount ServiceMonitor \
    VerticalPodAutoscaler";

pub fn check_kinds(bundle: &Bundle, findings: &mut Findings) {
    for (file, object) in bundle.iter_objects() {
        if SUPPORTED_KINDS.split(' ').any(|kind| kind == object.get_kind()) {
            continue;
        }
        let message = format!("OLM rejects a bundle that contains the kind {:?}", object.get_kind());
        findings.add_finding(
            FindingId::UnsupportedKind,
            file,
            message,
            "move the object to the sidecar's manifests, and run package again",
        );
    }
}

pub fn check_layout(bundle: &Bundle, findings: &mut Findings) {
    for (subdirectory, _) in
        bundle.files.keys().filter_map(|name| name.strip_prefix(MANIFESTS_DIRECTORY)?.split_once('/'))
    {
        let message = "OLM v0 skips a subdirectory, and OLM v1 rejects the bundle";
        findings.add_finding(
            FindingId::Subdirectory,
            &format!("{MANIFESTS_DIRECTORY}{subdirectory}"),
            message,
            format!("move its files to {MANIFESTS_DIRECTORY}"),
        );
    }
    let mut object_counts: BTreeMap<&str, usize> = BTreeMap::new();
    for (file, _) in bundle.iter_objects() {
        *object_counts.entry(file).or_default() += 1;
    }
    for (file, count) in object_counts.into_iter().filter(|(_, count)| *count > 1) {
        let message = format!("the file contains {count} objects, and OLM v0 reads only a file's first document");
        findings.add_finding(FindingId::SeveralDocuments, file, message, "move each object to a separate file");
    }
}

pub fn check_size(bundle: &Bundle, findings: &mut Findings) {
    for (file, object) in bundle.iter_objects().filter(|(_, object)| object.get_kind() == "ConfigMap") {
        let values = ["data", "binaryData"].iter().flat_map(|field| object[field].iter_fields());
        let size: usize = values.map(|(_, value)| value.as_text().len()).sum();
        if size > MAX_CONFIG_MAP_BYTES {
            findings.add_finding(
                FindingId::Size,
                file,
                format!("the ConfigMap contains {size} bytes; the limit is 1 MiB"),
                "shorten the manifests",
            );
        }
    }
    // OLM stores all files in one ConfigMap, each gzipped and base64-encoded. The gzip header and trailer add 18 bytes.
    let iter_contents =
        || bundle.files.iter().filter(|(name, _)| name.starts_with(MANIFESTS_DIRECTORY)).map(|(_, bytes)| bytes);
    let compute_stored_size = |deflated_size: usize| (deflated_size + 18).div_ceil(3) * 4;
    if iter_contents().map(|bytes| compute_stored_size(bytes.len())).sum::<usize>() > MAX_CONFIG_MAP_BYTES {
        let size: usize = iter_contents()
            .map(|bytes| compute_stored_size(miniz_oxide::deflate::compress_to_vec(bytes, 6).len()))
            .sum();
        if size > MAX_CONFIG_MAP_BYTES {
            let message =
                format!("the bundle is {size} bytes after OLM's gzip and base64 encoding; the limit is 1 MiB");
            findings.add_finding(
                FindingId::Size,
                MANIFESTS_DIRECTORY,
                message,
                "shorten the CRDs' descriptions or the icon",
            );
        }
    }
}
