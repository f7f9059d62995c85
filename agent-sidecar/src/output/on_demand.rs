//! Answers the aggregator's requests to read a file or list a directory.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{
    Chunk, FilePart, ListDirectory, Listing, ReadFile, Refusal, SandboxRequest, chunk,
};
use sidelight_proto::time;
use sidelight_proto::v1::{FileInfo, FileKind, Gap};
use tonic::Code;

use super::checkpoint::{Checkpoint, modified_ns};
use super::config::OutputConfig;
use super::follower::{Follower, ReadMode, Step, StepContext};
use super::stream::uncompressed;
use crate::sandbox::{self, Directory, Entry, OpenError, OpenResult, SandboxFile};

const MAX_READ_BYTES: u32 = 1 << 20;
const MAX_LISTED: u32 = 1000;

/// How long a request may spend unpacking, listing, or waiting for a rotation to finish.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const UNSETTLED_RETRY: Duration = Duration::from_millis(5);

pub(super) fn refuse(code: Code, message: impl Into<String>) -> Answer {
    Answer::Refusal(Refusal { code: code as i32, message: message.into() })
}

/// It blocks.
pub(super) fn answer(config: &OutputConfig, work_dir: &Path, request: &SandboxRequest) -> Answer {
    let path = request.path.as_str();
    let archived = matches!(request.action, Some(Action::Read(_))) && config.archives(path);
    if !archived && !config.sandbox_access {
        let message = "this agent's sidecar shows only stdout, stderr and archived files; \
                       start it with --sandbox-access to list sandboxes and read other files";
        return refuse(Code::PermissionDenied, message);
    }
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let run = request.run.as_ref().ok_or(OpenError::Missing);
    let sandbox = run.and_then(|run| sandbox::locate_for_certain(work_dir, run));
    let answer = sandbox.and_then(|sandbox| match &request.action {
        Some(Action::Read(read)) => read_file(SandboxFile::new(work_dir, &sandbox, path), read, deadline),
        Some(Action::List(list)) => {
            let directory = Directory::sandbox(work_dir, &sandbox)?.descend(path.as_ref())?;
            list_directory(&directory, path, list, deadline)
        }
        _ => Ok(refuse(Code::Unimplemented, "this agent's sidecar is too old for that; upgrade it")),
    });
    answer.unwrap_or_else(|error| match error {
        OpenError::Missing => refuse(Code::NotFound, format!("{path:?} is not in the sandbox, or the sandbox is gone")),
        OpenError::Unsafe(why) => refuse(
            Code::PermissionDenied,
            format!("{path:?} is not shown because {why}; only the task's own plain files and directories are"),
        ),
        OpenError::Io(error) => refuse(
            Code::Unavailable,
            format!("the sidecar cannot read {path:?}: {error}; check that it runs as root or with CAP_DAC_READ_SEARCH"),
        ),
    })
}

fn timed_out() -> Answer {
    let message = format!(
        "the sidecar gave up after {} s; try again, or read it on the agent",
        REQUEST_TIMEOUT.as_secs()
    );
    refuse(Code::DeadlineExceeded, message)
}

fn read_file(location: SandboxFile, read: &ReadFile, deadline: Instant) -> OpenResult<Answer> {
    let Some(start) = Checkpoint::from_bytes(&read.checkpoint) else {
        let message = "the sidecar was replaced during the read; start it again";
        return Ok(refuse(Code::FailedPrecondition, message));
    };
    location.directory()?;
    let from = if read.checkpoint.is_empty() { read.offset } else { start.offset };
    let mut follower = Follower::new(location);
    follower.resume(start.offset, &read.checkpoint);
    let mut room = read.max_bytes.min(MAX_READ_BYTES) as usize;
    let mut part = FilePart::default();
    loop {
        let (offset, now) = (follower.checkpoint().offset, Instant::now());
        if offset >= from && room == 0 && (follower.has_open_file() || read.max_bytes > 0) {
            break;
        }
        if now > deadline {
            return Ok(timed_out());
        }
        let mode = if offset < from { ReadMode::Skip(from - offset) } else { ReadMode::Read(room) };
        let step = follower.step(&StepContext { mode, ending: false, now, arrivals: &|| None })?;
        if let Some(why) = follower.refusal.filter(|_| !follower.has_open_file()) {
            return Err(OpenError::Unsafe(why));
        }
        let body = match step {
            Step::Data(bytes) => {
                room -= bytes.len();
                chunk::Body::Data(uncompressed(bytes))
            }
            Step::Gap(reason, length) if offset >= from => {
                chunk::Body::Gap(Gap { offset, reason: reason.into(), length })
            }
            Step::Unsettled => {
                thread::sleep(UNSETTLED_RETRY);
                continue;
            }
            Step::Idle if follower.checkpoint() == Checkpoint::default() => return Err(OpenError::Missing),
            Step::Idle => break,
            Step::Gap(..) | Step::Skipped(_) | Step::Again => continue,
        };
        part.chunks.push(Chunk { offset, body: Some(body), ..Chunk::default() });
    }
    let end = follower.checkpoint();
    part.size = follower.estimated_end().unwrap_or(end.offset);
    // Short of the requested offset there is no place to go on from.
    part.checkpoint = if end.offset < from { Bytes::new() } else { end.to_bytes() };
    Ok(Answer::Part(part))
}

fn list_directory(
    directory: &Directory,
    path: &str,
    list: &ListDirectory,
    deadline: Instant,
) -> OpenResult<Answer> {
    let limit = if list.limit == 0 { MAX_LISTED } else { list.limit.min(MAX_LISTED) } as usize;
    // The first names in order, and one more to tell whether the listing goes on.
    let mut first = BTreeSet::new();
    for entry in directory.names()? {
        let name = entry?.file_name();
        let shown = name.to_string_lossy().into_owned();
        if shown > list.after && first.insert((shown, name)) && first.len() > limit + 1 {
            first.pop_last();
        }
        if Instant::now() > deadline {
            return Ok(timed_out());
        }
    }
    let prefix: PathBuf = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    let more = first.len() > limit;
    let describe = |(shown, name): (String, std::ffi::OsString)| {
        let path = prefix.join(shown).to_string_lossy().into_owned();
        let Ok(Entry { metadata, .. }) = directory.entry(&name) else {
            return FileInfo { path, kind: FileKind::Other.into(), ..FileInfo::default() };
        };
        let kind = match metadata.file_type() {
            kind if kind.is_file() => FileKind::Regular,
            kind if kind.is_dir() => FileKind::Directory,
            kind if kind.is_symlink() => FileKind::Symlink,
            _ => FileKind::Other,
        };
        let modified_at = Some(time::from_ms(modified_ns(&metadata) / 1_000_000));
        let mode = metadata.mode() & 0o7777;
        FileInfo { path, kind: kind.into(), size: metadata.len(), modified_at, mode }
    };
    Ok(Answer::Listing(Listing { files: first.into_iter().take(limit).map(describe).collect(), more }))
}
