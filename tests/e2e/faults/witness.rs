//! A user who reads all along, and so knows what the store has already given out.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use sidelight_proto::time::from_ms;
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::read_output_response::Event as Read;
use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::{Run, SubscribeOutputRequest};
use sidelight_tests::{Output, until};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use crate::faults::client::Client;
use crate::faults::rig::Rig;

/// A subscriber with somewhere else to go pings after so much silence, and waits as long for the answer.
const PATIENCE: Duration = Duration::from_secs(3);

/// What one subscriber has been given, through all its reconnections.
#[derive(Default)]
pub(crate) struct Heard {
    pub(crate) cursor: String,
    /// Each run's `stdout`.
    pub(crate) outputs: HashMap<String, Output>,
    /// Why the store would not take the cursor back.
    pub(crate) refusal: Option<Status>,
    /// The place in its list of the aggregator that it heard from last.
    pub(crate) source: usize,
    /// How often it went on from its cursor at another aggregator.
    pub(crate) moves: usize,
}

pub(crate) struct Witness {
    pub(crate) heard: Arc<Mutex<Heard>>,
    runs: BTreeMap<String, Run>,
    /// When it first saw the end of each run in the store.
    pub(crate) ends_seen: HashMap<String, SystemTime>,
    recall: Arc<Notify>,
    _listening: AbortOnDropHandle<()>,
}

impl Witness {
    pub(crate) fn start(rig: &Rig) -> Self {
        Self::among(vec![rig.front.url.clone()])
    }

    /// It begins with the first aggregator, and tries the next after each failure.
    pub(crate) fn among(urls: Vec<String>) -> Self {
        let (heard, recall) = (Arc::<Mutex<Heard>>::default(), Arc::new(Notify::new()));
        let listening = tokio::spawn(keep_listening(urls, heard.clone(), recall.clone()));
        Self {
            heard,
            runs: BTreeMap::new(),
            ends_seen: HashMap::new(),
            recall,
            _listening: AbortOnDropHandle::new(listening),
        }
    }

    /// Sends it back to its first aggregator, and waits until it has heard from there.
    pub(crate) async fn recall(&self) {
        let is_back = async || self.heard.lock().unwrap().source == 0;
        while !is_back().await {
            self.recall.notify_one();
            let _ = tokio::time::timeout(PATIENCE, until(is_back, |is_back| *is_back)).await;
        }
    }

    /// Checks that the store has taken back nothing that it has shown.
    pub(crate) async fn look(&mut self, client: &Client) {
        let runs = client.runs().await;
        for (id, before) in &self.runs {
            let now = runs.get(id).unwrap_or_else(|| panic!("a run was lost: {before:?}"));
            // A run that was unmeasured may yet get its figure from a spool that is delivered late.
            let is_same = now.ended_at == before.ended_at
                && (before.cpu_seconds.is_none() || now.cpu_seconds == before.cpu_seconds);
            assert!(before.ended_at.is_none() || is_same, "an ended run changed from {before:?} to {now:?}");
        }
        for run in runs.values().filter(|run| run.ended_at.is_some()) {
            self.ends_seen.entry(run.container_id.clone()).or_insert_with(SystemTime::now);
        }
        self.runs = runs;
        let refusal = self.heard.lock().unwrap().refusal.clone();
        assert!(refusal.is_none(), "output was lost after a subscriber had it: {refusal:?}");
    }

    /// Waits until the subscriber has heard the end of each of these runs.
    pub(crate) async fn until_ended(&self, ids: &[&String]) {
        let unended = async || {
            let heard = self.heard.lock().unwrap();
            let has_ended = |id: &String| heard.outputs.get(id).is_some_and(|output| output.end.is_some());
            let describe = |id: &&String| {
                (
                    id.to_string(),
                    self.runs.get(*id).cloned(),
                    heard.outputs.get(*id).map(|output| output.bytes.len()),
                )
            };
            ids.iter().filter(|id| !has_ended(id)).map(describe).collect::<Vec<_>>()
        };
        until(unended, Vec::is_empty).await;
    }
}

async fn keep_listening(urls: Vec<String>, heard: Arc<Mutex<Heard>>, recall: Arc<Notify>) {
    let mut source = 0;
    loop {
        let outcome = tokio::select! {
            outcome = listen(&urls, source, &heard) => outcome,
            () = recall.notified() => {
                source = 0;
                continue;
            }
        };
        source = (source + 1) % urls.len();
        match outcome {
            Err(status) if matches!(status.code(), Code::OutOfRange | Code::FailedPrecondition) => {
                heard.lock().unwrap().refusal = Some(status);
                return;
            }
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn listen(urls: &[String], source: usize, heard: &Mutex<Heard>) -> Result<(), Status> {
    let mut endpoint = Endpoint::from_shared(urls[source].clone()).unwrap();
    if urls.len() > 1 {
        endpoint = endpoint
            .http2_keep_alive_interval(PATIENCE)
            .keep_alive_timeout(PATIENCE)
            .keep_alive_while_idle(true);
    }
    let cursor = heard.lock().unwrap().cursor.clone();
    let since = cursor.is_empty().then(|| from_ms(1));
    let request = SubscribeOutputRequest { cursor, since, file: vec!["stdout".into()], ..Default::default() };
    let mut responses =
        OutputServiceClient::new(endpoint.connect_lazy()).subscribe_output(request).await?.into_inner();
    while let Some(response) = responses.message().await? {
        let mut heard = heard.lock().unwrap();
        heard.moves += usize::from(heard.source != source && !heard.cursor.is_empty());
        (heard.cursor, heard.source) = (response.cursor, source);
        let Some((source, event)) = response.source.zip(response.event) else { continue };
        // It panics at a repeat or a hole, which poisons the lock and so fails the test.
        heard.outputs.entry(source.container_id).or_default().add(match event {
            Event::Data(data) => Read::Data(data),
            Event::Gap(gap) => Read::Gap(gap),
            Event::End(end) => Read::End(end),
        });
    }
    Ok(())
}
