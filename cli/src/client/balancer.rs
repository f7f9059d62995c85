//! Takes each call to one of the listed aggregators that can answer it.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use sidelight_proto::dial::{Bearer, Credentials, DialError};
use sidelight_proto::servers::{Servers, Target};
use tonic::Status;
use tonic::body::Body;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A silent server is pinged after this long, and taken as lost if it stays silent as long again.
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// This takes its place when there are other servers to fail over to.
const FAILOVER_PING_TIMEOUT: Duration = Duration::from_secs(3);
/// The preferred server has this long to say that it is ready, before the others are asked too.
const HEDGE_DELAY: Duration = Duration::from_millis(250);

type Connection = InterceptedService<Channel, Bearer>;
pub(crate) type BalancedChannel = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

pub(super) struct Balancer {
    servers: Servers,
    credentials: Credentials,
    connections: Mutex<HashMap<Target, Connection>>,
    /// The server that was last ready is tried first.
    preferred: Mutex<Option<Target>>,
}

impl Balancer {
    pub(super) fn channel(servers: Servers, credentials: &Credentials) -> Result<BalancedChannel, DialError> {
        servers.urls().iter().try_for_each(|url| credentials.load(url).map(drop))?;
        let (connections, preferred) = Default::default();
        let balancer = Arc::new(Self { servers, credentials: credentials.clone(), connections, preferred });
        Ok(BalancedChannel::new(service_fn(move |request| balancer.clone().send(request))))
    }

    /// Every call of a client only reads, so one that got no answer can be sent again.
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let mut untried = self.connections(self.servers.targets().await)?;
        loop {
            let index = if untried.len() > 1 { first_ready(&untried).await? } else { 0 };
            let (target, connection) = untried.remove(index);
            *self.preferred.lock() = Some(target);
            let request = Request::from_parts(head.clone(), Body::new(Full::new(body.clone())));
            match connection.oneshot(request).await {
                Ok(response) => return Ok(response.map(Body::new)),
                Err(error) if untried.is_empty() => return Err(error.into()),
                Err(_) => {}
            }
        }
    }

    /// A connection to each target, the preferred one first. They connect on first use.
    fn connections(&self, mut targets: Vec<Target>) -> Result<Vec<(Target, Connection)>, DialError> {
        let preferred = self.preferred.lock().clone();
        targets.sort_by_key(|target| Some(target) != preferred.as_ref());
        let timeout = if targets.len() > 1 { FAILOVER_PING_TIMEOUT } else { PING_TIMEOUT };
        let mut known = self.connections.lock();
        known.retain(|target, _| targets.contains(target));
        for target in &targets {
            if !known.contains_key(target) {
                let (endpoint, bearer) = self.credentials.load_target(target)?;
                let channel = endpoint
                    .connect_timeout(CONNECT_TIMEOUT)
                    .http2_keep_alive_interval(timeout)
                    .keep_alive_timeout(timeout)
                    .connect_lazy();
                known.insert(target.clone(), InterceptedService::new(channel, bearer));
            }
        }
        Ok(targets.into_iter().map(|target| (target.clone(), known[&target].clone())).collect())
    }
}

/// The first that says it is ready. Failing that, one that answers at all, as it can say what is wrong.
async fn first_ready(candidates: &[(Target, Connection)]) -> Result<usize, Status> {
    let mut checks: FuturesUnordered<_> =
        (0..candidates.len()).map(|index| check(index, candidates[index].1.clone())).collect();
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
        tokio::time::sleep(HEDGE_DELAY).await;
    }
    let mut client = HealthClient::new(connection);
    // Pings do not cover the TLS handshake.
    let answer = tokio::time::timeout(CONNECT_TIMEOUT, client.check(HealthCheckRequest::default())).await;
    let answer = answer.unwrap_or_else(|late| Err(Status::from_error(late.into())));
    (index, answer.map(|response| response.get_ref().status()))
}
