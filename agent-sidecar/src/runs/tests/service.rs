//! The tracker's own thread, with the test in place of the agent and the usage stream.

use std::sync::Arc;

use parking_lot::Mutex;
use sidelight_proto::ingest::v1::UsageWelcome;
use sidelight_test_support::{soon, until};
use tokio::sync::{mpsc, watch};

use super::*;
use crate::delivery::Spool;

fn has_end(spool: &Arc<Mutex<Spool>>) -> bool {
    spool.lock().after(0).iter().flat_map(|batch| &batch.runs).any(|run| run.end.is_some())
}

#[tokio::test]
async fn an_orphan_ends_once_the_other_sidecar_has_gone_and_output_reconnects_when_that_is_committed() {
    let agent = Harness::new(CGROUPS);
    let other_sidecar = fs::File::open(agent.path("work")).unwrap();
    other_sidecar.try_lock().unwrap();

    let ((inbox, events), (host, mut served)) = (inbox(), watch::channel(None));
    let (appended, mut batches) = watch::channel(0);
    let channels = ServiceChannels {
        polls: mpsc::channel(1).0,
        appended,
        snapshot: Default::default(),
        host,
        notices: mpsc::channel(1).0,
        output_findings: watch::channel(Vec::new()).1,
    };
    let config = Config { interval: Duration::from_millis(10), ..Config::new("", "", agent.path("state")) };
    let service = Service::open(config, Watches::new(FileEvents::start(), inbox.clone()), channels).unwrap();
    let spool = service.spool.clone();
    let welcome = UsageWelcome { live_container_ids: vec!["nested".into()], ..UsageWelcome::default() };
    inbox.send(Event::Welcome { welcome, may_lack_runs: true });
    inbox.send(Event::Poll(Box::new(agent.make_poll(State::parse(&document(state(&[]))), None))));
    let thread = std::thread::spawn(move || drop(service.run(&events)));
    let mut wait_for_rounds = async || {
        let last = *batches.borrow();
        soon(batches.wait_for(|newest| *newest > last + 5)).await.unwrap();
    };

    let first = soon(served.wait_for(Option::is_some)).await.unwrap().clone();
    wait_for_rounds().await;
    assert!(!has_end(&spool));

    other_sidecar.unlock().unwrap();
    until(async || has_end(&spool), |has_end| *has_end).await;
    wait_for_rounds().await;
    assert_eq!(*served.borrow(), first);

    let last = spool.lock().last_sequence();
    spool.lock().acknowledge(last);
    soon(served.wait_for(|now| *now != first)).await.unwrap();
    inbox.send(Event::Stop);
    thread.join().unwrap();
}
