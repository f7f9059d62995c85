//! Counters by framework, app and agent, which keep what ended runs added to them.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelight_proto::v1::Finding;

use super::families::Scope;
use super::family::{Labels, MAX_SERIES, MetricFamily};
use crate::model::{HashMap, Result, Run, Selection, limit_reached};
use crate::state::live::CounterDelta;
use crate::state::{Agent, Live};
use crate::store::blocking;

/// Memory holds an ended run until it is collected, so this goes on with no scrapes too.
const COLLECT_EVERY: Duration = Duration::from_secs(30);
/// In a large cluster, only one of this many rounds takes in the agents whose runs can all wait.
const ROUNDS_PER_WHOLE: u64 = 20;
/// A series that has had no run for this long is dropped. If it returns, it starts from zero.
const IDLE_TTL: Duration = Duration::from_secs(3600);

type Counter = (&'static str, &'static str, fn(&Totals) -> f64);

const COUNTERS: [Counter; 5] = [
    ("cpu_seconds_total", "CPU time, that of ended runs included.", |sum| sum.cpu_nanos as f64 / 1e9),
    ("cpu_periods_total", "CPU quota periods.", |sum| sum.cpu_periods as f64),
    ("cpu_throttled_periods_total", "CPU quota periods with throttling.", |sum| {
        sum.cpu_throttled_periods as f64
    }),
    ("runs_ended_total", "Runs that ended.", |sum| sum.ends as f64),
    ("oom_kills_total", "Runs that ended after an out-of-memory kill.", |sum| sum.oom_kills as f64),
];

#[derive(Default)]
pub(crate) struct Counters(Mutex<Tables>, RandomState);

/// For each scope, its series by a keyed hash of their ids.
type Tables = [HashMap<u64, Series>; Scope::ALWAYS.len()];

/// The series that the usual runs have gone to in one collection, by scope and the run's own hash for it.
type Routes = HashMap<(usize, u64), u64>;

struct Series {
    labels: Arc<Labels>,
    sum: Totals,
    seen: Instant,
}

/// Wider than one run's [`CounterDelta`]: 10,000 cores fill 64 bits of nanoseconds in three weeks.
#[derive(Default)]
struct Totals {
    cpu_nanos: u128,
    cpu_periods: u128,
    cpu_throttled_periods: u128,
    ends: u64,
    oom_kills: u64,
}

impl Totals {
    fn add(&mut self, counter_delta: CounterDelta) {
        self.cpu_nanos += u128::from(counter_delta.cpu_nanos);
        self.cpu_periods += u128::from(counter_delta.cpu_periods);
        self.cpu_throttled_periods += u128::from(counter_delta.cpu_throttled_periods);
        self.ends += u64::from(counter_delta.ends);
        self.oom_kills += u64::from(counter_delta.oom_kills);
    }
}

/// Whether a run stays in memory, and in the same series, for now.
fn can_wait(run: &Run) -> bool {
    run.is_live() && !run.hosts_many_tasks()
}

impl Counters {
    pub(crate) async fn collect_regularly(self: Arc<Self>, live: Arc<Live>) {
        for round in 1u64.. {
            tokio::time::sleep(COLLECT_EVERY).await;
            let _ = self.collect(&live, round.is_multiple_of(ROUNDS_PER_WHOLE) || !live.is_large()).await;
        }
    }

    pub(super) async fn families(self: &Arc<Self>, live: &Live) -> Result<Vec<MetricFamily>> {
        self.collect(live, true).await?;
        let of_scope = |(scope, table): (Scope, &HashMap<_, Series>)| {
            COUNTERS.map(|(name, help, figure)| {
                let series =
                    table.values().map(|series| (series.labels.clone(), figure(&series.sum))).collect();
                MetricFamily { scope: scope.name(), name, help, series }
            })
        };
        Ok(Scope::ALWAYS.into_iter().zip(self.0.lock().iter()).flat_map(of_scope).collect())
    }

    async fn collect(self: &Arc<Self>, live: &Live, is_whole: bool) -> Result<()> {
        let (counters, agents, now) = (self.clone(), live.agents(), Instant::now());
        let work = move || {
            let mut routes = Routes::default();
            for mut agent in agents.iter().map(|agent| agent.lock()) {
                if is_whole
                    || agent.connection.is_none()
                    || !agent.runs.values().all(|live| can_wait(&live.run))
                {
                    counters.take_from(&mut agent, &mut routes, now);
                }
            }
            for table in counters.0.lock().iter_mut() {
                table.retain(|_, series| now.saturating_duration_since(series.seen) < IDLE_TTL);
            }
            Ok(())
        };
        blocking(work).await
    }

    /// Says so if some series have no room, in a cluster of so many agents.
    pub(crate) fn limit_finding(&self, agents: usize) -> Option<Finding> {
        let is_full = agents > MAX_SERIES || self.0.lock().iter().any(|table| table.len() >= MAX_SERIES);
        is_full.then(|| {
            let problem =
                format!("A metric has {MAX_SERIES} series, so further frameworks, apps or agents have none.");
            limit_reached(problem, "Ask the API for those; its figures are whole.")
        })
    }

    fn take_from(&self, agent: &mut Agent, routes: &mut Routes, now: Instant) {
        let mut tables = self.0.lock();
        let (everything, groupings) = (Selection::default(), Scope::ALWAYS.map(Scope::grouping));
        agent.for_each_family(|family, runs| {
            let head = family[0];
            let usual = head.app_hash.filter(|_| family.len() == 1);
            for (index, scope) in Scope::ALWAYS.into_iter().enumerate() {
                let (grouping, table) = (&groupings[index], &mut tables[index]);
                let route =
                    usual.map(|app| (index, if scope == Scope::Agent { head.agent_key } else { app.get() }));
                if let Some(series) = route.and_then(|route| table.get_mut(routes.get(&route)?)) {
                    series.sum.add(head.counter_delta);
                    continue;
                }
                for placed in grouping.place(&everything, runs, agent.progress.time_ms - COLLECT_MARGIN_MS) {
                    let group = self.1.hash_one(&placed.group);
                    routes.extend(route.map(|route| (route, group)));
                    if table.len() >= MAX_SERIES && !table.contains_key(&group) {
                        continue;
                    }
                    let labels = || {
                        let (key, name) = grouping.describe(&placed);
                        Arc::new(scope.labels(key, &name, &placed.run.record.framework_name))
                    };
                    let series = table.entry(group).or_insert_with(|| Series {
                        labels: labels(),
                        sum: Totals::default(),
                        seen: now,
                    });
                    // The first label is a name, which can be learnt late.
                    if series.labels[0].1.is_empty() {
                        series.labels = labels();
                    }
                    series.sum.add(family[placed.measured_index].counter_delta);
                    series.seen = now;
                }
            }
        });
        agent.runs.values_mut().for_each(|live| live.counter_delta = CounterDelta::default());
    }
}

/// A task that ended this long ago may still have growth to collect.
const COLLECT_MARGIN_MS: i64 = 2 * COLLECT_EVERY.as_millis() as i64;
