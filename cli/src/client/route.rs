//! Takes each call to one of the listed aggregators that can answer it.

use std::{
    collections::HashMap,
    error::Error as _,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use sidelight_proto::{
    dial::{Bearer, Credentials, DialError},
    servers::{Servers, Target},
};
use tonic::{Status, body::Body, service::interceptor::InterceptedService, transport::Channel};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tower::{BoxError, Service, ServiceExt};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A silent server is pinged after this long, and taken as lost if it stays silent as long again.
const PING_PATIENCE: Duration = Duration::from_secs(15);
/// The same, when there are other servers to turn to.
const SHORT_PING_PATIENCE: Duration = Duration::from_secs(3);
/// The favourite has this long to say that it is ready, before the others are asked too.
const HEAD_START: Duration = Duration::from_millis(250);

type Connection = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub(crate) struct Route(Arc<Inner>);

struct Inner {
    servers: Servers,
    credentials: Credentials,
    connections: Mutex<HashMap<Target, Connection>>,
    /// The last one that was ready.
    favourite: Mutex<Option<Target>>,
}

impl Route {
    pub(super) fn new(servers: Servers, credentials: &Credentials) -> Result<Self, DialError> {
        servers.urls().iter().try_for_each(|url| credentials.load(url).map(drop))?;
        let (connections, favourite) = Default::default();
        Ok(Self(Arc::new(Inner { servers, credentials: credentials.clone(), connections, favourite })))
    }
}

impl Service<Request<Body>> for Route {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.0.clone().send(request).boxed()
    }
}

impl Inner {
    /// Every call of a client only reads, so one that got no answer can be sent again.
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let mut untried = self.connections(self.servers.targets().await)?;
        loop {
            let index = if untried.len() > 1 { first_ready(&untried).await? } else { 0 };
            let (target, connection) = untried.remove(index);
            *self.favourite.lock() = Some(target);
            let request = Request::from_parts(head.clone(), Body::new(Full::new(body.clone())));
            match connection.oneshot(request).await {
                Ok(response) => return Ok(response.map(Body::new)),
                Err(error) if untried.is_empty() => return Err(error.into()),
                Err(_) => {}
            }
        }
    }

    /// A connection to each target, the favourite first. They connect on first use.
    fn connections(&self, mut targets: Vec<Target>) -> Result<Vec<(Target, Connection)>, DialError> {
        let favourite = self.favourite.lock().clone();
        targets.sort_by_key(|target| Some(target) != favourite.as_ref());
        let patience = if targets.len() > 1 { SHORT_PING_PATIENCE } else { PING_PATIENCE };
        let mut known = self.connections.lock();
        known.retain(|target, _| targets.contains(target));
        for target in &targets {
            if !known.contains_key(target) {
                let (endpoint, bearer) = self.credentials.load_target(target)?;
                let channel = endpoint
                    .connect_timeout(CONNECT_TIMEOUT)
                    .http2_keep_alive_interval(patience)
                    .keep_alive_timeout(patience)
                    .connect_lazy();
                known.insert(target.clone(), InterceptedService::new(channel, bearer));
            }
        }
        Ok(targets.into_iter().map(|target| (target.clone(), known[&target].clone())).collect())
    }
}

/// The first that says it is ready. Failing that, one that answers at all, as it can say what is wrong.
async fn first_ready(candidates: &[(Target, Connection)]) -> Result<usize, Status> {
    let mut checks = FuturesUnordered::new();
    for (index, (_, connection)) in candidates.iter().enumerate() {
        checks.push(check(index, connection.clone()));
    }
    let mut best = Err(Status::unavailable("no aggregator is listed"));
    while let Some((index, answer)) = checks.next().await {
        match answer {
            Ok(ServingStatus::Serving) => return Ok(index),
            Err(lost) if lost.source().is_some() => best = best.or(Err(lost)),
            _ => best = best.or(Ok(index)),
        }
    }
    best
}

async fn check(index: usize, connection: Connection) -> (usize, Result<ServingStatus, Status>) {
    if index > 0 {
        tokio::time::sleep(HEAD_START).await;
    }
    let mut client = HealthClient::new(connection);
    // Pings do not cover the TLS handshake.
    let answer = tokio::time::timeout(CONNECT_TIMEOUT, client.check(HealthCheckRequest::default())).await;
    let answer = answer.unwrap_or_else(|late| Err(Status::from_error(late.into())));
    (index, answer.map(|response| response.get_ref().status()))
}
