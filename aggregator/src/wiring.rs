//! Builds each service from the handles that it uses, and starts the work in the background.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sidelight_mesos::master::Follower;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::access::Access;
use crate::api::descriptors::Places;
use crate::api::metrics::graphite::{self, PushFailure};
use crate::api::metrics::{self, Exporter};
use crate::api::services::Services;
use crate::ingest::{Committer, Ingest};
use crate::jobs;
use crate::jobs::compactor::Compactor;
use crate::jobs::follow::PeerFollower;
use crate::jobs::heartbeat::{self, Heartbeat};
use crate::model::config::Config;
use crate::model::config::graphite::GraphiteConfig;
use crate::model::error::StoreError;
use crate::query::concurrency::ConcurrencyLimits;
use crate::query::diagnosis::Diagnosis;
use crate::query::output::OutputQueries;
use crate::query::queries::Queries;
use crate::state::cluster::{self, Cluster, MasterFollower};
use crate::state::disk::Disk;
use crate::state::findings::Findings;
use crate::state::fleet::Fleet;
use crate::state::history::History;
use crate::state::live::{self, Live};
use crate::state::output::relay::RelayWorker;
use crate::state::output::{self, Output};
use crate::state::overview::{self, Overview};
use crate::store::duties::Duty;
use crate::store::{Result, Store};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The store and all that memory holds. It lives only while the aggregator starts.
pub(crate) struct Handles {
    config: Arc<Config>,
    store: Store,
    live: Arc<Live>,
    cluster: Arc<Cluster>,
    fleet: Arc<Fleet>,
    overview: Arc<Overview>,
    history: Arc<History>,
    output: Arc<Output>,
    disk: Arc<Disk>,
    shutdown: CancellationToken,
    tasks: TaskTracker,
}

impl Handles {
    pub(crate) async fn open(config: Config) -> Result<Self> {
        let (store, live, output) = open_store(&config).await?;
        Ok(Self {
            config: Arc::new(config),
            fleet: Arc::new(Fleet::new(store.is_shared())),
            store,
            live: Arc::new(live),
            output: Arc::new(output),
            cluster: Arc::default(),
            overview: Arc::default(),
            history: Arc::default(),
            disk: Arc::default(),
            shutdown: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// What the port serves, and the findings that the heartbeat passes on too.
    pub(crate) fn services(&self, access: Access) -> (Arc<Services>, Arc<Findings>) {
        let (access, places) = (Arc::new(access), Arc::new(Places::of_this_process()));
        let queries = Arc::new(Queries {
            config: self.config.clone(),
            store: self.store.clone(),
            live: self.live.clone(),
            cluster: self.cluster.clone(),
            fleet: self.fleet.clone(),
            overview: self.overview.clone(),
            history: self.history.clone(),
            shutdown: self.shutdown.clone(),
            limits: ConcurrencyLimits::default(),
        });
        let output = Arc::new(OutputQueries {
            config: self.config.clone(),
            store: self.store.clone(),
            live: self.live.clone(),
            cluster: self.cluster.clone(),
            fleet: self.fleet.clone(),
            output: self.output.clone(),
            shutdown: self.shutdown.clone(),
        });
        let ingest = Arc::new(Ingest {
            config: self.config.clone(),
            store: self.store.clone(),
            live: self.live.clone(),
            overview: self.overview.clone(),
            output: self.output.clone(),
            disk: self.disk.clone(),
            fleet: self.fleet.clone(),
            shutdown: self.shutdown.clone(),
            tasks: self.tasks.clone(),
            committer: Committer::start(self.store.clone()),
            troubles: Arc::default(),
            foreign_runs: Arc::default(),
        });
        let exporter = Arc::new(Exporter {
            queries: queries.clone(),
            output: self.output.clone(),
            counters: Arc::default(),
            graphite_failure: Arc::default(),
        });
        let findings =
            self.findings(&ingest, access.clone(), places.clone(), exporter.graphite_failure.clone());
        let counters = exporter.counters.clone();
        let diagnosis = Diagnosis {
            queries: queries.clone(),
            findings: findings.clone(),
            of_metrics: Box::new(move |agents| counters.limit_finding(agents)),
        };
        let services = Services {
            config: self.config.clone(),
            store: self.store.clone(),
            fleet: self.fleet.clone(),
            shutdown: self.shutdown.clone(),
            tasks: self.tasks.clone(),
            access,
            places,
            queries,
            output,
            diagnosis,
            exporter,
            ingest,
        };
        (Arc::new(services), findings)
    }

    fn findings(
        &self,
        ingest: &Ingest,
        access: Arc<Access>,
        places: Arc<Places>,
        graphite: Arc<PushFailure>,
    ) -> Arc<Findings> {
        let fleet = self.fleet.clone();
        let of_api = move || {
            let of_graphite = graphite.finding().filter(|_| fleet.holds(Duty::Graphite));
            places.finding().into_iter().chain(of_graphite).chain(access.findings()).collect()
        };
        Arc::new(Findings {
            store: self.store.clone(),
            fleet: self.fleet.clone(),
            cluster: self.cluster.clone(),
            disk: self.disk.clone(),
            history: self.history.clone(),
            output: self.output.clone(),
            troubles: ingest.troubles.clone(),
            foreign_runs: ingest.foreign_runs.clone(),
            of_api: Box::new(of_api),
        })
    }

    pub(crate) fn compactor(&self) -> Arc<Compactor> {
        Arc::new(Compactor {
            config: self.config.clone(),
            store: self.store.clone(),
            live: self.live.clone(),
            history: self.history.clone(),
            output: self.output.clone(),
            disk: self.disk.clone(),
            shutdown: self.shutdown.clone(),
        })
    }

    pub(crate) async fn join_fleet(&self, findings: Arc<Findings>, address: SocketAddr) {
        let service = Heartbeat {
            config: self.config.clone(),
            store: self.store.clone(),
            fleet: self.fleet.clone(),
            cluster: self.cluster.clone(),
            output: self.output.clone(),
            shutdown: self.shutdown.clone(),
            tasks: self.tasks.clone(),
            findings,
        };
        heartbeat::start(&Arc::new(service), address).await;
    }

    /// Keeps memory up with the clock, the store, the other aggregators and the master.
    pub(crate) fn spawn_followers(&self, master: Option<Follower>) {
        let Self { store, live, output, shutdown, tasks, .. } = self;
        tasks.spawn(live::tidy(live.clone(), store.clone(), shutdown.clone()));
        tasks.spawn(overview::refresh_regularly(self.overview.clone(), live.clone(), shutdown.clone()));
        tasks.spawn(output::feed::run(output.clone(), store.clone(), shutdown.clone(), live.subscribe()));
        if store.is_shared() {
            let peers = PeerFollower {
                store: self.store.clone(),
                live: self.live.clone(),
                overview: self.overview.clone(),
                shutdown: self.shutdown.clone(),
            };
            tasks.spawn(jobs::follow::follow(Arc::new(peers)));
            let relay = RelayWorker {
                store: self.store.clone(),
                fleet: self.fleet.clone(),
                output: self.output.clone(),
                shutdown: self.shutdown.clone(),
                tasks: self.tasks.clone(),
            };
            tasks.spawn(output::relay::run(Arc::new(relay)));
            tasks.spawn(output::others::forget_expired_damage(
                output.clone(),
                store.clone(),
                shutdown.clone(),
            ));
        }
        if let Some(master) = master {
            let service = MasterFollower {
                store: self.store.clone(),
                live: self.live.clone(),
                cluster: self.cluster.clone(),
                fleet: self.fleet.clone(),
                shutdown: self.shutdown.clone(),
            };
            tasks.spawn(cluster::follow(Arc::new(service), master));
        }
    }

    pub(crate) fn spawn_compaction(&self, compactor: &Arc<Compactor>) {
        self.spawn_duty(Duty::Output, compactor, jobs::output::run);
        self.spawn_duty(Duty::History, compactor, jobs::history::run_compaction);
        self.spawn_duty(Duty::Sums, compactor, jobs::history::take_sums_between_rounds);
    }

    /// `push_to` is the settings for Graphite, with the address that they give.
    pub(crate) fn spawn_exports(&self, exporter: &Arc<Exporter>, push_to: Option<(GraphiteConfig, String)>) {
        self.tasks.spawn(metrics::collect_regularly(exporter.clone()));
        if let Some((to, address)) = push_to {
            let push = move |exporter| graphite::push_regularly(exporter, to.clone(), address.clone());
            self.spawn_duty(Duty::Graphite, exporter, push);
        }
    }

    fn spawn_duty<S: Send + Sync + 'static, F: Future<Output = ()> + Send + 'static>(
        &self,
        duty: Duty,
        service: &Arc<S>,
        work: impl Fn(Arc<S>) -> F + Send + 'static,
    ) {
        let service = service.clone();
        self.tasks
            .spawn(self.fleet.clone().run_duty(duty, self.shutdown.clone(), move || work(service.clone())));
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
