//! Cursors, blocks and queries, damaged at random.

use sidelight_proto::v1::GapReason;
use sidelight_test_support::fuzz;

use crate::codec::{Entry, output_block};
use crate::fuzz_checks;

#[test]
fn a_cursor_is_refused_or_lies_within_the_store() {
    fuzz("settings", &["id.17", "id.17.4096"], fuzz_checks::cursor);
}

#[test]
fn a_damaged_segment_is_never_taken_for_sound() {
    for text in ["a".to_owned(), "the same line\n".repeat(50)] {
        let gap = Entry::gap(text.len() as u64, GapReason::Rotated, None);
        let (block, segments) = output_block::encode(vec![(1, Entry::plain(0, text.into())), (1, gap)]);
        let sound = &block[segments[0].position as usize..];
        fuzz("stored", &[sound], |input| {
            assert_eq!(segments[0].decode(input).is_some(), input == sound);
            fuzz_checks::segment(input);
        });
    }
}

#[test]
fn a_query_is_read_or_refused_as_the_callers_mistake() {
    let samples = [
        "framework=a%20b&task=t&follow=true&tail_lines=10&wait=1m30s&at=1798187527.5",
        "group_by=app&since=90m&until=2026-03-01T12:00:00Z&step=60",
        "live=false&page_size=10&label=a%3Db",
    ];
    fuzz("settings", &samples, fuzz_checks::query);
}
