//! Reads the lines around a match.

use memchr::memchr_iter;

use super::findings::Found;
use super::matching::as_text;
use crate::codec::output_passage::visible;
use crate::model::Result;
use crate::state::output::archive::Archive;

/// What is read for each line at first. If that is too little, the next figure is read, and no more.
const USUAL_LINE_BYTES: u64 = 512;
const MAX_BYTES: u64 = 128 << 10;

/// So many lines before a match and after it. A gap ends either side.
pub(super) async fn around(archive: Archive<'_>, found: &Found, count: usize) -> Result<[Vec<String>; 2]> {
    let (start, end, mut sides) = (found.line.offset, found.end, [Vec::new(), Vec::new()]);
    for (side, is_before) in sides.iter_mut().zip([true, false]) {
        for bytes in [USUAL_LINE_BYTES * (count as u64 + 1), MAX_BYTES] {
            let range = if is_before { start.saturating_sub(bytes)..start } else { end..end + bytes };
            let mut parts = archive.text(found.stream, range).await?;
            let text = parts.swap_remove(if is_before { parts.len() - 1 } else { 0 });
            let lines = text.split_inclusive(|byte| *byte == b'\n').map(|line| as_text(&visible(line)));
            *side = if is_before { lines.rev().take(count).collect() } else { lines.take(count).collect() };
            if (text.len() as u64) < bytes || memchr_iter(b'\n', &text).count() > count {
                break;
            }
        }
    }
    sides[0].reverse();
    Ok(sides)
}
