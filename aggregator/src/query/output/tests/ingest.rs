use super::script::*;
use crate::model::OutputPolicy;

#[tokio::test]
async fn what_was_acknowledged_survives_a_crash_with_its_checkpoint() {
    let server = TestServer::start().await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, finished("t", "c"));
    let mut file = sidecar.start(&run, "one ").await;
    seal(&server).await;
    for _ in 0..20 {
        sidecar.output.post(vec![file.compressed(b"two ")]).await;
    }
    sidecar.output.write(&mut file, b"\xff\x00").await;
    let store_id = sidecar.output.welcome.store_id.clone();
    drop(sidecar);

    let server = server.crash().await;
    let mut output = OutputStream::connect(&server, identity("a")).await;
    assert_eq!(output.welcome.store_id, store_id);
    let [unfinished] = &output.welcome.unfinished[..] else { panic!("{:?}", output.welcome) };
    assert_eq!((&*unfinished.file, unfinished.run.as_ref().unwrap().end), ("stdout", run.end));
    let opened = output.ask_to_open(&run, "stdout", true).await;
    assert_eq!((opened.offset, &opened.checkpoint[..], opened.closed), (86, &b"at 86"[..], false));
    output.end(&file).await;
    assert!(output.ask_to_open(&run, "stdout", false).await.closed);
    assert_eq!(OutputStream::connect(&server, identity("a")).await.welcome.unfinished, []);

    let call = read(&server, following("t")).await;
    assert_eq!(call.bytes, [&b"one "[..], &b"two ".repeat(20), b"\xff\x00"].concat());
    assert!(call.end.complete);
}

#[tokio::test]
async fn a_bad_chunk_fails_the_connection_and_stores_nothing_of_its_batch() {
    let server = TestServer::start().await;
    let run = running("t", "c");
    let with_payload = |file: &mut File, change: fn(&mut Payload)| {
        let mut chunk = file.compressed(b"text");
        let Some(chunk::Body::Data(payload)) = &mut chunk.body else { unreachable!() };
        change(payload);
        chunk
    };
    for case in 0..8 {
        let mut output = OutputStream::connect(&server, identity("a")).await;
        let mut file = output.open(&run, "stdout").await;
        assert_eq!(file.offset, 0, "case {case}");
        let good = file.data("good");
        let (bad, code, words) = match case {
            0 => (Chunk { offset: 3, ..file.data("x") }, Code::FailedPrecondition, "goes on at 4"),
            1 => (Chunk { stream_id: 99, ..file.data("x") }, Code::FailedPrecondition, "not open"),
            2 => (with_payload(&mut file, |p| p.length = 3), Code::InvalidArgument, "unpack"),
            3 => (with_payload(&mut file, |p| p.length = 5), Code::InvalidArgument, "unpack"),
            4 => (with_payload(&mut file, |p| p.bytes = "junk".into()), Code::InvalidArgument, "unpack"),
            5 => (with_payload(&mut file, |p| p.length = 2 << 20), Code::InvalidArgument, "impossible"),
            6 => (file.gap(GapReason::Rotated, Some(1 << 63)), Code::InvalidArgument, "impossible"),
            _ => {
                (Chunk { checkpoint: vec![0; 5000].into(), ..file.data("x") }, Code::InvalidArgument, "4 KiB")
            }
        };
        assert_refused(output.commit(vec![good, bad]).await, code, words);
    }
    assert_eq!(read(&server, of_task("t")).await.text(), "");
}

#[tokio::test]
async fn an_older_connection_is_fenced() {
    let server = TestServer::start().await;
    let mut older = OutputStream::connect(&server, identity("a")).await;
    let mut file = older.open(&running("t", "c"), "stdout").await;
    let mut newer = OutputStream::connect(&server, identity("a")).await;
    assert_refused(older.commit(vec![file.data("late")]).await, Code::Aborted, "another sidecar");
    assert_eq!(newer.open(&running("t", "c"), "stdout").await.offset, 0);

    // The store's own check, for a newer connection that this process does not know of.
    server.store().start_output(identity("a")).await.unwrap();
    file.offset = 0;
    assert_refused(newer.commit(vec![file.data("late")]).await, Code::Aborted, "another sidecar");
    assert_eq!(read(&server, of_task("t")).await.text(), "");
}

#[tokio::test]
async fn only_the_agent_that_reported_a_run_can_write_its_output() {
    let server = TestServer::start().await;
    let run = running("t", "c");
    let mut file = Sidecar::connect(&server, "a").await.start(&run, "mine").await;
    let mut other = OutputStream::connect(&server, identity("b")).await;
    assert!(other.ask_to_open(&run, "stdout", false).await.closed);
    assert!(other.ask_to_open(&run, "stderr", false).await.closed);
    assert_refused(other.commit(vec![file.data("forged")]).await, Code::FailedPrecondition, "not open");
    assert_eq!(read(&server, of_task("t")).await.text(), "mine");
}

#[tokio::test]
async fn an_agent_with_a_new_id_finishes_the_streams_of_its_old_one() {
    let server = TestServer::start().await;
    let run = finished("t", "c");
    Sidecar::connect(&server, "a").await.start(&run, "before ").await;
    let renamed = Identity { agent_id: "a2".into(), ..identity("a") };
    let mut output = OutputStream::connect(&server, renamed.clone()).await;
    let mut file = output.open(&run, "stdout").await;
    let hello = UsageHello { identity: Some(renamed), previous_agent_ids: strings(&["a"]), ..hello("a2") };
    let _usage = server.sidecar_with(hello).await;
    output.commit(vec![file.data("after"), file.end()]).await.unwrap();
    assert_eq!(read(&server, following("t")).await.outcome(), ("before after", EndReason::RunEnded, true));
}

#[tokio::test]
async fn an_open_stores_a_new_run_without_its_end() {
    let server = TestServer::start().await;
    let mut output = OutputStream::connect(&server, identity("a")).await;
    output.open(&finished("t", "c"), "stdout").await;
    assert!(output.ask_to_open(&finished("old", "d"), "stdout", true).await.closed);
    assert!(output.ask_to_open(&finished("t", "c"), "../x", false).await.closed);
    assert!(output.ask_to_open(&finished("t", "c"), &"d/".repeat(1500), false).await.closed);
    let runs = server.usage().await.list_runs(sidelight_proto::v1::ListRunsRequest::default()).await.unwrap();
    let runs: Vec<_> =
        runs.into_inner().runs.into_iter().map(|run| (run.container_id, run.ended_at)).collect();
    assert_eq!(runs, [("c".into(), None)]);
}

#[tokio::test]
async fn the_cap_is_on_all_files_of_a_run_together() {
    let server = TestServer::with(|config| config.output.run_cap_bytes = Some(10)).await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, finished("t", "c"));
    let mut stdout = sidecar.start(&run, "1234").await;
    assert_eq!(sidecar.output.ask_to_open(&run, "stderr", false).await.cap, Some(6));
    let mut stderr = sidecar.output.open(&run, "stderr").await;
    let chunks = vec![stderr.data("err"), stdout.compressed(b"567890"), stdout.data("more"), stdout.end()];
    sidecar.output.commit(chunks).await.unwrap();
    let call = read(&server, of_task("t")).await;
    assert_eq!(call.outcome(), ("1234567", EndReason::RunEnded, false));
    assert_eq!(call.gaps, [gap(7, GapReason::Capped, Some(7))]);
}

#[tokio::test]
async fn a_flood_leaves_room_for_the_error_that_follows_it() {
    let server = TestServer::with(|config| config.output.run_cap_bytes = Some(160)).await;
    let (mut sidecar, run) = (Sidecar::connect(&server, "a").await, finished("t", "c"));
    sidecar.archive(&run, &"x".repeat(500)).await;
    let mut stderr = sidecar.output.open(&run, "stderr").await;
    sidecar.output.write(&mut stderr, "it failed, and more").await;
    assert_eq!(read(&server, of_task("t")).await.gaps, [gap(150, GapReason::Capped, Some(350))]);
    assert_eq!(
        read(&server, ReadOutputRequest { file: "stderr".into(), ..of_task("t") }).await.text(),
        "it failed,"
    );
}

#[tokio::test]
async fn a_limit_of_zero_is_refused_at_the_start() {
    let dir = tempfile::tempdir().unwrap();
    for flag in ["--output-max-bytes", "--output-max-readers", "--output-run-cap", "--disk-budget"] {
        let mut config = crate::model::config::Config::new(dir.path().to_owned());
        config.listen.set_port(0);
        match flag {
            "--output-max-bytes" => config.output.max_bytes = 0,
            "--output-max-readers" => config.output.max_readers = 0,
            "--output-run-cap" => config.output.run_cap_bytes = Some(0),
            _ => config.history.disk_budget_bytes = 0,
        }
        let error = crate::Aggregator::start(config).await.err().unwrap().to_string();
        assert!(error.contains(flag), "{error}");
    }
}

#[tokio::test]
async fn a_policy_by_id_wins_over_one_by_name_and_over_the_default() {
    let server = TestServer::with(|config| {
        config.output.default_policy = OutputPolicy::Off;
        let policies = [
            ("batch", OutputPolicy::Archive),
            ("web", OutputPolicy::Archive),
            ("id-of-web", OutputPolicy::OnDemand),
        ];
        config.output.framework_policies = policies.map(|(name, policy)| (name.into(), policy)).into();
    })
    .await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    for (framework, is_archived) in [("batch", true), ("web", false), ("other", false)] {
        let run = command_run("a", framework, framework, framework, now_ms());
        sidecar.report(&[&run]).await;
        assert_eq!(
            sidecar.output.ask_to_open(&run, "stdout", false).await.closed,
            !is_archived,
            "{framework}"
        );
    }
    let selector = Some(Selector { task: strings(&["other"]), ..Default::default() });
    let outcome = try_read(&server, ReadOutputRequest { selector, ..Default::default() }).await;
    assert_refused(outcome, Code::PermissionDenied, "--output-policy");
}
