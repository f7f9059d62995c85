//! The packed samples of a sidecar's flush.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sidelight_proto::fuzz_checks::flush(input));
