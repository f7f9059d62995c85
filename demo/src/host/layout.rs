//! An agent's work directory.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{cgroup, logger, records};
use crate::model::{AgentState, Identity, Kind, RunInfo, TaskState};
use crate::task::Status;

pub(crate) struct RunPaths {
    pub(crate) sandbox: PathBuf,
    pub(super) runtime: PathBuf,
    /// The run's directory under `meta/`, if its framework checkpoints.
    meta: Option<PathBuf>,
}

impl RunPaths {
    pub(crate) fn new(
        agent: &AgentState,
        framework: &Identity,
        executor_id: &str,
        container_id: &str,
    ) -> Self {
        let run = format!(
            "slaves/{}/frameworks/{}/executors/{executor_id}/runs/{container_id}",
            agent.id, framework.id
        );
        Self {
            sandbox: agent.work_dir.join(&run),
            runtime: agent.runtime_dir.join("containers").join(container_id),
            meta: framework.info.checkpoint.then(|| agent.work_dir.join("meta").join(&run)),
        }
    }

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
        write_whole(&meta.join("pids/forked.pid"), pid.to_string())?;
        match kind {
            Kind::Default => fs::write(meta.join("http.marker"), ""),
            _ => write_whole(&meta.join("pids/libprocess.pid"), "executor(1)@127.0.0.1:0"),
        }
    }

    pub(super) fn checkpoint_task(&self, task: &TaskState) -> io::Result<()> {
        let Some(meta) = &self.meta else { return Ok(()) };
        write_whole(&meta.join("tasks").join(&task.task.id).join("task.info"), records::task(task))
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
    pub(crate) fn collect(&self) {
        for run in [Some(&self.sandbox), self.meta.as_ref()].into_iter().flatten() {
            let _ = fs::remove_dir_all(run);
            for list in [above(run, 1), above(run, 3)] {
                let mut entries = fs::read_dir(list).into_iter().flatten().flatten();
                if !entries.any(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
                    let _ = fs::remove_dir_all(above(list, 1));
                }
            }
        }
    }
}

pub(crate) fn register_agent(agent: &AgentState) -> io::Result<()> {
    fs::create_dir_all(&agent.runtime_dir)?;
    agent.config.cgroups_hierarchy.as_deref().map(cgroup::create_root).transpose()?;
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    write_whole(&agent.work_dir.join("meta/boot_id"), boot_id.trim())?;
    let meta = agent.work_dir.join("meta/slaves").join(&agent.id);
    fs::create_dir_all(&meta)?;
    mark_latest(&meta)?;
    write_whole(&meta.join("slave.info"), records::agent(agent))
}

pub(super) fn create_run(run: &RunInfo) -> io::Result<()> {
    run.paths.create_sandbox()?;
    mark_latest(&run.paths.sandbox)?;
    let Some(meta) = &run.paths.meta else { return Ok(()) };
    let (executor, framework) = (above(meta, 2), above(meta, 4));
    write_whole(&framework.join("framework.info"), records::framework(&run.framework))?;
    write_whole(&framework.join("framework.pid"), "@0.0.0.0:0")?;
    write_whole(&executor.join("executor.info"), records::executor(run))?;
    let generated = if run.executor.kind == Kind::Command { "1" } else { "0" };
    write_whole(&executor.join("executor_generated_for_command_task"), generated)?;
    fs::create_dir_all(meta)?;
    mark_latest(meta)
}

/// Writes under a six-character temporary name, and renames.
pub(super) fn write_whole(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    fs::create_dir_all(above(path, 1))?;
    let mut file = tempfile::Builder::new().prefix("").tempfile_in(above(path, 1))?;
    file.write_all(content.as_ref())?;
    file.persist(path)?;
    Ok(())
}

fn mark_latest(directory: &Path) -> io::Result<()> {
    replace_link(directory, &directory.with_file_name("latest"))
}

/// Unlinks and then links, so the name is missing for a moment.
pub(super) fn replace_link(target: &Path, link: &Path) -> io::Result<()> {
    fs::create_dir_all(above(link, 1))?;
    let _ = fs::remove_file(link);
    symlink(target, link)
}

fn above(path: &Path, levels: usize) -> &Path {
    path.ancestors().nth(levels).expect("paths are built with these levels")
}
