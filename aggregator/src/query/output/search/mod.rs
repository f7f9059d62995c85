//! `SearchOutput`: goes back through the archive a block at a time, and reads only what the filters let through.

mod context;
mod findings;
mod matching;
mod pattern;
#[cfg(test)]
mod tests;
mod unsearched;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message;
use sidelight_proto::time::{from_ms, to_ms};
use sidelight_proto::v1::{GapReason, Match, SearchOutputRequest, SearchOutputResponse, Source};

use tokio_util::sync::CancellationToken;

use self::findings::Findings;
use self::matching::Position;
use self::pattern::Pattern;
use self::unsearched::Unsearched;
use super::{OutputQueries, attempt, scan};
use crate::codec::output_passage::passages;
use crate::codec::{Entry, PAGE_BYTES, Segment};
use crate::model::{CallError, Caller, HashSet, Selection, bounded, paging};
use crate::store::background::{low_priority, offload};
use crate::store::output_search::{Candidate, Scope};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 10_000;
const MAX_PAGE_WITH_CONTEXT: usize = 200;
const MAX_CONTEXT_LINES: f64 = 50.0;
/// The output that is searched between two looks at the caller, the page and the clock. The first batch is one page.
const MAX_BATCH_BYTES: u64 = 16 << 20;
/// Batches shrink while they take longer than this, so that a slow pattern does not hold up other searches.
const USUAL_TURN: Duration = Duration::from_millis(100);
/// The time that a page may spend matching. A page ends only between blocks, and a pattern can be too slow for one.
const MAX_WORK: Duration = Duration::from_secs(60);

struct Search<'a> {
    service: &'a OutputQueries,
    selection: Selection,
    scope: Arc<Scope>,
    /// On the first page: the newest sequence number when it began, and the streams that it has met since.
    start: Option<(i64, HashSet<i64>)>,
    batch_bytes: u64,
    worked: Duration,
    unsearched: Unsearched,
}

/// A candidate with all that it takes to search it.
struct Loaded {
    segment: Segment,
    source: Arc<Source>,
    /// Nothing follows it.
    is_last: bool,
    head: Bytes,
    /// It has one of these two.
    stored: Bytes,
    chunks: Vec<Entry>,
}

pub(crate) async fn get(
    service: &Arc<OutputQueries>,
    caller: &Caller,
    request: SearchOutputRequest,
) -> Result<SearchOutputResponse, CallError> {
    let _permit = service.output.search_permits.try_acquire(caller)?;
    super::unless_stopping(&service.shutdown, page(service, caller, request)).await
}

async fn page(
    service: &OutputQueries,
    caller: &Caller,
    request: SearchOutputRequest,
) -> Result<SearchOutputResponse, CallError> {
    let time_limit = bounded("time_limit_seconds", request.time_limit_seconds.unwrap_or(10.0), 0.0, 30.0)?;
    let deadline = Instant::now() + Duration::from_secs_f64(time_limit);
    let context_lines =
        bounded("context_lines", request.context_lines.into(), 0.0, MAX_CONTEXT_LINES)? as usize;
    let step_ms = (bounded("step_seconds", request.step_seconds.unwrap_or(60.0), 10.0, 1e8)? * 1e3) as i64;
    let size = paging::size(
        request.page_size,
        DEFAULT_PAGE,
        if context_lines > 0 { MAX_PAGE_WITH_CONTEXT } else { MAX_PAGE },
    );
    let span = request.since.map_or(0, to_ms)..request.until.map_or(i64::MAX, to_ms);
    if span.is_empty() {
        return Err(CallError::invalid_argument("since must be before until; swap them"));
    }
    let token: Option<Position> = paging::parse_token(&request.page_token)?;
    let (pattern, request) = offload(move || (Pattern::new(&request), request)).await?;
    let (pattern, files) = (pattern?, super::files_to_read(request.file, caller)?);
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    let last_sequence = service.store.output_state().await?.last_sequence;
    let mut search = Search {
        service,
        selection,
        scope: Arc::new(Scope { files, span: span.clone(), need: pattern.need.clone() }),
        start: (token.is_none() && request.until.is_none()).then(|| (last_sequence, HashSet::default())),
        batch_bytes: PAGE_BYTES as u64,
        worked: Duration::ZERO,
        unsearched: Unsearched::default(),
    };
    let before = token.unwrap_or((last_sequence + 1, 0));
    let findings = Findings::new(pattern, span, before, size, request.count.then_some(step_ms));
    let (findings, mut next) = search.run(findings, deadline).await?;

    let (mut answer, mut bytes, mut last) = (findings.counted(), 0, None);
    for (position, found) in findings.newest.iter().rev() {
        let mut line = Match { source: Some(Source::clone(&found.source)), ..found.line.clone() };
        if context_lines > 0 {
            [line.before, line.after] = context::around(service.archive(), found, context_lines).await?;
        }
        bytes += line.encoded_len() + 4;
        if bytes > paging::MAX_PAGE_BYTES {
            next = last;
            break;
        }
        last = line.time.map(|time| (*position, to_ms(time)));
        answer.matches.push(line);
    }
    match next {
        Some((position, time_ms)) => {
            (answer.next_page_token, answer.searched_back_to) =
                (paging::token(&position), Some(from_ms(time_ms.min(sidelight_proto::time::now_ms()))))
        }
        None => search.unsearched.check_runs(service, &search.selection, &search.scope).await?,
    }
    Ok(SearchOutputResponse { not_searched: search.unsearched.into_api(), ..answer })
}

impl Search<'_> {
    /// Also gives the position and the time at which the next page begins, if there is one.
    async fn run(
        &mut self,
        mut findings: Findings,
        deadline: Instant,
    ) -> Result<(Findings, Option<(Position, i64)>), CallError> {
        loop {
            let newest = findings.before.0.saturating_sub((findings.before.1 == 0).into());
            let stretch = self.service.store.output_to_search(self.scope.clone(), newest).await?;
            findings = self.go_through(stretch.candidates, findings).await?;
            if let Some(position) = findings.full_from() {
                let time_ms = findings.newest[&position].line.time.map_or(0, to_ms);
                return Ok((findings, Some((position, time_ms))));
            }
            let Some((sequence, time_ms)) = stretch.earlier else { return Ok((findings, None)) };
            findings.before = (sequence + 1, 0);
            if Instant::now() >= deadline || findings.has_many_counts() {
                return Ok((findings, Some(((sequence + 1, 0), time_ms))));
            }
        }
    }

    /// It stops once no further candidate can have a match that is new enough for the page.
    async fn go_through(
        &mut self,
        candidates: Vec<Candidate>,
        mut findings: Findings,
    ) -> Result<Findings, CallError> {
        let keys = candidates.iter().map(|it| it.run_key).collect();
        let runs = scan::shown_runs(self.service, &self.selection, keys).await?;
        let mut candidates = candidates.into_iter().filter(|it| runs.contains_key(&it.run_key)).peekable();
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            let oldest_wanted = findings.full_from().map_or(0, |(sequence, _)| sequence);
            while bytes < self.batch_bytes
                && let Some(candidate) = candidates.next_if(|it| it.segment.last_sequence >= oldest_wanted)
            {
                let (run, segment) = (&runs[&candidate.run_key], &candidate.segment);
                bytes += (segment.end_offset
                    - segment.line_start.max(segment.start_offset.saturating_sub(PAGE_BYTES as u64)))
                .max(segment.length.into());
                let source = attempt::source(run, attempt::only_task(run, &self.selection), &candidate.file);
                batch.push((candidate, Arc::new(source)));
            }
            if batch.is_empty() {
                return Ok(findings);
            }
            let mut loaded = self.load(batch).await?;
            // What could not be read may have been compacted meanwhile.
            while !loaded.is_empty() {
                let unread;
                (findings, unread) = self.search(loaded, findings).await?;
                loaded = self.load_again(unread).await?;
            }
        }
    }

    async fn load(&mut self, batch: Vec<(Candidate, Arc<Source>)>) -> Result<Vec<Loaded>, CallError> {
        let archive = self.service.archive();
        let stored = archive.stored(&Vec::from_iter(batch.iter().map(|(it, _)| &it.segment))).await?;
        let mut loaded = Vec::new();
        for ((it, source), stored) in batch.into_iter().zip(stored) {
            // A stream that has grown since the search began ended here for it.
            let was_last = self.start.as_mut().is_some_and(|(sequence, met)| {
                met.insert(it.segment.stream) && it.stream_sequence > *sequence
            });
            let is_last = was_last || it.segment.end_offset >= it.stream_size;
            let head = if it.is_compact { Bytes::new() } else { archive.head(&it.segment).await? };
            loaded.push(Loaded { segment: it.segment, source, is_last, head, stored, chunks: it.recent });
        }
        Ok(loaded)
    }

    async fn load_again(&mut self, unread: Vec<Loaded>) -> Result<Vec<Loaded>, CallError> {
        let (archive, mut loaded) = (self.service.archive(), Vec::new());
        for it in unread {
            match archive
                .load(&it.segment)
                .await?
                .and_then(|chunks| (!chunks.is_empty()).then_some(chunks).ok_or(GapReason::Damaged))
            {
                Ok(chunks) => loaded.push(Loaded { head: archive.head(&it.segment).await?, chunks, ..it }),
                Err(reason) => self.unsearched.add(reason, Source::clone(&it.source)),
            }
        }
        Ok(loaded)
    }

    /// Gives back those that could not be read.
    async fn search(
        &mut self,
        mut loaded: Vec<Loaded>,
        mut findings: Findings,
    ) -> Result<(Findings, Vec<Loaded>), CallError> {
        let turn = self.service.output.search_turns.clone().acquire_owned().await;
        let (began, has_left) = (Instant::now(), CancellationToken::new());
        let (deadline, _on_leaving) =
            (began + MAX_WORK.saturating_sub(self.worked), has_left.clone().drop_guard());
        let outcome = low_priority(move || {
            let (_turn, may_go_on) = (turn, || Instant::now() < deadline && !has_left.is_cancelled());
            loaded.retain_mut(|it| it.search(&mut findings, may_go_on).is_none());
            Ok((findings, loaded))
        });
        let outcome = outcome.await?;
        self.worked += began.elapsed();
        let next_bytes =
            if began.elapsed() < USUAL_TURN { 2 * self.batch_bytes } else { self.batch_bytes / 2 };
        self.batch_bytes = next_bytes.clamp(PAGE_BYTES as u64, MAX_BATCH_BYTES);
        if Instant::now() >= deadline {
            return Err(CallError::invalid_argument(
                "the pattern is too slow for this output; simplify it, or select less",
            ));
        }
        Ok(outcome)
    }
}

impl Loaded {
    /// Nothing if it is damaged, or must stop.
    fn search(&mut self, findings: &mut Findings, may_go_on: impl Fn() -> bool) -> Option<()> {
        let stored = if self.chunks.is_empty() { Some(self.segment.passage(&self.stored)?) } else { None };
        let (compact, chunks) = match stored {
            Some(passage) if passage.is_compact() => (Some(passage), Vec::new()),
            Some(passage) => (None, passage.entries),
            None => (None, std::mem::take(&mut self.chunks)),
        };
        for passage in compact.into_iter().chain(passages(self.head.clone(), chunks.into_iter())) {
            may_go_on().then_some(())?;
            let is_last = self.is_last && passage.entries.last()?.end() >= self.segment.end_offset;
            findings.search(self.segment.stream, &self.source, &passage, is_last);
        }
        Some(())
    }
}
