//! Resolves the cluster, user and namespace by kubectl's rules.

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use kube::{
    Config,
    config::{AuthInfo, Kubeconfig, KubeconfigError},
};
use serde_json::Value;

use super::proxy;
use crate::{
    error::{ErrorLocation, InputError},
    manifest::{
        SourceFile, parse,
        parse::{Document, ParseLimits},
    },
    object::Json,
};

#[derive(Debug, Clone)]
pub struct ConnectionOptions {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub impersonate: Option<String>,
    pub impersonate_groups: Vec<String>,
    pub request_timeout: Duration,
    /// True for the sidecar. A Subscription can set `KUBECONFIG`, which must not redirect the sidecar to another
    /// cluster.
    pub prefers_in_cluster_config: bool,
}

/// Avoids `Config::infer`, which reads `KUBE_RS_DEBUG_*` variables that a Subscription could set.
pub fn find_config(options: &ConnectionOptions) -> Result<Config, InputError> {
    let is_explicit = options.kubeconfig.is_some() || options.context.is_some();
    let in_cluster_config = env::var_os("KUBERNETES_SERVICE_HOST").map(|_| Config::incluster());
    let mut config = match in_cluster_config {
        Some(Ok(config)) if options.prefers_in_cluster_config && !is_explicit => config,
        in_cluster_config => {
            let mut kubeconfig = read_kubeconfig(options.kubeconfig.as_ref())?;
            kubeconfig.current_context = options.context.clone().or(kubeconfig.current_context);
            match in_cluster_config {
                Some(result) if !is_explicit && kubeconfig.current_context.is_none() => {
                    result.with_location("cannot load the credentials of this pod's ServiceAccount")?
                }
                result => build_context_config(kubeconfig, result.and_then(Result::ok))?,
            }
        }
    };
    if let Some(namespace) = &options.namespace {
        config.default_namespace.clone_from(namespace);
    }
    if options.impersonate.is_some() {
        config.auth_info.impersonate.clone_from(&options.impersonate);
    }
    if !options.impersonate_groups.is_empty() {
        config.auth_info.impersonate_groups = Some(options.impersonate_groups.clone());
    }
    if config.auth_info.impersonate.is_none() && !options.impersonate_groups.is_empty() {
        return Err(InputError("--as-group requires a user to impersonate: add --as".into()));
    }
    Ok(config)
}

/// `explicit_path`, from `--kubeconfig`, must exist. Missing files in `KUBECONFIG` are skipped, and the first file that
/// sets a value takes precedence.
fn read_kubeconfig(explicit_path: Option<&PathBuf>) -> Result<Kubeconfig, InputError> {
    let paths: Vec<PathBuf> = match (explicit_path, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => vec![path.clone()],
        (None, Some(list)) => env::split_paths(&list).collect(),
        (None, None) => env::home_dir().map(|home_directory| home_directory.join(".kube/config")).into_iter().collect(),
    };
    let mut merged = Kubeconfig::default();
    for path in paths {
        let name = path.display().to_string();
        let bytes = match fs::read(&path) {
            Err(error) if explicit_path.is_none() && error.kind() == ErrorKind::NotFound => continue,
            bytes => {
                bytes.with_location(format_args!("no cluster is configured: cannot read the kubeconfig {name}"))?
            }
        };
        let file = parse_file(&SourceFile { name, bytes }, path.parent().unwrap_or(&path));
        merged = merged.merge(file.with_location("cannot read the kubeconfig")?).map_err(convert_kubeconfig_error)?;
    }
    Ok(merged)
}

/// Replaces `Kubeconfig::read_from`, which has no hook for [`normalize_entries`], rejects a context without `cluster`,
/// and resolves an empty path to `directory`. Its parse errors also quote the file, which can contain a token.
fn parse_file(file: &SourceFile, directory: &Path) -> Result<Kubeconfig, InputError> {
    const FILE_PATH_FIELDS: [(&str, &str); 5] = [
        ("clusters", "/cluster/certificate-authority"),
        ("users", "/user/client-certificate"),
        ("users", "/user/client-key"),
        ("users", "/user/tokenFile"),
        ("users", "/user/exec/command"),
    ];
    let documents = parse::parse_documents(&file.decode_text()?, &mut ParseLimits::with_duplicate_keys_allowed())
        .with_location(&file.name)?;
    let Some(Document { mut value, .. }) = documents.into_iter().next() else { return Ok(Kubeconfig::default()) };
    normalize_entries(&mut value);
    for (list, pointer) in FILE_PATH_FIELDS {
        let entries = value.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for path in entries.filter_map(|entry| entry.pointer_mut(pointer)) {
            // A command without a slash is resolved through `PATH`.
            if path.as_text().contains('/') || !pointer.ends_with("command") {
                *path = directory.join(path.as_text()).to_string_lossy().into();
            }
        }
    }
    // Drop the first part of the serde error, which quotes the invalid value and could expose a token.
    let mut config: Kubeconfig = serde_json::from_value(value).map_err(|error| {
        InputError::from_location(&file.name, error.to_string().rsplit(", ").next().unwrap_or_default())
    })?;
    config.current_context.take_if(|name| name.is_empty());
    Ok(config)
}

/// Rewrites the fields of `kubeconfig` that client-go accepts and kube rejects. In Go, an empty or null field equals an
/// absent field, and the base64 decoder skips line breaks.
fn normalize_entries(kubeconfig: &mut Value) {
    const SECTIONS: [(&str, &str); 5] = [
        ("clusters", "/cluster"),
        ("contexts", "/context"),
        ("users", "/user"),
        ("users", "/user/auth-provider"),
        ("users", "/user/exec"),
    ];
    for (list, pointer) in SECTIONS {
        for entry in kubeconfig.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let Some(Value::Object(fields)) = entry.pointer_mut(pointer) else { continue };
            for (name, value) in fields.iter_mut() {
                if let Value::String(text) = value
                    && name.ends_with("-data")
                {
                    *text = text.replace(['\r', '\n'], "");
                }
            }
            fields.retain(|_, value| !value.is_null() && *value != "");
            if list == "contexts" {
                fields.entry("cluster").or_insert("".into());
            }
        }
    }
}

fn build_context_config(kubeconfig: Kubeconfig, in_cluster_config: Option<Config>) -> Result<Config, InputError> {
    let context = kubeconfig.contexts.iter().find(|entry| Some(&entry.name) == kubeconfig.current_context.as_ref());
    let context = context.and_then(|entry| entry.context.clone()).unwrap_or_default();
    let cluster = kubeconfig.clusters.iter().find(|entry| entry.name == context.cluster);
    let has_proxy_url = cluster.and_then(|entry| entry.cluster.as_ref()?.proxy_url.as_ref()).is_some();

    let mut config = Config::try_from(kubeconfig).map_err(convert_kubeconfig_error)?;
    config.default_namespace = context
        .namespace
        .or(in_cluster_config.map(|config| config.default_namespace))
        .unwrap_or_else(|| "default".into());
    if config.cluster_url.scheme().is_none() {
        config.cluster_url =
            format!("http://{}", config.cluster_url).parse().with_location("invalid server URL in the kubeconfig")?;
    }
    // As in kubectl, credentials are sent only over TLS.
    if config.cluster_url.scheme_str() != Some("https") {
        let AuthInfo { impersonate, impersonate_groups, .. } = config.auth_info;
        config.auth_info = AuthInfo { impersonate, impersonate_groups, ..AuthInfo::default() };
    }
    if !has_proxy_url {
        let proxy_url = proxy::find_proxy_url(&config.cluster_url, |name| env::var(name).ok());
        config.proxy_url = proxy_url
            .map(|url| url.parse())
            .transpose()
            .with_location("invalid proxy URL in HTTPS_PROXY or HTTP_PROXY")?;
    }
    Ok(config)
}

fn convert_kubeconfig_error(error: KubeconfigError) -> InputError {
    match error {
        KubeconfigError::LoadContext(name) => InputError(format!("the kubeconfig has no context {name}")),
        KubeconfigError::CurrentContextNotSet => InputError(
            "no cluster is configured: no kubeconfig with a current context was found; \
             set KUBECONFIG, or pass --kubeconfig or --context"
                .into(),
        ),
        error => InputError::from_location("cannot use the kubeconfig", super::error::format_root_cause(&error)),
    }
}
