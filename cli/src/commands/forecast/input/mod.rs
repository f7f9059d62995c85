//! Reads a user's own series: a list of numbers, a JSON array, or one column of a table.

mod sheet;
#[cfg(test)]
mod tests;

use std::{fs::File, io::Read, path::Path};

use self::sheet::{Result, Row, Sheet, looks_numeric, normalize_number, parse_date};
use crate::terminal::{text::count, units};

/// This is far more than the longest series that an aggregator takes.
const MAX_INPUT_BYTES: u64 = 64 << 20;
/// Cells that stand for a missing value.
const MISSING: [&str; 8] = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"];

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Series {
    /// The column's heading, if it has one.
    pub(super) name: String,
    /// Each step has one, and the oldest comes first.
    pub(crate) values: Vec<f64>,
    /// It is known if the input has times.
    pub(super) step_seconds: Option<f64>,
    /// What was assumed or filled in.
    pub(super) warnings: Vec<String>,
}

/// Reads a file, or standard input for `-`.
pub(super) fn read(path: &Path, column: Option<&str>) -> Result<Series> {
    let from_stdin = path == Path::new("-");
    let name = if from_stdin { "standard input".to_owned() } else { path.display().to_string() };
    let mut bytes = Vec::new();
    let mut fill = |source: &mut dyn Read| source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes);
    let length = if from_stdin {
        fill(&mut std::io::stdin())
    } else {
        File::open(path).and_then(|mut file| fill(&mut file))
    };
    if length.map_err(|error| format!("cannot read {name}: {error}"))? as u64 > MAX_INPUT_BYTES {
        return Err(format!("{name} is over {} MiB; keep only its newest values", MAX_INPUT_BYTES >> 20));
    }
    parse(&bytes, column).map_err(|problem| format!("{name}: {problem}"))
}

pub(crate) fn parse(bytes: &[u8], column: Option<&str>) -> Result<Series> {
    let sheet = Sheet::parse(bytes)?;
    reject_undated_rows(&sheet)?;
    let times = (0..sheet.width()).find_map(|index| Some((index, times(&sheet, index)?)));
    let index = value_column(&sheet, column, times.as_ref().map(|(index, _)| *index))?;
    let mut series = Series {
        name: sheet.heading(index).to_owned(),
        warnings: sheet.warnings.clone(),
        ..Default::default()
    };
    if times.is_none() && may_be_a_value(&series.name) {
        series
            .warnings
            .push(format!("{:?} is taken as the heading, and not as the first value", series.name));
    }
    let mut values = numbers(&sheet, index)?;
    match times {
        Some((_, times)) if times.len() > 1 => {
            let step_ms;
            (values, step_ms) = align_to_steps(&sheet, times, values)?;
            series.step_seconds = Some(step_ms as f64 / 1000.0);
        }
        _ if sheet.width() > 1 => {
            series.warnings.push("no column is all ISO 8601 or epoch times, so the rows are taken as evenly spaced, oldest first".to_owned());
        }
        _ => {}
    }
    series.values = interpolate(&values)?;
    let missing = values.iter().filter(|value| value.is_none()).count();
    if missing > 0 {
        let missing = count(missing as u64, "missing value");
        series
            .warnings
            .push(format!("{missing} of {} filled in from the values on either side", values.len()));
    }
    Ok(series)
}

/// The row above the first number is the heading, even if it was meant as a value and mistyped.
fn may_be_a_value(heading: &str) -> bool {
    (!heading.is_empty() && MISSING.contains(&heading.to_lowercase().as_str()))
        || heading.parse::<f64>().is_ok()
        || heading.split_whitespace().any(|word| word.starts_with(char::is_numeric))
}

/// Among dated rows, one with no date is a total or a footnote, and must not pass for a value.
fn reject_undated_rows(sheet: &Sheet) -> Result<()> {
    for index in 0..sheet.width() {
        let undated: Vec<_> = sheet.rows.iter().filter(|row| parse_date(row.cell(index)).is_none()).collect();
        if let Some(row) = undated.first().filter(|_| undated.len() * 2 < sheet.rows.len()) {
            let (line, cell) = (row.line, row.cell(index));
            return Err(format!(
                "line {line}: {cell:?} is not a time, as on the other lines; mend or remove the line"
            ));
        }
    }
    Ok(())
}

/// A column's times in milliseconds, if every cell is one.
fn times(sheet: &Sheet, index: usize) -> Option<Vec<i64>> {
    let heading = sheet.heading(index).to_lowercase();
    // Bytes of memory are as large as epoch seconds.
    let may_be_epoch = sheet.width() > 1
        && (["time", "date", "epoch"].iter().any(|word| heading.contains(word))
            || ["t", "ts"].contains(&heading.as_str())
            || (heading.is_empty() && index == 0));
    let read = |row: &Row| match row.cell(index).parse::<f64>() {
        Ok(seconds) if may_be_epoch && (1e9..1e10).contains(&seconds) => {
            Some((seconds * 1000.0).round() as i64)
        }
        Ok(ms) if may_be_epoch && (1e12..1e13).contains(&ms) => Some(ms as i64),
        Ok(_) => None,
        Err(_) => parse_date(row.cell(index)),
    };
    sheet.rows.iter().map(read).collect()
}

fn value_column(sheet: &Sheet, wanted: Option<&str>, time_column: Option<usize>) -> Result<usize> {
    let numeric = |&index: &usize| {
        Some(index) != time_column && sheet.rows.iter().any(|row| looks_numeric(row.cell(index)))
    };
    let candidates: Vec<_> = (0..sheet.width()).filter(numeric).collect();
    let describe = |&index: &usize| format!("{} {}", index + 1, sheet.heading(index)).trim_end().to_owned();
    let choices = candidates.iter().map(describe).collect::<Vec<_>>().join(", ");
    match (wanted.map(str::trim), candidates.as_slice()) {
        (_, []) => Err("it has no column of numbers".to_owned()),
        (None, [only]) => Ok(*only),
        (None, _) => Err(format!("it has several columns of numbers; pick one with --column: {choices}")),
        (Some(wanted), _) => {
            let named = candidates.iter().find(|&&index| sheet.heading(index).eq_ignore_ascii_case(wanted));
            let numbered = || candidates.iter().find(|&&index| wanted.parse() == Ok(index + 1));
            named
                .or_else(numbered)
                .copied()
                .ok_or_else(|| format!("it has no column of numbers {wanted:?}; choose from {choices}"))
        }
    }
}

fn numbers(sheet: &Sheet, index: usize) -> Result<Vec<Option<f64>>> {
    let cells = || sheet.rows.iter().map(|row| normalize_number(row.cell(index)));
    // In 1,234 the comma may as well part thousands, so another cell has to settle it.
    let settles = |cell: String| {
        cell.split_once(',').is_some_and(|(whole, decimals)| whole == "0" || decimals.len() != 3)
    };
    let decimal_comma =
        cells().all(|cell| !cell.contains('.') && cell.matches(',').count() < 2) && cells().any(settles);
    let read = |(row, cell): (&Row, String)| {
        if MISSING.contains(&cell.to_lowercase().as_str()) {
            return Ok(None);
        }
        let number = if decimal_comma { cell.replace(',', ".") } else { cell }.parse().ok();
        number.filter(|number: &f64| number.is_finite()).map(Some).ok_or_else(|| {
            let (line, cell) = (row.line, row.cell(index));
            format!("line {line}: {cell:?} is not a plain number; write it like 1234.5, or remove the line")
        })
    };
    sheet.rows.iter().zip(cells()).map(read).collect()
}

/// Orders the values by time, with a hole for each step that has no row. Also gives the step.
fn align_to_steps(
    sheet: &Sheet,
    times: Vec<i64>,
    values: Vec<Option<f64>>,
) -> Result<(Vec<Option<f64>>, i64)> {
    let mut rows: Vec<_> = times
        .into_iter()
        .zip(values)
        .zip(&sheet.rows)
        .map(|((ms, value), row)| (ms, value, row.line))
        .collect();
    rows.sort_by_key(|&(ms, ..)| ms);
    rows.dedup_by_key(|&mut (ms, value, _)| (ms, value));
    let mut distances: Vec<_> = rows.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
    distances.sort_unstable();
    let step = distances.get(distances.len().saturating_sub(1) / 2).copied().unwrap_or(0).max(1);

    let mut placed = vec![rows[0].1];
    for pair in rows.windows(2) {
        let ((earlier, _, earlier_line), (later, value, line)) = (pair[0], pair[1]);
        let steps = ((later - earlier + step / 2) / step) as usize;
        if steps == 0 || placed.len() + steps > 2 * rows.len() {
            let [distance, usual] = [later - earlier, step].map(|ms| units::duration(ms as f64 / 1000.0));
            let usual = if step > 1 { format!(", and most are {usual} apart") } else { String::new() };
            return Err(format!(
                "lines {earlier_line} and {line} are {distance} apart{usual}; give one series, with evenly spaced times"
            ));
        }
        placed.resize(placed.len() + steps - 1, None);
        placed.push(value);
    }
    Ok((placed, step))
}

/// Draws a straight line across each hole, and holds the nearest value at either end.
fn interpolate(values: &[Option<f64>]) -> Result<Vec<f64>> {
    let known: Vec<_> = values.iter().enumerate().filter_map(|(at, value)| Some((at, (*value)?))).collect();
    let (&(first_at, first), &(_, last)) = known.first().zip(known.last()).ok_or("it has no numbers")?;
    let mut filled = vec![first; first_at];
    for pair in known.windows(2) {
        let ((start, from), (end, to)) = (pair[0], pair[1]);
        filled.push(from);
        // The difference of two finite values can overflow, and a weighted mean cannot.
        let shares = (1..end - start).map(|step| step as f64 / (end - start) as f64);
        filled.extend(
            shares.map(|share| (from * (1.0 - share) + to * share).clamp(from.min(to), from.max(to))),
        );
    }
    filled.resize(values.len(), last);
    Ok(filled)
}
