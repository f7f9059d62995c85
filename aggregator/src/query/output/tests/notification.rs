//! What the feed hands to watchers, and what it leaves them to read from the store.

use sidelight_proto::ingest::v1::Label;

use super::script::*;
use crate::state::Watcher;
use crate::state::output::notification::{Lookahead, Notification};

/// The watcher's notification, once the feed has passed on all that is committed.
async fn notification(server: &TestServer, watcher: &Watcher) -> Option<Notification> {
    let last_sequence = server.store().output_state().await.unwrap().last_sequence;
    let idle = server.compactor().output.feed.watch_run(0);
    while idle.take().head < last_sequence {
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
    watcher.take().output
}

fn texts(notification: Option<Notification>) -> Option<Vec<String>> {
    let chunks = notification.expect("there is no notification").chunks?;
    Some(
        chunks.iter().map(|chunk| String::from_utf8(chunk.entry.unpack().unwrap().into()).unwrap()).collect(),
    )
}

#[tokio::test]
async fn small_chunks_come_once_with_the_news_unless_their_own_run_did_more() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let (mut one, mut other) =
        (sidecar.start(&running("t", "c1"), "").await, sidecar.start(&running("u", "c2"), "").await);
    // The id is both the task's and the executor's.
    let [of_one, of_other] =
        ["t", "u"].map(|task| server.compactor().output.feed.watch(&task_selector(task)));
    sidecar.output.commit(vec![one.data("a"), other.data("b"), one.compressed(b"c")]).await.unwrap();
    sidecar.output.commit(vec![one.data("d"), other.data("e"), other.end()]).await.unwrap();
    assert_eq!(texts(notification(&server, &of_one).await), Some(strings(&["a", "c", "d"])));
    assert_eq!(texts(notification(&server, &of_other).await), None);

    sidecar.output.commit(vec![one.data("small"), one.data("large".repeat(2000))]).await.unwrap();
    assert_eq!(texts(notification(&server, &of_one).await), None);
}

#[tokio::test]
async fn a_watcher_that_falls_behind_is_left_only_the_range() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&running("t", "c"), "").await;
    let watcher = server.compactor().output.feed.watch(&task_selector("t"));
    for _ in 0..20 {
        sidecar.output.write(&mut file, "x".repeat(4000)).await;
    }
    let notification = notification(&server, &watcher).await.unwrap();
    assert_eq!((notification.last - notification.first + 1, notification.chunks.is_none()), (20, true));
}

#[tokio::test]
async fn a_role_or_a_label_is_told_only_of_its_own_runs() {
    let server = TestServer::start().await;
    let watchers = [
        Selector { role: strings(&["role-of-web"]), ..Default::default() },
        Selector { label: strings(&["team=x=y"]), ..Default::default() },
        Selector { label: strings(&["tier"]), ..Default::default() },
    ];
    let watchers = watchers.map(|selector| server.compactor().output.feed.watch(&selector));
    let (mut theirs, mut other) = (command_run("a", "web", "t", "c1", now_ms()), running("u", "c2"));
    theirs.tasks[0].labels.extend([Label::new("team", "x=y"), Label::new("tier", "")]);
    other.tasks[0].labels.push(Label::new("team", "z"));
    let mut sidecar = Sidecar::connect(&server, "a").await;
    sidecar.start(&other, "not theirs").await;
    sidecar.start(&theirs, "theirs").await;
    for watcher in &watchers {
        assert_eq!(texts(notification(&server, watcher).await), Some(strings(&["theirs"])));
    }
}

#[tokio::test]
async fn a_reader_uses_the_news_only_from_its_own_offset_and_with_nothing_unread_before() {
    let server = TestServer::start().await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&running("t", "c"), "12").await;
    let mut stderr = sidecar.output.open(&running("t", "c"), "stderr").await;
    let watcher = server.compactor().output.feed.watch(&task_selector("t"));
    notification(&server, &watcher).await;
    sidecar.output.commit(vec![file.data("34"), stderr.data("another file"), file.data("56")]).await.unwrap();
    let (lines, other) = (notification(&server, &watcher).await.unwrap(), Notification::between(1, 1));
    let offsets = |heard: &[&Notification], offset| {
        let mut lookahead = Lookahead::default();
        lookahead.take(0);
        heard.iter().for_each(|notification| lookahead.receive(notification, file.id as i64));
        lookahead.take(offset).map(|entries| entries.iter().map(|entry| entry.offset).collect::<Vec<_>>())
    };
    assert_eq!(
        [2, 5, 1, 6].map(|offset| offsets(&[&lines], offset)),
        [Some(vec![2, 4]), Some(vec![4]), None, None]
    );
    assert_eq!([offsets(&[&other, &lines], 2), offsets(&[&lines, &other], 2)], [None, None]);
}
