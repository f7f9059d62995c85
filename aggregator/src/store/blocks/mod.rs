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
use super::Result;
use crate::model::error::StoreError;

/// A block's name is `KIND/NAME`.
#[derive(Clone)]
pub(crate) struct Blocks(pub(super) Backend);

#[derive(Clone)]
pub(super) enum Backend {
    Folder(Folder),
    Bucket(Arc<Bucket>),
}

/// A block as its folder or bucket lists it.
pub(super) struct Found {
    pub(super) name: String,
    pub(super) bytes: u64,
}

impl Blocks {
    /// Writes a new block of some kind for good, and returns its name.
    pub(crate) async fn put(&self, kind: &'static str, content: Vec<u8>) -> Result<String> {
        let name = format!("{kind}/{}", uuid::Uuid::new_v4().simple());
        match &self.0 {
            Backend::Folder(folder) => folder.put(&name, content).await?,
            Backend::Bucket(bucket) => bucket.put(&name, content).await?,
        }
        Ok(name)
    }

    /// Reads part of a block. A block that is missing or too short is [`StoreError::Damaged`].
    pub(crate) async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Vec<u8>> {
        match &self.0 {
            Backend::Folder(folder) => folder.read(name, offset, length).await,
            Backend::Bucket(bucket) => bucket.read(name, offset, length).await,
        }
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        match &self.0 {
            Backend::Folder(folder) => folder.delete(name).await,
            Backend::Bucket(bucket) => bucket.delete(name).await,
        }
    }

    /// The names of all blocks of one kind, strays too.
    pub(crate) async fn list(&self, kind: &'static str) -> Result<Vec<String>> {
        let found = match &self.0 {
            Backend::Folder(folder) => folder.list(kind).await?,
            Backend::Bucket(bucket) => bucket.list(kind).await?,
        };
        Ok(found.into_iter().map(|block| block.name).collect())
    }

    /// Why the bucket cannot be used, if it cannot. It is checked every few seconds.
    pub(crate) fn failure(&self) -> Option<StoreError> {
        match &self.0 {
            Backend::Folder(_) => None,
            Backend::Bucket(bucket) => bucket.failure(),
        }
    }
}
