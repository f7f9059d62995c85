//! What a commit did to an agent, for the aggregators that it is not connected to.

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::time::now_ms;

use super::agent::Replica;
use super::{Agent, CounterDelta, LiveRun};
use crate::codec::usage_change::{Change, WholeRun};
use crate::codec::{detail_rows, interval_log};
use crate::model::{HashSet, Interval, LifetimeUsage, Run};

impl Change {
    /// All but the status and the log.
    pub(super) fn of<'a>(
        agent: &Agent,
        updates: &[(RunRecord, Option<LifetimeUsage>)],
        logged: impl Iterator<Item = &'a u64>,
        ends: &[(u64, CounterDelta)],
    ) -> Self {
        let mut keys: Vec<u64> = updates.iter().map(|(record, _)| run_key(&record.container_id)).collect();
        keys.sort_unstable();
        keys.dedup();
        let ended: HashSet<u64> =
            ends.iter().filter(|(_, delta)| delta.ends > 0).map(|(key, _)| *key).collect();
        let whole = |key: u64| {
            let Run { record, lifetime, .. } = agent.runs.get(&key)?.run.clone();
            Some(WholeRun { record, lifetime, end_is_new: ended.contains(&key) })
        };
        Self {
            agent: agent.row,
            epoch: agent.epoch,
            is_connected: agent.connection.is_some(),
            hostname: agent.hostname.clone(),
            progress: agent.progress.clone(),
            health: agent.health,
            skew_ms: agent.skew_ms,
            contested_ms: agent.contested_ms,
            updates: updates.iter().map(|(record, _)| record.clone()).collect(),
            runs: keys.into_iter().filter_map(whole).collect(),
            readings: logged.filter_map(|key| Some(agent.runs.get(key)?.readings.to_sample(*key))).collect(),
            ..Self::default()
        }
    }
}

impl Agent {
    /// Takes in another aggregator's commit, which memory may have been loaded with already.
    pub(crate) fn follow(&mut self, number: i64, change: &Change) {
        let intervals = change.log.as_deref().and_then(interval_log::read).unwrap_or_default();
        if let Some(Replica { loaded, .. }) = self.replica {
            if number > loaded {
                self.follow_commit(change, &intervals);
            }
            if change.epoch >= self.epoch {
                self.follow_connection(change);
            }
            self.replica = Some(Replica { loaded, changed_ms: now_ms() });
        }
        // Loading adds nothing to the exported counters.
        let ends = change.runs.iter().filter(|whole| whole.end_is_new);
        let of_ends =
            ends.map(|whole| (run_key(&whole.record.container_id), CounterDelta::of_end(&whole.record)));
        for (key, counter_delta) in
            intervals.iter().map(|it| (it.run_key, CounterDelta::from(it))).chain(of_ends)
        {
            self.runs.entry(key).and_modify(|live| live.counter_delta += counter_delta);
        }
        if !self.uncommitted {
            self.evict_ended_runs();
        }
    }

    /// Takes what the store does not hold.
    fn follow_connection(&mut self, change: &Change) {
        self.epoch = change.epoch;
        self.connection = change.is_connected.then_some(change.epoch);
        (self.health, self.skew_ms, self.contested_ms) = (change.health, change.skew_ms, change.contested_ms);
        for sample in &change.readings {
            self.runs
                .entry(sample.run_key)
                .and_modify(|live| live.readings.note(sample, sample.time_offset_ms));
        }
    }

    /// Does what the commit did.
    fn follow_commit(&mut self, change: &Change, intervals: &[Interval]) {
        self.rename(&change.hostname);
        self.progress.clone_from(&change.progress);
        self.described_until_ms = change.progress.described_until_ms;
        change.status.iter().for_each(|status| self.status.clone_from(status));
        let run_of = |whole: &WholeRun| Run {
            record: whole.record.clone(),
            hostname: change.hostname.clone(),
            lifetime: whole.lifetime,
        };
        for run in change.runs.iter().map(run_of) {
            self.filter.take();
            self.runs.entry(run.key()).or_insert_with(|| LiveRun::new(run));
        }
        for interval in intervals {
            if let Some(live) = self.runs.get_mut(&interval.run_key) {
                live.run.lifetime.add(interval);
                live.add_to_window(interval);
                if interval.has_readings() || interval.cpu_baseline_nanos.is_some() {
                    live.heard_ms = Some(change.progress.heard_ms.min(interval.end_ms + change.skew_ms));
                }
            }
        }
        for row in detail_rows::read(&change.details).unwrap_or_default() {
            self.note_details(&row, true);
        }
        for whole in &change.runs {
            if let Some(live) = self.runs.get_mut(&run_key(&whole.record.container_id)) {
                live.counter_delta +=
                    CounterDelta::of_late_oom_kill(&live.run.record, &whole.record).unwrap_or_default();
                live.run = run_of(whole);
                live.note_description();
            }
        }
        self.committed_until_ms = self.window_end_ms();
    }
}
