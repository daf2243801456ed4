//! Detects from an object's metadata which controller or tool writes it.

use std::fmt;

use serde_json::Value;

use super::OwnerReference;
use crate::object::{Json, ObjectId, managed_fields::ManagedFieldsEntry, pod};

/// The last segments of the label and annotation keys with which controllers mark their objects.
const MARKER_NAMES: [&str; 6] = ["primary-resource", "managed-by", "owned-by", "controlled-by", "owner", "owner-name"];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct HelmRelease {
    /// The namespace of the Secrets that store the release.
    pub namespace: String,
    pub name: String,
}

/// The controller or tool that writes an object, and can therefore revert a patch.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Object(OwnerReference),
    ArgoCdApplication(String),
    FluxKustomization(String),
    /// The name of the HelmRelease resource, and the release that Flux has installed for it.
    FluxHelmRelease(String, HelmRelease),
    HelmRelease(HelmRelease),
    AddonManager,
    FieldManager(String),
}

pub fn is_owner_marker(key: &str) -> bool {
    MARKER_NAMES.contains(&key.rsplit('/').next().unwrap_or_default())
}

impl Owner {
    /// Returns the first of these: the controller, an ownerReference, a deployment tool, and a controller's field manager.
    pub fn from_object(object: &Value) -> Option<Self> {
        let first_reference = || OwnerReference::list_from_object(object).into_iter().next();
        match OwnerReference::find_controller(object).or_else(first_reference) {
            Some(reference) => Some(Self::Object(reference)),
            None => Self::find_tool(object).or_else(|| Self::find_controller_manager(object)),
        }
    }

    /// Returns the owner, or else the last field manager: the most likely author of a revert.
    pub fn find_owner_or_last_writer(object: &Value) -> Option<Self> {
        Self::from_object(object).or_else(|| Self::find_last_manager(object, |_| true))
    }

    fn find_tool(object: &Value) -> Option<Self> {
        let tracking_name = object.get_annotation("argocd.argoproj.io/tracking-id").and_then(|id| id.split(':').next());
        if let Some(name) = tracking_name.or(object.get_label("argocd.argoproj.io/instance")) {
            return Some(Self::ArgoCdApplication(name.to_owned()));
        }
        if let Some(name) = object.get_label("kustomize.toolkit.fluxcd.io/name") {
            return Some(Self::FluxKustomization(name.to_owned()));
        }
        if let Some(name) = object.get_annotation("meta.helm.sh/release-name") {
            let namespace = object
                .get_label("helm.toolkit.fluxcd.io/namespace")
                .or(object.get_annotation("meta.helm.sh/release-namespace"))
                .or(object.get_namespace());
            let release = HelmRelease { namespace: namespace.unwrap_or_default().to_owned(), name: name.to_owned() };
            return Some(match object.get_label("helm.toolkit.fluxcd.io/name") {
                Some(resource_name) => Self::FluxHelmRelease(resource_name.to_owned(), release),
                None => Self::HelmRelease(release),
            });
        }
        // Before version 3, Argo CD tracks an object by a label that many charts also set.
        if let Some(name) = object.get_label("app.kubernetes.io/instance")
            && Self::find_last_manager(object, |entry| entry.manager.starts_with("argocd")).is_some()
        {
            return Some(Self::ArgoCdApplication(name.to_owned()));
        }
        (object.get_label("addonmanager.kubernetes.io/mode") == Some("Reconcile")).then_some(Self::AddonManager)
    }

    /// Returns the manager of the toleration list, or else one that applies the object, or else the creator of an object
    /// with a marker. The creator alone is not an owner, because it may be a script that ran once.
    fn find_controller_manager(object: &Value) -> Option<Self> {
        let list_path = pod::get_template_path(&ObjectId::from_object(object))
            .map(|path| [path, &["spec", "tolerations"]].concat());
        let mut keys = ["labels", "annotations"].into_iter().flat_map(|field| object.get_metadata(field).iter_fields());
        let has_marker = keys.any(|(key, _)| is_owner_marker(key));
        Self::find_last_manager(object, |entry| list_path.as_ref().is_some_and(|path| entry.fields.contains_path(path)))
            .or_else(|| Self::find_last_manager(object, ManagedFieldsEntry::is_apply))
            .or_else(|| {
                Self::find_last_manager(object, |entry| has_marker && entry.fields.contains_path(&["spec", "selector"]))
            })
    }

    fn find_last_manager(object: &Value, filter: impl Fn(&ManagedFieldsEntry) -> bool) -> Option<Self> {
        let mut entries = ManagedFieldsEntry::list_from_object(object);
        entries.retain(|entry| entry.is_controller() && filter(entry));
        let last_entry = entries.into_iter().max_by(|left, right| left.time.cmp(&right.time))?;
        Some(Self::FieldManager(last_entry.manager))
    }

    /// Returns the Kubernetes kind of an owner object, or the owner type that `status -o json` prints.
    pub fn kind(&self) -> &str {
        match self {
            Self::Object(reference) => &reference.kind,
            Self::ArgoCdApplication(_) => "Argo CD application",
            Self::FluxKustomization(_) => "Flux Kustomization",
            Self::FluxHelmRelease(..) => "Flux HelmRelease",
            Self::HelmRelease(_) => "Helm release",
            Self::AddonManager => "add-on manager",
            Self::FieldManager(_) => "field manager",
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Object(reference) => &reference.name,
            Self::HelmRelease(release) => &release.name,
            Self::AddonManager => "kube-addon-manager",
            Self::ArgoCdApplication(name)
            | Self::FluxKustomization(name)
            | Self::FluxHelmRelease(name, _)
            | Self::FieldManager(name) => name,
        }
    }

    pub fn as_reference(&self) -> Option<&OwnerReference> {
        if let Self::Object(reference) = self { Some(reference) } else { None }
    }

    pub fn as_helm_release(&self) -> Option<&HelmRelease> {
        if let Self::HelmRelease(release) | Self::FluxHelmRelease(_, release) = self { Some(release) } else { None }
    }

    /// Whether the owner is Helm or a GitOps tool, whose source an administrator can edit.
    pub fn has_source(&self) -> bool {
        !matches!(self, Self::Object(_) | Self::AddonManager | Self::FieldManager(_))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.name())
    }
}
