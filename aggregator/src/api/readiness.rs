//! Whether this aggregator should be sent work, as `/readyz` and gRPC health tell it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use sidelight_proto::v1::Outage;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::services::{App, Services};
use crate::model::StoreError;

const REPORT_EVERY: Duration = Duration::from_millis(250);

/// Why it is not ready. Anyone may ask, so the shared engines' own errors are left to `Diagnose`.
fn not_ready_reason(service: &Services, needs_blocks: bool) -> Option<String> {
    // One broken connection is no outage, and the heartbeat tells which it is.
    let failure = service.store.write_failure().filter(|error| !matches!(error, StoreError::Unavailable(_)));
    match (service.peers.outage(&service.store), failure) {
        (Some(Outage::DatabaseAway), _) => {
            Some("PostgreSQL is out of reach; sidecars hold their data".into())
        }
        (_, Some(_)) if service.store.is_shared() => {
            Some("commits to PostgreSQL fail; sidecars hold their data".into())
        }
        (_, Some(error)) => Some(error.to_string()),
        _ if service.shutdown.is_cancelled() => Some("stopping".into()),
        (Some(_), _) if needs_blocks => {
            Some("S3 is out of reach; new data is stored, but older history and output cannot be read".into())
        }
        _ => None,
    }
}

/// `GET /readyz`. A load balancer asks with `?exclude=blocks`, as most work goes on without them.
pub(crate) async fn readyz(State(service): App, RawQuery(query): RawQuery) -> (StatusCode, String) {
    let needs_blocks = match query.as_deref().unwrap_or("") {
        "" => true,
        "exclude=blocks" => false,
        _ => return (StatusCode::BAD_REQUEST, "the only parameter is exclude=blocks\n".into()),
    };
    match not_ready_reason(&service, needs_blocks) {
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
        None => (StatusCode::OK, "ready\n".into()),
    }
}

/// Keeps gRPC health in step with `/readyz`, for the server as a whole and for these services.
pub(crate) async fn report_health(service: Arc<Services>, health: HealthReporter, services: &[&str]) {
    let mut reported = ServingStatus::Serving;
    loop {
        let status =
            not_ready_reason(&service, true).map_or(ServingStatus::Serving, |_| ServingStatus::NotServing);
        if std::mem::replace(&mut reported, status) != status {
            for name in [""].iter().chain(services) {
                health.set_service_status(name, status).await;
            }
        }
        if service.shutdown.is_cancelled() {
            return;
        }
        service.shutdown.run_until_cancelled(tokio::time::sleep(REPORT_EVERY)).await;
    }
}
