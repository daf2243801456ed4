//! Server processes and temporary directories that are cleaned up when this process exits, even abnormally.
//!
//! Each has a watchdog shell that blocks on a pipe from this process, and cleans up at EOF. The pipe closes
//! on drop, and also if the process exits without running destructors, such as on SIGINT or SIGKILL.

use std::{
    ffi::OsStr,
    fs::File,
    io::Write,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
};

pub struct CleanupGuard(Child);

impl CleanupGuard {
    fn new(script: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>, stderr: Stdio) -> Self {
        let mut shell = Command::new("sh");
        // A separate process group prevents the terminal's SIGINT from killing the shell before the cleanup.
        shell.args(["-c", script, "guard"]).args(arguments).process_group(0);
        Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(stderr).spawn().unwrap())
    }

    /// Kills the child process `pid` if this process exits first. See [`Self::cancel_cleanup`].
    pub fn watch_process(pid: u32) -> Self {
        Self::new(r#"read -r _ || kill -KILL "$1""#, [pid.to_string()], Stdio::null())
    }

    /// Call this before reaping the child process, because its PID can then be reused.
    pub fn cancel_cleanup(&mut self) {
        let _ = self.0.stdin.take().map(|mut pipe| pipe.write_all(b"\n"));
    }

    pub fn spawn_server(program: &Path, arguments: &[String], log_path: &Path) -> Self {
        let command_line = [program.as_os_str()].into_iter().chain(arguments.iter().map(OsStr::new));
        let log_file = File::options().create(true).append(true).open(log_path).unwrap();
        Self::new(r#""$@" </dev/null & read -r _; kill -KILL $! 2>/dev/null; wait"#, command_line, log_file.into())
    }
}

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        // `Child::wait` closes stdin first, which triggers the cleanup.
        let _ = self.0.wait();
    }
}

pub struct TempDirectory {
    pub path: PathBuf,
    _guard: CleanupGuard,
}

impl TempDirectory {
    pub fn new() -> Self {
        let path = tempfile::Builder::new().prefix("propagator-").tempdir().unwrap().keep();
        // Retry once, because a server that is being killed may still write to the directory.
        let guard = CleanupGuard::new(r#"read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#, [&path], Stdio::null());
        Self { path, _guard: guard }
    }
}

/// Returns a free port below the ephemeral range, so that no outgoing connection takes it before the server binds it.
pub fn find_free_port() -> u16 {
    static NEXT_PORT_OFFSET: AtomicU16 = AtomicU16::new(0);
    let process_offset = u16::try_from(std::process::id() % 200).unwrap() * 100;
    let candidates = (0..20_000)
        .map(|_| 10_000 + (process_offset + NEXT_PORT_OFFSET.fetch_add(1, Ordering::Relaxed) % 20_000) % 20_000);
    candidates.into_iter().find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
