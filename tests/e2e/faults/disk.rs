//! What only the kernel can show: syncs, and a file system that is really full.

use std::fs;
use std::process::Command;

use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::*;
use sidelight_proto::time::now_ms;
use sidelight_tests::{soon, until};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::faults::audit::{assert_all_in_history, audit, measured_service, settle_service};
use crate::faults::client::channel;
use crate::faults::daemon::Daemon;
use crate::faults::rig::{PLAIN, Rig};
use crate::faults::witness::Witness;

/// Logs each write and sync of the database's log when it returns. Syncs are held up, so that an
/// acknowledgement which did not wait for one would overtake it.
const STRACE: &str = "strace --follow-forks --seccomp-bpf --successful-only --string-limit=65536 \
                      --trace=write,pwrite64,fsync,fdatasync --inject=fsync,fdatasync:delay_enter=200ms";

pub(crate) fn works(words: &[&str]) -> bool {
    Command::new(words[0]).args(&words[1..]).output().is_ok_and(|output| output.status.success())
}

#[tokio::test]
#[ignore = "needs strace"]
async fn an_acknowledgement_follows_the_sync_of_its_data() {
    let strace: Vec<_> = STRACE.split_whitespace().collect();
    assert!(works(&[&strace[..], &["true"]].concat()), "strace is missing, or may not trace");
    let mut aggregator = Daemon::aggregator();
    let (trace, log) = (aggregator.path("trace"), aggregator.dir.join("sidelight.db-wal"));
    aggregator.wrap(&[&strace[..], &["-o", trace.to_str().unwrap(), "-P", log.to_str().unwrap()]].concat());
    let mut client = IngestServiceClient::new(channel(&format!("http://{}", aggregator.serve().await)));
    let assert_synced = |marker: &str| {
        let trace = fs::read_to_string(&trace).unwrap();
        let (_, after) = trace.split_once(marker).unwrap_or_else(|| panic!("{marker} was not even written"));
        assert!(after.contains("sync("), "{marker} was acknowledged before it was synced");
    };
    let identity = Some(Identity { agent_id: "a".into(), state_id: "s".into(), ..Default::default() });
    let run = |id: &str| RunRecord {
        container_id: id.into(),
        agent_id: "a".into(),
        started_at_ms: now_ms(),
        ..Default::default()
    };

    let (up, queue) = mpsc::unbounded_channel();
    let send = |message| up.send(UsageUp { message: Some(message) }).unwrap();
    send(usage_up::Message::Hello(UsageHello {
        identity: identity.clone(),
        time_ms: now_ms(),
        ..Default::default()
    }));
    let mut down = soon(client.push_usage(UnboundedReceiverStream::new(queue))).await.unwrap().into_inner();
    let mut reply = async || soon(down.message()).await.unwrap().unwrap().message.unwrap();
    reply().await;
    for sequence in 1..=3 {
        let marker = format!("usage-{sequence}");
        let runs = vec![run(&marker)];
        send(usage_up::Message::Batch(UsageBatch {
            sequence,
            time_ms: now_ms(),
            runs,
            ..Default::default()
        }));
        assert_eq!(reply().await, usage_down::Message::Committed(sequence));
        assert_synced(&marker);
    }

    let (up, queue) = mpsc::unbounded_channel();
    let send = |message| up.send(OutputUp { message: Some(message) }).unwrap();
    send(output_up::Message::Hello(OutputHello { identity }));
    let streams = vec![OpenStream { run: Some(run("c")), file: "stdout".into(), old: false }];
    send(output_up::Message::Open(OpenStreams { streams }));
    let mut down = soon(client.push_output(UnboundedReceiverStream::new(queue))).await.unwrap().into_inner();
    let mut reply = async || soon(down.message()).await.unwrap().unwrap().message.unwrap();
    reply().await;
    let output_down::Message::Opened(opened) = reply().await else { panic!("the stream was not opened") };
    for sequence in 1..=3 {
        let (marker, stream_id) = (format!("output-{sequence}"), opened.streams[0].stream_id);
        let body =
            Some(chunk::Body::Data(Payload { bytes: marker.clone().into(), compressed: false, length: 8 }));
        let chunks = vec![Chunk { stream_id, offset: (sequence - 1) * 8, body, ..Default::default() }];
        send(output_up::Message::Batch(OutputBatch { sequence, chunks }));
        assert_eq!(reply().await, output_down::Message::Committed(sequence));
        assert_synced(&marker);
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_full_file_system_is_named_and_costs_nothing() {
    let mut aggregator = Daemon::aggregator();
    aggregator.use_small_disk(16).await;
    let mut rig = Rig::start_with(1, aggregator).await;
    let (mut witness, service) = (Witness::start(&rig), measured_service(&rig, PLAIN).await);

    rig.aggregator.fill_disk();
    rig.workload.finish_job(PLAIN, 3).await;
    for daemon in rig.daemons() {
        until(async || daemon.log(), |log| log.contains("is full")).await;
    }
    witness.look(&rig.client).await;

    rig.aggregator.free_disk();
    settle_service(&rig, &service).await;
    audit(&rig, [&mut witness]).await;
    assert_all_in_history(&rig, &service).await;
}
