//! Limits how often each client address may call.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Status;

/// How far ahead of its rate a client may be.
const BURST: Duration = Duration::from_secs(5);
/// Addresses that are tracked. Any more share one allowance.
const MAX_CLIENTS: usize = 65_536;

pub(super) struct RateLimit {
    per_second: u32,
    clients: Mutex<Clients>,
}

struct Clients {
    /// When each client's calls so far will have been paid off.
    paid_until: HashMap<Option<IpAddr>, Instant>,
    swept: Instant,
}

impl RateLimit {
    pub(super) fn new(per_second: u32) -> Self {
        let clients = Clients { paid_until: HashMap::new(), swept: Instant::now() };
        Self { per_second: per_second.max(1), clients: Mutex::new(clients) }
    }

    pub(super) fn admit(&self, address: IpAddr) -> Result<(), Status> {
        if self.admit_at(address, Instant::now()) {
            return Ok(());
        }
        Err(Status::resource_exhausted(format!(
            "{address} has sent more than {} requests a second; slow down, or raise --max-requests-per-second",
            self.per_second
        )))
    }

    fn admit_at(&self, address: IpAddr, now: Instant) -> bool {
        let mut clients = self.clients.lock();
        if now > clients.swept + BURST {
            clients.paid_until.retain(|_, until| *until > now);
            clients.swept = now;
        }
        let is_tracked =
            clients.paid_until.len() < MAX_CLIENTS || clients.paid_until.contains_key(&Some(address));
        let until = clients.paid_until.entry(is_tracked.then_some(address)).or_insert(now);
        let next = now.max(*until) + Duration::from_secs(1) / self.per_second;
        let is_admitted = next <= now + BURST;
        if is_admitted {
            *until = next;
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_and_then_the_rate_and_others_are_untouched() {
        let (limit, start) = (RateLimit::new(10), Instant::now());
        let admitted = |last: u8, seconds| {
            let now = start + Duration::from_secs(seconds);
            (0..100).filter(|_| limit.admit_at([127, 0, 0, last].into(), now)).count()
        };
        assert_eq!([admitted(1, 0), admitted(1, 1), admitted(2, 1), admitted(1, 60)], [50, 10, 50, 50]);
    }
}
