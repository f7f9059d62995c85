//! Waiting for conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Long enough for a loaded machine. Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(50);

/// Awaits a future that must finish.
#[track_caller]
pub fn soon<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move { tokio::time::timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out at {caller}")) }
}

/// Asks until the answer is `wanted`, and returns it. A failure shows the last answer.
#[track_caller]
pub fn until<T: Debug>(
    mut ask: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let start = Instant::now();
        loop {
            let answer = soon(ask()).await;
            if wanted(&answer) {
                return answer;
            }
            assert!(start.elapsed() < DEADLINE, "timed out at {caller}; the last answer was {answer:?}");
            tokio::time::sleep(PAUSE).await;
        }
    }
}
