//! One agent in memory: applies its batches, and says what to commit.

use std::cell::OnceCell;
use std::collections::hash_map::Entry;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{AgentStatus, RunRecord, Sample, SidecarHealth, UsageBatch};
use sidelight_proto::v1::Finding;

use super::live_run::{LiveRun, SampleInterval};
use super::run_filter::{RunFilter, Wanted};
use super::{CounterDelta, Pending};
use crate::codec::Progress;
use crate::model::details::host_key;
use crate::model::{
    DetailRow, HashMap, HashSet, LatestDetails, LifetimeUsage, MAX_TIME_MS, MAX_WINDOW_MS, Run, limit_reached,
};
use crate::store::StoredAgent;

/// Runs of one agent that memory holds. Further ones are stored without their samples.
pub(super) const MAX_RUNS: usize = 50_000;
const RECENT_END_MS: i64 = 600_000;

#[derive(Default)]
pub(crate) struct Agent {
    pub(crate) row: i64,
    pub(crate) agent_id: String,
    pub(crate) hostname: String,
    pub(crate) status: AgentStatus,
    pub(crate) health: Option<SidecarHealth>,
    /// The whole host's.
    pub(crate) details: LatestDetails,
    pub(crate) progress: Progress,
    /// `progress.described_until_ms`, once the runs that it speaks of are committed.
    pub(crate) described_until_ms: i64,
    /// Where windows ended at the last commit.
    pub(crate) committed_until_ms: i64,
    /// The epoch of the newest known usage stream.
    pub(crate) epoch: i64,
    /// The epoch of the usage stream while one is open, here or to another aggregator.
    pub(crate) connection: Option<i64>,
    /// It is set while another aggregator ingests this agent, and cleared when its sidecar connects here.
    pub(crate) replica: Option<Replica>,
    /// Memory is ahead of the store. Unless its next commit succeeds, it must be loaded anew.
    pub(crate) uncommitted: bool,
    /// Our clock less the agent's.
    pub(crate) skew_ms: i64,
    /// When a sidecar with another state directory last took over from one that was still connected.
    pub(crate) contested_ms: Option<i64>,
    /// The live runs, and those that ended within the longest window.
    pub(crate) runs: HashMap<u64, Box<LiveRun>>,
    /// It is made when a question needs it. Whatever adds a run or changes its names must empty it.
    pub(crate) filter: OnceCell<RunFilter>,
}

impl Agent {
    pub(crate) fn restore(stored: StoredAgent) -> Self {
        let mut runs: HashMap<_, _> =
            stored.runs.into_iter().map(|run| (run.key(), LiveRun::new(run))).collect();
        for interval in &stored.intervals {
            if let Some(run) = runs.get_mut(&interval.run_key) {
                run.add_to_window(interval);
                if interval.has_readings() {
                    run.heard_ms = Some(stored.progress.heard_ms);
                }
            }
        }
        let mut agent = Self {
            row: stored.row,
            agent_id: stored.agent_id,
            hostname: stored.hostname,
            status: stored.status,

            described_until_ms: stored.progress.described_until_ms,
            progress: stored.progress,

            epoch: stored.epoch,

            runs,
            ..Self::default()
        };
        stored.details.iter().for_each(|row| _ = agent.note_details(row, false));
        agent.committed_until_ms = agent.window_end_ms();
        agent
    }

    /// Its runs are stored under its row, and so take the name too.
    pub(crate) fn rename(&mut self, hostname: &str) {
        if self.hostname != hostname {
            let of_runs = self.runs.values_mut().map(|live| &mut live.run.hostname);
            of_runs.chain([&mut self.hostname]).for_each(|name| hostname.clone_into(name));
        }
    }

    pub(crate) fn limit_finding(&self) -> Option<Finding> {
        (self.runs.len() >= MAX_RUNS).then(|| {
            let problem = format!(
                "The agent has {MAX_RUNS} runs that are live or have just ended, so further ones are stored without their samples."
            );
            limit_reached(problem, "Spread the tasks over more agents.")
        })
    }

    fn sample_interval(&self) -> SampleInterval {
        SampleInterval { interval_ms: self.progress.interval_ms.into() }
    }

    /// Data older than this is stale.
    pub(crate) fn stale_after_ms(&self) -> i64 {
        self.sample_interval().stale_after_ms()
    }

    /// Whether its sidecar is connected and has a fresh view of it.
    pub(crate) fn is_reporting(&self, now_ms: i64) -> bool {
        self.connection.is_some() && !self.is_silent(now_ms)
    }

    /// Whether its data is stale. A sidecar that has only just lost its connection is not silent.
    pub(crate) fn is_silent(&self, now_ms: i64) -> bool {
        now_ms - self.progress.heard_ms > self.stale_after_ms()
    }

    /// Whether a run began too lately for its lack of readings to mean anything.
    pub(crate) fn is_starting(&self, run: &Run) -> bool {
        self.progress.time_ms - run.record.started_at_ms <= 2 * self.sample_interval().interval_ms
    }

    /// Where windows end: at the newest sample, or at the newest batch if nothing is being sampled.
    pub(crate) fn window_end_ms(&self) -> i64 {
        let is_fresh = |heard_ms: i64| self.progress.heard_ms - heard_ms <= self.stale_after_ms();
        let current =
            self.runs.values().filter(|live| live.run.is_live() && live.heard_ms.is_some_and(is_fresh));
        current.filter_map(|live| live.newest_cpu_ms()).max().unwrap_or(self.progress.time_ms)
    }

    /// Whether memory holds no run whose figures include this one's.
    pub(crate) fn is_top_level(&self, run: &Run) -> bool {
        run.parent_key().is_none_or(|parent| !self.runs.contains_key(&parent))
    }

    /// Visits each top-level run with the runs nested in it, the top-level one first.
    pub(crate) fn for_each_family<'a>(&'a self, mut visit: impl FnMut(&[&'a LiveRun], &[&'a Run])) {
        let mut children: HashMap<u64, Vec<&LiveRun>> = HashMap::default();
        let mut heads = Vec::with_capacity(self.runs.len());
        for (key, live) in &self.runs {
            match live.run.parent_key().filter(|parent| self.runs.contains_key(parent)) {
                Some(parent) => children.entry(parent).or_default().push(live),
                None => heads.push((key, live.as_ref())),
            }
        }
        for (key, head) in heads {
            match children.remove(key) {
                None => visit(&[head], &[&head.run]),
                Some(mut family) => {
                    family.insert(0, head);
                    visit(&family, &family.iter().map(|live| &live.run).collect::<Vec<_>>());
                }
            }
        }
    }

    /// False if none of its runs can be selected.
    pub(crate) fn may_have(&self, wanted: &Wanted) -> bool {
        self.filter.get_or_init(|| RunFilter::of(self.runs.values().map(|live| &live.run))).may_have(wanted)
    }

    /// Whether each of its live runs has one of these container ids.
    pub(crate) fn has_only_live_runs(&self, container_ids: &[String]) -> bool {
        let keys: HashSet<u64> = container_ids.iter().map(|id| run_key(id)).collect();
        self.runs.iter().all(|(key, live)| !live.run.is_live() || keys.contains(key))
    }

    pub(crate) fn lifetimes(&self) -> Vec<(u64, LifetimeUsage)> {
        let live = self.runs.iter().filter(|(_, live)| live.run.is_live());
        live.map(|(key, live)| (*key, live.run.lifetime)).collect()
    }

    /// Takes runs from the store that updates are about to be applied to.
    pub(crate) fn load_stored_runs(&mut self, runs: Vec<Run>) {
        for run in runs.into_iter().filter(|run| run.hostname == self.hostname) {
            self.filter.take();
            self.runs.entry(run.key()).or_insert_with(|| LiveRun::new(run));
        }
    }

    /// Applies a batch that came at `now_ms`, and adds to `pending` what must be stored for it.
    pub(crate) fn apply(&mut self, mut batch: UsageBatch, now_ms: i64, pending: &mut Pending) {
        let heard_ms = self.advance(&batch, now_ms, &pending.state_id);
        self.health = batch.health.or(self.health);
        if let Some(status) = batch.status.take() {
            self.status = status.clone();
            pending.status = Some(status);
        }
        // They come before the ends, which take the runs' final totals.
        for sample in &batch.details {
            let key = if sample.run_key == 0 { host_key(&self.agent_id) } else { sample.run_key };
            let row = DetailRow::new(key, sample, batch.time_ms);
            if self.note_details(&row, true) {
                pending.intervals.log.cover(row.time_ms);
                pending.details.push(row);
            }
        }
        self.apply_runs(batch.runs, &batch.samples, batch.time_ms, heard_ms, pending);
        if !batch.blind {
            self.cover_unmeasured(batch.time_ms, pending);
            pending.reports_ms.push(batch.time_ms);
        }
        if !pending.has_updates() {
            self.described_until_ms = self.progress.described_until_ms;
        }
    }

    /// Takes the newest details of a run or of the host. False for those of a run that memory lacks.
    pub(super) fn note_details(&mut self, row: &DetailRow, is_new: bool) -> bool {
        match self.runs.get_mut(&row.key) {
            Some(live) if is_new => {
                live.details = (&row.details).into();
                live.run.lifetime.add_details(&row.details);
            }
            Some(live) => live.details = (&row.details).into(),
            None if row.key == host_key(&self.agent_id) => self.details = (&row.details).into(),
            None => return false,
        }
        true
    }

    /// Applies descriptions, then samples, then ends. The samples' batch is of `batch_ms` on the
    /// agent's clock and `heard_ms` on ours.
    pub(crate) fn apply_runs(
        &mut self,
        mut records: Vec<RunRecord>,
        samples: &[Sample],
        batch_ms: i64,
        heard_ms: i64,
        pending: &mut Pending,
    ) {
        let ends: Vec<_> = records.iter_mut().map(|record| record.end.take()).collect();
        let accepted: Vec<bool> = records.iter().map(|record| self.merge_record(record, pending)).collect();

        let sample_interval = self.sample_interval();
        pending.intervals.expect_runs(samples.len().min(self.runs.len()));
        let is_replay = self.progress.state_id != pending.state_id;
        for sample in samples {
            let Some(live) = self.runs.get_mut(&sample.run_key).filter(|live| live.run.is_live()) else {
                continue;
            };
            let time_ms = batch_ms.saturating_add(sample.time_offset_ms);
            // The backlog of a second sidecar repeats time that the first has reported.
            let repeats = (is_replay || sample.cpu_nanos == Some(0) && sample.rss_bytes.is_none())
                && live.run.lifetime.cpu_nanos.is_some()
                && time_ms <= live.run.lifetime.until_ms;
            if !repeats && (1..MAX_TIME_MS).contains(&time_ms) {
                pending.intervals.add(live.sample(sample, time_ms, sample_interval));
                live.heard_ms = Some(heard_ms);
            }
        }

        for ((mut record, end), accepted) in records.into_iter().zip(ends).zip(accepted) {
            record.end = end;
            let lifetime = if accepted { self.finish(&mut record, pending) } else { None };
            pending.runs.push((record, lifetime));
        }
    }

    /// Drops ended runs that no window reaches any more, once the exported counters have had them.
    pub(super) fn evict_ended_runs(&mut self) {
        let oldest_ms = self.progress.heard_ms - MAX_WINDOW_MS - self.stale_after_ms();
        self.runs.retain(|_, live| {
            live.run.is_live()
                || live.heard_ms >= Some(oldest_ms)
                || live.counter_delta != CounterDelta::default()
        });
    }

    /// Our clock has stepped forward, which makes no data older.
    pub(crate) fn follow_our_clock(&mut self, step_ms: i64, now_ms: i64) {
        self.skew_ms += step_ms;
        let of_runs = self.runs.values_mut().filter_map(|live| live.heard_ms.as_mut());
        for heard_ms in of_runs.chain([&mut self.progress.heard_ms]).filter(|ms| **ms > 0) {
            *heard_ms = now_ms.min(*heard_ms + step_ms);
        }
    }

    /// Moves the agent's clocks on, and gives the batch's time on our own.
    fn advance(&mut self, batch: &UsageBatch, now_ms: i64, state_id: &str) -> i64 {
        let step_ms = batch.time_ms - self.progress.time_ms;
        if self.progress.state_id != state_id {
            // Until this sidecar has passed the one before, or caught up with its own clock, it is
            // replaying a backlog.
            if step_ms <= 0 && now_ms - (batch.time_ms + self.skew_ms) > self.progress.interval_ms.into() {
                return self.progress.heard_ms;
            }
            state_id.clone_into(&mut self.progress.state_id);
        } else if step_ms < -1000 {
            self.skew_ms -= step_ms;
            self.runs.values_mut().filter(|live| !live.run.is_live()).for_each(|live| live.heard_ms = None);
        }
        // A clock that runs slow is followed by a millisecond each second, so that its data never looks old.
        self.skew_ms +=
            (batch.time_ms / 1000 - self.progress.time_ms / 1000).clamp(0, self.stale_after_ms() / 1000);
        // No batch arrives before it was made, so the agent's clock must have stepped forward.
        self.skew_ms = self.skew_ms.min(now_ms - batch.time_ms);
        let heard_ms = batch.time_ms + self.skew_ms;
        self.progress.time_ms = batch.time_ms;
        self.progress.described_until_ms = batch.described_until_ms;
        if !batch.blind {
            self.progress.heard_ms = heard_ms;
        }
        heard_ms
    }

    /// Merges a record, and says whether memory holds its run.
    fn merge_record(&mut self, record: &RunRecord, pending: &mut Pending) -> bool {
        self.filter.take();
        let has_room = self.runs.len() < MAX_RUNS;
        match self.runs.entry(run_key(&record.container_id)) {
            Entry::Occupied(mut known) => {
                let oom_kill = CounterDelta::of_late_oom_kill(&known.get().run.record, record);
                let is_merged = known.get_mut().run.merge(record);
                pending
                    .counter_delta
                    .extend(oom_kill.filter(|_| is_merged).map(|delta| (*known.key(), delta)));
                known.get_mut().note_description();
                is_merged
            }
            Entry::Vacant(slot) if has_room && !record.agent_id.is_empty() => {
                let mut run = Run { hostname: self.hostname.clone(), ..Run::default() };
                run.merge(record);
                slot.insert(LiveRun::new(run));
                true
            }
            Entry::Vacant(_) => false,
        }
    }

    /// Applies a record's end, if it has one, and gives the run's final totals.
    fn finish(&mut self, record: &mut RunRecord, pending: &mut Pending) -> Option<LifetimeUsage> {
        let (mut end, sample_interval) = (record.end?, self.sample_interval());
        let live = self.runs.get_mut(&run_key(&record.container_id))?;
        if live.run.is_live() {
            let (started_ms, until_ms) = (live.run.record.started_at_ms, live.run.lifetime.until_ms);
            // A sidecar that outlives its host's crash has only the sandbox's times to go by.
            let is_last_sign = end.time_is_unknown && until_ms > 0;
            end.at_ms =
                if is_last_sign { until_ms } else { end.at_ms.max(live.run.lifetime.sampled_until_ms()) };
            record.end = Some(end);
            // An old sandbox that a sidecar finds at its first start is not counted as a new end.
            if self.progress.time_ms - end.at_ms < RECENT_END_MS {
                pending.counter_delta.push((live.run.key(), CounterDelta::of_end(&live.run.record)));
            }
            // A run with no samples at all was there, and its use at any one time is unknown.
            if until_ms == 0 {
                pending.intervals.add(live.unmeasured_until(end.at_ms, started_ms, sample_interval));
            }
            // The sample that held the final counter may have been thinned out of the spool.
            if end.cpu_nanos > live.run.lifetime.cpu_nanos {
                let last = Sample { run_key: live.run.key(), cpu_nanos: end.cpu_nanos, ..Default::default() };
                pending.intervals.add(live.sample(&last, end.at_ms.max(until_ms), sample_interval));
            }
            // After the last sample, a moment is not worth calling unmeasured.
            if end.at_ms - live.run.lifetime.until_ms > sample_interval.stale_after_ms() {
                pending.intervals.add(live.unmeasured_until(end.at_ms, started_ms, sample_interval));
            }
        }
        live.run.merge(&RunRecord { end: Some(end), ..RunRecord::default() });
        Some(live.run.lifetime)
    }

    /// Writes down the allocation of live runs that have never been sampled.
    fn cover_unmeasured(&mut self, time_ms: i64, pending: &mut Pending) {
        let sample_interval = self.sample_interval();
        let step_ms = sample_interval.stale_after_ms() / 2;
        for live in self.runs.values_mut().filter(|live| live.run.is_live() && live.heard_ms.is_none()) {
            let Run { lifetime, record, .. } = &live.run;
            let since_ms = if lifetime.until_ms == 0 { record.started_at_ms } else { lifetime.until_ms };
            if lifetime.cpu_nanos.is_none() && since_ms > 0 && time_ms - since_ms >= step_ms {
                let first_seen_ms = since_ms.max(time_ms - step_ms);
                pending.intervals.add(live.unmeasured_until(time_ms, first_seen_ms, sample_interval));
            }
        }
    }
}

/// An agent whose memory comes from others' commits.
#[derive(Clone, Copy)]
pub(crate) struct Replica {
    /// Memory was loaded with the changes up to this one.
    pub(super) loaded: i64,
    /// When the newest change came, on our clock.
    pub(super) changed_ms: i64,
}
