//! The stored form of history's records.
//!
//! A packed record is one byte of format version, a little-endian CRC-32 of the rest, and a zstd
//! frame that holds a protobuf message. Rows of numbers are turned into columns first.

use std::cell::RefCell;

use prost::Message;
use zstd::bulk::{Compressor, Decompressor};

use super::varint;
use super::version::refuse_newer;
use crate::model::{StoreError, is_time};

const VERSION: u8 = 1;
const ZSTD_LEVEL: i32 = 1;
/// Far more than any table is written with. Memory is taken for the rows before they are read.
const MAX_ROWS: u32 = 1 << 20;

thread_local! {
    // Most records are small, and making a context costs more than using it.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    pub(super) static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// A record that is not what was written.
#[derive(Debug)]
pub(crate) struct Damaged;

pub(crate) fn pack(message: &impl Message) -> Result<Vec<u8>, StoreError> {
    pack_encoded(&message.encode_to_vec())
}

pub(crate) fn pack_encoded(message: &[u8]) -> Result<Vec<u8>, StoreError> {
    let frame = COMPRESSOR
        .with_borrow_mut(|zstd| {
            zstd.set_compression_level(ZSTD_LEVEL)?;
            zstd.compress(message)
        })
        .map_err(|error| StoreError::Failed(format!("cannot compress history: {error}")))?;
    Ok([&[VERSION][..], &crc32fast::hash(&frame).to_le_bytes(), &frame].concat())
}

/// From version 2 on, the checksum is of the version byte and then the rest.
pub(crate) fn check_version(record: &[u8]) -> Result<(), StoreError> {
    let is_intact = |(&[version, ref checksum @ ..], rest): (&[u8; 5], &[u8])| {
        crc32fast::hash(&[&[version], rest].concat()).to_le_bytes() == *checksum
    };
    refuse_newer(record, VERSION, || record.split_first_chunk().is_some_and(is_intact))
}

pub(crate) fn unpack<M: Message + Default>(record: &[u8]) -> Result<M, Damaged> {
    let Some(([VERSION, checksum @ ..], frame)) = record.split_first_chunk::<5>() else {
        return Err(Damaged);
    };
    if crc32fast::hash(frame).to_le_bytes() != *checksum {
        return Err(Damaged);
    }
    let length = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten().ok_or(Damaged)?;
    let plain =
        DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(frame, length as usize)).map_err(|_| Damaged)?;
    M::decode(bytes::Bytes::from(plain)).map_err(|_| Damaged)
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Table {
    #[prost(uint32, tag = "1")]
    rows: u32,
    /// Each column is varints. First comes a unit that divides all its values, as a page does sizes.
    /// Then comes each value's change in units from the one before, where a 0 is followed by the
    /// number of further rows that do not change.
    #[prost(bytes = "bytes", tag = "2")]
    columns: bytes::Bytes,
}

impl Table {
    pub(crate) fn new<const N: usize>(rows: &[[u64; N]]) -> Self {
        let mut bytes = Vec::with_capacity(8 * rows.len() + 4 * N);
        for index in 0..N {
            let runs = || rows.chunk_by(|a, b| a[index] == b[index]);
            let unit = common_unit(runs().map(|run| run[0][index]));
            varint::put(unit, &mut bytes);
            let mut before = 0;
            for run in runs() {
                let value = if unit == 1 { run[0][index] } else { run[0][index] / unit };
                let changes = value != before;
                if changes {
                    varint::put(varint::zigzag_delta(before, value), &mut bytes);
                }
                if let Some(further) = run.len().checked_sub(1 + usize::from(changes)) {
                    bytes.push(0);
                    varint::put(further as u64, &mut bytes);
                }
                before = value;
            }
        }
        Self { rows: rows.len() as u32, columns: bytes.into() }
    }

    pub(crate) fn rows<const N: usize>(&self) -> Result<Vec<[u64; N]>, Damaged> {
        if self.rows > MAX_ROWS {
            return Err(Damaged);
        }
        let (mut rows, mut bytes) = (vec![[0; N]; self.rows as usize], &self.columns[..]);
        let mut next = || varint::take(&mut bytes).ok_or(Damaged);
        for index in 0..N {
            let (unit, mut value, mut unchanged) = (next()?, 0u64, 0);
            for row in &mut rows {
                if unchanged > 0 {
                    unchanged -= 1;
                } else {
                    match next()? {
                        0 => unchanged = next()?,
                        change => value = varint::add_zigzag_delta(value, change),
                    }
                }
                row[index] = value.wrapping_mul(unit);
            }
        }
        if bytes.is_empty() { Ok(rows) } else { Err(Damaged) }
    }
}

/// The greatest common divisor, or 1 if all are 0.
fn common_unit(values: impl Iterator<Item = u64>) -> u64 {
    let mut unit = 0;
    for mut value in values {
        while unit != 0 {
            (value, unit) = (unit, value % unit);
        }
        unit = value;
        if unit == 1 {
            break;
        }
    }
    unit.max(1)
}

/// The time that a column holds as a number of steps.
pub(crate) fn time_ms(steps: u64, step_ms: i64) -> Result<i64, Damaged> {
    (steps as i64).checked_mul(step_ms).filter(|ms| is_time(*ms)).ok_or(Damaged)
}

/// A row of `head` and then `tail`.
pub(crate) fn join<const N: usize>(head: &[u64], tail: &[u64]) -> [u64; N] {
    let mut row = [0; N];
    row[..head.len()].copy_from_slice(head);
    row[head.len()..].copy_from_slice(tail);
    row
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_table_comes_back_exactly() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut row = [0; 3];
            let rows: Vec<_> = (0..seed % 40)
                .map(|_| {
                    let any = [random.u64(..), random.u64(..3) * 4096, random.u64(..1 << 40) * 1000];
                    let index = random.usize(..3);
                    row[index] = any[index];
                    row
                })
                .collect();
            assert_eq!(Table::new(&rows).rows::<3>().unwrap(), rows, "seed {seed}");
        }
    }

    #[test]
    fn a_damaged_record_is_never_taken_for_sound() {
        let rows = [[4096, u64::MAX], [8192, 0], [0, 7]];
        let sound = pack(&Table::new(&rows)).unwrap();
        sidelight_test_support::fuzz("stored", &[&sound], |input| {
            let read = unpack::<Table>(input).and_then(|table| table.rows::<2>());
            assert_eq!(read.ok(), (input == sound).then(|| rows.to_vec()));
        });
    }
}
