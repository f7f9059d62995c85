//! The details of one commit of one agent. They are a column of its row in `usage_batches`.

use super::packing::{Damaged, Table, join, pack, time_ms, unpack};
use crate::model::{DetailRow, Details, StoreError};

const COLUMNS: usize = 2 + Details::COLUMNS;

/// No rows take no bytes.
pub(crate) fn write(rows: &[DetailRow]) -> Result<Vec<u8>, StoreError> {
    let columns = |row: &DetailRow| join(&[row.key, row.time_ms as u64], &row.details.to_columns());
    if rows.is_empty() {
        Ok(Vec::new())
    } else {
        pack(&Table::new::<COLUMNS>(&Vec::from_iter(rows.iter().map(columns))))
    }
}

pub(crate) fn read(record: &[u8]) -> Result<Vec<DetailRow>, Damaged> {
    if record.is_empty() {
        return Ok(Vec::new());
    }
    let row = |[key, time, columns @ ..]: [u64; COLUMNS]| {
        Ok(DetailRow { key, time_ms: time_ms(time, 1)?, details: Details::from_columns(columns) })
    };
    unpack::<Table>(record)?.rows()?.into_iter().map(row).collect()
}
