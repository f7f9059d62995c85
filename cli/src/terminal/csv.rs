//! CSV for spreadsheets and scripts.

use super::text::escape;
use crate::error::{Error, Result};

/// Writes rows to standard output. The first is the header.
pub(crate) fn print<R: IntoIterator<Item = String>>(rows: impl IntoIterator<Item = R>) -> Result {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row)).map_err(Error::failure)?;
    super::write_raw(&writer.into_inner().map_err(Error::failure)?)
}

/// A task's name must not run as a formula when the file is opened in a spreadsheet.
pub(crate) fn text(text: &str) -> String {
    let guard = if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", escape(text))
}

/// An empty field for a figure that is unknown.
pub(crate) fn optional(figure: Option<impl ToString>) -> String {
    figure.map(|figure| figure.to_string()).unwrap_or_default()
}
