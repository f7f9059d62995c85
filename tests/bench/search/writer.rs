//! A bare output stream, which stores many tasks' chunks as a sidecar would.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::{
    Chunk, Identity, OpenStream, OpenStreams, OutputBatch, OutputDown, OutputHello, OutputUp, Payload,
    RunKind, RunRecord, TaskRecord, chunk, output_down, output_up,
};
use sidelight_proto::time::now_ms;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::process;

/// As the sidecar has it.
const COMPRESS_FROM: usize = 512;
const OPENED_AT_ONCE: usize = 1000;

pub(super) struct Writer {
    /// Bounded by its sender, which waits for commits.
    up: mpsc::UnboundedSender<OutputUp>,
    down: Streaming<OutputDown>,
    sequence: u64,
    committed: u64,
    /// Each task's stream, and how far it has been written.
    streams: Vec<(u64, u64)>,
}

impl Writer {
    /// The tasks are `NAME-0` and so on, on an agent and of a framework of that name.
    pub(super) async fn open(address: SocketAddr, name: &str, tasks: usize) -> Result<Self> {
        let identity = Identity {
            agent_id: name.into(),
            hostname: name.into(),
            state_id: name.into(),
            sidecar_version: "benchmark".into(),
        };
        let (up, outbound) = mpsc::unbounded_channel();
        up.send(OutputUp {
            message: Some(output_up::Message::Hello(OutputHello { identity: Some(identity) })),
        })?;
        let mut client = IngestServiceClient::new(process::channel(address).await?);
        let down = client.push_output(UnboundedReceiverStream::new(outbound)).await?.into_inner();
        let mut writer = Self { up, down, sequence: 0, committed: 0, streams: Vec::new() };
        writer.next().await?;
        let stdout = |number| {
            let (id, started_at_ms) = (format!("{name}-{number}"), now_ms());
            let run = RunRecord {
                container_id: id.clone(),
                agent_id: name.into(),
                framework_id: name.into(),
                executor_id: id.clone(),
                kind: RunKind::Command.into(),
                started_at_ms,
                tasks: vec![TaskRecord { task_id: id, started_at_ms, ..Default::default() }],
                ..Default::default()
            };
            OpenStream { run: Some(run), file: "stdout".into(), old: false }
        };
        for streams in (0..tasks).map(stdout).collect::<Vec<_>>().chunks(OPENED_AT_ONCE) {
            writer.up.send(OutputUp {
                message: Some(output_up::Message::Open(OpenStreams { streams: streams.to_vec() })),
            })?;
            let output_down::Message::Opened(opened) = writer.next().await? else {
                bail!("the files were not opened")
            };
            writer.streams.extend(opened.streams.iter().map(|it| (it.stream_id, 0)));
        }
        Ok(writer)
    }

    async fn next(&mut self) -> Result<output_down::Message> {
        self.down.message().await?.and_then(|it| it.message).context("the stream is closed")
    }

    /// Sends one chunk for each task and text, and waits until no more than so many batches are under way.
    pub(super) async fn write(&mut self, texts: Vec<(usize, Vec<u8>)>, under_way: u64) -> Result<()> {
        let mut chunks = Vec::new();
        for (task, text) in texts {
            let ((stream_id, offset), length) = (self.streams[task], text.len() as u32);
            let compressed = text.len() >= COMPRESS_FROM;
            let bytes = if compressed { zstd::bulk::compress(&text, 1)? } else { text }.into();
            chunks.push(Chunk {
                stream_id,
                offset,
                body: Some(chunk::Body::Data(Payload { bytes, compressed, length })),
                ..Default::default()
            });
            self.streams[task].1 += u64::from(length);
        }
        self.sequence += 1;
        self.up.send(OutputUp {
            message: Some(output_up::Message::Batch(OutputBatch { sequence: self.sequence, chunks })),
        })?;
        while self.committed + under_way < self.sequence {
            if let output_down::Message::Committed(sequence) = self.next().await? {
                self.committed = sequence;
            }
        }
        Ok(())
    }
}
