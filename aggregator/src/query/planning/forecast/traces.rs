//! The forecaster on public CPU traces, beside a plain least-absolute-error regression.

use std::path::PathBuf;

use rustix::time::{ClockId, clock_gettime};

use super::backtest::Score;
use super::features::Features;
use super::forecast;
use super::lad::{Problem, dot};
use super::model::Model;

const STEP_SECONDS: f64 = 300.0;
const HOUR: usize = 12;
const DAY: usize = 288;

struct Trace {
    name: String,
    values: Vec<f64>,
    /// The other columns hold memory, network, disk and cycles per instruction.
    is_cpu: bool,
}

impl Trace {
    /// Evenly spread from the end of the fourth day to an hour before the end.
    fn origins(&self, count: usize) -> Vec<usize> {
        (0..count).map(|nth| 4 * DAY + nth * (self.values.len() - 1 - HOUR - 4 * DAY) / (count - 1)).collect()
    }

    /// The 14 days, or fewer, that end at `origin`.
    fn history(&self, origin: usize) -> &[f64] {
        &self.values[(origin + 1).saturating_sub(14 * DAY)..=origin]
    }
}

fn traces() -> Vec<Trace> {
    let folder = sidelight_test_support::required("SIDELIGHT_PUBLIC_DATA");
    let mut traces = Vec::new();
    for entry in std::fs::read_dir(PathBuf::from(folder).join("traces")).unwrap() {
        let path = entry.unwrap().path();
        let text = std::fs::read_to_string(&path).unwrap();
        let columns =
            text.lines().next().unwrap().split(',').enumerate().filter(|(_, name)| *name != "timestamp");
        for (nth, (column, name)) in columns.enumerate() {
            let cell = |line: &str| line.split(',').nth(column).unwrap().parse().unwrap_or(f64::NAN);
            traces.push(Trace {
                name: format!("{} {name}", path.file_stem().unwrap().display()),
                values: text.lines().skip(1).map(cell).collect(),
                is_cpu: nth == 0,
            });
        }
    }
    traces.sort_by(|a, b| a.name.cmp(&b.name));
    traces
}

/// For each lead, a regression on recent values, recent means and the values a day earlier.
struct Peer(Vec<[f64; 12]>);

impl Peer {
    fn row(values: &[f64], now: usize, lead: usize) -> [f64; 12] {
        let mean =
            |end: usize, length: usize| values[end + 1 - length..=end].iter().sum::<f64>() / length as f64;
        let (last, target) = (values[now], now + lead);
        let recent =
            [values[now - 1], values[now - 2], values[now - 3], values[now - 5], values[target - HOUR]];
        let means = [mean(now, 6), mean(now, 12), mean(now, 48)];
        let day_ago = [values[now - DAY], values[target - DAY], mean(target - DAY + 2, 5)];
        let mut row = [1.0; 12];
        for (cell, value) in row.iter_mut().zip(recent.iter().chain(&means).chain(&day_ago)) {
            *cell = value - last;
        }
        row
    }

    fn fit(values: &[f64]) -> Self {
        let fit = |lead: usize| {
            let mut problem = Problem::with_capacity(values.len());
            for now in DAY + 2..values.len() - lead {
                problem.push(&Self::row(values, now, lead), values[now + lead] - values[now], 1.0);
            }
            let mut coefficients = [0.0; 12];
            problem.refine(&mut coefficients, 1e-4, 15);
            coefficients
        };
        Self((1..=HOUR).map(fit).collect())
    }

    fn predict(&self, values: &[f64], now: usize, lead: usize) -> f64 {
        (values[now] + dot(&self.0[lead - 1], &Self::row(values, now, lead))).max(0.0)
    }
}

fn geometric_mean<'a>(scores: impl IntoIterator<Item = &'a Score>) -> f64 {
    super::stats::mean(scores.into_iter().map(|score| score.relative_error().unwrap().ln())).exp()
}

/// Both sides are fitted once, on the first four days, to keep this quick in an unoptimised build.
#[test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
fn the_model_beats_a_plain_regression_on_public_traces() {
    let traces = traces();
    let leads: Vec<usize> = (1..=HOUR).collect();
    let mut scores = Vec::new();
    for trace in traces.iter().filter(|trace| trace.is_cpu) {
        let mut features = Features::new(&trace.values, STEP_SECONDS, HOUR);
        let mut model = Model::new(HOUR);
        features.find_cycle(4 * DAY);
        model.fit(&features, 4 * DAY);
        let peer = Peer::fit(&trace.values[..4 * DAY]);
        let (mut ours, mut theirs) = (Score::default(), Score::default());
        for now in trace.origins(96) {
            let origin = features.origin(now).unwrap();
            for (value, lead) in model.predict(&features, &origin, &leads).into_iter().zip(1..) {
                let outcome = trace.values[now + lead];
                ours.add(outcome, origin.value, value, false);
                theirs.add(outcome, origin.value, peer.predict(&trace.values, now, lead), false);
            }
        }
        scores.push((ours, theirs));
    }
    let (ours, theirs): (Vec<_>, Vec<_>) = scores.into_iter().unzip();
    let (ours, theirs) = (geometric_mean(&ours), geometric_mean(&theirs));
    assert!(ours <= theirs && ours < 0.7, "{ours:.3} beside {theirs:.3}");
}

#[test]
#[ignore = "needs SIDELIGHT_PUBLIC_DATA"]
fn the_band_holds_about_eight_outcomes_in_ten_on_public_traces() {
    let traces = traces();
    let within = |trace: &Trace| {
        forecast(trace.history(7 * DAY), STEP_SECONDS, HOUR).backtest.unwrap().percent_within_band()
    };
    let percent = super::stats::mean(traces.iter().filter(|trace| trace.is_cpu).map(within));
    assert!((70.0..=90.0).contains(&percent), "{percent:.1}%");
}

/// Our score and the peer's over the whole hour, then the same for its last step alone.
fn compare(trace: &Trace, origins: usize) -> [Score; 4] {
    let mut scores = [Score::default(); 4];
    for now in trace.origins(origins) {
        let peer = Peer::fit(trace.history(now));
        for (point, lead) in forecast(trace.history(now), STEP_SECONDS, HOUR).points.into_iter().zip(1..) {
            let (outcome, [lower, upper]) = (trace.values[now + lead], point.band.unwrap());
            for pair in scores.chunks_mut(2).take(if lead == HOUR { 2 } else { 1 }) {
                pair[0].add(outcome, trace.values[now], point.value, (lower..=upper).contains(&outcome));
                pair[1].add(outcome, trace.values[now], peer.predict(&trace.values, now, lead), false);
            }
        }
    }
    scores
}

/// Unlike the wall clock, this does not count what else the machine is doing.
fn cpu_milliseconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

#[test]
#[ignore = "refits at every origin, so it needs an optimised build"]
fn score_table() {
    let traces = traces();
    let origins = std::env::var("SIDELIGHT_FORECAST_ORIGINS").map_or(48, |count| count.parse().unwrap());
    println!("| Series | Sidelight | Regression | Sidelight, last step | Regression, last step | In band |");
    for is_cpu in [true, false] {
        let mut rows = Vec::new();
        for trace in traces.iter().filter(|trace| trace.is_cpu == is_cpu) {
            let scores = compare(trace, origins);
            let cells = scores.map(|score| format!("{:.2}", geometric_mean([&score]))).join(" | ");
            println!("| {} | {cells} | {:.0}% |", trace.name, scores[0].percent_within_band());
            rows.push(scores);
        }
        let means = [0, 1, 2, 3].map(|column| geometric_mean(rows.iter().map(|row| &row[column])));
        let within = super::stats::mean(rows.iter().map(|row| row[0].percent_within_band()));
        println!("| **Mean** | {} | {within:.0}% |", means.map(|mean| format!("{mean:.3}")).join(" | "));
        assert!(!is_cpu || (means[0] <= means[1] && (70.0..=90.0).contains(&within)));
    }
    let longest = traces.iter().max_by_key(|trace| trace.values.len()).unwrap();
    for step_minutes in [5, 1] {
        let values: Vec<f64> =
            longest.values.iter().copied().cycle().take(14 * 1_440 / step_minutes).collect();
        let time = |_| {
            let start = cpu_milliseconds();
            std::hint::black_box(forecast(&values, 60.0 * step_minutes as f64, 60 / step_minutes));
            cpu_milliseconds() - start
        };
        println!(
            "14 days at {step_minutes} min: {:.1} ms of CPU, median of 15",
            super::stats::median((0..15).map(time))
        );
    }
}
