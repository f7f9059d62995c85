//! The Docker containers that have been found, and why one could not be.

use std::collections::HashMap;
use std::sync::Arc;

use sidelight_proto::ingest::run_key;
use sidelight_proto::v1::UnmeasuredReason;

use super::{Event, Watches};
use crate::kernel::{DockerContainer, DockerScope, DockerSearch, ExitWatch, Proc, SearchStatus};

#[derive(Default)]
pub(super) struct Docker {
    search: Option<(DockerScope, DockerSearch)>,
    /// The containers whose runs we do not know to be live, by the run's key. Some are another agent's.
    pub(super) unclaimed: HashMap<u64, DockerContainer>,
}

impl Docker {
    /// Starts, moves or stops the search.
    pub(super) fn search_in(
        &mut self,
        scope: Option<DockerScope>,
        proc: &Proc,
        watches: &Watches,
        exits: Option<Arc<ExitWatch>>,
    ) {
        if scope.as_ref() == self.search.as_ref().map(|(scope, _)| scope) {
            return;
        }
        *self = Self::default();
        let Some(scope) = scope else { return };
        let inbox = watches.inbox.clone();
        // The watch is set from the search's own thread, since the container may be gone before the tracker runs.
        let deliver = move |container: DockerContainer| {
            let target = container.target();
            inbox.send(Event::Docker(Box::new(container)));
            exits.iter().zip([target]).for_each(|(exits, target)| exits.watch(target));
        };
        match DockerSearch::start(scope.clone(), proc.clone(), watches.events.clone(), deliver) {
            Ok((search, found)) => {
                let by_key = found.into_iter().map(|container| (run_key(&container.container_id), container));
                *self = Self { search: Some((scope, search)), unclaimed: by_key.collect() };
            }
            Err(error) => tracing::warn!("cannot search for Docker containers yet: {error}"),
        }
    }

    /// Returns `None` unless containers are searched for.
    pub(super) fn status(&self) -> Option<SearchStatus> {
        self.search.as_ref().map(|(_, search)| search.status())
    }

    /// Why a container that ran was not found.
    pub(super) fn unmeasured_reason(&self) -> UnmeasuredReason {
        match self.status().unwrap_or_default() {
            SearchStatus { saw_container: false, .. } => UnmeasuredReason::CgroupsHidden,
            SearchStatus { saw_hidden: true, has_matched: false, .. } => UnmeasuredReason::ProcessesHidden,
            _ => UnmeasuredReason::NotMatched,
        }
    }

    pub(super) fn forget_removed(&mut self) {
        self.unclaimed
            .retain(|_, container| container.probe.cgroup.as_ref().is_some_and(|cgroup| !cgroup.is_gone()));
    }
}
