//! Running the built binary, without inheriting the caller's environment variables.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, OnceLock},
    thread,
};

use super::{process::CleanupGuard, wait_for_value, wait_until};

static BINARY_PATH: OnceLock<PathBuf> = OnceLock::new();

/// Removes the variables that cargo sets for this process. Inheriting them would make cargo rerun build scripts.
pub fn remove_cargo_variables(command: &mut Command) -> &mut Command {
    let is_cargo_variable =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR";
    for (name, _) in std::env::vars().filter(|(name, _)| is_cargo_variable(name)) {
        command.env_remove(name);
    }
    command
}

pub fn build_cargo_command(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    remove_cargo_variables(&mut cargo).args(arguments).current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo
}

/// Runs cargo with `cargo_arguments`, and returns the path of the built `toleration-propagator` binary.
pub fn build_binary(cargo_arguments: &[&str]) -> PathBuf {
    let mut cargo = build_cargo_command(cargo_arguments);
    let output = cargo
        .args(["--quiet", "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .run_to_completion()
        .assert_exit_code(0);
    let messages = output.stdout.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let mut executables = messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from));
    executables.find(|path| path.ends_with("toleration-propagator")).unwrap()
}

/// Sets the binary path for the demo and the benchmark: cargo does not define `CARGO_BIN_EXE_*` for examples.
pub fn set_binary_path(path: PathBuf) {
    BINARY_PATH.set(path).unwrap();
}

pub fn get_binary_path() -> &'static Path {
    BINARY_PATH.get_or_init(|| match std::env::var_os("PROPAGATOR_TEST_BINARY") {
        Some(path) => std::path::absolute(path).unwrap(),
        None => option_env!("CARGO_BIN_EXE_toleration-propagator").map(PathBuf::from).unwrap(),
    })
}

pub fn build_isolated_command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("KUBECONFIG", "/nonexistent").stdin(Stdio::null());
    command
}

/// Builds a command that runs the binary with the whitespace-separated arguments in `command_line`.
pub fn build_propagator_command(command_line: &str) -> Command {
    let mut command = build_isolated_command(get_binary_path());
    command.args(command_line.split_whitespace());
    command
}

#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> Self {
        assert_eq!(self.exit_code, Some(expected_code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_output_contains(self, text: &str) -> Self {
        assert!(
            self.get_combined_output().contains(text),
            "expected {text:?} in the output:\n{}",
            self.get_combined_output()
        );
        self
    }

    #[track_caller]
    pub fn assert_output_excludes(self, text: &str) -> Self {
        assert!(
            !self.get_combined_output().contains(text),
            "unexpected {text:?} in the output:\n{}",
            self.get_combined_output()
        );
        self
    }

    pub fn get_combined_output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub trait CommandRunner {
    fn run_to_completion(&mut self) -> CommandOutput;
    /// Spawns the command with `--listen` on an ephemeral port, and captures its stderr.
    fn spawn_sidecar(&mut self) -> SidecarProcess;
}

impl CommandRunner for Command {
    fn run_to_completion(&mut self) -> CommandOutput {
        let output = self.output().unwrap();
        let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
        CommandOutput {
            exit_code: output.status.code(),
            stdout: decode_utf8(output.stdout),
            stderr: decode_utf8(output.stderr),
        }
    }

    fn spawn_sidecar(&mut self) -> SidecarProcess {
        SidecarProcess::spawn_command(self.arg("--listen=127.0.0.1:0"))
    }
}

pub fn send_http_get(port: u16, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// Dropping it sends SIGKILL.
pub struct SidecarProcess {
    child: Child,
    guard: CleanupGuard,
    log: Arc<Mutex<String>>,
}

impl SidecarProcess {
    /// Spawns `command` with unchanged arguments, and captures its stderr.
    pub fn spawn_command(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let (lines, shared_log) = (BufReader::new(child.stderr.take().unwrap()).lines(), log.clone());
        thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| *shared_log.lock().unwrap() += &(line + "\n"));
        });
        Self { guard: CleanupGuard::watch_process(child.id()), child, log }
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    pub fn get_log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log contains {text:?}"), || self.get_log().contains(text));
    }

    pub fn fetch_endpoint(&self, path: &str) -> (u16, String) {
        let port = wait_for_value("the sidecar logs its listen address", || {
            let log = self.get_log();
            assert!(
                !log.contains("panicked") && !log.contains("ERROR"),
                "the sidecar's log contains a panic or an ERROR line"
            );
            log.split_once("listening on 127.0.0.1:")?
                .1
                .split(|c: char| !c.is_ascii_digit())
                .next()?
                .parse::<u16>()
                .ok()
        });
        send_http_get(port, path)
    }

    pub fn is_ready(&self) -> bool {
        self.fetch_endpoint("/readyz").0 == 200
    }

    #[track_caller]
    pub fn wait_until_ready(self) -> Self {
        wait_until("the sidecar is Ready", || self.is_ready());
        self
    }

    pub fn get_metric(&self, name: &str) -> i64 {
        let (metrics, prefix) = (self.fetch_endpoint("/metrics").1, format!("toleration_propagator_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn terminate_process(mut self) -> ExitStatus {
        assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", self.get_pid())]).status().unwrap().success());
        self.guard.cancel_cleanup();
        wait_for_value("the sidecar has exited", || self.child.try_wait().unwrap())
    }
}

impl Drop for SidecarProcess {
    fn drop(&mut self) {
        self.guard.cancel_cleanup();
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- the sidecar's log\n{}", self.get_log());
        }
    }
}
