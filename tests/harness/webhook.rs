//! A mutating admission webhook on loopback, for one namespace.

use std::{fs, io::BufReader, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};

use super::{
    Json,
    client::{APPLY_PATCH_TYPE, resolve_resource},
    http::{self, HttpRequest},
    test_namespace::TestNamespace,
    wait_until,
};

/// A JSON patch for the object, or the denial message.
pub type WebhookResult = Result<Value, String>;

impl TestNamespace<'_> {
    /// Registers `handler` for the kind of `probe`, and blocks until a dry-run request for `probe` reaches it.
    /// The webhook reuses the API server's serving certificate.
    pub fn install_webhook(&self, probe: &Value, handler: fn(&Value) -> WebhookResult) {
        let (certificate_path, key_path) =
            (self.control_plane.get_file_path("apiserver.crt"), self.control_plane.get_file_path("apiserver.key"));
        let chain = CertificateDer::pem_file_iter(&certificate_path).unwrap().map(Result::unwrap).collect();
        #[allow(deprecated, reason = "loopback tests do not need post-quantum key exchange")]
        let tls = Arc::new(
            ServerConfig::builder()
                .with_no_client_auth()
                .with_single_cert(chain, PrivateKeyDer::from_pem_file(key_path).unwrap())
                .unwrap(),
        );
        let (call_sender, call_receiver) = std::sync::mpsc::channel();
        let port = http::serve_connections(move |stream| {
            let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), stream));
            while let Some(request) = HttpRequest::from_stream(&mut stream) {
                let mut review: Value = serde_json::from_slice(&request.body).unwrap();
                let admission_request = review["request"].take();
                review["response"] = match handler(&admission_request["object"]) {
                    Ok(patch) => {
                        json!({"uid": admission_request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": BASE64.encode(patch.to_string())})
                    }
                    Err(message) => {
                        json!({"uid": admission_request["uid"], "allowed": false, "status": {"message": message}})
                    }
                };
                let _ = (call_sender.send(()), http::write_response(stream.get_mut(), 200, &review.to_string()));
            }
        });
        let resource = resolve_resource(probe.get_kind());
        self.create_object(&json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
            "metadata": {"generateName": "test-"},
            "webhooks": [{"name": "webhook.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"],
                "clientConfig": {"url": format!("https://127.0.0.1:{port}"), "caBundle": BASE64.encode(fs::read(certificate_path).unwrap())},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}},
                "rules": [{"operations": ["CREATE", "UPDATE"], "apiGroups": [resource.get_group()], "apiVersions": ["v1"], "resources": [resource.plural]}]}]}));
        let dry_run_path =
            format!("{}?dryRun=All&fieldManager=admin", self.build_object_path(probe.get_kind(), probe.get_name()));
        wait_until("the webhook receives a request", || {
            self.get_admin_client().send_json("PATCH", &dry_run_path, APPLY_PATCH_TYPE, probe);
            call_receiver.try_recv().is_ok()
        });
    }
}
