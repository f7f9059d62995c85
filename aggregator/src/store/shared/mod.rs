//! Opens the store that several aggregators share: a schema in PostgreSQL, paired with a prefix in S3.

pub(crate) mod moving;
mod tables;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::background::blocking;
use super::blocks::Blocks;
use super::blocks::bucket::Bucket;
use super::migrations::{FIRST_SCHEMA, MIGRATIONS, Migration, check_writable, migrate};
use super::open::{new_id, store_id};
use super::sql::Connection;
use super::sql::postgres::{Address, Server};
use super::url::variable;
use super::{Database, Inner, Store};
use crate::model::{Result, SharedStore, StoreError};

const PROBE_EVERY: Duration = Duration::from_secs(2);

/// What only this store has. `moving_from` is the id of the embedded store that is on its way in.
const SCHEMA: &str = "CREATE TABLE shared_store (
    format INTEGER NOT NULL, bucket_token TEXT NOT NULL, is_paired INTEGER NOT NULL, moving_from TEXT)";

/// An aggregator writes only while this stays as it was at its start.
const IDENTITY: &str = "SELECT format || ' ' || id FROM shared_store, store";

/// The row of `shared_store`.
struct SharedStoreRow {
    bucket_token: String,
    is_paired: bool,
    moving_from: Option<String>,
}

impl Store {
    pub(crate) async fn open_shared(config: &SharedStore) -> Result<Self> {
        Self::open_shared_with(config, MIGRATIONS).await
    }

    pub(super) async fn open_shared_with(
        config: &SharedStore,
        migrations: &'static [Migration],
    ) -> Result<Self> {
        let (server, bucket) = config.parse()?;
        let (db, row) = set_up(&server, &bucket, None, migrations).await?;
        if row.moving_from.is_some() {
            return Err(StoreError::Failed(format!(
                "{} is half filled by a move that has not finished; run the same `sidelight move` again",
                server.address
            )));
        }
        let (db, id) = blocking(move || {
            let (id, identity) = db.in_write(|db| {
                // A later version may have begun its own step during ours.
                check_writable(
                    db.query_row("SELECT format FROM shared_store", [], |row| row.get(0))?,
                    migrations,
                )?;
                Ok((store_id(db)?, db.query_row(IDENTITY, [], |row| row.get(0))?))
            })?;
            db.guard_writes(IDENTITY, identity);
            Ok((db, id))
        })
        .await?;
        tracing::info!(store = %server.address, blocks = %bucket, "using the shared store");
        let store = Self::new(id, Database::Postgres(server), db, Blocks::Bucket(bucket.clone()), None)?;
        let weak = Arc::downgrade(&store.0);
        // A write finds a failure, and its end, also while no sidecar is connected.
        tokio::spawn(regularly(weak.clone(), |store| async move { drop(store.write(|_| Ok(())).await) }));
        tokio::spawn(regularly(weak, move |_| {
            let bucket = bucket.clone();
            async move { bucket.probe().await }
        }));
        Ok(store)
    }
}

async fn regularly<F: Future<Output = ()>>(store: Weak<Inner>, probe: impl Fn(Store) -> F) {
    loop {
        tokio::time::sleep(PROBE_EVERY).await;
        let Some(store) = store.upgrade().filter(|store| !store.reader_permits.is_closed()) else { return };
        probe(Store(store)).await;
    }
}

/// Brings the schema up to date and pairs it with the bucket. A new schema is marked `moving_from`.
async fn set_up(
    server: &Arc<Server>,
    bucket: &Arc<Bucket>,
    moving_from: Option<String>,
    migrations: &'static [Migration],
) -> Result<(Connection, SharedStoreRow)> {
    let (db, server) = (Connection::postgres(server)?, server.clone());
    let (db, row) = blocking(move || {
        let row = db.in_write(|db| create_schema(db, &server.address, moving_from, migrations))?;
        Ok((db, row))
    })
    .await?;
    bucket.pair(&row.bucket_token, !row.is_paired).await?;
    let blocks = Blocks::Bucket(bucket.clone());
    blocking(move || {
        db.in_write(|db| db.execute("UPDATE shared_store SET is_paired = 1 WHERE is_paired = 0", []))?;
        migrate(&db, &blocks, migrations)?;
        Ok((db, row))
    })
    .await
}

/// It runs under the write lock, so of two that start at once the second finds all done.
fn create_schema(
    db: &Connection,
    address: &Address,
    moving_from: Option<String>,
    migrations: &[Migration],
) -> Result<SharedStoreRow> {
    let (schema, refuse) = (&address.schema, |problem: String| Err(StoreError::Failed(problem)));
    let setting = |name: &str| db.query_row("SELECT current_setting(?)", [name], |row| row.get::<String>(0));
    if setting("server_encoding")? != "UTF8" {
        return refuse(format!("{address} does not hold UTF-8; make the database with ENCODING 'UTF8'"));
    }
    if setting("fsync")? == "off" {
        tracing::warn!(
            "PostgreSQL runs with fsync = off, so a crash of its machine can lose acknowledged data"
        );
    }
    if !db.exists("SELECT 1 FROM pg_namespace WHERE nspname = ?", [schema])?
        && let Err(error) = db.run_script(&format!("CREATE SCHEMA \"{schema}\""))
    {
        let StoreError::Failed(error) = error else { return Err(error) };
        return refuse(format!(
            "{error}; let this user create schemas, or make it the owner of the schema {schema}"
        ));
    }
    let sql = "SELECT 1 FROM pg_namespace n WHERE nspname = ?
         AND has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE') AND NOT EXISTS (
             SELECT 1 FROM pg_class c WHERE relnamespace = n.oid AND relname = 'shared_store'
             AND NOT has_table_privilege(c.oid, 'UPDATE'))";
    if !db.exists(sql, [schema])? {
        return refuse(format!(
            "this user may not use {address}; connect as the owner of the schema {schema} and its tables, \
             grant that role to this user, or give --store another `schema`"
        ));
    }
    let sql = "SELECT tablename FROM pg_tables WHERE schemaname = ?";
    let tables: Vec<String> = db.query_all(sql, [schema], |row| row.get(0))?;
    if tables.is_empty() {
        db.run_script(SCHEMA)?;
        db.run_script(FIRST_SCHEMA)?;
        db.execute("INSERT INTO shared_store VALUES (1, ?, 0, ?)", (new_id(), moving_from))?;
    } else if !tables.iter().any(|table| table == "shared_store") {
        return refuse(format!(
            "{address} holds tables that are not Sidelight's; give --store another `schema`"
        ));
    }
    let sql = "SELECT format, bucket_token, is_paired, moving_from FROM shared_store";
    let (format, bucket_token, is_paired, moving_from): (u32, _, _, _) =
        db.query_row(sql, [], |row| row.try_into())?;
    check_writable(format, migrations)
        .map_err(|error| StoreError::Failed(format!("cannot open {address}: {error}")))?;
    Ok(SharedStoreRow { bucket_token, is_paired, moving_from })
}

impl SharedStore {
    fn parse(&self) -> Result<(Arc<Server>, Arc<Bucket>)> {
        let unusable = |flag: &str, problem| StoreError::Failed(format!("cannot use {flag}: {problem}"));
        let address = Address::parse(&self.store, self.password_file.clone(), &variable);
        let address = address.map_err(|problem| unusable("--store", problem))?;
        let bucket = Bucket::new(&self.blocks, &variable).map_err(|problem| unusable("--blocks", problem))?;
        Ok((Arc::new(Server::new(address)), Arc::new(bucket)))
    }
}
