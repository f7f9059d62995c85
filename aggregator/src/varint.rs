//! Differences between numbers, in as few bytes as they need.

use prost::encoding::{decode_varint, encode_varint};

pub(crate) fn put(value: u64, bytes: &mut Vec<u8>) {
    encode_varint(value, bytes);
}

pub(crate) fn take(bytes: &mut &[u8]) -> Option<u64> {
    decode_varint(bytes).ok()
}

/// The step from one value to the next, as a number that is small for a small step either way.
pub(crate) fn change(before: u64, after: u64) -> u64 {
    let step = after.wrapping_sub(before) as i64;
    ((step << 1) ^ (step >> 63)) as u64
}

/// Undoes [`change`].
pub(crate) fn changed(before: u64, change: u64) -> u64 {
    before.wrapping_add((change >> 1) ^ (change & 1).wrapping_neg())
}
