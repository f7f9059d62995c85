use std::cell::Cell;
use std::time::Duration;

use sidelight_proto::v1::{FileInfo, ListFilesRequest};

use super::script::*;
use crate::model::OutputPolicy;

/// Answers a read of a file with this content, four bytes at a time.
fn part(request: &SandboxRequest, content: &str) -> Answer {
    let Some(Action::Read(read)) = &request.action else { panic!("{request:?}") };
    assert!(read.checkpoint.is_empty() || read.checkpoint == read.offset.to_string(), "{read:?}");
    let rest = content.get(read.offset as usize..).unwrap_or("");
    let (mut file, text) =
        (File { id: 0, offset: read.offset }, &rest[..rest.len().min(4).min(read.max_bytes as usize)]);
    let chunks = if text.is_empty() { vec![] } else { vec![file.data(text)] };
    Answer::Part(FilePart { chunks, checkpoint: file.offset.to_string().into(), size: content.len() as u64 })
}

fn refusal(code: Code, message: &str) -> Answer {
    Answer::Refusal(Refusal { code: code.into(), message: message.into() })
}

fn long_finished() -> RunRecord {
    ended(command_run("a", "batch", "t", "c", now_ms() - 7_300_000), now_ms() - 7_200_000, "TASK_FINISHED")
}

#[tokio::test]
async fn an_old_run_is_read_from_its_sandbox_for_as_long_as_that_is_there() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.report(&[&long_finished()]).await;
    let content = |request: &SandboxRequest| part(request, "one\ntwo\nthree\n");
    let whole = sidecar.output.serving(content, read(&server, of_task("t"))).await;
    assert_eq!(whole.outcome(), ("one\ntwo\nthree\n", EndReason::RunEnded, true));
    let tail = ReadOutputRequest { from: Some(From::TailLines(2)), ..following("t") };
    assert_eq!(sidecar.output.serving(content, read(&server, tail)).await.text(), "two\nthree\n");

    let gone = |_: &SandboxRequest| refusal(Code::NotFound, "the sandbox is gone");
    let lost = sidecar.output.serving(gone, read(&server, following("t"))).await;
    assert_eq!((lost.end.complete, lost.gaps), (false, vec![gap(0, GapReason::NotArchived, None)]));
    let other = ReadOutputRequest { file: "result.json".into(), ..following("t") };
    assert_refused(sidecar.output.serving(gone, try_read(&server, other)).await, Code::NotFound, "is gone");
}

#[tokio::test]
async fn another_file_is_followed_from_before_it_exists_until_its_run_has_ended() {
    let server = TestServer::start().await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, running("t", "c"));
    sidecar.report(&[&run]).await;
    let mut call = Call::begin(&server, ReadOutputRequest { file: "logs/app.log".into(), ..following("t") })
        .await
        .unwrap();
    let asked = Cell::new(0);
    let late = |request: &SandboxRequest| {
        assert_eq!((&*request.path, &*request.run.as_ref().unwrap().container_id), ("logs/app.log", "c"));
        match asked.replace(asked.get() + 1) {
            0 => refusal(Code::ResourceExhausted, "busy"),
            1 | 2 => refusal(Code::NotFound, "not yet"),
            _ => part(request, "starting\n"),
        }
    };
    sidecar.output.serving(late, call.expect("starting\n")).await;
    sidecar.report(&[&ended(run, now_ms(), "TASK_FINISHED")]).await;
    let call =
        sidecar.output.serving(|request| part(request, "starting\ndone\n"), call.finish()).await.unwrap();
    assert_eq!(call.outcome(), ("starting\ndone\n", EndReason::RunEnded, true));
}

#[tokio::test]
async fn an_on_demand_framework_needs_its_sidecar() {
    let server = TestServer::with(|config| {
        config.output.default_policy = OutputPolicy::OnDemand;
        config.output.agent_patience = Duration::from_millis(100);
    })
    .await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.report(&[&running("t", "c")]).await;
    let call = sidecar.output.serving(|request| part(request, "so far"), read(&server, of_task("t"))).await;
    assert_eq!(call.outcome(), ("so far", EndReason::MoreMayFollow, false));

    let interrupted = Call::begin(&server, of_task("t")).await.unwrap();
    sidecar.output.request().await;
    drop(sidecar);
    assert_refused(interrupted.finish().await, Code::Unavailable, "fallen silent");
}

#[tokio::test]
async fn a_listing_is_paged_within_one_run_and_passes_refusals_on() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.report(&[&long_finished()]).await;
    let listing = |request: &SandboxRequest| {
        let Some(Action::List(list)) = &request.action else { panic!("{request:?}") };
        assert_eq!(request.run.as_ref().unwrap().container_id, "c");
        let names: Vec<_> = ["a", "b", "c"].into_iter().filter(|name| **name > *list.after).collect();
        let file = |name: &&str| FileInfo { path: format!("{}/{name}", request.path), ..Default::default() };
        let files = names.iter().take(list.limit as usize).map(file).collect();
        Answer::Listing(Listing { files, more: names.len() > list.limit as usize })
    };
    let mut client = client(&server).await;
    let mut request = ListFilesRequest {
        selector: Some(task_selector("t")),
        path: "logs".into(),
        page_size: 2,
        ..Default::default()
    };
    let off = |_: &SandboxRequest| refusal(Code::PermissionDenied, "start it with --sandbox-access");
    let refused = sidecar.output.serving(off, client.list_files(request.clone())).await;
    assert_refused(refused, Code::PermissionDenied, "--sandbox-access");

    for expected in [&["logs/a", "logs/b"][..], &["logs/c"]] {
        let page =
            sidecar.output.serving(listing, client.list_files(request.clone())).await.unwrap().into_inner();
        assert_eq!(page.files.iter().map(|file| &file.path).collect::<Vec<_>>(), expected);
        request.page_token = page.next_page_token;
        sidecar.report(&[&running("t", "retry")]).await;
    }
    assert_eq!(request.page_token, "");
}
