//! What the tests of several crates share. It depends on none of them, and panics on any failure.

mod fuzz;
pub mod relay;
pub mod servers;
mod waiting;

pub use fuzz::fuzz;
pub use waiting::{soon, until};

/// An environment variable that names something that the test needs.
///
/// Such a test is marked `#[ignore]`, so it runs only where it is asked for, and then it must not pass unrun.
#[track_caller]
pub fn required(variable: &str) -> String {
    let value = std::env::var(variable).ok().filter(|value| !value.is_empty());
    value.unwrap_or_else(|| panic!("this test needs {variable}; see tests/README.md"))
}

/// The seeds of a slow model test: a few, or as many as `SIDELIGHT_TEST_SEEDS` asks for.
pub fn seeds(few: u64) -> std::ops::Range<u64> {
    0..std::env::var("SIDELIGHT_TEST_SEEDS").map_or(few, |count| count.parse().unwrap())
}
