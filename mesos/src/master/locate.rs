//! Where the masters are: a list of addresses, or ZooKeeper.

use std::fmt;

use super::Trouble;
use super::zookeeper::Ensemble;
use crate::address::{Address, AddressError, Daemon, split_path};

/// The masters that the operator named. Only they are sent credentials.
#[derive(Clone, Debug)]
pub struct Masters(Source);

#[derive(Clone, Debug)]
enum Source {
    List(Vec<Address>),
    ZooKeeper(Ensemble),
}

/// Text that names no masters.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MastersError {
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error(
        "the masters' address {0}; write it like http://a:5050,http://b:5050 or zk://a:2181,b:2181/mesos"
    )]
    Malformed(&'static str),
}

impl Masters {
    /// Reads addresses with commas between them, or `zk://[user:password@]host:port,…/path`.
    pub fn parse(text: &str) -> Result<Self, MastersError> {
        let text = text.trim();
        if let Some(rest) = text.strip_prefix("zk://") {
            return Ok(Self(Source::ZooKeeper(Ensemble::parse(rest).map_err(MastersError::Malformed)?)));
        }
        // Checked before splitting, since a password may hold a comma.
        if text.replace("master@", "").contains('@') {
            return Err(MastersError::Malformed("must not hold credentials, which belong in a file"));
        }
        let parts = text.split(',').filter(|part| !part.trim().is_empty());
        let list = parts.map(|part| Address::parse(part, Daemon::Master)).collect::<Result<Vec<_>, _>>()?;
        if list.is_empty() { Err(MastersError::Malformed("is empty")) } else { Ok(Self(Source::List(list))) }
    }

    pub(super) fn listed(&self) -> &[Address] {
        match &self.0 {
            Source::List(list) => list,
            Source::ZooKeeper(_) => &[],
        }
    }

    /// The addresses to try, in order.
    pub(super) async fn candidates(&self, use_tls: bool) -> Result<Vec<Address>, Trouble> {
        match &self.0 {
            Source::List(list) => Ok(list.clone()),
            Source::ZooKeeper(ensemble) if use_tls => {
                Ok(ensemble.leader().await?.into_iter().map(Address::with_https).collect())
            }
            Source::ZooKeeper(ensemble) => ensemble.leader().await,
        }
    }
}

/// Leaves out ZooKeeper's password.
impl fmt::Display for Masters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::List(list) => {
                f.write_str(&list.iter().map(Address::to_string).collect::<Vec<_>>().join(","))
            }
            Source::ZooKeeper(ensemble) => write!(f, "{ensemble:?}"),
        }
    }
}

/// The master that a redirect names. Since Mesos 0.23 the location has no scheme.
///
/// A proxy's own redirect keeps its prefix. One to anything but a route, such as a login page, names no master.
pub(super) fn redirect_target(from: &Address, location: &str) -> Option<Address> {
    let target = url::Url::parse(&from.url("/")).ok()?.join(location).ok()?;
    let origin = format!("{}://{}:{}", target.scheme(), target.host_str()?, target.port_or_known_default()?);
    let (prefix, route) = split_path(target.path());
    if route.is_empty() && !prefix.is_empty() {
        return None;
    }
    Address::parse(&format!("{origin}{prefix}"), Daemon::Master).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masters_are_read_as_people_type_them_and_shown_without_secrets() {
        for (text, shown) in [
            ("a, https://b:1/,", "http://a:5050,https://b:1"),
            ("master@a:7", "http://a:7"),
            ("zk://ops:hunter2@a,b:7,[::1]/x/mesos/\n", "zk://a:2181,b:7,[::1]:2181/x/mesos"),
        ] {
            let masters = Masters::parse(text).unwrap();
            assert_eq!(masters.to_string(), shown);
            assert!(!format!("{masters:?}").contains("hunter2"));
        }
        for (text, problem) in [
            (" , ", "is empty"),
            ("zk://a:2181", "path"),
            ("zk:///mesos", "server"),
            ("zk://a:port/mesos", "server"),
            ("http://ops:hunter2,3@a", "credentials"),
            ("a:5050/metrics/snapshot", "leave out /metrics/snapshot"),
        ] {
            let message = Masters::parse(text).unwrap_err().to_string();
            assert!(message.contains(problem) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn a_redirect_without_a_scheme_keeps_the_one_in_use() {
        let from = Address::parse("https://a", Daemon::Master).unwrap();
        let target = |location| redirect_target(&from, location).unwrap().to_string();
        assert_eq!(target("//master-1:5050/master/api/v1"), "https://master-1:5050");
        assert_eq!(target("http://master-1:5060"), "http://master-1:5060");
    }

    #[test]
    fn a_redirect_through_a_proxy_has_a_prefix_only_if_its_location_does() {
        let from = Address::parse("http://dcos/mesos", Daemon::Master).unwrap();
        for (location, target) in [
            ("//master-1:5050/master/api/v1", Some("http://master-1:5050")),
            ("https://dcos/mesos/api/v1", Some("https://dcos:443/mesos")),
            ("//other/mesos/master/state.json", Some("http://other:80/mesos")),
            ("/login?next=/mesos/api/v1", None),
        ] {
            assert_eq!(redirect_target(&from, location).map(|to| to.to_string()).as_deref(), target);
        }
    }
}
