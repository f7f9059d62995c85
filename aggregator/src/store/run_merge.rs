//! Merges updates into runs' stored records and their tasks. It takes the same few statements for any number.

use std::collections::BTreeSet;

use prost::Message;
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Label, RunKind, RunRecord, TaskRecord};
use sidelight_proto::v1::EventType;

use super::columns::message;
use super::events::{self, pending};
use super::run_sums::{self, SumContributions};
use super::runs::{self, SELECT_RUNS, from_row, label_term};
use super::sql::{Connection, List};
use super::{lifetimes, output_runs, run_outcomes};
use crate::model::outcome::UNREACHABLE;
use crate::model::{HashMap, HashSet, LifetimeUsage, Result, Run, merge_task};

pub(super) struct RunUpdate<'a> {
    /// The row of the agent that reports it.
    pub(super) agent: i64,
    pub(super) record: &'a RunRecord,
    /// The final totals, with an end.
    pub(super) lifetime: Option<LifetimeUsage>,
}

/// A run with all its updates merged in. Its record has no tasks.
struct Merged<'a> {
    key: i64,
    /// Its row, and what that held.
    stored: Option<(i64, Run)>,
    agent: i64,
    run: Run,
    tasks: Vec<&'a TaskRecord>,
}

/// A change to a task that bears on its run's outcome.
struct Turn {
    /// The run's row.
    run: i64,
    task: TaskRecord,
    /// It has only now ended, or become unreachable.
    is_news: bool,
}

/// Adds runs, or merges updates into them, in order.
pub(super) fn merge(db: &Connection, updates: &[RunUpdate]) -> Result<()> {
    if updates.is_empty() {
        return Ok(());
    }
    let merged = merge_in_memory(db, updates)?;
    let ended = || merged.iter().filter(|it| !it.run.is_live());
    let had_ended = ended().filter(|it| it.stored.as_ref().is_some_and(|(_, before)| !before.is_live()));
    let contributions = SumContributions::of(db, had_ended.map(|it| it.key).collect())?
        .with_unended(ended().map(|it| it.key).collect());

    let ids = write_runs(db, &merged)?;
    let turns = write_tasks(db, &merged, &ids)?;
    let with_turns: HashSet<i64> = turns.iter().map(|turn| turn.run).collect();
    let rows = merged.iter().map(|it| (ids[&it.key], &it.run));
    run_outcomes::write(
        db,
        &Vec::from_iter(
            rows.filter(|(row, run)| !run.is_live() || run.record.oom_killed || with_turns.contains(row)),
        ),
    )?;
    note_events(db, &merged, &ids, &turns)?;
    contributions.apply(db)
}

/// Notes each start, then what became of tasks, then each end.
fn note_events(db: &Connection, merged: &[Merged], ids: &HashMap<i64, i64>, turns: &[Turn]) -> Result<()> {
    let by_row: HashMap<i64, &Run> = merged.iter().map(|it| (ids[&it.key], &it.run)).collect();
    let has_begun = |it: &&Merged| it.stored.is_none() && it.run.record.kind() != RunKind::NoContainer;
    // Most starts have nothing to wait for, and a new run has no earlier event.
    let (named, unnamed): (Vec<_>, Vec<_>) = merged
        .iter()
        .filter(has_begun)
        .partition(|it| it.run.is_live() && it.tasks.iter().any(|task| !task.name.is_empty()));
    events::log_starts(db, named.iter().map(|it| (&it.run, it.tasks.last().copied())))?;
    let starts = unnamed.iter().map(|it| (it.run.key(), EventType::RunStarted, ""));
    let of_tasks = turns.iter().filter(|turn| turn.is_news).filter_map(|Turn { run, task, .. }| {
        let run = by_row[run];
        Some(match task.ended_at_ms {
            0 => (run.key(), EventType::TaskUnreachable, &*task.task_id),
            _ if !run.ends_with(task) => (run.key(), EventType::TaskEnded, &*task.task_id),
            _ => run.is_live().then_some((run.key(), EventType::RunEnded, ""))?,
        })
    });
    let has_ended =
        |it: &&Merged| !it.run.is_live() && it.stored.as_ref().is_none_or(|(_, before)| before.is_live());
    let ends = merged.iter().filter(has_ended).map(|it| (it.run.key(), EventType::RunEnded, ""));
    pending::note(db, starts.chain(of_tasks).chain(ends))
}

/// Gives the runs that took an update, in the order of their first.
fn merge_in_memory<'a>(db: &Connection, updates: &[RunUpdate<'a>]) -> Result<Vec<Merged<'a>>> {
    let key_of = |update: &RunUpdate| run_key(&update.record.container_id) as i64;
    let agents = List(Vec::from_iter(BTreeSet::from_iter(updates.iter().map(|update| update.agent))));
    let sql = "SELECT id, hostname FROM agents WHERE id IN (SELECT value FROM json_each(?))";
    let hostnames: HashMap<i64, String> =
        db.query_all(sql, [agents], |row| row.try_into())?.into_iter().collect();
    let keys = List(updates.iter().map(key_of).collect());
    let mut stored = load(db, &keys)?;

    // A live run's own row lacks its newest totals until the agent that it is stored under is settled.
    let earlier_row = |update: &RunUpdate| {
        let (_, owner, run) = stored.get(&key_of(update))?;
        let is_same_host = hostnames.get(&update.agent) == Some(&run.hostname);
        (*owner != update.agent && is_same_host && run.is_live() && update.lifetime.is_none())
            .then_some(*owner)
    };
    let earlier_rows: BTreeSet<i64> = updates.iter().filter_map(earlier_row).collect();
    if !earlier_rows.is_empty() {
        earlier_rows.into_iter().try_for_each(|agent| lifetimes::flush(db, agent))?;
        stored = load(db, &keys)?;
    }

    let (mut merged, mut positions) = (Vec::<Merged>::new(), HashMap::<i64, usize>::default());
    for update in updates {
        let (key, Some(hostname)) = (key_of(update), hostnames.get(&update.agent)) else { continue };
        if let Some(&position) = positions.get(&key) {
            merged[position].take(update, hostname);
            continue;
        }
        let stored = stored.get(&key).map(|(id, _, run)| (*id, run.clone()));
        let new = || Run { hostname: hostname.clone(), ..Run::default() };
        let run = stored.as_ref().map_or_else(new, |(_, run)| run.clone());
        let mut first = Merged { key, stored, agent: update.agent, run, tasks: Vec::new() };
        if first.take(update, hostname) && !first.run.record.agent_id.is_empty() {
            positions.insert(key, merged.len());
            merged.push(first);
        }
    }
    Ok(merged)
}

/// By key: each run's row, its agent's row, and the run without its tasks.
fn load(db: &Connection, keys: &List<i64>) -> Result<HashMap<i64, (i64, i64, Run)>> {
    let sql = format!("{SELECT_RUNS} WHERE r.key IN (SELECT value FROM json_each(?))");
    let found = db.query_all(&sql, [keys], |row| {
        let (id, run) = from_row(row)?;
        Ok((run.key() as i64, (id, runs::agent_of(row)?, run)))
    })?;
    Ok(found.into_iter().collect())
}

impl<'a> Merged<'a> {
    /// False, with nothing changed, for an update that is not about this run.
    fn take(&mut self, update: &RunUpdate<'a>, hostname: &str) -> bool {
        let (had_ended, run) = (!self.run.is_live(), &mut self.run);
        // One host has no say in another's runs.
        if run.hostname != hostname || !run.merge_without_tasks(update.record) {
            return false;
        }
        // Two rows of one host can each hold a run in memory, and the one that knows less can end it last.
        let is_news = |new: &LifetimeUsage| !had_ended || new.cpu_nanos > run.lifetime.cpu_nanos;
        run.lifetime = update.lifetime.filter(is_news).unwrap_or(run.lifetime);
        self.tasks.extend(&update.record.tasks);
        true
    }
}

/// Writes what has changed, and gives every run's row by its key.
fn write_runs(db: &Connection, merged: &[Merged]) -> Result<HashMap<i64, i64>> {
    fn framework(run: &Run) -> [&String; 3] {
        [&run.record.framework_id, &run.record.framework_name, &run.record.principal]
    }
    let is_renamed =
        |it: &&Merged| it.stored.as_ref().is_none_or(|(_, before)| framework(before) != framework(&it.run));
    let mut seen = BTreeSet::new();
    let mut frameworks: Vec<_> = merged.iter().filter(is_renamed).map(|it| framework(&it.run)).collect();
    frameworks.retain(|framework| seen.insert(*framework));
    // Mesos lets no framework change its principal, and limited tokens go by it.
    let sql = "INSERT INTO frameworks VALUES (?, ?, ?) ON CONFLICT (framework_id) DO UPDATE
         SET name = excluded.name, principal = coalesce(nullif(frameworks.principal, ''), excluded.principal)
         WHERE excluded.name <> ''
             AND (frameworks.name, frameworks.principal) <> (excluded.name, excluded.principal)";
    db.execute_each(sql, frameworks)?;

    let changed =
        || merged.iter().filter(|it| it.stored.as_ref().is_none_or(|(_, before)| *before != it.run));
    let mut ids = runs::write_rows(db, changed().map(|it| (it.agent, &it.run)))?;
    ids.extend(merged.iter().filter_map(|it| Some((it.key, it.stored.as_ref()?.0))));

    let new = merged.iter().filter(|it| it.stored.is_none());
    let agent_ids: BTreeSet<_> = new.map(|it| (&it.run.record.agent_id, it.agent)).collect();
    db.execute_set("INSERT INTO agent_ids VALUES (?, ?) ON CONFLICT DO NOTHING", agent_ids)?;
    let moved = changed().filter_map(|Merged { stored, run, .. }| {
        let (id, before) = stored.as_ref()?;
        (!run.is_live() || run.record.started_at_ms != before.record.started_at_ms).then_some(*id)
    });
    run_sums::place_tasks(db, moved)?;
    Ok(ids)
}

fn write_tasks(db: &Connection, merged: &[Merged], ids: &HashMap<i64, i64>) -> Result<Vec<Turn>> {
    let of_stored = merged.iter().filter_map(|it| Some((it.stored.as_ref()?.0, &it.tasks)));
    let wanted: Vec<_> =
        of_stored.flat_map(|(run, tasks)| tasks.iter().map(move |task| (run, &*task.task_id))).collect();
    let mut stored = HashMap::<_, TaskRecord>::default();
    db.query_each(
        "SELECT record FROM tasks WHERE run = ? AND task_id = ?",
        wanted.iter().copied(),
        |position, row| message(row, 0).map(|task| _ = stored.insert(wanted[position], task)),
    )?;

    let (mut tasks, mut positions) = (Vec::<(i64, TaskRecord)>::new(), HashMap::default());
    for (run, update) in merged.iter().flat_map(|it| it.tasks.iter().map(|task| (ids[&it.key], *task))) {
        let key = (run, &*update.task_id);
        let position = *positions.entry(key).or_insert_with(|| {
            tasks.push((run, stored.get(&key).unwrap_or(update).clone()));
            tasks.len() - 1
        });
        merge_task(&mut tasks[position].1, update);
    }
    let changed = tasks.iter().filter(|(run, task)| stored.get(&(*run, &*task.task_id)) != Some(task));
    let rows = changed.clone().map(|(run, task)| {
        let labels: String = (task.labels.iter().filter(|label| !label.key.contains('=')))
            .flat_map(|Label { key, value }| [label_term(key), label_term(&format!("{key}={value}"))])
            .collect();
        (run, &task.task_id, &task.app, &task.state, task.ended_at_ms != 0, labels, task.encode_to_vec())
    });
    let sql = "INSERT INTO tasks (run, task_id, app, state, ended, labels, record, run_class, run_started_at)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7,
                 (SELECT class FROM runs WHERE id = ?1), (SELECT started_at FROM runs WHERE id = ?1))
             ON CONFLICT (task_id, run) DO UPDATE SET app = excluded.app, state = excluded.state,
                 ended = excluded.ended, labels = excluded.labels, record = excluded.record";
    db.execute_set(sql, rows)?;

    let late: BTreeSet<_> = wanted.iter().filter(|key| !stored.contains_key(key)).copied().collect();
    output_runs::note_late_tasks(db, late)?;

    let stage = |task: &TaskRecord| (task.ended_at_ms != 0, task.state == UNREACHABLE);
    let turn = |(run, task): &(i64, TaskRecord)| {
        let (before, now) = (stored.get(&(*run, &*task.task_id)).map(stage).unwrap_or_default(), stage(task));
        let is_over = now != (false, false);
        (is_over || before != now).then(|| Turn {
            run: *run,
            task: task.clone(),
            is_news: is_over && before != now,
        })
    };
    Ok(changed.filter_map(turn).collect())
}
