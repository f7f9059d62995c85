//! Joins the agent's replies to the runs.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use sidelight_mesos::agent::{Container, Executor, ExecutorKind, Framework, Listing, State, Statistics};
use sidelight_mesos::http::{Error, Problem};
use sidelight_mesos::layout::Sandbox;
use sidelight_mesos::resources::Resources;
use sidelight_mesos::task::Task;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunKind, RunRecord, Sample};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::SampleSource;

use super::allocation::with_limits;
use super::counter::{Reading, Scale};
use super::host::RECOVERY_TIMEOUT;
use super::{Run, Tracker};
use crate::agent_poll::Poll;

/// The start of a synthetic id, which an agent or a container gets when its own is unknown.
const SYNTHETIC_PREFIX: &str = "unidentified-";

/// How long before a listing a run can have started without being in it.
const LISTING_SLACK_MS: i64 = 2000;

/// The key of each live top-level run, by its framework's and executor's ids.
type ByExecutor = HashMap<(String, String), u64>;

impl Tracker {
    pub(super) fn apply_poll(&mut self, poll: Poll) {
        let Poll { began, began_ms, settings, containers, listing, state, v1_refusal, withheld } = poll;
        let before = (self.host.info.started_at_ms, self.host.info.agent_id.clone());
        let knew_all = self.host.has_state() || self.host.listing_at_ms.is_some();
        let runs_before: HashSet<_> = self.runs.keys().copied().collect();
        let executors_before = self.live_executors();
        (self.host.polled, self.host.v1_refusal, self.host.withheld) = (true, v1_refusal, withheld);
        self.host.has_acls = settings.as_ref().is_none_or(|settings| settings.flags.filters_replies);
        if let Some(settings) = settings {
            self.host.learn_settings(settings);
        }
        let state = self.note_state(state, began_ms);
        // Containers may not be asked for again for long, so an agent that is back must clear their error.
        let is_transient = |error: &mut Error| {
            matches!(error.problem(), Problem::Unreachable(_) | Problem::Unavailable | Problem::Status(404))
        };
        self.host.containers_error.take_if(|error| state.is_some() && is_transient(error));
        let containers = containers.and_then(|containers| self.note_containers(containers, listing));
        self.update_paths();
        self.update_docker_search();

        let mut listed = HashSet::new();
        for (framework, executor) in state.iter().flat_map(State::executors) {
            self.apply_executor(framework, executor, &mut listed);
        }
        self.replace_anonymous_runs();
        if let Some(containers) = &containers {
            let mut joined = self.join(containers, &executors_before, began_ms);
            self.replace_anonymous_runs();
            joined.retain(|(key, _)| self.runs.contains_key(key));
            for (key, statistics) in joined {
                listed.insert(key);
                if knew_all && !runs_before.contains(&key) {
                    self.note_new_in_listing(key, statistics);
                }
                self.apply_statistics(key, statistics);
            }
            self.note_clock(containers, began_ms);
            if !self.host.is_recovering() {
                self.host.listing_at_ms = Some(began_ms);
            }
        }

        let has_restarted = state.is_some()
            && before.0.is_some()
            && before != (self.host.info.started_at_ms, self.host.info.agent_id.clone());
        let lists_nested = containers.is_some() && listing == Listing::GetContainers;
        if state.is_some() || (containers.is_some() && !self.host.is_recovering()) {
            self.note_absences(&listed, began, has_restarted, lists_nested);
        }
    }

    fn note_state(&mut self, state: Result<State, Error>, began_ms: i64) -> Option<State> {
        let error = state.as_ref().err().cloned();
        self.host.state_failing_since.take_if(|_| error != self.host.state_error);
        self.host.state_error = error;
        let Ok(state) = state else {
            self.host.state_failing_since.get_or_insert_with(Instant::now);
            return None;
        };
        (self.host.state_at_ms, self.host.state_failing_since) = (Some(began_ms), None);
        self.host.learn_state(&state);
        Some(state)
    }

    fn note_containers(
        &mut self,
        containers: Result<Vec<Container>, Error>,
        listing: Listing,
    ) -> Option<Vec<Container>> {
        (self.host.has_containers, self.host.containers_error) =
            (containers.is_ok(), containers.as_ref().err().cloned());
        let containers = containers.ok()?;
        self.host.listing = Some(listing);
        Some(containers)
    }

    fn may_synthesize_ids(&self) -> bool {
        let is_lasting = |since: Instant| !self.host.is_recovering() || since.elapsed() > RECOVERY_TIMEOUT;
        self.host.state_failing_since.is_some_and(is_lasting)
    }

    fn note_clock(&mut self, containers: &[Container], began_ms: i64) {
        let statistics = || containers.iter().map(|container| &container.statistics);
        self.host.lacks_timestamps =
            statistics().any(|statistics| statistics.time_ms.is_none() && statistics.cpu_nanos.is_some());
        let newest = statistics().filter_map(|statistics| statistics.time_ms).max();
        if let Some(newest) = newest {
            self.host.clock_skew_ms = newest - newest.clamp(began_ms, now_ms().max(began_ms));
        }
        self.host.statistics_at_ms = newest.or(Some(began_ms + self.host.clock_skew_ms));
    }

    fn live_executors(&self) -> ByExecutor {
        let mut live: Vec<_> = self.runs.values().filter(|run| run.is_live() && !run.is_nested()).collect();
        live.sort_by_key(|run| (!run.anonymous, run.record.started_at_ms));
        live.into_iter()
            .map(|run| ((run.record.framework_id.clone(), run.record.executor_id.clone()), run.key))
            .collect()
    }

    /// Ends each run with a synthetic id whose real one has become known. The CPU time that it was charged is
    /// not charged again to the run that replaces it.
    fn replace_anonymous_runs(&mut self) {
        for key in self.keys_where(|run| run.anonymous && run.is_live()) {
            let Run { record, counter, last_sample_ms, .. } = &self.runs[&key];
            let executor = (record.framework_id.clone(), record.executor_id.clone());
            let (counter, last_sample_ms) = (counter.for_successor(), *last_sample_ms);
            let real = self.live_executors().get(&executor).and_then(|real| self.runs.get_mut(real));
            let Some(real) = real.filter(|real| !real.anonymous) else { continue };
            let is_later_launch = real.record.kind() == RunKind::Command
                && real.record.tasks.iter().any(|task| Some(task.started_at_ms) > last_sample_ms);
            if !is_later_launch && real.counter.total().is_none() {
                (real.counter, real.baseline_ms) = (counter, None);
            }
            self.note_completed(key);
        }
    }

    /// Tracks a top-level run that the agent has listed.
    fn track_listed(&mut self, framework_id: &str, executor_id: &str, container_id: &str) -> Option<u64> {
        let is_new = !self.runs.contains_key(&run_key(container_id));
        // The store takes no run without its agent. It is listed again once that is known.
        let agent_id = Some(self.host.info.agent_id.clone()).filter(|id| !id.is_empty() || !is_new)?;
        let sandbox = Sandbox::new(&agent_id, framework_id, executor_id, container_id);
        let key = match sandbox.filter(|_| !agent_id.starts_with(SYNTHETIC_PREFIX)) {
            Some(sandbox) => self.track(sandbox),
            None => self.track_without_sandbox(framework_id, executor_id, container_id),
        }?;
        if is_new && self.unmatched_dirs.contains(container_id) {
            self.inspect_runtime(&[container_id.to_owned()]);
        }
        Some(key)
    }

    fn track_without_sandbox(&mut self, framework: &str, executor: &str, container: &str) -> Option<u64> {
        let ids = [&self.host.info.agent_id, framework, executor, container];
        let [agent_id, framework_id, executor_id, container_id] = ids.map(str::to_owned);
        let record = RunRecord { container_id, agent_id, framework_id, executor_id, ..RunRecord::default() };
        self.track_record(Vec::new(), record, None)
    }

    fn apply_executor(&mut self, framework: &Framework, executor: &Executor, listed: &mut HashSet<u64>) {
        let key = run_key(&executor.container_id);
        listed.insert(key);
        if self.track_listed(&framework.id, &executor.id, &executor.container_id).is_none() {
            return;
        }
        let Some(run) = self.runs.get_mut(&key) else { return };
        run.listed = true;
        run.docker |= !run.has_runtime_dir && executor.tasks.iter().any(|task| task.docker);
        run.set(|record| &mut record.role, &executor.role);
        run.set(|record| &mut record.executor_name, &executor.name);
        run.set_framework(framework);
        run.set_kind(executor.kind);

        let rules =
            if executor.kind == ExecutorKind::Command { self.host.rules() } else { self.host.rules_for(run) };
        let mut allocation = rules.executor(executor);
        if let Some(known) = run.record.allocation.filter(|_| rules.flags.is_none())
            && (known.cpus, known.memory_bytes) == (allocation.cpus, allocation.memory_bytes)
        {
            let (cpus, memory_bytes) = (known.cpu_limit, known.memory_limit_bytes);
            allocation = with_limits(allocation, Resources { cpus, memory_bytes, ..Resources::default() });
        }
        // Its last tasks are a better guide to what an ended run held than none, but no change.
        if !(executor.completed && run.allocation_is_full) {
            let has_tasks = executor.kind == ExecutorKind::Command
                || executor.completed
                || executor.tasks.iter().any(|task| !task.has_ended());
            run.allocate(allocation, has_tasks && !executor.tasks.is_empty());
        }
        listed.extend(self.merge_tasks(key, &executor.tasks, executor.completed));
        if executor.completed {
            self.note_completed(key);
        } else {
            // A Docker task is still listed as running for a while after its container has gone.
            self.runs.entry(key).and_modify(|run| run.was_seen_live |= !run.docker || run.is_launching());
            self.attach(key);
        }
    }

    /// Gives each task to its nested run, or else to the top-level one. Returns the nested runs' keys.
    pub(super) fn merge_tasks(&mut self, key: u64, tasks: &[Task], completed: bool) -> Vec<u64> {
        let Some(top) = self.runs.get(&key) else { return Vec::new() };
        let (id, is_group, is_listed) =
            (top.record.container_id.clone(), top.record.kind() == RunKind::TaskGroup, top.listed);
        let framework = self.host.frameworks.get(&top.record.framework_id).cloned();
        // An executor can run one task id again, and the later task is the one to keep.
        let newest: HashMap<_, _> = tasks.iter().enumerate().map(|(index, task)| (&task.id, index)).collect();
        let mut nested_keys = Vec::new();
        for (index, task) in tasks.iter().enumerate() {
            let Some(container) =
                task.container().filter(|container| container.ancestors.first() == Some(&id))
            else {
                // A task group's task that never got a container has no other run to be on.
                if newest[&task.id] == index && (!is_group || completed) {
                    self.runs.entry(key).and_modify(|run| run.merge_task(task));
                }
                continue;
            };
            nested_keys.push(run_key(&container.value));
            let nested = self.track_nested(&container.ancestors, &container.value);
            let Some(run) = nested.and_then(|key| self.runs.get_mut(&key)) else { continue };
            run.listed |= is_listed;
            run.merge_task(task);
            framework.iter().for_each(|framework| run.set_framework(framework));
            if is_listed || run.record.allocation.is_none() {
                run.allocate(self.host.rules().nested(task), true);
            }
            let nested = run.key;
            if task.has_ended() { self.note_completed(nested) } else { self.attach(nested) }
        }
        nested_keys
    }

    /// The run that each container's statistics belong to. Parents come before nested runs.
    fn join<'a>(
        &mut self,
        containers: &'a [Container],
        before: &ByExecutor,
        began_ms: i64,
    ) -> Vec<(u64, &'a Statistics)> {
        if self.host.info.agent_id.is_empty() && self.may_synthesize_ids() {
            let id = format!("{SYNTHETIC_PREFIX}{}", self.state_id.split('-').next().unwrap_or_default());
            self.host.learn_agent_id(&id);
        }
        let live = self.live_executors();
        let is_nested =
            |container: &&Container| container.id.as_ref().is_some_and(|id| !id.ancestors.is_empty());
        let (nested, top_level): (Vec<_>, Vec<_>) = containers.iter().partition(is_nested);
        let mut joined = Vec::new();
        for container in top_level.into_iter().chain(nested) {
            let executor = (container.framework_id.clone(), container.executor_id.clone());
            let key = match &container.id {
                // Others, such as debugging sessions, are known only by their runtime directory.
                Some(id) if !id.ancestors.is_empty() && self.host.has_state() => Some(run_key(&id.value)),
                Some(id) if !id.ancestors.is_empty() => self.track_nested(&id.ancestors, &id.value),
                Some(_) if container.executor_id.is_empty() => None,
                Some(id) => self.track_listed(&container.framework_id, &container.executor_id, &id.value),
                None => {
                    self.join_by_executor(container, live.get(&executor), before.get(&executor), began_ms)
                }
            };
            if let Some(run) = key.and_then(|key| self.runs.get_mut(&key)).filter(|run| !run.is_nested()) {
                describe_from_listing(run, container);
            }
            joined.extend(key.map(|key| (key, &container.statistics)));
        }
        joined
    }

    /// Finds the run of an entry of `/monitor/statistics`, which has no container ids.
    fn join_by_executor(
        &mut self,
        container: &Container,
        live: Option<&u64>,
        before: Option<&u64>,
        began_ms: i64,
    ) -> Option<u64> {
        let statistics = &container.statistics;
        let time_ms = statistics.time_ms.unwrap_or(began_ms);
        if let Some(run) = live.and_then(|key| self.runs.get(key)) {
            if !run.anonymous {
                // The executor was launched anew during this poll, so the figures could be either run's.
                return before.is_none_or(|before| *before == run.key).then_some(run.key);
            }
            let can_fall = self.host.flags.as_ref().is_some_and(|flags| !flags.has_cgroup_isolator("cpu"));
            let has_restarted = |nanos| run.counter.has_restarted(nanos, time_ms);
            if can_fall || !statistics.cpu_nanos.is_some_and(has_restarted) {
                return Some(run.key);
            }
            self.note_completed(run.key);
        }
        if !self.may_synthesize_ids() {
            return None;
        }
        let Container { framework_id, executor_id, .. } = container;
        let origin = format!("{:?}", (&self.host.info.agent_id, framework_id, executor_id, time_ms));
        let container_id = format!("{SYNTHETIC_PREFIX}{:016x}", run_key(&origin));
        let key = self.track_without_sandbox(framework_id, executor_id, &container_id)?;
        self.runs.entry(key).and_modify(|run| run.anonymous = true);
        Some(key)
    }

    /// A run that the last listing lacked has begun since, unless it shows that it was only left out.
    fn note_new_in_listing(&mut self, key: u64, statistics: &Statistics) {
        let (Some(run), Some(since_ms)) = (self.runs.get_mut(&key), self.host.statistics_at_ms) else {
            return;
        };
        let age_ms = statistics.time_ms.unwrap_or_else(now_ms) - since_ms;
        let most_nanos = age_ms.max(0) as f64 * 1e6 * self.host.max_cores();
        let is_older = run.record.started_at_ms < since_ms - LISTING_SLACK_MS
            || statistics.cpu_nanos.is_some_and(|nanos| nanos as f64 > most_nanos);
        if !is_older {
            run.began_after(since_ms);
        }
    }

    fn apply_statistics(&mut self, key: u64, statistics: &Statistics) {
        self.attach(key);
        let Some(run) = self.runs.get_mut(&key).filter(|run| run.is_live()) else { return };
        run.listed = true;
        let is_command = run.record.kind() == RunKind::Command;
        let rules = self.host.rules_for(run);
        if let Some(stated) = rules.statistics(statistics, is_command, run.docker) {
            match run.record.allocation {
                Some(known) if run.allocation_is_full && (is_command || self.host.has_state()) => {
                    if rules.flags.is_none() && !run.is_nested() {
                        run.allocate(with_limits(known, statistics.limits), true);
                    }
                }
                _ => run.allocate(stated, !self.host.has_state()),
            }
        }

        let Statistics { disk_bytes, network_rx_bytes, network_tx_bytes, .. } = *statistics;
        run.agent_figures = Sample { disk_bytes, network_rx_bytes, network_tx_bytes, ..Sample::default() };
        let time_ms = statistics.time_ms.unwrap_or_else(now_ms);
        let is_newer = match run.last_sample_ms {
            Some(last) if run.record.source() != SampleSource::AgentApi => time_ms > last,
            last => last != Some(time_ms),
        };
        if run.is_read_from_kernel() || !is_newer {
            return;
        }
        let has_cgroup = match &self.host.flags {
            Some(flags) => flags.has_cgroup_isolator("cpu"),
            None => statistics.total_bytes.or(statistics.cache_bytes).is_some(),
        };
        let reading = Reading {
            nanos: 0,
            scale: if has_cgroup || run.docker { Scale::AgentCgroup } else { Scale::LiveProcesses },
            time_ms,
            max_cores: self.host.max_cores().max(2.0 * statistics.request.cpus.unwrap_or(0.0)),
        };
        let counter = run.counter;
        run.reject(statistics.impossible_figures);
        run.add_sample(sample(statistics), reading, SampleSource::AgentApi, self.host.max_memory_bytes());
        self.must_save |= run.counter.has_shifted_since(&counter);
    }
}

/// Without the agent's state, a command executor's name and id still tell its task.
fn describe_from_listing(run: &mut Run, container: &Container) {
    run.set(|record| &mut record.executor_name, &container.executor_name);
    if run.record.kind() == RunKind::Unspecified
        && let Some(kind) = ExecutorKind::from_name(&container.executor_name)
    {
        run.set_kind(kind);
        run.merge_task(&Task { id: container.executor_id.clone(), ..Task::default() });
    }
}

fn sample(statistics: &Statistics) -> Sample {
    Sample {
        cpu_nanos: statistics.cpu_nanos,
        rss_bytes: statistics.rss_bytes,
        cache_bytes: statistics.cache_bytes,
        total_bytes: statistics.total_bytes,
        cpu_periods: statistics.cpu_periods,
        cpu_throttled_periods: statistics.cpu_throttled_periods,
        disk_bytes: statistics.disk_bytes,
        io_read_bytes: statistics.io_read_bytes,
        io_write_bytes: statistics.io_write_bytes,
        network_rx_bytes: statistics.network_rx_bytes,
        network_tx_bytes: statistics.network_tx_bytes,
        ..Sample::default()
    }
}
