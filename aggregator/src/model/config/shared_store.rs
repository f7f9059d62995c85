//! Where a shared store is.

use std::fmt;
use std::path::PathBuf;

/// PostgreSQL and S3, in place of the data directory.
#[derive(Clone)]
#[non_exhaustive]
pub struct SharedStore {
    /// `postgres://USER@HOST/DATABASE`
    pub store: String,
    /// `s3://BUCKET/PREFIX`
    pub blocks: String,
    /// Holds PostgreSQL's password. It is read for each new connection.
    pub password_file: Option<PathBuf>,
}

impl SharedStore {
    pub fn new(store: impl Into<String>, blocks: impl Into<String>) -> Self {
        Self { store: store.into(), blocks: blocks.into(), password_file: None }
    }
}

/// The URLs may hold passwords.
impl fmt::Debug for SharedStore {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("SharedStore").finish_non_exhaustive()
    }
}
