//! Advice is applied to tasks that use memory in different ways, and the kernel judges it.

use std::time::Duration;

use serde_json::json;
use sidelight_proto::json::from_value;
use sidelight_proto::v1::{AdviseResponse, ListRunsResponse, Run};
use tokio::time::sleep;

use super::harness::{Isolation, MIB, Options, Stack, Task, eventually};

/// Each app's name and way, its MiB of heap and of the way's own, and the MiB that it asks for at first.
const APPS: [(&str, &str, u32, u32, f64); 7] = [
    ("spiky", "spike", 0, 150, 512.0),
    ("sharing", "shared", 100, 500, 1024.0),
    ("writer", "write", 200, 900, 768.0),
    ("thrasher", "reread", 0, 120, 64.0),
    ("steady", "idle", 200, 0, 1024.0),
    ("looper", "idle", 200, 0, 128.0),
    ("batch", "batch", 120, 0, 1024.0),
];
/// The services are watched for this long, with their first size and then with the advised one.
const WATCH: Duration = Duration::from_secs(40);

async fn launch(stack: &mut Stack, index: usize, attempt: u32, (cpus, megabytes): (f64, f64)) -> String {
    let (name, way, heap, own, _) = APPS[index];
    let id = format!("{name}.{attempt}");
    stack
        .launch(&Task::memory(&id, way, heap, own).with("/name", json!(name)).resources(cpus, megabytes))
        .await;
    id
}

async fn run_of(stack: &Stack, task_id: &str) -> Run {
    from_value::<ListRunsResponse>(stack.sidelight.json("runs", &["--task", task_id]).await)
        .unwrap()
        .runs
        .remove(0)
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn no_task_is_killed_or_thrashes_at_its_advised_size() {
    let mut stack = Stack::start(Options::default()).await;
    for (index, (name, .., megabytes)) in APPS.into_iter().enumerate() {
        let ends = matches!(name, "looper" | "batch");
        for attempt in 0..if ends { 3 } else { 1 } {
            let id = launch(&mut stack, index, attempt, (1.0, megabytes)).await;
            if ends {
                let expected = if name == "batch" { "TASK_FINISHED" } else { "TASK_FAILED" };
                assert_eq!(stack.scheduler.wait_for_end(&id).await.state(), expected);
            }
        }
    }
    sleep(WATCH).await;
    let advice = eventually("advice for every app", async || {
        let advice: AdviseResponse =
            from_value(stack.sidelight.json("advise", &["--lookback", "80s"]).await).unwrap();
        if advice.sizes.len() == APPS.len() { Ok(advice) } else { Err(format!("{:?}", advice.declined)) }
    })
    .await;

    for (index, (name, ..)) in APPS.into_iter().enumerate() {
        let size = advice.sizes.iter().find(|size| size.app == name).unwrap();
        let (cpus, memory) =
            (size.cpu.as_ref().map_or(1.0, |cpu| cpu.recommended()), size.memory.as_ref().unwrap());
        println!("{name}: {cpus} cpus and {} MiB. {}", memory.recommended() / MIB, memory.reason);
        if matches!(name, "steady" | "writer") {
            let need = run_of(&stack, &format!("{name}.0")).await.peak_rss_bytes();
            assert!(memory.recommended() <= 1.3 * need, "{name} needs {} MiB", need / MIB);
        }
        if size.instances > 0 {
            stack.scheduler.kill(&format!("{name}.0")).await;
            stack.scheduler.wait_for_end(&format!("{name}.0")).await;
        }
        launch(&mut stack, index, 9, (cpus, memory.recommended() / MIB)).await;
    }
    assert_eq!(stack.scheduler.wait_for_end("batch.9").await.state(), "TASK_FINISHED");
    sleep(WATCH).await;
    for (name, ..) in APPS {
        let id = format!("{name}.9");
        eventually(&format!("{name} to have taken its memory"), async || {
            let (run, output) = (run_of(&stack, &id).await, stack.sidelight.stdout(&["logs", &id]).await);
            assert!(!run.oom_killed && (run.ended_at.is_none() || name == "batch"), "{run:#?}");
            assert!(run.short_of_memory_seconds() == 0.0, "{run:#?}");
            output.ends_with(b"ready\n").then_some(()).ok_or(String::from_utf8_lossy(&output).into_owned())
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn under_posix_isolation_shared_pages_count_once() {
    let mut stack = Stack::start(Options { isolation: Isolation::Posix, ..Options::default() }).await;
    let forks = "exec python3 -c 'import os, time; heap = b\"x\" * (100 << 20); os.fork(); os.fork(); time.sleep(600)'";
    stack.launch(&Task::shell("forks", forks).resources(0.5, 384.0)).await;
    let row = eventually("its processes' memory", async || {
        let row = stack.sidelight.usage(&[]).await.total.unwrap();
        let is_whole = row.details.is_some_and(|it| it.memory_unreclaimable_bytes() > 100.0 * MIB);
        if is_whole && row.memory.unwrap().used() > 400.0 * MIB { Ok(row) } else { Err(format!("{row:?}")) }
    })
    .await;
    assert!(row.details.unwrap().memory_unreclaimable_bytes() < 200.0 * MIB, "{row:?}");
    let size = eventually("advice", async || {
        let mut advice: AdviseResponse =
            from_value(stack.sidelight.json("advise", &["--lookback", "10s"]).await).unwrap();
        advice.sizes.pop().ok_or(format!("{:?}", advice.declined))
    })
    .await;
    assert!(size.memory.as_ref().unwrap().recommended() <= 384.0 * MIB, "{size:?}");
}
