//! Keeps other sites' pages from reading an aggregator through the user's browser.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use tonic::Status;

/// Another site can point its own name at 127.0.0.1, and its page then counts as ours. Only the
/// name that the request was sent to gives it away.
pub(super) fn check_host(request: &Request, allowed: Option<&[String]>) -> Result<(), Status> {
    // Browsers cannot send gRPC, and the check would only trouble sidecars behind a tunnel.
    let Some(allowed) = allowed.filter(|_| !is_from_grpc_client(request)) else { return Ok(()) };
    let Some(authority) = authority(request) else { return Ok(()) };
    let parsed = authority.parse::<Authority>().ok();
    let host = parsed.as_ref().map_or("", |parsed| parsed.host().trim_matches(['[', ']']));
    let is_named = |name: &str| name.eq_ignore_ascii_case(host);
    if host.parse::<IpAddr>().is_ok() || is_named("localhost") || allowed.iter().any(|name| is_named(name)) {
        return Ok(());
    }
    Err(Status::permission_denied(format!(
        "this aggregator has no authentication, so it does not answer to the name {host:?}; \
         use its IP address, or start it with --allow-host NAME"
    )))
}

/// Refuses what another site's page sends. A link that the user follows is let through.
pub(super) fn check_origin(request: &Request) -> Result<(), Status> {
    let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or(""));
    let is_foreign = match (header("sec-fetch-site"), header("origin")) {
        (Some("same-origin" | "none"), _) => false,
        (Some(_), _) => header("sec-fetch-dest") != Some("document") || request.method() != "GET",
        (None, Some(origin)) => origin.split_once("://").map(|(_, host)| host) != authority(request),
        (None, None) => false,
    };
    if is_foreign {
        return Err(Status::permission_denied(
            "another site's page may not call this aggregator; open its own page",
        ));
    }
    Ok(())
}

/// Replies hold users' text and secrets: no browser may take one for a page, embed it or keep it.
pub(super) fn protect(headers: &mut HeaderMap) {
    for (name, value) in [
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        headers.entry(name).or_insert(HeaderValue::from_static(value));
    }
}

/// Browsers speak HTTP/2 only over TLS, where the certificate would not be for the other site's name.
fn is_from_grpc_client(request: &Request) -> bool {
    request.version() == axum::http::Version::HTTP_2 && crate::api::protocol::is_grpc(request)
}

fn authority(request: &Request) -> Option<&str> {
    let from_header = || request.headers().get(header::HOST).map(|host| host.to_str().unwrap_or(""));
    request.uri().authority().map(Authority::as_str).or_else(from_header)
}
