//! Blocks of single runs' figures.
//!
//! A block is a file of chunks, each a packed table of rows in order of agent, run and time. The
//! database holds its directory, so one run or agent is read without the rest, and damage costs
//! only the chunks that it touches. Details follow in chunks of their own, which the first release passes over.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use sidelight_proto::ingest::run_key;

use super::packing::{Damaged, Table, join, pack, time_ms, unpack};
use crate::model::{Amounts, DetailRow, Details, Interval, Run, RunUse, Span, Steps, StoreError, Tier, hull};

const CHUNK_ROWS: usize = 4096;
/// One request to the blocks' store reads at most this many chunks.
const CHUNKS_PER_READ: usize = 128;
const SAMPLE_COLUMNS: usize = 2 + Interval::COLUMNS;
const DETAIL_COLUMNS: usize = 3 + Details::COLUMNS;
const STEP_COLUMNS: usize = 5 + Amounts::COLUMNS;

/// A run's position in the order of a block: the hash of its agent's id, then its key.
pub(crate) type RunId = (u32, u64);

pub(crate) fn run_id(run: &Run) -> RunId {
    (agent_hash(&run.record.agent_id), run.key())
}

pub(crate) fn agent_hash(agent_id: &str) -> u32 {
    run_key(agent_id) as u32
}

/// What the database knows of a block.
#[derive(Clone, Debug)]
pub(crate) struct BlockMeta {
    pub(crate) name: String,
    pub(crate) tier: Tier,
    pub(crate) rolled: bool,
    pub(crate) span: Span,
    pub(crate) written_ms: i64,
    pub(crate) agents: RangeInclusive<u32>,
    pub(crate) bytes: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Directory {
    #[prost(message, repeated, tag = "1")]
    chunks: Vec<Chunk>,
    #[prost(message, repeated, tag = "2")]
    detail_chunks: Vec<Chunk>,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Chunk {
    #[prost(uint64, tag = "1")]
    pub(crate) offset: u64,
    #[prost(uint32, tag = "2")]
    pub(crate) length: u32,
    #[prost(uint32, tag = "3")]
    pub(crate) rows: u32,
    #[prost(fixed32, tag = "4")]
    first_agent: u32,
    #[prost(fixed64, tag = "5")]
    first_run: u64,
    #[prost(fixed32, tag = "6")]
    last_agent: u32,
    #[prost(fixed64, tag = "7")]
    last_run: u64,
}

impl Chunk {
    pub(crate) fn may_hold(&self, runs: &BTreeSet<RunId>) -> bool {
        runs.range((self.first_agent, self.first_run)..=(self.last_agent, self.last_run)).next().is_some()
    }
}

pub(crate) fn chunks(directory: &[u8]) -> Result<Vec<Chunk>, Damaged> {
    unpack::<Directory>(directory).map(|directory| directory.chunks)
}

pub(crate) fn detail_chunks(directory: &[u8]) -> Result<Vec<Chunk>, Damaged> {
    unpack::<Directory>(directory).map(|directory| directory.detail_chunks)
}

/// The rows of a chunk of details, each with the hash of its agent's id.
pub(crate) fn unpack_details(chunk: &[u8]) -> Result<Vec<(u32, DetailRow)>, Damaged> {
    let row = |[agent, key, time, columns @ ..]: [u64; DETAIL_COLUMNS]| {
        Ok((
            agent as u32,
            DetailRow { key, time_ms: time_ms(time, 1)?, details: Details::from_columns(columns) },
        ))
    };
    unpack::<Table>(chunk)?.rows()?.into_iter().map(row).collect()
}

/// Groups chunks that can be read in one request.
pub(crate) fn adjacent(chunks: &[Chunk]) -> impl Iterator<Item = &[Chunk]> {
    let adjoining = chunks.chunk_by(|a, b| a.offset.checked_add(a.length.into()) == Some(b.offset));
    adjoining.flat_map(|chunks| chunks.chunks(CHUNKS_PER_READ))
}

/// What a block holds of one run at one time.
pub(crate) enum Row {
    Sample(Interval),
    /// A minute or an hour.
    Step(Span, RunUse),
}

impl Row {
    /// The length of its minute or hour. 0 for a sample.
    pub(crate) fn grain_ms(&self) -> i64 {
        match self {
            Self::Sample(_) => 0,
            Self::Step(span, _) => span.end - span.start,
        }
    }

    /// Gives the row's share of each step. A minute or an hour must not straddle steps.
    pub(crate) fn split(&self, steps: Steps, within: &Span, mut take: impl FnMut(usize, Span, RunUse)) {
        match self {
            Self::Sample(interval) => {
                RunUse::split(interval, steps, within)
                    .for_each(|(index, piece, used)| take(index, piece, used));
            }
            Self::Step(span, used) if within.contains(&span.start) => {
                take(steps.index(span.start), span.clone(), *used);
            }
            Self::Step(..) => {}
        }
    }
}

/// A block that is yet to be written.
pub(crate) struct UnwrittenBlock {
    pub(crate) meta: BlockMeta,
    pub(crate) content: Vec<u8>,
    pub(crate) directory: Vec<u8>,
}

/// Packs rows as they come. The nearer they are to the order of run and time, the better they pack
/// and the fewer chunks a query reads.
pub(crate) struct BlockBuilder<const N: usize> {
    tier: Tier,
    /// Of the chunk that is being filled. Each begins with its [`RunId`].
    rows: Vec<[u64; N]>,
    /// Where the last of those rows ends.
    end_ms: i64,
    span: Option<Span>,
    content: Vec<u8>,
    chunks: Vec<Chunk>,
}

pub(crate) type SampleBlockBuilder = BlockBuilder<SAMPLE_COLUMNS>;
pub(crate) type StepBlockBuilder = BlockBuilder<STEP_COLUMNS>;

pub(crate) type DetailBlockBuilder = BlockBuilder<DETAIL_COLUMNS>;

impl DetailBlockBuilder {
    pub(crate) fn add(&mut self, agent: u32, row: &DetailRow) -> Result<(), StoreError> {
        let columns = join(&[agent.into(), row.key, row.time_ms as u64], &row.details.to_columns());
        self.push(columns, row.time_ms..row.time_ms + self.tier.grain_ms())
    }
}

impl SampleBlockBuilder {
    pub(crate) fn add(&mut self, (agent, run): RunId, interval: &Interval) -> Result<(), StoreError> {
        let row = join(&[agent.into(), run], &interval.to_columns(self.end_ms));
        self.end_ms = interval.end_ms;
        // A first reading at the very end belongs to the millisecond after.
        self.push(row, interval.start_ms()..interval.end_ms + 1)
    }
}

impl StepBlockBuilder {
    /// Adds the minute or hour that begins at `start_ms`.
    pub(crate) fn add(
        &mut self,
        (agent, run): RunId,
        start_ms: i64,
        used: &RunUse,
    ) -> Result<(), StoreError> {
        let minute = (start_ms / Tier::Minutes.grain_ms()) as u64;
        let head = [agent.into(), run, minute, (used.peak_cores * 1e6).round() as u64, used.peak_rss_bytes];
        self.push(join(&head, &used.amounts.to_columns()), start_ms..start_ms + self.tier.grain_ms())
    }
}

impl<const N: usize> BlockBuilder<N> {
    pub(crate) fn new(tier: Tier) -> Self {
        Self { tier, rows: Vec::new(), end_ms: 0, span: None, content: Vec::new(), chunks: Vec::new() }
    }

    fn push(&mut self, row: [u64; N], span: Span) -> Result<(), StoreError> {
        self.span = Some(hull(self.span.as_ref().unwrap_or(&span), &span));
        self.rows.push(row);
        if self.rows.len() < CHUNK_ROWS { Ok(()) } else { self.close_chunk() }
    }

    fn close_chunk(&mut self) -> Result<(), StoreError> {
        let ids = || self.rows.iter().map(|row| (row[0] as u32, row[1]));
        if let Some(((first_agent, first_run), (last_agent, last_run))) = ids().min().zip(ids().max()) {
            let packed = pack(&Table::new(&self.rows))?;
            let (offset, length, rows) =
                (self.content.len() as u64, packed.len() as u32, self.rows.len() as u32);
            self.chunks.push(Chunk { offset, length, rows, first_agent, first_run, last_agent, last_run });
            self.content.extend(packed);
        }
        self.rows.clear();
        self.end_ms = 0;
        Ok(())
    }

    /// Nothing if it has no rows.
    pub(crate) fn finish(
        mut self,
        mut details: DetailBlockBuilder,
    ) -> Result<Option<UnwrittenBlock>, StoreError> {
        self.close_chunk()?;
        details.close_chunk()?;
        let Self { tier, span, mut content, chunks, .. } = self;
        let Some(span) = span.into_iter().chain(details.span).reduce(|a, b| hull(&a, &b)) else {
            return Ok(None);
        };
        let mut detail_chunks = details.chunks;
        detail_chunks.iter_mut().for_each(|chunk| chunk.offset += content.len() as u64);
        content.extend(details.content);
        let all = || chunks.iter().chain(&detail_chunks);
        let first = all().map(|chunk| chunk.first_agent).fold(u32::MAX, u32::min);
        let agents = first..=all().map(|chunk| chunk.last_agent).fold(0, u32::max);
        let bytes = content.len() as i64;
        let meta = BlockMeta { name: String::new(), tier, rolled: false, span, written_ms: 0, agents, bytes };
        Ok(Some(UnwrittenBlock { meta, content, directory: pack(&Directory { chunks, detail_chunks })? }))
    }
}

impl BlockMeta {
    /// The rows of one of its chunks.
    pub(crate) fn unpack(&self, chunk: &[u8]) -> Result<Vec<(RunId, Row)>, Damaged> {
        match self.tier {
            Tier::Samples => sample_rows(&unpack(chunk)?),
            tier => step_rows(&unpack(chunk)?, tier),
        }
    }

    /// Its name in messages.
    pub(crate) fn title(&self) -> String {
        format!("The block blocks/{}", self.name)
    }

    /// The time that its age is counted from. A clock that is ahead must not keep it for ever.
    pub(crate) fn newest_ms(&self) -> i64 {
        self.span.end.min(self.written_ms)
    }
}

fn sample_rows(table: &Table) -> Result<Vec<(RunId, Row)>, Damaged> {
    let mut end_ms = 0;
    let row = |[agent, run, columns @ ..]: [u64; SAMPLE_COLUMNS]| {
        let interval = Interval::from_columns(run, end_ms, columns).ok_or(Damaged)?;
        end_ms = interval.end_ms;
        Ok(((agent as u32, run), Row::Sample(interval)))
    };
    table.rows()?.into_iter().map(row).collect()
}

fn step_rows(table: &Table, tier: Tier) -> Result<Vec<(RunId, Row)>, Damaged> {
    let row = |[agent, run, minute, microcores, peak_rss_bytes, amounts @ ..]: [u64; STEP_COLUMNS]| {
        let (amounts, peak_cores) = (Amounts::from_columns(amounts), microcores as f64 / 1e6);
        let start_ms = time_ms(minute, Tier::Minutes.grain_ms())?;
        let used = RunUse { amounts, peak_cores, peak_rss_bytes };
        Ok(((agent as u32, run), Row::Step(start_ms..start_ms + tier.grain_ms(), used)))
    };
    table.rows()?.into_iter().map(row).collect()
}
