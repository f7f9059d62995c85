//! Tells a blob of a newer format from a damaged one, so that it is never reported or dropped as damage.
//!
//! Each kind of blob begins with a byte that names its format, and has a checksum over that byte. The
//! messages in the database's own columns have no such byte, and change only by gaining fields.

use crate::model::{Result, StoreError};

/// Fails if a blob's first byte is above the `newest` that is known, and the blob is intact.
pub(super) fn refuse_newer(blob: &[u8], newest: u8, is_intact: impl FnOnce() -> bool) -> Result<()> {
    if blob.first().is_some_and(|first| *first > newest) && is_intact() {
        return Err(StoreError::Failed("some stored data is in a newer format; upgrade Sidelight".into()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::codec::interval_log::{self, IntervalLog};
    use crate::codec::output_block::{self, Segment};
    use crate::codec::output_entry::Entry;
    use crate::codec::packing::{self, Table};
    use crate::model::interval::Interval;

    fn checksum(bytes: &[u8]) -> [u8; 4] {
        crc32fast::hash(bytes).to_le_bytes()
    }

    fn with_first_byte(blob: &[u8], byte: u8) -> Vec<u8> {
        [&[byte], &blob[1..]].concat()
    }

    #[test]
    fn a_newer_blob_is_refused_and_a_damaged_version_byte_is_damage() {
        let record = packing::pack(&Table::new(&[[1]])).unwrap();
        let newer = [&[2][..], &checksum(b"\x02later"), b"later"].concat();
        assert!(packing::check_version(&newer).unwrap_err().to_string().contains("upgrade Sidelight"));
        assert!([with_first_byte(&record, 2), record].iter().all(|it| packing::check_version(it).is_ok()));

        let mut log = IntervalLog::default();
        log.push(&Interval::default());
        let (_, log) = log.finish().unwrap();
        assert!(interval_log::check_version(&[&b"\x02later"[..], &checksum(b"\x02later")].concat()).is_err());
        assert!([with_first_byte(&log, 2), log].iter().all(|it| interval_log::check_version(it).is_ok()));

        let (block, segments) = output_block::encode(vec![(1, Entry::plain(0, "a".into()))]);
        let (segment, bytes) = (&segments[0], &block[segments[0].position as usize..]);
        let newer = with_first_byte(bytes, 2);
        assert!(segment.check_version(bytes).is_ok() && segment.check_version(&newer).is_ok());
        assert!(
            Segment { checksum: crc32fast::hash(&newer), ..segment.clone() }.check_version(&newer).is_err()
        );
    }
}
