//! Asks ZooKeeper which master leads.
//!
//! One look-up is a connection, two reads and a close. With no session to keep and nothing to
//! watch, that takes less code than setting up a full client, which would bring a second runtime.

use std::fmt;
use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Trouble;
use crate::address::{Address, Daemon};
use crate::json::Document;

const DEFAULT_PORT: u16 = 2181;
/// One server has this long from connecting to its last reply.
const TIMEOUT: Duration = Duration::from_secs(5);
/// ZooKeeper's own default limit.
const MAX_FRAME_BYTES: u32 = 1 << 20;

// Operations and error codes of ZooKeeper's wire protocol.
const GET_DATA: i32 = 4;
const GET_CHILDREN: i32 = 8;
const AUTHENTICATE: i32 = 100;
const CLOSE: i32 = -11;
const NO_NODE: i32 = -101;
const NO_AUTH: i32 = -102;
const AUTH_FAILED: i32 = -115;

#[derive(Clone)]
pub(super) struct Ensemble {
    servers: Vec<String>,
    path: String,
    /// `user:password`, for the digest scheme.
    login: Option<String>,
}

impl Ensemble {
    /// Reads what follows `zk://`.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (login, rest) = text.rsplit_once('@').map_or((None, text), |(login, rest)| (Some(login), rest));
        let (servers, path) =
            rest.trim_end_matches('/').split_once('/').ok_or("lacks the path in ZooKeeper")?;
        let server = |text: &str| {
            let url = url::Url::parse(&format!("zk://{}", text.trim())).ok()?;
            Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(DEFAULT_PORT)))
        };
        let servers = servers.split(',').map(server).collect::<Option<_>>();
        Ok(Self {
            servers: servers.ok_or("has a ZooKeeper server that is not HOST:PORT")?,
            path: format!("/{path}"),
            login: login.map(str::to_owned),
        })
    }

    /// The leader's addresses: by host name, then by IP address.
    pub(super) async fn leader(&self) -> Result<Vec<Address>, Trouble> {
        let mut causes = Vec::new();
        for server in &self.servers {
            let reply = tokio::time::timeout(TIMEOUT, self.read_leader(server)).await;
            match reply.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())) {
                Ok(info) => return leader_addresses(&info).ok_or_else(|| self.no_leader()),
                Err(error) if error.kind() == ErrorKind::NotFound => return Err(self.no_leader()),
                Err(error) => causes.push(format!("{server}: {error}")),
            }
        }
        Err(Trouble {
            cause: format!("{self:?} cannot be read ({})", causes.join("; ")),
            remedy: "check that ZooKeeper is running, and give the address in the masters' --zk".into(),
        })
    }

    fn no_leader(&self) -> Trouble {
        Trouble {
            cause: format!("{self:?} names no leading master"),
            remedy: "check that a master is running with this path in its --zk; \
                     for masters older than 0.24, list their addresses instead"
                .into(),
        }
    }

    async fn read_leader(&self, server: &str) -> io::Result<Bytes> {
        let mut connection = Connection::open(server).await?;
        if let Some(login) = &self.login {
            connection
                .call(AUTHENTICATE, &[&[0; 4], &encode_string("digest"), &encode_string(login)])
                .await?;
        }
        let info = connection.read_leading_node(&self.path).await;
        // Otherwise the server keeps the session until it times out.
        let _ = connection.call(CLOSE, &[]).await;
        info
    }
}

impl fmt::Debug for Ensemble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "zk://{}{}", self.servers.join(","), self.path)
    }
}

/// The contender with the lowest number leads.
pub(super) fn leading_node(names: impl Iterator<Item = String>) -> Option<String> {
    let number = |name: &str| name.strip_prefix("json.info_")?.parse::<u64>().ok();
    names.filter_map(|name| Some((number(&name)?, name))).min().map(|(_, name)| name)
}

pub(super) fn leader_addresses(info: &[u8]) -> Option<Vec<Address>> {
    let document = Document::parse(info).ok()?;
    let info = document.root().object();
    let by_name = format!("{}:{}", info.text("hostname"), info.text("port"));
    let mut addresses: Vec<Address> = [by_name, info.text("pid")]
        .iter()
        .filter_map(|text| Address::parse(text, Daemon::Master).ok())
        .collect();
    addresses.dedup();
    (!addresses.is_empty()).then_some(addresses)
}

struct Connection(TcpStream);

impl Connection {
    async fn open(server: &str) -> io::Result<Self> {
        let mut connection = Self(TcpStream::connect(server).await?);
        let mut request = Vec::new();
        request.put_i32(0); // The protocol's version.
        request.put_i64(0); // The last transaction seen.
        request.put_i32(TIMEOUT.as_millis() as i32);
        request.put_i64(0); // No earlier session, and so a blank password.
        request.put_i32(16);
        request.put_bytes(0, 16);
        connection.exchange(&request).await?;
        Ok(connection)
    }

    async fn read_leading_node(&mut self, path: &str) -> io::Result<Bytes> {
        const NO_WATCH: &[u8] = &[0];
        let names = child_names(self.call(GET_CHILDREN, &[&encode_string(path), NO_WATCH]).await?)?;
        let node = leading_node(names.into_iter()).ok_or(ErrorKind::NotFound)?;
        take_length_prefixed(
            &mut self.call(GET_DATA, &[&encode_string(&format!("{path}/{node}")), NO_WATCH]).await?,
        )
    }

    async fn call(&mut self, operation: i32, arguments: &[&[u8]]) -> io::Result<Bytes> {
        // Replies are awaited one by one, so ids need not differ. Authentication has a fixed one.
        let id: i32 = if operation == AUTHENTICATE { -4 } else { 1 };
        let request = [&id.to_be_bytes()[..], &operation.to_be_bytes(), &arguments.concat()].concat();
        reply_body(self.exchange(&request).await?)
    }

    async fn exchange(&mut self, request: &[u8]) -> io::Result<Bytes> {
        self.0.write_all(&length_prefixed(request)).await?;
        let length = self.0.read_u32().await?;
        if length > MAX_FRAME_BYTES {
            return Err(not_zookeeper());
        }
        let mut reply = vec![0; length as usize];
        self.0.read_exact(&mut reply).await?;
        Ok(reply.into())
    }
}

pub(super) fn reply_body(mut reply: Bytes) -> io::Result<Bytes> {
    let (_id, _transaction) = (reply.try_get_i32()?, reply.try_get_i64()?);
    match reply.try_get_i32()? {
        0 => Ok(reply),
        NO_NODE => Err(ErrorKind::NotFound.into()),
        NO_AUTH | AUTH_FAILED => Err(io::Error::other("it wants a user and password that may read the path")),
        code => Err(io::Error::other(format!("it answered with error {code}"))),
    }
}

pub(super) fn child_names(mut body: Bytes) -> io::Result<Vec<String>> {
    (0..body.try_get_i32()?)
        .map(|_| Ok(String::from_utf8_lossy(&take_length_prefixed(&mut body)?).into_owned()))
        .collect()
}

fn not_zookeeper() -> io::Error {
    io::Error::other("it did not answer as ZooKeeper does")
}

fn encode_string(text: &str) -> Vec<u8> {
    length_prefixed(text.as_bytes())
}

fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// A length of -1 stands for no data.
fn take_length_prefixed(reply: &mut Bytes) -> io::Result<Bytes> {
    let length = usize::try_from(reply.try_get_i32()?).unwrap_or(0);
    if length <= reply.len() { Ok(reply.split_to(length)) } else { Err(not_zookeeper()) }
}
