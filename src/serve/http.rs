//! The HTTP server for `/healthz`, `/readyz` and `/metrics`.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

use crate::{
    error::{ErrorLocation, InputError},
    flags::ListenAddress,
};

/// The readiness state and the metrics that a process exposes to the kubelet and to Prometheus.
pub trait Endpoints: Send + Sync + 'static {
    /// Returns the unmet condition as the error if the process is not ready.
    fn check_readiness(&self) -> Result<(), &'static str>;
    fn registry(&self) -> &Registry;
}

fn build_response(endpoints: &dyn Endpoints, path: &str) -> Response<String> {
    let mut content_type = "text/plain";
    let (status, body) = match (path, endpoints.check_readiness()) {
        ("/readyz", Err(reason)) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        ("/healthz" | "/readyz", _) => (StatusCode::OK, "ok\n".to_owned()),
        ("/metrics", _) => {
            content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            let mut text = String::new();
            (
                encode(&mut text, endpoints.registry()).map_or(StatusCode::INTERNAL_SERVER_ERROR, |()| StatusCode::OK),
                text,
            )
        }
        _ => (StatusCode::NOT_FOUND, "not found; use /healthz, /readyz or /metrics\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, http::HeaderValue::from_static(content_type));
    response
}

/// Binds `listen_address` and returns. Requests are served by a background task.
pub async fn start_http_server(
    listen_address: &ListenAddress,
    endpoints: Arc<dyn Endpoints>,
) -> Result<(), InputError> {
    let error_context = format!("cannot listen on port {}", listen_address.get_port());
    let listener = TcpListener::bind(listen_address.0.as_slice()).await.with_location(&error_context)?;
    tracing::info!("listening on {}", listener.local_addr().with_location(&error_context)?);
    tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // The likely cause is file descriptor exhaustion. Sleep to avoid a busy loop.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let endpoints = endpoints.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(build_response(&*endpoints, request.uri().path())))
            });
            // The timer enables hyper's header read timeout, which closes idle connections.
            tokio::spawn(
                http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    Ok(())
}
