//! The records and blocks of history and of output, behind their checksums.

#![no_main]

use sidelight_aggregator::fuzz_checks as check;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check::history_record(input);
    check::segment(input);
});
