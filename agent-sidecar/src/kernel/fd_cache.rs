//! Keeps a cgroup's files open from one round to the next. Opening one costs more than reading it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::reader::{BUFFER_BYTES, Reader};

/// The files that a round reads of one cgroup, at most.
pub(crate) const FILES_PER_CGROUP: usize = 6;

/// `CGROUP_SUPER_MAGIC` and `CGROUP2_SUPER_MAGIC`.
const CGROUP_FILE_SYSTEMS: [u32; 2] = [0x0027_e0eb, 0x6367_7270];

/// The open files of one cgroup. The default keeps none.
#[derive(Default)]
pub(crate) struct FdCache {
    /// Chooses the files to keep. It is `None` while there are no descriptors to spare.
    may_keep: Option<fn(&File) -> bool>,
    files: Vec<(&'static str, File)>,
}

impl FdCache {
    /// Files stay open only while there are descriptors to spare.
    pub(crate) fn allow(&mut self, is_allowed: bool) {
        self.may_keep = is_allowed.then_some(is_in_a_cgroup);
        if !is_allowed {
            self.files.clear();
        }
    }

    pub(super) fn text<'a>(
        &mut self,
        reader: &'a mut Reader,
        directory: &Path,
        name: &'static str,
    ) -> Option<&'a str> {
        let Some(may_keep) = self.may_keep else { return reader.text(directory, name) };
        let file = match self.files.iter().position(|(cached, _)| *cached == name) {
            Some(index) => Some(self.files.swap_remove(index).1),
            None => Some(File::open(directory.join(name)).ok()?).filter(may_keep),
        };
        reader.buffer.resize(reader.buffer.len().max(BUFFER_BYTES), 0);
        // The kernel writes the text anew for a read at 0, and gives all of it that fits. Once the
        // cgroup has been removed the read fails, and its path may be another's.
        match file.and_then(|file| Some((file.read_at(&mut reader.buffer, 0).ok()?, file))) {
            Some((length, file)) if length < reader.buffer.len() => {
                self.files.push((name, file));
                str::from_utf8(&reader.buffer[..length]).ok()
            }
            _ => reader.text(directory, name),
        }
    }
}

/// Any other file could be replaced by a rename, which its descriptor would not show.
fn is_in_a_cgroup(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| CGROUP_FILE_SYSTEMS.contains(&(system.f_type as u32)))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::kernel::testing::write_files;

    fn allowed() -> (FdCache, Reader) {
        (FdCache { may_keep: Some(|_| true), files: Vec::new() }, Reader::default())
    }

    #[test]
    fn a_kept_file_is_read_afresh_and_whole_until_descriptors_run_short() {
        let (dir, (mut cache, mut reader)) = (tempfile::tempdir().unwrap(), allowed());
        for text in ["1000", "7", &"9".repeat(3 * BUFFER_BYTES), "8"] {
            fs::write(dir.path().join("usage"), text).unwrap();
            assert_eq!(cache.text(&mut reader, dir.path(), "usage"), Some(text));
        }
        fs::remove_file(dir.path().join("usage")).unwrap();
        assert_eq!(cache.text(&mut reader, dir.path(), "usage"), Some("8"));
        cache.allow(false);
        assert_eq!((cache.text(&mut reader, dir.path(), "usage"), cache.files.len()), (None, 0));
    }

    /// A process's files behave like a cgroup's, and it takes no privilege to remove them.
    #[test]
    fn a_file_whose_owner_has_gone_reads_as_unknown_and_is_closed() {
        let (mut cache, mut reader) = allowed();
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let directory = Path::new("/proc").join(child.id().to_string());
        assert!(cache.text(&mut reader, &directory, "stat").is_some());
        child.wait().unwrap();
        assert_eq!((cache.text(&mut reader, &directory, "stat"), cache.files.len()), (None, 0));
    }

    #[test]
    fn a_file_outside_the_cgroup_file_systems_is_not_kept() {
        let (dir, (mut cache, mut reader)) = (tempfile::tempdir().unwrap(), allowed());
        cache.allow(true);
        for text in ["1", "2"] {
            write_files(dir.path(), &[("usage", text)]);
            assert_eq!(cache.text(&mut reader, dir.path(), "usage"), Some(text));
        }
    }
}
