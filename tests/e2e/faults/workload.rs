//! Tasks that use a little CPU time and write down all that they print, where Sidelight does not look.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use sidelight_demo::{Cluster, Executor, Framework, FrameworkInfo, Task};
use sidelight_tests::{soon, until};
use tempfile::TempDir;

/// What a run really did.
pub(crate) struct Truth {
    pub(crate) agent: usize,
    pub(crate) printed: Vec<u8>,
    /// Otherwise it was killed, perhaps between writing a line down and printing it.
    pub(crate) finished: bool,
    /// The kernel's account, once it has ended.
    pub(crate) cpu_seconds: Option<f64>,
    pub(crate) has_cgroups: bool,
    /// For a task of a group, its executor's container.
    pub(crate) parent: Option<String>,
    /// When its script began.
    pub(crate) began: Option<SystemTime>,
    /// When it finished, and the CPU seconds that its own shell then wrote down.
    pub(crate) own_account: Option<(SystemTime, f64)>,
}

pub(crate) struct Workload {
    cluster: Arc<Cluster>,
    ledger: TempDir,
    /// It checkpoints, so its tasks outlive an agent's restart.
    durable: Framework,
    fragile: Framework,
    launches: usize,
    pub(crate) agent_with_cgroups: Option<usize>,
}

impl Workload {
    pub(crate) fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            ledger: tempfile::tempdir().unwrap(),
            durable: cluster.register(FrameworkInfo::new("durable").checkpoint()),
            fragile: cluster.register(FrameworkInfo::new("fragile")),
            launches: 0,
            agent_with_cgroups: None,
        }
    }

    /// Shell code that works and prints a line of its own while `condition` holds.
    fn script(&self, condition: &str, width: usize) -> String {
        format!(
            r#"run=${{MESOS_SANDBOX##*/}}; ledger='{}'/$run; n=0; : > "$ledger.began"
            while {condition}; do
              i=0; while [ $i -lt 3000 ]; do i=$((i + 1)); done
              printf '%s %0{width}d\n' $run $n >> "$ledger"; printf '%s %0{width}d\n' $run $n
              n=$((n + 1)); sleep 0.1
            done
            times > "$ledger.finished""#,
            self.ledger.path().display()
        )
    }

    /// Launches a task that prints so many lines, and gives its id.
    pub(crate) fn job(&mut self, agent: usize, lines: usize) -> String {
        self.launches += 1;
        let id = format!("job-{}", self.launches);
        let task = Task::new(&id, &self.script(&format!("[ $n -lt {lines} ]"), 1000));
        self.durable.launch(&self.cluster.agents()[agent], task);
        id
    }

    pub(crate) async fn finish_job(&mut self, agent: usize, lines: usize) -> String {
        let id = self.job(agent, lines);
        let container_id = soon(self.durable.wait_for_end(&id)).await.container_id.unwrap();
        self.until_ended(&container_id).await;
        container_id
    }

    /// Launches a group of two tasks, one of which prints so many lines and the other one.
    pub(crate) fn group(&mut self, agent: usize, lines: usize) {
        self.launches += 1;
        let id = format!("pod-{}", self.launches);
        let task = |(name, lines)| {
            Task::new(&format!("{id}.{name}"), &self.script(&format!("[ $n -lt {lines} ]"), 1000))
        };
        self.durable.launch_group(
            &self.cluster.agents()[agent],
            &id,
            [("main", lines), ("init", 1)].map(task).into(),
        );
    }

    /// Launches an executor that prints so many lines and crashes.
    pub(crate) fn crash(&mut self, agent: usize, lines: usize) {
        self.launches += 1;
        let script = self.script(&format!("[ $n -lt {lines} ]"), 1000) + "; exit 1";
        let executor = Executor::new(&format!("looper-{}", self.launches % 3), &script);
        let task = Task::new(&format!("doomed-{}", self.launches), "true");
        self.fragile.launch_in(&self.cluster.agents()[agent], &executor, task);
    }

    /// Launches a task that works and prints until `end_probe`, and gives its id.
    pub(crate) fn probe(&mut self, agent: usize) -> String {
        self.launches += 1;
        let id = format!("probe-{}", self.launches);
        let script = self.script(&format!("[ ! -e '{}' ]", self.path(&id).display()), 10);
        self.durable.launch(&self.cluster.agents()[agent], Task::new(&id, &script));
        id
    }

    pub(crate) fn end_probe(&self, id: &str) {
        fs::write(self.path(id), "").unwrap();
    }

    /// Launches the one task that works until `rest_service`, and gives its container's id.
    pub(crate) async fn service(&self, agent: usize) -> String {
        let [rest, end] = ["rest", "end"].map(|name| format!("[ ! -e '{}' ]", self.path(name).display()));
        let script = format!("{}; while {end}; do sleep 0.2; done", self.script(&rest, 50));
        self.durable.launch(&self.cluster.agents()[agent], Task::new("service", &script));
        soon(self.durable.wait_for_running("service")).await.container_id.unwrap()
    }

    /// Lets the service idle, and gives the CPU seconds that its own shell says it has used.
    pub(crate) async fn rest_service(&self, container_id: &str) -> f64 {
        fs::write(self.path("rest"), "").unwrap();
        until(async || self.own_account(container_id), Option::is_some).await.unwrap().1
    }

    fn own_account(&self, container_id: &str) -> Option<(SystemTime, f64)> {
        let name = format!("{container_id}.finished");
        let times =
            fs::read_to_string(self.path(&name)).ok().filter(|times| times.matches('s').count() == 4)?;
        let seconds = |time: &str| {
            let (minutes, seconds) = time.trim_end_matches('s').split_once('m').unwrap();
            minutes.parse::<f64>().unwrap() * 60.0 + seconds.parse::<f64>().unwrap()
        };
        Some((self.written(&name)?, times.split_whitespace().map(seconds).sum()))
    }

    fn written(&self, name: &str) -> Option<SystemTime> {
        self.path(name).metadata().and_then(|file| file.modified()).ok()
    }

    pub(crate) fn end_service(&self) {
        fs::write(self.path("end"), "").unwrap();
    }

    pub(crate) async fn until_ended(&self, container_id: &str) {
        let has_ended = async || self.cluster.ended_runs().iter().any(|run| run.container_id == container_id);
        until(has_ended, |has_ended| *has_ended).await;
    }

    /// Every run that was given a sandbox, by container id.
    pub(crate) fn truth(&self) -> BTreeMap<String, Truth> {
        let (ended, mut runs) = (self.cluster.ended_runs(), BTreeMap::new());
        for (agent, host) in self.cluster.agents().iter().enumerate() {
            let levels = ["slaves", "frameworks", "executors", "runs"];
            let tops =
                levels.iter().fold(vec![host.work_dir().to_owned()], |paths, level| below(&paths, level));
            let id_of = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
            let nested = below(&tops, "containers");
            let nested = nested.iter().map(|path| (id_of(path), path.ancestors().nth(2).map(id_of)));
            for (id, parent) in tops.iter().map(|path| (id_of(path), None)).chain(nested) {
                let truth = Truth {
                    agent,
                    printed: fs::read(self.path(&id)).unwrap_or_default(),
                    finished: self.path(&format!("{id}.finished")).exists(),
                    cpu_seconds: ended.iter().find(|run| run.container_id == id).map(|run| run.cpu_seconds),
                    has_cgroups: self.agent_with_cgroups == Some(agent),
                    parent,
                    began: self.written(&format!("{id}.began")),
                    own_account: self.own_account(&id),
                };
                runs.insert(id, truth);
            }
        }
        // A parent's figure includes its tasks', as its cgroup's does by itself.
        let of_processes = runs.values().filter(|truth| !truth.has_cgroups);
        let shares: Vec<_> =
            of_processes.filter_map(|truth| truth.parent.clone().zip(truth.cpu_seconds)).collect();
        for (parent, seconds) in shares {
            runs.entry(parent)
                .and_modify(|truth| truth.cpu_seconds = truth.cpu_seconds.map(|own| own + seconds));
        }
        runs
    }

    fn path(&self, name: &str) -> PathBuf {
        self.ledger.path().join(name)
    }
}

/// The directories in the folder of this name in each of some directories.
fn below(directories: &[PathBuf], folder: &str) -> Vec<PathBuf> {
    let entries = directories.iter().flat_map(|path| fs::read_dir(path.join(folder))).flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| !path.is_symlink()).collect()
}
