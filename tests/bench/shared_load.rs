//! What three aggregators ask of PostgreSQL and S3. It needs the servers of `.ci/servers`.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use sidelight_tests::servers;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::fleet::Fleet;
use crate::process::{self, Process};
use crate::report::{Report, Row};
use crate::{Settings, audit, cluster_load};

const AGGREGATORS: usize = 3;
/// Until batches are old enough for each round to seal a whole minute of them.
const WARM_UP: Duration = Duration::from_secs(130);
/// Two rounds of sealing.
const MEASURED: Duration = Duration::from_secs(120);
const MB: f64 = 1e6;

/// Totals so far.
#[derive(Clone, Copy)]
struct Counts {
    postgres_cpu_seconds: f64,
    log_bytes: f64,
    writes: f64,
    aggregators_cpu_seconds: f64,
    s3_writes: f64,
    s3_others: f64,
    s3_bytes: f64,
}

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let what = format!("Load from {} agents on {AGGREGATORS} aggregators", settings.shared_agents);
    let mut add = |part: &str, sidelight| {
        report.add(Row {
            what: format!("{what}: {part}"),
            sidelight,
            beside: String::new(),
            goal: "",
            met: true,
        });
    };
    if std::env::var_os("SIDELIGHT_TEST_STORE").is_none() {
        add("PostgreSQL and S3", "not measured: run the benchmark under `.ci/servers`".into());
        return Ok(());
    }
    let (store, blocks) = servers::fresh_store();
    let (bucket, endpoint) = blocks.split_once("endpoint=http://").context("S3 must be on plain HTTP")?;
    let (meter, postgres) = (Meter::start(endpoint.parse()?).await?, Postgres::new(&store)?);
    let flags = ["--store", &store, "--blocks", &format!("{bucket}endpoint=http://{}", meter.address)];
    let (mut aggregators, mut addresses) = (Vec::new(), Vec::new());
    for index in 0..AGGREGATORS {
        addresses.push(process::free_address()?);
        aggregators.push(Process::any_aggregator(binary, addresses[index], flags).await?);
    }
    let fleet = Fleet::start(&addresses, settings.shared_agents);
    for address in &addresses {
        cluster_load::until_whole(*address, &fleet, settings.shared_agents).await?;
    }
    let shrink = if settings.quick { 10 } else { 1 };
    sleep(WARM_UP / shrink).await;

    let count = || -> Result<_> {
        let [s3_writes, s3_others, s3_bytes] =
            meter.counts.each_ref().map(|it| it.load(Ordering::Relaxed) as f64);
        Ok(Counts {
            postgres_cpu_seconds: postgres.cpu_seconds()?,
            log_bytes: postgres.number("pg_current_wal_lsn() - '0/0'")?,
            writes: postgres
                .number("(SELECT xact_commit FROM pg_stat_database WHERE datname = current_database())")?,
            aggregators_cpu_seconds: aggregators.iter().map(Process::cpu_seconds).sum::<Result<_>>()?,
            s3_writes,
            s3_others,
            s3_bytes,
        })
    };
    let (began, before) = (Instant::now(), count()?);
    sleep(MEASURED / shrink).await;
    let (seconds, after) = (began.elapsed().as_secs_f64(), count()?);
    let rate = |figure: fn(Counts) -> f64| (figure(after) - figure(before)) / seconds;
    let size = postgres.number(&format!(
        "(SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND relnamespace = '{}'::regnamespace)",
        postgres.schema
    ))?;
    add(
        "PostgreSQL",
        format!(
            "{:.3} cores; {:.0} transactions a second; {:.2} MB of log a second; {:.0} MB of tables",
            rate(|it| it.postgres_cpu_seconds),
            rate(|it| it.writes),
            rate(|it| it.log_bytes) / MB,
            size / MB
        ),
    );
    add(
        "S3",
        format!(
            "{:.1} writes, {:.0} other requests and {:.1} MB a minute",
            60.0 * rate(|it| it.s3_writes),
            60.0 * rate(|it| it.s3_others),
            60.0 * rate(|it| it.s3_bytes) / MB
        ),
    );
    let peaks = aggregators.iter().map(Process::peak_resident_mib).collect::<Result<Vec<_>>>()?;
    let (cores, peak) = (rate(|it| it.aggregators_cpu_seconds), peaks.into_iter().fold(0.0, f64::max));
    add(
        "the aggregators",
        format!("{cores:.2} cores in all; {peak:.0} MiB in the largest; lag {:.1?}", fleet.lag()),
    );

    let ledgers = fleet.finish().await?;
    for address in addresses {
        audit::check(address, &ledgers).await?;
    }
    report.peer(format!("PostgreSQL {}", postgres.ask("SHOW server_version")?));
    Ok(())
}

struct Postgres {
    url: String,
    schema: String,
}

impl Postgres {
    fn new(store: &str) -> Result<Self> {
        let (url, schema) = store.rsplit_once("schema=").context("the store has no schema")?;
        Ok(Self { url: url.trim_end_matches(['&', '?']).into(), schema: schema.into() })
    }

    fn ask(&self, sql: &str) -> Result<String> {
        let psql = Path::new(&env::var("SIDELIGHT_POSTGRES_BIN").unwrap_or_default()).join("psql");
        let output =
            Command::new(psql).args(["-XAt", "-c", sql, &self.url]).output().context("cannot run psql")?;
        ensure!(output.status.success(), "psql failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    fn number(&self, expression: &str) -> Result<f64> {
        Ok(self.ask(&format!("SELECT {expression}"))?.parse()?)
    }

    /// Of the server's first process and all its children, past and present.
    fn cpu_seconds(&self) -> Result<f64> {
        let session = self.ask(
            "SELECT min(pid) FROM pg_stat_activity WHERE usename = current_user AND pid <> pg_backend_pid()",
        )?;
        let status = fs::read_to_string(format!("/proc/{session}/status"))
            .context("PostgreSQL must be on this host")?;
        let first =
            status.lines().find_map(|line| line.strip_prefix("PPid:")).context("no PPid")?.trim().to_owned();
        let mut ticks = 0;
        for entry in fs::read_dir("/proc")?.flatten() {
            let stat = fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
            let fields: Vec<_> = stat.rsplit_once(") ").map_or("", |(_, rest)| rest).split(' ').collect();
            if entry.file_name() == *first || fields.get(1) == Some(&&*first) {
                ticks += fields[11..15].iter().map(|field| field.parse::<u64>()).sum::<Result<u64, _>>()?;
            }
        }
        Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
    }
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
