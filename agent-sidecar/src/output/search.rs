//! Finds the files of a sandbox that match the archive patterns.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use sidelight_mesos::layout::CONTAINERS;

use super::config::OutputConfig;
use super::rotation::rotated_from;
use super::stream::SharedState;
use super::waker::Waker;
use crate::file_events::{ARRIVAL, Watch};
use crate::sandbox::Directory;

/// These limits are for each run, and do not count `stdout` and `stderr`.
pub(super) const MAX_FILES: usize = 64;
pub(super) const MAX_DIRECTORIES: usize = 64;
pub(super) const MAX_ENTRIES: usize = 10_000;

#[derive(Default)]
pub(super) struct SearchResult {
    pub(super) files: BTreeSet<String>,
    /// They wake the search when a name appears.
    pub(super) watches: Vec<Watch>,
    /// A directory could not be watched.
    pub(super) needs_polling: bool,
    /// A limit was reached.
    pub(super) cut_short: bool,
}

pub(super) fn search(
    config: &OutputConfig,
    shared: &mut SharedState,
    work_dir: &Path,
    sandbox: &Path,
    waker: &Arc<Waker>,
) -> SearchResult {
    let mut found = SearchResult::default();
    let (mut prefixes, mut directories, mut entries) = (VecDeque::from([String::new()]), 1, 0);
    while let Some(prefix) = prefixes.pop_front() {
        let opened = Directory::sandbox(work_dir, sandbox).and_then(|top| top.descend(prefix.as_ref()));
        let Ok(directory) = opened else {
            found.needs_polling |= prefix.is_empty();
            continue;
        };
        let waker = waker.clone();
        let watch = shared
            .record_watch(shared.events.watch(&directory.pinned_path(), ARRIVAL, move |_| waker.wake()));
        found.needs_polling |= watch.is_none();
        found.watches.extend(watch);
        for entry in directory.names().into_iter().flatten().flatten() {
            entries += 1;
            if entries > MAX_ENTRIES {
                return SearchResult { cut_short: true, ..found };
            }
            let Ok(name) = entry.file_name().into_string() else { continue };
            let path = format!("{prefix}{name}");
            // Nested sandboxes are runs of their own.
            let is_searched = path != CONTAINERS && config.may_archive_within(&path);
            if is_searched && directory.child(name.as_ref()).is_ok() {
                directories += 1;
                found.cut_short |= directories > MAX_DIRECTORIES;
                prefixes.extend((directories <= MAX_DIRECTORIES).then(|| path + "/"));
            } else if let Some(file) = archived_as(config, &path)
                && directory.entry(name.as_ref()).is_ok_and(|entry| entry.metadata.is_file())
            {
                found.files.insert(file.to_owned());
            }
        }
    }
    found
}

/// A rotated file is part of the stream of the file that it was.
fn archived_as<'a>(config: &OutputConfig, path: &'a str) -> Option<&'a str> {
    rotated_from(path).into_iter().chain([path]).find(|file| config.archives(file))
}
