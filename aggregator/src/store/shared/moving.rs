//! Moves an embedded store into PostgreSQL and S3, with every id and sequence number as it is.
//!
//! The target itself says how far a move has come, so one that is killed goes on from there. No
//! aggregator takes the target until all of it has been compared with the source.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::set_up;
use super::tables::{Report, Table};
use crate::model::{Error, Result, SharedStore, StoreError};
use crate::store::background::blocking;
use crate::store::backup::listed_blocks;
use crate::store::blocks::bucket::Bucket;
use crate::store::blocks::folder::Folder;
use crate::store::migrations::{self, MIGRATIONS};
use crate::store::open::{self, DATABASE, store_id};
use crate::store::sql::Connection;

const UPLOADS_AT_ONCE: usize = 8;

/// How far one step of a move has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MoveProgress {
    /// Such as `copying the table runs`.
    pub step: String,
    /// In rows or blocks.
    pub done: u64,
    pub total: u64,
}

/// What a finished move has left in the shared store.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Moved {
    pub rows: u64,
    pub blocks: u64,
    /// Blocks that the data directory itself has lost.
    pub missing_blocks: Vec<String>,
}

/// Copies a data directory that is not in use into a shared store that has never been used.
pub async fn move_store(
    data_dir: &Path,
    to: &SharedStore,
    progress: impl Fn(MoveProgress) + Send + Sync + 'static,
) -> Result<Moved, Error> {
    let report = move |step: &str, done, total| progress(MoveProgress { step: step.to_owned(), done, total });
    run(data_dir, to, Arc::new(report)).await.map_err(|error| {
        let remedy = if matches!(error, StoreError::Unavailable(_)) {
            "; run the same command again to go on"
        } else {
            ""
        };
        Error(format!("cannot move {}: {error}{remedy}", data_dir.display()))
    })
}

async fn run(data_dir: &Path, to: &SharedStore, report: Arc<Report>) -> Result<Moved> {
    let ((server, bucket), dir) = (to.parse()?, data_dir.to_owned());
    if !dir.join(DATABASE).exists() {
        return Err(StoreError::Failed(
            "there is no database there; give the aggregator's --data-dir".into(),
        ));
    }
    let source = blocking(move || open::open(&dir, MIGRATIONS)).await?;
    // The target would lack what a later version has added.
    migrations::check_writable(migrations::format(&source.connection)?, MIGRATIONS)?;
    let (writer, target) = set_up(&server, &bucket, Some(source.id.clone()), MIGRATIONS).await?;
    if target.moving_from.as_ref() != Some(&source.id) {
        return blocking(move || {
            // A move may have been killed in its very last moment.
            if target.moving_from.is_none() && writer.in_write(store_id)? == source.id {
                retire(&source.connection)?;
            }
            Err(StoreError::Failed(format!(
                "{} holds a store already. If this one was moved there, start the aggregators on it; if not, give \
                 a new `schema` and a new prefix",
                server.address
            )))
        })
        .await;
    }
    writer.guard_writes("SELECT moving_from FROM shared_store", source.id.clone());
    let blocks = copy_blocks(&data_dir.join("blocks"), &bucket, &*report).await?;
    blocking(move || {
        let (reader, mut moved) =
            (Connection::postgres(&server)?, Moved { blocks: blocks.len() as u64, ..Moved::default() });
        for table in Table::all(&source.connection)? {
            moved.rows += table.copy(&source.connection, &writer, &reader, &*report)?;
        }
        if let Some(db) = source.connection.as_sqlite() {
            moved
                .missing_blocks
                .extend(listed_blocks(db)?.into_iter().filter(|name| !blocks.contains_key(name)));
        }
        writer.in_write(|db| db.execute("UPDATE shared_store SET moving_from = NULL", []))?;
        retire(&source.connection)?;
        drop(source.lock);
        Ok(moved)
    })
    .await
}

/// The id has gone to the shared store. Without it the data directory is a backup like any other.
fn retire(source: &Connection) -> Result<()> {
    source.execute("UPDATE store SET id = ''", []).map(drop)
}

/// Gives each block's size. S3 checks each upload against the SHA-256 in its signature.
async fn copy_blocks(dir: &Path, bucket: &Bucket, report: &Report) -> Result<HashMap<String, u64>> {
    let (folder, mut all) = (Folder::new(dir.to_owned())?, HashMap::new());
    for kind in folder.kinds()? {
        let wanted = folder.list(&kind).await?;
        let lacking = async || -> Result<Vec<_>> {
            let there: HashMap<_, _> = bucket.list(&kind).await?.into_iter().collect();
            Ok(wanted.iter().filter(|(name, bytes)| there.get(name) != Some(bytes)).collect())
        };
        let (step, to_copy) = (format!("copying the blocks of {kind}"), lacking().await?);
        let (total, mut done) = (wanted.len() as u64, (wanted.len() - to_copy.len()) as u64);
        let mut uploads = stream::iter(to_copy)
            .map(async |(name, bytes)| bucket.put(name, folder.read(name, 0, *bytes as usize).await?).await)
            .buffer_unordered(UPLOADS_AT_ONCE);
        report(&step, done, total);
        while let Some(upload) = uploads.next().await {
            upload?;
            done += 1;
            report(&step, done, total);
        }
        if let Some((name, _)) = lacking().await?.first() {
            return Err(StoreError::Unavailable(format!("{bucket} does not list {name} as it was written")));
        }
        all.extend(wanted.iter().cloned());
    }
    Ok(all)
}
