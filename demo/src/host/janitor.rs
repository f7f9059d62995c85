//! A process that clears up after this one, however it ends.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;

/// Each line lists the process groups that are live. The kernel ends the input when the writer dies.
const SCRIPT: &str = r#"
trap '' HUP INT TERM
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done
rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }
"#;

pub(crate) struct Janitor(Mutex<(Child, Vec<u32>)>);

impl Janitor {
    /// The janitor removes `root` in the end.
    pub(crate) fn start(root: &Path) -> io::Result<Self> {
        let child = Command::new("/bin/sh")
            .args(["-c", SCRIPT, "sidelight-janitor"])
            .arg(root)
            .env_remove("groups")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self(Mutex::new((child, Vec::new()))))
    }

    pub(crate) fn watch(&self, group: u32) -> io::Result<()> {
        self.change(|groups| groups.push(group))
    }

    /// This must come before the group's leader is reaped, while its id cannot be another's.
    pub(crate) fn forget(&self, group: u32) {
        // A janitor that is gone has nothing to forget.
        let _ = self.change(|groups| groups.retain(|watched| *watched != group));
    }

    fn change(&self, edit: impl FnOnce(&mut Vec<u32>)) -> io::Result<()> {
        let (child, groups) = &mut *self.0.lock();
        edit(groups);
        let line = groups.iter().map(|group| format!("{group} ")).collect::<String>() + "\n";
        child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(line.as_bytes())
    }

    /// Lets the janitor do its work, and waits for it.
    pub(crate) fn finish(&self) {
        let _ = self.0.lock().0.wait();
    }
}
