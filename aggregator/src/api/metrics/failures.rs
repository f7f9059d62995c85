//! Failures by app and cause, counted from the log of events.

use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::EventType;
use tokio::sync::Mutex;

use super::family::{Labels, MAX_SERIES, MetricFamily};
use super::routing::RoutingLabels;
use crate::model::{DAY_MS, Event, EventFilter, HOUR_MS, HashMap, Result, outcome};
use crate::store::Store;

const EVENTS_AT_ONCE: usize = 1000;
/// One scrape reads at most this many pages of the log, and leaves the rest to the next.
const MAX_PAGES: usize = 50;
/// A start recalls the failures of this much time, so that a restart silences no alert.
const RECALLED_MS: i64 = HOUR_MS;
/// A series is dropped this long after its last failure, which keeps that of a nightly job.
const IDLE_TTL_MS: i64 = 2 * DAY_MS;

pub(crate) struct FailureCounts {
    /// The counters begin here.
    started_ms: i64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The position in the log, and the last event from before the start.
    position: Option<(i64, i64)>,
    /// Each with its count and the time of its last failure.
    series: HashMap<Arc<Labels>, (u64, i64)>,
    left_out: u64,
}

impl Default for FailureCounts {
    fn default() -> Self {
        Self { started_ms: now_ms(), state: Mutex::default() }
    }
}

impl FailureCounts {
    pub(super) async fn families(&self, store: &Store, routing: &RoutingLabels) -> Result<[MetricFamily; 3]> {
        let mut state = self.state.lock().await;
        let (mut position, recalled_until) = match state.position {
            Some(known) => known,
            None => (
                store.event_position_at(self.started_ms - RECALLED_MS).await?,
                store.event_position_at(self.started_ms).await?,
            ),
        };
        let kinds = vec![EventType::RunEnded, EventType::TaskEnded, EventType::TaskUnreachable];
        let filter = EventFilter { kinds, only_failed: true, ..EventFilter::default() };
        let oldest_ms = now_ms() - IDLE_TTL_MS;
        state.series.retain(|_, (_, last_ms)| *last_ms > oldest_ms);
        for _ in 0..MAX_PAGES {
            let page = store.read_events(filter.clone(), position, EVENTS_AT_ONCE).await?;
            for event in page.events.iter().filter(|event| event.detail.time_ms > oldest_ms) {
                // An unreachable task is counted if it ends as lost.
                let is_counted = event.sequence > recalled_until && event.kind != EventType::TaskUnreachable;
                state.add(labels(event, routing), event.detail.time_ms, is_counted);
            }
            position = page.position;
            state.position = Some((position, recalled_until));
            if position >= page.newest {
                break;
            }
        }
        let family = |name, help, figure: fn(&(u64, i64)) -> f64| {
            let series = state.series.iter().map(|(labels, known)| (labels.clone(), figure(known))).collect();
            MetricFamily { scope: "app", name, help, series }
        };
        let left_out = Some(state.left_out as f64);
        Ok([
            family("failures_total", "Tasks and executors that failed, by cause.", |(count, _)| {
                *count as f64
            }),
            family("last_failure_timestamp_seconds", "When the last of them failed.", |(_, ms)| {
                *ms as f64 / 1e3
            }),
            MetricFamily::single("", "failures_left_out_total", "Failures that got no series.", left_out),
        ])
    }
}

impl State {
    fn add(&mut self, labels: Labels, time_ms: i64, is_counted: bool) {
        if self.series.len() >= MAX_SERIES && !self.series.contains_key(&labels) {
            self.left_out += u64::from(is_counted);
            return;
        }
        let (count, last_ms) = self.series.entry(Arc::new(labels)).or_default();
        (*count, *last_ms) = (*count + u64::from(is_counted), time_ms.max(*last_ms));
    }
}

fn labels(Event { run, task, detail, .. }: &Event, routing: &RoutingLabels) -> Labels {
    let (record, cause) = (&run.record, detail.outcome.as_ref().map(|outcome| outcome.cause()));
    let mut labels = vec![
        ("framework", record.framework_name.clone()),
        ("framework_id", record.framework_id.clone()),
        ("app", task.as_ref().map(|task| task.app.clone()).unwrap_or_default()),
        ("cause", outcome::cause_name(cause.unwrap_or_default())),
    ];
    labels.extend(routing.of(record, task.as_ref()));
    labels
}
