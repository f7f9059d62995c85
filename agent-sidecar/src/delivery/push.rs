//! The usage stream: sends what the spool holds, and dials again when the connection ends.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use sidelight_common::process;
use sidelight_proto::ingest::MAX_FLUSH_SAMPLES;
use sidelight_proto::ingest::v1::{
    AgentStatus, Identity, SidecarHealth, TroubleReport, UsageBatch, UsageDown, UsageFlush, UsageHello,
    UsageUp, UsageWelcome, usage_down, usage_up,
};
use sidelight_proto::time::now_ms;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::Spool;
use crate::backoff::Backoff;
use crate::link::{Link, LinkError};
use crate::runs::{Event, Inbox};

/// Batches that may be on their way unacknowledged.
const WINDOW: usize = 64;

/// The longest that an aggregator may ask for samples to be held back, and the most batches that are.
pub(crate) const MAX_HOLD: Duration = Duration::from_secs(10);
const MAX_HELD: usize = 16;

/// A message of several batches is about this large at most.
const FLUSH_BYTES: usize = 128 << 10;
const PACKED_SAMPLE_BYTES: usize = 16;

/// Messages that may wait for the connection.
const SEND_QUEUE: usize = 4;

/// A stream that acknowledges nothing for this long is given up.
pub(super) const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(60);

/// The aggregator keeps a trouble report for a minute.
const TROUBLE_INTERVAL: Duration = Duration::from_secs(20);

const HEALTH_INTERVAL: Duration = Duration::from_secs(10);

/// What the sidecar knows of its agent just now.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct AgentSnapshot {
    /// Its agent id is empty until it is known.
    pub(crate) identity: Identity,
    pub(crate) previous_agent_ids: Vec<String>,
    pub(crate) assumed_hostname: String,
    pub(crate) status: AgentStatus,
}

pub(crate) struct Pusher {
    pub(crate) link: Link,
    pub(crate) spool: Arc<Mutex<Spool>>,
    pub(crate) snapshot: watch::Receiver<AgentSnapshot>,
    /// The newest batch's number. It closes after the last batch of all.
    pub(crate) appended: watch::Receiver<u64>,
    pub(crate) tracker: Inbox,
    pub(crate) interval: Duration,
    /// The number of the first batch that this start of the sidecar makes.
    pub(crate) first_sequence: u64,
    pub(crate) max_hold: Duration,
}

/// What lasts from one connection to the next.
#[derive(Default)]
struct Progress {
    backoff: Backoff,
    /// This is `None` until the first welcome.
    committed: Option<u64>,
    last_error: String,
}

impl Pusher {
    /// Returns once the last batch is acknowledged, or cannot be delivered now.
    pub(crate) async fn run(mut self) {
        let mut progress = Progress::default();
        loop {
            let is_last_try = self.appended.has_changed().is_err();
            let snapshot = self.snapshot.borrow_and_update().clone();
            let result = match snapshot.identity.agent_id.as_str() {
                "" => self.report_trouble(snapshot).await,
                _ => self.stream(snapshot, &mut progress).await,
            };
            let is_drained =
                self.appended.has_changed().is_err() && progress.committed >= Some(*self.appended.borrow());
            if is_last_try || (result.is_ok() && is_drained) {
                return;
            }
            let Err(error) = result else { continue };
            if !error.fenced {
                self.link.mark_failed();
            }
            if error.to_string() != progress.last_error {
                progress.last_error = error.to_string();
                tracing::warn!("usage waits in the spool: {error}");
            }
            let stopped = self.appended.wait_for(|_| false);
            let is_stopping =
                timeout(progress.backoff.next_delay(error.fenced, error.candidates), stopped).await.is_ok();
            // A last try would take the stream from the sidecar that has it.
            if is_stopping && error.fenced {
                return;
            }
        }
    }

    async fn report_trouble(&mut self, snapshot: AgentSnapshot) -> Result<(), LinkError> {
        if !snapshot.status.findings.is_empty() {
            let report =
                TroubleReport { identity: Some(snapshot.identity), findings: snapshot.status.findings };
            self.link.with_timeout(self.link.connect().await?.report_trouble(report)).await?;
        }
        tokio::select! {
            () = sleep(TROUBLE_INTERVAL) => {}
            Ok(()) = self.snapshot.changed() => {}
            _ = self.appended.wait_for(|_| false) => {}
        }
        Ok(())
    }

    /// Ends well when all is delivered for good, or when the agent's id or host name changes.
    async fn stream(&mut self, snapshot: AgentSnapshot, progress: &mut Progress) -> Result<(), LinkError> {
        let identity = snapshot.identity.clone();
        let (up, mut down, welcome) = self.handshake(snapshot).await?;
        let (mut sent, takes_flushes) = (welcome.committed, welcome.takes_flushes);
        // Nothing has been sent yet, so the numbers are an earlier start's: the directory is a restored copy, say.
        if progress.committed.is_none() && sent >= self.first_sequence {
            let from = self.first_sequence;
            self.with_spool(move |spool| spool.renumber(from, sent)).await;
        }
        let is_behind = progress.committed.replace(sent).is_none_or(|before| sent < before);
        self.tracker.send(Event::Welcome { welcome, may_lack_runs: is_behind });
        self.with_spool(move |spool| spool.acknowledge(sent)).await;

        let (mut unsent, mut in_flight) = (VecDeque::<UsageBatch>::new(), VecDeque::new());
        let (mut status_sent, mut is_asked_to_hold) = (None, false);
        let [mut deadline, mut health_due, mut hold_until] = [Instant::now(); 3];
        loop {
            let is_over = self.appended.has_changed().is_err();
            let is_held = |unsent: &VecDeque<UsageBatch>| {
                !is_over
                    && Instant::now() < hold_until
                    && unsent.len() < MAX_HELD
                    && unsent.iter().all(|batch| batch.runs.is_empty())
            };
            let fetched = unsent.back().map_or(sent, |batch| batch.sequence);
            if (unsent.is_empty() || is_held(&unsent)) && *self.appended.borrow_and_update() > fetched {
                unsent.extend(self.batches_after(fetched).await);
            }
            let is_held = is_held(&unsent) && status_sent.as_ref() == Some(&self.snapshot.borrow().status);
            if let Some(next) = unsent.front_mut().filter(|_| Instant::now() >= health_due) {
                next.health = self.with_spool(|spool| health(spool)).await;
                health_due = Instant::now() + HEALTH_INTERVAL;
            }
            if (is_over && unsent.is_empty() && in_flight.is_empty())
                || self.snapshot.borrow().identity != identity
            {
                return Ok(());
            }
            tokio::select! {
                Ok(permit) = up.reserve(), if !unsent.is_empty() && !is_held && in_flight.len() < WINDOW => {
                    let most = if takes_flushes { WINDOW - in_flight.len() } else { 1 };
                    let mut batches = take_front(&mut unsent, most);
                    let status = &self.snapshot.borrow().status;
                    if status_sent.as_ref() != Some(status) {
                        status_sent = Some(status.clone());
                        batches[0].status = status_sent.clone();
                    }
                    if in_flight.is_empty() {
                        deadline = Instant::now() + ACKNOWLEDGE_TIMEOUT;
                    }
                    // What follows a flush waits for its answer, which names the time of the next.
                    let hold = if is_asked_to_hold && unsent.is_empty() { self.max_hold } else { Duration::ZERO };
                    in_flight.extend(batches.iter().map(|batch| batch.sequence));
                    (sent, hold_until) = (batches[batches.len() - 1].sequence, Instant::now() + hold);
                    let message = match takes_flushes && batches[0].samples.len() <= MAX_FLUSH_SAMPLES {
                        true => usage_up::Message::Flush(UsageFlush::pack(batches)),
                        false => usage_up::Message::Batch(batches.remove(0)),
                    };
                    permit.send(UsageUp { message: Some(message) });
                }
                message = down.message() => {
                    let message = message.map_err(|status| self.link.status_error(&status))?;
                    let UsageDown { message, hold_ms } = message.ok_or_else(|| self.link.closed())?;
                    hold_until = Instant::now() + self.max_hold.min(Duration::from_millis(hold_ms.into()));
                    is_asked_to_hold = hold_ms > 0;
                    if let Some(usage_down::Message::Committed(committed)) = message {
                        in_flight.retain(|sequence| *sequence > committed);
                        deadline = Instant::now() + ACKNOWLEDGE_TIMEOUT;
                        progress.note_commit(committed);
                        self.with_spool(move |spool| spool.acknowledge(committed)).await;
                    }
                }
                _ = self.appended.changed(), if !is_over => {}
                () = sleep_until(hold_until), if is_held && !unsent.is_empty() => {}
                () = sleep_until(deadline), if !in_flight.is_empty() => {
                    return Err(self.link.status_error(&Status::deadline_exceeded("it has stopped acknowledging usage")));
                }
            }
        }
    }

    async fn handshake(
        &self,
        snapshot: AgentSnapshot,
    ) -> Result<(mpsc::Sender<UsageUp>, Streaming<UsageDown>, UsageWelcome), LinkError> {
        let mut client = self.link.connect().await?;
        let (reply, runs) = oneshot::channel();
        self.tracker.send(Event::Hello(reply));
        let hello = UsageHello {
            // A tracker that has stopped has put all that it knew in the spool.
            runs: runs.await.unwrap_or_default(),
            identity: Some(snapshot.identity),
            previous_agent_ids: snapshot.previous_agent_ids,
            assumed_hostname: snapshot.assumed_hostname,
            time_ms: now_ms(),
            interval_ms: self.interval.as_millis() as u32,
        };
        let (up, queue) = mpsc::channel(SEND_QUEUE);
        let _ = up.try_send(UsageUp { message: Some(usage_up::Message::Hello(hello)) });
        let mut down =
            self.link.with_timeout(client.push_usage(ReceiverStream::new(queue))).await?.into_inner();
        match self.link.with_timeout(down.message()).await?.and_then(|message| message.message) {
            Some(usage_down::Message::Welcome(welcome)) => Ok((up, down, welcome)),
            _ => Err(self.link.closed()),
        }
    }

    async fn batches_after(&self, sequence: u64) -> Vec<UsageBatch> {
        // Keeping up needs no file, and so no other thread.
        let newest = self.spool.try_lock().and_then(|spool| spool.after_without_reading(sequence));
        match newest {
            Some(batches) => batches,
            None => self.with_spool(move |spool| spool.after(sequence)).await.unwrap_or_default(),
        }
    }

    async fn with_spool<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Spool) -> T + Send + 'static,
    ) -> Option<T> {
        let spool = self.spool.clone();
        tokio::task::spawn_blocking(move || work(&mut spool.lock())).await.ok()
    }
}

/// The batches for one message: at least one, if there is any.
fn take_front(unsent: &mut VecDeque<UsageBatch>, most: usize) -> Vec<UsageBatch> {
    let mut bytes = 0;
    let fits = |batch: &&UsageBatch| {
        bytes += PACKED_SAMPLE_BYTES * batch.samples.len()
            + batch.details.iter().map(Message::encoded_len).sum::<usize>()
            + batch.runs.iter().map(Message::encoded_len).sum::<usize>();
        bytes <= FLUSH_BYTES
    };
    let count = unsent.iter().take(most).take_while(fits).count();
    unsent.drain(..count.max(1).min(unsent.len())).collect()
}

fn health(spool: &Spool) -> SidecarHealth {
    SidecarHealth {
        cpu_seconds: process::cpu_seconds(),
        resident_bytes: process::resident_bytes(),
        spool_bytes: spool.bytes(),
        spool_limit_bytes: spool.limit,
    }
}

impl Progress {
    fn note_commit(&mut self, committed: u64) {
        self.committed = Some(committed);
        self.backoff.reset();
        if !std::mem::take(&mut self.last_error).is_empty() {
            tracing::info!("usage reaches the aggregator again");
        }
    }
}
