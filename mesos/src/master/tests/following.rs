//! The follower against scripted masters on loopback.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::*;
use crate::credentials::Credentials;
use crate::master::{Follower, Masters, Pace, Trouble, Update};

const TIMEOUT: Duration = Duration::from_secs(60);
const LOGIN: &str = "Basic b3BzOmh1bnRlcjI=";

#[derive(Clone)]
struct Request {
    path: String,
    body: String,
    authorization: Option<String>,
}

struct Mock {
    address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// `answer` is also given the number of earlier requests for the same path.
    async fn start(answer: impl Fn(&Request, usize) -> Response + Clone + Send + Sync + 'static) -> Self {
        // The follower spaces requests out by how long they take, so no request may wait for the unpacking.
        LazyLock::force(&RECORDING);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = mock.requests.clone();
        let handler = async move |uri: Uri, headers: HeaderMap, body: String| {
            let authorization =
                headers.get(header::AUTHORIZATION).map(|value| value.to_str().unwrap().into());
            let request = Request { path: uri.path().into(), body, authorization };
            let mut requests = requests.lock().unwrap();
            let earlier = requests.iter().filter(|earlier| earlier.path == request.path).count();
            requests.push(request.clone());
            answer(&request, earlier)
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
        mock
    }

    async fn redirecting(location: String) -> Self {
        Self::start(move |_, _| redirect(&location)).await
    }

    fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn redirect(location: &str) -> Response {
    (StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, location)]).into_response()
}

fn subscribed(heartbeat_seconds: f64) -> String {
    let state = String::from_utf8_lossy(recorded("master/get-state.json"));
    let body = state.replacen('{', &format!(r#"{{"heartbeat_interval_seconds":{heartbeat_seconds},"#), 1);
    let record = format!(r#"{{"type":"SUBSCRIBED","subscribed":{body}}}"#);
    format!("{}\n{record}", record.len())
}

fn endless(start: impl Into<Vec<u8>>) -> Response {
    Body::from_stream(stream::iter([Ok::<_, Infallible>(start.into())]).chain(stream::pending()))
        .into_response()
}

fn leading(request: &Request, _: usize) -> Response {
    match request.path.as_str() {
        "/api/v1" if request.body == r#"{"type":"SUBSCRIBE"}"# => endless(subscribed(15.0)),
        "/master/state-summary" => recorded("frames/02/master/state-summary.json").into_response(),
        "/state" => recorded("master/state.json").into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

fn leading_with_auth(request: &Request, earlier: usize) -> Response {
    if request.authorization.as_deref() == Some(LOGIN) {
        leading(request, earlier)
    } else {
        StatusCode::UNAUTHORIZED.into_response()
    }
}

fn short_intervals() -> Pace {
    let interval = Duration::from_millis(10);
    Pace { summary: interval, poll: interval, retry: interval, ..Pace::default() }
}

struct TestFollower {
    updates: mpsc::Receiver<Update>,
}

impl TestFollower {
    fn start(masters: &str, credentials: Option<&str>, pace: Pace) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, credentials.unwrap_or_default()).unwrap();
        // Removing the file changes nothing once it has been read.
        let credentials =
            Credentials { basic_file: credentials.map(|_| file.path().into()), ..Default::default() };
        let (sender, updates) = mpsc::channel(1);
        tokio::spawn(Follower::new(Masters::parse(masters).unwrap(), credentials, pace).unwrap().run(sender));
        Self { updates }
    }

    async fn next<T>(&mut self, pick: impl Fn(Update) -> Option<T>) -> T {
        let search = async {
            loop {
                if let Some(found) = pick(self.updates.recv().await.unwrap()) {
                    return found;
                }
            }
        };
        tokio::time::timeout(TIMEOUT, search).await.expect("the update never came")
    }

    /// The next snapshot's leader, as host and port, and the view that it gives.
    async fn snapshot(&mut self) -> (String, View) {
        self.next(|update| match update {
            Update::Snapshot { leader, snapshot } => {
                Some((leader.url("").replace("http://", ""), view(snapshot)))
            }
            _ => None,
        })
        .await
    }

    async fn next_error(&mut self) -> String {
        self.next(|update| match update {
            Update::Lost(Trouble { cause, remedy }) => Some(format!("{cause}; {remedy}")),
            _ => None,
        })
        .await
    }
}

/// A port that is held, so that no other test gets it, but refuses connections.
fn closed_port() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

#[track_caller]
fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)) && !message.contains("hunter2"), "{message}");
}

#[tokio::test]
async fn both_forms_of_redirect_are_followed_with_the_body_sent_again() {
    for scheme in ["", "http:"] {
        let leader = Mock::start(leading).await;
        let standby = Mock::redirecting(format!("{scheme}//{}/master/api/v1", leader.address)).await;
        let (address, view) = TestFollower::start(&standby.address, None, short_intervals()).snapshot().await;
        assert_eq!((address, view.agents().len()), (leader.address.clone(), 2));
        assert_eq!(leader.requests()[0].body, r#"{"type":"SUBSCRIBE"}"#);
    }
}

#[tokio::test]
async fn a_redirect_loop_is_given_up_after_a_few_hops() {
    let looping = Mock::redirecting("/api/v1".into()).await;
    let trouble = TestFollower::start(&looping.address, None, Pace { retry: TIMEOUT, ..short_intervals() })
        .next_error()
        .await;
    assert_mentions(&trouble, &[&looping.address, "redirect"]);
    assert_eq!(looping.requests().len(), 4);
}

#[tokio::test]
async fn credentials_reach_listed_masters_after_a_redirect_and_no_one_else() {
    let leader = Mock::start(leading_with_auth).await;
    let standby = Mock::redirecting(format!("//{}", leader.address)).await;
    let trouble =
        TestFollower::start(&standby.address, Some("ops hunter2"), short_intervals()).next_error().await;
    assert_mentions(&trouble, &[&leader.address, "401", "add this address to --master"]);
    assert!(leader.requests().iter().all(|request| request.authorization.is_none()));
    assert_eq!(standby.requests()[0].authorization.as_deref(), Some(LOGIN));

    let both = format!("{},{}", standby.address, leader.address);
    assert_eq!(
        TestFollower::start(&both, Some("ops hunter2"), short_intervals()).snapshot().await.0,
        leader.address
    );
}

#[tokio::test]
async fn a_401_is_reported_as_one_even_when_another_master_is_down() {
    let (leader, (_held, down)) = (Mock::start(leading_with_auth).await, closed_port());
    let masters = format!("{down},{},{down}", leader.address);
    assert_mentions(
        &TestFollower::start(&masters, None, short_intervals()).next_error().await,
        &["401", "--master-credentials"],
    );
    let wrong = TestFollower::start(&masters, Some("dev hunter2"), short_intervals()).next_error().await;
    assert_mentions(&wrong, &["401", "check the principal"]);
}

#[tokio::test]
async fn a_master_that_refuses_only_its_stream_is_polled() {
    let master = Mock::start(|request, earlier| match request.path.as_str() {
        "/api/v1" => leading_with_auth(request, earlier),
        _ => leading(request, earlier),
    })
    .await;
    let mut follower = TestFollower::start(&master.address, None, short_intervals());
    assert_eq!(follower.snapshot().await.1.cluster_name(), "recorded");
    let error =
        follower.next(|update| if let Update::StreamRefused(why) = update { Some(why) } else { None }).await;
    assert_mentions(&error.cause, &["/api/v1", "401"]);
}

#[tokio::test]
async fn an_old_master_is_polled_again_and_again() {
    let master = Mock::start(|request, earlier| match (request.path.as_str(), earlier) {
        ("/master/state.json", 0) => recorded("master/state.json").into_response(),
        ("/master/state.json", _) => recorded("frames/14/master/state-summary.json").into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    })
    .await;
    let mut follower = TestFollower::start(&master.address, None, short_intervals());
    assert_eq!(agents(&follower.snapshot().await.1)[0].1, (2.2, 640.0));
    assert_eq!(agents(&follower.snapshot().await.1)[0].1, (1.4, 384.0));
}

#[tokio::test]
async fn a_recovering_master_is_tried_again_and_gives_no_empty_cluster() {
    let master = Mock::start(|request, earlier| match (request.path.as_str(), earlier) {
        ("/api/v1", ..3) => {
            (StatusCode::SERVICE_UNAVAILABLE, "Master has not finished recovery").into_response()
        }
        _ => leading(request, earlier),
    })
    .await;
    let mut follower = TestFollower::start(&master.address, None, short_intervals());
    assert_mentions(&follower.next_error().await, &["503", "wait"]);
    assert_eq!(follower.snapshot().await.1.agents().len(), 2);
}

#[tokio::test]
async fn a_reply_that_never_starts_times_out() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pace = Pace { timeout: Duration::from_millis(200), ..short_intervals() };
    let trouble =
        TestFollower::start(&silent.local_addr().unwrap().to_string(), None, pace).next_error().await;
    assert_mentions(&trouble, &["did not answer within"]);
}

#[tokio::test]
async fn missed_heartbeats_end_the_subscription() {
    let master = Mock::start(|request, earlier| match request.path.as_str() {
        "/api/v1" => endless(subscribed(0.02)),
        _ => leading(request, earlier),
    })
    .await;
    let trouble = TestFollower::start(&master.address, None, short_intervals()).next_error().await;
    assert_mentions(&trouble, &["/api/v1 did not answer within 60ms"]);
}

#[tokio::test]
async fn wrong_addresses_are_named_with_the_likely_fix() {
    let (_held, down) = closed_port();
    assert_mentions(
        &TestFollower::start(&down, None, short_intervals()).next_error().await,
        &[&down, "cannot be reached", "--ip"],
    );

    let agent = Mock::start(|request, _| match request.path.as_str() {
        "/state" => recorded("frames/02/agent-posix/state.json").into_response(),
        "/api/v1" => StatusCode::BAD_REQUEST.into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    })
    .await;
    let trouble = TestFollower::start(&agent.address, None, short_intervals()).next_error().await;
    assert_mentions(&trouble, &[&agent.address, "belongs to a Mesos agent", "5050"]);

    let web = Mock::start(|_, _| "<html>".into_response()).await;
    let trouble = TestFollower::start(&web.address, None, short_intervals()).next_error().await;
    assert_mentions(&trouble, &[&web.address, "did not answer as a Mesos master does"]);
}

#[tokio::test]
async fn the_new_leader_is_followed_after_a_failover() {
    let second = Mock::start(leading).await;
    let first = Mock::start(|request, earlier| match (request.path.as_str(), earlier) {
        ("/api/v1", 0) => subscribed(15.0).into_response(),
        _ => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    })
    .await;
    let mut follower =
        TestFollower::start(&format!("{},{}", first.address, second.address), None, short_intervals());
    assert_eq!(follower.snapshot().await.0, first.address);
    assert_mentions(&follower.next_error().await, &[&first.address]);
    assert_eq!(follower.snapshot().await.0, second.address);
}

#[tokio::test]
async fn a_later_snapshot_makes_up_for_events_that_never_came() {
    let master = Mock::start(|request, earlier| match (request.path.as_str(), earlier) {
        ("/api/v1", 1..) => endless(recorded("master/subscribe.recordio")),
        _ => leading(request, earlier),
    })
    .await;
    let mut follower =
        TestFollower::start(&master.address, None, Pace { reconcile: Duration::ZERO, ..short_intervals() });
    assert_eq!(frameworks(&follower.snapshot().await.1).len(), 2);
    let second = follower.next(|update| match update {
        Update::Lost(trouble) => panic!("{trouble:?}"),
        Update::Snapshot { snapshot, .. } => Some(view(snapshot)),
        _ => None,
    });
    assert_eq!(frameworks(&second.await), [("services", 0, (0.0, 0.0))]);
}

#[tokio::test]
async fn a_first_record_of_many_megabytes_and_a_broken_one_cost_nothing() {
    let master = Mock::start(|_, _| {
        let first = format!(r#"{{"type":"SUBSCRIBED","padding":"{}"}}"#, "x".repeat(5 << 20));
        let last = r#"{"type":"AGENT_REMOVED","agent_removed":{"agent_id":{"value":"S7"}}}"#;
        endless([&first, "{broken", last].map(|record| format!("{}\n{record}", record.len())).concat())
    })
    .await;
    let mut follower = TestFollower::start(&master.address, None, short_intervals());
    let removed = |update| if let Update::Event(Event::AgentRemoved(id)) = update { Some(id) } else { None };
    assert_eq!(follower.next(removed).await, "S7");
}

#[tokio::test]
async fn a_server_that_is_not_zookeeper_is_named() {
    let (web, (_held, down)) = (Mock::start(leading).await, closed_port());
    let masters = format!("zk://ops:hunter2@{down},{}/mesos", web.address);
    let trouble = TestFollower::start(&masters, None, short_intervals()).next_error().await;
    assert_mentions(&trouble, &[&format!("{down}: "), "did not answer as ZooKeeper does", "--zk"]);
}

/// Runs one of ZooKeeper's own programs.
fn zookeeper(jar: &str, class: &str) -> tokio::process::Command {
    let mut java = tokio::process::Command::new("java");
    java.args(["-Xmx64m", "-XX:TieredStopAtLevel=1", "-Dzookeeper.admin.enableServer=false", "-cp"]).arg(jar);
    java.arg(format!("org.apache.zookeeper.{class}")).kill_on_drop(true);
    java.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null());
    java
}

#[tokio::test]
#[ignore = "needs Java, and zookeeper.jar in SIDELIGHT_ZOOKEEPER"]
async fn zookeeper_names_the_leader_and_then_its_successor() {
    let jar = sidelight_test_support::required("SIDELIGHT_ZOOKEEPER");
    let (dir, address) = (tempfile::tempdir().unwrap(), closed_port().1);
    let (host, port) = address.split_once(':').unwrap();
    let config = format!("dataDir={}\nclientPortAddress={host}\nclientPort={port}\n", dir.path().display());
    std::fs::write(dir.path().join("zoo.cfg"), config).unwrap();
    let _server =
        zookeeper(&jar, "server.ZooKeeperServerMain").arg(dir.path().join("zoo.cfg")).spawn().unwrap();
    let run = async |commands: String| {
        std::fs::write(dir.path().join("commands"), commands).unwrap();
        let mut shell = zookeeper(&jar, "ZooKeeperMain");
        shell.args(["-server", &address]).stdin(std::fs::File::open(dir.path().join("commands")).unwrap());
        assert!(shell.status().await.unwrap().success());
    };
    let mut follower = TestFollower::start(
        &format!("zk://ops:hunter2@{address}/mesos"),
        Some("ops hunter2"),
        short_intervals(),
    );
    let is_empty = |trouble: Trouble| trouble.cause.contains("names no leading master").then_some(());
    follower.next(|update| if let Update::Lost(trouble) = update { is_empty(trouble) } else { None }).await;

    let masters = [Mock::start(leading_with_auth).await, Mock::start(leading_with_auth).await];
    let mut commands = "addauth digest ops:hunter2\ncreate /mesos\ncreate /mesos/log_replicas\n".to_owned();
    for master in &masters {
        commands +=
            &format!("create -s /mesos/json.info_ {{\"pid\":\"master@{}\"}} auth::cdrwa\n", master.address);
    }
    run(commands).await;
    assert_eq!(follower.snapshot().await.0, masters[0].address);
    let anonymous =
        TestFollower::start(&format!("zk://{address}/mesos"), None, short_intervals()).next_error().await;
    assert_mentions(&anonymous, &["wants a user and password"]);

    run("delete /mesos/json.info_0000000001\n".into()).await;
    let mut follower = TestFollower::start(
        &format!("zk://ops:hunter2@{address}/mesos"),
        Some("ops hunter2"),
        short_intervals(),
    );
    assert_eq!(follower.snapshot().await.0, masters[1].address);
}
