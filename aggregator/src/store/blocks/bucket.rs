//! Blocks as objects under a prefix of an S3 bucket.
//!
//! One more object, the marker, says which database the prefix belongs to. A block counts as missing
//! only while the marker is there, so that a wrong or absent bucket never passes for damage.

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::bucket_client;
use crate::model::{Result, StoreError};
use crate::store::url::{Environment, root_cause};

const MARKER: &str = "sidelight-store";
/// Written to see whether writes work again.
const PROBE: &str = "sidelight-probe";
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// Reads of blocks that run at once. Further ones queue.
const READERS: usize = 64;

pub(crate) struct Bucket {
    client: AmazonS3,
    prefix: Path,
    title: String,
    /// What the marker must say.
    token: OnceLock<String>,
    reader_permits: Semaphore,
    health: Mutex<Health>,
}

#[derive(Default)]
struct Health {
    of_probe: Option<StoreError>,
    of_put: Option<StoreError>,
}

impl Bucket {
    pub(crate) fn new(url: &str, variable: Environment) -> Result<Self, String> {
        let (client, prefix, title) = bucket_client::build(url, variable)?;
        let reader_permits = Semaphore::new(READERS);
        Ok(Self { client, prefix, title, token: OnceLock::new(), reader_permits, health: Mutex::default() })
    }

    /// Checks that the marker says `token`. If there is none and the database `is_new`, writes it.
    pub(crate) async fn pair(&self, token: &str, is_new: bool) -> Result<()> {
        let _ = self.token.set(token.to_owned());
        if is_new && self.marker().await?.is_none() {
            let kinds = self.client.list_with_delimiter(Some(&self.prefix)).await;
            for kind in kinds.map_err(|error| self.failed("list", &error))?.common_prefixes {
                // Another aggregator of this database may have got there first.
                let is_ours = matches!(kind.filename(), Some("history" | "output"));
                if is_ours && self.marker().await?.is_none() {
                    return Err(StoreError::Failed(format!(
                        "{self} holds {kind}/ already, where Sidelight would delete; give --blocks an empty prefix"
                    )));
                }
            }
            let marker = self.path(MARKER);
            match self.client.put_opts(&marker, token.to_owned().into(), PutMode::Create.into()).await {
                Ok(_) | Err(Error::AlreadyExists { .. }) => {}
                // Not every S3 server takes a condition.
                Err(_) if self.marker().await?.is_none() => self.put(MARKER, token.into()).await?,
                Err(_) => {}
            }
        }
        self.check_marker().await
    }

    pub(crate) async fn put(&self, name: &str, content: Vec<u8>) -> Result<()> {
        let put = self.client.put(&self.path(name), content.into()).await;
        let put = put.map(drop).map_err(|error| self.failed("write to", &error));
        self.health.lock().of_put = put.clone().err();
        put
    }

    pub(crate) async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Vec<u8>> {
        if length == 0 {
            return Ok(Vec::new());
        }
        let _permit = self.reader_permits.acquire().await;
        let (path, end) = (self.path(name), offset + length as u64);
        match self.client.get_range(&path, offset..end).await {
            Ok(bytes) if bytes.len() == length => return Ok(bytes.into()),
            Ok(_) | Err(Error::NotFound { .. }) => {}
            Err(error) if status(&error) == Some(416) => {}
            Err(error) => return Err(self.failed("read from", &error)),
        }
        // The marker comes first: a server that has just come back answers for the block after it.
        self.check_marker().await?;
        match self.client.head(&path).await {
            Ok(object) if object.size >= end => {
                Err(StoreError::Unavailable(format!("{self} did not give all of {name}")))
            }
            Ok(_) | Err(Error::NotFound { .. }) => {
                self.check_marker().await?;
                Err(StoreError::Damaged(format!("the block {name} of {self} is missing or cut short")))
            }
            Err(error) => Err(self.failed("read from", &error)),
        }
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        match self.client.delete(&self.path(name)).await {
            Ok(()) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failed("delete from", &error)),
        }
    }

    /// The name and size of each block of a kind.
    pub(crate) async fn list(&self, kind: &str) -> Result<Vec<(String, u64)>> {
        let folder = self.path(kind);
        let objects: Vec<_> = self
            .client
            .list(Some(&folder))
            .try_collect()
            .await
            .map_err(|error| self.failed("list", &error))?;
        self.check_marker().await?;
        // What lies deeper is not ours: another store's prefix may be there.
        let found = objects.iter().filter_map(|object| {
            let name = format!("{kind}/{}", object.location.filename()?);
            (self.path(&name) == object.location).then_some((name, object.size))
        });
        Ok(found.collect())
    }

    pub(super) fn failure(&self) -> Option<StoreError> {
        let health = self.health.lock();
        health.of_probe.clone().or_else(|| health.of_put.clone())
    }

    /// Brings [`Self::failure`] up to date.
    pub(crate) async fn probe(&self) {
        let probe = async {
            self.check_marker().await?;
            let puts_fail = self.health.lock().of_put.is_some();
            if puts_fail { self.put(PROBE, b"probe".into()).await } else { Ok(()) }
        };
        let outcome = tokio::time::timeout(PROBE_TIMEOUT, probe).await.unwrap_or_else(|_| {
            Err(StoreError::Unavailable(format!("{self} has not answered in {} s", PROBE_TIMEOUT.as_secs())))
        });
        let before = std::mem::replace(&mut self.health.lock().of_probe, outcome.clone().err());
        match (before, outcome) {
            (None, Err(error)) => tracing::error!(%error, "cannot use the bucket"),
            (Some(_), Ok(())) => tracing::info!("the bucket works again"),
            _ => {}
        }
    }

    async fn check_marker(&self) -> Result<()> {
        match self.marker().await? {
            Some(token) if Some(&token) == self.token.get() => Ok(()),
            Some(_) => Err(StoreError::Failed(format!(
                "{self} belongs to another database; give each --store its own --blocks prefix"
            ))),
            None => Err(StoreError::Failed(format!(
                "{self} lacks the object {MARKER}, so it is not this database's; give the --blocks that it was first used with"
            ))),
        }
    }

    async fn marker(&self) -> Result<Option<String>> {
        match async { self.client.get(&self.path(MARKER)).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned())),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed("read from", &error)),
        }
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(name.split('/').map(Into::into)).collect()
    }

    fn failed(&self, verb: &str, error: &Error) -> StoreError {
        let cause = root_cause(error);
        // The rest of a refusal may quote the request, with its session token.
        let code =
            cause.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
        let (problem, remedy) = match status(error) {
            Some(status) => (
                format!("status {status} {}", code.unwrap_or_default()),
                match status {
                    408 | 429 | 500.. => None,
                    401 | 403 => {
                        Some("check the credentials, and that they may get, put, delete and list there")
                    }
                    404 => Some("make the bucket, or check its name"),
                    _ => Some("check the region and the endpoint of --blocks"),
                },
            ),
            None if cause.contains("certificate") => {
                (cause, Some("give --blocks the server's CA as ca_file"))
            }
            None if cause.contains("redirect") => (cause, Some("give --blocks the bucket's region")),
            None => (cause, None),
        };
        let message = format!("cannot {verb} {self} ({})", problem.trim_end());
        match remedy {
            Some(remedy) => StoreError::Failed(format!("{message}; {remedy}")),
            None => StoreError::Unavailable(message),
        }
    }
}

/// The library gives the HTTP status only in words.
fn status(error: &Error) -> Option<u16> {
    root_cause(error).split_once("status code: ")?.1.get(..3)?.parse().ok()
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.title)
    }
}
