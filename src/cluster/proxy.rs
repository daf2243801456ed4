//! Selects the proxy for an API server URL from the environment variables, by kubectl's rules.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

pub fn find_proxy_url(server: &Uri, get_variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let get_variable_in_any_case = |name: &str| {
        [name.to_owned(), name.to_lowercase()]
            .iter()
            .find_map(|name| get_variable(name).filter(|value| !value.is_empty()))
    };
    let (name, default_port) =
        if server.scheme_str() == Some("https") { ("HTTPS_PROXY", 443) } else { ("HTTP_PROXY", 80) };
    let proxy = get_variable_in_any_case(name)?;
    if is_loopback(server) {
        return None;
    }
    // hyper's matcher supports neither `host:port` nor `*.domain` in `NO_PROXY`.
    let port = format!(":{}", server.port_u16().unwrap_or(default_port));
    let no_proxy = get_variable_in_any_case("NO_PROXY").unwrap_or_default();
    let excluded_hosts: Vec<&str> = (no_proxy.split(',').map(str::trim))
        .map(|entry| entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['[', ']']))
        .map(|host| host.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(host))
        .collect();
    let matcher = Matcher::builder().all("http://proxy").no(excluded_hosts.join(",")).build_lossy();
    matcher.intercept(server).map(|_| proxy)
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_matching_follows_kubectl() {
        for (server, no_proxy, is_proxied) in [
            ("https://api.example.com:6443", "", true),
            ("https://api.example.com:6443", "other.example,", true),
            ("https://api.example.com:6443", "other.example, example.com,", false),
            ("https://api.example.com:6443", "*.example.com", false),
            ("https://api.example.com:6443", "api.example.com:6443", false),
            ("https://api.example.com:6443", "api.example.com:443", true),
            ("https://api.example.com", "api.example.com:443", false),
            ("https://192.0.2.7:6443", "192.0.2.0/24", false),
            ("https://[2001:db8::1]:6443", "[2001:db8::1]:6443", false),
            ("https://localhost:6443", "", false),
            ("https://[::1]:6443", "", false),
            ("http://api.example.com", "", false),
        ] {
            let get_variable = |name: &str| match name {
                "HTTPS_PROXY" => Some(String::new()),
                "https_proxy" => Some("proxy.example:3128".to_owned()),
                "NO_PROXY" => Some(no_proxy.to_owned()),
                _ => None,
            };
            assert_eq!(
                find_proxy_url(&server.parse().unwrap(), get_variable).is_some(),
                is_proxied,
                "{server} {no_proxy}"
            );
        }
    }
}
