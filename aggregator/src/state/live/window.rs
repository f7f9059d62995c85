//! A run's recent CPU time, and its rate over a window.

use std::collections::VecDeque;

use crate::model::MAX_WINDOW_MS;

/// A step that is shorter than this takes in the next, which bounds a window's memory.
const MIN_STEP_MS: u16 = 200;
const USUAL_STEP_MS: u16 = 1000;

/// The time from one reading to the next. It is small, as a cluster has millions.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(2))]
struct Step {
    length_ms: u16,
    nanos: f32,
}

#[derive(Debug, Default)]
pub(super) struct CpuWindow {
    steps: VecDeque<Step>,
    /// The total length of `steps`.
    length_ms: u32,
    /// It means nothing until the window `has_begun`.
    newest_ms: i64,
    has_begun: bool,
    /// The first reading is the run's start, so nothing was spent before it.
    from_start: bool,
}

/// What a run used in a window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CpuUse {
    pub(crate) cores: f64,
    /// The share of the window that the run was there for.
    pub(crate) presence: f64,
}

impl CpuWindow {
    pub(super) fn begin(&mut self, time_ms: i64, from_start: bool) {
        *self = Self { newest_ms: time_ms, has_begun: true, from_start, ..Self::default() };
    }

    /// Adds the CPU time that was spent between two moments.
    pub(super) fn add(&mut self, start_ms: i64, end_ms: i64, spent_nanos: u64) {
        // If the clock has stepped back, the earlier readings move with it.
        let whole_ms = end_ms - self.newest_ms().map_or(start_ms, |newest_ms| newest_ms.min(start_ms));
        // No window reaches further back, so only the rate matters.
        let length_ms = whole_ms.min(MAX_WINDOW_MS);
        let share = if length_ms < whole_ms { length_ms as f64 / whole_ms as f64 } else { 1.0 };
        let mut step = Step { length_ms: length_ms as u16, nanos: (spent_nanos as f64 * share) as f32 };
        if let Some(short) = self.steps.pop_back_if(|last| last.length_ms < MIN_STEP_MS) {
            step = Step { length_ms: step.length_ms + short.length_ms, nanos: step.nanos + short.nanos };
        }
        (self.newest_ms, self.has_begun, self.length_ms) = (end_ms, true, self.length_ms + length_ms as u32);
        while let Some(first) = self
            .steps
            .pop_front_if(|first| self.length_ms - u32::from(first.length_ms) >= MAX_WINDOW_MS as u32)
        {
            self.length_ms -= u32::from(first.length_ms);
        }
        // Doubling would waste space, and leave holes in the heap.
        if self.steps.len() == self.steps.capacity() {
            let usual = MAX_WINDOW_MS as usize / usize::from(step.length_ms.max(USUAL_STEP_MS)) + 3;
            self.steps.reserve_exact(usual.saturating_sub(self.steps.len()).max(1 + usual / 4));
        }
        self.steps.push_back(step);
    }

    pub(super) fn newest_ms(&self) -> Option<i64> {
        self.has_begun.then_some(self.newest_ms)
    }

    /// A live run's use in the window that ends at its newest reading.
    ///
    /// If it was running before it was first read, the rate is that of the time since.
    pub(super) fn of_live_run(&self, window_ms: i64) -> Option<CpuUse> {
        let (spent, seen_ms) = self.last(window_ms)?;
        let over_ms = if self.from_start { window_ms as f64 } else { seen_ms };
        Some(CpuUse { cores: spent / 1e6 / over_ms, presence: seen_ms / over_ms })
    }

    /// An ended run's use in the window that ends at `until_ms`, if it ran in it.
    pub(super) fn of_ended_run(&self, window_ms: i64, until_ms: i64) -> Option<CpuUse> {
        let (spent, seen_ms) = self.last(self.newest_ms()? - (until_ms - window_ms))?;
        Some(CpuUse { cores: spent / 1e6 / window_ms as f64, presence: seen_ms / window_ms as f64 })
    }

    /// The nanoseconds spent in so long before the newest reading, and the milliseconds that
    /// readings cover of that time.
    fn last(&self, wanted_ms: i64) -> Option<(f64, f64)> {
        let (mut spent, mut seen_ms) = (0.0, 0);
        for step in self.steps.iter().rev() {
            let (length_ms, left_ms) = (i64::from(step.length_ms), wanted_ms - seen_ms);
            if left_ms <= 0 {
                break;
            }
            let share = if left_ms < length_ms { left_ms as f64 / length_ms as f64 } else { 1.0 };
            spent += f64::from(step.nanos) * share;
            seen_ms += length_ms.min(left_ms);
        }
        (seen_ms > 0).then_some((spent, seen_ms as f64))
    }
}
