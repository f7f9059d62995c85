//! A permit to read history, and a query under way.

use std::collections::BTreeSet;
use std::sync::Arc;

use sidelight_proto::time::now_ms;
use tokio::sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit};

use super::coverage::{self, AgentCoverage};
use super::groups::Groups;
use super::request::Query;
use crate::model::{CallError, Charges, Selection, Span, StoreError, Tier};
use crate::query::Queries;

/// A permit to read history. Nothing expires while it is held.
pub(crate) struct Reader {
    pub(crate) service: Arc<Queries>,
    /// Where each tier begins.
    floors: [i64; 3],
    /// Everything from this time on is left out, as some agents have yet to report it.
    pub(crate) horizon_ms: i64,
    _permit: OwnedSemaphorePermit,
    _no_expiry: OwnedRwLockReadGuard<()>,
}

impl Reader {
    pub(crate) async fn begin(service: &Arc<Queries>, selection: &Selection) -> Result<Arc<Self>, CallError> {
        Self::begin_until(service, selection, i64::MAX).await
    }

    /// One whose history ends at `until_ms` at the latest.
    pub(crate) async fn begin_until(
        service: &Arc<Queries>,
        selection: &Selection,
        until_ms: i64,
    ) -> Result<Arc<Self>, CallError> {
        let _permit =
            service.history.query_permits.clone().acquire_owned().await.map_err(|_| StoreError::Closed)?;
        let _no_expiry = service.history.expiry.clone().read_owned().await;
        let (store, service, selection) = (&service.store, service.clone(), selection.clone());
        let reader = store.snapshot(move |db| {
            let (now, lost) = (now_ms(), db.floors()?);
            let floors =
                Tier::ALL.map(|tier| lost[tier as usize].max(service.config.history.floor_ms(tier, now)));
            let horizon_ms = coverage::horizon_ms(&service.live, &selection, now).min(until_ms);
            Ok::<_, CallError>(Self { service, floors, horizon_ms, _permit, _no_expiry })
        });
        Ok(Arc::new(reader.await?))
    }

    pub(crate) fn floor_ms(&self, tier: Tier) -> i64 {
        self.floors[tier as usize]
    }

    /// The finest tier that reaches back to a time.
    pub(crate) fn finest_at(&self, ms: i64) -> Tier {
        Tier::ALL.into_iter().find(|tier| self.floor_ms(*tier) <= ms).unwrap_or(Tier::Hours)
    }
}

/// A query under way.
pub(crate) struct Execution {
    pub(crate) reader: Arc<Reader>,
    pub(crate) query: Query,
    pub(crate) horizon_ms: i64,
    /// All of the query's parts.
    pub(crate) span: Span,
    pub(crate) agent_coverage: AgentCoverage,
    pub(crate) groups: Groups,
    pub(crate) warnings: BTreeSet<String>,
    pub(crate) all_charges: Charges,
}

impl Execution {
    pub(crate) fn note_damage(&mut self, what: &str, span: &Span) {
        self.warnings.insert(self.reader.service.history.note_damage(what, span));
        self.agent_coverage.damaged.push(span.clone());
    }
}
