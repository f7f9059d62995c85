//! Tells readers of the log of events when it has grown.

use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::v1::Finding;
use tokio::sync::watch;

use super::permits::{Permit, Permits};
use crate::model::{CallError, Caller, StoreError, finding};

const MAX_WATCHERS: usize = 1000;

pub(crate) struct EventFeed {
    /// The newest event that this aggregator has heard of.
    newest: watch::Sender<i64>,
    watchers: Permits,
    /// Why pending events could not be logged at the last try.
    failure: Mutex<Option<String>>,
}

impl Default for EventFeed {
    fn default() -> Self {
        let watchers = Permits::new(MAX_WATCHERS, "streams of events", "close some, or use wider selectors");
        Self { newest: watch::Sender::new(0), watchers, failure: Mutex::default() }
    }
}

impl EventFeed {
    pub(crate) fn admit(&self, caller: &Caller) -> Result<Permit, CallError> {
        self.watchers.try_acquire(caller)
    }

    pub(crate) fn logged(&self, newest: i64) {
        self.newest.send_if_modified(|known| std::mem::replace(known, newest.max(*known)) < newest);
    }

    pub(crate) fn note_failure(&self, failure: Option<StoreError>) {
        *self.failure.lock() =
            failure.map(|error| format!("Events cannot be logged, so none is given out: {error}."));
    }

    pub(crate) fn finding(&self) -> Option<Finding> {
        let remedy =
            "Mend the store, or restore it from a backup. The events wait, and then follow in order.";
        self.failure.lock().clone().map(|problem| finding::error("events-failing", problem, remedy))
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.newest.receiver_count() > 0
    }

    /// Returns once there is an event after a position. Each reader then asks the store, so each pauses for a
    /// millisecond for every stream, which keeps all of them together to 1,000 queries a second.
    pub(crate) async fn await_after(&self, position: i64) {
        tokio::time::sleep(Duration::from_millis((MAX_WATCHERS - self.watchers.free()) as u64)).await;
        let _ = self.newest.subscribe().wait_for(|newest| *newest > position).await;
    }
}
