//! Commits agents' usage. A group of commits takes the same few statements however large it is.

use std::sync::Arc;

use prost::Message;
use sidelight_proto::ingest::v1::{AgentStatus, RunRecord};

use super::agents::{FencingToken, StreamKind, check_fences};
use super::history::SpanKind;
use super::run_merge::RunUpdate;
use super::sql::Connection;
use super::{Store, changes, lifetimes, run_merge};
use crate::codec::framework_sums::CommitSums;
use crate::codec::usage_change::{Change, Changes};
use crate::codec::{FrameworkSums, Progress};
use crate::model::{LifetimeUsage, Result, Span, StoreError, hull};

/// What a usage stream commits in one piece.
pub(crate) struct UsageCommit {
    pub(crate) fence: FencingToken,
    pub(crate) sequence: u64,
    pub(crate) state_id: String,
    pub(crate) progress: Progress,
    pub(crate) status: Option<AgentStatus>,
    /// Run updates, with the final totals of those that end.
    pub(crate) runs: Vec<(RunRecord, Option<LifetimeUsage>)>,
    /// The packed intervals, with the time that they span.
    pub(crate) interval_log: Option<(Span, Vec<u8>)>,
    /// Packed. The log spans their times.
    pub(crate) details: Vec<u8>,
    pub(crate) reports: CoverageSpans,
    pub(crate) sums: CommitSums,
    /// Now and then, the lifetime totals of every live run, up to and including `interval_log`.
    pub(crate) lifetimes: Option<Vec<(u64, LifetimeUsage)>>,
    /// For the other aggregators, if there can be any.
    pub(crate) change: Option<Change>,
}

/// What a commit tells of an agent, on the agent's clock.
pub(crate) struct CoverageSpans {
    /// When its sidecar had a view of it.
    pub(crate) reported: Vec<Span>,
    /// Reports that are no further apart than this leave no hole.
    pub(crate) stale_after_ms: i64,
    /// The spans of the intervals that have a reading of CPU or RSS. Those of the others are next.
    pub(crate) measured: Vec<Span>,
    pub(crate) unmeasured: Vec<Span>,
    /// The stored span that the stream's last commit extended.
    pub(crate) stored: Option<Span>,
}

impl CoverageSpans {
    /// The stored span as it will be, if making it longer is all that is needed.
    fn continuation(&self) -> Option<Span> {
        let (stored, [new]) = (self.stored.as_ref()?, self.reported.as_slice()) else { return None };
        let whole = hull(stored, new);
        let follows = (stored.start..=stored.end + self.stale_after_ms).contains(&new.start);
        let is_inside = |span: &Span| !is_outside(span, &whole);
        (follows && self.measured.iter().chain(&self.unmeasured).all(is_inside)).then_some(whole)
    }
}

impl Store {
    /// For each commit, gives the span of reports that it has extended, or says that it is fenced.
    pub(crate) async fn commit_usage(
        &self,
        commits: Vec<Arc<UsageCommit>>,
    ) -> Result<Vec<Result<Option<Span>>>> {
        let origin = self.origin();
        // Behind a storm of other writes, the whole cluster's samples would pile up.
        self.write_first(move |db| {
            let fences: Vec<_> = commits.iter().map(|commit| commit.fence).collect();
            let are_newest = check_fences(db, &fences, StreamKind::Usage)?;
            let newest = commits.iter().zip(&are_newest).filter(|(_, is_newest)| **is_newest);
            let mut spans = store(db, origin, newest.map(|(commit, _)| &**commit).collect())?.into_iter();
            let outcome =
                |is_newest: bool| is_newest.then(|| spans.next()).flatten().ok_or(StoreError::Fenced);
            Ok(are_newest.into_iter().map(outcome).collect())
        })
        .await
    }
}

fn store(db: &Connection, origin: i64, commits: Vec<&UsageCommit>) -> Result<Vec<Option<Span>>> {
    let progress = commits.iter().map(|commit| {
        (
            commit.progress.encode_to_vec(),
            commit.status.as_ref().map(Message::encode_to_vec),
            commit.fence.agent,
        )
    });
    db.execute_set("UPDATE agents SET progress = ?, status = coalesce(?, status) WHERE id = ?", progress)?;
    db.execute_set(
        "INSERT INTO positions VALUES (?, ?, ?) ON CONFLICT (agent, state_id) DO UPDATE SET sequence = excluded.sequence",
        commits.iter().map(|commit| (commit.fence.agent, &commit.state_id, commit.sequence as i64)),
    )?;
    let updates = commits.iter().flat_map(|commit| {
        let agent = commit.fence.agent;
        commit.runs.iter().map(move |(record, lifetime)| RunUpdate { agent, record, lifetime: *lifetime })
    });
    run_merge::merge(db, &updates.collect::<Vec<_>>())?;
    let batches = || commits.iter().filter_map(|commit| Some((commit, commit.interval_log.as_ref()?)));
    db.execute_set(
        "INSERT INTO usage_batches (agent, start_ms, end_ms, intervals, details) VALUES (?, ?, ?, ?, ?)",
        batches()
            .map(|(commit, (span, log))| (commit.fence.agent, span.start, span.end, log, &commit.details)),
    )?;
    let span = batches().map(|(_, (span, _))| span.clone()).reduce(|a, b| hull(&a, &b));
    let of_agents =
        commits.iter().filter_map(|commit| Some((commit.fence.agent, commit.lifetimes.as_deref()?)));
    lifetimes::save(db, &of_agents.collect::<Vec<_>>())?;
    let reported = note_reports(db, &commits)?;

    let (mut sums, mut published) = (FrameworkSums::default(), Changes::default());
    for commit in commits {
        sums.add_commit(&commit.sums);
        published.commits.extend(commit.change.clone());
    }
    if let Some(span) = span {
        let sql = "INSERT INTO recent_sums (start_ms, end_ms, sums) VALUES (?, ?, ?)";
        db.execute(sql, (span.start, span.end, sums.pack()?))?;
    }
    changes::publish(db, origin, &published)?;
    Ok(reported)
}

fn note_reports(db: &Connection, commits: &[&UsageCommit]) -> Result<Vec<Option<Span>>> {
    let mut spans: Vec<_> = commits.iter().map(|commit| commit.reports.continuation()).collect();
    let continued =
        commits.iter().zip(&spans).filter_map(|(commit, span)| Some((commit.fence.agent, span.as_ref()?)));
    let changed = db.execute_set(
        "UPDATE reporting_spans SET end_ms = max(end_ms, ?) WHERE agent = ? AND kind = 0 AND start_ms = ?",
        continued.map(|(agent, span)| [span.end, agent, span.start]),
    )?;
    // A span that has expired or moved is rare, and noting a report twice does no harm.
    let are_all_stored = changed == spans.iter().flatten().count();
    let (places, others): (Vec<_>, Vec<_>) =
        spans.iter_mut().zip(commits).filter(|(span, _)| span.is_none() || !are_all_stored).unzip();
    for (place, span) in places.into_iter().zip(note_any_reports(db, &others)?) {
        *place = span;
    }
    Ok(spans)
}

fn note_any_reports(db: &Connection, commits: &[&&UsageCommit]) -> Result<Vec<Option<Span>>> {
    let of_reports = commits.iter().map(|it| NewSpans {
        agent: it.fence.agent,
        gap_ms: it.reports.stale_after_ms,
        spans: it.reports.reported.iter().collect(),
    });
    let reported = extend_spans(db, SpanKind::Reported, &of_reports.collect::<Vec<_>>())?;
    for kind in [SpanKind::Measured, SpanKind::Listed] {
        let outside = commits.iter().zip(&reported).map(|(it, reported)| {
            let spans = if matches!(kind, SpanKind::Measured) {
                &it.reports.measured
            } else {
                &it.reports.unmeasured
            };
            let spans = spans.iter().filter(|span| reported.as_ref().is_none_or(|it| is_outside(span, it)));
            NewSpans { agent: it.fence.agent, gap_ms: 0, spans: spans.collect() }
        });
        extend_spans(db, kind, &outside.collect::<Vec<_>>())?;
    }
    Ok(reported)
}

fn is_outside(span: &Span, reported: &Span) -> bool {
    span.start < reported.start || span.end > reported.end
}

struct NewSpans<'a> {
    agent: i64,
    /// A span becomes part of a stored one that ends up to this long before it.
    gap_ms: i64,
    spans: Vec<&'a Span>,
}

/// Stores the first span of every agent together, then the second, and so on. Gives the whole of each agent's last.
fn extend_spans(db: &Connection, kind: SpanKind, all: &[NewSpans]) -> Result<Vec<Option<Span>>> {
    let (kind, mut wholes) = (kind as i64, vec![None; all.len()]);
    for nth in 0..all.iter().map(|it| it.spans.len()).max().unwrap_or(0) {
        let due: Vec<_> = (0..all.len()).filter_map(|at| Some((at, *all[at].spans.get(nth)?))).collect();
        let mut earlier = vec![None::<(i64, i64)>; due.len()];
        db.query_each(
            "SELECT start_ms, end_ms FROM reporting_spans WHERE agent = ? AND kind = ? AND start_ms <= ?
             ORDER BY start_ms DESC LIMIT 1",
            due.iter().map(|(at, span)| [all[*at].agent, kind, span.start]),
            |index, row| row.try_into().map(|span| earlier[index] = Some(span)),
        )?;
        let (mut longer, mut new) = (Vec::new(), Vec::new());
        for ((at, span), earlier) in due.into_iter().zip(earlier) {
            let (whole, rows) = match earlier.filter(|(_, end)| end + all[at].gap_ms >= span.start) {
                Some((start, end)) => (start..end.max(span.end), &mut longer),
                None => (span.clone(), &mut new),
            };
            rows.push([all[at].agent, kind, whole.start, whole.end]);
            wholes[at] = Some(whole);
        }
        db.execute_set(
            "UPDATE reporting_spans SET end_ms = ?4 WHERE agent = ?1 AND kind = ?2 AND start_ms = ?3",
            longer,
        )?;
        db.execute_each(
            "INSERT INTO reporting_spans SELECT id, ?2, ?3, ?4, agent_id, hostname FROM agents WHERE id = ?1",
            new,
        )?;
    }
    Ok(wholes)
}
