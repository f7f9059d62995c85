//! The state directory, output's checkpoints, logrotate's settings and patterns of files.

#![no_main]

use sidelight_sidecar::fuzz_checks as check;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check::identity(input);
    check::frames(input);
    check::checkpoint(input);
    check::setting(input);
});
