//! A blocking session with PostgreSQL, which connects again between transactions if it has to.

mod address;
mod cursor;
mod dialect;
pub(crate) mod server;
mod set;
mod tls;
mod value;
mod write_lock;

use std::cell::{Cell, RefCell};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use lru::LruCache;
use tokio::runtime::{Builder, Runtime};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row, Statement};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::address::Address;

pub(crate) use self::server::Server;
use super::value::Value;
use crate::model::{Result, StoreError};

/// The server gives a statement up after 30 s. If it has not even said that by this time, it is away.
const QUERY_TIMEOUT: Duration = Duration::from_secs(35);

/// A snapshot may wait for blocks between statements.
const READER_SETTINGS: &str =
    "SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '120s'";

/// Prepared statements that a connection keeps.
const CACHED_STATEMENTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// Statements that are sent before the first of them is answered.
const PIPELINE: usize = 512;

pub(crate) struct Session {
    server: Arc<Server>,
    /// Its own, so that the calling thread does the I/O. It is there until the session is dropped.
    runtime: Option<Runtime>,
    link: RefCell<Option<Link>>,
    state: Cell<State>,
    query_timeout: Cell<Duration>,
    /// Commands that cannot fail on their own, which travel with the next statement.
    deferred: RefCell<String>,
    open_cursors: Cell<u32>,
    /// A query, and what it must give whenever the write lock is taken.
    guard: RefCell<Option<(String, String)>>,
}

struct Link {
    client: Arc<Client>,
    statements: LruCache<String, Statement>,
    /// Closes the socket when it is dropped, whatever is still unsent or unanswered.
    _connection: AbortOnDropHandle<Result<(), Error>>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    InTransaction,
    /// A statement has failed, and the transaction takes nothing but a rollback.
    Spoiled,
}

/// What one run of a statement gave.
pub(super) struct Reply {
    pub(super) rows: Vec<Row>,
    pub(super) changed: usize,
}

impl Session {
    pub(crate) fn new(server: Arc<Server>) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|error| StoreError::Failed(format!("cannot connect to PostgreSQL: {error}")))?;
        Ok(Self {
            server,
            runtime: Some(runtime),
            link: RefCell::default(),
            state: Cell::new(State::Idle),
            query_timeout: Cell::new(QUERY_TIMEOUT),
            deferred: RefCell::default(),
            open_cursors: Cell::new(0),
            guard: RefCell::default(),
        })
    }

    pub(super) fn begin_read(&self) -> Result<()> {
        self.begin(READER_SETTINGS)?;
        self.defer("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
        Ok(())
    }

    /// Makes sure of a connection, for statements that each commit by themselves and take no write lock.
    pub(crate) fn begin_unlocked(&self) -> Result<()> {
        self.begin(READER_SETTINGS)?;
        self.state.set(State::Idle);
        Ok(())
    }

    pub(super) fn is_in_transaction(&self) -> bool {
        self.state.get() != State::Idle
    }

    /// Ends the transaction without waiting for the answer.
    pub(super) fn roll_back(&self) {
        if self.state.replace(State::Idle) != State::Idle
            && let Ok(client) = self.client()
        {
            // The request is queued when it is first polled.
            client.batch_execute("ROLLBACK").now_or_never();
            self.poll_connection();
        }
        self.deferred.take();
    }

    pub(super) fn begin_job(&self) {
        self.defer("SAVEPOINT job");
    }

    /// Keeps or undoes all since [`Self::begin_job`].
    pub(super) fn end_job(&self, keep: bool) -> Result<()> {
        let is_spoiled = self.state.replace(State::InTransaction) == State::Spoiled;
        if is_spoiled || !keep {
            self.defer("ROLLBACK TO job");
        }
        self.defer("RELEASE job");
        if is_spoiled && keep {
            return Err(StoreError::Failed("a write went on after its statement had failed".into()));
        }
        Ok(())
    }

    /// Runs statements in the shared dialect that take no values.
    pub(crate) fn run_script(&self, script: &str) -> Result<()> {
        self.query(async |client| client.batch_execute(&dialect::translate(script)).await)
    }

    /// Runs a statement once for each set of values.
    pub(super) fn run(&self, sql: &str, each: &[Vec<Value>]) -> Result<Vec<Reply>> {
        if each.is_empty() {
            return Ok(Vec::new());
        }
        let statement = self.prepare(sql, each)?;
        self.query(async |client| {
            let replies = each.iter().map(|values| reply(client, &statement, values));
            stream::iter(replies).buffered(PIPELINE).try_collect().await
        })
    }

    /// Runs one statement for all the rows together.
    pub(super) fn run_set(&self, sql: &str, rows: &[Vec<Value>]) -> Result<Option<Reply>> {
        let Some(first) = rows.first() else { return Ok(None) };
        let types: Vec<_> =
            (0..first.len()).map(|at| rows.iter().find_map(|values| value::type_of(&values[at]))).collect();
        let columns = (0..first.len()).filter(|at| types[*at].is_some());
        let arrays: Vec<Vec<&Value>> =
            columns.map(|at| rows.iter().map(|values| &values[at]).collect()).collect();
        let array_types: Vec<_> = types.iter().flatten().map(set::array_of).collect();
        let nulls: String = types.iter().map(|kind| if kind.is_some() { 'v' } else { 'n' }).collect();
        let statement = self.prepare_typed(&(nulls + sql), &array_types, || set::translate(sql, &types))?;
        self.query(async |client| reply(client, &statement, &arrays).await).map(Some)
    }

    /// Parameters take the types of their values, so the server has to guess only those that are NULL.
    fn prepare(&self, sql: &str, each: &[Vec<Value>]) -> Result<Statement> {
        let types: Vec<_> = (0..each[0].len())
            .map(|at| each.iter().find_map(|values| value::type_of(values.get(at)?)).unwrap_or(Type::UNKNOWN))
            .collect();
        self.prepare_typed(sql, &types, || dialect::translate(sql))
    }

    fn prepare_typed(&self, key: &str, types: &[Type], text: impl Fn() -> String) -> Result<Statement> {
        let fits = |statement: &&Statement| {
            statement.params().iter().zip(types).all(|(has, needs)| has == needs || *needs == Type::UNKNOWN)
        };
        if let Some(known) =
            self.link.borrow_mut().as_mut().and_then(|link| link.statements.get(key)).filter(fits)
        {
            return Ok(known.clone());
        }
        let statement = self.query(async |client| client.prepare_typed(&text(), types).await)?;
        if let Some(Link { statements, .. }) = &mut *self.link.borrow_mut() {
            statements.put(key.to_owned(), statement.clone());
        }
        Ok(statement)
    }

    /// Makes sure of a connection for a new transaction.
    fn begin(&self, settings: &str) -> Result<()> {
        self.poll_connection();
        if self.client().is_ok_and(|client| client.is_closed()) {
            self.disconnect();
        }
        if self.link.borrow().is_none() {
            let (client, _connection) = self.runtime().block_on(self.server.connect(settings))?;
            self.link.replace(Some(Link {
                client: Arc::new(client),
                statements: LruCache::sparse(CACHED_STATEMENTS),
                _connection,
            }));
        }
        self.state.set(State::InTransaction);
        Ok(())
    }

    fn defer(&self, command: &str) {
        self.deferred.borrow_mut().extend([command, ";"]);
    }

    fn query<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T, Error>) -> Result<T> {
        self.wait(self.query_timeout.get(), work)
    }

    fn wait<T>(&self, timeout: Duration, work: impl AsyncFnOnce(&Client) -> Result<T, Error>) -> Result<T> {
        self.try_wait(timeout, work)?.map_err(|error| server::failure(&error))
    }

    /// Sends the deferred commands and `work` together. The outer error has cost the connection, and
    /// the inner one has spoiled the transaction.
    fn try_wait<T>(
        &self,
        timeout: Duration,
        work: impl AsyncFnOnce(&Client) -> Result<T, Error>,
    ) -> Result<Result<T, Error>> {
        let (client, deferred) = (self.client()?, self.deferred.take());
        let before =
            async { if deferred.is_empty() { Ok(()) } else { client.batch_execute(&deferred).await } };
        let both =
            async { tokio::time::timeout(timeout, futures_util::future::join(before, work(&client))).await };
        let lost = match self.runtime().block_on(both) {
            Ok((Ok(()), Ok(value))) => return Ok(Ok(value)),
            Ok((Ok(()), Err(error))) if !server::is_outage(&error) => {
                self.state.set(State::Spoiled);
                return Ok(Err(error));
            }
            Ok((Err(error), _) | (_, Err(error))) => server::failure(&error),
            Err(_) => {
                StoreError::Unavailable(format!("PostgreSQL has not answered in {} s", timeout.as_secs()))
            }
        };
        drop(client);
        self.disconnect();
        Err(lost)
    }

    fn client(&self) -> Result<Arc<Client>> {
        let client = self.link.borrow().as_ref().map(|link| link.client.clone());
        client.ok_or_else(|| StoreError::Unavailable("the connection to PostgreSQL was lost".into()))
    }

    fn disconnect(&self) {
        self.link.take();
        self.state.set(State::Idle);
        self.deferred.take();
        self.poll_connection();
    }

    /// Lets the connection write what is queued and read what has come, without waiting.
    fn poll_connection(&self) {
        self.runtime().block_on(async {
            // The first finds what the socket is ready for, and the second acts on it.
            tokio::task::yield_now().await;
            tokio::task::yield_now().await;
        });
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("it is taken only on drop")
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A plain drop waits for name lookups, which an async thread must not.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn reply(client: &Client, statement: &Statement, values: &[impl ToSql]) -> Result<Reply, Error> {
    let mut answer = std::pin::pin!(client.query_raw(statement, values).await?);
    let rows = answer.as_mut().try_collect().await?;
    Ok(Reply { rows, changed: answer.rows_affected().unwrap_or(0) as usize })
}
