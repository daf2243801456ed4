//! A blocking client of the API server. It shares no request code with the product.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use toleration_propagator::object::kinds::Resource;
use ureq::{
    Agent, Body,
    http::{Request, Response},
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::Json;

pub const APPLY_PATCH_TYPE: &str = "application/apply-patch+yaml";
pub const MERGE_PATCH_TYPE: &str = "application/merge-patch+json";
pub const JSON_PATCH_TYPE: &str = "application/json-patch+json";

/// The custom kinds that tests use, as `(kind, api_version, plural, is_namespaced)`.
const CUSTOM_KINDS: [(&str, &str, &str, bool); 9] = [
    ("ChartConfig", "config.example.com/v1alpha1", "chartconfigs", true),
    ("AgentConfig", "config.example.com/v1alpha1", "agentconfigs", true),
    ("Subscription", "operators.coreos.com/v1alpha1", "subscriptions", true),
    ("ClusterServiceVersion", "operators.coreos.com/v1alpha1", "clusterserviceversions", true),
    ("CatalogSource", "operators.coreos.com/v1alpha1", "catalogsources", true),
    ("OperatorGroup", "operators.coreos.com/v1", "operatorgroups", true),
    ("CephCluster", "ceph.rook.io/v1", "cephclusters", true),
    ("SecurityContextConstraints", "security.openshift.io/v1", "securitycontextconstraints", false),
    ("SecretClass", "secrets.stackable.tech/v1alpha1", "secretclasses", false),
];

pub fn resolve_resource(kind: &str) -> Resource {
    let custom_resource = CUSTOM_KINDS.iter().find(|(custom_kind, ..)| *custom_kind == kind).map(
        |(_, api_version, plural, is_namespaced)| Resource {
            api_version: (*api_version).into(),
            kind: kind.into(),
            plural: (*plural).into(),
            is_namespaced: *is_namespaced,
        },
    );
    custom_resource
        .or_else(|| Resource::find_builtin_by_name(kind))
        .unwrap_or_else(|| panic!("kind {kind} is neither built in nor in CUSTOM_KINDS"))
}

/// An empty `namespace` selects all namespaces, and an empty `name` selects the collection.
pub fn build_api_path(kind: &str, namespace: &str, name: &str) -> String {
    let Resource { api_version, plural, is_namespaced, .. } = resolve_resource(kind);
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let namespace =
        if is_namespaced && !namespace.is_empty() { format!("/namespaces/{namespace}") } else { String::new() };
    format!("/{root}/{api_version}{namespace}/{plural}/{name}").trim_end_matches('/').to_owned()
}

#[derive(Clone)]
pub struct ApiClient {
    agent: Agent,
    pub server_url: String,
    pub token: String,
}

impl ApiClient {
    pub fn new(server_url: &str, ca_pem: &[u8], token: &str) -> Self {
        #[allow(deprecated, reason = "loopback tests do not need post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let roots = ureq::tls::parse_pem(ca_pem).filter_map(|item| match item {
            Ok(ureq::tls::PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots.collect::<Vec<Certificate<'static>>>()))
            .build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections(16)
            .max_idle_connections_per_host(16);
        Self { agent: config.build().into(), server_url: server_url.to_owned(), token: token.to_owned() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.to_owned(), ..self.clone() }
    }

    pub fn send_request(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &[u8],
    ) -> Result<Response<Body>, ureq::Error> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.server_url))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Content-Type", content_type)
            // Sets the field manager. Any manager other than kubectl's would count as the owner of a toleration list.
            .header("User-Agent", "kubectl-test");
        self.agent.run(request.body(body)?)
    }

    /// Returns the status code and the response body, or 0 and the error message if the request fails.
    pub fn send_json(&self, method: &str, path: &str, content_type: &str, body: &Value) -> (u16, Value) {
        let bytes = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        match self.send_request(method, path, content_type, &bytes) {
            Ok(response) => (
                response.status().as_u16(),
                serde_json::from_reader(BufReader::new(response.into_body().into_reader())).unwrap_or_default(),
            ),
            Err(error) => (0, error.to_string().into()),
        }
    }

    #[track_caller]
    pub fn send_json_checked(&self, method: &str, path: &str, content_type: &str, body: &Value) -> Value {
        let (status_code, response) = self.send_json(method, path, content_type, body);
        assert!((200..300).contains(&status_code), "{method} {path}: {status_code} {response}");
        response
    }

    #[track_caller]
    pub fn get_object(&self, path: &str) -> Option<Value> {
        let (status_code, response) = self.send_json("GET", path, "application/json", &Value::Null);
        assert!(status_code == 200 || status_code == 404, "GET {path}: {status_code} {response}");
        (status_code == 200).then_some(response)
    }

    #[track_caller]
    pub fn list_objects(&self, path: &str) -> Vec<Value> {
        self.get_object(path).unwrap()["items"].as_items().to_vec()
    }

    #[track_caller]
    pub fn post_json(&self, path: &str, body: &Value) -> Value {
        self.send_json_checked("POST", path, "application/json", body)
    }

    #[track_caller]
    pub fn create_object(&self, namespace: &str, object: &Value) -> Value {
        self.post_json(&build_api_path(object.get_kind(), object.get_namespace().unwrap_or(namespace), ""), object)
    }

    #[track_caller]
    pub fn apply_object(&self, namespace: &str, object: &Value, field_manager: &str) -> Value {
        let path = build_api_path(object.get_kind(), object.get_namespace().unwrap_or(namespace), object.get_name());
        self.send_json_checked(
            "PATCH",
            &format!("{path}?force=true&fieldManager={field_manager}"),
            APPLY_PATCH_TYPE,
            object,
        )
    }

    #[track_caller]
    pub fn merge_patch_object(&self, path: &str, patch: &Value) -> Value {
        self.send_json_checked("PATCH", path, MERGE_PATCH_TYPE, patch)
    }

    #[track_caller]
    pub fn delete_object(&self, path: &str) {
        self.send_json_checked("DELETE", path, "application/json", &json!({"propagationPolicy": "Background"}));
    }

    /// Yields watch events until the connection closes. `path` must contain `?watch=true`.
    /// Uses `resourceVersion=0`, because with etcd 3.4 a watch from the latest revision can time out.
    pub fn watch_objects(&self, path: &str) -> impl Iterator<Item = Value> + use<> {
        let response =
            self.send_request("GET", &format!("{path}&resourceVersion=0"), "application/json", &[]).into_iter();
        let lines = response
            .flat_map(|response| BufReader::new(response.into_body().into_reader()).lines().map_while(Result::ok));
        lines.filter_map(|line| serde_json::from_str(&line).ok())
    }
}
