//! What must hold of any input to this crate's parsers. Each check panics if it does not.

use crate::commands::forecast::input;

/// The file of `forecast --values` is refused or gives finite values.
pub fn series_file(bytes: &[u8]) {
    assert!(
        input::parse(bytes, None).iter().flat_map(|series| &series.values).all(|value| value.is_finite())
    );
}
