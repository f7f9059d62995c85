//! Made-up sidecars, each on a real connection of its own, that keep what is unacknowledged and
//! reconnect as real ones do.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::{
    UsageBatch, UsageDown, UsageHello, UsageUp, UsageWelcome, usage_down, usage_up,
};
use sidelight_proto::time::now_ms;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use crate::process;
use crate::workload::{Agent, Ledger};

const INTERVAL_MS: i64 = 1000;
/// The sidecar's own first and longest waits.
const FIRST_WAIT: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(15);
/// How long a sidecar that was asked to hold batches does so while it awaits an acknowledgement.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// Sidecars whose first runs are on their way, as in a rollout.
const STARTING_AT_ONCE: usize = 120;
/// The batches that a sidecar sends unacknowledged.
pub(crate) const WINDOW: u64 = 64;
/// Batches that a made-up sidecar keeps. An aggregator that is further behind has failed the run.
const MAX_UNACKNOWLEDGED: usize = 300;

pub(crate) struct Fleet {
    sidecars: JoinSet<Result<Ledger>>,
    /// For each sidecar, the time of its newest acknowledged batch.
    acknowledged_ms: Arc<[AtomicI64]>,
    stop: CancellationToken,
}

impl Fleet {
    /// Starts the sidecars, spread evenly over the addresses, as fast as their first runs are stored.
    pub(crate) fn start(addresses: &[SocketAddr], agents: usize) -> Self {
        let acknowledged_ms: Arc<[AtomicI64]> = (0..agents).map(|_| AtomicI64::new(0)).collect();
        let stop = CancellationToken::new();
        let (mut sidecars, places) = (JoinSet::new(), Arc::new(Semaphore::new(STARTING_AT_ONCE)));
        for index in 0..agents {
            let sidecar = Sidecar {
                agent: Agent::new(format!("agent-{index}"), index as u64),
                next_batch: Instant::now(),
                place: None,
                spool: VecDeque::new(),
                acknowledged_ms: acknowledged_ms.clone(),
                index,
                stop: stop.child_token(),
            };
            sidecars.spawn(sidecar.run(addresses[index % addresses.len()], places.clone()));
        }
        Self { sidecars, acknowledged_ms, stop }
    }

    /// How far the acknowledgements of the sidecar that is furthest behind lag the clock.
    pub(crate) fn lag(&self) -> Duration {
        let oldest = self.acknowledged_ms.iter().map(|time| time.load(Ordering::Relaxed)).min().unwrap_or(0);
        Duration::from_millis((now_ms() - oldest).max(0) as u64)
    }

    /// Stops making batches, waits until all are acknowledged, and gives the ledgers.
    pub(crate) async fn finish(self) -> Result<Vec<Ledger>> {
        self.stop.cancel();
        self.sidecars.join_all().await.into_iter().collect()
    }
}

/// An open usage stream.
pub(crate) struct Stream {
    /// Bounded by what its sender keeps unacknowledged.
    up: mpsc::UnboundedSender<UsageUp>,
    down: Streaming<UsageDown>,
    pub(crate) welcome: UsageWelcome,
    /// Until then the aggregator would rather get only news.
    hold_until: Instant,
    is_asked_to_hold: bool,
}

impl Stream {
    pub(crate) async fn open(address: SocketAddr, hello: UsageHello) -> Result<Self> {
        let mut client = IngestServiceClient::new(process::channel(address).await?);
        let (up, outbound) = mpsc::unbounded_channel();
        up.send(UsageUp { message: Some(usage_up::Message::Hello(hello)) })?;
        let mut down = client.push_usage(UnboundedReceiverStream::new(outbound)).await?.into_inner();
        match down.message().await?.and_then(|reply| reply.message) {
            Some(usage_down::Message::Welcome(welcome)) => {
                Ok(Self { up, down, welcome, hold_until: Instant::now(), is_asked_to_hold: false })
            }
            _ => bail!("no welcome"),
        }
    }

    pub(crate) fn send(&self, batch: UsageBatch) -> Result<()> {
        self.up
            .send(UsageUp { message: Some(usage_up::Message::Batch(batch)) })
            .ok()
            .context("the stream is closed")
    }

    /// Waits for the next acknowledgement.
    pub(crate) async fn committed(&mut self) -> Result<u64> {
        let Some(UsageDown { message: Some(usage_down::Message::Committed(sequence)), hold_ms }) =
            self.down.message().await?
        else {
            bail!("the stream is closed")
        };
        self.hold_until = Instant::now() + Duration::from_millis(hold_ms.into());
        self.is_asked_to_hold = hold_ms > 0;
        Ok(sequence)
    }
}

struct Sidecar {
    agent: Agent,
    next_batch: Instant,
    /// Held until its first batch is acknowledged.
    place: Option<OwnedSemaphorePermit>,
    spool: VecDeque<UsageBatch>,
    acknowledged_ms: Arc<[AtomicI64]>,
    index: usize,
    stop: CancellationToken,
}

impl Sidecar {
    async fn run(mut self, address: SocketAddr, places: Arc<Semaphore>) -> Result<Ledger> {
        self.place = Some(places.acquire_owned().await?);
        self.next_batch = Instant::now();
        let mut wait = FIRST_WAIT;
        loop {
            if let Ok(mut stream) = Stream::open(address, self.agent.hello(INTERVAL_MS as u32)).await {
                wait = FIRST_WAIT;
                if self.push(&mut stream).await.is_ok() {
                    return Ok(self.agent.ledger);
                }
            }
            self.make_due_batches();
            anyhow::ensure!(self.spool.len() < MAX_UNACKNOWLEDGED, "the aggregator fell too far behind");
            tokio::time::sleep(wait.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            wait = LONGEST_WAIT.min(wait * 2);
        }
    }

    async fn push(&mut self, stream: &mut Stream) -> Result<()> {
        let (mut sent, mut committed) = (stream.welcome.committed, stream.welcome.committed);
        self.acknowledge(sent);
        loop {
            self.make_due_batches();
            anyhow::ensure!(self.spool.len() < MAX_UNACKNOWLEDGED, "too far behind");
            let is_stopping = self.stop.is_cancelled();
            if is_stopping && self.spool.is_empty() {
                return Ok(());
            }
            let unsent = self.spool.iter().skip_while(move |batch| batch.sequence <= sent);
            let is_held = !is_stopping
                && Instant::now() < stream.hold_until
                && unsent.clone().all(|batch| batch.runs.is_empty());
            if !is_held {
                for batch in unsent.take_while(|batch| batch.sequence <= committed + WINDOW) {
                    stream.send(batch.clone())?;
                    sent = batch.sequence;
                    if stream.is_asked_to_hold {
                        stream.hold_until = Instant::now() + LONGEST_HOLD;
                    }
                }
            }
            // Held batches are made when they are to be sent, which leaves the aggregator more of the machine.
            let to_news = Duration::from_millis((self.agent.replacement_ms - now_ms()).max(0) as u64);
            let news = self.next_batch.max(Instant::now() + to_news);
            let wake = if is_held { news.min(stream.hold_until) } else { self.next_batch };
            tokio::select! {
                sequence = stream.committed() => committed = sequence?,
                () = sleep_until(wake), if !is_stopping => {}
            }
            self.acknowledge(committed);
        }
    }

    fn make_due_batches(&mut self) {
        let now = Instant::now();
        while self.next_batch <= now && !self.stop.is_cancelled() {
            self.spool.push_back(self.agent.batch(now_ms() - (now - self.next_batch).as_millis() as i64));
            self.next_batch += Duration::from_millis(INTERVAL_MS as u64);
        }
    }

    fn acknowledge(&mut self, sequence: u64) {
        while let Some(batch) = self.spool.pop_front_if(|batch| batch.sequence <= sequence) {
            self.acknowledged_ms[self.index].store(batch.time_ms, Ordering::Relaxed);
            if self.place.take().is_some() {
                // Those that were acknowledged together must not sample together ever after.
                self.next_batch += Duration::from_millis(self.index as u64 * 617 % INTERVAL_MS as u64);
            }
        }
    }
}
