//! `GetCosts`: hours and money for a period.

use std::sync::Arc;

use sidelight_proto::ingest::v1::Allocation;
use sidelight_proto::time::{from_ms, to_ms};
use sidelight_proto::v1::{CostRow, GetCostsRequest, GetCostsResponse};

use super::period::GIB;
use super::{DEFAULT_PAGE, MAX_PAGE};
use crate::model::prices::Hours;
use crate::model::{
    CallError, Caller, DAY_MS, GroupId, Grouping, HashMap, Prices, Selection, display, paging,
};
use crate::query::Queries;
use crate::query::history::aggregation::{Answer, Group, fits_accounts};
use crate::query::history::period::{Period, show_percent, total_of_accounts};

const DEFAULT_PERIOD_MS: i64 = 30 * DAY_MS;
/// For CPU, memory, disk and GPUs: what is multiplied by seconds to give one of the API's hours.
const UNITS: [f64; 4] = [3600.0, 3600.0 * GIB, 3600.0 * GIB, 3600.0];
/// Agents' first and last moments leave a little unaccounted for, which is not worth a warning.
const QUIET_SHARE: f64 = 0.001;

/// What the agents offered, times seconds.
#[derive(Default)]
struct Capacity {
    /// While their runs are known.
    known: [f64; 4],
    missing: [f64; 4],
    /// The agents' time in all, and the part of it that is missing.
    agent_ms: [i64; 2],
    /// Some agents have never told their capacity.
    unsized_agents: usize,
}

pub(crate) async fn get(
    service: &Arc<Queries>,
    caller: &Caller,
    request: GetCostsRequest,
) -> Result<GetCostsResponse, CallError> {
    let grouping = Grouping::parse(&request.group_by)?;
    let after: Option<GroupId<'static>> = paging::parse_token(&request.page_token)?;
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    fits_accounts(&selection, &grouping, &service.config).map_err(CallError::invalid_argument)?;
    let (since_ms, until_ms) = (request.since.map(to_ms), request.until.map(to_ms));
    let (period, answer) =
        Period::of_accounts(service, selection, &grouping, since_ms, until_ms, DEFAULT_PERIOD_MS).await?;

    let total = total_of_accounts(&answer);
    let (coverage, mut warnings) = period.judge(&answer, &total.cells[0].sums.amounts);
    let capacity = Capacity::of(service, &answer).await?;
    warnings.extend(capacity.warnings());
    let has_data = coverage.seconds_with_data > Some(0.0);
    let capacity =
        Some(capacity).filter(|it| has_data && it.unsized_agents == 0 && caller.token_scope().is_none());
    let all = answer.all_charges.allocated();
    // What could not be read would pass for unallocated.
    let unallocated = capacity.as_ref().filter(|_| !answer.agent_coverage.has_holes());
    let unallocated = unallocated.map(|it| std::array::from_fn(|index| it.known[index] - all[index]));
    if unallocated.is_some_and(|rest: [f64; 4]| (0..4).any(|index| rest[index] < -0.01 * all[index])) {
        warnings.push("More was allocated than the agents offer now, so the unallocated share is negative. Agents may have been larger then, or oversubscribed.".into());
    }
    let row = |group: &Group| row(group, &service.prices, all, unallocated);

    let rest = &answer.groups
        [answer.groups.partition_point(|(id, _)| after.as_ref().is_some_and(|after| id <= after))..];
    let size = paging::size(request.page_size, DEFAULT_PAGE, MAX_PAGE);
    let mut rows: Vec<_> = rest.iter().take(size).map(|(_, group)| row(group)).collect();
    rows.truncate(paging::fitting(&rows, size));
    let last = rest[..rows.len()].last().filter(|_| rows.len() < rest.len());
    let charge = |seconds: [f64; 4]| service.prices.charge(in_hours(seconds.map(Some)));
    Ok(GetCostsResponse {
        next_page_token: last.map(|(id, _)| paging::token(id)).unwrap_or_default(),
        row_count: answer.groups.len() as u32,
        rows,
        total: Some(if has_data { row(&total) } else { CostRow::default() }),
        capacity: capacity
            .as_ref()
            .map(|it| charge(std::array::from_fn(|index| it.known[index] + it.missing[index]))),
        missing: capacity.map(|it| charge(it.missing)),
        since: Some(from_ms(period.span.start)),
        until: Some(from_ms(period.known_until_ms())),
        currency: service.prices.currency.clone(),
        coverage: Some(coverage),
        warnings,
    })
}

/// `all` is what the whole cluster was allocated.
fn row(group: &Group, prices: &Prices, all: [f64; 4], unallocated: Option<[f64; 4]>) -> CostRow {
    let (allocated, [used, measured]) = (group.charges.allocated(), group.charges.used_and_measured());
    let of = |figures: [Option<f64>; 2], index: usize| figures.get(index).copied().flatten();
    let charge =
        |seconds: &dyn Fn(usize) -> Option<f64>| prices.charge(in_hours(std::array::from_fn(seconds)));
    // A resource that nobody asked for is shared as CPU is. With no allocation at all, the only row is the total.
    let share = |index: usize| {
        [index, 0].into_iter().find(|it| all[*it] > 0.0).map_or(1.0, |it| allocated[it] / all[it])
    };
    CostRow {
        key: Some(group.key.clone()),
        name: group.name.clone(),
        framework_name: group.framework_name.clone(),
        allocated: Some(charge(&|index| Some(allocated[index]))),
        used: Some(charge(&|index| of(used, index))),
        idle: Some(charge(&|index| Some(of(measured, index)? - of(used, index)?))),
        unmeasured: Some(charge(&|index| {
            Some((allocated[index] - of(measured, index).unwrap_or(0.0)).max(0.0))
        })),
        unallocated: unallocated.map(|whole| charge(&|index| Some(whole[index] * share(index)))),
    }
}

fn in_hours(seconds: Hours) -> Hours {
    std::array::from_fn(|index| Some(seconds[index]? / UNITS[index]))
}

impl Capacity {
    async fn of(service: &Queries, answer: &Answer) -> Result<Self, CallError> {
        let stored = service.store.snapshot(|db| db.capacities()).await?;
        let known = || {
            stored.iter().filter_map(|(row, hostname, capacity)| Some((*row, &hostname[..], (*capacity)?)))
        };
        let by_row: HashMap<i64, Allocation> = known().map(|(row, _, capacity)| (row, capacity)).collect();
        // A host's earlier ids have no row of their own.
        let by_host: HashMap<&str, Allocation> =
            known().map(|(_, hostname, capacity)| (hostname, capacity)).collect();
        let mut sum = Self::default();
        for (row, hostname, [known_ms, missing_ms]) in answer.agent_coverage.presence() {
            sum.agent_ms = [sum.agent_ms[0] + known_ms + missing_ms, sum.agent_ms[1] + missing_ms];
            let Some(it) = by_row.get(&row).or(by_host.get(hostname)) else {
                sum.unsized_agents += 1;
                continue;
            };
            for (index, amount) in
                [it.cpus(), it.memory_bytes(), it.disk_bytes(), it.gpus()].into_iter().enumerate()
            {
                sum.known[index] += amount * known_ms as f64 / 1e3;
                sum.missing[index] += amount * missing_ms as f64 / 1e3;
            }
        }
        Ok(sum)
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        let (missing_ms, count) = (self.agent_ms[1] as f64, self.unsized_agents);
        let share = missing_ms / self.agent_ms[0] as f64;
        let of_missing = (share > QUIET_SHARE).then(|| {
            let (time, share) = (display::duration((missing_ms / 1e3).round()), show_percent(100.0 * share));
            format!("Agents did not report for {time} in all, or {share} of their time. What ran then is in no row.")
        });
        let of_unsized = (count > 0)
            .then(|| format!("The capacity of {count} agents is unknown, and so is the cluster's."));
        of_missing.into_iter().chain(of_unsized)
    }
}
