//! Finds where a file's last lines begin, by reading it backwards in windows.

use super::file::RunFile;
use crate::codec::{MAX_DATA_BYTES, Piece};
use crate::model::CallError;

/// Most tails are short. Windows double from this size up to that of a chunk.
const FIRST_WINDOW: u64 = 64 << 10;

/// As `tail -n` counts: a last line needs no newline. A gap counts as part of a line.
pub(super) async fn start_of_last_lines(file: &mut RunFile, size: u64, lines: u32) -> Result<u64, CallError> {
    if lines == 0 {
        return Ok(size);
    }
    // A newline in the last position ends the last line and begins none.
    let (mut until, mut wanted, mut window) = (size.saturating_sub(1), lines, FIRST_WINDOW);
    while until > 0 {
        let (from, pieces) = read_window(file, until.saturating_sub(window), until).await?;
        for piece in pieces.iter().rev() {
            let Piece::Data(data) = piece else { continue };
            for at in memchr::memrchr_iter(b'\n', &data.data) {
                wanted -= 1;
                if wanted == 0 {
                    return Ok(data.offset + at as u64 + 1);
                }
            }
        }
        (until, window) = (from, (window * 2).min(MAX_DATA_BYTES.into()));
    }
    Ok(0)
}

/// The pieces between two offsets, and where they begin: earlier than `from` if that is in a gap.
async fn read_window(file: &mut RunFile, mut from: u64, until: u64) -> Result<(u64, Vec<Piece>), CallError> {
    let (mut offset, mut pieces) = (from, Vec::new());
    while offset < until {
        let entries = file.page(offset).await?.entries;
        let Some(last) = entries.last() else { break };
        let next = last.end();
        for entry in entries {
            if !entry.is_data() {
                from = from.min(entry.offset);
            }
            pieces.extend(entry.piece(offset, until).await);
        }
        offset = next;
    }
    Ok((from, pieces))
}
