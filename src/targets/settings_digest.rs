//! The `settings` digest in the record's `targets.json`.
//!
//! The string literals here are a stored format, not the names of Rust items. If the digest changes, an upgrade resets
//! the reapply counters and patches the targets whose retries were exhausted.

use super::{ObjectSelection, Target, edit::format_tolerations, location::ListSelector};
use crate::{
    object::{
        canonical::{format_list, format_option, quote_string},
        compute_short_digest,
    },
    toleration::Toleration,
};

pub fn compute_settings_digest(tolerations: &[Toleration], targets: &[Target]) -> String {
    compute_short_digest(format!("{} {}", format_tolerations(tolerations), format_list(targets, format_target)))
}

fn format_target(target: &Target) -> String {
    let Target { api_version, kind, namespace, selection, location, start_with } = target;
    format!(
        "Target {{ api_version: {}, kind: {}, namespace: {}, selection: {}, location: {}, start_with: {} }}",
        quote_string(api_version),
        quote_string(kind),
        format_option(namespace.as_deref(), quote_string),
        format_selection(selection),
        format_location(location),
        format_option(start_with.as_deref(), |list| format_list(list, Toleration::to_canonical_text)),
    )
}

fn format_selection(selection: &ObjectSelection) -> String {
    match selection {
        ObjectSelection::Name(name) => format!("Name({})", quote_string(name)),
        ObjectSelection::Labels(selector) => format!("Labels({})", quote_string(selector)),
        ObjectSelection::All => "All".to_owned(),
    }
}

fn format_location(location: &ListSelector) -> String {
    match location {
        ListSelector::PodSpec => "PodSpec".to_owned(),
        ListSelector::Field(pattern) => format!("Field({})", pattern.to_canonical_text()),
        ListSelector::Env { name, container } => format!(
            "Env {{ name: {}, container: {} }}",
            quote_string(name),
            format_option(container.as_deref(), quote_string)
        ),
        ListSelector::Key(key) => format!("Key({})", quote_string(key)),
    }
}
