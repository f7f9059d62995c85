//! Batches that the aggregator has not acknowledged, in files of bounded total size.
//!
//! Appends are not synced, so they survive the sidecar's death but not always the machine's.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use sidelight_proto::ingest::v1::UsageBatch;

use super::thinning::{drop_runs, ended_runs, thin};
use crate::state_dir::{frame, replace, unframe, unframe_with};

/// The size at which a file is closed, unless the spool is so small that it needs smaller ones.
const SEGMENT_BYTES: u64 = 256 << 10;

/// The fewest files that a full spool is spread over.
const MIN_SEGMENTS: u64 = 16;

/// How many segments' worth two thinned neighbours may hold to be merged and thinned again.
const MERGE_FACTOR: u64 = 4;

/// The most that waits in memory while the disk cannot be written.
const MAX_UNSAVED_BYTES: u64 = 4 << 20;

/// A batch takes four times the memory once it is decoded, and no more than these are sent unacknowledged.
const READ_AT_ONCE: usize = 64;

/// A [`UsageBatch`] with all but its number passed over.
#[derive(Clone, PartialEq, Message)]
struct Numbered {
    #[prost(uint64, tag = "1")]
    sequence: u64,
}

/// What a full spool has cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Losses {
    pub(crate) thinned_samples: u64,
    pub(crate) dropped_runs: u64,
}

#[derive(Default)]
struct Segment {
    /// This number names the file. No batch in it has a lower one.
    first: u64,
    last: u64,
    bytes: u64,
    /// How many batches it had when it was last written or read.
    batches: Cell<u64>,
    /// The frames, if they could not be written.
    unsaved: Option<Vec<u8>>,
    thinned: bool,
    has_ends: bool,
}

#[derive(Default)]
pub(crate) struct Spool {
    directory: PathBuf,
    pub(super) limit: u64,
    /// The oldest comes first.
    segments: Vec<Segment>,
    /// The last segment's file, while it takes more.
    open: Option<File>,
    /// The newest batch and the number of the one before, so that keeping up needs no read.
    newest: Option<(u64, UsageBatch)>,
    pub(crate) acknowledged: u64,
    /// No new batch may have a number up to this.
    reserved_up_to: u64,
    damaged_batches: Cell<u64>,
    pub(crate) losses: Losses,
    /// Why the last write failed, if it did.
    pub(crate) write_error: Option<String>,
}

impl Spool {
    pub(crate) fn open(directory: &Path, limit: u64, losses: Losses) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let mut spool = Self { directory: directory.to_owned(), limit, losses, ..Self::default() };
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let Some(first) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            let mut segment =
                Segment { first, last: first, bytes: entry.metadata()?.len(), ..Segment::default() };
            let (batches, damaged) =
                fs::read(entry.path()).map_or((Vec::new(), 1), |frames| unframe(&frames));
            batches.iter().for_each(|batch| segment.note(batch));
            *spool.damaged_batches.get_mut() += damaged;
            spool.segments.push(segment);
        }
        spool.segments.sort_by_key(|segment| segment.first);
        Ok(spool)
    }

    /// One whose files can never be made.
    #[cfg(feature = "simulation")]
    pub(crate) fn in_memory() -> Self {
        Self { directory: "/dev/null".into(), limit: u64::MAX, ..Self::default() }
    }

    /// Adds a batch whose number is higher than any before, making room if need be.
    pub(crate) fn append(&mut self, batch: UsageBatch) {
        let mut bytes = Vec::new();
        frame(&batch, &mut bytes);
        let previous = self.last_sequence();
        let has_room = |segment: &Segment| segment.bytes < self.segment_bytes() && !segment.thinned;
        let is_writable = |last: &Segment| self.open.is_some() || last.unsaved.is_some();
        if !self.segments.last().is_some_and(|last| has_room(last) && is_writable(last)) {
            self.start_segment(batch.sequence);
        }
        if let Some(Err(error)) = self.open.as_mut().map(|file| file.write_all(&bytes)) {
            // The file may now end in a torn frame, so nothing more goes into it.
            (self.open, self.write_error) = (None, Some(error.to_string()));
            if let Some(empty) = self.segments.pop_if(|last| last.bytes == 0) {
                self.delete(&empty);
            }
            let in_memory =
                Segment { first: batch.sequence, unsaved: Some(Vec::new()), ..Segment::default() };
            self.segments.push(in_memory);
        }
        if let Some(segment) = self.segments.last_mut() {
            segment.note(&batch);
            segment.bytes += bytes.len() as u64;
            match &mut segment.unsaved {
                Some(unsaved) => unsaved.extend(bytes),
                None => self.write_error = None,
            }
        }
        self.newest = Some((previous, batch));
        while self.is_over_limit() && self.shrink() {}
    }

    /// The next batches after a sequence number: at most [`READ_AT_ONCE`], and of one file.
    pub(crate) fn after(&self, sequence: u64) -> Vec<UsageBatch> {
        if let Some(batches) = self.after_without_reading(sequence) {
            return batches;
        }
        let later = self.segments.iter().filter(|segment| segment.last > sequence);
        let mut unsent = later.map(|segment| self.load_after(segment, sequence, READ_AT_ONCE));
        unsent.find(|batches| !batches.is_empty()).unwrap_or_default()
    }

    /// The same, if at most the newest batch follows.
    pub(super) fn after_without_reading(&self, sequence: u64) -> Option<Vec<UsageBatch>> {
        let (_, newest) = self.newest.as_ref().filter(|(previous, _)| *previous <= sequence)?;
        Some(Vec::from_iter((newest.sequence > sequence).then(|| newest.clone())))
    }

    /// Lets go of the batches up to a sequence number. The open file stays until it is full.
    pub(crate) fn acknowledge(&mut self, sequence: u64) {
        self.acknowledged = sequence;
        let closed = self.segments.len() - usize::from(self.open.is_some());
        let done = self.segments[..closed].iter().take_while(|segment| segment.last <= sequence).count();
        self.segments[..done].iter().for_each(|segment| self.delete(segment));
        self.segments.drain(..done);
    }

    /// The number of the oldest batch that could still be sent.
    pub(crate) fn first_sequence(&self) -> Option<u64> {
        self.segments.first().map(|segment| segment.first)
    }

    pub(crate) fn last_sequence(&self) -> u64 {
        let stored = self.segments.last().map_or(0, |segment| segment.last);
        self.newest.as_ref().map_or(stored, |(_, newest)| newest.sequence).max(self.reserved_up_to)
    }

    /// Takes the numbers of batches that an earlier start made, and counts those whose file has gone or is short.
    pub(crate) fn count_missing(&mut self, sequences: impl Iterator<Item = u64>) {
        let oldest = self.first_sequence().unwrap_or(u64::MAX);
        let files = || self.segments.iter().filter(|segment| segment.bytes > 0);
        let is_stored = |sequence: &u64| files().any(|file| (file.first..=file.last).contains(sequence));
        let missing: HashSet<_> =
            sequences.filter(|sequence| *sequence >= oldest && !is_stored(sequence)).collect();
        self.damaged_batches.set(self.damaged_batches().max(missing.len() as u64));
    }

    /// How many batches have been found damaged or missing since the spool was opened, at least.
    pub(crate) fn damaged_batches(&self) -> u64 {
        self.damaged_batches.get()
    }

    /// Moves the batches from number `from` on, and all later ones, beyond numbers that the store has
    /// had from an earlier start. It would otherwise take them for ones that it has.
    pub(crate) fn renumber(&mut self, from: u64, used: u64) {
        let (kept, last) =
            (self.segments.partition_point(|segment| segment.first < from), self.last_sequence());
        (self.open, self.newest, self.reserved_up_to) = (None, None, used);
        // The new numbers also lie beyond the old, which name the files that have yet to be read.
        let shift = last.max(used) + 1 - from;
        for segment in self.segments.split_off(kept) {
            for batch in self.load(&segment) {
                self.append(UsageBatch { sequence: batch.sequence + shift, ..batch });
            }
            self.delete(&segment);
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.bytes).sum()
    }

    /// Whether what is not urgent should wait.
    pub(crate) fn is_filling(&self) -> bool {
        self.write_error.is_some() || self.bytes() > self.limit / 4
    }

    /// Syncs what is undelivered and removes the rest.
    pub(crate) fn close(&mut self) {
        self.open = None;
        self.acknowledge(self.acknowledged);
        for segment in &self.segments {
            let path = self.path(segment);
            let saved = match &segment.unsaved {
                Some(frames) => replace(&path, frames, true),
                None => File::open(&path).and_then(|file| file.sync_all()),
            };
            if let Err(error) = saved {
                tracing::warn!(path = %path.display(), %error, "undelivered usage may be lost");
            }
        }
    }

    fn segment_bytes(&self) -> u64 {
        SEGMENT_BYTES.min(self.limit / MIN_SEGMENTS)
    }

    fn path(&self, segment: &Segment) -> PathBuf {
        self.directory.join(segment.first.to_string())
    }

    fn start_segment(&mut self, first: u64) {
        let mut segment = Segment { first, ..Segment::default() };
        self.open = File::create(self.path(&segment))
            .inspect_err(|error| self.write_error = Some(error.to_string()))
            .ok();
        segment.unsaved = self.open.is_none().then(Vec::new);
        self.segments.push(segment);
    }

    fn load(&self, segment: &Segment) -> Vec<UsageBatch> {
        self.load_after(segment, 0, usize::MAX)
    }

    /// Decodes only the batches that it gives.
    fn load_after(&self, segment: &Segment, sequence: u64, most: usize) -> Vec<UsageBatch> {
        let read = || Cow::Owned(fs::read(self.path(segment)).unwrap_or_default());
        let frames = segment.unsaved.as_deref().map_or_else(read, Cow::Borrowed);
        let (found, _) = unframe_with(&frames, |body| Some((Numbered::decode(body).ok()?.sequence, body)));
        let lost = segment.batches.replace(found.len() as u64).saturating_sub(found.len() as u64);
        self.damaged_batches.set(self.damaged_batches.get() + lost);
        let later = found.into_iter().filter(|(number, _)| *number > sequence);
        later.filter_map(|(_, body)| UsageBatch::decode(body).ok()).take(most).collect()
    }

    fn delete(&self, segment: &Segment) {
        // A file that stays is found at the next start, and deleted once the aggregator has answered.
        let _ = fs::remove_file(self.path(segment));
    }

    fn rewrite(&mut self, index: usize, batches: &[UsageBatch]) {
        let mut segment = Segment { first: self.segments[index].first, thinned: true, ..Segment::default() };
        let mut frames = Vec::new();
        for batch in batches {
            segment.note(batch);
            frame(batch, &mut frames);
        }
        segment.bytes = frames.len() as u64;
        if frames.is_empty() {
            self.delete(&segment);
            self.segments.remove(index);
            return;
        }
        if let Err(error) = replace(&self.path(&segment), &frames, false) {
            self.delete(&segment);
            (self.write_error, segment.unsaved) = (Some(error.to_string()), Some(frames));
        }
        self.segments[index] = segment;
    }

    fn unsaved_bytes(&self) -> u64 {
        self.segments.iter().filter(|segment| segment.unsaved.is_some()).map(|segment| segment.bytes).sum()
    }

    fn is_over_limit(&self) -> bool {
        self.bytes() > self.limit || self.unsaved_bytes() > MAX_UNSAVED_BYTES
    }

    /// Takes the mildest step that is left: thinning, thinning further, dropping ended runs, and at
    /// last dropping a file. The newest file is left alone. Returns whether there was any step.
    fn shrink(&mut self) -> bool {
        // When it is memory that is short, what is already on disk is not to blame.
        let in_memory = self.segments.iter().position(|segment| segment.unsaved.is_some());
        let start = in_memory.filter(|_| self.unsaved_bytes() > MAX_UNSAVED_BYTES).unwrap_or(0);
        let closed = start..self.segments.len().saturating_sub(1);
        let pair_bytes = |index: &usize| self.segments[*index].bytes + self.segments[index + 1].bytes;
        let smallest_pair = (start..closed.end.saturating_sub(1)).min_by_key(pair_bytes);

        if let Some(index) = closed.clone().find(|index| !self.segments[*index].thinned) {
            self.thin(index, None);
        } else if let Some(index) =
            smallest_pair.filter(|index| pair_bytes(index) <= MERGE_FACTOR * self.segment_bytes())
        {
            let next = self.segments.remove(index + 1);
            self.thin(index, Some(&next));
            self.delete(&next);
        } else if let Some(index) = closed.clone().find(|index| self.segments[*index].has_ends) {
            self.drop_ended_runs(index);
        } else if !closed.is_empty() {
            // Only live runs are in it, and every connection opens with their descriptions.
            let oldest = self.segments.remove(start);
            self.losses.thinned_samples +=
                self.load(&oldest).iter().map(|batch| batch.samples.len() as u64).sum::<u64>();
            self.delete(&oldest);
        } else {
            return false;
        }
        true
    }

    fn thin(&mut self, index: usize, with: Option<&Segment>) {
        let mut batches = self.load(&self.segments[index]);
        batches.extend(with.into_iter().flat_map(|next| self.load(next)));
        self.losses.thinned_samples += thin(&mut batches);
        self.rewrite(index, &batches);
    }

    fn drop_ended_runs(&mut self, last: usize) {
        let keys = ended_runs(&self.load(&self.segments[last]));
        self.losses.dropped_runs += keys.len() as u64;
        for index in (0..=last).rev() {
            let mut batches = self.load(&self.segments[index]);
            if drop_runs(&mut batches, &keys) || index == last {
                self.rewrite(index, &batches);
            }
        }
    }
}

impl Segment {
    fn note(&mut self, batch: &UsageBatch) {
        self.last = self.last.max(batch.sequence);
        *self.batches.get_mut() += 1;
        self.has_ends |= batch.runs.iter().any(|run| run.end.is_some());
    }
}
