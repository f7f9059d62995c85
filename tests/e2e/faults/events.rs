//! A subscriber to runs' events and a webhook's receiver, which both listen all along.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use serde_json::Value;
use sidelight_proto::json::from_value;
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::task_service_client::TaskServiceClient;
use sidelight_proto::v1::{EventType, RunEvent, WatchRunsRequest};
use sidelight_tests::until;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::faults::client::{Client, channel};

/// The subscriber drops a stream that has been quiet for this long, and resumes at the next aggregator.
const PATIENCE: Duration = Duration::from_secs(2);
/// The receiver refuses every so many requests.
const REFUSED_EVERY: usize = 7;

type Heard = Arc<Mutex<Vec<RunEvent>>>;

pub(crate) struct EventWitness {
    /// For the aggregators' `--webhooks`.
    file: NamedTempFile,
    posted: Heard,
    streamed: Heard,
    tasks: Vec<AbortOnDropHandle<()>>,
}

impl EventWitness {
    pub(crate) async fn start() -> Self {
        let (listener, file) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), NamedTempFile::new().unwrap());
        let settings = "secret = 'key'\nonly_failed = false\nmax_requests_per_minute = 600";
        std::fs::write(
            &file,
            format!("[all]\nurl = 'http://{}'\n{settings}", listener.local_addr().unwrap()),
        )
        .unwrap();
        let (posted, requests) = (Heard::default(), Arc::new(Mutex::new(0)));
        let kept = posted.clone();
        let receive = async move |body: String| {
            let mut requests = requests.lock().unwrap();
            *requests += 1;
            if *requests % REFUSED_EVERY == 0 {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            let events = serde_json::from_str::<Value>(&body).unwrap()["events"].take();
            let events =
                events.as_array().unwrap().iter().map(|event| from_value::<RunEvent>(event.clone()).unwrap());
            kept.lock().unwrap().extend(events);
            StatusCode::OK
        };
        let serving = tokio::spawn(async {
            axum::serve(listener, axum::Router::new().fallback(receive)).await.unwrap()
        });
        Self { file, posted, streamed: Heard::default(), tasks: vec![AbortOnDropHandle::new(serving)] }
    }

    pub(crate) fn aggregator_flags(&self) -> [String; 2] {
        ["--webhooks".into(), self.file.path().display().to_string()]
    }

    pub(crate) fn subscribe(&mut self, urls: Vec<String>) {
        self.tasks.push(AbortOnDropHandle::new(tokio::spawn(keep_listening(urls, self.streamed.clone()))));
    }

    /// Every stored run's start and end must have been streamed exactly once, and posted at least once.
    pub(crate) async fn audit(&self, client: &Client) {
        let runs = client.runs().await;
        for kind in [EventType::RunStarted, EventType::RunEnded] {
            let by_run = |heard: &Heard| {
                let mut ids = BTreeMap::<String, Vec<String>>::new();
                for event in heard.lock().unwrap().iter().filter(|event| event.r#type() == kind) {
                    ids.entry(event.run.as_ref().unwrap().container_id.clone())
                        .or_default()
                        .push(event.id.clone());
                }
                ids
            };
            let unheard = async || {
                let (streamed, posted) = (by_run(&self.streamed), by_run(&self.posted));
                Vec::from_iter(
                    runs.keys().filter(|id| !streamed.contains_key(*id) || !posted.contains_key(*id)),
                )
            };
            until(unheard, Vec::is_empty).await;
            let (streamed, posted) = (by_run(&self.streamed), by_run(&self.posted));
            for (run, ids) in &streamed {
                assert_eq!(ids.len(), 1, "{kind:?} of {run} was streamed as {ids:?}");
                assert_eq!(BTreeSet::from_iter(&posted[run]), BTreeSet::from_iter(ids), "{kind:?} of {run}");
            }
            let repeats = posted.values().map(|ids| ids.len() - 1).sum::<usize>();
            println!("{kind:?}: {} streamed once each, and posted with {repeats} repeats", streamed.len());
        }
    }
}

async fn keep_listening(urls: Vec<String>, heard: Heard) {
    let mut request = WatchRunsRequest { since: Some(from_ms(1)), ..Default::default() };
    for url in urls.iter().cycle() {
        let mut client = TaskServiceClient::new(channel(url));
        if let Ok(Ok(mut responses)) = timeout(PATIENCE, client.watch_runs(request.clone())).await {
            while let Ok(Ok(Some(response))) = timeout(PATIENCE, responses.get_mut().message()).await {
                request.cursor = response.cursor;
                heard.lock().unwrap().extend(response.event);
            }
        }
        sleep(Duration::from_millis(50)).await;
    }
}
