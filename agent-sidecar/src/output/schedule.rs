//! Chooses the stream that gets the next time slice.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Instant;

/// A key names a stream or a search, and is never reused.
pub(super) type Key = u64;

/// A lane with work waits for at most this many slices of the lanes before it.
const MAX_SKIPS: u32 = 7;

/// The lanes are in order of priority.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lane {
    /// The stream had nothing left after its last slice.
    Quiet,
    Busy,
    /// The stream's run ended a while ago.
    Backlog,
}

#[derive(Default)]
pub(super) struct Schedule {
    lanes: [VecDeque<Key>; 3],
    skips: [u32; 3],
    queued: HashSet<Key>,
    timers: BTreeSet<(Instant, Key)>,
    timer_of: HashMap<Key, Instant>,
}

impl Schedule {
    /// A key that is queued already keeps its position.
    pub(super) fn enqueue(&mut self, key: Key, lane: Lane) {
        if self.queued.insert(key) {
            self.lanes[lane as usize].push_back(key);
        }
    }

    pub(super) fn next(&mut self, only_quiet: bool) -> Option<Key> {
        let open = if only_quiet { 1 } else { self.lanes.len() };
        let waiting = || (0..open).filter(|lane| !self.lanes[*lane].is_empty());
        let lane = waiting().find(|lane| self.skips[*lane] >= MAX_SKIPS).or_else(|| waiting().next())?;
        self.skips[lane] = 0;
        for later in lane + 1..open {
            self.skips[later] += u32::from(!self.lanes[later].is_empty());
        }
        let key = self.lanes[lane].pop_front()?;
        self.queued.remove(&key);
        Some(key)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queued.is_empty()
    }

    /// Replaces the key's timer.
    pub(super) fn set_timer(&mut self, key: Key, due: Option<Instant>) {
        if let Some(old) = self.timer_of.remove(&key) {
            self.timers.remove(&(old, key));
        }
        if let Some(due) = due {
            self.timer_of.insert(key, due);
            self.timers.insert((due, key));
        }
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Key> {
        let (_, key) = *self.timers.first().filter(|(due, _)| *due <= now)?;
        self.set_timer(key, None);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_files_go_first_and_the_backlog_still_moves() {
        let mut schedule = Schedule::default();
        let lanes = [Lane::Backlog, Lane::Busy, Lane::Busy];
        (0..3).for_each(|key| schedule.enqueue(key, lanes[key as usize]));
        schedule.enqueue(3, Lane::Quiet);
        assert_eq!([schedule.next(true), schedule.next(true)], [Some(3), None]);
        let slices = (0..9).map(|_| {
            let key = schedule.next(false).unwrap();
            schedule.enqueue(key, lanes[key as usize]);
            key
        });
        assert_eq!(slices.collect::<Vec<_>>(), [1, 2, 1, 2, 1, 2, 1, 0, 2]);
    }
}
