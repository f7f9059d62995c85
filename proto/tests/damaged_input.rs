//! Times, durations and addresses, damaged at random.

mod checks;
#[path = "../../tests/src/fuzz.rs"]
mod fuzz;

use fuzz::fuzz;

#[test]
fn a_damaged_time_or_duration_is_refused_or_within_range() {
    let samples =
        ["1h30m", "1.5 days ago", "-90m", "30", "2026-03-01", "2026-03-01T12:00:00.5+02:00", "1798187527.5"];
    fuzz("settings", &samples, checks::time);
}

#[test]
fn a_damaged_address_is_refused_or_reads_back_as_itself() {
    let samples =
        ["box", "box:7450", "https://box.example:443/", "[::1]:80", "http://user:secret@box", "a,b:1"];
    fuzz("settings", &samples, checks::address);
}
