//! Those who read a busy aggregator: five open pages, a scraper, and a client whose calls are timed.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use sidelight_proto::v1::{GetClusterRequest, GetHistoryRequest, GetUsageRequest, Selector};
use tokio::time::sleep;

use crate::process;
use crate::workload::{FRAMEWORKS, app_name, framework_id, framework_name};

pub(crate) const DAY_MS: i64 = 86_400_000;
pub(crate) const TIMED: [&str; 5] = [
    "usage by framework",
    "usage by app",
    "usage by agent",
    "`GetCluster`",
    "a day of one framework's history",
];

/// The times that each of [`TIMED`] took.
pub(crate) type Times = [Vec<Duration>; TIMED.len()];

/// Reads for so long. Any answer that is the aggregator's fault is an error. With the times comes the
/// number of answers for which the master was not followed.
pub(crate) async fn read(address: SocketAddr, agents: usize, hold: Duration) -> Result<(Times, usize)> {
    let (client, until) = (process::http_client()?, Instant::now() + hold);
    let polls = pages(agents).into_iter().chain([(15.0, "/metrics".to_owned())]);
    let polls =
        polls.map(|(seconds, path)| poll(&client, address, path, Duration::from_secs_f64(seconds), until));
    Ok(tokio::try_join!(time_calls(address, until), try_join_all(polls))?.0)
}

/// What two pages of the cluster and one each of a framework, an app and an agent ask for, and every how many seconds.
fn pages(agents: usize) -> Vec<(f64, String)> {
    let framework = format!("framework={}", framework_id(7));
    let (app, agent) = (format!("{framework}&app={}", app_name(7)), "agent=agent-7.example.org");
    let table = |selector: &str, by: &str| {
        (2.0, format!("/v1/usage?{selector}&group_by={by}&order_by=cpu&page_size=15"))
    };
    let trends = |selector: &str| {
        let forecast = |resource| (60.0, format!("/v1/forecast?{selector}&resource={resource}"));
        [(15.0, format!("/v1/history?{selector}&since=6h")), forecast("cpu"), forecast("memory")]
    };
    let mut polls = Vec::new();
    for _ in 0..2 {
        polls.extend([(2.0, "/v1/cluster?page_size=1".into()), table("", "framework")]);
        polls.extend([(10.0, "/v1/diagnosis".into()), (60.0, "/v1/advice".into())]);
        polls.push(((agents as f64 * 0.003).max(3.0), "/v1/cluster?page_size=2500".into()));
        polls.extend(trends(""));
    }
    for (selector, by, aside) in
        [(&*framework, "framework", "advice"), (&app, "framework", "advice"), (agent, "agent", "diagnosis")]
    {
        polls.extend([(2.0, format!("/v1/usage?{selector}&group_by={by}")), table(selector, "task")]);
        polls.push((3.0, format!("/v1/runs?{selector}&page_size=15")));
        polls.push((if aside == "advice" { 60.0 } else { 10.0 }, format!("/v1/{aside}?{selector}")));
        polls.extend(trends(selector));
    }
    polls.push(table(&framework, "framework,app"));
    polls
}

/// Like the page, it waits from one answer to the next question, and takes every page of the heat map.
async fn poll(
    client: &reqwest::Client,
    address: SocketAddr,
    path: String,
    every: Duration,
    until: Instant,
) -> Result<()> {
    let (mut wait, mut times) = (every.mul_f64(fastrand::f64()), Vec::new());
    while Instant::now() + wait < until {
        sleep(std::mem::replace(&mut wait, every)).await;
        let (began, mut token) = (Instant::now(), Some(String::new()));
        while let Some(query) = token.take() {
            let reply =
                client.get(format!("http://{address}{path}{query}").replace("?&", "?")).send().await?;
            let (status, body) = (reply.status(), reply.text().await?);
            // A forecast is refused for want of history.
            ensure!(
                status.is_success()
                    || (path.starts_with("/v1/forecast") && body.contains("FAILED_PRECONDITION")),
                "{path} gave {status}: {body}"
            );
            let next = body.split_once(r#""next_page_token":""#).and_then(|(_, rest)| rest.split('"').next());
            token = next
                .filter(|next| !next.is_empty() && path.ends_with("2500"))
                .map(|next| format!("&page_token={next}"));
        }
        times.push(began.elapsed());
    }
    let mean = times.iter().sum::<Duration>().checked_div(times.len() as u32).unwrap_or_default();
    eprintln!("{mean:>8.1?} on average for {} times {path}", times.len());
    Ok(())
}

/// Asks for each of the current figures once a second, and for history every other second.
async fn time_calls(address: SocketAddr, until: Instant) -> Result<(Times, usize)> {
    let (mut client, mut times) =
        (UsageServiceClient::new(process::channel(address).await?), Times::default());
    let mut without_master = 0;
    for kind in [0, 1, 2, 3, 0, 1, 2, 3, 4].into_iter().cycle().take_while(|_| Instant::now() < until) {
        sleep(Duration::from_millis(fastrand::u64(170..270))).await;
        let began = Instant::now();
        let count = match kind {
            0..3 => {
                let group_by = vec![["framework", "app", "agent"][kind].into()];
                client
                    .get_usage(GetUsageRequest { group_by, ..Default::default() })
                    .await?
                    .into_inner()
                    .rows
                    .len()
            }
            3 => {
                let cluster = client.get_cluster(GetClusterRequest::default()).await?.into_inner();
                without_master += usize::from(!cluster.master.is_some_and(|master| master.connected));
                cluster.agents.len()
            }
            _ => {
                let selector = Some(Selector {
                    framework: vec![framework_name(times[kind].len() % FRAMEWORKS)],
                    ..Default::default()
                });
                let request = GetHistoryRequest {
                    selector,
                    since: Some(from_ms(now_ms() - DAY_MS)),
                    ..Default::default()
                };
                client.get_history(request).await?.into_inner().series.len()
            }
        };
        times[kind].push(began.elapsed());
        ensure!(count > 0, "{} is empty", TIMED[kind]);
    }
    Ok((times, without_master))
}
