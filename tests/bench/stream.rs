//! A bare usage stream, for filling a store with the past before anything is measured.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use sidelight_proto::ingest::v1::ingest_service_client::IngestServiceClient;
use sidelight_proto::ingest::v1::{UsageBatch, UsageDown, UsageHello, UsageUp, usage_down, usage_up};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::process;

pub(crate) struct Stream {
    /// Bounded by what its sender has to send.
    up: mpsc::UnboundedSender<UsageUp>,
    down: Streaming<UsageDown>,
}

impl Stream {
    pub(crate) async fn open(address: SocketAddr, hello: UsageHello) -> Result<Self> {
        let mut client = IngestServiceClient::new(process::channel(address).await?);
        let (up, outbound) = mpsc::unbounded_channel();
        up.send(UsageUp { message: Some(usage_up::Message::Hello(hello)) })?;
        let mut down = client.push_usage(UnboundedReceiverStream::new(outbound)).await?.into_inner();
        match down.message().await?.and_then(|reply| reply.message) {
            Some(usage_down::Message::Welcome(_)) => Ok(Self { up, down }),
            _ => bail!("no welcome"),
        }
    }

    pub(crate) fn send(&self, batch: UsageBatch) -> Result<()> {
        self.up
            .send(UsageUp { message: Some(usage_up::Message::Batch(batch)) })
            .ok()
            .context("the stream is closed")
    }

    /// Waits for the next acknowledgement.
    pub(crate) async fn committed(&mut self) -> Result<u64> {
        match self.down.message().await?.and_then(|reply| reply.message) {
            Some(usage_down::Message::Committed(sequence)) => Ok(sequence),
            _ => bail!("the stream is closed"),
        }
    }
}
