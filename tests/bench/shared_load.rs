//! What three aggregators ask of PostgreSQL and S3. It needs the servers of `.ci/servers`.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use sidelight_proto::time::now_ms;
use sidelight_tests::servers;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::fleet::{self, Agents, Fleet};
use crate::postgres::Postgres;
use crate::process::{self, Process};
use crate::report::{Report, Row};
use crate::workload::{Agent, CONTAINERS_PER_AGENT, Ledger};
use crate::{Settings, audit, cluster_load, delay};

const AGGREGATORS: usize = 3;
/// From the aggregators' start until batches are old enough for each round to seal a whole minute of them.
const WARM_UP: Duration = Duration::from_secs(130);
/// One round of sealing.
const MEASURED: Duration = Duration::from_secs(60);
const ROUND_TRIP: Duration = Duration::from_millis(2);
const RETURNING_RUNS: u64 = 5000;
/// The flush interval of so many agents, and a second.
const MOST_LAG: Duration = Duration::from_secs(6);
const MB: f64 = 1e6;

/// Totals so far, or their rise in each second.
#[derive(Clone, Copy)]
struct Counts {
    postgres_cpu_seconds: f64,
    log_bytes: f64,
    aggregators_cpu_seconds: f64,
    s3_writes: f64,
    s3_others: f64,
    s3_bytes: f64,
}

/// Aggregators on a new store, with a fleet that has caught up.
struct Deployment {
    fleet: Fleet,
    aggregators: Vec<Process>,
    addresses: Vec<SocketAddr>,
}

impl Deployment {
    async fn start(binary: &Path, [store, blocks]: [&str; 2], count: usize, agents: usize) -> Result<Self> {
        let (mut aggregators, mut addresses) = (Vec::new(), Vec::new());
        for index in 0..count {
            addresses.push(process::free_address()?);
            aggregators.push(
                Process::any_aggregator(binary, addresses[index], ["--store", store, "--blocks", blocks])
                    .await?,
            );
        }
        let (began, fleet) = (Instant::now(), Fleet::start(&addresses, &Agents::new(agents), 0)?);
        for address in &addresses {
            cluster_load::until_whole(*address, &fleet, agents).await?;
        }
        eprintln!("{agents} agents report to {count} aggregators after {:.0?}", began.elapsed());
        Ok(Self { fleet, aggregators, addresses })
    }

    async fn audit(self, more: Option<Ledger>) -> Result<()> {
        let (mut ledgers, _) = self.fleet.finish().await?;
        ledgers.extend(more);
        // Each part of it goes through the same store, so the last aggregator stands for all.
        audit::check(self.addresses[self.addresses.len() - 1], &ledgers).await
    }
}

fn has_servers(what: &str, report: &mut Report) -> bool {
    let has_servers = std::env::var_os("SIDELIGHT_TEST_STORE").is_some();
    if !has_servers {
        let sidelight = "not measured: run the benchmark under `.ci/servers`".into();
        report.add(Row { what: what.into(), sidelight, beside: String::new(), goal: "", met: false });
    }
    has_servers
}

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    if !has_servers("Load on PostgreSQL and S3", report) {
        return Ok(());
    }
    let agents = settings.shared_agents;
    let (one, _) = measure(binary, settings, 1).await?;
    let (three, version) = measure(binary, settings, AGGREGATORS).await?;
    let mut add = |what: &str, sidelight, beside, goal, met: bool| {
        let what = format!("{agents} agents on {AGGREGATORS} aggregators: {what}");
        report.add(Row { what, sidelight, beside, goal, met: met && !settings.quick });
    };
    let log = |rates: Counts| rates.log_bytes / (agents * CONTAINERS_PER_AGENT) as f64;
    let (own, beside) = (format!("{:.1} bytes", log(three)), format!("on one: {:.1}", log(one)));
    add("PostgreSQL's log for one sample", own, beside, "25 bytes", log(three) <= 25.0);
    let cores = three.postgres_cpu_seconds;
    let beside = format!("on one: {:.3}", one.postgres_cpu_seconds);
    add(
        "PostgreSQL's CPU",
        format!("{cores:.3} cores"),
        beside,
        "0.05 cores",
        cores <= 0.05 * agents as f64 / 1e3,
    );
    let (cores, alone) = (three.aggregators_cpu_seconds, one.aggregators_cpu_seconds);
    let own = format!("{cores:.3} cores, or {:.2} times one's", cores / alone);
    add("their CPU together", own, format!("one: {alone:.3} cores"), "1.3 times", cores <= 1.3 * alone);
    let [writes, others, bytes] =
        [three.s3_writes, three.s3_others, three.s3_bytes / MB].map(|rate| 60.0 * rate);
    add(
        "S3",
        format!("{writes:.0} writes, {others:.0} other requests and {bytes:.1} MB a minute"),
        String::new(),
        "",
        true,
    );
    report.peer(format!("PostgreSQL {version}"));
    Ok(())
}

/// Gives the rates with so many aggregators, and PostgreSQL's version.
async fn measure(binary: &Path, settings: &Settings, aggregators: usize) -> Result<(Counts, String)> {
    let (store, blocks) = servers::fresh_store();
    let (bucket, endpoint) = blocks.split_once("endpoint=http://").context("S3 must be on plain HTTP")?;
    let (meter, postgres) = (Meter::start(endpoint.parse()?).await?, Postgres::new(&store)?);
    let (started, blocks) = (Instant::now(), format!("{bucket}endpoint=http://{}", meter.address));
    let deployment =
        Deployment::start(binary, [&store, &blocks], aggregators, settings.shared_agents).await?;
    let shrink = if settings.quick { 4 } else { 1 };
    sleep((WARM_UP / shrink).saturating_sub(started.elapsed())).await;

    let count = || -> Result<_> {
        let [s3_writes, s3_others, s3_bytes] =
            meter.counts.each_ref().map(|it| it.load(Ordering::Relaxed) as f64);
        Ok(Counts {
            postgres_cpu_seconds: postgres.cpu_seconds()?,
            log_bytes: postgres.number("pg_current_wal_lsn() - '0/0'")?,
            aggregators_cpu_seconds: deployment
                .aggregators
                .iter()
                .map(Process::cpu_seconds)
                .sum::<Result<_>>()?,
            s3_writes,
            s3_others,
            s3_bytes,
        })
    };
    let (began, before) = (Instant::now(), count()?);
    sleep(MEASURED / shrink).await;
    let (seconds, after) = (began.elapsed().as_secs_f64(), count()?);
    let rate = |figure: fn(Counts) -> f64| (figure(after) - figure(before)) / seconds;
    let rates = Counts {
        postgres_cpu_seconds: rate(|it| it.postgres_cpu_seconds),
        log_bytes: rate(|it| it.log_bytes),
        aggregators_cpu_seconds: rate(|it| it.aggregators_cpu_seconds),
        s3_writes: rate(|it| it.s3_writes),
        s3_others: rate(|it| it.s3_others),
        s3_bytes: rate(|it| it.s3_bytes),
    };
    let size = postgres.number(&format!(
        "(SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND relnamespace = '{}'::regnamespace)",
        postgres.schema
    ))?;
    let peaks = deployment.aggregators.iter().map(Process::peak_resident_mib).collect::<Result<Vec<_>>>()?;
    eprintln!("{:.0} MB of tables; the aggregators took {peaks:.0?} MiB", size / MB);
    deployment.audit(None).await?;
    Ok((rates, postgres.ask("SHOW server_version")?))
}

/// How late the others' acknowledgements come while a sidecar delivers thousands of runs and their output.
pub(crate) async fn run_return(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let agents = if settings.quick { 1000 } else { 5000 };
    let what = format!(
        "{agents} agents on {AGGREGATORS} aggregators, {ROUND_TRIP:?} to PostgreSQL, and a sidecar that returns with {RETURNING_RUNS} runs"
    );
    if !has_servers(&what, report) {
        return Ok(());
    }
    let (store, blocks) = servers::fresh_store();
    let server = store
        .split(['@', '/'])
        .find_map(|part| part.parse::<SocketAddr>().ok())
        .context("PostgreSQL must be at an IP address")?;
    let store = store.replace(&server.to_string(), &delay::relay(server, ROUND_TRIP)?.to_string());
    let deployment = Deployment::start(binary, [&store, &blocks], AGGREGATORS, agents).await?;
    sleep(2 * MOST_LAG).await;
    let (usual, ()) = worst_lag(&deployment.fleet, async { sleep(2 * MOST_LAG).await }).await;
    let returning = async {
        let began = Instant::now();
        let ledger = come_back(deployment.addresses[0]).await;
        let time = began.elapsed();
        sleep(MOST_LAG).await;
        (ledger, time)
    };
    let (lag, (ledger, time)) = worst_lag(&deployment.fleet, returning).await;
    report.add(Row {
        what,
        sidelight: format!(
            "the others' batches were acknowledged within {lag:.1?} of being made; it took {time:.1?}"
        ),
        beside: format!("before it: {usual:.1?}"),
        goal: "the flush interval of 5 s, and 1 s",
        met: !settings.quick && lag <= MOST_LAG,
    });
    deployment.audit(Some(ledger?)).await
}

async fn worst_lag<T>(fleet: &Fleet, work: impl Future<Output = T>) -> (Duration, T) {
    let (mut worst, mut work) = (Duration::ZERO, std::pin::pin!(work));
    loop {
        match tokio::time::timeout(Duration::from_millis(25), &mut work).await {
            Ok(outcome) => return (worst, outcome),
            Err(_) => worst = worst.max(fleet.lag()),
        }
    }
}

/// Delivers runs that each lasted a second and printed a line.
async fn come_back(address: SocketAddr) -> Result<Ledger> {
    let shared = Arc::new(Mutex::new(Agent::new("returning".into(), u64::MAX)));
    let delivery = fleet::deliver(address, &shared)?;
    let (mut output, mut time_ms) = (delivery.output(), now_ms() - 600_000);
    let (last, ledger) = {
        let mut agent = shared.lock();
        while agent.ledger.runs < RETURNING_RUNS {
            delivery.append(agent.batch(time_ms));
            delivery.append(agent.batch(time_ms + 1000));
            for run in agent.runs() {
                output.print(run, b"done\n");
                output.end(&run.container_id);
            }
            delivery.append(agent.last_batch());
            time_ms += 2000;
        }
        (agent.sequence, agent.ledger.clone())
    };
    tokio::try_join!(fleet::until_acknowledged(&delivery, last), fleet::until_delivered(&mut output))?;
    Ok(ledger)
}

/// Passes connections on to S3, and counts its writes, its other requests, and the bytes sent to it.
struct Meter {
    address: SocketAddr,
    counts: Arc<[AtomicU64; 3]>,
}

impl Meter {
    async fn start(server: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let meter = Self { address: listener.local_addr()?, counts: Arc::default() };
        let counts = meter.counts.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server, counts.clone()));
            }
        });
        Ok(meter)
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, counts: Arc<[AtomicU64; 3]>) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
    let up = async {
        let mut buffer = vec![0; 1 << 16];
        while let sent @ 1.. = requests.read(&mut buffer).await? {
            // A request is sent only after the reply before, so it begins a read.
            let begins =
                |methods: &[&str]| methods.iter().any(|it| buffer[..sent].starts_with(it.as_bytes()));
            let more = [
                begins(&["PUT /"]).into(),
                begins(&["GET /", "HEAD /", "DELETE /", "POST /"]).into(),
                sent as u64,
            ];
            for (count, more) in counts.iter().zip(more) {
                count.fetch_add(more, Ordering::Relaxed);
            }
            to_server.write_all(&buffer[..sent]).await?;
        }
        Ok(())
    };
    tokio::select! {
        outcome = up => outcome,
        outcome = tokio::io::copy(&mut replies, &mut to_client) => Ok(outcome.map(drop)?),
    }
}
