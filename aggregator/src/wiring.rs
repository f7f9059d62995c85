//! Builds each service from the handles that it uses, and starts the work in the background.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use sidelight_mesos::master::Follower;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::access::{self, Access};
use crate::api::connection_limit::ConnectionLimit;
use crate::api::metrics::graphite::{self, PushFailure};
use crate::api::metrics::{Counters, Exporter, RoutingLabels};
use crate::api::services::Services;
use crate::api::webhooks::{self, Webhook};
use crate::ingest::{Ingest, Writers};
use crate::jobs::follow::PeerFollower;
use crate::jobs::heartbeat::Heartbeat;
use crate::jobs::master::MasterFollower;
use crate::jobs::relay::RelayWorker;
use crate::jobs::{self, Compactor};
use crate::model::{AppRules, Config, GraphiteConfig, Prices, Result, StoreError};
use crate::query::concurrency::ConcurrencyLimits;
use crate::query::events::settle::{self, EventKeeper};
use crate::query::{self, Diagnosis, OutputQueries, Queries};
use crate::state::{
    Cluster, Disk, EventFeed, Findings, ForeignRuns, History, Live, Output, Peers, TroubleReports,
    UsageCache, live, usage_cache,
};
use crate::store::{Duty, Store};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Builds a service from clones of the named handles, and from any further fields after the semicolon.
macro_rules! service {
    ($handles:ident => $service:ident { $($handle:ident),* $(; $($fields:tt)*)? }) => {
        $service { $($handle: $handles.$handle.clone(),)* $($($fields)*)? }
    };
}

/// The store and all that memory holds. It lives only while the aggregator starts.
pub(crate) struct Handles {
    config: Arc<Config>,
    apps: Arc<AppRules>,
    prices: Arc<Prices>,
    store: Store,
    live: Arc<Live>,
    cluster: Arc<Cluster>,
    peers: Arc<Peers>,
    usage_cache: Arc<UsageCache>,
    history: Arc<History>,
    output: Arc<Output>,
    disk: Arc<Disk>,
    trouble_reports: Arc<TroubleReports>,
    foreign_runs: Arc<ForeignRuns>,
    counters: Arc<Counters>,
    events: Arc<EventFeed>,
    graphite_failure: Arc<PushFailure>,
    webhook_troubles: Arc<webhooks::Troubles>,
    shutdown: CancellationToken,
    tasks: TaskTracker,
}

impl Handles {
    pub(crate) async fn open(config: Config, apps: AppRules, prices: Prices) -> Result<Self> {
        let (store, live, output) = open_store(&config).await?;
        Ok(Self {
            config: Arc::new(config),
            apps: Arc::new(apps),
            prices: Arc::new(prices),
            peers: Arc::new(Peers::new(store.is_shared())),
            store,
            live: Arc::new(live),
            output: Arc::new(output),
            cluster: Arc::default(),
            usage_cache: Arc::default(),
            history: Arc::default(),
            disk: Arc::default(),
            trouble_reports: Arc::default(),
            foreign_runs: Arc::new(ForeignRuns::new()),
            counters: Arc::default(),
            events: Arc::default(),
            graphite_failure: Arc::default(),
            webhook_troubles: Arc::default(),
            shutdown: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// What the port serves.
    pub(crate) fn services(&self, access: Access, routing: RoutingLabels) -> Arc<Services> {
        let (access, connection_limit) = (Arc::new(access), Arc::new(ConnectionLimit::of_this_process()));
        let queries = Arc::new(service!(self => Queries {
            config, prices, store, live, cluster, peers, usage_cache, history, events, shutdown;
            limits: ConcurrencyLimits::default(), cluster_cache: Default::default(),
        }));
        let output =
            service!(self => OutputQueries { config, store, live, cluster, peers, output, shutdown });
        let ingest = Arc::new(service!(self => Ingest {
            config, apps, store, live, usage_cache, output, disk, peers, trouble_reports, foreign_runs, shutdown, tasks;
            writers: Writers::start(&self.config, &self.store, self.live.clone()),
        }));
        let exporter = Arc::new(service!(self => Exporter {
            output, counters;
            queries: queries.clone(), failures: Default::default(), routing,
        }));
        let counters = self.counters.clone();
        let diagnosis = Diagnosis {
            queries: queries.clone(),
            findings: self.findings(access.clone(), connection_limit.clone()),
            metrics_finding: Box::new(move |agents| counters.limit_finding(agents)),
        };
        Arc::new(service!(self => Services {
            config, store, peers, shutdown, tasks;
            access, connection_limit, queries, output: Arc::new(output), diagnosis, exporter, ingest,
        }))
    }

    fn findings(&self, access: Arc<Access>, connection_limit: Arc<ConnectionLimit>) -> Arc<Findings> {
        let (peers, graphite) = (self.peers.clone(), self.graphite_failure.clone());
        let (events, webhooks) = (self.events.clone(), self.webhook_troubles.clone());
        let api_findings = move || {
            let of_graphite = graphite.finding().filter(|_| peers.holds(Duty::Graphite));
            let of_webhooks = webhooks.findings().into_iter().filter(|_| peers.holds(Duty::Webhooks));
            let of_events = events.finding().filter(|_| peers.holds(Duty::Events));
            let of_exports = of_graphite.into_iter().chain(of_webhooks).chain(of_events);
            connection_limit.finding().into_iter().chain(of_exports).chain(access.findings()).collect()
        };
        Arc::new(service!(self => Findings {
            store, peers, cluster, disk, history, output, trouble_reports, foreign_runs;
            api_findings: Box::new(api_findings),
        }))
    }

    pub(crate) fn compactor(&self) -> Arc<Compactor> {
        Arc::new(service!(self => Compactor { config, store, live, history, output, disk, shutdown }))
    }

    /// On a shared store, starts all that keeps this aggregator in touch with the others.
    pub(crate) async fn join_peers(&self, findings: Arc<Findings>, port: u16) {
        if !self.store.is_shared() {
            return;
        }
        let heartbeat = service!(self => Heartbeat {
            config, store, peers, cluster, output;
            findings, member: Default::default(),
        });
        self.tasks.spawn(heartbeat.run(port, self.shutdown.clone()));
        self.peers.await_joining().await;
        self.spawn(jobs::follow::follow(service!(self => PeerFollower { config, store, live, usage_cache })));
        let relay = service!(self => RelayWorker { store, peers, output, shutdown, tasks });
        self.spawn(jobs::relay::run(Arc::new(relay)));
        self.spawn(settle::follow_log(self.store.clone(), self.events.clone()));
        self.spawn(jobs::output::forget_expired_damage(self.output.clone(), self.store.clone()));
    }

    /// Keeps memory up with the clock, the store, the master and the files of the access settings.
    pub(crate) fn spawn_followers(&self, master: Option<Follower>, services: &Services) {
        let Self { store, live, output, usage_cache, .. } = self;
        self.spawn(live::maintain(live.clone(), store.clone()));
        self.spawn(usage_cache::refresh_regularly(
            usage_cache.clone(),
            live.clone(),
            self.cluster.clone(),
            self.config.flush_interval,
        ));
        self.spawn(query::cluster::refresh_regularly(services.queries.clone()));
        self.spawn(jobs::notify::run(output.clone(), store.clone(), live.subscribe()));
        self.spawn(access::reload_regularly(services.access.clone()));
        if let Some(master) = master {
            let service = service!(self => MasterFollower { apps, store, live, cluster, peers });
            self.spawn(jobs::master::follow(Arc::new(service), master));
        }
    }

    pub(crate) fn spawn_compaction(&self, compactor: &Arc<Compactor>) {
        self.spawn_duty(Duty::Output, compactor, jobs::output::run);
        self.spawn_duty(Duty::History, compactor, jobs::history::run_compaction);
        self.spawn_duty(Duty::Sums, compactor, jobs::history::take_sums_between_rounds);
    }

    /// Keeps the log of events, and posts them to the webhooks.
    pub(crate) fn spawn_events(&self, services: &Services, hooks: Vec<Webhook>) {
        let keeper = service!(self => EventKeeper { events; queries: services.output.clone() });
        self.spawn_duty(Duty::Events, &Arc::new(keeper), settle::keep_log);
        if !hooks.is_empty() {
            let (queries, troubles) = (services.queries.clone(), self.webhook_troubles.clone());
            let poster = webhooks::Poster { queries, troubles, hooks };
            self.spawn_duty(Duty::Webhooks, &Arc::new(poster), webhooks::post_all);
        }
    }

    /// `push_to` is the settings for Graphite, with the address that they give.
    pub(crate) fn spawn_exports(&self, exporter: &Arc<Exporter>, push_to: Option<(GraphiteConfig, String)>) {
        self.spawn(self.counters.clone().collect_regularly(self.live.clone()));
        if let Some((to, address)) = push_to {
            let failure = self.graphite_failure.clone();
            let push = move |exporter| {
                graphite::push_regularly(exporter, to.clone(), address.clone(), failure.clone())
            };
            self.spawn_duty(Duty::Graphite, exporter, push);
        }
    }

    /// Runs a task that is dropped at shutdown.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.shutdown.clone().run_until_cancelled_owned(task.boxed()));
    }

    /// Runs `work` whenever this aggregator holds the duty. It must return by itself at shutdown.
    fn spawn_duty<S: Send + Sync + 'static, F: Future<Output = ()> + Send + 'static>(
        &self,
        duty: Duty,
        service: &Arc<S>,
        work: impl Fn(Arc<S>) -> F + Send + 'static,
    ) {
        let service = service.clone();
        let work = move || work(service.clone());
        self.tasks.spawn(self.peers.clone().run_duty(duty, self.shutdown.clone(), work).boxed());
    }
}

/// The store, and what memory holds of it. Only an error that waiting cannot mend is returned.
async fn open_store(config: &Config) -> Result<(Store, Live, Output)> {
    let mut last_cause = String::new();
    loop {
        match try_open(config).await {
            Err(StoreError::Unavailable(cause)) if cause != last_cause => {
                tracing::error!(%cause, "cannot start until the shared store answers; trying every second");
                last_cause = cause;
            }
            Err(StoreError::Unavailable(_)) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn try_open(config: &Config) -> Result<(Store, Live, Output)> {
    let store = match &config.shared_store {
        Some(shared) => Store::open_shared(shared).await?,
        None => Store::open(config.data_dir.clone()).await?,
    };
    let live = Live::restore(&store, config.forget_agents_after).await?;
    let output = Output::new(&store, &config.output).await?;
    Ok((store, live, output))
}
