//! The compute resources and host ports in a pod spec.
//!
//! Each struct decodes from both protobuf and JSON. The tags are those of `k8s.io/api/core/v1/generated.proto`.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Quantities by resource name.
pub type ResourceList = BTreeMap<String, Quantity>;

#[derive(Clone, PartialEq, Eq, Message)]
pub struct Quantity {
    #[prost(string, tag = "1")]
    text: String,
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match Value::deserialize(deserializer)? {
            Value::String(text) => Self { text },
            number => Self { text: number.to_string() },
        })
    }
}

impl Quantity {
    pub fn to_number(&self) -> Option<f64> {
        parse_quantity(&self.text)
    }
}

/// Whether the field at `path` of a built-in kind is one entry of `requests` or `limits`.
pub fn is_quantity_path(path: &[&str]) -> bool {
    matches!(path, [.., "resources", "requests" | "limits", _])
}

pub fn parse_quantity(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let get_exponent = |letter: &str| "KMGTPE".find(letter).and_then(|index| i32::try_from(index + 1).ok());
    let factor = match unit {
        "" => 1.0,
        "n" => 1e-9,
        "u" => 1e-6,
        "m" => 1e-3,
        "k" => 1e3,
        _ => match unit.strip_suffix('i') {
            Some(letter) => 1024_f64.powi(get_exponent(letter)?),
            None => 1000_f64.powi(get_exponent(unit)?),
        },
    };
    Some(number.parse::<f64>().ok()? * factor)
}

/// The fields of a pod spec that determine what the pod uses on its node.
#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodResourceSpec {
    #[prost(message, repeated, tag = "2")]
    containers: Vec<Container>,
    #[prost(string, tag = "10")]
    pub node_name: String,
    #[prost(bool, tag = "11")]
    host_network: bool,
    #[prost(message, repeated, tag = "20")]
    init_containers: Vec<Container>,
    #[prost(string, tag = "24")]
    pub priority_class_name: String,
    /// Set by admission, so a pod template has none.
    #[prost(int32, optional, tag = "25")]
    pub priority: Option<i32>,
    #[prost(string, tag = "31")]
    pub preemption_policy: String,
    #[prost(btree_map = "string, message", tag = "32")]
    overhead: ResourceList,
    #[prost(message, required, tag = "40")]
    resources: Resources,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    #[prost(message, repeated, tag = "6")]
    ports: Vec<ContainerPort>,
    #[prost(message, required, tag = "8")]
    resources: Resources,
    #[prost(string, tag = "24")]
    restart_policy: String,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    #[prost(int32, tag = "2")]
    host_port: i32,
    #[prost(int32, tag = "3")]
    #[serde(rename = "containerPort")]
    number: i32,
    #[prost(string, tag = "4")]
    protocol: String,
    #[prost(string, tag = "5")]
    #[serde(rename = "hostIP")]
    host_ip: String,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Resources {
    #[prost(btree_map = "string, message", tag = "1")]
    limits: ResourceList,
    #[prost(btree_map = "string, message", tag = "2")]
    requests: ResourceList,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPort {
    pub number: i32,
    pub protocol: String,
    /// `None` for all addresses of the node.
    address: Option<String>,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.number == other.number
            && self.protocol == other.protocol
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// The computations follow `PodRequests` and `PodLimits` in `k8s.io/component-helpers/resource`. They ignore an
/// unfinished in-place resize.
impl PodResourceSpec {
    /// Returns a spec without resources if `spec` is not a valid pod spec.
    pub fn from_spec(spec: &Value) -> Self {
        Self::deserialize(spec).unwrap_or_default()
    }

    /// A container's limit is its default request, which the API server sets in a pod but not in a pod template.
    pub fn compute_request(&self, name: &str) -> f64 {
        let get_request = |container: &Container| {
            let Resources { limits, requests } = &container.resources;
            get_quantity(requests, name).or_else(|| get_quantity(limits, name)).unwrap_or(0.0)
        };
        let request = get_quantity(&self.resources.requests, name).unwrap_or_else(|| self.compute_peak(get_request));
        request + get_quantity(&self.overhead, name).unwrap_or(0.0)
    }

    pub fn compute_limit(&self, name: &str) -> f64 {
        let get_limit = |container: &Container| get_quantity(&container.resources.limits, name).unwrap_or(0.0);
        let limit = get_quantity(&self.resources.limits, name).unwrap_or_else(|| self.compute_peak(get_limit));
        // Overhead is added to a limit only if the pod has that limit.
        if limit > 0.0 { limit + get_quantity(&self.overhead, name).unwrap_or(0.0) } else { 0.0 }
    }

    pub fn list_resource_names(&self) -> BTreeSet<&str> {
        let containers = self.containers.iter().chain(&self.init_containers);
        let mut names: BTreeSet<&str> = self.overhead.keys().map(String::as_str).collect();
        for resources in containers.map(|container| &container.resources).chain([&self.resources]) {
            names.extend(resources.requests.keys().chain(resources.limits.keys()).map(String::as_str));
        }
        names
    }

    /// Lists the host ports that the scheduler reserves. With `hostNetwork`, every container port is a host port.
    pub fn list_host_ports(&self) -> Vec<HostPort> {
        let restartable = self.init_containers.iter().filter(|container| container.restart_policy == "Always");
        let mut host_ports = Vec::new();
        for port in self.containers.iter().chain(restartable).flat_map(|container| &container.ports) {
            let number = if self.host_network { port.number } else { port.host_port };
            if number > 0 {
                let is_wildcard = port.host_ip.is_empty() || port.host_ip == "0.0.0.0";
                host_ports.push(HostPort {
                    number,
                    protocol: if port.protocol.is_empty() { "TCP".to_owned() } else { port.protocol.clone() },
                    address: if is_wildcard { None } else { Some(port.host_ip.clone()) },
                });
            }
        }
        host_ports
    }

    /// Computes the largest sum of `get_quantity` over containers that run concurrently. A restartable init container
    /// runs concurrently with every container that starts after it.
    fn compute_peak(&self, get_quantity: impl Fn(&Container) -> f64) -> f64 {
        let mut restartable_sum = 0.0;
        let mut peak = 0.0_f64;
        for container in &self.init_containers {
            if container.restart_policy == "Always" {
                restartable_sum += get_quantity(container);
            } else {
                peak = peak.max(restartable_sum + get_quantity(container));
            }
        }
        peak.max(restartable_sum + self.containers.iter().map(get_quantity).sum::<f64>())
    }
}

fn get_quantity(list: &ResourceList, name: &str) -> Option<f64> {
    list.get(name)?.to_number()
}
