//! A loopback proxy in front of the real API server, which injects network faults.

use std::{
    io::{self, BufReader, Read, Write},
    net::{Shutdown, TcpStream},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use serde_json::json;

use super::{
    client::ApiClient,
    http::{self, HttpRequest},
};

const TOKEN_PATH_PREFIX: &str = "/token/";

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    None,
    /// Close the connection without forwarding the request.
    DropRequest,
    /// Forward the request, and close the connection without a response.
    DropResponse,
    /// Send a partial response, and reset the connection.
    ResetConnection,
    /// Keep the connection open, and send nothing.
    StallConnection,
    ErrorStatus(u16),
    /// Respond with 429 and `Retry-After: 1`, as API Priority and Fairness does.
    Throttle,
}

type FaultRule = Arc<dyn Fn(&HttpRequest) -> Fault + Send + Sync>;

struct ProxyState {
    upstream: ApiClient,
    fault_rule: Mutex<FaultRule>,
    connections: Mutex<Vec<Weak<TcpStream>>>,
    /// Connections from an earlier epoch are stalled.
    epoch: AtomicUsize,
}

pub struct FaultProxy {
    pub url: String,
    state: Arc<ProxyState>,
}

impl FaultProxy {
    pub fn start_server(upstream: &ApiClient) -> Self {
        let rule: FaultRule = Arc::new(|_| Fault::None);
        let state = Arc::new(ProxyState {
            upstream: upstream.clone(),
            fault_rule: Mutex::new(rule),
            connections: Mutex::default(),
            epoch: 0.into(),
        });
        let handler_state = state.clone();
        let port = http::serve_connections(move |stream| {
            let stream = Arc::new(stream);
            handler_state.connections.lock().unwrap().push(Arc::downgrade(&stream));
            let _ = handler_state.handle_connection(&stream);
        });
        Self { url: format!("http://127.0.0.1:{port}"), state }
    }

    /// `rule` runs before each request is forwarded, so it can also inject a concurrent change.
    pub fn set_fault_rule(&self, rule: impl Fn(&HttpRequest) -> Fault + Send + Sync + 'static) {
        *self.state.fault_rule.lock().unwrap() = Arc::new(rule);
    }

    pub fn clear_fault_rule(&self) {
        self.set_fault_rule(|_| Fault::None);
    }

    pub fn close_connections(&self) {
        for stream in self.state.connections.lock().unwrap().drain(..).filter_map(|stream| stream.upgrade()) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn stall_connections(&self) {
        self.state.epoch.fetch_add(1, Ordering::SeqCst);
    }
}

/// Clients send no `Authorization` header over plain HTTP, so the proxy takes the token from a path prefix.
/// An `https` URL is returned unchanged.
pub fn add_token_to_proxy_url(server_url: &str, token: &str) -> String {
    if server_url.starts_with("http://") {
        format!("{server_url}{TOKEN_PATH_PREFIX}{token}")
    } else {
        server_url.to_owned()
    }
}

/// Removes the prefix of [`add_token_to_proxy_url`] from `request.path`.
fn take_token(request: &mut HttpRequest) -> Option<String> {
    let (token, path) = request.path.strip_prefix(TOKEN_PATH_PREFIX)?.split_once('/')?;
    let token = token.to_owned();
    request.path = format!("/{path}");
    Some(token)
}

impl ProxyState {
    fn handle_connection(&self, mut stream: &TcpStream) -> io::Result<()> {
        let initial_epoch = self.epoch.load(Ordering::SeqCst);
        let is_stalled = || self.epoch.load(Ordering::SeqCst) != initial_epoch;
        let mut reader = BufReader::new(stream);
        while let Some(mut request) = HttpRequest::from_stream(&mut reader) {
            let token = take_token(&mut request).unwrap_or_default();
            let rule = self.fault_rule.lock().unwrap().clone();
            let fault = if is_stalled() { Fault::StallConnection } else { rule(&request) };
            match fault {
                Fault::DropRequest => break,
                Fault::StallConnection => return stall_connection(stream),
                Fault::ErrorStatus(code) => {
                    http::write_response(
                        &mut stream,
                        code,
                        &json!({"kind": "Status", "status": "Failure", "code": code, "message": "injected"})
                            .to_string(),
                    )?;
                    continue;
                }
                Fault::Throttle => {
                    stream.write_all(b"HTTP/1.1 429 X\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n")?;
                    continue;
                }
                _ => {}
            }
            let upstream = self.upstream.with_token(&token);
            let response = upstream
                .send_request(&request.method, &request.path, request.get_header("content-type"), &request.body)
                .map_err(io::Error::other)?;
            if matches!(fault, Fault::DropResponse) {
                break;
            }
            write!(
                stream,
                "HTTP/1.1 {} X\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n",
                response.status().as_u16()
            )?;
            if matches!(fault, Fault::ResetConnection) {
                stream.write_all(b"ff\r\n{\"kind\":")?;
                // Closing with a zero linger time sends RST instead of FIN.
                return socket2::SockRef::from(stream).set_linger(Some(std::time::Duration::ZERO));
            }
            let (mut body, mut chunk) = (response.into_body().into_reader(), vec![0; 1 << 16]);
            loop {
                let length = body.read(&mut chunk)?;
                if is_stalled() {
                    return stall_connection(stream);
                }
                stream.write_all(&[format!("{length:x}\r\n").as_bytes(), &chunk[..length], b"\r\n"].concat())?;
                if length == 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Blocks until the client closes the connection.
fn stall_connection(mut stream: &TcpStream) -> io::Result<()> {
    io::copy(&mut stream, &mut io::sink()).map(drop)
}
