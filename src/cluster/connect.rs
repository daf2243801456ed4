//! Builds the client: proxy, TLS, gzip, credentials, retries, and a timeout on every request.

use std::{io, time::Duration};

use futures::FutureExt;
use http::{Request, Response, StatusCode, Uri, header::AUTHORIZATION};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{Connect, HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_http::decompression::DecompressionLayer;

use super::{
    api::Api,
    credentials::Credentials,
    error::format_root_cause,
    kubeconfig::{ConnectionOptions, find_config},
    retry_policy::RequestRetryPolicy,
    tls_error::explain_tls_error,
};
use crate::error::{ErrorLocation, InputError};

pub fn connect_to_cluster(options: &ConnectionOptions) -> Result<Api, InputError> {
    let mut config = find_config(options)?;
    let credentials = Credentials::extract_from_auth_info(&mut config.auth_info)?;
    if config.accept_invalid_certs || config.cluster_url.scheme_str() == Some("http") {
        // Without `root_cert`, kube loads the system's CA certificates even if no certificate is verified. That fails
        // in an image that has none.
        config.root_cert.get_or_insert_default();
    }
    let namespace = config.default_namespace.clone();
    let transport = build_transport(config, credentials, options.request_timeout)
        .map_err(|error| format_root_cause(&*error))
        .with_location("cannot configure the connection to the API server")?;
    Ok(Api::new(add_timeout_and_retries(transport, options.request_timeout)?, namespace))
}

fn build_transport(config: Config, credentials: Credentials, request_timeout: Duration) -> Result<Client, BoxError> {
    // kube's default connector does not disable Nagle's algorithm, which adds 40 ms at startup.
    let mut http_connector = HttpConnector::new();
    http_connector.enforce_http(false);
    http_connector.set_nodelay(true);
    http_connector.set_connect_timeout(Some(request_timeout / 4));
    let tcp_connector = match &config.proxy_url {
        Some(proxy) => BoxCloneSyncService::new(
            build_proxy_tunnel(proxy, &config.cluster_url, http_connector)?.map_err(io::Error::other),
        ),
        None => BoxCloneSyncService::new(http_connector.map_err(io::Error::other)),
    };
    #[cfg(feature = "openssl")]
    let tls_connector = config.openssl_https_connector_with_connector(tcp_connector)?;
    #[cfg(not(feature = "openssl"))]
    let tls_connector = {
        install_crypto_provider();
        config.rustls_https_connector_with_connector(tcp_connector).map_err(explain_tls_error)?
    };
    // Idle connections expire before `request_timeout`, so a retry after a timeout opens a new connection.
    let pool = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(request_timeout * 3 / 4)
        .build(tls_connector);
    // The API server compresses only responses above 128 kB, and kube disables compression for watches.
    let decompression = DecompressionLayer::new().gzip(!config.disable_compression);
    let service = ServiceBuilder::new()
        .layer(decompression)
        .layer(config.base_uri_layer())
        .layer(config.extra_headers_layer()?)
        .service_fn(move |request| send_authorized_request(pool.clone(), credentials.clone(), request));
    Ok(Client::new(service, config.default_namespace))
}

async fn send_authorized_request(
    pool: legacy::Client<impl Connect + Clone + Send + Sync + 'static, Body>,
    credentials: Credentials,
    mut request: Request<Body>,
) -> Result<Response<Incoming>, BoxError> {
    let header = credentials.get_header().await?;
    if let Some(header) = &header {
        request.headers_mut().insert(AUTHORIZATION, header.clone());
    }
    let response = pool.request(request).await.map_err(explain_tls_error)?;
    if let Some(header) = &header
        && response.status() == StatusCode::UNAUTHORIZED
    {
        credentials.expire_header(header).await;
    }
    Ok(response)
}

/// Prefers X25519. The default order of `ring` starts with P-384, whose key exchange takes ten times the CPU time.
#[cfg(not(feature = "openssl"))]
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but the other provider is much larger")]
fn install_crypto_provider() {
    use rustls::crypto::{
        CryptoProvider,
        ring::{default_provider, kx_group},
    };
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    // Fails only if a provider is already installed.
    let _ = CryptoProvider { kx_groups, ..default_provider() }.install_default();
}

fn build_proxy_tunnel(
    proxy: &Uri,
    cluster: &Uri,
    http_connector: HttpConnector,
) -> Result<Tunnel<HttpConnector>, BoxError> {
    let intercept = Matcher::builder().all(proxy.to_string()).build_lossy().intercept(cluster);
    let proxy = intercept
        .filter(|proxy| proxy.uri().scheme_str() == Some("http"))
        .ok_or("only http:// proxies are supported")?;
    let mut tunnel = Tunnel::new(proxy.uri().clone(), http_connector);
    if let Some(authorization) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(authorization.clone());
    }
    Ok(tunnel)
}

/// Applies `timeout` to each request, including its retries and its response body. The body of a watch is exempt,
/// because the watcher has a separate timeout.
fn add_timeout_and_retries(transport: Client, timeout: Duration) -> Result<Client, InputError> {
    let namespace = transport.default_namespace().to_owned();
    let policy = RequestRetryPolicy::new().with_location("invalid retry policy")?;
    let retry_service = ServiceBuilder::new().retry(policy).service_fn(move |request| {
        let transport = transport.clone();
        async move { transport.send(request).await.map_err(BoxError::from) }
    });
    let timeout_service = tower::service_fn(move |mut request: Request<Body>| {
        let is_watch = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        request.headers_mut().insert(http::header::USER_AGENT, http::HeaderValue::from_static(USER_AGENT));
        let response_future = retry_service.clone().oneshot(request).boxed();
        let buffered_response = async move {
            let response = response_future.await?;
            if is_watch && response.status().is_success() {
                return Ok::<_, BoxError>(response);
            }
            let (head, body) = response.into_parts();
            Ok(Response::from_parts(head, Body::from(body.collect().await?.to_bytes())))
        };
        async move {
            tokio::time::timeout(timeout, buffered_response)
                .await
                .map_err(|_| format!("no response within {timeout:?}"))?
        }
    });
    Ok(Client::new(timeout_service, namespace))
}

const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
