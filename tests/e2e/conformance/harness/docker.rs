//! The host's Docker engine.

use std::fs;

use super::{Agent, Daemon, Host, Task, cgroups, tool};

/// Removes the containers of its tasks when it is dropped.
pub(crate) struct Docker {
    image: String,
    /// The label on those containers.
    pub(crate) label: String,
    /// A parent cgroup that no other container has.
    parent: String,
}

impl Docker {
    /// The agent's flags for both containerizers. Clusterd's Docker executor aborts without the two for CNI.
    pub(crate) fn flags(host: &Host) -> [String; 4] {
        let empty = host.new_directory("cni");
        [
            "--containerizers=docker,mesos".into(),
            "--cgroups_enable_cfs".into(),
            format!("--network_cni_config_dir={}", empty.display()),
            format!("--network_cni_plugins_dir={}", empty.display()),
        ]
    }

    /// The image for tasks must have sh, env, seq, sleep, timeout, nginx and redis-server.
    pub(crate) fn claim(_: &Host) -> Self {
        let image = sidelight_tests::required("SIDELIGHT_TASK_IMAGE");
        assert_is_local(&image);
        let name = format!("sidelightconformance{}", uuid::Uuid::new_v4().simple());
        let is_systemd = tool("docker", &["info", "--format", "{{.CgroupDriver}}"]) == "systemd";
        Self {
            image,
            parent: if is_systemd { format!("{name}.slice") } else { format!("/{name}") },
            label: name,
        }
    }

    /// Puts a task into a container, on the network `HOST` or `BRIDGE`.
    pub(crate) fn task(&self, task: Task, network: &str) -> Task {
        task.docker(&self.image, network).parameter("label", &self.label)
    }

    /// The same below the parent whose CPU time [`Self::parent_cpu_seconds`] gives.
    pub(crate) fn counted_task(&self, task: Task) -> Task {
        self.task(task, "HOST").parameter("cgroup-parent", &self.parent)
    }

    pub(crate) fn parent_cpu_seconds(&self) -> f64 {
        cgroups::cpu_seconds(self.parent.trim_start_matches('/'))
    }

    /// Runs a sidecar from Sidelight's image with the options of deploy/README.md.
    pub(crate) fn run_sidecar(&self, image: &str, host: &Host, agent: &Agent, aggregator: &str) {
        assert_is_local(image);
        let runtime_dir = agent.work_dir.with_file_name("runtime");
        fs::create_dir_all(&runtime_dir).unwrap();
        let mounts = [
            format!("{}:/var/lib/mesos:ro", agent.work_dir.display()),
            format!("{}:/host/run/mesos:ro", runtime_dir.display()),
            "/sys/fs/cgroup:/host/sys/fs/cgroup:ro".to_owned(),
            format!("{}:/state", host.new_directory("sidecar").display()),
        ];
        let options = "run -d --network host --pid host --user 0 --cap-drop ALL --cap-add DAC_READ_SEARCH \
                       --ulimit nice=30 --security-opt no-new-privileges --read-only";
        let flags = "sidecar --state-dir /state --work-dir /var/lib/mesos --runtime-dir /host/run/mesos \
                     --cgroup-root /host/sys/fs/cgroup";
        let mut arguments: Vec<_> = options.split_whitespace().chain(["--label", &self.label]).collect();
        arguments.extend(mounts.iter().flat_map(|mount| ["-v", mount]).chain([image]));
        arguments.extend(flags.split_whitespace().chain(["--agent", &agent.url, "--aggregator", aggregator]));
        tool("docker", &arguments);
    }
}

/// Docker would otherwise ask a registry for it.
fn assert_is_local(image: &str) {
    tool("docker", &["image", "inspect", image]);
}

impl Drop for Docker {
    fn drop(&mut self) {
        let script = format!("docker ps -aq --filter label={} | xargs -r docker rm -f", self.label);
        let _ = Daemon::command("sh").args(["-c", &script]).output();
        if self.parent.ends_with(".slice") {
            let _ = Daemon::command("systemctl").args(["stop", &self.parent]).output();
        } else {
            let _ = Daemon::command("sh")
                .args(["-c", &format!("rmdir /sys/fs/cgroup/*/{}", self.parent)])
                .output();
        }
    }
}
