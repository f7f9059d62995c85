//! Orders that no index has, for which the matches are sorted.

use super::condition::Sql;
use super::merge_scan::{FIRST_COLUMN, MergeScan};
use super::search::{RunPosition, RunSearch, class_ranges};
use super::source::Source;
use crate::model::{CallError, Result};
use crate::store::sql::{Connection, Row};

/// The latest or largest comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum RunOrder {
    #[default]
    Start,
    End,
    Duration,
    Cpu,
    Memory,
}

impl RunOrder {
    pub(crate) fn parse(word: &str) -> Result<Self, CallError> {
        Ok(match word {
            "" | "start" => Self::Start,
            "end" => Self::End,
            "duration" => Self::Duration,
            "cpu" => Self::Cpu,
            "memory" => Self::Memory,
            _ => {
                return Err(CallError::invalid_argument(format!(
                    "cannot order by {word:?}; the choices are start, end, duration, cpu and memory"
                )));
            }
        })
    }

    /// A run that lacks the figure comes last.
    fn column(self) -> &'static str {
        match self {
            Self::Start => ", r.started_at",
            Self::End => ", coalesce(r.ended_at, -1)",
            Self::Duration => ", coalesce(r.ended_at - r.started_at, -1)",
            Self::Cpu => ", coalesce(r.cpu_nanos, -1)",
            Self::Memory => ", coalesce(r.peak_rss_bytes, -1)",
        }
    }
}

/// The matches among the newest `most_examined` runs, in order, and whether there were more runs.
pub(super) fn sorted(
    db: &Connection,
    search: &RunSearch,
    source: &Source,
    order: RunOrder,
    most_examined: usize,
) -> Result<(Vec<RunPosition>, bool)> {
    let columns = (Sql::new(search), order.column());
    let figure = |row: &Row| row.get::<i64>(FIRST_COLUMN);
    let mut scan = MergeScan::start(db, source, &class_ranges(search), None, columns, figure)?;
    let mut positions = Vec::new();
    for _ in 0..most_examined {
        let Some(((_, row), figure)) = scan.next()? else { break };
        positions.extend(figure.map(|figure| (figure, row)));
    }
    positions.sort_unstable_by(|a, b| b.cmp(a));
    Ok((positions, scan.next()?.is_some()))
}
