//! What the checks launch.

use serde_json::{Value, json};

use super::repository_file;

/// Mesos's "MB".
pub(crate) const MIB: f64 = 1_048_576.0;

/// A `TaskInfo` that lacks only its agent. It asks for 0.5 cpus and 128 MB unless told otherwise.
pub(crate) struct Task(pub(super) Value);

impl Task {
    pub(crate) fn shell(id: &str, command: &str) -> Self {
        let info = json!({"task_id": {"value": id}, "name": id, "command": {"value": command}});
        Self(info).resources(0.5, 128.0)
    }

    /// Uses a steady number of cores and holds some memory, for a time.
    pub(crate) fn steady(id: &str, cores: f64, megabytes: u32, seconds: u32) -> Self {
        Self::shell(id, &format!("{} {cores} {megabytes} {seconds}", program("steady.py")))
    }

    /// Holds a heap, and uses more memory in one of the ways of `memory.py`.
    pub(crate) fn memory(id: &str, way: &str, heap_megabytes: u32, megabytes: u32) -> Self {
        Self::shell(id, &format!("{} {way} {heap_megabytes} {megabytes}", program("memory.py")))
    }

    /// Runs in a custom executor that spends the CPU time in a child and then exits with the code.
    pub(crate) fn crashing(id: &str, executor_id: &str, cpu_seconds: f64, exit_code: i32) -> Self {
        let command = format!("{} {cpu_seconds} {exit_code}", program("crashing_executor.py"));
        Self::in_executor(id, &command).with("/executor/executor_id", json!({"value": executor_id}))
    }

    /// Has a command for its custom executor, whose id is the task's.
    pub(crate) fn in_executor(id: &str, command: &str) -> Self {
        let executor = json!({
            "type": "CUSTOM",
            "executor_id": {"value": id},
            "command": {"value": command},
            "resources": scalars(&[("cpus", 0.1), ("mem", 64.0)]),
        });
        Self(json!({"task_id": {"value": id}, "name": id, "executor": executor})).resources(0.5, 128.0)
    }

    /// Sets a field of the `TaskInfo`, by its JSON pointer.
    pub(crate) fn with(mut self, pointer: &str, value: Value) -> Self {
        let (parent, field) = pointer.rsplit_once('/').unwrap();
        self.0.pointer_mut(parent).unwrap()[field] = value;
        self
    }

    pub(crate) fn disk(mut self, megabytes: f64) -> Self {
        self.0["resources"].as_array_mut().unwrap().push(scalars(&[("disk", megabytes)])[0].take());
        self
    }

    pub(crate) fn resources(mut self, cpus: f64, megabytes: f64) -> Self {
        self.0["resources"] = scalars(&[("cpus", cpus), ("mem", megabytes)]);
        self
    }

    pub(crate) fn environment(mut self, variables: &[(&str, &str)]) -> Self {
        let variables = variables.iter().map(|(name, value)| json!({"name": name, "value": value}));
        self.0["command"]["environment"] = json!({"variables": variables.collect::<Value>()});
        self
    }

    /// Runs the program as the first process, with no shell above it.
    pub(crate) fn program(id: &str, arguments: &[&str]) -> Self {
        let mut task = Self::shell(id, "");
        task.0["command"] = json!({"shell": false, "value": arguments[0], "arguments": arguments[1..]});
        task
    }

    pub(super) fn docker(mut self, image: &str, network: &str) -> Self {
        let docker = json!({"image": image, "network": network, "parameters": []});
        self.0["container"] = json!({"type": "DOCKER", "docker": docker});
        self
    }

    /// Adds an option of `docker run`.
    pub(crate) fn parameter(mut self, key: &str, value: &str) -> Self {
        let parameters = self.0["container"]["docker"]["parameters"].as_array_mut().unwrap();
        parameters.push(json!({"key": key, "value": value}));
        self
    }

    /// Gives the task a network of its own under the Mesos containerizer. No executor can
    /// reach an agent on loopback from there, so the command runs in the executor's place.
    pub(crate) fn in_cni_network(mut self, network: &str) -> Self {
        let info = self.0.as_object_mut().unwrap();
        let executor = json!({
            "type": "CUSTOM",
            "executor_id": info["task_id"],
            "command": info.remove("command"),
            "container": {"type": "MESOS", "network_infos": [{"name": network}]},
            "resources": scalars(&[("cpus", 0.1), ("mem", 64.0)]),
        });
        info.insert("executor".to_owned(), executor);
        self
    }

    /// For a task of a group, which otherwise runs in its executor's cgroups.
    pub(crate) fn own_cgroups(mut self) -> Self {
        self.0["container"] = json!({"type": "MESOS", "linux_info": {"share_cgroups": false}});
        self
    }
}

pub(super) fn scalars(amounts: &[(&str, f64)]) -> Value {
    amounts
        .iter()
        .map(|(name, value)| json!({"name": name, "type": "SCALAR", "scalar": {"value": value}}))
        .collect()
}

fn program(name: &str) -> String {
    let path = repository_file("tests/e2e/conformance/programs").join(name);
    format!("exec python3 -I -S '{}'", path.display().to_string().replace('\'', r"'\''"))
}
