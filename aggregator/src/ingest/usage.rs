//! One sidecar's usage stream: resume, apply, commit, acknowledge.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{
    RunRecord, UsageBatch, UsageDown, UsageHello, UsageUp, UsageWelcome, usage_down, usage_up,
};
use sidelight_proto::time::now_ms;
use tokio::sync::{SemaphorePermit, mpsc};
use tokio::time::{Instant, timeout_at};

use super::{HELLO_TIMEOUT, Ingest, Messages, REPLY_QUEUE, admit};
use crate::model::checks::{self, check_record};
use crate::model::{CallError, Caller, MAX_TIME_MS, MAX_WINDOW_MS, Span, StoreError};
use crate::state::live::Pending;
use crate::state::{Agent, SharedAgent, flush};
use crate::store::FencingToken;
use crate::store::agents::{UsageOpening, UsageStart};

/// Live runs' lifetime totals are saved this often. A restart adds up the batches since.
const SAVE_LIFETIMES_EVERY_MS: i64 = 30_000;
/// A sidecar keeps others waiting for admission no longer than this, or than the next if it sends nothing.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(10);
const LONGEST_SILENT_CATCH_UP: Duration = Duration::from_millis(250);
/// A backlog is committed in pieces of about this size.
const COMMIT_BYTES: usize = 64 << 10;
const COMMIT_RUNS: usize = 200;
const MAX_BATCHES: usize = 1024;
/// A commit of so many batches is part of a backlog. It is half of what a sidecar sends unacknowledged.
const BACKLOG_BATCHES: usize = 32;
/// Roughly what the store takes over each.
const COMMIT_COST: Duration = Duration::from_micros(50);
const RUN_COST: Duration = Duration::from_micros(300);
const KIB_COST: Duration = Duration::from_micros(20);
const MAX_PREVIOUS_IDS: usize = 100;

/// Boxed, as a channel keeps room for up to a hundred of its items.
type Replies = mpsc::Sender<Result<Box<UsageDown>, CallError>>;

struct Session<'a> {
    service: &'a Ingest,
    agent: SharedAgent,
    fence: FencingToken,
    pending: Pending,
    committed: u64,
    /// The stored span of reports that the last commit extended.
    reported: Option<Span>,
    lifetimes_saved_ms: i64,
    /// When an update of a run last came.
    updated_at: Instant,
    /// A commit has failed, so memory and the store may differ.
    has_failed: bool,
    /// Its admission and when that runs out, until it has caught up.
    catching_up: Option<(SemaphorePermit<'a>, Instant)>,
    /// What is left of a message that did not fit one commit.
    unapplied: std::vec::IntoIter<UsageBatch>,
}

impl Ingest {
    pub(crate) fn push_usage(
        self: &Arc<Self>,
        caller: Caller,
        inbound: Messages<UsageUp>,
    ) -> Result<Messages<UsageDown>, CallError> {
        let (replies, outbound) = mpsc::channel(REPLY_QUEUE);
        let (service, stream_guard) = (self.clone(), self.peers.stream_guard()?);
        let session = async move { receive(&service, &caller, inbound, &replies).await };
        Ok(stream_guard.hold(self.replies_of(session, outbound).map_ok(|reply| *reply)))
    }
}

async fn receive(
    service: &Ingest,
    caller: &Caller,
    mut inbound: Messages<UsageUp>,
    replies: &Replies,
) -> Result<(), CallError> {
    // Boxed, so that an open stream does not carry the size of its opening and closing.
    let (mut session, welcome) = Box::pin(Session::open(service, caller, &mut inbound, replies)).await?;
    let outcome = session.serve(welcome, &mut inbound, replies).await;
    let acknowledged = session.committed;
    Box::pin(session.close()).await;
    if session.committed > acknowledged {
        let _ = replies.try_send(Ok(session.acknowledgement().into()));
    }
    outcome
}

/// Fences the older stream and reuses its agent in memory, or loads the agent if memory and the store may differ.
async fn take_over(service: &Ingest, start: &UsageStart, state_id: &str) -> Result<SharedAgent, StoreError> {
    let (fence, known) = (start.fence, service.live.by_row(start.fence.agent));
    let mut contested_ms = None;
    if let Some(known) = &known {
        let mut agent = known.lock();
        if agent.epoch > fence.epoch {
            return Err(StoreError::Fenced);
        }
        let is_rival = agent.connection.is_some() && agent.progress.state_id != state_id;
        contested_ms = if is_rival { Some(now_ms()) } else { agent.contested_ms };
        let is_current = !agent.uncommitted
            && start.replaced_agents.is_empty()
            && !service.store.is_shared()
            // Runs can have been ended under another id of the same host.
            && agent.has_only_live_runs(&start.live_container_ids);
        // From here on the older stream, if any, can change nothing in memory.
        (agent.epoch, agent.replica, agent.contested_ms) = (fence.epoch, None, contested_ms);
        agent.connection = is_current.then_some(fence.epoch);
        if is_current {
            return Ok(known.clone());
        }
    }
    let stored = service.store.load_agents(vec![fence.agent], MAX_WINDOW_MS).await?.pop();
    let stored = stored.filter(|stored| stored.epoch == fence.epoch).ok_or(StoreError::Fenced)?;
    let agent = Agent { connection: Some(fence.epoch), contested_ms, ..Agent::restore(stored) };
    service.live.insert(agent).ok_or(StoreError::Fenced)
}

impl<'a> Session<'a> {
    async fn open(
        service: &'a Ingest,
        caller: &Caller,
        inbound: &mut Messages<UsageUp>,
        replies: &Replies,
    ) -> Result<(Self, UsageWelcome), CallError> {
        let first = service
            .shutdown
            .run_until_cancelled(tokio::time::timeout(HELLO_TIMEOUT, inbound.try_next()))
            .await;
        let Some(Ok(Ok(Some(UsageUp { message: Some(usage_up::Message::Hello(hello)) })))) = first else {
            return Err(CallError::invalid_argument("a usage stream must open with a hello"));
        };
        let UsageHello { identity, mut previous_agent_ids, time_ms, interval_ms, runs, assumed_hostname } =
            hello;
        let now = now_ms();
        let identity = admit(service, caller, identity).await?;
        let permit = tokio::select! {
            biased;
            // Its sidecar may have gone on to another aggregator, whose stream this hello must not fence.
            () = replies.closed() => return Err(CallError::cancelled("the sidecar has hung up")),
            () = service.shutdown.cancelled() => return Err(StoreError::Closed.into()),
            permit = service.writers.admission.enter() => permit?,
        };
        previous_agent_ids.truncate(MAX_PREVIOUS_IDS);
        let assumed_hostname =
            Some(assumed_hostname).filter(|name| !name.is_empty() && caller.require_host(name).is_ok());
        let cost = COMMIT_COST + RUN_COST * previous_agent_ids.len() as u32;
        let opening =
            UsageOpening { identity: identity.clone(), previous_ids: previous_agent_ids, assumed_hostname };
        let start = service.writers.openings.commit(opening, cost).await?;
        start.replaced_agents.iter().for_each(|row| service.live.remove(*row));
        service.trouble_reports.clear(&identity.state_id);

        let agent = take_over(service, &start, &identity.state_id).await?;
        let newest_time_ms = {
            let mut agent = agent.lock();
            agent.rename(&identity.hostname);
            agent.skew_ms = now - time_ms.clamp(0, MAX_TIME_MS);
            agent.progress.interval_ms = interval_ms.max(1);
            agent.progress.described_until_ms
        };
        let UsageStart { fence, committed, live_container_ids, .. } = start;
        let pending = Pending::after(committed, identity.state_id);
        // Spread out, so that agents that connected together do not all save together.
        let lifetimes_saved_ms = now - fastrand::i64(0..SAVE_LIFETIMES_EVERY_MS);
        let mut session = Self {
            service,
            agent,
            fence,
            pending,
            committed,
            reported: None,
            lifetimes_saved_ms,
            updated_at: Instant::now(),
            has_failed: false,
            catching_up: Some((permit, Instant::now() + LONGEST_CATCH_UP)),
            unapplied: Default::default(),
        };
        if let Err(error) = session.take_missing(runs).await {
            session.close().await;
            return Err(error.into());
        }
        Ok((session, UsageWelcome { committed, live_container_ids, newest_time_ms, takes_flushes: true }))
    }

    /// Stores those of the hello's runs that the store lacks, or whose end it lacks.
    async fn take_missing(&mut self, mut runs: Vec<RunRecord>) -> Result<(), StoreError> {
        runs.retain_mut(check_record);
        runs.iter_mut().for_each(|record| self.service.apps.apply(record));
        self.load_stored_runs(&runs).await?;
        {
            let mut agent = self.agent.lock();
            runs.retain(|record| {
                let known = agent.runs.get(&run_key(&record.container_id));
                known.is_none_or(|known| known.run.is_live() && record.end.is_some())
            });
            if runs.is_empty() || agent.connection != Some(self.fence.epoch) {
                return Ok(());
            }
            agent.uncommitted = true;
            agent.apply_runs(runs, &[], 0, 0, &mut self.pending);
        }
        self.commit().await
    }

    async fn serve(
        &mut self,
        welcome: UsageWelcome,
        inbound: &mut Messages<UsageUp>,
        replies: &Replies,
    ) -> Result<(), CallError> {
        // A token of its own, as all who wait on one share a lock.
        let shutdown = self.service.shutdown.child_token();
        let mut stopping = pin!(shutdown.cancelled());
        let mut reply = UsageDown { message: Some(usage_down::Message::Welcome(welcome)), hold_ms: 0 };
        loop {
            let exchange = async {
                let Ok(()) = replies.send(Ok(reply.into())).await else { return Ok(false) };
                self.take_batches(inbound).await
            };
            let is_open = tokio::select! {
                biased;
                outcome = exchange => outcome?,
                () = &mut stopping => return Err(StoreError::Closed.into()),
            };
            if !is_open {
                return Ok(());
            }
            let is_behind = self.is_full() || self.pending.batches >= BACKLOG_BATCHES;
            let began = Instant::now();
            Box::pin(self.commit()).await?;
            self.catching_up.take_if(|(_, until)| !is_behind || Instant::now() >= *until);
            reply = self.acknowledgement();
            let interval = flush::interval(self.service.config.flush_interval, self.service.live.count());
            // After a slow commit, samples have waited for long enough. After a run starts or ends, a scheduler
            // may be waiting for the agent to report past that moment.
            if !is_behind && began.elapsed() < interval / 2 && self.updated_at.elapsed() > interval {
                reply.hold_ms = flush::wait(interval, self.fence.agent, now_ms()).as_millis() as u32;
            }
            if shutdown.is_cancelled() {
                let _ = replies.try_send(Ok(reply.into()));
                return Err(StoreError::Closed.into());
            }
        }
    }

    fn acknowledgement(&self) -> UsageDown {
        UsageDown { message: Some(usage_down::Message::Committed(self.committed)), hold_ms: 0 }
    }

    /// Applies the next batches, and those that have arrived behind them, up to what one commit takes. False
    /// once the stream has ended.
    async fn take_batches(&mut self, inbound: &mut Messages<UsageUp>) -> Result<bool, CallError> {
        while !self.is_full() {
            if let Some(batch) = self.unapplied.next() {
                self.take_batch(batch).await?;
                continue;
            }
            let next = match self.pending.batches {
                0 => self.await_message(inbound).await,
                _ => match inbound.next().now_or_never() {
                    Some(next) => next,
                    None => break,
                },
            };
            self.unapplied = match next.transpose()?.map(|up| up.message) {
                None => return Ok(false),
                Some(Some(usage_up::Message::Batch(batch))) => vec![batch].into_iter(),
                Some(Some(usage_up::Message::Flush(flush))) => flush
                    .unpack()
                    .ok_or_else(|| {
                        CallError::invalid_argument("a flush's samples are malformed or too many")
                    })?
                    .into_iter(),
                Some(_) => return Err(CallError::invalid_argument("only batches may follow the hello")),
            };
        }
        if self.unapplied.len() == 0 {
            self.unapplied = Default::default();
        }
        Ok(true)
    }

    async fn await_message(&mut self, inbound: &mut Messages<UsageUp>) -> Option<Result<UsageUp, CallError>> {
        if let Some((_, until)) = self.catching_up {
            match Box::pin(timeout_at(until.min(Instant::now() + LONGEST_SILENT_CATCH_UP), inbound.next()))
                .await
            {
                Ok(next) => return next,
                Err(_) => self.catching_up = None,
            }
        }
        inbound.next().await
    }

    fn is_full(&self) -> bool {
        let pending = &self.pending;
        pending.byte_count() >= COMMIT_BYTES
            || pending.run_count() >= COMMIT_RUNS
            || pending.batches >= MAX_BATCHES
    }

    async fn take_batch(&mut self, mut batch: UsageBatch) -> Result<(), StoreError> {
        checks::check_batch(&mut batch);
        batch.runs.iter_mut().for_each(|record| self.service.apps.apply(record));
        if !batch.runs.is_empty() {
            self.updated_at = Instant::now();
            Box::pin(self.load_stored_runs(&batch.runs)).await?;
        }
        self.apply(batch)
    }

    fn apply(&mut self, batch: UsageBatch) -> Result<(), StoreError> {
        let mut agent = self.agent.lock();
        if agent.connection != Some(self.fence.epoch) {
            return Err(StoreError::Fenced);
        }
        self.pending.batches += 1;
        if batch.sequence > self.pending.sequence {
            self.pending.sequence = batch.sequence;
            agent.uncommitted = true;
            agent.apply(batch, now_ms(), &mut self.pending);
        }
        Ok(())
    }

    /// Loads the stored runs that these records are about, so that none is begun a second time.
    async fn load_stored_runs(&self, records: &[RunRecord]) -> Result<(), StoreError> {
        let mut keys: HashSet<u64> = records.iter().map(|record| run_key(&record.container_id)).collect();
        {
            let agent = self.agent.lock();
            keys.retain(|key| !agent.runs.contains_key(key));
        }
        let runs = self.service.store.runs_to_resume(keys.into_iter().collect()).await?;
        let mut agent = self.agent.lock();
        self.service.foreign_runs.note(&agent, &runs);
        agent.load_stored_runs(runs);
        Ok(())
    }

    async fn commit(&mut self) -> Result<(), StoreError> {
        let (now, sequence) = (now_ms(), self.pending.sequence);
        let cost = COMMIT_COST
            + RUN_COST * self.pending.run_count() as u32
            + KIB_COST * (self.pending.byte_count() >> 10) as u32;
        let next = Pending::after(sequence, self.pending.state_id.clone());
        let pending = std::mem::replace(&mut self.pending, next);
        let (commit, receipt) = {
            let agent = self.agent.lock();
            if agent.epoch != self.fence.epoch {
                return Err(StoreError::Fenced);
            }
            self.has_failed = true;
            let (mut commit, receipt) = agent.prepare(pending, self.fence, self.service.store.is_shared())?;
            // With the last totals saved, an agent's batches can be sealed even if it never returns.
            if agent.connection.is_none()
                || !(0..SAVE_LIFETIMES_EVERY_MS).contains(&(now - self.lifetimes_saved_ms))
            {
                (commit.lifetimes, self.lifetimes_saved_ms) = (Some(agent.lifetimes()), now);
            }
            self.service.usage_cache.note(&agent);
            commit.reports.stored.clone_from(&self.reported);
            (commit, receipt)
        };
        let updates: Vec<_> = commit.runs.iter().map(|(record, _)| Arc::new(record.clone())).collect();
        self.reported = self.service.writers.usage.commit(commit, cost).await?;
        (self.committed, self.has_failed) = (sequence, false);
        let mut agent = self.agent.lock();
        if agent.epoch == self.fence.epoch {
            agent.confirm(receipt);
        }
        drop(agent);
        updates.into_iter().for_each(|record| self.service.live.announce(record));
        Ok(())
    }

    async fn close(&mut self) {
        self.catching_up = None;
        let was_ours = self.agent.lock().connection.take_if(|epoch| *epoch == self.fence.epoch).is_some();
        if was_ours && !self.has_failed {
            let _ = self.commit().await;
        }
    }
}
