//! Reads the small files of `/proc` and of cgroups.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::limits::{Limit, LimitLog};

/// A buffer of this size holds any of the counter files in one read.
pub(super) const BUFFER_BYTES: usize = 8 << 10;

/// The most that is read of one file, which allows for a long list of pids or mounts.
pub(super) const MAX_FILE_BYTES: usize = 16 << 20;

const LONG_FILE: Limit = Limit {
    problem: "a file of /proc or of a cgroup was too long to read, so its figures are unknown",
    remedy: "look for a task that leaks processes or mounts",
};

/// One buffer serves every read.
#[derive(Default)]
pub(crate) struct Reader {
    pub(super) buffer: Vec<u8>,
    /// Each process's children, where the kernel does not list them. One scan of `/proc` serves all runs.
    pub(super) children: Option<HashMap<i32, Vec<i32>>>,
    pub(crate) limits: LimitLog,
}

impl Reader {
    /// Makes the next process tree start from a new scan.
    pub(crate) fn forget_processes(&mut self) {
        self.children = None;
    }

    pub(super) fn bytes(&mut self, path: &Path) -> io::Result<&[u8]> {
        self.read(File::open(path)?)
    }

    pub(super) fn read(&mut self, file: File) -> io::Result<&[u8]> {
        self.buffer.clear();
        self.buffer.reserve(BUFFER_BYTES);
        if file.take(MAX_FILE_BYTES as u64).read_to_end(&mut self.buffer)? == MAX_FILE_BYTES {
            self.limits.record(LONG_FILE, format!("the limit is {} MiB", MAX_FILE_BYTES >> 20));
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(&self.buffer)
    }

    pub(super) fn text(&mut self, directory: &Path, name: &str) -> Option<&str> {
        str::from_utf8(self.bytes(&directory.join(name)).ok()?).ok()
    }
}
