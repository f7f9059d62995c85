//! Turns a file and its rotations into one stream of bytes and gaps.
//!
//! The follower reads through a descriptor for as long as it can. Whenever it passes from one file to the
//! next, or finds its position again from a checkpoint, it needs proof that nothing lay between. Without
//! proof it reports a gap, and when in doubt it skips bytes rather than repeat them.

mod end_of_file;
mod resume;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use sidelight_proto::v1::GapReason;

use super::checkpoint::{Checkpoint, FileId};
use super::reader::FileReader;
use super::rotation::{self, FileSeries, Generation, RotationPolicy};
use crate::sandbox::{Directory, OpenError, OpenResult, SandboxFile};

/// How long files may look as they do in the middle of a rotation before that is taken for loss.
pub(super) const ROTATION_TIMEOUT: Duration = Duration::from_secs(1);

/// What a step came to.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Data(Vec<u8>),
    /// So many bytes were passed over, as asked.
    Skipped(u64),
    Gap(GapReason, Option<u64>),
    /// There is nothing to deliver, but the caller should step again.
    Again,
    /// A rotation is under way. Step again in a moment.
    Unsettled,
    /// All that there is has been delivered.
    Idle,
}

#[derive(Clone, Copy)]
pub(super) enum ReadMode {
    Read(usize),
    Skip(u64),
}

/// How many files have come to bear the followed name. Counts of different epochs do not compare.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Arrivals {
    pub(super) epoch: u64,
    pub(super) count: i64,
}

impl Arrivals {
    fn since(now: Option<Self>, then: Option<Self>) -> Option<i64> {
        now.zip(then).filter(|(now, then)| now.epoch == then.epoch).map(|(now, then)| now.count - then.count)
    }
}

/// What a step needs to know.
pub(super) struct StepContext<'a> {
    pub(super) mode: ReadMode,
    /// Nothing will be written any more.
    pub(super) ending: bool,
    pub(super) now: Instant,
    /// Returns the count up to this very moment, if there are file events.
    pub(super) arrivals: &'a dyn Fn() -> Option<Arrivals>,
}

/// The open file.
struct OpenFile {
    reader: FileReader,
    /// It bore the followed name when last seen, so `copytruncate` may empty it.
    live: bool,
    newest_rotated: Option<FileId>,
    /// The count as this file arrived.
    arrival: Option<Arrivals>,
    /// The reader has yet to reach the checkpoint.
    catching_up: Option<CatchUp>,
}

struct CatchUp {
    /// If the content matches, this is the file. Otherwise it might be a later one that is alike.
    proven: bool,
}

/// A file that turned out not to hold what the checkpoint says.
struct Rejected {
    id: FileId,
    too_short: bool,
}

/// A deleted file that was closed when it could no longer grow.
struct Released {
    id: FileId,
    size: u64,
    arrival: Option<Arrivals>,
}

/// A survey, and the count of arrivals at its moment.
struct DirectoryView<'a> {
    directory: Option<&'a Directory>,
    series: FileSeries,
    arrivals: Option<Arrivals>,
}

impl DirectoryView<'_> {
    fn directory(&self) -> OpenResult<&Directory> {
        self.directory.ok_or(OpenError::Missing)
    }

    fn index_of(&self, id: FileId) -> Option<usize> {
        self.series.unread.iter().position(|file| file.id == id)
    }
}

#[derive(Default)]
pub(super) struct Follower {
    pub(super) location: SandboxFile,
    /// This is always the state just after the last step that was returned.
    at: Checkpoint,
    open: Option<OpenFile>,
    released: Option<Released>,
    rejected: Option<Rejected>,
    /// The store's checkpoint could not be read.
    lacks_checkpoint: bool,
    unsettled_since: Option<Instant>,
    /// The open file no longer goes by a name that file events would come under.
    displaced: bool,
    /// Why the file must not be read, as of the last step.
    pub(super) refusal: Option<&'static str>,
}

impl Follower {
    pub(super) fn new(location: SandboxFile) -> Self {
        Self { location, ..Self::default() }
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        self.at
    }

    pub(super) fn has_open_file(&self) -> bool {
        self.open.is_some()
    }

    pub(super) fn is_displaced(&self) -> bool {
        self.displaced && self.open.is_some()
    }

    pub(super) fn has_deleted_file(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.reader.metadata().is_ok_and(|file| file.nlink() == 0))
    }

    /// Whether letting go now would cost neither bytes nor unpacking them again.
    pub(super) fn is_cheap_to_reopen(&self) -> bool {
        self.open.as_ref().is_some_and(|open| !open.reader.is_gzipped()) && !self.has_deleted_file()
    }

    /// Closes the open file. The next step finds its position again, or reports what that has cost.
    pub(super) fn release(&mut self, run_is_over: bool) {
        let deleted = self.has_deleted_file();
        let Some(OpenFile { reader, arrival, .. }) = self.open.take() else { return };
        let successor =
            || self.location.directory().and_then(|directory| directory.file(&self.location.name));
        if deleted
            && (run_is_over || successor().is_ok_and(|file| file.metadata.len() > 0))
            && let Ok(size) = reader.size()
        {
            self.released = Some(Released { id: reader.id(), size, arrival });
        }
    }

    /// How many quiet periods to wait before the end. While Mesos's logger waits for logrotate, the
    /// task's last bytes sit in a pipe.
    pub(super) fn quiet_periods(&self) -> u32 {
        let (Ok(directory), name) = (self.location.directory(), &self.location.name) else { return 1 };
        let is_due = |bytes| RotationPolicy::read(&directory, name).size.is_some_and(|size| bytes > size);
        let has_rotated_file = || matches!(rotation::newest_rotated(&directory, name), Ok(Some(_)));
        match directory.file(name) {
            Ok(live) if is_due(live.metadata.len()) => 5,
            Err(OpenError::Missing) if has_rotated_file() => 30,
            Err(OpenError::Missing) if rotation::has_been_rotated(&directory, name) => 5,
            _ => 1,
        }
    }

    /// About how far the stream reaches now. It is exact unless a gap is yet to come.
    pub(super) fn estimated_end(&self) -> OpenResult<u64> {
        let directory = self.location.directory()?;
        let series = FileSeries::scan(&directory, &self.location.name, self.at.finished.as_ref())?;
        let mut size = 0;
        for file in &series.unread {
            size += if file.gzipped { file.open(&directory)?.size()? } else { file.stored_bytes };
        }
        if let Some(open) = &self.open
            && series.unread.iter().all(|file| file.id != open.reader.id())
        {
            size += open.reader.size()?;
        }
        Ok(self.at.offset + size.saturating_sub(self.at.current.map_or(0, |mark| mark.position)))
    }

    /// Does a bounded amount of work. After an error the same step can be tried again.
    pub(super) fn step(&mut self, context: &StepContext) -> io::Result<Step> {
        let (directory, refusal) = match self.location.directory() {
            Ok(directory) => (Some(directory), None),
            Err(OpenError::Missing) => (None, None),
            Err(OpenError::Unsafe(why)) => (None, Some(why)),
            Err(OpenError::Io(error)) => return Err(error),
        };
        self.refusal = refusal;
        let step = match self.open.take() {
            None => self.find_position(directory.as_ref(), context),
            Some(open) if open.catching_up.is_some() => self.catch_up(open),
            Some(open) => self.read_next(open, directory.as_ref(), context),
        };
        match step {
            Ok(Step::Unsettled) | Err(OpenError::Missing | OpenError::Unsafe(_)) => Ok(Step::Unsettled),
            Err(OpenError::Io(error)) => Err(error),
            Ok(step) => {
                if step != Step::Again {
                    self.unsettled_since = None;
                }
                Ok(step)
            }
        }
    }

    /// Stands in for a step that cannot be made: reports that the rest is unreadable, then is idle.
    pub(super) fn give_up(&mut self) -> Step {
        if self.at.in_gap { Step::Idle } else { self.unknown_gap(GapReason::Unreadable) }
    }

    fn read_next(
        &mut self,
        mut open: OpenFile,
        directory: Option<&Directory>,
        context: &StepContext,
    ) -> OpenResult<Step> {
        // A stream's first file has not been truncated, so its zeros are the task's own.
        if self.at.offset > 0 && open.reader.skip_leading_hole()? {
            self.at.current = Some(open.reader.mark());
        }
        let before = self.at.current.unwrap_or_default();
        let read = match context.mode {
            ReadMode::Read(limit) => open.reader.read(limit).map(Step::Data),
            ReadMode::Skip(limit) => open.reader.skip(limit).map(Step::Skipped),
        };
        let step = match read {
            Ok(step) => step,
            Err(error) => return self.fail(&open.reader, error),
        };
        // Checked after the read, so that a truncation during it cannot slip through.
        if !open.reader.still_holds(&before)? {
            return Ok(Step::Again);
        }
        match self.was_copied(&mut open, directory, context) {
            Ok(false) => {}
            Ok(true) => return Ok(Step::Again),
            Err(error) => {
                // The descriptor may be all that is left of the file.
                self.rewind(open);
                return Err(error);
            }
        }
        let length = open.reader.position() - before.position;
        if length > 0 {
            self.at.current = Some(open.reader.mark());
            self.at.offset += length;
            self.at.in_gap = false;
        }
        self.open = Some(open);
        if length > 0 { Ok(step) } else { self.at_end_of_file(directory, context) }
    }

    /// Whether `copytruncate` has emptied the file, which its content cannot always tell.
    fn was_copied(
        &mut self,
        open: &mut OpenFile,
        directory: Option<&Directory>,
        context: &StepContext,
    ) -> OpenResult<bool> {
        let Some(directory) = directory.filter(|_| open.live) else { return Ok(false) };
        let first_bytes = self.at.offset == 0 && self.at.finished.is_none() && open.reader.position() > 0;
        if !first_bytes && rotation::newest_rotated(directory, &self.location.name)? == open.newest_rotated {
            return Ok(false);
        }
        let view = self.scan_directory(Some(directory), context)?;
        let index = view.index_of(open.reader.id());
        open.live = index.is_some_and(|index| view.series.unread[index].is_live());
        open.newest_rotated = view.series.newest_rotated;
        let left_no_copy =
            first_bytes && open.live && rotation::has_been_rotated(directory, &self.location.name);
        Ok(left_no_copy || index.is_some_and(|index| index > 0))
    }

    fn scan_directory<'a>(
        &mut self,
        directory: Option<&'a Directory>,
        context: &StepContext,
    ) -> OpenResult<DirectoryView<'a>> {
        let arrivals = (context.arrivals)();
        let Some(found) = directory else {
            return Ok(DirectoryView { directory, series: FileSeries::default(), arrivals });
        };
        let series = FileSeries::scan(found, &self.location.name, self.at.finished.as_ref())?;
        self.refusal = series.refusal;
        if (context.arrivals)() != arrivals || (series.is_ambiguous && self.should_wait(context)) {
            return Err(OpenError::Missing);
        }
        // Emptying a file brings no new one, so the count would prove nothing.
        let arrivals = arrivals.filter(|_| !RotationPolicy::read(found, &self.location.name).copytruncate);
        Ok(DirectoryView { directory, series, arrivals })
    }

    /// Makes one of the unread files the current one, from its first byte.
    fn begin(&mut self, view: &DirectoryView, index: usize) -> OpenResult<()> {
        let open = Self::open_file(view, index)?;
        self.at.current = Some(open.reader.mark());
        (self.open, self.released, self.rejected, self.displaced) = (Some(open), None, None, false);
        Ok(())
    }

    fn open_file(view: &DirectoryView, index: usize) -> OpenResult<OpenFile> {
        let file = &view.series.unread[index];
        let newer = (view.series.unread.len() - index - 1) as i64;
        Ok(OpenFile {
            reader: file.open(view.directory()?)?,
            live: file.is_live(),
            newest_rotated: view.series.newest_rotated,
            arrival: view.arrivals.map(|now| Arrivals { count: now.count - newer, ..now }),
            catching_up: None,
        })
    }

    /// A damaged gzip file costs the rest of itself. Other errors may pass.
    fn fail(&mut self, reader: &FileReader, error: io::Error) -> OpenResult<Step> {
        if !reader.is_gzipped() || error.raw_os_error().is_some() {
            return Err(error.into());
        }
        (self.at.finished, self.at.current) = (Some(reader.mark()), None);
        Ok(self.unknown_gap(GapReason::Unreadable))
    }

    fn should_wait(&mut self, context: &StepContext) -> bool {
        context.now < *self.unsettled_since.get_or_insert(context.now) + ROTATION_TIMEOUT
    }

    /// The likely cause of a loss before the file `next`.
    fn reason(&self, view: &DirectoryView, next: Option<&Generation>) -> GapReason {
        let logged = |directory| rotation::has_been_rotated(directory, &self.location.name);
        match next {
            None if self.refusal.is_some() => GapReason::Unreadable,
            Some(next) if !next.is_live() || view.directory.is_some_and(logged) => GapReason::Rotated,
            Some(next) if self.at.current.is_some_and(|mark| mark.id == next.id) => GapReason::Truncated,
            _ => GapReason::Deleted,
        }
    }

    pub(super) fn unknown_gap(&mut self, reason: GapReason) -> Step {
        if self.at.in_gap {
            return Step::Again;
        }
        self.at.in_gap = true;
        self.at.offset += 1;
        Step::Gap(reason, None)
    }

    fn exact_gap(&mut self, reason: GapReason, length: u64) -> Step {
        if length == 0 {
            return Step::Again;
        }
        self.at.in_gap = false;
        self.at.offset += length;
        Step::Gap(reason, Some(length))
    }
}
