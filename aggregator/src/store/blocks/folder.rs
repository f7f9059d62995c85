//! Blocks as files in the data directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::model::{Result, StoreError};
use crate::store::background::blocking;

#[derive(Clone)]
pub(crate) struct Folder {
    dir: PathBuf,
}

impl Folder {
    pub(crate) fn new(dir: PathBuf) -> Result<Self> {
        make_dir(&dir).map_err(|error| failure("make", &dir, &error))?;
        Ok(Self { dir })
    }

    pub(super) async fn put(&self, name: &str, content: Vec<u8>) -> Result<()> {
        let path = self.dir.join(name);
        let dir = path.with_file_name("");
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
        .await
    }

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

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        let path = self.dir.join(name);
        blocking(move || match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(failure("delete", &path, &error)),
            _ => Ok(()),
        })
        .await
    }

    pub(crate) fn kinds(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(&self.dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(|error| failure("list", &self.dir, &error))?;
        let folders = entries.iter().filter(|entry| entry.path().is_dir());
        Ok(folders.map(|entry| entry.file_name().display().to_string()).collect())
    }

    /// The name and size of each block of a kind.
    pub(crate) async fn list(&self, kind: &str) -> Result<Vec<(String, u64)>> {
        let (dir, kind) = (self.dir.join(kind), kind.to_owned());
        blocking(move || {
            let found = |entry: io::Result<fs::DirEntry>| {
                let entry = entry?;
                let (name, file) = (format!("{kind}/{}", entry.file_name().display()), entry.metadata()?);
                Ok((name, file.len()))
            };
            let is_there =
                |found: &io::Result<_>| !matches!(found, Err(error) if error.kind() == ErrorKind::NotFound);
            let names = fs::read_dir(&dir).and_then(|entries| entries.map(found).filter(is_there).collect());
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
