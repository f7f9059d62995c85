//! `sidelight demo`: a stand-in Mesos cluster with the real sidecars and aggregator, in one process.

mod past;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use sidelight_aggregator::{Aggregator, NewToken, Right};
use sidelight_demo::{Cluster, Workload};
use sidelight_proto::dial::Credentials;
use sidelight_proto::time::now_ms;
use sidelight_proto::v1::{GetUsageRequest, GetUsageResponse};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{LogArgs, parse_listen_address};
use crate::client::{Client, DEFAULT_SERVER};
use crate::commands::grouping::{self, Grouping};
use crate::commands::usage::{self, Sort, View};
use crate::error::{Error, Result};
use crate::terminal::{self, ACCENT, BOLD, DIM, paint};

/// The first table waits this long for the tasks to get going.
const WARM_UP: Duration = Duration::from_secs(3);
/// It then waits at most this long for every container to be measured.
const COVERAGE_TIMEOUT: Duration = Duration::from_secs(27);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The demo's data is thrown away, so a slow drain is not waited for.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

const PRICES: &str = "cpu = 0.031\nmemory = 0.004\ncurrency = 'EUR'\n";

const SUGGESTIONS: [(&str, &str); 8] = [
    ("What failed, and by which cause?", "runs --failed --since 12h"),
    ("Why was this task slow?", "explain made-up-thumbnails"),
    ("Which tasks printed this error?", "search 'fatal|warning'"),
    ("What does one task print, to its end?", "logs -f report-1"),
    ("Who is allocated more than they use?", "usage -g task --sort cpu-waste"),
    ("What does each team cost?", "cost -g label:team --since 2d"),
    ("How did use change over time?", "history --since 24h"),
    ("What is going on now?", "top"),
];

/// Run a whole cluster on this machine, with no Mesos and no root
#[derive(clap::Args)]
#[command(mut_arg("log_level", |arg| arg.default_value("error")), after_help = "\
The Mesos is a stand-in. Its tasks are real processes, and the sidecars and the aggregator are the real ones.

Examples:
  sidelight demo
  sidelight demo --listen 127.0.0.1:8000")]
pub(crate) struct Args {
    /// The aggregator's address [default: 127.0.0.1:7450, or a free port if that is taken]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_listen_address)]
    listen: Option<SocketAddr>,
    /// Ask every caller for a token from this file, to which the demo adds one of its own
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Run jobs, crashes and sampling this many times as fast, for tests
    #[arg(long, hide = true, default_value = "1")]
    speed: NonZeroU32,
    #[command(flatten)]
    graphite: super::graphite::GraphiteArgs,
    #[command(flatten)]
    log: LogArgs,
}

pub(crate) fn run(args: &Args) -> Result {
    super::run(&args.log, Builder::new_multi_thread(), demo(args))
}

async fn demo(args: &Args) -> Result {
    // No signal ends the process outright, as that would leave the folder behind.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let cannot_start = |error| {
        Error::failure(format!(
            "cannot start the demo in {}: {error}; set TMPDIR to a folder that you can write to",
            env::temp_dir().display()
        ))
    };
    let folder = tempfile::Builder::new().prefix("sidelight-demo-").tempdir().map_err(cannot_start)?;
    let cluster = Cluster::start(sidelight_demo::Config::demo()).await.map_err(cannot_start)?;

    let mut config = sidelight_aggregator::Config::new(folder.path().join("aggregator"));
    config.listen = args.listen.unwrap_or_else(|| or_free_port(config.listen));
    config.masters = vec![cluster.master_url().to_owned(), cluster.standby_url().to_owned()];
    let mut credentials = Credentials::default();
    credentials.token_file =
        args.tokens.as_ref().map(|tokens| create_token(tokens, folder.path())).transpose()?;
    config.access.token_file = args.tokens.clone();
    let prices = folder.path().join("prices.toml");
    fs::write(&prices, PRICES)?;
    config.prices_file = Some(prices);
    config.graphite = args.graphite.config();
    let past_until_ms = now_ms() - past::ENDS_BEFORE_MS;
    config.made_up_until_ms = Some(past_until_ms);
    let aggregator = Aggregator::start(config).await.map_err(Error::failure)?;
    let server = format!("http://{}", aggregator.address());
    let workload = Workload::register(&cluster).speed(args.speed);
    past::push(&cluster, &workload, &server, &credentials, past_until_ms).await?;

    let stop = CancellationToken::new();
    let mut sidecars = JoinSet::new();
    for agent in cluster.agents() {
        let mut config =
            sidelight_sidecar::Config::new(agent.url(), &server, folder.path().join(agent.hostname()));
        config.interval /= args.speed.get();
        config.output.quiet_period /= args.speed.get();
        config.output.sandbox_access = true;
        config.credentials = credentials.clone();
        sidecars.spawn(sidelight_sidecar::run(config, stop.clone()));
    }

    let result = tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
        never = workload.run() => match never {},
        Err(error) = print_welcome(&cluster, &server, &credentials, WARM_UP / args.speed.get()) => Err(error),
        Some(ended) = sidecars.join_next() => Err(Error::failure(match ended {
            Ok(Err(error)) => format!("a sidecar failed: {error}"),
            _ => "a sidecar stopped by itself".to_owned(),
        })),
    };
    stop.cancel();
    let drain = async {
        sidecars.join_all().await;
        aggregator.shutdown().await;
    };
    if tokio::time::timeout(DRAIN_TIMEOUT, drain).await.is_err() {
        tracing::warn!("the daemons were slow to stop");
    }
    result
}

/// Makes the token of the demo's sidecars and suggestions, and gives the file that holds it.
fn create_token(tokens: &Path, folder: &Path) -> Result<PathBuf> {
    let mut token = NewToken::default();
    token.name = format!("demo-{}", now_ms());
    token.rights = vec![Right::Push, Right::Usage, Right::Output, Right::Files];
    let path = folder.join("token");
    crate::commands::token::make_in_file(tokens, &token, &path)?;
    Ok(path)
}

/// The address, with port 0 in place of its own if that is taken.
fn or_free_port(address: SocketAddr) -> SocketAddr {
    if std::net::TcpListener::bind(address).is_ok() { address } else { SocketAddr::new(address.ip(), 0) }
}

/// Says what is running and what to try, and then waits for ever.
async fn print_welcome(
    cluster: &Cluster,
    server: &str,
    credentials: &Credentials,
    warm_up: Duration,
) -> Result<Infallible> {
    terminal::print(&format!(
        "{} is running at {} (open it in a browser)\n\
         Its Mesos is a stand-in, with {} agents and a master at {}.\n\
         The tasks are real processes, and the sidecars and the aggregator are the real ones.\n\
         The {} days of history before now are made up, and so are the prices.\n\n",
        paint(BOLD, "The Sidelight demo"),
        paint(ACCENT, server),
        cluster.agents().len(),
        cluster.master_url(),
        past::DAYS,
    ))?;
    tokio::time::sleep(warm_up).await;
    let groupings = [Grouping::Framework, Grouping::App];
    let answer = first_usage(&Client::new(server, credentials)?, &groupings, cluster.agents().len()).await?;
    let mut text = View { groupings: &groupings, wide: false, sort: Sort::Cpu, period: None }
        .render(&answer, terminal::width());

    text += &format!("\n{}\n", paint(BOLD, "Try these in another terminal:"));
    let program = program();
    let is_default = server == DEFAULT_SERVER && env::var_os("SIDELIGHT_SERVER").is_none();
    let mut flag = if is_default {
        String::new()
    } else {
        format!(" -s {}", shell_quote(server.trim_start_matches("http://")))
    };
    if let Some(path) = &credentials.token_file {
        flag += &format!(" --token-file {}", shell_quote(&path.to_string_lossy()));
    }
    for (purpose, command) in SUGGESTIONS {
        text += &format!(
            "  {}\n  {program} {}{flag}\n",
            paint(DIM, format!("# {purpose}")),
            paint(ACCENT, command)
        );
    }
    terminal::print(&format!("{text}\nCtrl-C stops the demo and removes all that it made.\n"))?;
    std::future::pending().await
}

async fn first_usage(client: &Client, groupings: &[Grouping], agents: usize) -> Result<GetUsageResponse> {
    let request = GetUsageRequest { group_by: grouping::api_names(groupings), ..Default::default() };
    let started = Instant::now();
    loop {
        let answer = usage::fetch(client, request.clone(), Sort::Cpu, None).await?;
        let coverage = answer.coverage.unwrap_or_default();
        let is_complete = coverage.agents_reporting as usize == agents
            && coverage.containers_measured >= coverage.containers_running.max(1);
        if is_complete || started.elapsed() > COVERAGE_TIMEOUT {
            return Ok(answer);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// What to type to run this binary from any folder: its name if the PATH leads to it, else its path.
fn program() -> String {
    let Ok(binary) = env::current_exe() else { return "sidelight".to_owned() };
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).find_map(|folder| folder.join("sidelight").canonicalize().ok());
    shell_quote(
        &if on_path.as_ref() == Some(&binary) { Path::new("sidelight") } else { &binary }.to_string_lossy(),
    )
}

/// One word for a shell.
fn shell_quote(word: &str) -> String {
    match word.chars().all(|c| c.is_alphanumeric() || "/._-:".contains(c)) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_taken_port_gives_way_to_a_free_one() {
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert_eq!(or_free_port(taken.local_addr().unwrap()).to_string(), "127.0.0.1:0");
    }

    #[test]
    fn a_path_is_quoted_only_if_a_shell_would_split_it() {
        assert_eq!(shell_quote("/a/b-1/sidelight"), "/a/b-1/sidelight");
        assert_eq!(shell_quote("/it's mine/sidelight"), r"'/it'\''s mine/sidelight'");
    }
}
