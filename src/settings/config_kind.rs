//! The kind of the config resource: the custom resource in which customers configure an operator and read its health.

use std::{fmt, str::FromStr};

use super::arguments::SidecarArguments;
use crate::{
    error::{ErrorLocation, InputError, reject},
    object::kinds::{Resource, split_kind},
};

pub const CONFIG_VERSION: &str = "v1alpha1";
/// The name of the only config resource that a sidecar reads, in the deployer's namespace.
pub const CONFIG_NAME: &str = "default";
/// The `enum` of each field of a toleration that has one in the CRD.
pub const TOLERATION_ENUMS: [(&str, &[&str]); 2] =
    [("operator", &["Equal", "Exists", ""]), ("effect", &["NoSchedule", "PreferNoSchedule", "NoExecute", ""])];

/// The value of `--config-kind`: `KIND.GROUP`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigKind {
    pub kind: String,
    pub group: String,
}

impl ConfigKind {
    /// Returns the value of `--config-kind` in a sidecar's `arguments`.
    pub fn from_arguments(arguments: &SidecarArguments) -> Result<Option<Self>, InputError> {
        let value = arguments.get_last_value("config-kind");
        value.map(|text| text.parse()).transpose().with_location("the sidecar's --config-kind")
    }

    /// The plural is derived from the kind, so that the sidecar needs no discovery request. Released CRDs contain the
    /// result, so the derivation must never change.
    pub fn to_resource(&self) -> Resource {
        let singular = self.kind.to_ascii_lowercase();
        let plural = match singular.strip_suffix('y') {
            Some(stem) if !stem.ends_with(['a', 'e', 'i', 'o', 'u']) => format!("{stem}ies"),
            _ if ["s", "x", "z", "ch", "sh"].iter().any(|suffix| singular.ends_with(suffix)) => singular + "es",
            _ => singular + "s",
        };
        let api_version = format!("{}/{CONFIG_VERSION}", self.group);
        Resource { api_version, kind: self.kind.clone(), plural, is_namespaced: true }
    }

    /// Returns `PLURAL.GROUP`, which is also a resource name for kubectl.
    pub fn format_crd_name(&self) -> String {
        format!("{}.{}", self.to_resource().plural, self.group)
    }
}

impl FromStr for ConfigKind {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let (kind, group) = split_kind(text);
        let group = group.unwrap_or_default();
        // The API server limits the list kind, which has the suffix `List`, to 63 characters.
        if !kind.starts_with(|character: char| character.is_ascii_uppercase())
            || !kind.chars().all(|character| character.is_ascii_alphanumeric())
            || kind.len() > 59
        {
            reject!("expected KIND.GROUP, where KIND is an upper-case letter and at most 58 letters or digits");
        }
        let is_dns_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.trim_matches('-') == label
                && label.chars().all(|character| matches!(character, 'a'..='z' | '0'..='9' | '-'))
        };
        if !group.contains('.') || group.len() > 190 || !group.split('.').all(is_dns_label) {
            reject!("expected KIND.GROUP, where GROUP is a lower-case domain name with a dot, such as example.com");
        }
        Ok(Self { kind: kind.to_owned(), group: group.to_owned() })
    }
}

impl fmt::Display for ConfigKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.kind, self.group)
    }
}
