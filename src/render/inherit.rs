//! Merges the inherited settings into one workload, with one transform per setting.

use serde_json::{Map, Value, json};

use super::variables::DeclaredVariables;
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::directives::{Directives, Setting},
    object::{Json, ObjectId, keys, kinds::Resource, pod},
    settings::{InheritedSettings, PROXY_VARIABLES, config_spec::WorkloadConfig, env::is_literal},
    toleration,
    toleration::Toleration,
};

/// Merges `settings` into `workload`, and returns a warning for each setting that could not be inherited.
///
/// `is_in_install_namespace` is true if `workload` is in the deployer's namespace. In other namespaces, the Secrets
/// and ConfigMaps that the Subscription references do not exist, and a reference would prevent the pod from starting.
pub fn inherit_settings(
    workload: &mut Value,
    directives: &Directives,
    settings: &InheritedSettings,
    declared: &DeclaredVariables,
    is_in_install_namespace: bool,
) -> Result<Vec<String>, InputError> {
    let id = ObjectId::from_object(workload);
    let Some(template_path) = pod::get_template_path(&id) else {
        return Ok(detect_workload_typo(&id).into_iter().collect());
    };
    check_pod_spec(pod::get_spec(workload), directives).with_location([template_path, &["spec"]].concat().join("."))?;
    let inherits = |setting| directives.inherits_setting(setting, &id);
    let mut warnings = Vec::new();

    if inherits(Setting::Annotations) {
        add_annotations(workload, &settings.config.annotations);
        if let Some(template) = workload.get_path_mut(template_path) {
            add_annotations(template, &settings.config.annotations);
        }
    }
    let claim_templates: Vec<String> =
        workload["spec"]["volumeClaimTemplates"].as_items().iter().map(|claim| claim.get_name().to_owned()).collect();
    let Some(spec) = pod::get_spec_mut(workload) else { return Ok(warnings) };
    if inherits(Setting::Tolerations) {
        let manifest_tolerations = Toleration::parse_list(&spec["tolerations"]).with_location("tolerations")?;
        // Inheriting a shorter `tolerationSeconds` would evict and recreate a DaemonSet's pods in a loop.
        let shortens_duration = |entry: &Toleration| {
            id.is_kind("apps", "DaemonSet")
                && manifest_tolerations.iter().any(|existing| existing.has_longer_duration(entry))
        };
        let inherited = settings.tolerations.iter().filter(|entry| !shortens_duration(entry));
        let mut merged = toleration::merge_tolerations(manifest_tolerations.iter().chain(inherited).cloned());
        if id.is_kind("apps", "DaemonSet") {
            toleration::precedence::order_by_duration(&mut merged);
        }
        // Set the list even if empty: an apply that omits `tolerations` retains another field manager's list.
        spec.set_path(&["tolerations"], Toleration::to_list(&merged));
    }
    if inherits(Setting::NodeSelector) {
        merge_node_selector(spec, &settings.config.node_selector);
    }
    if inherits(Setting::Affinity)
        && let Some(affinity) = &settings.config.affinity
    {
        override_affinity(spec, affinity);
    }
    let mounts = if inherits(Setting::Volumes) && is_in_install_namespace {
        add_volumes(spec, &claim_templates, settings, &mut warnings)
    } else {
        Vec::new()
    };

    for list in pod::CONTAINER_LIST_FIELDS {
        let is_selected = |container: &&mut Value| match &directives.containers {
            Some(names) => names.iter().any(|name| container["name"] == *name),
            None => list == "containers",
        };
        for container in spec.get_mut(list).into_iter().flat_map(Json::as_items_mut).filter(is_selected) {
            if inherits(Setting::Env) {
                for entry in settings.env.iter().filter(|entry| is_in_install_namespace || is_literal(entry)) {
                    if inherits_env_entry(container, entry["name"].as_text(), &settings.env, declared) {
                        container.upsert_named_item(&["env"], entry.clone());
                    }
                }
            }
            if inherits(Setting::EnvFrom) && is_in_install_namespace {
                append_env_sources(container, &settings.config.env_from);
            }
            // Older OLM clients write `resources: {}` into every Subscription, so an empty map is treated as unset.
            if inherits(Setting::Resources) && !settings.config.resources.is_empty() {
                container.set_path(&["resources"], settings.config.resources.clone());
            }
            add_mounts(container, &mounts, &mut warnings);
        }
    }
    if let Some(config) = settings.workloads.get(&id.name) {
        apply_workload_config(spec, config);
    }
    Ok(warnings)
}

/// A declared variable configures the manifests, so adding it to a container that does not use it would only restart
/// the pod. A container uses `name` if it defines it, or if the kubelet expands a reference to it.
fn inherits_env_entry(container: &Value, name: &str, inherited_env: &[Value], declared: &DeclaredVariables) -> bool {
    if PROXY_VARIABLES.contains(&name) || !declared.iter_environment_names().any(|declared| declared == name) {
        return true;
    }
    let reference = format!("$({name})");
    container["env"].find_named_item(name).is_some()
        || container.to_string().contains(&reference)
        || inherited_env.iter().any(|entry| entry["value"].as_text().contains(&reference))
}

/// `config` names its workload and containers, so the annotations that limit inheritance do not apply to it.
fn apply_workload_config(spec: &mut Value, config: &WorkloadConfig) {
    merge_node_selector(spec, &config.node_selector);
    if !config.affinity.is_empty() {
        override_affinity(spec, &config.affinity);
    }
    if !config.priority_class_name.is_empty() {
        spec.set_path(&["priorityClassName"], config.priority_class_name.as_str());
    }
    for name in &config.image_pull_secrets {
        spec.upsert_named_item(&["imagePullSecrets"], json!({"name": name}));
    }
    for list in pod::CONTAINER_LIST_FIELDS {
        for container in spec.get_mut(list).into_iter().flat_map(Json::as_items_mut) {
            let Some(resources) = config.container_resources.get(container["name"].as_text()) else { continue };
            for (category, quantities) in resources.iter_fields() {
                for (name, quantity) in quantities.iter_fields() {
                    container.set_path(&["resources", category, name], quantity.clone());
                }
            }
        }
    }
}

fn merge_node_selector(spec: &mut Value, node_selector: &Map<String, Value>) {
    for (key, value) in node_selector {
        spec.set_path(&["nodeSelector", key], value.clone());
    }
}

/// Returns a warning if `id` resembles a workload with a misspelled `kind` or `apiVersion`, which would otherwise
/// silently inherit no settings.
fn detect_workload_typo(id: &ObjectId) -> Option<String> {
    let resource = Resource::find_builtin_by_name(&id.kind)?;
    if id.group.contains('.') || pod::get_template_path(&resource.build_id("", "")).is_none() {
        return None;
    }
    Some(format!("inherits no settings; did you mean a {} of {}?", resource.kind, resource.api_version))
}

fn check_pod_spec(spec: &Value, directives: &Directives) -> Result<(), InputError> {
    if spec["containers"].as_items().is_empty() {
        reject!("no pod spec with containers at this path");
    }
    for name in directives.containers.iter().flatten() {
        if !pod::iter_containers(spec).any(|container| container["name"] == *name) {
            reject!("no container {name:?}, which is listed in the annotation {}containers", keys::KEY_PREFIX);
        }
    }
    Ok(())
}

fn add_annotations(object: &mut Value, annotations: &Map<String, Value>) {
    for (key, value) in annotations {
        if !key.starts_with(keys::KEY_PREFIX) && object.get_metadata("annotations").get(key).is_none() {
            object.set_path(&["metadata", "annotations", key], value.clone());
        }
    }
}

fn override_affinity(spec: &mut Value, affinity: &Map<String, Value>) {
    let is_empty = |value: &Value| value.as_object().is_some_and(Map::is_empty);
    for (affinity_type, value) in affinity.iter().filter(|(_, value)| !value.is_null()) {
        if is_empty(value) {
            spec.remove_path(&["affinity", affinity_type]);
        } else {
            spec.set_path(&["affinity", affinity_type], value.clone());
        }
    }
    if affinity.is_empty() || is_empty(&spec["affinity"]) {
        spec.remove_path(&["affinity"]);
    }
}

fn append_env_sources(container: &mut Value, sources: &[Value]) {
    for source in sources {
        if !container["envFrom"].as_items().contains(source) {
            container.push_item(&["envFrom"], source.clone());
        }
    }
}

/// Adds the Subscription's volumes to `spec`, and returns their mounts. The mounts of a volume with a name conflict
/// are skipped, because they would unintentionally mount the manifest's volume of that name.
fn add_volumes<'a>(
    spec: &mut Value,
    claim_templates: &[String],
    settings: &'a InheritedSettings,
    warnings: &mut Vec<String>,
) -> Vec<&'a Value> {
    let mut inherited_volume_names = Vec::new();
    for volume in &settings.config.volumes {
        let name = volume["name"].as_text();
        match spec["volumes"].find_named_item(name) {
            Some(existing) if existing == volume => {}
            None if !claim_templates.iter().any(|claim| claim == name) => spec.push_item(&["volumes"], volume.clone()),
            _ => {
                warnings.push(format!(
                    "the Subscription's volume {name} is skipped: the manifest has a volume with the same name"
                ));
                continue;
            }
        }
        inherited_volume_names.push(name);
    }
    let mounts = settings.config.volume_mounts.iter();
    let (mounts, skipped_mounts): (Vec<_>, Vec<_>) =
        mounts.partition(|mount| inherited_volume_names.contains(&mount["name"].as_text()));
    for mount in skipped_mounts {
        warnings.push(format!(
            "the Subscription's mount at {} is skipped: its volume is not inherited",
            mount["mountPath"].as_text()
        ));
    }
    mounts
}

fn add_mounts(container: &mut Value, mounts: &[&Value], warnings: &mut Vec<String>) {
    let get_mount_path = |mount: &Value| mount["mountPath"].as_text().trim_end_matches('/').to_owned();
    for &mount in mounts {
        match container["volumeMounts"]
            .as_items()
            .iter()
            .find(|existing| get_mount_path(existing) == get_mount_path(mount))
        {
            Some(existing) if existing == mount => {}
            Some(_) => warnings.push(format!(
                "the Subscription's mount at {} is skipped in container {}: the manifest has a mount at the same path",
                get_mount_path(mount),
                container["name"].as_text()
            )),
            None => container.push_item(&["volumeMounts"], mount.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::settings::{
        TolerationRules, config_spec::ConfigSpec, deployer::Deployer, subscription::SubscriptionConfig,
    };

    fn render_pod_spec(spec: &Value, subscription: &Value, config_spec: &Value) -> Value {
        let rules = TolerationRules { aliases: vec!["a=b".parse().unwrap()], ignored: Vec::new() };
        let settings = InheritedSettings::new(&Deployer::default(), SubscriptionConfig::new(subscription).ok(), &rules)
            .with_config_spec(&ConfigSpec::new(config_spec).unwrap(), BTreeMap::new(), &rules);
        let declared = DeclaredVariables::new(&["LEVEL", "NO_PROXY"].map(|name| name.parse().unwrap()), &[]).unwrap();
        let mut workload = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "agent"},
            "spec": {"template": {"spec": spec}}});
        inherit_settings(&mut workload, &Directives::default(), &settings, &declared, true).unwrap();
        pod::get_spec(&workload).clone()
    }

    #[test]
    fn config_resource_overrides_manifest_and_subscription_with_allowed_fields_only() {
        let manifest = json!({"nodeSelector": {"os": "linux"}, "imagePullSecrets": [{"name": "vendor"}],
            "affinity": {"podAffinity": {}}, "initContainers": [{"name": "init"}], "containers": [{"name": "main"}]});
        let subscription = json!({"tolerations": [{"key": "s"}], "resources": {"limits": {"cpu": 1, "memory": "1Gi"}}});
        let resources = json!({"limits": {"cpu": 2}, "claims": [{"name": "gpu"}]});
        let config_spec = json!({"tolerations": [{"key": "a"}], "workloads": {"agent": {
            "nodeSelector": {"zone": "1"}, "affinity": {}, "priorityClassName": "high", "hostPID": true,
            "imagePullSecrets": [{"name": "mirror"}, {"name": "vendor"}],
            "containers": {"init": {"resources": resources}, "main": {"image": "other", "resources": resources}}}}});
        assert_eq!(
            render_pod_spec(&manifest, &subscription, &config_spec),
            json!({"tolerations": [{"key": "s"}, {"key": "a"}, {"key": "b"}], "priorityClassName": "high",
                "nodeSelector": {"os": "linux", "zone": "1"}, "affinity": {"podAffinity": {}},
                "imagePullSecrets": [{"name": "vendor"}, {"name": "mirror"}],
                "initContainers": [{"name": "init", "resources": {"limits": {"cpu": 2}}}],
                "containers": [{"name": "main", "resources": {"limits": {"cpu": 2, "memory": "1Gi"}}}]})
        );
    }

    #[test]
    fn declared_variable_is_inherited_only_by_containers_that_use_it() {
        let manifest = json!({"containers": [{"name": "unrelated"}, {"name": "referencing", "args": ["$(LEVEL)"]},
            {"name": "defining", "env": [{"name": "LEVEL", "value": "info"}]}]});
        let env = ["LEVEL", "NO_PROXY", "OTHER"].map(|name| json!({"name": name, "value": "x"}));
        let spec = render_pod_spec(&manifest, &json!({"env": env}), &Value::Null);
        let actual: Vec<&[Value]> = pod::iter_containers(&spec).map(|container| container["env"].as_items()).collect();
        assert_eq!(actual, [&env[1..], &env[..], &env[..]]);
    }
}
