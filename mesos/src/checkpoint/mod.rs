//! The files that an agent writes about its containers and tasks.
//!
//! Their formats are internal to Mesos, so a file that is missing, empty, torn or strange reads as
//! unknown. Everything here blocks.

mod wire;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use prost::Message;

use crate::agent::{ExecutorKind, Framework};
use crate::json::seconds_to_ms;
use crate::layout::Sandbox;
use crate::resources::Resources;
use crate::task::{ContainerId, Status, Task};

/// A longer record is taken for damage. A task's `data` can make one large.
const MAX_RECORD_BYTES: u32 = 64 << 20;

/// The most that is read of a file that holds one number.
const MAX_NUMBER_BYTES: u64 = 4096;

/// The updates that are kept of one task: its first, and its newest.
const MAX_STATUSES: usize = 100;

/// The most tasks that are read of one run.
pub const MAX_TASKS: usize = 10_000;

/// What a container was launched with, from Mesos 1.5.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// The sandbox, as the agent sees it.
    pub directory: PathBuf,
    /// `None` for a nested or standalone container.
    pub kind: Option<ExecutorKind>,
    pub executor_name: String,
    /// A command executor's task.
    pub task: Option<Task>,
    pub role: String,
    /// The resources of the executor and its first tasks.
    pub resources: Resources,
    pub limits: Resources,
    /// It runs a check or someone's debugging session, not a task.
    pub debug: bool,
}

/// Reads `config` in a container's runtime directory.
pub fn launch(runtime_dir: &Path) -> Option<Launch> {
    let config = read_records::<wire::ContainerConfig>(&runtime_dir.join("config")).last()?;
    let kind = config.executor.as_ref().map(|executor| match executor.kind {
        _ if config.task.is_some() => ExecutorKind::Command,
        wire::DEFAULT_EXECUTOR => ExecutorKind::TaskGroup,
        _ => ExecutorKind::Custom,
    });
    Some(Launch {
        directory: OsString::from_vec(config.directory).into(),
        kind,
        executor_name: config.executor.map(|executor| text(&executor.name)).unwrap_or_default(),
        task: config.task.map(|wire::TaskInfo { name, id, resources, labels, limits }| {
            task(wire::Task { name, id, executor_id: None, resources, labels, limits })
        }),
        role: role(&config.resources),
        resources: resources(&config.resources),
        limits: limits(&config.limits),
        debug: config.class == wire::DEBUG_CLASS,
    })
}

/// The launch helper's pid and when it was written. The pid may have been reused since.
pub fn helper_pid(runtime_dir: &Path) -> Option<(i32, SystemTime)> {
    let path = runtime_dir.join("pid");
    let pid = read_number(&path).filter(|pid| *pid > 1)?;
    Some((pid, fs::metadata(path).ok()?.modified().ok()?))
}

/// How a container ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// 128 plus the signal if one ended it.
    pub code: Option<i32>,
    pub at: SystemTime,
}

/// Reads `status` or `termination` in a runtime directory. `None` while the container runs, and
/// for a top-level container whose helper was killed.
pub fn exit(runtime_dir: &Path) -> Option<Exit> {
    let mut path = runtime_dir.join("status");
    let mut status = read_number(&path);
    if status.is_none() {
        path.set_file_name("termination");
        status = read_records::<wire::ContainerTermination>(&path).last()?.status;
    }
    let at = fs::metadata(path).and_then(|file| file.modified()).unwrap_or_else(|_| SystemTime::now());
    Some(Exit { code: status.map(exit_code), at })
}

/// The exit code in a raw wait status, or 128 plus the signal.
pub fn exit_code(wait_status: i32) -> i32 {
    match wait_status & 0x7f {
        0 => (wait_status >> 8) & 0xff,
        signal => 128 + signal,
    }
}

/// The host name that the agent with this id registered under.
pub fn agent_hostname(work_dir: &Path, agent_id: &str) -> Option<String> {
    let path = work_dir.join("meta/slaves").join(agent_id).join("slave.info");
    Some(text(&read_records::<wire::SlaveInfo>(&path).last()?.hostname)).filter(|name| !name.is_empty())
}

/// A checkpointing framework's id, name and principal.
pub fn framework(work_dir: &Path, sandbox: &Sandbox) -> Option<Framework> {
    let path = work_dir.join(sandbox.checkpoints().ancestors().nth(4)?).join("framework.info");
    let info = read_records::<wire::FrameworkInfo>(&path).last()?;
    Some(Framework {
        id: sandbox.framework_id.clone(),
        name: text(&info.name),
        principal: text(&info.principal),
        checkpoints: true,
        ..Framework::default()
    })
}

/// A run's tasks with their updates, if its framework checkpoints.
pub fn tasks(work_dir: &Path, sandbox: &Sandbox) -> Vec<Task> {
    let entries =
        fs::read_dir(work_dir.join(sandbox.checkpoints()).join("tasks")).into_iter().flatten().flatten();
    let read = |directory: PathBuf| {
        let updates = read_records::<wire::StatusUpdateRecord>(&directory.join("task.updates"));
        let mut statuses: Vec<Status> = Vec::new();
        for update in updates.filter_map(|record| record.update?.status) {
            if statuses.len() == MAX_STATUSES {
                statuses.remove(1);
            }
            statuses.push(status(update));
        }
        let state = statuses.last().map(|status| status.state.clone()).unwrap_or_default();
        Some(Task {
            state,
            statuses,
            ..task(read_records::<wire::Task>(&directory.join("task.info")).last()?)
        })
    };
    entries.filter_map(|entry| read(entry.path())).take(MAX_TASKS).collect()
}

fn read_number(path: &Path) -> Option<i32> {
    let mut text = String::new();
    File::open(path).ok()?.take(MAX_NUMBER_BYTES).read_to_string(&mut text).ok()?;
    text.trim().parse().ok()
}

/// Each record is a length in host byte order, then the message. A torn last one is left out.
fn read_records<M: Message + Default>(path: &Path) -> impl Iterator<Item = M> + use<M> {
    let mut file = File::open(path).ok().map(BufReader::new);
    let next = move || {
        let (file, mut length, mut record) = (file.as_mut()?, [0; 4], Vec::new());
        file.read_exact(&mut length).ok()?;
        let length = Some(u32::from_ne_bytes(length)).filter(|length| *length <= MAX_RECORD_BYTES)?;
        file.by_ref().take(length.into()).read_to_end(&mut record).ok()?;
        (record.len() == length as usize).then_some(record)
    };
    std::iter::from_fn(next).filter_map(|record: Vec<u8>| M::decode(&record[..]).ok())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn id(id: Option<&wire::Id>) -> String {
    id.map(|id| text(&id.value)).unwrap_or_default()
}

fn role(resources: &[wire::Resource]) -> String {
    id(resources.iter().find_map(|resource| resource.allocation_role.as_ref()))
}

fn resources(list: &[wire::Resource]) -> Resources {
    sum_resources(list.iter().map(|resource| (&resource.name, &resource.scalar)))
}

fn limits(list: &[wire::Limit]) -> Resources {
    sum_resources(list.iter().map(|limit| (&limit.name, &limit.scalar)))
}

fn sum_resources<'a>(named: impl Iterator<Item = (&'a Vec<u8>, &'a Option<wire::Scalar>)>) -> Resources {
    let mut total = Resources::default();
    for (name, scalar) in named {
        total.add_named(&text(name), scalar.as_ref().map(|scalar| scalar.value));
    }
    total
}

fn task(task: wire::Task) -> Task {
    let labels = task.labels.iter().flat_map(|labels| &labels.labels);
    Task {
        id: id(task.id.as_ref()),
        name: text(&task.name),
        executor_id: id(task.executor_id.as_ref()),
        role: role(&task.resources),
        resources: resources(&task.resources),
        limits: limits(&task.limits),
        labels: labels.map(|label| (text(&label.key), text(&label.value))).collect(),
        ..Task::default()
    }
}

fn status(status: wire::TaskStatus) -> Status {
    let container = status.container.and_then(|container| container.id).map(|container| {
        let parents = std::iter::successors(container.parent.as_deref(), |level| level.parent.as_deref());
        let mut ancestors: Vec<_> = parents.map(|parent| text(&parent.value)).collect();
        ancestors.reverse();
        ContainerId { value: text(&container.value), ancestors }
    });
    let reason = wire::REASONS.iter().find(|(number, _)| Some(*number) == status.reason);
    Status {
        state: wire::STATES.get(status.state as usize).copied().unwrap_or_default().to_owned(),
        reason: reason.map_or("", |(_, name)| name).to_owned(),
        message: text(&status.message),
        time_ms: seconds_to_ms(status.timestamp),
        container,
    }
    .with_health(status.healthy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(message: &impl Message) -> Vec<u8> {
        let bytes = message.encode_to_vec();
        [&(bytes.len() as u32).to_ne_bytes()[..], &bytes[..]].concat()
    }

    #[test]
    fn the_last_update_of_a_long_file_is_read() {
        let update = |state: &str| {
            let state = wire::STATES.iter().position(|known| *known == state).unwrap() as u32;
            let status = Some(wire::TaskStatus { state, message: vec![b'x'; 4096], ..Default::default() });
            record(&wire::StatusUpdateRecord { update: Some(wire::StatusUpdate { status }) })
        };
        let (work_dir, sandbox) = (tempfile::tempdir().unwrap(), Sandbox::new("a", "f", "e", "c").unwrap());
        let directory = work_dir.path().join(sandbox.checkpoints()).join("tasks/t");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("task.info"), record(&wire::Task::default())).unwrap();
        let updates = [update("TASK_RUNNING").repeat(1100), update("TASK_FAILED")].concat();
        fs::write(directory.join("task.updates"), updates).unwrap();
        assert_eq!(tasks(work_dir.path(), &sandbox)[0].state, "TASK_FAILED");
    }

    #[test]
    fn every_task_of_a_large_executor_is_read() {
        let (work_dir, sandbox) = (tempfile::tempdir().unwrap(), Sandbox::new("a", "f", "e", "c").unwrap());
        for number in 0..1500 {
            let directory = work_dir.path().join(sandbox.checkpoints()).join(format!("tasks/{number}"));
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("task.info"), record(&wire::Task::default())).unwrap();
        }
        assert_eq!(tasks(work_dir.path(), &sandbox).len(), 1500);
    }
}
