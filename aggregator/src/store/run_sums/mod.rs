//! Keeps sums of ended runs by when they started, so that totals need not visit each run.
//!
//! Whatever adds, changes or deletes an ended run takes its [`SumContributions`] before, and settles them after.

mod bucket;
pub(super) mod class;
mod sums;

use std::collections::{BTreeMap, HashMap};

use self::bucket::Bucket;
pub(super) use self::bucket::SumKind;
pub(crate) use self::sums::{RunFigures, Sums};
use super::sql::{Connection, List};
use crate::model::Result;

/// What some runs, and the runs nested in them, add to each bucket.
pub(super) struct SumContributions {
    keys: List<i64>,
    buckets: BTreeMap<Bucket, Sums>,
}

/// An ended run.
struct Member {
    id: i64,
    class: i64,
    agent_id: String,
    framework_id: String,
    role: String,
    started_ms: i64,
    ended_ms: i64,
    is_nested: bool,
    /// The row of a parent that has ended, has the same agent and owner, and was running at this run's
    /// start. It matches any search without tasks that the sums answer for this run.
    close_parent: Option<i64>,
    figures: RunFigures,
}

impl SumContributions {
    pub(super) fn of(db: &Connection, keys: Vec<i64>) -> Result<Self> {
        let keys = List(keys);
        Ok(Self { buckets: buckets(db, &members(db, &keys)?)?, keys })
    }

    /// Widens it to these keys, whose further runs are live or not stored. Neither such a run nor one nested
    /// in it is in the sums.
    pub(super) fn with_unended(self, all_keys: Vec<i64>) -> Self {
        Self { keys: List(all_keys), ..self }
    }

    /// Brings classes and sums into line with what the runs are now.
    pub(super) fn apply(self, db: &Connection) -> Result<()> {
        let members = members(db, &self.keys)?;
        let moved: Vec<_> = members.iter().filter(|member| member.class != member.right_class()).collect();
        if !moved.is_empty() {
            let classes = moved.iter().map(|member| (member.right_class(), member.id));
            db.execute_set("UPDATE runs SET class = ? WHERE id = ?", classes)?;
            place_tasks(db, moved.iter().map(|member| member.id))?;
        }
        bucket::replace(db, self.buckets, buckets(db, &members)?)
    }
}

/// Copies the class and start of these runs to their tasks, for the index of apps.
pub(super) fn place_tasks(db: &Connection, runs: impl IntoIterator<Item = i64>) -> Result<()> {
    db.execute_set(
        "UPDATE tasks SET (run_class, run_started_at) = (SELECT class, started_at FROM runs WHERE id = ?1)
         WHERE run = ?1 AND (run_class, run_started_at) <> (SELECT class, started_at FROM runs WHERE id = ?1)",
        runs.into_iter().map(|run| [run]),
    )
    .map(drop)
}

impl Member {
    fn right_class(&self) -> i64 {
        if self.is_nested && self.close_parent.is_none() {
            class::LOOSE
        } else {
            class::of_length(self.started_ms, self.ended_ms)
        }
    }
}

fn members(db: &Connection, keys: &List<i64>) -> Result<Vec<Member>> {
    if keys.0.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT r.id, r.class, r.agent_id, r.framework_id, r.role, r.started_at, r.ended_at, r.parent_key, p.id, {}
         FROM (SELECT id FROM runs WHERE key IN (SELECT value FROM json_each(?1))
             UNION SELECT id FROM runs WHERE parent_key IN (SELECT value FROM json_each(?1))) AS family
         CROSS JOIN runs r ON r.id = family.id
         LEFT JOIN runs p INDEXED BY runs_by_key ON p.key = r.parent_key
             AND r.started_at BETWEEN p.started_at AND p.ended_at
             AND p.agent_id = r.agent_id AND p.framework_id = r.framework_id AND p.role = r.role
         WHERE r.ended_at IS NOT NULL",
        RunFigures::COLUMNS
    );
    db.query_all(&sql, [keys], |row| {
        let (id, class, agent_id, framework_id, role, started_ms, ended_ms) = row.try_into()?;
        let is_nested = row.get::<Option<i64>>(7)?.is_some();
        let (close_parent, figures) = (row.get(8)?, RunFigures::read(row, 9)?);
        Ok(Member {
            id,
            class,
            agent_id,
            framework_id,
            role,
            started_ms,
            ended_ms,
            is_nested,
            close_parent,
            figures,
        })
    })
}

fn buckets(db: &Connection, members: &[Member]) -> Result<BTreeMap<Bucket, Sums>> {
    let summed = || members.iter().filter(|member| member.right_class() != class::LOOSE);
    let apps =
        apps(db, summed().flat_map(|member| member.close_parent.into_iter().chain([member.id])).collect())?;
    let apps_of = |run: Option<i64>| run.and_then(|run| apps.get(&run)).map_or(&[][..], Vec::as_slice);
    let mut buckets = BTreeMap::<_, Sums>::new();
    for member in summed() {
        let (framework_id, role) = (member.framework_id.as_str(), member.role.as_str());
        let mut add = |kind, name: &str, owner: [&str; 2], is_counted| {
            for bucket in Bucket::all_at(kind, name, owner, member.started_ms) {
                *buckets.entry(bucket).or_default() += member.figures.sums(is_counted);
            }
        };
        add(SumKind::All, "", ["", role], !member.is_nested);
        add(SumKind::Framework, framework_id, [framework_id, role], !member.is_nested);
        add(SumKind::Agent, &member.agent_id, ["", ""], !member.is_nested);
        for app in apps_of(Some(member.id)) {
            add(SumKind::App, app, [framework_id, role], !apps_of(member.close_parent).contains(app));
        }
    }
    Ok(buckets)
}

fn apps(db: &Connection, runs: Vec<i64>) -> Result<HashMap<i64, Vec<String>>> {
    let mut apps = HashMap::<_, Vec<_>>::new();
    if !runs.is_empty() {
        let sql = "SELECT DISTINCT run, app FROM tasks INDEXED BY tasks_by_run
             WHERE run IN (SELECT value FROM json_each(?)) AND app <> ''";
        for (run, app) in db.query_all(sql, [List(runs)], |row| row.try_into())? {
            apps.entry(run).or_default().push(app);
        }
    }
    Ok(apps)
}
