//! VictoriaMetrics, as the peer for storing samples.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use prost::encoding::{self, WireType};
use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{Sample, UsageBatch};

use crate::process::{self, Process};

const PROGRAM: &str = "victoria-metrics";
const LABELS: [&str; 4] = ["agent", "app", "container", "framework"];

type Value = (&'static str, fn(&Sample) -> Option<u64>);

/// The values of a sample, those that Sidelight's history keeps first.
pub(crate) const VALUES: [Value; 8] = [
    ("cpu", |sample| sample.cpu_nanos),
    ("rss", |sample| sample.rss_bytes),
    ("periods", |sample| sample.cpu_periods),
    ("throttled", |sample| sample.cpu_throttled_periods),
    ("cache", |sample| sample.cache_bytes),
    ("total", |sample| sample.total_bytes),
    ("read", |sample| sample.io_read_bytes),
    ("written", |sample| sample.io_write_bytes),
];

#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Csv,
    /// Each request has this many seconds of every series.
    RemoteWrite {
        seconds: usize,
    },
}

/// What storing some samples has cost.
pub(crate) struct Cost {
    pub(crate) cpu_seconds: f64,
    pub(crate) bytes: u64,
}

/// Nothing if it is not installed.
pub(crate) fn version() -> Option<String> {
    let printed = |program, args: &[&str]| {
        String::from_utf8(Command::new(program).args(args).output().ok()?.stdout).ok()
    };
    let own = printed(PROGRAM, &["--version"])?;
    // Debian's build does not know its own.
    let packaged = printed("dpkg-query", &["--show", "--showformat=${Version}", PROGRAM]);
    Some(format!("{PROGRAM} {}", packaged.filter(|it| !it.is_empty()).unwrap_or(own).trim()))
}

/// Has a new server store `values` of the samples in each second's batches, and checks that it has.
pub(crate) async fn store(
    seconds: impl Iterator<Item = Vec<UsageBatch>>,
    protocol: Protocol,
    values: &[Value],
) -> Result<Cost> {
    let (dir, address) = (tempfile::tempdir()?, process::free_address()?);
    let (client, url) = (process::http_client()?, format!("http://{address}"));
    let server = start(dir.path(), address.to_string(), &client).await?;
    let (path, per_request) = match protocol {
        Protocol::Csv => (format!("/api/v1/import/csv?format={}", csv_format(values)), 1),
        Protocol::RemoteWrite { seconds } => ("/api/v1/write".into(), seconds),
    };
    let (mut seconds, mut runs, mut points) = (seconds.peekable(), Runs::new(), 0);
    while seconds.peek().is_some() {
        seconds.by_ref().take(per_request).flatten().for_each(|batch| note(batch, &mut runs));
        let samples = runs.values().flat_map(|(_, samples)| samples);
        points += samples.flat_map(|sample| values.iter().filter_map(|(_, of)| of(sample))).count();
        let body = match protocol {
            Protocol::Csv => csv(&runs, values),
            Protocol::RemoteWrite { .. } => remote_write(&runs, values),
        };
        runs.values_mut().for_each(|(_, samples)| samples.clear());
        client.post(format!("{url}{path}")).body(body).send().await?.error_for_status()?;
    }
    let get =
        async |path: &str| anyhow::Ok(client.get(format!("{url}{path}")).send().await?.error_for_status()?);
    get("/internal/force_flush").await?;
    let cpu_seconds = server.cpu_seconds()?;

    get("/internal/force_merge").await?;
    until_idle(&server).await?;
    let counted = get("/api/v1/query?nocache=1&query=sum(count_over_time({__name__!=\"\"}[1d]))").await?;
    let stored = counted.json::<serde_json::Value>().await?["data"]["result"][0]["value"][1].clone();
    ensure!(
        stored.as_str().and_then(|text| text.parse().ok()) == Some(points),
        "{PROGRAM} holds {stored} values and {points} were sent"
    );
    server.stop().await?;
    let bytes = ["data", "indexdb"].map(|part| process::folder_bytes(&dir.path().join(part)));
    Ok(Cost { cpu_seconds, bytes: bytes.iter().sum() })
}

async fn start(dir: &Path, address: String, client: &reqwest::Client) -> Result<Process> {
    let mut command = Command::new(PROGRAM);
    command.args(["-loggerLevel=ERROR", "-httpListenAddr", &address, "-storageDataPath"]).arg(dir);
    let server = Process::start(command.stdout(Stdio::null()))?;
    for _ in 0..600 {
        if client.get(format!("http://{address}/health")).send().await.is_ok() {
            return Ok(server);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    None.context("victoria-metrics did not start")
}

async fn until_idle(server: &Process) -> Result<()> {
    loop {
        let before = server.cpu_seconds()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        if server.cpu_seconds()? - before < 0.05 {
            return Ok(());
        }
    }
}

/// By key, a run's [`LABELS`], and its samples that are yet to be sent with their whole times.
type Runs = HashMap<u64, ([String; 4], Vec<Sample>)>;

fn note(batch: UsageBatch, runs: &mut Runs) {
    for mut run in batch.runs {
        let host = run.agent_id.rsplit('-').next().unwrap_or_default().to_owned();
        let (key, app) = (run_key(&run.container_id), run.tasks.remove(0).app);
        runs.entry(key).or_insert(([host, app, run.container_id, run.framework_name], Vec::new()));
    }
    // A run's first sample has no value but CPU time, and a CSV line cannot leave any out.
    for sample in batch.samples.into_iter().filter(|sample| sample.rss_bytes.is_some()) {
        let timed = Sample { time_offset_ms: batch.time_ms + sample.time_offset_ms, ..sample };
        runs.entry(sample.run_key).and_modify(|(_, samples)| samples.push(timed));
    }
}

fn csv_format(values: &[Value]) -> String {
    let labels = LABELS.iter().map(|name| format!("label:{name}"));
    let columns =
        labels.chain(["time:unix_ms".into()]).chain(values.iter().map(|(name, _)| format!("metric:{name}")));
    (1..).zip(columns).map(|(place, column)| format!("{place}:{column}")).collect::<Vec<_>>().join(",")
}

fn csv(runs: &Runs, values: &[Value]) -> Vec<u8> {
    let mut text = String::new();
    for (labels, samples) in runs.values() {
        for sample in samples {
            let _ = write!(text, "{},{}", labels.join(","), sample.time_offset_ms);
            for (_, of) in values {
                text.push(',');
                let _ = of(sample).map(|value| write!(text, "{value}"));
            }
            text.push('\n');
        }
    }
    text.into_bytes()
}

/// A Prometheus `WriteRequest`. Its Snappy frame is one literal, which costs the peer least to open.
fn remote_write(runs: &Runs, values: &[Value]) -> Vec<u8> {
    let field = |tag, content: &[u8], message: &mut Vec<u8>| {
        encoding::encode_key(tag, WireType::LengthDelimited, message);
        encoding::encode_varint(content.len() as u64, message);
        message.extend(content);
    };
    let (mut request, mut series, mut part) = (Vec::new(), Vec::new(), Vec::new());
    for (labels, samples) in runs.values() {
        for (metric, of) in values.iter().filter(|(_, of)| samples.iter().any(|it| of(it).is_some())) {
            let labels = LABELS.into_iter().zip(labels.iter().map(String::as_str));
            for (name, value) in [("__name__", *metric)].into_iter().chain(labels) {
                field(1, name.as_bytes(), &mut part);
                field(2, value.as_bytes(), &mut part);
                field(1, part.drain(..).as_slice(), &mut series);
            }
            for (value, time_ms) in samples.iter().filter_map(|it| Some((of(it)?, it.time_offset_ms))) {
                encoding::double::encode(1, &(value as f64), &mut part);
                encoding::int64::encode(2, &time_ms, &mut part);
                field(2, part.drain(..).as_slice(), &mut series);
            }
            field(1, series.drain(..).as_slice(), &mut request);
        }
    }
    let mut frame = Vec::new();
    encoding::encode_varint(request.len() as u64, &mut frame);
    if let Some(last) = (request.len() as u32).checked_sub(1) {
        frame.push(63 << 2);
        frame.extend(last.to_le_bytes());
    }
    frame.extend(request);
    frame
}
