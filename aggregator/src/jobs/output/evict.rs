//! Makes room in the archive at the cost of the runs that hold most.

use sidelight_proto::v1::GapReason;

use crate::codec::output_block::HEADER;
use crate::codec::{BLOCK_KIND, Segment};
use crate::jobs::Compactor;
use crate::model::Result;

/// The runs that hold least are spared while together they take no more than this fraction of the limit.
const SPARED_DIVISOR: u64 = 2;
/// Choosing reads the whole index, so each time frees this fraction of the limit more than it must.
const AHEAD_DIVISOR: u64 = 64;

/// Frees about `excess_bytes` from the larger runs, the oldest first, and says whether it freed any.
pub(super) async fn larger_runs(service: &Compactor, excess_bytes: u64, max_bytes: u64) -> Result<bool> {
    let _guard = service.output.compaction.lock().await;
    let wanted_bytes = excess_bytes + max_bytes / AHEAD_DIVISOR;
    let chosen = service.store.output_to_evict(wanted_bytes, max_bytes / SPARED_DIVISOR).await?;
    let frees_any = !chosen.is_empty();
    for (name, kept) in chosen {
        if service.shutdown.is_cancelled() {
            break;
        }
        let successor = if kept.is_empty() { None } else { Some(copy(service, &name, kept).await?) };
        replace(service, name, successor).await?;
    }
    Ok(frees_any)
}

/// Drops all of the oldest block, which takes no room for a new one, and says whether there was one.
pub(super) async fn oldest_block(service: &Compactor) -> Result<bool> {
    let _guard = service.output.compaction.lock().await;
    let oldest = service.store.output_blocks_by_age().await?.into_iter().next();
    let Some((name, _, _)) = oldest else { return Ok(false) };
    replace(service, name, None).await?;
    Ok(true)
}

async fn replace(service: &Compactor, name: String, successor: Option<(String, Vec<Segment>)>) -> Result<()> {
    // If this fails the successor stays for the sweep, as only the database can say whether it is listed.
    let streams = service.store.evict_output_block(name.clone(), successor).await?;
    service.output.counters.lock().count_gaps(GapReason::Evicted, streams);
    service.output.damage.forget(&name);
    service.store.blocks().delete(&name).await
}

/// Writes segments of a block into a new one, unchanged, and gives its name and their offsets in it.
async fn copy(service: &Compactor, name: &str, mut kept: Vec<Segment>) -> Result<(String, Vec<Segment>)> {
    let end = kept.iter().map(|segment| segment.position as usize + segment.length as usize).max();
    let blocks = service.store.blocks();
    let whole = blocks.read_intact(name, 0, end.unwrap_or(0)).await?;
    let mut content = HEADER.to_vec();
    for segment in &mut kept {
        let (position, length) = (segment.position as usize, segment.length as usize);
        let bytes = match &whole {
            Some(whole) => Some(whole[position..position + length].to_vec()),
            None => blocks.read_intact(name, position as u64, length).await?,
        };
        segment.position = content.len() as u32;
        // Zeros fail the checksum, so a segment that was lost still reads as damaged.
        content.extend(bytes.unwrap_or_else(|| vec![0; length]));
    }
    Ok((blocks.put(BLOCK_KIND, content).await?, kept))
}
