//! One aggregator under a large cluster's whole load: what it costs, how fast it answers, and how soon
//! it is whole again after `kill -9`. At the end, what it stored is checked against the ledger.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::GetUsageRequest;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::fleet::{Agents, Fleet};
use crate::master::Master;
use crate::process::{self, Process};
use crate::readers::{self, DAY_MS, TIMED};
use crate::report::{Report, Row, quantile_ms};
use crate::stream::Stream;
use crate::workload::{Agent, CONTAINERS_PER_AGENT, Ledger};
use crate::{Settings, audit, inspect};

/// The goals are for a cluster of this size, so a smaller load meets none.
const GOAL_AGENTS: usize = 10_000;
const GOAL_HOLD: Duration = Duration::from_secs(600);
/// Batches wait 70 s and then for the next round, which leaves that round 50 s.
const MOST_UNSEALED: Duration = Duration::from_secs(180);
const GIVE_UP: Duration = Duration::from_secs(480);
/// A sidecar whose newest acknowledged batch is younger than this is up to date.
const CAUGHT_UP: Duration = Duration::from_secs(10);
/// Agents that report the day before the load, so that there is a day of history to ask for.
const PAST_AGENTS: u64 = 3;

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let (dir, address) = (tempfile::tempdir()?, process::free_address()?);
    let aggregator = Process::aggregator(binary, address, dir.path()).await?;
    let past = report_past_day(address).await?;
    aggregator.stop().await?;

    let (agents, count) = (Agents::new(settings.agents), settings.agents);
    let master = Master::start(agents.clone()).await?;
    let flags = ["--master", &master.address.to_string()];
    let aggregator = Process::aggregator_with(binary, address, dir.path(), &flags).await?;
    let (rollout, fleet) = (Instant::now(), Fleet::start(&[address], &agents, count / 2)?);
    until_whole(address, &fleet, count).await?;
    let (seconds, gib) = (rollout.elapsed().as_secs_f64(), aggregator.peak_resident_mib()? / 1024.0);
    report.add(Row {
        what: format!("All {count} sidecars start at the same moment, on a new store"),
        sidelight: format!("all report after {seconds:.0} s, in {gib:.2} GiB"),
        beside: String::new(),
        goal: "180 s, 1.5 GiB",
        met: count >= GOAL_AGENTS && seconds <= 180.0 && gib <= 1.5,
    });

    let (began, cpu_before) = (Instant::now(), aggregator.cpu_seconds()?);
    let hold = settings.hold;
    // On a thread of its own, so that the fleet's work is no part of the times.
    let asker = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(readers::read(address, count, hold))
    });
    let is_full_size = settings.agents >= GOAL_AGENTS && hold >= GOAL_HOLD;
    let (mut lags, mut unsealed) = (Vec::new(), Vec::new());
    while !asker.is_finished() {
        sleep(Duration::from_secs(1)).await;
        lags.push(fleet.lag().as_secs_f64());
        let data_dir = dir.path().to_owned();
        let oldest_ms = spawn_blocking(move || inspect::upkeep(&data_dir)).await??.oldest_unsealed_ms;
        unsealed.push(oldest_ms.map_or(0.0, |ms| (now_ms() - ms) as f64 / 1e3));
    }
    let cores = (aggregator.cpu_seconds()? - cpu_before) / began.elapsed().as_secs_f64();
    let gib = aggregator.peak_resident_mib()? / 1024.0;
    let (times, without_master) = asker.join().ok().context("the asker panicked")??;
    let inspect::Upkeep { sealed_blocks, rolled_blocks, .. } = inspect::upkeep(dir.path())?;
    // The first third has the past day's batches in it, so the second is set against the last.
    let ([early_lag, late_lag], [early_age, late_age]) = (worst_of_thirds(&lags), worst_of_thirds(&unsealed));
    let keeps_up = late_lag < CAUGHT_UP.as_secs_f64() && late_age < MOST_UNSEALED.as_secs_f64();
    report.add(Row {
        what: format!("Aggregator: {} agents of {CONTAINERS_PER_AGENT} containers, the whole load, for {hold:?}", settings.agents),
        sidelight: format!(
            "{cores:.2} cores, {gib:.2} GiB. In the middle and last thirds, acknowledgements lagged by at most \
             {early_lag:.1} and {late_lag:.1} s, and sealing by {early_age:.0} and {late_age:.0} s. \
             {sealed_blocks} blocks sealed, {rolled_blocks} rolled up; {without_master} answers lacked the master"
        ),
        beside: String::new(),
        goal: "1 core, 1.5 GiB, no growing backlog",
        met: is_full_size && cores <= 1.0 && gib <= 1.5 && keeps_up && rolled_blocks > 0 && without_master == 0,
    });
    for (what, mut times) in TIMED.into_iter().zip(times) {
        let (goal, most) = if what.contains("history") { ("100 ms", 100.0) } else { ("25 ms", 25.0) };
        let (median, p99) = (quantile_ms(&mut times, 0.5), quantile_ms(&mut times, 0.99));
        let sidelight = format!("{p99:.1} ms (median {median:.1}, {} calls)", times.len());
        report.add(Row {
            what: format!("Under that load, p99: {what}"),
            sidelight,
            beside: String::new(),
            goal,
            met: is_full_size && p99 <= most,
        });
    }

    drop(aggregator);
    let killed = Instant::now();
    let _aggregator = Process::aggregator_with(binary, address, dir.path(), &flags).await?;
    until_whole(address, &fleet, settings.agents).await?;
    let seconds = killed.elapsed().as_secs_f64();
    report.add(Row {
        what: "Under that load: from `kill -9` until all report again".into(),
        sidelight: format!("{seconds:.0} s"),
        beside: String::new(),
        goal: "60 s",
        met: is_full_size && seconds <= 60.0,
    });

    let (ledgers, printed) = fleet.finish().await?;
    audit::check_output(address, &printed).await?;
    audit::check(address, &[&ledgers[..], &past].concat()).await?;
    eprintln!(
        "{} samples checked; the data directory holds {} MiB",
        ledgers.iter().map(|ledger| ledger.samples).sum::<u64>(),
        process::folder_bytes(dir.path()) >> 20
    );
    Ok(())
}

fn worst_of_thirds(figures: &[f64]) -> [f64; 2] {
    let third = figures.len() / 3;
    [&figures[third..2 * third], &figures[2 * third..]].map(|part| part.iter().copied().fold(0.0, f64::max))
}

/// Sends a day of samples, ten seconds apart, for runs that then end.
async fn report_past_day(address: SocketAddr) -> Result<Vec<Ledger>> {
    let (now, mut ledgers) = (now_ms(), Vec::new());
    for seed in 0..PAST_AGENTS {
        let mut agent = Agent::new(format!("past-{seed}"), u64::MAX - seed);
        let mut stream = Stream::open(address, agent.hello(10_000)).await?;
        for time_ms in (now - DAY_MS..now).step_by(10_000) {
            stream.send(agent.batch(time_ms))?;
        }
        let last = agent.last_batch();
        let sequence = last.sequence;
        stream.send(last)?;
        while stream.committed().await? < sequence {}
        ledgers.push(agent.ledger);
    }
    Ok(ledgers)
}

/// Waits until every sidecar is up to date and the aggregator says so too.
pub(crate) async fn until_whole(address: SocketAddr, fleet: &Fleet, agents: usize) -> Result<()> {
    let (began, mut client) = (Instant::now(), UsageServiceClient::new(process::channel(address).await?));
    let since_start = |lag| lag < CAUGHT_UP.min(began.elapsed());
    loop {
        sleep(Duration::from_millis(500)).await;
        if since_start(fleet.lag()) {
            let coverage =
                client.get_usage(GetUsageRequest::default()).await?.into_inner().coverage.unwrap_or_default();
            if coverage.agents_reporting as usize >= agents {
                return Ok(());
            }
        }
        ensure!(
            began.elapsed() < GIVE_UP,
            "the sidecars did not all catch up; the worst lags by {:?}",
            fleet.lag()
        );
    }
}
