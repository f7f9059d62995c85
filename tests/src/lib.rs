//! Support for the end-to-end tests: real sidecars and a real aggregator in this process, beside a
//! stand-in cluster or a replayed agent. Everything here panics on failure, as a test should.

mod output;
mod replay;
mod scene;
mod sidelight;

pub use output::{Output, Reader};
pub use replay::{FakeAgent, Recording, Replies};
pub use scene::{Gate, Scene};
pub use sidelight::{Sidecar, Sidelight, http_get, select};
pub use sidelight_test_support::{required, servers, soon, until};

/// Asserts that a figure is known and within `tolerance` of the right one.
#[track_caller]
pub fn assert_near(figure: Option<f64>, right: f64, tolerance: f64) {
    assert!(
        figure.is_some_and(|figure| (figure - right).abs() <= tolerance),
        "{figure:?} is not {right} ± {tolerance}"
    );
}
