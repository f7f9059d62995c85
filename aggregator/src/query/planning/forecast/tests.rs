use std::f64::consts::TAU;

use super::*;

/// Seeded noise between -1 and 1.
fn noise(index: usize) -> f64 {
    let seed = fastrand::Rng::with_seed(index as u64).u64(..);
    fastrand::Rng::with_seed(seed).f64() * 2.0 - 1.0
}

fn series(length: usize, value: impl Fn(usize) -> f64) -> Vec<f64> {
    (0..length).map(value).collect()
}

#[track_caller]
fn assert_continues(forecast: &Forecast, from: usize, truth: impl Fn(usize) -> f64, tolerance: f64) {
    assert!(forecast.backtest.is_some() && !forecast.points.is_empty());
    for (point, index) in forecast.points.iter().zip(from..) {
        assert!((point.value - truth(index)).abs() <= tolerance, "{point:?} at {index} for {}", truth(index));
    }
}

#[test]
fn a_daily_rhythm_is_continued_at_any_step() {
    for (step_seconds, horizon) in [(3_600.0, 36), (1_700.0, 5), (900.0, 24)] {
        let truth = |index: usize| 20.0 + 10.0 * (TAU * index as f64 * step_seconds / 86_400.0).sin();
        let history = series(600, |index| truth(index) + 0.5 * noise(index));
        assert_continues(&forecast(&history, step_seconds, horizon), 600, truth, 1.2);
    }
}

#[test]
fn a_job_that_runs_every_few_steps_is_foreseen() {
    let truth = |index: usize| if index.is_multiple_of(17) { 30.0 } else { 2.0 };
    let forecast = forecast(&series(500, |index| truth(index) + 0.2 * noise(index)), 10.0, 20);
    assert_eq!(forecast.cycle_steps, Some(17));
    assert_continues(&forecast, 500, truth, 2.0);
}

#[test]
fn steady_growth_is_continued() {
    let truth = |index: usize| 1e9 + 1e6 * index as f64;
    assert_continues(&forecast(&series(300, truth), 60.0, 12), 300, truth, 5e5);
}

#[test]
fn a_new_level_is_believed() {
    let history = series(600, |index| if index < 585 { 90.0 } else { 25.0 } + noise(index));
    assert_continues(&forecast(&history, 300.0, 12), 600, |_| 25.0, 5.0);
}

#[test]
fn rare_spikes_move_neither_the_forecast_nor_its_band() {
    let history = series(500, |index| if noise(index + 1_000) > 0.96 { 500.0 } else { 5.0 + noise(index) });
    let forecast = forecast(&history, 300.0, 6);
    assert_continues(&forecast, 500, |_| 5.0, 1.0);
    assert!(forecast.points.iter().all(|point| point.band.unwrap()[1] < 10.0), "{forecast:?}");
}

#[test]
fn a_constant_stays_exactly_so() {
    for level in [0.0, 0.1, -7.0, 1e300, f64::MAX, 1e-310] {
        let forecast = forecast(&[level; 100], 60.0, 5);
        assert_eq!(forecast.points, [Estimate { value: level, band: Some([level; 2]) }; 5]);
        assert_eq!(forecast.backtest.unwrap().relative_error(), None);
    }
}

#[test]
fn holes_are_not_zeros_and_time_passes_in_them() {
    let truth = |index: usize| 50.0 + 10.0 * (TAU * index as f64 / 24.0).sin();
    let is_hole = |index: usize| index % 7 == 3 || (200..260).contains(&index) || index >= 396;
    let history =
        series(400, |index| if is_hole(index) { f64::NAN } else { truth(index) + 0.3 * noise(index) });
    let forecast = forecast(&history, 3_600.0, 6);
    assert_eq!(forecast.stale_steps, 5);
    assert_continues(&forecast, 400, truth, 1.0);
}

#[test]
fn a_short_history_is_repeated_and_not_called_tested() {
    assert!(forecast(&[f64::NAN; 9], 60.0, 3).points.is_empty());
    assert_eq!(forecast(&[4.0], 60.0, 2).points, [Estimate { value: 4.0, band: None }; 2]);
    let short = forecast(&[1.0, 2.0, 3.0], 60.0, 4);
    assert_eq!(short.backtest, None);
    assert_eq!(short.points[0], Estimate { value: 2.0, band: Some([1.0, 3.0]) });
    assert_eq!(short.points[3], Estimate { value: 2.0, band: Some([0.0, 4.0]) });
    assert!(forecast(&series(71, noise), 60.0, 12).backtest.is_none());
    assert!(forecast(&series(72, noise), 60.0, 12).backtest.is_some());
}

#[test]
fn the_backtest_finds_no_skill_where_there_can_be_none() {
    let walk: Vec<f64> = (0..1_000)
        .scan(100.0, |level, index| {
            *level += noise(index);
            Some(*level)
        })
        .collect();
    let score = forecast(&walk, 300.0, 4).backtest.unwrap();
    assert!((0.97..1.15).contains(&score.relative_error().unwrap()), "{score:?}");
    assert!((72.0..88.0).contains(&score.percent_within_band()), "{score:?}");
}

#[test]
fn the_band_of_even_noise_is_its_middle_eight_tenths() {
    let forecast = forecast(&series(1_000, |index| 10.0 + noise(index)), 300.0, 3);
    assert!((forecast.backtest.unwrap().mean_absolute_error() - 0.5).abs() < 0.06);
    for [lower, upper] in forecast.points.iter().map(|point| point.band.unwrap()) {
        assert!((lower - 9.2).abs() < 0.3 && (upper - 10.8).abs() < 0.3, "{lower} to {upper}");
    }
}

#[test]
fn no_feature_reads_past_its_origin() {
    let values = series(400, |index| noise(index) + if index % 5 == 0 { 9.0 } else { 0.0 });
    let rows = |values: &[f64]| {
        let mut features = Features::new(values, 3_600.0, 60);
        features.find_cycle(300);
        (1..=60).map(|lead| features.row(&features.origin(299).unwrap(), lead)).collect::<Vec<_>>()
    };
    assert_eq!(rows(&values), rows(&values[..300]));
}

#[test]
fn any_series_gives_ordered_finite_points_that_keep_its_sign() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..150 {
        let palette = [0.0, 0.0, 1.0, random.f64(), 1e-300, 1e18, f64::MAX, f64::NAN, f64::INFINITY, -3.0];
        let (from, kinds) = (random.usize(..7), random.usize(1..5));
        let mut history = vec![0.5];
        for _ in 0..random.usize(..30) {
            history.extend(std::iter::repeat_n(palette[from + random.usize(..kinds)], random.usize(1..8)));
        }
        let horizon = random.usize(1..16);
        let forecast = forecast(&history, [0.001, 60.0, 20_000.0, 1e9][random.usize(..4)], horizon);
        assert_eq!(forecast.points.len(), horizon);
        for point in forecast.points {
            let [lower, upper] = point.band.unwrap_or([point.value; 2]);
            assert!(
                lower.is_finite() && upper.is_finite() && (lower..=upper).contains(&point.value),
                "{history:?}"
            );
            assert!(lower >= 0.0 || history.contains(&-3.0), "{history:?}");
        }
    }
}
