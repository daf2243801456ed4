//! Evaluates whether a SecurityContextConstraints (SCC) admits a pod, modelled on OpenShift's admission plugin.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::object::rbac::UNIVERSAL_SCC_NAME;

use crate::object::{Json, pod};

/// OpenShift's default SCCs, from least to most privileged according to OpenShift's ranking.
pub static DEFAULT_SCCS: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let any = json!({"type": "RunAsAny"});
    let volumes = [
        "configMap",
        "csi",
        "downwardAPI",
        "emptyDir",
        "ephemeral",
        "image",
        "persistentVolumeClaim",
        "projected",
        "secret",
    ];
    let with_volumes = |extra_types: &[&str]| json!({"volumes": ([&volumes, extra_types].concat())});
    let restricted = json!({"volumes": volumes, "runAsUser": {"type": "MustRunAsRange"}, "supplementalGroups": any});
    let v2 = json!({"allowPrivilegeEscalation": false, "allowedCapabilities": ["NET_BIND_SERVICE"], "seccompProfiles": ["runtime/default"]});
    let nonroot = json!({"runAsUser": {"type": "MustRunAsNonRoot"}, "fsGroup": any});
    let anyuid = json!({"runAsUser": any, "fsGroup": any});
    let host_network = json!({"allowHostNetwork": true, "allowHostPorts": true});
    let namespace_groups = json!({"supplementalGroups": {"type": "MustRunAs"}});
    let host_processes = json!({"allowHostPID": true, "allowHostIPC": true});
    let unrestricted = json!({"allowPrivilegedContainer": true, "seLinuxContext": any, "allowedCapabilities": ["*"],
        "allowedUnsafeSysctls": ["*"], "seccompProfiles": ["*"], "volumes": ["*"]});
    let build_scc = |name: &str, overrides: &[&Value]| {
        let mut scc = restricted.clone();
        for (key, value) in overrides.iter().flat_map(|fields| fields.iter_fields()) {
            scc.set_path(&[key], value.clone());
        }
        scc.set_path(&["metadata", "name"], name);
        scc
    };
    vec![
        build_scc(UNIVERSAL_SCC_NAME, &[&v2]),
        build_scc("restricted", &[]),
        build_scc("nonroot-v2", &[&nonroot, &v2]),
        build_scc("nonroot", &[&nonroot]),
        build_scc("anyuid", &[&anyuid]),
        build_scc("hostmount-anyuid", &[&anyuid, &with_volumes(&["hostPath", "nfs"])]),
        build_scc("hostnetwork-v2", &[&host_network, &namespace_groups, &v2]),
        build_scc("hostnetwork", &[&host_network, &namespace_groups]),
        build_scc("hostaccess", &[&host_network, &host_processes, &with_volumes(&["hostPath"])]),
        build_scc("privileged", &[&anyuid, &host_network, &host_processes, &unrestricted]),
    ]
});

pub const SAFE_SYSCTLS: &str = "kernel.shm_rmid_forced net.ipv4.ip_local_port_range net.ipv4.tcp_syncookies \
    net.ipv4.ping_group_range net.ipv4.ip_unprivileged_port_start net.ipv4.tcp_keepalive_time net.ipv4.tcp_fin_timeout \
    net.ipv4.tcp_keepalive_intvl net.ipv4.tcp_keepalive_probes";

/// Returns `field` from the `securityContext` of `container` or, if unset there, of the pod `spec`.
pub fn get_effective_setting<'a>(spec: &'a Value, container: &'a Value, field: &str) -> &'a Value {
    let container_value = &container["securityContext"][field];
    if container_value.is_null() { &spec["securityContext"][field] } else { container_value }
}

/// Whether `container` is a Windows HostProcess container, the equivalent of a privileged container.
pub fn is_host_process(spec: &Value, container: &Value) -> bool {
    [spec, container]
        .iter()
        .any(|pod_or_container| pod_or_container["securityContext"]["windowsOptions"]["hostProcess"] == true)
}

pub fn iter_volume_types(spec: &Value) -> impl Iterator<Item = &str> {
    let sources = spec["volumes"].as_items().iter().flat_map(Json::iter_fields);
    sources.filter(|(key, source)| *key != "name" && !source.is_null()).map(|(key, _)| key.as_str())
}

/// With `hostNetwork: true`, every container port is a host port.
pub fn has_host_port(spec: &Value) -> bool {
    let mut ports = pod::iter_containers(spec).flat_map(|container| container["ports"].as_items());
    ports.any(|port| spec["hostNetwork"] == true || !(port["hostPort"].is_null() || port["hostPort"] == 0))
}

pub fn find_least_privileged_scc(template: &Value) -> Option<&'static Value> {
    DEFAULT_SCCS.iter().find(|scc| admits_pod(scc, template))
}

/// Whether `scc` admits `template`, which has a pod's `metadata` and `spec`. An explicit user or group ID is assumed
/// to be outside the namespace's ID range, because each namespace has a different range.
pub fn admits_pod(scc: &Value, template: &Value) -> bool {
    let spec = &template["spec"];
    let context = &spec["securityContext"];
    let host_settings = [
        ("allowHostNetwork", spec["hostNetwork"] == true),
        ("allowHostPID", spec["hostPID"] == true),
        ("allowHostIPC", spec["hostIPC"] == true),
        ("allowHostPorts", has_host_port(spec)),
    ];
    let is_allowed_sysctl = |name: &str| {
        SAFE_SYSCTLS.split(' ').any(|safe_name| safe_name == name) || allows_value(&scc["allowedUnsafeSysctls"], name)
    };
    let seccomp_annotations = template
        .get_metadata("annotations")
        .iter_fields()
        .filter(|(key, _)| key.contains("seccomp.security.alpha.kubernetes.io/"));
    host_settings.iter().all(|(field, is_requested)| !is_requested || scc[field] == true)
        && iter_volume_types(spec).all(|kind| allows_value(&scc["volumes"], kind))
        && context["sysctls"].as_items().iter().all(|sysctl| is_allowed_sysctl(sysctl["name"].as_text()))
        && admits_group(&scc["fsGroup"], &context["fsGroup"])
        && context["supplementalGroups"].as_items().iter().all(|group| admits_group(&scc["supplementalGroups"], group))
        && seccomp_annotations.into_iter().all(|(_, profile)| {
            allows_value(&scc["seccompProfiles"], &profile.as_text().replace("docker/", "runtime/"))
        })
        && admits_profile_and_label(scc, context)
        && pod::iter_containers(spec).all(|container| admits_container(scc, spec, container))
}

fn allows_value(allowed: &Value, requested: &str) -> bool {
    let matches_entry =
        |entry: &str| entry.strip_suffix('*').map_or(entry == requested, |prefix| requested.starts_with(prefix));
    allowed.as_items().iter().any(|entry| matches_entry(entry.as_text()))
}

fn is_in_range(id: &Value, min: &Value, max: &Value) -> bool {
    matches!((id.as_i64(), min.as_i64(), max.as_i64()), (Some(id), Some(min), Some(max)) if (min..=max).contains(&id))
}

fn admits_group(strategy: &Value, id: &Value) -> bool {
    id.is_null()
        || strategy["type"] == "RunAsAny"
        || strategy["ranges"].as_items().iter().any(|range| is_in_range(id, &range["min"], &range["max"]))
}

fn admits_profile_and_label(scc: &Value, context: &Value) -> bool {
    let profile = match context["seccompProfile"]["type"].as_text() {
        "" => None,
        "RuntimeDefault" => Some("runtime/default".to_owned()),
        "Localhost" => Some(format!("localhost/{}", context["seccompProfile"]["localhostProfile"].as_text())),
        other => Some(other.to_lowercase()),
    };
    let label = &context["seLinuxOptions"];
    let strategy = &scc["seLinuxContext"];
    profile.is_none_or(|profile| allows_value(&scc["seccompProfiles"], &profile))
        && (label.is_null() || strategy["type"] == "RunAsAny" || *label == strategy["seLinuxOptions"])
}

fn admits_container(scc: &Value, spec: &Value, container: &Value) -> bool {
    let context = &container["securityContext"];
    let user = get_effective_setting(spec, container, "runAsUser");
    let strategy = &scc["runAsUser"];
    let admits_user = match strategy["type"].as_text() {
        "RunAsAny" => true,
        "MustRunAsNonRoot" => {
            (user.is_null() || user.as_i64() > Some(0))
                && get_effective_setting(spec, container, "runAsNonRoot") != false
        }
        _ => {
            user.is_null()
                || *user == strategy["uid"]
                || is_in_range(user, &strategy["uidRangeMin"], &strategy["uidRangeMax"])
        }
    };
    let is_allowed_capability = |name: &Value| {
        ["allowedCapabilities", "defaultAddCapabilities"].iter().any(|list| allows_value(&scc[list], name.as_text()))
    };
    let is_privileged = context["privileged"] == true || is_host_process(spec, container);
    admits_user
        && (!is_privileged || scc["allowPrivilegedContainer"] == true)
        && (context["allowPrivilegeEscalation"] != true || scc["allowPrivilegeEscalation"] != false)
        && (context["readOnlyRootFilesystem"] != false || scc["readOnlyRootFilesystem"] != true)
        && context["capabilities"]["add"].as_items().iter().all(is_allowed_capability)
        && admits_profile_and_label(scc, context)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{manifest::parse, package::scc::pod_security};

    #[test]
    fn pod_gets_least_privileged_admitting_scc_and_security_level() {
        let hardened = "runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}";
        for (spec, container, expected_scc, expected_level) in [
            ("", "", "restricted-v2", "baseline"),
            (
                "",
                "allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, HARDENED",
                "restricted-v2",
                "restricted",
            ),
            ("", "capabilities: {add: [NET_BIND_SERVICE]}", "restricted-v2", "baseline"),
            ("", "allowPrivilegeEscalation: true", "restricted", "baseline"),
            ("securityContext: {runAsUser: 65534}", "", "nonroot-v2", "baseline"),
            ("securityContext: {fsGroup: 1}", "allowPrivilegeEscalation: true", "nonroot", "baseline"),
            ("securityContext: {runAsUser: 1}", "runAsUser: 0", "anyuid", "baseline"),
            ("volumes: [{name: a, hostPath: {path: /}}]", "", "hostmount-anyuid", "privileged"),
            ("hostNetwork: true", "HARDENED", "hostnetwork-v2", "privileged"),
            ("hostNetwork: true", "allowPrivilegeEscalation: true", "hostnetwork", "privileged"),
            ("hostPID: true", "", "hostaccess", "privileged"),
            ("hostNetwork: true, securityContext: {supplementalGroups: [1]}", "", "hostaccess", "privileged"),
            ("hostNetwork: true", "runAsUser: 65534", "privileged", "privileged"),
            ("volumes: [{name: a, hostPath: {path: /}}]", "HARDENED", "privileged", "privileged"),
            ("", "capabilities: {add: [CHOWN]}", "privileged", "baseline"),
            ("", "seLinuxOptions: {type: spc_t}", "privileged", "privileged"),
            ("securityContext: {sysctls: [{name: net.core.somaxconn}]}", "", "privileged", "privileged"),
        ] {
            let container = container.replace("HARDENED", hardened);
            let template = parse::parse_single_document(&format!(
                "spec: {{containers: [{{securityContext: {{{container}}}}}], {spec}}}"
            ))
            .unwrap();
            let scc = find_least_privileged_scc(&template).unwrap();
            assert_eq!(scc.get_name(), expected_scc, "{template}");
            assert_eq!(pod_security::compute_level(&template["spec"]).to_string(), expected_level, "{template}");
        }
    }
}
