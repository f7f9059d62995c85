//! What history reads and writes: batches, blocks, and the spans in which agents reported.

use super::background::{self, restore};
use super::columns::{self, message};
use super::run_search::search::RunSearch;
use super::runs::{self, SELECT_RUNS};
use super::sql::{Connection, List, Params, Row};
use super::writer::erase;
use super::{Snapshot, Store, costs, history_series, run_search};
use crate::codec::{BlockMeta, NewAdditions, Progress};
use crate::model::{CostSums, Interval, Result, Run, Span, StoreError, Tier};

/// Sealed batches that one write deletes.
const DELETED_AT_ONCE: i64 = 1000;

/// What is known of an agent for some time. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum SpanKind {
    Reported = 0,
    /// Some runs' use is known, as it is from their counters when a sidecar returns.
    Measured = 1,
    /// Some runs are known to have been there.
    Listed = 2,
}

/// What is known of an agent, and when.
#[derive(Default)]
pub(crate) struct AgentSpans {
    pub(crate) row: i64,
    /// Empty unless names were asked for, as is the next.
    pub(crate) agent_id: String,
    pub(crate) hostname: String,
    /// Read only if its reports stop short of the time that was asked for. Absent too once the agent has
    /// taken another id.
    pub(crate) progress: Option<Progress>,
    pub(crate) spans: Vec<(SpanKind, Span)>,
}

pub(crate) struct Batch {
    pub(crate) id: i64,
    pub(crate) span: Span,
    pub(crate) bytes: usize,
    /// Absent if the batch is damaged.
    pub(crate) intervals: Option<Vec<Interval>>,
    /// Packed.
    pub(crate) details: Vec<u8>,
}

impl Batch {
    /// Its name in messages.
    pub(crate) fn title(&self) -> String {
        format!("The database's usage batch {}", self.id)
    }
}

/// The oldest of an agent's unsealed batches.
pub(crate) struct SealedBatches {
    pub(crate) agent: i64,
    pub(crate) last_id: i64,
    pub(crate) count: usize,
}

/// An agent that has unsealed batches.
pub(crate) struct AgentWithBatches {
    pub(crate) row: i64,
    pub(crate) agent_id: String,
    pub(crate) hostname: String,
    pub(crate) summed_batch: i64,
}

impl Store {
    pub(crate) async fn snapshot<T, E>(
        &self,
        job: impl FnOnce(Snapshot) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<StoreError> + Send + 'static,
    {
        self.read(|db| Ok(job(Snapshot(db)))).await?
    }

    /// For long work that no caller is waiting for.
    pub(crate) async fn background_snapshot<T: Send + 'static>(
        &self,
        job: impl FnOnce(Snapshot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        background::low_priority(self.read_with_permit(erase(|db| job(Snapshot(db)))).await?)
            .await
            .map(restore)
    }

    /// Marks batches as sealed, and lists the block, the additions and the costs that were made of them.
    pub(crate) async fn seal(
        &self,
        batches: Vec<SealedBatches>,
        block: Option<(BlockMeta, Vec<u8>)>,
        additions: Vec<NewAdditions>,
        costs: CostSums,
    ) -> Result<()> {
        self.write(move |db| {
            let marked = db.execute_each(
                "UPDATE agents SET sealed_batch = ?2 WHERE id = ?1 AND ?3 =
                     (SELECT count(*) FROM usage_batches b WHERE b.agent = ?1 AND b.id > agents.sealed_batch AND b.id <= ?2)",
                batches.iter().map(|batches| [batches.agent, batches.last_id, batches.count as i64]),
            )?;
            // They move to another row when an agent takes a new id.
            if marked.contains(&0) {
                return Err(StoreError::Failed(
                    "an agent's batches changed while they were being sealed".into(),
                ));
            }
            history_series::add(db, &additions)?;
            let Some(block) = block else { return Ok(()) };
            let name = block.0.name.clone();
            list_block(db, block)?;
            costs::add(db, &name, &costs)
        })
        .await
    }

    /// Goes in the order that batches were stored in, which frees whole pages. Deleting an agent's as
    /// they are sealed would write each page many times, and hold up commits for seconds.
    pub(crate) async fn delete_sealed_batches(&self) -> Result<()> {
        let newest = |db: &Connection| {
            db.query_row("SELECT coalesce(max(sealed_batch), 0) FROM agents", [], |row| row.get(0))
        };
        let (mut after_id, newest_id): (i64, i64) = (0, self.read(newest).await?);
        while after_id < newest_id {
            let delete = move |db: &Connection| {
                let sql = "SELECT id FROM usage_batches WHERE id > ? ORDER BY id LIMIT 1 OFFSET ?";
                let last_id = db
                    .query_optional(sql, [after_id, DELETED_AT_ONCE], |row| row.get(0))?
                    .unwrap_or(newest_id);
                db.execute(
                    "DELETE FROM usage_batches WHERE id > ? AND id <= ?
                         AND id <= (SELECT sealed_batch FROM agents a WHERE a.id = usage_batches.agent)",
                    [after_id, last_id],
                )?;
                Ok(last_id)
            };
            after_id = self.write(delete).await?;
        }
        Ok(())
    }

    /// Lists a block of a coarser tier that holds the data of the `sources`.
    pub(crate) async fn roll(&self, sources: Vec<String>, block: Option<(BlockMeta, Vec<u8>)>) -> Result<()> {
        self.write(move |db| {
            db.execute_each(
                "UPDATE history_blocks SET rolled = 1 WHERE name = ?",
                sources.iter().map(|name| [name]),
            )?;
            block.map_or(Ok(()), |block| list_block(db, block))
        })
        .await
    }
}

impl Snapshot<'_> {
    /// The runs that are stored under these keys.
    pub(crate) fn runs(self, keys: impl IntoIterator<Item = u64>) -> Result<Vec<Run>> {
        runs::load_each(self.0, keys)
    }

    pub(crate) fn find_runs(self, search: &RunSearch, limit: usize) -> Result<Vec<Run>> {
        Ok(run_search::find(self.0, search, None, limit)?.into_iter().map(|(_, run)| run).collect())
    }

    pub(crate) fn count_runs(self, search: &RunSearch, limit: usize) -> Result<usize> {
        run_search::count(self.0, search, limit)
    }

    pub(crate) fn nested_runs(self, parent_key: u64, during: &Span) -> Result<Vec<Run>> {
        let condition = "r.parent_key = ?1 AND +r.started_at < ?3 AND coalesce(r.ended_at, ?2) >= ?2";
        self.runs_where(condition, [parent_key as i64, during.start, during.end])
    }

    pub(crate) fn live_runs(self, agent: i64) -> Result<Vec<Run>> {
        self.runs_where("r.agent = ? AND r.ended_at IS NULL", [agent])
    }

    fn runs_where(self, condition: &str, values: impl Params) -> Result<Vec<Run>> {
        let found = runs::load_all(self.0, &format!("{SELECT_RUNS} WHERE {condition}"), values)?;
        Ok(found.into_iter().map(|(_, run)| run).collect())
    }

    pub(crate) fn agents_with_batches(self) -> Result<Vec<AgentWithBatches>> {
        let sql = "SELECT id, agent_id, hostname, tallied_batch FROM agents a
                 WHERE EXISTS (SELECT 1 FROM usage_batches b WHERE b.agent = a.id AND b.id > a.sealed_batch) ORDER BY id";
        self.0.query_all(sql, [], |row| {
            let (row, agent_id, hostname, summed_batch) = row.try_into()?;
            Ok(AgentWithBatches { row, agent_id, hostname, summed_batch })
        })
    }

    pub(crate) fn oldest_batch_ms(self) -> Result<Option<i64>> {
        self.0.query_row("SELECT min(start_ms) FROM usage_batches", [], |row| row.get(0))
    }

    /// Gives `take` an agent's unsealed batches after one that touch a span, oldest first, until it
    /// returns false.
    pub(crate) fn batches(
        self,
        agent: i64,
        after_id: i64,
        during: &Span,
        mut take: impl FnMut(Batch) -> bool,
    ) -> Result<()> {
        let sql = "SELECT id, start_ms, end_ms, intervals, details FROM usage_batches
            WHERE agent = ?1 AND id > max(?2, coalesce((SELECT sealed_batch FROM agents a WHERE a.id = ?1), 0))
                AND end_ms >= ?3 AND +start_ms < ?4 ORDER BY id";
        self.0.stream(sql, [agent, after_id, during.start, during.end], |row| {
            let (id, start_ms, end_ms) = row.try_into()?;
            let (intervals, details) = (columns::intervals(row, 3)?, columns::packed(row, 4)?);
            let bytes = row.blob(3)?.len() + details.len();
            Ok(take(Batch { id, span: start_ms..end_ms, bytes, intervals, details }))
        })
    }

    /// The blocks of one tier that touch a span.
    pub(crate) fn blocks(self, tier: Tier, during: &Span) -> Result<Vec<BlockMeta>> {
        self.blocks_where("tier = ? AND end_ms > ? AND start_ms < ?", [tier as i64, during.start, during.end])
    }

    pub(super) fn blocks_where(self, condition: &str, values: impl Params) -> Result<Vec<BlockMeta>> {
        let meta = |row: &Row| {
            let (name, rolled, start_ms, end_ms, written_ms, first_agent, last_agent, bytes, tier) =
                row.try_into()?;
            let tier = Tier::ALL[i64::clamp(tier, 0, Tier::Hours as i64) as usize];
            let (span, agents) = (start_ms..end_ms, first_agent..=last_agent);
            Ok(BlockMeta { name, tier, rolled, span, written_ms, agents, bytes })
        };
        let sql = format!(
            "SELECT name, rolled, start_ms, end_ms, written_ms, first_agent, last_agent, bytes, tier
             FROM history_blocks WHERE {condition} ORDER BY tier, end_ms, id"
        );
        self.0.query_all(&sql, values, meta)
    }

    pub(crate) fn is_listed(self, block: &str) -> Result<bool> {
        self.0.exists("SELECT 1 FROM history_blocks WHERE name = ?", [block])
    }

    pub(crate) fn directory(self, block: &BlockMeta) -> Result<Vec<u8>> {
        let sql = "SELECT directory FROM history_blocks WHERE name = ?";
        self.0.query_row(sql, [&block.name], |row| columns::packed(row, 0))
    }

    /// For each tier, the time before which it may have lost data.
    pub(crate) fn floors(self) -> Result<[i64; 3]> {
        let sql = "SELECT floor_ms FROM history_floors WHERE tier = ?";
        let floor = |tier: Tier| self.0.query_row(sql, [tier as i64], |row| row.get(0));
        Ok([floor(Tier::Samples)?, floor(Tier::Minutes)?, floor(Tier::Hours)?])
    }

    /// The spans that touch a span, by agent.
    pub(crate) fn agent_spans(self, during: &Span, with_names: bool) -> Result<Vec<AgentSpans>> {
        let names = if with_names { ", agent_id, hostname" } else { "" };
        let sql = format!(
            "SELECT agent, kind, start_ms, end_ms{names} FROM reporting_spans WHERE end_ms >= ? AND start_ms < ?
             ORDER BY agent, kind, start_ms"
);
        let mut agents: Vec<AgentSpans> = Vec::new();
        self.0.for_each(&sql, [during.start, during.end], |row| {
            let number = row.get(0)?;
            let mut agent = agents.pop_if(|agent| agent.row == number).unwrap_or_default();
            agent.row = number;
            if with_names && agent.spans.is_empty() {
                (agent.agent_id, agent.hostname) = (row.get(4)?, row.get(5)?);
            }
            let span_kind = match row.get::<i64>(1)? {
                0 => SpanKind::Reported,
                1 => SpanKind::Measured,
                _ => SpanKind::Listed,
            };
            agent.spans.push((span_kind, row.get(2)?..row.get(3)?));
            agents.push(agent);
            Ok(())
        })?;
        self.add_progress(&mut agents, during.end)?;
        Ok(agents)
    }

    /// For those agents, in order of their rows, whose reports stop short of a time.
    fn add_progress(self, agents: &mut [AgentSpans], until_ms: i64) -> Result<()> {
        let reaches =
            |(span_kind, span): &(_, Span)| *span_kind == SpanKind::Reported && span.end >= until_ms;
        let short = agents.iter().filter(|agent| !agent.spans.iter().any(reaches));
        let short: Vec<i64> = short.map(|agent| agent.row).collect();
        let sql = "SELECT id, progress FROM agents WHERE id IN (SELECT value FROM json_each(?))";
        self.0.for_each(sql, [List(short)], |row| {
            if let Ok(position) = agents.binary_search_by_key(&row.get(0)?, |agent| agent.row) {
                agents[position].progress = message(row, 1).ok();
            }
            Ok(())
        })
    }
}

fn list_block(db: &Connection, (block, directory): (BlockMeta, Vec<u8>)) -> Result<()> {
    let BlockMeta { name, tier, span, written_ms, agents, bytes, .. } = block;
    let sql = "INSERT INTO history_blocks (name, tier, start_ms, end_ms, written_ms, first_agent, last_agent, bytes, directory)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)";
    let (first_agent, last_agent) = agents.into_inner();
    let row =
        (name, tier as i64, span.start, span.end, written_ms, first_agent, last_agent, bytes, directory);
    db.execute(sql, row).map(drop)
}
