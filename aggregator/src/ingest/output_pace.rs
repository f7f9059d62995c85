//! The flush interval for output. A line costs far less beside others than in a chunk of its own, so when too many
//! come singly, sidecars are asked to gather them.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Small chunks that are taken in each second before sidecars are asked to wait.
const CHUNKS_PER_SECOND: f64 = 2000.0;
const SHORTEST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(2);
const ADJUST_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct OutputPace {
    /// An interval that is set does not follow the load.
    setting: Option<Duration>,
    period: Mutex<Period>,
}

struct Period {
    began: Instant,
    chunks: usize,
    interval: Duration,
}

impl OutputPace {
    pub(crate) fn new(setting: Option<Duration>) -> Self {
        Self {
            setting,
            period: Mutex::new(Period { began: Instant::now(), chunks: 0, interval: Duration::ZERO }),
        }
    }

    /// Counts small chunks, and gives the interval.
    pub(crate) fn note(&self, chunks: usize) -> Duration {
        let (mut period, began) = (self.period.lock(), Instant::now());
        if period.began.elapsed() >= ADJUST_EVERY.max(period.interval) {
            let excess = period.chunks as f64 / period.began.elapsed().as_secs_f64() / CHUNKS_PER_SECOND;
            let interval = period.interval.max(SHORTEST).mul_f64(excess).min(LONGEST);
            *period = Period {
                began,
                chunks: 0,
                interval: if interval > SHORTEST { interval } else { Duration::ZERO },
            };
        }
        period.chunks += chunks;
        self.setting.unwrap_or(period.interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_interval_is_what_brings_the_chunks_down_to_the_rate() {
        let pace = OutputPace::new(None);
        let settle = async |files: f64, lines_per_second: f64| {
            for _ in 0..300 {
                let chunks_per_second = lines_per_second.min(1.0 / pace.note(0).as_secs_f64());
                pace.note((files * chunks_per_second / 10.0) as usize);
                tokio::time::advance(ADJUST_EVERY / 10).await;
            }
            pace.note(0).as_secs_f64()
        };
        assert_eq!(settle(1000.0, 1.9).await, 0.0);
        assert!((0.48..0.52).contains(&settle(1000.0, 10.0).await));
        assert_eq!(settle(50_000.0, 2.0).await, 2.0);
        assert_eq!(settle(10.0, 2.0).await, 0.0);
    }
}
