//! Reads from the sandbox what the archive has given up for space.

use std::time::Duration;

use bytes::Bytes;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{ReadFile, RunRecord};

use super::presence::Presence;
use crate::codec::output_entry::{Entry, MAX_DATA_BYTES};
use crate::store::output_streams::Stream;

/// A reader gets the gap if the sidecar takes longer than this over one page.
const WAIT: Duration = Duration::from_secs(10);

/// One reader's way through the sandbox's copy of an archived file.
#[derive(Default)]
pub(super) struct Refill {
    /// The sidecar's place in the file, and the offset that it stands for.
    place: Option<(Bytes, u64)>,
    has_failed: bool,
}

impl Refill {
    /// The next data between two offsets, if the sandbox still has it. After one failure it is not asked again.
    pub(crate) async fn page(
        &mut self,
        presence: &mut Presence,
        run: &RunRecord,
        file: &str,
        stream: Stream,
        offset: u64,
        until: u64,
    ) -> Option<Vec<Entry>> {
        if self.has_failed || !presence.is_connected() {
            return None;
        }
        let checkpoint = self.place.take().filter(|place| place.1 == offset).unwrap_or_default().0;
        let max_bytes = (until - offset).min(u64::from(MAX_DATA_BYTES)) as u32;
        let asked = ask(presence, run, file, stream, ReadFile { checkpoint, offset, max_bytes });
        let found = tokio::time::timeout(WAIT, asked).await.ok().flatten();
        self.has_failed = found.is_none();
        let (entries, checkpoint) = found?;
        self.place = Some((checkpoint, entries.last()?.end()));
        Some(entries)
    }
}

async fn ask(
    presence: &mut Presence,
    run: &RunRecord,
    file: &str,
    stream: Stream,
    read: ReadFile,
) -> Option<(Vec<Entry>, Bytes)> {
    let (mut offset, is_first) = (read.offset, read.checkpoint.is_empty());
    let Ok(Answer::Part(part)) = presence.ask(run, file, Action::Read(read)).await else { return None };
    // The sandbox counts from the oldest rotated file that is left. Its offsets are the archive's
    // only if it holds as much as was ever written.
    if is_first && part.size != written(presence, run, file, stream).await? {
        return None;
    }
    let mut entries = Vec::new();
    for chunk in part.chunks {
        let entry = Entry::from_body(chunk.offset, chunk.body?)?;
        if !entry.is_data() || entry.offset != offset {
            return None;
        }
        offset = entry.end();
        entries.push(entry);
    }
    (!entries.is_empty()).then_some((entries, part.checkpoint))
}

async fn written(presence: &mut Presence, run: &RunRecord, file: &str, stream: Stream) -> Option<u64> {
    if stream.ended {
        return Some(stream.size);
    }
    match presence.ask(run, file, Action::Flush(true)).await {
        Ok(Answer::Flushed(offset)) => Some(offset),
        _ => None,
    }
}
