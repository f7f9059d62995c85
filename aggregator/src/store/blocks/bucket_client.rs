//! Makes the S3 client from `--blocks`, the environment and AWS's files, in that order.

#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Duration;

use http::Uri;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};
use sidelight_common::secret_file;

use super::profile::Profile;
use crate::store::url::{Environment, Url, root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// No try begins later than this after the first.
const RETRY_FOR: Duration = Duration::from_secs(5);
const RETRIES: usize = 3;

/// Variables that the library takes as they are.
const PASSED_ON: [&str; 10] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_ENDPOINT_URL_STS",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_SERVER_SIDE_ENCRYPTION",
    "AWS_SSE_KMS_KEY_ID",
    "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
];

/// Gives the client, the prefix, and a name for messages that holds no secret.
pub(super) fn build(url: &str, variable: Environment) -> Result<(AmazonS3, Path, String), String> {
    let rest = url.trim().strip_prefix("s3://").ok_or("write it like s3://BUCKET/PREFIX")?;
    let mut url = Url::split(rest, &["ca_file", "endpoint", "region"])?;
    let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    if url.hosts.is_empty() || !url.hosts.bytes().all(is_name) {
        return Err("it names no bucket; write it like s3://BUCKET/PREFIX?endpoint=https://HOST:PORT".into());
    }
    let prefix =
        Path::parse(&url.path).map_err(|_| "its prefix has an empty part, or `.` or `..`; remove that")?;
    let mut title = format!("s3://{}/{prefix}", url.hosts);
    let profile = Profile::load(variable)?;
    let mut setting = |parameter: &str, variables: &[&str], key: &str| {
        url.take(parameter)
            .or_else(|| variables.iter().find_map(|name| variable(name)))
            .or_else(|| profile.get(key))
    };
    let region = setting("region", &["AWS_REGION", "AWS_DEFAULT_REGION"], "region");
    let endpoint = setting("endpoint", &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url");
    let ca_file = setting("ca_file", &["AWS_CA_BUNDLE"], "ca_bundle");

    let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() };
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(&url.hosts)
        .with_retry(RetryConfig { backoff, max_retries: RETRIES, retry_timeout: RETRY_FOR })
        .with_disable_bulk_delete(true);
    if let Some(region) = region {
        if !region.bytes().all(is_name) {
            return Err("write its region like eu-west-1".into());
        }
        builder = builder.with_region(region);
    }
    let is_plain = endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("http://"));
    if let Some(endpoint) = endpoint {
        let is_web = is_plain || endpoint.starts_with("https://");
        let uri = endpoint.parse::<Uri>().ok().filter(|_| is_web && !endpoint.contains(['@', '?']));
        let uri = uri.ok_or("write its endpoint like https://HOST:PORT")?;
        title = format!("{title} at {endpoint}");
        // These are the words that the library takes for true.
        let is_virtual_hosted = variable("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
            .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "on" | "yes" | "y"));
        builder =
            builder.with_endpoint(if is_virtual_hosted { with_bucket(&uri, &url.hosts) } else { endpoint });
    }
    for name in PASSED_ON {
        if let (Ok(key), Some(value)) = (name.to_lowercase().parse::<AmazonS3ConfigKey>(), variable(name)) {
            builder = builder.with_config(key, value);
        }
    }
    let options = options(is_plain, ca_file.as_deref())?;
    let builder = with_keys(builder, url, &profile, variable)?.with_client_options(options.clone());
    let finish = |builder: AmazonS3Builder| builder.build().map_err(|error| root_cause(&error));
    let mut client = finish(builder.clone())?;
    if ca_file.is_some() {
        // The bucket's server must be from that CA alone, but credentials may come from AWS's own STS.
        let builder = builder.with_credentials(client.credentials().clone());
        client = finish(builder.with_client_options(options.with_no_system_certificates(true)))?;
    }
    Ok((client, prefix, title))
}

/// In virtual-hosted style the library uses an endpoint as it is, so that must name the bucket.
fn with_bucket(endpoint: &Uri, bucket: &str) -> String {
    let (scheme, host) = (endpoint.scheme_str().unwrap_or_default(), endpoint.host().unwrap_or_default());
    let authority = endpoint.authority().map_or("", |authority| authority.as_str());
    let path = endpoint.path().trim_end_matches('/');
    if format!("{host}.").starts_with(&format!("{bucket}.")) || path.ends_with(&format!("/{bucket}")) {
        format!("{scheme}://{authority}{path}")
    } else if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
        format!("{scheme}://{authority}{path}/{bucket}")
    } else {
        format!("{scheme}://{bucket}.{authority}{path}")
    }
}

/// These options trust both the system's CAs and those of `ca_file`.
fn options(is_plain: bool, ca_file: Option<&str>) -> Result<ClientOptions, String> {
    let _ = secret_file::crypto().install_default();
    let mut options = ClientOptions::new()
        .with_connect_timeout(CONNECT_TIMEOUT)
        .with_timeout(REQUEST_TIMEOUT)
        .with_allow_http(is_plain)
        // A host with no CA certificates can still speak plain HTTP, or trust a CA of its own.
        .with_no_system_certificates(rustls_native_certs::load_native_certs().certs.is_empty());
    if let Some(path) = ca_file {
        for certificate in secret_file::certificates(path.as_ref()).map_err(|error| error.to_string())? {
            let certificate =
                Certificate::from_der(&certificate).map_err(|error| format!("{path}: {error}"))?;
            options = options.with_root_certificate(certificate);
        }
    }
    Ok(options)
}

/// With no keys, the library uses a web identity, the container's role or the instance's.
fn with_keys(
    builder: AmazonS3Builder,
    url: Url,
    profile: &Profile,
    variable: Environment,
) -> Result<AmazonS3Builder, String> {
    let names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
    let in_profile = names.map(|name| profile.get(&name.to_lowercase()));
    let has_web_identity = variable("AWS_WEB_IDENTITY_TOKEN_FILE").is_some();
    let sources = [
        ("the URL", [url.user, url.password, None]),
        ("the environment", names.map(variable)),
        ("the AWS profile", if has_web_identity { Default::default() } else { in_profile }),
    ];
    for (source, keys) in sources {
        // The id and the token travel in headers. The secret only signs, and some servers let users choose it.
        let [id, secret, token] = &keys;
        if id.iter().chain(token).any(|key| !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(format!("a key in {source} holds a space or is not plain ASCII; copy it again"));
        }
        if secret.as_ref().is_some_and(|secret| secret.trim() != secret) {
            return Err(format!(
                "the secret key in {source} has a space or a line break at an end; copy it again"
            ));
        }
        match keys {
            [None, None, _] => {}
            [Some(id), Some(secret), token] => {
                let builder = builder.with_access_key_id(id).with_secret_access_key(secret);
                return Ok(token.into_iter().fold(builder, AmazonS3Builder::with_token));
            }
            _ => {
                return Err(format!(
                    "{source} gives only one of the access key's id and its secret; give both"
                ));
            }
        }
    }
    if variable("AWS_PROFILE").is_some() && !has_web_identity {
        return Err(
            "the profile that AWS_PROFILE names holds no keys, and one that assumes a role or runs a \
                    program cannot be used; give keys, or unset it"
                .into(),
        );
    }
    Ok(builder)
}
