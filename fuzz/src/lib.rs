//! What the targets share.

use std::path::Path;

/// A directory for parsers that read files. `fuzz/run` makes it and removes it.
pub fn scratch() -> &'static Path {
    static PATH: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        std::env::var("SIDELIGHT_FUZZ_SCRATCH").expect("set SIDELIGHT_FUZZ_SCRATCH to an empty directory")
    });
    Path::new(&*PATH)
}
