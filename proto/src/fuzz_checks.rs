//! What must hold of any input to this crate's parsers. Each check panics if it does not.

use crate::address::server_url;
use crate::ingest::v1::UsageFlush;
use crate::servers::Servers;
use crate::time::{from_ms, parse_duration, parse_time, to_ms};

/// A time or a duration is refused or within range.
pub fn time(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(ms) = parse_time(&text, 1_800_000_000_000) {
        assert_eq!(to_ms(from_ms(ms)), ms);
    }
    assert!(parse_duration(&text).is_err() || text.contains(|c: char| c.is_ascii_digit()));
}

/// An address is refused or reads back as itself.
pub fn address(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = Servers::parse(&text);
    if let Ok(url) = server_url(&text) {
        assert_eq!(server_url(&url).unwrap(), url);
    }
}

/// The first byte is the number of batches, and the rest their packed samples.
pub fn flush(input: &[u8]) {
    let Some((count, samples)) = input.split_first() else { return };
    let flush = UsageFlush {
        batches: vec![Default::default(); usize::from(*count)],
        samples: samples.to_vec().into(),
    };
    if let Some(batches) = flush.unpack() {
        assert_eq!(UsageFlush::pack(batches.clone()).unpack(), Some(batches));
    }
}

#[cfg(test)]
mod tests {
    use sidelight_test_support::fuzz;

    #[test]
    fn a_damaged_time_or_duration_is_refused_or_within_range() {
        let samples = [
            "1h30m",
            "1.5 days ago",
            "-90m",
            "30",
            "2026-03-01",
            "2026-03-01T12:00:00.5+02:00",
            "1798187527.5",
        ];
        fuzz("settings", &samples, super::time);
    }

    #[test]
    fn a_damaged_address_is_refused_or_reads_back_as_itself() {
        let samples =
            ["box", "box:7450", "https://box.example:443/", "[::1]:80", "http://user:secret@box", "a,b:1"];
        fuzz("settings", &samples, super::address);
    }
}
