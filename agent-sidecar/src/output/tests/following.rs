//! What a stream holds after each thing that can happen to its file.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use sidelight_proto::ingest::v1::OpenStream;
use sidelight_proto::v1::GapReason::{Capped, ContainerLogger, Deleted, Rotated, Truncated, Unreadable};

use super::logger::{Logger, Options, append, every_kind};
use super::rig::{RUN, Rig, record};
use super::store::Piece::Gap;
use super::store::{Store, data};
use crate::file_events::FileEvents;
use crate::output::stream::DELETED_GRACE;
use crate::output::tailer::SWEEP_INTERVAL;

const MOMENT: Duration = Duration::from_millis(500);

/// A run whose stdout holds `first`, all of it archived.
fn started(options: Options, first: &str) -> (Rig, Logger) {
    let mut rig = Rig::new();
    let logger = Logger::new(rig.launch(RUN).join("stdout"), options);
    logger.write(first);
    rig.settle();
    (rig, logger)
}

fn keeping(rotate: usize) -> Options {
    Options { rotate, ..Options::default() }
}

#[test]
fn under_a_foreign_logger_a_missing_or_empty_file_is_a_gap_and_not_an_empty_output() {
    for content in [None, Some(""), Some("text")] {
        let mut rig = Rig::new();
        let sandbox = rig.launch(RUN);
        content.iter().for_each(|text| fs::write(sandbox.join("stdout"), text).unwrap());
        rig.notices[0].record.has_foreign_logger = true;
        let written = content.filter(|text| !text.is_empty());
        assert_eq!(rig.finish(), [written.map_or(Gap(ContainerLogger, None), data)]);
    }
}

#[test]
fn the_holes_that_copytruncate_leaves_before_a_writer_that_does_not_append_are_not_output() {
    use std::io::Write;

    let (mut rig, logger) = started(Options { copytruncate: true, ..keeping(5) }, "");
    let (mut writer, mut written) = (File::create(&logger.path).unwrap(), String::new());
    for round in 0..4 {
        if round > 0 {
            logger.rotate();
        }
        let lines: String = (0..5000).map(|line| format!("round {round} line {line:05}\n")).collect();
        writer.write_all(lines.as_bytes()).unwrap();
        written += &lines;
        rig.settle();
    }
    assert!(rig.finish() == [data(&written)], "{} pieces", rig.stdout().pieces.len());
}

#[test]
fn binary_data_and_a_character_cut_in_two_arrive_byte_for_byte() {
    let (mut rig, logger) = started(keeping(0), "");
    logger.write(b"\xe2");
    rig.settle();
    assert_eq!(rig.stdout().pieces, [data(b"\xe2")]);
    logger.write(b"\x82\xac\xff\x00");
    assert_eq!(rig.finish(), [data(b"\xe2\x82\xac\xff\x00")]);
}

#[test]
fn rotations_are_followed_though_the_new_file_has_passed_the_old_position() {
    for options in every_kind(5) {
        for kill in [false, true] {
            let (mut rig, logger) = started(options, "one ");
            if kill {
                rig.kill_sidecar();
            }
            for text in ["two ", "three three ", "four four four "] {
                logger.write(text);
                logger.rotate();
            }
            logger.write("five five five five");
            let all = "one two three three four four four five five five five";
            assert_eq!(rig.finish(), [data(all)], "{options:?} {kill}");
        }
    }
}

#[test]
fn a_file_that_is_deleted_as_it_rotates_is_drained_through_its_descriptor() {
    let (mut rig, logger) = started(keeping(0), "one ");
    logger.write("two ");
    logger.rotate();
    logger.write("three ");
    rig.settle();
    for text in ["lost ", "five"] {
        logger.rotate();
        logger.write(text);
    }
    assert_eq!(rig.finish(), [data("one two three "), Gap(Rotated, None), data("five")]);
}

#[test]
fn a_run_first_seen_after_its_start_rotated_away_begins_with_a_gap() {
    for (rotate, pieces) in [
        (0, vec![Gap(Rotated, None), data("d")]),
        (2, vec![Gap(Rotated, None), data("bcd")]),
        (4, vec![data("abcd")]),
    ] {
        for options in every_kind(rotate) {
            let mut rig = Rig::new();
            let logger = Logger::new(rig.launch(RUN).join("stdout"), options);
            for text in ["a", "b", "c"] {
                logger.write(text);
                logger.rotate();
            }
            logger.write("d");
            assert_eq!(rig.finish(), pieces, "{options:?}");
        }
    }
}

#[test]
fn the_recorded_rotating_task_reads_as_a_gap_and_then_all_that_was_kept() {
    let mut rig = Rig::new();
    let sandbox = rig.launch(RUN);
    let recording = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/recording.tar.gz")).unwrap();
    let mut recording = tar::Archive::new(flate2::read::GzDecoder::new(recording));
    let mut entries = recording.entries().unwrap().flatten();
    let tree = entries.find(|entry| entry.path().unwrap().ends_with("tree-end.tar.gz")).unwrap();
    for mut entry in tar::Archive::new(flate2::read::GzDecoder::new(tree)).entries().unwrap().flatten() {
        let path = entry.path().unwrap().into_owned();
        if path.iter().any(|name| name == "rotating") && entry.header().entry_type().is_file() {
            entry.unpack(sandbox.join(path.file_name().unwrap())).unwrap();
        }
    }
    let kept: String = (11_501..=20_000).map(|number| format!("{number}\n")).collect();
    assert_eq!(rig.finish(), [Gap(Rotated, None), data(kept)]);
}

#[test]
#[ignore = "needs logrotate"]
fn the_real_logrotate_is_followed_in_each_of_its_ways() {
    Command::new("logrotate").arg("--version").output().expect("this test needs logrotate");
    for options in [
        "",
        "create",
        "compress",
        "compress\ndelaycompress",
        "copytruncate",
        "copytruncate\ncompress",
        "start 0",
    ] {
        let (mut rig, logger) = started(keeping(0), "0 ");
        let (config, state) = (logger.with("logrotate.conf"), logger.with("logrotate.state"));
        fs::write(&config, format!("\"{}\" {{\nrotate 5\n{options}\nsize 1\n}}", logger.path.display()))
            .unwrap();
        for round in 1..=8 {
            logger.write(format!("{round} "));
            match round {
                2 | 6 => rig.settle(),
                3 => rig.kill_sidecar(),
                _ => {}
            }
            assert!(
                Command::new("logrotate").arg("--state").args([&state, &config]).status().unwrap().success()
            );
            logger.wait_for_new_mtime();
            logger.write("");
        }
        assert_eq!(rig.finish(), [data("0 1 2 3 4 5 6 7 8 ")], "{options}");
    }
}

#[test]
fn a_file_rotated_while_it_was_empty_is_passed_over() {
    let (mut rig, logger) = started(keeping(3), "");
    logger.rotate();
    logger.write("first");
    assert_eq!(rig.finish(), [data("first")]);
}

#[test]
fn without_a_configuration_the_first_file_is_known_by_its_birth() {
    // Mesos creates the two files together. On a loaded machine that can take several attempts.
    let launch = |_| {
        let mut rig = Rig::new();
        let logger = Logger::new(rig.launch(RUN).join("stdout"), keeping(1));
        append(&logger.path.with_file_name("stderr"), "");
        let born = |name| logger.path.with_file_name(name).metadata().unwrap().created();
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| born(name).expect("TMPDIR must keep birth times"));
        (stderr < stdout + Duration::from_millis(5)).then_some((rig, logger, stdout))
    };
    let (mut rig, logger, launch) = (0..100).find_map(launch).unwrap();
    fs::remove_file(logger.with("logrotate.conf")).unwrap();
    logger.write("one ");
    File::open(&logger.path).unwrap().set_modified(launch + MOMENT).unwrap();
    logger.rotate();
    logger.write("two");
    assert_eq!(rig.finish(), [data("one two")]);
}

#[test]
fn the_fetchers_truncation_of_an_empty_file_is_no_gap() {
    let (mut rig, logger) = started(keeping(0), "");
    File::create(&logger.path).unwrap();
    rig.settle();
    rig.kill_sidecar();
    File::create(&logger.path).unwrap().set_len(0).unwrap();
    logger.write("hello");
    assert_eq!(rig.finish(), [data("hello")]);
}

#[test]
fn a_truncation_by_the_task_is_a_gap_even_if_the_file_has_grown_back() {
    let (mut rig, logger) = started(keeping(0), "one");
    logger.write("lost");
    fs::write(&logger.path, "longer than before").unwrap();
    assert_eq!(rig.finish(), [data("one"), Gap(Truncated, None), data("longer than before")]);
}

#[test]
fn bytes_read_between_a_copy_and_its_truncation_are_not_repeated() {
    let first = "0123456789abcdef".repeat(20);
    let (mut rig, logger) = started(keeping(3), &first);
    logger.wait_for_new_mtime();
    fs::copy(&logger.path, logger.with(1)).unwrap();
    logger.write("racing");
    rig.advance(Duration::from_secs(2));
    fs::write(&logger.path, "next").unwrap();
    assert_eq!(rig.finish(), [data(first + "racing"), Gap(Truncated, None), data("next")]);
}

#[test]
fn a_writer_that_keeps_its_renamed_file_is_followed_and_a_second_one_leaves_a_gap() {
    let (mut rig, logger) = started(keeping(3), "one ");
    logger.rotate();
    rig.settle();
    append(&logger.with(1), "two ");
    rig.settle();
    logger.write("three");
    rig.settle();
    append(&logger.with(1), "late");
    assert_eq!(rig.finish(), [data("one two three"), Gap(Rotated, Some(4))]);
}

#[test]
fn a_damaged_or_removed_rotated_file_costs_only_itself() {
    for (damage, reason) in [(Some("not gzip"), Unreadable), (None, Rotated)] {
        let mut rig = Rig::new();
        let logger = Logger::new(rig.launch(RUN).join("stdout"), Options { compress: true, ..keeping(9) });
        for text in ["a", "b", "c"] {
            logger.write(text);
            logger.rotate();
        }
        let middle = logger.with("2.gz");
        damage.map_or_else(|| fs::remove_file(&middle), |text| fs::write(&middle, text)).unwrap();
        assert_eq!(rig.finish(), [data("a"), Gap(reason, None), data("c")]);
    }
}

#[test]
fn a_deleted_file_is_read_while_it_grows_and_then_let_go() {
    let (mut rig, logger) = started(keeping(0), "one ");
    let mut writer = File::options().append(true).open(&logger.path).unwrap();
    fs::remove_file(&logger.path).unwrap();
    rig.settle();
    std::io::Write::write_all(&mut writer, b"two").unwrap();
    drop(writer);
    rig.settle();
    assert_eq!(rig.open_files(), 1);
    rig.advance(DELETED_GRACE + MOMENT);
    assert_eq!(rig.open_files(), 0);
    assert_eq!(rig.finish(), [data("one two"), Gap(Deleted, None)]);
}

#[test]
fn a_deleted_file_outlasts_a_short_outage_and_is_an_exact_gap_after_a_long_one() {
    let short = vec![data("one two three")];
    let long = vec![data("one "), Gap(Rotated, Some(4)), data("three")];
    for (outage, open_files, pieces) in [(MOMENT, 1, short), (SWEEP_INTERVAL, 0, long)] {
        let (mut rig, logger) = started(keeping(0), "one ");
        logger.write("two ");
        rig.work_unacknowledged();
        rig.disconnect();
        logger.rotate();
        logger.write("three");
        rig.advance(outage);
        assert_eq!(rig.open_files(), open_files);
        assert_eq!(rig.finish(), pieces);
    }
}

#[test]
fn a_collected_sandbox_is_drained_if_it_was_open_and_a_gap_if_not() {
    for (kill, pieces) in [(false, vec![data("one two")]), (true, vec![data("one "), Gap(Deleted, None)])] {
        let (mut rig, logger) = started(keeping(0), "one ");
        if kill {
            rig.kill_sidecar();
        }
        logger.write("two");
        fs::remove_dir_all(logger.path.parent().unwrap()).unwrap();
        assert_eq!(rig.finish(), pieces);
        assert_eq!(rig.open_files(), 0);
    }
}

#[test]
fn a_stream_ends_only_when_the_run_is_over_and_the_file_has_been_quiet() {
    let (mut rig, logger) = started(keeping(0), "");
    rig.advance(Duration::from_secs(3600));
    rig.end_ago(RUN, Duration::ZERO);
    for _ in 0..5 {
        rig.advance(MOMENT);
        assert!(!rig.stdout().ended);
        logger.write("late ");
    }
    rig.advance(rig.config.quiet_period);
    assert!(rig.stdout().ended);
    assert_eq!(rig.stdout().pieces, [data("late ".repeat(5))]);
    let never_there = rig.store.find(RUN, "stderr").unwrap();
    assert!(never_there.ended && never_there.pieces.is_empty());
}

#[test]
fn the_end_waits_for_a_logger_that_is_in_the_middle_of_a_rotation() {
    let (mut rig, logger) = started(keeping(3), "one ");
    fs::rename(&logger.path, logger.with(1)).unwrap();
    rig.end_ago(RUN, Duration::ZERO);
    rig.advance(Duration::from_secs(10));
    logger.write("two");
    assert_eq!(rig.finish(), [data("one two")]);
}

#[test]
fn files_that_appear_late_are_found_with_file_events_and_without() {
    for (events, codes) in
        [(FileEvents::start(), vec![]), (FileEvents::switched_off(), vec!["output-polled"])]
    {
        let mut rig = Rig::with_events(events);
        let (executor, task) = (rig.launch("group"), rig.launch("group/task"));
        rig.settle();
        append(&executor.join("stdout"), "executor");
        append(&task.join("stdout"), "task");
        rig.settle();
        assert_eq!(rig.store.find("group", "stdout").unwrap().pieces, [data("executor")]);
        assert_eq!(rig.store.find("task", "stdout").unwrap().pieces, [data("task")]);
        assert_eq!(rig.finding_codes(), codes);
        assert_eq!(rig.next_timer().is_none(), codes.is_empty(), "idle files are polled only without events");
    }
}

#[test]
fn past_the_cap_only_lengths_are_sent() {
    let mut rig = Rig::new();
    rig.store.cap = Some(4);
    let logger = Logger::new(rig.launch(RUN).join("stdout"), Options { compress: true, ..keeping(3) });
    logger.write("0123456789");
    logger.rotate();
    logger.write("abc");
    assert_eq!(rig.finish(), [data("0123"), Gap(Capped, Some(6)), Gap(Capped, Some(3))]);
}

#[test]
fn a_new_store_is_given_what_is_still_on_disk_finished_runs_included() {
    let (mut rig, logger) = started(keeping(1), "gone ");
    for text in ["two ", "three"] {
        logger.rotate();
        logger.write(text);
        rig.settle();
    }
    assert_eq!(rig.finish(), [data("gone two three")]);
    rig.disconnect();
    rig.store = Store { id: "new".into(), ..Store::default() };
    rig.connect();
    rig.advance(Duration::from_secs(2));
    assert!(rig.stdout().ended);
    assert_eq!(rig.stdout().pieces, [Gap(Rotated, None), data("two three")]);
}

#[test]
fn an_old_run_is_archived_only_if_it_was_begun() {
    let (mut rig, logger) = started(keeping(0), "one ");
    rig.kill_sidecar();
    logger.write("two");
    append(&rig.launch("ancient").join("stdout"), "left alone");
    for run in [RUN, "ancient"] {
        rig.end_ago(run, rig.config.backfill * 2);
    }
    assert_eq!(rig.finish(), [data("one two")]);
    assert!(rig.store.find("ancient", "stdout").is_none());
}

#[test]
fn a_stream_that_only_the_store_remembers_is_finished() {
    let (mut rig, logger) = started(keeping(0), "one ");
    rig.kill_sidecar();
    rig.notices.clear();
    logger.write("two");
    append(&logger.path.with_file_name("secret"), "not archived");
    let unfinished = |file: &str| OpenStream { run: Some(record(RUN)), file: file.into(), old: false };
    rig.connect_with(vec![unfinished("stdout"), unfinished("secret")]);
    rig.advance(Duration::from_secs(2));
    assert!(rig.stdout().ended && rig.store.find(RUN, "secret").is_none());
    assert_eq!(rig.stdout().pieces, [data("one two")]);
}

#[test]
fn a_later_versions_checkpoint_gives_a_gap_and_no_repeat() {
    let (mut rig, logger) = started(keeping(0), "one ");
    rig.kill_sidecar();
    rig.store.streams[0].checkpoint = b"\x09future"[..].into();
    rig.settle();
    logger.write("two");
    assert_eq!(rig.finish(), [data("one "), Gap(Unreadable, None), data("two")]);
}

#[test]
fn files_that_match_a_pattern_are_archived_with_their_rotations() {
    let mut rig = Rig::new();
    rig.config.archive = vec!["**/*.log*".parse().unwrap()];
    let sandbox = rig.launch(RUN);
    rig.settle();
    for directory in ["logs/app", "containers/child"] {
        fs::create_dir_all(sandbox.join(directory)).unwrap();
    }
    append(&sandbox.join("containers/child/its-own.log"), "another run's");
    append(&sandbox.join("logs/secret.txt"), "secret");
    append(&sandbox.join("logs/app/gc.log"), "one ");
    rig.settle();
    fs::rename(sandbox.join("logs/app/gc.log"), sandbox.join("logs/app/gc.log.1")).unwrap();
    append(&sandbox.join("logs/app/gc.log"), "two");
    rig.settle();
    append(&sandbox.join("last.log"), "at the very end");
    rig.finish();
    let archived: Vec<_> =
        rig.store.streams[2..].iter().map(|it| (&*it.file, it.pieces.clone(), it.ended)).collect();
    let expected =
        [("logs/app/gc.log", vec![data("one two")], true), ("last.log", vec![data("at the very end")], true)];
    assert_eq!(archived, expected);
}
