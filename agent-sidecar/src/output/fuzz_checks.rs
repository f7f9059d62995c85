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
    logrotate_setting(input);
    let _ = String::from_utf8_lossy(input).parse::<FilePattern>();
}

fn logrotate_setting(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = rotation::RotationPolicy::parse(&text);
    assert!(rotation::rotated_from(&text).is_none_or(|name| text.starts_with(name)));
}

#[test]
fn no_damaged_setting_causes_a_panic() {
    let samples = ["\"/a/stdout\" {\nrotate 3\ncopytruncate\nsize=12288\n}", "stdout.3.gz", "logs/*.log"];
    // Compiling a pattern takes milliseconds, so only some cases do, unless a number of cases was asked for.
    let (stride, mut case) = (if std::env::var_os("SIDELIGHT_FUZZ_CASES").is_some() { 1 } else { 25 }, 0);
    sidelight_test_support::fuzz("sidecar_files", &samples, |input| {
        if case < samples.len() || case % stride == 0 {
            setting(input)
        } else {
            logrotate_setting(input)
        }
        case += 1;
    });
}
