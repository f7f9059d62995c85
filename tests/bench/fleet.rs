//! Made-up agents behind the real sidecar's delivery code, each on connections of its own. All start at once.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sidelight_proto::ingest::v1::RunRecord;
use sidelight_proto::time::now_ms;
use sidelight_sidecar::simulation::{OutputDelivery, UsageDelivery};
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::log_lines::LogLines;
use crate::workload::{Agent, Ledger};

const INTERVAL_MS: i64 = 1000;
/// An agent that prints has so many tasks that do, and each prints two lines a second.
pub(crate) const PRINTERS_PER_AGENT: usize = 5;
const LINE_EVERY: Duration = Duration::from_millis(500 / PRINTERS_PER_AGENT as u64);
/// Starts and ends that may wait for the master's stream.
const EVENT_QUEUE: usize = 1 << 16;
const DRAIN_TIME: Duration = Duration::from_secs(120);

/// The agents, which a master describes too.
pub(crate) struct Agents {
    pub(crate) all: Vec<Arc<Mutex<Agent>>>,
    /// Each run that starts or ends after the first ones.
    pub(crate) events: broadcast::Sender<RunRecord>,
    first_ms: i64,
}

impl Agents {
    /// Each has its first batch made, so its tasks exist.
    pub(crate) fn new(count: usize) -> Arc<Self> {
        let first_ms = now_ms() - INTERVAL_MS;
        let agent = |index: usize| {
            let mut agent = Agent::new(format!("agent-{index}"), index as u64);
            agent.first_batch = Some(agent.batch(first_ms + phase_ms(index)));
            Arc::new(Mutex::new(agent))
        };
        Arc::new(Self {
            all: (0..count).map(agent).collect(),
            events: broadcast::Sender::new(EVENT_QUEUE),
            first_ms,
        })
    }

    /// When an agent makes the batch with this number.
    fn time_ms(&self, index: usize, sequence: u64) -> i64 {
        self.first_ms + phase_ms(index) + INTERVAL_MS * (sequence as i64 - 1)
    }
}

/// Neighbours sample together, which wakes the generator less often. The aggregator sees only their flushes.
fn phase_ms(index: usize) -> i64 {
    index as i64 / 100 * 10 % INTERVAL_MS
}

pub(crate) struct Fleet {
    agents: Arc<Agents>,
    deliveries: Vec<Arc<UsageDelivery>>,
    sampling: JoinSet<()>,
    printing: JoinSet<Result<Printed>>,
    stop: CancellationToken,
}

/// The bytes that one agent's tasks have printed.
pub(crate) struct Printed {
    pub(crate) agent_id: String,
    pub(crate) bytes: usize,
}

impl Fleet {
    /// Starts the sidecars, spread evenly over the addresses, with so many tasks that print.
    pub(crate) fn start(addresses: &[SocketAddr], agents: &Arc<Agents>, printers: usize) -> Result<Self> {
        let (mut deliveries, stop) = (Vec::new(), CancellationToken::new());
        let (mut sampling, mut printing) = (JoinSet::new(), JoinSet::new());
        let one_in = (printers > 0).then(|| (agents.all.len() * PRINTERS_PER_AGENT / printers).max(1));
        for (index, agent) in agents.all.iter().enumerate() {
            let delivery = Arc::new(deliver(addresses[index % addresses.len()], agent)?);
            delivery.append(agent.lock().first_batch.take().unwrap_or_default());
            sampling.spawn(sample(agents.clone(), index, delivery.clone(), stop.child_token()));
            if one_in.is_some_and(|one_in| index % one_in == 0) {
                printing.spawn(print(agent.clone(), index, delivery.output(), stop.child_token()));
            }
            deliveries.push(delivery);
        }
        Ok(Self { agents: agents.clone(), deliveries, sampling, printing, stop })
    }

    /// The age of the oldest batch that is not acknowledged.
    pub(crate) fn lag(&self) -> Duration {
        let made_ms = |(index, delivery): (usize, &Arc<UsageDelivery>)| {
            self.agents.time_ms(index, delivery.acknowledged() + 1)
        };
        let oldest_ms = self.deliveries.iter().enumerate().map(made_ms).min().unwrap_or(i64::MAX);
        Duration::from_millis(now_ms().saturating_sub(oldest_ms).max(0) as u64)
    }

    /// Stops the agents, waits until all is acknowledged, and says what they made.
    pub(crate) async fn finish(self) -> Result<(Vec<Ledger>, Vec<Printed>)> {
        self.stop.cancel();
        self.sampling.join_all().await;
        let printed = self.printing.join_all().await.into_iter().collect::<Result<_>>()?;
        for (agent, delivery) in self.agents.all.iter().zip(&self.deliveries) {
            let last = agent.lock().sequence;
            until_acknowledged(delivery, last).await?;
        }
        Ok((self.agents.all.iter().map(|agent| agent.lock().ledger.clone()).collect(), printed))
    }
}

pub(crate) fn deliver(address: SocketAddr, agent: &Arc<Mutex<Agent>>) -> Result<UsageDelivery> {
    let (identity, for_hellos) = (agent.lock().identity(), agent.clone());
    let live_runs = move || for_hellos.lock().runs().cloned().collect();
    Ok(UsageDelivery::start(&address.to_string(), identity, Agent::status(), live_runs)?)
}

pub(crate) async fn until_acknowledged(delivery: &UsageDelivery, sequence: u64) -> Result<()> {
    let began = Instant::now();
    while delivery.acknowledged() < sequence {
        ensure!(began.elapsed() < DRAIN_TIME, "batch {sequence} was never acknowledged");
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

pub(crate) async fn until_delivered(output: &mut OutputDelivery) -> Result<()> {
    let began = Instant::now();
    while output.undelivered_bytes() > 0 {
        ensure!(began.elapsed() < DRAIN_TIME, "some output was never acknowledged");
        sleep(LINE_EVERY).await;
        output.work(Instant::now().into_std());
    }
    Ok(())
}

async fn sample(agents: Arc<Agents>, index: usize, delivery: Arc<UsageDelivery>, stop: CancellationToken) {
    for time_ms in (2..).map(|sequence| agents.time_ms(index, sequence)) {
        sleep(Duration::from_millis((time_ms - now_ms()).max(0) as u64)).await;
        if stop.is_cancelled() {
            return;
        }
        let batch = agents.all[index].lock().batch(time_ms);
        batch.runs.iter().for_each(|run| drop(agents.events.send(run.clone())));
        delivery.append(batch);
    }
}

/// The agent's oldest tasks print in turn.
async fn print(
    agent: Arc<Mutex<Agent>>,
    index: usize,
    mut output: OutputDelivery,
    stop: CancellationToken,
) -> Result<Printed> {
    let (mut lines, mut line, mut printers) = (LogLines::new(index as u64), Vec::new(), Vec::<String>::new());
    let (mut next, mut bytes) = (Instant::now() + LINE_EVERY.mul_f64(fastrand::f64()), 0);
    for turn in (0..PRINTERS_PER_AGENT).cycle().take_while(|_| !stop.is_cancelled()) {
        sleep_until(next).await;
        next += LINE_EVERY;
        let agent = agent.lock();
        let oldest = || agent.runs().take(PRINTERS_PER_AGENT);
        for ended in printers.extract_if(.., |id| oldest().all(|run| run.container_id != *id)) {
            output.end(&ended);
        }
        if let Some(run) = oldest().nth(turn) {
            if !printers.contains(&run.container_id) {
                printers.push(run.container_id.clone());
            }
            line.clear();
            lines.write(&mut line);
            output.print(run, &line);
            bytes += line.len();
        }
        output.work(Instant::now().into_std());
    }
    until_delivered(&mut output).await?;
    let agent_id = agent.lock().ledger.agent_id.clone();
    Ok(Printed { agent_id, bytes })
}
