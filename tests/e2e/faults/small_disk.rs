//! A real file system that can be filled.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use sidelight_tests::until;

use crate::faults::disk::works;

/// A tmpfs in a namespace that outlasts a daemon's restarts. It ends when its holder's stdin closes.
pub(crate) struct SmallDisk {
    holder: Child,
    mib: u64,
    /// Where this process sees it.
    pub(crate) path: PathBuf,
}

impl SmallDisk {
    pub(crate) async fn mount(at: &Path, mib: u64) -> Self {
        let mount =
            r#"mkdir -p "$0" && mount -t tmpfs -o "size=$1m" none "$0" && touch "$0/mounted" && exec cat"#;
        let (dir, size) = (at.to_str().unwrap(), mib.to_string());
        let words = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, dir, &size];
        assert!(works(&words), "a tmpfs cannot be mounted in a user namespace");
        let holder = Command::new(words[0]).args(&words[1..]).stdin(Stdio::piped()).spawn().unwrap();
        let disk = Self { path: format!("/proc/{}/root{dir}", holder.id()).into(), holder, mib };
        until(async || fs::remove_file(disk.path.join("mounted")), Result::is_ok).await.unwrap();
        disk
    }

    /// The start of a command that sees it.
    pub(crate) fn entrance(&self) -> String {
        format!("nsenter --target {} --user --mount --preserve-credentials", self.holder.id())
    }

    /// Has another file take all that is free.
    pub(crate) fn fill(&self) {
        let mut filler = File::options().create(true).append(true).open(self.path.join("filler")).unwrap();
        let mut too_much = io::repeat(1).take((self.mib + 1) << 20);
        assert_eq!(io::copy(&mut too_much, &mut filler).unwrap_err().kind(), ErrorKind::StorageFull);
    }

    pub(crate) fn free(&self) {
        let _ = fs::remove_file(self.path.join("filler"));
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // This closes its stdin first.
        let _ = self.holder.wait();
    }
}
