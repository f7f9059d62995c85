//! Aligned tables. Every cell is escaped on its way in.

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::{BOLD, DIM, PLAIN, paint, text, units};

const GUTTER: &str = "  ";
/// Optional columns go before text is cut narrower than this.
const READABLE_WIDTH: usize = 24;
/// Text is not cut narrower than this, even if the line then wraps.
const MIN_TEXT_WIDTH: usize = 12;

#[derive(Clone, Default)]
pub(crate) struct Cell {
    text: String,
    style: Style,
    is_number: bool,
}

impl Cell {
    /// A number, whose column is aligned to the right and never cut.
    pub(crate) fn number(text: impl ToString) -> Self {
        Self { is_number: true, ..text.to_string().into() }
    }

    pub(crate) fn styled(self, style: Style) -> Self {
        Self { style, ..self }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        let text = text::escape(text.as_ref());
        Self { style: if text == units::UNKNOWN { DIM } else { PLAIN }, text, is_number: false }
    }
}

pub(crate) struct Table {
    header: Vec<Cell>,
    rows: Vec<Vec<Cell>>,
    optional: Vec<usize>,
}

struct Column {
    index: usize,
    width: usize,
    is_numeric: bool,
}

impl Table {
    pub(crate) fn new(header: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            header: header.into_iter().map(|title| Cell::from(title).styled(BOLD)).collect(),
            rows: Vec::new(),
            optional: Vec::new(),
        }
    }

    /// Names the columns that a narrow terminal can do without, in the order in which they go.
    pub(crate) fn optional(self, columns: impl Into<Vec<usize>>) -> Self {
        Self { optional: columns.into(), ..self }
    }

    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let mut cells: Vec<_> = cells.into_iter().collect();
        cells.resize(self.header.len(), Cell::default());
        self.rows.push(cells);
    }

    /// Leaves out the columns that are empty in every row, and cuts the widest text to fit `width`.
    pub(crate) fn render(&self, width: Option<usize>) -> String {
        let mut columns = self.columns();
        if let Some(width) = width {
            for &optional in &self.optional {
                if total_width(&columns, READABLE_WIDTH) > width {
                    columns.retain(|column| column.index != optional);
                }
            }
            shrink(&mut columns, width);
        }
        [&self.header].into_iter().chain(&self.rows).map(|cells| line(cells, &columns)).collect()
    }

    fn columns(&self) -> Vec<Column> {
        let column = |(index, title): (usize, &Cell)| {
            let cells = || self.rows.iter().map(|row| &row[index]);
            let widest = cells().map(|cell| cell.text.width()).max().filter(|&widest| widest > 0)?;
            Some(Column {
                index,
                width: widest.max(title.text.width()),
                is_numeric: cells().any(|cell| cell.is_number),
            })
        };
        self.header.iter().enumerate().filter_map(column).collect()
    }
}

/// The width of the table if text were cut to `widest_text`.
fn total_width(columns: &[Column], widest_text: usize) -> usize {
    let width =
        |column: &Column| if column.is_numeric { column.width } else { column.width.min(widest_text) };
    columns.iter().map(|column| width(column) + GUTTER.len()).sum::<usize>().saturating_sub(GUTTER.len())
}

fn shrink(columns: &mut [Column], width: usize) {
    for _ in width..total_width(columns, usize::MAX) {
        let cuttable =
            columns.iter_mut().filter(|column| !column.is_numeric && column.width > MIN_TEXT_WIDTH);
        let Some(widest) = cuttable.max_by_key(|column| column.width) else { return };
        widest.width -= 1;
    }
}

fn line(cells: &[Cell], columns: &[Column]) -> String {
    let mut line = String::new();
    for column in columns {
        let cell = &cells[column.index];
        let text = text::truncate(&cell.text, column.width);
        let padding = " ".repeat(column.width.saturating_sub(text.width()));
        let text = if text.is_empty() { text } else { paint(cell.style, text) };
        let parts = if column.is_numeric { [&padding, &text] } else { [&text, &padding] };
        line.extend([parts[0], parts[1], GUTTER]);
    }
    format!("{}\n", line.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(table: &Table, width: Option<usize>) -> String {
        anstream::adapter::strip_str(&table.render(width)).to_string()
    }

    #[test]
    fn columns_line_up_by_display_width_and_empty_ones_go() {
        let mut table = Table::new(["NAME", "NOTE", "CPU"]);
        table.row(["日本語".into(), "".into(), Cell::number("1.5")]);
        table.row(["a\nb".into(), "".into(), Cell::number("10.25")]);
        assert_eq!(plain(&table, None), "NAME      CPU\n日本語    1.5\na\\nb    10.25\n");
    }

    #[test]
    fn an_optional_column_goes_only_when_there_is_no_room() {
        let mut table = Table::new(["NAME", "ALLOC", "CPU"]).optional([1]);
        table.row(["web".into(), Cell::number("2"), Cell::number("1")]);
        assert_eq!(plain(&table, Some(16)), "NAME  ALLOC  CPU\nweb       2    1\n");
        assert_eq!(plain(&table, Some(15)), "NAME  CPU\nweb     1\n");
    }

    #[test]
    fn a_narrow_terminal_cuts_text_and_never_figures() {
        let mut table = Table::new(["NAME", "CPU"]);
        table.row(["abcdefghijklmnopqrstuvwxyz".into(), Cell::number("12345678901234")]);
        assert_eq!(plain(&table, Some(30)).lines().last(), Some("abcdefghi…wxyz  12345678901234"));
    }
}
