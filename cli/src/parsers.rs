//! Parsers for the values of flags.

use std::time::Duration;

use sidelight_proto::time::{self, ParseError, Timestamp};

/// Parses a flag's time.
pub(crate) fn parse_timestamp(text: &str) -> Result<Timestamp, ParseError> {
    time::parse_time(text, time::now_ms()).map(time::from_ms)
}

/// Parses a flag's duration, which must not be zero.
pub(crate) fn parse_nonzero_duration(text: &str) -> Result<Duration, String> {
    match time::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be longer than zero".to_owned()),
        other => other.map_err(|error| error.to_string()),
    }
}

/// Parses a percent to spare. 0.2 is refused, as it is more likely a fifth than a five-hundredth.
pub(crate) fn parse_headroom(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    percent
        .filter(|it| *it == 0.0 || (1.0..=1000.0).contains(it))
        .ok_or("write 0, or a percent from 1 to 1000, such as 20")
}

/// Parses a flag's size, such as `512MiB` or `1.5G`. Every unit is a power of 1,024, as in Mesos.
pub(crate) fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit =
        unit.strip_suffix("ib").filter(|unit| !unit.is_empty()).or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024_f64.powi(power as i32));
    bytes
        .filter(|bytes| (0.0..i64::MAX as f64).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or("write a size like 512MiB or 10GiB")
}

/// A duration as the API takes it.
pub(crate) fn seconds(duration: Option<Duration>) -> Option<f64> {
    duration.map(|duration| duration.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [("4096", 4096), ("64MiB", 64 << 20), ("1.5 g", 3 << 29), ("2KB", 2048)] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        assert!(
            ["", "GiB", "-1M", "1,5G", "3 parsecs", "99999999T"].iter().all(|text| parse_size(text).is_err())
        );
    }
}
