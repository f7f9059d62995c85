//! Searches through indexes and sums, held against a plain pass over every run.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use fastrand::Rng;
use sidelight_proto::ingest::v1::{Label, RunEnd, RunRecord, TaskRecord};
use sidelight_proto::v1::{Cause, Selector};

use super::RunOrder;
use super::search::{RunPosition, RunSearch};
use crate::model::{Caller, HOUR_MS, LifetimeUsage, Run, Selection, Tier, TokenScope};
use crate::store::Store;
use crate::store::agents::FencingToken;
use crate::store::run_sums::{RunFigures, Sums};
use crate::store::runs::{self, SELECT_RUNS};
use crate::store::usage_commit::{CoverageSpans, UsageCommit};
use crate::testing::{TestServer, command_run, ended, identity};

const EPOCH_MS: i64 = 20_000 * 24 * HOUR_MS;
const RUNS: usize = 120;

type Stored = (RunPosition, Run, RunFigures);

async fn every_run(store: &Store) -> Vec<Stored> {
    let read = store.read(|db| {
        let sql = format!("SELECT {} FROM runs r WHERE id = ?", RunFigures::COLUMNS);
        let stored = |(id, run): (i64, Run)| {
            let figures = db.query_row(&sql, [id], |row| RunFigures::read(row, 0))?;
            Ok(((run.record.started_at_ms, id), run, figures))
        };
        let newest_first = format!("{SELECT_RUNS} ORDER BY r.started_at DESC, r.id DESC");
        runs::load_all(db, &newest_first, [])?.into_iter().map(stored).collect()
    });
    read.await.unwrap()
}

fn matches(search: &RunSearch, run: &Run) -> bool {
    let started_ms = run.record.started_at_ms;
    let outcome = run.to_api(false).outcome.unwrap_or_default();
    search.selection.matches(run)
        && search.failed.is_none_or(|failed| failed == outcome.failed)
        && (search.causes.is_empty() || search.causes.contains(&outcome.cause()))
        && search.since_ms.zip(run.ended_at_ms()).is_none_or(|(since, ended)| ended.max(started_ms) >= since)
        && search.until_ms.is_none_or(|until| started_ms < until)
        && search.live.is_none_or(|live| live == run.is_live())
}

/// Times gather around the edges of buckets of every width.
fn time(random: &mut Rng) -> i64 {
    let hours = random.choice([0, 1, 24, 25, 48, 32 * 24, 33 * 24, 64 * 24, 70 * 24]).unwrap();
    EPOCH_MS + hours * HOUR_MS + random.choice([-1, 0, 0, 1, 60_000, 1_800_000]).unwrap()
}

fn name(random: &mut Rng, prefix: &str, count: usize) -> String {
    format!("{prefix}{}", random.usize(..count))
}

/// An update of one run, which may add to or contradict what is known. Three runs in a row can be a family.
fn run_update(random: &mut Rng, index: usize) -> (RunRecord, Option<LifetimeUsage>) {
    let mut family = Rng::with_seed(index as u64 / 3);
    let mut usual = |prefix, count| {
        let usual = name(&mut family, prefix, count);
        if random.u8(..12) == 0 { name(random, prefix, count) } else { usual }
    };
    let (agent_id, framework, role) = (usual("s", 4), usual("f", 3), usual("role", 2));
    let started_at_ms = if random.u8(..6) == 0 { time(random) } else { time(&mut family) + index as i64 % 3 };
    let task = |random: &mut Rng| {
        let state = random.choice(["TASK_RUNNING", "TASK_FAILED", "TASK_KILLED"]).unwrap();
        TaskRecord {
            task_id: name(random, "t", 4),
            app: name(random, "app", 3),
            labels: vec![Label::new(name(random, "k", 2), name(random, "v", 2))],
            state: state.into(),
            ended_at_ms: if state == "TASK_RUNNING" { 0 } else { started_at_ms },
            ..Default::default()
        }
    };
    let figure = |random: &mut Rng| (random.u8(..5) > 0).then(|| random.u64(..20) * 700_000_001);
    let length_ms = random.choice([-5, 0, 60_000, 60_001, HOUR_MS, 30 * HOUR_MS, 800 * HOUR_MS]).unwrap();
    let end = (random.u8(..3) > 0).then(|| RunEnd {
        time_is_unknown: false,
        at_ms: started_at_ms + length_ms,
        cpu_nanos: figure(random),
        cpu_exact: random.bool(),
        exit_code: random.choice([None, Some(0), Some(1)]).unwrap(),
    });
    let is_nested = !index.is_multiple_of(3) && random.bool();
    let record = RunRecord {
        parent_container_id: if is_nested {
            format!("c{}", index - random.usize(1..=index % 3))
        } else {
            String::new()
        },
        role,
        principal: format!("principal-of-{framework}"),
        executor_id: name(random, "e", 5),
        tasks: (0..random.usize(..3)).map(|_| task(random)).collect(),
        peak_total_bytes: figure(random),
        oom_killed: random.u8(..10) == 0,
        end,
        ..command_run(&agent_id, &framework, "", &format!("c{index}"), started_at_ms)
    };
    (
        record,
        end.map(|_| LifetimeUsage {
            cpu_nanos: figure(random),
            peak_rss_bytes: figure(random),
            ..LifetimeUsage::default()
        }),
    )
}

async fn search(random: &mut Rng, store: &Store) -> RunSearch {
    let mut selector = Selector::default();
    for _ in 0..random.usize(..3) {
        let (values, prefix, count) = match random.u8(..14) {
            0 | 1 => (&mut selector.framework, "f", 4),
            2 => (&mut selector.framework, "id-of-f", 3),
            3 => (&mut selector.role, "role", 2),
            4..=6 => (&mut selector.app, "app", 3),
            7 => (&mut selector.agent, "s", 4),
            8 | 9 => (&mut selector.agent, "host-s", 4),
            10 => (&mut selector.executor, "e", 5),
            11 => (&mut selector.task, "t", 4),
            12 => (&mut selector.run, "c", RUNS),
            _ => (&mut selector.label, random.choice(["k", "k0=v"]).unwrap(), 2),
        };
        values.push(name(random, prefix, count));
    }
    // No name but a container's is the beginning of another, so prefixes find the same by other ways.
    let prefixes = selector.run.is_empty() && random.u8(..6) == 0;
    let mut selection = Selection::new(Some(selector), &Caller::unlimited(), store).await.unwrap();
    if random.u8(..4) == 0 {
        let mut some = |prefix| (0..random.usize(..2)).map(|_| name(random, prefix, 2)).collect::<Vec<_>>();
        let token_scope = TokenScope {
            framework_ids: some("id-of-f"),
            principals: some("principal-of-f"),
            roles: some("role"),
        };
        let of_principals = store.frameworks_of(token_scope.principals.clone()).await.unwrap();
        selection.visible_frameworks =
            Arc::new(token_scope.framework_ids.iter().cloned().chain(of_principals).collect());
        selection.token_scope = Some(Arc::new(token_scope));
    }
    let [a, b] = [time(random), time(random)];
    RunSearch {
        selection,
        prefixes,
        since_ms: random.bool().then_some(a.min(b)),
        until_ms: random.bool().then_some(a.max(b)),
        live: random.choice([None, None, None, Some(false), Some(true)]).unwrap(),
        failed: random.choice([None, None, None, None, Some(false), Some(true)]).unwrap(),
        causes: Vec::from_iter(
            random.choice([Cause::Killed, Cause::OutOfMemory]).filter(|_| random.u8(..8) == 0),
        ),
        counts_causes: false,
    }
}

async fn check(store: &Store, stored: &[Stored], search: RunSearch, random: &mut Rng) {
    let wanted: Vec<_> = stored.iter().filter(|(_, run, _)| matches(&search, run)).collect();
    let keys: HashSet<_> = wanted.iter().map(|(_, run, _)| run.key()).collect();
    let (mut ended, mut live) = (Sums::default(), BTreeMap::new());
    for (_, run, figures) in &wanted {
        let is_counted = run.parent_key().is_none_or(|parent| !keys.contains(&parent));
        if run.is_live() {
            live.insert(run.key(), is_counted);
        } else {
            ended += figures.sums(is_counted);
        }
    }
    let (limit, most_examined) = (random.usize(20..80), random.choice([usize::MAX, usize::MAX, 30]).unwrap());
    let (mut positions, mut after) = (Vec::new(), None);
    loop {
        let listing =
            store.list_runs(search.clone(), RunOrder::Start, after, limit, most_examined).await.unwrap();
        let found = listing.matches;
        if found.is_partial {
            assert!(most_examined < RUNS && found.ended.runs <= ended.runs, "{search:?}");
        } else {
            assert_eq!((found.ended, found.live.len()), (ended, live.len()), "{search:?}");
            assert!(found.live.iter().all(|found| live[&found.key] == found.is_counted), "{search:?}");
        }
        positions.extend(listing.runs.iter().map(|(position, _)| *position));
        after = listing.runs.get(limit - 1).map(|(position, _)| *position).or(listing.stopped_at);
        if after.is_none() {
            return assert!(positions.iter().eq(wanted.iter().map(|(position, ..)| position)), "{search:?}");
        }
    }
}

async fn fence(store: &Store, agent_id: &str, host: &str, previous_ids: Vec<String>) -> FencingToken {
    let identity = sidelight_proto::ingest::v1::Identity { agent_id: agent_id.into(), ..identity(host) };
    let opening = crate::store::agents::UsageOpening { identity, previous_ids, assumed_hostname: None };
    store.start_usage(vec![opening.into()]).await.unwrap()[0].fence
}

async fn commit(
    store: &Store,
    fence: FencingToken,
    runs: Vec<(RunRecord, Option<crate::model::lifetime_usage::LifetimeUsage>)>,
) {
    let commit = UsageCommit {
        details: Vec::new(),
        fence,
        runs,
        sequence: 0,
        state_id: String::new(),
        progress: Default::default(),
        status: None,
        interval_log: None,
        reports: CoverageSpans {
            reported: vec![],
            stale_after_ms: 0,
            measured: vec![],
            unmeasured: vec![],
            stored: None,
        },
        sums: Default::default(),
        lifetimes: None,
        change: None,
    };
    store.commit_usage(vec![commit.into()]).await.unwrap().remove(0).unwrap();
}

async fn expire(store: &Store, floor_ms: i64) {
    while store.delete_rows_before(Tier::Hours, floor_ms, floor_ms).await.unwrap() {}
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn pages_and_totals_agree_with_a_plain_scan_through_amendments_and_expiry() {
    for seed in 0..2 {
        let (server, random) = (TestServer::start().await, &mut Rng::with_seed(seed));
        let store = server.store();
        let mut leases = Vec::new();
        for id in ["s0", "s1", "s2"] {
            leases.push(fence(store, id, id, vec![]).await);
        }
        for round in 0..6 {
            for (host, fence) in leases.iter().enumerate() {
                // Most agent ids keep to one host. `s3` is on all of them.
                let indexes: Vec<_> = (0..RUNS * 2 / 3).map(|_| random.usize(..RUNS)).collect();
                let mut runs: Vec<_> = indexes.into_iter().map(|index| run_update(random, index)).collect();
                runs.retain(|(run, _)| run.agent_id == format!("s{host}") || run.agent_id == "s3");
                commit(store, *fence, runs).await;
            }
            store
                .amend_runs((0..RUNS).step_by(7).map(|index| run_update(random, index).0).collect())
                .await
                .unwrap();
            match round {
                2 => leases[0] = fence(store, "new", "s0", vec!["s0".into()]).await,
                3 | 4 => expire(store, time(random) / HOUR_MS * HOUR_MS).await,
                _ => {}
            }
            let stored = every_run(store).await;
            for _ in 0..60 {
                check(store, &stored, search(random, store).await, random).await;
            }
        }
        expire(store, EPOCH_MS * 2).await;
        let left = store.read(|db| db.exists("SELECT 1 FROM run_sums", [])).await;
        assert!(!left.unwrap(), "sums outlast their runs");
    }
}

#[tokio::test]
async fn the_usual_totals_visit_no_ended_run_and_others_say_when_they_stop() {
    let server = TestServer::start().await;
    let store = server.store();
    let pod = |index: i64| {
        let start_ms = EPOCH_MS + index * HOUR_MS;
        let run =
            |task, id| ended(command_run("s0", "web", task, id, start_ms), start_ms + 5, "TASK_FINISHED");
        let (outer, inner) = (format!("p{index}"), format!("c{index}"));
        let nested = RunRecord { parent_container_id: outer.clone(), ..run("shop.1", &inner) };
        [(nested, None), (RunRecord { tasks: vec![], ..run("pod", &outer) }, None)]
    };
    commit(store, fence(store, "s0", "s0", vec![]).await, (0..10).flat_map(pod).collect()).await;

    let (anyone, limited) = (Caller::unlimited(), Caller::limited_to("id-of-web"));
    let one = |value: &str| vec![value.to_owned()];
    for (selector, caller, runs, is_partial) in [
        (Selector::default(), &anyone, 20, false),
        (Selector::default(), &limited, 20, false),
        (Selector { framework: one("web"), ..Default::default() }, &anyone, 20, false),
        (Selector { role: one("role-of-web"), ..Default::default() }, &anyone, 20, false),
        (Selector { agent: one("host-s0"), ..Default::default() }, &anyone, 20, false),
        (Selector { app: one("shop"), ..Default::default() }, &limited, 10, false),
        (Selector { executor: one("pod"), ..Default::default() }, &anyone, 1, true),
    ] {
        let selection = Selection::new(Some(selector), caller, store).await.unwrap();
        let search = RunSearch { selection, ..Default::default() };
        let found = store.list_runs(search.clone(), RunOrder::Start, None, 1, 1).await.unwrap().matches;
        assert_eq!((found.ended.runs, found.is_partial), (runs, is_partial), "{search:?}");
    }
}
