//! Writes aged blocks again with large segments of plain text, each with a filter for searches.

use bytes::Bytes;

use crate::codec::output_block::{HEADER, write_segment};
use crate::codec::output_passage::{passages, visible};
use crate::codec::{BLOCK_KIND, Segment, output_filter};
use crate::jobs::Compactor;
use crate::model::{Result, length_ms};
use crate::store::background::low_priority;
use crate::store::output_compaction::{CompactionLimits, Filter};

/// What the blocks that are joined may take. They are in memory meanwhile, and so is the new one.
const MAX_BYTES: u64 = 96 << 20;
/// Streams are written in batches of about this much text, between which it can stop.
const BATCH_BYTES: u64 = 8 << 20;

/// Whole blocks expire, so one block is at most this fraction of the age and of the bytes allowed.
pub(super) const BLOCKS_PER_LIMIT: u32 = 8;

/// One stream's head, and its segments with their stored bytes.
type Source = (Bytes, Vec<(Segment, Bytes)>);

struct NewBlock {
    content: Vec<u8>,
    segments: Vec<(Segment, Filter)>,
}

/// Compacts the oldest blocks that are due, and says whether there were any.
pub(crate) async fn compact(service: &Compactor, now_ms: i64) -> Result<bool> {
    let (store, config) = (&service.store, &service.config.output);
    let max_bytes = service.config.output_bytes_allowed().min(service.disk.output_limit());
    let limits = CompactionLimits {
        newest_ms: now_ms.saturating_sub(length_ms(config.compact_after)),
        bytes: MAX_BYTES.min(max_bytes / u64::from(BLOCKS_PER_LIMIT)) as i64,
        length_ms: length_ms(config.retention / BLOCKS_PER_LIMIT),
    };
    let Some((run, segments)) = store.output_to_compact(limits).await? else { return Ok(false) };
    let Some(written) = service.shutdown.run_until_cancelled(write(service, segments)).await else {
        return Ok(false);
    };
    // A damaged block stays as it is, so that a backup can still mend it.
    let Some(NewBlock { content, segments }) = written? else {
        return store.pass_over_output(run).await.map(|()| true);
    };

    let _guard = service.output.compaction.lock().await;
    let (length, old_names) = (content.len(), run.names.clone());
    let name = store.blocks().put(BLOCK_KIND, content).await?;
    // If this fails the block stays for the sweep, as only the database can say whether it is listed.
    let is_listed = store.replace_output_blocks(run, name.clone(), length, segments).await?;
    for name in if is_listed { old_names } else { vec![name] } {
        store.blocks().delete(&name).await?;
    }
    Ok(is_listed)
}

/// Nothing if a segment is damaged.
async fn write(service: &Compactor, mut segments: Vec<Segment>) -> Result<Option<NewBlock>> {
    let archive = service.output.archive(&service.store);
    segments.sort_unstable_by_key(|segment| (segment.stream, segment.start_offset));
    let stored = archive.stored(&Vec::from_iter(&segments)).await?;
    let all: Vec<_> = segments.into_iter().zip(stored).collect();
    let mut streams = all.chunk_by(|(a, _), (b, _)| a.stream == b.stream).peekable();
    let mut block = NewBlock { content: HEADER.to_vec(), segments: Vec::new() };
    while streams.peek().is_some() {
        let (mut batch, mut bytes) = (Vec::<Source>::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(of_stream @ [(first, _), ..]) = streams.next()
        {
            let head = archive.head(first).await?;
            bytes += head.len() as u64
                + of_stream.iter().map(|(it, _)| it.end_offset - it.start_offset).sum::<u64>();
            batch.push((head, of_stream.to_vec()));
        }
        let longer = low_priority(move || Ok(batch.into_iter().try_fold(block, NewBlock::add))).await?;
        let Some(longer) = longer else { return Ok(None) };
        block = longer;
    }
    Ok(Some(block))
}

impl NewBlock {
    fn add(mut self, (head, stored): Source) -> Option<Self> {
        let (stream, mut is_intact) = (stored.first()?.0.stream, true);
        let chunks = stored.iter().map_while(|(segment, bytes)| {
            let chunks = segment.decode(bytes);
            is_intact &= chunks.is_some();
            chunks
        });
        for passage in passages(head, chunks.flatten()) {
            let times = passage.chunks()?.into_iter().map(|chunk| chunk.archived_ms);
            let texts: Vec<_> = passage.texts().map(|(_, text, _)| visible(&text).into_owned()).collect();
            let grams = output_filter::build(&texts.join(&b'\n'));
            let filter = Filter { oldest_ms: times.clone().min()?, newest_ms: times.max()?, grams };
            self.segments.push((write_segment(&mut self.content, stream, &passage)?, filter));
        }
        is_intact.then_some(self)
    }
}
