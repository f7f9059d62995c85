use std::sync::Arc;

use parking_lot::Mutex;

use super::*;
use crate::query::output::tests::script::{self, Sidecar};
use crate::store::shared::moving::{MoveProgress, move_store};
use crate::testing::{TestServer, command_run, sample};

const STEP: &str = "copying the table frameworks";

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_move_that_is_cut_short_goes_on_and_keeps_every_position() {
    let config = fresh();
    let server = TestServer::embedded(|_| {}).await;
    let (dir, store) = (server.dir.path().to_owned(), server.store().clone());
    let now = sidelight_proto::time::now_ms();
    let run = command_run("b", "we\0b", "t", "c1", now);
    server.sidecar("b").await.send(now, vec![run], vec![sample("c1", now, 1.0, 1)]).await;
    let mut sidecar = Sidecar::connect(&server, "a").await;
    let mut file = sidecar.start(&script::finished("printer", "c2"), "sealed\n").await;
    script::seal(&server).await;
    sidecar.output.commit(vec![file.data("recent\n"), file.end()]).await.unwrap();
    let many = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)
        INSERT INTO frameworks SELECT i, 'many', '' FROM n";
    store.run_sql(many).await;
    store.run_sql("UPDATE sqlite_sequence SET seq = 70 WHERE name = 'agents'").await;
    let last_sequence = store.output_state().await.unwrap().last_sequence;
    assert!(move_store(&dir, &config, |_| {}).await.unwrap_err().to_string().contains("stop it"));
    store.close().await;

    let cut_short =
        |progress: MoveProgress| assert!(progress.step != STEP || progress.done < 4000, "cut short");
    move_store(&dir, &config, cut_short).await.unwrap_err();
    assert!(refusal(&config).await.contains("not finished"));
    // The source changes meanwhile, in a table that has been copied.
    let reopened = Store::open(dir.clone()).await.unwrap();
    reopened.run_sql("UPDATE agents SET hostname = 'renamed' WHERE agent_id = 'b'").await;
    reopened.close().await;

    let copied = Arc::new(Mutex::new(Vec::new()));
    let noted = copied.clone();
    let note =
        move |progress: MoveProgress| noted.lock().extend((progress.step == STEP).then_some(progress.done));
    let moved = move_store(&dir, &config, note).await.unwrap();
    assert_eq!((copied.lock()[0], moved.blocks, moved.missing_blocks.len()), (4000, 1, 0));
    assert!(move_store(&dir, &config, |_| {}).await.unwrap_err().to_string().contains("a store already"));
    assert_ne!(Store::open(dir).await.unwrap().id(), store.id());

    let server = TestServer::embedded(|it| it.shared_store = Some(config)).await;
    let shared = server.store();
    assert_eq!(
        (shared.id(), shared.output_state().await.unwrap().last_sequence),
        (store.id(), last_sequence)
    );
    assert_eq!(shared.count_rows("frameworks WHERE name = 'many'").await, 5000);
    assert_eq!(shared.hostname_of("b".into()).await.unwrap().unwrap(), "renamed");
    assert_eq!(script::read(&server, script::of_task("printer")).await.text(), "sealed\nrecent\n");
    assert_eq!(server.sidecar("b").await.welcome.committed, 1);
    Sidecar::connect(&server, "new").await;
    assert_eq!(shared.count_rows("agents WHERE agent_id = 'new' AND id > 70").await, 1);
}
