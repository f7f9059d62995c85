//! History that one aggregator keeps up and another reads.

use super::*;
use crate::model::time::{Steps, Tier};
use crate::query::history::query::{Query, Reader, Refusal};

#[tokio::test]
async fn a_query_that_expiry_elsewhere_overtakes_fails_and_leaves_no_finding() {
    let Some(holder) = TestServer::on_shared_store(|_| {}).await else { return };
    let span = hours_ago(2)..hours_ago(2) + MINUTE_MS;
    let life = Life(command_run("a", "web", "shop.1", "c1", span.start), vec![(1.0, 10); 6]);
    report(&holder, "a", span.clone(), 10 * SECOND_MS, &[life]).await;
    let holder = sealed(holder).await;
    let other = holder.another(|_| {}).await;
    assert_eq!(total_nanos(&points(&other, "run=c1", &span, 10 * SECOND_MS).await), 60_000_000_000);

    let query = Query {
        selection: Default::default(),
        grouping: Default::default(),
        steps: Steps { start_ms: span.start, step_ms: MINUTE_MS },
        step_count: 1,
        parts: vec![(Tier::Samples, span)],
        series: None,
        with_levels: false,
        max_groups: 1,
    };
    let reader = Reader::begin(other.queries(), &query.selection).await.unwrap();
    assert!(reader.run(query.clone()).await.is_ok());
    run_compaction(&holder, holder.config().history.keep_ms(Tier::Samples)).await;
    let outcome = reader.run(query).await;
    assert!(matches!(outcome, Err(Refusal::Overtaken)));
    assert!(!finding_codes(&other).await.contains(&"history-damaged".into()));
}
