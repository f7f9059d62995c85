//! Pushes the metrics to Graphite's plaintext port.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::Finding;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::MissedTickBehavior;

use super::Exporter;
use super::family::{Labels, MetricFamily};
use crate::model::{GraphiteConfig, finding};

const DEFAULT_PORT: u16 = 2003;
const PUSH_TIMEOUT: Duration = Duration::from_secs(20);
/// Each part of a path becomes a file name, which stops at 255 bytes.
const MAX_PART_BYTES: usize = 200;

/// Why the newest push failed, if it did.
#[derive(Default)]
pub(crate) struct PushFailure(Mutex<Option<String>>);

impl PushFailure {
    pub(crate) fn finding(&self) -> Option<Finding> {
        let remedy = "Check that carbon runs and that --graphite names its plaintext port, usually 2003.";
        self.0.lock().clone().map(|problem| finding::warning("graphite-failing", problem, remedy))
    }
}

/// A push that fails is not repeated: Graphite shows a hole, and the counters make up for it.
pub(crate) async fn push_regularly(
    service: Arc<Exporter>,
    config: GraphiteConfig,
    address: String,
    failure: Arc<PushFailure>,
) {
    let mut ticks = tokio::time::interval(config.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let mut baseline = service.queries.store.is_shared().then(Baseline::default);
    let mut next_push = async || {
        ticks.tick().await;
        let (mut families, seconds) = (service.gather(false).await?, now_ms() / 1000);
        baseline.iter_mut().for_each(|baseline| baseline.subtract(&mut families));
        let text = render(&families, &config.prefix, seconds);
        service.queries.store.confirm_term().await?;
        let send = async {
            let mut socket = TcpStream::connect(&address).await?;
            socket.write_all(text.as_bytes()).await?;
            socket.shutdown().await
        };
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(tokio::time::timeout(PUSH_TIMEOUT, send).await??)
    };
    while let Some(outcome) = service.queries.shutdown.run_until_cancelled(next_push()).await {
        let problem = outcome.err().map(|error| format!("Cannot push to Graphite at {address}: {error}."));
        let before = std::mem::replace(&mut *failure.0.lock(), problem.clone());
        if let (None, Some(problem)) = (before, problem) {
            tracing::warn!("{problem}");
        }
    }
}

/// The counters as they stood when this aggregator took the duty. Each aggregator counts from its own
/// start, so a takeover would show as a leap. Counted from here, it shows as a restart.
#[derive(Default)]
struct Baseline(Option<HashMap<SeriesId, f64>>);

/// A scope, a name and labels.
type SeriesId = (&'static str, &'static str, Arc<Labels>);

impl Baseline {
    fn subtract(&mut self, families: &mut [MetricFamily]) {
        let mut kept = HashMap::new();
        // Sidecars keep their own counters.
        let is_ours =
            |family: &&mut MetricFamily| family.name.ends_with("_total") && family.scope != "sidecar";
        for MetricFamily { scope, name, series, .. } in families.iter_mut().filter(is_ours) {
            for (labels, value) in series {
                let key = (*scope, *name, labels.clone());
                let start = self.0.as_ref().map_or(Some(*value), |starts| starts.get(&key).copied());
                if let Some(start) = start.filter(|start| *start <= *value) {
                    *value -= start;
                    kept.insert(key, start);
                }
            }
        }
        self.0 = Some(kept);
    }
}

/// Paths hold names and not ids, so series with the same path are added together. Of times, the latest stands.
pub(super) fn render(families: &[MetricFamily], prefix: &str, seconds: i64) -> String {
    let mut sums: BTreeMap<String, f64> = BTreeMap::new();
    for MetricFamily { scope, name, series, .. } in families {
        for (labels, value) in series {
            let scope = Some(scope.to_string()).filter(|scope| !scope.is_empty());
            let path: Vec<_> = [prefix.to_owned()].into_iter().chain(scope).chain(names(labels)).collect();
            let sum = sums.entry(format!("{}.{name}", path.join("."))).or_default();
            *sum = if name.ends_with("_timestamp_seconds") { sum.max(*value) } else { *sum + value };
        }
    }
    sums.into_iter().fold(String::new(), |mut text, (path, value)| {
        let _ = writeln!(text, "{path} {value} {seconds}");
        text
    })
}

fn names(labels: &Labels) -> impl Iterator<Item = String> {
    let is_named = labels.iter().any(|(label, _)| matches!(*label, "framework" | "hostname"));
    let wanted = labels
        .iter()
        .filter(move |(label, _)| is_named && matches!(*label, "framework" | "hostname" | "app"));
    wanted.map(|(_, name)| path_part(name))
}

fn path_part(name: &str) -> String {
    let plain =
        |character: char| if character.is_ascii_alphanumeric() || character == '-' { character } else { '_' };
    let part: String = name.trim_matches('/').chars().map(plain).take(MAX_PART_BYTES).collect();
    if part.is_empty() { "unknown".into() } else { part }
}

impl GraphiteConfig {
    /// The address with its port, if the settings can work.
    pub(crate) fn check(&self) -> Result<String, String> {
        if self.interval < Duration::from_secs(1) {
            return Err("--graphite-interval must be at least 1s, as Graphite keeps nothing finer".into());
        }
        if self.prefix.split('.').any(|part| part != path_part(part)) {
            return Err(format!(
                "--graphite-prefix {:?} must be letters, digits, - and _ between dots",
                self.prefix
            ));
        }
        let address = self.address.trim().trim_start_matches("tcp://").trim_end_matches('/');
        match address.parse::<http::uri::Authority>() {
            Ok(parsed) if parsed.port_u16().is_some() => Ok(address.to_owned()),
            Ok(parsed) if parsed.host() == address => Ok(format!("{address}:{DEFAULT_PORT}")),
            _ => {
                Err(format!("--graphite {address:?} is not HOST or HOST:PORT of carbon's plaintext listener"))
            }
        }
    }
}
