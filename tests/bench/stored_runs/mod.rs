//! Listing runs from a large store, beside the same from one with a tenth of its days.

pub(crate) mod costs;
mod multiply;
mod question;
mod seed;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use sidelight_proto::v1::{ListRunsRequest, ListRunsResponse};
use tonic::transport::Channel;

use self::question::{Listing, Question, TOKENS_FRAMEWORK};
use self::seed::{Seed, framework_id};
use crate::Settings;
use crate::process::{self, Process};
use crate::report::{Report, Row, quantile_ms};

const DATABASE: &str = "sidelight.db";
const RUNS_A_DAY: usize = 31_250;
/// Of the small store and of the large.
const DAYS: [i64; 2] = [32, 320];
const QUICK_DAYS: [i64; 2] = [2, 20];
/// Of each listing, to each store.
const CALLS: usize = 41;

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let (home, seed) = (tempfile::tempdir()?, Seed::new(RUNS_A_DAY));
    let (seeded, address) = (home.path().join("seed"), process::free_address()?);
    let aggregator = Process::aggregator(binary, address, &seeded).await?;
    seed.report(address).await?;
    let micros = aggregator.cpu_seconds()? * 1e6 / seed.runs.len() as f64;
    eprintln!("storing the seed took {micros:.0} µs of the aggregator's CPU for each run");
    drop(aggregator);

    let tokens = Tokens::make(binary, home.path())?;
    let mut dirs = Vec::new();
    for days in if settings.quick { QUICK_DAYS } else { DAYS } {
        let (dir, began) = (home.path().join(days.to_string()), Instant::now());
        fs::create_dir(&dir)?;
        for name in [DATABASE, &format!("{DATABASE}-wal")] {
            fs::copy(seeded.join(name), dir.join(name))?;
        }
        multiply::multiply(&dir.join(DATABASE), &seed, days)?;
        let mib = process::folder_bytes(&dir) >> 20;
        eprintln!("{days} days of runs took {:.0?} to make, and {mib} MiB", began.elapsed());
        dirs.push((dir, days));
    }
    let mut stores = Vec::new();
    for (dir, days) in dirs {
        stores.push(Served::start(binary, &dir, days, &tokens).await?);
    }

    let (mut random, mut medians, mut slowest_failures) = (Rng::with_seed(2), Vec::new(), 0.0);
    for (listing, name) in Listing::ALL {
        let mut times = [Vec::new(), Vec::new()];
        // The stores take turns, so that whatever else the machine does slows both alike.
        for turn in 0..2 * CALLS {
            let store = &mut stores[turn % 2];
            let token = if listing == Listing::LimitedToken { &tokens.limited } else { &tokens.unlimited };
            let question = Question::draw(listing, &seed, store.days, &mut random);
            times[turn % 2].push(store.time(&question, token).await?);
        }
        if listing == Listing::FailuresOfANight {
            slowest_failures = quantile_ms(&mut times[1], 1.0);
        }
        let [small, large] = times.map(|mut times| quantile_ms(&mut times, 0.5));
        eprintln!("{name}: {large:.2} ms, beside {small:.2} ms");
        medians.push((name, small, large));
    }

    let by_ratio = |a: &&(_, f64, f64), b: &&(_, f64, f64)| (a.2 / a.1).total_cmp(&(b.2 / b.1));
    let &(worst, small, large) = medians.iter().max_by(by_ratio).context("nothing was timed")?;
    let (_, all_small, all_large) = medians[0];
    let [few, many] = [0, 1].map(|index| stores[index].days as f64 * RUNS_A_DAY as f64 / 1e6);
    report.add(Row {
        what: format!(
            "Listing and reading runs, with {many} million stored: medians of {} kinds",
            medians.len()
        ),
        sidelight: format!(
            "all: {all_large:.1} ms; the worst ratio is {:.2}, for {worst}: {large:.1} ms",
            large / small
        ),
        beside: format!("with {few} million: {all_small:.1} ms; {small:.1} ms"),
        goal: "at most twice the time",
        met: !settings.quick && large <= 2.0 * small,
    });
    let (_, small, large) = medians[Listing::FailuresOfANight as usize];
    report.add(Row {
        what: format!("A night's failures, counted by app and cause, with {many} million runs stored"),
        sidelight: format!("median {large:.1} ms, at most {slowest_failures:.1} ms"),
        beside: format!("with {few} million: {small:.1} ms"),
        goal: "200 ms",
        met: !settings.quick && slowest_failures <= 200.0,
    });
    Ok(())
}

struct Tokens {
    file: PathBuf,
    unlimited: String,
    limited: String,
}

impl Tokens {
    fn make(binary: &Path, dir: &Path) -> Result<Self> {
        let file = dir.join("tokens.toml");
        let make = |words: &[&str]| {
            let mut command = Command::new(binary);
            let output = command
                .arg("token")
                .args(words)
                .args(["--rights", "usage", "--tokens"])
                .arg(&file)
                .output()?;
            ensure!(
                output.status.success(),
                "cannot make a token: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            Ok(format!("Bearer {}", String::from_utf8(output.stdout)?.trim()))
        };
        let limited = make(&["limited", "--only-framework-id", &framework_id(TOKENS_FRAMEWORK)])?;
        Ok(Self { unlimited: make(&["unlimited"])?, limited, file })
    }
}

/// A store with its aggregator.
struct Served {
    days: i64,
    client: UsageServiceClient<Channel>,
    _aggregator: Process,
}

impl Served {
    async fn start(binary: &Path, dir: &Path, days: i64, tokens: &Tokens) -> Result<Self> {
        let (address, began) = (process::free_address()?, Instant::now());
        let flags = ["--tokens", tokens.file.to_str().context("the temporary folder's name is not UTF-8")?];
        let _aggregator = Process::aggregator_with(binary, address, dir, &flags).await?;
        eprintln!("the aggregator of {days} days started in {:.1?}", began.elapsed());
        Ok(Self { days, client: UsageServiceClient::new(process::channel(address).await?), _aggregator })
    }

    /// Times the call for the question's page, and checks its answer.
    async fn time(&mut self, question: &Question<'_>, token: &str) -> Result<Duration> {
        let mut request = question.request();
        for _ in 0..question.pages_before() {
            request.page_token = self.list(request.clone(), token).await?.next_page_token;
        }
        let began = Instant::now();
        let answer = self.list(request, token).await?;
        let time = began.elapsed();
        question.check(&answer).map(|()| time)
    }

    async fn list(&mut self, request: ListRunsRequest, token: &str) -> Result<ListRunsResponse> {
        let mut request = tonic::Request::new(request);
        request.metadata_mut().insert("authorization", token.parse()?);
        Ok(self.client.list_runs(request).await?.into_inner())
    }
}
