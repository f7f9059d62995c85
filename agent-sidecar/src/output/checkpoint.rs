//! How far a stream has been read, in a form that outlives the sidecar.
//!
//! The store keeps it as opaque bytes: a version byte, then a protobuf message.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use prost::Message;

const VERSION: u8 = 1;

/// A file's inode and time of birth. Inodes are reused at once, and device numbers change at boot.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(super) struct FileId {
    #[prost(uint64, tag = "1")]
    pub(super) inode: u64,
    /// This is 0 where the kernel or the file system does not record it.
    #[prost(int64, tag = "2")]
    pub(super) born_ns: i64,
}

impl FileId {
    pub(super) fn of(metadata: &Metadata) -> Self {
        let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self { inode: metadata.ino(), born_ns: born.map_or(0, |since| since.as_nanos() as i64) }
    }
}

pub(super) fn modified_ns(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec())
}

/// A position in one file, with enough to know that file again after a rename, copy or compression.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Mark {
    #[prost(message, required, tag = "1")]
    pub(super) id: FileId,
    #[prost(uint64, tag = "2")]
    pub(super) position: u64,
    /// The hash of the file's first bytes, up to the position.
    #[prost(fixed64, tag = "3")]
    pub(super) head: u64,
    /// The hash of the last bytes before the position.
    #[prost(fixed64, tag = "4")]
    pub(super) tail: u64,
    #[prost(int64, tag = "5")]
    pub(super) modified_ns: i64,
    /// Those last bytes repeat, as the output of `yes` does, so other files may well share them.
    #[prost(bool, tag = "6")]
    pub(super) repeats: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Checkpoint {
    /// The position in the stream.
    #[prost(uint64, tag = "1")]
    pub(super) offset: u64,
    /// The end of the newest rotated file that has been read. It and all older ones are done with.
    #[prost(message, optional, tag = "2")]
    pub(super) finished: Option<Mark>,
    #[prost(message, optional, tag = "3")]
    pub(super) current: Option<Mark>,
    /// The stream so far ends in a gap of unknown length, which also covers any further loss here.
    #[prost(bool, tag = "4")]
    pub(super) in_gap: bool,
}

impl Checkpoint {
    pub(super) fn to_bytes(self) -> Bytes {
        [&[VERSION][..], &self.encode_to_vec()].concat().into()
    }

    /// Empty bytes mean the beginning. Returns `None` for damaged bytes and for a later version's.
    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [] => Some(Self::default()),
            [VERSION, message @ ..] => Self::decode(message).ok(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stores hold these, so every later version must read it.
    const FIRST_VERSION: &[u8] =
        b"\x01\x08\x07\x1a\x11\x0a\x04\x08\x02\x10\x03\x10\x05\x19\x09\0\0\0\0\0\0\0\x20\x01";

    #[test]
    fn the_first_versions_checkpoint_is_read_and_a_later_ones_is_not() {
        let Checkpoint { offset, current, in_gap, .. } = Checkpoint::from_bytes(FIRST_VERSION).unwrap();
        let Mark { id, position, head, .. } = current.unwrap();
        assert_eq!((offset, in_gap, id.inode, id.born_ns, position, head), (7, true, 2, 3, 5, 9));
        assert_eq!(Checkpoint::from_bytes(&[VERSION + 1]), None);
    }

    #[test]
    fn a_damaged_checkpoint_is_refused_or_reads_back_as_itself() {
        sidelight_test_support::fuzz("sidecar_files", &[FIRST_VERSION], crate::fuzz_checks::checkpoint);
    }
}
