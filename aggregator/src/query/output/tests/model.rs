//! Plays random writes, gaps, seals, expiries, crashes and reconnections against a model.

use std::collections::BTreeSet;

use fastrand::Rng;
use sidelight_proto::v1::SubscribeOutputRequest;
use sidelight_proto::v1::subscribe_output_response::Event;

use super::script::*;
use super::subscribing::{Subscriber, everything};
use crate::jobs::output;

const TASKS: usize = 3;
const STEPS: usize = 80;

/// One stream. A position holds a byte, or nothing in a gap.
#[derive(Clone, Default)]
struct Written {
    positions: Vec<Option<u8>>,
    sealed_until: Vec<usize>,
    expired_until: usize,
}

/// What one subscriber has had of each stream.
struct Follower {
    request: SubscribeOutputRequest,
    open: Option<Subscriber>,
    offsets: [usize; TASKS],
    ended: BTreeSet<usize>,
}

impl Written {
    /// Where the line that begins here ends: after its newline, or else at a gap or the end.
    fn line_end(&self, start: usize) -> usize {
        let stop = self.positions[start..].iter().position(|byte| matches!(byte, None | Some(b'\n')));
        stop.map_or(self.positions.len(), |stop| {
            start + stop + usize::from(self.positions[start + stop].is_some())
        })
    }

    /// The first position from `offset` on that a subscriber must be told of, unless it expires.
    fn next_due(&self, mut offset: usize, filtered: bool) -> usize {
        while filtered && self.positions.get(offset).is_some_and(Option::is_some) {
            let end = self.line_end(offset);
            if self.positions[offset..end].contains(&Some(b'a')) {
                break;
            }
            offset = end;
        }
        offset
    }
}

impl Follower {
    async fn take_one(&mut self, server: &TestServer, model: &[Written]) {
        if self.open.is_none() {
            self.open = Some(Subscriber::begin(server, self.request.clone()).await.unwrap());
        }
        let subscriber = self.open.as_mut().unwrap();
        let (task, event) = subscriber.next().await;
        self.request = subscriber.request.clone();
        let (task, filtered) = (task.parse::<usize>().unwrap(), !self.request.filter.is_empty());
        let (written, had) = (&model[task], self.offsets[task]);
        let due = written.next_due(had, filtered);
        assert!(!self.ended.contains(&task), "{event:?} came after the end");
        self.offsets[task] = match event {
            Event::Data(data) => {
                let end = due + data.data.len();
                assert_eq!(data.offset as usize, due, "{data:?}");
                assert!(
                    data.data.iter().map(|byte| Some(*byte)).eq(written.positions[due..end].iter().copied())
                );
                assert!(!self.request.lines || end == written.line_end(due), "{data:?} is not a whole line");
                end
            }
            Event::Gap(gap) => {
                let (offset, end) = (gap.offset as usize, (gap.offset + gap.length.unwrap_or(1)) as usize);
                if gap.reason() == GapReason::Expired {
                    assert!(had <= end && end <= written.expired_until, "{gap:?} after {had}");
                    assert!(gap.length.is_none() || (had..=due).contains(&offset), "{gap:?} after {had}");
                } else {
                    assert!(
                        offset == due && written.positions[offset..end].iter().all(Option::is_none),
                        "{gap:?}"
                    );
                }
                end
            }
            Event::End(end) => {
                assert_eq!((end.offset as usize, due), (written.positions.len(), written.positions.len()));
                self.ended.insert(task);
                due
            }
        };
    }

    /// Whether another event is certain to come: there is a whole line that it has not had.
    fn is_behind(&self, model: &[Written]) -> bool {
        model.iter().zip(self.offsets).any(|(written, had)| {
            let due = written.next_due(had, !self.request.filter.is_empty());
            written.positions[due..].iter().any(|byte| matches!(byte, None | Some(b'\n')))
        })
    }
}

async fn open_all(server: &TestServer) -> (Sidecar, Vec<File>) {
    let (mut sidecar, mut files) = (Sidecar::connect(server, "a").await, Vec::new());
    for task in (0..TASKS).map(|task| task.to_string()) {
        files.push(sidecar.start(&finished(&task, &task), "").await);
    }
    (sidecar, files)
}

fn random_chunk(rng: &mut Rng, file: &mut File, written: &mut Written) -> Chunk {
    if rng.u8(..12) == 0 {
        let length = rng.bool().then(|| rng.u64(1..9));
        written.positions.extend((0..length.unwrap_or(1)).map(|_| None));
        return file.gap(GapReason::Rotated, length);
    }
    let bytes: Vec<u8> = (0..rng.usize(1..12)).map(|_| *rng.choice(b"abc\xff\0\n").unwrap()).collect();
    written.positions.extend(bytes.iter().copied().map(Some));
    if rng.bool() { file.compressed(&bytes) } else { file.data(bytes) }
}

async fn check_read(server: &TestServer, task: usize, written: &Written, offset: usize) {
    let request = ReadOutputRequest { from: Some(From::Offset(offset as u64)), ..of_task(&task.to_string()) };
    let call = read(server, request).await;
    let kept = &written.positions[offset.max(written.expired_until)..];
    assert_eq!(call.bytes, kept.iter().flatten().copied().collect::<Vec<_>>());
    assert_eq!(call.end.offset as usize, written.positions.len());
    let expired =
        call.gaps.iter().filter(|gap| gap.reason() == GapReason::Expired).flat_map(|gap| gap.length);
    assert_eq!(expired.sum::<u64>() as usize, written.expired_until.saturating_sub(offset));
}

async fn play(seed: u64) {
    let (mut rng, mut model) = (Rng::with_seed(seed), vec![Written::default(); TASKS]);
    let mut server = TestServer::start().await;
    let mut followers = Vec::new();
    for (lines, filter) in [(false, ""), (true, ""), (true, "a")] {
        let request = SubscribeOutputRequest { lines, filter: filter.into(), ..everything() };
        let open = Subscriber::begin(&server, request).await.unwrap();
        let request = open.request.clone();
        followers.push(Follower { request, open: Some(open), offsets: [0; TASKS], ended: BTreeSet::new() });
    }
    let (mut sidecar, mut files) = open_all(&server).await;
    for _ in 0..STEPS {
        let (task, follower) = (rng.usize(..TASKS), rng.usize(..followers.len()));
        match rng.u8(..40) {
            0..12 => {
                let tasks: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.usize(..TASKS)).collect();
                let chunks =
                    tasks.into_iter().map(|task| random_chunk(&mut rng, &mut files[task], &mut model[task]));
                sidecar.output.commit(chunks.collect()).await.unwrap();
            }
            12..26 => {
                for _ in 0..rng.usize(1..12) {
                    if followers[follower].is_behind(&model) {
                        followers[follower].take_one(&server, &model).await;
                    }
                }
            }
            26..31 => followers[follower].open = None,
            31..34 => {
                if output::seal(server.compactor(), u64::MAX).await.unwrap() {
                    model.iter_mut().for_each(|written| written.sealed_until.push(written.positions.len()));
                }
            }
            // With even seeds nothing expires, so nothing at all may be missing.
            34..36 if seed % 2 == 1 => {
                if output::expire_oldest(server.compactor()).await.unwrap() {
                    model
                        .iter_mut()
                        .for_each(|written| written.expired_until = written.sealed_until.remove(0));
                }
            }
            36 => {
                followers.iter_mut().for_each(|follower| follower.open = None);
                drop(sidecar);
                server = server.crash().await;
                (sidecar, files) = open_all(&server).await;
                assert!(
                    files
                        .iter()
                        .zip(&model)
                        .all(|(file, written)| file.offset as usize == written.positions.len())
                );
            }
            _ => check_read(&server, task, &model[task], rng.usize(..=model[task].positions.len())).await,
        }
    }
    sidecar.output.commit(files.iter().map(File::end).collect()).await.unwrap();
    for follower in &mut followers {
        while follower.ended.len() < TASKS {
            follower.take_one(&server, &model).await;
        }
    }
}

#[tokio::test]
async fn readers_and_subscribers_get_what_was_written_once_and_in_order_or_a_gap() {
    for seed in sidelight_test_support::seeds(3) {
        println!("seed {seed}");
        play(seed).await;
    }
}
