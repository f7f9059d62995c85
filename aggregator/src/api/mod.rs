//! The one port: gRPC and HTTP side by side.

pub(crate) mod access;
mod caller;
pub(crate) mod connection_limit;
mod connections;
mod grpc;
mod http;

mod long_head;
pub(crate) mod metrics;
mod output;
mod page;
mod protocol;
pub(crate) mod query;
mod readiness;
mod reply;
mod request_body;
pub(crate) mod services;
mod socket;
#[cfg(test)]
mod tests;
pub(crate) mod webhooks;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::middleware::from_fn_with_state;
use tower::ServiceExt;

use self::access::gate::{self, Gate};
pub(crate) use self::connections::serve;
use self::protocol::is_grpc;
use self::services::Services;

pub(crate) async fn routes(service: &Arc<Services>) -> Router {
    let (grpc, http) = (grpc::routes(service).await, http::routes(service));
    let dispatch =
        move |request: Request| if is_grpc(&request) { &grpc } else { &http }.clone().oneshot(request);
    Router::new().fallback_service(tower::service_fn(dispatch)).layer(from_fn_with_state(
        Gate { access: service.access.clone(), no_such_route: http::no_such_route },
        gate::check,
    ))
}
