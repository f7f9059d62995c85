use std::fs;
use std::path::PathBuf;

use futures_util::StreamExt;
use sidelight_proto::v1::{DiagnoseRequest, SubscribeOutputRequest};

use super::script::*;
use super::subscribing::{Subscriber, everything};
use crate::jobs::output;
use crate::model::Caller;

const DAY_MS: i64 = 86_400_000;

fn blocks(server: &TestServer) -> Vec<PathBuf> {
    let entries = fs::read_dir(server.dir.path().join("blocks/output")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

async fn index_rows(server: &TestServer) -> i64 {
    let store = server.store();
    store.count_rows("output_chunks").await + store.count_rows("output_segments").await
}

async fn reports_damage(server: &TestServer) -> bool {
    let diagnosis = server.usage().await.diagnose(DiagnoseRequest::default()).await.unwrap().into_inner();
    diagnosis.findings.iter().any(|finding| finding.code == "damaged-output")
}

#[tokio::test]
async fn a_chatty_task_is_sealed_into_one_row_and_expires_as_one_gap() {
    let server = TestServer::embedded(|_| {}).await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&finished("t", "c"), "").await;
    sidecar.output.commit((0..500).map(|_| file.data("the same line\n")).collect()).await.unwrap();
    output::run_due_work(server.compactor(), now_ms() + DAY_MS).await.unwrap();
    assert_eq!(index_rows(&server).await, 1);
    assert!(fs::metadata(&blocks(&server)[0]).unwrap().len() < 7000);
    assert_eq!(read(&server, of_task("t")).await.text(), "the same line\n".repeat(500));

    output::run_due_work(server.compactor(), now_ms() + 8 * DAY_MS).await.unwrap();
    assert_eq!((index_rows(&server).await, blocks(&server).len()), (0, 0));
    assert_eq!(server.store().output_state().await.unwrap().bytes(), 0);
    sidecar.output.commit(vec![file.data("new"), file.end()]).await.unwrap();
    let call = read(&server, following("t")).await;
    assert_eq!(call.outcome(), ("new", EndReason::RunEnded, false));
    assert_eq!(call.gaps, [gap(0, GapReason::Expired, Some(7000))]);
}

#[tokio::test]
async fn the_oldest_output_makes_room_within_the_byte_limit() {
    keeps_the_newest_100_kb(TestServer::with(|config| config.output.max_bytes = 100_000).await).await;
}

#[tokio::test]
async fn output_leaves_history_a_quarter_of_the_disk_budget() {
    keeps_the_newest_100_kb(TestServer::with(|config| config.history.disk_budget_bytes = 133_333).await)
        .await;
}

async fn keeps_the_newest_100_kb(server: TestServer) {
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&finished("t", "c"), "").await;
    let mut written = vec![0; 400_000];
    fastrand::Rng::with_seed(1).fill(&mut written);
    sidecar.output.commit(written.chunks(5000).map(|part| file.data(part)).collect()).await.unwrap();
    let store = server.store();
    eventually(async || {
        let state = store.output_state().await.unwrap();
        (state.bytes() <= 100_000 && state.recent_bytes < 12_500).then_some(())
    })
    .await;
    let call = sidecar.output.serving(no_sandbox, read(&server, of_task("t"))).await;
    let expired = 400_000 - call.bytes.len();
    assert!((300_000..330_000).contains(&expired), "{expired}");
    assert_eq!(call.gaps, [gap(0, GapReason::Evicted, Some(expired as u64))]);
    assert!(call.bytes == written[expired..]);
}

fn no_sandbox(_: &SandboxRequest) -> Answer {
    Answer::Refusal(Refusal { code: Code::NotFound.into(), message: "the sandbox is gone".into() })
}

/// Archives 400 kB as the task `flood`, and gives them once the archive is within 100 kB.
async fn flood(server: &TestServer, sidecar: &mut Sidecar) -> Vec<u8> {
    let mut file = sidecar.start(&finished("flood", "c-flood"), "").await;
    let mut written = vec![0; 400_000];
    fastrand::Rng::with_seed(1).fill(&mut written);
    sidecar.output.commit(written.chunks(5000).map(|part| file.data(part)).collect()).await.unwrap();
    sidecar.output.end(&file).await;
    let store = server.store();
    eventually(async || {
        let state = store.output_state().await.unwrap();
        (state.bytes() <= 100_000 && state.recent_bytes < 12_500).then_some(())
    })
    .await;
    written
}

#[tokio::test]
async fn the_largest_run_gives_way_and_a_line_stays_in_its_place_until_retention() {
    for has_own_block in [false, true] {
        let server = TestServer::with(|config| config.output.max_bytes = 100_000).await;
        let mut sidecar = Sidecar::connect(&server, "a").await;
        let from_start = Subscriber::begin(&server, everything()).await.unwrap().request;
        sidecar.archive(&finished("quiet", "c"), "a line\n").await;
        if has_own_block {
            seal(&server).await;
        }
        let written = flood(&server, &mut sidecar).await;

        assert_eq!(read(&server, of_task("quiet")).await.outcome(), ("a line\n", EndReason::RunEnded, true));
        let call = sidecar.output.serving(no_sandbox, read(&server, of_task("flood"))).await;
        let lost = written.len() - call.bytes.len();
        assert_eq!(call.gaps, [gap(0, GapReason::Evicted, Some(lost as u64))]);
        assert!(call.bytes == written[lost..]);
        // Once its cursor has passed the stream's start, a subscriber is told only where the loss ends.
        let evicted = match has_own_block {
            false => format!("flood EVICTED {} None", lost - 1),
            true => format!("flood EVICTED 0 Some({lost})"),
        };
        for request in [from_start, SubscribeOutputRequest { since: Some(from_ms(0)), ..everything() }] {
            let mut subscriber = Subscriber::begin(&server, request).await.unwrap();
            subscriber.expect(&["quiet a line\n", "quiet end true", evicted.as_str()]).await;
        }
        assert!(!reports_damage(&server).await);

        output::run_due_work(server.compactor(), now_ms() + 8 * DAY_MS).await.unwrap();
        assert_eq!(read(&server, of_task("quiet")).await.gaps, [gap(0, GapReason::Expired, Some(7))]);
        assert_eq!(server.store().output_state().await.unwrap().bytes(), 0);
    }
}

#[tokio::test]
async fn what_gave_way_is_read_from_the_sandbox_unless_its_start_is_rotated_away() {
    let server = TestServer::with(|config| config.output.max_bytes = 100_000).await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let written = flood(&server, &mut sidecar).await;
    for rotated in [0, 1000] {
        let content = &written[rotated..];
        let sandbox = |request: &SandboxRequest| {
            let Some(Action::Read(asked)) = &request.action else { panic!("{request:?}") };
            let rest = &content[asked.offset as usize..];
            let mut file = File { id: 0, offset: asked.offset };
            let chunks = vec![file.data(&rest[..rest.len().min(asked.max_bytes as usize).min(100_000)])];
            Answer::Part(FilePart {
                chunks,
                checkpoint: file.offset.to_string().into(),
                size: content.len() as u64,
            })
        };
        let call = sidecar.output.serving(sandbox, read(&server, of_task("flood"))).await;
        assert!(written.ends_with(&call.bytes));
        assert_eq!((call.bytes.len() == written.len(), call.end.complete), (rotated == 0, rotated == 0));
    }
}

#[tokio::test]
async fn damage_costs_only_its_own_segment_and_is_reported() {
    let server = TestServer::embedded(|_| {}).await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let from_start = Subscriber::begin(&server, everything()).await.unwrap().request;
    sidecar.archive(&finished("sound", "c1"), "sound").await;
    let mut file = sidecar.start(&finished("t", "c2"), "flipped").await;
    seal(&server).await;
    let block = blocks(&server).remove(0);
    sidecar.output.commit(vec![file.data("later"), file.end()]).await.unwrap();
    let mut content = fs::read(&block).unwrap();
    *content.last_mut().unwrap() ^= 1;
    fs::write(&block, content).unwrap();

    assert_eq!(read(&server, of_task("sound")).await.text(), "sound");
    assert!(!reports_damage(&server).await);
    let call = read(&server, of_task("t")).await;
    assert_eq!(
        (call.outcome(), &call.gaps[..]),
        (("later", EndReason::RunEnded, false), &[gap(0, GapReason::Damaged, Some(7))][..])
    );
    assert!(reports_damage(&server).await);
    let mut subscriber = Subscriber::begin(&server, from_start).await.unwrap();
    subscriber
        .expect(&["sound sound", "sound end true", "t DAMAGED 0 Some(7)", "t later", "t end false"])
        .await;

    output::run_due_work(server.compactor(), now_ms() + 8 * DAY_MS).await.unwrap();
    assert!(!reports_damage(&server).await);
}

#[tokio::test]
async fn an_end_after_damage_is_incomplete_however_many_other_streams_had_gaps() {
    let server = TestServer::embedded(|_| {}).await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let from_start = Subscriber::begin(&server, everything()).await.unwrap().request;
    let file = sidecar.start(&finished("t", "c"), "lost").await;
    seal(&server).await;
    fs::remove_file(blocks(&server).remove(0)).unwrap();
    let runs: Vec<_> = (0..1000).map(|index| running("other", &format!("c{index}"))).collect();
    let mut others = sidecar.output.open_all(&runs).await;
    let gaps = others.iter_mut().map(|other| other.gap(GapReason::Rotated, None));
    sidecar.output.commit(gaps.chain([file.end()]).collect()).await.unwrap();

    let mut subscriber = Subscriber::begin(&server, from_start).await.unwrap();
    subscriber.expect(&["t DAMAGED 0 Some(4)"]).await;
    subscriber.expect(&["other ROTATED 0 None"; 1000]).await;
    subscriber.expect(&["t end false"]).await;
}

#[tokio::test]
async fn a_start_deletes_stray_blocks_and_reports_missing_ones() {
    let server = TestServer::embedded(|_| {}).await;
    Sidecar::connect(&server, "a").await.archive(&finished("t", "c"), "text").await;
    seal(&server).await;
    let block = blocks(&server).remove(0);
    fs::rename(&block, block.with_file_name("stray")).unwrap();
    let server = server.restart().await;
    eventually(async || (reports_damage(&server).await && blocks(&server).is_empty()).then_some(())).await;
    assert_eq!(read(&server, of_task("t")).await.gaps, [gap(0, GapReason::Damaged, Some(4))]);
}

#[tokio::test]
async fn a_deleted_run_takes_its_output_with_it_and_old_cursors_hear_of_that() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let from_start = Subscriber::begin(&server, everything()).await.unwrap().request;
    let mut file = sidecar.start(&finished("gone", "c1"), "text").await;
    server.store().delete_all_runs().await;
    sidecar.output.write(&mut file, "still on its way").await;
    seal(&server).await;
    assert_eq!(index_rows(&server).await, 0);
    sidecar.start(&running("t", "c2"), "next").await;
    Subscriber::begin(&server, from_start).await.unwrap().expect(&[" EXPIRED 0 None", "t next"]).await;
}

#[tokio::test]
async fn only_those_who_may_see_a_deleted_run_hear_of_it() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.start(&command_run("a", "web", "gone", "c1", now_ms()), "text").await;
    server.store().delete_all_runs().await;
    sidecar.start(&running("t", "c2"), "next").await;
    for (framework, file) in [("id-of-web", ""), ("id-of-batch", "stdout")] {
        let cursor = format!("{}.0", server.store().id());
        let (caller, request) =
            (Caller::limited_to(framework), SubscribeOutputRequest { cursor, ..everything() });
        let responses = crate::query::output::subscribe(server.services().output.clone(), &caller, request)
            .await
            .unwrap();
        let source = responses.skip(1).next().await.unwrap().unwrap().source.unwrap();
        assert_eq!((&*source.framework_id, &*source.file), (framework, file));
    }
}

#[tokio::test]
async fn the_owners_of_deleted_runs_are_not_kept_without_limit() {
    let server = TestServer::start().await;
    let store = server.store();
    let fill = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
        INSERT INTO output_forgotten SELECT i, CAST(i AS TEXT), '', '', '' FROM n";
    store.run_sql(fill).await;
    store.run_sql("UPDATE output_state SET last_sequence = 10000").await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.start(&running("gone", "c1"), "text").await;
    store.delete_all_runs().await;
    assert_eq!(store.count_rows("output_forgotten").await, 10_000);
    assert!(matches!(store.output_index(0, 1).await.unwrap().forgotten[..], [(1, None)]));
}

#[tokio::test]
async fn a_flood_waits_for_the_sealer_and_a_few_lines_wait_only_much_later() {
    let server = TestServer::with(|config| config.output.max_unsealed_bytes = 50_000).await;
    let (mut loud, mut quiet) = (Sidecar::connect(&server, "a").await, Sidecar::connect(&server, "b").await);
    let mut flood = loud.start(&running("flood", "c1"), &"x".repeat(60_000)).await;
    let mut lines = quiet.start(&command_run("b", "batch", "lines", "c2", now_ms()), "").await;
    loud.output.post(vec![flood.data("held up")]).await;
    for _ in 0..5 {
        quiet.output.write(&mut lines, "y".repeat(30_000)).await;
    }
    quiet.output.post(vec![lines.data("held up")]).await;
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    assert_eq!(read(&server, of_task("flood")).await.bytes.len(), 60_000);
    assert_eq!(read(&server, of_task("lines")).await.bytes.len(), 150_000);

    seal(&server).await;
    for (sidecar, task) in [(&mut loud, "flood"), (&mut quiet, "lines")] {
        sidecar.output.commit(Vec::new()).await.unwrap();
        assert!(read(&server, of_task(task)).await.text().ends_with("held up"));
    }
}

#[tokio::test]
async fn the_index_points_to_a_loss_that_is_told_after_the_range_that_it_cost() {
    let server = TestServer::with(|config| config.output.max_bytes = 100_000).await;
    flood(&server, &mut Sidecar::connect(&server, "a").await).await;
    let store = server.store();
    assert!(store.output_index(0, 3).await.unwrap().last_loss > Some(3));
    assert!(store.output_activity(0, 3).await.unwrap().is_none());
}

#[tokio::test]
async fn output_that_was_sealed_meanwhile_is_not_sealed_again() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&finished("t", "c"), "one\n").await;
    let store = server.store();
    sidecar.output.commit(vec![file.data("two\n"), file.end()]).await.unwrap();
    let stale = store.unsealed_output(u64::MAX).await.unwrap().unwrap();
    assert!(crate::jobs::output::seal(server.compactor(), 1).await.unwrap());
    let before = store.output_state().await.unwrap().bytes();

    let refusal = store.seal_output(stale.range, "output/late".into(), 1, Vec::new()).await.unwrap_err();
    assert!(refusal.to_string().contains("sealed again"), "{refusal}");
    assert_eq!(store.output_state().await.unwrap().bytes(), before);
    assert_eq!(read(&server, of_task("t")).await.text(), "one\ntwo\n");
}
