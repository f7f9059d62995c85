//! Asks the agent what it runs, by the best routes that it offers.

mod errors;
mod withheld;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) use errors::is_refusal;
use errors::{aborts_poll, means_route_is_missing};
use sidelight_mesos::agent::{Agent, Container, Listing, Settings, State};
use sidelight_mesos::http::Error;
use sidelight_mesos::task::Task;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;
use withheld::{Request, Withheld};

/// How long a route that was missing or refused is left alone.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// The oldest version that Clusterd has called itself.
const FIRST_CLUSTERD: (u32, u32) = (1, 11);

type ContainersReply = Result<Vec<Container>, Error>;

/// The agent's replies to one poll.
#[derive(Debug)]
pub(crate) struct Poll {
    pub(crate) began: Instant,
    pub(crate) began_ms: i64,
    pub(crate) settings: Option<Settings>,
    /// This is `None` if they were not requested. They are read before the state, so the state knows them
    /// all.
    pub(crate) containers: Option<ContainersReply>,
    /// The route that gave the containers.
    pub(crate) listing: Listing,
    /// Ended tasks have their reason and message the first time that they appear.
    pub(crate) state: Result<State, Error>,
    /// The v1 API wants credentials or forbids our calls.
    pub(crate) v1_refusal: Option<Error>,
    /// This finding names the requests that are no longer sent.
    pub(crate) withheld: Option<Finding>,
}

/// A task's framework, its id, and the time of the status that ended it.
type TaskEnd = (String, String, Option<i64>);

pub(crate) struct Poller {
    agent: Agent,
    withheld: Withheld,
    settings: Option<Settings>,
    agent_started_at_ms: Option<i64>,
    predates_clusterd: bool,
    listing: Listing,
    /// The routes that the agent lacks or refuses.
    missing_listings: Vec<Listing>,
    v1_refusal: Option<Error>,
    has_get_state: bool,
    /// When the better routes are tried again.
    retry_at: Instant,
    /// Hashes of the endings in the last state whose reasons have been asked for.
    ends_with_reasons: HashSet<u64>,
}

impl Poller {
    /// The requests that the agent has dropped are remembered in the state directory, if there is one.
    pub(crate) fn new(agent: Agent, state_dir: Option<&Path>) -> Self {
        Self {
            withheld: Withheld::new(agent.address().clone(), state_dir),
            agent,
            settings: None,
            agent_started_at_ms: None,
            predates_clusterd: false,
            listing: Listing::Containers,
            missing_listings: Vec::new(),
            v1_refusal: None,
            has_get_state: true,
            retry_at: Instant::now(),
            ends_with_reasons: HashSet::new(),
        }
    }

    pub(crate) async fn poll(&mut self, with_containers: bool) -> Poll {
        let (began, began_ms) = (Instant::now(), now_ms());
        if began >= self.retry_at {
            self.retry_at = began + RETRY_INTERVAL;
            (self.missing_listings, self.has_get_state) = (Vec::new(), true);
        }
        let (containers, state) = self.fetch(with_containers).await;
        Poll {
            began,
            began_ms,
            settings: self.settings.clone().or_else(|| Some(state.as_ref().ok()?.flags.clone()?.into())),
            containers,
            listing: self.listing,
            state,
            v1_refusal: self.v1_refusal.clone(),
            withheld: self.withheld.finding(),
        }
    }

    /// Every poll begins with `/flags`. It shows that the agent is up, so that a connection which is
    /// dropped later can be put down to its request, and that the agent has not come back with Docker.
    async fn fetch(&mut self, with_containers: bool) -> (Option<ContainersReply>, Result<State, Error>) {
        let lacks_docker = match self.agent.settings().await {
            Ok(settings) => !self.settings.insert(settings).flags.has_docker(),
            // A master is asked for nothing more: its state can be very large.
            Err(error) if aborts_poll(&error) => {
                return (with_containers.then(|| Err(error.clone())), Err(error));
            }
            Err(_) => false,
        };
        self.withheld.begin_poll().await;
        let containers = if with_containers { Some(self.containers(lacks_docker).await) } else { None };
        let mut state = self.withheld.send(Request::State, self.agent.state()).await;
        if let Ok(state) = &mut state {
            self.detect_restart(state);
            self.fetch_end_reasons(state).await;
        }
        (containers, state)
    }

    /// A restarted agent can have other routes and another version.
    fn detect_restart(&mut self, state: &State) {
        self.predates_clusterd = predates_clusterd(state);
        let before = std::mem::replace(&mut self.agent_started_at_ms, state.started_at_ms);
        if before.is_some() && before != state.started_at_ms {
            self.retry_at = Instant::now();
        }
    }

    /// The agent may have been upgraded since the last poll.
    async fn still_predates_clusterd(&mut self) -> bool {
        let state = self.withheld.send(Request::State, self.agent.state()).await;
        state.is_ok_and(|state| predates_clusterd(&state))
    }

    /// The routes that are safe to ask, best first. `GET_CONTAINERS` aborts Clusterd over a Docker
    /// container without a timestamp (0.7), or one with a nested session (after 0.9.0).
    fn listings(&self, lacks_docker: bool) -> &'static [Listing] {
        use Listing::{Containers, GetContainers, Statistics};
        match (lacks_docker, self.predates_clusterd) {
            (true, _) => &[GetContainers, Containers, Statistics],
            // It costs a second request for the state, so it is for where nothing else answers.
            (false, true) => &[Containers, Statistics, GetContainers],
            (false, false) => &[Containers, Statistics],
        }
    }

    async fn containers(&mut self, lacks_docker: bool) -> ContainersReply {
        let mut listings = self.listings(lacks_docker).to_vec();
        listings.sort_by_key(|listing| self.missing_listings.contains(listing));
        let (mut failed, mut errors) = (Vec::new(), Vec::new());
        for listing in listings {
            if listing == Listing::GetContainers && !lacks_docker && !self.still_predates_clusterd().await {
                continue;
            }
            match self.withheld.send(Request::Containers(listing), self.agent.containers(listing)).await {
                Ok(containers) => {
                    // Routes count as missing only now, since an agent that is starting answers 404 to
                    // everything.
                    self.missing_listings.extend(failed);
                    self.missing_listings.retain(|missing| *missing != listing);
                    self.v1_refusal.take_if(|_| listing == Listing::GetContainers);
                    self.listing = listing;
                    return Ok(containers);
                }
                Err(error) if aborts_poll(&error) => return Err(error),
                Err(error) => {
                    if listing == Listing::GetContainers && is_refusal(&error) {
                        self.v1_refusal = Some(error.clone());
                    }
                    if means_route_is_missing(&error) {
                        failed.push(listing);
                    }
                    errors.push(error);
                }
            }
        }
        Err(errors.pop().expect("there is always a listing to try"))
    }

    /// Only `GET_STATE` says why a task ended, so it is called when one has newly done so.
    async fn fetch_end_reasons(&mut self, state: &mut State) {
        let executors = state.frameworks.iter_mut().flat_map(|framework| &mut framework.executors);
        let tasks = executors.flat_map(|executor| &mut executor.tasks);
        let ended: Vec<_> = tasks.filter_map(|task| Some((ending(task)?, task))).collect();
        let hashes: HashSet<_> = ended.iter().map(|(ending, _)| hash(ending)).collect();
        if !self.has_get_state || hashes.is_subset(&self.ends_with_reasons) {
            return;
        }
        let tasks = match self.withheld.send(Request::Tasks, self.agent.tasks()).await {
            Ok(tasks) => tasks,
            Err(error) => {
                self.has_get_state = !means_route_is_missing(&error);
                self.v1_refusal = Some(error).filter(is_refusal).or(self.v1_refusal.take());
                return;
            }
        };
        let detailed: HashMap<_, _> =
            tasks.iter().filter_map(|task| Some((ending(task)?, task.ending()?))).collect();
        for (ending, task) in ended {
            if let Some((status, detail)) = task.statuses.last_mut().zip(detailed.get(&ending)) {
                (status.reason, status.message) = (detail.reason.clone(), detail.message.clone());
            }
        }
        (self.ends_with_reasons, self.v1_refusal) = (hashes, None);
    }
}

fn ending(task: &Task) -> Option<TaskEnd> {
    Some((task.framework_id.clone(), task.id.clone(), task.ending()?.time_ms))
}

fn predates_clusterd(state: &State) -> bool {
    version(&state.version).is_some_and(|version| version < FIRST_CLUSTERD)
}

/// The major and minor number of a version such as `1.11.0`.
pub(crate) fn version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

fn hash(ending: &TaskEnd) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(ending)
}

#[cfg(test)]
mod tests;
