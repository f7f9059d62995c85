//! Opens a data directory: its lock, its format version and its schema.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::blocks::Blocks;
use super::blocks::folder::Folder;
use super::mark::Mark;
use super::migrations::{FIRST_SCHEMA, Migration, check_writable, migrate};
use super::sql;
use crate::model::{Result, StoreError};

/// `SDLT`. It tells our database from any other SQLite file.
const APPLICATION_ID: i32 = 0x5344_4c54;

/// Prepared statements that a connection keeps.
const CACHED_STATEMENTS: usize = 256;

pub(super) const DATABASE: &str = "sidelight.db";
/// A backup's database has this name until all else is in place.
pub(super) const UNFINISHED_BACKUP: &str = "unfinished.db";
/// SQLite moves its log into the database once it has this many pages.
pub(super) const CHECKPOINT_PAGES: i64 = 12_000;
/// SQLite deletes its log and the log's index when it closes, and cannot open without room for them.
/// So this file holds that room while the store is closed.
const RESERVE: &str = "reserve";
const RESERVE_BYTES: usize = 256 << 10;

pub(super) struct Opened {
    pub(super) lock: File,
    pub(super) database: PathBuf,
    pub(super) connection: sql::Connection,
    pub(super) blocks: Blocks,
    pub(super) id: String,
    /// The database has lost commits since it was last open.
    pub(super) is_rolled_back: bool,
}

pub(super) fn open(dir: &Path, migrations: &[Migration]) -> Result<Opened> {
    let lock = lock(dir)?;
    if dir.join(UNFINISHED_BACKUP).exists() {
        return Err(StoreError::Failed(format!(
            "{} is a backup that was not finished; restore another",
            dir.display()
        )));
    }
    let database = dir.join(DATABASE);
    let in_file = |error: StoreError| {
        let or_afresh = match error {
            StoreError::Damaged(_) => ", or move the data directory away to start with an empty store",
            _ => "",
        };
        StoreError::Failed(format!("cannot open {}: {error}{or_afresh}", database.display()))
    };
    // This comes first, as SQLite would make the file and delete its log.
    if !database.metadata().is_ok_and(|file| file.len() > 0) {
        refuse_if_blocks_remain(&database).map_err(in_file)?;
    }
    let _ = fs::remove_file(dir.join(RESERVE));
    let (connection, is_new) = connect(&database, migrations).map_err(in_file)?;
    let blocks = Blocks::Folder(Folder::new(dir.join("blocks"))?);
    migrate(&connection, &blocks, migrations).map_err(in_file)?;
    let (id, is_rolled_back) = identify(&connection, &database, is_new).map_err(in_file)?;
    Ok(Opened { lock, database, connection, blocks, id, is_rolled_back })
}

/// A new database lists no blocks, so all that are there would be deleted as strays.
fn refuse_if_blocks_remain(database: &Path) -> Result<()> {
    let blocks = database.with_file_name("blocks");
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    if entries(&blocks).all(|kind| entries(&kind.path()).next().is_none()) {
        return Ok(());
    }
    Err(StoreError::Failed(format!(
        "it is missing or empty, but {0} holds history or output that only it can list; restore it and its -wal \
         file, or a backup, or move {0} away to start with an empty store",
        blocks.display()
    )))
}

/// The store's id, and whether the database has gone back. If so it takes a new id, as a restored backup does.
fn identify(db: &sql::Connection, database: &Path, is_new: bool) -> Result<(String, bool)> {
    let id = store_id(db)?;
    let Some(mark) = Mark::read(database) else { return Ok((id, false)) };
    if !mark.is_ahead_of(db)? {
        return Ok((id, is_new));
    }
    let id = new_id();
    match db.execute("UPDATE store SET id = ?", [&id]) {
        Ok(_) | Err(StoreError::Full) => Ok((id, true)),
        Err(error) => Err(error),
    }
}

/// Takes as much of the reserve as there is room for. Its bytes are random, as a disk may compress zeros.
pub(super) fn leave_reserve(database: &Path) {
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(RESERVE_BYTES).collect();
    let _ = fs::write(database.with_file_name(RESERVE), bytes);
}

pub(super) fn reader(database: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags(
        database,
        OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    tune(&connection)?;
    Ok(connection)
}

fn lock(dir: &Path) -> Result<File> {
    let unusable = |error| {
        StoreError::Failed(format!(
            "cannot use the data directory {}: {error}; give --data-dir a folder that this user can write",
            dir.display()
        ))
    };
    // Task output holds secrets, so a new directory is its owner's alone.
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(unusable)?;
    let file = File::options().create(true).append(true).open(dir.join("lock")).map_err(unusable)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(unusable(error)),
        Err(TryLockError::WouldBlock) => Err(StoreError::Failed(format!(
            "another aggregator is using {}; stop it, or give this one its own --data-dir",
            dir.display()
        ))),
    }
}

/// Also says whether the database is new.
fn connect(database: &Path, migrations: &[Migration]) -> Result<(sql::Connection, bool)> {
    let mut connection = Connection::open(database)?;
    tune(&connection)?;
    let version = format_version(&connection, migrations)?;
    if version == 0 {
        refuse_if_blocks_remain(database)?;
        // Setting this is a write, which an existing database on a full disk must open without.
        connection.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    }
    // FULL syncs the log at every commit, which is what an acknowledgement promises.
    connection.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
         PRAGMA journal_size_limit = 67108864; PRAGMA cache_size = -32768;
         PRAGMA wal_autocheckpoint = {CHECKPOINT_PAGES};"
    ))?;
    if version == 0 {
        let transaction = connection.transaction()?;
        transaction.execute_batch(FIRST_SCHEMA)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", 1)?;
        transaction.commit()?;
    }
    Ok((sql::Connection::Sqlite(connection), version == 0))
}

/// A backup has no id, so whatever is restored from it gets a new one. That makes sidecars offer
/// their output again, and voids cursors, whose numbers are about to be used a second time.
pub(super) fn store_id(db: &sql::Connection) -> Result<String> {
    let mut id: String = db.query_row("SELECT id FROM store", [], |row| row.get(0))?;
    if id.is_empty() {
        id = new_id();
        db.execute("UPDATE store SET id = ?", [&id])?;
    }
    Ok(id)
}

pub(super) fn new_id() -> String {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    format!("{:016x}", high ^ low)
}

/// Reads the version, and refuses what we must not write to.
pub(super) fn format_version(connection: &Connection, migrations: &[Migration]) -> Result<u32> {
    let number = |sql: &str| connection.query_row(sql, [], |row| row.get::<_, i32>(0));
    if number("PRAGMA application_id")? != APPLICATION_ID && number("SELECT count(*) FROM sqlite_schema")? > 0
    {
        return Err(StoreError::Failed("it is not a Sidelight database; choose another --data-dir".into()));
    }
    let version = number("PRAGMA user_version")? as u32;
    check_writable(version, migrations).map(|()| version)
}

fn tune(connection: &Connection) -> Result<()> {
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    // Otherwise a statement with `LIMIT ?` is planned again each time that it runs.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    Ok(connection.busy_timeout(Duration::from_secs(10))?)
}
