//! Object identifiers, and predicates on their group and kind.

use std::fmt;

use serde_json::Value;

use super::Json;

pub const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// Identifies an object independently of its API version.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId {
    pub group: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectId {
    /// Uses the `metadata.namespace` of `object` as written, and applies no default namespace.
    pub fn from_object(object: &Value) -> Self {
        Self {
            group: parse_api_group(object.get_api_version()).to_owned(),
            kind: object.get_kind().to_owned(),
            namespace: object.get_namespace().map(str::to_owned),
            name: object.get_name().to_owned(),
        }
    }

    /// Sets a missing namespace to `default_namespace`, or clears the namespace if `is_namespaced` is false.
    pub fn with_default_namespace(mut self, is_namespaced: bool, default_namespace: &str) -> Self {
        self.namespace = is_namespaced.then(|| self.namespace.unwrap_or_else(|| default_namespace.to_owned()));
        self
    }

    pub fn is_kind(&self, group: &str, kind: &str) -> bool {
        self.group == group && self.kind == kind
    }

    /// Returns `KIND.GROUP` in the syntax of kubectl, or `KIND` for the core group.
    pub fn format_qualified_kind(&self) -> String {
        if self.group.is_empty() { self.kind.clone() } else { format!("{}.{}", self.kind, self.group) }
    }

    pub fn is_role(&self) -> bool {
        self.group == RBAC_GROUP && ["Role", "ClusterRole"].contains(&self.kind.as_str())
    }

    pub fn is_binding(&self) -> bool {
        self.group == RBAC_GROUP && ["RoleBinding", "ClusterRoleBinding"].contains(&self.kind.as_str())
    }

    pub fn is_scc(&self) -> bool {
        self.is_kind("security.openshift.io", "SecurityContextConstraints")
    }

    /// Whether the object is a built-in OpenShift SCC. Other workloads depend on such an SCC, even if the manifests
    /// add a user to it.
    pub fn is_default_scc(&self) -> bool {
        const DEFAULT_SCC_NAMES: &str = "anyuid hostaccess hostmount-anyuid hostnetwork machine-api-termination-handler \
            nested-container node-exporter nonroot privileged restricted";
        let base_name = self.name.trim_suffix("-v2").trim_suffix("-v3");
        self.is_scc() && DEFAULT_SCC_NAMES.split(' ').any(|name| name == base_name)
    }

    /// Whether the object is a role or binding in OpenShift's authorization API, which predates Kubernetes RBAC.
    pub fn is_openshift_rbac(&self) -> bool {
        self.group == "authorization.openshift.io"
            && ["Role", "ClusterRole", "RoleBinding", "ClusterRoleBinding"].contains(&self.kind.as_str())
    }

    pub fn grants_access(&self) -> bool {
        self.is_role() || self.is_binding() || self.is_scc() || self.is_openshift_rbac()
    }

    /// Whether the object is a webhook configuration, admission policy or APIService, which can block API requests.
    pub fn intercepts_requests(&self) -> bool {
        ["admissionregistration.k8s.io", "apiregistration.k8s.io"].contains(&self.group.as_str())
    }

    pub fn is_crd(&self) -> bool {
        self.is_kind("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    pub fn is_secret(&self) -> bool {
        self.is_kind("", "Secret")
    }

    /// Whether the object is a Secret or a ConfigMap.
    pub fn has_data_keys(&self) -> bool {
        self.is_secret() || self.is_kind("", "ConfigMap")
    }

    /// Jobs and Pods run to completion once, and their pod spec is immutable.
    pub fn is_job_or_pod(&self) -> bool {
        self.is_kind("batch", "Job") || self.is_kind("", "Pod")
    }

    /// Whether deleting the object also deletes other objects or stored data.
    pub fn has_dependent_data(&self) -> bool {
        self.is_crd() || self.is_kind("", "Namespace") || self.is_kind("", "PersistentVolumeClaim")
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

pub fn parse_api_group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}
