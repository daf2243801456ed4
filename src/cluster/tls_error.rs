//! Explanations for certificates that kubectl accepts and rustls rejects.

use std::error::Error;

use tower::BoxError;

use super::error::format_root_cause;

const UNSUPPORTED_SERVER_KEY: &str = "the server's certificate chain or TLS settings use an unsupported algorithm, such as \
    ECDSA P-521; use RSA, P-256 or P-384 on the server";

/// Pairs of a rustls error substring and its explanation. rustls exposes some of these errors only as text.
const EXPLANATIONS: [(&str, &str); 6] = [
    (
        "UnsupportedCertVersion",
        "the client or server certificate is X.509 v1; reissue it as v3, for example with an extendedKeyUsage extension",
    ),
    (
        "failed to parse private key",
        "the client key is invalid or unsupported, such as ECDSA P-521; use RSA, P-256 or P-384",
    ),
    (
        "CaUsedAsEndEntity",
        "the server presents a CA certificate, such as a self-signed one, as its own; reissue it with CA:FALSE",
    ),
    (
        "UnknownIssuer",
        "the server's certificate is not signed by a trusted CA; set certificate-authority in the kubeconfig to the \
         issuing CA, and not to the server's own certificate",
    ),
    ("UnsupportedSignatureAlgorithm", UNSUPPORTED_SERVER_KEY),
    ("HandshakeFailure", UNSUPPORTED_SERVER_KEY),
];

/// Prepends the matching entry of [`EXPLANATIONS`] to `error`. Returns `error` unchanged if no entry matches.
pub fn explain_tls_error(error: impl Error + Send + Sync + 'static) -> BoxError {
    let cause = format_root_cause(&error);
    match EXPLANATIONS.iter().find(|(pattern, _)| cause.contains(pattern)) {
        Some((_, explanation)) => format!("{explanation}, or connect through `kubectl proxy` ({cause})").into(),
        None => error.into(),
    }
}
