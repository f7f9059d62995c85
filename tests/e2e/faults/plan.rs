//! The seeded order of a run's faults.

use fastrand::Rng;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

pub(crate) fn seed() -> u64 {
    setting("SIDELIGHT_FAULT_SEED").unwrap_or(1)
}

/// Every kind once in a shuffled order, again and again.
pub(crate) fn shuffled<F: Clone>(mut kinds: Vec<F>, rng: &mut Rng) -> Vec<F> {
    let count = setting("SIDELIGHT_FAULTS").map_or(kinds.len(), |count| count as usize);
    let shuffled = || {
        rng.shuffle(&mut kinds);
        kinds.clone()
    };
    std::iter::repeat_with(shuffled).flatten().take(count).collect()
}
