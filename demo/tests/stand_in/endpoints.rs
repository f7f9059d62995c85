use serde_json::json;
use sidelight_demo::{Cluster, Config, FrameworkInfo, Task};

use crate::support::{Events, client, cluster_with, fetch, get, post, soon, until};

#[tokio::test]
async fn a_restarting_agent_answers_404_then_503_and_keeps_checkpointed_tasks() {
    let (cluster, plain) = cluster_with(|_| {}).await;
    let agent = &cluster.agents()[0];
    let checkpointing = cluster.register(FrameworkInfo::new("sturdy").checkpoint());
    for (framework, task) in [(&plain, "a"), (&checkpointing, "a"), (&checkpointing, "b")] {
        framework.launch(agent, Task::new(task, "sleep 600"));
        soon(framework.wait_for_running(task)).await;
    }
    let containers = async || get(agent.url(), "/containers").await.as_array().unwrap().len();
    let (first_id, restart) = (agent.id(), agent.restart());
    assert_eq!(fetch(agent.url(), "/health").await.status(), 404);
    restart.begin_recovery();
    assert_eq!(fetch(agent.url(), "/state").await.status(), 503);
    assert_eq!(containers().await, 1);
    restart.finish();
    assert_eq!((containers().await, agent.id()), (2, first_id.clone()));
    assert_eq!(soon(plain.wait_for_end("a")).await.state, "TASK_LOST");

    agent.restart().finish_with_new_id().unwrap();
    assert_eq!(soon(checkpointing.wait_for_end("a")).await.state, "TASK_LOST");
    assert_ne!(agent.id(), first_id);
    assert!(std::fs::read_link(agent.work_dir().join("meta/slaves/latest")).unwrap().ends_with(agent.id()));
    until(|| cluster.ended_runs().len() == 3).await;
}

#[tokio::test]
async fn an_agent_checks_credentials_and_the_exact_content_type() {
    let (cluster, _) = cluster_with(|agent| agent.credentials = Some("monitor:secret".into())).await;
    let url = cluster.agents()[0].url();
    assert_eq!(fetch(url, "/state").await.status(), 401);
    assert_eq!(fetch(url, "/health").await.status(), 200);
    for (password, content_type, status) in [
        ("secret", "application/json", 200),
        ("wrong", "application/json", 401),
        ("secret", "application/json; charset=utf-8", 415),
    ] {
        let request = client().post(format!("{url}/api/v1")).basic_auth("monitor", Some(password));
        let request = request.header("content-type", content_type).body(r#"{"type":"GET_STATE"}"#);
        assert_eq!(request.send().await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn old_versions_lack_the_newer_routes() {
    let mut config = Config::default();
    (config.old_masters, config.agents[0].old) = (true, true);
    let cluster = Cluster::start(config).await.unwrap();
    let (agent, master) = (cluster.agents()[0].url(), cluster.master_url());
    for (base, path) in [(agent, "/containers"), (agent, "/api/v1"), (master, "/api/v1")] {
        assert_eq!(fetch(base, path).await.status(), 404, "{path}");
    }
    assert_eq!(get(agent, "/monitor/statistics").await, json!([]));
    assert_eq!(get(master, "/state").await["slaves"][0]["version"], "0.27.0");
}

#[tokio::test]
async fn the_standby_redirects_without_a_scheme() {
    let (cluster, _) = cluster_with(|_| {}).await;
    let first_leader = cluster.master_url();
    cluster.fail_over();
    assert_eq!(cluster.standby_url(), first_leader);
    let reply = fetch(first_leader, "/state-summary").await;
    assert_eq!(reply.status(), 307);
    assert_eq!(
        reply.headers()["location"],
        cluster.master_url().replace("http:", "") + "/master/state-summary"
    );
}

#[tokio::test]
async fn one_event_can_be_dropped() {
    let (cluster, framework) = cluster_with(|_| {}).await;
    let mut events =
        Events::new(post(cluster.master_url(), "/api/v1", &json!({ "type": "SUBSCRIBE" })).await);
    cluster.drop_next_event("TASK_UPDATED");
    framework.launch(&cluster.agents()[0], Task::new("job", "true"));
    assert_eq!(events.next_of("TASK_UPDATED").await["state"], "TASK_RUNNING");
    assert_eq!(events.next_of("TASK_UPDATED").await["state"], "TASK_FINISHED");
}
