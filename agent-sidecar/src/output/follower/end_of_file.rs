//! Decides, at the end of a file, whether to wait or to go on to the next.

use sidelight_proto::v1::GapReason;

use super::{Arrivals, DirectoryView, Follower, Step, StepContext};
use crate::output::checkpoint::{FileId, Mark};
use crate::output::rotation::Generation;
use crate::sandbox::{Directory, OpenResult};

impl Follower {
    pub(super) fn at_end_of_file(
        &mut self,
        directory: Option<&Directory>,
        context: &StepContext,
    ) -> OpenResult<Step> {
        let live = directory.and_then(|directory| directory.file(&self.location.name).ok());
        let still_live = live.map(|live| FileId::of(&live.metadata)) == self.at.current.map(|mark| mark.id);
        self.displaced = false;
        if still_live && !context.ending {
            return Ok(Step::Idle);
        }
        let view = self.scan_directory(directory, context)?;
        if let Some(gap) = self.gap_for_late_writes(&view)? {
            return Ok(gap);
        }
        // Only bytes in a newer file show that the writer has left this one, so it is asked last.
        let Some(open) = &mut self.open else { return Ok(Step::Again) };
        if open.reader.has_more()? {
            return Ok(Step::Again);
        }
        let (end, arrival) = (open.reader.mark(), open.arrival);
        if still_live { Ok(Step::Idle) } else { self.next_file(end, arrival, &view, context) }
    }

    /// Passes from a drained file to the next one.
    fn next_file(
        &mut self,
        end: Mark,
        arrival: Option<Arrivals>,
        view: &DirectoryView,
        context: &StepContext,
    ) -> OpenResult<Step> {
        let (mut drained, mut newer) = (None, &view.series.unread[..]);
        for (index, file) in view.series.unread.iter().enumerate() {
            if file.is(view.directory()?, &end)? {
                (drained, newer) = (Some(file), &newer[index + 1..]);
                break;
            }
        }
        self.displaced = drained.is_none();
        if drained.is_some_and(Generation::is_live)
            || (!context.ending && newer.iter().all(|file| file.stored_bytes == 0))
        {
            return Ok(Step::Idle);
        }
        let vanished = Arrivals::since(view.arrivals, arrival).map(|arrived| arrived - newer.len() as i64);
        let Some(next) = newer.first() else {
            let whole = vanished == Some(0) || self.at.in_gap;
            return Ok(if whole { Step::Idle } else { self.unknown_gap(self.reason(view, None)) });
        };
        let proven = match drained {
            Some(drained) if drained.adjoins(next) => vanished.is_none_or(|count| count <= 0),
            Some(_) if self.should_wait(context) => return Ok(Step::Unsettled),
            Some(_) => false,
            None => vanished == Some(0),
        };
        let reason = self.reason(view, Some(next));
        self.begin(view, view.series.unread.len() - newer.len())?;
        if drained.is_some() {
            self.at.finished = Some(end);
        }
        Ok(if proven { Step::Again } else { self.unknown_gap(reason) })
    }

    /// A second writer can go on with a rotated file after the first has begun the next.
    pub(super) fn gap_for_late_writes(&mut self, view: &DirectoryView) -> OpenResult<Option<Step>> {
        let Some((file, mark)) = view.series.finished.as_ref().zip(self.at.finished) else {
            return Ok(None);
        };
        if file.gzipped || file.stored_bytes <= mark.position {
            return Ok(None);
        }
        let end = file.end(view.directory()?)?;
        self.at.finished = Some(end);
        Ok(Some(self.exact_gap(GapReason::Rotated, end.position.saturating_sub(mark.position))))
    }
}
