//! What must hold of any input to this crate's parsers. Each check panics if it does not.

use std::time::Duration;

use sidelight_proto::ingest::v1::UsageBatch;

pub use crate::kernel::fuzz_checks::kernel_file;
pub use crate::output::fuzz_checks::{checkpoint, setting};
use crate::state_dir::{SEQUENCES_PER_START, continue_identity, frame, unframe};

/// An identity is refused or leaves room to count.
pub fn identity(input: &[u8]) {
    if let Some((_, first)) = continue_identity(&String::from_utf8_lossy(input), Duration::ZERO) {
        assert!(first > SEQUENCES_PER_START && i64::try_from(first).is_ok());
    }
}

/// A sound frame is found after any other bytes.
pub fn frames(input: &[u8]) {
    let (batch, mut bytes) = (UsageBatch { sequence: 7, ..UsageBatch::default() }, input.to_vec());
    frame(&batch, &mut bytes);
    assert_eq!(unframe::<UsageBatch>(&bytes).0.pop(), Some(batch));
}
