//! Keeps the output stream to the aggregator open, and carries messages between it and the tailer.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{OutputHello, SandboxRequest, output_down::Message as Down, output_up};
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status};

use super::message::Message;
use super::outbox::Uplink;
use super::{OutputConfig, on_demand};
use crate::backoff::Backoff;
use crate::handoff::{ServedAgent, known_host};
use crate::link::{Client, Link, LinkError};

/// Reads and listings that are under way or whose replies wait to be sent. Each holds up to 1 MiB.
const MAX_REQUESTS: usize = 16;

/// A stream that lasted this long was a good one.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);

/// So many short streams in a row are worth a finding.
const FAILURES_TO_REPORT: u32 = 3;

struct Session<'a> {
    config: Arc<OutputConfig>,
    link: Link,
    mailbox: &'a mpsc::Sender<Message>,
    requests: Arc<Semaphore>,
}

/// Returns only when the usage half has gone.
pub(super) async fn keep_connected(
    config: Arc<OutputConfig>,
    link: Link,
    mut hosts: watch::Receiver<Option<ServedAgent>>,
    mailbox: &mpsc::Sender<Message>,
) {
    let session = Session { config, link, mailbox, requests: Arc::new(Semaphore::new(MAX_REQUESTS)) };
    let (mut backoff, mut failures) = (Backoff::default(), 0);
    while let Some(host) = known_host(&mut hosts).await {
        let started = Instant::now();
        let choice = session.link.current().await;
        let attempt = async {
            // The usage half reports a failure to connect.
            let client = session.link.connect_to(&choice).await?;
            session.run_stream(client, &host).await.inspect_err(|_| failures += 1)
        };
        let ended = tokio::select! {
            Err(error) = attempt => Some(error),
            true = async { hosts.wait_for(|now| now.as_ref() != Some(&host)).await.is_ok() } => None,
            () = session.link.changed_from(&choice) => None,
        };
        if started.elapsed() > HEALTHY_AFTER {
            backoff.reset();
            failures = 0;
        }
        let error = ended.as_ref().filter(|_| failures >= FAILURES_TO_REPORT).map(LinkError::to_string);
        session.send(Message::Disconnected { error });
        if let Some(error) = ended {
            tracing::debug!("output is waiting: {error}");
            let wait = backoff.next_delay(error.fenced, 1);
            let _ = tokio::time::timeout(wait, session.link.changed_from(&choice)).await;
        }
    }
}

impl Session<'_> {
    async fn run_stream(&self, mut client: Client, host: &ServedAgent) -> Result<Infallible, LinkError> {
        // The tailer's window and `MAX_REQUESTS` bound what is in it.
        let (sender, outgoing) = unbounded_channel();
        let uplink = Uplink(sender);
        uplink.send(output_up::Message::Hello(OutputHello { identity: Some(host.identity.clone()) }));
        let outgoing = UnboundedReceiverStream::new(outgoing).map(|(up, _permit)| up);
        let mut incoming = self.link.with_timeout(client.push_output(outgoing)).await?.into_inner();
        let first = self.link.with_timeout(incoming.message()).await?.ok_or_else(|| self.link.closed())?;
        let Some(Down::Welcome(welcome)) = first.message else {
            return Err(self.link.status_error(&Status::internal("its first message was no welcome")));
        };
        self.send(Message::Connected { uplink: uplink.clone(), welcome, work_dir: host.work_dir.clone() });
        loop {
            let down = incoming.message().await.map_err(|status| self.link.status_error(&status))?;
            let down = down.ok_or_else(|| self.link.closed())?;
            let flush_interval = Duration::from_millis(down.flush_interval_ms.into());
            match down.message {
                Some(Down::Opened(opened)) => self.send(Message::Opened(opened.streams)),
                Some(Down::Committed(sequence)) => self.send(Message::Committed { sequence, flush_interval }),
                Some(Down::Request(request)) => self.serve(request, host, &uplink),
                Some(Down::Welcome(_)) | None => {}
            }
        }
    }

    fn serve(&self, request: SandboxRequest, host: &ServedAgent, uplink: &Uplink) {
        let request_id = request.request_id;
        if let Some(Action::Flush(_)) = request.action {
            let container_id = request.run.map(|run| run.container_id).unwrap_or_default();
            return self.send(Message::Flush { request_id, container_id, file: request.path });
        }
        let Ok(permit) = self.requests.clone().try_acquire_owned() else {
            let message = format!("this agent's sidecar is busy with {MAX_REQUESTS} other reads; try again");
            return uplink.reply(request_id, on_demand::refuse(Code::ResourceExhausted, message), None);
        };
        let (config, work_dir, uplink) = (self.config.clone(), host.work_dir.clone(), uplink.clone());
        tokio::task::spawn_blocking(move || {
            uplink.reply(request_id, on_demand::answer(&config, &work_dir, &request), Some(permit));
        });
    }

    fn send(&self, message: Message) {
        // If the thread has died, `run` is about to say so.
        let _ = self.mailbox.send(message);
    }
}
