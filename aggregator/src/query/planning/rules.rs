//! Turns evidence into recommendations and their reasons. `README.md` lists the rules.

use sidelight_mesos::resources::MEGABYTE;
use sidelight_proto::v1::Resize;

use crate::model::display::{bytes, cores};
use crate::model::{AdviceConfig, Distribution};

/// A smaller change is not worth a deployment, and would make advice flap.
const TOLERANCE: f64 = 0.1;
/// From this share of throttled periods, measured use understates need, so CPU is not lowered.
const SOME_THROTTLING_PERCENT: f64 = 5.0;
/// From this share, it is raised by a quarter.
const HEAVY_THROTTLING_PERCENT: f64 = 25.0;
/// A size that was killed for memory grows by a fifth, and one that was short of it doubles. Each grows by no less than this.
const MIN_OOM_RAISE_BYTES: f64 = 100.0 * MEGABYTE;

/// What is known of the CPU of one instance, in cores.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CpuEvidence {
    pub(super) allocated: f64,
    /// Over time and over all instances.
    pub(super) p95: f64,
    /// The most that any instance used over its first minute.
    pub(super) start_up: f64,
    pub(super) throttled_percent: f64,
}

/// What is known of the memory of one instance, in bytes.
pub(super) struct MemoryEvidence {
    pub(super) allocated: f64,
    pub(super) peak: f64,
    pub(super) kind: PeakKind,
    /// No run had the kernel's high-water mark.
    pub(super) may_miss_spikes: bool,
    /// The kernel kills it at a limit.
    pub(super) is_limited: bool,
    /// The runs that were killed for memory, and the largest size among them. The same for a shortage is next.
    pub(super) killed: (usize, f64),
    pub(super) short: (usize, f64),
    pub(super) peaks_of_runs: Vec<f64>,
}

/// What a peak was read from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PeakKind {
    WorkingSet,
    HighWaterMark,
    Rss,
    /// It counts a page once for each process that has it.
    RssOfProcesses,
}

impl MemoryEvidence {
    pub(super) fn has_lacked_memory(&self) -> bool {
        self.killed.0 + self.short.0 > 0
    }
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

/// `levels` are those of the app's instances, and `span` says what the evidence is from.
pub(super) fn cpu(
    evidence: CpuEvidence,
    levels: &Distribution,
    settings: &AdviceConfig,
    instances: u32,
    span: &str,
) -> Resize {
    let CpuEvidence { allocated, p95, start_up, throttled_percent } = evidence;
    let (headroom, mut wanted) = (settings.headroom_percent, settings.with_headroom(p95));
    let mut reason = format!(
        "Over {span}, an instance used at most {} for 95% of the time; with {headroom}% to spare that is {}.",
        cores(p95),
        cores(wanted)
    );
    if wanted < start_up.min(allocated) {
        wanted = start_up.min(allocated);
        reason +=
            &format!(" It needs {} to start as quickly as it has, over its first minute.", cores(wanted));
    }
    let throttled = format!("It was throttled in {throttled_percent:.0}% of periods, which hides demand");
    if throttled_percent >= HEAVY_THROTTLING_PERCENT && wanted < 1.25 * allocated {
        wanted = 1.25 * allocated;
        reason += &format!(" {throttled}, so its size is raised by a quarter.");
    } else if throttled_percent >= SOME_THROTTLING_PERCENT && wanted < allocated {
        wanted = allocated;
        reason += &format!(" {throttled}, so its size is not lowered.");
    }
    if wanted < settings.min_cpus {
        reason += &format!(" The floor is {}.", cores(settings.min_cpus));
    }
    let wanted = round_up(wanted.max(settings.min_cpus) * 100.0) / 100.0;
    let mut resize = resize(allocated, wanted, settings.min_cpus, instances, reason);
    let share = 100.0 * levels.share_above(resize.recommended()).unwrap_or(0.0);
    resize.reason += &format!(" Its instances used more than that for {share:.1}% of their time.");
    Resize { exceeded_percent: Some(share), ..resize }
}

pub(super) fn memory(
    evidence: &MemoryEvidence,
    settings: &AdviceConfig,
    instances: u32,
    span: &str,
) -> Resize {
    let &MemoryEvidence { allocated, peak, kind, .. } = evidence;
    let (headroom, mut wanted) = (settings.headroom_percent, settings.with_headroom(peak));
    let what = match kind {
        PeakKind::WorkingSet => "working set",
        PeakKind::HighWaterMark => "memory, with page cache,",
        PeakKind::Rss | PeakKind::RssOfProcesses => "RSS",
    };
    let bound = if evidence.may_miss_spikes { "at least " } else { "" };
    let mut reason = format!(
        "Over {span}, the highest {what} of any instance was {bound}{}; with {headroom}% to spare that is {}.",
        bytes(peak),
        bytes(wanted)
    );
    let mut least = settings.min_memory_bytes;
    if kind == PeakKind::RssOfProcesses && wanted > allocated {
        wanted = allocated;
        reason += " That counts a page once for each process that shares it, so its size is not raised.";
    } else {
        least = least.max(peak);
    }
    for ((count, size), factor, trouble) in
        [(evidence.killed, 1.2, "killed out of memory"), (evidence.short, 2.0, "short of memory")]
    {
        if count > 0 {
            let raised = (factor * size).max(size + MIN_OOM_RAISE_BYTES);
            least = least.max(raised);
            let runs = if count == 1 { "1 run was".into() } else { format!("{count} runs were") };
            reason += &format!(
                " {runs} {trouble} with {} allocated, which calls for {} or more.",
                bytes(size),
                bytes(raised)
            );
        }
    }
    if wanted.max(least) < allocated && evidence.has_lacked_memory() {
        least = allocated;
        reason += " It is not lowered while that is in the lookback.";
    } else if wanted.max(least) < allocated && evidence.may_miss_spikes && evidence.is_limited {
        least = allocated;
        reason += " With no high-water mark from the kernel a spike may have been missed, so its size is not lowered.";
    } else if wanted < least && least == settings.min_memory_bytes {
        reason += &format!(" The floor is {}.", bytes(least));
    }
    let mut resize =
        resize(allocated, round_up(wanted.max(least) / MEGABYTE) * MEGABYTE, least, instances, reason);
    let (above, all) = (
        evidence.peaks_of_runs.iter().filter(|it| **it > resize.recommended()).count(),
        evidence.peaks_of_runs.len(),
    );
    if all > 0 {
        resize.reason += &format!(" {above} of its {all} measured runs went over that.");
        resize.exceeded_percent = Some(100.0 * above as f64 / all as f64);
    }
    resize
}

/// The present size stays if it is near enough, and no less than `least`.
fn resize(current: f64, mut recommended: f64, least: f64, instances: u32, mut reason: String) -> Resize {
    if recommended != current && current >= least && (recommended - current).abs() <= TOLERANCE * current {
        recommended = current;
        reason += " The present size is within 10% of that, so it stays.";
    }
    let freed = (instances > 0).then(|| ((current - recommended) * f64::from(instances) * 1e3).round() / 1e3);
    Resize { current: Some(current), recommended: Some(recommended), freed, reason, exceeded_percent: None }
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
pub(super) fn agents(current: u32, needs: &[Need], spares: u32) -> Option<(u32, String)> {
    let filled = |need: &Need| f64::from(current) * need.amount / need.capacity;
    let largest =
        needs.iter().filter(|need| need.capacity > 0.0).max_by(|a, b| filled(a).total_cmp(&filled(b)))?;
    let reason = format!(
        "{}. That fills {:.1} agents of the present mean size, and nothing else needs more. \
         Placement constraints are not counted, and {spares} spare agents are added.",
        largest.what,
        filled(largest)
    );
    Some((round_up(filled(largest)).max(1.0) as u32 + spares, reason))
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
            (0.0, 0.0, 0.01, 2.97, "The floor is 0.01"),
            (0.2, 8.0, 1.0, 0.0, "not lowered"),
            (1.0, 60.0, 1.25, -0.75, "throttled in 60%"),
            (2.0, 60.0, 2.3, -3.9, "2.3 cores"),
        ] {
            let evidence = CpuEvidence { allocated: 1.0, p95, start_up: 0.0, throttled_percent };
            let advice = cpu(evidence, &Distribution::default(), &AdviceConfig::default(), 3, "2 h");
            assert_eq!((advice.recommended, advice.freed), (Some(recommended), Some(freed)), "{advice:?}");
            assert!(advice.reason.contains(words), "{advice:?}");
        }
    }

    #[test]
    fn memory_follows_the_peak_and_grows_after_a_kill() {
        for (allocated, peak, killed_at, recommended) in [
            (1000.0, 200.0, 0.0, 230.0),
            (1000.0, 3.0, 0.0, 32.0),
            (128.0, 10.0, 128.0, 228.0),
            (1000.0, 10.0, 128.0, 1000.0),
            (1000.0, 10.0, 1000.0, 1200.0),
        ] {
            let evidence = MemoryEvidence {
                allocated: allocated * MEGABYTE,
                peak: peak * MEGABYTE,
                kind: PeakKind::WorkingSet,
                may_miss_spikes: false,
                is_limited: true,
                killed: (usize::from(killed_at > 0.0), killed_at * MEGABYTE),
                short: (0, 0.0),
                peaks_of_runs: Vec::new(),
            };
            let advice = memory(&evidence, &AdviceConfig::default(), 1, "2 h");
            assert_eq!(advice.recommended, Some(recommended * MEGABYTE));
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
            agents(10, &[need(8.0, 80.0, "CPU"), need(41.0, 100.0, "Memory"), need(0.0, 0.0, "GPU")], 0)
                .unwrap();
        assert_eq!(count, 5);
        assert!(reason.starts_with("Memory. That fills 4.1 agents"), "{reason}");
    }
}
