//! Where a container's output goes: straight to a file, or through a logger that rotates it.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::config::Rotation;

/// Mesos's logger copies a page at a time.
const PAGE: usize = 4096;

/// What the container writes to in order to reach `path`.
pub(super) fn open(path: &Path, rotation: Option<Rotation>) -> io::Result<File> {
    let Some(rotation) = rotation else { return append_to(path) };
    let size = rotation.max_bytes.saturating_sub(PAGE as u64);
    let options = format!("\"{}\" {{\nrotate {}\nsize {size}\n}}", path.display(), rotation.old_files);
    fs::write(path.with_extension("logrotate.conf"), options)?;
    let (reader, writer) = io::pipe()?;
    let path = path.to_owned();
    std::thread::Builder::new().spawn(move || copy(reader, &path, rotation))?;
    Ok(OwnedFd::from(writer).into())
}

pub(super) fn append_to(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o644).open(path)
}

/// Runs until the last writer has gone, which can be after the container has.
fn copy(mut pipe: PipeReader, path: &Path, rotation: Rotation) -> io::Result<()> {
    let mut page = [0; PAGE];
    let mut file = None;
    let mut written = 0;
    loop {
        let length = pipe.read(&mut page)?;
        if length == 0 {
            return Ok(());
        }
        if written + length as u64 > rotation.max_bytes {
            file = None;
            rotate(path, rotation.old_files);
            written = 0;
        }
        let file = match &mut file {
            Some(file) => file,
            None => file.insert(append_to(path)?),
        };
        file.write_all(&page[..length])?;
        written += length as u64;
    }
}

/// Shifts every file up as logrotate does, then removes the one too many. Missing files are normal.
fn rotate(path: &Path, old_files: u32) {
    let numbered = |number: u32| path.with_extension(number.to_string());
    for number in (1..=old_files).rev() {
        let _ = fs::rename(numbered(number), numbered(number + 1));
    }
    let _ = fs::rename(path, numbered(1));
    let _ = fs::remove_file(numbered(old_files + 1));
}
