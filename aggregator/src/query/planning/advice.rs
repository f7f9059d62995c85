//! `Advise`: gathers the evidence on each app and on the cluster, or says why there is too little.

use std::sync::Arc;

use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{
    AdviseRequest, AdviseResponse, AgentAdvice, Capacity, Declined, InstanceAdvice, ResourceUsage, SizeAdvice,
};

use super::apps::{self, App, MAX_APPS};
use super::evidence::{MAX_RUNS, Runs};
use super::forecast::quantile;
use super::past_usage::{PastUsage, Resource};
use super::rules::{self, Demand, Need};
use super::{DAY_SECONDS, compute, horizon_seconds, is_covered};
use crate::model::{
    AdviceConfig, CallError, Caller, DEFAULT_WINDOW_MS, Dimension, Grouping, Run, Selection, bounded,
    display, thousandths,
};
use crate::query::history::{self, AppUsage};
use crate::query::{Queries, cluster, usage};

/// Advice needs this much history, or half of a shorter lookback, or else so many runs that did their work.
const MIN_HISTORY_SECONDS: f64 = 3_600.0;
const MIN_FINISHED_RUNS: usize = 3;
/// With less of an app's time measured, its percentiles and peak say too little.
const MIN_MEASURED_SHARE: f64 = 0.5;

/// Advice, or the reason for giving none.
type Verdict<T> = Result<T, String>;

struct Adviser<'a> {
    service: &'a Arc<Queries>,
    settings: AdviceConfig,
    target_percent: f64,
    lookback_seconds: f64,
    horizon_seconds: f64,
}

pub(crate) async fn advise(
    service: &Arc<Queries>,
    caller: &Caller,
    request: AdviseRequest,
) -> Result<AdviseResponse, CallError> {
    let adviser = Adviser::new(service, &request)?;
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    let _permit = service.limits.planning.acquire(caller).await?;
    let by_app = Grouping { dimensions: vec![Dimension::Framework, Dimension::App] };
    let now = usage::current(service, selection.clone(), by_app, DEFAULT_WINDOW_MS).await?;
    let mut answer = AdviseResponse { coverage: Some(now.coverage), ..AdviseResponse::default() };
    let rows = now.rows.into_iter().map(|(_, row)| row).collect();
    let (apps, left_out) = apps::find(service, &selection, rows, adviser.since_ms()).await?;

    let all_used = history::apps(
        service,
        &selection,
        apps.iter().map(|app| app.name.clone()).collect(),
        adviser.since_ms(),
    )
    .await?;
    let running: Vec<_> = apps
        .iter()
        .filter(|app| app.now.is_some())
        .map(|app| (app.framework_id.clone(), app.name.clone()))
        .collect();
    let until_ms = history::apps_summed_until_ms(service).await?;
    let (lookback, horizon) = (adviser.lookback_seconds, adviser.horizon_seconds);
    // The running apps come first.
    let mut pasts =
        PastUsage::of_apps(service, &selection, &running, until_ms, lookback, horizon).await?.into_iter();
    for mut app in apps {
        let (past, mut runs) =
            (pasts.next(), Runs::load(service, app.all_runs(&selection), adviser.since_ms()).await?);
        let namesakes = runs.remove_namesakes(&app.framework_id);
        app.framework_ids.retain(|id| !namesakes.contains(id));
        if app.now.is_none() && !runs.all().any(|run| selection.matches(run)) {
            continue;
        }
        let mut used = AppUsage::default();
        app.framework_ids
            .iter()
            .filter_map(|id| all_used.get(&(id.clone(), app.name.clone())))
            .for_each(|it| used.merge(it));
        let doubt = adviser.doubt(&app, &runs, &used);
        match adviser.size(&app, &runs, &used, doubt.as_deref()) {
            Ok(size) => {
                if let Some(past) = past.filter(|_| doubt.is_none()) {
                    answer.instances.extend(adviser.instances(&size, &app, &past).await?);
                }
                answer.sizes.push(size);
            }
            Err(reason) => {
                answer.declined.push(Declined { framework_id: app.framework_id, app: app.name, reason })
            }
        }
    }
    let in_general = |reason| Declined { reason, ..Declined::default() };
    if left_out > 0 {
        answer.declined.push(in_general(format!(
            "{left_out} apps were left out, as an answer covers the {MAX_APPS} largest that run and the {MAX_APPS} that ran last. Select the others by framework or app."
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

impl<'a> Adviser<'a> {
    fn new(service: &'a Arc<Queries>, request: &AdviseRequest) -> Result<Self, CallError> {
        let usual = service.config.advice;
        let settings = AdviceConfig {
            headroom_percent: request.headroom_percent.unwrap_or(usual.headroom_percent),
            min_cpus: request.min_cpus.unwrap_or(usual.min_cpus),
            min_memory_bytes: request.min_memory_bytes.unwrap_or(usual.min_memory_bytes),
            spare_agents: request.spare_agents.unwrap_or(usual.spare_agents),
        };
        settings.check()?;
        let (target, lookback) = (request.target_utilization_percent, request.lookback_seconds);
        Ok(Self {
            service,
            settings,
            target_percent: bounded("target_utilization_percent", target.unwrap_or(70.0), 1.0, 100.0)?,
            lookback_seconds: bounded(
                "lookback_seconds",
                lookback.unwrap_or(7.0 * DAY_SECONDS),
                10.0,
                90.0 * DAY_SECONDS,
            )?,
            horizon_seconds: horizon_seconds(request.horizon_seconds)?,
        })
    }

    /// Why too little is known of an app to lower its sizes or count its instances.
    fn doubt(&self, app: &App, runs: &Runs, used: &AppUsage) -> Option<String> {
        if let Some(row) = app.now.as_ref().filter(|row| !is_covered(row.containers_measured, row.containers))
        {
            // A batch job's newest run may only just have begun.
            let is_starting = |run: &Run| now_ms() - run.record.started_at_ms < DEFAULT_WINDOW_MS;
            if runs.finished() < MIN_FINISHED_RUNS || !runs.live.iter().all(is_starting) {
                return Some(format!(
                    "Only {} of its {} instances are measured.",
                    row.containers_measured, row.containers
                ));
            }
        }
        let (measured_ms, present_ms) = (used.amounts.cpu_ms as f64, used.amounts.present_ms as f64);
        if span_seconds(used) < self.history_needed() && runs.finished() < MIN_FINISHED_RUNS {
            return Some(
                self.too_short(span_seconds(used), &format!(", or {MIN_FINISHED_RUNS} runs that succeeded")),
            );
        }
        (measured_ms < MIN_MEASURED_SHARE * present_ms).then(|| {
            let percent = 100.0 * measured_ms / present_ms;
            format!("Only {percent:.0}% of its instances' time in the lookback is measured. Give a shorter lookback.")
        })
    }

    /// Under a doubt, an app gets only the memory that its kills or its shortage call for.
    fn size(&self, app: &App, runs: &Runs, used: &AppUsage, doubt: Option<&str>) -> Verdict<SizeAdvice> {
        if app.now.as_ref().is_some_and(|row| row.shared) || runs.share_containers() {
            return Err("Its tasks share containers, and Mesos measures containers, not tasks.".into());
        }
        let instances = app.now.as_ref().map_or(0, |row| row.containers);
        let newest = runs.all().find_map(|run| run.record.allocation).unwrap_or_default();
        let each = |total: Option<ResourceUsage>, of_newest: Option<f64>| {
            let mean =
                total.and_then(|it| it.allocated).map(|total| thousandths(total / f64::from(instances)));
            mean.or(of_newest).filter(|size| *size > 0.0)
        };
        let bytes = each(app.now.as_ref().and_then(|row| row.memory), newest.memory_bytes);
        let memory = bytes.and_then(|bytes| runs.memory(bytes, used));
        let cpu = each(app.now.as_ref().and_then(|row| row.cpu), newest.cpus)
            .and_then(|cores| runs.cpu(cores, used));
        match doubt {
            Some(doubt) if memory.as_ref().is_none_or(|it| !it.has_lacked_memory()) => {
                return Err(doubt.into());
            }
            None if cpu.is_none() && memory.is_none() => {
                return Err("It has no known allocation, or no measured use.".into());
            }
            _ => {}
        }
        let span = display::duration(span_seconds(used).floor());
        let basis = if runs.are_cut() || app.framework_ids.len() >= MAX_RUNS {
            format!("{span} and the newest {MAX_RUNS} runs")
        } else {
            span
        };
        Ok(SizeAdvice {
            framework_id: app.framework_id.clone(),
            framework_name: app.framework_name.clone(),
            app: app.name.clone(),
            instances,
            cpu: cpu
                .filter(|_| doubt.is_none())
                .map(|it| rules::cpu(it, &used.levels.cpu, &self.settings, instances, &basis)),
            memory: memory.map(|it| rules::memory(&it, &self.settings, instances, &basis)),
        })
    }

    async fn instances(
        &self,
        size: &SizeAdvice,
        app: &App,
        past: &PastUsage,
    ) -> Result<Option<InstanceAdvice>, CallError> {
        let used_now = app.now.as_ref().and_then(|row| row.cpu?.used);
        let Some(cores) = size.cpu.as_ref().and_then(|cpu| cpu.current).filter(|_| used_now.is_some()) else {
            return Ok(None);
        };
        let demand = self.demand(past, Resource::Cpu, used_now).await?;
        let (recommended, reason) = rules::instances(size.instances, cores, &demand, self.target_percent);
        let SizeAdvice { framework_id, framework_name, app, instances: current, .. } = size.clone();
        Ok(Some(InstanceAdvice { framework_id, framework_name, app, current, recommended, reason }))
    }

    async fn agents(&self) -> Result<Verdict<AgentAdvice>, CallError> {
        let cluster = cluster::whole(self.service).await?;
        if cluster.master.as_ref().is_some_and(|master| !master.connected) {
            return Ok(Err(
                "The master is away, so the agents and their allocations may have changed.".into()
            ));
        }
        let coverage = cluster.coverage.unwrap_or_default();
        let (reporting, expected) = (coverage.agents_reporting, coverage.agents_expected);
        if !is_covered(reporting, expected) {
            return Ok(Err(format!(
                "Only {reporting} of {expected} agents are reporting, and their count needs 9 in 10. `sidelight doctor` says what is wrong."
            )));
        }
        let (measured, running) =
            (coverage.containers_measured, coverage.containers_running - coverage.containers_starting);
        if running > 0 && !is_covered(measured, running) {
            return Ok(Err(format!("Only {measured} of {running} running containers are measured.")));
        }
        let past =
            PastUsage::read(self.service, &Selection::default(), self.lookback_seconds, self.horizon_seconds)
                .await?;
        if past.measured_seconds() < self.history_needed() {
            return Ok(Err(self.too_short(past.measured_seconds(), "")));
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
        let advice = rules::agents(current, &needs, self.settings.spare_agents)
            .map(|(recommended, reason)| AgentAdvice { current, recommended, reason });
        Ok(advice.ok_or_else(|| "The agents' capacity is unknown. Give the aggregator --master.".into()))
    }

    fn since_ms(&self) -> i64 {
        now_ms() - (self.lookback_seconds * 1e3) as i64
    }

    fn history_needed(&self) -> f64 {
        MIN_HISTORY_SECONDS.min(self.lookback_seconds / 2.0)
    }

    fn too_short(&self, measured_seconds: f64, or_else: &str) -> String {
        format!(
            "The history is too short: {} is measured, and advice needs {}{or_else}. Wait, or give a shorter lookback.",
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
}

/// The time in which any instance ran and was measured.
fn span_seconds(used: &AppUsage) -> f64 {
    used.busy_ms.min(used.amounts.cpu_ms) as f64 / 1e3
}

/// Mesos places tasks by what they were allocated, however little of it they use.
fn allocation_need(total: Capacity, show: fn(f64) -> String) -> Need {
    let amount = total.allocated.unwrap_or(0.0);
    let what = format!("Tasks are allocated {}, which must fit whatever they use", show(amount));
    Need { amount, capacity: total.capacity.unwrap_or(0.0), what }
}
