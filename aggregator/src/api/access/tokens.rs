//! The tokens in force, and the end of calls whose token is taken back.

use std::collections::HashMap;
use std::path::PathBuf;

use parking_lot::Mutex;
use sidelight_common::reload::Reloaded;
use sidelight_common::secret_file::FileError;
use tokio_util::sync::CancellationToken;

use super::token_file::{self, Digest, Entry};
use crate::model::Caller;

pub(super) struct Tokens {
    file: Reloaded<HashMap<Digest, Entry>>,
    /// The tokens that have been presented, with what they allowed then.
    in_use: Mutex<HashMap<Digest, (Caller, CancellationToken)>>,
}

impl Tokens {
    pub(super) fn load(path: PathBuf) -> Result<Self, FileError> {
        let file = Reloaded::load(vec![path.clone()], Box::new(move || token_file::read(&path)))?;
        Ok(Self { file, in_use: Mutex::default() })
    }

    /// Looking up a hash takes no time that would tell of the secret.
    pub(super) fn find(&self, secret: &str) -> Option<(Caller, CancellationToken)> {
        let digest = token_file::digest(secret);
        let mut in_use = self.in_use.lock();
        let caller = self.file.current().get(&digest)?.caller.clone();
        Some(in_use.entry(digest).or_insert_with(|| (caller, CancellationToken::new())).clone())
    }

    pub(super) fn reload(&self) {
        let Some(entries) = self.file.reload() else { return };
        self.in_use.lock().retain(|digest, (caller, revoked)| {
            let holds = entries.get(digest).is_some_and(|entry| entry.caller == *caller);
            if !holds {
                revoked.cancel();
            }
            holds
        });
    }

    pub(super) fn failure(&self) -> Option<FileError> {
        self.file.failure()
    }
}
