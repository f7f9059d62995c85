//! Says what a search could not look at.

use std::collections::BTreeMap;

use sidelight_proto::ingest::v1::RunKind;
use sidelight_proto::v1::{GapReason, NotSearched, Source};

use crate::model::{HashMap, OutputPolicy, Result, Selection};
use crate::query::output::{OutputQueries, attempt};
use crate::store::RunSearch;
use crate::store::output_search::{ArchivedFile, Scope};

/// The newest selected runs that are checked.
const MAX_RUNS: usize = 2000;

/// For each reason and its words: how many files, and one of them.
#[derive(Default)]
pub(super) struct Unsearched(BTreeMap<(GapReason, &'static str), (usize, Source)>, Option<NotSearched>);

impl Unsearched {
    pub(super) fn add(&mut self, reason: GapReason, source: Source) {
        let words = match reason {
            GapReason::Expired => "has passed retention",
            GapReason::Evicted => "gave way when the archive ran out of space",
            GapReason::Damaged => "is in a damaged block",
            GapReason::NotArchived => {
                "is not archived; `sidelight logs --grep` reads one task's from its sandbox"
            }
            _ => "never reached the archive; `sidelight logs` shows where and why",
        };
        self.0.entry((reason, words)).or_insert((0, source)).0 += 1;
    }

    /// Adds what the store knows of the selected runs.
    pub(super) async fn check_runs(
        &mut self,
        service: &OutputQueries,
        selection: &Selection,
        scope: &Scope,
    ) -> Result<()> {
        let (since_ms, until_ms) =
            (Some(scope.span.start).filter(|ms| *ms > 0), Some(scope.span.end).filter(|ms| *ms < i64::MAX));
        let search = RunSearch { selection: selection.clone(), since_ms, until_ms, ..RunSearch::default() };
        let runs = service.store.find_runs(search, None, MAX_RUNS + 1).await?;
        let archived = service.store.archived_files(runs.iter().map(|(_, run)| run.key()).collect()).await?;
        let archived: HashMap<_, _> = archived.iter().map(|it| ((it.run_key, &it.file), it)).collect();
        for (_, run) in runs.iter().filter(|(_, run)| run.record.kind() != RunKind::NoContainer) {
            let is_hidden = service.config.output.policy(&run.record) == OutputPolicy::Off;
            for file in &scope.files {
                let source = || attempt::source(run, attempt::only_task(run, selection), file);
                let Some(ArchivedFile { has_gap, has_ended, lost, .. }) =
                    archived.get(&(run.key(), file)).filter(|_| !is_hidden)
                else {
                    self.add(GapReason::NotArchived, source());
                    continue;
                };
                lost.iter()
                    .filter(|(_, ms)| *ms >= scope.span.start)
                    .for_each(|(reason, _)| self.add(*reason, source()));
                if *has_gap {
                    self.add(GapReason::Unspecified, source());
                }
                if !has_ended && run.ended_at_ms().is_some() {
                    self.0
                        .entry((GapReason::Unspecified, "may still be on its way from the agent"))
                        .or_insert_with(|| (0, source()))
                        .0 += 1;
                }
            }
        }
        self.1 = (runs.len() > MAX_RUNS).then(|| NotSearched {
            summary: format!("All archived output was searched, but only the newest {MAX_RUNS} runs were checked for output that is missing. Select fewer to check them all."),
            ..NotSearched::default()
        });
        Ok(())
    }

    pub(super) fn into_api(self) -> Vec<NotSearched> {
        let describe = |((reason, words), (count, example)): ((GapReason, &str), (usize, Source))| {
            let what = match (count, reason) {
                (1, _) => "Some output".to_owned(),
                (_, GapReason::Damaged) => format!("Output in {count} places"),
                _ => format!("Output of {count} files"),
            };
            NotSearched {
                reason: reason.into(),
                example: Some(example),
                summary: format!("{what} was not searched, as it {words}."),
            }
        };
        self.0.into_iter().map(describe).chain(self.1).collect()
    }
}
