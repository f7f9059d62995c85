//! The figures of memory, waiting and hosts, as columns of CSV.

use sidelight_proto::v1::{Details, HostLoad};

/// Each column's name and value.
pub(crate) type Fields<const N: usize> = [(&'static str, Option<f64>); N];

pub(crate) fn fields(details: Option<Details>) -> Fields<8> {
    let it = details.unwrap_or_default();
    [
        ("memory_unreclaimable_bytes", it.memory_unreclaimable_bytes),
        ("memory_working_set_bytes", it.memory_working_set_bytes),
        ("memory_swap_bytes", it.memory_swap_bytes),
        ("cpu_wait_percent", it.cpu_wait_percent),
        ("memory_wait_percent", it.memory_wait_percent),
        ("io_wait_percent", it.io_wait_percent),
        ("refaults_per_second", it.refaults_per_second),
        ("memory_limit_hits_per_second", it.memory_limit_hits_per_second),
    ]
}

pub(crate) fn host_fields(host: Option<HostLoad>) -> Fields<8> {
    let it = host.unwrap_or_default();
    [
        ("host_cores", it.cores),
        ("host_busy_cores", it.busy_cores),
        ("host_other_cores", it.other_cores),
        ("host_memory_used_bytes", it.memory_used_bytes),
        ("host_memory_swap_bytes", it.memory_swap_bytes),
        ("host_cpu_wait_percent", it.cpu_wait_percent),
        ("host_memory_wait_percent", it.memory_wait_percent),
        ("host_io_wait_percent", it.io_wait_percent),
    ]
}

/// The same for throttling and traffic, which a row of usage and a point of history both have as fields.
macro_rules! rate_fields {
    ($it:expr) => {
        [
            ("cpu_throttled_percent", $it.cpu_throttled_percent),
            ("io_read_bytes_per_second", $it.io_read_bytes_per_second),
            ("io_write_bytes_per_second", $it.io_write_bytes_per_second),
            ("network_rx_bytes_per_second", $it.network_rx_bytes_per_second),
            ("network_tx_bytes_per_second", $it.network_tx_bytes_per_second),
        ]
    };
}
pub(crate) use rate_fields;
