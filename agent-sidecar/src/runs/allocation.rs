//! What the master charges for a container, and what the agent enforces.

use sidelight_mesos::agent::{Executor, ExecutorKind, Flags, Statistics};
use sidelight_mesos::resources::{COMMAND_ALLOWANCE, Resources};
use sidelight_mesos::task::Task;
use sidelight_proto::ingest::v1::Allocation;

use crate::agent_poll::version;
use crate::kernel::CgroupLimits;

/// What decides whether a request is also a ceiling.
#[derive(Clone, Copy, Default)]
pub(super) struct Rules<'a> {
    /// Without them, limits are taken from the statistics.
    pub(super) flags: Option<&'a Flags>,
    /// This is empty when unknown.
    pub(super) version: &'a str,
    /// The run is Docker's, which a custom executor's tasks do not show.
    pub(super) docker: bool,
}

/// A container's resources as Mesos sees them.
#[derive(Clone, Copy, Default)]
struct ContainerResources {
    charged: Resources,
    /// This includes the command executor's allowance.
    held: Resources,
    /// Explicit limits, where tasks have them.
    limits: Resources,
    docker: bool,
}

impl Rules<'_> {
    /// Uses the agent's state. An executor that has ended holds what its last tasks did.
    pub(super) fn executor(&self, executor: &Executor) -> Allocation {
        let live: Vec<_> = executor.tasks.iter().filter(|task| !task.has_ended()).collect();
        let own = executor.resources - live.iter().map(|task| task.resources).sum();
        match &executor.tasks[..] {
            [task] if executor.kind == ExecutorKind::Command => self.command(task, own),
            tasks if executor.completed && live.is_empty() => self.custom(own, &last_to_run(tasks)),
            _ => self.custom(own, &live),
        }
    }

    /// A command task is charged its own resources, and its container holds the allowance too.
    pub(super) fn command(&self, task: &Task, allowance: Resources) -> Allocation {
        // From 1.10 a Docker container is given the task's resources alone.
        let lacks_allowance = task.docker && version(self.version) >= Some((1, 10));
        let allowance = if lacks_allowance { Resources::default() } else { allowance };
        self.allocation(ContainerResources {
            charged: task.resources,
            held: task.resources + allowance,
            limits: self.limits(&[task], allowance),
            docker: task.docker,
        })
    }

    fn custom(&self, own: Resources, tasks: &[&Task]) -> Allocation {
        let held = own + tasks.iter().map(|task| task.resources).sum();
        self.allocation(ContainerResources {
            charged: held,
            held,
            limits: self.limits(tasks, own),
            docker: self.docker,
        })
    }

    /// Uses the runtime directory, for a container that is not a command task's.
    pub(super) fn launched(&self, resources: Resources, limits: Resources) -> Allocation {
        self.allocation(ContainerResources { charged: resources, held: resources, limits, docker: false })
    }

    /// A nested task that shares its executor's cgroups has no ceiling of its own.
    pub(super) fn nested(&self, task: &Task) -> Allocation {
        if task.own_cgroups { self.launched(task.resources, task.limits) } else { charged(task.resources) }
    }

    /// Estimates it without the agent's state. Returns `None` if the statistics say nothing, or show a
    /// command task's container after it has shrunk to the allowance.
    pub(super) fn statistics(
        &self,
        statistics: &Statistics,
        is_command: bool,
        docker: bool,
    ) -> Option<Allocation> {
        let request = statistics.request;
        request.cpus.or(request.memory_bytes)?;
        let has_allowance = is_command && !(docker && statistics.has_soft_limit);
        let less = request - COMMAND_ALLOWANCE;
        // It has less than the allowance, so this Mesos is too old to add one.
        let predates_allowance =
            request.memory_bytes.is_some() && request.memory_bytes < COMMAND_ALLOWANCE.memory_bytes;
        let charged = match (less.cpus, less.memory_bytes) {
            _ if !has_allowance || predates_allowance => request,
            (Some(0.0) | None, Some(0.0) | None) => return None,
            _ => less,
        };
        let limits = if statistics.has_soft_limit { statistics.limits } else { Resources::default() };
        let allocation = self.allocation(ContainerResources { charged, held: request, limits, docker });
        Some(if self.flags.is_some() { allocation } else { with_limits(allocation, statistics.limits) })
    }

    /// Adds them up as Mesos does: once one task has a limit, the others count with their requests.
    fn limits(&self, tasks: &[&Task], own: Resources) -> Resources {
        let total = |pick: fn(&Resources) -> Option<f64>, needs_all: bool| {
            let explicit = tasks.iter().filter(|task| pick(&task.limits).is_some()).count();
            let each = tasks.iter().filter_map(|task| pick(&task.limits).or(pick(&task.resources)));
            let sum = ((each.sum::<f64>() + pick(&own).unwrap_or(0.0)) * 1000.0).round() / 1000.0;
            (explicit > 0 && (explicit == tasks.len() || !needs_all)).then_some(sum)
        };
        let has_quota = self.flags.is_some_and(|flags| flags.cgroups_enable_cfs);
        Resources {
            cpus: total(|resources| resources.cpus, !has_quota),
            memory_bytes: total(|resources| resources.memory_bytes, false),
            ..Resources::default()
        }
    }

    fn allocation(&self, container: ContainerResources) -> Allocation {
        let ContainerResources { charged: resources, held, limits, docker } = container;
        let Some(flags) = self.flags else { return with_limits(charged(resources), limits) };
        let docker = docker || flags.containerizers == ["docker"];
        let ceiling = |subsystem, limit: Option<f64>| {
            if docker || flags.has_cgroup_isolator(subsystem) { limit } else { Some(f64::INFINITY) }
        };
        let quota = if flags.cgroups_enable_cfs { held.cpus } else { Some(f64::INFINITY) };
        let enforced = Resources {
            cpus: ceiling("cpu", limits.cpus.or(quota)),
            memory_bytes: ceiling("mem", limits.memory_bytes.or(held.memory_bytes)),
            disk_bytes: held
                .disk_bytes
                .filter(|bytes| flags.enforce_container_disk_quota && *bytes > 0.0 && !docker),
            gpus: None,
        };
        with_limits(charged(resources), enforced)
    }
}

/// The tasks that had not ended when the last one to end began.
fn last_to_run(tasks: &[Task]) -> Vec<&Task> {
    let ended_at = |task: &Task| task.ending().and_then(|status| status.time_ms);
    let since = tasks.iter().max_by_key(|task| ended_at(task)).and_then(Task::first_status_ms);
    tasks.iter().filter(|task| ended_at(task) >= since).collect()
}

/// Amounts, with nothing said of limits.
pub(super) fn charged(resources: Resources) -> Allocation {
    let finite = |amount: Option<f64>| amount.filter(|amount| amount.is_finite());
    Allocation {
        cpus: finite(resources.cpus),
        memory_bytes: finite(resources.memory_bytes),
        disk_bytes: finite(resources.disk_bytes),
        gpus: finite(resources.gpus),
        ..Allocation::default()
    }
}

/// Fills in the limits that are not known yet. An infinite one means no ceiling.
pub(super) fn with_limits(mut allocation: Allocation, limits: Resources) -> Allocation {
    let fill = |limit: &mut Option<f64>, unlimited: &mut bool, stated: Option<f64>| {
        if limit.is_none() && !*unlimited {
            (*limit, *unlimited) =
                (stated.filter(|stated| stated.is_finite()), stated == Some(f64::INFINITY));
        }
    };
    fill(&mut allocation.cpu_limit, &mut allocation.cpu_unlimited, limits.cpus);
    fill(&mut allocation.memory_limit_bytes, &mut allocation.memory_unlimited, limits.memory_bytes);
    fill(&mut allocation.disk_limit_bytes, &mut false, limits.disk_bytes);
    allocation
}

/// Puts the limits that the kernel is known to enforce in place of those that were worked out.
pub(super) fn with_enforced(mut allocation: Allocation, enforced: CgroupLimits) -> Allocation {
    if enforced.cpus.is_some() {
        (allocation.cpu_limit, allocation.cpu_unlimited) = (None, false);
    }
    if enforced.memory_bytes.is_some() {
        (allocation.memory_limit_bytes, allocation.memory_unlimited) = (None, false);
    }
    let CgroupLimits { cpus, memory_bytes } = enforced;
    with_limits(allocation, Resources { cpus, memory_bytes, ..Resources::default() })
}
