//! Lays out the screen: where you are, the list or the output, how fresh it is, and the keys.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Cell, Paragraph, Row, Table, TableState};
use sidelight_proto::v1::UsageRow;
use unicode_width::UnicodeWidthStr;

use super::app::App;
use super::list::List;
use super::output::Output;
use crate::commands::describe;
use crate::commands::usage::Sort;
use crate::commands::usage::view::{LIVE_COLUMNS, is_partly_unmeasured};
use crate::terminal::{text, units};

/// The width of each of the figures in [`LIVE_COLUMNS`], and the screen that it needs.
const COLUMN_WIDTHS: [(u16, u16); 7] = [(5, 100), (8, 0), (8, 90), (7, 60), (10, 0), (10, 90), (7, 60)];
const GAUGE_WIDTH: usize = 10;
/// From this width on, a gauge follows each percent.
const MIN_WIDTH_FOR_GAUGES: u16 = 120;

pub(super) fn draw(frame: &mut Frame, app: &mut App, server: &str, colored: bool) {
    let one = Constraint::Length(1);
    let [top, _, body, status, keys] =
        Layout::vertical([one, one, Constraint::Fill(1), one, one]).areas(frame.area());
    let path = breadcrumbs(app);
    if path.width() + server.width() < top.width.into() {
        frame.render_widget(Line::from(server).dim().right_aligned(), top);
    }
    frame.render_widget(path, top);
    app.page = usize::from(body.height.saturating_sub(2)).max(1);
    let sort = app.sort;
    match &mut app.output {
        Some(output) => draw_output(frame, body, output),
        None => draw_list(frame, body, app.list(), sort),
    }
    frame.render_widget(status_line(app), status);
    frame.render_widget(key_line(app), keys);
    if !colored {
        frame.buffer_mut().content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
    }
}

fn breadcrumbs(app: &App) -> Line<'static> {
    let mut parts = vec!["Frameworks".to_owned()];
    parts.extend(app.tasks.iter().map(|(framework, _)| framework.clone()));
    parts.extend(app.output.iter().map(|output| output.name.clone()));
    let here = parts.pop().unwrap_or_default();
    parts.into_iter().map(|part| format!("{part} › ").dim()).chain([here.bold().cyan()]).collect()
}

fn draw_list(frame: &mut Frame, area: Rect, list: &mut List, sort: Sort) {
    let rows = list.rows();
    let Some(answer) = list.answer.as_ref().filter(|_| !rows.is_empty()) else {
        let message = match &list.answer {
            None => "Loading…",
            Some(answer) if answer.rows.is_empty() => "Nothing is running here.",
            Some(_) => "Nothing matches the filter.",
        };
        return frame.render_widget(Line::from(message).dim(), area);
    };
    let shown: Vec<_> =
        (0..LIVE_COLUMNS.len()).filter(|&index| area.width >= COLUMN_WIDTHS[index].1).collect();
    let has_gauge =
        |index: usize| area.width >= MIN_WIDTH_FOR_GAUGES && LIVE_COLUMNS[index].0.starts_with('%');
    let width =
        |index: usize| COLUMN_WIDTHS[index].0 + if has_gauge(index) { GAUGE_WIDTH as u16 + 1 } else { 0 };
    let name_width = area.width.saturating_sub(shown.iter().map(|&index| width(index) + 1).sum());
    let line = |name: String, row: &UsageRow| {
        let figures = shown.iter().map(|&index| {
            let mut spans = vec![Span::from(LIVE_COLUMNS[index].1(row))];
            if has_gauge(index) {
                spans.extend(gauge(
                    if index < 4 { row.cpu } else { row.memory }.and_then(|of| of.percent_of_allocated),
                ));
            }
            Line::from(spans).right_aligned()
        });
        Row::new([name_cell(&name, row, name_width.into())].into_iter().chain(figures).map(Cell::from))
    };
    let titles = shown.iter().map(|&index| {
        let padding = if has_gauge(index) { GAUGE_WIDTH + 1 } else { 0 };
        Line::from(format!("{}{:padding$}", LIVE_COLUMNS[index].0, "")).right_aligned()
    });
    let first =
        format!("{} by {}", list.grouping.title(), sort.order_by().replace('_', " ").replace("key", "name"));
    let widths = [name_width].into_iter().chain(shown.iter().map(|&index| width(index)));

    // Only the rows on the screen are laid out, as there may be thousands.
    let (cursor, height) = (list.cursor(), usize::from(area.height.saturating_sub(2)).max(1));
    let scroll =
        list.scroll.min(rows.len().saturating_sub(height)).clamp(cursor.saturating_sub(height - 1), cursor);
    let mut table =
        Table::new(rows.iter().skip(scroll).take(height).map(|row| line(list.name(row), row)), widths)
            .header(Row::new([Line::from(first)].into_iter().chain(titles)).bold())
            .row_highlight_style(Style::new().reversed());
    if let Some(total) = &answer.total {
        let label = match answer.row_count as usize {
            all if all > rows.len() => format!("TOTAL of all {all}"),
            _ => "TOTAL".to_owned(),
        };
        table = table.footer(line(label, &UsageRow { shared: false, ..total.clone() }).bold());
    }
    let area = Rect { height: area.height.min(rows.len().min(height) as u16 + 2), ..area };
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(cursor - scroll));
    list.scroll = scroll;
}

fn name_cell(name: &str, row: &UsageRow, width: usize) -> Line<'static> {
    let suffix = match row.containers {
        _ if row.shared => " shared",
        _ if is_partly_unmeasured(row) && row.cpu.is_some_and(|cpu| cpu.used.is_some()) => {
            " partly unmeasured"
        }
        _ if is_partly_unmeasured(row) => " unmeasured",
        0 => " ended",
        _ => "",
    };
    Line::from(vec![text::truncate(name, width.saturating_sub(suffix.len())).into(), suffix.dim()])
}

fn gauge(percent: Option<f64>) -> [Span<'static>; 2] {
    let Some(percent) = percent else { return [" ".into(), " ".repeat(GAUGE_WIDTH).into()] };
    let filled = ((percent / 100.0 * GAUGE_WIDTH as f64).round() as usize).min(GAUGE_WIDTH);
    let color = if percent > 100.0 { Color::Yellow } else { Color::Cyan };
    [format!(" {}", "■".repeat(filled)).fg(color), "·".repeat(GAUGE_WIDTH - filled).dim()]
}

fn draw_output(frame: &mut Frame, area: Rect, output: &mut Output) {
    let rows = output.screen(area.width.into(), area.height.into());
    if rows.is_empty() {
        let message = match (output.started, output.filter.is_empty()) {
            (false, _) => "Loading…",
            (true, true) => "Nothing has been printed yet.",
            (true, false) => "No line matches the filter.",
        };
        return frame.render_widget(Line::from(message).dim(), area);
    }
    let lines = rows
        .into_iter()
        .map(|row| if row.is_note { Line::from(row.text).yellow() } else { Line::from(row.text) });
    frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()), area);
}

fn status_line(app: &mut App) -> Line<'static> {
    let error = app.error.clone();
    if let Some(output) = &app.output {
        let motion = match (output.scrollback, output.ended) {
            (0, true) => "ended".to_owned(),
            (0, false) => "following".to_owned(),
            (scrollback, _) => format!("{} below", text::count(scrollback as u64, "line")),
        };
        let shared = if output.shared { ", shared by the executor's tasks" } else { "" };
        return match error {
            Some(error) => Line::from(format!("Stalled, and trying again: {error}")).red().bold(),
            None => Line::from(format!("{}{shared} · {motion}", output.file)).dim(),
        };
    }
    let answer = app.list().answer.as_ref();
    let time = units::timestamp(answer.and_then(|answer| answer.time));
    match (error, answer.map(|answer| describe::coverage(answer.coverage))) {
        (Some(error), Some(_)) => {
            Line::from(format!("Stale since {time}, and trying again: {error}")).red().bold()
        }
        (Some(error), None) => Line::from(format!("Trying again: {error}")).red().bold(),
        (None, Some((coverage, true))) => Line::from(format!("{time} · {coverage} · CPU in cores")).dim(),
        (None, Some((coverage, false))) => Line::from(format!("{time} · Incomplete: {coverage}")).yellow(),
        (None, None) => Line::default(),
    }
}

fn key_line(app: &mut App) -> Line<'static> {
    let filter = text::escape(app.filter());
    let keys = match (&app.output, &app.tasks) {
        _ if app.typing => "Enter keep, Esc clear",
        (None, None) => "q quit, Enter tasks, / filter, s sort, ↑↓ move",
        (None, Some(_)) => "q quit, Esc back, Enter output, / filter, s sort, ↑↓ move",
        (Some(_), _) => "q quit, Esc back, e stdout/stderr, / filter, ↑↓ scroll, End follow",
    };
    let keys = keys.split(", ").filter_map(|hint| hint.split_once(' '));
    let filter = (app.typing || !filter.is_empty())
        .then(|| format!("/{filter}{}  ", if app.typing { "▏" } else { "" }).yellow());
    filter
        .into_iter()
        .chain(keys.flat_map(|(key, action)| [key.bold(), format!(" {action}  ").dim()]))
        .collect()
}
