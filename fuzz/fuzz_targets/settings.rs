//! Times, addresses, credentials, tokens, queries and cursors.

#![no_main]

use sidelight_aggregator::fuzz_checks as aggregator;
use sidelight_proto::fuzz_checks as proto;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    proto::time(input);
    proto::address(input);
    sidelight_mesos::master::fuzz_checks::setting(input);
    aggregator::setting(input);
    aggregator::query(input);
    aggregator::cursor(input);
});
