//! An event of a run, as it is stored and as the API shows it.

use sidelight_proto::ingest::v1::TaskRecord;
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{Cause, CrashLoop, EventType, Outcome, RunEvent};

use super::run::Run;
use super::selection::Selection;

/// What is stored of an event, beside the ids of its run and task.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct EventDetail {
    #[prost(int64, tag = "1")]
    pub(crate) time_ms: i64,
    /// It quotes no stderr.
    #[prost(message, optional, tag = "2")]
    pub(crate) outcome: Option<Outcome>,
    #[prost(message, optional, tag = "3")]
    pub(crate) crash_loop: Option<CrashLoop>,
    /// An executor's crash that its tasks' events have told of. Those who ask for failures are not told twice.
    #[prost(bool, tag = "4")]
    pub(crate) is_repeat: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Event {
    /// Its place in the store's order. It is 0 until the event is stored.
    pub(crate) sequence: i64,
    pub(crate) kind: EventType,
    /// Without its tasks.
    pub(crate) run: Run,
    pub(crate) task: Option<TaskRecord>,
    pub(crate) detail: EventDetail,
}

/// Which events a reader wants.
#[derive(Clone, Debug, Default)]
pub(crate) struct EventFilter {
    pub(crate) selection: Selection,
    /// An empty list allows all.
    pub(crate) kinds: Vec<EventType>,
    pub(crate) causes: Vec<Cause>,
    pub(crate) only_failed: bool,
}

impl Event {
    /// Unique among the events of all stores, given this store's id.
    pub(crate) fn id(&self, store_id: &str) -> String {
        format!("{store_id}-{}", self.sequence)
    }

    pub(crate) fn to_api(&self, store_id: &str, quotes_stderr: bool) -> RunEvent {
        let mut run = self.run.clone();
        run.record.tasks.extend(self.task.clone());
        let shown = run.to_api(quotes_stderr);
        let mut outcome = self.detail.outcome.clone();
        if let Some((outcome, task)) = outcome.as_mut().zip(self.task.as_ref()).filter(|_| quotes_stderr) {
            super::outcome::stderr::quote(outcome, &task.stderr_line);
        }
        RunEvent {
            id: self.id(store_id),
            r#type: self.kind.into(),
            time: Some(from_ms(self.detail.time_ms)),
            task: shown.tasks.first().cloned(),
            run: Some(shown),
            outcome,
            crash_loop: self.detail.crash_loop.clone(),
        }
    }
}
