//! The output half of the sidecar: follows sandbox files and pushes them to the aggregator.
//!
//! One thread, the [`tailer`], owns all state and does all file work. The [`session`] carries its
//! messages over gRPC. The sidecar stores nothing: the files are the spool, and the aggregator
//! keeps the checkpoints. `README.md` says what can be lost, and how that shows.

mod backlog;
mod checkpoint;
mod config;
mod findings;
mod follower;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz_checks;
mod message;
mod on_demand;
mod outbox;
mod reader;
mod rotation;
mod schedule;
mod search;
mod session;
#[cfg(feature = "simulation")]
pub(crate) mod simulation;
mod stream;
mod tailer;
#[cfg(test)]
mod tests;
mod waker;

use std::sync::{Arc, mpsc};
use std::{io, thread};

pub use config::{FilePattern, FilePatternError, OutputConfig};
use message::Message;
use tailer::Tailer;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::file_events::FileEvents;
use crate::handoff::{OutputChannels, RunNotice, ServedAgent, known_host};
use crate::link::Link;

/// Notices that may wait for the tailer's thread.
const NOTICES_IN_TRANSIT: usize = 256;

/// Runs until `shutdown`. It fails only if its thread cannot start, or dies.
pub(crate) async fn run(
    config: OutputConfig,
    link: Link,
    file_events: FileEvents,
    channels: OutputChannels,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let OutputChannels { host, notices, findings } = channels;
    let config = Arc::new(config);
    let (mailbox, messages) = mpsc::channel();
    let tailer = Tailer::new(config.clone(), file_events, mailbox.clone(), findings)?;
    let (alive, mut stopped) = oneshot::channel::<()>();
    thread::Builder::new().name("output".into()).spawn(move || {
        let _alive = alive;
        tailer.run(&messages);
    })?;
    // The thread must stop even if this future is dropped.
    let stop = scopeguard::guard(&mailbox, |mailbox| drop(mailbox.send(Message::Stop)));
    let work = async {
        tokio::join!(
            pass_notices(notices, host.clone(), &mailbox),
            session::keep_connected(config, link, host, &mailbox)
        );
        std::future::pending::<()>().await;
    };
    tokio::select! {
        _ = shutdown.run_until_cancelled(work) => {}
        _ = &mut stopped => return Err(io::Error::other("the thread that follows output has died")),
    }
    drop(stop);
    let _ = stopped.await;
    Ok(())
}

async fn pass_notices(
    mut notices: tokio::sync::mpsc::Receiver<RunNotice>,
    mut host: watch::Receiver<Option<ServedAgent>>,
    mailbox: &mpsc::Sender<Message>,
) -> Option<()> {
    let room = Arc::new(Semaphore::new(NOTICES_IN_TRANSIT));
    loop {
        let permit = room.clone().acquire_owned().await.ok()?;
        let notice = Box::new(notices.recv().await?);
        let work_dir = known_host(&mut host).await?.work_dir;
        mailbox.send(Message::Notice { notice, work_dir, _permit: permit }).ok()?;
    }
}
