//! Arithmetic on allocations.

use sidelight_proto::ingest::v1::Allocation;

/// Mesos keeps three decimals, so anything finer in a sum of allocations is rounding error.
pub(crate) fn thousandths(amount: f64) -> f64 {
    (amount * 1000.0).round() / 1000.0
}

/// Leaves no less than nothing.
pub(crate) fn take_off(left: &mut Allocation, reported: Allocation) {
    for (left, reported) in [
        (&mut left.cpus, reported.cpus),
        (&mut left.memory_bytes, reported.memory_bytes),
        (&mut left.disk_bytes, reported.disk_bytes),
    ] {
        *left = left.map(|left| thousandths(left - reported.unwrap_or(0.0)).max(0.0));
    }
}
