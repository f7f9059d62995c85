//! Answers from the series that were added up in advance.

use std::collections::{BTreeMap, HashMap};

use super::execution::Execution;
use super::recent;
use super::request::QueryError;
use crate::codec::series::{Hour, Kind, Slots};
use crate::codec::{Additions, FrameworkSums, Series, framework_sums};
use crate::model::{
    ByRun, Dimension, Family, Grouping, HOUR_MS, SLOT_MS, Selection, Span, Tier, overlap, round_down, show,
};
use crate::state::families;
use crate::store::Snapshot;

/// The hours of series that one query may read slot by slot, and as summaries.
const MAX_SLOT_HOURS: i64 = 50_000;
const MAX_SUMMARY_HOURS: i64 = 1_000_000;

/// The kind of series that can be added up to give this answer, if there is one.
pub(crate) fn kind_of(selection: &Selection, grouping: &Grouping) -> Option<Kind> {
    use Dimension::{Agent, App, Framework, FrameworkName};
    let (selector, by) = (&selection.selector, &grouping.dimensions);
    let is_only = |values: usize, allowed: &[Dimension]| {
        selection.value_count() == values && by.iter().all(|dimension| allowed.contains(dimension))
    };
    let sees_all = selection.token_scope.is_none();
    if selection.is_limited_by_role() {
        None
    } else if sees_all && is_only(0, &[]) {
        Some(Kind::Cluster)
    } else if sees_all && is_only(selector.agent.len(), &[Agent]) {
        Some(Kind::Agent)
    } else if is_only(selector.framework.len(), &[Framework, FrameworkName]) {
        Some(Kind::Framework)
    } else {
        // Two apps can share a container, which their sum would count twice.
        let is_one_app_each = by.contains(&App) || selector.app.len() == 1;
        let values = selector.framework.len() + selector.app.len();
        (is_one_app_each && is_only(values, &[Framework, FrameworkName, App])).then_some(Kind::App)
    }
}

/// Whether each group is the cluster, or one framework, app or agent.
pub(crate) fn is_one_series(selection: &Selection, grouping: &Grouping) -> bool {
    let kind = kind_of(selection, grouping);
    let is_one_value = selection.value_count() == 1
        || (selection.value_count() == 0 && selection.visible_frameworks.len() <= 1);
    kind == Some(Kind::App) || kind.is_some() && (is_one_value || !grouping.dimensions.is_empty())
}

/// The stored series that make up one group: the row of each, and the time that it spans.
type Members = Vec<(i64, Span)>;

pub(super) fn read(db: Snapshot, execution: &mut Execution, kind: Kind) -> Result<(), QueryError> {
    let (mut members, mut names) = (BTreeMap::<usize, Members>::new(), HashMap::new());
    // Only a query of apps' series selects by app.
    db.series(
        kind,
        execution.query.selection.selector.app.clone(),
        &execution.span.clone(),
        |row, series| {
            if let Some(position) = place(execution, &series) {
                members.entry(position).or_default().push((row, series.span));
            }
            if kind == Kind::Framework {
                names.insert(series.key.framework_id, series.framework_name);
            }
        },
    )?;
    execution.groups.check_count(&execution.query)?;
    let plan = plan(execution, &members)?;

    // Ingest's sums reach past the horizon for the quicker agents. So they stand only for the slots
    // before it, and the slot that it cuts is made from batches.
    let (sums, sums_end_ms, from_batches) = if kind.is_summed_at_ingest() {
        let end_ms = round_down(execution.horizon_ms, SLOT_MS);
        (read_sums(db, execution, kind, names)?, end_ms, overlap(&execution.span, &(end_ms..i64::MAX)))
    } else {
        (Additions::default(), i64::MAX, execution.span.clone())
    };
    let batches = read_batches(db, execution, kind, &from_batches)?;
    let (mut sums, mut batches) =
        (by_group(execution, sums, &mut members), by_group(execution, batches, &mut members));
    execution.groups.check_count(&execution.query)?;

    for (position, members) in members {
        let [sums, batches] = [&mut sums, &mut batches].map(|all| all.remove(&position).unwrap_or_default());
        for (span, by_slot) in &plan {
            let starts = round_down(span.start, HOUR_MS)..span.end;
            let mut hours: BTreeMap<i64, Hour> = BTreeMap::new();
            for (hour_ms, slots) in sums.range(starts.clone()) {
                hours.entry(*hour_ms).or_default().slots = slots.clone();
            }
            for (row, _) in &members {
                // Slots of the same hour must be put together before their peak can be known.
                let needs_slots = |hour_ms: i64| {
                    *by_slot
                        || hour_ms + HOUR_MS > sums_end_ms
                        || sums.contains_key(&hour_ms)
                        || batches.contains_key(&hour_ms)
                };
                for (hour_ms, stored) in db.hours(*row, &starts, needs_slots)? {
                    let hour = Hour::unpack(&stored);
                    if hour.damaged {
                        execution.note_damage(&Hour::title(*row, hour_ms), &(hour_ms..hour_ms + HOUR_MS));
                    }
                    hours.entry(hour_ms).or_default().merge(hour);
                }
            }
            hours
                .values_mut()
                .for_each(|hour| hour.slots.slots.retain(|(start_ms, _)| *start_ms < sums_end_ms));
            for (hour_ms, slots) in batches.range(starts) {
                hours.entry(*hour_ms).or_default().slots.merge(slots.clone());
            }
            hours.into_iter().for_each(|(hour_ms, hour)| add_hour(execution, position, span, hour_ms, hour));
        }
    }
    Ok(())
}

fn place(execution: &mut Execution, series: &Series) -> Option<usize> {
    let run = series.placeholder();
    let mut placed = execution.query.grouping.place(&execution.query.selection, &[&run], 0).pop()?;
    placed.shared = series.shared;
    Some(execution.groups.position(&execution.query, &placed))
}

/// The spans to read, each with whether it is read slot by slot.
fn plan(execution: &Execution, members: &BTreeMap<usize, Members>) -> Result<Vec<(Span, bool)>, QueryError> {
    let mut plan = Vec::new();
    for (tier, span) in &execution.query.parts {
        let lives = members.values().flatten().map(|(_, life)| overlap(life, span));
        let hours: i64 = lives.map(|life| (life.end - life.start).max(0) / HOUR_MS + 1).sum();
        let (by_slot, slots_fit) = (*tier < Tier::Hours, hours <= MAX_SLOT_HOURS);
        if (by_slot && !slots_fit) || hours > MAX_SUMMARY_HOURS {
            return Err(QueryError::Rows);
        }
        let needs_sum_of_slots = execution.query.with_levels && members.values().any(|it| it.len() > 1);
        plan.push((span.clone(), by_slot || (needs_sum_of_slots && slots_fit)));
    }
    Ok(plan)
}

/// What the batches of a span, and the agents that have fallen silent, add to series.
fn read_batches(
    db: Snapshot,
    execution: &mut Execution,
    kind: Kind,
    during: &Span,
) -> Result<Additions, QueryError> {
    let mut additions = Additions::default();
    let mut add = |execution: &mut Execution, agent: i64, intervals: ByRun, within: &Span| {
        let live = &execution.reader.service.live;
        let mut runs = families::runs_of(db, live, agent, &intervals)?;
        runs.retain(|run| execution.query.selection.matches_run_fields(run));
        for family in Family::gather(db, live, runs, &execution.span)? {
            additions.add(&family, &intervals, &[kind], within);
        }
        Ok(())
    };
    let (scope, span) =
        (if kind == Kind::App { recent::scope(db, execution)? } else { None }, execution.span.clone());
    recent::each_agent_with_batches(db, execution, during, scope.as_ref(), |execution, agent, it| {
        add(execution, agent, it, during)
    })?;
    recent::each_silent_agent(db, execution, |execution, agent, it| add(execution, agent, it, &span))?;
    Ok(additions)
}

/// What the sums that ingest has made, and compaction has yet to take, add to series.
fn read_sums(
    db: Snapshot,
    execution: &mut Execution,
    kind: Kind,
    mut names: HashMap<String, String>,
) -> Result<Additions, QueryError> {
    let mut sums = FrameworkSums::default();
    for stored in db.recent_sums(&execution.span, usize::MAX)? {
        let Ok(shares) = framework_sums::unpack(&stored.packed) else {
            execution.note_damage(&stored.title(), &stored.span);
            continue;
        };
        for share in shares {
            let id = share.framework_id();
            if kind == Kind::Framework && !names.contains_key(id) {
                names.insert(id.to_owned(), db.framework_name(id)?);
            }
            let is_wanted =
                kind == Kind::Cluster || execution.query.selection.matches_framework(id, &names[id]);
            if is_wanted && sums.add_share(&share, &execution.span).is_err() {
                execution.note_damage(&stored.title(), &stored.span);
            }
        }
    }
    let mut additions = sums.into_additions(&[kind]);
    for (series, _) in &mut additions.series {
        series.framework_name = names.remove(&series.key.framework_id).unwrap_or_default();
    }
    Ok(additions)
}

/// Slots that are not stored with their series yet, by group and hour.
type Unsealed = BTreeMap<usize, BTreeMap<i64, Slots>>;

fn by_group(
    execution: &mut Execution,
    additions: Additions,
    members: &mut BTreeMap<usize, Members>,
) -> Unsealed {
    let mut unsealed = Unsealed::new();
    for (series, hours) in additions.series {
        if let Some(position) = place(execution, &series) {
            members.entry(position).or_default();
            let group = unsealed.entry(position).or_default();
            hours.into_iter().for_each(|(hour_ms, slots)| group.entry(hour_ms).or_default().merge(slots));
        }
    }
    unsealed
}

fn add_hour(execution: &mut Execution, position: usize, span: &Span, hour_ms: i64, hour: Hour) {
    let (steps, with_levels, horizon_ms) =
        (execution.query.steps, execution.query.with_levels, execution.horizon_ms);
    let cells = &mut execution.groups.all[position].cells;
    let is_in_one_step = span.contains(&hour_ms)
        && (span.end >= hour_ms + HOUR_MS || span.end == horizon_ms)
        && steps.index(hour_ms) == steps.index(hour_ms + HOUR_MS - 1);
    if is_in_one_step {
        let summary = hour.summary(horizon_ms, with_levels);
        return cells[steps.index(hour_ms)].sums.append(&summary);
    }
    for (start_ms, amounts) in hour.slots.slots.into_iter().filter(|(start_ms, _)| span.contains(start_ms)) {
        cells[steps.index(start_ms)].sums.add_slot(amounts, horizon_ms - start_ms, with_levels);
    }
    if hour.rest.is_some() {
        let (from, to) = (show(hour_ms), show(hour_ms + HOUR_MS));
        execution
            .warnings
            .insert(format!("Some usage from {from} to {to} can be shown only in steps of whole hours."));
    }
}
