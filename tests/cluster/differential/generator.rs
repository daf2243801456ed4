//! Generates the nodes, the other pods and the DaemonSet revisions of one case.

use std::fmt;

use fastrand::Rng;
use toleration_propagator::toleration::{Toleration, merge_tolerations, precedence::order_by_duration};

use crate::fixtures::*;

/// The node label whose value is [`Case::name`].
pub const CASE_LABEL: &str = "case";
/// The node label that admission can add to a pod's node selector.
pub const ADMISSION_LABEL: &str = "admitted";
/// No node has a taint with this key before the eviction check, so a toleration for it can have a zero duration.
pub const MAINTENANCE_KEY: &str = "maintenance";
/// `(name, value, preemptionPolicy)`.
pub const PRIORITY_CLASSES: [(&str, i32, &str); 3] =
    [("medium", 100, "PreemptLowerPriority"), ("high", 1000, "PreemptLowerPriority"), ("non-preempting", 500, "Never")];

const MISSING_PRIORITY_CLASS: &str = "missing";
const TAINT_KEYS: [&str; 3] = ["a", "b", "ToBeDeletedByClusterAutoscaler"];
const TAINT_VALUES: [&str; 2] = ["1", "2"];

pub struct Case {
    /// The name of the namespace, and the prefix of the node names.
    pub name: String,
    pub nodes: Vec<CaseNode>,
    /// An `OnDelete` revision that precedes `before`, so that the pods are outdated.
    pub outdated: Option<Revision>,
    pub before: Revision,
    pub after: Revision,
    pub admission_selector: AdmissionSelector,
}

/// When the namespace receives a default node selector for [`ADMISSION_LABEL`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AdmissionSelector {
    Never,
    BeforePods,
    AfterPods,
}

pub struct CaseNode {
    pub name: String,
    /// The Node as it is created.
    pub object: Value,
    /// The specs of the pods that are bound to the node before the DaemonSet exists.
    pub other_pods: Vec<Value>,
    /// The taints that are added after the DaemonSet's pods are created. They can strand a pod.
    pub late_taints: Vec<Value>,
    /// If false, the node becomes NotReady when it receives `late_taints`.
    pub is_ready: bool,
    /// If false, the DaemonSet's running pod becomes unready before the update.
    pub is_pod_ready: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    MaxUnavailable(&'static str),
    MaxSurge(&'static str),
    OnDelete,
}

/// The generated fields of a DaemonSet.
#[derive(Clone, PartialEq)]
pub struct Revision {
    pub strategy: Strategy,
    pub tolerations: Vec<Value>,
    image_tag: u32,
    zone: Option<&'static str>,
    affinity_requirement: Option<Value>,
    cpu_millicores: u32,
    host_port: Option<Value>,
    priority_class: Option<&'static str>,
    has_missing_config_map: bool,
}

fn choose_item<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn draw_percent(rng: &mut Rng, percent: u32) -> bool {
    rng.u32(..100) < percent
}

impl Case {
    pub fn from_seed(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let name = format!("case-{seed}");
        let nodes = (0..rng.usize(3..=5)).map(|index| generate_node(rng, &name, index)).collect();
        let mut before = generate_revision(rng);
        let mut outdated = None;
        if before.strategy == Strategy::OnDelete && rng.bool() {
            outdated = Some(Revision { strategy: Strategy::OnDelete, image_tag: 0, ..generate_revision(rng) });
        }
        if draw_percent(rng, 25) {
            let entry =
                json!({"key": MAINTENANCE_KEY, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0});
            before.tolerations.insert(0, entry);
        }
        let after = generate_update(rng, &before, outdated.is_some());
        let admission_selector = match rng.u32(..10) {
            0 => AdmissionSelector::BeforePods,
            1 => AdmissionSelector::AfterPods,
            _ => AdmissionSelector::Never,
        };
        Self { name, nodes, outdated, before, after, admission_selector }
    }

    pub fn list_added_tolerations(&self) -> impl Iterator<Item = &Value> {
        self.after.tolerations.iter().filter(|entry| !self.before.tolerations.contains(entry))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "admission selector: {:?}", self.admission_selector)?;
        for (title, revision) in
            [("outdated", self.outdated.as_ref()), ("before", Some(&self.before)), ("after", Some(&self.after))]
        {
            if let Some(revision) = revision {
                writeln!(formatter, "{title}: {:?} {}", revision.strategy, revision.build_pod_spec(&self.name))?;
            }
        }
        for CaseNode { name, object, other_pods, late_taints, is_ready, is_pod_ready } in &self.nodes {
            let fields = json!({"labels": object["metadata"]["labels"], "taints": object["spec"]["taints"],
                "allocatable": object["status"]["allocatable"], "other_pods": other_pods, "late_taints": late_taints,
                "is_ready": is_ready, "is_pod_ready": is_pod_ready});
            writeln!(formatter, "{name}: {fields}")?;
        }
        Ok(())
    }
}

impl Revision {
    /// Whether admission rejects the pods of this revision.
    pub fn is_rejected(&self) -> bool {
        self.priority_class == Some(MISSING_PRIORITY_CLASS)
    }

    pub fn is_surge(&self) -> bool {
        matches!(self.strategy, Strategy::MaxSurge(_))
    }

    pub fn build_daemon_set(&self, case_name: &str) -> Value {
        let build_rolling_update = |max_unavailable: &str, max_surge: &str| {
            let parse_limit = |text: &str| text.parse::<u32>().map_or_else(|_| json!(text), Value::from);
            let limits = json!({"maxUnavailable": parse_limit(max_unavailable), "maxSurge": parse_limit(max_surge)});
            json!({"type": "RollingUpdate", "rollingUpdate": limits})
        };
        let strategy = match self.strategy {
            Strategy::MaxUnavailable(limit) => build_rolling_update(limit, "0"),
            Strategy::MaxSurge(limit) => build_rolling_update("0", limit),
            Strategy::OnDelete => json!({"type": "OnDelete"}),
        };
        let spec = json!({"updateStrategy": strategy, "template": {"spec": self.build_pod_spec(case_name)}});
        merge_json(build_daemon_set("agent"), json!({"spec": spec}))
    }

    fn build_pod_spec(&self, case_name: &str) -> Value {
        let mut container = build_container(self.image_tag, self.cpu_millicores, self.host_port.as_ref());
        if self.has_missing_config_map {
            container["envFrom"] = json!([{"configMapRef": {"name": "missing"}}]);
        }
        let affinity = self.affinity_requirement.as_ref().map(|requirement| {
            let selector = json!({"nodeSelectorTerms": [{"matchExpressions": [requirement]}]});
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}})
        });
        // The merge removes the null fields.
        merge_json(
            json!({"containers": [container], "tolerations": self.tolerations}),
            json!({"nodeSelector": {CASE_LABEL: case_name, "zone": self.zone}, "affinity": affinity,
                "priorityClassName": self.priority_class}),
        )
    }
}

fn build_container(image_tag: u32, cpu_millicores: u32, host_port: Option<&Value>) -> Value {
    let mut container = json!({"name": "main", "image": format!("example.com/agent:{image_tag}")});
    if cpu_millicores > 0 {
        container["resources"] = json!({"requests": {"cpu": format!("{cpu_millicores}m")}});
    }
    if let Some(port) = host_port {
        container["ports"] = json!([port]);
    }
    container
}

fn generate_node(rng: &mut Rng, case_name: &str, index: usize) -> CaseNode {
    let name = format!("{case_name}-{index}");
    let mut labels = json!({CASE_LABEL: case_name, "zone": choose_item(rng, &["1", "1", "2"])});
    for (key, value) in [("size", choose_item(rng, &["1", "3"])), (ADMISSION_LABEL, "true")] {
        if draw_percent(rng, 70) {
            labels[key] = value.into();
        }
    }
    let mut taints = Vec::new();
    for key in TAINT_KEYS {
        if draw_percent(rng, if key.len() == 1 { 30 } else { 8 }) {
            let effect = choose_item(rng, &["NoSchedule", "NoSchedule", "NoExecute", "NoExecute", "PreferNoSchedule"]);
            taints.push(json!({"key": key, "value": choose_item(rng, &TAINT_VALUES), "effect": effect}));
        }
    }
    let mut late_taints = Vec::new();
    if draw_percent(rng, 25) {
        let key = choose_item(rng, &[&TAINT_KEYS[..], &["a", "node.kubernetes.io/unschedulable"]].concat());
        if taints.iter().all(|taint| taint["key"] != key) {
            late_taints.push(json!({"key": key, "value": choose_item(rng, &TAINT_VALUES), "effect": "NoSchedule"}));
        }
    }
    let is_ready = draw_percent(rng, 92);
    if !is_ready {
        for effect in ["NoSchedule", "NoExecute"] {
            late_taints.push(json!({"key": "node.kubernetes.io/not-ready", "effect": effect}));
        }
    }
    let capacity = json!({"cpu": choose_item(rng, &["1", "2"]), "pods": choose_item(rng, &["1", "2", "3", "9", "9"])});
    let object = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
        "spec": {"taints": taints},
        "status": {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]}});
    let other_pods = (0..choose_item(rng, &[0, 0, 1, 1, 2])).map(|_| generate_other_pod(rng, &name)).collect();
    CaseNode { name, object, other_pods, late_taints, is_ready, is_pod_ready: draw_percent(rng, 88) }
}

fn generate_other_pod(rng: &mut Rng, node_name: &str) -> Value {
    let container = build_container(1, choose_item(rng, &[0, 300, 500, 700]), generate_host_port(rng).as_ref());
    merge_json(
        json!({"nodeName": node_name, "containers": [container], "tolerations": [{"operator": "Exists"}]}),
        json!({"priorityClassName": generate_priority_class(rng)}),
    )
}

fn generate_host_port(rng: &mut Rng) -> Option<Value> {
    let number = choose_item(rng, &[9100, 9100, 9200]);
    let port = json!({"containerPort": number, "hostPort": number, "protocol": choose_item(rng, &["TCP", "TCP", "TCP", "UDP"]),
        "hostIP": choose_item(rng, &[None, None, None, Some("127.0.0.1"), Some("127.0.0.2")])});
    draw_percent(rng, 40).then(|| merge_json(json!({}), port))
}

fn generate_priority_class(rng: &mut Rng) -> Option<&'static str> {
    rng.bool().then(|| choose_item(rng, &PRIORITY_CLASSES).0)
}

fn generate_cpu_request(rng: &mut Rng) -> u32 {
    choose_item(rng, &[0, 100, 300, 500, 700, 1200])
}

fn generate_zone(rng: &mut Rng) -> Option<&'static str> {
    choose_item(rng, &[None, None, None, None, Some("1"), Some("2")])
}

fn generate_affinity_requirement(rng: &mut Rng) -> Value {
    match choose_item(rng, &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]) {
        operator @ ("Exists" | "DoesNotExist") => json!({"key": "size", "operator": operator}),
        operator => json!({"key": "size", "operator": operator, "values": [choose_item(rng, &["1", "3"])]}),
    }
}

fn generate_strategy(rng: &mut Rng) -> Strategy {
    match rng.u32(..4) {
        0 => Strategy::OnDelete,
        1 => Strategy::MaxSurge(choose_item(rng, &["1", "2", "50%"])),
        _ => Strategy::MaxUnavailable(choose_item(rng, &["1", "1", "2", "30%", "100%"])),
    }
}

/// An empty `key` matches every taint.
fn generate_toleration(rng: &mut Rng, key: &str) -> Value {
    let value = (!key.is_empty() && draw_percent(rng, 35)).then(|| choose_item(rng, &TAINT_VALUES));
    let effect = choose_item(rng, &[None, None, Some("NoSchedule"), Some("NoExecute")]);
    let operator = if value.is_some() { "Equal" } else { "Exists" };
    let key = (!key.is_empty()).then_some(key);
    merge_json(json!({}), json!({"key": key, "operator": operator, "value": value, "effect": effect}))
}

fn generate_revision(rng: &mut Rng) -> Revision {
    let mut tolerations = Vec::new();
    for (key, percent) in [("a", 50), ("b", 50), (TAINT_KEYS[2], 15), ("", 8)] {
        if draw_percent(rng, percent) {
            tolerations.push(generate_toleration(rng, key));
        }
    }
    Revision {
        strategy: generate_strategy(rng),
        tolerations,
        image_tag: 1,
        zone: generate_zone(rng),
        affinity_requirement: draw_percent(rng, 15).then(|| generate_affinity_requirement(rng)),
        cpu_millicores: generate_cpu_request(rng),
        host_port: generate_host_port(rng),
        priority_class: generate_priority_class(rng),
        has_missing_config_map: false,
    }
}

fn generate_update(rng: &mut Rng, before: &Revision, has_outdated_pods: bool) -> Revision {
    let mut after = before.clone();
    if has_outdated_pods && draw_percent(rng, 60) {
        after.strategy = generate_strategy(rng);
        if rng.bool() {
            return normalize_tolerations(after);
        }
    }
    // The eviction check needs one taint per added toleration, and a node has one NoExecute taint per key.
    let mut unused_keys = vec!["a", "b", TAINT_KEYS[2], MAINTENANCE_KEY, ""];
    for _ in 0..rng.usize(1..=3) {
        match rng.u32(..19) {
            0..=5 => {
                let key = unused_keys.swap_remove(rng.usize(..unused_keys.len()));
                let mut entry = generate_toleration(rng, key);
                if entry["effect"] == "NoExecute" && rng.bool() {
                    entry["tolerationSeconds"] = 3600.into();
                }
                after.tolerations.push(entry);
            }
            6..=8 if !after.tolerations.is_empty() => {
                after.tolerations.remove(rng.usize(..after.tolerations.len()));
            }
            9 => after.zone = generate_zone(rng),
            10 => after.affinity_requirement = draw_percent(rng, 70).then(|| generate_affinity_requirement(rng)),
            11 | 12 => after.cpu_millicores = generate_cpu_request(rng),
            13 | 14 => after.host_port = generate_host_port(rng),
            15 | 16 => after.priority_class = generate_priority_class(rng),
            17 => after.strategy = generate_strategy(rng),
            _ => after.image_tag += 1,
        }
    }
    // If a surge pod preempts pods, the scheduler's choice between victims of equal priority is not deterministic. That
    // choice affects the result only if the surge pod cannot start.
    let may_preempt_old_pod = after.is_surge() && (has_outdated_pods || after.priority_class != before.priority_class);
    match rng.u32(..14) {
        0 => after.priority_class = Some(MISSING_PRIORITY_CLASS),
        1 if !may_preempt_old_pod => after.has_missing_config_map = true,
        _ => {}
    }
    normalize_tolerations(after)
}

/// Merges and orders the tolerations like the sidecar, so that `diff` evaluates exactly the list that the test applies.
fn normalize_tolerations(revision: Revision) -> Revision {
    let mut tolerations = merge_tolerations(Toleration::parse_list(&json!(revision.tolerations)).unwrap());
    order_by_duration(&mut tolerations);
    Revision { tolerations: tolerations.iter().map(Toleration::to_value).collect(), ..revision }
}
