//! The figures of some runs, added up.

use crate::model::Result;
use crate::store::sql::Row;

const NANOS: i64 = 1_000_000_000;

/// The columns of `run_sums` that add up, in the order of [`Sums::counts`].
pub(super) const COUNTS: [&str; 8] =
    ["runs", "failed", "oom_killed", "counted", "measured", "exact", "cpu_seconds", "cpu_nanos"];

/// The columns that are maxima, in both `runs` and `run_sums`.
pub(super) const PEAKS: [&str; 2] = ["peak_rss_bytes", "peak_total_bytes"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sums {
    pub(crate) runs: i64,
    pub(crate) failed: i64,
    pub(crate) oom_killed: i64,
    /// Runs whose parent did not match. The CPU figures are about these.
    pub(crate) counted: i64,
    pub(crate) measured: i64,
    pub(crate) exact: i64,
    /// Each run's whole seconds and its rest add up apart, as a large cluster's nanoseconds pass 64 bits.
    cpu_seconds: i64,
    cpu_nanos: i64,
    pub(crate) peak_rss_bytes: Option<i64>,
    pub(crate) peak_total_bytes: Option<i64>,
}

/// What one run adds to sums.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunFigures {
    failed: bool,
    oom_killed: bool,
    cpu_exact: bool,
    pub(crate) cpu_nanos: Option<i64>,
    pub(crate) peak_rss_bytes: Option<i64>,
    peak_total_bytes: Option<i64>,
}

impl RunFigures {
    /// Of the runs table called `r`.
    pub(in crate::store) const COLUMNS: &str =
        "r.failed, r.oom_killed, r.cpu_exact, r.cpu_nanos, r.peak_rss_bytes, r.peak_total_bytes";

    pub(in crate::store) fn read(row: &Row, first: usize) -> Result<Self> {
        Ok(Self {
            failed: row.get(first)?,
            oom_killed: row.get(first + 1)?,
            cpu_exact: row.get(first + 2)?,
            cpu_nanos: row.get(first + 3)?,
            peak_rss_bytes: row.get(first + 4)?,
            peak_total_bytes: row.get(first + 5)?,
        })
    }

    pub(crate) fn sums(self, is_counted: bool) -> Sums {
        let cpu_nanos = self.cpu_nanos.filter(|_| is_counted);
        Sums {
            runs: 1,
            failed: self.failed.into(),
            oom_killed: self.oom_killed.into(),
            counted: is_counted.into(),
            measured: cpu_nanos.is_some().into(),
            exact: (is_counted && self.cpu_exact).into(),
            cpu_seconds: cpu_nanos.unwrap_or(0) / NANOS,
            cpu_nanos: cpu_nanos.unwrap_or(0) % NANOS,
            peak_rss_bytes: self.peak_rss_bytes,
            peak_total_bytes: self.peak_total_bytes,
        }
    }
}

impl Sums {
    pub(crate) fn cpu_seconds(&self) -> f64 {
        (i128::from(self.cpu_seconds) * i128::from(NANOS) + i128::from(self.cpu_nanos)) as f64 / 1e9
    }

    pub(super) fn counts(&self) -> [i64; 8] {
        let &Self { runs, failed, oom_killed, counted, measured, exact, cpu_seconds, cpu_nanos, .. } = self;
        [runs, failed, oom_killed, counted, measured, exact, cpu_seconds, cpu_nanos]
    }

    pub(super) fn peaks(&self) -> [Option<i64>; 2] {
        [self.peak_rss_bytes, self.peak_total_bytes]
    }

    fn new(counts: [i64; 8], [peak_rss_bytes, peak_total_bytes]: [Option<i64>; 2]) -> Self {
        let [runs, failed, oom_killed, counted, measured, exact, cpu_seconds, cpu_nanos] = counts;
        Self {
            runs,
            failed,
            oom_killed,
            counted,
            measured,
            exact,
            cpu_seconds,
            cpu_nanos,
            peak_rss_bytes,
            peak_total_bytes,
        }
    }

    /// Selects the total of rows of `run_sums`, for [`Self::read`].
    pub(in crate::store) fn columns() -> String {
        let counts = COUNTS.map(|count| format!("coalesce(sum({count}), 0)")).join(", ");
        format!("{counts}, {}", PEAKS.map(|peak| format!("max({peak})")).join(", "))
    }

    pub(in crate::store) fn read(row: &Row) -> Result<Self> {
        let mut counts = [0; COUNTS.len()];
        for (column, count) in counts.iter_mut().enumerate() {
            *count = row.get(column)?;
        }
        Ok(Self::new(counts, [row.get(COUNTS.len())?, row.get(COUNTS.len() + 1)?]))
    }
}

impl std::ops::AddAssign for Sums {
    fn add_assign(&mut self, more: Self) {
        let (counts, peaks) = (more.counts(), more.peaks());
        *self = Self::new(
            std::array::from_fn(|index| self.counts()[index] + counts[index]),
            std::array::from_fn(|index| self.peaks()[index].max(peaks[index])),
        );
    }
}
