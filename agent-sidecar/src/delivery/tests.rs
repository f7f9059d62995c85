use std::fs;
use std::path::Path;

use sidelight_proto::ingest::run_key;
use sidelight_proto::ingest::v1::{RunEnd, RunRecord, Sample, UsageBatch};

use super::{Losses, Spool};

const LIMIT: u64 = 64 << 10;

fn open(dir: &Path) -> Spool {
    Spool::open(dir, LIMIT, Losses::default()).unwrap()
}

/// A batch with one sample of each of `runs`, whose counters equal the sequence number.
fn batch(sequence: u64, runs: &[&str]) -> UsageBatch {
    let sample = |id: &&str| Sample { run_key: run_key(id), cpu_nanos: Some(sequence), ..Sample::default() };
    UsageBatch { sequence, samples: runs.iter().map(sample).collect(), ..UsageBatch::default() }
}

fn record(id: &str, has_ended: bool) -> RunRecord {
    RunRecord {
        container_id: id.into(),
        executor_name: "x".repeat(200),
        end: has_ended.then(RunEnd::default),
        ..RunRecord::default()
    }
}

fn all_after(spool: &Spool, mut sequence: u64) -> Vec<UsageBatch> {
    let mut all = Vec::new();
    loop {
        let batches = spool.after(sequence);
        let Some(last) = batches.last() else { return all };
        sequence = last.sequence;
        all.extend(batches);
    }
}

fn sequences(spool: &Spool, after: u64) -> Vec<u64> {
    all_after(spool, after).iter().map(|batch| batch.sequence).collect()
}

fn bytes_on_disk(dir: &Path) -> u64 {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn what_is_unacknowledged_survives_a_kill_and_the_rest_is_deleted() {
    let dir = tempfile::tempdir().unwrap();
    let mut spool = open(dir.path());
    (1..=1000).for_each(|sequence| spool.append(batch(sequence, &["a"])));
    spool.acknowledge(900);
    assert!(spool.first_sequence().unwrap() > 700);
    drop(spool);

    let mut spool = open(dir.path());
    spool.append(batch(5000, &["a"]));
    assert_eq!(sequences(&spool, 900), (901..=1000).chain([5000]).collect::<Vec<_>>());
    spool.acknowledge(5000);
    spool.close();
    assert_eq!(bytes_on_disk(dir.path()), 0);
}

#[test]
fn a_damaged_or_torn_batch_costs_only_itself() {
    let dir = tempfile::tempdir().unwrap();
    let mut spool = open(dir.path());
    (1..=4).for_each(|sequence| spool.append(batch(sequence, &["a"])));
    let mut bytes = fs::read(dir.path().join("1")).unwrap();
    let in_second = bytes.len() / 2 - 1;
    bytes[in_second] ^= 1;
    fs::write(dir.path().join("1"), &bytes[..bytes.len() - 1]).unwrap();
    for spool in [spool, open(dir.path())] {
        assert_eq!([sequences(&spool, 0), sequences(&spool, 0)].map(|read| read[..2].to_vec()), [[1, 3]; 2]);
        assert_eq!(spool.damaged_batches(), 2);
    }
    assert_eq!(sequences(&open(dir.path()), 0), [1, 3]);
}

#[test]
fn a_full_spool_thins_samples_and_keeps_every_run_with_its_total() {
    let dir = tempfile::tempdir().unwrap();
    let mut spool = open(dir.path());
    for sequence in 1..=6000 {
        let short = format!("short-{sequence}");
        let mut next = batch(sequence, &["a", "b", "c"]);
        if sequence % 100 == 0 {
            next =
                UsageBatch { runs: vec![record(&short, true)], ..batch(sequence, &["a", "b", "c", &short]) };
        }
        spool.append(next);
    }
    let kept = all_after(&spool, 0);
    let samples: Vec<_> = kept.iter().flat_map(|batch| &batch.samples).collect();
    let of_a: Vec<_> = samples
        .iter()
        .filter(|sample| sample.run_key == run_key("a"))
        .map(|sample| sample.cpu_nanos.unwrap())
        .collect();
    assert!(bytes_on_disk(dir.path()) <= LIMIT && of_a.is_sorted());
    assert_eq!((of_a[0], of_a[of_a.len() - 1]), (1, 6000));
    assert_eq!(kept.iter().flat_map(|batch| &batch.runs).count(), 60);
    assert_eq!(spool.losses, Losses { thinned_samples: 18_060 - samples.len() as u64, dropped_runs: 0 });
}

#[test]
fn as_a_last_resort_the_oldest_ended_runs_are_dropped_whole_and_counted() {
    let dir = tempfile::tempdir().unwrap();
    let mut spool = open(dir.path());
    spool.append(UsageBatch { runs: vec![record("service", false)], ..batch(1, &["service"]) });
    for number in 1..=400 {
        let id = format!("run-{number}");
        spool.append(UsageBatch { runs: vec![record(&id, false)], ..batch(2 * number, &[&id]) });
        spool.append(UsageBatch { runs: vec![record(&id, true)], ..batch(2 * number + 1, &[&id]) });
    }
    let records: Vec<_> = all_after(&spool, 0).into_iter().flat_map(|batch| batch.runs).collect();
    let dropped = spool.losses.dropped_runs;
    assert!(bytes_on_disk(dir.path()) <= LIMIT && dropped > 0);
    assert_eq!((&records[0].container_id[..], records.len() as u64), ("service", 1 + 2 * (400 - dropped)));
    assert_eq!(records[1].container_id, format!("run-{}", dropped + 1));
}

#[test]
fn while_the_disk_cannot_be_written_batches_wait_in_memory() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("spool");
    let mut spool = open(&path);
    fs::remove_dir(&path).unwrap();
    (1..=3).for_each(|sequence| spool.append(batch(sequence, &["a"])));
    assert!(spool.write_error.is_some());
    assert_eq!(sequences(&spool, 0), [1, 2, 3]);
    fs::create_dir(&path).unwrap();
    spool.acknowledge(3);
    spool.append(batch(4, &["a"]));
    assert_eq!((sequences(&open(&path), 0), spool.write_error), (vec![4], None));
}

#[test]
fn a_file_that_has_gone_or_is_empty_counts_as_damage() {
    let dir = tempfile::tempdir().unwrap();
    for sequence in 2..=5 {
        open(dir.path()).append(UsageBatch { sequence, ..UsageBatch::default() });
    }
    let damaged = || {
        let mut spool = open(dir.path());
        // The first was delivered and deleted.
        spool.count_missing(1..=5);
        spool.damaged_batches()
    };
    assert_eq!(damaged(), 0);
    fs::write(dir.path().join("3"), "").unwrap();
    fs::remove_file(dir.path().join("5")).unwrap();
    assert_eq!(damaged(), 2);
}
