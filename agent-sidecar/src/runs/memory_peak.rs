//! The most memory that a run has needed, spikes between readings included.
//!
//! The kernel's high-water mark sees every spike, but it also counts idle page cache, with which a task that writes
//! files fills any limit. Between two readings, the working set cannot have been above the mark less the cache that was
//! there throughout. Nor can it have grown by more than page faults brought in. The peak is the lower of the two.

use crate::kernel::MemoryUse;

/// A smaller rise of the mark does not call for a reading.
const NOTABLE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct MemoryPeak {
    last: Option<MemoryUse>,
    /// At that reading.
    mark: u64,
    /// The least idle cache that a sample has shown since. A spike at the limit pushes cache out.
    lowest_cache: Option<u64>,
    pub(super) bytes: Option<u64>,
    /// A spike may have been missed.
    pub(super) is_sampled: bool,
}

impl MemoryPeak {
    /// For a run that is seen from its start, when its count of `faulted` bytes was at least this.
    pub(super) fn begin(&mut self, faulted: u64) {
        self.last.get_or_insert(MemoryUse { faulted: Some(faulted), ..MemoryUse::default() });
    }

    pub(super) fn has_risen(&self, mark: Option<u64>) -> bool {
        mark.is_some_and(|mark| mark >= self.mark.saturating_add(NOTABLE_BYTES))
    }

    /// `mark` was read just before `now`.
    pub(super) fn note(&mut self, now: MemoryUse, mark: Option<u64>) {
        let before = self.last.replace(now);
        // A spike from before the first reading can lie under cache that came later.
        self.is_sampled |= mark.is_none() || (before.is_none() && now.idle_cache > now.working_set / 10);
        let caches = [before.unwrap_or(now).idle_cache, now.idle_cache];
        let steady_cache = caches.into_iter().chain(self.lowest_cache.take()).min().unwrap_or(0);
        let under_mark = mark.unwrap_or(0).saturating_sub(steady_cache);
        // Writes to tmpfs cause no faults, so a rise with no cache on either side of it counts in full.
        let is_unexplained = self.has_risen(mark) && caches.iter().all(|cache| *cache < under_mark / 20);
        let by_faults = before.filter(|_| !is_unexplained).and_then(|before| {
            let not_anonymous = |it: MemoryUse| it.working_set.saturating_sub(it.anonymous);
            let faulted = now.faulted?.checked_sub(before.faulted?)?;
            Some(
                before
                    .anonymous
                    .saturating_add(faulted)
                    .saturating_add(not_anonymous(before).max(not_anonymous(now))),
            )
        });
        self.mark = mark.unwrap_or(0);
        self.raise(now.working_set.max(under_mark.min(by_faults.unwrap_or(u64::MAX))));
    }

    /// Takes a sample's anonymous memory and its total, between two readings.
    pub(super) fn note_sample(&mut self, anonymous: u64, total: Option<u64>) {
        if let Some(last) = self.last.filter(|last| last.anonymous > 0) {
            let working_set = last.working_set.saturating_sub(last.anonymous).saturating_add(anonymous);
            let cache = total.map(|total| total.saturating_sub(working_set));
            self.lowest_cache = self.lowest_cache.into_iter().chain(cache).min();
            self.raise(working_set);
        }
    }

    /// Takes the mark after the run's end, when nothing else can be read.
    pub(super) fn finish(&mut self, mark: Option<u64>) {
        match (mark, self.last) {
            (Some(mark), Some(last)) if self.has_risen(Some(mark)) => {
                self.raise(mark.saturating_sub(last.idle_cache))
            }
            _ => {}
        }
    }

    fn raise(&mut self, resident: u64) {
        let swap = self.last.and_then(|last| last.swap).unwrap_or(0);
        self.bytes = self.bytes.max(Some(resident.saturating_add(swap)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Each reading is anonymous memory, idle cache, what has been faulted in and the mark, all in MiB.
    fn peak(is_seen_from_start: bool, readings: &[[u64; 4]]) -> (u64, bool) {
        let mut peak = MemoryPeak::default();
        if is_seen_from_start {
            peak.begin(0);
        }
        for [anonymous, idle_cache, faulted, mark] in
            readings.iter().map(|reading| reading.map(|it| it * MIB))
        {
            let now = MemoryUse {
                anonymous,
                working_set: anonymous,
                idle_cache,
                faulted: Some(faulted),
                ..Default::default()
            };
            peak.note(now, Some(mark).filter(|mark| *mark > 0));
        }
        (peak.bytes.unwrap() / MIB, peak.is_sampled)
    }

    #[test]
    fn a_spike_between_readings_counts_and_page_cache_does_not() {
        assert_eq!(peak(true, &[[20, 0, 175, 171]]), (171, false), "a spike at the start");
        assert_eq!(peak(true, &[[20, 500, 175, 520]]), (175, false), "the same, and then a large file");
        assert_eq!(peak(true, &[[20, 0, 20, 20], [20, 0, 21, 920]]), (920, false), "a file in tmpfs");
        assert_eq!(
            peak(true, &[[20, 400, 21, 420], [20, 0, 22, 900], [20, 880, 23, 900]]),
            (21, false),
            "files that come and go"
        );
        assert_eq!(
            peak(true, &[[20, 500, 20, 520], [20, 500, 9000, 520]]),
            (20, false),
            "a heap that is reused"
        );
    }

    #[test]
    fn a_spike_that_pushes_cache_out_at_the_limit_counts() {
        let mut peak = MemoryPeak::default();
        let full = MemoryUse {
            anonymous: 20 * MIB,
            working_set: 20 * MIB,
            idle_cache: 980 * MIB,
            ..Default::default()
        };
        peak.note(MemoryUse { faulted: Some(0), ..full }, Some(1000 * MIB));
        peak.note_sample(20 * MIB, Some(200 * MIB));
        peak.note(MemoryUse { faulted: Some(800 * MIB), ..full }, Some(1000 * MIB));
        assert_eq!(peak.bytes, Some(820 * MIB));
    }

    #[test]
    fn a_peak_that_can_have_missed_a_spike_is_marked() {
        assert_eq!(peak(true, &[[20, 0, 175, 0]]), (20, true), "a kernel with no mark");
        assert_eq!(
            peak(false, &[[20, 500, 175, 520]]),
            (20, true),
            "a run that was found late, with much cache"
        );
        assert_eq!(peak(false, &[[20, 0, 175, 171]]), (171, false), "one with none");
    }
}
