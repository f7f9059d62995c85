//! The rows of `run_sums`, and how they change.

use std::collections::BTreeMap;

use super::class;
use super::sums::{COUNTS, PEAKS, Sums};
use crate::model::{DAY_MS, HOUR_MS, Result};
use crate::store::sql::{Connection, Value};

/// Each is a multiple of the one before.
const WIDTHS_MS: [i64; 3] = [HOUR_MS, DAY_MS, 32 * DAY_MS];

const KEY: &str = "kind, name, width_ms, start_ms, framework_id, role";

/// What runs are summed and indexed by. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::store) enum SumKind {
    /// Apart for each role.
    All = 0,
    /// By id, and apart for each role.
    Framework = 1,
    /// By id.
    Agent = 2,
    /// Apart for each framework and role. A run is in the sums of each of its tasks' apps.
    App = 3,
}

impl SumKind {
    /// An agent or an app starts too few runs in an hour to be worth a row.
    pub(in crate::store) fn widths_ms(self) -> &'static [i64] {
        match self {
            Self::All | Self::Framework => &WIDTHS_MS,
            Self::Agent | Self::App => &WIDTHS_MS[1..],
        }
    }

    /// `FROM … WHERE …` for the runs `r` of one name, with the index's columns of class, start and row.
    pub(in crate::store) fn index(self, name: &str) -> (String, [&'static str; 3]) {
        let from = match self {
            Self::All => "runs r INDEXED BY runs_by_start WHERE TRUE".into(),
            Self::Framework => format!("runs r INDEXED BY runs_by_framework WHERE r.framework_id = {name}"),
            Self::Agent => format!("runs r INDEXED BY runs_by_agent_id WHERE r.agent_id = {name}"),
            Self::App => {
                let from = "tasks i INDEXED BY tasks_by_app CROSS JOIN runs r ON r.id = i.run";
                return (
                    format!("{from} WHERE i.app = {name}"),
                    ["i.run_class", "i.run_started_at", "i.run"],
                );
            }
        };
        (from, ["r.class", "r.started_at", "r.id"])
    }
}

/// The key of a row. Narrow ones sort first, so that wider ones can be made from them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bucket {
    width_ms: i64,
    kind: SumKind,
    name: String,
    start_ms: i64,
    framework_id: String,
    role: String,
}

impl Bucket {
    /// One of each width for a run that started at a time.
    pub(super) fn all_at(
        kind: SumKind,
        name: &str,
        [framework_id, role]: [&str; 2],
        time_ms: i64,
    ) -> impl Iterator<Item = Self> {
        kind.widths_ms().iter().map(move |&width_ms| Self {
            width_ms,
            kind,
            name: name.into(),
            start_ms: time_ms.saturating_sub(time_ms.rem_euclid(width_ms)),
            framework_id: framework_id.into(),
            role: role.into(),
        })
    }

    /// The values of [`KEY`] as `?1` to `?6`, and more after them.
    fn values<'a>(&'a self, more: impl IntoIterator<Item = Option<i64>>) -> Vec<Value<'a>> {
        let text = |text: &'a String| Value::Text(text.into());
        let [kind, width, start] = [self.kind as i64, self.width_ms, self.start_ms].map(Value::Integer);
        let key = [kind, text(&self.name), width, start, text(&self.framework_id), text(&self.role)];
        key.into_iter().chain(more.into_iter().map(|more| more.map_or(Value::Null, Value::Integer))).collect()
    }

    /// Selects its peaks anew, from narrower buckets or else from its runs.
    fn select_peaks(&self) -> String {
        let peaks = PEAKS.map(|peak| format!("max(r.{peak})")).join(", ");
        if let Some(narrower) = self.kind.widths_ms().iter().rfind(|width_ms| **width_ms < self.width_ms) {
            return format!(
                "SELECT {peaks} FROM run_sums r WHERE r.kind = ?1 AND r.name = ?2 AND r.width_ms = {narrower}
                     AND r.start_ms >= ?4 AND r.start_ms < ?4 + ?3 AND r.framework_id = ?5 AND r.role = ?6"
            );
        }
        let (runs, [class, start, _]) = self.kind.index("?2");
        let owner = match self.kind {
            SumKind::Agent => "TRUE",
            SumKind::All | SumKind::Framework => "r.role = ?6",
            SumKind::App => "r.framework_id = ?5 AND r.role = ?6",
        };
        let classes = class::list(class::SUMMED);
        format!(
            "SELECT {peaks} FROM {runs} AND {class} IN ({classes}) AND {start} >= ?4 AND {start} < ?4 + ?3 AND {owner}"
        )
    }
}

/// Takes some runs' old shares out of the rows, and puts their new ones in.
pub(super) fn replace(
    db: &Connection,
    old: BTreeMap<Bucket, Sums>,
    new: BTreeMap<Bucket, Sums>,
) -> Result<()> {
    let mut changes: BTreeMap<_, _> =
        old.into_iter().map(|(key, old)| (key, (old, Sums::default()))).collect();
    new.into_iter().for_each(|(key, new)| changes.entry(key).or_default().1 = new);
    changes.retain(|_, (old, new)| old != new);

    let is_bucket = format!("({KEY}) = (?1, ?2, ?3, ?4, ?5, ?6)");
    let additions = changes.iter().map(|(bucket, (old, new))| {
        let counts = new.counts().into_iter().zip(old.counts()).map(|(new, old)| Some(new - old));
        bucket.values(counts.chain(new.peaks()))
    });
    let additions: Vec<_> = additions.collect();
    db.execute_set(&upsert(), additions.iter().map(Vec::as_slice))?;
    let shrunk =
        changes.iter().filter(|(_, (old, new))| new.runs < old.runs).map(|(bucket, _)| bucket.values([]));
    execute_each(db, &format!("DELETE FROM run_sums WHERE {is_bucket} AND runs = 0"), shrunk)?;

    // A maximum cannot be subtracted from, so a row that may have lost its peak looks for it again.
    let lowered: Vec<_> = changes
        .iter()
        .filter(|(_, (old, new))| old.peaks().iter().zip(new.peaks()).any(|(old, new)| *old > new))
        .collect();
    let [rss, total] = PEAKS;
    for alike in lowered.chunk_by(|(a, _), (b, _)| (a.width_ms, a.kind) == (b.width_ms, b.kind)) {
        let sql = format!(
            "UPDATE run_sums SET ({rss}, {total}) = ({}) WHERE {is_bucket} AND ({rss} = ?7 OR {total} = ?8)",
            alike[0].0.select_peaks()
        );
        execute_each(db, &sql, alike.iter().map(|(bucket, (old, _))| bucket.values(old.peaks())))?;
    }
    Ok(())
}

fn upsert() -> String {
    let counts = COUNTS.map(|count| format!("{count} = run_sums.{count} + excluded.{count}")).join(", ");
    let peaks = PEAKS.map(|peak| {
        let (old, new) = (format!("run_sums.{peak}"), format!("excluded.{peak}"));
        format!("{peak} = CASE WHEN {old} > {new} THEN {old} ELSE coalesce({new}, {old}) END")
    });
    format!(
        "INSERT INTO run_sums ({KEY}, {}, {}) VALUES (?, ?, ?, ?, ?, ?{})
         ON CONFLICT ({KEY}) DO UPDATE SET {counts}, {}",
        COUNTS.join(", "),
        PEAKS.join(", "),
        ", ?".repeat(COUNTS.len() + PEAKS.len()),
        peaks.join(", ")
    )
}

fn execute_each<'a>(db: &Connection, sql: &str, each: impl Iterator<Item = Vec<Value<'a>>>) -> Result<()> {
    let each: Vec<_> = each.collect();
    if !each.is_empty() {
        db.execute_each(sql, each.iter().map(Vec::as_slice))?;
    }
    Ok(())
}
