//! Turns evidence into recommendations and their reasons. `docs/forecast.md` lists the rules.

use sidelight_mesos::resources::MEGABYTE;
use sidelight_proto::v1::Resize;

use crate::model::display::{bytes, cores};

/// Added to what was measured.
const MARGIN_PERCENT: f64 = 15.0;
/// A smaller change is not worth a deployment, and would make advice flap.
const TOLERANCE: f64 = 0.1;
/// The least that Mesos gives a task.
const MIN_CORES: f64 = 0.01;
const MIN_BYTES: f64 = 32.0 * MEGABYTE;
/// From this share of throttled periods, measured use understates need, so CPU is not lowered.
const SOME_THROTTLING_PERCENT: f64 = 5.0;
/// From this share, it is raised by a quarter.
const HEAVY_THROTTLING_PERCENT: f64 = 25.0;
/// A size that was killed for memory grows by a fifth, and by no less than this.
const MIN_OOM_RAISE_BYTES: f64 = 100.0 * MEGABYTE;

/// What is known of the CPU of one instance, in cores.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CpuEvidence {
    pub(super) allocated: f64,
    /// Over time and over all instances.
    pub(super) p95: f64,
    pub(super) throttled_percent: f64,
}

/// What is known of the memory of one instance, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MemoryEvidence {
    pub(super) allocated: f64,
    pub(super) peak: f64,
    pub(super) oom_kills: usize,
    /// The largest ceiling at which an instance was killed.
    pub(super) killed_at: f64,
}

/// The most that is expected over the horizon, and how that was found.
#[derive(Clone, Debug)]
pub(super) struct Demand {
    pub(super) amount: f64,
    /// Follows the amount in a sentence.
    pub(super) basis: String,
}

/// One thing that the agents must have room for.
pub(super) struct Need {
    pub(super) amount: f64,
    /// That of all the agents now.
    pub(super) capacity: f64,
    /// Begins a sentence.
    pub(super) what: String,
}

pub(super) fn cpu(evidence: CpuEvidence, instances: u32, span: &str) -> Resize {
    let CpuEvidence { allocated, p95, throttled_percent } = evidence;
    let mut wanted = with_margin(p95);
    let mut reason = format!(
        "Over {span}, an instance used at most {} for 95% of the time; with {MARGIN_PERCENT}% to spare that is {}.",
        cores(p95),
        cores(wanted)
    );
    let throttled = format!("It was throttled in {throttled_percent:.0}% of periods, which hides demand");
    if throttled_percent >= HEAVY_THROTTLING_PERCENT && wanted < 1.25 * allocated {
        wanted = 1.25 * allocated;
        reason += &format!(" {throttled}, so its size is raised by a quarter.");
    } else if throttled_percent >= SOME_THROTTLING_PERCENT && wanted < allocated {
        wanted = allocated;
        reason += &format!(" {throttled}, so its size is not lowered.");
    } else if wanted < MIN_CORES {
        reason += &format!(" Mesos gives no less than {}.", cores(MIN_CORES));
    }
    resize(allocated, round_up(wanted.max(MIN_CORES) * 100.0) / 100.0, instances, reason)
}

pub(super) fn memory(evidence: MemoryEvidence, instances: u32, span: &str) -> Resize {
    let MemoryEvidence { allocated, peak, oom_kills, killed_at } = evidence;
    let mut wanted = with_margin(peak);
    let mut reason = format!(
        "Over {span}, the highest RSS of any instance was {}; with {MARGIN_PERCENT}% to spare that is {}.",
        bytes(peak),
        bytes(wanted)
    );
    if oom_kills > 0 {
        let raised = (1.2 * killed_at).max(killed_at + MIN_OOM_RAISE_BYTES);
        wanted = wanted.max(raised);
        let runs = if oom_kills == 1 { "1 run was".into() } else { format!("{oom_kills} runs were") };
        reason += &format!(
            " {runs} killed out of memory at {}, which calls for {} or more.",
            bytes(killed_at),
            bytes(raised)
        );
    } else if wanted < MIN_BYTES {
        reason += &format!(" Mesos gives no less than {}.", bytes(MIN_BYTES));
    }
    resize(allocated, round_up(wanted.max(MIN_BYTES) / MEGABYTE) * MEGABYTE, instances, reason)
}

fn resize(current: f64, mut recommended: f64, instances: u32, mut reason: String) -> Resize {
    if recommended != current && (recommended - current).abs() <= TOLERANCE * current {
        recommended = current;
        reason += " The present size is within 10% of that, so it stays.";
    }
    let freed = ((current - recommended) * f64::from(instances) * 1e3).round() / 1e3;
    Resize { current: Some(current), recommended: Some(recommended), freed: Some(freed), reason }
}

/// How many instances of `size` cores carry the demand at the target.
pub(super) fn instances(current: u32, size: f64, demand: &Demand, target_percent: f64) -> (u32, String) {
    let exact = demand.amount / (size * target_percent / 100.0);
    let mut recommended = round_up(exact).max(1.0) as u32;
    let mut reason = format!(
        "The app needs up to {}, {}. At {target_percent}% of {} each, that fills {exact:.1} instances.",
        cores(demand.amount),
        demand.basis,
        cores(size)
    );
    let is_near = (exact - f64::from(current)).abs() <= TOLERANCE * f64::from(current);
    if recommended != current && is_near && demand.amount <= size * f64::from(current) {
        recommended = current;
        reason += " The present number is within 10% of that, so it stays.";
    }
    (recommended, reason)
}

/// How many agents of the present mean size meet the largest need.
pub(super) fn agents(current: u32, needs: &[Need]) -> Option<(u32, String)> {
    let filled = |need: &Need| f64::from(current) * need.amount / need.capacity;
    let largest =
        needs.iter().filter(|need| need.capacity > 0.0).max_by(|a, b| filled(a).total_cmp(&filled(b)))?;
    let reason = format!(
        "{}. That fills {:.1} agents of the present mean size, and nothing else needs more. \
         Placement constraints and spares for failures are not counted.",
        largest.what,
        filled(largest)
    );
    Some((round_up(filled(largest)).max(1.0) as u32, reason))
}

fn with_margin(amount: f64) -> f64 {
    amount * (1.0 + MARGIN_PERCENT / 100.0)
}

/// An amount that is whole but for rounding error stays as it is.
fn round_up(amount: f64) -> f64 {
    (amount - 1e-6).ceil()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_follows_the_percentile_unless_throttling_hides_demand() {
        for (p95, throttled_percent, recommended, freed, words) in [
            (0.2, 0.0, 0.23, 2.31, "15% to spare"),
            (0.8, 0.0, 1.0, 0.0, "within 10%"),
            (0.0, 0.0, 0.01, 2.97, "no less than 0.01"),
            (0.2, 8.0, 1.0, 0.0, "not lowered"),
            (1.0, 60.0, 1.25, -0.75, "throttled in 60%"),
            (2.0, 60.0, 2.3, -3.9, "2.3 cores"),
        ] {
            let advice = cpu(CpuEvidence { allocated: 1.0, p95, throttled_percent }, 3, "2 h");
            assert_eq!((advice.recommended, advice.freed), (Some(recommended), Some(freed)), "{advice:?}");
            assert!(advice.reason.contains(words), "{advice:?}");
        }
    }

    #[test]
    fn memory_follows_the_peak_and_grows_after_a_kill() {
        for (peak, killed_at, recommended) in
            [(200.0, 0.0, 230.0), (3.0, 0.0, 32.0), (10.0, 128.0, 228.0), (10.0, 1000.0, 1200.0)]
        {
            let evidence = MemoryEvidence {
                allocated: 1000.0 * MEGABYTE,
                peak: peak * MEGABYTE,
                oom_kills: usize::from(killed_at > 0.0),
                killed_at: killed_at * MEGABYTE,
            };
            assert_eq!(memory(evidence, 1, "2 h").recommended, Some(recommended * MEGABYTE));
        }
    }

    #[test]
    fn instances_carry_the_demand_without_flapping_or_going_to_zero() {
        for (amount, target, recommended) in
            [(7.0, 50.0, 14), (5.3, 50.0, 10), (2.1, 70.0, 3), (0.0, 70.0, 1), (10.5, 100.0, 11)]
        {
            let demand = Demand { amount, basis: "by the forecast".into() };
            assert_eq!(instances(10, 1.0, &demand, target).0, recommended, "{amount}");
        }
    }

    #[test]
    fn agents_meet_the_largest_need() {
        let need = |amount, capacity, what: &str| Need { amount, capacity, what: what.into() };
        let (count, reason) =
            agents(10, &[need(8.0, 80.0, "CPU"), need(41.0, 100.0, "Memory"), need(0.0, 0.0, "GPU")])
                .unwrap();
        assert_eq!(count, 5);
        assert!(reason.starts_with("Memory. That fills 4.1 agents"), "{reason}");
    }
}
