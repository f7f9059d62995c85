//! The table of runs, and the notes under it.

use anstyle::Style;
use sidelight_proto::v1::{
    Cause, CpuAccuracy, CrashLoop, ListRunsResponse, Run, RunTotals, UnmeasuredReason,
};

use crate::commands::describe::{self, cpu_seconds as cpu};
use crate::terminal::table::{Cell, Table};
use crate::terminal::text::{self, count, name_or};
use crate::terminal::{BOLD, DIM, ERROR, PLAIN, SUCCESS, WARNING, paint, units};

pub(super) const PARTIAL: &str = "This leaves out older runs: there were too many to go through, or an upgrade has yet to \
    give them causes. Narrow --since and --until.";

/// The columns that are shown without `--wide`.
const NARROW_COLUMNS: usize = 8;

/// What a process exits with after SIGKILL.
const KILLED_EXIT_CODE: i32 = 137;

/// `doctor` judges the host as it is now, so it knows nothing of the first two.
const OTHER_UNMEASURED_REASONS: &str =
    "in a parent's cgroups, over while the sidecar was down, or as `sidelight doctor` says.";

pub(super) fn render(answer: &ListRunsResponse, wide: bool, width: Option<usize>) -> String {
    if answer.runs.is_empty() {
        return "No run matches.\n".to_owned();
    }
    let rows: Vec<_> = answer.runs.iter().map(|run| cells(run, wide)).collect();
    let titles = rows[0].iter().map(|(title, _)| title).take(if wide { usize::MAX } else { NARROW_COLUMNS });
    let mut table = Table::new(titles).optional([5, 3, 6]);
    rows.into_iter().for_each(|row| table.row(row.into_iter().map(|(_, cell)| cell)));
    let totals = answer.totals.unwrap_or_default();
    table.row(total_cells(&totals).map(|cell| cell.styled(BOLD)));

    let mut notes = Vec::new();
    if totals.partial {
        notes.push(paint(WARNING, PARTIAL));
    } else if answer.runs.len() < totals.runs as usize {
        let shown = answer.runs.len();
        notes.push(paint(
            DIM,
            format!("The first {shown} are shown, and the total holds them all. -n 0 shows every run."),
        ));
    }
    if totals.cpu_accuracy() == CpuAccuracy::LowerBound {
        notes.push(paint(
            DIM,
            "≥ is a lower bound: the run is live, or the kernel's final count was not read.",
        ));
    }
    if totals.unmeasured_runs > 0 {
        notes.extend(unmeasured_notes(&answer.runs, totals.unmeasured_runs).map(|note| paint(WARNING, note)));
    }
    if !answer.causes.is_empty() {
        let counts =
            answer.causes.iter().map(|it| format!("{} {}", it.runs, describe::cause_word(it.cause())));
        notes.push(format!(
            "By cause: {}. `sidelight explain TASK` says more.",
            counts.collect::<Vec<_>>().join(", ")
        ));
    }
    notes.extend(answer.crash_loops.iter().map(crash_loop));
    let gap = if notes.is_empty() { "" } else { "\n" };
    format!("{}{gap}{}{gap}", table.render(width), notes.join("\n"))
}

/// One line for each reason that the runs shown give, and one for the rest of the `total`.
fn unmeasured_notes(runs: &[Run], total: u32) -> impl Iterator<Item = String> {
    let reasons = [
        (UnmeasuredReason::NotSeen, "over before a sidecar saw it, as when the sidecar was down."),
        (UnmeasuredReason::NeverStarted, "the container never started."),
        (UnmeasuredReason::CgroupsHidden, "the sidecar could not see Docker's cgroups; give it the host's."),
        (
            UnmeasuredReason::ProcessesHidden,
            "the sidecar could not see Docker's processes; give it the host's pid namespace.",
        ),
        (UnmeasuredReason::NotMatched, "no Docker container was seen to have the run's sandbox mounted."),
    ];
    let counts = reasons.map(|(reason, why)| {
        (runs.iter().filter(|run| run.unmeasured_reason() == reason).count() as u32, why)
    });
    let rest = total.saturating_sub(counts.iter().map(|(runs, _)| runs).sum());
    let lines = counts.into_iter().chain([(rest, OTHER_UNMEASURED_REASONS)]).filter(|(runs, _)| *runs > 0);
    lines.map(|(runs, why)| format!("No CPU reading for {}: {why}", count(runs, "run")))
}

/// Each column's title and cell.
fn cells(run: &Run, wide: bool) -> Vec<(&'static str, Cell)> {
    let (state, style) = state(run);
    let end = run.ended_at.or_else(|| (!run.agent_silent).then(units::now));
    // A run that is known only by its last status has that one time for both.
    let took = run
        .started_at
        .zip(end)
        .filter(|(start, end)| start != end)
        .map(|(start, end)| units::duration(units::seconds_between(start, end)));
    let source = run.source().as_str_name();
    vec![
        ("RUN", if wide { &run.container_id } else { describe::short_id(&run.container_id) }.into()),
        ("TASK", task(run).into()),
        ("STARTED", units::timestamp(run.started_at).into()),
        ("TOOK", Cell::number(took.as_deref().unwrap_or(units::UNKNOWN))),
        ("CPU-SECS", Cell::number(cpu(run.cpu_seconds, run.cpu_accuracy()))),
        ("%ALLOC", Cell::number(units::percent(run.cpu_percent_of_allocated))),
        ("PEAK-RSS", Cell::number(units::bytes(run.peak_rss_bytes))),
        ("STATE", Cell::from(state).styled(style)),
        ("MEAN-RSS", Cell::number(units::bytes(run.mean_rss_bytes))),
        ("%ALLOC", Cell::number(units::percent(run.memory_percent_of_allocated))),
        ("PEAK-TOTAL", Cell::number(units::bytes(run.peak_total_bytes))),
        ("THROTTLED", Cell::number(units::percent(run.cpu_throttled_percent))),
        (
            "SOURCE",
            if run.source == 0 { units::UNKNOWN.into() } else { describe::enum_label(source, "").into() },
        ),
        ("FRAMEWORK", name_or(&run.framework_name, &run.framework_id).into()),
        ("EXECUTOR", (&run.executor_id).into()),
        ("AGENT", name_or(&run.hostname, &run.agent_id).into()),
        ("MESSAGE", run.tasks.last().map_or("", |task| &task.message).into()),
        ("SUMMARY", run.outcome.as_ref().map_or("", |outcome| &outcome.summary).into()),
    ]
}

fn total_cells(totals: &RunTotals) -> [Cell; NARROW_COLUMNS] {
    let counts = [
        (totals.live_runs, "live"),
        (totals.failed_runs, "failed"),
        (totals.oom_killed_runs, "out of memory"),
    ];
    let states: Vec<_> =
        counts.iter().filter(|(runs, _)| *runs > 0).map(|(runs, what)| format!("{runs} {what}")).collect();
    [
        "TOTAL".into(),
        count(totals.runs, "run").into(),
        "".into(),
        "".into(),
        Cell::number(cpu(totals.cpu_seconds, totals.cpu_accuracy())),
        "".into(),
        Cell::number(units::bytes(totals.peak_rss_bytes)),
        states.join(", ").into(),
    ]
}

fn task(run: &Run) -> String {
    match run.tasks.as_slice() {
        [] => format!("(executor {})", run.executor_id),
        [only] => only.task_id.clone(),
        [earlier @ .., newest] => format!("{} (+{})", newest.task_id, earlier.len()),
    }
}

fn state(run: &Run) -> (String, Style) {
    const UNFINISHED: [&str; 5] = ["", "TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING"];
    let failure = run.outcome.as_ref().filter(|outcome| outcome.failed);
    // The state and the exit code say it for the other causes.
    if let Some(outcome) =
        failure.filter(|it| !matches!(it.cause(), Cause::ExitCode | Cause::OutOfMemory | Cause::Unknown))
    {
        let what = if run.ended_at.is_none() && outcome.cause() == Cause::AgentLost {
            "unreachable"
        } else {
            "failed"
        };
        let signal = outcome.signal.map(|number| format!(" {number}")).unwrap_or_default();
        return (
            format!("{what}, {}{signal}", describe::enum_label(outcome.cause().as_str_name(), "CAUSE_")),
            ERROR,
        );
    }
    if run.ended_at.is_none() && failure.is_some() {
        return ("live, with a failed task".to_owned(), ERROR);
    }
    if run.ended_at.is_none() {
        return if run.agent_silent {
            ("agent silent".to_owned(), WARNING)
        } else {
            ("running".to_owned(), SUCCESS)
        };
    }
    // The last state that was heard can be older than the run's end.
    let task = run.tasks.last().filter(|task| !UNFINISHED.contains(&task.state.as_str()));
    let mut state = task.map_or_else(|| "ended".to_owned(), describe::task_state);
    if run.oom_killed && !state.contains("out of memory") {
        state += ", out of memory";
    }
    let failed_code =
        task.filter(|task| task.state == "TASK_FAILED").map(|task| task.exit_code.or(run.executor_exit_code));
    if run.oom_unknown && failed_code == Some(Some(KILLED_EXIT_CODE)) {
        state += ", perhaps out of memory";
    }
    let crash = run.executor_exit_code.filter(|&code| code != 0);
    if let Some(code) = crash.filter(|_| task.is_none_or(|task| task.exit_code.is_none())) {
        state += &format!(", executor exit {code}");
    }
    let failed = run.oom_killed || crash.is_some() || task.is_some_and(|task| task.state == "TASK_FAILED");
    (state, if failed { ERROR } else { PLAIN })
}

fn crash_loop(found: &CrashLoop) -> String {
    let what = if found.executor_id.is_empty() {
        format!("app {}", found.app)
    } else {
        format!("executor {}", found.executor_id)
    };
    let last = units::timestamp(found.last_failure_at);
    let text = format!("Crash loop: {what} failed {} times in ten minutes, last at {last}.", found.failures);
    paint(ERROR, text::escape(&text))
}

#[cfg(test)]
mod tests {
    use sidelight_proto::time::Timestamp;
    use sidelight_proto::v1::Task;

    use super::*;

    fn ended(state: &str, exit_code: Option<i32>, executor_exit_code: Option<i32>) -> Run {
        let tasks = vec![Task { state: state.to_owned(), exit_code, ..Default::default() }];
        Run { ended_at: Some(Timestamp::default()), tasks, executor_exit_code, ..Default::default() }
    }

    #[test]
    fn the_state_says_how_a_run_ended_as_far_as_is_known() {
        for (run, expected) in [
            (ended("TASK_FAILED", Some(3), Some(0)), "failed, exit 3"),
            (ended("TASK_FINISHED", Some(0), Some(0)), "finished"),
            (ended("TASK_RUNNING", None, Some(1)), "ended, executor exit 1"),
            (Run { oom_killed: true, ..ended("TASK_FAILED", None, None) }, "failed, out of memory"),
            (
                Run { oom_unknown: true, ..ended("TASK_FAILED", Some(137), None) },
                "failed, exit 137, perhaps out of memory",
            ),
            (Run { oom_unknown: true, ..ended("TASK_FAILED", Some(1), None) }, "failed, exit 1"),
            (Run { agent_silent: true, ..Default::default() }, "agent silent"),
        ] {
            assert_eq!(state(&run).0, expected);
        }
    }

    #[test]
    fn a_run_known_by_one_timestamp_has_no_duration_and_its_missing_figure_is_explained() {
        let run = Run { started_at: Some(Timestamp::default()), ..ended("TASK_FAILED", None, None) };
        let totals = Some(RunTotals { runs: 1, unmeasured_runs: 1, ..Default::default() });
        let table = render(&ListRunsResponse { runs: vec![run], totals, ..Default::default() }, false, None);
        assert!(!table.contains(" 0s ") && table.contains(OTHER_UNMEASURED_REASONS), "{table}");
    }

    #[test]
    fn each_known_reason_for_a_missing_figure_has_its_own_line() {
        let run = Run { unmeasured_reason: UnmeasuredReason::NeverStarted.into(), ..Run::default() };
        let notes: Vec<_> = unmeasured_notes(&[run.clone(), run], 3).collect();
        let rest = format!("No CPU reading for 1 run: {OTHER_UNMEASURED_REASONS}");
        assert_eq!(notes, ["No CPU reading for 2 runs: the container never started.", &rest]);
    }

    #[test]
    fn a_partial_total_does_not_claim_to_hold_every_run() {
        let totals = Some(RunTotals { runs: 9, partial: true, ..Default::default() });
        let runs = vec![ended("TASK_FINISHED", None, None)];
        let table = render(&ListRunsResponse { runs, totals, ..Default::default() }, false, None);
        assert!(table.contains("leaves out older runs") && !table.contains("holds them all"), "{table}");
    }

    #[test]
    fn only_an_exact_total_goes_unmarked() {
        assert_eq!(cpu(Some(0.32), CpuAccuracy::Exact), "0.320");
        assert_eq!(cpu(Some(0.32), CpuAccuracy::LowerBound), "≥0.320");
        assert_eq!(cpu(None, CpuAccuracy::Unmeasured), "-");
    }
}
