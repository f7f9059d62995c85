//! The usage stream, against an aggregator that the test plays.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::ingest_service_server::{IngestService, IngestServiceServer};
use sidelight_proto::ingest::v1::*;
use sidelight_proto::v1::Finding;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

use super::push::ACKNOWLEDGE_TIMEOUT;
use super::{AgentSnapshot, Losses, Pusher, Spool};
use crate::link::Link;

const DEADLINE: Duration = Duration::from_secs(60);

/// Moves the clock forward. It cannot stay paused, or it would run on while the sockets are waited for.
async fn advance_clock(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

type Replies<T> = UnboundedReceiverStream<Result<T, Status>>;

struct Call(Streaming<UsageUp>, mpsc::UnboundedSender<Result<UsageDown, Status>>);

impl Call {
    fn send(&self, message: usage_down::Message) {
        let _ = self.1.send(Ok(UsageDown { message: Some(message), hold_ms: 0 }));
    }

    /// The next batch's number, or `None` once the sidecar has hung up.
    async fn batch(&mut self) -> Option<u64> {
        match timeout(DEADLINE, self.0.message()).await.unwrap().ok()??.message? {
            usage_up::Message::Batch(batch) => Some(batch.sequence),
            other => panic!("{other:?} where one batch was due"),
        }
    }
}

struct Aggregator(mpsc::UnboundedSender<Call>, mpsc::UnboundedSender<TroubleReport>);

#[tonic::async_trait]
impl IngestService for Aggregator {
    type PushUsageStream = Replies<UsageDown>;
    type PushOutputStream = Replies<OutputDown>;

    async fn push_usage(
        &self,
        up: Request<Streaming<UsageUp>>,
    ) -> Result<Response<Replies<UsageDown>>, Status> {
        let (down, replies) = mpsc::unbounded_channel();
        let _ = self.0.send(Call(up.into_inner(), down));
        Ok(Response::new(replies.into()))
    }

    async fn push_output(
        &self,
        _: Request<Streaming<OutputUp>>,
    ) -> Result<Response<Replies<OutputDown>>, Status> {
        Err(Status::unimplemented("only usage is played"))
    }

    async fn report_trouble(
        &self,
        report: Request<TroubleReport>,
    ) -> Result<Response<TroubleReceipt>, Status> {
        let _ = self.1.send(report.into_inner());
        Ok(Response::new(TroubleReceipt {}))
    }
}

/// A pusher whose spool holds the batches 1 and 2.
struct Harness {
    calls: mpsc::UnboundedReceiver<Call>,
    troubles: mpsc::UnboundedReceiver<TroubleReport>,
    snapshot: watch::Sender<AgentSnapshot>,
    /// Dropping it tells the pusher to finish.
    appended: Option<watch::Sender<u64>>,
    spool: Arc<Mutex<Spool>>,
    pushing: JoinHandle<()>,
    _dir: TempDir,
}

impl Harness {
    fn start(agent_id: &str) -> Self {
        Self::listing(agent_id, "")
    }

    /// `others` is put before the played aggregator's address.
    fn listing(agent_id: &str, others: &str) -> Self {
        let listener = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let link =
            Link::new(&format!("{others}{}", listener.local_addr().unwrap()), Default::default()).unwrap();
        let ((caller, calls), (reporter, troubles)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let service = IngestServiceServer::new(Aggregator(caller, reporter));
        tokio::spawn(Server::builder().serve_with_incoming(service, listener));

        let dir = tempfile::tempdir().unwrap();
        let spool = Arc::new(Mutex::new(Spool::open(dir.path(), 1 << 20, Losses::default()).unwrap()));
        (1..=2).for_each(|sequence| spool.lock().append(UsageBatch { sequence, ..UsageBatch::default() }));
        let (snapshot, appended) = (watch::Sender::new(AgentSnapshot::default()), watch::Sender::new(2));
        snapshot.send_modify(|snapshot| snapshot.identity.agent_id = agent_id.into());
        let pusher = Pusher {
            link,
            spool: spool.clone(),
            snapshot: snapshot.subscribe(),
            appended: appended.subscribe(),
            tracker: crate::runs::inbox().0,
            interval: Duration::from_secs(1),
            first_sequence: 3,
            max_hold: Duration::from_secs(3600),
        };
        let pushing = tokio::spawn(pusher.run());
        Self { calls, troubles, snapshot, appended: Some(appended), spool, pushing, _dir: dir }
    }

    async fn welcome(&mut self, committed: u64) -> Call {
        let mut call = timeout(DEADLINE, self.calls.recv()).await.unwrap().unwrap();
        let hello = call.0.message().await.unwrap().unwrap().message;
        assert!(matches!(hello, Some(usage_up::Message::Hello(_))));
        call.send(usage_down::Message::Welcome(UsageWelcome { committed, ..UsageWelcome::default() }));
        call
    }

    async fn stop(&mut self) {
        self.appended = None;
        timeout(DEADLINE, &mut self.pushing).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_stream_that_stops_acknowledging_is_given_up_and_resumed_where_the_store_says() {
    let mut harness = Harness::start("agent");
    let mut silent = harness.welcome(0).await;
    assert_eq!([silent.batch().await, silent.batch().await], [Some(1), Some(2)]);
    advance_clock(ACKNOWLEDGE_TIMEOUT).await;
    assert_eq!(silent.batch().await, None);
    assert_eq!(harness.welcome(1).await.batch().await, Some(2));
}

#[tokio::test]
async fn a_batch_whose_number_an_earlier_start_has_used_is_sent_under_a_new_one() {
    let mut harness = Harness::start("agent");
    {
        // As after a restart, the new batch is in a file of its own.
        let mut spool = harness.spool.lock();
        spool.close();
        spool.append(UsageBatch { sequence: 3, ..UsageBatch::default() });
    }
    let mut call = harness.welcome(70).await;
    sidelight_test_support::until(async || harness.spool.lock().last_sequence(), |last| *last >= 70).await;
    harness.appended.as_ref().unwrap().send_replace(harness.spool.lock().last_sequence());
    assert_eq!(call.batch().await, Some(71));
}

#[tokio::test]
async fn samples_are_held_when_the_aggregator_asks_until_news_comes() {
    let mut harness = Harness::start("agent");
    let mut call = harness.welcome(0).await;
    assert_eq!([call.batch().await, call.batch().await], [Some(1), Some(2)]);
    let message = Some(usage_down::Message::Committed(2));
    call.1.send(Ok(UsageDown { message, hold_ms: 3_600_000 })).unwrap();
    // All shares this thread, so each pause lets the acknowledgement go a step further.
    for _ in 0..20 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let append = |sequence, runs| {
        harness.spool.lock().append(UsageBatch { sequence, runs, ..UsageBatch::default() });
        harness.appended.as_ref().unwrap().send_replace(sequence);
    };
    append(3, Vec::new());
    assert!(timeout(Duration::from_millis(300), call.batch()).await.is_err());
    append(4, vec![Default::default()]);
    assert_eq!([call.batch().await, call.batch().await], [Some(3), Some(4)]);

    append(5, Vec::new());
    assert!(timeout(Duration::from_millis(300), call.batch()).await.is_err());
    call.1.send(Ok(UsageDown { message: Some(usage_down::Message::Committed(4)), hold_ms: 0 })).unwrap();
    assert_eq!(call.batch().await, Some(5));
}

#[tokio::test]
async fn waiting_batches_share_a_message_if_the_aggregator_takes_that() {
    let mut harness = Harness::start("agent");
    let mut call = timeout(DEADLINE, harness.calls.recv()).await.unwrap().unwrap();
    call.0.message().await.unwrap();
    call.send(usage_down::Message::Welcome(UsageWelcome { takes_flushes: true, ..UsageWelcome::default() }));
    let Some(usage_up::Message::Flush(flush)) = call.0.message().await.unwrap().unwrap().message else {
        panic!("the batches came singly");
    };
    let sent: Vec<_> = flush.batches.iter().map(|batch| (batch.sequence, batch.status.is_some())).collect();
    assert_eq!(sent, [(1, true), (2, false)]);
}

#[tokio::test]
async fn a_fenced_sidecar_keeps_its_spool_and_does_not_take_the_stream_back_to_drain() {
    let mut harness = Harness::start("agent");
    let mut call = harness.welcome(0).await;
    call.1.send(Err(Status::aborted("another sidecar has connected"))).unwrap();
    while call.batch().await.is_some() {}
    harness.stop().await;
    assert!(harness.calls.is_empty());
    assert_eq!(harness.spool.lock().after(0).len(), 2);
}

#[tokio::test]
async fn the_stream_is_opened_anew_when_the_host_name_changes() {
    let mut harness = Harness::start("agent");
    let mut call = harness.welcome(0).await;
    assert_eq!([call.batch().await, call.batch().await], [Some(1), Some(2)]);
    harness.snapshot.send_modify(|snapshot| snapshot.identity.hostname = "agent-7".into());
    call.send(usage_down::Message::Committed(1));
    let mut call = timeout(Duration::from_secs(20), harness.welcome(1)).await.unwrap();
    assert_eq!(call.batch().await, Some(2));
}

#[tokio::test]
async fn trouble_is_reported_until_the_agents_id_is_known() {
    let mut harness = Harness::start("");
    let finding = Finding { code: "agent-unreachable".into(), ..Finding::default() };
    harness.snapshot.send_modify(|snapshot| snapshot.status.findings = vec![finding.clone()]);
    assert_eq!(timeout(DEADLINE, harness.troubles.recv()).await.unwrap().unwrap().findings, [finding]);
    assert!(harness.calls.is_empty());
    harness.snapshot.send_modify(|snapshot| snapshot.identity.agent_id = "agent".into());
    assert_eq!(harness.welcome(0).await.batch().await, Some(1));
}

#[tokio::test]
async fn an_aggregator_that_fails_or_is_paused_is_left_for_the_next() {
    // The kernel accepts connections for a process that is stopped.
    let paused = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut harness = Harness::listing("agent", &format!("{},", paused.local_addr().unwrap()));
    let tried = tokio::spawn(async move {
        let (mut socket, _) = paused.accept().await.unwrap();
        // Time passes quickly until the sidecar hangs up.
        let mut ignored = Vec::new();
        while timeout(Duration::from_millis(20), socket.read_to_end(&mut ignored)).await.is_err() {
            advance_clock(Duration::from_secs(1)).await;
        }
    });
    harness.welcome(0).await.1.send(Err(Status::unavailable("the store is away"))).unwrap();
    assert_eq!(harness.welcome(1).await.batch().await, Some(2));
    assert!(tried.is_finished(), "the other aggregator was never tried");
}
