//! An aggregator keeps within its disk, its budget and its memory, and finds its way back from a full disk.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::*;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{DiagnoseRequest, GetUsageRequest};
use sidelight_tests::{http_get, soon, until};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use crate::faults::client::{Client, channel};
use crate::faults::daemon::Daemon;

const MIB: u64 = 1 << 20;
const CHUNK_BYTES: u32 = 256 << 10;

async fn serve(aggregator: &mut Daemon) -> Client {
    Client::new(&format!("http://{}", aggregator.serve().await))
}

async fn until_finding(client: &Client, code: &str) {
    let diagnose = async || client.usage().diagnose(DiagnoseRequest::default()).await.unwrap().into_inner();
    until(diagnose, |diagnosis| diagnosis.findings.iter().any(|finding| finding.code == code)).await;
}

/// Archives the whole stdout of a new run, in bytes that do not compress, and gives the last chunk of them.
async fn archive(client: &Client, container_id: &str, bytes: u64) -> Result<Vec<u8>, Status> {
    let (up, queue) = mpsc::unbounded_channel();
    let send = |message| drop(up.send(OutputUp { message: Some(message) }));
    let identity = Some(Identity { agent_id: "a".into(), state_id: "s".into(), ..Default::default() });
    send(output_up::Message::Hello(OutputHello { identity }));
    let (container_id, agent_id) = (container_id.into(), "a".into());
    let run = Some(RunRecord { container_id, agent_id, started_at_ms: now_ms(), ..Default::default() });
    let streams = vec![OpenStream { run, file: "stdout".into(), old: false }];
    send(output_up::Message::Open(OpenStreams { streams }));
    let mut ingest = IngestServiceClient::new(channel(&client.url));
    let mut down = soon(ingest.push_output(UnboundedReceiverStream::new(queue))).await?.into_inner();
    let mut reply = async || soon(down.message()).await.map(|reply| reply.unwrap().message.unwrap());
    reply().await?;
    let output_down::Message::Opened(opened) = reply().await? else { panic!("the stream was not opened") };

    let mut data = vec![0; CHUNK_BYTES as usize];
    fastrand::Rng::with_seed(1).fill(&mut data);
    for (sequence, offset) in (1..).zip((0..=bytes).step_by(data.len())) {
        let payload = Payload { bytes: data.clone().into(), compressed: false, length: CHUNK_BYTES };
        let body = Some(if offset < bytes { chunk::Body::Data(payload) } else { chunk::Body::End(true) });
        let chunks =
            vec![Chunk { stream_id: opened.streams[0].stream_id, offset, body, ..Default::default() }];
        send(output_up::Message::Batch(OutputBatch { sequence, chunks }));
        reply().await?;
    }
    Ok(data)
}

/// As a sidecar does, it tries again until there is room.
async fn assert_takes_output(client: &Client) {
    let mut attempts = (0..).map(|attempt| format!("{}-{attempt}", now_ms()));
    let attempt = async || {
        let run = attempts.next().unwrap();
        archive(client, &run, MIB).await.map(|_| run)
    };
    let output = client.output(&until(attempt, Result::is_ok).await.unwrap()).await;
    assert_eq!((output.bytes.len() as u64, output.gaps.len()), (MIB, 0));
}

fn bytes_in(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_in(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn the_budget_covers_the_whole_directory() {
    let mut aggregator = Daemon::aggregator();
    aggregator.command.extend(["--disk-budget", "64MiB"].map(String::from));
    let (client, mut peak) = (serve(&mut aggregator).await, 0);
    let watch = async {
        loop {
            peak = bytes_in(&aggregator.dir).max(peak);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::select! { outcome = archive(&client, "flood", 128 * MIB) => drop(outcome.unwrap()), () = watch => {} }
    println!("the directory took at most {} MiB", peak / MIB);
    assert!((32 * MIB..=64 * MIB).contains(&peak), "{peak}");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_disk_below_the_budget_is_reported_and_output_makes_room_on_it() {
    let mut aggregator = Daemon::aggregator();
    aggregator.use_small_disk(64).await;
    let client = serve(&mut aggregator).await;
    let last_chunk = archive(&client, "flood", 128 * MIB).await.unwrap();
    until_finding(&client, "disk-below-budget").await;
    let output = client.output("flood").await;
    assert!(output.bytes.len() as u64 > 32 * MIB && output.bytes.ends_with(&last_chunk));
    let missing: u64 = output.gaps.iter().map(|(_, gap)| gap.length.unwrap()).sum();
    assert_eq!(missing + output.bytes.len() as u64, 128 * MIB);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_disk_that_is_mostly_output_is_made_room_on_after_a_crash() {
    let mut aggregator = Daemon::aggregator();
    aggregator.use_small_disk(64).await;
    archive(&serve(&mut aggregator).await, "flood", 40 * MIB).await.unwrap();
    aggregator.kill();
    aggregator.fill_disk();
    let client = serve(&mut aggregator).await;
    assert_takes_output(&client).await;
    assert!(client.output("flood").await.bytes.len() as u64 > 16 * MIB);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn on_a_disk_that_others_filled_it_starts_answers_and_loses_nothing_however_it_was_stopped() {
    for is_killed in [true, false] {
        let mut aggregator = Daemon::aggregator();
        aggregator.use_small_disk(64).await;
        archive(&serve(&mut aggregator).await, "kept", 4 * MIB).await.unwrap();
        match is_killed {
            true => aggregator.kill(),
            false => aggregator.terminate().await,
        }
        aggregator.fill_disk();
        let client = serve(&mut aggregator).await;
        let is_full = async || {
            aggregator.fill_disk();
            http_get(&format!("{}/v1/diagnosis", client.url)).await.unwrap().1
        };
        until(is_full, |diagnosis| diagnosis.contains("disk-full")).await;
        assert_eq!(client.output("kept").await.bytes.len() as u64, 4 * MIB);
        aggregator.free_disk();
        assert_takes_output(&client).await;
    }
}

fn memory_kib(daemon: &Daemon, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn an_oversized_forecast_is_refused_in_little_memory() {
    let mut aggregator = Daemon::aggregator();
    let address = aggregator.serve().await;
    let peak_kib = || memory_kib(&aggregator, "VmHWM:");
    let (before, zeros) = (peak_kib(), "0,".repeat(2_000_000));
    for (body, words) in [
        (format!(r#"{{"values": [{zeros}0]}}"#), "there are 2000001 values"),
        (format!(r#"{{"selector": {{"task": [{zeros}0]}}}}"#), "at most 50400 values"),
    ] {
        let (mut socket, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        let head = "POST /v1/forecast HTTP/1.1\r\nhost: localhost\r\nconnection: close";
        socket
            .write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .unwrap();
        socket.read_to_string(&mut reply).unwrap();
        let grown_mib = (peak_kib() - before) / 1024;
        println!("the peak of memory grew by {grown_mib} MiB");
        assert!(grown_mib < 48 && reply.contains(words), "{grown_mib} MiB: {reply}");
    }
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn many_calls_for_a_small_page_take_little_memory_beside_many_runs() {
    const RUNS: usize = 10_000;
    let mut aggregator = Daemon::aggregator();
    let (client, (up, queue)) = (serve(&mut aggregator).await, mpsc::unbounded_channel());
    let send = |message| up.send(UsageUp { message: Some(message) }).unwrap();
    let identity = Some(Identity { agent_id: "a".into(), state_id: "s".into(), ..Default::default() });
    send(usage_up::Message::Hello(UsageHello { identity, time_ms: now_ms(), ..Default::default() }));
    let run = |number| RunRecord {
        container_id: format!("{number:036}"),
        agent_id: "a".into(),
        started_at_ms: now_ms(),
        tasks: vec![TaskRecord { task_id: format!("web.{number:036}"), ..Default::default() }],
        ..Default::default()
    };
    let runs = (0..RUNS).map(run).collect();
    send(usage_up::Message::Batch(UsageBatch { sequence: 1, time_ms: now_ms(), runs, ..Default::default() }));
    let mut ingest = IngestServiceClient::new(channel(&client.url));
    let mut down = soon(ingest.push_usage(UnboundedReceiverStream::new(queue))).await.unwrap().into_inner();
    while soon(down.message()).await.unwrap().unwrap().message != Some(usage_down::Message::Committed(1)) {}

    // This sets the peak back to the present size.
    fs::write(format!("/proc/{}/clear_refs", aggregator.pid()), "5").unwrap();
    let before = memory_kib(&aggregator, "VmHWM:");
    let ask = async |number: usize| {
        let order_by = ["key", "cpu_waste"][number % 2].into();
        let request =
            GetUsageRequest { group_by: vec!["task".into()], order_by, page_size: 50, ..Default::default() };
        let page = soon(client.usage().get_usage(request)).await.unwrap().into_inner();
        assert_eq!((page.rows.len(), page.row_count as usize), (50, RUNS));
    };
    futures_util::future::join_all((0..32).map(ask)).await;
    let grown_mib = memory_kib(&aggregator, "VmHWM:").saturating_sub(before) / 1024;
    println!("the peak of memory grew by {grown_mib} MiB");
    assert!(grown_mib < 48, "{grown_mib} MiB");
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn stalled_subscribers_hold_a_page_each_and_their_memory_is_given_back() {
    const SUBSCRIBERS: u64 = 30;
    let mut aggregator = Daemon::aggregator();
    archive(&serve(&mut aggregator).await, "flood", 24 * MIB).await.unwrap();
    aggregator.terminate().await;
    let address = aggregator.serve().await;
    let before = memory_kib(&aggregator, "RssAnon:");
    let kib_each = async || memory_kib(&aggregator, "RssAnon:").saturating_sub(before) / SUBSCRIBERS;
    let subscribe = |_| {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(b"GET /v1/output/events?since=1h HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
        socket
    };
    let sockets: Vec<_> = (0..SUBSCRIBERS).map(subscribe).collect();
    sockets.iter().for_each(|mut socket| socket.read_exact(&mut [0; 4096]).unwrap());
    // They have all stalled once the aggregator reads no more blocks.
    let bytes_read = || {
        let counters = fs::read_to_string(format!("/proc/{}/io", aggregator.pid())).unwrap();
        counters.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let newly_read = async || {
        let start = bytes_read();
        tokio::time::sleep(Duration::from_secs(3)).await;
        bytes_read() - start
    };
    until(newly_read, |bytes| *bytes < CHUNK_BYTES.into()).await;
    let held = kib_each().await;
    assert!(held <= 2048, "{held} KiB each");
    drop(sockets);
    let kept = until(&kib_each, |kib| *kib <= 512).await;
    println!("each subscriber held {held} KiB, and {kept} KiB after it left");
}
