//! Reads the columns that hold a stored format.

use prost::Message;

use super::sql::Row;
use crate::codec::{interval_log, packing};
use crate::model::{Interval, Result};

/// A packed record, which may still be damaged.
pub(super) fn packed(row: &Row, column: usize) -> Result<Vec<u8>> {
    let record = row.blob(column)?;
    packing::check_version(record).map(|()| record.to_vec())
}

/// The intervals of a log, or nothing if it is damaged.
pub(super) fn intervals(row: &Row, column: usize) -> Result<Option<Vec<Interval>>> {
    let log = row.blob(column)?;
    interval_log::check_version(log).map(|()| interval_log::read(log))
}

/// Decodes a column that holds a message.
pub(super) fn message<M: Message + Default>(row: &Row, column: usize) -> Result<M> {
    Ok(M::decode(row.blob(column)?)?)
}

pub(super) fn unsigned(row: &Row, column: usize) -> Result<u64> {
    row.get::<i64>(column).map(|number| number as u64)
}
