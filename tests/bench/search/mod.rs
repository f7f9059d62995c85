//! Searching stored output, beside ripgrep on the plain files and on their zstd archives.

mod writer;

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rusqlite::Connection;
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::{SearchOutputRequest, Selector, SubscribeOutputRequest};
use tonic::transport::Channel;

use self::writer::Writer;
use crate::Settings;
use crate::log_lines::LogLines;
use crate::process::{self, Process};
use crate::report::{Report, Row, quantile_ms};

const TASKS: usize = 2000;
const QUICK_TASKS: usize = 200;
/// So that the tasks print 2 GiB.
const LINES_PER_TASK: usize = 6400;
/// A task that writes in bulk writes in this many chunks.
const BULK_CHUNKS: usize = 4;
const RARE_WORD: &str = "Segmentation";
const NO_LITERAL: &str = r"[0-9]{5} [0-9]{3}[a-z]{2} [a-z]{5}=[a-f]{8}";
const COMMON_WORD: &str = "payment";
const REQUEST_IDS: usize = 9;
const FOLLOWED_LINES: usize = 500;
const PATIENCE: Duration = Duration::from_secs(900);

type Client = OutputServiceClient<Channel>;

/// What the peers take: CPU seconds and the count of lines for each pattern, and the bytes of the archives.
struct Peers {
    patterns: Vec<(String, f64, u64)>,
    archive_bytes: u64,
}

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let (home, tasks) = (tempfile::tempdir()?, if settings.quick { QUICK_TASKS } else { TASKS });
    let peers = Peers::measure(home.path(), tasks, report)?;
    for (way, lines_per_chunk) in [("in bulk", LINES_PER_TASK / BULK_CHUNKS), ("line by line", 1)] {
        let (dir, address) = (tempfile::tempdir()?, process::free_address()?);
        let flags = ["--output-compact-after", "2s"];
        let aggregator = Process::aggregator_with(binary, address, dir.path(), &flags).await?;
        let bytes = fill(address, tasks, lines_per_chunk).await?;
        let disk_bytes = compacted_bytes(dir.path()).await?;
        let (gib, ratio) =
            (bytes as f64 / f64::from(1 << 30), disk_bytes as f64 / peers.archive_bytes as f64);
        let mut add = |what: &str, sidelight, beside, goal, met: bool| {
            report.add(Row {
                what: format!("{what}, in {gib:.1} GiB written {way}"),
                sidelight,
                beside,
                goal,
                met: met && !settings.quick,
            });
        };
        let cost = format!(
            "{:.0} CPU s to store and compact, at most {:.0} MiB of memory",
            aggregator.cpu_seconds()?,
            aggregator.peak_resident_mib()?
        );
        add(
            "Disk",
            format!("{} MiB, or {ratio:.2} times; {cost}", disk_bytes >> 20),
            format!("`zstd -3`: {} MiB", peers.archive_bytes >> 20),
            "1.15 times",
            ratio <= 1.15,
        );

        let client = Client::new(process::channel(address).await?);
        let mut seconds = Vec::new();
        for (pattern, theirs, lines) in &peers.patterns {
            let (before, (found, read)) = (aggregator.cpu_seconds()?, count(client.clone(), pattern).await?);
            ensure!(found == *lines, "{pattern} is in {lines} lines, and {found} were found");
            seconds.push([aggregator.cpu_seconds()? - before, *theirs, 100.0 * read / bytes as f64]);
        }
        let of_ids =
            [0, 1, 2].map(|index| seconds[2..].iter().map(|it| it[index]).sum::<f64>() / REQUEST_IDS as f64);
        for (what, [ours, theirs, read], peer, goal, share) in [
            ("A rare word", seconds[0], "ripgrep", "a third", 3.0),
            ("A request id", of_ids, "ripgrep", "a third", 3.0),
            ("A pattern with no literal", seconds[1], "`zstd -dc` into ripgrep", "no more", 1.0),
        ] {
            add(
                what,
                format!("{ours:.2} CPU s; it read {read:.1}%"),
                format!("{peer}: {theirs:.2}"),
                goal,
                ours * share <= theirs,
            );
        }

        let mut times = Vec::new();
        for _ in 0..11 {
            let (began, request) =
                (Instant::now(), SearchOutputRequest { pattern: COMMON_WORD.into(), ..Default::default() });
            ensure!(client.clone().search_output(request).await?.into_inner().matches.len() == 100);
            times.push(began.elapsed());
        }
        let median = quantile_ms(&mut times, 0.5);
        add(
            "The newest 100 matches of a common word",
            format!("median {median:.0} ms"),
            String::new(),
            "100 ms",
            median <= 100.0,
        );

        if lines_per_chunk == 1 {
            let before = follow(address, "before").await?;
            let search_on = async |client: Client| -> Result<f64> {
                loop {
                    count(client.clone(), NO_LITERAL).await?;
                }
            };
            let searches = try_join_all((0..8).map(|_| search_on(client.clone())));
            let beside =
                tokio::select! { p99 = follow(address, "beside") => p99?, failed = searches => failed?[0] };
            // The better of two, or one slow moment would make any figure look good beside it.
            let alone = before.min(follow(address, "after").await?);
            add(
                "A follower's p99 beside eight searches",
                format!("{beside:.1} ms"),
                format!("alone: {alone:.1} ms"),
                "twice",
                beside <= 2.0 * alone,
            );
        }
    }
    Ok(())
}

/// Adds a task's next lines. A few of them have the rare word.
fn print(lines: &mut LogLines, task: usize, numbers: std::ops::Range<usize>) -> Vec<u8> {
    let mut text = Vec::new();
    for number in numbers {
        if task % 500 == 7 && number == task {
            text.extend(format!("{RARE_WORD} fault: ").as_bytes());
        }
        lines.write(&mut text);
    }
    text
}

/// The tasks take turns. It gives the bytes that they printed.
async fn fill(address: SocketAddr, tasks: usize, lines_per_chunk: usize) -> Result<u64> {
    let (mut writer, mut all_bytes) = (Writer::open(address, "job", tasks).await?, 0);
    let mut printers: Vec<_> = (0..tasks).map(|task| (task, LogLines::new(task as u64))).collect();
    let (mut batch, mut bytes, mut random) = (Vec::new(), 0, fastrand::Rng::with_seed(1));
    for first in (0..LINES_PER_TASK).step_by(lines_per_chunk) {
        random.shuffle(&mut printers);
        for (task, lines) in &mut printers {
            let text = print(lines, *task, first..first + lines_per_chunk);
            (bytes, all_bytes) = (bytes + text.len(), all_bytes + text.len() as u64);
            batch.push((*task, text));
            if bytes >= 2 << 20 {
                bytes = 0;
                writer.write(std::mem::take(&mut batch), 2).await?;
            }
        }
    }
    writer.write(batch, 0).await.map(|()| all_bytes)
}

/// Waits for compaction, and gives the bytes of the blocks and of the pages in use in the database.
async fn compacted_bytes(dir: &Path) -> Result<u64> {
    let (db, began) = (Connection::open(dir.join("sidelight.db"))?, Instant::now());
    let is_done = "SELECT recent_bytes = 0 AND compacted_sequence >= sealed_sequence FROM output_state, output_compaction";
    loop {
        ensure!(began.elapsed() < PATIENCE, "the output was not compacted");
        let was_done = db.query_row(is_done, [], |row| row.get(0))?;
        // The blocks that were replaced are deleted just after.
        tokio::time::sleep(Duration::from_secs(1)).await;
        if was_done {
            let used = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
            let (blocks, rows) = (
                process::folder_bytes(&dir.join("blocks")),
                db.query_row(used, [], |row| row.get::<_, i64>(0))? as u64,
            );
            eprintln!("blocks take {} MiB, and the database {}", blocks >> 20, rows >> 20);
            return Ok(blocks + rows);
        }
    }
}

/// The matching lines of all pages, and the bytes that were read for them.
async fn count(mut client: Client, pattern: &str) -> Result<(u64, f64)> {
    let mut request =
        SearchOutputRequest { pattern: pattern.into(), page_size: 10_000, ..Default::default() };
    let (mut lines, mut bytes) = (0, 0.0);
    loop {
        let page = client.search_output(request.clone()).await?.into_inner();
        (lines, bytes, request.page_token) =
            (lines + page.matches.len() as u64, bytes + page.bytes_read, page.next_page_token);
        if request.page_token.is_empty() {
            return Ok((lines, bytes));
        }
    }
}

/// The 99th percentile, in milliseconds, of the time from sending a line to a subscriber's getting it.
async fn follow(address: SocketAddr, name: &str) -> Result<f64> {
    let (mut writer, mut times) = (Writer::open(address, name, 1).await?, Vec::new());
    let selector = Some(Selector { framework: vec![name.into()], ..Default::default() });
    let mut client = Client::new(process::channel(address).await?);
    let mut stream = client
        .subscribe_output(SubscribeOutputRequest { selector, ..Default::default() })
        .await?
        .into_inner();
    for _ in 0..FOLLOWED_LINES {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let began = Instant::now();
        writer.write(vec![(0, b"line\n".to_vec())], 1).await?;
        while stream.message().await?.context("the subscription ended")?.event.is_none() {}
        times.push(began.elapsed());
    }
    Ok(quantile_ms(&mut times, 0.99))
}

impl Peers {
    fn measure(dir: &Path, tasks: usize, report: &mut Report) -> Result<Self> {
        let (mut patterns, mut archives) =
            (vec![RARE_WORD.to_owned(), NO_LITERAL.into()], fs::File::create(dir.join("all.zst"))?);
        fs::create_dir(dir.join("plain"))?;
        for task in 0..tasks {
            let text = print(&mut LogLines::new(task as u64), task, 0..LINES_PER_TASK);
            fs::write(dir.join(format!("plain/{task}")), &text)?;
            archives.write_all(&zstd::bulk::compress(&text, 3)?)?;
            if task % 20 == 0 && patterns.len() < 2 + REQUEST_IDS {
                let text = String::from_utf8(text)?;
                patterns.push(
                    text.split("trace=").nth(100 + task).context("it has too few requests")?[..16].to_owned(),
                );
            }
        }
        report.peer(
            shell(dir, "rg --version", "")
                .context("install ripgrep and zstd")?
                .0
                .lines()
                .next()
                .unwrap_or_default()
                .into(),
        );
        let measure = |pattern: String| -> Result<_> {
            let script = if pattern == NO_LITERAL {
                r#"zstd -dc all.zst | rg -- "$0""#
            } else {
                r#"rg -- "$0" plain"#
            };
            let (found, first) = shell(dir, script, &pattern)?;
            let second = shell(dir, script, &pattern)?.1;
            Ok((pattern, first.min(second), found.lines().count() as u64))
        };
        Ok(Self {
            patterns: patterns.into_iter().map(measure).collect::<Result<_>>()?,
            archive_bytes: archives.metadata()?.len(),
        })
    }
}

/// What a script prints, and its CPU seconds.
fn shell(dir: &Path, script: &str, argument: &str) -> Result<(String, f64)> {
    let script = format!("TIMEFORMAT='%U %S'; time {script}");
    let output =
        Command::new("bash").args(["-c", &script, argument]).env("LC_ALL", "C").current_dir(dir).output()?;
    let times = String::from_utf8(output.stderr)?;
    ensure!(output.status.success(), "{script} failed: {times}");
    Ok((
        String::from_utf8(output.stdout)?,
        times.split_whitespace().map(str::parse::<f64>).sum::<Result<_, _>>()?,
    ))
}
