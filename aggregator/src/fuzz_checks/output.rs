//! What must hold of any cursor, and of any segment of a block.

use crate::codec::Segment;
use crate::query::output::cursor::Cursor;

/// A cursor is refused or lies within the store.
pub fn cursor(input: &[u8]) {
    if let Ok(cursor) = Cursor::parse(&String::from_utf8_lossy(input), "id", 100) {
        assert!((0..=100).contains(&cursor.done()));
        assert_eq!(Cursor::parse(&cursor.to_text("id"), "id", 100).unwrap(), cursor);
    }
}

/// Damage that the checksum misses must still cause no panic.
pub fn segment(input: &[u8]) {
    let entries = Segment { checksum: crc32fast::hash(input), ..Segment::default() }.decode(input);
    entries.iter().flatten().for_each(|entry| drop(entry.unpack()));
}
