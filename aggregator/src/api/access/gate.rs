//! The one check in front of every route.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::rules::{Rule, rule};
use super::{Access, browser};
use crate::api::protocol::{Peer, is_grpc};
use crate::api::reply::HttpError;
use crate::api::request_body;
use crate::model::{Caller, Right};

#[derive(Clone)]
pub(crate) struct Gate {
    pub(crate) access: Arc<Access>,
    /// The refusal for a path that has no rule.
    pub(crate) no_such_route: fn(&Request) -> Status,
}

pub(crate) async fn check(State(gate): State<Gate>, request: Request, next: Next) -> Response {
    let is_grpc = is_grpc(&request);
    let mut response = match pass(&gate, request, next).await {
        Ok(response) => response,
        Err(status) if is_grpc => status.into_http::<Body>(),
        Err(status) => HttpError::from(status).into_response(),
    };
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if !is_grpc {
        browser::protect(response.headers_mut());
    }
    response
}

async fn pass(gate: &Gate, mut request: Request, next: Next) -> Result<Response, Status> {
    let Gate { access, no_such_route } = gate;
    let rule = rule(request.uri().path());
    let identified = identify(access, &request);
    // Probes must not fail under load, and sidecars hold only two streams each.
    let is_free = rule == Some(Rule::Open)
        || (rule == Some(Rule::Push)
            && identified.as_ref().is_ok_and(|(caller, _)| caller.require(Right::Push).is_ok()));
    if let Some(Peer(address)) = request.extensions().get().filter(|_| !is_free) {
        access.rate.admit(*address)?;
    }
    browser::check_host(&request, access.allowed_hosts.as_deref())?;
    let rule = match rule {
        Some(Rule::Open) => return Ok(next.run(request).await),
        Some(rule) => rule,
        None => return Err(no_such_route(&request)),
    };
    browser::check_origin(&request)?;
    let (caller, revoked) = identified?;
    match rule {
        Rule::Open | Rule::Known => Ok(()),
        Rule::Push => caller.require(Right::Push),
        Rule::Usage => caller.require(Right::Usage),
        Rule::ClusterUsage => caller.require(Right::Usage).and_then(|()| caller.require_whole_cluster()),
        Rule::Output => caller.require(Right::Files).or_else(|_| caller.require(Right::Output)),
        Rule::Files => caller.require(Right::Files),
    }?;
    let is_query = matches!(rule, Rule::Usage | Rule::ClusterUsage);
    let _permit = is_query.then(|| access.calls.try_acquire(&caller)).transpose()?;
    // Only sidecars and reflection stream their requests.
    if !matches!(rule, Rule::Push | Rule::Known) {
        request = request_body::read_whole(request).await?;
    }

    request.extensions_mut().insert(caller);
    let Some(revoked) = revoked else { return Ok(next.run(request).await) };
    let response = revoked.run_until_cancelled(next.run(request)).await.ok_or_else(revocation)?;
    Ok(response.map(|body| until_revoked(body, revoked)))
}

/// The caller, and what is cancelled if its token is taken back.
fn identify(access: &Access, request: &Request) -> Result<(Caller, Option<CancellationToken>), Status> {
    let Some(tokens) = &access.tokens else { return Ok((Caller::unlimited(), None)) };
    let value = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let secret = value
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (_, secret) = secret.ok_or_else(|| {
        Status::unauthenticated(
            "this aggregator needs a token; send `Authorization: Bearer TOKEN`, or use --token-file",
        )
    })?;
    let (caller, revoked) = tokens.find(secret.trim()).ok_or_else(|| {
        Status::unauthenticated("this aggregator does not know the token; make one with `sidelight token`")
    })?;
    Ok((caller, Some(revoked)))
}

fn revocation() -> Status {
    Status::unauthenticated("the token was changed or taken back during the call")
}

/// Breaks a streamed reply off, in a way that cannot pass for its end.
fn until_revoked(body: Body, revoked: CancellationToken) -> Body {
    if hyper::body::Body::size_hint(&body).exact().is_some() {
        return body;
    }
    let frames = stream::unfold(Some((BodyStream::new(body), revoked)), async |state| {
        let (mut frames, revoked) = state?;
        match revoked.run_until_cancelled(frames.next()).await {
            Some(frame) => Some((frame?, Some((frames, revoked)))),
            None => Some((Err(axum::Error::new(revocation())), None)),
        }
    });
    Body::new(StreamBody::new(frames))
}
