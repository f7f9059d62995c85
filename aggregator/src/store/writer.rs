//! The one thread that writes to the database. Writes that wait together share one sync.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::background::Erased;
use super::sql::Connection;
use crate::model::{Result, StoreError};

/// Writes that may wait. Further callers wait for room.
const QUEUE: usize = 4096;
/// A transaction takes no further write once it has been open this long.
const GROUP_TIME: Duration = Duration::from_millis(20);
/// With this many writes waiting, none is done soon anyway. A longer transaction then does more in
/// a second, as it writes each page once however often it changes it.
const BACKLOG: usize = 100;
const BACKLOG_GROUP_TIME: Duration = Duration::from_millis(400);

pub(super) type Job = Box<dyn FnOnce(&Connection) -> Result<Erased> + Send>;

/// A job, and the channel that tells its caller the outcome once the transaction has ended.
struct Write {
    job: Job,
    reply: oneshot::Sender<Result<Erased>>,
}

enum Command {
    Write(Write),
    /// An urgent write is waiting.
    Wake,
    Stop(oneshot::Sender<()>),
}

pub(super) struct Writer {
    queue: mpsc::Sender<Command>,
    state: Arc<WriterState>,
}

#[derive(Default)]
struct WriterState {
    urgent: Mutex<VecDeque<Write>>,
    failure: Mutex<Option<StoreError>>,
    /// A commit went unanswered, and none has been answered since.
    is_unsettled: AtomicBool,
}

impl Writer {
    pub(super) fn start(connection: Connection) -> Result<Self> {
        let (queue, commands) = mpsc::channel(QUEUE);
        let state = Arc::<WriterState>::default();
        let thread_state = state.clone();
        thread::Builder::new()
            .name("store-writer".into())
            .spawn(move || work(connection, commands, &thread_state))
            .map_err(|error| StoreError::Failed(format!("cannot start the store's thread: {error}")))?;
        Ok(Self { queue, state })
    }

    pub(super) async fn run(&self, job: Job) -> Result<Erased> {
        let (reply, outcome) = oneshot::channel();
        self.queue.send(Command::Write(Write { job, reply })).await.map_err(|_| StoreError::Closed)?;
        outcome.await.unwrap_or(Err(StoreError::Closed))
    }

    /// Like [`Self::run`], but ahead of the writes that are waiting.
    pub(super) async fn run_first(&self, job: Job) -> Result<Erased> {
        let (reply, outcome) = oneshot::channel();
        self.state.urgent.lock().push_back(Write { job, reply });
        // If there is no room for this, the thread needs no waking.
        let _ = self.queue.try_send(Command::Wake);
        tokio::select! {
            biased;
            outcome = outcome => outcome.unwrap_or(Err(StoreError::Closed)),
            () = self.queue.closed() => Err(StoreError::Closed),
        }
    }

    pub(super) fn failure(&self) -> Option<StoreError> {
        self.state.failure.lock().clone()
    }

    /// Waits until a commit that went unanswered, if there was one, has either happened or never will.
    pub(super) async fn await_unanswered_commit(&self) -> Result<()> {
        if self.state.is_unsettled.load(Ordering::Acquire) {
            self.run(erase(|_| Ok(()))).await.map(drop)
        } else {
            Ok(())
        }
    }

    /// Commits what is waiting and closes the database.
    pub(super) async fn stop(&self) {
        let (done, stopped) = oneshot::channel();
        if self.queue.send(Command::Stop(done)).await.is_ok() {
            let _ = stopped.await;
        }
    }
}

pub(super) fn erase<T: Send + 'static>(job: impl FnOnce(&Connection) -> Result<T> + Send + 'static) -> Job {
    Box::new(|db| job(db).map(|value| Box::new(value) as Erased))
}

fn work(connection: Connection, mut commands: mpsc::Receiver<Command>, state: &WriterState) {
    let next_urgent = || state.urgent.lock().pop_front().map(Command::Write);
    let mut stop = None;
    while stop.is_none()
        && let Some(first) = next_urgent().or_else(|| commands.blocking_recv())
    {
        let mut outcome = match first {
            Command::Write(_) => connection.begin_write(),
            Command::Wake => continue,
            Command::Stop(done) => {
                stop = Some(done);
                break;
            }
        };
        let began = Instant::now();
        let mut group = Vec::new();
        let mut next = Some(first);
        while let Some(command) = next.take() {
            match command {
                Command::Stop(done) => stop = Some(done),
                Command::Wake => next = next_urgent().or_else(|| commands.try_recv().ok()),
                Command::Write(Write { job, reply }) => {
                    let result = connection.in_savepoint(group.is_empty(), |db| catch_panic(db, job));
                    // Some errors, such as a full disk, make SQLite undo the whole transaction.
                    if let Some(error) = result.as_ref().err().filter(|_| !connection.is_in_transaction()) {
                        outcome = outcome.and(Err(error.clone()));
                    }
                    group.push((reply, result));
                    let most = if commands.len() >= BACKLOG { BACKLOG_GROUP_TIME } else { GROUP_TIME };
                    if outcome.is_ok() && began.elapsed() < most {
                        next = commands.try_recv().ok();
                    }
                }
            }
        }
        let outcome = outcome.and_then(|()| {
            let commit = connection.commit();
            state.is_unsettled.store(matches!(commit, Err(StoreError::Unavailable(_))), Ordering::Release);
            commit
        });
        connection.roll_back();
        let is_full = group.iter().any(|(_, result)| matches!(result, Err(StoreError::Full)));
        note_failure(
            &mut state.failure.lock(),
            outcome.clone().err().or(is_full.then_some(StoreError::Full)),
        );
        for (reply, result) in group {
            let _ = reply.send(outcome.clone().and(result));
        }
    }
    drop(connection);
    if let Some(done) = stop {
        let _ = done.send(());
    }
}

fn catch_panic(db: &Connection, job: Job) -> Result<Erased> {
    let bug = |_| StoreError::Failed("a write failed on a bug in Sidelight; see its log".into());
    catch_unwind(AssertUnwindSafe(|| job(db))).map_err(bug)?
}

fn note_failure(last: &mut Option<StoreError>, now: Option<StoreError>) {
    match (&*last, &now) {
        (None, Some(error)) => tracing::error!(%error, "cannot commit; sidecars will hold their data"),
        (Some(_), None) => tracing::info!("commits work again"),
        _ => {}
    }
    *last = now;
}
