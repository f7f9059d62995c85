use std::fs;

use rusqlite::Connection;
use tempfile::TempDir;

use super::{Store, StoreError};

#[tokio::test]
async fn a_failed_write_undoes_only_itself() {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path().into()).await.unwrap();
    let add = |name: &'static str, outcome| {
        store.write(move |db| {
            db.execute("INSERT INTO frameworks VALUES (?, '', '')", [name])?;
            outcome
        })
    };
    let (first, second, third) =
        tokio::join!(add("a", Ok(())), add("b", Err(StoreError::Fenced)), add("c", Ok(())));
    assert!(first.is_ok() && second.is_err() && third.is_ok());
    assert_eq!(store.unknown_framework_ids(vec!["a".into(), "b".into(), "c".into()]).await.unwrap(), ["b"]);
}

#[tokio::test]
async fn a_full_database_acknowledges_nothing_and_recovers() {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path().into()).await.unwrap();
    let limit = |pages: u32| {
        store.write(move |db| Ok(db.as_sqlite().unwrap().pragma_update(None, "max_page_count", pages)?))
    };
    let add =
        || store.write(|db| db.execute("INSERT INTO frameworks VALUES ('a', hex(zeroblob(99999)), '')", []));
    limit(1).await.unwrap();
    assert!(matches!(add().await, Err(StoreError::Full)));
    assert!(store.write_failure().is_some());
    limit(100_000).await.unwrap();
    add().await.unwrap();
    assert!(store.write_failure().is_none());
}

#[tokio::test]
async fn a_newer_format_or_a_strange_file_is_refused_untouched() {
    for (change, hint) in [
        ("PRAGMA user_version = 999", "upgrade Sidelight"),
        ("PRAGMA application_id = 1", "not a Sidelight database"),
    ] {
        let dir = TempDir::new().unwrap();
        Store::open(dir.path().into()).await.unwrap().close().await;
        let database = dir.path().join("sidelight.db");
        Connection::open(&database).unwrap().execute_batch(change).unwrap();
        let before = fs::read(&database).unwrap();
        let error = Store::open(dir.path().into()).await.err().unwrap().to_string();
        assert!(error.contains(hint) && error.contains("sidelight.db"), "{error}");
        assert!(fs::read(&database).unwrap() == before);
    }
}
