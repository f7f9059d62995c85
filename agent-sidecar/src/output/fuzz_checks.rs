//! What must hold of any input to the parsers of output's files and settings.

use super::checkpoint::Checkpoint;
use super::{FilePattern, rotation};

/// A checkpoint is refused or reads back as itself.
pub fn checkpoint(input: &[u8]) {
    if let Some(checkpoint) = Checkpoint::from_bytes(input) {
        assert_eq!(Checkpoint::from_bytes(&checkpoint.to_bytes()), Some(checkpoint));
    }
}

/// Logrotate's settings, a rotated file's name, or a pattern of files.
pub fn setting(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = (rotation::Policy::parse(&text), text.parse::<FilePattern>());
    assert!(rotation::rotated_from(&text).is_none_or(|name| text.starts_with(name)));
}

#[test]
fn no_damaged_setting_causes_a_panic() {
    let samples = ["\"/a/stdout\" {\nrotate 3\ncopytruncate\nsize=12288\n}", "stdout.3.gz", "logs/*.log"];
    crate::fuzz::fuzz("sidecar_files", &samples, setting);
}
