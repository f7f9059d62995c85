//! What storing a sample costs, in CPU and on disk, beside VictoriaMetrics.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sidelight_proto::ingest::v1::UsageBatch;
use sidelight_proto::time::now_ms;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::fleet;
use crate::process::{self, Process};
use crate::report::{Report, Row};
use crate::victoria::{self, Cost, Protocol, VALUES};
use crate::workload::{Agent, Ledger};
use crate::{Settings, audit, inspect};

const AGENTS: u64 = 40;
/// The batches that a sidecar sends unacknowledged.
const WINDOW: u64 = 64;
/// The values of a sample that history keeps, beside the allocations.
const KEPT_VALUES: usize = 4;
/// The first round of upkeep seals, and the second gives the database's free space back.
const TWO_ROUNDS: Duration = Duration::from_secs(125);

/// The times of the batches, one second apart.
#[derive(Clone, Copy)]
struct Work {
    start_ms: i64,
    seconds: i64,
}

impl Work {
    fn times_ms(self) -> impl Iterator<Item = i64> {
        (0..self.seconds).map(move |second| self.start_ms + 1000 * second)
    }

    fn agent(seed: u64) -> Agent {
        Agent::new(format!("agent-{seed}"), seed)
    }

    fn by_second(self) -> impl Iterator<Item = Vec<UsageBatch>> {
        let mut agents: Vec<_> = (0..AGENTS).map(Self::agent).collect();
        self.times_ms().map(move |ms| agents.iter_mut().map(|agent| agent.batch(ms)).collect())
    }
}

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let seconds = if settings.quick { 600 } else { 3600 };
    // Old enough to be sealed at once.
    let work = Work { start_ms: now_ms() - 1000 * (seconds + 120), seconds };
    let (dir, address) = (tempfile::tempdir()?, process::free_address()?);
    let aggregator = Process::aggregator(binary, address, dir.path()).await?;
    let sealed = Instant::now() + TWO_ROUNDS;
    let sidecars: JoinSet<_> = (0..AGENTS).map(|seed| send(address, work, Work::agent(seed))).collect();
    let ledgers: Vec<_> = sidecars.join_all().await.into_iter().collect::<Result<_>>()?;
    // The aggregator is all but idle meanwhile, and only each process's own CPU time counts.
    let peer = match victoria::version() {
        Some(version) => {
            report.peer(version);
            let store = |protocol, values| victoria::store(work.by_second(), protocol, &VALUES[..values]);
            let (live, backlog) =
                (Protocol::RemoteWrite { seconds: 1 }, Protocol::RemoteWrite { seconds: WINDOW as usize });
            Some([
                store(Protocol::Csv, VALUES.len()).await?,
                store(live, VALUES.len()).await?,
                store(backlog, VALUES.len()).await?,
                store(backlog, KEPT_VALUES).await?,
            ])
        }
        None => None,
    };
    sleep_until(sealed).await;
    let cpu_seconds = aggregator.cpu_seconds()?;
    ensure!(inspect::upkeep(dir.path())?.oldest_unsealed_ms.is_none(), "some samples are not sealed");
    audit::check(address, &ledgers).await?;
    aggregator.stop().await?;
    let own = Cost { cpu_seconds, bytes: process::folder_bytes(dir.path()) };
    add_rows(&own, peer, ledgers.iter().map(|ledger| ledger.samples as f64).sum(), settings, report);
    Ok(())
}

async fn send(address: SocketAddr, work: Work, agent: Agent) -> Result<Ledger> {
    let agent = Arc::new(Mutex::new(agent));
    let delivery = fleet::deliver(address, &agent)?;
    for time_ms in work.times_ms() {
        let batch = agent.lock().batch(time_ms);
        // The spool is in memory, and must not fill.
        fleet::until_acknowledged(&delivery, batch.sequence.saturating_sub(10 * WINDOW)).await?;
        delivery.append(batch);
    }
    fleet::until_acknowledged(&delivery, work.seconds as u64).await?;
    Ok(agent.lock().ledger.clone())
}

fn add_rows(own: &Cost, peer: Option<[Cost; 4]>, samples: f64, settings: &Settings, report: &mut Report) {
    let rate = |cost: &Cost| samples / cost.cpu_seconds;
    let size = |cost: &Cost| cost.bytes as f64 / samples;
    let absent = || ("victoria-metrics is not installed".to_owned(), false);
    let (beside, met) = peer.as_ref().map_or_else(absent, |[csv, live, backlog, kept]| {
        let fastest = [csv, live, backlog].map(rate).into_iter().fold(0.0, f64::max);
        let text = format!(
            "{:.0} by CSV; {:.0} by remote write; {:.0} by remote write with {WINDOW} s a request, \
             or {:.0} for only the {KEPT_VALUES} values that Sidelight keeps. With 8 values, Sidelight is {:.1} times the fastest",
            rate(csv),
            rate(live),
            rate(backlog),
            rate(kept),
            rate(own) / fastest
        );
        (text, rate(own) >= 5.0 * fastest)
    });
    report.add(Row {
        what: format!("Container samples stored per CPU second, of {samples}"),
        sidelight: format!("{:.0}", rate(own)),
        beside,
        goal: "5 times the peer",
        met: met && !settings.quick,
    });
    let (beside, met) = peer.as_ref().map_or_else(absent, |[_, _, all, kept]| {
        let text = format!(
            "{:.2} for the {KEPT_VALUES} values that Sidelight keeps; {:.2} for all {}",
            size(kept),
            size(all),
            VALUES.len()
        );
        (text, size(own) <= size(kept))
    });
    report.add(Row {
        what: "Bytes per stored sample".into(),
        sidelight: format!("{:.2}", size(own)),
        beside,
        goal: "no more than the peer",
        met: met && !settings.quick,
    });
}
