//! Copies a data directory that may be in use, without holding up its aggregator.
//!
//! Blocks never change, so they are copied first, then the database as of one moment, then the blocks
//! sealed in between. Only one that was both sealed and expired meanwhile calls for another try.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use rusqlite::Connection;

use super::migrations::MIGRATIONS;
use super::open::{self, DATABASE, UNFINISHED_BACKUP};
use crate::model::{Error, Result, StoreError};

const MAX_TRIES: usize = 10;

/// A backup that is whole and on disk.
#[derive(Debug)]
#[non_exhaustive]
pub struct Backup {
    /// Its size.
    pub bytes: u64,
    /// Blocks that the data directory itself has lost.
    pub missing_blocks: Vec<String>,
}

/// Copies `data_dir` as of one moment into `to`, which must be new or empty. It blocks.
pub fn backup(data_dir: &Path, to: &Path) -> Result<Backup, Error> {
    let run = || {
        let mut copy = Copy::begin(data_dir, to)?;
        for _ in 0..MAX_TRIES {
            copy.blocks(&listed_blocks(&copy.source)?)?;
            copy.database()?;
            if let Some(backup) = copy.finish()? {
                return Ok(backup);
            }
        }
        Err(failed(
            "blocks expire faster than the database can be copied; raise the retention, or stop the aggregator",
        ))
    };
    run()
        .map_err(|error| Error(format!("cannot back up {} to {}: {error}", data_dir.display(), to.display())))
}

struct Copy<'a> {
    from: &'a Path,
    to: &'a Path,
    source: Connection,
    copied: HashSet<String>,
}

impl<'a> Copy<'a> {
    fn begin(from: &'a Path, to: &'a Path) -> Result<Self> {
        if !from.join(DATABASE).try_exists().map_err(file_failure)? {
            return Err(failed(
                "there is no database there; give the aggregator's --data-dir. With --store and --blocks, back up \
                 with PostgreSQL's and S3's own tools",
            ));
        }
        let source = open::reader(&from.join(DATABASE))?;
        open::format_version(&source, MIGRATIONS)?;
        // Task output holds secrets.
        DirBuilder::new().recursive(true).mode(0o700).create(to).map_err(file_failure)?;
        if fs::read_dir(to).map_err(file_failure)?.next().is_some() {
            return Err(failed("that directory is not empty; give a new one"));
        }
        fs::set_permissions(to, fs::Permissions::from_mode(0o700)).map_err(file_failure)?;
        File::create(to.join(UNFINISHED_BACKUP)).map_err(file_failure)?;
        Ok(Self { from, to, source, copied: HashSet::new() })
    }

    /// Copies those of these blocks that are new to the backup and still exist.
    fn blocks(&mut self, names: &HashSet<String>) -> Result<()> {
        for name in names {
            let [from, to] = [self.from, self.to].map(|dir| dir.join("blocks").join(name));
            if !self.copied.contains(name) && copy_file(&from, &to).map_err(file_failure)? {
                self.copied.insert(name.clone());
            }
        }
        Ok(())
    }

    fn database(&self) -> Result<()> {
        let path = std::path::absolute(self.to.join(UNFINISHED_BACKUP)).map_err(file_failure)?;
        File::create(&path).map_err(file_failure)?;
        let copy = || {
            self.source.execute("VACUUM INTO CAST(? AS TEXT)", [path.as_os_str().as_bytes()])?;
            Connection::open(&path)?.execute("UPDATE store SET id = ''", [])
        };
        copy().map(drop).map_err(|error| match error.into() {
            StoreError::Full => file_failure(ErrorKind::StorageFull.into()),
            other => other,
        })
    }

    /// Gives the backup exactly the blocks that its database lists, unless one has expired since.
    fn finish(&mut self) -> Result<Option<Backup>> {
        let wanted = listed_blocks(&open::reader(&self.to.join(UNFINISHED_BACKUP))?)?;
        self.blocks(&wanted)?;
        let missing = &wanted - &self.copied;
        // A block is deleted only after it was dropped from the list.
        if !missing.is_subset(&listed_blocks(&self.source)?) {
            return Ok(None);
        }
        let bytes = self.prune_and_sync(&wanted).map_err(file_failure)?;
        Ok(Some(Backup { bytes, missing_blocks: missing.into_iter().collect() }))
    }

    /// Drops the blocks that are not wanted, syncs the rest, and gives the size.
    fn prune_and_sync(&self, wanted: &HashSet<String>) -> io::Result<u64> {
        let (unfinished, mut bytes) = (self.to.join(UNFINISHED_BACKUP), 0);
        let mut directories = HashSet::new();
        for name in &self.copied {
            let path = self.to.join("blocks").join(name);
            directories.extend(path.ancestors().skip(1).take(3).map(Path::to_owned));
            if wanted.contains(name) {
                bytes += fs::metadata(path)?.len();
            } else {
                fs::remove_file(path)?;
            }
        }
        bytes += fs::metadata(&unfinished)?.len();
        directories.iter().chain([&unfinished]).try_for_each(|path| File::open(path)?.sync_all())?;
        fs::rename(unfinished, self.to.join(DATABASE))?;
        [self.to, &self.to.join("..")].iter().try_for_each(|path| File::open(path)?.sync_all())?;
        Ok(bytes)
    }
}

pub(super) fn listed_blocks(db: &Connection) -> Result<HashSet<String>> {
    let mut names = db.prepare("SELECT name FROM output_blocks UNION SELECT name FROM history_blocks")?;
    Ok(names.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

/// Copies and syncs a file, and says whether there was one.
fn copy_file(from: &Path, to: &Path) -> io::Result<bool> {
    let mut source = match File::open(from) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        source => source?,
    };
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut copy = File::create(to)?;
    io::copy(&mut source, &mut copy)?;
    copy.sync_all().map(|()| true)
}

fn failed(message: &str) -> StoreError {
    StoreError::Failed(message.to_owned())
}

fn file_failure(error: io::Error) -> StoreError {
    StoreError::Failed(format!(
        "{error}; this user must be able to read the first, and to write the second with room to spare"
    ))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::store::Store;

    async fn seal(store: &Store, sequence: i64) -> String {
        let name = store.blocks().put("output", vec![7; 10]).await.unwrap();
        let row = (sequence, name.clone());
        store.write(|db| db.execute("INSERT INTO output_blocks VALUES (?, ?, 10, 0)", row)).await.unwrap();
        name
    }

    async fn expire(store: &Store, name: &str) {
        let row = [name.to_owned()];
        store.write(|db| db.execute("DELETE FROM output_blocks WHERE name = ?", row)).await.unwrap();
        store.blocks().delete(name).await.unwrap();
    }

    async fn setting() -> (Store, TempDir, TempDir) {
        let (from, to) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        (Store::open(from.path().into()).await.unwrap(), from, to)
    }

    #[tokio::test]
    async fn a_backup_has_exactly_its_blocks_whenever_they_are_sealed_and_expired() {
        let (store, from, to) = setting().await;
        let (expires_early, expires_late) = (seal(&store, 1).await, seal(&store, 2).await);
        let mut copy = Copy::begin(from.path(), to.path()).unwrap();
        copy.blocks(&listed_blocks(&copy.source).unwrap()).unwrap();
        let fleeting = seal(&store, 3).await;
        copy.database().unwrap();
        expire(&store, &fleeting).await;
        assert!(copy.finish().unwrap().is_none());
        let refusal = Store::open(to.path().into()).await.err().unwrap().to_string();
        assert!(refusal.contains("not finished"), "{refusal}");

        expire(&store, &expires_early).await;
        let newest = seal(&store, 4).await;
        copy.database().unwrap();
        expire(&store, &expires_late).await;
        assert_eq!(copy.finish().unwrap().unwrap().missing_blocks, [""; 0]);

        let restored = Store::open(to.path().into()).await.unwrap();
        let wanted = HashSet::from([expires_late, newest]);
        assert_eq!(HashSet::from_iter(restored.output_block_names().await.unwrap()), wanted);
        assert_eq!(HashSet::from_iter(restored.blocks().list("output").await.unwrap()), wanted);
        assert!(!restored.id().is_empty() && restored.id() != store.id());
    }

    #[tokio::test]
    async fn a_lost_block_is_named_and_nothing_is_overwritten() {
        let (store, from, to) = setting().await;
        let lost = seal(&store, 1).await;
        store.blocks().delete(&lost).await.unwrap();
        assert_eq!(backup(from.path(), to.path()).unwrap().missing_blocks, [lost]);
        assert!(backup(to.path(), from.path()).unwrap_err().to_string().contains("not empty"));
        assert!(backup(&from.path().join("typo"), to.path()).unwrap_err().to_string().contains("--data-dir"));
    }
}
