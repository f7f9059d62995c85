//! RecordIO, ZooKeeper's replies and an agent's checkpoint files.

#![no_main]

use sidelight_mesos::master::fuzz_checks as check;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check::recordio(input);
    check::zookeeper_reply(input);
    check::checkpoint_file(sidelight_fuzz::scratch(), input);
});
