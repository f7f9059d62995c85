//! Turns a run's figures into the reasons for its slowness. `README.md` lists the rules.

use std::ops::AddAssign;

use sidelight_proto::v1::BottleneckKind::{self, ShortOfMemory, Starved, Throttled, WaitingForDisk};
use sidelight_proto::v1::{Bottleneck, GetBottlenecksResponse, HostLoad, Neighbour};

use crate::model::display::{bytes, cores, duration};
use crate::model::{Amounts, Detail, Details, LatestDetails, Run};
use crate::query::history::aggregation::Cell;

/// The length of a CPU quota period, in Mesos and in Docker.
const QUOTA_PERIOD_MS: f64 = 100.0;
/// From these shares of a step's time on, the step shows a bottleneck.
const THROTTLED_PERCENT: f64 = 25.0;
const CPU_WAIT_PERCENT: f64 = 20.0;
const IO_WAIT_PERCENT: f64 = 30.0;
/// If all else on the host uses less than this, a run that waits for CPUs is waiting for itself.
const OTHER_CORES: f64 = 0.25;
/// So is one on a host that uses less than this share of its CPUs.
const BUSY_SHARE: f64 = 0.5;
/// A bottleneck is named if it shows in this share of the time and in two steps, or else in most of the time.
const NOTABLE_PERCENT: f64 = 10.0;

/// What is known of a run and of its host in some time.
#[derive(Clone, Copy, Default)]
pub(super) struct Evidence {
    amounts: Amounts,
    details: Details,
    host: Details,
    /// The CPU time of all the host's runs, and the time for which it is known.
    host_runs_nanos: u64,
    host_runs_ms: u64,
}

impl AddAssign for Evidence {
    fn add_assign(&mut self, more: Self) {
        self.amounts += more.amounts;
        self.details += more.details;
        self.host += more.host;
        self.host_runs_nanos = self.host_runs_nanos.saturating_add(more.host_runs_nanos);
        self.host_runs_ms += more.host_runs_ms;
    }
}

impl Evidence {
    pub(super) fn new(own: &Cell, host: &Cell) -> Self {
        let (amounts, [details, _], [_, of_host]) = (own.sums.amounts, own.details(), host.details());
        if amounts.cpu_ms == 0 {
            return Self::default();
        }
        let host_runs_ms = of_host.known_ms(Detail::BusyCpu).max(amounts.cpu_ms);
        Self { amounts, details, host: of_host, host_runs_nanos: host.sums.amounts.cpu_nanos, host_runs_ms }
    }

    /// Throttling is counted as waiting too, and so are the reads of a run that is short of memory.
    pub(super) fn shows(&self, kind: BottleneckKind) -> bool {
        match kind {
            Throttled => self.throttled_percent() >= THROTTLED_PERCENT,
            Starved => self.waits_for_cpu() && self.others_cores() >= OTHER_CORES && self.host_may_be_busy(),
            ShortOfMemory => self.details.is_short_of_memory(),
            WaitingForDisk => self.wait(Detail::IoWait) >= IO_WAIT_PERCENT && !self.shows(ShortOfMemory),
            BottleneckKind::Unspecified => false,
        }
    }

    fn waits_for_cpu(&self) -> bool {
        self.wait(Detail::CpuWait) - self.throttled_percent() >= CPU_WAIT_PERCENT
    }

    /// The share of its time that lay in throttled periods. Periods in which it slept are not counted as periods.
    fn throttled_percent(&self) -> f64 {
        (100.0 * self.amounts.cpu_throttled_periods as f64 * QUOTA_PERIOD_MS
            / self.amounts.cpu_ms.max(1) as f64)
            .min(100.0)
    }

    fn wait(&self, detail: Detail) -> f64 {
        self.details.wait_percent(detail).unwrap_or(0.0)
    }

    fn own_cores(&self) -> f64 {
        self.amounts.cores(self.amounts.cpu_ms).unwrap_or(0.0)
    }

    fn runs_cores(&self) -> f64 {
        self.host_runs_nanos as f64 / 1e6 / self.host_runs_ms.max(1) as f64
    }

    fn host_load(&self) -> Option<HostLoad> {
        LatestDetails::from(&self.host).to_host_load(Some(self.runs_cores()))
    }

    fn host_may_be_busy(&self) -> bool {
        let host = self.host_load().unwrap_or_default();
        host.busy_cores.zip(host.cores).is_none_or(|(busy, all)| busy >= BUSY_SHARE * all)
    }

    fn others_cores(&self) -> f64 {
        self.host_load().and_then(|host| host.busy_cores).unwrap_or(self.runs_cores()) - self.own_cores()
    }

    /// The evidence for a bottleneck, and its remedy.
    fn describe(&self, kind: BottleneckKind, run: &Run, shows_host: bool) -> (String, &'static str) {
        let allocation = run.record.allocation.unwrap_or_default();
        let rate = |detail| self.details.mean(detail);
        match kind {
            Throttled => {
                let limit =
                    allocation.cpu_limit.map(|limit| format!(" of {}", cores(limit))).unwrap_or_default();
                let share = self.amounts.throttled_percent().unwrap_or(0.0);
                (
                    format!("Its CPU limit{limit} held it back in {share:.0}% of quota periods."),
                    "Give it more cpus, or a higher CPU limit.",
                )
            }
            Starved => {
                let host = self.host_load().filter(|_| shows_host).unwrap_or_default();
                let of_host = host.busy_cores.zip(host.cores).zip(host.other_cores).map(|((busy, all), other)| {
                    format!(" Its host was using {busy:.1} of {all} cores, {other:.1} of them outside Mesos's tasks.")
                });
                let (wait, own) = (self.wait(Detail::CpuWait), cores(self.own_cores()));
                (
                    format!(
                        "It waited for a CPU for {wait:.0}% of the time, and got {own}.{}",
                        of_host.unwrap_or_default()
                    ),
                    "Give it more cpus, which raises its share, or limit or move the work beside it.",
                )
            }
            ShortOfMemory => {
                let limit = allocation
                    .memory_limit_bytes
                    .map(|limit| format!(" under its limit of {}", bytes(limit)));
                let pages = rate(Detail::Refaults).unwrap_or(0.0);
                (
                    format!(
                        "It read back {pages:.0} pages a second that it had had to give up{}.",
                        limit.unwrap_or_default()
                    ),
                    "Give it more memory; `sidelight advise` suggests a size.",
                )
            }
            _ => {
                let traffic = rate(Detail::IoRead).zip(rate(Detail::IoWrite));
                let traffic = traffic.map(|(read, written)| {
                    format!(", while it read {} and wrote {} a second", bytes(read), bytes(written))
                });
                (
                    format!(
                        "It waited for I/O for {:.0}% of the time{}.",
                        self.wait(Detail::IoWait),
                        traffic.unwrap_or_default()
                    ),
                    "Have it read, write or sync less, or give it a faster or quieter disk.",
                )
            }
        }
    }

    /// One sentence for each thing that the figures cannot tell.
    fn blind_spots(&self) -> Vec<String> {
        let checks = [(Detail::CpuWait, "a CPU"), (Detail::Refaults, "memory"), (Detail::IoWait, "disk")];
        let unknown: Vec<_> =
            checks.iter().filter(|(detail, _)| self.details.known_ms(*detail) == 0).map(|it| it.1).collect();
        let of_unknown = (!unknown.is_empty()).then(|| {
            format!(
                "Whether it waited for {} was not measured. That takes cgroups, a current sidecar and a few seconds of the run.",
                unknown.join(" or ")
            )
        });
        let of_itself = (self.waits_for_cpu() && !self.shows(Starved)).then(|| {
            let wait = self.wait(Detail::CpuWait);
            format!("It waited for a CPU for {wait:.0}% of the time while its host had CPUs to spare or little else ran, so it may have more busy threads than CPUs that it can use.")
        });
        of_unknown.into_iter().chain(of_itself).collect()
    }
}

/// All of the answer that the steps give.
pub(super) fn judge(steps: &[Evidence], run: &Run, shows_host: bool) -> GetBottlenecksResponse {
    let sum = |is_wanted: &dyn Fn(&Evidence) -> bool| {
        let wanted = steps.iter().filter(|step| is_wanted(step));
        (
            wanted.clone().count(),
            wanted.fold(Evidence::default(), |mut sum, step| {
                sum += *step;
                sum
            }),
        )
    };
    let (_, whole) = sum(&|_| true);
    let measured_ms = whole.amounts.cpu_ms;
    if measured_ms == 0 {
        let summary = "It was not measured in that period, so nothing shows whether it was slow.".into();
        return GetBottlenecksResponse { summary, ..Default::default() };
    }
    let find = |kind: BottleneckKind| {
        let (count, shown) = sum(&|step| step.shows(kind));
        let percent_of_time = 100.0 * shown.amounts.cpu_ms as f64 / measured_ms as f64;
        let (summary, remedy) = shown.describe(kind, run, shows_host);
        (percent_of_time > 50.0 || count > 1 && percent_of_time >= NOTABLE_PERCENT).then(|| Bottleneck {
            kind: kind.into(),
            percent_of_time,
            summary,
            remedy: remedy.into(),
            neighbours: Vec::new(),
        })
    };
    let mut bottlenecks: Vec<_> =
        [ShortOfMemory, Throttled, Starved, WaitingForDisk].into_iter().filter_map(find).collect();
    bottlenecks.sort_by(|a, b| b.percent_of_time.total_cmp(&a.percent_of_time));
    let span = duration((measured_ms as f64 / 1e3).round());
    let named: Vec<_> =
        bottlenecks.iter().map(|it| format!("{} for {:.0}%", name(it.kind()), it.percent_of_time)).collect();
    GetBottlenecksResponse {
        summary: match named.is_empty() {
            true => format!(
                "In {span}, nothing shows that it was throttled, starved of CPU, short of memory or waiting for disk."
            ),
            false => format!("It was {} of {span}.", named.join(" and ")),
        },
        bottlenecks,
        missing: whole.blind_spots(),
        cpu_throttled_percent: whole.amounts.throttled_percent(),
        details: whole.details.means_to_api(),
        host: whole.host_load().filter(|_| shows_host),
        ..Default::default()
    }
}

fn name(kind: BottleneckKind) -> &'static str {
    match kind {
        Throttled => "throttled",
        Starved => "starved of CPU",
        ShortOfMemory => "short of memory",
        _ => "waiting for disk",
    }
}

/// A sentence to follow another, or nothing.
pub(super) fn name_neighbours(neighbours: &[Neighbour]) -> String {
    let named: Vec<_> = neighbours.iter().map(|it| format!("{} ({})", it.name, cores(it.cores))).collect();
    if named.is_empty() { String::new() } else { format!(" Beside it ran {}.", named.join(", ")) }
}
