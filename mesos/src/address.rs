//! The address of a Mesos agent or master, as people type it.

use std::fmt;

use url::Url;

/// Routes that people paste along with the address. Any other path is taken for a proxy's prefix.
const ROUTES: [&str; 13] = [
    "/api/v1",
    "/containers",
    "/flags",
    "/frameworks",
    "/health",
    "/metrics",
    "/metrics/snapshot",
    "/monitor/statistics",
    "/redirect",
    "/slaves",
    "/state",
    "/state-summary",
    "/tasks",
];

/// Mesos serves each route both with and without its process's id in front.
const PROCESS_IDS: [&str; 2] = ["/slave(1)", "/master"];

/// The kind of Mesos process that an address should lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Agent,
    Master,
}

impl Daemon {
    /// The port that it listens on unless told otherwise.
    pub fn default_port(self) -> u16 {
        match self {
            Self::Agent => 5051,
            Self::Master => 5050,
        }
    }
}

impl fmt::Display for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Agent => "agent",
            Self::Master => "master",
        })
    }
}

/// Text that cannot be the address that was asked for.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text:?} is not a Mesos {daemon}'s address: {problem}; write it like {example}")]
pub struct AddressError {
    text: String,
    daemon: Daemon,
    problem: String,
    example: String,
}

/// A base URL, with no credentials and no trailing slash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    daemon: Daemon,
    host: String,
    base: String,
}

impl Address {
    /// Reads `host`, `host:port`, a URL, or a libprocess id such as `slave(1)@host:port`.
    ///
    /// The port defaults to Mesos's own, but to the scheme's in a URL with a proxy's prefix, such as
    /// `https://host/mesos`.
    pub fn parse(text: &str, daemon: Daemon) -> Result<Self, AddressError> {
        let text = text.trim();
        let text = ["slave(1)@", "master@"].iter().find_map(|id| text.strip_prefix(id)).unwrap_or(text);
        let invalid = |problem: &str| AddressError {
            // What comes before an `@` may be a password.
            text: text.rsplit('@').next().unwrap_or(text).to_owned(),
            daemon,
            problem: problem.to_owned(),
            example: format!("http://127.0.0.1:{}", daemon.default_port()),
        };
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let scheme = scheme.to_ascii_lowercase();
        if scheme != "http" && scheme != "https" {
            return Err(invalid("the scheme must be http or https"));
        }
        if rest.contains('@') {
            return Err(invalid("it must not hold credentials"));
        }
        // A scheme with no default port, so that an explicit `:80` is not dropped.
        let url = Url::parse(&format!("bare://{rest}")).map_err(|error| invalid(&error.to_string()))?;
        let host = url.host_str().filter(|host| !host.is_empty()).ok_or_else(|| invalid("it has no host"))?;
        let (prefix, route) = split_path(url.path());
        // Mesos itself serves a further agent of one process as `/slave(2)`.
        let is_proxy = text.contains("://") && !prefix.is_empty() && !prefix.starts_with("/slave(");
        let default_port = match &*scheme {
            "https" if is_proxy => 443,
            "http" if is_proxy => 80,
            _ => daemon.default_port(),
        };
        let origin = format!("{scheme}://{host}:{}", url.port().unwrap_or(default_port));
        Url::parse(&origin).map_err(|error| invalid(&error.to_string()))?;

        let base = format!("{origin}{prefix}");
        if !route.is_empty() {
            return Err(AddressError { example: base, ..invalid(&format!("leave out {route}")) });
        }
        Ok(Self { daemon, host: host.to_owned(), base })
    }

    /// What should be listening there.
    pub fn daemon(&self) -> Daemon {
        self.daemon
    }

    /// The host name or IP address.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub(crate) fn is_https(&self) -> bool {
        self.base.starts_with("https:")
    }

    /// The same address with `https`.
    pub(crate) fn with_https(self) -> Self {
        match self.base.strip_prefix("http:") {
            Some(rest) => Self { base: format!("https:{rest}"), ..self },
            None => self,
        }
    }

    /// The URL of a route, which starts with a slash.
    pub fn url(&self, route: &str) -> String {
        format!("{}{route}", self.base)
    }
}

/// Splits a URL's path into a proxy's prefix and one of Mesos's routes. Either may be empty.
pub(crate) fn split_path(path: &str) -> (&str, &str) {
    let path = path.trim_end_matches('/');
    let Some(before) = ROUTES.iter().find_map(|route| path.trim_end_matches(".json").strip_suffix(route))
    else {
        return (if PROCESS_IDS.contains(&path) { "" } else { path }, "");
    };
    let prefix = PROCESS_IDS.iter().find_map(|process| before.strip_suffix(process)).unwrap_or(before);
    path.split_at(prefix.len())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.base)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (text, base) in [
            ("box", "http://box:5051"),
            (" box:80/ ", "http://box:80"),
            ("HTTPS://box", "https://box:5051"),
            ("[::1]:9", "http://[::1]:9"),
            ("slave(1)@box:5052", "http://box:5052"),
            ("http://box:5051/slave(1)/", "http://box:5051"),
            ("http://box:5051/#/", "http://box:5051"),
            ("https://proxy:443/agent/S0/", "https://proxy:443/agent/S0"),
        ] {
            assert_eq!(Address::parse(text, Daemon::Agent).unwrap().to_string(), base);
        }
        assert_eq!(Address::parse("box", Daemon::Master).unwrap().url("/state"), "http://box:5050/state");
    }

    #[test]
    fn a_url_with_a_prefix_is_a_proxy_on_the_port_of_its_scheme() {
        for (text, base) in [
            ("https://dcos/mesos", "https://dcos:443/mesos"),
            ("http://dcos/mesos/#/", "http://dcos:80/mesos"),
            ("https://dcos/agent/S0", "https://dcos:443/agent/S0"),
            ("https://dcos:5050/mesos", "https://dcos:5050/mesos"),
            ("https://box/", "https://box:5050"),
            ("https://box/master", "https://box:5050"),
            ("http://box/slave(2)", "http://box:5050/slave(2)"),
            ("box/mesos", "http://box:5050/mesos"),
        ] {
            assert_eq!(Address::parse(text, Daemon::Master).unwrap().to_string(), base);
        }
    }

    #[test]
    fn mistakes_get_the_likely_fix_and_passwords_stay_out() {
        for (text, fix) in [
            ("box:5052/metrics/snapshot", "leave out /metrics/snapshot; write it like http://box:5052"),
            ("http://box/slave(1)/state.json", "write it like http://box:5051"),
            ("https://dcos/agent/S0/state", "leave out /state; write it like https://dcos:443/agent/S0"),
            ("zk://box/mesos", "scheme"),
            ("box:port", "port"),
            ("", "no host"),
            ("http://me:sec/ret@box", "credentials"),
        ] {
            let message = Address::parse(text, Daemon::Agent).unwrap_err().to_string();
            assert!(message.contains(fix) && !message.contains("sec/ret"), "{message}");
        }
    }
}
