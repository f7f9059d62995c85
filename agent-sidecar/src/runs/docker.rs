//! Joins Docker containers to their runs, and says why one could not be.

use std::collections::HashMap;
use std::path::Path;

use sidelight_mesos::layout::Sandbox;
use sidelight_proto::ingest::run_key;
use sidelight_proto::v1::UnmeasuredReason;

use super::{Event, Tracker};
use crate::kernel::{DockerContainer, DockerScope, DockerSearch, DockerSight, Probe, Target};

/// The default of the agent's `--sandbox_directory`.
const DEFAULT_SANDBOX_MOUNT: &str = "/mnt/mesos/sandbox";

#[derive(Default)]
pub(super) struct Docker {
    search: Option<(DockerScope, DockerSearch)>,
    /// The containers whose runs we do not know to be live, by the run's key. Some are another agent's.
    unclaimed: HashMap<u64, DockerContainer>,
}

impl Docker {
    pub(super) fn has_container(&self, key: u64) -> bool {
        self.unclaimed.contains_key(&key)
    }

    /// `None` unless containers are searched for.
    pub(super) fn sight(&self) -> Option<DockerSight> {
        self.search.as_ref().map(|(_, search)| search.sight())
    }

    /// Why a container that ran was not found.
    pub(super) fn obstacle(&self) -> UnmeasuredReason {
        match self.sight().unwrap_or_default() {
            DockerSight { saw_container: false, .. } => UnmeasuredReason::CgroupsHidden,
            DockerSight { saw_hidden: true, has_matched: false, .. } => UnmeasuredReason::ProcessesHidden,
            _ => UnmeasuredReason::NotMatched,
        }
    }

    pub(super) fn forget_removed(&mut self) {
        self.unclaimed
            .retain(|_, container| container.probe.cgroup.as_ref().is_some_and(|cgroup| !cgroup.is_gone()));
    }
}

impl Tracker {
    /// Starts, moves or stops the search for containers, as the agent's flags ask.
    pub(super) fn update_docker_search(&mut self) {
        let is_wanted = self.host.flags.as_ref().is_none_or(|flags| flags.has_docker())
            || self.runs.values().any(|run| run.docker);
        let scope = is_wanted.then(|| DockerScope {
            cgroup_mount: self.places.cgroup_mount.clone(),
            mesos_parent: self.places.cgroup_parent.trim_start_matches('/').into(),
            sandbox_mount: self
                .host
                .sandbox_mount
                .as_deref()
                .unwrap_or(Path::new(DEFAULT_SANDBOX_MOUNT))
                .to_owned(),
        });
        if scope.as_ref() == self.docker.search.as_ref().map(|(scope, _)| scope) {
            return;
        }
        self.docker = Docker::default();
        let Some(scope) = scope else { return };
        let (inbox, exits) = (self.watches.inbox.clone(), self.exits.clone());
        // The watch is set from the search's own thread, since the container may be gone before this one's turn.
        let deliver = move |container: DockerContainer| {
            let target = target(run_key(&container.container_id), container.probe.clone());
            inbox.send(Event::Docker(Box::new(container)));
            exits.iter().zip([target]).for_each(|(exits, target)| exits.watch(target));
        };
        match DockerSearch::start(scope.clone(), self.proc.clone(), self.watches.events.clone(), deliver) {
            Ok((search, found)) => {
                let by_key = found.into_iter().map(|container| (run_key(&container.container_id), container));
                self.docker = Docker { search: Some((scope, search)), unclaimed: by_key.collect() };
            }
            Err(error) => tracing::warn!("cannot search for Docker containers yet: {error}"),
        }
    }

    pub(super) fn apply_docker_container(&mut self, container: DockerContainer) {
        // Its sandbox may have been made in a directory that is not watched.
        let is_ours =
            |sandbox: &Sandbox| self.sandbox_path(Some(&sandbox.path)).is_some_and(|path| path.exists());
        if let Some(sandbox) = Sandbox::from_path(&container.sandbox).filter(is_ours) {
            self.track(sandbox);
        }
        let key = run_key(&container.container_id);
        self.docker.unclaimed.insert(key, container);
        self.attach(key);
    }

    /// Gives a live run its container, if that has been found.
    pub(super) fn attach_docker(&mut self, key: u64) -> bool {
        let Some(run) = self.runs.get_mut(&key).filter(|run| !run.has_runtime_dir) else { return false };
        let Some(DockerContainer { probe, appeared_at_ms, .. }) = self.docker.unclaimed.remove(&key) else {
            return false;
        };
        appeared_at_ms.into_iter().for_each(|time_ms| run.idled_until(time_ms));
        (run.docker, run.watched) = (true, self.exits.is_some());
        run.set_probe(probe.clone(), &mut self.reader);
        self.exits.iter().for_each(|exits| exits.watch(target(key, probe.clone())));
        true
    }
}

fn target(key: u64, probe: Probe) -> Target {
    Target { key, probe, runtime_dir: None, is_docker: true }
}
