//! Finds runs by selector and adds them up, at a cost that does not grow with the store.

mod condition;
pub(crate) mod failures;
mod source;
#[cfg(test)]
mod tests;
mod totals;
mod walk;

use self::condition::Sql;
use self::source::Source;
pub(crate) use self::totals::Matches;
use self::walk::{Stretch, Walk};
use super::run_sums::class;
use super::runs::{self, SELECT_RUNS};
use super::sql::{Connection, List};
use super::{Result, Store};
use crate::model::run::Run;
use crate::model::selection::Selection;

/// Runs that one query loads.
const LOADED_AT_ONCE: usize = 1000;

/// Where a page ends: a run's start time and row.
pub(crate) type RunPlace = (i64, i64);

#[derive(Clone, Debug, Default)]
pub(crate) struct RunSearch {
    pub(crate) selection: Selection,
    /// Selector values match as prefixes.
    pub(crate) prefixes: bool,
    /// Only runs that had not ended before this time.
    pub(crate) since_ms: Option<i64>,
    /// Only runs that started before this time.
    pub(crate) until_ms: Option<i64>,
    pub(crate) live: Option<bool>,
}

pub(crate) struct Listing {
    pub(crate) runs: Vec<(RunPlace, Run)>,
    /// How far the search came, if it gave up before it had filled the page.
    pub(crate) stopped_at: Option<RunPlace>,
    /// Over all pages.
    pub(crate) matches: Matches,
}

impl Store {
    /// Matching runs, newest first, from just after `after`.
    pub(crate) async fn find_runs(
        &self,
        search: RunSearch,
        after: Option<RunPlace>,
        limit: usize,
    ) -> Result<Vec<(RunPlace, Run)>> {
        self.read(move |db| find(db, &search, after, limit)).await
    }

    /// A page of runs and the sums over all pages, from one snapshot. Each of the two goes through at
    /// most `most_examined` runs.
    pub(crate) async fn list_runs(
        &self,
        search: RunSearch,
        after: Option<RunPlace>,
        limit: usize,
        most_examined: usize,
    ) -> Result<Listing> {
        self.read(move |db| {
            let source = Source::choose(db, &search)?;
            let (places, stopped_at) = places(db, &search, &source, after, limit, most_examined)?;
            let matches = totals::add_up(db, &search, &source, most_examined)?;
            Ok(Listing { runs: load(db, &places)?, stopped_at, matches })
        })
        .await
    }
}

pub(super) fn find(
    db: &Connection,
    search: &RunSearch,
    after: Option<RunPlace>,
    limit: usize,
) -> Result<Vec<(RunPlace, Run)>> {
    load(db, &places(db, search, &Source::choose(db, search)?, after, limit, usize::MAX)?.0)
}

/// Counts matching runs without loading them, and stops at `limit`.
pub(super) fn count(db: &Connection, search: &RunSearch, limit: usize) -> Result<usize> {
    Ok(places(db, search, &Source::choose(db, search)?, None, limit, usize::MAX)?.0.len())
}

/// For each class, the starts that a match can have.
fn stretches(search: &RunSearch) -> Vec<Stretch> {
    let classes = (class::LIVE..class::ENDED.end)
        .filter(|class| search.live.is_none_or(|live| live == (*class == class::LIVE)));
    let from_ms = |class| search.since_ms.map_or(i64::MIN, |since_ms| class::earliest_start(class, since_ms));
    classes.map(|class| (class, from_ms(class)..search.until_ms.unwrap_or(i64::MAX))).collect()
}

/// The places of the first matches, and where the search stopped if it gave up.
fn places(
    db: &Connection,
    search: &RunSearch,
    source: &Source,
    after: Option<RunPlace>,
    limit: usize,
    most_examined: usize,
) -> Result<(Vec<RunPlace>, Option<RunPlace>)> {
    let mut walk = Walk::start(db, source, &stretches(search), after, (Sql::new(search), ""), |_| Ok(()))?;
    let (mut places, mut examined) = (Vec::new(), 0);
    while places.len() < limit
        && let Some((place, found)) = walk.next()?
    {
        places.extend(found.map(|()| place));
        examined += 1;
        if examined == most_examined {
            return Ok((places, Some(place)));
        }
    }
    Ok((places, None))
}

fn load(db: &Connection, places: &[RunPlace]) -> Result<Vec<(RunPlace, Run)>> {
    let sql = format!("{SELECT_RUNS} WHERE r.id IN (SELECT value FROM json_each(?))");
    let mut found = Vec::with_capacity(places.len());
    for some in places.chunks(LOADED_AT_ONCE) {
        let runs = runs::load_all(db, &sql, [List(some.iter().map(|(_, id)| *id).collect::<Vec<_>>())])?;
        found.extend(runs.into_iter().map(|(id, run)| ((run.record.started_at_ms, id), run)));
    }
    found.sort_unstable_by_key(|(place, _)| std::cmp::Reverse(*place));
    Ok(found)
}
