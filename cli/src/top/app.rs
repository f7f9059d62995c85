//! What is on the screen, and what each key does to it.

use clap::ValueEnum;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use sidelight_proto::v1::Selector;

use super::feed::{Query, Update};
use super::list::List;
use super::output::Output;
use crate::commands::grouping::Grouping;
use crate::commands::usage::Sort;
use crate::terminal::text;

/// This bounds what a paste can put into the filter.
const MAX_FILTER_BYTES: usize = 200;

/// What the event loop must do after a key.
#[derive(Debug, PartialEq)]
pub(super) enum Effect {
    Draw,
    /// The screen needs another query.
    Query,
    Quit,
}

/// The deepest of the three levels that is open is the one on the screen.
pub(super) struct App {
    pub(super) frameworks: List,
    /// The text is the name of their framework.
    pub(super) tasks: Option<(String, List)>,
    pub(super) output: Option<Output>,
    pub(super) sort: Sort,
    /// Keys go into the filter.
    pub(super) typing: bool,
    /// Why the screen is not being updated.
    pub(super) error: Option<String>,
    /// The rows that one screen holds.
    pub(super) page: usize,
}

impl App {
    pub(super) fn new(selector: Selector, sort: Sort) -> Self {
        let frameworks = List::new(selector, Grouping::Framework);
        Self { frameworks, tasks: None, output: None, sort, typing: false, error: None, page: 1 }
    }

    pub(super) fn list(&mut self) -> &mut List {
        self.tasks.as_mut().map_or(&mut self.frameworks, |(_, tasks)| tasks)
    }

    pub(super) fn filter(&mut self) -> &mut String {
        match (&mut self.output, &mut self.tasks) {
            (Some(output), _) => &mut output.filter,
            (None, Some((_, tasks))) => &mut tasks.filter,
            (None, None) => &mut self.frameworks.filter,
        }
    }

    pub(super) fn query(&mut self) -> Query {
        match &self.output {
            Some(output) => Query::Output(output.request()),
            None => Query::Usage(self.list().request(), self.sort),
        }
    }

    pub(super) fn update(&mut self, update: Update) {
        self.error = None;
        let sort = self.sort;
        match (update, &mut self.output) {
            (Update::Usage(answer), _) => self.list().set_answer(*answer, sort),
            (Update::Output(event), Some(output)) => output.apply(*event),
            (Update::Output(_), None) => {}
            (Update::Error(error), _) => self.error = Some(text::escape(text::first_line(&error.message))),
        }
    }

    pub(super) fn on_key(&mut self, key: KeyEvent) -> Effect {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return if key.code == KeyCode::Char('c') { Effect::Quit } else { Effect::Draw };
        }
        if self.typing && self.type_key(key.code) {
            return Effect::Draw;
        }
        let page = self.page as isize;
        match key.code {
            KeyCode::Char('q') => return Effect::Quit,
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => {
                return self.open().unwrap_or(Effect::Draw);
            }
            KeyCode::Esc if !self.filter().is_empty() => self.filter().clear(),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => return self.close(),
            KeyCode::Char('s') if self.output.is_none() => return self.next_sort(),
            KeyCode::Char('e') => return self.toggle_file(),
            KeyCode::Char('/') => self.typing = true,
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::PageUp => self.move_by(-page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.move_by(page),
            KeyCode::Home | KeyCode::Char('g') => self.move_by(i32::MIN as isize),
            KeyCode::End | KeyCode::Char('G') => self.move_by(i32::MAX as isize),
            _ => {}
        }
        Effect::Draw
    }

    /// Whether the key was for the filter. Arrows still move the cursor.
    fn type_key(&mut self, key: KeyCode) -> bool {
        match key {
            KeyCode::Char(c) if self.filter().len() < MAX_FILTER_BYTES => self.filter().push(c),
            KeyCode::Backspace => _ = self.filter().pop(),
            KeyCode::Enter => self.typing = false,
            KeyCode::Esc => (*self.filter(), self.typing) = (String::new(), false),
            KeyCode::Up | KeyCode::Down | KeyCode::PageUp | KeyCode::PageDown => return false,
            _ => {}
        }
        true
    }

    fn move_by(&mut self, rows: isize) {
        match &mut self.output {
            Some(output) => output.scrollback = output.scrollback.saturating_add_signed(-rows),
            None => self.list().move_by(rows),
        }
    }

    fn open(&mut self) -> Option<Effect> {
        if self.output.is_some() {
            return None;
        }
        let list = self.list();
        // Coming back finds the cursor on the row that was opened.
        list.move_by(0);
        let row = list.current()?;
        let (name, key) = (list.name(row), row.key.clone()?);
        let mut selector = Selector { framework: vec![key.framework_id], ..list.selector.clone() };
        if self.tasks.is_none() {
            self.tasks = Some((name, List::new(selector, Grouping::Task)));
        } else {
            match key.task_id.is_empty() {
                true => selector.executor = vec![key.executor_id],
                false => selector.task = vec![key.task_id],
            }
            self.output = Some(Output::new(name, selector, "stdout"));
        }
        Some(Effect::Query)
    }

    fn close(&mut self) -> Effect {
        if self.output.take().is_some() || self.tasks.take().is_some() { Effect::Query } else { Effect::Draw }
    }

    fn next_sort(&mut self) -> Effect {
        let sorts = Sort::value_variants();
        let sort = sorts[(self.sort as usize + 1) % sorts.len()];
        self.sort = sort;
        if let Some(answer) = self.list().answer.clone() {
            self.list().set_answer(answer, sort);
        }
        Effect::Query
    }

    fn toggle_file(&mut self) -> Effect {
        let Some(Output { name, selector, file, .. }) = self.output.take() else { return Effect::Draw };
        self.output = Some(Output::new(name, selector, if file == "stdout" { "stderr" } else { "stdout" }));
        Effect::Query
    }
}
