//! A subscriber's position in the sequence of all output.

use super::OutputQueries;
use crate::model::CallError;
use crate::store::output_read::TimePosition;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cursor {
    /// All before this sequence number has been handled.
    pub(crate) sequence: i64,
    /// Of this number itself, only what comes before this offset has. Without one, all of it has.
    pub(crate) offset: Option<u64>,
}

impl Cursor {
    pub(crate) fn after(sequence: i64) -> Self {
        Self { sequence, offset: None }
    }

    /// The last sequence number that is wholly handled.
    pub(crate) fn done(self) -> i64 {
        self.sequence - i64::from(self.offset.is_some())
    }

    /// Moves on past this sequence number, unless it is further already.
    pub(super) fn pass(&mut self, sequence: i64) {
        if sequence > self.done() {
            *self = Self::after(sequence);
        }
    }

    pub(crate) fn to_text(self, store_id: &str) -> String {
        match self.offset {
            Some(offset) => format!("{store_id}.{}.{offset}", self.sequence),
            None => format!("{store_id}.{}", self.sequence),
        }
    }

    pub(crate) fn parse(text: &str, store_id: &str, last_sequence: i64) -> Result<Self, CallError> {
        let number = |text: &str| text.parse::<i64>().ok().filter(|number| *number >= 0);
        let parsed = match text.splitn(3, '.').collect::<Vec<_>>()[..] {
            [store, sequence] => number(sequence).map(|sequence| (store, Self::after(sequence))),
            [store, sequence, offset] => {
                (number(sequence).filter(|sequence| *sequence > 0).zip(offset.parse().ok()))
                    .map(|(sequence, offset)| (store, Self { sequence, offset: Some(offset) }))
            }
            _ => None,
        };
        let remedy = "subscribe without it, giving `since` to go back in time";
        match parsed {
            None => {
                Err(CallError::invalid_argument("that is not a cursor; pass a response's cursor unchanged"))
            }
            Some((store, _)) if store != store_id => Err(CallError::failed_precondition(format!(
                "the cursor is from another data directory, or from before this one was restored; {remedy}"
            ))),
            Some((_, cursor)) if cursor.sequence > last_sequence => Err(CallError::out_of_range(format!(
                "the cursor is ahead of the store, which may have been restored from a backup; {remedy}"
            ))),
            Some((_, cursor)) => Ok(cursor),
        }
    }

    /// Just before the first output that was archived at or after this time.
    pub(super) async fn since(service: &OutputQueries, time_ms: i64) -> Result<Self, CallError> {
        let (after, segments) = match service.store.output_position(time_ms).await? {
            TimePosition::After(sequence) => return Ok(Self::after(sequence)),
            TimePosition::InBlock(after, segments) => (after, segments),
        };
        let mut last_older = after;
        for segment in segments {
            if segment.last_sequence > last_older
                && let Ok(entries) = service.archive().load(&segment).await?
            {
                let older = entries.iter().take_while(|entry| entry.archived_ms < time_ms);
                last_older = older.map(|entry| entry.sequence).fold(last_older, i64::max);
            }
        }
        Ok(Self::after(last_older))
    }
}
