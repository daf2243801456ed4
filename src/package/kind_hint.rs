//! The value of `--kind`: the plural and scope of a custom kind.

use std::{fmt, str::FromStr};

use serde_json::Value;

use super::bundle::crd::CrdSpec;
use crate::{
    error::{InputError, reject},
    object::kinds::{Resource, split_kind},
};

/// A parsed `KIND.GROUP=PLURAL:namespaced` or `KIND.GROUP=PLURAL:cluster`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KindHint {
    pub kind: String,
    pub group: String,
    pub plural: String,
    pub is_namespaced: bool,
}

impl FromStr for KindHint {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        if let Some((qualified_kind, plural_and_scope)) = text.split_once('=')
            && let (kind, Some(group)) = split_kind(qualified_kind)
            && let Some((plural, scope @ ("namespaced" | "cluster"))) = plural_and_scope.split_once(':')
            && !plural.is_empty()
            && !text.contains([',', '*'])
        {
            return Ok(Self {
                kind: kind.to_owned(),
                group: group.to_owned(),
                plural: plural.to_owned(),
                is_namespaced: scope == "namespaced",
            });
        }
        reject!("expected KIND.GROUP=PLURAL:namespaced or KIND.GROUP=PLURAL:cluster")
    }
}

impl fmt::Display for KindHint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scope = if self.is_namespaced { "namespaced" } else { "cluster" };
        write!(formatter, "{}.{}={}:{scope}", self.kind, self.group, self.plural)
    }
}

impl KindHint {
    /// Returns `KIND.GROUP`.
    pub fn format_qualified_kind(&self) -> String {
        format!("{}.{}", self.kind, self.group)
    }

    /// Returns `None` if the kind, group or plural in `crd` is missing or invalid.
    pub fn from_crd(crd: &Value) -> Option<Self> {
        let spec = CrdSpec::from_crd(crd).ok()?;
        let api_version = format!("{}/", spec.group);
        let resource = Resource::from_crd(crd, &api_version, &spec.names.kind)?;
        Self::from_resource(&resource).to_string().parse().ok()
    }

    pub fn from_resource(resource: &Resource) -> Self {
        Self {
            kind: resource.kind.clone(),
            group: resource.get_group().to_owned(),
            plural: resource.plural.clone(),
            is_namespaced: resource.is_namespaced,
        }
    }
}
