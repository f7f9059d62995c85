//! What must hold of any input to this crate's parsers. Each check panics if it does not.

use sidelight_proto::address::server_url;
use sidelight_proto::servers::Servers;
use sidelight_proto::time::{from_ms, parse_duration, parse_time, to_ms};

/// A time or a duration is refused or within range.
pub(crate) fn time(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(ms) = parse_time(&text, 1_800_000_000_000) {
        assert_eq!(to_ms(from_ms(ms)), ms);
    }
    assert!(parse_duration(&text).is_err() || text.contains(|c: char| c.is_ascii_digit()));
}

/// An address is refused or reads back as itself.
pub(crate) fn address(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = Servers::parse(&text);
    if let Ok(url) = server_url(&text) {
        assert_eq!(server_url(&url).unwrap(), url);
    }
}
