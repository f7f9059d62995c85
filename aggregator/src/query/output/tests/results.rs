use std::time::Duration;

use sidelight_proto::v1::task_service_client::TaskServiceClient;
use sidelight_proto::v1::{Cause, GetResultRequest, GetResultResponse};

use super::script::*;

async fn result(server: &TestServer, request: GetResultRequest) -> Result<GetResultResponse, Status> {
    Ok(TaskServiceClient::new(server.channel().await).get_result(request).await?.into_inner())
}

fn status(state: &str, at_ms: i64) -> GetResultRequest {
    let selector =
        Selector { framework: strings(&["id-of-batch"]), task: strings(&["job"]), ..Default::default() };
    GetResultRequest {
        selector: Some(selector),
        state: state.into(),
        at: Some(from_ms(at_ms)),
        ..Default::default()
    }
}

#[tokio::test]
async fn one_call_waits_for_the_outcome_the_final_figures_and_the_last_bytes() {
    let server = TestServer::start().await;
    let (mut sidecar, now) = (Sidecar::connect(&server, "s0").await, now_ms());
    let run = command_run("s0", "batch", "job", "c1", now - 2000);
    let mut stdout = sidecar.start(&run, "0123456789").await;
    let mut stderr = sidecar.output.open(&run, "stderr").await;
    let finish = async {
        eventually(async || (server.metric_sum("output_readers").await > 0.0).then_some(())).await;
        let mut over = failed(run.clone(), now - 1, "Command exited with status 3");
        over.end = Some(RunEnd {
            at_ms: now,
            cpu_nanos: Some(1_500_000_000),
            cpu_exact: true,
            ..Default::default()
        });
        sidecar.output.commit(vec![stderr.data("no such table\n"), stderr.end()]).await.unwrap();
        sidecar.report(&[&over]).await;
        sidecar.output.write(&mut stdout, b"abc\xff").await;
        sidecar.output.end(&stdout).await;
    };
    let request = GetResultRequest { tail_bytes: Some(6), ..status("TASK_FAILED", now - 1) };
    let answer = tokio::join!(result(&server, request), finish).0.unwrap();
    assert!(answer.complete, "{answer:?}");
    assert_eq!(
        answer.outcome.unwrap().summary,
        "It exited with code 3; its last line on stderr was \"no such table\"."
    );
    assert_eq!(answer.run.unwrap().cpu_seconds, Some(1.5));
    let tail = answer.stdout.unwrap();
    assert_eq!(
        (&tail.data[..], &*tail.text, tail.offset, tail.size),
        (&b"89abc\xff"[..], "89abc\u{fffd}", 8, 14)
    );
}

#[tokio::test]
async fn a_lost_agent_leaves_what_is_archived_and_the_answer_says_so() {
    let server = TestServer::with(|config| config.output.agent_patience = Duration::from_millis(200)).await;
    let mut sidecar = Sidecar::connect(&server, "s0").await;
    let run = command_run("s0", "batch", "job", "c1", now_ms() - 60_000);
    sidecar.start(&run, "half way").await;
    sidecar.output.open(&run, "stderr").await;

    let so_far = GetResultRequest { wait_seconds: Some(0.0), at: None, ..status("", 0) };
    let running = result(&server, so_far).await.unwrap();
    assert_eq!(
        (running.outcome, running.complete, &*running.stdout.unwrap().text),
        (None, false, "half way")
    );
    assert_eq!(server.json("/v1/result?task=job&wait=0").await["stdout"]["text"], "half way");
    assert!(running.missing[0].contains("not ended yet"), "{:?}", running.missing);

    drop(sidecar);
    for (state, cause) in [("TASK_LOST", Cause::AgentLost), ("TASK_FINISHED", Cause::Succeeded)] {
        let answer = result(&server, status(state, now_ms() + 1)).await.unwrap();
        let tail = answer.stdout.unwrap();
        assert_eq!((answer.outcome.unwrap().cause(), &*tail.text, tail.complete), (cause, "half way", false));
        assert!(!answer.complete && answer.missing[0].contains("lost or silent"), "{:?}", answer.missing);
    }
}

#[tokio::test]
async fn a_gap_in_a_tail_is_stated() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "s0").await;
    let run = ended(command_run("s0", "batch", "job", "c1", now_ms() - 1000), now_ms(), "TASK_FINISHED");
    let (mut stdout, stderr) =
        (sidecar.start(&run, "before").await, sidecar.output.open(&run, "stderr").await);
    let chunks =
        vec![stdout.gap(GapReason::Rotated, Some(10)), stdout.data("after"), stdout.end(), stderr.end()];
    sidecar.output.commit(chunks).await.unwrap();
    let request = GetResultRequest { at: None, tail_bytes: Some(17), ..status("", 0) };
    let answer = result(&server, request.clone()).await.unwrap();
    let tail = answer.stdout.unwrap();
    assert_eq!((&*tail.text, tail.offset, tail.gaps.len(), tail.complete), ("reafter", 4, 1, false));
    assert_eq!(answer.missing, ["The end of stdout has a gap: ROTATED."]);
    assert!(result(&server, GetResultRequest { tail_bytes: Some(5), ..request }).await.unwrap().complete);
}

#[tokio::test]
async fn a_task_that_the_master_rejected_is_answered_from_its_status_and_an_unknown_one_is_not_found() {
    let server = TestServer::start().await;
    let request =
        GetResultRequest { message: "Task uses no resources".into(), ..status("TASK_ERROR", now_ms()) };
    let answer = result(&server, request).await.unwrap();
    assert_eq!(answer.outcome.unwrap().summary, "Mesos refused to launch it: Task uses no resources.");
    assert!(answer.complete && answer.run.is_none() && answer.stdout.unwrap().complete);
    let unknown = GetResultRequest { wait_seconds: Some(0.0), ..status("TASK_FINISHED", now_ms()) };
    assert_eq!(result(&server, unknown).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_lost_status_means_an_earlier_attempt_only_if_it_comes_from_reconciliation() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "s0").await;
    let run =
        ended(command_run("s0", "batch", "job", "c1", now_ms() - 3000), now_ms() - 2000, "TASK_FINISHED");
    sidecar.archive(&run, "42").await;
    let stderr = sidecar.output.open(&run, "stderr").await;
    sidecar.output.end(&stderr).await;
    for (reason, cause, text) in
        [("REASON_INVALID_OFFERS", Cause::Rejected, ""), ("REASON_RECONCILIATION", Cause::Succeeded, "42")]
    {
        let request = GetResultRequest { reason: reason.into(), ..status("TASK_LOST", now_ms()) };
        let answer = result(&server, request).await.unwrap();
        assert_eq!((answer.outcome.unwrap().cause(), &*answer.stdout.unwrap().text), (cause, text));
    }
}

#[tokio::test]
async fn a_running_task_has_its_newest_figures() {
    let (server, start) = (TestServer::start().await, now_ms() - 3000);
    let (mut sidecar, run) =
        (Sidecar::connect(&server, "a").await, command_run("a", "batch", "job", "c", start));
    sidecar.start(&run, "").await;
    sidecar.output.open(&run, "stderr").await;
    sidecar
        .usage
        .send(start + 2000, vec![], vec![start_sample("c", start), sample("c", start + 2000, 1.5, 9)])
        .await;
    let request = GetResultRequest {
        selector: Some(task_selector("job")),
        wait_seconds: Some(0.0),
        ..Default::default()
    };
    assert_eq!(result(&server, request).await.unwrap().run.unwrap().cpu_seconds, Some(1.5));
}
