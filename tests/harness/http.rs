//! A minimal HTTP/1.1 server for the proxy and the webhook.

use std::{
    io::{self, BufRead, Write},
    net::{TcpListener, TcpStream},
    thread,
};

pub struct HttpRequest {
    pub method: String,
    pub path: String,
    headers: Vec<String>,
    pub body: Vec<u8>,
}

impl HttpRequest {
    pub fn from_stream(stream: &mut impl BufRead) -> Option<Self> {
        let headers: Vec<String> = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let mut request_line = headers.first()?.split(' ').map(str::to_owned);
        let (method, path) = (request_line.next()?, request_line.next()?);
        let mut request = Self { method, path, headers, body: Vec::new() };
        request.body = vec![0; request.get_header("content-length").parse().unwrap_or(0)];
        stream.read_exact(&mut request.body).ok()?;
        Some(request)
    }

    pub fn get_header(&self, name: &str) -> &str {
        let mut pairs = self.headers.iter().filter_map(|line| line.split_once(": "));
        pairs.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
    }

    pub fn is_watch(&self) -> bool {
        self.path.contains("watch=true")
    }
}

pub fn write_response(stream: &mut impl Write, status_code: u16, body: &str) -> io::Result<()> {
    let head =
        format!("HTTP/1.1 {status_code} X\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all((head + body).as_bytes())?;
    stream.flush()
}

/// Listens on loopback, and calls `handler` on a new thread for each connection. Returns the port.
pub fn serve_connections(handler: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handler = handler.clone();
            let _ = stream.set_nodelay(true);
            thread::spawn(move || handler(stream));
        }
    });
    port
}
