//! A list of aggregators that serve one cluster, and the places that it leads to.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;

use crate::address::{AddressError, server_url};

/// A name that takes longer is looked up again when it is dialled.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// At most this many of one name's addresses are dialled.
const MAX_ADDRESSES: usize = 64;

/// One or more aggregators' addresses.
#[derive(Clone, Debug)]
pub struct Servers {
    urls: Vec<String>,
    /// Each client has an order of preference of its own, which spreads clients evenly.
    seed: u64,
}

/// One place to dial.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// Its place in the list. A load balancer that is listed twice counts as two.
    entry: usize,
    pub(crate) url: String,
    /// It is set if the URL's name stands for several machines.
    pub(crate) socket: Option<SocketAddr>,
}

impl Servers {
    /// Reads addresses between commas.
    pub fn parse(list: &str) -> Result<Self, AddressError> {
        // A password may hold a comma, and only the error for the whole text hides all of it.
        if list.contains('@') {
            server_url(list)?;
        }
        let urls = list.split(',').map(server_url).collect::<Result<_, _>>()?;
        Ok(Self { urls, seed: fastrand::u64(..) })
    }

    /// Each as `scheme://host:port`.
    pub fn urls(&self) -> &[String] {
        &self.urls
    }

    /// Looks the names up, and gives at least one target, in this client's order of preference.
    pub async fn targets(&self) -> Vec<Target> {
        self.order_targets(join_all(self.urls.iter().map(|url| resolve(url))).await)
    }

    fn order_targets(&self, found: Vec<Vec<SocketAddr>>) -> Vec<Target> {
        let mut targets = Vec::new();
        for (entry, (url, mut sockets)) in self.urls.iter().zip(found).enumerate() {
            sockets.sort();
            sockets.dedup();
            let target = |socket| Target { entry, url: url.clone(), socket };
            // One address of each IP version is one machine, and dialling by name tries both.
            let ipv4_count = sockets.iter().filter(|socket| socket.is_ipv4()).count();
            if ipv4_count.max(sockets.len() - ipv4_count) > 1 {
                targets.extend(sockets.into_iter().take(MAX_ADDRESSES).map(Some).map(target));
            } else {
                targets.push(target(None));
            }
        }
        targets.sort_by_cached_key(|target| {
            xxhash_rust::xxh3::xxh3_64_with_seed(format!("{target:?}").as_bytes(), self.seed)
        });
        targets
    }
}

async fn resolve(url: &str) -> Vec<SocketAddr> {
    let host_and_port = url.split_once("://").map_or(url, |(_, rest)| rest);
    match tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(host_and_port)).await {
        Ok(Ok(found)) => found.collect(),
        _ => Vec::new(),
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.urls.join(", "))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.socket {
            Some(socket) => write!(formatter, "{} ({})", self.url, socket.ip()),
            None => formatter.write_str(&self.url),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::dial::Credentials;

    fn sockets(texts: &[&str]) -> Vec<SocketAddr> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn a_name_is_split_only_if_it_stands_for_several_machines() {
        let found =
            vec![sockets(&["127.0.0.1:1", "[::1]:1"]), sockets(&["127.0.0.2:1", "127.0.0.3:1"]), vec![]];
        let targets = Servers::parse("one:1, many:1,unknown:1").unwrap().order_targets(found);
        let mut names: Vec<_> = targets.iter().map(Target::to_string).collect();
        names.sort();
        assert_eq!(
            names,
            ["http://many:1 (127.0.0.2)", "http://many:1 (127.0.0.3)", "http://one:1", "http://unknown:1"]
        );
        let split = targets.iter().find(|target| target.socket.is_some()).unwrap();
        let (endpoint, _) = Credentials::default().load_target(split).unwrap();
        assert!(endpoint.uri().host().unwrap().starts_with("127.0.0."));
    }

    #[test]
    fn clients_spread_evenly_over_first_and_second_choices() {
        let mut counts = HashMap::<_, u32>::new();
        for seed in 0..6000 {
            let order = Servers { seed, ..Servers::parse("a,b,c").unwrap() }.order_targets(vec![vec![]; 3]);
            *counts.entry((order[0].entry, order[1].entry)).or_default() += 1;
        }
        assert!(counts.len() == 6 && counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
    }

    #[test]
    fn a_bad_entry_is_named_and_a_password_is_not() {
        for (list, problem) in [("a,zk://b", "zk://b"), ("a,,b", "host"), ("me:sec,ret@a", "credentials")] {
            let message = Servers::parse(list).unwrap_err().to_string();
            assert!(message.contains(problem) && !message.contains("sec"), "{message}");
        }
    }
}
