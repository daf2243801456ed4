//! Computes the values that the kubelet assigns to a deployer's env variables.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    api_types::{Container, PodSpec, deserialize_or_default},
    deployer::Deployer,
};
use crate::object::{Json, keys};

/// Bounds exponential `$(NAME)` expansion. No process can start with a larger environment.
const MAX_EXPANDED_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ContainerEnv {
    pub entries: Vec<Value>,
    has_env_from: bool,
}

impl ContainerEnv {
    /// Returns the env of each container in `spec`, with the sidecar container first.
    pub fn from_pod_spec(spec: &Value) -> Vec<Self> {
        let spec: PodSpec = deserialize_or_default(spec).unwrap_or_default();
        Self::from_containers(spec.containers.unwrap_or_default())
    }

    pub(super) fn from_containers(mut containers: Vec<Container>) -> Vec<Self> {
        containers.sort_by_key(|container| container.name.as_deref() != Some(keys::PROGRAM_NAME));
        let convert_container = |container: Container| Self {
            entries: container.env.unwrap_or_default(),
            has_env_from: container.env_from.is_some_and(|sources| !sources.is_empty()),
        };
        containers.into_iter().map(convert_container).collect()
    }

    /// Merges `injected` as OLM does: an entry replaces the existing entry with the same name, or else is appended.
    fn merge_entries<'a>(&'a self, injected: &'a [Value]) -> Vec<&'a Value> {
        let mut entries: Vec<&Value> = self.entries.iter().collect();
        for entry in injected {
            match entries.iter_mut().rfind(|existing| existing["name"] == entry["name"]) {
                Some(existing) => *existing = entry,
                None => entries.push(entry),
            }
        }
        entries
    }
}

pub fn is_literal(entry: &Value) -> bool {
    entry["valueFrom"].is_null()
}

/// Whether `deployed` equals `entry`, ignoring the defaults that the API server sets.
pub fn is_deployed_as(entry: &Value, deployed: &Value) -> bool {
    match entry {
        Value::Object(fields) => {
            fields.iter().all(|(key, field)| key == "divisor" || is_deployed_as(field, &deployed[key]))
        }
        other => other == deployed || (other.as_text().is_empty() && deployed.is_null()),
    }
}

/// This process's own environment.
#[derive(Debug, Default)]
pub struct ProcessEnv {
    pub values: BTreeMap<String, String>,
    /// The env entries in the spec of this process's pod. If `None`, the Deployment's entries are assumed.
    pub pod_containers: Option<Vec<ContainerEnv>>,
}

pub struct Environment<'a> {
    /// The value is `None` for a variable that is set, but that this process cannot resolve.
    values: BTreeMap<&'a str, Option<String>>,
    process: &'a ProcessEnv,
}

impl<'a> Environment<'a> {
    /// `subscription_env` is passed separately, because OLM temporarily removes its copy from the Deployment during
    /// upgrades.
    pub fn new(deployer: &'a Deployer, subscription_env: &'a [Value], process: &'a ProcessEnv) -> Self {
        static EMPTY_CONTAINER_ENV: [ContainerEnv; 1] = [ContainerEnv { entries: Vec::new(), has_env_from: false }];
        let containers = if deployer.containers.is_empty() { &EMPTY_CONTAINER_ENV[..] } else { &deployer.containers };
        let mut literal_values = BTreeMap::new();
        let mut value_from_values = BTreeMap::new();
        let mut remaining_bytes = MAX_EXPANDED_BYTES;
        for container in containers.iter().rev() {
            let entries = container.merge_entries(subscription_env);
            let mut defined: BTreeMap<&str, (bool, Option<String>)> = BTreeMap::new();
            for entry in &entries {
                let lookup = |name: &str| {
                    if let Some((_, value)) = defined.get(name) {
                        return value.clone();
                    }
                    // The kubelet sets `envFrom` and Service variables before `env`. Other references are not expanded.
                    let is_preset = (container.has_env_from || name.contains("_SERVICE_") || name.contains("_PORT"))
                        && !entries.iter().any(|entry| entry["name"] == name);
                    match process.values.get(name) {
                        Some(value) if is_preset => Some(value.clone()),
                        _ => Some(format!("$({name})")),
                    }
                };
                let value = if is_literal(entry) {
                    expand_references(entry["value"].as_text(), &lookup, &mut remaining_bytes)
                } else {
                    resolve_value_from(entry, deployer, process)
                };
                defined.insert(entry["name"].as_text(), (is_literal(entry), value));
            }
            for (name, (is_literal_value, value)) in defined {
                if is_literal_value {
                    literal_values.insert(name, value);
                } else {
                    value_from_values.insert(name, value);
                }
            }
        }
        value_from_values.extend(literal_values);
        Self { values: value_from_values, process }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map_or_else(|| self.process.values.get(name), Option::as_ref).map(String::as_str)
    }
}

/// Only the kubelet can resolve `valueFrom`, so the value is read from this process's environment, provided that the
/// pod was created with the same `entry`.
fn resolve_value_from(entry: &Value, deployer: &Deployer, process: &ProcessEnv) -> Option<String> {
    let mut pod_entries =
        process.pod_containers.as_ref().unwrap_or(&deployer.containers).iter().flat_map(|env| &env.entries);
    let is_current = pod_entries.any(|deployed| is_deployed_as(entry, deployed))
        || (deployer.csv.is_none() && process.pod_containers.is_none());
    if is_current && let Some(value) = process.values.get(entry["name"].as_text()) {
        return Some(value.clone());
    }
    let is_namespace_reference = entry["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.namespace";
    (is_namespace_reference && !deployer.namespace.is_empty()).then(|| deployer.namespace.clone())
}

/// Expands `$(NAME)` and `$$` as the kubelet does. Returns `None` if a value is unknown or exceeds `remaining_bytes`.
fn expand_references(
    mut text: &str,
    lookup: &dyn Fn(&str) -> Option<String>,
    remaining_bytes: &mut usize,
) -> Option<String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once('$') {
        expanded.push_str(before);
        if let Some((name, rest)) = after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            let value = lookup(name)?;
            *remaining_bytes = remaining_bytes.checked_sub(value.len())?;
            expanded.push_str(&value);
            text = rest;
        } else {
            expanded.push('$');
            text = after.strip_prefix('$').unwrap_or(after);
        }
    }
    Some(expanded + text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_literal_entry(name: &str, value: &str) -> Value {
        json!({"name": name, "value": value})
    }

    fn build_secret_entry(name: &str, key: &str) -> Value {
        json!({"name": name, "valueFrom": {"secretKeyRef": {"name": "s", "key": key}}})
    }

    fn build_container_envs(env: &[Value]) -> Vec<ContainerEnv> {
        ContainerEnv::from_pod_spec(&json!({"containers": [{"env": env}]}))
    }

    fn resolve_url(deployment_env: &[Value], subscription_env: &[Value], pod_env: &[Value]) -> Option<String> {
        let deployer =
            Deployer { csv: Some("x".into()), containers: build_container_envs(deployment_env), ..Deployer::default() };
        let values = [("HOST", "resolved"), ("URL", "own"), ("HOME", "/")]
            .map(|(name, value)| (name.into(), value.into()))
            .into();
        let process = ProcessEnv { values, pod_containers: Some(build_container_envs(pod_env)) };
        Environment::new(&deployer, subscription_env, &process).get("URL").map(str::to_owned)
    }

    #[test]
    fn literal_expansion_matches_kubelet() {
        for (literal, expected) in [
            ("api.$(HOST)/$(HOST)", "api.a/a"),
            ("pa$$word $$(HOST) $$$(HOST)", "pa$word $(HOST) $a"),
            ("$(LATER) $(HOME) $(URL) $() $(HOST $HOST $", "$(LATER) $(HOME) $(URL) $() $(HOST $HOST $"),
        ] {
            let env = [
                build_literal_entry("HOST", "a"),
                build_literal_entry("URL", literal),
                build_literal_entry("LATER", "b"),
            ];
            assert_eq!(resolve_url(&env, &[], &env).as_deref(), Some(expected));
        }
    }

    #[test]
    fn subscription_entry_overrides_deployment_entry_before_olm_injection() {
        let env = [build_literal_entry("HOST", "a"), build_literal_entry("URL", "$(HOST)")];
        assert_eq!(resolve_url(&env, &[build_literal_entry("HOST", "b")], &env).as_deref(), Some("b"));
    }

    #[test]
    fn value_from_resolves_only_if_pod_has_the_same_entry() {
        let old = [build_secret_entry("HOST", "old"), build_literal_entry("URL", "$(HOST)")];
        let new = [build_secret_entry("HOST", "new")];
        assert_eq!(resolve_url(&old, &[], &old).as_deref(), Some("resolved"));
        assert_eq!(resolve_url(&old, &new, &old), None);
        assert_eq!(resolve_url(&[build_secret_entry("URL", "new")], &[], &[build_secret_entry("URL", "old")]), None);
    }

    #[test]
    fn exponential_expansion_resolves_to_no_value() {
        let doubling_entries =
            (1..64).map(|index| build_literal_entry(&format!("V{index}"), &format!("$(V{0})$(V{0})", index - 1)));
        let env: Vec<_> = doubling_entries.chain([build_literal_entry("URL", "$(V63)")]).collect();
        assert_eq!(resolve_url(&env, &[], &env), None);
    }
}
