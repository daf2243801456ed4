//! Signal handling as PID 1 of a container, for which the kernel performs no default signal action.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use super::*;
use crate::harness::{process::CleanupGuard, wait_for_value};

#[test]
fn each_command_exits_on_a_signal_as_pid_1() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_config_map("settings")]);
    let run_arguments = "run --deployment deployer --manifests manifests.yaml";
    let wait_arguments = "status --wait --timeout 10m ds/absent";
    for (command_line, signal, expected_code) in [
        (wait_arguments, "TERM", 143),
        (wait_arguments, "INT", 130),
        ("status --listen 127.0.0.1:0", "TERM", 143),
        (run_arguments, "INT", 130),
        (run_arguments, "TERM", 0),
    ] {
        let mut command = namespace.with_admin_kubeconfig(build_isolated_command("/usr/bin/unshare"));
        command
            .args(["--map-root-user", "--pid", "--fork", "--kill-child"])
            .arg(get_binary_path())
            .args(command_line.split(' '));
        let mut parent = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut guard = CleanupGuard::watch_process(parent.id());
        let mut log = BufReader::new(parent.stderr.take().unwrap()).lines();
        let first_line = log.next().unwrap().unwrap();
        assert!(first_line.contains("INFO"), "{first_line}");
        let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", pid.trim())).unwrap();
        assert!(status.lines().any(|field| field.starts_with("NSpid:") && field.ends_with("\t1")), "{status}");

        assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {pid}")]).status().unwrap().success());
        let exit_status =
            wait_for_value(&format!("{command_line} has exited on SIG{signal}"), || parent.try_wait().unwrap());
        guard.cancel_cleanup();
        assert_eq!(exit_status.code(), Some(expected_code), "{command_line}");
    }
}
