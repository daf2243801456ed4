//! Builds the `Authorization` header from a kubeconfig user or a pod's ServiceAccount token.
//!
//! Replaces kube's implementation, which runs an exec plugin twice, causing two login prompts, and rejects a token file
//! with a trailing newline.

use std::{
    fs,
    io::{IsTerminal, stdin},
    process::{Command, Stdio},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderValue;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use crate::error::{ErrorLocation, InputError, reject};

/// The kubelet rotates a pod's token long before the token expires.
const TOKEN_FILE_REFRESH_INTERVAL: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone)]
pub struct Credentials {
    auth_info: Arc<AuthInfo>,
    cached_token: Arc<Mutex<CachedToken>>,
}

#[derive(Default)]
struct CachedToken {
    header: Option<HeaderValue>,
    /// The client certificate and its private key, in PEM format.
    certificate: Option<(String, String)>,
    expires_at: Option<Timestamp>,
}

impl Credentials {
    /// Removes the exec plugin, auth provider and token file from `auth_info`, so that kube handles only TLS and
    /// impersonation. Stores the client certificate from an exec plugin in `auth_info`.
    pub fn extract_from_auth_info(auth_info: &mut AuthInfo) -> Result<Self, InputError> {
        let mut token = load_token(auth_info)?;
        let original_auth_info = Arc::new(auth_info.clone());
        auth_info.exec = None;
        auth_info.auth_provider = None;
        auth_info.token_file = None;
        if let Some((certificate, key)) = token.certificate.take() {
            auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
            auth_info.client_key_data = Some(BASE64_STANDARD.encode(key).into());
        }
        Ok(Self { auth_info: original_auth_info, cached_token: Arc::new(Mutex::new(token)) })
    }

    pub async fn get_header(&self) -> Result<Option<HeaderValue>, InputError> {
        let mut cached_token = self.cached_token.lock().await;
        if cached_token.header.is_some()
            && cached_token.expires_at.is_some_and(|expires_at| expires_at <= Timestamp::now())
        {
            if self.auth_info.token_file.is_some() {
                // If the file is unreadable, keep the cached token, which is probably still valid.
                if let Ok(renewed_token) = load_token(&self.auth_info) {
                    *cached_token = renewed_token;
                }
            } else {
                let auth_info = self.auth_info.clone();
                *cached_token = tokio::task::spawn_blocking(move || load_token(&auth_info))
                    .await
                    .with_location("the exec plugin failed")??;
            }
        }
        Ok(cached_token.header.clone())
    }

    /// Called after a 401. As in client-go, the next request runs the exec plugin or reads the token file again.
    pub async fn expire_header(&self, rejected_header: &HeaderValue) {
        let mut cached_token = self.cached_token.lock().await;
        // A concurrent request may have renewed the token already.
        if cached_token.header.as_ref() == Some(rejected_header) {
            cached_token.expires_at = Some(Timestamp::MIN);
        }
    }
}

fn load_token(auth_info: &AuthInfo) -> Result<CachedToken, InputError> {
    let has_certificate = auth_info.client_certificate.is_some() || auth_info.client_certificate_data.is_some();
    let token = auth_info.token.as_ref().map(ExposeSecret::expose_secret).filter(|token| !token.is_empty());
    if let Some(path) = &auth_info.token_file {
        let token = fs::read_to_string(path).with_location(format_args!("cannot read the token file {path}"))?;
        Ok(CachedToken {
            expires_at: Timestamp::now().checked_add(TOKEN_FILE_REFRESH_INTERVAL).ok(),
            ..build_token("Bearer", &token)?
        })
    } else if let Some(token) = token {
        build_token("Bearer", token)
    } else if let (Some(name), Some(password)) = (&auth_info.username, &auth_info.password) {
        build_token("Basic", &BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret())))
    } else if let Some(provider) = &auth_info.auth_provider {
        let Some(token) = provider.config.get("id-token") else {
            reject!("the auth-provider {} has no id-token; use an exec plugin instead", provider.name);
        };
        build_token("Bearer", token)
    } else if let Some(plugin) = &auth_info.exec
        && !has_certificate
    {
        let command = plugin.command.as_deref().unwrap_or_default();
        run_plugin(command, plugin).with_location(format_args!("the exec plugin {command}"))
    } else {
        Ok(CachedToken::default())
    }
}

fn build_token(scheme: &str, secret: &str) -> Result<CachedToken, InputError> {
    let mut header = HeaderValue::try_from(format!("{scheme} {}", secret.trim()))
        .with_location("the token is not a valid HTTP header value")?;
    header.set_sensitive(true);
    Ok(CachedToken { header: Some(header), ..CachedToken::default() })
}

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExecStatus {
    token: String,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

fn run_plugin(program: &str, plugin: &ExecConfig) -> Result<CachedToken, InputError> {
    // If stdin is not a terminal, it may contain the manifests, which the plugin must not consume.
    let is_interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never) && stdin().is_terminal();
    let mut request =
        json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": is_interactive}});
    if let Some(cluster) = &plugin.cluster {
        request["spec"]["cluster"] = json!(cluster);
    }
    let output = Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(plugin.env.iter().flatten().filter_map(|entry| entry.get("name").zip(entry.get("value"))))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| {
            InputError::new(format!("{error}\n{}", plugin.install_hint.as_deref().unwrap_or_default()).trim())
        })?;
    if !output.status.success() {
        reject!("{}", output.status);
    }
    // Discard the parse error, which could quote the token.
    let Ok(ExecCredential { status }) = serde_json::from_slice(&output.stdout) else {
        reject!("stdout is not an ExecCredential in JSON format");
    };
    Ok(CachedToken {
        certificate: status.client_certificate_data.zip(status.client_key_data),
        expires_at: status
            .expiration_timestamp
            .map(|time| time.parse())
            .transpose()
            .with_location("invalid expirationTimestamp")?,
        ..if status.token.is_empty() { CachedToken::default() } else { build_token("Bearer", &status.token)? }
    })
}
