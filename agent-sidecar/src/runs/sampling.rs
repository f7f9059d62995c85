//! Finds each run in the kernel, and samples it there.

use std::collections::HashMap;
use std::time::Duration;

use sidelight_mesos::checkpoint;
use sidelight_mesos::layout::{self, nest};
use sidelight_proto::ingest::v1::{DetailSample, Sample};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::SampleSource;

use super::counter::{Reading, Scale};
use super::details::Source;
use super::{Run, Tracker};
use crate::kernel::{Cgroup, ExitTarget, LastSample, MemoryRecord, Network, Probe};

/// A live run's peak memory is read in one round of this many.
const PEAK_ROUNDS: u64 = 30;

/// Its limits, which an operator or the agent can change, are read in one round of this many.
const LIMIT_ROUNDS: u64 = 10;

/// A run that has not been found in the kernel is looked for in every round for this long, and then
/// in one round of `SEARCH_ROUNDS`.
const EAGER_SEARCH_PERIOD: Duration = Duration::from_secs(10);
const SEARCH_ROUNDS: u64 = 10;

impl Tracker {
    /// Looks for a run's cgroup and first process, and has its end watched once they are final.
    pub(super) fn attach(&mut self, key: u64) {
        let needs_attach =
            self.runs.get(&key).is_some_and(|run| run.is_live() && !run.watched && !run.anonymous);
        if !needs_attach || self.attach_docker(key) {
            return;
        }
        let Some(run) = self.runs.get(&key).filter(|run| !run.docker) else { return };
        let runtime_root = self.paths.runtime_dir.as_ref().filter(|_| run.has_runtime_dir);
        let runtime_dir = runtime_root.map(|root| nest(root, &run.chain));
        let path = layout::cgroup(&self.paths.cgroup_parent, &run.chain);
        let is_safe = run.chain.iter().all(|id| layout::is_file_name(id));
        let mut cgroup = is_safe.then(|| self.cgroups.find(&path)).flatten();

        if let Some(parent) = run.parent_key() {
            cgroup = cgroup.filter(|cgroup| cgroup.has_controllers());
            // Without a cgroup of its own it is measured only if its parent's figures lack it.
            let parent_source = self.runs.get(&parent).and_then(|parent| parent.probe.cpu_source());
            if cgroup.is_none() && parent_source != Some(SampleSource::ProcessTree) {
                return;
            }
        }
        let pid_file = runtime_dir.as_deref().and_then(checkpoint::helper_pid);
        let helper = pid_file.and_then(|(pid, written)| {
            self.proc.confirm(pid, written, &run.record.container_id, &mut self.reader)
        });
        // Until the pid is written, more cgroups may be made.
        let is_launched = pid_file.is_some() || runtime_dir.is_none();
        let process =
            helper.or_else(|| self.proc.first_in(cgroup.as_ref().filter(|_| is_launched)?, &mut self.reader));
        let is_final = process.is_some() || (cgroup.is_some() && pid_file.is_some());
        // A nested container is in its parent's network.
        let network = process
            .filter(|_| !run.is_nested())
            .and_then(|process| Network::of(&process, &self.proc, &mut self.reader))
            .filter(|network| !self.drop_if_shared(key, network));

        let Some(run) = self.runs.get_mut(&key) else { return };
        run.pid_unconfirmed = pid_file.is_some() && process.is_none();
        run.set_probe(Probe { cgroup, process, network }, &mut self.reader);
        if is_final && let Some(exits) = &self.exits {
            exits.watch(ExitTarget { key, probe: run.probe.clone(), runtime_dir, is_docker: false });
            run.watched = true;
        }
    }

    /// Gives a live run its Docker container, and returns whether that has been found.
    fn attach_docker(&mut self, key: u64) -> bool {
        let Some(run) = self.runs.get_mut(&key).filter(|run| !run.has_runtime_dir) else { return false };
        let Some(container) = self.docker.unclaimed.remove(&key) else { return false };
        container.appeared_at_ms.into_iter().for_each(|time_ms| run.idled_until(time_ms));
        (run.docker, run.watched) = (true, self.exits.is_some());
        run.set_probe(container.probe.clone(), &mut self.reader);
        self.exits.iter().for_each(|exits| exits.watch(container.target()));
        true
    }

    /// Returns whether a network is known to hold several runs, as the agent's own can, and takes it from the
    /// others.
    fn drop_if_shared(&mut self, key: u64, network: &Network) -> bool {
        let mut others = self.runs.values_mut().filter(|run| run.key != key);

        let is_same = |own: &mut Network| own.is_same_as(network);
        if let Some(shared) = others.find_map(|run| run.probe.network.take_if(is_same)) {
            self.shared_network = Some(shared);
        }
        self.shared_network.as_ref().is_some_and(|shared| shared.is_same_as(network))
    }

    /// Looks again for the runs that have not been found. With `only_new`, just for young ones.
    pub(super) fn attach_remaining(&mut self, only_new: bool) {
        let needs_attach =
            |run: &Run| run.is_live() && !run.watched && (!only_new || run.age() < EAGER_SEARCH_PERIOD);
        if !only_new {
            self.docker.forget_removed();
        }
        for key in self.keys_where(needs_attach) {
            self.attach(key);
        }
    }

    /// Takes one round of samples.
    pub(super) fn sample(&mut self) {
        self.attach_remaining(!self.rounds.is_multiple_of(SEARCH_ROUNDS));
        self.rounds += 1;
        self.share_descriptors();
        self.reader.forget_processes();
        self.round.begin(&self.proc, &mut self.reader, now_ms());
        let is_measurable =
            |run: &Run| run.is_live() && (run.probe.cgroup.is_some() || run.probe.process.is_some());
        let mut nested_rss = HashMap::new();
        for key in self.keys_where(|run| is_measurable(run) && run.is_nested()) {
            self.sample_run(key, 0);
            if let Some(run) = self.runs.get(&key).filter(|run| run.probe.cgroup.is_none()) {
                *nested_rss.entry(run.parent_key()).or_default() += run.last_rss_bytes.unwrap_or(0);
            }
        }
        let mut top_level = self.keys_where(|run| is_measurable(run) && !run.is_nested());
        // A round looks at only so many threads, so each begins with another run.
        let first = fastrand::usize(..=top_level.len());
        top_level.rotate_left(first);
        for key in top_level {
            self.sample_run(key, nested_rss.get(&Some(key)).copied().unwrap_or(0));
        }
    }

    fn sample_run(&mut self, key: u64, nested_rss: u64) {
        let Some(run) = self.runs.get_mut(&key) else { return };
        let mut sample = run.probe.read(&self.proc, &mut self.reader, &mut run.fd_cache);
        run.unreadable = sample.cpu_nanos.is_none();
        if run.unreadable {
            // With no process to watch, this is how such a run is seen to end.
            let is_gone = || run.probe.cgroup.as_ref().is_some_and(Cgroup::is_gone);
            if run.probe.process.is_none() && run.watched && is_gone() {
                self.note_exit(key, None, None);
            }
            return;
        }
        sample.rss_bytes = sample.rss_bytes.map(|own| own.saturating_add(nested_rss));
        sample.disk_bytes = run.agent_figures.disk_bytes;
        if run.probe.network.is_none() {
            sample.network_rx_bytes = run.agent_figures.network_rx_bytes;
            sample.network_tx_bytes = run.agent_figures.network_tx_bytes;
        }
        let round = self.rounds.wrapping_add(key);
        if run.baseline_ms.is_some() {
            run.details.begin(&run.probe, &self.round);
        }
        let source = Source {
            probe: &run.probe,
            proc: &self.proc,
            reader: &mut self.reader,
            fd_cache: &mut run.fd_cache,
        };
        let details = run.details.read(&sample, source, &mut self.round);
        self.round.samples.extend(details.map(|details| DetailSample { run_key: key, ..details }));
        run.details.peak.bytes.take_if(|bytes| *bytes > self.host.max_memory_bytes());
        run.publish_peak(round.is_multiple_of(PEAK_ROUNDS));
        if round.is_multiple_of(LIMIT_ROUNDS) {
            run.read_limits(&mut self.reader);
        }
        if round.is_multiple_of(PEAK_ROUNDS)
            && let Some(cgroup) = &run.probe.cgroup
        {
            let memory = cgroup.memory_record(&mut self.reader);
            note_memory(run, memory, self.host.max_memory_bytes());
        }
        self.add_kernel_sample(key, sample, now_ms());
    }

    pub(super) fn apply_last_sample(&mut self, mut last: LastSample) {
        let Some(run) = self.runs.get_mut(&last.key).filter(|run| run.watched) else { return };
        run.watched = false;
        run.has_oom_count = last.memory.oom_killed.is_some();
        note_memory(run, last.memory, self.host.max_memory_bytes());
        run.details.peak.finish(run.record.peak_total_bytes);
        // The cgroup went too soon, and the watch's newest reading is older than our own.
        if !last.exact && last.counters.cpu_nanos.is_some_and(|nanos| run.counter.has_passed(nanos)) {
            last.counters = Sample::default();
        }
        let rejected = run.record.rejected_readings;
        let time_ms = last.exited_at_ms.max(run.last_sample_ms.map_or(0, |last| last + 1));
        self.add_kernel_sample(last.key, last.counters, time_ms);

        let Some(run) = self.runs.get_mut(&last.key) else { return };
        let is_sound = last.exact && run.record.rejected_readings == rejected;
        let exact = is_sound && last.counters.cpu_nanos.is_some_and(|nanos| run.counter.finalize(nanos));
        if let Some((_, sample)) = run.samples.last_mut().filter(|_| exact) {
            sample.cpu_nanos = run.counter.total();
        }
        run.end(Some(last.exited_at_ms), last.exit_code).exact = exact;
        self.wants_state = true;
    }

    fn add_kernel_sample(&mut self, key: u64, sample: Sample, time_ms: i64) {
        let Some(run) = self.runs.get_mut(&key) else { return };
        let Some(source) = run.probe.cpu_source() else { return };
        let is_tree = source == SampleSource::ProcessTree;
        let scale = if is_tree { Scale::Tree } else { Scale::Cgroup };
        let reading = Reading { nanos: 0, scale, time_ms, max_cores: self.host.max_cores() };
        let before = run.counter;
        let rise = run.add_sample(sample, reading, source, self.host.max_memory_bytes());
        self.must_save |= run.counter.has_shifted_since(&before);
        // A nested container's processes descend from the agent, not from its parent's.
        if let Some(parent) = run.parent_key().filter(|_| is_tree) {
            self.runs.entry(parent).and_modify(|parent| parent.counter.add_nested(rise));
        }
    }
}

fn note_memory(run: &mut Run, memory: MemoryRecord, max_bytes: u64) {
    // A 64-bit counter that went below zero shows as an enormous peak.
    let is_impossible = memory.peak_bytes.is_some_and(|bytes| bytes > max_bytes);
    run.reject(u32::from(is_impossible));
    let before = (run.record.peak_total_bytes, run.record.oom_killed);
    run.record.peak_total_bytes = before.0.max(memory.peak_bytes.filter(|_| !is_impossible));
    run.record.oom_killed |= memory.oom_killed == Some(true);
    run.changed |= before != (run.record.peak_total_bytes, run.record.oom_killed);
}
