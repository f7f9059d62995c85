//! Reading, listing and flushing on demand.

use std::fs;

use sidelight_proto::ingest::v1::sandbox_reply::Result as Answer;
use sidelight_proto::ingest::v1::sandbox_request::Action;
use sidelight_proto::ingest::v1::{FilePart, ListDirectory, ReadFile, SandboxRequest};
use sidelight_proto::v1::{FileKind, GapReason};
use tonic::Code;

use super::logger::{Logger, append, every_kind};
use super::rig::{RUN, Rig, record};
use super::store::{Piece, Stored, data};
use crate::output::message::Message;
use crate::output::on_demand;

pub(super) fn ask(rig: &Rig, run: &str, path: &str, action: Action) -> Answer {
    let request =
        SandboxRequest { request_id: 1, run: Some(record(run)), path: path.into(), action: Some(action) };
    on_demand::answer(&rig.config, rig.work_dir.path(), &request)
}

pub(super) fn read() -> Action {
    Action::Read(ReadFile { max_bytes: 100, ..ReadFile::default() })
}

pub(super) fn list() -> Action {
    Action::List(ListDirectory::default())
}

pub(super) fn code(answer: &Answer) -> Code {
    if let Answer::Refusal(refusal) = answer { refusal.code.into() } else { Code::Ok }
}

fn part(rig: &Rig, read: ReadFile) -> FilePart {
    let answer = ask(rig, RUN, "stdout", Action::Read(read));
    let Answer::Part(part) = answer else { panic!("{answer:?}") };
    part
}

/// Reads three bytes at a time to the end.
fn read_on(rig: &Rig, stream: &mut Stored) {
    loop {
        let part = part(
            rig,
            ReadFile { checkpoint: stream.checkpoint.clone(), offset: stream.offset, max_bytes: 3 },
        );
        let at_end = part.chunks.is_empty();
        part.chunks.into_iter().for_each(|chunk| stream.append(chunk));
        stream.checkpoint = part.checkpoint;
        if at_end {
            return;
        }
    }
}

#[test]
fn a_read_spans_rotated_files_from_any_offset_and_goes_on_after_more_rotation() {
    for options in every_kind(2) {
        let mut rig = Rig::new();
        let logger = Logger::new(rig.launch(RUN).join("stdout"), options);
        for text in ["lost", "0123", "4567"] {
            logger.write(text);
            logger.rotate();
        }
        logger.write("89");
        assert_eq!(part(&rig, ReadFile::default()).size, 11, "{options:?}");
        assert_eq!(part(&rig, ReadFile { offset: 99, max_bytes: 9, ..ReadFile::default() }).chunks, []);
        for offset in 1..=11 {
            let mut stream = Stored { offset, ..Stored::default() };
            read_on(&rig, &mut stream);
            let rest = &"0123456789"[offset as usize - 1..];
            assert_eq!(stream.pieces, Vec::from_iter((!rest.is_empty()).then(|| data(rest))), "{options:?}");
        }
        let mut stream = Stored::default();
        read_on(&rig, &mut stream);
        logger.write("ab");
        logger.rotate();
        logger.write("cd");
        read_on(&rig, &mut stream);
        assert_eq!(
            stream.pieces,
            [Piece::Gap(GapReason::Rotated, None), data("0123456789abcd")],
            "{options:?}"
        );
    }
}

#[test]
fn only_archived_files_can_be_read_until_sandbox_access_is_on() {
    let mut rig = Rig::new();
    rig.config.archive = vec!["**/*.log".parse().unwrap()];
    let sandbox = rig.launch(RUN);
    ["stderr", "gc.log", "token"].iter().for_each(|name| append(&sandbox.join(name), ""));
    let codes = |rig: &Rig| {
        let reads =
            ["stderr", "gc.log", "stdout", "token", "absent"].map(|path| code(&ask(rig, RUN, path, read())));
        (reads, code(&ask(rig, RUN, "", list())))
    };
    let (ok, missing, denied) = (Code::Ok, Code::NotFound, Code::PermissionDenied);
    assert_eq!(codes(&rig), ([ok, ok, missing, denied, denied], denied));
    assert!(format!("{:?}", ask(&rig, RUN, "token", read())).contains("--sandbox-access"));
    rig.config.sandbox_access = true;
    assert_eq!(codes(&rig), ([ok, ok, missing, ok, missing], ok));
    assert_eq!(code(&ask(&rig, "collected", "stdout", read())), missing);
}

#[test]
fn a_sandbox_nested_two_deep_is_found_from_the_top_level_id() {
    let mut rig = Rig::new();
    let sandbox = rig.launch("top/middle").join("containers/deep");
    fs::create_dir_all(&sandbox).unwrap();
    append(&sandbox.join("stdout"), "found");
    assert!(matches!(ask(&rig, "top/deep", "stdout", read()), Answer::Part(FilePart { size: 5, .. })));
}

#[test]
fn a_listing_comes_in_pages_in_order_of_name() {
    let mut rig = Rig::new();
    rig.config.sandbox_access = true;
    let logs = rig.launch(RUN).join("logs");
    fs::create_dir_all(logs.join("b")).unwrap();
    append(&logs.join("a"), "12345");
    std::os::unix::fs::symlink("a", logs.join("c")).unwrap();
    let page = |after: &str| {
        let action = Action::List(ListDirectory { after: after.into(), limit: 2 });
        let Answer::Listing(listing) = ask(&rig, RUN, "./logs/", action) else { panic!("refused") };
        listing
    };
    let (first, second) = (page(""), page("b"));
    assert_eq!((first.more, second.more, first.files[0].size), (true, false, 5));
    let files: Vec<_> =
        first.files.iter().chain(&second.files).map(|file| (&*file.path, file.kind())).collect();
    assert_eq!(
        files,
        [("logs/a", FileKind::Regular), ("logs/b", FileKind::Directory), ("logs/c", FileKind::Symlink)]
    );
}

#[test]
fn a_flush_is_answered_only_once_the_files_bytes_are_committed() {
    let mut rig = Rig::with_events(crate::file_events::FileEvents::switched_off());
    let stdout = rig.launch(RUN).join("stdout");
    rig.settle();
    append(&stdout, "12345");
    for (request_id, container_id) in [(1, RUN), (2, "unknown")] {
        rig.send(Message::Flush { request_id, container_id: container_id.into(), file: "stdout".into() });
    }
    rig.work_unacknowledged();
    let refused = rig.replies.pop().unwrap();
    assert_eq!(
        (refused.request_id, code(&refused.result.unwrap()), rig.replies.len()),
        (2, Code::NotFound, 0)
    );
    while rig.commit_one() | rig.work() {}
    assert_eq!((rig.replies[0].request_id, &rig.replies[0].result), (1, &Some(Answer::Flushed(5))));
}
