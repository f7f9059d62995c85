use std::fs;

use rusqlite::Connection;
use sidelight_test_support::servers;
use tempfile::TempDir;

use super::Store;
use super::sql::List;
use crate::model::{SharedStore, StoreError};

/// Runs a test on the embedded store, or on the shared one when the suite is run for that.
async fn with_store(test: impl AsyncFn(Store)) {
    let dir = TempDir::new().unwrap();
    let store = match servers::store_for_every_test() {
        Some((store, blocks)) => Store::open_shared(&SharedStore::new(store, blocks)).await,
        None => Store::open(dir.path().into()).await,
    };
    test(store.unwrap()).await;
}

#[tokio::test]
async fn a_failed_write_undoes_only_itself() {
    with_store(async |store| {
        let add = |names: &'static [&'static str], outcome| {
            store.write(move |db| {
                db.execute_each(
                    "INSERT INTO frameworks VALUES (?, '', '')",
                    names.iter().map(|name| [name]),
                )?;
                outcome
            })
        };
        let (first, fenced, clashing, last) = tokio::join!(
            add(&["a"], Ok(())),
            add(&["b"], Err(StoreError::Fenced)),
            add(&["c", "a", "d"], Ok(())),
            add(&["e"], Ok(()))
        );
        assert!(first.is_ok() && fenced.is_err() && clashing.is_err() && last.is_ok());
        let all = ["a", "b", "c", "d", "e"].map(String::from).into();
        assert_eq!(store.unknown_framework_ids(all).await.unwrap(), ["b", "c", "d"]);
    })
    .await;
}

#[tokio::test]
async fn any_text_is_kept_and_sorts_by_its_bytes() {
    const SORTED: [&str; 10] =
        ["", "\0", "\0\x02", "\x01", "\x01\0", "\x01\x01\x02", "'?", "B", "a", "\u{e9}"];
    with_store(async |store| {
        let add = "INSERT INTO frameworks VALUES (?, '', '')";
        store.write(|db| db.execute_each(add, SORTED.iter().rev().map(|text| [text]))).await.unwrap();
        let found = store.read(|db| {
            let sql = "SELECT framework_id FROM frameworks
                 WHERE framework_id IN (SELECT value FROM json_each(?)) ORDER BY framework_id";
            let list = List(SORTED.map(String::from).into());
            db.query_all(sql, [list], |row| row.get::<String>(0))
        });
        assert_eq!(found.await.unwrap(), SORTED);
    })
    .await;
}

#[tokio::test]
async fn sums_counts_and_nulls_read_alike() {
    with_store(async |store| {
        let check = store.write(|db| {
            let raise = "UPDATE history_floors SET floor_ms = coalesce(?, floor_ms) WHERE tier <= ?";
            assert_eq!(db.execute(raise, (None::<i64>, 0))?, 1);
            for value in [0, 7, -10_000, 100_000_000, i64::MAX / 3] {
                assert_eq!(db.execute_each(raise, [(Some(value), 2), (None, 1), (Some(1), -1)])?, [3, 2, 0]);
                let sql = "SELECT sum(floor_ms), max(max(floor_ms), 1) > 1 FROM history_floors";
                assert_eq!(
                    db.query_row(sql, [], |row| <(i64, bool)>::try_from(row))?,
                    (3 * value, value > 1)
                );
            }
            Ok(())
        });
        check.await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_snapshot_stays_as_it_was_and_its_streams_may_nest() {
    with_store(async |store| {
        let fill = "WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n WHERE i < 499)
            INSERT INTO history_floors SELECT i, 0 FROM n";
        store.run_sql(fill).await;
        let (writer, runtime) = (store.clone(), tokio::runtime::Handle::current());
        let read = store.read(move |db| {
            let sql = "SELECT tier FROM history_floors WHERE tier >= ? ORDER BY tier";
            let mut tiers = Vec::new();
            db.stream(sql, [0], |row| {
                let (tier, mut first): (i64, _) = (row.get(0)?, Vec::<i64>::new());
                if tier % 100 == 0 {
                    runtime.block_on(writer.run_sql("DELETE FROM history_floors"));
                    db.stream(sql, [tier], |row| row.get(0).map(|tier| first.push(tier)).map(|()| false))?;
                    assert_eq!(first, [tier]);
                }
                tiers.push(tier);
                Ok(true)
            })?;
            Ok(tiers)
        });
        assert_eq!(read.await.unwrap(), Vec::from_iter(0..500));
        assert_eq!(store.count_rows("history_floors").await, 0);
    })
    .await;
}

#[tokio::test]
async fn a_block_is_read_in_parts_and_is_damaged_if_short_or_gone() {
    with_store(async |store| {
        let blocks = store.blocks();
        let name = blocks.put("output", b"0123456789".to_vec()).await.unwrap();
        assert_eq!(blocks.read(&name, 3, 7).await.unwrap(), b"3456789");
        assert_eq!(blocks.list("output").await.unwrap(), [&*name]);
        assert_eq!(blocks.list("history").await.unwrap(), [""; 0]);
        for offset in [8, 10, 99] {
            assert!(matches!(blocks.read(&name, offset, 3).await, Err(StoreError::Damaged(_))), "{offset}");
        }
        for _ in ["once", "again"] {
            blocks.delete(&name).await.unwrap();
        }
        assert!(matches!(blocks.read(&name, 0, 1).await, Err(StoreError::Damaged(_))));
    })
    .await;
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

#[tokio::test]
async fn a_lost_or_damaged_database_is_refused_with_a_remedy_and_its_blocks_stay() {
    type Damage = fn(&std::path::Path);
    let damages: [(Damage, &str); 5] = [
        (|path| fs::remove_file(path).unwrap(), "missing or empty"),
        (|path| fs::write(path, b"").unwrap(), "missing or empty"),
        (|path| fs::write(path, b"S").unwrap(), "restore"),
        (|path| fs::write(path, &fs::read(path).unwrap()[..8192]).unwrap(), "is damaged"),
        (|path| fs::write(path, [7u8; 8192]).unwrap(), "is damaged"),
    ];
    for (damage, cause) in damages {
        let dir = TempDir::new().unwrap();
        let store = Store::open(dir.path().into()).await.unwrap();
        let block = store.blocks().put("output", vec![1]).await.unwrap();
        store.close().await;
        damage(&dir.path().join("sidelight.db"));
        for _ in ["once", "again"] {
            let error = Store::open(dir.path().into()).await.err().unwrap().to_string();
            assert!([cause, "restore", "away"].iter().all(|words| error.contains(*words)), "{error}");
        }
        assert!(dir.path().join("blocks").join(block).exists());
    }
}

#[tokio::test]
async fn a_database_that_has_lost_its_log_says_so_and_takes_a_new_id() {
    let dir = TempDir::new().unwrap();
    Store::open(dir.path().into()).await.unwrap().close().await;
    let database = dir.path().join("sidelight.db");
    let without_log = fs::read(&database).unwrap();
    let store = Store::open(dir.path().into()).await.unwrap();
    store.run_sql("UPDATE output_state SET last_sequence = 5").await;
    store.leave_mark().await;
    store.close().await;
    let whole = Store::open(dir.path().into()).await.unwrap();
    assert_eq!((whole.is_rolled_back(), whole.id()), (false, store.id()));
    whole.close().await;

    fs::write(&database, without_log).unwrap();
    let behind = Store::open(dir.path().into()).await.unwrap();
    assert!(behind.is_rolled_back() && behind.id() != store.id());
    behind.close().await;
    let later = Store::open(dir.path().into()).await.unwrap();
    assert_eq!((later.is_rolled_back(), later.id()), (false, behind.id()));
}
