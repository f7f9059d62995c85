//! Two or three aggregators on one store in PostgreSQL and S3.

mod duties;
mod outages;
mod output;

use std::net::SocketAddr;
use std::time::Duration;

use sidelight_test_support::relay::{Network, Relay};
use tokio::sync::watch;

use crate::model::{Config, SharedStore};
use crate::query::output::tests::script::*;
use crate::store::Duty;

/// The first has the duties.
pub(crate) async fn aggregators<const N: usize>(adjust: impl FnOnce(&mut Config)) -> [TestServer; N] {
    let mut all = vec![TestServer::on_shared_store(adjust).await];
    while all.len() < N {
        all.push(all[0].another(|_| {}).await);
    }
    all.try_into().ok().unwrap()
}

enum Engine {
    Database,
    Blocks,
}

/// The way from one aggregator to one engine.
struct Cable {
    relay: Relay,
    direct: SharedStore,
}

impl Cable {
    fn set(&self, network: Network) {
        self.relay.set(network);
    }

    /// Another aggregator, which does not depend on the cable.
    async fn neighbour(&self, of: &TestServer) -> TestServer {
        of.another(|config| config.shared_store = Some(self.direct.clone())).await
    }
}

async fn behind_cable(engine: Engine) -> (TestServer, Cable) {
    let (store, blocks) = sidelight_test_support::servers::fresh_store();
    let direct = SharedStore::new(store, blocks);
    let mut relayed = direct.clone();
    let url = match engine {
        Engine::Database => &mut relayed.store,
        Engine::Blocks => &mut relayed.blocks,
    };
    let address: SocketAddr = url
        .split(['@', '/', '?', '&'])
        .find_map(|part| part.parse().ok())
        .expect("the URL has an IP address and a port");
    let relay = Relay::start(watch::channel(Some(address)).1).await;
    *url = url.replace(&address.to_string(), relay.url.trim_start_matches("http://"));
    let server = TestServer::embedded(|config| config.shared_store = Some(relayed)).await;
    (server, Cable { relay, direct })
}
