//! Measurements in human units. An unknown one is `-`, and a small one is never rounded to zero.

use jiff::tz::TimeZone;
use sidelight_proto::time::{self, Timestamp};

pub(crate) const UNKNOWN: &str = "-";

fn or_unknown(value: Option<f64>, format: impl Fn(f64) -> String) -> String {
    value.filter(|value| value.is_finite()).map_or_else(|| UNKNOWN.to_owned(), format)
}

fn fixed(value: f64, decimals: usize) -> String {
    let smallest = 0.1_f64.powi(decimals as i32);
    if value > 0.0 && value < smallest / 2.0 {
        return format!("<{smallest:.decimals$}");
    }
    // Adding zero turns a negative zero into a plain one.
    format!("{:.decimals$}", value + 0.0)
}

/// Cores, core-hours and GiB-hours, with decimal points that line up in a column.
pub(crate) fn decimal(value: Option<f64>) -> String {
    or_unknown(value, |value| fixed(value, 3))
}

pub(crate) fn percent(value: Option<f64>) -> String {
    or_unknown(value, |value| fixed(value, 1) + "%")
}

pub(crate) fn cpu_seconds(value: Option<f64>) -> String {
    or_unknown(value, |value| format!("{value:.3}"))
}

pub(crate) fn bytes(value: Option<f64>) -> String {
    or_unknown(value, |mut value| {
        let mut unit = "B";
        for larger in ["KiB", "MiB", "GiB", "TiB", "PiB"] {
            if value.abs() < 1023.95 {
                break;
            }
            (value, unit) = (value / 1024.0, larger);
        }
        format!("{value:.*} {unit}", usize::from(unit != "B"))
    })
}

pub(crate) fn byte_rate(value: Option<f64>) -> String {
    or_unknown(value, |value| bytes(Some(value)) + "/s")
}

/// A number of unknown scale, to four significant digits and without trailing zeros.
pub(crate) fn number(value: Option<f64>) -> String {
    or_unknown(value, |value| {
        if value == 0.0 {
            return "0".to_owned();
        }
        let magnitude = value.abs().log10().floor() as i32;
        if !(-6..15).contains(&magnitude) {
            return format!("{value:.3e}");
        }
        let text = format!("{value:.*}", (3 - magnitude).max(0) as usize);
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
    })
}

/// The two largest units of a duration, in the form that the flags take.
pub(crate) fn duration(seconds: f64) -> String {
    let pair = |large: u64, large_unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match seconds.round() as u64 {
        _ if seconds <= 0.0 => "0s".to_owned(),
        _ if seconds < 0.9995 => format!("{:.0}ms", seconds * 1000.0),
        0..10 => format!("{}s", (seconds * 10.0).round() / 10.0),
        whole @ 10..60 => format!("{whole}s"),
        whole @ 60..3_600 => pair(whole / 60, "m", whole % 60, "s"),
        whole @ 3_600..86_400 => pair(whole / 3_600, "h", whole % 3_600 / 60, "m"),
        whole => pair(whole / 86_400, "d", whole % 86_400 / 3_600, "h"),
    }
}

pub(crate) fn seconds_between(start: Timestamp, end: Timestamp) -> f64 {
    (time::to_ms(end) - time::to_ms(start)) as f64 / 1000.0
}

pub(crate) fn now() -> Timestamp {
    time::from_ms(time::now_ms())
}

/// A time in this machine's zone, in a `strftime` format.
pub(crate) fn strftime(instant: Timestamp, format: &str) -> String {
    jiff::Timestamp::from_millisecond(time::to_ms(instant)).map_or_else(
        |_| UNKNOWN.to_owned(),
        |instant| instant.to_zoned_datetime(TimeZone::system()).strftime(format).to_string(),
    )
}

pub(crate) fn time_range(since: Timestamp, until: Timestamp) -> String {
    format!("{} to {}", strftime(since, "%F %T"), strftime(until, "%F %T %Z"))
}

/// A local time, with its date unless that is today.
pub(crate) fn timestamp(instant: Option<Timestamp>) -> String {
    match instant {
        None => UNKNOWN.to_owned(),
        Some(instant) if strftime(instant, "%F") == strftime(now(), "%F") => strftime(instant, "%T"),
        Some(instant) => strftime(instant, "%F %T"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_zero_and_tiny_all_differ() {
        assert_eq!(
            [None, Some(0.0), Some(0.0001), Some(f64::NAN)].map(decimal),
            ["-", "0.000", "<0.001", "-"]
        );
        assert_eq!([None, Some(0.0), Some(0.01), Some(130.0)].map(percent), ["-", "0.0%", "<0.1%", "130.0%"]);
    }

    #[test]
    fn bytes_take_the_largest_binary_unit() {
        let values = [0.0, 1023.0, 1024.0, 1_048_575.0, -134_217_728.0].map(Some);
        assert_eq!(values.map(bytes), ["0 B", "1023 B", "1.0 KiB", "1.0 MiB", "-128.0 MiB"]);
    }

    #[test]
    fn numbers_keep_four_digits() {
        let values = [1200.0, 0.25, 12.3456, -0.001_234_56, 1e20].map(Some);
        assert_eq!(values.map(number), ["1200", "0.25", "12.35", "-0.001235", "1.000e20"]);
    }

    #[test]
    fn durations_read_back_as_flags() {
        let shown = [0.02, 1.0, 2.34, 59.7, 5_400.0, 180_000.0].map(duration);
        assert_eq!(shown, ["20ms", "1s", "2.3s", "1m", "1h30m", "2d2h"]);
        assert!(shown.iter().all(|text| time::parse_duration(text).is_ok()));
    }
}
