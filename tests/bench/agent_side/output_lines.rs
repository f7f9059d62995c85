//! Many tasks that print line by line, beside rsyslog following the same files.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sidelight_demo::{FrameworkInfo, Task};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::rsyslog::Rsyslog;
use super::site::{GIVE_UP, Site};
use crate::log_lines::LogLines;
use crate::report::{Report, Row};
use crate::{Settings, audit};

const LINES_PER_SECOND: u32 = 10;
/// For each program to open the files, and for the flush interval to settle.
const WARM_UP_SECONDS: u32 = 5;

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let (tasks, seconds) = if settings.quick { (100, 5) } else { (1000, 30) };
    let mut site = Site::start(binary, 1).await?;
    let framework = site.cluster.register(FrameworkInfo::new("shop"));
    let task = |id: String| (&framework, id.clone(), Task::new(&id, "exec sleep 3600").resources(0.1, 64.0));
    site.launch(&(0..tasks).map(|number| task(format!("web.{number}"))).collect::<Vec<_>>()).await?;
    let lines = f64::from(tasks * seconds * LINES_PER_SECOND);

    // Sampling 1,000 containers is no part of it.
    let sidecar = site.start_sidecars_with(None, &["--interval", "5m"]).await?.remove(0);
    site.until_runs_stored(tasks as usize).await?;
    let cpu = || anyhow::Ok([sidecar.cpu_seconds()?, site.aggregator()?.cpu_seconds()?]);
    let mut bytes = print(&site, WARM_UP_SECONDS).await?;
    let before = cpu()?;
    bytes += print(&site, seconds).await?;
    // What is held back arrives meanwhile.
    sleep(Duration::from_secs(2)).await;
    let [of_sidecar, of_aggregator] = cpu()?;
    let [of_sidecar, of_aggregator] = [of_sidecar - before[0], of_aggregator - before[1]];
    drop(sidecar);
    let stored = audit::output_bytes(site.address, Default::default(), bytes).await?;
    ensure!(stored == bytes, "{stored} bytes are stored and {bytes} were printed");

    let ours = lines / (of_sidecar + of_aggregator);
    let (mut beside, mut times) = ("rsyslog is not installed".to_owned(), 0.0);
    if let Some(rsyslog) = Rsyslog::find() {
        let files: Vec<_> = site.tasks.iter().map(|task| task.sandbox.join("stdout")).collect();
        let (process, received) = rsyslog.follow(&files).await?;
        bytes += print(&site, WARM_UP_SECONDS).await?;
        let before = process.cpu_seconds()?;
        bytes += print(&site, seconds).await?;
        let began = Instant::now();
        while *received.borrow() < bytes {
            ensure!(began.elapsed() < GIVE_UP, "rsyslog sent {} of {bytes} bytes", *received.borrow());
            sleep(Duration::from_millis(50)).await;
        }
        let theirs = lines / (process.cpu_seconds()? - before);
        times = ours / theirs;
        beside = format!(
            "rsyslog, to a socket that stores nothing: {theirs:.0}; Sidelight is {times:.1} times that"
        );
    }
    report.add(Row {
        what: format!("Lines per CPU second, from {tasks} tasks that each print {LINES_PER_SECOND} a second"),
        sidelight: format!(
            "{ours:.0}; the sidecar took {of_sidecar:.2} CPU seconds and the aggregator {of_aggregator:.2}"
        ),
        beside,
        goal: "twice the peer",
        met: !settings.quick && times >= 2.0,
    });
    Ok(())
}

/// Has the tasks print in turn, with one write for each line. Gives the bytes.
async fn print(site: &Site, seconds: u32) -> Result<usize> {
    let mut files = site.tasks.iter().map(|task| task.stdout()).collect::<Result<Vec<File>>>()?;
    let work = move || {
        let (began, per_second) = (Instant::now(), files.len() as u32 * LINES_PER_SECOND);
        let (mut lines, mut line, mut bytes) = (LogLines::new(fastrand::u64(..)), Vec::new(), 0);
        for number in 0..seconds * per_second {
            std::thread::sleep(
                (Duration::from_secs(1) * number / per_second).saturating_sub(began.elapsed()),
            );
            line.clear();
            lines.write(&mut line);
            let turn = number as usize % files.len();
            files[turn].write_all(&line)?;
            bytes += line.len();
        }
        Ok(bytes)
    };
    spawn_blocking(work).await.context("the printer panicked")?
}
