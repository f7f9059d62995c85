//! Immutable files or objects that hold sealed data. The database says which of them count.
//!
//! A block is written before the transaction that lists it and deleted after the one that drops
//! it, so a crash can leave a stray block but never a listed one that is missing.

pub(super) mod bucket;
mod bucket_client;
pub(super) mod folder;
mod profile;

use std::sync::Arc;

use self::bucket::Bucket;
use self::folder::Folder;
use crate::model::{Result, StoreError};

/// A block's name is `KIND/NAME`.
#[derive(Clone)]
pub(crate) enum Blocks {
    Folder(Folder),
    Bucket(Arc<Bucket>),
}

impl Blocks {
    /// Writes a new block of some kind for good, and returns its name.
    pub(crate) async fn put(&self, kind: &'static str, content: Vec<u8>) -> Result<String> {
        let name = format!("{kind}/{}", uuid::Uuid::new_v4().simple());
        match self {
            Self::Folder(folder) => folder.put(&name, content).await?,
            Self::Bucket(bucket) => bucket.put(&name, content).await?,
        }
        Ok(name)
    }

    /// Reads part of a block. A block that is missing or too short is [`StoreError::Damaged`].
    pub(crate) async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Vec<u8>> {
        match self {
            Self::Folder(folder) => folder.read(name, offset, length).await,
            Self::Bucket(bucket) => bucket.read(name, offset, length).await,
        }
    }

    /// Like [`Self::read`], but gives nothing for a damaged block.
    pub(crate) async fn read_intact(
        &self,
        name: &str,
        offset: u64,
        length: usize,
    ) -> Result<Option<Vec<u8>>> {
        match self.read(name, offset, length).await {
            Err(StoreError::Damaged(_)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        match self {
            Self::Folder(folder) => folder.delete(name).await,
            Self::Bucket(bucket) => bucket.delete(name).await,
        }
    }

    /// The names of all blocks of one kind, strays too.
    pub(crate) async fn list(&self, kind: &'static str) -> Result<Vec<String>> {
        let found = match self {
            Self::Folder(folder) => folder.list(kind).await?,
            Self::Bucket(bucket) => bucket.list(kind).await?,
        };
        Ok(found.into_iter().map(|(name, _)| name).collect())
    }

    /// Why the bucket cannot be used, if it cannot. It is checked every few seconds.
    pub(crate) fn failure(&self) -> Option<StoreError> {
        match self {
            Self::Folder(_) => None,
            Self::Bucket(bucket) => bucket.failure(),
        }
    }
}
