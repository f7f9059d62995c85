//! Follows the Mesos master, and stores what only it knows: how tasks ended, and which agents are gone.

use std::sync::Arc;
use std::time::Duration;

use sidelight_mesos::credentials::Credentials;
use sidelight_mesos::master::{Follower, Masters, Pace};
use sidelight_proto::ingest::v1::{RunEnd, RunRecord};
use sidelight_proto::time::now_ms;
use tokio::sync::mpsc;

use crate::model::checks::check_record;
use crate::model::{AppRules, Config, Error, Run, StoreError};
use crate::state::cluster::endings::TaskUpdate;
use crate::state::{Agent, Cluster, Live, Peers};
use crate::store::{Attempt, Duty, Store, offload};

/// Updates that wait to be applied. Beyond this the master's stream is not read.
const UPDATE_QUEUE: usize = 256;

/// How often the master's updates of tasks and agents are merged into runs. A task's end waits only for the pause.
const MERGE_INTERVAL: Duration = Duration::from_millis(200);
const MERGE_PAUSE: Duration = Duration::from_millis(50);

/// Checks the settings for the master, if there are any.
pub(crate) async fn follower(config: &Config) -> Result<Option<Follower>, Error> {
    fn refuse(error: impl ToString) -> Error {
        Error(error.to_string())
    }
    if config.masters.is_empty() {
        if config.master_credentials == Credentials::default() {
            return Ok(None);
        }
        return Err(refuse(
            "credentials for the masters are of no use without --master; give both or neither",
        ));
    }
    let masters = Masters::parse(&config.masters.join(",")).map_err(refuse)?;
    let credentials = config.master_credentials.clone();
    let build = || {
        Follower::new(masters, credentials, Pace::default())
            .map(|it| Some(it.with_bare_tasks()))
            .map_err(refuse)
    };
    offload(build).await.map_err(refuse)?
}

/// Keeps the master's view current, and merges its updates into runs.
pub(crate) struct MasterFollower {
    pub(crate) apps: Arc<AppRules>,
    pub(crate) store: Store,
    pub(crate) live: Arc<Live>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) peers: Arc<Peers>,
}

pub(crate) async fn follow(service: Arc<MasterFollower>, follower: Follower) {
    let (sender, mut receiver) = mpsc::channel(UPDATE_QUEUE);
    let apply = async {
        let mut updates = Vec::new();
        while receiver.recv_many(&mut updates, UPDATE_QUEUE).await > 0 {
            let (service, updates) = (service.clone(), std::mem::take(&mut updates));
            let apply_all = move || updates.into_iter().for_each(|update| service.cluster.apply(update));
            let _ = offload(apply_all).await;
        }
    };
    let merging = async {
        loop {
            tokio::time::sleep(MERGE_PAUSE).await;
            let _ = tokio::time::timeout(MERGE_INTERVAL, service.cluster.has_endings.notified()).await;
            // The store's failure shows in Diagnose, and what was not merged is tried again.
            let merged = match service.peers.if_holding(Duty::Endings, merge(&service)).await {
                Some(merged) => merged,
                None => stand_by(&service).await,
            };
            if let Err(error) = merged {
                tracing::debug!(%error, "cannot store the master's updates of tasks");
            }
        }
    };
    tokio::join!(follower.run(sender), apply, merging);
}

/// Stores all that can be stored by now.
async fn merge(service: &MasterFollower) -> Result<(), StoreError> {
    let removed: Vec<String> = service.cluster.endings.lock().removed_agents.iter().cloned().collect();
    for agent_id in removed {
        end_runs(service, agent_id).await?;
    }
    let ready = service.cluster.endings.lock().take_ready(&service.live, now_ms());
    // They are queued again if their merge fails, or is dropped with the duty.
    let mut unstored = scopeguard::guard(ready, |updates| {
        service.cluster.endings.lock().pending.extend(updates.into_iter().map(|update| (update, false)));
    });
    store(service, &unstored).await?;
    unstored.clear();
    Ok(())
}

/// While another aggregator has the duty, updates are kept for a takeover, as merging twice does no
/// harm. Removed agents are only no longer expected.
async fn stand_by(service: &MasterFollower) -> Result<(), StoreError> {
    service.cluster.endings.lock().given_up_ms = None;
    let removed: Vec<String> = service.cluster.endings.lock().removed_agents.iter().cloned().collect();
    for agent_id in removed {
        if stop_expecting(service, &agent_id)
            && service.store.live_runs_of(agent_id.clone()).await?.is_empty()
        {
            service.cluster.endings.lock().removed_agents.remove(&agent_id);
        }
    }
    Ok(())
}

/// Drops a removed agent from memory, unless its sidecar is still there.
fn stop_expecting(service: &MasterFollower, agent_id: &str) -> bool {
    let Some(agent) = service.live.by_id(agent_id) else { return true };
    let is_gone = |agent: &Agent| agent.connection.is_none() && agent.is_silent(now_ms());
    let row = Some(agent.lock()).filter(|agent| is_gone(agent)).map(|agent| agent.row);
    row.inspect(|row| service.live.remove(*row)).is_some()
}

async fn store(service: &MasterFollower, updates: &[Arc<TaskUpdate>]) -> Result<(), StoreError> {
    if updates.is_empty() {
        return Ok(());
    }
    let found =
        service.store.find_attempts(updates.iter().map(|update| update.attempt.clone()).collect()).await?;
    let found: Vec<_> =
        updates.iter().zip(found).map(|(update, found)| found.filter(|it| !update.follows(it))).collect();
    let unknown = updates.iter().zip(&found).filter(|(_, found)| found.is_none());
    let new = unknown.filter_map(|(update, _)| run_without_container(service, update)).collect();
    service.store.add_runs_without_container(new).await?;
    let amend = |(update, found): (&Arc<TaskUpdate>, Option<Attempt>)| {
        Some(RunRecord { agent_id: update.attempt.agent_id.clone(), ..update.amendment(found?)? })
    };
    let records: Vec<RunRecord> = updates.iter().zip(found).filter_map(amend).collect();
    service.store.amend_runs(records.clone()).await?;
    records.into_iter().for_each(|record| service.live.amend(record));
    Ok(())
}

/// `None` while the agent's sidecar may still report the task's own run.
fn run_without_container(service: &MasterFollower, update: &Arc<TaskUpdate>) -> Option<RunRecord> {
    let (is_described, _) = update.agent_progress(&service.live, now_ms());
    let mut record = update.run_without_container(is_described)?;
    if !is_described && update.is_in_grace(now_ms()) {
        service.cluster.endings.lock().in_grace.push_back(update.clone());
        return None;
    }
    if let Some(framework) = service.cluster.state.read().view.frameworks().get(&record.framework_id) {
        record.framework_name.clone_from(&framework.name);
    }
    service.apps.apply(&mut record);
    (check_record(&mut record) && !record.tasks.is_empty()).then_some(record)
}

/// Ends a removed agent's runs at their last readings, unless its sidecar is there to do it exactly.
async fn end_runs(service: &MasterFollower, agent_id: String) -> Result<(), StoreError> {
    if !stop_expecting(service, &agent_id) {
        return Ok(());
    }
    let end = |Run { record, lifetime, .. }| {
        let end = Some(RunEnd { at_ms: lifetime.until_ms.max(record.started_at_ms), ..RunEnd::default() });
        RunRecord { container_id: record.container_id, agent_id: agent_id.clone(), end, ..Default::default() }
    };
    let records: Vec<RunRecord> =
        service.store.live_runs_of(agent_id.clone()).await?.into_iter().map(end).collect();
    service.store.amend_runs(records.clone()).await?;
    records.into_iter().for_each(|record| service.live.announce(Arc::new(record)));

    // Its tasks are no longer in doubt.
    let mut endings = service.cluster.endings.lock();
    endings.removed_agents.remove(&agent_id);
    for (update, was_tried) in &mut endings.pending {
        *was_tried &= update.attempt.agent_id != agent_id;
    }
    Ok(())
}
