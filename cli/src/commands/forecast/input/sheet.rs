//! Finds the table in a file, however a spreadsheet, an editor or a script saved it.

/// The error says what is wrong with the input and how to mend it.
pub(super) type Result<T> = std::result::Result<T, String>;

/// They are tried in this order, as a comma may be a decimal mark, and a space may be within a time.
const DELIMITERS: [char; 4] = ['\t', ';', '|', ','];

pub(super) struct Sheet {
    headings: Vec<String>,
    /// There is at least one.
    pub(super) rows: Vec<Row>,
    pub(super) warnings: Vec<String>,
}

pub(super) struct Row {
    /// The line that it starts on, from 1.
    pub(super) line: usize,
    cells: Vec<String>,
}

impl Row {
    pub(super) fn cell(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", String::as_str)
    }

    /// The cells up to the last that is not empty.
    fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn has_data(&self) -> bool {
        self.cells.iter().any(|cell| looks_numeric(cell) || parse_date(cell).is_some())
    }
}

impl Sheet {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        // Joining files leaves byte-order marks within the text. Old DOS tools end a file with Ctrl-Z, which is half
        // a character of UTF-16.
        let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER).replace(['\u{feff}', '\u{1a}'], "");
        if text.contains('\0') {
            return Err("it is not text; save it as CSV in UTF-8".to_owned());
        }
        let mut rows =
            if text.trim_start().starts_with(['[', '{']) { json_rows(&text)? } else { text_rows(&text)? };
        let first = rows.iter().position(Row::has_data).ok_or("it has no numbers")?;
        let mut data = rows.split_off(first);
        let headings = rows.pop().map(|row| row.cells).unwrap_or_default();

        // Numbers on one line are a series, not a row of columns.
        if let ([only], true) = (data.as_slice(), headings.len() < 2) {
            data = only.cells[..only.width()]
                .iter()
                .map(|cell| Row { line: only.line, cells: vec![cell.clone()] })
                .collect();
        }
        let mut warnings = Vec::new();
        let (last_line, lines) = (data[data.len() - 1].line, data.len());
        if last_line - data[0].line >= lines && data.iter().all(|row| row.width() == 1) {
            warnings.push("lines with no value were left out; write NA for a missing value".to_owned());
        }
        if let Some(row) = data.iter().find(|row| !headings.is_empty() && row.width() > headings.len()) {
            return Err(format!(
                "line {} has {} fields under a heading of {}; if a comma is a decimal mark, write a point",
                row.line,
                row.width(),
                headings.len()
            ));
        }
        Ok(Self { headings, rows: data, warnings })
    }

    pub(super) fn width(&self) -> usize {
        self.rows.iter().map(Row::width).max().unwrap_or(0)
    }

    pub(super) fn heading(&self, index: usize) -> &str {
        self.headings.get(index).map_or("", String::as_str)
    }
}

fn json_rows(text: &str) -> Result<Vec<Row>> {
    let values: Vec<Option<f64>> = serde_json::from_str(text)
        .map_err(|error| format!("JSON must be one array of numbers, like [1.5, null, 2]: {error}"))?;
    let row = |(index, value): (usize, Option<f64>)| Row {
        line: index + 1,
        cells: vec![value.map_or("null".to_owned(), |value| value.to_string())],
    };
    Ok(values.into_iter().enumerate().map(row).collect())
}

/// The rows that are neither empty nor comments.
fn text_rows(text: &str) -> Result<Vec<Row>> {
    // The reader counts only `\n` as a line, and would take Excel's `#N/A` for a comment.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("#N/A", "N/A") + "\n\n";
    let mut rows = split(&text).map_err(|error| error.to_string())?;
    for cell in rows.iter_mut().flat_map(|row| &mut row.cells) {
        *cell = cell.trim_matches(|c: char| c.is_whitespace() || c == '"').to_owned();
    }
    rows.retain(|row| row.width() > 0);
    Ok(rows)
}

/// Splits at the delimiter that most records have outside quotes, and otherwise at spaces.
fn split(text: &str) -> csv::Result<Vec<Row>> {
    for delimiter in DELIMITERS.into_iter().filter(|&delimiter| text.contains(delimiter)) {
        let records = csv_records(text, delimiter)?;
        let is_delimited = |source: &str| source.split('"').step_by(2).any(|part| part.contains(delimiter));
        if records.iter().filter(|(_, source)| is_delimited(source)).count() * 2 > records.len() {
            return Ok(records.into_iter().map(|(row, _)| row).collect());
        }
    }
    let at_spaces = |(row, source): (Row, String)| match source.contains('\n') {
        true => row,
        false => Row { cells: split_on_spaces(&source), ..row },
    };
    Ok(csv_records(text, DELIMITERS[0])?.into_iter().map(at_spaces).collect())
}

/// Each record that is not blank, with the text that it was read from. `text` must end in an empty line.
fn csv_records(text: &str, delimiter: char) -> csv::Result<Vec<(Row, String)>> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).comment(Some(b'#')).delimiter(delimiter as u8);
    let (lines, mut records) = (text.split_inclusive('\n').collect::<Vec<_>>(), Vec::new());
    let (mut reader, mut record) = (builder.from_reader(text.as_bytes()), csv::StringRecord::new());
    // What the reader was given, and the number of lines before that.
    let (mut rest, mut skipped) = (text, 0);
    while reader.read_record(&mut record)? {
        // A record's own position is that of the comments and empty lines before it, so this counts back.
        let (next_line, newlines) =
            (skipped + reader.position().line() as usize, record.as_slice().matches('\n').count());
        let line = next_line - newlines - usize::from(next_line <= lines.len());
        let mut source =
            lines[line - 1..lines.len().min(line + newlines)].concat().trim_end_matches('\n').to_owned();
        if record.iter().any(|cell| has_stray_quote(cell, &source)) {
            source.truncate(lines[line - 1].len() - 1);
            builder.from_reader(source.as_bytes()).read_record(&mut record)?;
            rest = &rest[lines[skipped..line].iter().map(|line| line.len()).sum()..];
            (reader, skipped) = (builder.from_reader(rest.as_bytes()), line);
        }
        if !source.trim().is_empty() {
            records.push((Row { line, cells: record.iter().map(str::to_owned).collect() }, source));
        }
    }
    Ok(records)
}

/// A cell may span lines only if it is quoted as CSV demands, and its quote is no ditto mark.
fn has_stray_quote(cell: &str, source: &str) -> bool {
    let is_well_quoted = || source.contains(&format!("\"{}\"", cell.replace('"', "\"\"")));
    cell.contains('\n') && (cell.starts_with('\n') || !is_well_quoted())
}

/// A time that has a space in it stays one cell, and so does a title such as `Load in 2026`.
fn split_on_spaces(line: &str) -> Vec<String> {
    let mut words: Vec<_> = line.split_ascii_whitespace().map(str::to_owned).collect();
    if words.len() > 1 && words[1].contains(':') && parse_date(&words[0]).is_some() {
        let time = words.remove(1);
        words[0] += &format!(" {time}");
    }
    let is_title = line.trim_start().starts_with(char::is_alphabetic)
        && words.iter().any(|word| looks_numeric(word) || parse_date(word).is_some());
    if is_title { vec![line.to_owned()] } else { words }
}

pub(super) fn parse_date(cell: &str) -> Option<i64> {
    let cell = cell.trim_end_matches(" UTC");
    cell.get(4..5).filter(|&dash| dash == "-")?;
    // Only the distances between times matter, and this machine's daylight saving must not bend them.
    let as_utc = || Some(jiff::tz::TimeZone::UTC.to_timestamp(cell.parse().ok()?).ok()?.as_millisecond());
    cell.parse::<jiff::Timestamp>().map(jiff::Timestamp::as_millisecond).ok().or_else(as_utc)
}

pub(super) fn normalize_number(cell: &str) -> String {
    cell.trim_end_matches('%').replace('−', "-").replace(['\u{a0}', '\u{202f}'], "").trim().to_owned()
}

pub(super) fn looks_numeric(cell: &str) -> bool {
    normalize_number(cell).replace(',', "").parse().is_ok_and(f64::is_finite)
}
