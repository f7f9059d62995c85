//! `sidelight runs -g`: counts of runs in groups.

use sidelight_proto::v1::{ListRunsResponse, RunGroup};

use crate::commands::describe;
use crate::commands::grouping::{self, Grouping, Names, parse_grouping};
use crate::terminal::table::{Cell, Table};
use crate::terminal::{BOLD, ERROR, PLAIN, WARNING, paint, units};

#[derive(Clone, PartialEq)]
pub(super) enum Column {
    Cause,
    Key(Grouping),
}

pub(super) fn parse_column(text: &str) -> Result<Column, String> {
    if text.trim().eq_ignore_ascii_case("cause") {
        return Ok(Column::Cause);
    }
    parse_grouping(text).map(Column::Key).map_err(|choices| choices.replacen("from ", "from cause, ", 1))
}

impl Column {
    pub(super) fn api_name(&self) -> Option<String> {
        match self {
            Self::Cause => Some("cause".to_owned()),
            Self::Key(grouping) => grouping.api_name(),
        }
    }

    /// The exact value that this column has in a group.
    pub(super) fn id(&self, group: &RunGroup) -> String {
        match self {
            Self::Cause => describe::cause_word(group.cause()),
            Self::Key(grouping) => grouping.id(&group.key.clone().unwrap_or_default()).to_owned(),
        }
    }
}

/// The columns that were asked for, led by the framework where the ids are unique only within one.
pub(super) fn columns(asked: &[Column]) -> Vec<Column> {
    let key =
        |column: &Column| if let Column::Key(grouping) = column { Some(grouping.clone()) } else { None };
    let keys: Vec<_> = asked.iter().filter_map(key).collect();
    let implied =
        grouping::columns(&keys).into_iter().filter(|grouping| !keys.contains(grouping)).map(Column::Key);
    implied.chain(asked.iter().cloned()).filter(|column| column.api_name().is_some()).collect()
}

pub(super) fn render(answer: &ListRunsResponse, columns: &[Column], width: Option<usize>) -> String {
    if answer.groups.is_empty() {
        return "No run matches.\n".to_owned();
    }
    let title =
        |column: &Column| if let Column::Key(key) = column { key.title() } else { "CAUSE".to_owned() };
    let mut table =
        Table::new(columns.iter().map(title).chain(["RUNS", "FAILED", "LAST ENDED"].map(String::from)));
    for group in &answer.groups {
        let names = Names { framework: &group.framework_name, agent: &group.hostname };
        let name = |column: &Column| match column {
            Column::Key(key) => key.format(&group.key.clone().unwrap_or_default(), &names),
            Column::Cause if group.cause == 0 => "(no outcome yet)".to_owned(),
            Column::Cause => column.id(group),
        };
        let failed =
            Cell::number(group.failed_runs).styled(if group.failed_runs > 0 { ERROR } else { PLAIN });
        let counts = [Cell::number(group.runs), failed, units::timestamp(group.last_ended_at).into()];
        table.row(columns.iter().map(name).map(Cell::from).chain(counts));
    }
    let totals = answer.totals.unwrap_or_default();
    let names = (0..columns.len()).map(|index| Cell::from(if index == 0 { "TOTAL" } else { "" }));
    table.row(names.chain([totals.runs, totals.failed_runs].map(Cell::number)).map(|cell| cell.styled(BOLD)));
    let notes = warnings(answer).into_iter().map(|note| format!("\n{}\n", paint(WARNING, note)));
    table.render(width) + &notes.collect::<String>()
}

/// What the answer leaves out.
pub(super) fn warnings(answer: &ListRunsResponse) -> Vec<String> {
    let is_partial = answer.totals.is_some_and(|totals| totals.partial);
    let left_out = (answer.groups_left_out > 0)
        .then(|| format!("{} smaller groups are not shown.", answer.groups_left_out));
    is_partial.then(|| super::table::PARTIAL.to_owned()).into_iter().chain(left_out).collect()
}
