//! Turns a file and its rotations into one stream of bytes and gaps.
//!
//! The follower reads through a descriptor for as long as it can. Whenever it passes from one file
//! to the next, or finds its place again from a checkpoint, it needs proof that nothing lay
//! between. Without proof it reports a gap, and when in doubt it skips bytes rather than repeat them.

mod onward;
mod resume;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use sidelight_proto::v1::GapReason;

use super::checkpoint::{Checkpoint, FileId};
use super::reader::Reader;
use super::rotation::{self, Generation, Policy, Survey};
use super::sandbox::{Directory, OpenError, Place};

/// How long files may look as they do in the middle of a rotation before that is taken for loss.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

/// What a step came to.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Data(Vec<u8>),
    /// So many bytes were passed over, as asked.
    Skipped(u64),
    Gap(GapReason, Option<u64>),
    /// Nothing to deliver, but step again.
    Moved,
    /// A rotation is under way. Step again in a moment.
    Unsettled,
    /// All that there is has been delivered.
    Idle,
}

#[derive(Clone, Copy)]
pub(super) enum Want {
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
pub(super) struct Turn<'a> {
    pub(super) want: Want,
    /// Nothing will be written any more.
    pub(super) ending: bool,
    pub(super) now: Instant,
    /// Up to this very moment, where file events tell.
    pub(super) arrivals: &'a dyn Fn() -> Option<Arrivals>,
}

/// The open file.
struct Held {
    reader: Reader,
    /// It bore the followed name when last seen, so `copytruncate` may empty it.
    live: bool,
    newest_rotated: Option<FileId>,
    /// The count as this file arrived.
    arrival: Option<Arrivals>,
    /// The reader has yet to reach the checkpoint.
    catching_up: Option<resume::CatchUp>,
}

/// A deleted file that was let go when it could no longer grow.
struct Released {
    id: FileId,
    size: u64,
    arrival: Option<Arrivals>,
}

/// A survey, and the count of arrivals at its moment.
struct Scene<'a> {
    directory: Option<&'a Directory>,
    survey: Survey,
    arrivals: Option<Arrivals>,
}

impl Scene<'_> {
    fn directory(&self) -> Result<&Directory, OpenError> {
        self.directory.ok_or(OpenError::Missing)
    }

    fn index_of(&self, id: FileId) -> Option<usize> {
        self.survey.unread.iter().position(|file| file.id == id)
    }
}

pub(super) struct Follower {
    place: Place,
    /// Always the state just after the last step that was returned.
    at: Checkpoint,
    held: Option<Held>,
    released: Option<Released>,
    rejected: Option<resume::Rejected>,
    /// The store's checkpoint could not be read.
    adrift: bool,
    doubting_since: Option<Instant>,
    /// The open file no longer goes by a name that file events would come under.
    displaced: bool,
    refusal: Option<&'static str>,
}

impl Follower {
    pub(super) fn new(place: Place) -> Self {
        Self {
            place,
            at: Checkpoint::default(),
            held: None,
            released: None,
            rejected: None,
            adrift: false,
            doubting_since: None,
            displaced: false,
            refusal: None,
        }
    }

    pub(super) fn place(&self) -> &Place {
        &self.place
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        self.at
    }

    pub(super) fn holds_a_file(&self) -> bool {
        self.held.is_some()
    }

    pub(super) fn is_displaced(&self) -> bool {
        self.displaced && self.held.is_some()
    }

    pub(super) fn holds_a_deleted_file(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.reader.metadata().is_ok_and(|file| file.nlink() == 0))
    }

    /// Whether letting go now would cost neither bytes nor unpacking them again.
    pub(super) fn is_cheap_to_reopen(&self) -> bool {
        self.held.as_ref().is_some_and(|held| !held.reader.is_gzipped()) && !self.holds_a_deleted_file()
    }

    /// Why the file must not be read, as of the last look.
    pub(super) fn refusal(&self) -> Option<&'static str> {
        self.refusal
    }

    /// Closes the open file. The next step finds its place again, or reports what that has cost.
    pub(super) fn let_go(&mut self, run_is_over: bool) {
        let deleted = self.holds_a_deleted_file();
        let Some(Held { reader, arrival, .. }) = self.held.take() else { return };
        let successor = || self.place.directory().and_then(|directory| directory.file(&self.place.name));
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
        let (Ok(directory), name) = (self.place.directory(), &self.place.name) else { return 1 };
        match directory.file(name) {
            Ok(live)
                if Policy::read(&directory, name).size.is_some_and(|size| live.metadata.len() > size) =>
            {
                5
            }
            Err(OpenError::Missing) if matches!(rotation::newest_rotated(&directory, name), Ok(Some(_))) => {
                30
            }
            Err(OpenError::Missing) if rotation::has_been_rotated(&directory, name) => 5,
            _ => 1,
        }
    }

    /// About how far the stream reaches now. It is exact unless a gap is yet to come.
    pub(super) fn reach(&self) -> Result<u64, OpenError> {
        let directory = self.place.directory()?;
        let survey = Survey::take(&directory, &self.place.name, self.at.finished.as_ref())?;
        let mut size = 0;
        for file in &survey.unread {
            size += if file.gzipped { file.open(&directory)?.size()? } else { file.stored_bytes };
        }
        if let Some(held) = &self.held
            && survey.unread.iter().all(|file| file.id != held.reader.id())
        {
            size += held.reader.size()?;
        }
        Ok(self.at.offset + size.saturating_sub(self.at.current.map_or(0, |mark| mark.position)))
    }

    /// Does a bounded amount of work. After an error the same step can be tried again.
    pub(super) fn step(&mut self, turn: &Turn) -> io::Result<Step> {
        let (directory, refusal) = match self.place.directory() {
            Ok(directory) => (Some(directory), None),
            Err(OpenError::Missing) => (None, None),
            Err(OpenError::Unsafe(why)) => (None, Some(why)),
            Err(OpenError::Io(error)) => return Err(error),
        };
        self.refusal = refusal;
        let step = match self.held.take() {
            None => self.find_place(directory.as_ref(), turn),
            Some(held) if held.catching_up.is_some() => self.catch_up(held),
            Some(held) => self.read_on(held, directory.as_ref(), turn),
        };
        match step {
            Ok(Step::Unsettled) | Err(OpenError::Missing | OpenError::Unsafe(_)) => Ok(Step::Unsettled),
            Err(OpenError::Io(error)) => Err(error),
            Ok(step) => {
                if step != Step::Moved {
                    self.doubting_since = None;
                }
                Ok(step)
            }
        }
    }

    /// Stands in for a step that cannot be made: reports that the rest is unreadable, then is idle.
    pub(super) fn give_up(&mut self) -> Step {
        if self.at.in_gap { Step::Idle } else { self.lose(GapReason::Unreadable) }
    }

    fn read_on(
        &mut self,
        mut held: Held,
        directory: Option<&Directory>,
        turn: &Turn,
    ) -> Result<Step, OpenError> {
        // A stream's first file has not been truncated, so its zeros are the task's own.
        if self.at.offset > 0 && held.reader.skip_leading_hole()? {
            self.at.current = Some(held.reader.mark());
        }
        let before = self.at.current.unwrap_or_default();
        let read = match turn.want {
            Want::Read(limit) => held.reader.read(limit).map(Step::Data),
            Want::Skip(limit) => held.reader.skip(limit).map(Step::Skipped),
        };
        let step = match read {
            Ok(step) => step,
            Err(error) => return self.fail(&held.reader, error),
        };
        // Checked after the read, so that a truncation during it cannot slip through.
        if !held.reader.still_holds(&before)? {
            return Ok(Step::Moved);
        }
        match self.was_copied(&mut held, directory, turn) {
            Ok(false) => {}
            Ok(true) => return Ok(Step::Moved),
            Err(error) => {
                // The descriptor may be all that is left of the file.
                self.wind_back(held);
                return Err(error);
            }
        }
        let length = held.reader.position() - before.position;
        if length > 0 {
            self.at.current = Some(held.reader.mark());
            self.at.offset += length;
            self.at.in_gap = false;
        }
        self.held = Some(held);
        if length > 0 { Ok(step) } else { self.at_end_of_file(directory, turn) }
    }

    /// Whether `copytruncate` has emptied the file, which its content cannot always tell.
    fn was_copied(
        &mut self,
        held: &mut Held,
        directory: Option<&Directory>,
        turn: &Turn,
    ) -> Result<bool, OpenError> {
        let Some(directory) = directory.filter(|_| held.live) else { return Ok(false) };
        let first_bytes = self.at.offset == 0 && self.at.finished.is_none() && held.reader.position() > 0;
        if !first_bytes && rotation::newest_rotated(directory, &self.place.name)? == held.newest_rotated {
            return Ok(false);
        }
        let scene = self.look(Some(directory), turn)?;
        let index = scene.index_of(held.reader.id());
        held.live = index.is_some_and(|index| scene.survey.unread[index].is_live());
        held.newest_rotated = scene.survey.newest_rotated;
        let left_no_copy =
            first_bytes && held.live && rotation::has_been_rotated(directory, &self.place.name);
        Ok(left_no_copy || index.is_some_and(|index| index > 0))
    }

    fn look<'a>(&mut self, directory: Option<&'a Directory>, turn: &Turn) -> Result<Scene<'a>, OpenError> {
        let arrivals = (turn.arrivals)();
        let Some(open) = directory else {
            return Ok(Scene { directory, survey: Survey::default(), arrivals });
        };
        let survey = Survey::take(open, &self.place.name, self.at.finished.as_ref())?;
        self.refusal = survey.refusal;
        if (turn.arrivals)() != arrivals || (survey.doubtful && self.hesitate(turn)) {
            return Err(OpenError::Missing);
        }
        // Emptying a file brings no new one, so the count would prove nothing.
        let arrivals = arrivals.filter(|_| !Policy::read(open, &self.place.name).copytruncate);
        Ok(Scene { directory, survey, arrivals })
    }

    /// Makes one of the unread files the current one, from its first byte.
    fn begin(&mut self, scene: &Scene, index: usize) -> Result<(), OpenError> {
        let held = Self::open(scene, index)?;
        self.at.current = Some(held.reader.mark());
        (self.held, self.released, self.rejected, self.displaced) = (Some(held), None, None, false);
        Ok(())
    }

    fn open(scene: &Scene, index: usize) -> Result<Held, OpenError> {
        let file = &scene.survey.unread[index];
        let newer = (scene.survey.unread.len() - index - 1) as i64;
        Ok(Held {
            reader: file.open(scene.directory()?)?,
            live: file.is_live(),
            newest_rotated: scene.survey.newest_rotated,
            arrival: scene.arrivals.map(|now| Arrivals { count: now.count - newer, ..now }),
            catching_up: None,
        })
    }

    /// A damaged gzip file costs the rest of itself. Other errors may pass.
    fn fail(&mut self, reader: &Reader, error: io::Error) -> Result<Step, OpenError> {
        if !reader.is_gzipped() || error.raw_os_error().is_some() {
            return Err(error.into());
        }
        (self.at.finished, self.at.current) = (Some(reader.mark()), None);
        Ok(self.lose(GapReason::Unreadable))
    }

    fn hesitate(&mut self, turn: &Turn) -> bool {
        turn.now < *self.doubting_since.get_or_insert(turn.now) + PATIENCE
    }

    /// The likely cause of a loss before the file `next`.
    fn reason(&self, scene: &Scene, next: Option<&Generation>) -> GapReason {
        let logged = |directory| rotation::has_been_rotated(directory, &self.place.name);
        match next {
            None if self.refusal.is_some() => GapReason::Unreadable,
            Some(next) if !next.is_live() || scene.directory.is_some_and(logged) => GapReason::Rotated,
            Some(next) if self.at.current.is_some_and(|mark| mark.id == next.id) => GapReason::Truncated,
            _ => GapReason::Deleted,
        }
    }

    pub(super) fn lose(&mut self, reason: GapReason) -> Step {
        if self.at.in_gap {
            return Step::Moved;
        }
        self.at.in_gap = true;
        self.at.offset += 1;
        Step::Gap(reason, None)
    }

    fn lose_exactly(&mut self, reason: GapReason, length: u64) -> Step {
        if length == 0 {
            return Step::Moved;
        }
        self.at.in_gap = false;
        self.at.offset += length;
        Step::Gap(reason, Some(length))
    }
}
