//! Mesos's master and agent, and what they and the kernel say without Sidelight's help.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::cgroups::{self, CgroupRoot};
use super::{Daemon, Host, eventually, free_port, get, http_client};

pub(crate) struct Master {
    /// As `host:port`.
    pub(crate) address: String,
    pub(crate) url: String,
    pub(crate) daemon: Daemon,
}

impl Master {
    pub(crate) async fn start(host: &Host, flags: &[&str]) -> Self {
        let (directory, port) = (host.new_directory("master"), free_port());
        let mut command = mesos_command(host, "mesos-master", &directory, port);
        // The host name goes into redirects. Offers come every second by default.
        command.args(["--hostname=127.0.0.1", "--allocation_interval=50ms"]).args(flags);
        let address = format!("127.0.0.1:{port}");
        let mut master =
            Self { url: format!("http://{address}"), address, daemon: Daemon::start(command, &directory) };
        master.daemon.wait_for(&format!("{}/health", master.url)).await;
        master
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Isolation {
    #[default]
    Cgroups,
    /// The same, and a network of its own for a container that asks.
    CgroupsAndCni,
    /// The same as the first, and a measure of each sandbox's disk.
    CgroupsAndDisk,
    /// Mesos's default, which makes no cpu or memory cgroup.
    Posix,
}

pub(crate) struct Agent {
    pub(crate) id: String,
    pub(crate) url: String,
    pub(crate) daemon: Daemon,
    pub(crate) work_dir: PathBuf,
    cgroups: CgroupRoot,
}

impl Agent {
    /// Returns once it has registered with `master`, which is `host:port` or a `zk://` address.
    pub(crate) async fn start(host: &Host, master: &str, isolation: Isolation, flags: &[&str]) -> Self {
        let (directory, port) = (host.new_directory("agent"), free_port());
        let cgroups = CgroupRoot::new(port);
        let mut command = mesos_command(host, "mesos-agent", &directory, port);
        command.args([
            format!("--master={master}"),
            format!("--hostname={}", directory.file_name().unwrap().display()),
            format!("--runtime_dir={}", directory.join("runtime").display()),
            format!("--launcher_dir={}", launcher_dir(host).display()),
            format!("--cgroups_root={}", cgroups.name),
        ]);
        command.args([
            "--resources=cpus:8;mem:8192;disk:4096;ports:[31000-32000]",
            "--no-systemd_enable_support",
            "--registration_backoff_factor=10ms",
            "--executor_registration_timeout=5mins",
            // After a restart the default gives executors only 2 s to come back.
            "--executor_reregistration_timeout=10secs",
        ]);
        command.args(match isolation {
            Isolation::Cgroups => ["--launcher=linux", "--isolation=cgroups/cpu,cgroups/mem"],
            Isolation::CgroupsAndCni => {
                ["--launcher=linux", "--isolation=cgroups/cpu,cgroups/mem,network/cni"]
            }
            Isolation::CgroupsAndDisk => ["--launcher=linux", "--isolation=cgroups/cpu,cgroups/mem,disk/du"],
            // Mesos 1.12 aborts if its Linux launcher is given no cgroup isolator.
            Isolation::Posix => ["--launcher=posix", "--isolation=posix/cpu,posix/mem"],
        });
        command.args(flags);
        let (mut daemon, work_dir) = (Daemon::start(command, &directory), directory.join("work"));
        cgroups.adopt(&daemon);
        let id = eventually("the agent to register", async || {
            daemon.assert_running();
            let latest =
                fs::read_link(work_dir.join("meta/slaves/latest")).map_err(|error| error.to_string())?;
            Ok(latest.file_name().unwrap().display().to_string())
        })
        .await;
        Self { id, url: format!("http://127.0.0.1:{port}"), daemon, work_dir, cgroups }
    }

    /// Returns once it has recovered its executors.
    pub(crate) async fn start_again(&mut self) {
        self.daemon.start_again();
        self.cgroups.adopt(&self.daemon);
        self.daemon.wait_for(&format!("{}/state", self.url)).await;
    }

    pub(crate) async fn get(&self, path: &str) -> Value {
        serde_json::from_str(&get(&format!("{}{path}", self.url)).await.unwrap()).unwrap()
    }

    /// Makes a call of the v1 operator API.
    pub(crate) async fn call(&self, call: &Value) -> Value {
        let reply = http_client().post(format!("{}/api/v1", self.url)).json(call).send().await.unwrap();
        reply.error_for_status().unwrap().json().await.unwrap()
    }

    /// Waits until no executor is left, so that an id can be used again.
    pub(crate) async fn wait_until_idle(&self) {
        eventually("the agent's executors to end", async || match &self.get("/state").await["frameworks"] {
            frameworks if *frameworks == json!([]) => Ok(()),
            frameworks => Err(frameworks.to_string()),
        })
        .await;
    }

    /// The directory that holds a sandbox for each run of an executor.
    pub(crate) fn runs_dir(&self, framework_id: &str, executor_id: &str) -> PathBuf {
        let path = format!("slaves/{}/frameworks/{framework_id}/executors/{executor_id}/runs", self.id);
        self.work_dir.join(path)
    }

    pub(crate) fn container_ids(&self, framework_id: &str, executor_id: &str) -> BTreeSet<String> {
        let entries = fs::read_dir(self.runs_dir(framework_id, executor_id)).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name != "latest").collect()
    }

    /// The CPU time of all containers so far, under the cgroup isolators.
    pub(crate) fn cgroup_cpu_seconds(&self) -> f64 {
        cgroups::cpu_seconds(&self.cgroups.name)
    }

    /// The CPU time of the processes that the agent has waited for, and of those that they waited for.
    pub(crate) fn reaped_cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.daemon.pid())).unwrap();
        // `cutime` and `cstime` are fields 16 and 17, and the first after the name is field 3.
        let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
        let ticks: f64 = fields.skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
        ticks / rustix::param::clock_ticks_per_second() as f64
    }
}

/// Switches on Mesos's logrotate logger. Tasks set its options with `CONTAINER_LOGGER_*` variables.
pub(super) fn logrotate_flags(host: &Host) -> Vec<String> {
    const MODULE: &str = "org_apache_mesos_LogrotateContainerLogger";
    let places = ["lib/mesos/modules", "lib64/mesos/modules", "lib", "lib64"];
    let files = places.map(|place| host.prefix.join(place).join("liblogrotate_container_logger.so"));
    let file = files.iter().find(|file| file.exists()).unwrap_or_else(|| panic!("none exists of {files:?}"));
    let parameters = json!([{"key": "launcher_dir", "value": launcher_dir(host)}]);
    let modules =
        json!({"libraries": [{"file": file, "modules": [{"name": MODULE, "parameters": parameters}]}]});
    vec![format!("--modules={modules}"), format!("--container_logger={MODULE}")]
}

fn launcher_dir(host: &Host) -> PathBuf {
    host.prefix.join("libexec/mesos")
}

fn mesos_command(host: &Host, program: &str, directory: &Path, port: u16) -> Command {
    let mut command = Daemon::command(host.prefix.join("sbin").join(program));
    // Executors inherit the variable. Without it they listen on every interface.
    command.env("LIBPROCESS_IP", "127.0.0.1").arg("--ip=127.0.0.1").arg(format!("--port={port}"));
    command.envs(host.mesos_environment.iter().cloned());
    command.arg(format!("--work_dir={}", directory.join("work").display()));
    command
}
