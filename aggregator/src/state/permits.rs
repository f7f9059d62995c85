//! A limit on concurrent work, of which no token can take all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::model::{CallError, Caller};

/// Limited tokens together leave this fraction of the permits to the other tokens.
const RESERVED_DIVISOR: usize = 10;
/// A token may hold this many permits for each that is still free. So a limited one gets half of what
/// the others leave, and any other gets nine tenths.
const LIMITED_PER_FREE: usize = 1;
const UNLIMITED_PER_FREE: usize = 9;

pub(crate) struct Permits {
    limit: usize,
    /// What a permit stands for, in the plural, and what to do when refused.
    what: &'static str,
    remedy: &'static str,
    held: Arc<Mutex<Held>>,
}

#[derive(Default)]
struct Held {
    total: usize,
    by_token: HashMap<Option<Arc<str>>, usize>,
}

/// It is given back when it is dropped.
pub(crate) struct Permit {
    token: Option<Arc<str>>,
    held: Arc<Mutex<Held>>,
}

impl Permits {
    pub(crate) fn new(limit: usize, what: &'static str, remedy: &'static str) -> Self {
        Self { limit, what, remedy, held: Arc::default() }
    }

    pub(crate) fn free(&self) -> usize {
        self.limit - self.held.lock().total
    }

    pub(crate) fn try_acquire(&self, caller: &Caller) -> Result<Permit, CallError> {
        let Self { limit, what, remedy, .. } = self;
        let mut held = self.held.lock();
        let (free, own) = (limit - held.total, held.by_token.get(&caller.token).copied().unwrap_or(0));
        if free == 0 {
            return Err(CallError::resource_exhausted(format!(
                "{limit} {what} are open, which is the limit; {remedy}"
            )));
        }
        let is_within_share = match (&caller.token, &caller.token_scope) {
            (None, _) => true,
            (Some(_), None) => own < UNLIMITED_PER_FREE * free,
            (Some(_), Some(_)) => own < LIMITED_PER_FREE * free && free > limit / RESERVED_DIVISOR,
        };
        if !is_within_share {
            return Err(CallError::resource_exhausted(format!(
                "this token has {own} {what} open, and the rest of the limit of {limit} is taken or kept for other \
                 tokens; {remedy}"
            )));
        }
        held.total += 1;
        held.by_token.insert(caller.token.clone(), own + 1);
        Ok(Permit { token: caller.token.clone(), held: self.held.clone() })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut held = self.held.lock();
        held.total -= 1;
        if let Some(own @ 2..) = held.by_token.remove(&self.token) {
            held.by_token.insert(self.token.take(), own - 1);
        }
    }
}
