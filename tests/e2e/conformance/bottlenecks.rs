//! `sidelight explain` on tasks that are slow for known reasons.

use std::time::Duration;

use serde_json::json;
use sidelight_proto::json::from_value;
use sidelight_proto::v1::BottleneckKind::{self, ShortOfMemory, Starved, Throttled, WaitingForDisk};
use sidelight_proto::v1::GetBottlenecksResponse;
use tokio::time::sleep;

use super::harness::{Options, Stack, Task};

const SPIN: &str = "while :; do :; done";

/// Runs the tasks together, and checks the first ones' reasons over their last 20 seconds.
async fn check(
    stack: &mut Stack,
    tasks: Vec<(&str, Task)>,
    expected: &[Option<BottleneckKind>],
) -> Vec<GetBottlenecksResponse> {
    for (id, task) in &tasks {
        stack.launch(task).await;
        stack.scheduler.wait_until_running(id).await;
    }
    sleep(Duration::from_secs(32)).await;
    let mut answers = Vec::new();
    for ((id, _), expected) in tasks.iter().zip(expected) {
        let mut answer = stack.sidelight.json("explain", &[id, "--since", "20s"]).await;
        let answer: GetBottlenecksResponse = from_value(answer["slowness"].take()).unwrap();
        println!("{id}: {} {}", answer.summary, answer.bottlenecks.first().map_or("", |it| &it.summary));
        let kinds: Vec<_> = answer.bottlenecks.iter().map(|it| it.kind()).collect();
        assert_eq!((kinds, answer.missing.len()), (Vec::from_iter(*expected), 0), "{id}: {answer:#?}");
        answers.push(answer);
    }
    for (id, _) in tasks {
        stack.scheduler.kill(id).await;
        stack.scheduler.wait_for_end(id).await;
    }
    answers
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn each_slow_task_gets_its_own_reason() {
    let mut stack = Stack::start(Options::default()).await;
    let throttled =
        Task::shell("throttled", SPIN).resources(0.1, 128.0).with("/limits", json!({"cpus": {"value": 0.1}}));
    let thrashing = Task::memory("thrashing", "reread", 0, 120).resources(2.0, 64.0);
    let tasks = vec![
        ("thrashing", thrashing),
        ("throttled", throttled),
        ("healthy", Task::steady("healthy", 0.05, 20, 600)),
    ];
    check(&mut stack, tasks, &[Some(ShortOfMemory), Some(Throttled), None]).await;

    let syncing = Task::shell(
        "syncing",
        "while :; do dd if=/dev/zero of=data bs=1M count=200 oflag=direct,sync 2>/dev/null; done",
    );
    check(&mut stack, vec![("syncing", syncing)], &[Some(WaitingForDisk)]).await;

    let cores = std::thread::available_parallelism().unwrap().get();
    let hog = Task::shell("hog", &format!("for _ in $(seq {}); do {SPIN} & done; wait", 2 * cores))
        .resources(4.0, 128.0);
    let tasks = vec![("starved", Task::shell("starved", SPIN).resources(0.1, 128.0)), ("hog", hog)];
    let starved = check(&mut stack, tasks, &[Some(Starved)]).await.remove(0);
    assert_eq!(starved.bottlenecks[0].neighbours[0].name, "hog");
}
