//! Times, addresses, credentials, tokens, queries and cursors.

#![no_main]

#[path = "../../proto/tests/checks/mod.rs"]
mod proto;

use sidelight_aggregator::fuzz_checks as aggregator;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    proto::time(input);
    proto::address(input);
    sidelight_mesos::master::fuzz_checks::setting(input);
    aggregator::setting(input);
    aggregator::query(input);
    aggregator::cursor(input);
});
