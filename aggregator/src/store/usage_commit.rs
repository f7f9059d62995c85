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
    let batches =
        || commits.iter().filter_map(|commit| Some((commit.fence.agent, commit.interval_log.as_ref()?)));
    db.execute_set(
        "INSERT INTO usage_batches (agent, start_ms, end_ms, intervals) VALUES (?, ?, ?, ?)",
        batches().map(|(agent, (span, log))| (agent, span.start, span.end, log)),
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
    for (commit, span) in commits.iter().zip(&mut spans) {
        if span.is_none() || !are_all_stored {
            *span = note_any_reports(db, commit.fence.agent, &commit.reports)?;
        }
    }
    Ok(spans)
}

fn note_any_reports(db: &Connection, agent: i64, reports: &CoverageSpans) -> Result<Option<Span>> {
    let mut reported = None;
    for span in &reports.reported {
        reported = Some(extend_span(db, agent, SpanKind::Reported, span, reports.stale_after_ms)?);
    }
    for (span_kind, spans) in
        [(SpanKind::Measured, &reports.measured), (SpanKind::Listed, &reports.unmeasured)]
    {
        for span in spans.iter().filter(|span| reported.as_ref().is_none_or(|it| is_outside(span, it))) {
            extend_span(db, agent, span_kind, span, 0)?;
        }
    }
    Ok(reported)
}

fn is_outside(span: &Span, reported: &Span) -> bool {
    span.start < reported.start || span.end > reported.end
}

/// Stores a span, as part of one that ends up to `gap_ms` before it if there is one. Gives the whole.
fn extend_span(db: &Connection, agent: i64, span_kind: SpanKind, span: &Span, gap_ms: i64) -> Result<Span> {
    let (kind, start, end) = (span_kind as i64, span.start, span.end);
    let sql = "SELECT start_ms, end_ms FROM reporting_spans WHERE agent = ? AND kind = ? AND start_ms <= ?
             ORDER BY start_ms DESC LIMIT 1";
    let before: Option<(i64, i64)> = db.query_optional(sql, [agent, kind, start], |row| row.try_into())?;
    if let Some((start, end_before)) = before.filter(|(_, end_before)| end_before + gap_ms >= start) {
        let end = end.max(end_before);
        let sql = "UPDATE reporting_spans SET end_ms = ? WHERE agent = ? AND kind = ? AND start_ms = ?";
        db.execute(sql, [end, agent, kind, start])?;
        return Ok(start..end);
    }
    let sql = "INSERT INTO reporting_spans SELECT id, ?, ?, ?, agent_id, hostname FROM agents WHERE id = ?";
    db.execute(sql, [kind, start, end, agent])?;
    Ok(start..end)
}
