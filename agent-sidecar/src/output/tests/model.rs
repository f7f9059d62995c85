//! Plays random writes, rotations, truncations and restarts against a record of what was written.
//!
//! `SIDELIGHT_MODEL_SEEDS=5000` plays more cases than usual. A failing case is shrunk.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use proptest::prelude::{Just, Strategy, any, prop_oneof};
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner};
use proptest::{collection, sample};

use super::logger::{Logger, Options};
use super::rig::{RUN, Rig};
use super::store::Piece;
use crate::file_events::FileEvents;
use crate::output::stream::SLICE_BYTES;

const MAX_ACTIONS: usize = 60;

/// More rotated files than a game can make.
const KEEP_ALL: usize = MAX_ACTIONS + 1;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Content {
    Random,
    /// Every file begins with the same bytes.
    SameHeader,
    /// `y\n` for ever. Only the length of what arrives can be checked, so nothing may be lost.
    Yes,
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    content: Content,
    options: Options,
    has_file_events: bool,
    max_open_files: usize,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Write,
    Rotate,
    CatchUp,
    Work,
    Interrupt,
    LongOutage,
    DestroyLiveFile,
}

fn setups() -> impl Strategy<Value = Setup> {
    let content = sample::select(&[Content::Random, Content::Random, Content::SameHeader, Content::Yes][..]);
    let (rotate, open_files) =
        (sample::select(&[0, 1, 2, 3, KEEP_ALL][..]), prop_oneof![4 => Just(100), 1 => Just(0)]);
    (content, rotate, open_files, any::<[bool; 3]>()).prop_map(|(content, rotate, max_open_files, flags)| {
        let [copytruncate, compress, has_file_events] = flags;
        let rotate = if content == Content::Yes { KEEP_ALL } else { rotate };
        // An emptied file that leaves no copy and begins the same again shows no sign of it.
        let copytruncate = copytruncate && (rotate > 0 || content == Content::Random);
        Setup {
            content,
            options: Options { rotate, copytruncate, compress },
            has_file_events,
            max_open_files,
        }
    })
}

/// Each action has its own seed for its details, so that it does the same when others are shrunk away.
fn actions() -> impl Strategy<Value = Vec<(Action, u64)>> {
    let action = prop_oneof![
            6 => Just(Action::Write),
            4 => Just(Action::Rotate),
            2 => Just(Action::CatchUp),
            4 => Just(Action::Work),
            2 => Just(Action::Interrupt),
            1 => Just(Action::LongOutage),
            1 => Just(Action::DestroyLiveFile),
    ];
    collection::vec((action, any::<u64>().no_shrink()), 0..=MAX_ACTIONS)
}

struct Model {
    rng: Rng,
    rig: Rig,
    logger: Logger,
    options: Options,
    content: Content,
    written: Vec<u8>,
    /// What each file on disk holds, oldest first, headers aside.
    on_disk: VecDeque<Range<usize>>,
    /// What was on disk at a time when the sidecar could catch up.
    required: Vec<Range<usize>>,
    something_was_destroyed: bool,
    history: Vec<&'static str>,
}

impl Model {
    fn new(Setup { content, options, has_file_events, max_open_files }: Setup, events: &FileEvents) -> Self {
        let rng = Rng::with_seed(0);
        let mut rig =
            Rig::with_events(if has_file_events { events.clone() } else { FileEvents::switched_off() });
        rig.config.max_open_files = max_open_files;
        let logger = Logger::new(rig.launch(RUN).join("stdout"), options);
        let (written, on_disk, required, history) = Default::default();
        let something_was_destroyed = false;
        let mut model = Self {
            rng,
            rig,
            logger,
            options,
            content,
            written,
            on_disk,
            required,
            something_was_destroyed,
            history,
        };
        model.begin_file();
        model
    }

    fn act(&mut self, action: Action, seed: u64) {
        self.rng.seed(seed);
        match action {
            Action::Write => self.write(),
            Action::Rotate => self.rotate(),
            Action::CatchUp => self.catch_up(),
            Action::Work => {
                self.history.push("work");
                self.rig.connect();
                for _ in 0..self.rng.u8(1..5) {
                    self.rig.work();
                }
                if self.rng.bool() {
                    self.rig.commit_one();
                }
            }
            Action::Interrupt => self.interrupt(),
            Action::LongOutage => {
                self.history.push("a long outage");
                self.rig.disconnect();
                self.rig.advance(Duration::from_secs(40));
            }
            Action::DestroyLiveFile if self.content == Content::Random => self.destroy_live_file(),
            Action::DestroyLiveFile => {}
        }
    }

    fn write(&mut self) {
        self.history.push("write");
        let length = 2 * match self.rng.u8(..30) {
            0 => self.rng.usize(SLICE_BYTES / 2..SLICE_BYTES),
            1..15 => self.rng.usize(8..100),
            _ => self.rng.usize(100..3000),
        };
        let mut bytes = b"y\n".repeat(length / 2);
        if self.content != Content::Yes {
            self.rng.fill(&mut bytes);
        }
        self.logger.write(&bytes);
        self.written.extend_from_slice(&bytes);
        self.on_disk.back_mut().unwrap().end = self.written.len();
    }

    fn begin_file(&mut self) {
        let header = if self.content == Content::SameHeader { "Starting the executor\n" } else { "" };
        self.logger.write(header);
        self.written.extend(header.bytes());
        self.on_disk.push_back(self.written.len()..self.written.len());
    }

    fn rotate(&mut self) {
        // A file is rotated for its size.
        if self.on_disk.back().unwrap().is_empty() {
            self.write();
        }
        self.history.push("rotate");
        let (rng, rig) = (&mut self.rng, &mut self.rig);
        self.logger.rotate_in_steps(&mut || {
            if rng.u8(..4) == 0 {
                rig.work();
            }
        });
        self.begin_file();
        if self.on_disk.len() > self.options.rotate + 1 {
            self.on_disk.pop_front();
        }
        // With as many files as are kept, nothing shows that none has been deleted.
        self.something_was_destroyed |= self.on_disk.len() > self.options.rotate;
    }

    /// The task truncates or replaces its file. That leaves no trace unless some of it was read.
    fn destroy_live_file(&mut self) {
        self.write();
        self.catch_up();
        if self.rng.bool() {
            self.interrupt();
        }
        self.write();
        self.logger.wait_for_new_mtime();
        let delete = self.rng.bool();
        self.history.push(if delete { "delete" } else { "truncate" });
        if delete {
            fs::remove_file(&self.logger.path).unwrap();
        }
        File::create(&self.logger.path).unwrap();
        self.on_disk.pop_back();
        self.begin_file();
        self.something_was_destroyed = true;
    }

    fn interrupt(&mut self) {
        // The store may commit a batch whose acknowledgement is then lost.
        if let Some(batch) = self.rig.in_flight.pop_front().filter(|_| self.rng.bool()) {
            self.rig.store.commit(batch.chunks);
        }
        let kill = self.rng.bool();
        self.history.push(if kill { "kill the sidecar" } else { "kill the aggregator" });
        if kill { self.rig.kill_sidecar() } else { self.rig.disconnect() }
    }

    fn catch_up(&mut self) {
        self.history.push("catch up");
        self.rig.settle();
        self.required.extend(self.on_disk.iter().cloned());
    }

    /// Finds where each piece lies in what was written from `at` on. After a gap of unknown length
    /// that can be anywhere, and a header alone fits in several places.
    fn align(&self, pieces: &[Piece], at: usize, adrift: bool) -> Option<Vec<Range<usize>>> {
        let rest = self.written.get(at..)?;
        match pieces {
            [] => (adrift || rest.is_empty()).then(Vec::new),
            [Piece::Gap(_, None), later @ ..] => self.align(later, at, true),
            [Piece::Gap(_, Some(length)), later @ ..] => self.align(later, at + *length as usize, adrift),
            [Piece::Data(bytes), later @ ..] => {
                let fits =
                    memchr::memmem::find_iter(rest, bytes).take_while(|skipped| adrift || *skipped == 0);
                fits.map(|skipped| at + skipped..at + skipped + bytes.len()).find_map(|range| {
                    let mut ranges = self.align(later, range.end, false)?;
                    ranges.insert(0, range);
                    Some(ranges)
                })
            }
        }
    }

    fn check(&self, pieces: &[Piece]) -> Result<(), String> {
        let delivered = self.align(pieces, 0, false).ok_or("this is not what was written")?;
        let arrived = |required: &Range<usize>| {
            delivered.iter().any(|it| it.start <= required.start && required.end <= it.end)
        };
        if let Some(missing) =
            self.required.iter().find(|required| !required.is_empty() && !arrived(required))
        {
            return Err(format!("{missing:?} was on disk, but only {delivered:?} arrived"));
        }
        if !self.something_was_destroyed && pieces.iter().any(|piece| matches!(piece, Piece::Gap(..))) {
            return Err("there is a gap, though every byte is still on disk".into());
        }
        Ok(())
    }
}

fn check_cases(cases: u32, fixed_case: Option<(Setup, Vec<(Action, u64)>)>) {
    let (events, exact_gaps, other_gaps) = (FileEvents::start(), Cell::new(0), Cell::new(0));
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let check_case = |(setup, actions): (Setup, Vec<(Action, u64)>)| {
        let mut model = Model::new(setup, &events);
        actions.into_iter().for_each(|(action, seed)| model.act(action, seed));
        model.catch_up();
        let pieces = model.rig.finish();
        for piece in &pieces {
            match piece {
                Piece::Gap(_, Some(_)) => exact_gaps.update(|count| count + 1),
                Piece::Gap(_, None) => other_gaps.update(|count| count + 1),
                Piece::Data(_) => {}
            }
        }
        model
            .check(&pieces)
            .map_err(|fault| TestCaseError::fail(format!("{fault}\n{:?}\n{pieces:#?}", model.history)))
    };
    fixed_case.into_iter().for_each(|case| check_case(case).unwrap());
    runner.run(&(setups(), actions()), check_case).unwrap_or_else(|failure| panic!("{failure}"));
    assert!(exact_gaps.get() > 0 && other_gaps.get() > 0, "the cases lost too little to test gaps");
}

#[test]
fn what_was_written_arrives_once_and_in_order_and_every_loss_is_a_gap() {
    use Action::{CatchUp, LongOutage, Rotate, Write};

    // A gap of known length is too rare for so few cases, so one case is made to have it.
    let setup = Setup {
        content: Content::Random,
        options: Options::default(),
        has_file_events: true,
        max_open_files: 100,
    };
    let actions =
        [Write, CatchUp, LongOutage, Write, Rotate, Write, LongOutage].into_iter().zip(1..).collect();
    let cases = std::env::var("SIDELIGHT_MODEL_SEEDS").map_or(12, |count| count.parse().unwrap());
    check_cases(cases, Some((setup, actions)));
}

#[test]
#[ignore = "needs several seconds of CPU"]
fn the_same_holds_over_many_more_cases() {
    check_cases(200, None);
}
