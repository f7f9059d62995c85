//! A sidecar whose every message a test decides, and readers that gather what they are sent.

use std::time::Duration;

use bytes::Bytes;
pub(crate) use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
pub(crate) use sidelight_proto::ingest::v1::sandbox_request::Action;
pub(crate) use sidelight_proto::ingest::v1::*;
pub(crate) use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::output_service_client::OutputServiceClient;
pub(crate) use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::read_output_response::Event;
pub(crate) use sidelight_proto::v1::{
    End, EndReason, Gap, GapReason, ReadOutputRequest, ReadOutputResponse, Selector, Start,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
pub(crate) use tonic::{Code, Status, Streaming};

use crate::jobs::output;
pub(crate) use crate::testing::*;

const DEADLINE: Duration = Duration::from_secs(60);

/// Both of a sidecar's streams.
pub(crate) struct Sidecar {
    pub(crate) usage: TestSidecar,
    pub(crate) output: OutputStream,
}

pub(crate) struct OutputStream {
    up: mpsc::Sender<OutputUp>,
    down: Streaming<OutputDown>,
    sequence: u64,
    pub(crate) welcome: OutputWelcome,
}

/// An open stream and how far it has been written.
pub(crate) struct File {
    pub(crate) id: u64,
    pub(crate) offset: u64,
}

impl Sidecar {
    pub(crate) async fn connect(server: &TestServer, agent_id: &str) -> Self {
        // A long interval, so that an agent does not count as silent on a slow machine.
        let usage = server.sidecar_with(UsageHello { interval_ms: 600_000, ..hello(agent_id) }).await;
        Self { usage, output: OutputStream::connect(server, identity(agent_id)).await }
    }

    pub(crate) async fn report(&mut self, runs: &[&RunRecord]) {
        self.usage.send(now_ms(), runs.iter().copied().cloned().collect(), vec![]).await;
    }

    /// Reports a run, and archives the start of its stdout.
    pub(crate) async fn start(&mut self, run: &RunRecord, text: &str) -> File {
        self.report(&[run]).await;
        let mut file = self.output.open(run, "stdout").await;
        if !text.is_empty() {
            self.output.write(&mut file, text).await;
        }
        file
    }

    /// Reports a run, and archives the whole of its stdout.
    pub(crate) async fn archive(&mut self, run: &RunRecord, text: &str) {
        let file = self.start(run, text).await;
        self.output.end(&file).await;
    }
}

impl OutputStream {
    pub(crate) async fn connect(server: &TestServer, identity: Identity) -> Self {
        let (up, outbound) = mpsc::channel(64);
        let hello = output_up::Message::Hello(OutputHello { identity: Some(identity) });
        up.send(OutputUp { message: Some(hello) }).await.unwrap();
        let mut client = ingest_service_client::IngestServiceClient::new(server.channel().await);
        let down = client.push_output(ReceiverStream::new(outbound)).await.unwrap().into_inner();
        let mut stream = Self { up, down, sequence: 0, welcome: OutputWelcome::default() };
        let output_down::Message::Welcome(welcome) = stream.next().await.unwrap() else {
            panic!("no welcome")
        };
        Self { welcome, ..stream }
    }

    pub(crate) async fn next(&mut self) -> Result<output_down::Message, Status> {
        Ok(next(&mut self.down).await?.message.unwrap())
    }

    async fn send(&self, message: output_up::Message) {
        let _ = self.up.send(OutputUp { message: Some(message) }).await;
    }

    pub(crate) async fn ask_to_open(&mut self, run: &RunRecord, file: &str, old: bool) -> OpenedStream {
        let streams = vec![OpenStream { run: Some(run.clone()), file: file.into(), old }];
        self.send(output_up::Message::Open(OpenStreams { streams })).await;
        match self.next().await.unwrap() {
            output_down::Message::Opened(mut opened) => opened.streams.remove(0),
            other => panic!("an open was answered with {other:?}"),
        }
    }

    pub(crate) async fn open(&mut self, run: &RunRecord, file: &str) -> File {
        let opened = self.ask_to_open(run, file, false).await;
        assert!(!opened.closed, "{opened:?}");
        File { id: opened.stream_id, offset: opened.offset }
    }

    /// Opens the stdout of each run with one message.
    pub(crate) async fn open_all(&mut self, runs: &[RunRecord]) -> Vec<File> {
        let stdout =
            |run: &RunRecord| OpenStream { run: Some(run.clone()), file: "stdout".into(), old: false };
        self.send(output_up::Message::Open(OpenStreams { streams: runs.iter().map(stdout).collect() })).await;
        let output_down::Message::Opened(opened) = self.next().await.unwrap() else { panic!("not opened") };
        opened.streams.iter().map(|opened| File { id: opened.stream_id, offset: opened.offset }).collect()
    }

    /// Sends a batch without waiting.
    pub(crate) async fn post(&mut self, chunks: Vec<Chunk>) {
        self.sequence += 1;
        self.send(output_up::Message::Batch(OutputBatch { sequence: self.sequence, chunks })).await;
    }

    /// Sends a batch, and waits until it and all before it are committed.
    pub(crate) async fn commit(&mut self, chunks: Vec<Chunk>) -> Result<(), Status> {
        self.post(chunks).await;
        loop {
            match self.next().await? {
                output_down::Message::Committed(sequence) if sequence == self.sequence => return Ok(()),
                output_down::Message::Committed(_) => {}
                other => panic!("a batch was answered with {other:?}"),
            }
        }
    }

    pub(crate) async fn write(&mut self, file: &mut File, bytes: impl AsRef<[u8]>) {
        self.commit(vec![file.data(bytes)]).await.unwrap();
    }

    pub(crate) async fn end(&mut self, file: &File) {
        self.commit(vec![file.end()]).await.unwrap();
    }

    pub(crate) async fn request(&mut self) -> SandboxRequest {
        match self.next().await.unwrap() {
            output_down::Message::Request(request) => request,
            other => panic!("expected a request, got {other:?}"),
        }
    }

    pub(crate) async fn answer(&self, request: &SandboxRequest, answer: Answer) {
        self.send(output_up::Message::Reply(SandboxReply {
            request_id: request.request_id,
            result: Some(answer),
        }))
        .await;
    }

    /// Answers every request until `work` is done.
    pub(crate) async fn serving<T>(
        &mut self,
        answer: impl Fn(&SandboxRequest) -> Answer,
        work: impl Future<Output = T>,
    ) -> T {
        let serve = async {
            loop {
                let request = self.request().await;
                self.answer(&request, answer(&request)).await;
            }
        };
        tokio::select! { done = work => done, never = serve => never }
    }
}

impl File {
    fn chunk(&mut self, body: chunk::Body, span: u64) -> Chunk {
        let offset = self.offset;
        self.offset += span;
        Chunk {
            stream_id: self.id,
            offset,
            checkpoint: format!("at {}", self.offset).into(),
            body: Some(body),
        }
    }

    pub(crate) fn data(&mut self, bytes: impl AsRef<[u8]>) -> Chunk {
        let bytes = Bytes::copy_from_slice(bytes.as_ref());
        let length = bytes.len() as u32;
        self.chunk(chunk::Body::Data(Payload { bytes, compressed: false, length }), length.into())
    }

    pub(crate) fn compressed(&mut self, bytes: &[u8]) -> Chunk {
        let (length, bytes) = (bytes.len() as u32, zstd::bulk::compress(bytes, 1).unwrap().into());
        self.chunk(chunk::Body::Data(Payload { bytes, compressed: true, length }), length.into())
    }

    pub(crate) fn gap(&mut self, reason: GapReason, length: Option<u64>) -> Chunk {
        self.chunk(chunk::Body::Gap(gap(self.offset, reason, length)), length.unwrap_or(1))
    }

    pub(crate) fn end(&self) -> Chunk {
        File { ..*self }.chunk(chunk::Body::End(true), 0)
    }
}

pub(crate) fn gap(offset: u64, reason: GapReason, length: Option<u64>) -> Gap {
    Gap { offset, reason: reason.into(), length }
}

/// A task of the framework `batch` on the agent `a`, which has just started.
pub(crate) fn running(task_id: &str, container_id: &str) -> RunRecord {
    command_run("a", "batch", task_id, container_id, now_ms())
}

pub(crate) fn finished(task_id: &str, container_id: &str) -> RunRecord {
    ended(running(task_id, container_id), now_ms(), "TASK_FINISHED")
}

pub(crate) fn task_selector(task_id: &str) -> Selector {
    Selector { framework: strings(&["id-of-batch"]), task: strings(&[task_id]), ..Default::default() }
}

pub(crate) fn of_task(task_id: &str) -> ReadOutputRequest {
    ReadOutputRequest { selector: Some(task_selector(task_id)), ..Default::default() }
}

pub(crate) fn following(task_id: &str) -> ReadOutputRequest {
    ReadOutputRequest { follow: true, ..of_task(task_id) }
}

pub(crate) async fn client(server: &TestServer) -> OutputServiceClient<Channel> {
    OutputServiceClient::new(server.channel().await)
}

pub(crate) async fn next<T>(stream: &mut Streaming<T>) -> Result<T, Status> {
    let message = tokio::time::timeout(DEADLINE, stream.message()).await.expect("nothing came");
    Ok(message?.expect("the stream stopped early"))
}

/// Seals all recent output into one block.
pub(crate) async fn seal(server: &TestServer) {
    output::seal(server.compactor(), u64::MAX).await.unwrap();
}

/// One `ReadOutput` call, which checks that offsets follow each other.
#[derive(Debug)]
pub(crate) struct Call {
    stream: Streaming<ReadOutputResponse>,
    offset: u64,
    pub(crate) start: Start,
    pub(crate) bytes: Vec<u8>,
    pub(crate) gaps: Vec<Gap>,
    pub(crate) end: End,
}

impl Call {
    pub(crate) async fn begin(server: &TestServer, request: ReadOutputRequest) -> Result<Self, Status> {
        let stream = client(server).await.read_output(request).await?.into_inner();
        Ok(Self {
            stream,
            offset: 0,
            start: Start::default(),
            bytes: vec![],
            gaps: vec![],
            end: End::default(),
        })
    }

    /// Takes one event, and says whether it was the end.
    async fn step(&mut self) -> Result<bool, Status> {
        match next(&mut self.stream).await?.event.unwrap() {
            Event::Start(start) => (self.offset, self.start) = (start.offset, start),
            Event::Data(data) => {
                assert_eq!(data.offset, self.offset);
                self.offset += data.data.len() as u64;
                self.bytes.extend(data.data);
            }
            Event::Gap(gap) => {
                assert_eq!(gap.offset, self.offset);
                self.offset += gap.length.unwrap_or(1);
                self.gaps.push(gap);
            }
            Event::End(end) => {
                assert_eq!(end.offset, self.offset);
                self.end = end;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads until it has had just this text.
    pub(crate) async fn expect(&mut self, text: &str) {
        while self.bytes.len() < text.len() {
            assert!(!self.step().await.unwrap(), "it ended early: {:?}", self.end);
        }
        assert_eq!(self.text(), text);
    }

    pub(crate) async fn finish(mut self) -> Result<Self, Status> {
        while !self.step().await? {}
        assert!(self.stream.message().await?.is_none(), "something came after the end");
        Ok(self)
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.bytes).unwrap()
    }

    pub(crate) fn outcome(&self) -> (&str, EndReason, bool) {
        (self.text(), self.end.reason(), self.end.complete)
    }
}

pub(crate) async fn try_read(server: &TestServer, request: ReadOutputRequest) -> Result<Call, Status> {
    Call::begin(server, request).await?.finish().await
}

pub(crate) async fn read(server: &TestServer, request: ReadOutputRequest) -> Call {
    try_read(server, request).await.unwrap()
}

#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, words: &str) {
    let status = outcome.unwrap_err();
    assert!(status.code() == code && status.message().contains(words), "{status:?}");
}
