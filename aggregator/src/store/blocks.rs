//! Immutable files that hold sealed data. The database says which of them count.
//!
//! A block is written before the transaction that lists it and deleted after the one that drops
//! it, so a crash can leave a stray block but never a listed one that is missing.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{Result, StoreError, blocking};

/// A block's name is `KIND/NAME`.
#[derive(Clone)]
pub(crate) struct Blocks {
    dir: PathBuf,
}

impl Blocks {
    pub(super) fn new(dir: PathBuf) -> Result<Self> {
        make_dir(&dir).map_err(|error| failure("make", &dir, &error))?;
        Ok(Self { dir })
    }

    /// Why the blocks are out of reach. A folder never is.
    pub(crate) fn failure(&self) -> Option<StoreError> {
        None
    }

    /// Writes and syncs a new block of some kind, and returns its name.
    pub(crate) async fn put(&self, kind: &'static str, content: Vec<u8>) -> Result<String> {
        let name = format!("{kind}/{}", uuid::Uuid::new_v4().simple());
        let (dir, path) = (self.dir.join(kind), self.dir.join(&name));
        blocking(move || {
            let write = || {
                make_dir(&dir)?;
                let mut file = File::create_new(&path)?;
                file.write_all(&content)?;
                file.sync_all()?;
                File::open(&dir)?.sync_all()
            };
            write().map_err(|error| {
                let _ = fs::remove_file(&path);
                failure("write", &path, &error)
            })
        })
        .await?;
        Ok(name)
    }

    /// Reads part of a block. A block that is missing or too short is [`StoreError::Damaged`].
    pub(crate) async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Vec<u8>> {
        let path = self.dir.join(name);
        blocking(move || {
            let mut bytes = vec![0; length];
            match File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset)) {
                Ok(()) => Ok(bytes),
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                    Err(StoreError::Damaged(format!("the block {} is missing or cut short", path.display())))
                }
                Err(error) => Err(failure("read", &path, &error)),
            }
        })
        .await
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        let path = self.dir.join(name);
        blocking(move || match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(failure("delete", &path, &error)),
            _ => Ok(()),
        })
        .await
    }

    /// The names of all blocks of one kind, strays too.
    pub(crate) async fn list(&self, kind: &'static str) -> Result<Vec<String>> {
        let dir = self.dir.join(kind);
        blocking(move || {
            let names = fs::read_dir(&dir).and_then(|entries| {
                entries.map(|entry| Ok(format!("{kind}/{}", entry?.file_name().to_string_lossy()))).collect()
            });
            match names {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
                names => names.map_err(|error| failure("list", &dir, &error)),
            }
        })
        .await
    }
}

fn make_dir(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Ok(()) => File::open(dir.join(".."))?.sync_all(),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

fn failure(verb: &str, path: &Path, error: &io::Error) -> StoreError {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StoreError::Full,
        _ => StoreError::Failed(format!("cannot {verb} {}: {error}", path.display())),
    }
}
