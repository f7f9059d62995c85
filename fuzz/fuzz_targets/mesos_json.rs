//! The repair of Mesos's JSON, and the replies and events of agents and masters.

#![no_main]

use sidelight_mesos::master::{View, fuzz_checks as check};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check::repair(input);
    check::agent_reply(input);
    check::master_reply(&mut View::default(), input);
});
