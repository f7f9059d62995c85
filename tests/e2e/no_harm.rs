//! Agents that a request can abort.

use sidelight_demo::{Cluster, Clusterd, Config, Framework, FrameworkInfo, Task};
use sidelight_tests::{Sidecar, Sidelight, soon, until};

/// An agent with a task that outlives its aborts.
async fn busy_agent(clusterd: Option<Clusterd>) -> (Cluster, Framework) {
    let mut config = Config::default();
    config.agents[0].clusterd = clusterd;
    let cluster = Cluster::start(config).await.unwrap();
    let framework = cluster.register(FrameworkInfo::new("services").checkpoint());
    framework.launch(&cluster.agents()[0], Task::new("web", "sleep 600"));
    soon(framework.wait_for_running("web")).await;
    (cluster, framework)
}

/// A sidecar that cannot see the kernel, so that it asks the agent for figures at every interval.
fn polling_sidecar(sidelight: &Sidelight, cluster: &Cluster) -> Sidecar {
    sidelight.sidecar_with(cluster.agents()[0].url(), |config| {
        config.runtime_dir = Some(config.state_dir.join("none"));
        config.cgroup_root = Some(config.state_dir.join("none"));
    })
}

/// Waits until the sidecar has polled often enough to see a new task through.
async fn run_a_task(sidelight: &Sidelight, cluster: &Cluster, framework: &Framework, id: &str) {
    framework.launch(&cluster.agents()[0], Task::new(id, "sleep 600"));
    let run = async || sidelight.runs(&[("task", id)]).await.runs.pop();
    until(run, |run| run.as_ref().is_some_and(|run| run.cpu_seconds.is_some())).await;
    framework.kill(id);
    until(run, |run| {
        run.as_ref().is_some_and(|run| run.ended_at.is_some() && run.tasks[0].ended_at.is_some())
    })
    .await;
}

#[tokio::test]
async fn no_version_of_clusterd_is_sent_the_call_that_aborts_it() {
    for version in [Clusterd::WithoutTimestamps, Clusterd::WithExecSession] {
        let (cluster, framework) = busy_agent(Some(version)).await;
        let (agent, sidelight) = (&cluster.agents()[0], Sidelight::start().await);
        sidelight_sidecar::diagnose(sidelight_sidecar::Config::new(agent.url(), "", "")).await;
        let _sidecar = polling_sidecar(&sidelight, &cluster);
        run_a_task(&sidelight, &cluster, &framework, "job").await;
        assert_eq!(agent.aborts(), 0, "{version:?}");

        let call = serde_json::json!({"type": "GET_CONTAINERS", "get_containers": {"show_nested": true}});
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let reply =
            async { client.post(format!("{}/api/v1", agent.url())).json(&call).send().await?.text().await };
        assert_eq!((reply.await.is_err(), agent.aborts()), (true, 1), "{version:?}");
    }
}

#[tokio::test]
async fn a_request_that_aborted_the_agent_is_not_repeated_until_an_operator_releases_it() {
    let (cluster, framework) = busy_agent(None).await;
    let (agent, sidelight) = (&cluster.agents()[0], Sidelight::start().await);
    let fatal = ["GET_CONTAINERS", "/containers", "GET_STATE"];
    fatal.iter().for_each(|request| agent.abort_on(request));
    let mut sidecar = polling_sidecar(&sidelight, &cluster);
    run_a_task(&sidelight, &cluster, &framework, "before").await;
    let says_all = |problem: &str| fatal.iter().all(|request| problem.contains(request));
    until(
        async || sidelight.findings().await,
        |findings| findings.iter().any(|found| says_all(&found.problem)),
    )
    .await;

    sidecar.stop().await;
    sidecar.resume();
    run_a_task(&sidelight, &cluster, &framework, "after").await;
    assert_eq!(agent.aborts(), fatal.len());

    std::fs::remove_file(sidecar.state_dir().join("withheld-requests")).unwrap();
    until(async || agent.aborts(), |aborts| *aborts > fatal.len()).await;
}

#[tokio::test]
async fn the_state_is_given_up_once_it_has_aborted_the_agent_twice_and_runs_are_still_measured() {
    let (cluster, framework) = busy_agent(None).await;
    let (agent, sidelight) = (&cluster.agents()[0], Sidelight::start().await);
    agent.abort_on("/state");
    let _sidecar = polling_sidecar(&sidelight, &cluster);
    until(async || agent.aborts(), |aborts| *aborts == 2).await;
    framework.launch(agent, Task::new("job", "sleep 600"));
    let coverage = async || sidelight.usage(&[], &[]).await.coverage.unwrap();
    until(coverage, |coverage| coverage.containers_measured == 2).await;
    assert_eq!(agent.aborts(), 2);
}
