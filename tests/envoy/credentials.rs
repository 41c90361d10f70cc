//! Signed tokens and certificates, and the Envoy configuration that verifies them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};

use crate::prelude::*;

const ISSUER: &str = "https://issuer.example";
const SECRET: &[u8] = b"the secret that Envoy has been given";

/// Verifies a token if there is one, and files its claims under `payload_key`. Like Istio's set-up it lets
/// other requests through, and here those with a bad token too, so that Tidegate gets to see them.
pub fn jwt_authn(payload_key: &str) -> Value {
    let keys =
        json!({"keys": [{"kty": "oct", "alg": "HS256", "k": URL_SAFE_NO_PAD.encode(SECRET)}]});
    json!({
        "name": "envoy.filters.http.jwt_authn",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
            "providers": {
                "test": {
                    "issuer": ISSUER,
                    "local_jwks": {"inline_string": keys.to_string()},
                    "payload_in_metadata": payload_key,
                    "forward": true,
                },
            },
            "rules": [{"match": {"prefix": "/"}, "requires": {"allow_missing_or_failed": {}}}],
        },
    })
}

pub fn signed(path: &str, claims: Value) -> Request {
    bearing(path, claims, SECRET)
}

pub fn forged(path: &str, claims: Value) -> Request {
    bearing(path, claims, b"a secret that the client has made up")
}

fn bearing(path: &str, claims: Value, secret: &[u8]) -> Request {
    let parts = [json!({"alg": "HS256", "typ": "JWT"}), claims.with(json!({"iss": ISSUER}))];
    let text = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature =
        Hmac::<sha2::Sha256>::new_from_slice(secret).unwrap().chain_update(&text).finalize();
    Request::get(path).header(
        "authorization",
        format!("Bearer {text}.{}", URL_SAFE_NO_PAD.encode(signature.into_bytes())),
    )
}

/// Envoy takes only this curve from a TLS 1.2 peer by default.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        Self(CertifiedIssuer::self_signed(params, new_key()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate with this URI as its identity, and its key.
    pub fn issue(&self, uri: &str) -> (String, String) {
        let mut params = CertificateParams::default();
        params.subject_alt_names.push(SanType::URI(uri.try_into().unwrap()));
        let key = new_key();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// A listener's transport socket that demands a client certificate.
    pub fn server_socket(&self) -> Value {
        let mut socket = self.socket("DownstreamTlsContext", "spiffe://test.example/server");
        socket["typed_config"]["require_client_certificate"] = true.into();
        socket
    }

    /// The cluster, speaking TLS under this identity.
    pub fn secure(&self, cluster: Value, uri: &str) -> Value {
        cluster.with(json!({"transport_socket": self.socket("UpstreamTlsContext", uri)}))
    }

    fn socket(&self, context: &str, uri: &str) -> Value {
        let (certificate, key) = self.issue(uri);
        json!({
            "name": "envoy.transport_sockets.tls",
            "typed_config": {
                "@type": format!("type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.{context}"),
                "common_tls_context": {
                    "tls_certificates": [
                        {"certificate_chain": {"inline_string": certificate}, "private_key": {"inline_string": key}},
                    ],
                    "validation_context": {"trusted_ca": {"inline_string": self.pem()}},
                },
            },
        })
    }

    /// An Envoy that passes plain requests on to `server` over mutual TLS, leaving `X-Forwarded-For` as it is.
    pub fn client_of(&self, server: &Envoy, uri: &str) -> Envoy {
        let upstream = self.secure(cluster("server", server.port), uri);
        Config::default().workers(1).manager("use_remote_address", false).upstream(upstream).start()
    }
}
