//! Adds up a selection's usage by group and step.

mod coverage;
pub(crate) mod execution;
mod from_accounts;
mod from_details;
mod from_runs;
mod from_series;
mod groups;
mod recent;
pub(crate) mod request;

use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use self::coverage::{AgentCoverage, StepCoverage};
use self::execution::{Execution, Reader};
pub(crate) use self::from_accounts::{MAX_ACCOUNTS, fits_accounts};
pub(crate) use self::from_runs::{MAX_ROWS, MAX_RUNS};
pub(crate) use self::from_series::{is_one_series, kind_of};
use self::groups::Groups;
pub(crate) use self::groups::{Cell, Group};
use self::request::{Query, QueryError, Source};
use crate::codec::series::Kind;
use crate::model::{Charges, GroupId, SLOT_MS, Span, Tier, hull, overlap, round_down};
use crate::store::blocking;

/// An answer names at most this many things that it lacks.
const MAX_WARNINGS: usize = 20;
const MAX_TRIES: usize = 4;

pub(crate) struct Answer {
    /// In order of their ids.
    pub(crate) groups: Vec<(GroupId<'static>, Group)>,
    pub(crate) agent_coverage: AgentCoverage,
    pub(crate) warnings: Vec<String>,
    /// From accounts: all of them, selected or not.
    pub(crate) all_charges: Charges,
}

impl Reader {
    pub(crate) async fn run(self: &Arc<Self>, query: Query) -> Result<Answer, QueryError> {
        for _ in 1..MAX_TRIES {
            match self.try_run(query.clone()).await {
                Err(QueryError::ExpiredMeanwhile) => {}
                outcome => return outcome,
            }
        }
        self.try_run(query).await
    }

    async fn try_run(self: &Arc<Self>, mut query: Query) -> Result<Answer, QueryError> {
        // A slot that the horizon cuts is made from batches, of which a large cluster has too many.
        let in_whole_slots = self.horizon_ms < i64::MAX
            && self.service.live.is_large()
            && query.series().is_some_and(Kind::is_summed_at_ingest);
        let horizon_ms = if in_whole_slots { round_down(self.horizon_ms, SLOT_MS) } else { self.horizon_ms };
        let kept = self.floor_ms(Tier::Hours)..horizon_ms;
        query.parts.iter_mut().for_each(|(_, span)| *span = overlap(span, &kept));
        query.parts.retain(|(_, span)| !span.is_empty());
        let span = query.parts.iter().map(|(_, span)| span.clone()).reduce(|a, b| hull(&a, &b));
        let span = span.unwrap_or(query.steps.start_ms..query.steps.start_ms);
        let reader = self.clone();
        let from_database = self.service.store.snapshot(move |db| {
            // Another aggregator's expiry does not wait for this permit.
            let floors = db.floors()?;
            let is_cut =
                |(tier, span): &(Tier, Span)| floors[*tier as usize] > span.start.max(reader.floor_ms(*tier));
            if query.parts.iter().any(is_cut) {
                return Err(QueryError::ExpiredMeanwhile);
            }
            let agent_coverage = AgentCoverage::load(db, &reader.service, &query, &span)?;
            let (groups, warnings) = (Groups::default(), BTreeSet::new());
            let mut execution = Execution {
                reader,
                query,
                horizon_ms,
                span,
                agent_coverage,
                groups,
                warnings,
                all_charges: Charges::default(),
            };
            let scan = match execution.query.source {
                _ if execution.span.is_empty() => None,
                Source::Series(kind) => from_series::read(db, &mut execution, kind).map(|()| None)?,
                Source::Accounts => from_accounts::read(db, &mut execution).map(|()| None)?,
                Source::Runs | Source::RunsInDetail => Some(from_runs::Scan::begin(db, &mut execution)?),
            };
            Ok::<_, QueryError>((execution, scan))
        });
        // Blocks are read after the snapshot has ended, as a long one holds up the database's log.
        let (mut execution, scan) = from_database.await?;
        let finish =
            move || scan.map_or(Ok(()), |scan| scan.finish(&mut execution)).map(|()| execution.finish());
        blocking(move || Ok(finish())).await?
    }
}

impl Execution {
    fn finish(self) -> Answer {
        let mut warnings: Vec<_> = self.warnings.into_iter().collect();
        if warnings.len() > MAX_WARNINGS {
            let more = warnings.drain(MAX_WARNINGS..).count();
            warnings.push(format!("{more} more parts of history are damaged or missing."));
        }
        Answer {
            groups: self.groups.into_sorted(),
            agent_coverage: self.agent_coverage,
            warnings,
            all_charges: self.all_charges,
        }
    }
}
