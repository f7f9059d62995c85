//! How many connections the limit on open files leaves room for.

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use sidelight_proto::v1::Finding;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::finding;

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: u64 = 200_000;
/// Kept back for the database and the blocks, so that a crowd of connections cannot stop commits.
const RESERVE: u64 = 256;
/// A lower limit is warned of at the start.
const RECOMMENDED_LIMIT: u64 = 4096;

const REMEDY: &str = "Each agent takes two. Raise the hard limit, with LimitNOFILE= in the systemd unit or `ulimit -Hn`, \
                      and restart the aggregator.";

pub(crate) struct ConnectionLimit {
    limit: u64,
    count: usize,
    free: Arc<Semaphore>,
}

impl ConnectionLimit {
    pub(crate) fn of_this_process() -> Self {
        let connection_limit = Self::within(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX));
        if connection_limit.limit < RECOMMENDED_LIMIT {
            let (limit, agents) = (connection_limit.limit, connection_limit.count / 2);
            tracing::warn!("The limit of {limit} open files is enough for only {agents} agents. {REMEDY}");
        }
        connection_limit
    }

    fn within(limit: u64) -> Self {
        let count = (limit - RESERVE.min(limit / 2)).min(MAX_CONNECTIONS) as usize;
        Self { limit, count, free: Arc::new(Semaphore::new(count)) }
    }

    /// Waits for a permit for one more connection.
    pub(super) async fn take(&self) -> Option<OwnedSemaphorePermit> {
        self.free.clone().acquire_owned().await.ok()
    }

    /// Once nine permits in ten are taken.
    pub(crate) fn finding(&self) -> Option<Finding> {
        let Self { limit, count, free } = self;
        let taken = count - free.available_permits();
        (taken * 10 >= count * 9).then(|| {
            let problem = format!(
                "The aggregator has {taken} connections, and its limit of {limit} open files allows {count}. \
                 Further sidecars and clients have to wait."
            );
            finding::warning("descriptors-short", problem, REMEDY)
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn connections_stop_short_of_the_limit_and_doctor_is_told_before() {
        let connection_limit = ConnectionLimit::within(1024);
        let mut taken: Vec<_> = std::iter::from_fn(|| connection_limit.take().now_or_never()?).collect();
        assert_eq!(taken.len(), 768);
        taken.truncate(700);
        assert!(
            connection_limit.finding().unwrap().problem.contains("700 connections, and its limit of 1024")
        );
        taken.truncate(600);
        assert_eq!(connection_limit.finding(), None);
    }
}
