//! Copies one table from SQLite to PostgreSQL and compares the two. It knows no table by name.

use sha2::{Digest, Sha256};

use crate::model::{Result, StoreError};
use crate::store::sql::{Connection, Row, ToSql, Value};

/// One transaction takes no further row once it has this many, or this many bytes of blobs.
const ROWS_AT_ONCE: usize = 2000;
const BYTES_AT_ONCE: usize = 8 << 20;

pub(super) struct Table {
    name: String,
    columns: Vec<String>,
}

/// It does not depend on the order of the rows.
#[derive(Default, PartialEq)]
struct Contents {
    rows: u64,
    sum_of_hashes: u128,
}

impl Table {
    pub(super) fn all(source: &Connection) -> Result<Vec<Self>> {
        let texts = |sql: &str, value: &str| -> Result<Vec<String>> {
            source.query_all(sql, [value], |row| row.get(0))
        };
        let names =
            texts("SELECT name FROM sqlite_schema WHERE type = ? AND name NOT GLOB 'sqlite_*'", "table")?;
        let columns = "SELECT name FROM pragma_table_info(?) ORDER BY cid";
        names.into_iter().map(|name| Ok(Self { columns: texts(columns, &name)?, name })).collect()
    }

    /// Gives the number of rows, once the target has exactly those of the source.
    pub(super) fn copy(
        &self,
        source: &Connection,
        writer: &Connection,
        reader: &Connection,
        report: &Report,
    ) -> Result<u64> {
        let name = &self.name;
        let total: i64 = source.query_row(&format!("SELECT count(*) FROM {name}"), [], |row| row.get(0))?;
        let progress = |verb: &str, done| report(&format!("{verb} the table {name}"), done, total as u64);
        let wanted = self.contents(source, |done| progress("reading", done))?;
        let check = || reader.in_snapshot(|db| self.contents(db, |done| progress("checking", done)));
        // The first try goes on from the rows that are there. They are the wrong ones if the schema
        // made them, or if an aggregator has run on the source since an earlier move was stopped.
        for is_afresh in [false, true] {
            if is_afresh {
                writer.in_write(|db| db.run_script(&format!("TRUNCATE {name}")))?;
            }
            let mut found = check()?;
            if found.rows < wanted.rows {
                self.copy_rows(source, writer, found.rows, |done| progress("copying", done))?;
                found = check()?;
            }
            if found == wanted {
                return writer.in_write(|db| self.finish(source, db)).map(|()| wanted.rows);
            }
        }
        Err(StoreError::Failed(format!(
            "the table {name} differs after it was copied; give a new `schema` and a new prefix"
        )))
    }

    fn select(&self) -> String {
        format!("SELECT {} FROM {} NOT INDEXED", self.columns.join(", "), self.name)
    }

    fn copy_rows(
        &self,
        source: &Connection,
        writer: &Connection,
        mut done: u64,
        progress: impl Fn(u64),
    ) -> Result<()> {
        let (columns, values) = (self.columns.join(", "), vec!["?"; self.columns.len()].join(", "));
        let insert =
            format!("INSERT INTO {} ({columns}) VALUES ({values}) ON CONFLICT DO NOTHING", self.name);
        let (select, first) = (format!("{} LIMIT -1 OFFSET ?", self.select()), done as i64);
        let mut write = |batch: Vec<Vec<Box<dyn ToSql>>>| {
            progress(done);
            done += batch.len() as u64;
            writer.in_write(|db| db.execute_each(&insert, batch.iter().map(Vec::as_slice))).map(drop)
        };
        let (mut batch, mut bytes) = (Vec::new(), 0);
        source.for_each(&select, [first], |row| {
            batch.push(self.values(row, &mut bytes)?);
            if batch.len() == ROWS_AT_ONCE || bytes >= BYTES_AT_ONCE {
                bytes = 0;
                write(std::mem::take(&mut batch))?;
            }
            Ok(())
        })?;
        write(batch).map(|()| progress(done))
    }

    fn values(&self, row: &Row, bytes: &mut usize) -> Result<Vec<Box<dyn ToSql>>> {
        let own = |column| -> Result<Box<dyn ToSql>> {
            Ok(match row.value(column)? {
                Value::Real(real) => Box::new(real),
                Value::Text(text) => Box::new(text.into_owned()),
                Value::Blob(blob) => {
                    *bytes += blob.len();
                    Box::new(blob.to_vec())
                }
                _ => Box::new(row.get::<Option<i64>>(column)?),
            })
        };
        (0..self.columns.len()).map(own).collect()
    }

    fn contents(&self, db: &Connection, progress: impl Fn(u64)) -> Result<Contents> {
        let mut contents = Contents::default();
        db.stream(&self.select(), [], |row| {
            let mut hash = Sha256::new();
            for column in 0..self.columns.len() {
                let value = row.value(column)?;
                let (tag, number, bytes): (u8, u64, &[u8]) = match &value {
                    Value::Integer(integer) => (1, *integer as u64, &[]),
                    Value::Real(real) => (2, real.to_bits(), &[]),
                    Value::Text(text) => (3, text.len() as u64, text.as_bytes()),
                    Value::Blob(blob) => (4, blob.len() as u64, blob),
                    _ => (0, 0, &[]),
                };
                [&[tag][..], &number.to_le_bytes(), bytes].into_iter().for_each(|part| hash.update(part));
            }
            let hash = u128::from_le_bytes(hash.finalize().as_chunks().0[0]);
            contents.rows += 1;
            contents.sum_of_hashes = contents.sum_of_hashes.wrapping_add(hash);
            if contents.rows.is_multiple_of(ROWS_AT_ONCE as u64) {
                progress(contents.rows);
            }
            Ok(true)
        })?;
        Ok(contents)
    }

    /// New rows go on from the last id that was ever given, even if its row has been deleted since.
    fn finish(&self, source: &Connection, target: &Connection) -> Result<()> {
        let name = &self.name;
        let sql = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(?) AND attidentity <> ''";
        if let Some(column) = target.query_optional(sql, [name], |row| row.get::<String>(0))? {
            let last = format!(
                "SELECT max(coalesce((SELECT max({column}) FROM {name}), 0),
                     coalesce((SELECT seq FROM sqlite_sequence WHERE name = ?), 0))"
            );
            let last: i64 = source.query_row(&last, [name], |row| row.get(0))?;
            target
                .execute("SELECT setval(pg_get_serial_sequence(?, ?), ?, false)", (name, column, last + 1))?;
        }
        target.run_script(&format!("ANALYZE {name}"))
    }
}

pub(super) type Report = dyn Fn(&str, u64, u64) + Send + Sync;
