//! The one port: gRPC and HTTP side by side.

mod connections;
pub(crate) mod descriptors;
mod grpc;
pub(crate) mod http;
mod long_head;
mod output;
mod page;
pub(crate) mod query;
pub(crate) mod reply;
pub(crate) mod request_body;
mod socket;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use tonic::Status;
use tower::ServiceExt;

pub(crate) use self::connections::serve;
use crate::Shared;
use crate::access::gate;

/// The largest request that a user may send.
pub(crate) const MAX_REQUEST_BYTES: usize = 4 << 20;

pub(crate) async fn routes(shared: &Arc<Shared>) -> Router {
    let (grpc, http) = (grpc::routes(shared).await, http::routes(shared));
    let dispatch =
        move |request: Request| if is_grpc(&request) { &grpc } else { &http }.clone().oneshot(request);
    Router::new()
        .fallback_service(tower::service_fn(dispatch))
        .layer(from_fn_with_state(shared.clone(), gate::check))
}

pub(crate) fn is_grpc(request: &Request) -> bool {
    request.headers().get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

pub(crate) fn no_such_route(request: &Request) -> Status {
    let path = request.uri().path();
    if is_grpc(request) {
        return Status::unimplemented(format!("Sidelight has no call {path}"));
    }
    Status::not_found(format!("Sidelight has no route {path}; the routes are {}", http::paths().join(", ")))
}
