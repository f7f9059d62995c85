//! Finds the apps to advise on: those that run now, and those that have run lately.

use std::collections::{BTreeMap, BTreeSet};

use sidelight_proto::v1::{Selector, UsageRow};

use crate::codec::series::Kind;
use crate::model::apps::names::without_ids;
use crate::model::{Result, Run, Selection};
use crate::query::Queries;
use crate::store::RunSearch;

/// Apps that one answer covers: so many that run, by their allocation of CPU, and so many that do not, by their last run.
pub(super) const MAX_APPS: usize = 200;
/// The newest of an app's frameworks that are looked at.
const MAX_FRAMEWORKS: usize = super::evidence::MAX_RUNS;
/// Ended runs are not in the sums of apps for a while, so this many of the newest are looked at too.
const NEWEST_RUNS: usize = 500;

pub(super) struct App {
    /// The framework that runs it now, or ran it last.
    pub(super) framework_id: String,
    pub(super) framework_name: String,
    pub(super) name: String,
    /// Absent if it has no instance now.
    pub(super) now: Option<UsageRow>,
    /// All frameworks of that name which have run it. Spark registers anew for each job.
    pub(super) framework_ids: Vec<String>,
}

impl App {
    /// All its runs that the caller may see. A narrower selection must not hide the worst of them.
    pub(super) fn all_runs(&self, asked: &Selection) -> Selection {
        let selector = Selector {
            framework: self.framework_ids.clone(),
            app: vec![self.name.clone()],
            ..Selector::default()
        };
        Selection { selector, framework_names: Vec::new(), ..asked.clone() }
    }
}

/// What a framework is called from one registration to the next, and an app's name.
type Lineage = (String, String);

/// For each app: when each of its frameworks last ran it, with that framework's id and name.
#[derive(Default)]
struct Sightings(BTreeMap<Lineage, BTreeSet<(i64, String, String)>>);

fn lineage(framework_id: &str, framework_name: &str, app: &str) -> Lineage {
    let name = Some(without_ids(framework_name)).filter(|name| !name.is_empty());
    (name.unwrap_or_else(|| framework_id.to_owned()), app.to_owned())
}

impl Sightings {
    fn add(&mut self, Run { record, .. }: &Run, last_ms: i64) {
        for task in record.tasks.iter().filter(|task| !task.app.is_empty()) {
            let seen =
                self.0.entry(lineage(&record.framework_id, &record.framework_name, &task.app)).or_default();
            seen.insert((last_ms, record.framework_id.clone(), record.framework_name.clone()));
        }
    }

    fn app(&self, framework_id: String, framework_name: String, name: String, now: Option<UsageRow>) -> App {
        let others = self.0.get(&lineage(&framework_id, &framework_name, &name)).into_iter().flatten().rev();
        let mut framework_ids = vec![framework_id.clone()];
        for (_, id, _) in others {
            if framework_ids.len() < MAX_FRAMEWORKS && !framework_ids.contains(id) {
                framework_ids.push(id.clone());
            }
        }
        App { framework_id, framework_name, name, now, framework_ids }
    }
}

/// Gives the apps, and the number of those that are left out. `rows` are the selection's usage by framework and app.
pub(super) async fn find(
    service: &Queries,
    selection: &Selection,
    mut rows: Vec<UsageRow>,
    since_ms: i64,
) -> Result<(Vec<App>, usize)> {
    let visible =
        Selection { selector: Selector::default(), framework_names: Vec::new(), ..selection.clone() };
    let search = RunSearch {
        selection: selection.clone(),
        since_ms: Some(since_ms),
        live: Some(false),
        ..RunSearch::default()
    };
    let read = service.store.snapshot(move |db| -> Result<Sightings> {
        let mut seen = Sightings::default();
        db.series(Kind::App, search.selection.selector.app.clone(), &(since_ms..i64::MAX), |_, series| {
            Some(series.placeholder())
                .filter(|run| visible.matches(run))
                .inspect(|run| seen.add(run, series.span.end));
        })?;
        db.find_runs(&search, NEWEST_RUNS)?
            .iter()
            .for_each(|run| seen.add(run, run.ended_at_ms().unwrap_or(0)));
        Ok(seen)
    });
    let seen = read.await?;

    rows.retain(|row| row.containers > 0 && row.key.as_ref().is_some_and(|key| !key.app.is_empty()));
    let allocated = |row: &UsageRow| row.cpu.and_then(|cpu| cpu.allocated).unwrap_or(0.0);
    rows.sort_by(|a, b| allocated(b).total_cmp(&allocated(a)).then_with(|| a.name.cmp(&b.name)));
    let of_row = |row: &UsageRow| {
        row.key.as_ref().map(|key| lineage(&key.framework_id, &row.framework_name, &key.app))
    };
    let running: BTreeSet<Lineage> = rows.iter().filter_map(of_row).collect();
    let mut idle: Vec<_> = (seen.0.iter().filter(|(lineage, _)| !running.contains(lineage)))
        .filter_map(|((_, app), seen)| {
            Some((seen.iter().rfind(|(_, id, name)| selection.matches_framework(id, name))?, app))
        })
        .collect();
    idle.sort_by(|a, b| b.cmp(a));
    let left_out = rows.len().saturating_sub(MAX_APPS) + idle.len().saturating_sub(MAX_APPS);

    let live = rows.into_iter().take(MAX_APPS).map(|row| {
        let key = row.key.clone().unwrap_or_default();
        seen.app(key.framework_id, row.framework_name.clone(), key.app, Some(row))
    });
    let idle = idle
        .into_iter()
        .take(MAX_APPS)
        .map(|((_, id, name), app)| seen.app(id.clone(), name.clone(), app.clone(), None));
    Ok((live.chain(idle).collect(), left_out))
}
