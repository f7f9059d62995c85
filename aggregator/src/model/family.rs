//! A top-level run with the runs nested in it, and which of its tasks ran when.

use sidelight_proto::ingest::v1::{RunKind, TaskRecord};

use super::run::Run;
use super::time::Span;

/// A task that starts or ends within this time of its container stands for that end of it too.
const MARGIN_MS: i64 = 10_000;

pub(crate) struct Family {
    /// The top-level run comes first.
    pub(crate) runs: Vec<Run>,
    /// When each task of each run ran. Empty if they all stand for the container's whole life.
    task_spans: Vec<Span>,
}

/// Where a family's figures go, for as long as the same tasks run.
pub(crate) struct Routes<T> {
    running: Option<Vec<bool>>,
    targets: Vec<T>,
}

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self { running: None, targets: Vec::new() }
    }
}

impl Family {
    pub(crate) fn new(runs: Vec<Run>) -> Self {
        let mut task_spans = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            let carrier = if run.lifetime.cpu_nanos.is_some() { index } else { 0 };
            task_spans.extend(run.record.tasks.iter().map(|task| task_span(task, &runs[carrier])));
        }
        if task_spans.iter().all(|span| *span == (0..i64::MAX)) {
            task_spans.clear();
        }
        Self { runs, task_spans }
    }

    /// Whether its figures go to the same groups at all times.
    pub(crate) fn is_steady(&self) -> bool {
        self.task_spans.is_empty()
    }

    /// What `place` makes of the family with only the tasks that ran `during` a span.
    pub(crate) fn route<'r, T>(
        &self,
        routes: &'r mut Routes<T>,
        during: &Span,
        place: impl FnOnce(&[&Run]) -> Vec<T>,
    ) -> &'r [T] {
        let running =
            || self.task_spans.iter().map(|task| task.start < during.end && during.start < task.end);
        if !routes.running.as_ref().is_some_and(|before| running().eq(before.iter().copied())) {
            routes.running = Some(running().collect());
            routes.targets = if running().all(|ran| ran) {
                place(&self.runs.iter().collect::<Vec<_>>())
            } else {
                let (mut runs, mut running) = (self.runs.clone(), running());
                runs.iter_mut().for_each(|run| run.record.tasks.retain(|_| running.next() == Some(true)));
                place(&runs.iter().collect::<Vec<_>>())
            };
        }
        &routes.targets
    }
}

fn task_span(task: &TaskRecord, carrier: &Run) -> Span {
    if matches!(carrier.record.kind(), RunKind::Command | RunKind::Nested) {
        return 0..i64::MAX;
    }
    let is_first = task.started_at_ms <= carrier.record.started_at_ms + MARGIN_MS;
    let is_last =
        task.ended_at_ms == 0 || carrier.ended_at_ms().is_some_and(|ms| ms <= task.ended_at_ms + MARGIN_MS);
    (if is_first { 0 } else { task.started_at_ms })..(if is_last { i64::MAX } else { task.ended_at_ms })
}
