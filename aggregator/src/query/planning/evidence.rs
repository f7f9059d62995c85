//! What an app's runs and history say of the size that an instance needs.

use std::collections::{HashMap, HashSet};

use sidelight_mesos::resources::COMMAND_ALLOWANCE;
use sidelight_proto::ingest::v1::RunKind;
use sidelight_proto::v1::{Cause, SampleSource};

use super::rules::{CpuEvidence, MemoryEvidence, PeakKind};
use crate::model::lifetime_usage::START_UP_MS;
use crate::model::{LifetimeUsage, Result, Run, Selection, outcome, percent};
use crate::query::Queries;
use crate::query::history::AppUsage;
use crate::store::RunSearch;

/// The newest runs of an app that are looked at: of the live ones, the ended ones and those killed for memory.
pub(super) const MAX_RUNS: usize = 1_000;
/// An app has kept its size if its mean size over the lookback is this near to the present one.
const SAME_SIZE_SHARE: f64 = 0.02;
/// A run counts as short of memory if it was for this long, or for half its life.
const SHORT_MS: u64 = 30_000;

/// An app's runs in the lookback, newest first.
pub(super) struct Runs {
    /// With their freshest figures.
    pub(super) live: Vec<Run>,
    pub(super) ended: Vec<Run>,
}

impl Runs {
    pub(super) async fn load(service: &Queries, selection: Selection, since_ms: i64) -> Result<Self> {
        let search = RunSearch { selection, since_ms: Some(since_ms), ..RunSearch::default() };
        let find = async |live, causes| -> Result<Vec<Run>> {
            let found = service
                .store
                .find_runs(RunSearch { live: Some(live), causes, ..search.clone() }, None, MAX_RUNS)
                .await?;
            Ok(found.into_iter().map(|(_, run)| run).collect())
        };
        let (mut live, mut ended) = (find(true, Vec::new()).await?, find(false, Vec::new()).await?);
        if ended.len() == MAX_RUNS {
            let known: HashSet<u64> = ended.iter().map(Run::key).collect();
            ended.extend(
                find(false, vec![Cause::OutOfMemory])
                    .await?
                    .into_iter()
                    .filter(|run| !known.contains(&run.key())),
            );
        }
        // Their figures are in the cgroups of the task group's executor.
        let lender = |run: &Run| run.parent_key().filter(|_| run.lifetime.peak_rss_bytes.is_none());
        let mut parents =
            service.store.runs_by_key(live.iter().chain(&ended).filter_map(lender).collect()).await?;
        live.iter_mut().chain(&mut parents).for_each(|run| service.live.freshen(run));
        let parents: HashMap<u64, Run> = parents.into_iter().map(|run| (run.key(), run)).collect();
        for run in live.iter_mut().chain(&mut ended) {
            if let Some(parent) = lender(run).and_then(|key| parents.get(&key)) {
                take_figures(run, parent);
            }
        }
        Ok(Self { live, ended })
    }

    /// Leaves out, and returns, the frameworks that only share a name with this one: they run the app too, or are
    /// another principal's.
    pub(super) fn remove_namesakes(&mut self, framework_id: &str) -> HashSet<String> {
        let own = self.all().find(|run| run.record.framework_id == framework_id);
        let principal = own.map(|run| &run.record.principal);
        let foreign = self.ended.iter().filter(|run| principal.is_some_and(|it| *it != run.record.principal));
        let mut others: HashSet<_> =
            self.live.iter().chain(foreign).map(|run| run.record.framework_id.clone()).collect();
        others.remove(framework_id);
        for runs in [&mut self.live, &mut self.ended] {
            runs.retain(|run| !others.contains(&run.record.framework_id));
        }
        others
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Run> + Clone {
        self.live.iter().chain(&self.ended)
    }

    /// Whether some were left out.
    pub(super) fn are_cut(&self) -> bool {
        self.live.len().max(self.ended.len()) >= MAX_RUNS
    }

    /// Those that were measured and did their work.
    pub(super) fn finished(&self) -> usize {
        let has_succeeded = |run: &Run| {
            outcome::of_run(run, &run.record.tasks).is_some_and(|(it, _)| it.cause() == Cause::Succeeded)
        };
        self.ended.iter().filter(|run| run.cpu_nanos().is_some() && has_succeeded(run)).count()
    }

    /// Whether a container is anything but one instance. With none live, the newest ended one tells.
    pub(super) fn share_containers(&self) -> bool {
        let mut groups = HashSet::new();
        let of_live = self.live.iter().any(|run| {
            run.record.tasks.iter().filter(|task| task.ended_at_ms == 0).count() > 1
                || run.parent_key().is_some_and(|parent| !groups.insert(parent))
        });
        of_live || self.live.is_empty() && self.ended.first().is_some_and(|run| run.record.tasks.len() > 1)
    }

    /// The throttling of ended runs counts only if the app has kept its size.
    pub(super) fn cpu(&self, allocated: f64, used: &AppUsage) -> Option<CpuEvidence> {
        let periods = |count: fn(&LifetimeUsage) -> u64| {
            Some(self.live.iter().map(|run| count(&run.lifetime) as f64).sum())
        };
        let throttled = percent(periods(|it| it.cpu_throttled_periods), periods(|it| it.cpu_periods));
        let mean_size = used.amounts.allocated_core_seconds * 1e3 / used.amounts.present_ms as f64;
        let earlier = used
            .amounts
            .throttled_percent()
            .filter(|_| (mean_size / allocated - 1.0).abs() <= SAME_SIZE_SHARE);
        Some(CpuEvidence {
            allocated,
            p95: used.levels.cpu.quantile(0.95)?,
            start_up: self
                .all()
                .map(|run| f64::from(run.lifetime.start_up_cpu_ms) / START_UP_MS)
                .fold(0.0, f64::max),
            throttled_percent: throttled.unwrap_or(0.0).max(earlier.unwrap_or(0.0)),
        })
    }

    pub(super) fn memory(&self, allocated: f64, used: &AppUsage) -> Option<MemoryEvidence> {
        let has_firm_peak =
            self.all().any(|run| run.record.peak_working_set_bytes.is_some() && !run.record.peak_is_sampled);
        let peaks: Vec<(f64, PeakKind)> = self.all().filter_map(|run| peak(run, has_firm_peak)).collect();
        // History has the RSS of every run, also of those that are not looked at or whose last figures are not stored.
        let has_only_shares =
            self.all().all(|run| is_of_processes(run) && run.record.peak_working_set_bytes.is_some());
        let usual = if self.all().any(is_of_processes) { PeakKind::RssOfProcesses } else { PeakKind::Rss };
        let of_history = used
            .levels
            .memory
            .max()
            .filter(|_| !has_only_shares || peaks.is_empty())
            .map(|bytes| (bytes, usual));
        let highest = of_history.into_iter().chain(peaks.iter().copied()).max_by(|a, b| a.0.total_cmp(&b.0));
        let troubled = |is_troubled: fn(&Run) -> bool| {
            let sizes =
                self.all().filter(|run| is_troubled(run)).map(|run| size_allowed(run).unwrap_or(allocated));
            (sizes.clone().count(), sizes.fold(0.0, f64::max))
        };
        let (killed, short) = (troubled(|run| run.record.oom_killed), troubled(was_short_of_memory));
        let (peak, kind) = highest.or((killed.0 > 0).then_some((0.0, PeakKind::Rss)))?;
        let has_mark = self.all().any(|run| run.record.peak_total_bytes.is_some()) || has_firm_peak;
        let is_limited = self.all().any(|run| {
            !is_of_processes(run) && run.record.allocation.is_some_and(|it| it.memory_limit_bytes.is_some())
        });
        Some(MemoryEvidence {
            allocated,
            peak,
            kind,
            may_miss_spikes: !has_mark,
            is_limited,
            killed,
            short,
            peaks_of_runs: peaks.into_iter().map(|(bytes, _)| bytes).collect(),
        })
    }
}

fn take_figures(run: &mut Run, parent: &Run) {
    let (record, of_parent) = (&mut run.record, &parent.record);
    (record.peak_working_set_bytes, record.peak_is_sampled) =
        (of_parent.peak_working_set_bytes, of_parent.peak_is_sampled);
    (record.peak_total_bytes, record.source) = (of_parent.peak_total_bytes, of_parent.source);
    record.oom_killed |= of_parent.oom_killed;
    if let Some((own, _)) =
        record.allocation.as_mut().zip(of_parent.allocation.and_then(|it| it.memory_limit_bytes))
    {
        own.memory_limit_bytes = own.memory_limit_bytes.or(own.memory_bytes);
    }
    run.lifetime = parent.lifetime;
}

fn is_of_processes(run: &Run) -> bool {
    run.record.source() == SampleSource::ProcessTree && run.record.peak_total_bytes.is_none()
}

/// The worst that is known of a run. The high-water mark stands in for a spike that could have been missed, unless
/// another run of the app was seen well enough.
fn peak(run: &Run, app_has_firm_peak: bool) -> Option<(f64, PeakKind)> {
    let (record, rss) = (&run.record, run.lifetime.peak_rss_bytes);
    let (bytes, kind) = match (record.peak_working_set_bytes, record.peak_total_bytes) {
        (Some(bytes), None) => (bytes, PeakKind::WorkingSet),
        (Some(bytes), _) if app_has_firm_peak => (bytes, PeakKind::WorkingSet),
        (bytes, Some(mark)) => (bytes.max(rss).unwrap_or(0).max(mark), PeakKind::HighWaterMark),
        (None, None) => (rss?, if is_of_processes(run) { PeakKind::RssOfProcesses } else { PeakKind::Rss }),
    };
    Some((bytes as f64, kind))
}

fn was_short_of_memory(run: &Run) -> bool {
    let life_ms = (run.lifetime.until_ms - run.record.started_at_ms).max(0) as u64;
    run.lifetime.short_of_memory_ms.is_some_and(|ms| ms > 0 && ms >= SHORT_MS.min(life_ms / 2))
}

/// The size that would give a task the limit that this run had. Mesos adds its executor's allowance to either.
fn size_allowed(run: &Run) -> Option<f64> {
    let allocation = run.record.allocation?;
    let allowance = COMMAND_ALLOWANCE.memory_bytes.filter(|_| run.record.kind() == RunKind::Command);
    let of_limit = allocation.memory_limit_bytes.map(|limit| limit - allowance.unwrap_or(0.0));
    of_limit.into_iter().chain(allocation.memory_bytes).reduce(f64::max)
}
