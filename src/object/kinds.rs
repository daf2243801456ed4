//! Maps kinds to API resources. Built-in kinds are resolved without a discovery request.

use k8s_openapi::{
    ClusterResourceScope, NamespaceResourceScope,
    api::{
        admissionregistration::v1 as admission, apps::v1 as apps, autoscaling::v2 as autoscaling, batch::v1 as batch,
        coordination::v1 as coordination, core::v1 as core, discovery::v1 as discovery, flowcontrol::v1 as flowcontrol,
        networking::v1 as networking, node::v1 as node, policy::v1 as policy, rbac::v1 as rbac,
        scheduling::v1 as scheduling, storage::v1 as storage,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1 as extensions,
    kube_aggregator::pkg::apis::apiregistration::v1 as aggregator,
};
use serde_json::Value;

use super::{Json, ObjectId, parse_api_group};

/// The API resource that serves one kind in one API version.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub is_namespaced: bool,
}

impl Resource {
    pub fn get_group(&self) -> &str {
        parse_api_group(&self.api_version)
    }

    pub fn from_type<K: k8s_openapi::Resource<Scope: ResourceScope>>() -> Self {
        BuiltinKind::from_type::<K>().to_resource(K::API_VERSION)
    }

    /// Returns the ID of the object of this kind named `name`. `namespace` is ignored for a cluster-scoped kind.
    pub fn build_id(&self, namespace: &str, name: &str) -> ObjectId {
        ObjectId {
            group: self.get_group().to_owned(),
            kind: self.kind.clone(),
            namespace: self.is_namespaced.then(|| namespace.to_owned()),
            name: name.to_owned(),
        }
    }

    pub fn find_builtin(api_version: &str, kind: &str) -> Option<Self> {
        let group = parse_api_group(api_version);
        let builtin = BUILTIN_KINDS
            .iter()
            .find(|builtin| builtin.kind == kind && parse_api_group(builtin.api_version) == group)?;
        Some(builtin.to_resource(api_version))
    }

    /// Resolves a built-in kind from a kubectl resource name: `DaemonSet`, `daemonsets`, `ds`, `daemonsets.apps`
    /// or `daemonsets.v1.apps`.
    pub fn find_builtin_by_name(qualified_name: &str) -> Option<Self> {
        let (name, group) = split_kind(qualified_name);
        let name = SHORT_NAMES
            .iter()
            .find(|(short_name, _)| short_name.eq_ignore_ascii_case(name))
            .map_or(name, |(_, kind)| kind);
        let builtin = BUILTIN_KINDS.iter().find(|builtin| {
            (builtin.kind.eq_ignore_ascii_case(name) || builtin.plural.eq_ignore_ascii_case(name))
                && group.is_none_or(|group| matches_group(group, builtin.api_version))
        })?;
        Some(builtin.to_resource(builtin.api_version))
    }

    /// Returns `None` unless `crd` defines `kind` in the group of `api_version`.
    pub fn from_crd(crd: &Value, api_version: &str, kind: &str) -> Option<Self> {
        let spec = &crd["spec"];
        let defines_kind = ObjectId::from_object(crd).is_crd()
            && spec["group"] == parse_api_group(api_version)
            && spec["names"]["kind"] == kind;
        defines_kind.then(|| Self {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            plural: spec["names"]["plural"].as_text().to_owned(),
            is_namespaced: spec["scope"] == "Namespaced",
        })
    }
}

/// Splits `KIND.GROUP` at the first dot. The group is `None` if there is no dot.
pub fn split_kind(qualified_kind: &str) -> (&str, Option<&str>) {
    qualified_kind.split_once('.').map_or((qualified_kind, None), |(kind, group)| (kind, Some(group)))
}

/// Whether `qualifier` is the `GROUP` or the `VERSION.GROUP` of `api_version`.
pub fn matches_group(qualifier: &str, api_version: &str) -> bool {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    qualifier == group || qualifier.split_once('.') == Some((version, group))
}

/// Whether the API server itself serves `group`. Returns false for the `*.k8s.io` groups that CRDs define.
pub fn is_builtin_group(group: &str) -> bool {
    BUILTIN_KINDS.iter().any(|builtin| parse_api_group(builtin.api_version) == group)
}

pub trait ResourceScope {
    const NAMESPACED: bool;
}

impl ResourceScope for NamespaceResourceScope {
    const NAMESPACED: bool = true;
}

impl ResourceScope for ClusterResourceScope {
    const NAMESPACED: bool = false;
}

struct BuiltinKind {
    api_version: &'static str,
    kind: &'static str,
    plural: &'static str,
    is_namespaced: bool,
}

impl BuiltinKind {
    const fn from_type<K: k8s_openapi::Resource<Scope: ResourceScope>>() -> Self {
        Self {
            api_version: K::API_VERSION,
            kind: K::KIND,
            plural: K::URL_PATH_SEGMENT,
            is_namespaced: K::Scope::NAMESPACED,
        }
    }

    fn to_resource(&self, api_version: &str) -> Resource {
        Resource {
            api_version: api_version.to_owned(),
            kind: self.kind.to_owned(),
            plural: self.plural.to_owned(),
            is_namespaced: self.is_namespaced,
        }
    }
}

macro_rules! builtin {
    ($($module:ident: $($kind:ident)+;)+) => { &[$($(BuiltinKind::from_type::<$module::$kind>()),+),+] };
}

const BUILTIN_KINDS: &[BuiltinKind] = builtin! {
    admission: MutatingWebhookConfiguration ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding
        ValidatingWebhookConfiguration;
    aggregator: APIService;
    apps: ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet;
    autoscaling: HorizontalPodAutoscaler;
    batch: CronJob Job;
    coordination: Lease;
    core: ConfigMap Endpoints Event LimitRange Namespace Node PersistentVolume PersistentVolumeClaim Pod
        PodTemplate ReplicationController ResourceQuota Secret Service ServiceAccount;
    discovery: EndpointSlice;
    extensions: CustomResourceDefinition;
    flowcontrol: FlowSchema PriorityLevelConfiguration;
    networking: Ingress IngressClass NetworkPolicy;
    node: RuntimeClass;
    policy: PodDisruptionBudget;
    rbac: ClusterRole ClusterRoleBinding Role RoleBinding;
    scheduling: PriorityClass;
    storage: CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment;
};

const SHORT_NAMES: [(&str, &str); 7] = [
    ("ds", "DaemonSet"),
    ("deploy", "Deployment"),
    ("sts", "StatefulSet"),
    ("rs", "ReplicaSet"),
    ("cj", "CronJob"),
    ("cm", "ConfigMap"),
    ("po", "Pod"),
];
