//! Follows one master: by its event stream where it has one, otherwise by polling.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use reqwest::Response;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::recordio::Decoder;
use super::reply::{Event, Holdings, ReadTask, Snapshot, bare_task};
use super::task_splitter::TaskSplitter;
use super::{Trouble, Update};
use crate::address::Address;
use crate::http::{Client, Error, OPERATOR_API, Problem, run_blocking};
use crate::json::Document;
use crate::task::Task;

const SUMMARY_ROUTE: &str = "/master/state-summary";
/// The first is also an agent's, which lets us say so. The second is the only name in old versions.
const STATE_ROUTES: [&str; 2] = ["/state", "/master/state.json"];
/// The stream is taken for dead after this many heartbeat intervals of silence.
const MISSED_HEARTBEATS: u32 = 3;
/// A request is repeated no sooner than this many times as long as it took, which keeps the master
/// from spending more than a twentieth of its time on it.
const IDLE_FACTOR: u32 = 20;
/// The whole state of a very large cluster comes as one reply or record.
pub(super) const MAX_REPLY_BYTES: usize = 1 << 30;

/// A record up to this size is read sooner than it is handed to another thread.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// How often the master is asked for what. Requests that take it long are spaced out further.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pace {
    /// The time between fresh snapshots, which make up for events that the stream missed.
    pub reconcile: Duration,
    /// The time between summaries while tasks start and end. In a quiet cluster it is five times this.
    pub summary: Duration,
    /// The time between reads of the whole state, from a master with no event stream.
    pub poll: Duration,
    /// The first backoff after a failure. It doubles, to at most twenty times this.
    pub retry: Duration,
    /// The timeout of one request.
    pub timeout: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            reconcile: Duration::from_secs(60),
            summary: Duration::from_secs(3),
            poll: Duration::from_secs(10),
            retry: Duration::from_millis(250),
            timeout: Duration::from_secs(30),
        }
    }
}

pub(super) struct Session<'a> {
    pub(super) client: &'a Client,
    pub(super) leader: &'a Address,
    pub(super) pace: Pace,
    pub(super) has_bare_tasks: bool,
    pub(super) updates: &'a mpsc::Sender<Update>,
    /// The first snapshot sets this.
    pub(super) found_leader: &'a AtomicBool,
}

impl Session<'_> {
    /// Returns when this master cannot be followed, or no longer.
    pub(super) async fn follow(&self) -> Error {
        loop {
            let started = Instant::now();
            // Subscribing anew is the only way to a snapshot that is in order with the events.
            let result = match self.subscribe().await {
                Ok((stream, snapshot)) => {
                    let deadline = Instant::now() + self.pace.reconcile.max(IDLE_FACTOR * started.elapsed());
                    self.send_snapshot(snapshot).await;
                    self.relay_events(stream, deadline).await
                }
                Err(error) if is_unavailable(&error) => Err(error),
                Err(error) => self.poll_state(&error).await,
            };
            if let Err(error) = result {
                return error;
            }
        }
    }

    async fn subscribe(&self) -> Result<(EventStream, Snapshot), Error> {
        let response = self.client.open(self.leader, OPERATOR_API, Some(r#"{"type":"SUBSCRIBE"}"#)).await?;
        let decoder = Decoder::new(MAX_REPLY_BYTES);
        let mut stream = EventStream {
            response,
            decoder,
            read_task: if self.has_bare_tasks { bare_task } else { Task::from_json },
            idle_timeout: Some(self.pace.timeout),
        };
        let first =
            if self.has_bare_tasks { self.relay_tasks(&mut stream).await } else { stream.next_event().await };
        match first.map_err(|problem| Error::new(self.leader, OPERATOR_API, problem))? {
            Event::Subscribed { snapshot, heartbeat } => {
                stream.idle_timeout = heartbeat.map(|interval| interval.saturating_mul(MISSED_HEARTBEATS));
                Ok((stream, snapshot))
            }
            _ => Err(Error::new(self.leader, OPERATOR_API, Problem::NotMesos)),
        }
    }

    /// Reads the first record, and sends its tasks on while they arrive.
    async fn relay_tasks(&self, stream: &mut EventStream) -> Result<Event, Problem> {
        let mut left = loop {
            match stream.decoder.begin_record()? {
                Some(length) => break length,
                None => stream.receive().await?,
            }
        };
        let (mut splitter, mut held, mut is_first) = (TaskSplitter::default(), Holdings::default(), true);
        while left > 0 {
            let part = stream.decoder.next_part(left);
            if part.is_empty() {
                stream.receive().await?;
                continue;
            }
            left -= part.len();
            let tasks;
            (splitter, held, tasks) = run_blocking(move || {
                let mut texts = Vec::new();
                splitter.push(&part, &mut texts);
                let read = |text| bare_task(&Document::parse(text).ok()?.root().object());
                let tasks: Vec<Task> = texts.into_iter().filter_map(read).collect();
                held.add_tasks(&tasks);
                Some((splitter, held, tasks))
            })
            .await
            .ok_or(Problem::NotMesos)?;
            self.send(Update::Event(Event::Listed { tasks, is_first: std::mem::take(&mut is_first) })).await;
        }
        Ok(parse_event(splitter.finish().into(), bare_task, held).await)
    }

    async fn relay_events(&self, mut stream: EventStream, deadline: Instant) -> Result<(), Error> {
        let activity = Notify::new();
        let relay = async {
            loop {
                let event = stream
                    .next_event()
                    .await
                    .map_err(|problem| Error::new(self.leader, OPERATOR_API, problem))?;
                if event != Event::Other {
                    activity.notify_one();
                }
                self.send(Update::Event(event)).await;
            }
        };
        tokio::select! {
            result = relay => result,
            error = self.poll_summaries(&activity) => Err(error),
            () = sleep_until(deadline) => Ok(()),
        }
    }

    /// Reads summaries until the master is unavailable. The stream alone serves where they are refused.
    async fn poll_summaries(&self, activity: &Notify) -> Error {
        loop {
            let started = Instant::now();
            match self.read(SUMMARY_ROUTE).await {
                Ok(summary) => self.send(Update::Summary(summary)).await,
                Err(error) if is_unavailable(&error) => return error,
                Err(error) => tracing::debug!(%error, "no summary from the master"),
            }
            sleep(self.pace.summary.max(IDLE_FACTOR * started.elapsed())).await;
            let _ = timeout(4 * self.pace.summary, activity.notified()).await;
        }
    }

    /// Polls until it is time to try the stream again.
    async fn poll_state(&self, stream_error: &Error) -> Result<(), Error> {
        let deadline = Instant::now() + self.pace.reconcile;
        while Instant::now() < deadline {
            let started = Instant::now();
            let snapshot = self.read_state().await?;
            let delay = self.pace.poll.max(IDLE_FACTOR * started.elapsed());
            self.send_snapshot(snapshot).await;
            if matches!(stream_error.problem(), Problem::Unauthenticated | Problem::Forbidden) {
                self.send(Update::StreamRefused(Trouble::from(stream_error))).await;
            }
            sleep(delay).await;
        }
        Ok(())
    }

    async fn read_state(&self) -> Result<Snapshot, Error> {
        match self.read(STATE_ROUTES[0]).await {
            Err(error) if *error.problem() == Problem::Status(404) => self.read(STATE_ROUTES[1]).await,
            reply => reply,
        }
    }

    async fn read(&self, route: &str) -> Result<Snapshot, Error> {
        self.client.request(self.leader, route, None, Snapshot::parse).await
    }

    async fn send_snapshot(&self, snapshot: Snapshot) {
        self.found_leader.store(true, Ordering::Relaxed);
        self.send(Update::Snapshot { leader: self.leader.clone(), snapshot }).await;
    }

    async fn send(&self, update: Update) {
        // The follower stops by itself when the receiver is gone.
        let _ = self.updates.send(update).await;
    }
}

/// Whether the master is down, stuck or not leading, so that no other route would do better.
fn is_unavailable(error: &Error) -> bool {
    use Problem::{Redirected, TimedOut, Tls, Unavailable, Unreachable};
    matches!(error.problem(), Unreachable(_) | Tls(..) | TimedOut(_) | Unavailable | Redirected(_))
}

struct EventStream {
    response: Response,
    decoder: Decoder,
    read_task: ReadTask,
    /// The longest wait for more bytes.
    idle_timeout: Option<Duration>,
}

impl EventStream {
    async fn next_event(&mut self) -> Result<Event, Problem> {
        loop {
            match self.decoder.next_record()? {
                Some(record) => return Ok(parse_event(record, self.read_task, Holdings::default()).await),
                None => self.receive().await?,
            }
        }
    }

    async fn receive(&mut self) -> Result<(), Problem> {
        let limit = self.idle_timeout.unwrap_or(Duration::MAX);
        match timeout(limit, self.response.chunk()).await.map_err(|_| Problem::TimedOut(limit))? {
            Ok(Some(chunk)) => self.decoder.push(&chunk),
            _ => return Err(Problem::Unreachable("its event stream ended".into())),
        }
        Ok(())
    }
}

async fn parse_event(record: Bytes, read_task: ReadTask, held: Holdings) -> Event {
    let is_large = record.len() > MAX_INLINE_BYTES;
    let parse = move || Some(Event::parse_with(&Document::parse(record).ok()?, read_task, held));
    if is_large { run_blocking(parse).await } else { parse() }.unwrap_or(Event::Other)
}
