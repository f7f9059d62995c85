//! Serializes all aggregators' write transactions, so that numbers rise in the order of commits.
//!
//! The write lock is an advisory lock that ends with its transaction. The server takes it from a holder that
//! sends nothing between statements. It has no timeout for one that stops in the middle of sending a
//! statement or of taking its rows, so those who wait end such a holder's session themselves.

use std::time::{Duration, Instant};

use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

use super::{Session, State, server};
use crate::model::{Result, StoreError};

const WRITER_SETTINGS: &str =
    "SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '2500ms'";

/// Whether the session `a` has kept the server waiting for too long.
const IS_STALLED: &str =
    "a.wait_event_type = 'Client' AND a.state_change < clock_timestamp() - interval '2500ms'";

/// The first half of the lock's key, `SDLT`. The second is the schema's checksum.
const LOCK_CLASS: u32 = 0x5344_4c54;
const MIGRATION_LOCK_CLASS: u32 = LOCK_CLASS + 1;
/// A write fails once others have kept the lock for this long.
const LONGEST_WAIT: Duration = Duration::from_secs(40);
/// A server that is well answers each try for the lock within a second.
const TRY_TIMEOUT: Duration = Duration::from_secs(5);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(15);

impl Session {
    pub(crate) fn guard_writes(&self, query: &str, answer: String) {
        self.guard.replace(Some((query.to_owned(), answer)));
    }

    pub(crate) fn begin_write(&self) -> Result<()> {
        let key = self.lock_key();
        let (query, expected) = self.guard.borrow().clone().unwrap_or_default();
        // Each statement takes its snapshot anew, so after the lock.
        let take = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '1s';
             SELECT pg_advisory_xact_lock({LOCK_CLASS}, {key}); SET LOCAL lock_timeout = '3s'; {query}"
        );
        let began = Instant::now();
        while began.elapsed() < LONGEST_WAIT {
            self.begin(WRITER_SETTINGS)?;
            match self.try_wait(TRY_TIMEOUT, async |client| client.simple_query(&take).await)? {
                Ok(answers) if last_text(&answers) == Some(&*expected) => return Ok(()),
                Ok(_) => {
                    self.roll_back();
                    return Err(StoreError::Failed(
                        "the database was upgraded, restored or replaced since this aggregator started; restart it"
                            .into(),
                    ));
                }
                Err(error) => {
                    self.roll_back();
                    if error.code() != Some(&SqlState::LOCK_NOT_AVAILABLE) {
                        return Err(server::failure(&error));
                    }
                    self.end_stalled_holder(key)?;
                }
            }
        }
        Err(StoreError::Unavailable(format!(
            "another session has kept PostgreSQL's write lock for {} s; look for it in pg_locks",
            LONGEST_WAIT.as_secs()
        )))
    }

    /// Begins a transaction under the lock for migrations, and lifts every timeout while `work` runs.
    pub(crate) fn as_migration(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.begin(WRITER_SETTINGS)?;
        let usual = self.query_timeout.replace(Duration::MAX);
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0;
             SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL enable_seqscan = on";
        // Before PostgreSQL 13, a whole script runs under the timeout that held at its start.
        let lock = format!("SELECT pg_advisory_xact_lock({MIGRATION_LOCK_CLASS}, {})", self.lock_key());
        let result = self.run_script(begin).and_then(|()| self.run_script(&lock)).and_then(|()| work());
        self.query_timeout.set(usual);
        result
    }

    fn lock_key(&self) -> u32 {
        crc32fast::hash(self.server.address.schema.as_bytes()) >> 1
    }

    fn end_stalled_holder(&self, key: u32) -> Result<()> {
        let end = format!(
            "SELECT pg_terminate_backend(pid)::text FROM pg_locks l JOIN pg_stat_activity a USING (pid)
             WHERE l.locktype = 'advisory' AND l.granted AND (l.classid, l.objid, l.objsubid) = ({LOCK_CLASS}, {key}, 2)
                 AND a.datname = current_database() AND a.usename = current_user AND {IS_STALLED}"
        );
        let ended = self.wait(TRY_TIMEOUT, async |client| client.simple_query(&end).await);
        self.state.set(State::Idle);
        if last_text(&ended?).is_some() {
            tracing::warn!("took PostgreSQL's write lock from an aggregator that had stalled with it");
        }
        Ok(())
    }

    /// After [`StoreError::Unavailable`], the transaction may have been committed or may yet be. That is
    /// settled by the time that anybody has the lock again.
    pub(crate) fn commit(&self) -> Result<()> {
        // In a transaction that has failed, COMMIT would succeed as a rollback.
        self.wait(COMMIT_TIMEOUT, async |client| client.batch_execute("SELECT; COMMIT").await)?;
        self.state.set(State::Idle);
        Ok(())
    }
}

fn last_text(answers: &[SimpleQueryMessage]) -> Option<&str> {
    answers.iter().rev().find_map(|answer| match answer {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    })
}
