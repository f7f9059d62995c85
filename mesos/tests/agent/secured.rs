//! An agent that asks for credentials, or speaks TLS.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use sidelight_mesos::address::{Address, Daemon};
use sidelight_mesos::agent::LIMITS;
use sidelight_mesos::credentials::Credentials;
use sidelight_mesos::http::Client;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;

/// `LIBPROCESS_SSL_CIPHERS` when it is not set.
const DEFAULT_CIPHERS: &str = "AES128-SHA:AES256-SHA:RC4-SHA:DHE-RSA-AES128-SHA:DHE-DSS-AES128-SHA:DHE-RSA-AES256-SHA:DHE-DSS-AES256-SHA";

#[tokio::test]
async fn a_renewed_file_is_used_at_once_and_a_broken_one_changes_nothing() {
    let guard = async |headers: HeaderMap| match headers["authorization"] == "token=renewed" {
        true => Ok("{}"),
        false => Err(StatusCode::UNAUTHORIZED),
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::parse(&listener.local_addr().unwrap().to_string(), Daemon::Agent).unwrap();
    tokio::spawn(async move { axum::serve(listener, Router::new().route("/state", get(guard))).await });
    let (file, mut credentials) = (tempfile::NamedTempFile::new().unwrap(), Credentials::default());
    credentials.authorization_file = Some(file.path().into());
    fs::write(&file, "token=hunter2").unwrap();
    let client = Client::new(LIMITS, credentials).unwrap();

    let error = client.get(&address, "/state").await.err().unwrap();
    let shown = format!("{error} {error:?} {client:?}");
    assert!(shown.contains("--http_credentials") && !shown.contains("hunter2"), "{shown}");
    for text in ["token=renewed\r\n", ""] {
        fs::write(&file, text).unwrap();
        assert!(client.get(&address, "/state").await.is_ok());
    }
}

#[tokio::test]
#[ignore = "needs the openssl program"]
async fn mesos_default_ciphers_are_explained_and_the_remedy_works() {
    let dir = tempfile::tempdir().unwrap();
    let mut credentials = issue_certificates(dir.path()).await;
    let message = request(dir.path(), &["-cipher", DEFAULT_CIPHERS], &credentials).await.unwrap_err();
    let remedy =
        message.split(' ').find_map(|word| word.strip_prefix("LIBPROCESS_SSL_CIPHERS=")).expect(&message);
    assert_eq!(request(dir.path(), &["-cipher", remedy], &credentials).await, Ok(()));

    let untrusted = request(dir.path(), &["-cipher", remedy], &Credentials::default()).await.unwrap_err();
    assert!(untrusted.contains("give --agent-ca"), "{untrusted}");

    let mutual = ["-cipher", remedy, "-Verify", "1", "-verify_return_error", "-CAfile", "ca.pem"];
    let anonymous = request(dir.path(), &mutual, &credentials).await.unwrap_err();
    assert!(anonymous.contains("--agent-cert"), "{anonymous}");
    credentials.cert_file = Some(dir.path().join("cert.pem"));
    credentials.key_file = Some(dir.path().join("key.pem"));
    assert_eq!(request(dir.path(), &mutual, &credentials).await, Ok(()));

    fs::write(dir.path().join("key.pem"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    let mismatch = Client::new(LIMITS, credentials).unwrap_err().to_string();
    assert!(mismatch.contains("key.pem") && mismatch.contains("own key"), "{mismatch}");
}

/// Writes `ca.pem`, and `cert.pem` with `key.pem`. Mesos's default ciphers need an RSA key.
async fn issue_certificates(dir: &Path) -> Credentials {
    let output =
        Command::new("openssl").args(["genpkey", "-algorithm", "RSA"]).output().await.expect("openssl");
    let key = KeyPair::from_pem(str::from_utf8(&output.stdout).unwrap()).unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let cert = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    for (name, pem) in
        [("ca.pem", authority.pem()), ("cert.pem", cert.pem()), ("key.pem", key.serialize_pem())]
    {
        fs::write(dir.join(name), pem).unwrap();
    }
    let mut credentials = Credentials::default();
    credentials.ca_file = Some(dir.join("ca.pem"));
    credentials
}

/// Makes one request to OpenSSL's server, which like Mesos by default speaks only TLS 1.2.
async fn request(dir: &Path, flags: &[&str], credentials: &Credentials) -> Result<(), String> {
    let mut server = Command::new("openssl");
    server
        .args("s_server -accept 127.0.0.1:0 -tls1_2 -www -cert cert.pem -key key.pem".split(' '))
        .args(flags);
    server.current_dir(dir).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut server = server.spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let address = loop {
        if let Some(address) = lines.next_line().await.unwrap().expect("it listens").strip_prefix("ACCEPT ") {
            break Address::parse(&format!("https://{address}"), Daemon::Agent).unwrap();
        }
    };
    let client = Client::new(LIMITS, credentials.clone()).unwrap();
    client.open(&address, "/state", None).await.map(drop).map_err(|error| error.to_string())
}
