//! Cuts stored entries to the range that a reader asked for.

use sidelight_proto::v1::{Data, Gap, GapReason};

use crate::codec::{Entry, Piece, SMALL_BYTES};
use crate::store::offload;

impl Entry {
    /// The part of it between two offsets, if there is any.
    pub(crate) async fn piece(self, from: u64, until: u64) -> Option<Piece> {
        let (start, offset, end) = (self.offset, self.offset.max(from), self.end().min(until));
        if offset >= end {
            return None;
        }
        if !self.is_data() {
            let length = (!self.unmeasured).then_some(end - offset);
            return Some(Piece::Gap(Gap { offset, reason: self.reason, length }));
        }
        let bytes = match self.compressed && self.span > SMALL_BYTES as u64 {
            true => offload(move || self.unpack()).await.ok().flatten(),
            false => self.unpack(),
        };
        Some(match bytes {
            Some(bytes) => Piece::Data(Data {
                offset,
                data: bytes.slice((offset - start) as usize..(end - start) as usize),
            }),
            None => Piece::Gap(Gap { offset, reason: GapReason::Damaged.into(), length: Some(end - offset) }),
        })
    }
}
