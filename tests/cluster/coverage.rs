//! Seeded random sequences of releases, Subscription edits, taints, `tolerate` calls and kills. Apart from at most
//! `maxUnavailable` nodes in a rollout, a node loses its pod only to a new taint or to a requested removal.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use crate::{fixtures::*, node_pool::NodePool};

const NODES: [&str; 5] = ["a", "b", "c", "d", "e"];
const TAINT_KEYS: [&str; 3] = ["x", "y", "z"];
const STEP_COUNT: usize = 14;
/// The `component` label of the sidecar's DaemonSets, and of the DaemonSet that `tolerate` changes.
const COMPONENTS: [&str; 2] = [AGENT, EXPORTER];
const AGENT: &str = "agent";
const EXPORTER: &str = "exporter";

/// A `component` label and a node name.
type Placement = (String, String);

/// Checks the invariant at every pod event.
#[derive(Default)]
struct CoverageObserver {
    max_unavailable: usize,
    /// Ready pods that are not terminating, by UID.
    ready_pods: BTreeMap<String, Placement>,
    required: BTreeSet<Placement>,
    history: Vec<String>,
    has_violation: bool,
}

impl CoverageObserver {
    fn handle_event(&mut self, event: &Value) {
        let pod = &event["object"];
        let uid = pod.get_metadata("uid").as_text().to_owned();
        let component = pod.get_label("component").unwrap_or_default();
        if event["type"] != "DELETED"
            && pod["status"]["phase"] == "Running"
            && pod.get_metadata("deletionTimestamp").is_null()
        {
            self.ready_pods.insert(uid, (component.to_owned(), pod["spec"]["nodeName"].as_text().to_owned()));
        } else if self.ready_pods.remove(&uid).is_some() {
            let uncovered = self.list_uncovered(component);
            if uncovered.len() > self.max_unavailable {
                self.has_violation = true;
                self.history.push(format!("VIOLATION: {} was deleted; uncovered: {uncovered:?}", pod.get_name()));
            }
        }
    }

    fn list_uncovered(&self, component: &str) -> Vec<Placement> {
        let is_uncovered = |placement: &&Placement| !self.ready_pods.values().any(|ready| ready == *placement);
        self.required.iter().filter(|placement| placement.0 == component).filter(is_uncovered).cloned().collect()
    }
}

struct Scenario {
    pool: NodePool,
    random: fastrand::Rng,
    observer: Arc<Mutex<CoverageObserver>>,
    sidecar: Option<SidecarProcess>,
    version: usize,
    name_index: usize,
    selector_index: usize,
    is_image_unpullable: bool,
    has_host_port: bool,
    subscription_keys: BTreeSet<&'static str>,
    /// The key and the effect of each node's taint.
    taints: BTreeMap<&'static str, (&'static str, &'static str)>,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let pool = NodePool::new(&NODES.map(|node| (node, "")));
        let max_unavailable = if seed % 3 == 2 { 2 } else { 1 };
        let observer = Arc::new(Mutex::new(CoverageObserver { max_unavailable, ..CoverageObserver::default() }));
        let events =
            pool.get_admin_client().watch_objects(&format!("{}?watch=true", pool.build_object_path("Pod", "")));
        let shared_observer = observer.clone();
        thread::spawn(move || {
            for event in events {
                shared_observer.lock().unwrap().handle_event(&event);
            }
        });
        let mut scenario = Self {
            pool,
            random: fastrand::Rng::with_seed(seed),
            observer,
            sidecar: None,
            version: 1,
            name_index: 0,
            selector_index: 0,
            is_image_unpullable: false,
            has_host_port: seed.is_multiple_of(2),
            subscription_keys: BTreeSet::new(),
            taints: BTreeMap::new(),
        };
        scenario.pool.create_object(&scenario.build_component(EXPORTER, EXPORTER));
        scenario.pool.configure_release(&scenario.build_release(), &scenario.build_config());
        scenario.restart_sidecar();
        scenario
    }

    fn record_step(&self, description: String) {
        self.observer.lock().unwrap().history.push(description);
    }

    fn build_release(&self) -> Release {
        Release::new("deployer", &format!("{}.0.0", self.version))
    }

    fn build_config(&self) -> Value {
        json!({"tolerations": self.subscription_keys.iter().map(|key| build_exists_toleration(key)).collect::<Vec<_>>()})
    }

    fn get_agent_name(&self) -> String {
        format!("agent-{}", self.name_index)
    }

    fn get_agent_image(&self) -> String {
        if self.is_image_unpullable {
            UNPULLABLE_IMAGE.to_owned()
        } else {
            format!("example.com/agent:{}", self.version)
        }
    }

    fn build_component(&self, component: &str, name: &str) -> Value {
        let labels = json!({"component": component, "selector": self.selector_index.to_string()});
        let max_unavailable = self.observer.lock().unwrap().max_unavailable;
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}},
            "updateStrategy": {"rollingUpdate": {"maxUnavailable": max_unavailable}}});
        merge_json(self.pool.build_daemon_set(name, &Value::Null), json!({"spec": spec}))
    }

    /// Kills the sidecar with SIGKILL, and starts the current release.
    fn restart_sidecar(&mut self) {
        self.sidecar = None;
        let mut container = json!({"name": "main", "image": self.get_agent_image()});
        if self.has_host_port {
            container["ports"] = json!([{"containerPort": 80, "hostPort": 9100}]);
        }
        let agent = self.build_component(AGENT, &self.get_agent_name());
        let agent = add_replace_annotation(merge_json(agent, build_pod_patch(json!({"containers": [container]}))));
        self.pool.write_objects("manifests.yaml", &[agent]);
        let mut command = self.pool.build_sidecar_command(&self.build_release(), "--prune --manifests manifests.yaml");
        self.sidecar = Some(command.spawn_sidecar().wait_until_ready());
    }

    fn upgrade_release(&mut self, is_image_unpullable: bool) {
        let previous = self.build_release();
        self.version += 1;
        self.is_image_unpullable = is_image_unpullable;
        self.record_step(format!(
            "release {} with selector {} and image {}",
            self.get_agent_name(),
            self.selector_index,
            self.get_agent_image()
        ));
        self.pool.begin_upgrade(&previous, &self.build_release());
        self.restart_sidecar();
        self.pool.finish_upgrade(&previous, &self.build_release(), &self.build_config());
    }

    /// Permits `component` to lose its pod on the nodes whose taint key satisfies `predicate`, until the next convergence.
    fn exempt_tainted_nodes(&self, component: &str, predicate: impl Fn(&str) -> bool) {
        for (node, _) in self.taints.iter().filter(|(_, (key, _))| predicate(key)) {
            self.exempt_node(component, node);
        }
    }

    fn exempt_node(&self, component: &str, node: &str) {
        self.observer.lock().unwrap().required.remove(&(component.to_owned(), self.pool.get_node_name(node)));
    }

    fn is_tolerated(&self, component: &str, key: &str) -> bool {
        if component == AGENT {
            return self.subscription_keys.contains(key);
        }
        get_tolerations(&self.pool.get_object("DaemonSet", EXPORTER)).iter().any(|entry| entry["key"] == key)
    }

    fn choose_key(&mut self) -> &'static str {
        self.random.choice(TAINT_KEYS).unwrap()
    }

    fn edit_subscription(&mut self) {
        let key = self.choose_key();
        if self.subscription_keys.remove(key) {
            self.exempt_tainted_nodes(AGENT, |taint_key| taint_key == key);
        } else {
            self.subscription_keys.insert(key);
        }
        self.record_step(format!("set the Subscription to {:?}", self.subscription_keys));
        self.pool.configure_release(&self.build_release(), &self.build_config());
    }

    /// A taint during a rollout can cost the node its pod. After convergence, only an untolerated `NoExecute` taint can.
    fn taint_node(&mut self, has_converged: bool) {
        let node = self.random.choice(NODES).unwrap();
        let key = self.choose_key();
        let effect = if self.random.usize(..4) == 0 { "NoExecute" } else { "NoSchedule" };
        for component in COMPONENTS {
            if !has_converged || (effect == "NoExecute" && !self.is_tolerated(component, key)) {
                self.exempt_node(component, node);
            }
        }
        self.record_step(format!("taint {node} with {key}:{effect}"));
        self.taints.insert(node, (key, effect));
        self.pool.set_taints(node, &format!("{key}:{effect}"));
    }

    fn run_tolerate(&mut self) {
        let key = self.choose_key();
        let suffix = if self.is_tolerated(EXPORTER, key) { "-" } else { "" };
        let is_forced = self.random.usize(..4) == 0;
        if is_forced {
            self.exempt_tainted_nodes(EXPORTER, |taint_key| {
                taint_key == key || !self.is_tolerated(EXPORTER, taint_key)
            });
        }
        let flags = format!("--toleration {key}{suffix} {}", if is_forced { "--force" } else { "" });
        let command_line = format!("tolerate ds/{EXPORTER} --no-policy --verify-for 1ms {flags}");
        let output = self.pool.build_admin_command(&command_line).run_to_completion();
        self.record_step(format!("tolerate {flags}: {}", output.get_combined_output().trim()));
        let is_written = self.is_tolerated(EXPORTER, key) == suffix.is_empty();
        output.assert_exit_code(i32::from(!is_written));
    }

    /// Returns the nodes on which `component` must run. Removes each untolerated taint that strands one of its pods.
    fn remove_stranding_taints(&mut self, component: &str) -> Vec<&'static str> {
        let pods = self.pool.list_objects("Pod");
        let mut expected_nodes = Vec::new();
        for node in NODES {
            let is_on_node = |pod: &Value| {
                pod.get_label("component") == Some(component)
                    && pod["spec"]["nodeName"] == self.pool.get_node_name(node)
            };
            match self.taints.get(node) {
                Some((key, effect)) if !self.is_tolerated(component, key) => {
                    if *effect == "NoSchedule" && pods.iter().any(is_on_node) {
                        self.record_step(format!("remove the taint of {node}"));
                        self.taints.remove(node);
                        self.pool.set_taints(node, "");
                        expected_nodes.push(node);
                    }
                }
                _ => expected_nodes.push(node),
            }
        }
        expected_nodes
    }

    /// Removes every cause of a deferral, and waits until both components are rolled out on all eligible nodes.
    fn converge_cluster(&mut self) {
        if self.is_image_unpullable {
            self.upgrade_release(false);
        }
        let mut required = BTreeSet::new();
        wait_until("every update has completed", || {
            self.assert_invariant();
            required.clear();
            for component in COMPONENTS {
                for node in self.remove_stranding_taints(component) {
                    required.insert((component.to_owned(), self.pool.get_node_name(node)));
                }
            }
            self.has_converged(&required)
        });
        self.record_step("converged".to_owned());
        self.observer.lock().unwrap().required = required;
    }

    fn has_converged(&self, required: &BTreeSet<Placement>) -> bool {
        let daemon_sets = self.pool.list_objects("DaemonSet");
        let Some(agent) = daemon_sets.iter().find(|daemon_set| daemon_set.get_name() == self.get_agent_name()) else {
            return false;
        };
        let is_rolled_out = |daemon_set: &Value| {
            let status = &daemon_set["status"];
            status["observedGeneration"] == *daemon_set.get_metadata("generation")
                && status["updatedNumberScheduled"].as_u64().unwrap_or(0) == status["desiredNumberScheduled"]
        };
        let pods = self.pool.list_objects("Pod");
        let is_current = |pod: &Value| {
            pod.get_label("component") == Some(EXPORTER)
                || (pod["spec"]["containers"][0]["image"] == self.get_agent_image()
                    && pod.get_metadata("ownerReferences")[0]["uid"] == *agent.get_metadata("uid"))
        };
        let observed: BTreeSet<Placement> = self.observer.lock().unwrap().ready_pods.values().cloned().collect();
        daemon_sets.len() == COMPONENTS.len()
            && daemon_sets.iter().all(is_rolled_out)
            && get_main_container(agent)["image"] == self.get_agent_image()
            && get_tolerations(agent) == self.build_config()["tolerations"].as_items()
            && pods.len() == required.len()
            && pods.iter().all(is_current)
            && observed == *required
            && self.sidecar.as_ref().unwrap().get_metric("objects_out_of_sync") == 0
    }

    fn run_random_step(&mut self) {
        match self.random.usize(..12) {
            0 => self.upgrade_release(false),
            1 => self.upgrade_release(true),
            choice @ 2..=5 => {
                if choice <= 3 {
                    self.name_index += 1;
                } else {
                    self.selector_index += 1;
                }
                let is_image_unpullable = self.random.bool();
                self.upgrade_release(is_image_unpullable);
            }
            6 | 7 => self.edit_subscription(),
            8 => self.taint_node(false),
            9 | 10 => self.run_tolerate(),
            _ => {
                self.record_step("kill the sidecar".to_owned());
                self.restart_sidecar();
            }
        }
        // The delay varies the point at which the next step interrupts a rollout. No assertion depends on it.
        thread::sleep(Duration::from_millis(self.random.u64(..1500)));
    }

    fn assert_invariant(&self) {
        let has_violation = self.observer.lock().unwrap().has_violation;
        assert!(!has_violation, "more than maxUnavailable nodes lost their pod");
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        if thread::panicking() {
            let history = self.observer.lock().unwrap().history.join("\n");
            let command = self.pool.build_kubectl_command("get daemonsets,pods -o wide --show-labels").output();
            let objects = command.map_or_default(|output| String::from_utf8_lossy(&output.stdout).into_owned());
            eprintln!("steps in {}:\n{history}\n{objects}", self.pool.name);
        }
    }
}

#[test]
fn node_loses_its_pod_only_to_a_new_taint_or_a_requested_removal() {
    let first_seed = std::env::var("PROPAGATOR_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let case_count = std::env::var("PROPAGATOR_TEST_CASES").map_or(4, |count| count.parse().unwrap());
    run_cases_in_parallel(first_seed..first_seed + case_count, |seed| {
        let mut scenario = Scenario::new(seed);
        scenario.record_step(format!("seed {seed}"));
        for step_index in 0..STEP_COUNT {
            if step_index == 0 || scenario.random.usize(..3) == 0 {
                scenario.converge_cluster();
                scenario.taint_node(true);
            }
            scenario.run_random_step();
            scenario.assert_invariant();
        }
        scenario.converge_cluster();
    });
}
