use std::sync::mpsc;

use tokio::sync::oneshot;

use super::relay::{Fault, Relay};
use super::*;
use crate::testing::eventually;

/// The same store, with a relay before PostgreSQL and one before S3.
async fn relayed(config: &SharedStore) -> (SharedStore, Relay, Relay) {
    let (postgres, s3) = (between(&config.store, "@", "/"), between(&config.blocks, "http://", "&"));
    let (to_postgres, to_s3) = (Relay::to(postgres).await, Relay::to(s3).await);
    let store = config.store.replace(postgres, &to_postgres.address);
    (SharedStore::new(store, config.blocks.replace(s3, &to_s3.address)), to_postgres, to_s3)
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn an_idle_store_notices_an_outage_and_its_end_and_never_calls_it_damage() {
    let config = fresh();
    let (config, postgres, s3) = relayed(&config).await;
    let store = open(&config).await;
    let block = store.blocks().put("output", b"bytes".to_vec()).await.unwrap();
    assert_eq!(store.count_rows("frameworks").await, 0);

    s3.set(Fault::Down);
    assert!(matches!(store.blocks().read(&block, 0, 5).await, Err(StoreError::Unavailable(_))));
    assert!(matches!(store.blocks().put("output", vec![1]).await, Err(StoreError::Unavailable(_))));
    assert!(matches!(Store::open_shared(&config).await, Err(StoreError::Unavailable(_))));
    postgres.set(Fault::Down);
    assert!(matches!(eventually(async || store.write_failure()).await, StoreError::Unavailable(_)));
    assert!(matches!(eventually(async || store.blocks().failure()).await, StoreError::Unavailable(_)));
    assert!(matches!(store.output_state().await, Err(StoreError::Unavailable(_))));
    assert!(matches!(Store::open_shared(&config).await, Err(StoreError::Unavailable(_))));

    postgres.set(Fault::None);
    s3.set(Fault::None);
    eventually(async || store.write_failure().or(store.blocks().failure()).is_none().then_some(())).await;
    add_framework(&store, "a").await.unwrap();
    assert_eq!(store.count_rows("frameworks").await, 1);
    assert_eq!(store.blocks().read(&block, 0, 5).await.unwrap(), b"bytes");

    // As when a server comes back without its disk.
    store.blocks().delete(&block).await.unwrap();
    store.blocks().delete("sidelight-store").await.unwrap();
    assert!(matches!(store.blocks().read(&block, 0, 5).await, Err(StoreError::Failed(_))));
    assert!(store.blocks().list("output").await.is_err());
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_read_after_an_unanswered_commit_sees_what_became_of_it() {
    let config = fresh();
    let (config, postgres, _s3) = relayed(&config).await;
    let store = open(&config).await;
    let relay = postgres.clone();
    let write = store.write(move |db| {
        relay.set(Fault::LateCommit);
        db.execute("INSERT INTO frameworks VALUES ('a', '', '')", [])
    });
    assert!(matches!(write.await, Err(StoreError::Unavailable(_))));
    assert_eq!(store.count_rows("frameworks").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_writer_that_stalls_loses_its_turn_and_commits_nothing() {
    for stalls_on_rows in [false, true] {
        let config = fresh();
        let (through_relay, postgres, _s3) = relayed(&config).await;
        let (stalling, other) = (open(&through_relay).await, open(&config).await);
        let ((has_lock, locked), (wake, woken), relay) =
            (oneshot::channel(), mpsc::channel(), postgres.clone());
        let stall = stalling.write(move |db| {
            db.execute("INSERT INTO frameworks VALUES ('lost', '', '')", [])?;
            has_lock.send(()).unwrap();
            if stalls_on_rows {
                relay.set(Fault::Deaf);
                db.run_script("SELECT repeat('x', 1000000) FROM generate_series(1, 200)")?;
            }
            woken.recv().map_err(|_| StoreError::Closed)
        });
        let overtake = async {
            locked.await.unwrap();
            add_framework(&other, "kept").await.unwrap();
            postgres.set(Fault::None);
            let _ = wake.send(());
        };
        let (stalled, ()) = tokio::join!(stall, overtake);
        let Err(StoreError::Unavailable(why)) = stalled else { panic!("{stalled:?}") };
        assert!(why.contains("was lost"), "{why}");
        assert_eq!(
            stalling.unknown_framework_ids(vec!["kept".into(), "lost".into()]).await.unwrap(),
            ["lost"]
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn two_writers_take_turns() {
    let config = fresh();
    let count_up = async |store: Store| {
        for _ in 0..50 {
            let add_one = store.write(|db| {
                let last: i64 =
                    db.query_row("SELECT last_sequence FROM output_state", [], |row| row.get(0))?;
                db.execute("UPDATE output_state SET last_sequence = ?", [last + 1])
            });
            add_one.await.unwrap();
        }
    };
    let (first, second) = (open(&config).await, open(&config).await);
    tokio::join!(count_up(first.clone()), count_up(second));
    assert_eq!(first.output_state().await.unwrap().last_sequence, 100);
}
