//! Kubeconfig loading, TLS and authentication, mostly compared with kubectl.

use std::{
    fs,
    io::{BufReader, Read, Write, copy},
    net::{Shutdown, TcpStream},
    os::unix::fs::symlink,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};

use crate::{
    fixtures::*,
    harness::{
        control_plane::ControlPlaneOptions,
        http,
        program::{build_isolated_command, get_binary_path},
        tools::ensure_tool,
    },
};

/// Writes a kubeconfig with the merge patches `cluster` and `user` applied to the defaults. Returns the file name.
fn write_kubeconfig(namespace: &TestNamespace<'_>, cluster: Value, user: Value) -> String {
    let default_cluster = json!({"server": namespace.get_admin_client().server_url, "certificate-authority": namespace.control_plane.get_file_path("apiserver.crt")});
    let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": merge_json(default_cluster, cluster)}],
        "users": [{"name": "test", "user": merge_json(json!({"token": namespace.get_admin_client().token}), user)}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace.name}}]});
    let name = format!("{:x}.kubeconfig", fastrand::u64(..));
    fs::write(namespace.directory.join(&name), config.to_string()).unwrap();
    name
}

/// Builds a `kubectl get` and a `tolerate --dry-run` command. Both require the DaemonSet `agent` in the context's
/// namespace, and permission to read that DaemonSet.
fn build_kubectl_and_tolerate_commands(namespace: &TestNamespace<'_>, kubeconfig: &str, flags: &str) -> [Command; 2] {
    let mut commands = [
        namespace.build_kubectl_command(&format!("get daemonset agent {flags}")),
        namespace
            .build_admin_command(&format!("tolerate daemonset/agent --toleration a --no-policy --dry-run {flags}")),
    ];
    for command in &mut commands {
        command.env("KUBECONFIG", kubeconfig);
    }
    commands
}

#[track_caller]
fn assert_cluster_access(commands: [Command; 2], expected: bool) {
    for mut command in commands {
        let output = command.run_to_completion().assert_output_excludes("panicked");
        assert_eq!(output.exit_code == Some(0), expected, "{command:?}\n{}", output.get_combined_output());
    }
}

fn create_agent_daemon_set(namespace: TestNamespace<'_>) -> TestNamespace<'_> {
    namespace.create_object(&build_daemon_set("agent"));
    namespace
}

#[test]
fn kubeconfig_loading_matches_kubectl() {
    let namespace = create_agent_daemon_set(TestNamespace::new());
    let empty_patch = || json!({});
    let valid_kubeconfig = write_kubeconfig(&namespace, empty_patch(), empty_patch());
    let invalid_kubeconfig = write_kubeconfig(&namespace, empty_patch(), json!({"token": "wrong"}));
    fs::write(namespace.directory.join("token"), format!("{}\n", namespace.get_admin_client().token)).unwrap();
    fs::write(namespace.directory.join("blank"), "apiVersion: v1\nkind: Config\ncurrent-context: \"\"\n").unwrap();
    let address = namespace.get_admin_client().server_url.trim_start_matches("https://");
    let without_ca = json!({"certificate-authority": null});
    for (kubeconfig_list, is_authorized) in [
        (format!("missing:{valid_kubeconfig}"), true),
        (format!(":{valid_kubeconfig}:{invalid_kubeconfig}:"), true),
        (format!("blank:{valid_kubeconfig}"), true),
        (format!("{invalid_kubeconfig}:{valid_kubeconfig}"), false),
        (write_kubeconfig(&namespace, empty_patch(), json!({"token": null, "tokenFile": "token"})), true),
        (write_kubeconfig(&namespace, empty_patch(), json!({"token": null, "tokenFile": "missing"})), false),
        (write_kubeconfig(&namespace, json!({"server": address}), empty_patch()), false),
        (write_kubeconfig(&namespace, without_ca.clone(), empty_patch()), false),
        (
            write_kubeconfig(
                &namespace,
                merge_json(without_ca, json!({"insecure-skip-tls-verify": true})),
                empty_patch(),
            ),
            true,
        ),
        (write_kubeconfig(&namespace, json!({"tls-server-name": "kubernetes.default"}), empty_patch()), true),
        (write_kubeconfig(&namespace, json!({"tls-server-name": "other.example"}), empty_patch()), false),
    ] {
        assert_cluster_access(build_kubectl_and_tolerate_commands(&namespace, &kubeconfig_list, ""), is_authorized);
    }
    assert_cluster_access(
        build_kubectl_and_tolerate_commands(&namespace, &valid_kubeconfig, "--kubeconfig missing"),
        false,
    );
}

#[test]
fn empty_fields_wrapped_base64_and_incomplete_unused_entries_are_accepted() {
    let namespace = create_agent_daemon_set(TestNamespace::new());
    let encoded = BASE64_STANDARD.encode(fs::read(namespace.control_plane.get_file_path("apiserver.crt")).unwrap());
    let wrapped = format!("{}\r\n{}\n", &encoded[..64], &encoded[64..]);
    let incomplete = json!({"apiVersion": "v1", "kind": "Config",
        "contexts": [{"name": "unused", "context": {"user": "unused"}}],
        "users": [{"name": "unused", "user": {"auth-provider": {"name": "oidc", "config": null}}}]});
    fs::write(namespace.directory.join("incomplete"), incomplete.to_string()).unwrap();
    let empty_user_fields = json!({"tokenFile": "", "client-certificate": "", "client-certificate-data": "",
        "client-key": "", "client-key-data": "", "as": ""});
    for kubeconfig in [
        write_kubeconfig(
            &namespace,
            json!({"certificate-authority": "", "certificate-authority-data": wrapped}),
            json!({}),
        ),
        write_kubeconfig(&namespace, json!({"tls-server-name": "", "certificate-authority-data": ""}), json!({})),
        write_kubeconfig(&namespace, json!({}), empty_user_fields),
        format!("incomplete:{}", write_kubeconfig(&namespace, json!({}), json!({}))),
    ] {
        assert_cluster_access(build_kubectl_and_tolerate_commands(&namespace, &kubeconfig, ""), true);
    }
}

#[test]
fn a_plain_http_server_receives_no_token() {
    let namespace = TestNamespace::new();
    let request_count = Arc::new(AtomicUsize::new(0));
    let token_request_count = Arc::new(AtomicUsize::new(0));
    let counts = (request_count.clone(), token_request_count.clone());
    let port = http::serve_connections(move |mut stream| {
        while let Some(request) = http::HttpRequest::from_stream(&mut BufReader::new(&stream)) {
            counts.1.fetch_add(usize::from(!request.get_header("authorization").is_empty()), Ordering::SeqCst);
            counts.0.fetch_add(1, Ordering::SeqCst);
            let _ = http::write_response(&mut stream, 403, "{}");
        }
    });
    for server in [format!("127.0.0.1:{port}"), format!("http://127.0.0.1:{port}"), format!("http://0.0.0.0:{port}")] {
        for mut command in build_kubectl_and_tolerate_commands(
            &namespace,
            &write_kubeconfig(&namespace, json!({"server": server}), json!({})),
            "",
        ) {
            command.run_to_completion().assert_exit_code(1);
            assert!(request_count.swap(0, Ordering::SeqCst) > 0, "{command:?}");
        }
    }
    assert_eq!(token_request_count.load(Ordering::SeqCst), 0);
}

#[test]
fn proxy_selection_matches_kubectl() {
    let namespace = create_agent_daemon_set(TestNamespace::new());
    let port = namespace.get_admin_client().server_url.rsplit(':').next().unwrap().to_owned();
    let tunnel_count = Arc::new(AtomicUsize::new(0));
    let server = format!("127.0.0.1:{port}");
    let count = tunnel_count.clone();
    let proxy_port = http::serve_connections(move |mut client_stream| {
        let request = http::HttpRequest::from_stream(&mut BufReader::new(&client_stream)).unwrap();
        count.fetch_add(1, Ordering::SeqCst);
        if request.get_header("proxy-authorization") == "Basic dXNlcjpwQHNz" {
            client_stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let server_stream = TcpStream::connect(&server).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| copy(&mut &server_stream, &mut &client_stream));
                let _ = (copy(&mut &client_stream, &mut &server_stream), server_stream.shutdown(Shutdown::Both));
            });
        }
    });
    let proxy = format!("http://user:p%40ss@127.0.0.1:{proxy_port}");
    // 0.0.0.0 connects to the same local API server, but proxy selection does not treat the address as loopback.
    let remote_cluster = json!({"server": format!("https://0.0.0.0:{port}"), "tls-server-name": "kubernetes"});
    for (cluster, no_proxy, is_proxied) in [
        (remote_cluster.clone(), "", true),
        (remote_cluster.clone(), "other.example,", true),
        (remote_cluster.clone(), "other.example,0.0.0.0,", false),
        (remote_cluster.clone(), &format!("0.0.0.0:{port}"), false),
        (json!({}), "", false),
        (json!({"proxy-url": proxy}), "127.0.0.1", true),
    ] {
        for mut command in build_kubectl_and_tolerate_commands(
            &namespace,
            &write_kubeconfig(&namespace, cluster.clone(), json!({})),
            "",
        ) {
            command.env("HTTPS_PROXY", &proxy).env("NO_PROXY", no_proxy).run_to_completion().assert_exit_code(0);
            assert_eq!(tunnel_count.swap(0, Ordering::SeqCst) > 0, is_proxied, "{cluster} {command:?}");
        }
    }
    let [_, mut tolerate_command] =
        build_kubectl_and_tolerate_commands(&namespace, &write_kubeconfig(&namespace, remote_cluster, json!({})), "");
    tolerate_command
        .env("HTTPS_PROXY", proxy.replace("p%40ss", "wrong"))
        .run_to_completion()
        .assert_exit_code(1)
        .assert_output_excludes("wrong");
}

#[test]
fn an_exec_plugin_runs_once_for_a_token_or_a_certificate() {
    let key = KeyPair::generate().unwrap();
    let mut subject = CertificateParams::default();
    subject.distinguished_name.push(DnType::OrganizationName, "system:masters");
    subject.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    let certificate = subject.self_signed(&key).unwrap().pem();
    let key = key.serialize_pem();
    let directory = tempfile::tempdir().unwrap();
    let certificate_file = directory.path().join("client.crt");
    let key_file = directory.path().join("client.key");
    fs::write(&certificate_file, &certificate).unwrap();
    fs::write(&key_file, &key).unwrap();
    let client_ca_flag = format!("--client-ca-file={}", certificate_file.display());
    let control_plane = ControlPlane::start_api_server_with_options(&ControlPlaneOptions {
        api_server_flags: &[&client_ca_flag],
        ..ControlPlaneOptions::default()
    });
    let namespace = create_agent_daemon_set(TestNamespace::from_control_plane(&control_plane));

    let certificate_user = json!({"token": null, "client-certificate": certificate_file, "client-key": key_file});
    assert_cluster_access(
        build_kubectl_and_tolerate_commands(&namespace, &write_kubeconfig(&namespace, json!({}), certificate_user), ""),
        true,
    );

    let version = "client.authentication.k8s.io/v1";
    let build_plugin_commands = |response: String| {
        let exec = json!({"apiVersion": version, "interactiveMode": "Never", "command": "/bin/sh",
            "args": ["-c", "echo >> runs; printf %s \"$ANSWER\""], "env": [{"name": "ANSWER", "value": response}]});
        build_kubectl_and_tolerate_commands(
            &namespace,
            &write_kubeconfig(&namespace, json!({}), json!({"token": null, "exec": exec})),
            "",
        )
    };
    let build_credential =
        |status: Value| json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string();
    let take_run_count = || {
        let count = fs::read(namespace.directory.join("runs")).unwrap().len();
        fs::remove_file(namespace.directory.join("runs")).unwrap();
        count
    };
    let build_token_status =
        |expires: &str| json!({"token": namespace.get_admin_client().token, "expirationTimestamp": expires});
    for status in [
        json!({"token": namespace.get_admin_client().token}),
        build_token_status("2999-01-01T00:00:00Z"),
        json!({"clientCertificateData": certificate, "clientKeyData": key}),
    ] {
        for mut command in build_plugin_commands(build_credential(status)) {
            command.run_to_completion().assert_exit_code(0);
            assert_eq!(take_run_count(), 1, "{command:?}");
        }
    }
    for mut command in build_plugin_commands(build_credential(build_token_status("2001-01-01T00:00:00Z"))) {
        command.run_to_completion().assert_exit_code(0);
        assert!(take_run_count() > 1, "the plugin must run again for an expired token: {command:?}");
    }
    let [_, mut tolerate_command] =
        build_plugin_commands(json!({"status": namespace.get_admin_client().token}).to_string());
    tolerate_command
        .run_to_completion()
        .assert_exit_code(2)
        .assert_output_contains("the exec plugin /bin/sh")
        .assert_output_excludes(&namespace.get_admin_client().token);
}

#[test]
fn a_large_list_is_compressed_unless_the_kubeconfig_disables_compression() {
    const ANNOTATION_BYTES: usize = 200_000;
    let namespace = TestNamespace::new();
    let annotations = json!({"metadata": {"annotations": {"padding": "x".repeat(ANNOTATION_BYTES)}}});
    namespace.create_object(&merge_json(build_daemon_set("agent"), annotations));
    for is_disabled in [false, true] {
        let received_bytes = Arc::new(AtomicUsize::new(0));
        let port = start_counting_relay(&namespace.get_admin_client().server_url, received_bytes.clone());
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "disable-compression": is_disabled});
        namespace
            .build_admin_command("tolerate daemonset --all --toleration a --no-policy --dry-run")
            .env("KUBECONFIG", write_kubeconfig(&namespace, cluster, json!({})))
            .run_to_completion()
            .assert_exit_code(0);
        assert_eq!(received_bytes.load(Ordering::SeqCst) > ANNOTATION_BYTES, is_disabled);
    }
}

/// Forwards TCP connections to `server_url`, and adds the size of its responses to `received_bytes`. Returns the port.
fn start_counting_relay(server_url: &str, received_bytes: Arc<AtomicUsize>) -> u16 {
    let address = server_url.trim_start_matches("https://").to_owned();
    http::serve_connections(move |client| {
        let server = TcpStream::connect(&address).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (copy(&mut &client, &mut &server), server.shutdown(Shutdown::Both)));
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = (&server).read(&mut buffer) {
                received_bytes.fetch_add(length, Ordering::SeqCst);
                let _ = (&client).write_all(&buffer[..length]);
            }
        });
    })
}

#[test]
fn an_exec_plugin_runs_again_after_a_401() {
    let namespace = TestNamespace::new();
    namespace.prepare_installation(&json!({}), &[build_daemon_set("agent")]);
    let version = "client.authentication.k8s.io/v1";
    let write_credential = |token: &str| {
        let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}});
        fs::write(namespace.directory.join("credential.json"), credential.to_string()).unwrap();
    };
    let exec =
        json!({"apiVersion": version, "interactiveMode": "Never", "command": "/bin/cat", "args": ["credential.json"]});
    write_credential("revoked");
    let sidecar = namespace
        .build_admin_command("run --deployment deployer --manifests manifests.yaml")
        .env("KUBECONFIG", write_kubeconfig(&namespace, json!({}), json!({"token": null, "exec": exec})))
        .spawn_sidecar();
    sidecar.wait_for_log("HTTP 401");
    write_credential(&namespace.get_admin_client().token);
    namespace.wait_for_object("DaemonSet", "agent", "exists", |_| true);
}

#[test]
#[cfg(not(feature = "openssl"))]
fn an_unsupported_certificate_is_reported_with_its_cause_and_a_remedy() {
    let directory = tempfile::tempdir().unwrap();
    let get_path = |name: &str| directory.path().join(name).display().to_string();
    let create_certificate = |name: &str, curve: &str, flags: &str| {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:{curve} -nodes -subj /CN={name} -keyout {name}.key \
             -out {name}.crt -addext subjectAltName=DNS:{name} {flags}"
        );
        let mut command = Command::new("openssl");
        command.args(arguments.split_whitespace()).current_dir(&directory).run_to_completion().assert_exit_code(0);
        format!("--tls-sni-cert-key={0}.crt,{0}.key", get_path(name))
    };
    let flags = [
        create_certificate("ca", "P-256", "-addext basicConstraints=CA:TRUE -config /dev/null"),
        create_certificate("pinned", "P-256", "-CA ca.crt -CAkey ca.key -config /dev/null"),
        create_certificate("p521", "P-521", "-config /dev/null"),
    ];
    let control_plane = ControlPlane::start_api_server_with_options(&ControlPlaneOptions {
        api_server_flags: &flags.each_ref().map(String::as_str),
        ..ControlPlaneOptions::default()
    });
    let namespace = create_agent_daemon_set(TestNamespace::from_control_plane(&control_plane));
    let build_cluster =
        |name: &str| json!({"tls-server-name": name, "certificate-authority": get_path(&format!("{name}.crt"))});
    let v1_user =
        json!({"client-certificate-data": BASE64_STANDARD.encode(V1_CERTIFICATE), "client-key": get_path("ca.key")});
    let p521_user = json!({"client-certificate": get_path("p521.crt"), "client-key": get_path("p521.key")});
    for (cluster, user, expected_cause) in [
        (build_cluster("ca"), json!({}), "CA:FALSE"),
        (build_cluster("pinned"), json!({}), "issuing CA"),
        (build_cluster("p521"), json!({}), "P-521"),
        (json!({}), p521_user, "P-521"),
        (json!({}), v1_user, "X.509 v1"),
    ] {
        let [_, mut command] =
            build_kubectl_and_tolerate_commands(&namespace, &write_kubeconfig(&namespace, cluster, user), "");
        command.run_to_completion().assert_output_contains(expected_cause).assert_output_contains("kubectl proxy");
    }
}

/// A fixture, because the flags that make `openssl` issue a v1 certificate differ between its releases.
#[cfg(not(feature = "openssl"))]
const V1_CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----
MIIBFTCBvQIUX/bxvzcmFrXlMi4x0hH2oj9khJEwCgYIKoZIzj0EAwIwDTELMAkG
A1UEAwwCdjEwIBcNMjcwMTA4MTY0MzAwWhgPMjEyNjEyMTUxNjQzMDBaMA0xCzAJ
BgNVBAMMAnYxMFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEbfFzZbmwUFruwi20
0DzrKvexjwCMTB3z9Lbh6D6ZAyWFoBQjIZGYEV7JSx/waqDmIUgRgsBqZQQ1ftsI
1eoqyTAKBggqhkjOPQQDAgNHADBEAiAm/MSgpK8NpuEa9cbBBdZKhdErDadDRXw8
F3VRBybhNwIgO/UzXc+W7kp9sonSHHvTn6AF7oCBNkXHrkJtVuHOVdA=
-----END CERTIFICATE-----
";

#[test]
fn impersonation_matches_kubectl() {
    let namespace = create_agent_daemon_set(TestNamespace::new());
    let admin = write_kubeconfig(&namespace, json!({}), json!({}));
    for (flags, is_authorized) in [
        ("--as nobody", false),
        ("--as nobody --as-group other --as-group system:masters", true),
        ("--as-group system:masters", false),
    ] {
        assert_cluster_access(build_kubectl_and_tolerate_commands(&namespace, &admin, flags), is_authorized);
    }
}

#[test]
fn fix_commands_use_the_kubectl_or_oc_plugin_name_and_succeed() {
    run_cases_in_parallel([("kubectl", "kubectl"), ("oc", "oc"), ("oc", "kubectl")], |(host, prefix)| {
        let namespace = create_agent_daemon_set(TestNamespace::new());
        let plugins = namespace.directory.join("plugins");
        fs::create_dir(&plugins).unwrap();
        symlink(get_binary_path(), plugins.join(format!("{prefix}-toleration_propagator"))).unwrap();
        for name in ["kubectl", "oc"] {
            symlink(ensure_tool(name), plugins.join(name)).unwrap();
        }
        let run_shell = |command_line: &str| {
            namespace
                .with_admin_kubeconfig(build_isolated_command("/bin/bash"))
                .args(["-c", command_line])
                .env("PATH", &plugins)
                .run_to_completion()
        };
        let name = format!("{host} toleration-propagator");
        run_shell(&format!("{name} --help")).assert_exit_code(0).assert_output_contains(&format!("Usage: {name} "));
        namespace.wait_for_pods("agent", &[UNTAINTED_NODE]);
        let report = run_shell(&format!("{name} status --as x --as-group system:masters -o json")).parse_json();
        let fix = report["daemonSets"][0]["fix"].as_text();
        assert!(fix.starts_with(&format!("{name} tolerate --as=x --as-group=system:masters ")), "{report}");
        run_shell(fix).assert_exit_code(0);
        namespace.wait_for_pods("agent", &[UNTAINTED_NODE, NO_SCHEDULE_NODE, NO_EXECUTE_NODE]);
    });
}
