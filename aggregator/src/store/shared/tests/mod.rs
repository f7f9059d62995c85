//! What only the shared store does, against real servers.

mod moving;
mod opening;
mod outages;
mod relay;

use sidelight_test_support::servers;

use crate::model::{SharedStore, StoreError};
use crate::store::Store;

fn fresh() -> SharedStore {
    let (store, blocks) = servers::fresh_store();
    SharedStore::new(store, blocks)
}

async fn open(config: &SharedStore) -> Store {
    Store::open_shared(config).await.unwrap()
}

/// Why a store is refused for good.
async fn refusal(config: &SharedStore) -> String {
    match Store::open_shared(config).await.map(drop) {
        Err(StoreError::Failed(message)) => message,
        other => panic!("{other:?}"),
    }
}

async fn add_framework(store: &Store, id: &'static str) -> Result<usize, StoreError> {
    store.write(move |db| db.execute("INSERT INTO frameworks VALUES (?, '', '')", [id])).await
}

/// The part of `text` between two others.
fn between<'a>(text: &'a str, before: &str, after: &str) -> &'a str {
    let rest = text.split_once(before).unwrap().1;
    rest.split_once(after).map_or(rest, |(part, _)| part)
}
