//! What tasks print, read as people and schedulers read it.

use std::fs;
use std::process::Stdio;

use sha2::{Digest, Sha256};
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{End, EndReason, ReadOutputRequest, Selector};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::timeout;

use super::harness::{Daemon, Options, PATIENCE, Stack, Status, Task, finish, repository_file};

#[tokio::test]
#[ignore = "needs Mesos"]
async fn logs_follows_a_task_from_before_its_start_to_after_its_last_status() {
    let mut stack = Stack::start(Options::default()).await;
    let id = "ct:1798186000000:0:Tägliche Läufe 100%:";
    let mut follower = stack.sidelight.spawn(&["logs", "-f", id]);
    // The child prints in the second for which the executor outlives the task.
    let script =
        r"echo first; until [ -e go ]; do sleep 0.1; done; (sleep 0.3; printf 'late\377\000') & echo last";
    stack.launch(&Task::shell(id, script)).await;

    let mut first = [0; 6];
    let arrival = follower.stdout.as_mut().unwrap().read_exact(&mut first);
    timeout(PATIENCE, arrival).await.expect("output comes while the task runs").unwrap();
    assert_eq!(&first, b"first\n");
    fs::write(stack.agent.runs_dir(&stack.scheduler.framework_id, id).join("latest/go"), "").unwrap();
    assert_eq!(finish(follower).await, b"last\nlate\xff\0");
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn two_million_lines_come_through_the_logrotate_logger_unchanged() {
    let mut stack = Stack::start(Options { logrotate: true, ..Options::default() }).await;
    let expected = Sha256::digest((1..=2_000_000).map(|number| format!("{number}\n")).collect::<String>());
    // By default the logger deletes the file at 10 MB, so that the sandbox never holds all 14.9 MB.
    for (id, size, options) in [
        ("default", "10MB", ""),
        ("renamed", "1MB", "rotate 20"),
        ("compressed", "2MB", "rotate 20\ncompress"),
        ("copied", "2MB", "rotate 20\ncopytruncate"),
    ] {
        let logger = [
            ("CONTAINER_LOGGER_MAX_STDOUT_SIZE", size),
            ("CONTAINER_LOGGER_LOGROTATE_STDOUT_OPTIONS", options),
        ];
        stack.launch(&Task::shell(id, "seq 1 2000000").environment(&logger)).await;
        let output = stack.sidelight.stdout(&["logs", "-f", id]).await;
        assert_eq!(Sha256::digest(&output), expected, "{id}: {} bytes came", output.len());

        let file = stack.agent.runs_dir(&stack.scheduler.framework_id, id).join("latest/stdout");
        assert!(fs::metadata(file).unwrap().len() < output.len() as u64, "{id}: nothing was rotated");
    }
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn each_status_of_a_retried_task_id_reads_its_own_attempt() {
    let mut stack = Stack::start(Options::default()).await;
    let mut attempts = Vec::new();
    for (text, exit_code) in [("first try", 3), ("second try", 0)] {
        stack.launch(&Task::shell("retried", &format!("printf '{text}'; exit {exit_code}"))).await;
        let status = stack.scheduler.wait_for_end("retried").await;
        let (output, end) = read_output(&stack, &status).await;
        let task = end.task.unwrap();
        assert_eq!((&*output, end.complete), (text, true));
        assert_eq!((&*task.state, task.exit_code), (status.state(), Some(exit_code)));
        attempts.push((status, text));
        stack.agent.wait_until_idle().await;
    }
    for (mut status, text) in attempts {
        assert_eq!(read_output(&stack, &status).await.0, text);
        status.0["container_status"].take();
        assert_eq!(read_output(&stack, &status).await.0, text, "by the timestamp alone");
    }
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn the_status_of_a_crashed_executor_reads_its_run_without_a_container_id() {
    let mut stack = Stack::start(Options::default()).await;
    for _ in 0..3 {
        stack.launch(&Task::crashing("crashed", "looper", 0.0, 1)).await;
        let container_id = stack.scheduler.wait_until_running("crashed").await.container_id().unwrap();
        let status = stack.scheduler.wait_for_end("crashed").await;
        assert_eq!(status.container_id(), None);
        let (output, end) = read_output(&stack, &status).await;
        assert_eq!((output, end.complete), (format!("crashed in {container_id}\n"), true));
        stack.agent.wait_until_idle().await;
    }
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn the_status_of_a_refused_task_is_answered_as_never_launched() {
    let mut stack = Stack::start(Options::default()).await;
    stack.launch(&Task::shell("too-big", "echo never").resources(1000.0, 128.0)).await;
    let status = stack.scheduler.wait_for_end("too-big").await;
    assert_eq!(status.state(), "TASK_ERROR");
    let (output, end) = read_output(&stack, &status).await;
    assert_eq!((&*output, end.reason()), ("", EndReason::NeverLaunched));
}

#[tokio::test]
#[ignore = "needs Mesos"]
async fn the_python_scheduler_launches_each_task_from_the_output_of_the_last() {
    let stack = Stack::start(Options::default()).await;
    let mut command = Command::from(Daemon::command("python3"));
    command.env("PYTHONPATH", repository_file("clients/python")).env("PYTHONDONTWRITEBYTECODE", "1");
    command.arg(repository_file("examples/python-scheduler/scheduler.py"));
    command.args(["--master", &stack.master.url, "--sidelight", &stack.sidelight.url, "--start", "5"]);
    let scheduler = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    assert_eq!(finish(scheduler).await, b"5\n16\n8\n4\n2\n1\n");
}

/// The call that a scheduler makes, from nothing but its framework id and the status.
async fn read_output(stack: &Stack, status: &Status) -> (String, End) {
    let selector = Selector {
        framework: vec![stack.scheduler.framework_id.clone()],
        task: Vec::from_iter(status.text("/task_id/value")),
        agent: Vec::from_iter(status.text("/agent_id/value")),
        run: Vec::from_iter(status.container_id()),
        ..Selector::default()
    };
    let request = ReadOutputRequest {
        selector: Some(selector),
        at: status.0["timestamp"].as_f64().map(|seconds| from_ms((seconds * 1000.0) as i64)),
        state: status.state().to_owned(),
        follow: true,
        ..ReadOutputRequest::default()
    };
    let read = async {
        let mut client = OutputServiceClient::connect(stack.sidelight.url.clone()).await.unwrap();
        let mut events = client.read_output(request).await.unwrap().into_inner();
        let mut output = Vec::new();
        loop {
            match events.message().await.unwrap().expect("the stream has an end").event.unwrap() {
                Event::Start(_) => {}
                Event::Data(data) => output.extend(data.data),
                Event::Gap(gap) => panic!("{gap:?}"),
                Event::End(end) => return (String::from_utf8(output).unwrap(), end),
            }
        }
    };
    timeout(PATIENCE, read).await.unwrap_or_else(|_| panic!("the output did not end for {}", status.0))
}
