use std::fs;
use std::sync::Arc;

use object_store::ObjectStoreExt;
use object_store::aws::AwsCredential;
use object_store::signer::Signer;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::*;

const ENDPOINT: &str = "endpoint=http://127.0.0.1:1";

fn build_with(url: &str, variables: &[(&str, &str)]) -> Result<(AmazonS3, Path, String), String> {
    build(url, &|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
}

async fn keys(url: &str, variables: &[(&str, &str)]) -> Result<(String, String), String> {
    let (client, _, title) = build_with(url, variables)?;
    assert_eq!(title, "s3://bucket/a/b at http://127.0.0.1:1");
    let AwsCredential { key_id, secret_key, .. } = &*client.credentials().get_credential().await.unwrap();
    Ok((key_id.clone(), secret_key.clone()))
}

#[tokio::test]
async fn keys_come_from_the_url_then_the_environment_then_a_profile() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "\u{feff}[default]\r\naws_access_key_id=no\r\n; ours\r\n[ work ]\r\nAWS_ACCESS_KEY_ID = p # note\r\n\
                aws_secret_access_key = q=\r\n";
    std::fs::write(&file, text).unwrap();
    let variables = [
        ("AWS_ACCESS_KEY_ID", "e"),
        ("AWS_SECRET_ACCESS_KEY", "f"),
        ("AWS_SHARED_CREDENTIALS_FILE", file.path().to_str().unwrap()),
        ("AWS_PROFILE", "work"),
    ];
    let (with, without) =
        (format!("s3://u:v/w@bucket/a/b/?{ENDPOINT}"), format!("s3://bucket/a/b?{ENDPOINT}"));
    assert_eq!(keys(&with, &variables).await.unwrap(), ("u".into(), "v/w".into()));
    assert_eq!(keys(&without, &variables).await.unwrap(), ("e".into(), "f".into()));
    assert_eq!(keys(&without, &variables[2..]).await.unwrap(), ("p".into(), "q=".into()));
    assert!(keys(&without, &variables[1..]).await.unwrap_err().contains("give both"));
}

#[test]
fn a_mistake_names_its_remedy_and_never_the_secret() {
    for (url, hint) in [
        ("https://id:secret@bucket", "s3://BUCKET"),
        ("s3://id:secret@host:9000/bucket", "endpoint="),
        ("s3://id:secret@bucket/a//b", "prefix"),
        ("s3://id:secret@bucket?endpoint=127.0.0.1:1", "https://"),
        ("s3://id:x?secret@bucket", "%3F"),
    ] {
        let message = build(url, &|_| None).unwrap_err();
        assert!(message.contains(hint) && !message.contains("secret"), "{url}: {message}");
    }
}

#[tokio::test]
async fn a_secret_may_begin_with_a_hash_and_hold_any_letter() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "[default]\naws_access_key_id = id\naws_secret_access_key = #café 1 # ours\n").unwrap();
    let in_profile = [("AWS_SHARED_CREDENTIALS_FILE", file.path().to_str().unwrap())];
    for (login, variables) in [("", &in_profile[..]), ("id:#café%201@", &[])] {
        let found = keys(&format!("s3://{login}bucket/a/b?{ENDPOINT}"), variables).await;
        assert_eq!(found, Ok(("id".into(), "#café 1".into())));
    }
    assert!(
        keys(&format!("s3://id:x%0A@bucket/a/b?{ENDPOINT}"), &[]).await.unwrap_err().contains("line break")
    );
}

#[tokio::test]
async fn every_request_names_the_bucket_once() {
    for (is_virtual_hosted, endpoint, object) in [
        ("false", "https://s3.test", "https://s3.test/bucket/x"),
        ("true", "https://s3.test:9000/", "https://bucket.s3.test:9000/x"),
        ("ON", "https://buckets.test", "https://bucket.buckets.test/x"),
        ("true", "https://bucket.s3.test", "https://bucket.s3.test/x"),
        ("true", "https://s3.test/bucket", "https://s3.test/bucket/x"),
        ("true", "http://127.0.0.1:1", "http://127.0.0.1:1/bucket/x"),
        ("true", "http://[::1]:1", "http://[::1]:1/bucket/x"),
    ] {
        let variables = [("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", is_virtual_hosted)];
        let (client, ..) =
            build_with(&format!("s3://id:secret@bucket?endpoint={endpoint}"), &variables).unwrap();
        // Signing gives a request's URL and sends nothing.
        let url = client.signed_url(http::Method::GET, &"x".into(), REQUEST_TIMEOUT).await.unwrap();
        assert_eq!(url.as_str().split_once('?').unwrap().0, object);
    }
}

/// Serves TLS on loopback with a new certificate, which it writes to `ca_file`. It gives `body` to
/// requests whose head holds `wanted`, and refuses others.
async fn serve(ca_file: &str, wanted: &'static str, body: &'static str) -> String {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    fs::write(ca_file, made.cert.pem()).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(secret_file::crypto().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![made.cert.der().clone()], made.signing_key.into()).unwrap();
    let (tls, listener) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(stream) = tls.accept(socket).await else { continue };
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            let status = if head.contains(wanted) { "200 OK" } else { "403 Forbidden" };
            let reply = format!(
                "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
            stream.write_all(reply.as_bytes()).await.unwrap();
            stream.shutdown().await.unwrap();
        }
    });
    url
}

#[tokio::test]
async fn a_web_identity_comes_from_a_server_that_the_system_trusts_and_the_bucket_does_not() {
    const ROLE: &str = "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
        <AccessKeyId>assumed</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>\
        <Expiration>2999-01-01T00:00:00Z</Expiration>\
        </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>";
    // Only a variable can stand in for the system's CAs, so the test runs itself again in a new process.
    let Ok(dir) = std::env::var("SIDELIGHT_TEST_CHILD_DIR") else {
        let dir = tempfile::tempdir().unwrap();
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", std::thread::current().name().unwrap()]).env_clear();
        child.env("SIDELIGHT_TEST_CHILD_DIR", dir.path()).env("SSL_CERT_FILE", dir.path().join("system.pem"));
        let report = String::from_utf8(child.output().unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    };
    let [system, ours, token] = ["system.pem", "ours.pem", "token"].map(|name| format!("{dir}/{name}"));
    fs::write(&token, "jwt").unwrap();
    let sts = serve(&system, "WebIdentityToken=jwt", ROLE).await;
    let s3 = serve(&ours, "Credential=assumed/", "block").await;
    let variables =
        [("AWS_WEB_IDENTITY_TOKEN_FILE", &*token), ("AWS_ROLE_ARN", "role"), ("AWS_ENDPOINT_URL_STS", &sts)];
    let get = async |endpoint: &str| {
        let (client, ..) =
            build_with(&format!("s3://bucket?endpoint={endpoint}&ca_file={ours}"), &variables).unwrap();
        client.get(&"x".into()).await.map_err(|error| root_cause(&error))
    };
    assert_eq!(get(&s3).await.unwrap().bytes().await.unwrap(), "block");
    assert!(get(&sts).await.unwrap_err().contains("certificate"));
}
