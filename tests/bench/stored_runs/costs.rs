//! A month's costs by label, beside the same by framework.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rusqlite::Connection;
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::GetCostsRequest;
use sidelight_proto::v1::usage_service_client::UsageServiceClient;

use super::DATABASE;
use super::seed::{DAY_MS, Seed};
use crate::Settings;
use crate::process::{self, Process};
use crate::report::{Report, Row, quantile_ms};

const DAYS: i64 = 30;
const RUNS_A_DAY: usize = 333_334;
const QUICK_RUNS_A_DAY: usize = 10_000;
const RUN_MS: i64 = 30_000;
const CALLS: usize = 11;
const SEALING_PATIENCE: Duration = Duration::from_secs(600);

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let count = if settings.quick { QUICK_RUNS_A_DAY } else { RUNS_A_DAY };
    let (home, address, mut seed) = (tempfile::tempdir()?, process::free_address()?, Seed::new(count));
    seed.runs.truncate(count);
    for run in &mut seed.runs {
        (run.ended_ms, run.cpu_nanos) =
            (Some(run.started_ms + RUN_MS), run.cpu_nanos % (RUN_MS as u64 * 1_000_000));
    }
    let (aggregator, began) = (Process::aggregator(binary, address, home.path()).await?, Instant::now());
    seed.report_lives(address).await?;
    let db = Connection::open(home.path().join(DATABASE))?;
    while db.query_row("SELECT count(*) > 0 FROM usage_batches", [], |row| row.get(0))? {
        ensure!(began.elapsed() < SEALING_PATIENCE, "the day's batches were not sealed");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    eprintln!("a day of {count} runs was reported and sealed in {:.0?}", began.elapsed());
    drop(aggregator);
    copy_sums(&db)?;
    drop(db);

    let _aggregator = Process::aggregator(binary, address, home.path()).await?;
    let mut client = UsageServiceClient::new(process::channel(address).await?);
    let hours_of_all = DAYS as f64 * count as f64 * RUN_MS as f64 / 3.6e6;
    let used_by_all = DAYS as f64 * seed.runs.iter().map(|run| run.cpu_nanos as f64).sum::<f64>() / 3.6e12;
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..2 * CALLS {
        let by = ["label:team", "framework"][turn % 2];
        let request = GetCostsRequest {
            group_by: vec![by.into()],
            since: Some(from_ms(seed.until_ms / DAY_MS * DAY_MS - DAYS * DAY_MS)),
            until: Some(from_ms(seed.until_ms + DAY_MS / 4)),
            ..Default::default()
        };
        let began = Instant::now();
        let rows = client.get_costs(request).await?.into_inner().rows;
        times[turn % 2].push(began.elapsed());
        let allocated: f64 = rows.iter().filter_map(|row| row.allocated?.core_hours).sum();
        let used: f64 = rows.iter().filter_map(|row| row.used?.core_hours).sum();
        for (found, due) in [(allocated, hours_of_all), (used, used_by_all)] {
            ensure!((found / due - 1.0).abs() < 1e-4, "by {by} there are {found} core-hours, and not {due}");
        }
    }
    let [label, framework] = times.map(|mut times| [0.5, 1.0].map(|share| quantile_ms(&mut times, share)));
    report.add(Row {
        what: format!("A month's costs by label, of {:.1} million runs", DAYS as f64 * count as f64 / 1e6),
        sidelight: format!("median {:.0} ms, at most {:.0} ms", label[0], label[1]),
        beside: format!("by framework, with the same total: {:.0} ms", framework[0]),
        goal: "2 s",
        met: !settings.quick && label[1] <= 2000.0,
    });
    Ok(())
}

/// Leaves the sums as they would be if the day's runs had been repeated on each earlier day.
fn copy_sums(db: &Connection) -> Result<()> {
    let names = "SELECT name FROM pragma_table_info('cost_sums') WHERE type = 'REAL'";
    let sums: Vec<String> = db.prepare(names)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
    let added: Vec<_> = sums.iter().map(|name| format!("{name} = {name} + excluded.{name}")).collect();
    db.execute_batch("BEGIN; CREATE TEMP TABLE day AS SELECT * FROM cost_sums")?;
    let copy = format!(
        "INSERT INTO cost_sums SELECT width_ms, start_ms - ?, account_id, {} FROM day WHERE true ON CONFLICT DO UPDATE SET {}",
        sums.join(", "),
        added.join(", ")
    );
    for days_back in 1..DAYS {
        db.execute(&copy, [days_back * DAY_MS])?;
    }
    Ok(db.execute_batch("COMMIT")?)
}
