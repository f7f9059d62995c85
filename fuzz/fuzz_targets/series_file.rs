//! The file that `sidelight forecast` reads.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sidelight::fuzz_checks::series_file(input));
