//! History that one aggregator keeps up and another reads.

use std::sync::Arc;
use std::task::{Context, Wake};

use tokio::sync::Notify;

use super::*;
use crate::model::{Steps, Tier};
use crate::query::history::aggregation::execution::Reader;
use crate::query::history::aggregation::request::{Query, QueryError, Source};

fn one_minute(tier: Tier, span: Span) -> Query {
    Query {
        selection: Default::default(),
        grouping: Default::default(),
        steps: Steps { start_ms: span.start, step_ms: MINUTE_MS },
        step_count: 1,
        parts: vec![(tier, span)],
        source: Source::Runs,
        with_levels: false,
        max_groups: 1,
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_query_that_expiry_elsewhere_overtakes_fails_and_leaves_no_finding() {
    let holder = TestServer::on_shared_store(|_| {}).await;
    let span = hours_ago(2)..hours_ago(2) + MINUTE_MS;
    let life = Life(command_run("a", "web", "shop.1", "c1", span.start), vec![(1.0, 10); 6]);
    report(&holder, "a", span.clone(), 10 * SECOND_MS, &[life]).await;
    let holder = sealed(holder).await;
    let other = holder.another(|_| {}).await;
    assert_eq!(total_nanos(&points(&other, "run=c1", &span, 10 * SECOND_MS).await), 60_000_000_000);

    let query = one_minute(Tier::Samples, span);
    let reader = Reader::begin(other.queries(), &query.selection).await.unwrap();
    assert!(reader.run(query.clone()).await.is_ok());
    run_compaction(&holder, holder.config().history.keep_ms(Tier::Samples)).await;
    let outcome = reader.run(query).await;
    assert!(matches!(outcome, Err(QueryError::ExpiredMeanwhile)));
    assert!(!finding_codes(&other).await.contains(&"history-damaged".into()));
}

struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

#[tokio::test]
async fn a_query_is_planned_again_if_its_block_is_rolled_up_and_deleted_under_it() {
    let server = TestServer::start().await;
    let span = hours_ago(2)..hours_ago(2) + MINUTE_MS;
    let life = Life(command_run("a", "web", "shop.1", "c1", span.start), vec![(1.0, 10); 6]);
    report(&server, "a", span.clone(), 10 * SECOND_MS, &[life]).await;
    let server = sealed(server).await;
    let (store, query) = (server.store(), one_minute(Tier::Minutes, span));
    let reader = Reader::begin(server.queries(), &query.selection).await.unwrap();

    // The query is woken once it has been planned, and reads no block until it is polled again.
    let (mut running, planned) = (Box::pin(reader.run(query)), Arc::new(Wakeup(Notify::new())));
    assert!(running.as_mut().poll(&mut Context::from_waker(&planned.clone().into())).is_pending());
    planned.0.notified().await;
    run_compaction(&server, HOUR_MS).await;
    let block = store.snapshot(|db| db.blocks(Tier::Samples, &(0..i64::MAX))).await.unwrap().remove(0);
    store.raise_floor(Tier::Samples, 0, vec![block.name.clone()]).await.unwrap();
    store.blocks().delete(&block.name).await.unwrap();

    let answer = running.await.unwrap();
    assert_eq!(answer.warnings, [""; 0]);
    assert_eq!(answer.groups[0].1.cells[0].sums.amounts.cpu_nanos, 60_000_000_000);
}
