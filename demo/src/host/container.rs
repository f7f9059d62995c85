//! One container: a launch helper, the process group below it, and its runtime directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use super::cgroup::Cgroup;
use super::layout::write_atomic;
use super::processes::{self, Process, ProcessTable};
use super::{logger, records};
use crate::model::{EndedRun, RunInfo, RunPaths};
use crate::state::Context;

/// Waits to be released, runs `$2` and writes its wait status to the file `$1`. Its own stderr is closed
/// off because shells announce a child's death there.
const LAUNCH_HELPER: &str = r#"
read -r released || exit 1
umask 077; : > "$1"; umask 022
exec 3>&2 2>/dev/null
(exec /bin/sh -c "$2" sh 2>&3 3>&-)
code=$?
printf %s $((code > 128 && code < 160 ? code - 128 : code * 256)) > "$1"
"#;

/// The wait status for a shell's `$?`, by the launch helper's rule.
pub(super) fn wait_status(code: u32) -> u32 {
    if (129..160).contains(&code) { code - 128 } else { code << 8 }
}

/// Dropping it kills its processes and reaps the helper.
pub(super) struct Container {
    pub(super) id: String,
    /// The container's standard input, which it can also write to.
    pub(super) channel: UnixStream,
    pub(super) stderr: File,
    runtime: PathBuf,
    helper: Child,
    /// A nested container has none, and neither has any under posix isolation.
    cgroup: Option<Cgroup>,
    executor_id: String,
    context: Arc<Context>,
}

impl Container {
    /// Takes the Mesos containerizer's steps in its order. The sandbox must exist.
    pub(super) fn launch(
        context: &Arc<Context>,
        run: &RunInfo,
        id: &str,
        paths: &RunPaths,
        config: &[u8],
        script: &str,
    ) -> io::Result<Self> {
        let agent = &context.config.agents[run.agent];
        let environment = environment(run, paths);
        let runtime_file = |name, content: &[u8]| match agent.old {
            true => Ok(()),
            false => write_atomic(&paths.runtime.join(name), content),
        };
        runtime_file("config", config)?;
        let cgroup = agent
            .cgroups_hierarchy
            .as_deref()
            .map(|root| Cgroup::create(root, &run.container_id))
            .transpose()?;
        runtime_file("launch_info", &records::launch_info(&environment, script, &paths.sandbox))?;
        let logs = ["stdout", "stderr"].map(|name| paths.sandbox.join(name));
        let (stdout, stderr) =
            (logger::open(&logs[0], agent.rotation)?, logger::open(&logs[1], agent.rotation)?);
        let (channel, child_end) = UnixStream::pair()?;
        let helper = Command::new("/bin/sh")
            .args(["-c", LAUNCH_HELPER, "mesos-containerizer"])
            .arg(if agent.old { "/dev/null".into() } else { paths.runtime.join("status") })
            .arg(script)
            .env_clear()
            .envs(environment)
            .current_dir(&paths.sandbox)
            .stdin(OwnedFd::from(child_end))
            .stdout(stdout)
            .stderr(stderr.try_clone()?)
            .process_group(0)
            .spawn()?;
        let mut container = Self {
            id: id.to_owned(),
            channel,
            stderr,
            runtime: paths.runtime.clone(),
            helper,
            cgroup: None,
            executor_id: run.executor.id.clone(),
            context: context.clone(),
        };
        context.janitor.watch(container.pid())?;
        cgroup.iter().try_for_each(|cgroup| cgroup.assign(container.pid()))?;
        container.cgroup = cgroup.filter(|_| id == run.container_id);
        paths.checkpoint_pid(run.executor.kind, container.pid())?;
        runtime_file("pid", container.pid().to_string().as_bytes())?;
        // The fetcher truncates both files, even with nothing to fetch.
        for log in logs {
            File::create(log)?;
        }
        container.channel.write_all(b"\n")?;
        Ok(container)
    }

    pub(super) fn pid(&self) -> u32 {
        self.helper.id()
    }

    /// Leaves the helper a zombie.
    pub(super) fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        !matches!(rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.helper)), options), Ok(None))
    }

    /// Ends a nested container, whose runtime directory stays. Returns its wait status.
    pub(super) fn terminate(self) -> io::Result<u32> {
        let runtime = self.runtime.clone();
        drop(self);
        let written = fs::read_to_string(runtime.join("status")).ok().and_then(|text| text.parse().ok());
        let status = written.unwrap_or(Signal::KILL.as_raw() as u32);
        write_atomic(&runtime.join("termination"), records::termination(status))?;
        Ok(status)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let seconds =
            |process: &Process| process.user_seconds + process.system_seconds + process.reaped_seconds;
        let mut cpu_seconds = Process::read(self.pid()).as_ref().map(seconds);
        if !self.has_exited() {
            // Stopped, the helper cannot write a status, and Mesos's writes none when it is killed.
            let _ = rustix::process::kill_process(Pid::from_child(&self.helper), Signal::STOP);
            cpu_seconds = Some(ProcessTable::read().tree(self.pid()).into_iter().map(seconds).sum());
            processes::signal_below(self.pid(), Signal::KILL);
        }
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.helper), Signal::KILL);
        self.context.janitor.forget(self.pid());
        let _ = self.helper.wait();
        if let Some(cpu_seconds) = self.cgroup.as_ref().map_or(cpu_seconds, Cgroup::destroy) {
            self.context.state.lock().record_cpu(EndedRun {
                container_id: self.id.clone(),
                executor_id: self.executor_id.clone(),
                cpu_seconds,
            });
        }
    }
}

fn environment(run: &RunInfo, paths: &RunPaths) -> Vec<(String, String)> {
    let sandbox = paths.sandbox.to_string_lossy();
    let path = std::env::var("PATH").unwrap_or_else(|_| "/usr/bin:/bin".to_owned());
    [
        ("PATH", path.as_str()),
        ("MESOS_DIRECTORY", &sandbox),
        ("MESOS_SANDBOX", &sandbox),
        ("MESOS_EXECUTOR_ID", &run.executor.id),
        ("MESOS_FRAMEWORK_ID", &run.framework.id),
        ("MESOS_SLAVE_ID", &run.agent_id),
    ]
    .map(|(name, value)| (name.to_owned(), value.to_owned()))
    .into()
}
