//! Computes the most restrictive Pod Security Standards level that admits a pod.

use std::fmt;

use serde_json::Value;

use super::constraints::{DEFAULT_SCCS, SAFE_SYSCTLS, get_effective_setting, has_host_port, iter_volume_types};
use crate::object::{Json, pod};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodSecurityLevel {
    Restricted,
    Baseline,
    Privileged,
}

impl PodSecurityLevel {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Restricted => "restricted",
            Self::Baseline => "baseline",
            Self::Privileged => "privileged",
        }
    }
}

impl fmt::Display for PodSecurityLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

const BASELINE_CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE SETFCAP \
    SETGID SETPCAP SETUID SYS_CHROOT";

pub fn compute_level(spec: &Value) -> PodSecurityLevel {
    match (is_baseline(spec), is_restricted(spec)) {
        (false, _) => PodSecurityLevel::Privileged,
        (true, false) => PodSecurityLevel::Baseline,
        (true, true) => PodSecurityLevel::Restricted,
    }
}

fn contains_item(list: &str, value: &Value) -> bool {
    list.split(' ').any(|item| value == item)
}

fn is_baseline(spec: &Value) -> bool {
    let is_baseline_context = |context: &Value| {
        let label = &context["seLinuxOptions"];
        context["privileged"] != true
            && context["procMount"] != "Unmasked"
            && context["windowsOptions"]["hostProcess"] != true
            && ["seccompProfile", "appArmorProfile"].iter().all(|profile| context[profile]["type"] != "Unconfined")
            && context["capabilities"]["add"].as_items().iter().all(|name| contains_item(BASELINE_CAPABILITIES, name))
            && context["sysctls"].as_items().iter().all(|sysctl| contains_item(SAFE_SYSCTLS, &sysctl["name"]))
            && ["user", "role"].iter().all(|field| label[field].as_text().is_empty())
            && (label["type"].is_null()
                || contains_item("container_t container_init_t container_kvm_t container_engine_t", &label["type"]))
    };
    ["hostNetwork", "hostPID", "hostIPC"].iter().all(|field| spec[field] != true)
        && !has_host_port(spec)
        && iter_volume_types(spec).all(|kind| kind != "hostPath")
        && pod::iter_containers(spec)
            .chain([spec])
            .all(|pod_or_container| is_baseline_context(&pod_or_container["securityContext"]))
}

/// The `restricted` level allows the same volume types as the least privileged SCC.
fn is_restricted(spec: &Value) -> bool {
    let is_hardened = |container: &Value| {
        let context = &container["securityContext"];
        let get_setting = |field| get_effective_setting(spec, container, field);
        context["allowPrivilegeEscalation"] == false
            && context["capabilities"]["drop"].as_items().iter().any(|name| name == "ALL")
            && context["capabilities"]["add"].as_items().iter().all(|name| name == "NET_BIND_SERVICE")
            && get_setting("runAsNonRoot") == true
            && get_setting("runAsUser") != 0
            && !get_setting("seccompProfile").is_null()
    };
    let allowed_volume_types = DEFAULT_SCCS.first().map_or(&[][..], |scc| scc["volumes"].as_items());
    iter_volume_types(spec).all(|kind| allowed_volume_types.iter().any(|item| item == kind))
        && pod::iter_containers(spec).all(is_hardened)
}
