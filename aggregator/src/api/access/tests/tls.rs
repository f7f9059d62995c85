use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use sidelight_proto::dial::Credentials;
use sidelight_proto::v1::GetUsageRequest;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use tempfile::TempDir;

use super::TokenFile;
use crate::Aggregator;
use crate::model::{Config, Right};
use crate::testing::*;

/// Makes an authority, and writes `NAME-ca.pem` and `NAME.pem`, which holds a certificate and its key.
fn issue(dir: &Path, name: &str) -> (PathBuf, PathBuf) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let (ca_file, file) = (dir.join(format!("{name}-ca.pem")), dir.join(format!("{name}.pem")));
    let from_windows = |pem: String| format!("\u{feff}{}", pem.replace('\n', " \r\n"));
    std::fs::write(&ca_file, from_windows(authority.pem())).unwrap();
    std::fs::write(&file, from_windows(leaf.pem() + &key.serialize_pem())).unwrap();
    (ca_file, file)
}

async fn can_ask(server: &TestServer, adjust: impl FnOnce(&mut Credentials)) -> bool {
    let mut credentials = Credentials::default();
    adjust(&mut credentials);
    let (endpoint, bearer) = credentials.load(&server.url().replace("http:", "https:")).unwrap();
    let mut client = UsageServiceClient::with_interceptor(endpoint.connect_lazy(), bearer);
    client.get_usage(GetUsageRequest::default()).await.is_ok()
}

#[tokio::test]
async fn a_renewed_certificate_is_served_with_no_restart() {
    let tokens = TokenFile::new();
    let dir = tokens.0.path();
    std::fs::write(dir.join("token"), tokens.add(&[Right::Usage], |_| {}) + " \r\n").unwrap();
    let ((old_ca, served), (new_ca, renewed)) = (issue(dir, "old"), issue(dir, "new"));
    let server = TestServer::with(|config| {
        (config.access.tls_cert, config.access.token_file) = (Some(served.clone()), Some(tokens.path()));
    })
    .await;
    let trusting = async |ca: &Path| {
        can_ask(&server, |client| {
            (client.ca_file, client.token_file) = (Some(ca.into()), Some(dir.join("token")))
        })
        .await
    };
    assert!(trusting(&old_ca).await && !trusting(&new_ca).await);
    assert!(!can_ask(&server, |client| client.ca_file = Some(old_ca.clone())).await);
    assert!(server.get("/healthz").await.text().await.unwrap().contains("https://"));

    std::fs::rename(renewed, served).unwrap();
    eventually(async || trusting(&new_ca).await.then_some(())).await;
    assert!(!trusting(&old_ca).await);
}

#[tokio::test]
async fn mutual_tls_admits_only_its_authoritys_clients() {
    let dir = TempDir::new().unwrap();
    let [(server_ca, served), (client_ca, client), (_, stranger)] =
        ["server", "client", "stranger"].map(|name| issue(dir.path(), name));
    let server = TestServer::with(|config| {
        (config.access.tls_cert, config.access.tls_client_ca) = (Some(served), Some(client_ca))
    })
    .await;
    for (cert_file, is_admitted) in [(Some(client), true), (Some(stranger), false), (None, false)] {
        let present = |client: &mut Credentials| {
            (client.ca_file, client.cert_file) = (Some(server_ca.clone()), cert_file)
        };
        assert_eq!(can_ask(&server, present).await, is_admitted);
    }
}

#[tokio::test]
async fn the_wrong_key_is_refused_by_name() {
    let dir = TempDir::new().unwrap();
    let [(ca, served), (_, other)] = ["server", "other"].map(|name| issue(dir.path(), name));
    for (key, hint) in
        [(other, "other.pem: it does not go with"), (ca, "server-ca.pem: it holds no usable key")]
    {
        let mut config = Config::new(dir.path().join("data"));
        config.listen.set_port(0);
        (config.access.tls_cert, config.access.tls_key) = (Some(served.clone()), Some(key));
        let error = Aggregator::start(config).await.err().unwrap().to_string();
        assert!(error.contains(hint), "{error}");
    }
}
