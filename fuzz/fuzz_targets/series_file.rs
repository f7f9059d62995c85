//! The file that `sidelight forecast` reads. The command line is no library, so its modules are included.

#![no_main]

#[path = "../../cli/src/commands/forecast/input/mod.rs"]
#[allow(dead_code)]
mod series;
#[path = "../../cli/src/terminal"]
#[allow(dead_code)]
mod terminal {
    pub(crate) mod text;
    pub(crate) mod units;
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(series) = series::parse(input, None) {
        assert!(series.values.iter().all(|value| value.is_finite()));
    }
});
