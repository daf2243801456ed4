//! A real container registry on loopback that requires basic authentication.

use std::{fs, path::PathBuf, process::Command};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Value, json};
use toleration_propagator::object::compute_sha256;

use super::{
    process::{CleanupGuard, TempDirectory, find_free_port},
    wait_until,
};

const CREDENTIALS: &str = "vendor:open-sesame";
/// [`CREDENTIALS`], hashed with `htpasswd -B`.
const HTPASSWD_ENTRY: &str = "vendor:$2y$04$CgxPAaJ1LCqgGjCIOFq4zOBg5qNxsVCtKlFQRGIiFXeUeXMym0o.S";
const MANIFEST_MEDIA_TYPE: &str = "application/vnd.docker.distribution.manifest.v2+json";
const MANIFEST_LIST_MEDIA_TYPE: &str = "application/vnd.docker.distribution.manifest.list.v2+json";

pub struct TestRegistry {
    pub host: String,
    agent: ureq::Agent,
    _server: CleanupGuard,
    _temp_directory: TempDirectory,
}

/// Returns the installed `docker-registry`, or extracts Debian's package into `temp_directory`, which does not
/// require root. conda-forge has no registry package.
fn ensure_registry_binary(temp_directory: &TempDirectory) -> PathBuf {
    let installed_path = PathBuf::from("/usr/bin/docker-registry");
    if installed_path.exists() {
        return installed_path;
    }
    let script = "apt-get download -qq docker-registry && dpkg-deb --extract docker-registry*.deb .";
    let exit_status = Command::new("sh").args(["-c", script]).current_dir(&temp_directory.path).status().unwrap();
    assert!(
        exit_status.success(),
        "cannot download or extract docker-registry; install CNCF's distribution registry as {}",
        installed_path.display()
    );
    temp_directory.path.join("usr/bin/docker-registry")
}

impl TestRegistry {
    pub fn start_server() -> Self {
        let (temp_directory, host) = (TempDirectory::new(), format!("127.0.0.1:{}", find_free_port()));
        let resolve_path = |name: &str| temp_directory.path.join(name);
        let config = json!({"version": "0.1", "http": {"addr": host}, "storage": {"filesystem": {"rootdirectory": resolve_path("data")}},
            "auth": {"htpasswd": {"realm": "test", "path": resolve_path("htpasswd")}}});
        fs::write(resolve_path("htpasswd"), HTPASSWD_ENTRY).unwrap();
        fs::write(resolve_path("config.yaml"), config.to_string()).unwrap();
        let arguments = ["serve".to_owned(), resolve_path("config.yaml").display().to_string()];
        let server =
            CleanupGuard::spawn_server(&ensure_registry_binary(&temp_directory), &arguments, &resolve_path("log"));
        wait_until("the registry accepts connections", || std::net::TcpStream::connect(&host).is_ok());
        Self {
            host,
            agent: ureq::Agent::config_builder().proxy(None).build().into(),
            _server: server,
            _temp_directory: temp_directory,
        }
    }

    /// Returns the credentials in the file format of `docker login` and `podman login`.
    pub fn build_auth_file(&self) -> String {
        json!({"auths": {&self.host: {"auth": BASE64.encode(CREDENTIALS)}}}).to_string()
    }

    /// Pushes an image for two architectures, and returns the digest of its manifest list.
    pub fn push_image(&self, repository: &str, tag: &str) -> String {
        let (base_url, authorization) =
            (format!("http://{}/v2/{repository}", self.host), format!("Basic {}", BASE64.encode(CREDENTIALS)));
        let upload_json = |build_url: &dyn Fn(&str) -> String, media_type: &str, content: Value| {
            let body = content.to_string();
            let digest = format!("sha256:{}", compute_sha256(&body));
            self.agent
                .put(build_url(&digest))
                .header("Authorization", &authorization)
                .content_type(media_type)
                .send(&body)
                .unwrap();
            json!({"mediaType": media_type, "size": body.len(), "digest": digest})
        };
        let push_manifest = |architecture: &str| {
            let upload = self
                .agent
                .post(format!("{base_url}/blobs/uploads/"))
                .header("Authorization", &authorization)
                .send_empty()
                .unwrap();
            let location = upload.headers()["Location"].to_str().unwrap();
            let platform =
                json!({"architecture": architecture, "os": "linux", "variant": format!("{repository}-{tag}")});
            let config = upload_json(
                &|digest| format!("{location}&digest={digest}"),
                "application/octet-stream",
                platform.clone(),
            );
            let manifest =
                json!({"schemaVersion": 2, "mediaType": MANIFEST_MEDIA_TYPE, "config": config, "layers": []});
            let mut entry =
                upload_json(&|digest| format!("{base_url}/manifests/{digest}"), MANIFEST_MEDIA_TYPE, manifest);
            entry["platform"] = platform;
            entry
        };
        let manifest_list = json!({"schemaVersion": 2, "mediaType": MANIFEST_LIST_MEDIA_TYPE, "manifests": [push_manifest("amd64"), push_manifest("arm64")]});
        upload_json(&|_| format!("{base_url}/manifests/{tag}"), MANIFEST_LIST_MEDIA_TYPE, manifest_list)["digest"]
            .as_str()
            .unwrap()
            .to_owned()
    }
}
