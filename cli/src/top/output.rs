//! The newest lines of one task's output, in bounded memory.

use std::collections::VecDeque;

use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{End, EndReason, ReadOutputRequest, Selector};

use crate::commands::{describe, logs};
use crate::terminal::text;

/// How much of what was printed earlier is fetched.
const TAIL_BYTES: u64 = 256 << 10;
const MAX_LINES: usize = 5_000;
/// A longer line is kept as several.
const MAX_LINE_BYTES: usize = 4 << 10;

pub(super) struct Line {
    pub(super) text: String,
    /// It is a note of ours, such as for a gap, which no filter hides.
    pub(super) is_note: bool,
}

#[derive(Default)]
pub(super) struct Output {
    pub(super) name: String,
    pub(super) selector: Selector,
    pub(super) file: &'static str,
    pub(super) filter: String,
    /// The file is an executor's, which its tasks share.
    pub(super) shared: bool,
    /// This many lines are below the screen. At zero the view follows.
    pub(super) scrollback: usize,
    pub(super) started: bool,
    pub(super) ended: bool,
    lines: VecDeque<Line>,
    unfinished: Vec<u8>,
}

impl Output {
    pub(super) fn new(name: String, selector: Selector, file: &'static str) -> Self {
        Self { name, selector, file, ..Default::default() }
    }

    pub(super) fn request(&self) -> ReadOutputRequest {
        ReadOutputRequest {
            selector: Some(self.selector.clone()),
            file: self.file.to_owned(),
            follow: true,
            from: Some(From::TailBytes(TAIL_BYTES)),
            ..Default::default()
        }
    }

    pub(super) fn apply(&mut self, event: Event) {
        match event {
            Event::Start(_) if self.started => {}
            Event::Start(start) => {
                (self.started, self.shared) = (true, start.source.is_some_and(|source| source.shared));
                if start.offset > 0 {
                    self.push_note("`sidelight logs` has the earlier output");
                }
            }
            Event::Data(data) => {
                for &byte in &data.data {
                    self.unfinished.push(byte);
                    if byte == b'\n' || self.unfinished.len() >= MAX_LINE_BYTES {
                        self.finish_line();
                    }
                }
            }
            Event::Gap(gap) => self.push_note(&logs::describe_gap(&gap)),
            Event::End(end) => {
                self.ended = true;
                self.push_note(&describe_end(&end));
            }
        }
    }

    fn push_note(&mut self, message: &str) {
        if !self.unfinished.is_empty() {
            self.finish_line();
        }
        self.push(Line { text: format!("── {} ──", text::escape(message)), is_note: true });
    }

    fn finish_line(&mut self) {
        self.push(Line { text: text::output_line(&self.unfinished), is_note: false });
        self.unfinished.clear();
    }

    fn push(&mut self, line: Line) {
        // A view that was scrolled back stays on the lines that it shows.
        if self.scrollback > 0 && self.matches_filter(&line) {
            self.scrollback += 1;
        }
        if self.lines.len() == MAX_LINES {
            self.lines.pop_front();
        }
        self.lines.push_back(line);
    }

    fn matches_filter(&self, line: &Line) -> bool {
        line.is_note
            || self.filter.is_empty()
            || line.text.to_lowercase().contains(&self.filter.to_lowercase())
    }

    /// The rows that fill a screen, with long lines folded.
    pub(super) fn screen(&mut self, width: usize, height: usize) -> Vec<Line> {
        let unfinished = Line { text: text::output_line(&self.unfinished), is_note: false };
        let all = self
            .lines
            .iter()
            .chain((self.scrollback == 0 && !self.unfinished.is_empty()).then_some(&unfinished));
        let lines: Vec<_> = all.filter(|line| self.matches_filter(line)).collect();
        let folded = |line: &Line| {
            let rows = text::fold(&line.text, width).into_iter();
            rows.map(|row| Line { text: row.to_owned(), ..*line }).collect::<Vec<_>>()
        };
        // Scrolling stops when the first line is on the screen.
        let mut used = 0;
        let at_top = lines.iter().take_while(|line| {
            used += folded(line).len();
            used <= height
        });
        self.scrollback = self.scrollback.min(lines.len().saturating_sub(at_top.count().max(1)));
        let mut rows: Vec<_> = lines
            .iter()
            .rev()
            .skip(self.scrollback)
            .flat_map(|line| folded(line).into_iter().rev())
            .take(height)
            .collect();
        rows.reverse();
        rows
    }
}

fn describe_end(end: &End) -> String {
    match (end.reason(), describe::end_state(end)) {
        (EndReason::NeverSeen | EndReason::NeverLaunched, _) => "no output of this task was found".to_owned(),
        (_, Some(state)) => format!("the task has ended: {state}"),
        (_, None) => "the run has ended".to_owned(),
    }
}
