//! `Advise`: gathers the evidence on each app and on the cluster, or says why there is too little.

use std::collections::HashSet;
use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{
    AdviseRequest, AdviseResponse, AgentAdvice, Capacity, Declined, InstanceAdvice, SizeAdvice, UsageRow,
};

use super::forecast::quantile;
use super::past_usage::{PastUsage, Resource};
use super::rules::{self, CpuEvidence, Demand, MemoryEvidence, Need};
use super::{DAY_SECONDS, compute, horizon_seconds, is_covered};
use crate::model::display;
use crate::model::{
    CallError, Caller, DEFAULT_WINDOW_MS, Dimension, Grouping, LifetimeUsage, Run, Selection, bounded,
    percent,
};
use crate::query::history::{self, App, AppUsage};
use crate::query::{Queries, cluster, usage};
use crate::store::RunSearch;

/// Apps that one answer covers: those that are allocated most CPU.
const MAX_APPS: usize = 200;
/// The newest runs of an app that are looked at, of the live and of the ended ones each.
const MAX_RUNS: usize = 1_000;
/// Advice needs this much history, or half of a shorter lookback.
const MIN_HISTORY_SECONDS: f64 = 3_600.0;

/// With less of an app's time measured, its percentiles and peak say too little.
const MIN_MEASURED_SHARE: f64 = 0.5;
/// An app has kept its size if its mean size over the lookback is this near to the present one.
const SAME_SIZE_SHARE: f64 = 0.02;

/// Advice, or the reason for giving none.
type Verdict<T> = Result<T, String>;

struct Adviser<'a> {
    service: &'a Arc<Queries>,
    target_percent: f64,
    lookback_seconds: f64,
    horizon_seconds: f64,
}

pub(crate) async fn advise(
    service: &Arc<Queries>,
    caller: &Caller,
    request: AdviseRequest,
) -> Result<AdviseResponse, CallError> {
    let (target, lookback) = (request.target_utilization_percent, request.lookback_seconds);
    let adviser = Adviser {
        service,
        target_percent: bounded("target_utilization_percent", target.unwrap_or(70.0), 1.0, 100.0)?,
        lookback_seconds: bounded(
            "lookback_seconds",
            lookback.unwrap_or(7.0 * DAY_SECONDS),
            10.0,
            90.0 * DAY_SECONDS,
        )?,
        horizon_seconds: horizon_seconds(request.horizon_seconds)?,
    };
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    let _permit = service.limits.planning.acquire(caller).await?;
    let by_app = Grouping { dimensions: vec![Dimension::Framework, Dimension::App] };
    let now = usage::current(service, selection.clone(), by_app, DEFAULT_WINDOW_MS).await?;
    let mut answer = AdviseResponse { coverage: Some(now.coverage), ..AdviseResponse::default() };
    let in_general = |reason| Declined { reason, ..Declined::default() };
    let (reporting, expected) = (now.coverage.agents_reporting, now.coverage.agents_expected);
    if !is_covered(reporting, expected) {
        answer.declined.push(in_general(format!(
            "Coverage is too poor: {reporting} of {expected} agents are reporting, and advice needs 9 in 10. \
             `sidelight doctor` says what is wrong."
        )));
        return Ok(answer);
    }

    let is_running_app =
        |row: &UsageRow| row.containers > 0 && row.key.as_ref().is_some_and(|key| !key.app.is_empty());
    let mut apps: Vec<UsageRow> = now.rows.into_iter().map(|(_, row)| row).filter(is_running_app).collect();
    let allocated = |row: &UsageRow| row.cpu.and_then(|cpu| cpu.allocated).unwrap_or(0.0);
    apps.sort_by(|a, b| allocated(b).total_cmp(&allocated(a)).then_with(|| a.name.cmp(&b.name)));
    let key = |row: &UsageRow| row.key.clone().map(|key| (key.framework_id, key.app));
    let chosen: Vec<App> = apps.iter().take(MAX_APPS).filter_map(key).collect();
    let of_chosen = if chosen.is_empty() { selection.clone() } else { history::of_apps(&selection, &chosen) };
    let until_ms = history::apps_summed_until_ms(service).await?;
    let all_used = history::apps(service, of_chosen, adviser.since_ms()).await?;
    let pasts = PastUsage::of_apps(
        service,
        &selection,
        &chosen,
        until_ms,
        adviser.lookback_seconds,
        adviser.horizon_seconds,
    )
    .await?;
    for ((row, name), past) in apps.iter().zip(chosen).zip(pasts) {
        let of_app = history::of_apps(&selection, std::slice::from_ref(&name));
        let (framework_id, app) = name;
        let used = all_used.iter().find(|used| used.framework_id == framework_id && used.app == app);
        match adviser.app(row, used, &past, of_app).await? {
            Ok((size, instances)) => {
                answer.sizes.push(size);
                answer.instances.push(instances);
            }
            Err(reason) => answer.declined.push(Declined { framework_id, app, reason }),
        }
    }
    if apps.len() > MAX_APPS {
        answer.declined.push(in_general(format!(
            "Only the {MAX_APPS} largest of {} apps were looked at. Select the others by framework or app.",
            apps.len()
        )));
    }
    if selection.value_count() == 0 && selection.token_scope.is_none() {
        match adviser.agents().await? {
            Ok(agents) => answer.agents = Some(agents),
            Err(reason) => answer.declined.push(in_general(reason)),
        }
    }
    Ok(answer)
}

impl Adviser<'_> {
    async fn app(
        &self,
        row: &UsageRow,
        used: Option<&AppUsage>,
        past: &PastUsage,
        selection: Selection,
    ) -> Result<Verdict<(SizeAdvice, InstanceAdvice)>, CallError> {
        let (instances, cpu) = (row.containers, row.cpu.unwrap_or_default());
        if !is_covered(row.containers_measured, instances) {
            return Ok(Err(format!(
                "Only {} of its {instances} instances are measured.",
                row.containers_measured
            )));
        }
        let span_seconds = used.map_or(0.0, |used| used.span_seconds.min(used.measured_seconds));
        let Some(used) = used.filter(|_| span_seconds >= self.history_needed()) else {
            return Ok(Err(self.too_short(span_seconds)));
        };
        if used.measured_seconds < MIN_MEASURED_SHARE * used.instance_seconds {
            return Ok(Err(format!(
                "Only {:.0}% of its instances' time in the lookback is measured. Give a shorter lookback.",
                100.0 * used.measured_seconds / used.instance_seconds
            )));
        }
        let live = self.runs(&selection, true).await?;
        if row.shared || share_containers(&live) {
            return Ok(Err("Its tasks share containers, and Mesos measures containers, not tasks.".into()));
        }
        let each = |total: Option<f64>| {
            Some((total? / f64::from(instances) * 1e3).round() / 1e3).filter(|size| *size > 0.0)
        };
        let Some(cores_each) = each(cpu.allocated) else {
            return Ok(Err("It has no known CPU allocation.".into()));
        };

        let span = display::duration(span_seconds.floor());
        let demand = self.demand(past, Resource::Cpu, cpu.used).await?;
        let (recommended, reason) = rules::instances(instances, cores_each, &demand, self.target_percent);
        let key = row.key.clone().unwrap_or_default();
        let runs = [self.runs(&selection, false).await?, live.clone()].concat();
        let bytes_each = each(row.memory.and_then(|memory| memory.allocated));
        let size = SizeAdvice {
            framework_id: key.framework_id.clone(),
            framework_name: row.framework_name.clone(),
            app: key.app.clone(),
            instances,
            cpu: cpu_evidence(cores_each, used, &live).map(|found| rules::cpu(found, instances, &span)),
            memory: (bytes_each.and_then(|bytes| memory_evidence(bytes, used, &runs)))
                .map(|found| rules::memory(found, instances, &span)),
        };
        let (framework_id, framework_name, app) = (key.framework_id, row.framework_name.clone(), key.app);
        Ok(Ok((
            size,
            InstanceAdvice { framework_id, framework_name, app, current: instances, recommended, reason },
        )))
    }

    async fn agents(&self) -> Result<Verdict<AgentAdvice>, CallError> {
        let cluster = cluster::whole(self.service).await?;
        if cluster.master.as_ref().is_some_and(|master| !master.connected) {
            return Ok(Err(
                "The master is away, so the agents and their allocations may have changed.".into()
            ));
        }
        let coverage = cluster.coverage.unwrap_or_default();
        let (measured, running) =
            (coverage.containers_measured, coverage.containers_running - coverage.containers_starting);
        if running > 0 && !is_covered(measured, running) {
            return Ok(Err(format!("Only {measured} of {running} running containers are measured.")));
        }
        let past =
            PastUsage::read(self.service, &Selection::default(), self.lookback_seconds, self.horizon_seconds)
                .await?;
        if past.measured_seconds() < self.history_needed() {
            return Ok(Err(self.too_short(past.measured_seconds())));
        }
        let mut needs = Vec::new();
        let [cpu, memory, disk, gpus] =
            [cluster.cpu, cluster.memory, cluster.disk, cluster.gpus].map(Option::unwrap_or_default);
        for (resource, total, show) in [
            (Resource::Cpu, cpu, display::cores as fn(f64) -> String),
            (Resource::Memory, memory, display::bytes),
        ] {
            let demand = self.demand(&past, resource, total.used).await?;
            let amount = demand.amount * 100.0 / self.target_percent;
            let what = format!(
                "The cluster needs up to {}, {}, and so {} to stay at {}%",
                show(demand.amount),
                demand.basis,
                show(amount),
                self.target_percent
            );
            needs.push(Need { amount, capacity: total.capacity.unwrap_or(0.0), what });
            needs.push(allocation_need(total, show));
        }
        needs.push(allocation_need(disk, |bytes| format!("{} of disk", display::bytes(bytes))));
        needs.push(allocation_need(gpus, |count| format!("{count} GPUs")));
        let is_counted = |agent: &&sidelight_proto::v1::Agent| {
            cluster.master.is_none() || agent.active.is_some() && agent.replaced_by.is_empty()
        };
        let current = cluster.agents.iter().filter(is_counted).count() as u32;
        let advice = rules::agents(current, &needs).map(|(recommended, reason)| AgentAdvice {
            current,
            recommended,
            reason,
        });
        Ok(advice.ok_or_else(|| "The agents' capacity is unknown. Give the aggregator --master.".into()))
    }

    fn since_ms(&self) -> i64 {
        now_ms() - (self.lookback_seconds * 1e3) as i64
    }

    fn history_needed(&self) -> f64 {
        MIN_HISTORY_SECONDS.min(self.lookback_seconds / 2.0)
    }

    fn too_short(&self, measured_seconds: f64) -> String {
        format!(
            "The history is too short: {} is measured, and advice needs {}. Wait, or give a shorter lookback.",
            display::duration(measured_seconds.floor()),
            display::duration(self.history_needed())
        )
    }

    /// The top of the forecast's band, and never less than what is used now.
    async fn demand(
        &self,
        past: &PastUsage,
        resource: Resource,
        used_now: Option<f64>,
    ) -> Result<Demand, CallError> {
        let (values, horizon) = (past.values(resource), display::duration(self.horizon_seconds));
        let steps = (self.horizon_seconds / past.step_seconds).ceil() as usize;
        let forecast = compute(values.to_vec(), past.step_seconds, steps).await?;
        let (amount, basis) = if forecast.backtest.is_some() {
            let tops = forecast.points.iter().filter_map(|point| point.band).map(|[_, upper]| upper);
            (tops.fold(0.0, f64::max), format!("the top of the forecast's 80% band over the next {horizon}"))
        } else {
            let mut recent: Vec<f64> =
                values.iter().rev().copied().filter(|value| !value.is_nan()).take(steps).collect();
            let basis =
                format!("its recent 95th percentile, as the history is too short to forecast {horizon}");
            (quantile(&mut recent, 0.95).max(0.0), basis)
        };
        Ok(match used_now {
            Some(used) if used > amount => Demand { amount: used, basis: "which it uses now".into() },
            _ => Demand { amount, basis },
        })
    }

    /// Runs in the lookback, newest first, with the freshest figures of live ones.
    async fn runs(&self, selection: &Selection, live: bool) -> Result<Vec<Run>, CallError> {
        let search = RunSearch {
            selection: selection.clone(),
            since_ms: Some(self.since_ms()),
            live: Some(live),
            ..RunSearch::default()
        };
        let freshen = |(_, mut run): (_, Run)| {
            if live {
                let agent = self.service.live.by_id(&run.record.agent_id)?;
                run.lifetime = agent.lock().runs.get(&run.key())?.run.lifetime;
            }
            Some(run)
        };
        let stored = self.service.store.find_runs(search, None, MAX_RUNS).await?;
        Ok(stored.into_iter().filter_map(freshen).collect())
    }
}

/// Mesos places tasks by what they were allocated, however little of it they use.
fn allocation_need(total: Capacity, show: fn(f64) -> String) -> Need {
    let amount = total.allocated.unwrap_or(0.0);
    let what = format!("Tasks are allocated {}, which must fit whatever they use", show(amount));
    Need { amount, capacity: total.capacity.unwrap_or(0.0), what }
}

/// Whether a container is anything but one instance.
fn share_containers(live: &[Run]) -> bool {
    let mut groups = HashSet::new();
    live.iter().any(|run| {
        run.record.tasks.iter().filter(|task| task.ended_at_ms == 0).count() > 1
            || run.parent_key().is_some_and(|parent| !groups.insert(parent))
    })
}

/// The throttling of ended runs counts only if the app has kept its size.
fn cpu_evidence(allocated: f64, used: &AppUsage, live: &[Run]) -> Option<CpuEvidence> {
    let periods =
        |count: fn(&LifetimeUsage) -> u64| Some(live.iter().map(|run| count(&run.lifetime) as f64).sum());
    let throttled =
        percent(periods(|lifetime| lifetime.cpu_throttled_periods), periods(|lifetime| lifetime.cpu_periods));
    let kept_size =
        used.mean_allocated_cpus.is_some_and(|mean| (mean / allocated - 1.0).abs() <= SAME_SIZE_SHARE);
    let earlier = used.throttled_percent.filter(|_| kept_size);
    Some(CpuEvidence {
        allocated,
        p95: used.cpu.quantile(0.95)?,
        throttled_percent: throttled.unwrap_or(0.0).max(earlier.unwrap_or(0.0)),
    })
}

fn memory_evidence(allocated: f64, used: &AppUsage, runs: &[Run]) -> Option<MemoryEvidence> {
    let killed = || runs.iter().filter(|run| run.record.oom_killed);
    let ceiling = |run: &Run| {
        let allocation = run.record.allocation.unwrap_or_default();
        allocation.memory_limit_bytes.or(allocation.memory_bytes).unwrap_or(allocated)
    };
    Some(MemoryEvidence {
        allocated,
        peak: used.memory.max()?,
        oom_kills: killed().count(),
        killed_at: killed().map(ceiling).fold(0.0, f64::max),
    })
}
