//! An agent's work directory.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::SystemTime;

use super::{cgroup, logger, records};
use crate::model::{AgentState, Kind, RunInfo, RunPaths, TaskState};
use crate::task::Status;

impl RunPaths {
    pub(super) fn nested(&self, container_id: &str) -> Self {
        let below = |parent: &Path| parent.join("containers").join(container_id);
        Self { sandbox: below(&self.sandbox), runtime: below(&self.runtime), meta: None }
    }

    pub(super) fn create_sandbox(&self) -> io::Result<()> {
        fs::create_dir_all(&self.sandbox)?;
        fs::set_permissions(&self.sandbox, Permissions::from_mode(0o750))
    }

    pub(super) fn checkpoint_pid(&self, kind: Kind, pid: u32) -> io::Result<()> {
        let Some(meta) = &self.meta else { return Ok(()) };
        write_atomic(&meta.join("pids/forked.pid"), pid.to_string())?;
        match kind {
            Kind::Default => fs::write(meta.join("http.marker"), ""),
            _ => write_atomic(&meta.join("pids/libprocess.pid"), "executor(1)@127.0.0.1:0"),
        }
    }

    pub(super) fn checkpoint_task(&self, task: &TaskState) -> io::Result<()> {
        let Some(meta) = &self.meta else { return Ok(()) };
        write_atomic(&meta.join("tasks").join(&task.task.id).join("task.info"), records::task(task))
    }

    pub(super) fn checkpoint_update(&self, framework_id: &str, status: &Status) -> io::Result<()> {
        let Some(meta) = &self.meta else { return Ok(()) };
        let path = meta.join("tasks").join(&status.task_id).join("task.updates");
        logger::append_to(&path)?.write_all(&records::acknowledged_update(framework_id, status))
    }

    pub(super) fn mark_ended(&self) -> io::Result<()> {
        File::open(&self.sandbox)?.set_modified(SystemTime::now())?;
        self.meta.as_ref().map_or(Ok(()), |meta| fs::write(meta.join("executor.sentinel"), ""))
    }

    /// Deletes the run, then its executor's and framework's directories if it was their last.
    pub(crate) fn remove(&self) {
        for run in [Some(&self.sandbox), self.meta.as_ref()].into_iter().flatten() {
            let _ = fs::remove_dir_all(run);
            for list in [ancestor(run, 1), ancestor(run, 3)] {
                let mut entries = fs::read_dir(list).into_iter().flatten().flatten();
                if !entries.any(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
                    let _ = fs::remove_dir_all(ancestor(list, 1));
                }
            }
        }
    }
}

pub(crate) fn register_agent(agent: &AgentState) -> io::Result<()> {
    fs::create_dir_all(&agent.runtime_dir)?;
    agent.config.cgroups_hierarchy.as_deref().map(cgroup::create_root).transpose()?;
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    write_atomic(&agent.work_dir.join("meta/boot_id"), boot_id.trim())?;
    let meta = agent.work_dir.join("meta/slaves").join(&agent.id);
    fs::create_dir_all(&meta)?;
    mark_latest(&meta)?;
    write_atomic(&meta.join("slave.info"), records::agent(agent))
}

pub(super) fn create_run(run: &RunInfo) -> io::Result<()> {
    run.paths.create_sandbox()?;
    mark_latest(&run.paths.sandbox)?;
    let Some(meta) = &run.paths.meta else { return Ok(()) };
    let (executor, framework) = (ancestor(meta, 2), ancestor(meta, 4));
    write_atomic(&framework.join("framework.info"), records::framework(&run.framework))?;
    write_atomic(&framework.join("framework.pid"), "@0.0.0.0:0")?;
    write_atomic(&executor.join("executor.info"), records::executor(run))?;
    let generated = if run.executor.kind == Kind::Command { "1" } else { "0" };
    write_atomic(&executor.join("executor_generated_for_command_task"), generated)?;
    fs::create_dir_all(meta)?;
    mark_latest(meta)
}

/// Writes under a six-character temporary name, and renames.
pub(super) fn write_atomic(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    fs::create_dir_all(ancestor(path, 1))?;
    let mut file = tempfile::Builder::new().prefix("").tempfile_in(ancestor(path, 1))?;
    file.write_all(content.as_ref())?;
    file.persist(path)?;
    Ok(())
}

fn mark_latest(directory: &Path) -> io::Result<()> {
    replace_link(directory, &directory.with_file_name("latest"))
}

/// Unlinks and then links, so the name is missing for a moment.
pub(super) fn replace_link(target: &Path, link: &Path) -> io::Result<()> {
    fs::create_dir_all(ancestor(link, 1))?;
    let _ = fs::remove_file(link);
    symlink(target, link)
}

fn ancestor(path: &Path, levels: usize) -> &Path {
    path.ancestors().nth(levels).expect("paths are built with these levels")
}
