//! The whole half over gRPC, against an aggregator that the test plays.

use std::fs;
use std::time::Duration;

use sidelight_proto::ingest::v1::ingest_service_server::{IngestService, IngestServiceServer};
use sidelight_proto::ingest::v1::output_down::Message as Down;
use sidelight_proto::ingest::v1::output_up::Message as Up;
use sidelight_proto::ingest::v1::*;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

use super::logger::append;
use super::rig::{RUN, record};
use super::store::{Store, data};
use crate::file_events::FileEvents;
use crate::handoff::{OutputChannels, RunNotice, ServedAgent};
use crate::link::Link;
use crate::output::{self, OutputConfig};
use crate::sandbox;

type Replies<T> = UnboundedReceiverStream<Result<T, Status>>;

struct Call {
    up: Streaming<OutputUp>,
    down: mpsc::UnboundedSender<Result<OutputDown, Status>>,
}

impl Call {
    fn send(&self, message: Down) {
        self.down.send(Ok(OutputDown { message: Some(message), ..OutputDown::default() })).unwrap();
    }

    async fn next(&mut self) -> Up {
        self.up.message().await.unwrap().unwrap().message.unwrap()
    }

    /// Says which agent called.
    async fn handshake(&mut self) -> String {
        let Up::Hello(hello) = self.next().await else { panic!("no hello") };
        self.send(Down::Welcome(OutputWelcome::default()));
        hello.identity.unwrap().agent_id
    }

    async fn serve_until(&mut self, store: &mut Store, done: impl Fn(&Store) -> bool) {
        while !done(store) {
            match self.next().await {
                Up::Open(open) => {
                    let streams = open.streams.into_iter().map(|stream| store.open(stream)).collect();
                    self.send(Down::Opened(OpenedStreams { streams }));
                }
                Up::Batch(batch) => {
                    store.commit(batch.chunks);
                    self.send(Down::Committed(batch.sequence));
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

struct Aggregator(mpsc::UnboundedSender<Call>);

#[tonic::async_trait]
impl IngestService for Aggregator {
    type PushUsageStream = Replies<UsageDown>;
    type PushOutputStream = Replies<OutputDown>;

    async fn push_output(
        &self,
        up: Request<Streaming<OutputUp>>,
    ) -> Result<Response<Replies<OutputDown>>, Status> {
        let (down, replies) = mpsc::unbounded_channel();
        let _ = self.0.send(Call { up: up.into_inner(), down });
        Ok(Response::new(replies.into()))
    }

    async fn push_usage(
        &self,
        _: Request<Streaming<UsageUp>>,
    ) -> Result<Response<Replies<UsageDown>>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn report_trouble(&self, _: Request<TroubleReport>) -> Result<Response<TroubleReceipt>, Status> {
        Err(Status::unimplemented(""))
    }
}

async fn play() {
    let work_dir = tempfile::tempdir().unwrap();
    let listener = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let link = Link::new(&listener.local_addr().unwrap().to_string(), Default::default()).unwrap();
    let (caller, mut calls) = mpsc::unbounded_channel();
    tokio::spawn(
        Server::builder().serve_with_incoming(IngestServiceServer::new(Aggregator(caller)), listener),
    );

    let host = |agent_id: &str| {
        let identity = Identity { agent_id: agent_id.into(), ..Identity::default() };
        Some(ServedAgent { identity, work_dir: work_dir.path().into(), generation: 0 })
    };
    let ((hosts, known), (notify, notices)) = (watch::channel(host("agent")), mpsc::channel(1));
    let channels = OutputChannels { host: known, notices, findings: watch::channel(Vec::new()).0 };
    let shutdown = CancellationToken::new();
    let config = OutputConfig { quiet_period: Duration::from_millis(50), ..OutputConfig::default() };
    let half = tokio::spawn(output::run(config, link, FileEvents::start(), channels, shutdown.clone()));

    let mut notice =
        RunNotice { record: record(RUN), sandbox: sandbox::locate(work_dir.path(), &record(RUN)).unwrap() };
    let stdout = work_dir.path().join(&notice.sandbox).join("stdout");
    fs::create_dir_all(stdout.parent().unwrap()).unwrap();
    append(&stdout, "one ");

    let mut call = calls.recv().await.unwrap();
    assert_eq!(call.handshake().await, "agent");
    let action = Some(sandbox_request::Action::Read(ReadFile::default()));
    call.send(Down::Request(SandboxRequest {
        request_id: 7,
        run: Some(record(RUN)),
        path: "stdout".into(),
        action,
    }));
    let Up::Reply(SandboxReply { request_id: 7, result }) = call.next().await else { panic!("no reply") };
    assert!(matches!(result, Some(sandbox_reply::Result::Part(FilePart { size: 4, .. }))), "{result:?}");

    let mut store = Store::default();
    let reached =
        |offset| move |store: &Store| store.find(RUN, "stdout").is_some_and(|it| it.offset == offset);
    notify.send(notice.clone()).await.unwrap();
    call.serve_until(&mut store, reached(4)).await;
    append(&stdout, "two ");
    assert!(matches!(call.next().await, Up::Batch(_)));
    call.down.send(Err(Status::unavailable("the batch is lost"))).unwrap();

    let mut call = calls.recv().await.unwrap();
    call.handshake().await;
    call.serve_until(&mut store, reached(8)).await;
    hosts.send_replace(host("renamed"));

    let mut call = calls.recv().await.unwrap();
    assert_eq!(call.handshake().await, "renamed");
    append(&stdout, "three");
    notice.record.end = Some(RunEnd { at_ms: sidelight_proto::time::now_ms(), ..RunEnd::default() });
    notify.send(notice).await.unwrap();
    call.serve_until(&mut store, |store| store.streams.iter().all(|stream| stream.ended)).await;
    assert_eq!(store.find(RUN, "stdout").unwrap().pieces, [data("one two three")]);

    shutdown.cancel();
    half.await.unwrap().unwrap();
}

#[tokio::test]
async fn output_outlasts_a_lost_batch_and_a_new_agent_id() {
    tokio::time::timeout(Duration::from_secs(120), play()).await.unwrap();
}
