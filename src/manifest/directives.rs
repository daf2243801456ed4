//! The `toleration-propagator/…` annotations that an author sets on a manifest.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    error::{ErrorLocation, InputError, reject},
    object::{Json, ObjectId, keys, kinds, pod},
};

/// A setting that a workload can inherit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Tolerations,
    Env,
    EnvFrom,
    Volumes,
    Annotations,
    Resources,
    NodeSelector,
    Affinity,
}

pub const SETTINGS_BY_NAME: [(&str, Setting); 8] = [
    ("tolerations", Setting::Tolerations),
    ("env", Setting::Env),
    ("envFrom", Setting::EnvFrom),
    ("volumes", Setting::Volumes),
    ("annotations", Setting::Annotations),
    ("resources", Setting::Resources),
    ("nodeSelector", Setting::NodeSelector),
    ("affinity", Setting::Affinity),
];

/// The owner whose deletion causes an object to be garbage-collected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// The deployer's Deployment or, under OLM, its ServiceAccount.
    Deployer,
    /// The bundle's empty ClusterRole, if any. Used for objects that contain no data and are dangerous as orphans.
    ClusterOwner,
    /// No owner: the object is retained after an uninstall, but is pruned like an owned object. Used for a workload in
    /// another namespace, which would otherwise run beside its successor.
    Unowned,
    /// No owner: the object is never pruned, and is retained after an uninstall.
    Retained,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Directives {
    inherited_settings: Option<Vec<Setting>>,
    should_retain: Option<bool>,
    /// The names of the containers that inherit container settings. `None` selects all but the init containers.
    pub containers: Option<Vec<String>>,
    /// The keys of the pod template's annotations that are set to a digest of the workload's ConfigMaps and Secrets.
    pub checksum_keys: Vec<String>,
    /// Disables variable substitution in this object.
    pub is_verbatim: bool,
    pub is_replaceable: bool,
    /// The keys of a Secret or ConfigMap that are empty as written, before variables are substituted.
    pub placeholder_keys: BTreeSet<String>,
}

impl Directives {
    pub fn from_manifest(object: &Value) -> Result<Self, InputError> {
        let mut directives = Self::default();
        for (key, name, value) in iter_directive_annotations(object) {
            directives.parse_annotation(name, value).with_location(format_args!("annotation {key}"))?;
        }
        let id = ObjectId::from_object(object);
        if !id.is_kind("", "Pod")
            && let Some((key, ..)) = iter_directive_annotations(pod::get_template(object)).next()
        {
            reject!("annotation {key} is on the pod template; move it to the {}'s own metadata", id.kind);
        }
        if id.has_data_keys() {
            for (key, value) in
                ["data", "binaryData", "stringData"].iter().flat_map(|field| object[field].iter_fields())
            {
                if value.is_null() || value == "" || value == "Cg==" {
                    directives.placeholder_keys.insert(key.clone());
                }
            }
        }
        Ok(directives)
    }

    /// Reads only `inherit` and `keep`, because a live object also has the annotations that the sidecar writes.
    pub fn from_live_object(object: &Value) -> Self {
        let get_directive = |name: &str| object.get_annotation(&format!("{}{name}", keys::KEY_PREFIX));
        let inherited_settings = get_directive("inherit").and_then(|list| parse_settings(list).ok());
        let should_retain = get_directive("keep").and_then(|flag| flag.parse().ok());
        Self { inherited_settings, should_retain, ..Self::default() }
    }

    fn parse_annotation(&mut self, name: &str, value: &Value) -> Result<(), InputError> {
        let Some(text) = value.as_str() else { reject!("the value must be a string; put it in quotes") };
        let parse_flag =
            || text.parse::<bool>().map_err(|_| InputError(format!("{text:?} is neither \"true\" nor \"false\"")));
        match name {
            "inherit" => self.inherited_settings = Some(parse_settings(text)?),
            "containers" => self.containers = Some(text.split(',').map(|name| name.trim().to_owned()).collect()),
            "checksums" => self.checksum_keys = text.split(',').map(|key| key.trim().to_owned()).collect(),
            "substitute" => self.is_verbatim = !parse_flag()?,
            "replace" => self.is_replaceable = parse_flag()?,
            "keep" => self.should_retain = Some(parse_flag()?),
            "paused" => {
                reject!("set this annotation on the live object; in a manifest it would pause the object permanently")
            }
            "claim"
            | "subscription-config"
            | "config-digest"
            | "content"
            | "added"
            | "image-pull-secrets"
            | "key-digests"
            | "shared-grants" => {
                reject!(
                    "this annotation is reserved for live objects; remove all generated annotations from the manifest"
                )
            }
            _ => reject!("unknown directive; expected inherit, containers, checksums, substitute, replace or keep"),
        }
        Ok(())
    }

    pub fn inherits_setting(&self, setting: Setting, id: &ObjectId) -> bool {
        match (&self.inherited_settings, setting) {
            (Some(selected), _) => selected.contains(&setting),
            // Lowering the operator's resource limits, or moving the operator to infra nodes, must not terminate a
            // driver on the worker nodes.
            (None, Setting::Resources | Setting::NodeSelector | Setting::Affinity) => id.is_kind("apps", "Deployment"),
            (None, _) => true,
        }
    }

    /// `id` must have its default namespace applied. `install_namespace` is the deployer's namespace.
    pub fn get_lifetime(&self, id: &ObjectId, install_namespace: &str) -> Lifetime {
        // The garbage collector treats an owner in another namespace as missing, and deletes the object immediately.
        let (lifetime, is_retained_by_default) = if id.namespace.as_deref() == Some(install_namespace) {
            let is_custom_resource = !kinds::is_builtin_group(&id.group) && !id.grants_access();
            (Lifetime::Deployer, id.is_secret() || id.has_dependent_data() || is_custom_resource)
        } else if (id.grants_access() && !id.is_default_scc()) || id.intercepts_requests() {
            (Lifetime::ClusterOwner, false)
        } else if pod::get_template_path(id).is_some() {
            (Lifetime::Unowned, false)
        } else {
            return Lifetime::Retained;
        };
        if self.should_retain.unwrap_or(is_retained_by_default) { Lifetime::Retained } else { lifetime }
    }

    pub fn can_replace(&self, id: &ObjectId) -> bool {
        self.is_replaceable && !id.has_dependent_data()
    }
}

fn iter_directive_annotations(object: &Value) -> impl Iterator<Item = (&String, &str, &Value)> {
    object
        .get_metadata("annotations")
        .iter_fields()
        .filter_map(|(key, value)| Some((key, key.strip_prefix(keys::KEY_PREFIX)?, value)))
}

fn parse_settings(list: &str) -> Result<Vec<Setting>, InputError> {
    if list.trim() == "none" {
        return Ok(Vec::new());
    }
    let mut settings = Vec::new();
    for name in list.split(',').map(str::trim) {
        let Some((_, setting)) = SETTINGS_BY_NAME.iter().find(|(setting_name, _)| *setting_name == name) else {
            let valid_names = SETTINGS_BY_NAME.map(|(name, _)| name).join(", ");
            reject!("unknown setting {name:?}; expected none, or a comma-separated subset of {valid_names}");
        };
        settings.push(*setting);
    }
    Ok(settings)
}
