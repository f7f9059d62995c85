//! Makes room in the archive at the cost of the runs that hold most.

use sidelight_proto::v1::GapReason;

use super::block::{HEADER, Segment};
use super::upkeep::BLOCK_KIND;
use crate::Shared;
use crate::store::{Result, StoreError};

/// The runs that hold least are spared while together they take no more than this fraction of the limit.
const SPARED_DIVISOR: u64 = 2;
/// Choosing reads the whole index, so each time frees this fraction of the limit more than it must.
const AHEAD_DIVISOR: u64 = 64;

/// Frees about `excess_bytes` from the larger runs, the oldest first, and says whether it freed any.
pub(super) async fn larger_runs(shared: &Shared, excess_bytes: u64, max_bytes: u64) -> Result<bool> {
    let _turn = shared.output.upkeep.lock().await;
    let wanted_bytes = excess_bytes + max_bytes / AHEAD_DIVISOR;
    let chosen = shared.store.output_to_evict(wanted_bytes, max_bytes / SPARED_DIVISOR).await?;
    let frees_any = !chosen.is_empty();
    for (name, kept) in chosen {
        if shared.shutdown.is_cancelled() {
            break;
        }
        let successor = if kept.is_empty() { None } else { Some(copy(shared, &name, kept).await?) };
        replace(shared, name, successor).await?;
    }
    Ok(frees_any)
}

/// Drops all of the oldest block, which takes no room for a new one, and says whether there was one.
pub(super) async fn oldest_block(shared: &Shared) -> Result<bool> {
    let _turn = shared.output.upkeep.lock().await;
    let oldest = shared.store.output_blocks_by_age().await?.into_iter().next();
    let Some((name, _, _)) = oldest else { return Ok(false) };
    replace(shared, name, None).await?;
    Ok(true)
}

async fn replace(shared: &Shared, name: String, successor: Option<(String, Vec<Segment>)>) -> Result<()> {
    // If this fails the successor stays for the sweep, as only the database can say whether it is listed.
    let streams = shared.store.evict_output_block(name.clone(), successor).await?;
    shared.output.intake.lock().count_gaps(GapReason::Evicted, streams);
    shared.output.damage.forget(&name);
    shared.store.blocks().delete(&name).await
}

/// Writes segments of a block into a new one, unchanged, and gives its name and their places in it.
async fn copy(shared: &Shared, name: &str, mut kept: Vec<Segment>) -> Result<(String, Vec<Segment>)> {
    let end = kept.iter().map(|segment| segment.position as usize + segment.length as usize).max();
    let whole = read(shared, name, 0, end.unwrap_or(0)).await?;
    let mut content = HEADER.to_vec();
    for segment in &mut kept {
        let (position, length) = (segment.position as usize, segment.length as usize);
        let bytes = match &whole {
            Some(whole) => Some(whole[position..position + length].to_vec()),
            None => read(shared, name, position, length).await?,
        };
        segment.position = content.len() as u32;
        // Zeros fail the checksum, so a segment that was lost still reads as damaged.
        content.extend(bytes.unwrap_or_else(|| vec![0; length]));
    }
    Ok((shared.store.blocks().put(BLOCK_KIND, content).await?, kept))
}

/// Part of a block, unless the block is missing or too short.
async fn read(shared: &Shared, name: &str, position: usize, length: usize) -> Result<Option<Vec<u8>>> {
    match shared.store.blocks().read(name, position as u64, length).await {
        Err(StoreError::Damaged(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}
