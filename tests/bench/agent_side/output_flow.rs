//! One task's large file on its way to the durable store, beside rsyslog on the same file.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sidelight_demo::{FrameworkInfo, Task};
use sidelight_proto::v1::ReadOutputRequest;
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::read_output_response::Event;
use tokio::time::timeout;
use xxhash_rust::xxh3::Xxh3;

use super::rsyslog::Rsyslog;
use super::site::{GIVE_UP, Site};
use crate::log_lines::LogLines;
use crate::report::{Report, Row};
use crate::{Settings, process};

const MIB: f64 = (1 << 20) as f64;

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let mut site = Site::start(binary, 1).await?;
    let framework = site.cluster.register(FrameworkInfo::new("shop"));
    site.launch(&[(&framework, "web".into(), Task::new("web", "exec sleep 3600"))]).await?;
    let (bytes, hash) = fill(&site, if settings.quick { 16 << 20 } else { 100 << 20 })?;
    let speed = |time: Duration| bytes as f64 / MIB / time.as_secs_f64();

    let began = Instant::now();
    let sidecar = site.start_sidecars(None).await?.remove(0);
    timeout(GIVE_UP, until_committed(&site, bytes)).await.context("the file was not stored")??;
    let ours = speed(began.elapsed());
    let peaks = [sidecar.peak_resident_mib()?, site.aggregator()?.peak_resident_mib()?];
    let cpu = [sidecar.cpu_seconds()?, site.aggregator()?.cpu_seconds()?];
    drop(sidecar);
    site.restart_aggregator().await?;
    ensure!(stored_hash(&site).await? == hash, "the stored bytes are not the file's");
    eprintln!("the data directory holds {} MiB", process::folder_bytes(&site.data_dir()) >> 20);

    let (mut beside, mut times) = ("rsyslog is not installed".to_owned(), 0.0);
    if let Some(rsyslog) = Rsyslog::find() {
        let shipped = rsyslog.ship(&site.tasks[0].sandbox.join("stdout"), bytes).await?;
        ensure!(shipped.hash == hash, "the bytes that rsyslog sent are not the file's");
        times = ours / speed(shipped.time);
        beside = format!(
            "rsyslog, imfile to TCP: {:.0} MiB/s in {:.0} MiB; Sidelight is {times:.1} times that",
            speed(shipped.time),
            shipped.peak_mib
        );
        report.peer(rsyslog.version);
    }
    report.add(Row {
        what: format!("Output from a file of {:.0} MiB to the durable store", bytes as f64 / MIB),
        sidelight: format!(
            "{ours:.0} MiB/s; sidecar {:.0} MiB and {:.1} CPU seconds, aggregator {:.0} MiB and {:.1}",
            peaks[0], cpu[0], peaks[1], cpu[1]
        ),
        beside,
        goal: "5 times the peer",
        met: !settings.quick && times >= 5.0,
    });
    Ok(())
}

/// Writes at least `least` bytes to the task's `stdout`, and gives their number and their hash.
fn fill(site: &Site, least: u64) -> Result<(u64, u128)> {
    let (mut stdout, mut lines) = (site.tasks[0].stdout()?, LogLines::new(1));
    let (mut hash, mut bytes, mut buffer) = (Xxh3::new(), 0, Vec::new());
    while bytes < least {
        buffer.clear();
        while buffer.len() < 64 << 10 {
            lines.write(&mut buffer);
        }
        stdout.write_all(&buffer)?;
        hash.update(&buffer);
        bytes += buffer.len() as u64;
    }
    // So that writing it back is no part of anyone's time.
    stdout.sync_all()?;
    Ok((bytes, hash.digest128()))
}

/// Readers are given only what is committed, so this waits for the last byte.
async fn until_committed(site: &Site, bytes: u64) -> Result<()> {
    let request =
        ReadOutputRequest { follow: true, from: Some(From::Offset(bytes - 1)), ..Default::default() };
    read(site, request, |_| false).await
}

async fn stored_hash(site: &Site) -> Result<u128> {
    let mut hash = Xxh3::new();
    let take = |data: &[u8]| {
        hash.update(data);
        true
    };
    read(site, ReadOutputRequest::default(), take).await?;
    Ok(hash.digest128())
}

/// Gives the task's output to `take` for as long as that wants more.
async fn read(site: &Site, request: ReadOutputRequest, mut take: impl FnMut(&[u8]) -> bool) -> Result<()> {
    let request = ReadOutputRequest { selector: Some(site.tasks[0].selector()), ..request };
    let mut client = OutputServiceClient::new(process::channel(site.address).await?);
    let mut responses = client.read_output(request).await?.into_inner();
    while let Some(response) = responses.message().await? {
        match response.event {
            Some(Event::Data(data)) if !take(&data.data) => break,
            Some(Event::Gap(gap)) => bail!("the stored output has a gap: {gap:?}"),
            _ => {}
        }
    }
    Ok(())
}
