//! Figures as they are written in reasons and notes.

use sidelight_mesos::resources::MEGABYTE;

/// At most `decimals` decimals, with no trailing zeros.
fn trimmed(value: f64, decimals: i32) -> f64 {
    (value * 10_f64.powi(decimals)).round() / 10_f64.powi(decimals)
}

pub(crate) fn cores(cores: f64) -> String {
    format!("{} cores", trimmed(cores, if cores < 0.1 { 3 } else { 2 }))
}

pub(crate) fn bytes(bytes: f64) -> String {
    match bytes / MEGABYTE {
        mebibytes @ ..10_240.0 => format!("{} MiB", trimmed(mebibytes, 0)),
        mebibytes => format!("{} GiB", trimmed(mebibytes / 1024.0, 1)),
    }
}

pub(crate) fn duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{} s", trimmed(seconds, 3)),
        ..3_600.0 => format!("{} min", trimmed(seconds / 60.0, 0)),
        ..172_800.0 => format!("{} h", trimmed(seconds / 3_600.0, 1)),
        _ => format!("{} days", trimmed(seconds / 86_400.0, 1)),
    }
}
