//! A value that is read from files, and read again when they change.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::secret_file::FileError;

type Loader<T> = Box<dyn Fn() -> Result<T, FileError> + Send + Sync>;
/// This tells one version of each file from the next, also where a symlink is swapped.
type FileVersions = Vec<Option<(u64, u64, i64, i64)>>;

pub struct Reloaded<T> {
    paths: Vec<PathBuf>,
    read: Loader<T>,
    current: RwLock<Arc<T>>,
    last_attempt: Mutex<(FileVersions, Option<FileError>)>,
}

impl<T> Reloaded<T> {
    pub fn load(paths: Vec<PathBuf>, read: Loader<T>) -> Result<Self, FileError> {
        let last_attempt = Mutex::new((file_versions(&paths), None));
        Ok(Self { current: RwLock::new(Arc::new(read()?)), paths, read, last_attempt })
    }

    pub fn current(&self) -> Arc<T> {
        self.current.read().clone()
    }

    pub fn failure(&self) -> Option<FileError> {
        self.last_attempt.lock().1.clone()
    }

    /// Gives the new value, if there is one. A file that has become unusable changes nothing.
    pub fn reload(&self) -> Option<Arc<T>> {
        let now = file_versions(&self.paths);
        if self.last_attempt.lock().0 == now {
            return None;
        }
        let result = (self.read)().map(Arc::new);
        match &result {
            Ok(value) => {
                *self.current.write() = value.clone();
                tracing::info!(file = %self.paths[0].display(), "reloaded");
            }
            Err(error) => tracing::warn!(%error, "cannot reload; what the file held before still holds"),
        }
        *self.last_attempt.lock() = (now, result.as_ref().err().cloned());
        result.ok()
    }
}

fn file_versions(paths: &[PathBuf]) -> FileVersions {
    let version = |file: std::fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    paths.iter().map(|path| path.metadata().ok().map(version)).collect()
}
