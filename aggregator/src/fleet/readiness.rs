//! Whether this aggregator should be sent work, as `/readyz`, gRPC health and the coverage tell it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use sidelight_proto::v1::Outage;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::Shared;
use crate::server::http::App;
use crate::store::StoreError;

const REPORT_EVERY: Duration = Duration::from_millis(250);

/// The part of a shared store that is out of reach.
pub(crate) fn outage(shared: &Shared) -> Option<Outage> {
    let of_blocks = || shared.store.blocks().failure().map(|_| Outage::BlocksAway);
    shared.fleet.trouble().map(|_| Outage::DatabaseAway).or_else(of_blocks)
}

/// Why it is not ready. Anyone may ask, so the shared engines' own errors are left to `Diagnose`.
fn obstacle(shared: &Shared, needs_blocks: bool) -> Option<String> {
    // One broken connection is no outage, and the heartbeat tells which it is.
    let failure = shared.store.write_failure().filter(|error| !matches!(error, StoreError::Away(_)));
    match (outage(shared), failure) {
        (Some(Outage::DatabaseAway), _) => {
            Some("PostgreSQL is out of reach; sidecars hold their data".into())
        }
        (_, Some(_)) if shared.store.is_shared() => {
            Some("commits to PostgreSQL fail; sidecars hold their data".into())
        }
        (_, Some(error)) => Some(error.to_string()),
        _ if shared.shutdown.is_cancelled() => Some("stopping".into()),
        (Some(_), _) if needs_blocks => {
            Some("S3 is out of reach; new data is stored, but older history and output cannot be read".into())
        }
        _ => None,
    }
}

/// `GET /readyz`. A load balancer asks with `?exclude=blocks`, as most work goes on without them.
pub(crate) async fn readyz(State(shared): App, RawQuery(query): RawQuery) -> (StatusCode, String) {
    let needs_blocks = match query.as_deref().unwrap_or("") {
        "" => true,
        "exclude=blocks" => false,
        _ => return (StatusCode::BAD_REQUEST, "the only parameter is exclude=blocks\n".into()),
    };
    match obstacle(&shared, needs_blocks) {
        Some(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, obstacle + "\n"),
        None => (StatusCode::OK, "ready\n".into()),
    }
}

/// Keeps gRPC health in step with `/readyz`, for the server as a whole and for these services.
pub(crate) async fn report_health(shared: Arc<Shared>, health: HealthReporter, services: &[&str]) {
    let mut reported = ServingStatus::Serving;
    loop {
        let status = obstacle(&shared, true).map_or(ServingStatus::Serving, |_| ServingStatus::NotServing);
        if std::mem::replace(&mut reported, status) != status {
            for name in [""].iter().chain(services) {
                health.set_service_status(name, status).await;
            }
        }
        if shared.shutdown.is_cancelled() {
            return;
        }
        shared.shutdown.run_until_cancelled(tokio::time::sleep(REPORT_EVERY)).await;
    }
}
