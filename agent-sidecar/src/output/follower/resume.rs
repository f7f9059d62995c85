//! Finds the checkpoint's position among the files that are there now.
//!
//! Files keep their order, so there is no search: the oldest file that is not finished either is
//! the one that was being read, or that one is gone.

use sidelight_proto::v1::GapReason;

use super::{Arrivals, CatchUp, DirectoryView, Follower, OpenFile, Rejected, Step, StepContext};
use crate::output::checkpoint::{Checkpoint, Mark};
use crate::output::reader::TAIL_BYTES;
use crate::output::rotation;
use crate::sandbox::{Directory, OpenResult};

/// Fewer equal bytes than this can be chance.
const MIN_MATCH_BYTES: u64 = 4;

impl Follower {
    /// Goes back to what the store has committed.
    pub(in crate::output) fn resume(&mut self, offset: u64, checkpoint: &[u8]) {
        let stored = Checkpoint::from_bytes(checkpoint).filter(|_| offset == 0 || !checkpoint.is_empty());
        let (was, now) = (self.at, Checkpoint { offset, ..stored.unwrap_or_default() });
        (self.at, self.lacks_checkpoint, self.rejected) = (now, stored.is_none(), None);
        // The open file is kept if the checkpoint lies within it, as it may be deleted by now.
        let start = |at: Checkpoint| at.current.map(|mark| (mark.id, at.offset.wrapping_sub(mark.position)));
        let within = start(was) == start(now) && was.finished == now.finished;
        if let Some(open) = self.open.take().filter(|_| within) {
            self.rewind(open);
        }
    }

    /// Keeps the file open, and has the next steps bring its reader to the checkpoint.
    pub(super) fn rewind(&mut self, open: OpenFile) {
        let catching_up = open.catching_up.or(Some(CatchUp { proven: true }));
        self.open = open.reader.restart().ok().map(|reader| OpenFile { reader, catching_up, ..open });
    }

    pub(super) fn find_position(
        &mut self,
        directory: Option<&Directory>,
        context: &StepContext,
    ) -> OpenResult<Step> {
        let view = self.scan_directory(directory, context)?;
        if self.lacks_checkpoint {
            return self.skip_all(&view);
        }
        if let Some(gap) = self.gap_for_late_writes(&view)? {
            return Ok(gap);
        }
        let Some(oldest) = view.series.unread.first() else {
            return Ok(self.handle_no_files(&view, context));
        };
        let is_current = self.at.current.is_some_and(|mark| mark.id == oldest.id);
        let unbroken = match (&view.series.finished, self.at.finished) {
            (Some(finished), _) if finished.adjoins(oldest) => true,
            (Some(_), _) if !is_current && self.should_wait(context) => return Ok(Step::Unsettled),
            (_, Some(_)) => false,
            (_, None) => view.series.reaches_the_beginning(view.directory()?, &self.location.name),
        };
        let Some(mark) = self.at.current else {
            self.begin(&view, 0)?;
            return Ok(if unbroken { Step::Again } else { self.unknown_gap(GapReason::Rotated) });
        };
        // A rotated file with another inode can be a copy. The live one cannot.
        let untried = self.rejected.as_ref().is_none_or(|rejected| rejected.id != oldest.id);
        if untried && (oldest.id == mark.id || !oldest.is_live()) {
            let proven = Self::content_would_prove(&view, &mark, unbroken)?;
            self.open =
                Some(OpenFile { catching_up: Some(CatchUp { proven }), ..Self::open_file(&view, 0)? });
            return Ok(Step::Again);
        }
        self.skip_missing_file(&view, mark)
    }

    fn content_would_prove(view: &DirectoryView, mark: &Mark, unbroken: bool) -> OpenResult<bool> {
        let [oldest, newer @ ..] = &view.series.unread[..] else { return Ok(false) };
        if oldest.id == mark.id {
            return Ok(unbroken || mark.position > 0 || !oldest.is_live());
        }
        let could_be_a_copy = oldest.gzipped || view.index_of(mark.id).is_some();
        if (unbroken && could_be_a_copy) || oldest.modified_ns == mark.modified_ns {
            return Ok(true);
        }
        if !could_be_a_copy || mark.repeats || mark.position < MIN_MATCH_BYTES {
            return Ok(false);
        }
        match newer.first() {
            Some(next) if mark.position < TAIL_BYTES => Ok(!next.open(view.directory()?)?.begins_like(mark)),
            _ => Ok(true),
        }
    }

    pub(super) fn catch_up(&mut self, mut open: OpenFile) -> OpenResult<Step> {
        let mark = self.at.current.unwrap_or_default();
        self.rejected = None;
        let skipped = match open.reader.skip(mark.position.saturating_sub(open.reader.position())) {
            Ok(skipped) => skipped,
            Err(error) => return self.fail(&open.reader, error),
        };
        if open.reader.is_at(&mark) {
            let proven = open.catching_up.take().is_some_and(|catch_up| catch_up.proven);
            self.at.current = Some(open.reader.mark());
            self.open = Some(open);
            return Ok(if proven { Step::Again } else { self.unknown_gap(GapReason::Rotated) });
        }
        let short = open.reader.position() < mark.position;
        if short && skipped > 0 {
            self.open = Some(open);
        } else {
            self.rejected = Some(Rejected { id: open.reader.id(), too_short: short });
        }
        Ok(Step::Again)
    }

    /// The oldest unread file does not continue the checkpoint.
    fn skip_missing_file(&mut self, view: &DirectoryView, mark: Mark) -> OpenResult<Step> {
        let (directory, unread) = (view.directory()?, &view.series.unread);
        if let Some(index) = view.index_of(mark.id).filter(|index| *index > 0) {
            // Files that merely go by the names of rotated ones are passed over.
            let mut reader = unread[index].open(directory)?;
            reader.skip(mark.position)?;
            if mark.position >= TAIL_BYTES && !mark.repeats && reader.is_at(&mark) {
                self.at.finished = Some(unread[index - 1].end(directory)?);
                return Ok(Step::Again);
            }
            // We read bytes that came between the copy and the truncation. More may have come.
            if self.rejected.as_ref().is_some_and(|copy| copy.too_short)
                && unread[0].open(directory)?.begins_like(&mark)
            {
                (self.at.finished, self.at.current) = (Some(unread[0].end(directory)?), None);
                return Ok(self.unknown_gap(GapReason::Truncated));
            }
        }
        let reason = self.reason(view, unread.first());
        if let Some(gap) = self.rest_of_released(reason) {
            return Ok(gap);
        }
        let proven = self.released_precedes(view);
        self.begin(view, 0)?;
        Ok(if proven { Step::Again } else { self.unknown_gap(reason) })
    }

    /// There is no file to read. The mark is kept, in case its file comes back.
    fn handle_no_files(&mut self, view: &DirectoryView, context: &StepContext) -> Step {
        let reason = self.reason(view, None);
        if let Some(gap) = self.rest_of_released(reason) {
            return gap;
        }
        let has_been_rotated = |directory| rotation::has_been_rotated(directory, &self.location.name);
        let was_there = self.at != Checkpoint::default()
            || view.arrivals.is_some_and(|arrivals| arrivals.count > 0)
            || view.directory.is_none_or(has_been_rotated);
        let lost = self.refusal.is_some() || self.at.current.is_some() || (context.ending && was_there);
        if !lost || self.at.in_gap || self.released_precedes(view) {
            Step::Idle
        } else {
            self.unknown_gap(reason)
        }
    }

    fn rest_of_released(&mut self, reason: GapReason) -> Option<Step> {
        let (released, mark) = self.released.as_ref().zip(self.at.current.as_mut())?;
        let unread = released.size.saturating_sub(mark.position);
        if unread == 0 || released.id != mark.id {
            return None;
        }
        mark.position = released.size;
        Some(self.exact_gap(reason, unread))
    }

    /// Whether the released file came directly before the unread ones.
    fn released_precedes(&self, view: &DirectoryView) -> bool {
        self.released.as_ref().zip(self.at.current).is_some_and(|(released, mark)| {
            let arrived = Arrivals::since(view.arrivals, released.arrival);
            released.id == mark.id && arrived == Some(view.series.unread.len() as i64)
        })
    }

    /// Skips to the end of what is there, since it is unknown what the store has.
    fn skip_all(&mut self, view: &DirectoryView) -> OpenResult<Step> {
        for file in &view.series.unread[view.series.unread.len().saturating_sub(2)..] {
            let end = Some(file.end(view.directory()?)?);
            *(if file.is_live() { &mut self.at.current } else { &mut self.at.finished }) = end;
        }
        self.lacks_checkpoint = false;
        Ok(self.unknown_gap(GapReason::Unreadable))
    }
}
