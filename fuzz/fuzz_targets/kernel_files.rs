//! Files of cgroups and of `/proc`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sidelight_sidecar::fuzz_checks::kernel_file(sidelight_fuzz::scratch(), input);
});
