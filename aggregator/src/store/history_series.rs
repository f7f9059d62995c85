//! The rows of history's series. Their contents are packed records that this file does not read.

use std::collections::BTreeMap;

use super::sql::{Connection, List};
use super::{Snapshot, Store, columns};
use crate::codec::series::{Key, Kind, StoredHour};
use crate::codec::{NewAdditions, Series};
use crate::model::{Result, Span};

/// An hour of a series with its additions folded in.
pub(crate) struct FoldedHour {
    pub(crate) series: i64,
    pub(crate) hour_ms: i64,
    pub(crate) slots: Option<Vec<u8>>,
    pub(crate) summary: Vec<u8>,
    pub(crate) additions: Vec<i64>,
}

/// What a group of commits added to each framework.
pub(crate) struct RecentSums {
    pub(crate) id: i64,
    pub(crate) span: Span,
    pub(crate) packed: Vec<u8>,
}

impl RecentSums {
    /// Its name in messages.
    pub(crate) fn title(&self) -> String {
        format!("The database's record {} of recent sums", self.id)
    }
}

impl Store {
    /// Replaces the oldest `count` of the recent sums with the additions that were made of them.
    /// False, with nothing changed, if some have been taken meanwhile.
    pub(crate) async fn take_sums(
        &self,
        last_id: i64,
        count: usize,
        additions: Vec<NewAdditions>,
    ) -> Result<bool> {
        self.write(move |db| {
            let sql = "SELECT count(*) FROM recent_sums WHERE id <= ?";
            if db.query_row(sql, [last_id], |row| row.get::<i64>(0))? != count as i64 {
                return Ok(false);
            }
            db.execute("DELETE FROM recent_sums WHERE id <= ?", [last_id])?;
            add(db, &additions).map(|()| true)
        })
        .await
    }

    pub(crate) async fn fold(&self, hours: Vec<FoldedHour>) -> Result<()> {
        self.write(move |db| {
            db.execute_each(
                "INSERT INTO series_hours VALUES (?, ?, ?)
                 ON CONFLICT (series, hour_ms) DO UPDATE SET summary = excluded.summary",
                hours.iter().map(|hour| (hour.series, hour.hour_ms, &hour.summary)),
            )?;
            db.execute_each(
                "INSERT INTO series_slots VALUES (?, ?, ?)
                 ON CONFLICT (series, hour_ms) DO UPDATE SET slots = excluded.slots",
                hours.iter().filter_map(|hour| Some((hour.series, hour.hour_ms, hour.slots.as_ref()?))),
            )?;
            db.execute_each(
                "DELETE FROM series_slots WHERE series = ? AND hour_ms = ?",
                hours.iter().filter(|hour| hour.slots.is_none()).map(|hour| [hour.series, hour.hour_ms]),
            )?;
            let additions = hours.iter().flat_map(|hour| &hour.additions);
            db.execute_each("DELETE FROM series_additions WHERE id = ?", additions.map(|id| [id])).map(drop)
        })
        .await
    }
}

impl Snapshot<'_> {
    pub(crate) fn count_recent_sums(self) -> Result<usize> {
        let sql = "SELECT count(*) FROM recent_sums";
        self.0.query_row(sql, [], |row| Ok(row.get::<i64>(0)? as usize))
    }

    /// The oldest that touch a span.
    pub(crate) fn recent_sums(self, during: &Span, limit: usize) -> Result<Vec<RecentSums>> {
        let sql = "SELECT id, start_ms, end_ms, sums FROM recent_sums WHERE end_ms >= ? AND start_ms < ? ORDER BY id LIMIT ?";
        let values = [during.start, during.end, limit.try_into().unwrap_or(i64::MAX)];
        self.0.query_all(sql, values, |row| {
            let (id, start_ms, end_ms) = row.try_into()?;
            Ok(RecentSums { id, span: start_ms..end_ms, packed: columns::packed(row, 3)? })
        })
    }

    pub(crate) fn framework_name(self, id: &str) -> Result<String> {
        let sql = "SELECT name FROM frameworks WHERE framework_id = ?";
        Ok(self.0.query_optional(sql, [id], |row| row.get(0))?.unwrap_or_default())
    }

    /// Gives `take` each series of a kind that touches a span, with its row. No `names` means any.
    pub(crate) fn series(
        self,
        kind: Kind,
        names: Vec<String>,
        during: &Span,
        mut take: impl FnMut(i64, Series),
    ) -> Result<()> {
        let sql = "SELECT s.id, s.framework_id, s.name, coalesce(f.name, ''), hostname, shared, start_ms, end_ms
            FROM series s LEFT JOIN frameworks f USING (framework_id) WHERE kind = ? AND end_ms > ? AND start_ms < ?
            AND (? = 0 OR s.name IN (SELECT value FROM json_each(?)))";
        self.0.for_each(
            sql,
            (kind as i64, during.start, during.end, names.len() as i64, List(names)),
            |row| {
                let (id, framework_id, name, framework_name, hostname, shared, start_ms, end_ms) =
                    row.try_into()?;
                let key = Key { kind, framework_id, name };
                take(id, Series { key, framework_name, hostname, shared, span: start_ms..end_ms });
                Ok(())
            },
        )
    }

    /// Those hours of a series that start within a span and have any data. The summary of an hour
    /// comes with its slots only if it `needs_slots` or has additions.
    pub(crate) fn hours(
        self,
        series: i64,
        starts: &Span,
        needs_slots: impl Fn(i64) -> bool,
    ) -> Result<BTreeMap<i64, StoredHour>> {
        let mut hours: BTreeMap<i64, StoredHour> = BTreeMap::new();
        let read = |table: &str, id: &str, column: &str| -> Result<Vec<(i64, i64, Vec<u8>)>> {
            let sql = format!(
                "SELECT {id}, hour_ms, {column} FROM {table} WHERE series = ? AND hour_ms >= ? AND hour_ms < ?"
            );

            self.0.query_all(&sql, [series, starts.start, starts.end], |row| {
                Ok((row.get(0)?, row.get(1)?, columns::packed(row, 2)?))
            })
        };
        for (id, hour_ms, slots) in read("series_additions", "id", "slots")? {
            hours.entry(hour_ms).or_default().additions.push((id, slots));
        }
        for (_, hour_ms, summary) in read("series_hours", "0", "summary")? {
            hours.entry(hour_ms).or_default().summary = Some(summary);
        }
        let is_wanted =
            |(hour_ms, hour): &(&i64, &mut StoredHour)| needs_slots(**hour_ms) || !hour.additions.is_empty();
        let (starts, mut wanted): (Vec<&i64>, Vec<_>) = hours.iter_mut().filter(is_wanted).unzip();
        self.0.query_each(
            "SELECT slots FROM series_slots WHERE series = ? AND hour_ms = ?",
            starts.into_iter().map(|hour_ms| [series, *hour_ms]),
            |position, row| columns::packed(row, 0).map(|slots| wanted[position].slots = Some(slots)),
        )?;
        Ok(hours)
    }

    /// Each series and hour that has additions and starts before a time, or has `many` of them.
    pub(crate) fn hours_to_fold(self, before_ms: i64, many: i64) -> Result<Vec<(i64, i64)>> {
        let sql = "SELECT series, hour_ms FROM series_additions GROUP BY series, hour_ms HAVING hour_ms < ? OR count(*) >= ?
             ORDER BY series, hour_ms";
        self.0.query_all(sql, [before_ms, many], |row| row.try_into())
    }
}

pub(super) fn add(db: &Connection, additions: &[NewAdditions]) -> Result<()> {
    let series = additions.iter().map(|NewAdditions { series, .. }| {
        let Series { key, hostname, shared, span, .. } = series;
        (key.kind as i64, &key.framework_id, &key.name, hostname, shared, span.start, span.end)
    });
    let mut ids = Vec::<i64>::new();
    db.query_each(
        "INSERT INTO series (kind, framework_id, name, hostname, shared, start_ms, end_ms)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (kind, framework_id, name) DO UPDATE
         SET hostname = ?4, shared = max(series.shared, ?5), start_ms = min(series.start_ms, ?6),
             end_ms = max(series.end_ms, ?7)
         RETURNING id",
        series,
        |_, row| row.get(0).map(|id| ids.push(id)),
    )?;
    let hours = ids
        .iter()
        .zip(additions)
        .flat_map(|(id, additions)| additions.hours.iter().map(move |(hour_ms, slots)| (id, hour_ms, slots)));
    db.execute_each("INSERT INTO series_additions (series, hour_ms, slots) VALUES (?, ?, ?)", hours)?;
    Ok(())
}
