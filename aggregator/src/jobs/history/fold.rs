//! Moves ingest's sums to their series, and folds what was added to series into their hours.

use super::{ALL_TIME, CompactionRound};
use crate::codec::series::{Hour, Kind};
use crate::codec::{FrameworkSums, framework_sums};
use crate::model::{HOUR_MS, MINUTE_MS, Result};
use crate::store::Snapshot;
use crate::store::history_series::FoldedHour;

/// An hour is folded this long after its start, or once it has this many additions.
const FOLD_AFTER_MS: i64 = HOUR_MS + 5 * MINUTE_MS;
const FOLD_ADDITIONS: i64 = 20;
const HOURS_AT_ONCE: usize = 200;
/// One transaction takes at most this many of ingest's records, and stops at about this many slots.
const RECORDS_AT_ONCE: usize = 5000;
const SLOTS_AT_ONCE: usize = 400_000;

impl CompactionRound {
    /// Moves ingest's sums to their series, if there are at least `least` records of them.
    pub(super) async fn take_sums(&self, least: usize) -> Result<()> {
        loop {
            let round = self.clone();
            let prepare = self.service.store.background_snapshot(move |db| {
                let is_due = db.count_recent_sums()? >= least;
                let stored = db.recent_sums(&ALL_TIME, if is_due { RECORDS_AT_ONCE } else { 0 })?;
                let (mut sums, mut ids) = (FrameworkSums::default(), Vec::new());
                for record in &stored {
                    let added = framework_sums::unpack(&record.packed).and_then(|shares| {
                        shares.iter().try_for_each(|it| sums.add_share(it, &(0..i64::MAX)))
                    });
                    if added.is_err() {
                        round.service.history.note_damage(&record.title(), &record.span);
                    }
                    ids.push(record.id);
                    if sums.slot_count() >= SLOTS_AT_ONCE {
                        break;
                    }
                }
                let has_more = ids.len() < stored.len() || ids.len() == RECORDS_AT_ONCE;
                Ok((ids, sums.into_additions(&Kind::SUMMED_AT_INGEST).pack()?, has_more))
            });
            let (ids, additions, has_more) = prepare.await?;
            let Some(last_id) = ids.last() else { return Ok(()) };
            let is_ours = self.service.store.take_sums(*last_id, ids.len(), additions).await?;
            if is_ours && !has_more {
                return Ok(());
            }
        }
    }

    pub(super) async fn fold(&self) -> Result<()> {
        let (store, before_ms) = (&self.service.store, self.now_ms - FOLD_AFTER_MS);
        let due = store.snapshot(move |db| db.hours_to_fold(before_ms, FOLD_ADDITIONS)).await?;
        for hours in due.chunks(HOURS_AT_ONCE).map(<[_]>::to_vec) {
            let round = self.clone();
            let fold_all =
                move |db: Snapshot| hours.into_iter().map(|hour| round.fold_hour(db, hour)).collect();
            store.fold(store.background_snapshot(fold_all).await?).await?;
        }
        Ok(())
    }

    fn fold_hour(&self, db: Snapshot, (series, hour_ms): (i64, i64)) -> Result<FoldedHour> {
        let span = hour_ms..hour_ms + HOUR_MS;
        let stored = db.hours(series, &span, |_| true)?.remove(&hour_ms).unwrap_or_default();
        let hour = Hour::unpack(&stored);
        if hour.damaged {
            self.service.history.note_damage(&Hour::title(series, hour_ms), &span);
        }
        // Slots that are only part of the hour must not pass for all of it.
        let slots = hour.rest.is_none().then(|| hour.slots.pack()).transpose()?;
        let additions = stored.additions.iter().map(|(id, _)| *id).collect();
        Ok(FoldedHour { series, hour_ms, slots, summary: hour.summary(i64::MAX, true).pack()?, additions })
    }
}
