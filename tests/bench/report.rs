//! The table that a run prints.

use std::fmt;
use std::time::Duration;

#[derive(Default)]
pub(crate) struct Report {
    rows: Vec<Row>,
    peers: Vec<String>,
}

pub(crate) struct Row {
    pub(crate) what: String,
    pub(crate) sidelight: String,
    /// The peer's figure, if the row has one.
    pub(crate) beside: String,
    pub(crate) goal: &'static str,
    pub(crate) met: bool,
}

impl Report {
    pub(crate) fn add(&mut self, row: Row) {
        eprintln!("{row}");
        self.rows.push(row);
    }

    /// Notes a peer's name and version.
    pub(crate) fn peer(&mut self, version: String) {
        self.peers.push(version);
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Row { what, sidelight, beside, goal, met } = self;
        let verdict = match met {
            _ if goal.is_empty() => "",
            true => "yes",
            false => "**no**",
        };
        write!(f, "| {what} | {sidelight} | {beside} | {goal} | {verdict} |")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| What | Sidelight | Beside | Goal | Met |\n|---|---|---|---|---|")?;
        self.rows.iter().try_for_each(|row| writeln!(f, "{row}"))?;
        self.peers.iter().try_for_each(|peer| write!(f, "\nPeer: {peer}"))
    }
}

/// The time, in milliseconds, that this share of the times does not pass.
pub(crate) fn quantile_ms(times: &mut [Duration], share: f64) -> f64 {
    times.sort_unstable();
    let rank = (times.len() as f64 * share).ceil() as usize;
    times.get(rank.max(1) - 1).map_or(f64::NAN, |time| time.as_secs_f64() * 1e3)
}
