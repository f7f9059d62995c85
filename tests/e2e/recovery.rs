//! Agents that restart, and agents that offer little.

use sidelight_demo::{Framework, FrameworkInfo, Task};
use sidelight_tests::{Gate, Scene, assert_near, soon, until};

/// Two measured tasks of a framework that checkpoints. Each prints a line before the gate and one after.
async fn two_services(scene: &Scene, gate: &Gate) -> Framework {
    let framework = scene.cluster.register(FrameworkInfo::new("services").checkpoint());
    for task in ["a", "b"] {
        framework
            .launch(scene.agent(), Task::new(task, &format!("echo before; {}; echo after", gate.wait())));
        soon(framework.wait_for_running(task)).await;
    }
    until(
        async || scene.sidelight.usage(&[], &[]).await.coverage.unwrap(),
        |coverage| coverage.containers_measured == 2,
    )
    .await;
    framework
}

/// Checks for long enough that the sidecar has asked the agent several times.
async fn assert_both_stay_live(scene: &Scene) {
    for _ in 0..20 {
        let totals = scene.sidelight.runs(&[]).await.totals.unwrap();
        assert_eq!((totals.runs, totals.live_runs), (2, 2));
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}

async fn runs_outlive_a_restart(scene: Scene) {
    let gate = Gate::closed();
    let _framework = two_services(&scene, &gate).await;
    let restart = scene.agent().restart();
    assert_both_stay_live(&scene).await;
    restart.begin_recovery();
    assert_both_stay_live(&scene).await;
    restart.finish();
    assert_both_stay_live(&scene).await;
    assert_near(scene.sidelight.usage(&[], &[]).await.total.unwrap().cpu.unwrap().allocated, 1.0, 1e-9);

    gate.open();
    for task in ["a", "b"] {
        assert_eq!(scene.sidelight.follow(&[("task", task)]).await.complete_text(), "before\nafter\n");
    }
    let totals = scene.sidelight.runs(&[]).await.totals.unwrap();
    assert_eq!((totals.runs, totals.failed_runs), (2, 0));
}

#[tokio::test]
#[ignore = "takes ten seconds"]
async fn failed_and_partial_replies_during_recovery_end_no_run() {
    runs_outlive_a_restart(Scene::start().await).await;
}

#[tokio::test]
#[ignore = "takes ten seconds"]
async fn an_old_agents_recovery_ends_no_run_either() {
    runs_outlive_a_restart(Scene::start_with(|agent| agent.old = true).await).await;
}

#[tokio::test]
async fn a_new_agent_id_ends_the_old_runs_and_takes_the_old_ones_place() {
    let (scene, gate) = (Scene::start().await, Gate::closed());
    let _framework = two_services(&scene, &gate).await;
    scene.agent().restart().finish_with_new_id().unwrap();
    scene.launch("later", "echo hello");
    let output = scene.output_for(&scene.end_of("later").await).await;
    assert_eq!(output.complete_text(), "hello\n");
    assert_eq!(output.source.unwrap().agent_id, scene.agent().id());

    assert_eq!(scene.sidelight.follow(&[("task", "a")]).await.complete_text(), "before\n");
    until(
        async || scene.sidelight.runs(&[]).await.totals.unwrap(),
        |totals| (totals.runs, totals.live_runs) == (3, 0),
    )
    .await;
    let coverage = scene.sidelight.usage(&[], &[]).await.coverage.unwrap();
    assert_eq!((coverage.agents_expected, coverage.agents_reporting), (1, 1));
}

#[tokio::test]
async fn a_sidecars_own_health_is_exported_while_it_is_connected() {
    let mut scene = Scene::start().await;
    let names = ["cpu_seconds_total", "resident_bytes", "spool_bytes", "spool_limit_bytes"];
    let figures = async |sidelight: &sidelight_tests::Sidelight| {
        let (_, text) = sidelight.get("/metrics").await;
        names.map(|name| {
            let line = text.lines().find(|line| line.starts_with(&format!("sidelight_sidecar_{name}{{")))?;
            line.rsplit(' ').next()?.parse::<f64>().ok()
        })
    };
    until(async || figures(&scene.sidelight).await, |all| all.iter().all(|figure| *figure > Some(0.0))).await;
    scene.sidecar.stop().await;
    until(async || figures(&scene.sidelight).await, |all| *all == [None; 4]).await;
}

/// Runs a task to its end and waits until its container, the cluster's `containers`th, has gone.
async fn run_job(scene: &Scene, id: &str, containers: usize) {
    scene.launch(id, "sleep 0.5; exit 3");
    scene.end_of(id).await;
    scene.until_destroyed(containers).await;
}

#[tokio::test]
async fn a_damaged_batch_in_the_spool_is_reported_and_its_run_still_gets_its_end() {
    let mut scene = Scene::start().await;
    scene.sidelight.stop().await;
    run_job(&scene, "job", 1).await;
    let spool = scene.sidecar.state_dir().join("spool");
    let damage_the_end = async || {
        let mut files = std::fs::read_dir(&spool).unwrap().map(|entry| entry.unwrap().path());
        files.find_map(|path| {
            let bytes = std::fs::read(&path).ok()?;
            let place = bytes.windows(13).rposition(|window| window == b"with status 3")?;
            let file = std::fs::File::options().write(true).open(path).ok()?;
            std::os::unix::fs::FileExt::write_at(&file, b"?", place as u64).ok()
        })
    };
    until(damage_the_end, Option::is_some).await;
    scene.sidelight.resume().await;

    let run = async || scene.sidelight.runs(&[]).await.runs.pop();
    until(run, |run| {
        run.as_ref().is_some_and(|run| run.ended_at.is_some() && run.tasks[0].exit_code == Some(3))
    })
    .await;
    let findings = async || scene.sidelight.findings().await;
    until(findings, |findings| findings.iter().any(|finding| finding.code == "state-dir-damaged")).await;
}

#[tokio::test]
async fn runs_are_recorded_after_a_start_whose_identity_was_never_saved() {
    let mut scene = Scene::start().await;
    let identity = scene.sidecar.state_dir().join("identity");
    let restart = async |scene: &mut Scene| {
        scene.sidecar.stop().await;
        scene.sidecar.resume();
    };
    // A hello can describe a run too. Once the run is listed, only a numbered batch can bring its end.
    let record_job = async |scene: &Scene, number: u32| {
        let (gate, totals) = (Gate::closed(), async || scene.sidelight.runs(&[]).await.totals.unwrap());
        scene.launch(&format!("job-{number}"), &format!("{}; exit 3", gate.wait()));
        until(&totals, |totals| (totals.runs, totals.live_runs) == (number, 1)).await;
        gate.open();
        until(&totals, |totals| (totals.runs, totals.live_runs, totals.failed_runs) == (number, 0, number))
            .await;
    };
    restart(&mut scene).await;
    record_job(&scene, 1).await;
    let saved = std::fs::read(&identity).unwrap();
    for number in [2, 3] {
        restart(&mut scene).await;
        record_job(&scene, number).await;
    }
    // This is what a full disk leaves, or a copy that was restored. A spooled batch would give its number away.
    scene.sidecar.stop().await;
    std::fs::write(&identity, saved).unwrap();
    std::fs::remove_dir_all(scene.sidecar.state_dir().join("spool")).unwrap();
    scene.sidecar.resume();
    record_job(&scene, 4).await;
}
