//! The intervals of one commit of one agent, packed as they come. It is a row of `usage_batches`.
//!
//! Each interval is the position of its run among those seen so far, the run's key if that is new,
//! a bit for each column that differs from the run's interval before, and those differences. A run's
//! first interval differs from the first of the run before it. A CRC-32 of it all comes last.

use std::ops::Range;

use super::varint;
use super::version::refuse_newer;
use crate::model::{HashMap, Interval, StoreError};

/// What the next interval of a run is set against.
#[derive(Clone, Copy, Default)]
struct Base {
    end_ms: i64,
    columns: [u64; Interval::COLUMNS],
}

#[derive(Default)]
struct Bases {
    of_runs: Vec<Base>,
    of_new_run: Base,
}

impl Bases {
    fn advance(&mut self, position: usize, columns: [u64; Interval::COLUMNS], interval: &Interval) {
        let base = Base { end_ms: interval.end_ms, columns };
        match self.of_runs.get_mut(position) {
            Some(known) => *known = base,
            None => {
                self.of_runs.push(base);
                self.of_new_run = Base { end_ms: interval.start_ms(), ..base };
            }
        }
    }

    fn get(&self, position: usize) -> &Base {
        self.of_runs.get(position).unwrap_or(&self.of_new_run)
    }
}

#[derive(Default)]
pub(crate) struct IntervalLog {
    bytes: Vec<u8>,
    positions: HashMap<u64, u32>,
    bases: Bases,
    span: Option<Range<i64>>,
}

impl IntervalLog {
    /// With room for a few intervals of so many runs.
    pub(crate) fn for_runs(runs: usize) -> Self {
        let mut log = Self { bytes: Vec::with_capacity(64 * runs), ..Self::default() };
        log.positions.reserve(runs);
        log.bases.of_runs.reserve_exact(runs);
        log
    }

    /// Gives the position of its run among those in the log.
    pub(crate) fn push(&mut self, interval: &Interval) -> usize {
        let count = self.bases.of_runs.len();
        let position = *self.positions.entry(interval.run_key).or_insert(count as u32) as usize;
        varint::put(position as u64, &mut self.bytes);
        if position == count {
            self.bytes.extend(interval.run_key.to_le_bytes());
        }
        let base = self.bases.get(position);
        let columns = interval.to_columns(base.end_ms);
        let pairs = || base.columns.iter().zip(&columns);
        let differing = pairs().rev().fold(0, |bits, (before, after)| bits << 1 | u64::from(before != after));
        varint::put(differing, &mut self.bytes);
        for (before, after) in pairs().filter(|(before, after)| before != after) {
            varint::put(varint::zigzag_delta(*before, *after), &mut self.bytes);
        }
        self.bases.advance(position, columns, interval);
        let span = self.span.get_or_insert(interval.span());
        *span = span.start.min(interval.start_ms())..span.end.max(interval.end_ms);
        position
    }

    pub(crate) fn byte_count(&self) -> usize {
        self.bytes.len()
    }

    /// Makes the log span a moment too, even if it has no interval.
    pub(crate) fn cover(&mut self, time_ms: i64) {
        let span = self.span.get_or_insert(time_ms..time_ms);
        *span = span.start.min(time_ms)..span.end.max(time_ms);
    }

    /// The time that the intervals span, and their stored form. Nothing if there are none.
    pub(crate) fn finish(mut self) -> Option<(Range<i64>, Vec<u8>)> {
        self.bytes.extend(crc32fast::hash(&self.bytes).to_le_bytes());
        Some((self.span?, self.bytes))
    }
}

impl Extend<Interval> for IntervalLog {
    fn extend<T: IntoIterator<Item = Interval>>(&mut self, intervals: T) {
        intervals.into_iter().for_each(|interval| _ = self.push(&interval));
    }
}

/// The intervals of a stored log, in the order that they came. Nothing if it is damaged.
pub(crate) fn read(stored: &[u8]) -> Option<Vec<Interval>> {
    let mut bytes = without_checksum(stored)?;
    let (mut keys, mut bases) = (Vec::new(), Bases::default());
    let mut intervals = Vec::with_capacity(bytes.len() / 8);
    while !bytes.is_empty() {
        let position = varint::take(&mut bytes)? as usize;
        if position == keys.len() {
            let key;
            (key, bytes) = bytes.split_first_chunk()?;
            keys.push(u64::from_le_bytes(*key));
        }
        let Base { end_ms, mut columns } = *bases.get(position);
        let mut differing = varint::take(&mut bytes)?;
        while differing != 0 {
            let column = columns.get_mut(differing.trailing_zeros() as usize)?;
            *column = varint::add_zigzag_delta(*column, varint::take(&mut bytes)?);
            differing &= differing - 1;
        }
        let interval = Interval::from_columns(*keys.get(position)?, end_ms, columns)?;
        bases.advance(position, columns, &interval);
        intervals.push(interval);
    }
    Some(intervals)
}

/// A log of this format begins with the position of its first run, which is 0. A later format begins otherwise.
pub(crate) fn check_version(stored: &[u8]) -> Result<(), StoreError> {
    refuse_newer(stored, 0, || without_checksum(stored).is_some())
}

fn without_checksum(stored: &[u8]) -> Option<&[u8]> {
    let (bytes, checksum) = stored.split_last_chunk()?;
    (crc32fast::hash(bytes).to_le_bytes() == *checksum).then_some(bytes)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn any_interval(random: &mut Rng) -> Interval {
        let mut count = || random.bool().then(|| random.u64(..) >> random.u32(..64));
        let (cpu_nanos, baseline, rss_bytes, cpus, periods) = (count(), count(), count(), count(), count());
        Interval {
            run_key: random.u64(..5).wrapping_mul(0x9e37_79b9_7f4a_7c15),
            end_ms: random.i64(..crate::model::time::MAX_TIME_MS).max(0),
            length_ms: random.i64(0..5000),
            bridged: random.bool(),
            cpu_nanos,
            cpu_baseline_nanos: baseline.filter(|_| cpu_nanos.is_none()),
            rss_bytes,
            allocated_cpus: cpus.map(|cpus| cpus as f64 / 1e3),
            allocated_memory_bytes: random.bool().then(|| random.f64()),
            cpu_periods: periods.unwrap_or(0),
            cpu_throttled_periods: random.u64(..3),
        }
    }

    fn stored(intervals: &[Interval]) -> Vec<u8> {
        let mut log = IntervalLog::default();
        log.extend(intervals.iter().copied());
        log.finish().unwrap().1
    }

    #[test]
    fn any_intervals_come_back_exactly() {
        for seed in 0..200 {
            let mut random = Rng::with_seed(seed);
            let intervals: Vec<_> = (0..random.usize(1..40)).map(|_| any_interval(&mut random)).collect();
            assert_eq!(read(&stored(&intervals)), Some(intervals), "seed {seed}");
        }
    }

    #[test]
    fn a_damaged_log_is_never_taken_for_sound() {
        let mut random = Rng::with_seed(1);
        let sound = stored(&[(); 6].map(|()| any_interval(&mut random)));
        sidelight_test_support::fuzz("stored", &[&sound], |input| {
            assert_eq!(read(input).is_some_and(|found| !found.is_empty()), input == sound);
        });
    }
}
