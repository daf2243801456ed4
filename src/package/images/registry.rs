//! Fetches image digests from registries, using the credentials stored by `podman login` and `docker login`.

use std::{collections::BTreeMap, error::Error, net::IpAddr, time::Duration};

use docker_credential::DockerCredential;
use futures::{StreamExt, stream};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol},
    errors::{OciDistributionError, OciErrorCode},
    secrets::RegistryAuth,
};

use crate::error::{ErrorLocation, InputError, reject};

const MAX_CONCURRENT_REQUESTS: usize = 8;

/// Returns the digest of each of `images`, which is the manifest list's digest for a multi-platform image. `timeout`
/// applies per image. The error lists every image that failed.
pub fn fetch_digests(images: &[&String], timeout: Duration) -> Result<BTreeMap<String, String>, InputError> {
    let references: Vec<Reference> =
        images.iter().map(|image| image.parse().with_location(image)).collect::<Result<_, _>>()?;
    let mut credentials = BTreeMap::new();
    for reference in &references {
        credentials.entry(reference.registry()).or_insert_with(|| load_credentials(reference.registry()));
    }
    #[allow(deprecated, reason = "the Kubernetes client is built with the same crypto provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let build_client =
        |protocol| Client::try_from(ClientConfig { protocol, ..ClientConfig::default() }).with_location("--pin");
    let https_client = build_client(ClientProtocol::Https)?;
    let http_client = build_client(ClientProtocol::Http)?;
    let fetch_digest = async |reference: &Reference| {
        let auth = credentials.get(reference.registry()).unwrap_or(&RegistryAuth::Anonymous);
        let result = match https_client.fetch_manifest_digest(reference, auth).await {
            // Fall back to HTTP for a loopback registry, as Docker does.
            Err(OciDistributionError::RequestError(_)) if is_loopback(reference.registry()) => {
                http_client.fetch_manifest_digest(reference, auth).await
            }
            result => result,
        };
        result.map_err(|error| format_registry_error(&error, reference.registry()))
    };
    let requests = stream::iter(images.iter().zip(&references)).map(async |(image, reference)| {
        let result = tokio::time::timeout(timeout, fetch_digest(reference)).await;
        (image, result.unwrap_or_else(|_| Err(format!("timed out after {timeout:?}; see --request-timeout"))))
    });
    let mut digests = BTreeMap::new();
    let mut failures = Vec::new();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().with_location("--pin")?;
    runtime.block_on(requests.buffer_unordered(MAX_CONCURRENT_REQUESTS).for_each(|(image, result)| {
        match result {
            Ok(digest) => {
                tracing::info!("pinned {} of {}: {image} resolves to {digest}", digests.len() + 1, images.len());
                digests.insert((*image).clone(), digest);
            }
            Err(cause) => failures.push(format!("cannot pin {image}: {cause}")),
        }
        std::future::ready(())
    }));
    runtime.shutdown_background();
    if !failures.is_empty() {
        failures.sort();
        reject!("{}\nIf a listed string is not an image reference, exclude it with --not-image", failures.join("\n"));
    }
    Ok(digests)
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn load_credentials(registry: &str) -> RegistryAuth {
    // Docker stores the credentials for `docker.io` under a legacy URL.
    let docker_key = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    match docker_credential::get_podman_credential(registry).or_else(|_| docker_credential::get_credential(docker_key))
    {
        Ok(DockerCredential::UsernamePassword(user, password)) => RegistryAuth::Basic(user, password),
        Ok(DockerCredential::IdentityToken(token)) => RegistryAuth::Basic("<token>".to_owned(), token),
        Err(_) => RegistryAuth::Anonymous,
    }
}

fn format_registry_error(error: &OciDistributionError, registry: &str) -> String {
    match error {
        OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_) => {
            format!("not authorized; log in to {registry} with podman login or docker login, or check the image name")
        }
        OciDistributionError::RegistryError { envelope, .. }
            if envelope
                .errors
                .iter()
                .any(|error| matches!(error.code, OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown)) =>
        {
            "not found: the registry has no such image or tag".to_owned()
        }
        _ => {
            let causes = std::iter::successors(Some::<&dyn Error>(error), |error| (*error).source());
            causes.last().map_or_default(ToString::to_string)
        }
    }
}
