//! Made-up migrations, on each back end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sidelight_test_support::{servers, until};
use tempfile::TempDir;

use super::*;
use crate::model::SharedStore;
use crate::store::Store;

const ADD_COLUMN: Migration = Migration::Additive(add_column);
/// It is code, reads a block, and is not idempotent.
const FILL_FROM_BLOCK: Migration = Migration::Breaking(fill_from_block);
const FAIL_HALF_WAY: Migration = Migration::Breaking(|db, blocks| {
    fill_from_block(db, blocks).and(Err(StoreError::Failed("killed".into())))
});

fn add_column(db: &Connection) -> Result<()> {
    db.run_script("ALTER TABLE frameworks ADD COLUMN team TEXT NOT NULL DEFAULT ''")
}

fn fill_from_block(db: &Connection, blocks: &Blocks) -> Result<()> {
    let read = async { blocks.read(&blocks.list("output").await?[0], 0, 4).await };
    let team = String::from_utf8(tokio::runtime::Handle::current().block_on(read)?).unwrap();
    db.execute("UPDATE frameworks SET team = team || ?", [team]).map(drop)
}

async fn add_framework(store: &Store, id: &'static str) -> Result<usize> {
    let sql = "INSERT INTO frameworks (framework_id, name, principal) VALUES (?, '', '')";
    store.write(move |db| db.execute(sql, [id])).await
}

async fn check_steps(open: impl AsyncFn(&'static [Migration]) -> Result<Store>) {
    let refusal = async |migrations| open(migrations).await.err().unwrap().to_string();
    let first = open(&[]).await.unwrap();
    add_framework(&first, "a").await.unwrap();
    first.blocks().put("output", b"blue".into()).await.unwrap();
    first.close().await;

    open(&[ADD_COLUMN]).await.unwrap().close().await;
    let older = open(&[]).await.expect("an additive step shuts no older aggregator out");
    add_framework(&older, "b").await.unwrap();
    older.close().await;

    assert!(refusal(&[ADD_COLUMN, FAIL_HALF_WAY]).await.contains("killed"));
    for _ in ["migrates", "finds all done"] {
        let newest = open(&[ADD_COLUMN, FILL_FROM_BLOCK]).await.unwrap();
        assert_eq!((newest.count_rows("frameworks WHERE team = 'blue'").await, newest.id()), (2, first.id()));
        newest.close().await;
    }
    assert!(refusal(&[ADD_COLUMN]).await.contains("upgrade Sidelight"));
}

fn shared_store() -> SharedStore {
    let (store, blocks) = servers::fresh_store();
    SharedStore::new(store, blocks)
}

#[tokio::test]
async fn each_step_is_applied_once_to_a_data_directory() {
    let dir = TempDir::new().unwrap();
    check_steps(async |migrations| Store::open_with(dir.path().into(), migrations).await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn each_step_is_applied_once_to_a_shared_store() {
    let config = shared_store();
    check_steps(async |migrations| Store::open_shared_with(&config, migrations).await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_step_outlasts_every_timeout_while_an_older_aggregator_writes() {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    const SLOW: Migration = Migration::Additive(|db| {
        assert!(!HAS_BEGUN.swap(true, Ordering::Relaxed), "the step ran twice");
        std::thread::sleep(Duration::from_secs(4));
        db.run_script("SELECT pg_sleep(36); CREATE TABLE slow (id INTEGER)")
    });
    let config = shared_store();
    let older = Store::open_shared_with(&config, &[]).await.unwrap();
    let meanwhile = async {
        until(async || HAS_BEGUN.load(Ordering::Relaxed), |has_begun| *has_begun).await;
        add_framework(&older, "a").await.unwrap();
        assert_eq!(older.count_rows("store_format WHERE format = 1").await, 1);
    };
    let upgrade = || Store::open_shared_with(&config, &[SLOW]);
    let (one, other, ()) = tokio::join!(upgrade(), upgrade(), meanwhile);
    assert_eq!((one.unwrap().count_rows("slow").await, other.unwrap().id()), (0, older.id()));
    add_framework(&older, "b").await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_step_that_is_not_additive_stops_the_writes_of_an_older_aggregator() {
    let config = shared_store();
    let older = Store::open_shared_with(&config, &[]).await.unwrap();
    const BREAKING: Migration = Migration::Breaking(|db, _| add_column(db));
    Store::open_shared_with(&config, &[BREAKING]).await.unwrap();
    assert!(add_framework(&older, "a").await.unwrap_err().to_string().contains("upgraded"));
}

#[tokio::test]
async fn a_step_that_fails_leaves_a_data_directory_to_the_older_version() {
    const FAIL: Migration = Migration::Breaking(|_, _| Err(StoreError::Full));
    let dir = TempDir::new().unwrap();
    assert!(Store::open_with(dir.path().into(), &[FAIL]).await.is_err());
    add_framework(&Store::open_with(dir.path().into(), &[]).await.unwrap(), "a").await.unwrap();
}

#[tokio::test]
async fn a_data_directory_with_a_later_version_s_additions_is_not_moved() {
    let dir = TempDir::new().unwrap();
    const LATER: [Migration; MIGRATIONS.len() + 1] =
        [const { Migration::Additive(|_| Ok(())) }; MIGRATIONS.len() + 1];
    Store::open_with(dir.path().into(), &LATER).await.unwrap().close().await;
    let to = SharedStore::new("postgres://a@127.0.0.1:1/b", "s3://id:secret@c/d?endpoint=http://127.0.0.1:1");
    let refusal = crate::move_store(dir.path(), &to, drop).await.unwrap_err().to_string();
    assert!(refusal.contains("upgrade Sidelight"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn an_aggregator_that_a_later_version_overtakes_during_its_step_does_not_start() {
    const OVERTAKEN: Migration =
        Migration::Additive(|db| db.run_script("UPDATE shared_store SET format = 3"));
    let refusal = Store::open_shared_with(&shared_store(), &[OVERTAKEN]).await.err().unwrap();
    assert!(refusal.to_string().contains("upgrade Sidelight"), "{refusal}");
}
