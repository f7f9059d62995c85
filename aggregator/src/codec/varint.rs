//! Differences between numbers, in as few bytes as they need.

/// Seven bits to a byte, the lowest first, as in protobuf. They are written here, as calls to
/// prost's general ones took a thirtieth of an aggregator's time.
#[inline]
pub(crate) fn put(mut value: u64, bytes: &mut Vec<u8>) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

#[inline]
pub(crate) fn take(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// The step from one value to the next, as a number that is small for a small step either way.
#[inline]
pub(crate) fn zigzag_delta(before: u64, after: u64) -> u64 {
    let step = after.wrapping_sub(before) as i64;
    ((step << 1) ^ (step >> 63)) as u64
}

/// Undoes [`zigzag_delta`].
#[inline]
pub(crate) fn add_zigzag_delta(before: u64, delta: u64) -> u64 {
    before.wrapping_add((delta >> 1) ^ (delta & 1).wrapping_neg())
}
