use std::collections::BTreeMap;

use fastrand::Rng;
use regex::bytes::RegexBuilder;
use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::{Match, SearchOutputRequest, SearchOutputResponse, SubscribeOutputRequest};

use crate::jobs::output::compact::compact;
use crate::model::{Caller, HOUR_MS, OutputPolicy};
use crate::query::output::tests::script::*;

const WORDS: [&str; 14] = [
    "ERROR",
    "error:",
    "disk full",
    "\x1b[1;31mERROR\x1b[0m: disk full",
    "time\x1b[0mout",
    "OutOfMemoryError",
    "Fehlerü",
    "\u{212a}illed",
    "killed",
    "\n",
    "\n",
    "\r\n",
    "\n\n",
    "3f2b1c9e-8af9-11e8-8d69-5ab0267d490f",
];
const PATTERNS: [&str; 14] = [
    "ERROR",
    "ERROR: disk full",
    "timeout",
    "Memory",
    "killed",
    "fehlerÜ",
    "^error",
    "full$",
    "^$",
    r"\w{8}-\w{4}",
    "8af9-11e8-8d69-5ab0267d49",
    "(disk|nothing) +full|Memo(ry)?",
    r"error:\s+[^x]{3}",
    "absent",
];

fn request(pattern: &str) -> SearchOutputRequest {
    SearchOutputRequest { pattern: pattern.into(), ..Default::default() }
}

/// All pages as one.
async fn search(server: &TestServer, mut request: SearchOutputRequest) -> SearchOutputResponse {
    let (mut client, mut all) = (client(server).await, SearchOutputResponse::default());
    loop {
        let page = client.search_output(request.clone()).await.unwrap().into_inner();
        all.matches.extend(page.matches);
        all.counts.extend(page.counts);
        all.counts_by_time.extend(page.counts_by_time);
        all.not_searched.extend(page.not_searched);
        all.bytes_read += page.bytes_read;
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return all;
        }
    }
}

async fn compact_all(server: &TestServer) {
    while compact(server.compactor(), now_ms() + HOUR_MS).await.unwrap() {}
}

/// All that a subscriber gets from the start, with each cursor.
async fn replay(server: &TestServer) -> Vec<(String, Event)> {
    let request =
        SubscribeOutputRequest { since: Some(from_ms(1)), catch_up_only: true, ..Default::default() };
    let (mut stream, mut all) =
        (client(server).await.subscribe_output(request).await.unwrap().into_inner(), Vec::new());
    while let Some(response) = stream.message().await.unwrap() {
        all.extend(response.event.map(|event| (response.cursor, event)));
    }
    all
}

/// A stream's lines, each with the step at which it last grew or was ended, and its offset.
#[derive(Default)]
struct Lines(Vec<(usize, u64, Vec<u8>)>, bool);

impl Lines {
    fn write(&mut self, step: usize, offset: u64, bytes: &[u8]) {
        for (offset, byte) in (offset..).zip(bytes) {
            if !std::mem::replace(&mut self.1, *byte != b'\n') {
                self.0.push((step, offset, Vec::new()));
            }
            let line = self.0.last_mut().unwrap();
            line.0 = step;
            line.2.push(*byte);
        }
    }

    fn cut(&mut self, step: usize) {
        if std::mem::take(&mut self.1) {
            self.0.last_mut().unwrap().0 = step;
        }
    }
}

#[tokio::test]
async fn a_search_finds_what_a_plain_scan_does() {
    let colours = RegexBuilder::new(r"\x1b(\[[0-9;]*m|\[)").build().unwrap();
    for seed in sidelight_test_support::seeds(3) {
        let (mut random, server) = (Rng::with_seed(seed), TestServer::start().await);
        let mut sidecar = Sidecar::connect(&server, "a").await;
        let mut streams = Vec::new();
        for name in ["0", "1", "2"] {
            let word = |_| format!("{}{}", random.choice(WORDS).unwrap(), random.choice(["", " "]).unwrap());
            let text = (0..2000).map(word).collect::<String>().into_bytes();
            streams.push((sidecar.start(&running(name, name), "").await, text, Lines::default()));
        }
        for step in 0..120 {
            let (file, text, lines) = &mut streams[random.usize(..3)];
            match random.u8(..20) {
                0 => {
                    lines.cut(step);
                    sidecar
                        .output
                        .commit(vec![file.gap(GapReason::Rotated, random.bool().then_some(7))])
                        .await
                        .unwrap();
                }
                1..3 => seal(&server).await,
                3 => {
                    let before = replay(&server).await;
                    compact_all(&server).await;
                    assert_eq!(replay(&server).await, before, "seed {seed}, step {step}");
                }
                _ => {
                    let bytes: Vec<u8> = text.drain(..random.usize(1..120)).collect();
                    lines.write(step, file.offset, &bytes);
                    let chunk = if random.bool() { file.data(&bytes) } else { file.compressed(&bytes) };
                    sidecar.output.commit(vec![chunk]).await.unwrap();
                }
            }
            if step % 4 > 0 {
                continue;
            }
            let request = SearchOutputRequest {
                ignore_case: random.bool(),
                whole_words: random.u8(..4) == 0,
                invert: random.u8(..6) == 0,
                page_size: random.u32(3..40),
                time_limit_seconds: random.bool().then_some(0.0),
                ..request(random.choice(PATTERNS).unwrap())
            };
            let edges = if request.whole_words { [r"\b{start-half}", r"\b{end-half}"] } else { ["", ""] };
            let plain = format!("{}(?:{}){}", edges[0], request.pattern, edges[1]);
            let plain = RegexBuilder::new(&plain)
                .multi_line(true)
                .crlf(true)
                .case_insensitive(request.ignore_case)
                .build()
                .unwrap();
            let mut expected = BTreeMap::new();
            for (name, (.., Lines(lines, _))) in streams.iter().enumerate() {
                for (step, offset, raw) in lines {
                    let with_end = colours.replace_all(raw, &b""[..]);
                    let line = with_end.strip_suffix(b"\n").unwrap_or(&with_end);
                    let is_match = plain.find_iter(&with_end).any(|it| it.end() <= line.len());
                    if is_match != request.invert && !with_end.is_empty() {
                        let text = String::from_utf8_lossy(line).trim_end_matches('\r').to_owned();
                        expected.insert((*step, *offset), (name.to_string(), *offset, text));
                    }
                }
            }
            let place = |it: Match| (it.source.unwrap().container_id, it.offset, it.line);
            let found: Vec<_> =
                search(&server, request.clone()).await.matches.into_iter().map(place).collect();
            assert_eq!(
                found,
                Vec::from_iter(expected.into_values().rev()),
                "seed {seed}, step {step}, {request:?}"
            );
            let counted = search(&server, SearchOutputRequest { count: true, ..request }).await;
            let by_time: f64 = counted.counts_by_time.iter().map(|it| it.count).sum();
            assert_eq!([counted.counts.iter().map(|it| it.count).sum(), by_time], [found.len() as f64; 2]);
        }
    }
}

#[tokio::test]
async fn compacted_output_is_read_only_where_a_word_may_be_and_long_lines_hide_nothing() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&running("t", "c"), "one\ntwo\n").await;
    let text = [
        "ab ".repeat(199_000),
        "\x1b[31mneedle\x1b[0m".into(),
        "cd ".repeat(300_000),
        "\nlast haystack".into(),
    ]
    .concat();
    for part in text.as_bytes().chunks(300_003) {
        sidecar.output.commit(vec![file.compressed(part)]).await.unwrap();
        seal(&server).await;
    }
    let old = server.compactor().store.output_index(0, 1).await.unwrap().items.remove(0).kind;
    let mut bytes_read = Vec::new();
    for _ in 0..2 {
        let found = search(&server, request("needle")).await;
        let [found_line] = &found.matches[..] else { panic!("{} matches", found.matches.len()) };
        let place = found_line.highlights[0];
        assert!(found_line.is_cut && &found_line.line[place.start as usize..place.end as usize] == "needle");
        bytes_read.push(found.bytes_read);
        let two = search(&server, SearchOutputRequest { context_lines: 1, ..request("^two") })
            .await
            .matches
            .remove(0);
        assert!(two.offset == 4 && two.before == ["one"] && two.after[0].starts_with("ab ab"));
        assert_eq!(search(&server, request("haystack$")).await.matches[0].line, "last haystack");
        assert!(read(&server, of_task("t")).await.text() == format!("one\ntwo\n{text}"));
        compact_all(&server).await;
    }
    assert!(bytes_read[1] < bytes_read[0] / 2.0, "{bytes_read:?}");

    // A reader that found a segment just before it was compacted still gets it.
    let (crate::store::output_read::ItemKind::Sealed(old), service) = (old, server.compactor()) else {
        panic!()
    };
    let entries = service.output.archive(&service.store).load(&old).await.unwrap().unwrap();
    assert_eq!(entries.iter().map(|it| it.span).collect::<Vec<_>>(), [8, 300_003]);
}

#[tokio::test]
async fn what_was_not_searched_is_said_but_not_to_a_stranger() {
    let server = TestServer::with(|config| {
        _ = config.output.framework_policies.insert("lazy".into(), OutputPolicy::OnDemand)
    })
    .await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.report(&[&command_run("a", "lazy", "l", "l", now_ms())]).await;
    let mut file = sidecar.start(&running("t", "c"), "old error\n").await;
    seal(&server).await;
    crate::jobs::output::expire_oldest(server.compactor()).await.unwrap();
    sidecar.output.commit(vec![file.gap(GapReason::Rotated, None), file.data("new error\n")]).await.unwrap();

    let of_stdout = SearchOutputRequest { file: strings(&["stdout"]), ..request("error") };
    let answer = search(&server, of_stdout.clone()).await;
    let reasons: Vec<_> =
        answer.not_searched.iter().map(|it| (it.reason(), &*it.example.as_ref().unwrap().task_id)).collect();
    assert_eq!(
        reasons,
        [(GapReason::Unspecified, "t"), (GapReason::Expired, "t"), (GapReason::NotArchived, "l")]
    );
    assert_eq!(
        server.json("/v1/output/search?pattern=ERROR&ignore_case&since=1h").await["matches"][0]["line"],
        "new error"
    );
    let earlier = SearchOutputRequest { until: Some(from_ms(now_ms() - HOUR_MS)), ..request("error") };
    assert_eq!(search(&server, earlier).await, SearchOutputResponse::default());
    let stranger = super::get(&server.services().output, &Caller::limited_to("id-of-other"), of_stdout).await;
    assert_eq!(stranger.unwrap(), SearchOutputResponse::default());
}

#[tokio::test]
async fn a_faulty_pattern_is_refused_with_its_place_and_everyday_ones_work() {
    let server = TestServer::start().await;
    let mut client = client(&server).await;
    for (pattern, words) in [
        ("disk (full", "character 6: unclosed group"),
        (r"(\w{99}){99}", "too large"),
        ("", "give a pattern"),
    ] {
        assert_refused(client.search_output(request(pattern)).await, Code::InvalidArgument, words);
    }
    Sidecar::connect(&server, "a")
        .await
        .archive(&running("t", "c"), &format!("a[1] trace={}\n", "f".repeat(64)))
        .await;
    assert_eq!(search(&server, request(r"trace=\w{64}")).await.matches.len(), 1);
    assert_eq!(
        search(&server, SearchOutputRequest { fixed_string: true, ..request("a[1") }).await.matches.len(),
        1
    );
}
