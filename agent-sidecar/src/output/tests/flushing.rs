//! Lines that gather while the aggregator states a flush interval.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use super::rig::{RUN, Rig};
use crate::output::message::Message;

#[test]
fn lines_gather_for_the_interval_unless_somebody_waits_for_them() {
    let mut rig = Rig::new();
    rig.flush_interval = Duration::from_secs(2);
    let mut stdout = File::create(rig.launch(RUN).join("stdout")).unwrap();
    let mut print = |rig: &mut Rig, ms| {
        stdout.write_all(b"line\n").unwrap();
        rig.advance(Duration::from_millis(ms));
        rig.stdout().offset / 5
    };
    rig.settle();
    rig.advance(Duration::from_secs(3));
    assert_eq!([100, 100, 100, 2000].map(|ms| print(&mut rig, ms)), [1, 1, 1, 4]);

    assert_eq!(print(&mut rig, 100), 4);
    rig.send(Message::Flush { request_id: 1, container_id: RUN.into(), file: "stdout".into() });
    rig.advance(Duration::ZERO);
    assert_eq!((rig.stdout().offset / 5, rig.replies.len()), (5, 1));

    assert_eq!(print(&mut rig, 100), 5);
    rig.end_ago(RUN, Duration::ZERO);
    assert_eq!([100, 100].map(|ms| print(&mut rig, ms)), [7, 8]);
}

#[test]
fn a_file_that_rotates_or_grows_fast_is_not_left_to_wait() {
    let mut rig = Rig::new();
    rig.flush_interval = Duration::from_secs(2);
    let path = rig.launch(RUN).join("stdout");
    let mut stdout = File::create(&path).unwrap();
    let print = |rig: &mut Rig, stdout: &mut File, bytes, ms| {
        stdout.write_all(&vec![b'x'; bytes]).unwrap();
        rig.advance(Duration::from_millis(ms));
        rig.stdout().offset
    };
    rig.settle();
    rig.advance(Duration::from_secs(3));
    assert_eq!([1, 1].map(|bytes| print(&mut rig, &mut stdout, bytes, 100)), [1, 1]);
    std::fs::rename(&path, path.with_extension("1")).unwrap();
    let mut stdout = File::create(&path).unwrap();
    assert!(print(&mut rig, &mut stdout, 1, 100) >= 2);

    rig.advance(Duration::from_secs(5));
    let offsets = [100_000, 1, 1].map(|bytes| print(&mut rig, &mut stdout, bytes, 100));
    assert_eq!(offsets, [100_003, 100_004, 100_005]);
}
