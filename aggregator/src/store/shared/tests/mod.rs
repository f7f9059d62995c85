//! What only the shared store does, against real servers.

mod moving;
mod opening;
mod outages;
mod relay;

use crate::model::config::shared_store::SharedStore;
use crate::model::error::StoreError;
use crate::servers;
use crate::store::Store;

fn fresh() -> Option<SharedStore> {
    servers::fresh_store().map(|(store, blocks)| SharedStore::new(store, blocks))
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
