use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::*;
use crate::{Config, diagnose};

/// An agent that answers by route or v1 call, and with `otherwise` to anything else.
struct FakeAgent {
    config: Config,
    asked: Arc<Mutex<Vec<String>>>,
}

impl FakeAgent {
    async fn start(replies: Value, otherwise: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = Config::new(&listener.local_addr().unwrap().to_string(), "", "");
        let asked = Arc::new(Mutex::new(Vec::new()));
        let log = asked.clone();
        let answer = move |uri: Uri, body: String| async move {
            let call: Value = serde_json::from_str(&body).unwrap_or_default();
            let route = call["type"].as_str().unwrap_or(uri.path());
            log.lock().push(route.to_owned());
            replies.get(route).map(Value::to_string).ok_or(StatusCode::from_u16(otherwise).unwrap())
        };
        tokio::spawn(async { axum::serve(listener, Router::new().fallback(answer)).await });
        Self { config, asked }
    }

    fn poller(&self) -> Poller {
        let address = crate::Address::parse(&self.config.agent, crate::Daemon::Agent).unwrap();
        Poller::new(Agent::new(address, crate::LIMITS, Default::default()).unwrap(), None)
    }

    fn take_asked(&self) -> Vec<String> {
        std::mem::take(&mut self.asked.lock())
    }

    async fn codes(&self) -> Vec<String> {
        diagnose(self.config.clone()).await.into_iter().map(|finding| finding.code).collect()
    }
}

#[tokio::test]
async fn an_old_agent_is_asked_only_by_the_routes_that_it_has() {
    let agent =
        FakeAgent::start(json!({ "/monitor/statistics": [], "/state": { "frameworks": [] } }), 404).await;
    let mut poller = agent.poller();
    assert_eq!(poller.poll(true).await.listing, Listing::Statistics);
    assert_eq!(agent.take_asked(), ["/flags", "/containers", "/monitor/statistics", "/state"]);
    poller.poll(true).await;
    assert_eq!(agent.take_asked(), ["/flags", "/monitor/statistics", "/state"]);
}

#[tokio::test]
async fn an_agent_that_is_starting_or_recovering_is_not_taken_for_an_old_one() {
    let flags = json!({ "flags": { "containerizers": "mesos" } });
    for (replies, status) in
        [(json!({ "/flags": flags }), 404), (json!({ "/flags": flags, "/containers": [] }), 503)]
    {
        let agent = FakeAgent::start(replies, status).await;
        let mut poller = agent.poller();
        poller.poll(true).await;
        agent.take_asked();
        poller.poll(true).await;
        assert_eq!(agent.take_asked()[1], "GET_CONTAINERS");
    }
}

#[tokio::test]
async fn get_containers_is_sent_only_where_clusterd_with_docker_is_ruled_out() {
    let flags = |containerizers: &str| json!({ "flags": { "containerizers": containerizers } });
    for (flags, version, is_sent) in [
        (Some(flags("mesos")), "1.11.0", true),
        (Some(flags("docker,mesos")), "1.11.0", false),
        (Some(flags("docker")), "1.12.0", false),
        (None, "1.11.0", false),
        (None, "", false),
        (None, "1.9.0", true),
    ] {
        let mut replies = json!({ "/state": { "version": version, "frameworks": [] } });
        flags.iter().for_each(|flags| replies["/flags"] = flags.clone());
        let agent = FakeAgent::start(replies, 403).await;
        let mut poller = agent.poller();
        poller.poll(true).await;
        poller.poll(true).await;
        assert_eq!(agent.take_asked().contains(&"GET_CONTAINERS".to_owned()), is_sent, "{flags:?} {version}");
    }
}

#[tokio::test]
async fn an_old_agent_that_has_become_clusterd_between_two_polls_is_not_sent_get_containers() {
    let agent = FakeAgent::start(json!({ "/state": { "version": "1.11.0", "frameworks": [] } }), 403).await;
    let mut poller = Poller { predates_clusterd: true, ..agent.poller() };
    poller.poll(true).await;
    assert!(!agent.take_asked().contains(&"GET_CONTAINERS".to_owned()));
}

#[tokio::test]
async fn a_diagnosis_withholds_what_the_sidecar_does() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("withheld-requests"), "/containers\n").unwrap();
    let mut agent = FakeAgent::start(json!({ "/state": { "frameworks": [] } }), 404).await;
    agent.config.state_dir = dir.path().to_owned();
    assert!(agent.codes().await.contains(&"request-withheld".to_owned()));
    assert_eq!(agent.take_asked(), ["/flags", "/monitor/statistics", "/state"]);
}

#[tokio::test]
async fn a_proxy_that_drops_every_connection_while_the_agent_is_down_gets_no_request_withheld() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = Config::new(&listener.local_addr().unwrap().to_string(), "", "");
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let mut poller = FakeAgent { config, asked: Arc::default() }.poller();
    for _ in 0..3 {
        let poll = poller.poll(true).await;
        assert!(poll.state.is_err() && poll.withheld.is_none(), "{poll:?}");
    }
}

#[tokio::test]
async fn reasons_are_asked_for_once_and_go_to_the_right_attempt() {
    let attempt = |time: u32, more: &str| {
        let status = json!({ "state": "TASK_FAILED", "timestamp": time, "reason": more });
        json!({ "id": "job", "framework_id": "f", "state": "TASK_FAILED", "statuses": [status] })
    };
    let executor = |time| json!({ "id": "job", "container": format!("c{time}"), "completed_tasks": [attempt(time, "")] });
    let agent = FakeAgent::start(
        json!({
            "/state": { "frameworks": [{ "id": "f", "completed_executors": [executor(100), executor(200)] }] },
            "GET_STATE": { "get_state": { "get_tasks": { "completed_tasks": [attempt(200, "LATER"), attempt(100, "EARLIER")] } } },
        }),
        404,
    );
    let agent = agent.await;
    let mut poller = agent.poller();
    let state = poller.poll(false).await.state.unwrap();
    let reasons: Vec<_> =
        state.executors().map(|(_, run)| run.tasks[0].ending().unwrap().reason.as_str()).collect();
    assert_eq!(reasons, ["EARLIER", "LATER"]);
    poller.poll(false).await;
    assert_eq!(agent.take_asked(), ["/flags", "/state", "GET_STATE", "/flags", "/state"]);
}

#[tokio::test]
async fn a_master_given_as_the_agent_gets_one_finding_and_no_request_for_its_state() {
    let master = FakeAgent::start(json!({ "/flags": { "flags": { "registry": "in_memory" } } }), 404).await;
    let [finding] = &diagnose(master.config.clone()).await[..] else { panic!("one finding") };
    assert!(
        finding.problem.contains(&master.config.agent) && finding.problem.contains("master"),
        "{finding:?}"
    );
    assert_eq!((&finding.code[..], master.take_asked()), ("wrong-agent-address", vec!["/flags".to_owned()]));
}

#[tokio::test]
async fn refused_credentials_and_a_pasted_route_are_each_one_finding() {
    let mut agent = FakeAgent::start(json!({}), 401).await;
    assert_eq!(agent.codes().await, ["refused-credentials"]);
    agent.config.agent.push_str("/metrics/snapshot");
    assert_eq!(agent.codes().await, ["wrong-agent-address"]);
}

#[tokio::test]
async fn a_well_set_up_agent_has_no_findings_until_its_v1_api_wants_credentials() {
    let dir = tempfile::tempdir().unwrap();
    let flags = json!({ "flags": { "work_dir": dir.path(), "isolation": "cgroups/all" } });
    let replies = json!({ "/flags": flags, "/containers": [], "/state": { "id": "S0", "frameworks": [] } });
    for (status, expected) in [(404, &[][..]), (401, &["refused-credentials"])] {
        let mut codes = FakeAgent::start(replies.clone(), status).await.codes().await;
        codes.retain(|code| code != "no-pidfd");
        assert_eq!(codes, expected);
    }
}
