//! Opens what lies in a sandbox, whose task may have put anything there.
//!
//! A path is walked one name at a time with `O_PATH`, which runs no driver and cannot block. Only
//! what was checked through that descriptor is then opened for reading, so nothing can be swapped
//! in between.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sidelight_mesos::layout::{self, CONTAINERS, Sandbox};
use sidelight_proto::ingest::v1::RunRecord;

use crate::kernel::has_mount_point;

/// The names in `slaves/AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs/CONTAINER`. No task can
/// change those directories.
const TOP_LEVEL_DEPTH: usize = 8;

/// Directories that are looked into to find a sandbox nested more than one deep.
pub(super) const MAX_NESTED_SEARCH: usize = 4096;

const MAX_PATH_BYTES: usize = 4096;
const OTHERS_READ: u32 = 0o004;
const OTHERS_SEARCH: u32 = 0o001;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Why something in a sandbox cannot be read.
#[derive(Debug, thiserror::Error)]
pub(super) enum OpenError {
    #[error("it does not exist")]
    Missing,
    #[error("{0}")]
    Unsafe(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(super) type OpenResult<T> = Result<T, OpenError>;

impl From<Errno> for OpenError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NOENT | Errno::NAMETOOLONG => Self::Missing,
            Errno::XDEV => Self::Unsafe("it is on another mount"),
            Errno::NOTDIR | Errno::LOOP => Self::Unsafe("its sandbox is no directory"),
            other => Self::Io(other.into()),
        }
    }
}

/// An open directory of a sandbox.
pub(super) struct Directory {
    handle: File,
    /// The owner of the sandbox, as whom the task runs.
    pub(super) user: u32,
}

/// A name in a directory, pinned but not open for reading.
pub(super) struct Entry {
    handle: File,
    pub(super) metadata: Metadata,
}

impl Directory {
    /// Opens a sandbox, given relative to the work directory.
    pub(super) fn sandbox(work_dir: &Path, sandbox: &Path) -> OpenResult<Self> {
        let mut names = plain_names(sandbox)?.into_iter();
        let top_level: PathBuf = names.by_ref().take(TOP_LEVEL_DEPTH).collect();
        let work_dir = rustix::fs::open(work_dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let (flags, mode) = (HANDLE | OFlags::DIRECTORY, Mode::empty());
        let handle = match rustix::fs::openat2(&work_dir, &top_level, flags, mode, ResolveFlags::NO_SYMLINKS)
        {
            Err(Errno::NOSYS | Errno::PERM) => top_level
                .iter()
                .try_fold(work_dir, |parent, name| rustix::fs::openat(parent, name, flags, mode)),
            other => other,
        };
        let handle = File::from(handle?);
        let top = Self { user: handle.metadata()?.uid(), handle };
        // A nested sandbox can belong to another user than its parent does.
        names.try_fold(top, |parent, name| {
            let entry = parent.entry(name)?.into_directory()?;
            Ok(Self { user: entry.metadata.uid(), handle: entry.handle })
        })
    }

    /// Goes down to a directory that the task could reach too.
    pub(super) fn descend(self, path: &Path) -> OpenResult<Self> {
        plain_names(path)?.into_iter().try_fold(self, |parent, name| parent.child(name))
    }

    pub(super) fn child(&self, name: &OsStr) -> OpenResult<Self> {
        let entry = self.entry(name)?.into_directory()?;
        self.check_access(&entry.metadata, OTHERS_SEARCH)?;
        Ok(Self { handle: entry.handle, user: self.user })
    }

    /// Looks at one name without following it or crossing into a mount.
    pub(super) fn entry(&self, name: &OsStr) -> OpenResult<Entry> {
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
        let handle = match rustix::fs::openat2(&self.handle, name, HANDLE, Mode::empty(), confined) {
            // Linux before 5.6, or a seccomp filter from that time.
            Err(Errno::NOSYS | Errno::PERM) => self.pin_without_openat2(name)?,
            other => other?.into(),
        };
        Ok(Entry { metadata: handle.metadata()?, handle })
    }

    pub(super) fn pin_without_openat2(&self, name: &OsStr) -> OpenResult<File> {
        let handle = rustix::fs::openat(&self.handle, name, HANDLE, Mode::empty())?.into();
        // A bind mount has its parent's device number, and `stat` on a FUSE mount can hang.
        let is_mount = match mount_id(&handle)? {
            Some(id) => Some(id) != mount_id(&self.handle)?,
            None => is_listed_as_mount(&handle)?,
        };
        if is_mount {
            return Err(Errno::XDEV.into());
        }
        Ok(handle)
    }

    /// Looks at a file that is safe to read.
    pub(super) fn file(&self, name: &str) -> OpenResult<Entry> {
        let entry = self.entry(name.as_ref())?;
        if entry.metadata.is_symlink() {
            return Err(OpenError::Unsafe("it is a symbolic link"));
        }
        if !entry.metadata.is_file() {
            return Err(OpenError::Unsafe("it is not a regular file"));
        }
        if entry.metadata.nlink() > 1 {
            return Err(OpenError::Unsafe("it has other hard links"));
        }
        // A hard link whose other name has since been removed is caught here.
        self.check_access(&entry.metadata, OTHERS_READ)?;
        Ok(entry)
    }

    pub(super) fn names(&self) -> Result<impl Iterator<Item = io::Result<fs::DirEntry>> + use<>, OpenError> {
        self.check_access(&self.metadata()?, OTHERS_READ)?;
        Ok(fs::read_dir(self.pinned_path())?)
    }

    pub(super) fn metadata(&self) -> io::Result<Metadata> {
        self.handle.metadata()
    }

    /// A path that leads to this very directory while it is open.
    pub(super) fn pinned_path(&self) -> PathBuf {
        descriptor_path(&self.handle)
    }

    fn check_access(&self, metadata: &Metadata, for_others: u32) -> OpenResult<()> {
        if self.user == 0 || metadata.uid() == self.user || metadata.mode() & for_others != 0 {
            return Ok(());
        }
        Err(OpenError::Unsafe("it is private to another user than the task's"))
    }
}

impl Entry {
    /// Opens an entry that came from [`Directory::file`].
    pub(super) fn open(&self) -> OpenResult<File> {
        // Without NONBLOCK, a lease that the task holds would stall the call.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::open(descriptor_path(&self.handle), flags, Mode::empty());
        Ok(file.map_err(io::Error::from)?.into())
    }

    fn into_directory(self) -> OpenResult<Self> {
        match self.metadata.file_type() {
            kind if kind.is_dir() => Ok(self),
            kind if kind.is_symlink() => Err(OpenError::Unsafe("a symbolic link is on its path")),
            _ => Err(OpenError::Unsafe("its path leads through something that is no directory")),
        }
    }
}

/// Where a file of a run is.
#[derive(Clone, Debug, Default)]
pub(super) struct SandboxFile {
    work_dir: PathBuf,
    sandbox: PathBuf,
    parent: PathBuf,
    pub(super) name: String,
}

impl SandboxFile {
    pub(super) fn new(work_dir: &Path, sandbox: &Path, file: &str) -> Self {
        let (parent, name) = file.rfind('/').map_or(("", file), |slash| file.split_at(slash + 1));
        Self { work_dir: work_dir.into(), sandbox: sandbox.into(), parent: parent.into(), name: name.into() }
    }

    /// Opens the directory that holds the file.
    pub(super) fn directory(&self) -> OpenResult<Directory> {
        if plain_names(self.name.as_ref())?.is_empty() {
            return Err(OpenError::Unsafe("it is not a regular file"));
        }
        Directory::sandbox(&self.work_dir, &self.sandbox)?.descend(&self.parent)
    }
}

/// For each entry of a sandbox's `tasks/`, the nested container that it links to. The default executor
/// makes these links, but its tasks can write there too.
pub(super) fn task_containers(
    work_dir: &Path,
    sandbox: &Path,
) -> OpenResult<impl Iterator<Item = Option<String>> + use<>> {
    let sandbox = Directory::sandbox(work_dir, sandbox)?;
    let (tasks, containers) =
        (sandbox.child("tasks".as_ref())?, sandbox.entry(CONTAINERS.as_ref())?.into_directory()?);
    let containers = Directory { handle: containers.handle, user: sandbox.user };
    Ok(tasks.names()?.map(move |link| {
        let target = fs::read_link(tasks.pinned_path().join(link.ok()?.file_name())).ok()?;
        let id = target.file_name()?.to_str()?;
        containers.entry(id.as_ref()).ok()?.metadata.is_dir().then(|| id.to_owned())
    }))
}

/// The sandbox of a run that is known only by its ids, relative to the work directory.
pub(super) fn locate(work_dir: &Path, run: &RunRecord) -> OpenResult<PathBuf> {
    find_sandbox(work_dir, run).map(|(sandbox, _)| sandbox)
}

/// Unlike [`locate`], this fails if the search was cut short, so that the sandbox is not taken to be gone.
pub(super) fn locate_for_certain(work_dir: &Path, run: &RunRecord) -> OpenResult<PathBuf> {
    match find_sandbox(work_dir, run)? {
        (sandbox, true) => Ok(sandbox),
        (_, false) => Err(OpenError::Unsafe("the executor has too many nested sandboxes to search")),
    }
}

/// A sandbox, and whether it can be nowhere else.
fn find_sandbox(work_dir: &Path, run: &RunRecord) -> OpenResult<(PathBuf, bool)> {
    let nested = !run.parent_container_id.is_empty();
    let top = if nested { &run.parent_container_id } else { &run.container_id };
    let top = Sandbox::new(&run.agent_id, &run.framework_id, &run.executor_id, top)
        .filter(|_| layout::is_file_name(&run.container_id))
        .ok_or(OpenError::Unsafe("the run's ids do not name a sandbox"))?
        .path;
    if !nested {
        return Ok((top, true));
    }
    // The ids skip the levels between.
    let direct = top.join(CONTAINERS).join(&run.container_id);
    let mut parents = vec![top];
    for next in 0..MAX_NESTED_SEARCH {
        let Some(children) = parents.get(next).map(|parent| parent.join(CONTAINERS)) else { break };
        let Ok(directory) = Directory::sandbox(work_dir, &children) else { continue };
        if directory.entry(run.container_id.as_ref()).is_ok() {
            return Ok((children.join(&run.container_id), true));
        }
        let room = MAX_NESTED_SEARCH.saturating_sub(parents.len());
        parents.extend(directory.names()?.take(room).flatten().map(|child| children.join(child.file_name())));
    }
    Ok((direct, parents.len() < MAX_NESTED_SEARCH))
}

fn plain_names(path: &Path) -> OpenResult<Vec<&OsStr>> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.len() > MAX_PATH_BYTES || bytes.contains(&0) {
        return Err(OpenError::Unsafe("its path is too long or holds a NUL"));
    }
    let names = path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) => Ok(name),
        _ => Err(OpenError::Unsafe("its path is absolute or holds `..`")),
    });
    names.collect()
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Returns `None` before Linux 3.15.
fn mount_id(file: &File) -> io::Result<Option<String>> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
    Ok(info.lines().find_map(|line| line.strip_prefix("mnt_id:")).map(str::to_owned))
}

/// Whether the mount table has the file's path as a mount point.
pub(super) fn is_listed_as_mount(file: &File) -> io::Result<bool> {
    let table = fs::read("/proc/self/mountinfo")?;
    // The path is read last, so that a mount which is detached in between shows as the root, which is listed.
    Ok(has_mount_point(&table, &fs::read_link(descriptor_path(file))?))
}
