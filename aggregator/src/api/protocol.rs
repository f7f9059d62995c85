//! What gRPC and HTTP requests have in common.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;

/// The address that a request came from.
#[derive(Clone, Copy)]
pub(crate) struct Peer(pub(crate) IpAddr);

/// The largest request that a user may send.
pub(crate) const MAX_REQUEST_BYTES: usize = 4 << 20;

pub(crate) fn is_grpc(request: &Request) -> bool {
    request.headers().get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// A request's URL and headers.
pub(super) const MAX_HEADER_BYTES: u32 = 128 << 10;
