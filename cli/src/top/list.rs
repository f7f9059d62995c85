//! A list of frameworks or tasks, whose cursor stays on its row while the order changes.

use sidelight_proto::v1::{GetUsageRequest, GetUsageResponse, Key, Selector, UsageRow};

use crate::commands::grouping::{Grouping, Names};
use crate::commands::usage::Sort;
use crate::terminal::text;

pub(super) struct List {
    pub(super) selector: Selector,
    pub(super) grouping: Grouping,
    /// There is none until the first call returns.
    pub(super) answer: Option<GetUsageResponse>,
    pub(super) filter: String,
    /// The first row on the screen.
    pub(super) scroll: usize,
    /// The row that the user moved to. Until then the cursor is on the first.
    selected: Option<Key>,
    /// Where the cursor stays if that row goes.
    position: usize,
}

impl List {
    pub(super) fn new(selector: Selector, grouping: Grouping) -> Self {
        Self {
            selector,
            grouping,
            answer: None,
            filter: String::new(),
            scroll: 0,
            selected: None,
            position: 0,
        }
    }

    pub(super) fn request(&self) -> GetUsageRequest {
        GetUsageRequest {
            selector: Some(self.selector.clone()),
            group_by: self.grouping.api_name().into_iter().collect(),
            ..Default::default()
        }
    }

    pub(super) fn set_answer(&mut self, mut answer: GetUsageResponse, sort: Sort) {
        self.position = self.cursor();
        sort.apply(&mut answer.rows);
        self.answer = Some(answer);
    }

    pub(super) fn name(&self, row: &UsageRow) -> String {
        let names = Names { framework: &row.framework_name, agent: "" };
        text::escape(&row.key.as_ref().map(|key| self.grouping.format(key, &names)).unwrap_or_default())
    }

    /// The rows that pass the filter.
    pub(super) fn rows(&self) -> Vec<&UsageRow> {
        let filter = self.filter.to_lowercase();
        let rows = self.answer.iter().flat_map(|answer| &answer.rows);
        rows.filter(|row| filter.is_empty() || self.name(row).to_lowercase().contains(&filter)).collect()
    }

    pub(super) fn cursor(&self) -> usize {
        let rows = self.rows();
        let selected = rows.iter().position(|row| self.selected.is_some() && row.key == self.selected);
        selected.unwrap_or(self.position).min(rows.len().saturating_sub(1))
    }

    pub(super) fn current(&self) -> Option<&UsageRow> {
        self.rows().get(self.cursor()).copied()
    }

    pub(super) fn move_by(&mut self, rows: isize) {
        self.position = self.cursor().saturating_add_signed(rows);
        self.selected = None;
        self.selected = self.current().and_then(|row| row.key.clone());
    }
}
