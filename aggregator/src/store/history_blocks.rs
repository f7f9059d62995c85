//! Writes and reads the files of history's blocks.

use bytes::Bytes;
use tokio::runtime::Handle;

use super::Store;
use crate::codec::history_block::Chunk;
use crate::codec::{BlockMeta, UnwrittenBlock, packing};
use crate::model::StoreError;

/// The folder of the blocks.
pub(crate) const KIND: &str = "history";

impl UnwrittenBlock {
    /// Writes the file, and gives what the database needs to list it.
    pub(crate) async fn write(self, store: &Store, now_ms: i64) -> Result<(BlockMeta, Vec<u8>), StoreError> {
        let name = store.blocks().put(KIND, self.content).await?;
        Ok((BlockMeta { name, written_ms: now_ms, ..self.meta }, self.directory))
    }
}

impl BlockMeta {
    /// Reads chunks that lie side by side, or gives nothing if they are missing. It blocks the thread.
    pub(crate) fn fetch(&self, chunks: &[Chunk], store: &Store) -> Result<Option<Vec<Bytes>>, StoreError> {
        let length = chunks.iter().map(|chunk| chunk.length as usize).sum();
        let (store, name, offset) = (store.clone(), self.name.clone(), chunks[0].offset);
        // In a task, as any thread that the read started from this one would inherit its low priority.
        let read = tokio::spawn(async move { store.blocks().read_intact(&name, offset, length).await });
        let bytes = Handle::current().block_on(read).map_err(|_| StoreError::Closed)??;
        let Some(mut bytes) = bytes.map(Bytes::from) else { return Ok(None) };
        let chunks: Vec<_> = chunks.iter().map(|chunk| bytes.split_to(chunk.length as usize)).collect();
        chunks.iter().try_for_each(|chunk| packing::check_version(chunk))?;
        Ok(Some(chunks))
    }
}
