//! A sidecar's delivery with nothing behind it, so that one process can play thousands of agents.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::{AgentStatus, Identity, RunRecord, UsageBatch};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;
use crate::delivery::{AgentSnapshot, MAX_HOLD, Pusher, Spool};
use crate::link::Link;
pub use crate::output::simulation::OutputDelivery;
use crate::runs::{Event, Inbox};

/// The spool, the usage stream and the choice of aggregator. The spool stays in memory, as when its disk is full.
pub struct UsageDelivery {
    link: Link,
    spool: Arc<Mutex<Spool>>,
    appended: watch::Sender<u64>,
    snapshot: watch::Sender<AgentSnapshot>,
    _pushing: AbortOnDropHandle<()>,
}

impl UsageDelivery {
    /// `live_runs` gives the runs for each hello.
    pub fn start(
        aggregators: &str,
        identity: Identity,
        status: AgentStatus,
        live_runs: impl Fn() -> Vec<RunRecord> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let link = Link::new(aggregators, Default::default()).map_err(Error::new)?;
        let spool = Arc::new(Mutex::new(Spool::in_memory()));
        let snapshot = watch::Sender::new(AgentSnapshot { identity, status, ..AgentSnapshot::default() });
        let appended = watch::Sender::new(0);
        let pusher = Pusher {
            link: link.clone(),
            spool: spool.clone(),
            snapshot: snapshot.subscribe(),
            appended: appended.subscribe(),
            tracker: Inbox::calling(move |event| {
                if let Event::Hello(reply) = event {
                    let _ = reply.send(live_runs());
                }
            }),
            interval: Duration::from_secs(1),
            first_sequence: 1,
            max_hold: MAX_HOLD,
        };
        let _pushing = AbortOnDropHandle::new(tokio::spawn(pusher.run()));
        Ok(Self { link, spool, appended, snapshot, _pushing })
    }

    pub fn append(&self, batch: UsageBatch) {
        let sequence = batch.sequence;
        self.spool.lock().append(batch);
        self.appended.send_replace(sequence);
    }

    /// The newest batch that is on the aggregator's disk.
    pub fn acknowledged(&self) -> u64 {
        self.spool.lock().acknowledged
    }

    /// The output stream of the same sidecar.
    pub fn output(&self) -> OutputDelivery {
        OutputDelivery::start(self.link.clone(), self.snapshot.borrow().identity.clone())
    }
}
