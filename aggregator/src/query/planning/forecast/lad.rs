//! Least-absolute-error regression with a ridge penalty, by iteratively reweighted least squares.

/// Rows to fit, held column by column.
pub(super) struct Problem<const N: usize> {
    columns: [Vec<f64>; N],
    targets: Vec<f64>,
    weights: Vec<f64>,
    total_weight: f64,
}

impl<const N: usize> Problem<N> {
    pub(super) fn with_capacity(rows: usize) -> Self {
        Self {
            columns: std::array::from_fn(|_| Vec::with_capacity(rows)),
            targets: Vec::with_capacity(rows),
            weights: Vec::with_capacity(rows),
            total_weight: 0.0,
        }
    }

    pub(super) fn push(&mut self, features: &[f64; N], target: f64, weight: f64) {
        for (column, feature) in self.columns.iter_mut().zip(features) {
            column.push(*feature);
        }
        self.targets.push(target);
        self.weights.push(weight);
        self.total_weight += weight;
    }

    /// Brings `coefficients` closer to the best fit. `ridge` is the penalty's worth in rows.
    pub(super) fn refine(&self, coefficients: &mut [f64; N], ridge: f64, rounds: usize) {
        let target_size = self.size(&self.targets);
        if target_size.is_nan() || target_size == 0.0 {
            *coefficients = [0.0; N];
            return;
        }
        let penalty = ridge * self.size(&self.weights);
        // A column that dwarfs the target changes slowly, so its rows hold few independent facts.
        let sizes = self.columns.each_ref().map(|column| self.size(column));
        let penalties = sizes.map(|size| penalty * size * (size / target_size).clamp(1.0, 1e6).powi(2));
        for _ in 0..rounds {
            let mut residuals = self.targets.clone();
            for (column, coefficient) in self.columns.iter().zip(*coefficients) {
                residuals.iter_mut().zip(column).for_each(|(residual, x)| *residual -= coefficient * x);
            }
            // Without a floor, a row that happens to fit exactly would pin the solution.
            let floor = (0.05 * self.size(&residuals)).max(1e-6 * target_size);
            let weights: Vec<f64> =
                residuals.iter().zip(&self.weights).map(|(r, w)| w / r.abs().max(floor)).collect();
            let Some(solution) = self.least_squares(&weights, &penalties) else { return };
            *coefficients = solution;
        }
    }

    /// The weighted mean of absolute values.
    fn size(&self, column: &[f64]) -> f64 {
        dot(&column.iter().map(|value| value.abs()).collect::<Vec<_>>(), &self.weights) / self.total_weight
    }

    /// A column with no penalty is all zeros, and gets a coefficient of zero.
    fn least_squares(&self, weights: &[f64], penalties: &[f64; N]) -> Option<[f64; N]> {
        let mut gram = [[0.0; N]; N];
        let mut right = [0.0; N];
        for i in 0..N {
            if penalties[i] == 0.0 {
                gram[i][i] = 1.0;
                continue;
            }
            let weighted: Vec<f64> = self.columns[i].iter().zip(weights).map(|(x, w)| x * w).collect();
            for j in (0..=i).filter(|j| penalties[*j] > 0.0) {
                gram[i][j] = dot(&weighted, &self.columns[j]);
            }
            gram[i][i] += penalties[i];
            right[i] = dot(&weighted, &self.targets);
        }
        solve(gram, right)
    }
}

/// Eight separate sums let the compiler use vector instructions.
pub(super) fn dot(left: &[f64], right: &[f64]) -> f64 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in left.iter().zip(right) {
        sums = [
            sums[0] + a[0] * b[0],
            sums[1] + a[1] * b[1],
            sums[2] + a[2] * b[2],
            sums[3] + a[3] * b[3],
            sums[4] + a[4] * b[4],
            sums[5] + a[5] * b[5],
            sums[6] + a[6] * b[6],
            sums[7] + a[7] * b[7],
        ];
    }
    sums.iter().sum::<f64>() + left_rest.iter().zip(right_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// Solves a positive definite system, given by its lower triangle, by Cholesky's method.
fn solve<const N: usize>(mut matrix: [[f64; N]; N], mut right: [f64; N]) -> Option<[f64; N]> {
    for i in 0..N {
        for j in 0..=i {
            let rest = matrix[i][j] - dot(&matrix[i][..j], &matrix[j][..j]);
            matrix[i][j] = if i == j { rest.sqrt() } else { rest / matrix[j][j] };
        }
        right[i] = (right[i] - dot(&matrix[i][..i], &right[..i])) / matrix[i][i];
    }
    for i in (0..N).rev() {
        right[i] = (right[i] - (i + 1..N).map(|j| matrix[j][i] * right[j]).sum::<f64>()) / matrix[i][i];
    }
    right.iter().all(|value| value.is_finite()).then_some(right)
}
