//! Compares the store with what the workload and the kernel say.

use std::collections::BTreeMap;
use std::time::SystemTime;

use sidelight_proto::v1::{CpuAccuracy, GapReason, ListRunsRequest, Run};
use sidelight_tests::{Output, assert_near, until};

use crate::faults::blind_spots::BlindSpots;
use crate::faults::client::Client;
use crate::faults::rig::ROTATING;
use crate::faults::witness::Witness;
use crate::faults::workload::{Truth, Workload};

/// For sums of floating-point numbers.
pub(crate) const ROUNDING: f64 = 1e-6;
/// A killed container's processes run on for a moment after the stand-in has taken their account.
const KILLING_SECONDS: f64 = 0.03;
/// The shell and `/proc` round a process's four figures differently.
const TICKS_SECONDS: f64 = 0.04;

#[derive(Debug, Default)]
pub(crate) struct Totals {
    pub(crate) runs: usize,
    pub(crate) nested_runs: usize,
    pub(crate) exact_runs: usize,
    pub(crate) unmeasured_runs: usize,
    /// Those that no fault can have cost anything, and so were held to their own accounts.
    pub(crate) watched_runs: usize,
    /// Those whose history or output is said to be damaged.
    pub(crate) damaged_runs: usize,
    pub(crate) printed_bytes: usize,
    pub(crate) stored_bytes: usize,
    pub(crate) gaps: usize,
    pub(crate) kernel_cpu_seconds: f64,
    pub(crate) stored_cpu_seconds: f64,
    pub(crate) history_cpu_seconds: f64,
    /// What runs say that history lacks.
    pub(crate) outside_cpu_seconds: f64,
}

/// A workload, and the aggregators that its sidecars report to.
pub(crate) trait Audited {
    fn workload(&self) -> &Workload;
    /// One for each aggregator.
    fn clients(&self) -> &[Client];
    fn cut_off_sidecars(&self);
    fn blind_spots(&self) -> Option<&BlindSpots> {
        None
    }
    /// The first release did not store how much of a run's total its history lacks.
    fn began_on_first_release(&self) -> bool {
        false
    }
}

/// Waits until the workload has ended and the store has caught up, and then checks every run as each
/// aggregator gives it. It leaves the sidecars cut off.
pub(crate) async fn audit(rig: &impl Audited, witnesses: impl IntoIterator<Item = &mut Witness>) -> Totals {
    let first = &rig.clients()[0];
    let unsettled = async || {
        let (runs, mut truth) = (first.runs().await, rig.workload().truth());
        truth.retain(|id, truth| {
            let is_running = truth.cpu_seconds.is_none() && !truth.printed.is_empty();
            is_running || runs.get(id).is_none_or(|run| run.ended_at.is_none())
        });
        let describe = |(id, truth): (String, Truth)| {
            let (agent, parent, bytes) = (truth.agent, truth.parent, truth.printed.len());
            format!(
                "{id} of {parent:?} on agent {agent} printed {bytes} bytes, and is stored as {:?}",
                runs.get(&id)
            )
        };
        truth.into_iter().map(describe).collect::<Vec<_>>()
    };
    until(unsettled, Vec::is_empty).await;
    let (truth, mut witnesses) = (rig.workload().truth(), Vec::from_iter(witnesses));
    for witness in &mut witnesses {
        witness.until_ended(&truth.keys().collect::<Vec<_>>()).await;
        witness.look(first).await;
    }
    // History ends at the newest time of the agents that report, which hides what a fast clock filed.
    rig.cut_off_sidecars();
    let mut all = Vec::new();
    for client in rig.clients() {
        client.until_reporting(0).await;
        all.push(check_runs(client, &truth, &witnesses, rig).await);
    }
    for other in &all[1..] {
        assert_near(Some(other.stored_cpu_seconds), all[0].stored_cpu_seconds, ROUNDING);
        assert_near(Some(other.history_cpu_seconds), all[0].history_cpu_seconds, ROUNDING);
    }
    all.swap_remove(0)
}

async fn check_runs(
    client: &Client,
    truth: &BTreeMap<String, Truth>,
    witnesses: &[&mut Witness],
    rig: &impl Audited,
) -> Totals {
    let (mut runs, blind_spots) = (client.runs().await, rig.blind_spots());
    for run in runs.values_mut().filter(|_| rig.began_on_first_release()) {
        // So history must have all of it.
        run.cpu_seconds_outside_history.get_or_insert(0.0);
    }
    assert!(runs.keys().eq(truth.keys()), "the store has runs that never were: {runs:#?}");
    let mut totals = Totals { runs: runs.len(), ..Totals::default() };
    for (run, truth) in runs.values().zip(truth.values()) {
        let id = &run.container_id;
        let output = client.output(id).await;
        let (history, is_history_damaged) = client.history_with_damage(&[("run", id)]).await.unwrap();
        check_total(run, truth);
        // A nested run with no counters of its own is shown its parent's history.
        let parent = truth.parent.as_ref().filter(|_| run.cpu_seconds.is_none()).map(|parent| &runs[parent]);
        check_history(parent.unwrap_or(run), history, is_history_damaged || parent.is_some());
        let mut was_heard_whole = false;
        for witness in witnesses {
            let heard = &witness.heard.lock().unwrap().outputs[id];
            check_output(id, heard, truth);
            let is_same = (&heard.bytes, &heard.gaps) == (&output.bytes, &output.gaps);
            assert!(is_same || is_damaged(&output), "{id} reads otherwise than it did");
            if !is_damaged(heard) {
                check_damage(id, &output, heard);
                was_heard_whole = true;
            }
        }
        if !was_heard_whole {
            check_output(id, &output, truth);
        }
        if let Some(blind_spots) = blind_spots {
            totals.watched_runs +=
                usize::from(check_watched(run, truth, blind_spots, witnesses[0].ends_seen[id]));
        }

        totals.damaged_runs += usize::from(is_history_damaged || is_damaged(&output));
        totals.printed_bytes += truth.printed.len();
        totals.stored_bytes += output.bytes.len();
        totals.gaps += output.gaps.len();
        if truth.parent.is_some() {
            totals.nested_runs += 1;
            continue;
        }
        totals.exact_runs += usize::from(run.cpu_accuracy() == CpuAccuracy::Exact);
        totals.unmeasured_runs += usize::from(run.cpu_seconds.is_none());
        totals.kernel_cpu_seconds += truth.cpu_seconds.unwrap_or(0.0);
        totals.stored_cpu_seconds += run.cpu_seconds.unwrap_or(0.0);
        totals.outside_cpu_seconds += run.cpu_seconds_outside_history.unwrap_or(0.0);
    }
    let was_damaged = blind_spots.is_some_and(|blind_spots| !blind_spots.damaged_blocks.is_empty());
    assert!(totals.damaged_runs == 0 || was_damaged && client.reports_damage().await);
    // The cluster's sums are in the database, so no damaged block costs them anything.
    totals.history_cpu_seconds = client.history(&[]).await;
    assert_near(
        Some(totals.history_cpu_seconds + totals.outside_cpu_seconds),
        totals.stored_cpu_seconds,
        ROUNDING,
    );
    let summed =
        client.usage().list_runs(ListRunsRequest::default()).await.unwrap().into_inner().totals.unwrap();
    assert_eq!(summed.runs as usize, totals.runs);
    assert_near(summed.cpu_seconds.or(Some(0.0)), totals.stored_cpu_seconds, ROUNDING);
    totals
}

/// A total is the kernel's, or says that it is not and is no more than that.
fn check_total(run: &Run, truth: &Truth) {
    let (stored, kernel) = (run.cpu_seconds.unwrap_or(0.0), truth.cpu_seconds.unwrap_or(0.0));
    assert_eq!(run.parent_container_id, truth.parent.clone().unwrap_or_default(), "{run:?}");
    if truth.has_cgroups && run.cpu_accuracy() == CpuAccuracy::Exact {
        return assert!((stored - kernel).abs() <= ROUNDING, "the kernel counted {kernel} s for {run:?}");
    }
    let accuracy = run.cpu_seconds.map_or(CpuAccuracy::Unmeasured, |_| CpuAccuracy::LowerBound);
    assert_eq!(run.cpu_accuracy(), accuracy, "{run:?}");
    let ended_by_itself = truth.finished && matches!(run.executor_exit_code, Some(0 | 1));
    let slack = if ended_by_itself { ROUNDING } else { KILLING_SECONDS };
    assert!(stored <= kernel + slack, "the kernel counted only {kernel} s for {run:?}");
}

/// History has all of a run's total but for what the run says that it lacks, unless it `may_be_short`.
fn check_history(run: &Run, history: f64, may_be_short: bool) {
    let due = run.cpu_seconds.map_or(0.0, |seconds| seconds - run.cpu_seconds_outside_history.unwrap());
    let is_right = history <= due + ROUNDING && (may_be_short || history >= due - ROUNDING);
    assert!(is_right, "history has {history} s for {run:?}");
}

/// With no fault to explain it, nothing of a command task may be lacking. Says whether its total was checked.
fn check_watched(run: &Run, truth: &Truth, blind_spots: &BlindSpots, delivered: SystemTime) -> bool {
    if !run.executor_id.starts_with("job-") {
        return false;
    }
    let is_watched = |time: &SystemTime| !blind_spots.outages.touch(truth.agent, *time..delivered);
    if truth.began.is_some_and(|time| is_watched(&time) && !blind_spots.skewed.touch(truth.agent, time..time))
    {
        assert_eq!(run.cpu_seconds_outside_history, Some(0.0), "{run:?}");
    }
    let Some((_, seconds)) = truth.own_account.filter(|(time, _)| is_watched(time)) else { return false };
    assert!(
        run.cpu_seconds >= Some(seconds - TICKS_SECONDS),
        "its own shell counted {seconds} s for {run:?}"
    );
    true
}

fn is_damaged(output: &Output) -> bool {
    output.gaps.iter().any(|(_, gap)| gap.reason() == GapReason::Damaged)
}

/// Outside its damage, `output` must match position for position what was `heard` before the damage.
fn check_damage(id: &str, output: &Output, heard: &Output) {
    let (now, before) = (positions(output), positions(heard));
    let is_kept = |(now, before): (&_, &_)| now == before || *now == Err(GapReason::Damaged);
    assert!(now.len() == before.len() && now.iter().zip(&before).all(is_kept), "{id}: {:?}", output.gaps);
    assert_eq!(output.end.as_ref().unwrap().complete, output.gaps.is_empty(), "{id}");
}

/// The byte or the gap at each offset. A gap without a length takes one.
fn positions(output: &Output) -> Vec<Result<u8, GapReason>> {
    let mut all: Vec<_> = output.bytes.iter().copied().map(Ok).collect();
    for (at, gap) in output.gaps.iter().rev() {
        all.splice(*at..*at, vec![Err(gap.reason()); gap.length.unwrap_or(1) as usize]);
    }
    all
}

/// Every byte that was printed must be there once and in order, or lie in a gap.
fn check_output(id: &str, output: &Output, truth: &Truth) {
    let is_explained =
        |reason| reason == GapReason::Damaged || truth.agent == ROTATING && reason == GapReason::Rotated;
    assert!(output.gaps.iter().all(|(_, gap)| is_explained(gap.reason())), "{id}: {:?}", output.gaps);
    assert_eq!(output.end.as_ref().unwrap().complete, output.gaps.is_empty(), "{id}");
    let last_line = truth.printed.split_inclusive(|byte| *byte == b'\n').next_back().unwrap_or_default();
    let but_last_line = &truth.printed[..truth.printed.len() - last_line.len()];
    let fits = |printed| is_account_of(printed, output, 0, 0, truth.agent == ROTATING);
    assert!(
        fits(&truth.printed) || !truth.finished && fits(but_last_line),
        "{id} printed {} bytes, which are not the {} stored with the gaps {:?}",
        truth.printed.len(),
        output.bytes.len(),
        output.gaps
    );
}

/// Whether `printed` is the output from its byte `from` and its gap number `gap` on.
fn is_account_of(printed: &[u8], output: &Output, from: usize, gap: usize, may_hide_gaps: bool) -> bool {
    let Some((until, found)) = output.gaps.get(gap) else { return printed == &output.bytes[from..] };
    let Some(rest) = printed.strip_prefix(&output.bytes[from..*until]) else { return false };
    // Damage can hide gaps without a length, each of which took one position.
    let most = if may_hide_gaps && found.reason() == GapReason::Damaged { None } else { found.length };
    let mut lengths = found.length.unwrap_or(0) as usize..=most.map_or(rest.len(), |length| length as usize);
    lengths.any(|length| {
        rest.get(length..).is_some_and(|rest| is_account_of(rest, output, *until, gap + 1, may_hide_gaps))
    })
}

/// Lets the service idle until the store has all that it says it used, gives that, and ends it.
pub(crate) async fn settle_service(rig: &impl Audited, container_id: &str) -> f64 {
    let used = rig.workload().rest_service(container_id).await;
    let stored = async || rig.clients()[0].runs().await.remove(container_id).and_then(|run| run.cpu_seconds);
    until(stored, |stored| stored.is_some_and(|stored| stored >= used - TICKS_SECONDS)).await;
    rig.workload().end_service();
    used
}

/// Starts the service, and waits until history has some of its CPU time.
pub(crate) async fn measured_service(rig: &impl Audited, agent: usize) -> String {
    let id = rig.workload().service(agent).await;
    until(async || rig.clients()[0].history(&[("run", &id)]).await, |seconds| *seconds > 0.0).await;
    id
}

/// Checks that history lacks none of an ended run's CPU time.
pub(crate) async fn assert_all_in_history(rig: &impl Audited, container_id: &str) {
    let client = &rig.clients()[0];
    let seconds = client.runs().await[container_id].cpu_seconds;
    let (history, is_damaged) = client.history_with_damage(&[("run", container_id)]).await.unwrap();
    // Its app's sums are not in blocks.
    assert_near(
        seconds,
        if is_damaged { client.history(&[("app", "service")]).await } else { history },
        ROUNDING,
    );
}
