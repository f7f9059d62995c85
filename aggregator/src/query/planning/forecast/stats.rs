//! Small statistics that skip holes, which are NaN.

/// A longer window is thinned to this many values, so that a fine step costs no more than a coarse one.
const MAX_WINDOW_VALUES: usize = 25;

/// The median of at most [`MAX_WINDOW_VALUES`] values, or NaN if all are holes.
pub(super) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut sorted = [f64::NAN; MAX_WINDOW_VALUES];
    let mut count = 0;
    for mut value in values.filter(|value| !value.is_nan()).take(MAX_WINDOW_VALUES) {
        // This insertion compiles to no branches, which on so few values beats a library sort.
        for slot in &mut sorted[..count] {
            let old = *slot;
            *slot = if value < old { value } else { old };
            value = if old > value { old } else { value };
        }
        sorted[count] = value;
        count += 1;
    }
    (sorted[count.saturating_sub(1) / 2] + sorted[count / 2]) / 2.0
}

/// The mean, or NaN if all values are holes.
pub(super) fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values
        .filter(|value| !value.is_nan())
        .fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// The `length` values that end at `end`, newest first, evenly thinned.
pub(super) fn window(values: &[f64], end: usize, length: usize) -> impl Iterator<Item = f64> {
    let mut stride = length.div_ceil(MAX_WINDOW_VALUES).max(1);
    // A stride that divides a common cycle would see only one phase of it.
    while stride > 3 && [2, 3, 5].iter().any(|factor| stride.is_multiple_of(*factor)) {
        stride += 1;
    }
    values[(end + 1).saturating_sub(length)..=end].iter().rev().step_by(stride).copied()
}

/// The interpolated quantile of values that hold no holes, or NaN of none. It reorders them.
pub(crate) fn quantile(values: &mut [f64], share: f64) -> f64 {
    if values.is_empty() {
        return f64::NAN;
    }
    let position = share * (values.len() - 1) as f64;
    let (_, below, rest) = values.select_nth_unstable_by(position as usize, f64::total_cmp);
    let fraction = position - (position as usize) as f64;
    if fraction == 0.0 {
        return *below;
    }
    *below + fraction * (rest.iter().copied().fold(f64::INFINITY, f64::min) - *below)
}

/// Running sums, for the mean of any range in constant time.
pub(super) struct Sums(Vec<(f64, f64)>);

impl Sums {
    pub(super) fn new(values: impl Iterator<Item = f64>) -> Self {
        let mut total = (0.0, 0.0);
        let mut sums = vec![total];
        for value in values {
            if !value.is_nan() {
                total = (total.0 + value, total.1 + 1.0);
            }
            sums.push(total);
        }
        Self(sums)
    }

    /// The mean of the `length` values that end at `end`, or NaN if all are holes.
    pub(super) fn mean(&self, end: usize, length: usize) -> f64 {
        let (from, to) = (self.0[(end + 1).saturating_sub(length)], self.0[end + 1]);
        (to.0 - from.0) / (to.1 - from.1)
    }
}
