//! Reads from the sandbox what the archive has given up for space.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{ReadFile, RunRecord};

use super::agent_watch::AgentWatch;
use crate::codec::{Entry, MAX_DATA_BYTES};
use crate::store::Stream;

/// A reader gets the gap if the sidecar takes longer than this over one page.
const WAIT: Duration = Duration::from_secs(10);

/// One reader's way through the sandbox's copy of an archived file.
#[derive(Default)]
pub(super) struct SandboxFallback {
    /// The sidecar's position in the file, and the offset that it stands for.
    position: Option<(Bytes, u64)>,
    has_failed: bool,
}

impl SandboxFallback {
    /// The next data between two offsets, if the sandbox still has it. After one failure it is not asked again.
    pub(crate) async fn page(
        &mut self,
        agent_watch: &mut AgentWatch,
        run: &RunRecord,
        file: &str,
        stream: Stream,
        Range { start: offset, end: until }: Range<u64>,
    ) -> Option<Vec<Entry>> {
        if self.has_failed || !agent_watch.is_connected() {
            return None;
        }
        let checkpoint = self.position.take().filter(|position| position.1 == offset).unwrap_or_default().0;
        let max_bytes = (until - offset).min(u64::from(MAX_DATA_BYTES)) as u32;
        let asked = ask(agent_watch, run, file, stream, ReadFile { checkpoint, offset, max_bytes });
        let found = tokio::time::timeout(WAIT, asked).await.ok().flatten();
        self.has_failed = found.is_none();
        let (entries, checkpoint) = found?;
        self.position = Some((checkpoint, entries.last()?.end()));
        Some(entries)
    }
}

async fn ask(
    agent_watch: &mut AgentWatch,
    run: &RunRecord,
    file: &str,
    stream: Stream,
    read: ReadFile,
) -> Option<(Vec<Entry>, Bytes)> {
    let (mut offset, is_first) = (read.offset, read.checkpoint.is_empty());
    let Ok(Answer::Part(part)) = agent_watch.ask(run, file, Action::Read(read)).await else { return None };
    // The sandbox counts from the oldest rotated file that is left. Its offsets are the archive's
    // only if it holds as much as was ever written.
    if is_first && part.size != written(agent_watch, run, file, stream).await? {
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

async fn written(agent_watch: &mut AgentWatch, run: &RunRecord, file: &str, stream: Stream) -> Option<u64> {
    if stream.ended {
        return Some(stream.size);
    }
    match agent_watch.ask(run, file, Action::Flush(true)).await {
        Ok(Answer::Flushed(offset)) => Some(offset),
        _ => None,
    }
}
