//! `--wait` against an API server that stops responding.

use super::*;
use crate::harness::proxy::{Fault, FaultProxy};

/// `--request-timeout` is much longer than each test's `--timeout`, so only `--timeout` can cause the expected
/// messages.
const WAIT_COMMAND: &str = "status --wait --request-timeout 60s";

#[test]
fn the_wait_timeout_applies_before_the_first_response() {
    let namespace = TestNamespace::new();
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    proxy.set_fault_rule(|_| Fault::StallConnection);
    for selection in ["ds/agent", "--deployment deployer"] {
        namespace
            .build_command_for_server(&proxy.url, &format!("{WAIT_COMMAND} --timeout 2s {selection}"))
            .run_to_completion()
            .assert_exit_code(1)
            .assert_output_contains("timed out after 2s waiting for a response from the API server");
    }
}

#[test]
fn the_report_is_printed_if_the_reads_after_the_wait_get_no_response() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[]);
    let read_rule = json!({"apiGroups": ["", "apps"], "resources": ["*"], "verbs": ["get", "list", "watch"]});
    namespace.grant_rules(SERVICE_ACCOUNT, "ClusterRole", vec![read_rule]);
    let proxy = FaultProxy::start_server(namespace.get_admin_client());
    proxy.set_fault_rule(|request| if request.path.contains("/events") { Fault::StallConnection } else { Fault::None });
    namespace
        .build_command_for_server(&proxy.url, &format!("{WAIT_COMMAND} --timeout 5s --deployment deployer"))
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_contains("cannot suggest fixes: timed out after 5s")
        .assert_output_contains("Missing: deployer has not claimed or added tolerations to any DaemonSet");
}
