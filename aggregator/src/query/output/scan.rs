//! Gathers the next page of committed output that a subscription selects, in order of sequence.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use sidelight_proto::v1::Source;
use tokio::sync::OwnedSemaphorePermit;

use super::OutputQueries;
use super::cursor::Cursor;
use crate::codec::{Entry, PAGE_BYTES};
use crate::model::{OutputPolicy, Result, Run, Selection};
use crate::state::Origin;
use crate::state::output::notification::{Chunk, ENTRY_BYTES};
use crate::state::output::older_tasks;
use crate::store::LateTask;
use crate::store::output_read::{Item, ItemKind};

/// A page from a block is larger, as each page may have to read all of the block again.
const MAX_BYTES: usize = 4 * PAGE_BYTES;
/// Of a compacted block, a few subscribers at a time get pages of this fraction, up to the next figure.
const PAGES_PER_BLOCK: u64 = 16;
const MAX_LARGE_BYTES: u64 = 32 << 20;

pub(super) enum ScanEvent {
    Entry(Arc<Origin>, Entry),
    End(Arc<Origin>),
    LateTask(Arc<Origin>, LateTask),
    /// Runs have been deleted with their output. At most their framework is still known.
    Forgotten(Option<Source>),
}

/// All that is selected up to `until`, by sequence number.
pub(super) struct Scan {
    pub(super) events: BTreeMap<i64, ScanEvent>,
    pub(crate) until: i64,
    /// A subscriber must go on to here to hear of all that it has lost.
    pub(super) last_loss: Option<i64>,
    bytes: usize,
    /// The size of a large page, and the right to hold it.
    large: Option<(usize, OwnedSemaphorePermit)>,
}

/// It may stop short of `until`, and gets nowhere if output was sealed under its feet.
pub(super) async fn scan(
    service: &OutputQueries,
    selection: &Selection,
    files: &[String],
    cursor: Cursor,
    until: i64,
) -> Result<Scan> {
    let mut index = service.store.output_index(cursor.done(), until).await?;
    index.items.retain(|item| files.contains(&item.file));
    let late_tasks = index.items.iter().filter(|item| matches!(item.kind, ItemKind::LateTask(_)));
    service.output.feed.forget(late_tasks.map(|item| item.run_key));
    let runs = shown_runs(service, selection, index.items.iter().map(|item| item.run_key).collect()).await?;
    let share_of_page = |item: &Item| match &item.kind {
        ItemKind::Sealed(it) if runs.contains_key(&item.run_key) => {
            (it.end_offset - it.start_offset).min(PAGE_BYTES as u64) / PAGES_PER_BLOCK
        }
        _ => 0,
    };
    let wanted = index.items.iter().map(share_of_page).sum::<u64>().min(MAX_LARGE_BYTES) as usize;
    let large = (wanted > MAX_BYTES)
        .then(|| Some((wanted, service.output.large_pages.clone().try_acquire_owned().ok()?)))
        .flatten();

    let mut scan =
        Scan { events: BTreeMap::new(), until: index.until, last_loss: index.last_loss, bytes: 0, large };
    for (sequence, owner) in index.forgotten {
        if owner.as_ref().is_none_or(|owner| selection.matches_owner(owner)) {
            let source = owner.map(|owner| Source {
                framework_id: owner.framework_id,
                framework_name: owner.framework_name,
                ..Source::default()
            });
            scan.events.insert(sequence, ScanEvent::Forgotten(source));
        }
    }
    let (mut recent, mut recent_bytes) = (Vec::new(), 0);
    for Item { stream, run_key, file, sequence, kind } in index.items {
        let Some(run) = runs.get(&run_key).filter(|_| sequence <= scan.until) else { continue };
        let origin = Arc::new(Origin { stream, run: run.clone(), file });
        match kind {
            ItemKind::End => drop(scan.events.insert(sequence, ScanEvent::End(origin))),
            ItemKind::LateTask(late_task) => {
                drop(scan.events.insert(sequence, ScanEvent::LateTask(origin, late_task)))
            }
            ItemKind::Expired { first_sequence, until, reason } => {
                let gap = Entry { sequence, ..Entry::gap(0, reason, Some(until)) };
                scan.add(&origin, loss(gap, first_sequence, cursor));
            }
            ItemKind::Sealed(segment) => {
                let lost = |reason| vec![loss(segment.as_gap(reason), segment.first_sequence, cursor)];
                for entry in service.archive().load(&segment).await?.unwrap_or_else(lost) {
                    if (cursor.done() + 1..=scan.until).contains(&entry.sequence) {
                        // A part would keep its whole segment in memory.
                        scan.add(&origin, Entry { bytes: Bytes::copy_from_slice(&entry.bytes), ..entry });
                    }
                }
            }
            ItemKind::Recent { .. } if recent_bytes >= PAGE_BYTES => scan.until = sequence - 1,
            ItemKind::Recent { bytes } => {
                recent_bytes += bytes;
                recent.push((sequence, origin));
            }
        }
    }
    match service.store.recent_output(recent.iter().map(|(sequence, _)| *sequence).collect()).await? {
        Some(entries) => recent.iter().zip(entries).for_each(|((_, origin), entry)| scan.add(origin, entry)),
        None => scan.until = cursor.done(),
    }
    scan.events.retain(|sequence, _| *sequence <= scan.until);
    Ok(scan)
}

/// The same from chunks that are all there is to select up to `until`.
pub(super) fn filter_cached(
    service: &OutputQueries,
    selection: &Selection,
    files: &[String],
    cursor: Cursor,
    until: i64,
    chunks: &[Arc<Chunk>],
) -> Scan {
    let mut scan = Scan { events: BTreeMap::new(), until, last_loss: None, bytes: 0, large: None };
    for Chunk { origin, entry } in chunks.iter().map(Arc::as_ref) {
        if entry.sequence > cursor.done()
            && files.contains(&origin.file)
            && is_shown(service, selection, &origin.run)
        {
            scan.add(origin, entry.clone());
        }
    }
    scan
}

/// Those of the runs whose output the selection picks.
pub(super) async fn shown_runs(
    service: &OutputQueries,
    selection: &Selection,
    keys: HashSet<u64>,
) -> Result<HashMap<u64, Arc<Run>>> {
    let mut runs = service.output.feed.runs(&service.store, keys).await?;
    for run in runs.values_mut() {
        if let Some(with_older) = older_tasks::add_selected(&service.store, selection, run).await? {
            *run = Arc::new(with_older);
        }
    }
    runs.retain(|_, run| is_shown(service, selection, run));
    Ok(runs)
}

fn is_shown(service: &OutputQueries, selection: &Selection, run: &Run) -> bool {
    selection.matches(run) && service.config.output.policy(&run.record) != OutputPolicy::Off
}

/// A gap for chunks that are lost, of which the first had `first_sequence`. If the cursor is past
/// that one, nothing says how many of them the subscriber has had, so the gap has no length.
fn loss(gap: Entry, first_sequence: i64, cursor: Cursor) -> Entry {
    if first_sequence > cursor.sequence {
        return gap;
    }
    let offset = gap.end() - 1;
    Entry { sequence: gap.sequence, line_start: offset, ..Entry::gap(offset, gap.reason(), None) }
}

impl Scan {
    /// Adds an entry, and drops the latest ones if the page is then too large.
    fn add(&mut self, origin: &Arc<Origin>, entry: Entry) {
        if entry.sequence > self.until {
            return;
        }
        self.bytes += entry.bytes.len() + ENTRY_BYTES;
        self.events.insert(entry.sequence, ScanEvent::Entry(origin.clone(), entry));
        while self.bytes > self.large.as_ref().map_or(MAX_BYTES, |(bytes, _)| *bytes)
            && self.events.len() > 1
            && let Some((sequence, dropped)) = self.events.pop_last()
        {
            if let ScanEvent::Entry(_, entry) = dropped {
                self.bytes -= entry.bytes.len() + ENTRY_BYTES;
            }
            self.until = self.until.min(sequence - 1);
        }
    }
}
