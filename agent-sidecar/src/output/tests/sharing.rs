//! Many runs share one thread, one link and few descriptors.

use std::fs::File;
use std::time::Duration;

use sidelight_proto::ingest::v1::chunk::Body;

use super::logger::append;
use super::rig::{RUN, Rig};
use super::store::data;
use crate::output::outbox::{HEADROOM, MAX_WINDOW};
use crate::output::search::MAX_FILES;

/// A gigabyte with no newline, which takes no room on disk.
fn flood(rig: &mut Rig, run: &str) {
    File::create(rig.launch(run).join("stdout")).unwrap().set_len(1 << 30).unwrap();
}

fn bytes_in_flight(rig: &Rig, run: &str) -> usize {
    let chunks = rig.in_flight.iter().flat_map(|batch| &batch.chunks);
    let of_run = chunks.filter(|chunk| rig.store.streams[chunk.stream_id as usize].container_id == run);
    of_run
        .map(|chunk| if let Some(Body::Data(payload)) = &chunk.body { payload.length as usize } else { 0 })
        .sum()
}

#[test]
fn an_endless_line_waits_for_acknowledgements_and_a_neighbour_does_not_wait_for_it() {
    let mut rig = Rig::new();
    flood(&mut rig, "flood");
    let neighbour = rig.launch(RUN).join("stdout");
    rig.connect();
    for _ in 0..8 {
        rig.work_unacknowledged();
        assert!((1..MAX_WINDOW + HEADROOM).contains(&bytes_in_flight(&rig, "flood")));
        append(&neighbour, "line\n");
        rig.work_unacknowledged();
        assert_eq!(bytes_in_flight(&rig, RUN), 5);
        while rig.commit_one() {}
    }
}

#[test]
fn floods_take_turns_and_live_ones_go_before_the_backlog() {
    let mut rig = Rig::new();
    for run in ["finished", "a", "b"] {
        flood(&mut rig, run);
    }
    rig.end_ago("finished", Duration::from_secs(600));
    rig.connect();
    let offset = |rig: &Rig, run| rig.store.find(run, "stdout").map_or(0, |stream| stream.offset);
    while offset(&rig, "a") + offset(&rig, "b") < 12 << 20 {
        rig.work();
        rig.commit_one();
    }
    let [finished, a, b] = ["finished", "a", "b"].map(|run| offset(&rig, run));
    assert!(a.abs_diff(b) <= 1 << 20 && (1..a / 2).contains(&finished), "{finished} {a} {b}");
}

#[test]
fn hundreds_of_runs_are_followed_within_the_limit_on_open_files() {
    let mut rig = Rig::new();
    rig.config.max_open_files = 10;
    let files: Vec<_> = (0..600).map(|run| rig.launch(&run.to_string()).join("stdout")).collect();
    for text in ["one ", "two"] {
        files.iter().for_each(|file| append(file, text));
        rig.settle();
        assert_eq!(rig.open_files(), 10);
    }
    let streams = rig.store.streams.iter().filter(|stream| stream.pieces == [data("one two")]);
    assert_eq!(streams.count(), files.len());
}

#[test]
fn a_long_backlog_is_taken_up_a_part_at_a_time_newest_first() {
    let mut rig = Rig::new();
    for run in 0..300 {
        append(&rig.launch(&run.to_string()).join("stdout"), "done");
        rig.end_ago(&run.to_string(), Duration::from_secs(100 + 10 * run));
    }
    rig.settle();
    assert!(rig.store.find("0", "stdout").is_some() && rig.store.find("299", "stdout").is_none());
    rig.advance(Duration::from_secs(10));
    assert_eq!(rig.store.streams.iter().filter(|it| it.ended && it.pieces == [data("done")]).count(), 300);
    assert_eq!((rig.open_files(), rig.next_timer()), (0, None));
}

#[test]
fn too_many_matching_files_are_reported() {
    let mut rig = Rig::new();
    rig.config.archive = vec!["*.log".parse().unwrap()];
    let sandbox = rig.launch(RUN);
    (0..=MAX_FILES).for_each(|number| append(&sandbox.join(format!("{number}.log")), "x"));
    rig.settle();
    assert_eq!(rig.store.streams.len(), 2 + MAX_FILES);
    assert_eq!(rig.finding_codes(), ["output-too-many-files"]);
    rig.end_ago(RUN, Duration::ZERO);
    rig.advance(Duration::from_secs(30));
    assert_eq!(rig.finding_codes(), ["output-too-many-files"]);
}
