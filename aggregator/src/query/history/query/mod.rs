//! Adds up a selection's usage by group and step.

mod from_runs;
mod from_series;
mod groups;
mod presence;
mod recent;

use std::collections::BTreeSet;
use std::sync::Arc;

use sidelight_proto::time::now_ms;
use tokio::sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit};

pub(crate) use self::from_runs::{MAX_ROWS, MAX_RUNS};
pub(crate) use self::from_series::{is_one_series, kind_of};
use self::groups::Groups;
pub(crate) use self::groups::{Cell, Group};
pub(crate) use self::presence::{Known, Presence};
use crate::codec::series::Kind;
use crate::model::error::{CallError, StoreError};
use crate::model::grouping::{GroupId, Grouping};
use crate::model::selection::Selection;
use crate::model::time::{SLOT_MS, Span, Steps, Tier, hull, overlap, round_down};
use crate::query::queries::Queries;
use crate::store::blocking;

/// An answer names at most this many things that it lacks.
const MAX_WARNINGS: usize = 20;
const MAX_TRIES: usize = 4;

#[derive(Clone)]
pub(crate) struct Query {
    pub(crate) selection: Selection,
    pub(crate) grouping: Grouping,
    pub(crate) steps: Steps,
    pub(crate) step_count: usize,
    /// The time to read, in pieces, each with the coarsest tier that can tell its edges and steps.
    pub(crate) parts: Vec<(Tier, Span)>,
    /// The series to read. With none, single runs are read.
    pub(crate) series: Option<Kind>,
    /// Whether peaks and percentiles are wanted.
    pub(crate) with_levels: bool,
    pub(crate) max_groups: usize,
}

pub(crate) struct Answer {
    /// In order of their ids.
    pub(crate) groups: Vec<(GroupId<'static>, Group)>,
    pub(crate) presence: Presence,
    pub(crate) warnings: Vec<String>,
}

/// Why a query was not answered. Callers know what to suggest instead.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// At least this many.
    Groups(usize),
    Runs,
    Rows,
    /// Another aggregator has expired something that was to be read.
    Overtaken,
    Store(StoreError),
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

/// A turn at reading history, in which nothing expires.
pub(crate) struct Reader {
    service: Arc<Queries>,
    /// Where each tier begins.
    floors: [i64; 3],
    /// Everything from this time on is left out, as some agents have yet to report it.
    pub(crate) horizon_ms: i64,
    _permit: OwnedSemaphorePermit,
    _no_expiry: OwnedRwLockReadGuard<()>,
}

impl Reader {
    pub(crate) async fn begin(service: &Arc<Queries>, selection: &Selection) -> Result<Arc<Self>, CallError> {
        let _permit =
            service.history.query_permits.clone().acquire_owned().await.map_err(|_| StoreError::Closed)?;
        let _no_expiry = service.history.expiry.clone().read_owned().await;
        let (store, service, selection) = (&service.store, service.clone(), selection.clone());
        let reader = store.snapshot(move |db| {
            let (now, lost) = (now_ms(), db.floors()?);
            let floors =
                Tier::ALL.map(|tier| lost[tier as usize].max(service.config.history.floor_ms(tier, now)));
            let horizon_ms = presence::horizon_ms(&service.live, &selection, now);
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

    pub(crate) async fn run(self: &Arc<Self>, query: Query) -> Result<Answer, Refusal> {
        for _ in 1..MAX_TRIES {
            match self.try_run(query.clone()).await {
                Err(Refusal::Overtaken) => {}
                outcome => return outcome,
            }
        }
        self.try_run(query).await
    }

    async fn try_run(self: &Arc<Self>, mut query: Query) -> Result<Answer, Refusal> {
        // A slot that the horizon cuts is made from batches, of which a large cluster has too many.
        let in_whole_slots = self.horizon_ms < i64::MAX
            && self.service.live.is_large()
            && query.series.is_some_and(Kind::is_summed_at_ingest);
        let horizon_ms = if in_whole_slots { round_down(self.horizon_ms, SLOT_MS) } else { self.horizon_ms };
        let kept = self.floor_ms(Tier::Hours)..horizon_ms;
        query.parts.iter_mut().for_each(|(_, span)| *span = overlap(span, &kept));
        query.parts.retain(|(_, span)| !span.is_empty());
        let span = query.parts.iter().map(|(_, span)| span.clone()).reduce(|a, b| hull(&a, &b));
        let span = span.unwrap_or(query.steps.start_ms..query.steps.start_ms);
        let reader = self.clone();
        let from_database = self.service.store.snapshot(move |db| {
            // Another aggregator's expiry does not wait for this turn.
            let floors = db.floors()?;
            let is_cut =
                |(tier, span): &(Tier, Span)| floors[*tier as usize] > span.start.max(reader.floor_ms(*tier));
            if query.parts.iter().any(is_cut) {
                return Err(Refusal::Overtaken);
            }
            let presence = Presence::load(db, &reader.service, &query, &span)?;
            let (groups, warnings) = (Groups::default(), BTreeSet::new());
            let mut work = Work { reader, query, horizon_ms, span, presence, groups, warnings };
            let scan = match work.query.series {
                _ if work.span.is_empty() => None,
                Some(kind) => from_series::read(db, &mut work, kind).map(|()| None)?,
                None => Some(from_runs::Scan::begin(db, &mut work)?),
            };
            Ok::<_, Refusal>((work, scan))
        });
        // Blocks are read after the snapshot has ended, as a long one holds up the database's log.
        let (mut work, scan) = from_database.await?;
        let finish = move || scan.map_or(Ok(()), |scan| scan.finish(&mut work)).map(|()| work.finish());
        blocking(move || Ok(finish())).await?
    }
}

/// A query under way.
struct Work {
    reader: Arc<Reader>,
    query: Query,
    horizon_ms: i64,
    /// All of the query's parts.
    span: Span,
    presence: Presence,
    groups: Groups,
    warnings: BTreeSet<String>,
}

impl Work {
    fn note_damage(&mut self, what: &str, span: &Span) {
        self.warnings.insert(self.reader.service.history.note_damage(what, span));
        self.presence.damaged.push(span.clone());
    }

    fn finish(self) -> Answer {
        let mut warnings: Vec<_> = self.warnings.into_iter().collect();
        if warnings.len() > MAX_WARNINGS {
            let more = warnings.drain(MAX_WARNINGS..).count();
            warnings.push(format!("{more} more parts of history are damaged or missing."));
        }
        Answer { groups: self.groups.into_sorted(), presence: self.presence, warnings }
    }
}
