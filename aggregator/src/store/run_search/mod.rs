//! Finds runs by selector and adds them up, at a cost that does not grow with the store.

mod condition;
pub(crate) mod failures;
mod merge_scan;
mod order;
pub(crate) mod search;
mod source;
#[cfg(test)]
mod tests;
mod totals;

pub(super) use self::condition::Sql;
use self::merge_scan::MergeScan;
pub(crate) use self::order::RunOrder;
use self::search::{RunPosition, RunSearch, class_ranges};
use self::source::Source;
pub(crate) use self::totals::Matches;
use super::Store;
use super::runs::{self, SELECT_RUNS};
use super::sql::{Connection, List};
use crate::model::{HashMap, Result, Run};

/// Runs that one query loads.
const LOADED_AT_ONCE: usize = 1000;

pub(crate) struct RunPage {
    pub(crate) runs: Vec<(RunPosition, Run)>,
    /// How far the search came, if it gave up before it had filled the page.
    pub(crate) stopped_at: Option<RunPosition>,
    /// Over all pages.
    pub(crate) matches: Matches,
}

impl Store {
    /// Matching runs, newest first, from just after `after`.
    pub(crate) async fn find_runs(
        &self,
        search: RunSearch,
        after: Option<RunPosition>,
        limit: usize,
    ) -> Result<Vec<(RunPosition, Run)>> {
        self.read(move |db| find(db, &search, after, limit)).await
    }

    /// A page of runs and the sums over all pages, from one snapshot. Each of the two goes through at
    /// most `most_examined` runs.
    pub(crate) async fn list_runs(
        &self,
        search: RunSearch,
        order: RunOrder,
        after: Option<RunPosition>,
        limit: usize,
        most_examined: usize,
    ) -> Result<RunPage> {
        self.read(move |db| {
            let source = Source::choose(db, &search)?;
            let mut matches = totals::add_up(db, &search, &source, most_examined)?;
            let (positions, stopped_at) = if order == RunOrder::Start {
                positions(db, &search, &source, after, limit, most_examined)?
            } else {
                let (mut sorted, is_partial) = order::sorted(db, &search, &source, order, most_examined)?;
                sorted.retain(|position| after.is_none_or(|after| *position < after));
                sorted.truncate(limit);
                matches.is_partial |= is_partial;
                (sorted, None)
            };
            Ok(RunPage { runs: load(db, &positions)?, stopped_at, matches })
        })
        .await
    }

    /// Adds each match among the newest `most_examined` runs to `state`, and says whether there were more runs.
    pub(crate) async fn fold_runs<T: Send + 'static>(
        &self,
        search: RunSearch,
        most_examined: usize,
        mut state: T,
        add: fn(&mut T, &Run),
    ) -> Result<(T, bool)> {
        self.read(move |db| {
            let source = Source::choose(db, &search)?;
            let (positions, stopped_at) =
                positions(db, &search, &source, None, usize::MAX, most_examined + 1)?;
            for some in positions.chunks(LOADED_AT_ONCE) {
                load(db, some)?.iter().for_each(|(_, run)| add(&mut state, run));
            }
            Ok((state, stopped_at.is_some()))
        })
        .await
    }
}

pub(super) fn find(
    db: &Connection,
    search: &RunSearch,
    after: Option<RunPosition>,
    limit: usize,
) -> Result<Vec<(RunPosition, Run)>> {
    load(db, &positions(db, search, &Source::choose(db, search)?, after, limit, usize::MAX)?.0)
}

/// Counts matching runs without loading them, and stops at `limit`.
pub(super) fn count(db: &Connection, search: &RunSearch, limit: usize) -> Result<usize> {
    Ok(positions(db, search, &Source::choose(db, search)?, None, limit, usize::MAX)?.0.len())
}

/// The positions of the first matches, and where the search stopped if it gave up.
fn positions(
    db: &Connection,
    search: &RunSearch,
    source: &Source,
    after: Option<RunPosition>,
    limit: usize,
    most_examined: usize,
) -> Result<(Vec<RunPosition>, Option<RunPosition>)> {
    let mut scan =
        MergeScan::start(db, source, &class_ranges(search), after, (Sql::new(search), ""), |_| Ok(()))?;
    let (mut positions, mut examined) = (Vec::new(), 0);
    while positions.len() < limit
        && let Some((position, found)) = scan.next()?
    {
        positions.extend(found.map(|()| position));
        examined += 1;
        if examined == most_examined {
            return Ok((positions, Some(position)));
        }
    }
    Ok((positions, None))
}

fn load(db: &Connection, positions: &[RunPosition]) -> Result<Vec<(RunPosition, Run)>> {
    let sql = format!("{SELECT_RUNS} WHERE r.id IN (SELECT value FROM json_each(?))");
    let mut found = Vec::with_capacity(positions.len());
    for some in positions.chunks(LOADED_AT_ONCE) {
        let rows = List(Vec::from_iter(some.iter().map(|(_, row)| *row)));
        let mut runs: HashMap<i64, Run> = runs::load_all(db, &sql, [rows])?.into_iter().collect();
        found.extend(some.iter().filter_map(|position| Some((*position, runs.remove(&position.1)?))));
    }
    Ok(found)
}
