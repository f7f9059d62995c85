//! Everything that is written for people to read.
//!
//! Text is rendered with its colours, which are stripped on the way out where they are not wanted.

pub(crate) mod chart;
pub(crate) mod csv;
pub(crate) mod table;
pub(crate) mod text;
pub(crate) mod units;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use prost::{Message, Name};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Error, Result};

pub(crate) const PLAIN: Style = Style::new();
pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const DIM: Style = Style::new().dimmed();
pub(crate) const SUCCESS: Style = AnsiColor::Green.on_default();
pub(crate) const WARNING: Style = AnsiColor::Yellow.on_default();
pub(crate) const ERROR: Style = AnsiColor::Red.on_default();
pub(crate) const ACCENT: Style = AnsiColor::Cyan.on_default();

pub(crate) fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Each line is painted by itself, and ends in a newline.
pub(crate) fn paint_lines(style: Style, lines: impl IntoIterator<Item = impl Display>) -> String {
    lines.into_iter().map(|line| paint(style, line) + "\n").collect()
}

/// Columns and rows, if standard output is a terminal that knows them.
pub(crate) fn size() -> Option<(usize, usize)> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    (size.ws_col > 0).then_some((size.ws_col.into(), size.ws_row.into()))
}

pub(crate) fn width() -> Option<usize> {
    size().map(|(columns, _)| columns)
}

/// Writes rendered text to standard output.
pub(crate) fn print(rendered: &str) -> Result {
    write_raw(strip_unwanted_color(rendered).as_bytes())
}

/// Rendered text, without its colours if standard output is to have none.
pub(crate) fn strip_unwanted_color(rendered: &str) -> String {
    match anstream::AutoStream::choice(&io::stdout()) {
        anstream::ColorChoice::Never => anstream::adapter::strip_str(rendered).to_string(),
        _ => rendered.to_owned(),
    }
}

pub(crate) fn write_raw(bytes: &[u8]) -> Result {
    let mut out = io::stdout().lock();
    Ok(out.write_all(bytes).and_then(|()| out.flush())?)
}

/// Writes an answer as one JSON document.
pub(crate) fn print_json<M: Message + Name>(message: &M) -> Result {
    print_json_value(&to_json(message)?)
}

pub(crate) fn print_json_value(value: &serde_json::Value) -> Result {
    write_raw(format!("{value:#}\n").as_bytes())
}

/// Writes one of a stream's messages as a line of JSON.
pub(crate) fn print_json_line<M: Message + Name>(message: &M) -> Result {
    write_raw(format!("{}\n", to_json(message)?).as_bytes())
}

pub(crate) fn to_json<M: Message + Name>(message: &M) -> Result<serde_json::Value> {
    sidelight_proto::json::to_value(message).map_err(Error::failure)
}

pub(crate) fn note(message: impl Display) {
    print_labelled(DIM, "note", message);
}

pub(crate) fn warn(message: impl Display) {
    print_labelled(WARNING.bold(), "warning", message);
}

pub(crate) fn error(message: impl Display) {
    print_labelled(ERROR.bold(), "error", message);
}

fn print_labelled(style: Style, label: &str, message: impl Display) {
    let lines: Vec<_> = message.to_string().lines().map(text::escape).collect();
    let labelled = format!("{} {}\n", paint(style, format!("{label}:")), lines.join("\n"));
    // With standard error closed there is no one left to tell.
    let _ = anstream::stderr().write_all(labelled.as_bytes());
}

/// Ends the process when the reader of its output leaves, so that `logs -f | head` returns
/// without waiting for a quiet task's next line.
pub(crate) fn exit_on_closed_pipe() {
    if io::stdout().is_terminal() {
        return;
    }
    std::thread::spawn(|| {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
        if poll(&mut watched, None).is_ok() && watched[0].revents().contains(PollFlags::ERR) {
            std::process::exit(0);
        }
    });
}

/// Runs work that has no end of its own. An interruption is a success.
pub(crate) async fn until_interrupted(work: impl Future<Output = Result>) -> Result {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        biased;
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        failure = work => failure,
    }
}
