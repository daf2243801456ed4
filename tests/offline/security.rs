//! SCC grants and SELinux notes for pods with host access.

use crate::package_fixtures::*;

#[test]
fn grants_privileged_scc_to_a_windows_host_process() {
    let security_context = "securityContext: {windowsOptions: {hostProcess: true}}";
    for manifest in [
        build_daemon_set_yaml(&format!("hostNetwork: true, {security_context}"), ""),
        build_daemon_set_yaml("hostNetwork: true", security_context),
    ] {
        TestDirectory::new().package_manifests(&manifest, "").assert_output_contains("granted the SCC privileged");
    }
}

#[test]
fn prints_selinux_note_for_a_confined_container_with_a_writable_host_path() {
    for (pod_fields, mount_fields, security_context, expects_note) in [
        ("", "", "", true),
        ("", "readOnly: true", "", false),
        ("", "", "privileged: true", false),
        ("securityContext: {seLinuxOptions: {type: spc_t}}", "", "", false),
        ("os: {name: windows}", "", "", false),
    ] {
        let manifest = build_daemon_set_yaml(
            &format!("volumes: [{{name: host, hostPath: {{path: /var/log}}}}], {pod_fields}"),
            &format!(
                "volumeMounts: [{{name: host, mountPath: /host, {mount_fields}}}], securityContext: {{{security_context}}}"
            ),
        );
        assert_eq!(
            TestDirectory::new().package_manifests(&manifest, "").get_combined_output().contains("SELinux may deny"),
            expects_note,
            "{manifest}"
        );
    }
}
