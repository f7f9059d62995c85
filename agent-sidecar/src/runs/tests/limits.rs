//! What the tracker says when it reaches a limit.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use sidelight_mesos::task::Task;
use sidelight_proto::ingest::v1::{RunEnd, RunRecord, UsageWelcome};
use sidelight_proto::text::MAX_LABELS;

use super::{Harness, POSIX};
use crate::handoff::RunNotice;
use crate::limits::LimitLog;
use crate::runs::ledger::EndedRun;
use crate::runs::run::Run;
use crate::runs::service::{MAX_WAITING_NOTICES, enqueue};

/// A run whose tasks each have so many labels of 600 bytes.
fn run_with(tasks: usize, labels: usize) -> Run {
    let mut run = Run::new(Vec::new(), RunRecord { container_id: "c".into(), ..RunRecord::default() }, None);
    for task in 0..tasks {
        let labels = (0..labels).map(|label| (label.to_string(), "x".repeat(600))).collect();
        run.merge_task(&Task { id: task.to_string(), labels, ..Task::default() });
    }
    run
}

fn reports(harness: &Harness, words: &str) -> bool {
    let findings = harness.tracker.findings(Duration::ZERO);
    findings.iter().any(|finding| finding.code == "limit-reached" && finding.problem.contains(words))
}

#[test]
fn a_hundred_long_labels_are_kept_and_any_that_are_left_out_are_reported() {
    let run = run_with(1, 100);
    let labels = &run.record.tasks[0].labels;
    assert_eq!((labels.len(), labels[99].value.len(), run.limits.findings().len()), (100, 600, 0));

    let (mut harness, run) = (Harness::new(POSIX), run_with(1, MAX_LABELS + 1));
    harness.tracker.runs.insert(run.key, run);
    assert!(reports(&harness, "labels were left out"));
}

#[test]
fn runs_that_do_not_fit_the_hello_follow_in_batches() {
    let (mut harness, run) = (Harness::new(POSIX), run_with(150, 100));
    harness.tracker.runs.insert(run.key, run);
    harness.tracker.take_batches(1);
    assert!(harness.tracker.hello_runs(u64::MAX).is_empty());
    harness.tracker.apply_welcome(UsageWelcome::default(), true);
    let batches = harness.tracker.take_batches(10);
    assert_eq!(batches.iter().flat_map(|batch| &batch.runs).map(|run| run.tasks.len()).sum::<usize>(), 150);
}

#[test]
fn an_ended_run_that_is_repeated_without_all_its_tasks_is_reported() {
    let mut harness = Harness::new(POSIX);
    harness.tracker.ended.push_back(EndedRun::from(&run_with(20, 0)));
    assert!(!reports(&harness, "only their last tasks"));
    harness.tracker.resend_records();
    assert!(reports(&harness, "only their last tasks"));
}

#[test]
fn notices_that_are_dropped_are_reported() {
    let notice = |id: usize| RunNotice {
        record: RunRecord {
            container_id: id.to_string(),
            end: Some(RunEnd::default()),
            ..RunRecord::default()
        },
        sandbox: PathBuf::new(),
    };
    let (mut waiting, mut limits) = (VecDeque::new(), LimitLog::default());
    enqueue(&mut waiting, (0..MAX_WAITING_NOTICES).map(notice).collect(), &mut limits);
    assert!(limits.findings().is_empty());
    enqueue(&mut waiting, vec![notice(MAX_WAITING_NOTICES)], &mut limits);
    assert_eq!((waiting.len(), limits.findings().len()), (MAX_WAITING_NOTICES, 1));
}
