//! What `--store` says: the hosts, who to log in as, and how to secure the connection.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use super::tls::{Mode, Tls};
use crate::store::url::{Environment, Url, decode};

const PARAMETERS: [&str; 14] = [
    "application_name",
    "connect_timeout",
    "dbname",
    "host",
    "options",
    "password",
    "port",
    "schema",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "target_session_attrs",
    "user",
];

const DEFAULT_PORT: u16 = 5432;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Address {
    /// Names, or the folders of Unix sockets, each with its port.
    pub(super) hosts: Vec<(String, u16)>,
    pub(super) user: String,
    pub(super) password: Option<String>,
    pub(super) password_file: Option<PathBuf>,
    pub(super) database: String,
    pub(crate) schema: String,
    pub(super) application: String,
    pub(super) options: Option<String>,
    /// For each host.
    pub(super) connect_timeout: Duration,
    pub(super) tls: Tls,
}

impl Address {
    pub(crate) fn parse(
        url: &str,
        password_file: Option<PathBuf>,
        variable: Environment,
    ) -> Result<Self, String> {
        let rest = ["postgres://", "postgresql://"].iter().find_map(|scheme| url.trim().strip_prefix(scheme));
        let mut url = Url::split(rest.ok_or("write it like postgres://USER@HOST/DATABASE")?, &PARAMETERS)?;
        let user = url.take("user").or(url.user.take()).or_else(|| variable("PGUSER"));
        let user = user.ok_or("it names no user; write it like postgres://USER@HOST/DATABASE")?;
        let password = url.take("password").or(url.password.take());
        if password.is_some() && password_file.is_some() {
            return Err("it has a password, and --store-password-file gives another; keep one".into());
        }
        let schema = url.take("schema").unwrap_or_else(|| "sidelight".into());
        if schema.len() > 63 || !schema.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            return Err("give `schema` up to 63 lower-case letters, digits and underscores".into());
        }
        if !matches!(
            url.take("target_session_attrs").as_deref(),
            None | Some("read-write" | "primary" | "any")
        ) {
            return Err("an aggregator needs the primary; remove target_session_attrs".into());
        }
        let connect_timeout = match url.take("connect_timeout").map(|seconds| seconds.parse()) {
            None => CONNECT_TIMEOUT,
            Some(Ok(seconds @ 1..=60)) => Duration::from_secs(seconds),
            Some(_) => return Err("give connect_timeout a whole number of seconds from 1 to 60".into()),
        };
        let in_path = Some(url.path.trim_end_matches('/').to_owned()).filter(|path| !path.is_empty());
        Ok(Self {
            hosts: hosts(&mut url)?,
            database: url.take("dbname").or(in_path).unwrap_or_else(|| user.clone()),
            user,
            password: password.or_else(|| variable("PGPASSWORD")),
            password_file,
            schema,
            application: url.take("application_name").unwrap_or_else(|| "sidelight".into()),
            options: url.take("options"),
            connect_timeout,
            tls: tls(&mut url, variable)?,
        })
    }
}

/// As in libpq, `host` and `port` each replace that part of the URL, and one port serves every host.
/// `tokio_postgres::Config` does neither, and takes `host=a,b` in a URL for one name.
fn hosts(url: &mut Url) -> Result<Vec<(String, u16)>, String> {
    let in_url = decode(&url.hosts)?.unwrap_or_default();
    let list = url.take("host").unwrap_or_else(|| in_url.clone());
    let hosts: Vec<_> = list.split(',').map(split_port).collect();
    let given = url.take("port");
    let ports: Vec<_> = match &given {
        Some(ports) => ports.split(',').collect(),
        None => in_url.split(',').map(|host| split_port(host).1.unwrap_or_default()).collect(),
    };
    if given.is_some() && ports.len() != 1 && ports.len() != hosts.len() {
        return Err(format!(
            "`port` lists {} ports for {} host(s); give one port, or one for each host",
            ports.len(),
            hosts.len()
        ));
    }
    let host = |((name, own_port), listed_port): ((&str, Option<&str>), &str)| {
        let port = match own_port.unwrap_or(listed_port).trim() {
            "" => DEFAULT_PORT,
            number => number.parse().map_err(
                |_| "a port is not a number; write it like postgres://USER:PASSWORD@HOST:5432/DATABASE",
            )?,
        };
        match name.trim_matches([' ', '[', ']']) {
            "" => Err("it names no host; write it like postgres://USER@HOST/DATABASE".into()),
            name => Ok((name.to_owned(), port)),
        }
    };
    hosts.into_iter().zip(ports.into_iter().cycle()).map(host).collect()
}

/// The colons of an IPv6 address, or of a socket's folder such as `/cloudsql/a:b:c`, bring no port.
fn split_port(host: &str) -> (&str, Option<&str>) {
    let is_ipv6 = |text: &str| text.trim().parse::<Ipv6Addr>().is_ok();
    let has_port = |(name, port): &(&str, &str)| {
        let is_folder = host.starts_with('/') && port.parse::<u16>().is_err();
        !(is_folder || host.ends_with(']') || (is_ipv6(host) && !is_ipv6(name)))
    };
    host.rsplit_once(':').filter(has_port).map_or((host, None), |(name, port)| (name, Some(port)))
}

/// With libpq's meanings and defaults.
fn tls(url: &mut Url, variable: Environment) -> Result<Tls, String> {
    let mut setting = |name: &str| url.take(name).or_else(|| variable(&format!("PG{}", name.to_uppercase())));
    let usual_roots = variable("HOME").map(|home| PathBuf::from(home).join(".postgresql/root.crt"));
    let roots = setting("sslrootcert").map(PathBuf::from).or(usual_roots.filter(|path| path.exists()));
    let is_system = roots.as_ref().is_some_and(|path| path.as_os_str() == "system");
    let mode = match setting("sslmode").as_deref() {
        Some("verify-full") => Mode::VerifyFull,
        None if is_system => Mode::VerifyFull,
        Some(_) if is_system => return Err("sslrootcert=system needs sslmode=verify-full".into()),
        Some("disable") => Mode::Disable,
        Some("allow") => Mode::Allow,
        Some("prefer") | None => Mode::Prefer,
        Some("require") => Mode::Require,
        Some("verify-ca") => Mode::VerifyCa,
        Some(_) => {
            return Err(
                "give sslmode one of disable, allow, prefer, require, verify-ca and verify-full".into()
            );
        }
    };
    if roots.is_none() && matches!(mode, Mode::VerifyCa | Mode::VerifyFull) {
        return Err("its sslmode needs a CA; add sslrootcert=FILE, or sslrootcert=system".into());
    }
    let (cert_file, key_file) = (setting("sslcert").map(Into::into), setting("sslkey").map(Into::into));
    Ok(Tls { mode, roots, cert_file, key_file })
}

/// All but the secrets.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(|(host, port)| format!("{host}:{port}")).collect();
        write!(f, "postgres://{}@{}/{}?schema={}", self.user, hosts.join(","), self.database, self.schema)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Address, String> {
        Address::parse(url, None, &|name| (name == "PGPASSWORD").then(|| "from the environment".into()))
    }

    #[test]
    fn a_url_may_name_several_hosts_and_hold_any_password() {
        let address = parse("postgresql://me:p@ss/w%3Frd@a,b:6000,[::1]:7/db?sslmode=require").unwrap();
        assert_eq!(address.to_string(), "postgres://me@a:5432,b:6000,::1:7/db?schema=sidelight");
        assert_eq!(address.password.unwrap(), "p@ss/w?rd");
        let address = parse("postgres://me@/?host=/run/postgresql").unwrap();
        assert_eq!((&*address.hosts[0].0, &*address.database), ("/run/postgresql", "me"));
        assert_eq!(address.password.unwrap(), "from the environment");
    }

    #[test]
    fn hosts_and_ports_are_paired_as_libpq_pairs_them() {
        for (rest, hosts) in [
            ("/db?host=a,b&port=1,2", &[("a", 1), ("b", 2)][..]),
            ("a,b/db?port=1,2", &[("a", 1), ("b", 2)]),
            ("/db?host=a,b&port=1", &[("a", 1), ("b", 1)]),
            ("/db?host=a,b&port=,2", &[("a", 5432), ("b", 2)]),
            ("/db?host=a:7,b&port=1", &[("a", 7), ("b", 1)]),
            ("a:7,b/db", &[("a", 7), ("b", 5432)]),
            (":7/db?host=/run/postgresql", &[("/run/postgresql", 7)]),
            ("/db?host=::1,/cloudsql/a:b:c&port=1,2", &[("::1", 1), ("/cloudsql/a:b:c", 2)]),
        ] {
            let address = parse(&format!("postgres://me@{rest}")).unwrap();
            let found: Vec<_> = address.hosts.iter().map(|(host, port)| (&**host, *port)).collect();
            assert_eq!(found, hosts, "{rest}");
        }
    }

    #[test]
    fn a_mistake_names_its_remedy_and_never_the_password() {
        for (url, hint) in [
            ("mysql://me:secret@a/db", "postgres://"),
            ("postgres://me:x?secret=1@a/db", "%3F"),
            ("postgres://me:secret%ff@a/db", "%25"),
            ("postgres://me:secret/db?user=me", "port"),
            ("postgres://me:secret@/db", "no host"),
            ("postgres://me:secret@/db?host=a,b,c&port=1,2", "one for each host"),
            ("postgres://a/db?password=secret", "no user"),
            ("postgres://me:secret@a/db?schema=a%22b", "lower-case"),
            ("postgres://me:secret@a/db?sslmode=verify-full", "sslrootcert"),
            ("postgres://me:secret@a/db?sslmode=require&sslrootcert=system", "verify-full"),
        ] {
            let message = parse(url).err().unwrap();
            assert!(message.contains(hint) && !message.contains("secret"), "{url}: {message}");
        }
    }
}
