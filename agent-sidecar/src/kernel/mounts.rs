//! Reads mount tables, above all to tell which run a container is.
//!
//! Mesos mounts the sandbox, whose path ends in the run's id, into every Docker container. A process
//! cannot overwrite its mounts as it can its environment, and anyone may read them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The length of the id that Docker and Podman give a container, in hexadecimal digits.
const ENGINE_ID_LENGTH: usize = 64;

/// What a container's mounts show.
#[derive(Debug, PartialEq)]
pub(super) enum Owner {
    Run {
        container_id: String,
        /// The path is within its own file system, so it can lack the start of its path on the host.
        sandbox: PathBuf,
        /// It has joined another container's network, whose `/etc/hostname` it is given.
        borrows_network: bool,
    },
    /// It is not Mesos's, or it only holds the executor of a task's container.
    Other,
    /// The runtime has yet to enter the container's root, or the process has left it with `chroot`.
    Unknown,
}

/// The engine's id in the name of a cgroup or a directory, such as `docker-ID.scope`.
pub(super) fn engine_id(name: &OsStr) -> Option<&[u8]> {
    name.as_bytes().split(|byte| !byte.is_ascii_hexdigit()).find(|digits| digits.len() == ENGINE_ID_LENGTH)
}

/// `own_id` is the engine's id of the container, and `sandbox_mount` the agent's `--sandbox_directory`.
pub(super) fn identify(mountinfo: &[u8], own_id: &[u8], sandbox_mount: &Path) -> Owner {
    let mounts: Vec<_> = mountinfo.split(|byte| *byte == b'\n').filter_map(source_and_target).collect();
    // A later mount covers an earlier one in the same place.
    let source_at = |mount_point: &Path| {
        mounts.iter().rfind(|(_, target)| target == mount_point).map(|(source, _)| source)
    };
    let hostname_owner =
        source_at(Path::new("/etc/hostname")).and_then(|source| source.iter().rev().find_map(engine_id));
    // A link in the image, such as from `/mnt` to `/var/mnt`, moves the mount point. Before the runtime has
    // entered the container's root, though, any container's mount can end so.
    let moved = || {
        let ending = sandbox_mount.strip_prefix("/").ok().filter(|_| hostname_owner == Some(own_id))?;
        mounts.iter().rfind(|(_, target)| target.ends_with(ending)).map(|(source, _)| source)
    };
    let is_sandbox = |source: &&PathBuf| source.parent().is_some_and(|runs| runs.ends_with("runs"));
    let sandbox = source_at(sandbox_mount).or_else(moved).filter(is_sandbox);
    let Some((sandbox, container_id)) = sandbox.and_then(|sandbox| Some((sandbox, sandbox.file_name()?)))
    else {
        return if hostname_owner == Some(own_id) { Owner::Other } else { Owner::Unknown };
    };
    // Under `--docker_mesos_image` the executor's container has the sandbox at its path on the host too.
    if mounts.iter().any(|(source, target)| source == sandbox && target.ends_with(container_id)) {
        return Owner::Other;
    }
    Owner::Run {
        container_id: container_id.to_string_lossy().into_owned(),
        sandbox: sandbox.clone(),
        borrows_network: hostname_owner.is_some_and(|owner| owner != own_id),
    }
}

pub(crate) fn has_mount_point(mountinfo: &[u8], path: &Path) -> bool {
    mountinfo.split(|byte| *byte == b'\n').filter_map(source_and_target).any(|(_, target)| target == path)
}

/// Fields 4 and 5 of a line, as proc_pid_mountinfo(5) numbers them.
fn source_and_target(line: &[u8]) -> Option<(PathBuf, PathBuf)> {
    let mut paths = line.split(|byte| *byte == b' ').skip(3).map(unescape);
    paths.next().zip(paths.next())
}

/// The kernel writes a space, a tab, a newline and a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsStr::from_bytes(&bytes).into()
}
